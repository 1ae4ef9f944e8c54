"""The CPU kernels' own tests, with their cases and tolerances, under the Triton backend."""

# ruff: noqa: F401
import sys

import pytest
from support import trained
from support.gpu import INTERPRETED, runs_kernels

pytest.importorskip("triton")

import normkit
from normkit.functional import backend, self_check

from ..kernels.test_against_formula import (
    test_a_tensor_large_enough_for_threads_prefetching_and_huge_pages,
    test_add_and_norm,
    test_backward_keeps_little_more_than_the_input,
    test_conversions_round_as_torch_does_for_every_half_value,
    test_frozen_input_or_any_frozen_parameter,
    test_kernel_equals_formula,
    test_options,
    test_tanh_is_within_three_roundings_and_saturates_exactly,
)
from ..nn.core.test_masks import (
    test_a_gradient_at_padding_reaches_no_real_token,
    test_kernels_with_a_mask_on_several_threads,
    test_no_real_token_moves_no_state,
    test_real_tokens_fare_as_if_there_were_no_padding,
)
from ..nn.core.test_state import (
    test_a_bad_batch_leaves_no_trace,
    test_a_bad_gradient_shows_and_leaves_no_trace,
)
from ..nn.test_contracts import (
    test_a_token_of_zeros_gives_no_nan,
    test_checkpointing,
    test_empty_input_gives_empty_output_and_zero_gradients,
    test_neither_input_nor_incoming_gradient_is_written,
    test_ranks_one_to_five,
    test_strided_input_and_gradient,
)
from ..nn.test_conventions import (
    test_a_zero_centered_gain_starts_at_zero_and_is_summed_in_float32,
    test_any_axis_and_an_in_place_activation_after_it,
    test_rounds_where_the_model_rounds,
)
from ..nn.test_numerics import (
    test_a_constant_row_gives_the_bias_exactly,
    test_a_gain_of_zero_still_gets_its_gradient,
    test_a_mean_far_larger_than_the_spread,
    test_a_single_channel_gives_the_bias,
    test_an_eps_too_small_for_float16_still_guards_zero,
    test_eps_is_under_the_root_or_a_floor_as_stated,
    test_millions_of_values_in_one_row,
    test_nan_and_inf_spread_as_in_float64,
    test_parameter_gradients_do_not_drift_over_many_half_rows,
    test_rms_is_not_the_deviation_and_the_variance_is_biased,
    test_values_whose_squares_overflow_float16,
)
from ..nn.test_vectors import test_layer_matches_its_vectors

pytestmark = runs_kernels


@pytest.fixture(autouse=True)
def _triton_or_nothing(monkeypatch, request):
    """Where a test asks for kernels it gets Triton's. Only float64 may take the formula."""
    use, refuse = normkit.use_backend, backend.fall_back
    monkeypatch.setattr(
        normkit, "use_backend", lambda name: use(name if name == "reference" else "triton")
    )
    monkeypatch.setattr(
        backend, "fall_back", lambda reason, name: "float64" in reason or refuse(reason, name)
    )
    if INTERPRETED:  # set-up and the self-check, which has its own tests, would take the most time
        home = sys.modules[request.function.__module__]
        monkeypatch.setattr(home, "trained", use("reference")(trained), raising=False)
        monkeypatch.setattr(self_check, "_passes", lambda *arguments: True)
    with use("triton"):
        yield
