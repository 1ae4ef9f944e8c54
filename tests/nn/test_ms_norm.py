"""The memory-sharing backward and the float16-safe LayerNorm."""

import pytest
import torch
from support import assert_near, exact_results, results
from torch.utils._python_dispatch import TorchDispatchMode

import normkit
from normkit import functional
from normkit.lab.train.memory import SavedTensors

PAIRS = [("ms_layernorm", torch.nn.LayerNorm), ("ms_rmsnorm", torch.nn.RMSNorm)]


@pytest.mark.parametrize(("name", "peer"), PAIRS)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_memory_sharing_is_exact_with_a_large_eps(name, peer, backend):
    x, dy = torch.randn(2, 3, 20) + 1, torch.randn(2, 3, 20)
    with normkit.use_backend(backend):
        actual = results(normkit.create(name, 20, eps=0.5), x, dy)
    assert_near(actual, exact_results(peer(20, 0.5, False), x, dy))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ms_layernorm", "ms_rmsnorm"])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("autocast", [False, True])
def test_norm_and_linear_keep_one_activation_between_them(name, backend, autocast):
    norm, linear = normkit.create(name, 64), torch.nn.Linear(64, 2)
    x = torch.randn(8, 128, 64, requires_grad=True)
    with (
        normkit.use_backend(backend),
        torch.autocast("cpu", torch.bfloat16, enabled=autocast),
        SavedTensors(ignore=linear.parameters()) as saved,
    ):
        z = norm(x)
        linear(z)
    assert z.dtype == (torch.bfloat16 if autocast else torch.float32)
    assert z.nbytes <= saved.bytes <= 1.05 * z.nbytes


class OnlyFiniteFloat16(TorchDispatchMode):
    """Stands in for hardware without float32: no step may widen or overflow."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        assert result.dtype == torch.float16, func
        assert result.isfinite().all(), func
        assert "mean" not in str(func), "a mean would hide the size of its sum"
        return result


HARD_ROWS = {
    "gaussian": lambda dim: torch.randn(dim),
    "small": lambda dim: 1e-3 * torch.randn(dim),
    "large": lambda dim: 1e4 * torch.randn(dim),
    "far from zero": lambda dim: 30000 + 100 * torch.randn(dim),
    "two spikes": lambda dim: torch.tensor([65504.0, -65504.0] + [0.0] * (dim - 2)),
    "one against all": lambda dim: torch.tensor([-65504.0] + [65504.0] * (dim - 1)),
    "constant": lambda dim: torch.full((dim,), 54321.0),
    "zeros": lambda dim: torch.zeros(dim),
}


@pytest.mark.parametrize("row", HARD_ROWS)
@pytest.mark.parametrize("dim", [2, 361, 768, 8192, 16384])
def test_float16_layernorm_never_leaves_float16(row, dim):
    x = HARD_ROWS[row](dim).half()
    with OnlyFiniteFloat16():
        y = functional.fp16_layer_norm(x)
    assert_near(y, torch.layer_norm(x.double(), [dim]), 4 * torch.finfo(torch.float16).eps)


@pytest.mark.parametrize("size", [1e-4, 1.0, 1e8])
def test_the_pre_normalizer_changes_nothing_in_exact_arithmetic(size):
    x, dy = size * torch.randn(4, 40, dtype=torch.float64), torch.randn(4, 40, dtype=torch.float64)
    ours, theirs = normkit.create("fp16_layernorm", 40).double(), torch.nn.LayerNorm(40).double()
    assert_near(results(ours, x, dy), results(theirs, x, dy))
