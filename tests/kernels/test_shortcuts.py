"""The quick ways to a kernel's result: remembered calls, rows read in place, and native state."""

import copy
import itertools

import pytest
import torch
from support import assert_near, exact_results, for_methods, results, trained
from torch.utils._python_dispatch import TorchDispatchMode

import normkit
from normkit import functional
from normkit.errors import InputError
from normkit.kernels import Kernel, cpu


@for_methods("fused")
@pytest.mark.parametrize("rows", [1, 700])
def test_a_call_without_gradient_gives_the_same_bits(name, rows):
    layer, x = trained(name, 48).eval(), torch.randn(rows, 48)
    expected = layer(x.clone().requires_grad_())
    with torch.no_grad():
        assert all(torch.equal(layer(x), expected) for _ in range(2))


@pytest.mark.parametrize("name", ["layernorm", "dyt", "seednorm"])
def test_the_long_way_gives_the_same_bits(name):
    layer, (x, dy) = trained(name, 48), torch.randn(2, 700, 96)[..., :48]
    outcomes, dense = [], x.contiguous()
    for values, incoming in ((x, dy), (dense, dy), (dense, dy.contiguous())):
        y = layer(values.requires_grad_())
        outcomes.append([y, *torch.autograd.grad(y, [values, *layer.parameters()], incoming)])
    assert len({outcome[0].grad_fn.name() for outcome in outcomes}) == 2
    assert all(torch.equal(a, b) and torch.equal(a, c) for a, b, c in zip(*outcomes, strict=True))


@torch.no_grad()
def test_a_remembered_call_follows_every_change():
    layer, x = trained("rmsnorm", 8), torch.randn(3, 8)

    def check(x):
        expected = torch.rms_norm(x.double(), [8], layer.weight.double(), layer.eps)
        assert_near(layer(x), expected)

    check(x)
    layer.eps = 0.5
    check(x)
    layer.weight.data = torch.randn(8).bfloat16()
    check(x)
    layer.weight.data = torch.randn(16)[::2]
    check(x)
    layer.weight.data = torch.randn(8)
    for other in (x.bfloat16(), x.double(), torch.randn(8, 3).T, torch._neg_view(x), x[0]):
        check(other)
    assert layer(x[:0]).shape == (0, 8)
    with pytest.raises(InputError, match="built for"):
        layer(torch.randn(3, 9))
    layer.weight.data = torch.randn(4)
    with pytest.raises(InputError, match="shape"):
        layer(x)


@torch.no_grad()
def test_a_remembered_call_reads_an_eps_that_is_a_tensor_afresh():
    x, eps = torch.randn(2, 8), torch.tensor(0.5)
    functional.rms_norm(x, eps=eps)
    assert_near(functional.rms_norm(x, eps=eps.add_(1)), torch.rms_norm(x, [8], None, 1.5))


VIEWS = {
    "a slice of a joint projection": lambda x: x[:, :, 1:3],
    "heads before tokens": lambda x: x.transpose(1, 2),
    "both": lambda x: x[:, :, 1:3].transpose(1, 2),
    "three axes": lambda x: x[:, :, 1],
    "two axes": lambda x: x[1, :, 1],
    "repeated rows": lambda x: x[:, :, :1].expand(-1, -1, 3, -1),
}


