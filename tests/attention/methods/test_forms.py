"""What every attention function must do, in each of its forms."""

import pytest
import torch
from support import HALF_TYPES, TOLERANCE, assert_near
from support.attention import by_definition, for_cases, inputs, padding, with_gradients
from support.mps import imitated_mps
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import normkit
from normkit.attention import State
from normkit.lab.train.memory import SavedTensors

LINEAR = [method.name for method in normkit.methods("attention") if "linear" in method.traits]


def orders(case):
    return [True, False] if case.bidirectional else [True]


def decoded(case, tensors, mask, sizes):
    state, outputs = State(), []
    for *parts, columns in zip(*(x.split(sizes, -2) for x in (*tensors, mask.mT)), strict=True):
        outputs.append(
            case.function(*parts, None if columns.all() else columns.mT, True, state=state)
        )
    return torch.cat(outputs, -2), state


@pytest.mark.slow
@for_cases(lambda case: case.row)
@pytest.mark.parametrize(
    ("queries", "keys", "kv_heads", "masking"),
    [(13, 13, 4, None), (10, 19, 2, "padding"), (18, 9, 1, None), (9, 9, 2, "matrix")],
)
def test_outputs_and_gradients_equal_the_definition(
    case, queries, keys, kv_heads, masking, small_pieces
):
    tensors = inputs(queries, keys, kv_heads)
    mask = {None: None, "padding": padding(keys), "matrix": torch.rand(2, 1, queries, keys) < 0.6}
    mask = mask[masking]
    for is_causal in orders(case):
        seen = torch.ones(2, 1, queries, keys, dtype=torch.bool)
        seen = (seen.tril() if is_causal else seen) & (True if mask is None else mask)
        actual = with_gradients(case.function(*tensors, mask, is_causal), tensors)
        expected = with_gradients(by_definition(case.row, *tensors, seen), tensors)
        assert_near(actual, expected, 1e-9)


@pytest.mark.slow
@for_cases(lambda case: case.linear and case.any_mask)
def test_linear_and_quadratic_forms_agree_at_full_size(case):
    tensors, mask = inputs(530, batch=1), torch.rand(1, 1, 1, 530) < 0.9
    for is_causal in orders(case):
        linear, quadratic = (
            with_gradients(case.function(*tensors, form, is_causal), tensors)
            for form in (mask, mask.repeat(1, 1, 530, 1))
        )
        assert_near(linear, quadratic, 1e-9)


@pytest.mark.slow
@for_cases()
@pytest.mark.parametrize("sizes", [[1] * 21, [6, 1, 1, 11, 2]], ids=["steps", "pieces"])
def test_decoding_equals_one_pass_with_gradients(case, sizes, small_pieces):
    tensors, mask = inputs(21, kv_heads=2), padding(21)
    y, state = decoded(case, tensors, mask, sizes)
    expected = case.function(*tensors, mask, True)
    assert state.position == 21
    assert_near(with_gradients(y, tensors), with_gradients(expected, tensors), 1e-9)


@for_cases()
def test_later_tokens_change_nothing_before_them(case, small_pieces):
    tensors = inputs(19, dtype=torch.float32)
    before = case.function(*tensors, None, True)
    for cut in (1, 6, 8, 15):
        changed = [torch.cat([x[..., :cut, :], 9 - 30 * x[..., cut:, :]], -2) for x in tensors]
        after = case.function(*changed, None, True)
        assert torch.equal(after[..., :cut, :], before[..., :cut, :])
        assert not torch.allclose(after[..., cut:, :], before[..., cut:, :])


@for_cases()
def test_padding_may_hold_anything_and_an_empty_row_gives_zeros(case, small_pieces):
    (q, k, v), mask = inputs(12, dtype=torch.float32), padding(12)
    mask[1] = False
    for is_causal in orders(case):
        spoiled = [x.masked_fill(~mask.mT, torch.nan) for x in (k, v)]
        actual = with_gradients(case.function(q, *spoiled, mask, is_causal), (q, k, v))
        expected = with_gradients(case.function(q, k, v, mask, is_causal), (q, k, v))
        assert all(map(torch.equal, actual, expected))
        assert not actual[0][1].any()
        assert bool(actual[0][0, :, :3].any()) != is_causal


