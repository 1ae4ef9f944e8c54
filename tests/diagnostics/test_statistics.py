"""The sums that every statistic rests on, against float64."""

import numpy as np
import pytest
import torch

import normkit
from normkit.diagnostics.statistics import Grid, Tokens


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("layout", ["tokens", "padded", "planes"])
@pytest.mark.parametrize("shape", [(3, 7, 5), (2, 301, 131), (5, 129, 77)])
def test_against_float64(shape, layout, backend, three_threads):
    x = 100 + torch.randn(shape)  # a mean whose square would swamp float32's digits
    real = torch.ones(shape[:2], dtype=torch.bool)
    if layout == "padded":
        real[0, :2] = real[1, 4:] = False
        x[~real] = torch.nan
    elif layout == "planes":
        x = x.mT.contiguous().mT
    grid = Grid(*shape[:2], real if layout == "padded" else None, is_sequence=layout != "planes")
    with normkit.use_backend(backend):
        tokens = Tokens(x, grid)
        (counts, means, deviations), peak, by_token = tokens.moments, tokens.peak, tokens.by_token

    samples, rows = [s[r].double() for s, r in zip(x, real, strict=True)], x[real].double()
    assert counts[:, 0].tolist() == real.sum(1).tolist()
    assert peak == Tokens(x, grid).peak == rows.abs().max()
    for actual, expected in [
        (means, [s.mean(0) for s in samples]),
        (deviations, [len(s) * s.var(0, correction=0) for s in samples]),
        (by_token.squares[real], rows.square().sum(1)),
        (by_token.deviations[real], shape[2] * rows.var(1, correction=0)),
        (by_token.peaks[real], rows.abs().amax(1)),
    ]:
        np.testing.assert_allclose(actual, np.stack(list(expected)), rtol=1e-4)


@pytest.mark.parametrize("planes", [False, True])
@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("value", [-7.0, -np.inf, np.nan])
def test_the_peak_is_a_magnitude_and_keeps_nan(value, summed, planes):
    x = torch.zeros(2, 40, 40).mT if planes else torch.zeros(2, 40, 40)
    x[1, 3, 5] = value
    tokens = Tokens(x, Grid(2, 40, None, is_sequence=False))
    with np.errstate(invalid="ignore"):
        assert not summed or tokens.by_channel
    np.testing.assert_equal(tokens.peak, abs(value))