@pytest.mark.slow
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_strided_heads_are_read_in_place(view, dtype):
    x, dy = map(view, torch.randn(2, 3, 200, 4, 32).to(dtype))
    kernel, parameters = Kernel("rms_norm", (1e-6, 0.0)), (torch.randn(32), None)

    def both_passes(x, dy):
        y, _, saved = cpu.forward(kernel, x, parameters)
        return y, *cpu.backward(kernel, x, parameters, saved, dy, None, (True, True, False))[:2]

    class NoCopies(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            assert "empty" in operation.__name__
            return operation(*args, **kwargs)

    with NoCopies():
        actual = both_passes(x, dy)
    y, dx, _ = both_passes(x.contiguous(), dy.contiguous())
    # The gain's gradient is summed over the rows in the order in which they lie in x.
    order = [*sorted(range(x.dim() - 1), key=lambda axis: -x.stride(axis)), -1]
    d_weight = both_passes(x.permute(order).contiguous(), dy.permute(order).contiguous())[2]
    assert all(map(torch.equal, actual, (y, dx, d_weight)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["layernorm", "rmsnorm", "dyt", "seednorm", "bhyt"])
@pytest.mark.parametrize("width", [2, 20, 64])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_every_order_of_axes(name, width, order):
    layer, (x, dy) = trained(name, width), torch.randn(2, 3, 70, 5, width)
    y, dx, *d_parameters = results(layer, x, dy)
    actual = results(layer, x.permute(*order, 3), dy.permute(*order, 3).contiguous())
    expected = (y.permute(*order, 3), dx.permute(*order, 3), *d_parameters)
    assert all(map(torch.equal, actual, expected))


@pytest.mark.slow
@pytest.mark.parametrize("view", [*VIEWS.values(), lambda x: x[0, 0, 0].unfold(0, 8, 1)])
def test_a_residual_is_added_to_a_view(view):
    x = view(torch.randn(2, 30, 4, 32)).requires_grad_()
    layer, (residual, dy, d_total) = trained("layernorm", x.size(-1)), torch.randn(3, *x.shape)
    y, total = layer(x, residual=residual)
    (dx,) = torch.autograd.grad([y, total], x, [dy, d_total])
    exact_y, exact_dx, *_ = exact_results(layer, x + residual, dy)
    assert_near([y, total, dx], [exact_y, x + residual, exact_dx + d_total])


def test_the_gradient_of_transposed_heads_lies_as_they_do():
    x = torch.randn(2, 9, 4, 64).transpose(1, 2).requires_grad_()
    (dx,) = torch.autograd.grad(trained("rmsnorm", 64)(x), x, torch.randn(x.shape))
    assert dx.transpose(1, 2).is_contiguous()


def test_overlapping_rows():
    layer, x = trained("rmsnorm", 8), torch.randn(40).unfold(0, 8, 1).requires_grad_()
    dy = torch.randn(x.shape)
    (dx,) = torch.autograd.grad(layer(x), x, dy)
    assert_near(dx, exact_results(layer, x, dy)[1])


@pytest.mark.parametrize("learns", [(True, False), (False, True), (False, False)], ids=str)
def test_a_remembered_add_gives_each_input_its_own_gradient(learns):
    layer, (*inputs, dy, d_total) = trained("layernorm", 24), torch.randn(4, 50, 24)
    x, residual = (value.requires_grad_(flag) for value, flag in zip(inputs, learns, strict=True))
    y, total = layer(x, residual=residual)
    (y * dy + total * d_total).sum().backward()
    _, dx, *d_parameters = exact_results(layer, (x + residual).detach(), dy)
    assert_near([parameter.grad for parameter in layer.parameters()], d_parameters)
    for value in (x, residual):
        if value.requires_grad:
            assert_near(value.grad, dx + d_total)
    with torch.no_grad():
        assert all(map(torch.equal, layer(x, residual=residual), (y, total)))


@pytest.mark.parametrize("name", ["layernorm", "rmsnorm", "scalenorm"])
@pytest.mark.parametrize("size", [1e-25, 1e-20, 1e-15, 1e17, 1e19, 1e30])
def test_statistics_beyond_the_range_of_float32_squares(name, size):
    layer, (x, dy) = trained(name, 100, eps=0.0), torch.randn(2, 4, 100)
    assert_near(results(layer, x * size, dy)[:2], exact_results(layer, x * size, dy)[:2])


def test_layer_norm_on_both_sides_of_the_switch_to_float64():
    layer, (x, dy) = trained("layernorm", 3000), torch.randn(2, 40, 3000)
    x = x + torch.linspace(0, 1, 40)[:, None]
    assert_near(results(layer, x, dy), exact_results(layer, x, dy))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("hooked", [False, True], ids=["kernel", "formula in backward"])
def test_unified_state_follows_the_formula_through_every_phase(masked, hooked):
    ours = trained("unifiednorm", 21, window=3, grad_window=2, warmup_steps=5, rescale_after=7)
    exact = copy.deepcopy(ours).double()
    for step in range(12):
        x, dy = torch.randn(2, 30, 21) * (1 + step % 4 * 9)
        x[:, 0] *= step != 5  # no geometric mean for a while
        x[0, 1] = torch.inf if step == 8 else x[0, 1]
        mask = (torch.arange(30) < (0 if step == 3 else 20)) if masked else None
        outcomes = []
        for layer, dtype in ((ours, torch.float32), (exact, torch.float64)):
            leaves = [x.to(dtype, copy=True).requires_grad_(), *layer.parameters()]
            pack = torch.Tensor.double if hooked else torch.Tensor.detach
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
                y = layer(leaves[0], mask)
            outcomes.append([y, *torch.autograd.grad(y, leaves, dy.to(dtype))])
        if step != 8:
            assert_near(*outcomes)
        assert ours.num_batches_tracked == exact.num_batches_tracked
        assert_near(*([b for b in m.buffers() if b.is_floating_point()] for m in (ours, exact)))


def test_accelerate_leaves_small_inputs_to_torchs_own_layer_norm():
    model = torch.nn.Sequential(torch.nn.LayerNorm(512))
    normkit.accelerate(model)
    small, large = torch.randn(1, 512), torch.randn(2048, 512)
    assert "NativeLayerNorm" in model(small).grad_fn.name()
    assert "Fused" in model(large).grad_fn.name()
    with normkit.use_backend("cpu"):
        assert "Fused" in model(small).grad_fn.name()