@pytest.mark.slow
@for_cases()
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_half_precision(case, dtype):
    tensors, mask = inputs(70, dtype=dtype), padding(70)
    exact = [x.detach().double().requires_grad_() for x in tensors]
    for is_causal in orders(case):
        actual = with_gradients(case.function(*tensors, mask, is_causal), tensors)
        assert [x.dtype for x in actual] == [dtype] * 4
        expected = with_gradients(case.function(*exact, mask, is_causal), exact)
        assert_near(actual, expected, 2 * TOLERANCE[dtype])


@for_cases(lambda case: case.linear)
def test_autocast_does_not_round_the_sums(case):
    tensors = inputs(20, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        y = case.function(*tensors, None, True)
    assert torch.equal(y, case.function(*tensors, None, True))


@for_cases()
@pytest.mark.parametrize("size", [0.0, 100.0])
def test_zero_and_large_inputs_stay_finite(case, size):
    tensors = inputs(9, dtype=torch.float32)
    y = case.function(*(size * x for x in tensors), None, True)
    assert all(x.isfinite().all() for x in with_gradients(y, tensors))


@for_cases()
def test_no_tokens_and_no_batch_axis(case):
    assert case.function(*inputs(0), None, True).shape == (2, 4, 0, 6)
    tensors = inputs(5)
    assert_near(
        case.function(*(x[0] for x in tensors), None, True), case.function(*tensors, None, True)[0]
    )


@pytest.mark.slow
@for_cases(lambda case: case.linear)
def test_work_and_memory_are_linear_and_the_state_is_constant(case, small_pieces):
    def costs(length):
        tensors, mask, state = inputs(length, dtype=torch.float32), padding(length), State()
        with FlopCounterMode(display=False) as flops, SavedTensors() as saved:
            y = case.function(*tensors, mask, True, state=state)
        assert y.requires_grad
        kept = sum(x.untyped_storage().nbytes() for x in state.memory.values())
        return flops.get_total_flops(), saved.bytes, kept

    short, long = costs(40), costs(160)
    assert long[0] <= 4 * short[0]
    assert long[1] <= 4.1 * short[1]
    assert long[2] == short[2]


@for_cases()
def test_an_additive_mask_is_its_boolean_one(case):
    tensors, masks = inputs(9), [padding(9), padding(9).expand(2, 1, 9, 9).tril()]
    for mask, hidden in zip(masks[: 1 + case.any_mask], (-1e4, -torch.inf), strict=False):
        additive = torch.where(mask, 0, hidden).bfloat16().expand(2, 1, 9, 9)
        actual, expected = (case.function(*tensors, form, True) for form in (additive, mask))
        assert torch.equal(actual, expected)


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", LINEAR)
def test_on_an_accelerator_a_long_sequence_takes_few_operations(name):
    layer = normkit.create(name, 8, is_causal=name != "soft", device="meta")
    with Operations() as operations:
        layer(torch.empty(1, 16_384, 8, device="meta"))
    assert operations.count < 500


@pytest.mark.parametrize("name", ["soft", "inverse_distance", "relation", "log_normal", "regla"])
def test_on_a_device_without_float64(name):
    layer, x = normkit.create(name, 8).eval(), torch.randn(2, 9, 8)
    mask = padding(9) if name in ("soft", "regla") else torch.rand(9, 9) < 0.7
    with normkit.use_backend("reference"):  # the device has none of the CPU's kernels
        expected = layer(x, mask)
    with imitated_mps() as device:
        y = layer.to(device)(x.to(device), mask.to(device))
        y.sum().backward()
        assert y.device == layer.qkv.weight.grad.device == device
    assert_near(y, expected)
