"""What every method in the catalogue must do. Registering a method is enough to be tested here."""

import copy
import inspect
import pickle

import pytest
import torch
from support import (
    HALF_TYPES,
    TOLERANCE,
    assert_near,
    bare,
    exact_results,
    example,
    for_layers,
    fresh,
    gradients,
    is_map,
    layers,
    learned,
    results,
    state_kept,
    trained,
)
from torch.autograd import forward_ad
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import normkit
from normkit.catalog import lookup

DIM = 64


def as_function(layer):
    """Return the layer as a function of its input and parameters, and those parameters."""
    names, parameters = [name for name, _ in layer.named_parameters()], list(layer.parameters())

    def function(x, *values):
        state = {name: buffer.clone() for name, buffer in layer.named_buffers()}
        return functional_call(layer, state | dict(zip(names, values, strict=True)), x)

    return function, [parameter.detach().requires_grad_() for parameter in parameters]


def differentiable(name, dtype=torch.float32):
    """Return a layer in training mode, unless its gradient is then not the true one."""
    return trained(name, DIM, dtype).train("surrogate_gradient" not in lookup(name).traits)


def sample(name, *shape, dtype=torch.float32, dim=DIM):
    """Return an input and a gradient. A feature map gets the same axes, and positions too."""
    full = (*shape, dim)
    if is_map(name):
        positions = (2, 3) if example(name).planar and len(shape) < 2 else (*shape[1:], 6)
        full = (*(shape[:1] or [1]), dim, *positions)
    return (torch.randn(full) + 0.5).to(dtype), torch.randn(full).to(dtype)


@pytest.mark.slow
@for_layers()
def test_first_and_second_derivatives_in_float64(name):
    function, parameters = as_function(differentiable(name, torch.float64))
    inputs = (sample(name, 2, dtype=torch.float64)[0].requires_grad_(), *parameters)
    assert function(*inputs).dtype == torch.float64
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.slow
@for_layers()
def test_a_gradient_penalty_in_float32(name):
    def penalty_gradients(layer, x, dy):
        x = x.clone().requires_grad_()
        (dx,) = torch.autograd.grad(layer(x).sin(), x, dy, create_graph=True)
        leaves = [x, *learned(layer)]
        return torch.autograd.grad(dx.square().sum(), leaves, materialize_grads=True)

    layer, (x, dy) = differentiable(name), sample(name, 3)
    expected = penalty_gradients(copy.deepcopy(layer).double(), x.double(), dy.double())
    assert_near(penalty_gradients(layer, x, dy), expected, 2e-5)


@pytest.mark.slow
@for_layers()
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("half_parameters", [True, False])
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_half_precision(name, dtype, half_parameters, backend):
    layer = trained(name, DIM, dtype if half_parameters else torch.float32)
    x, dy = sample(name, 4, 5, dtype=dtype)
    with normkit.use_backend(backend):
        actual = results(layer, x, dy)
    assert [tensor.dtype for tensor in actual] == [t.dtype for t in (x, x, *learned(layer))]
    # Methods that compute in the half type by design round several times over.
    assert_near(actual, exact_results(layer, x, dy), 3 * TOLERANCE[dtype])


@pytest.mark.slow
@for_layers()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast(name, dtype):
    layer, (x, dy) = trained(name, DIM), sample(name, 4, 5, dtype=dtype)
    expected = exact_results(layer, x.requires_grad_(), dy)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
    actual = [y, *torch.autograd.grad(y, [x, *learned(layer)], dy.to(y.dtype))]
    assert y.dtype in (dtype, torch.bfloat16)
    assert_near(actual, expected, 3 * TOLERANCE[torch.bfloat16])


def has_a_backward_of_its_own(layer, x):
    with normkit.use_backend("reference"), state_kept(layer):
        y = layer(x.detach().requires_grad_())  # torch 2.9 frees a Function's node along with it
    nodes = [y.grad_fn]
    for node in nodes:
        nodes += {before for before, _ in node.next_functions if before} - {*nodes}
    return any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in nodes)


@pytest.mark.slow
@for_layers()
def test_compiles_as_one_graph_for_any_length(name):
    torch.compiler.reset()
    layer, batches = trained(name, DIM), [sample(name, 2, length) for length in (3, 7)]
    # Tracing the backward takes most of the time, and of torch's own operations it tests torch.
    is_plain = not list(layer.buffers()) and not has_a_backward_of_its_own(layer, batches[0][0])
    compiled = torch.compile(layer, fullgraph=True, backend="eager" if is_plain else "aot_eager")
    for x, dy in batches:
        x.requires_grad_()
        torch._dynamo.maybe_mark_dynamic(x, 2 if is_map(name) else 1)
        with state_kept(layer):
            y = compiled(x)
            actual = [y, *gradients(y, layer, x, dy.clone())]
        assert_near(actual, exact_results(layer, x, dy))


@pytest.mark.slow
def test_inductor_builds_the_token_layers_and_some_maps():
    """All in one graph, since each build takes seconds."""
    torch.compiler.reset()
    names = [method.name for method in normkit.methods("token")]
    names += ["batchnorm", "groupnorm", "instancenorm", "evonorm_b0", "evonorm_s0", "regionnorm_b"]
    built = torch.nn.ModuleList(trained(name, DIM) for name in names).eval()
    x = torch.randn(2, DIM, DIM)
    with torch.no_grad():
        actual = torch.compile(lambda x: [layer(x) for layer in built], fullgraph=True)(x)
        assert_near(actual, [layer(x.double()) for layer in built.double()])


# Strict export is torch.compile's tracer, which sees every layer above. It gets one of each file.
STRICT = {inspect.getfile(method.build.forward): method.name for method in layers()}.values()


@pytest.mark.slow
@for_layers()
def test_export_with_a_free_batch_size(name):
    layer, x = trained(name, DIM).eval(), sample(name, 5, 3)[0]
    shapes = ({0: torch.export.Dim("batch")},)
    for strict in {False, name in STRICT}:
        program = torch.export.export(layer, (x[:2].clone(),), dynamic_shapes=shapes, strict=strict)
        assert_near(program.module()(x), layer(x))


@for_layers("per_sample")
def test_vmap_gives_per_sample_gradients(name):
    layer, (x, dy) = trained(name, DIM), sample(name, 3, 2)
    assert_near(torch.vmap(layer)(x[:, None])[:, 0], layer(x))
    gradient = torch.func.grad(lambda row, weights: (layer(row[None]) * weights).sum())
    assert_near(torch.vmap(gradient)(x, dy), results(layer, x, dy)[1])


@pytest.mark.slow
@for_layers()
def test_forward_mode_and_batched_backward_agree_with_float64(name):
    layer, (x, tangent) = trained(name, DIM).eval(), sample(name)
    expected = torch.func.jacrev(copy.deepcopy(layer).double())(x.double())
    assert_near(torch.autograd.functional.jacobian(layer, x, vectorize=True), expected)
    with forward_ad.dual_level():
        pushed = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent))).tangent
    assert_near(pushed, torch.tensordot(expected, tangent.double(), x.dim()))


@pytest.mark.slow
@for_layers()
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(name, reentrant):
    layer, (x, dy) = trained(name, DIM), sample(name, 4)
    expected = results(layer, x, dy)
    checkpoint(layer, x.requires_grad_(), use_reentrant=reentrant).backward(dy)
    assert_near([leaf.grad for leaf in (x, *learned(layer))], expected[1:])


@pytest.mark.slow
@for_layers()
def test_meta_device_then_reset_parameters(name):
    with torch.device("meta"):
        layer = fresh(name, DIM)
        x, _ = sample(name, 2)
        assert layer(x).shape == x.shape
    assert all(tensor.is_meta for tensor in layer.state_dict().values())
    layer.to_empty(device="cpu")
    tensors = layer.state_dict()
    for tensor in tensors.values():
        tensor.fill_(torch.nan if tensor.is_floating_point() else -1)
    torch.manual_seed(1)
    layer.reset_parameters()
    torch.manual_seed(1)
    torch.testing.assert_close(tensors, fresh(name, DIM).state_dict(), rtol=0, atol=0)


@for_layers()
def test_device_and_dtype_arguments(name):
    layer = fresh(name, DIM, device="meta", dtype=torch.bfloat16)
    assert all(p.is_meta and p.dtype == torch.bfloat16 for p in layer.parameters())


@pytest.mark.slow
@for_layers()
def test_state_dict_deepcopy_and_pickle_keep_the_function(name):
    layer, x = trained(name, DIM), sample(name, 3)[0]
    layer(x)  # moves any running state
    layer.eval()
    expected = layer(x)
    loaded = fresh(name, DIM).eval()
    loaded.load_state_dict(layer.state_dict())
    for twin in (loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(x), expected)
        assert repr(twin) == repr(layer)


@pytest.mark.slow
@for_layers()
@pytest.mark.parametrize("shape", [(0,), (2, 0)])
def test_empty_input_gives_empty_output_and_zero_gradients(name, shape):
    x, dy = sample(name, *shape)
    y, dx, *d_parameters = results(trained(name, DIM), x, dy)
    assert y.shape == dx.shape == x.shape
    assert not any(gradient.any() for gradient in d_parameters)


@pytest.mark.slow
@for_layers()
@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x.mT.contiguous().mT, id="transposed"),
        pytest.param(lambda x: torch.cat([x, x, x], -1).chunk(3, -1)[1], id="slice of qkv"),
        pytest.param(lambda x: x.repeat_interleave(2, -1)[..., ::2], id="every other"),
        pytest.param(lambda x: x[:1].expand_as(x), id="expanded"),
        pytest.param(lambda x: x.flatten().repeat(2)[1 : 1 + x.numel()].view_as(x), id="unaligned"),
    ],
)
def test_strided_input_and_gradient(name, view):
    layer, x = trained(name, DIM).eval(), view(sample(name, 5)[0]).requires_grad_()
    y = layer(x)
    actual = [y, *gradients(y.sum(), layer, x)]  # a stride-0 gradient
    assert y.is_contiguous() or is_map(name)
    assert_near(actual, results(layer, x.contiguous(), torch.ones_like(x)), floor=1)


@pytest.mark.slow
@for_layers()
def test_channels_last_stays_channels_last(name):
    layer, x = trained(name, DIM), torch.randn(2, DIM, 4, DIM)
    with state_kept(layer):
        y = layer(x.contiguous(memory_format=torch.channels_last))
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_near(y, layer(x))


@pytest.mark.slow
@for_layers("per_token")
@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (2, 1, 3), (2, 3, 1, 4)], ids=len)
def test_ranks_one_to_five(name, shape):
    layer, (x, dy) = trained(name, DIM), sample(name, *shape)
    y, dx, *d_parameters = results(layer, x, dy)
    assert y.shape == dx.shape == x.shape
    expected = exact_results(layer, x.view(-1, DIM), dy.view(-1, DIM))
    assert_near([y.view(-1, DIM), dx.view(-1, DIM), *d_parameters], expected, floor=1)


@pytest.mark.slow
@for_layers()
def test_neither_input_nor_incoming_gradient_is_written(name):
    x, dy = sample(name, 4)
    x_before, dy_before = x.clone(), dy.clone()
    trained(name, DIM)(x.requires_grad_()).backward(dy)
    assert torch.equal(x, x_before)
    assert torch.equal(dy, dy_before)


@pytest.mark.slow
@for_layers()
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_token_of_zeros_gives_no_nan(name, dtype, backend):
    with normkit.use_backend(backend):
        assert fresh(name, DIM)(0 * sample(name, 2, dtype=dtype)[0]).eq(0).all()


@pytest.mark.slow
@for_layers()
def test_bad_input_is_named(name):
    layer, x = bare(name, DIM), sample(name, 2)[0]
    # Good further arguments, so that only the input is at fault.
    more = []
    with layer.register_forward_pre_hook(lambda _, arguments: more.extend(arguments[1:])):
        example(name).call(layer, x) if example(name).call else layer(x)
    with pytest.raises(normkit.NormkitError, match=rf"{DIM}.*\(2, 35"):
        layer(sample(name, 2, dim=35)[0], *more)
    with pytest.raises(normkit.NormkitError, match=r"floating-point.*int64"):
        layer(x.long(), *more)
    with pytest.raises(normkit.NormkitError, match=r"shape \(\)"):
        layer(torch.tensor(1.0), *more)
    for dim in (0, -4, 2.5, "36", None):
        with pytest.raises(normkit.NormkitError, match="whole number"):
            bare(name, dim)


@for_layers("per_sample")
def test_a_sample_does_not_depend_on_its_batch(name):
    layer, x = trained(name, DIM), sample(name, 3)[0]
    among_outliers = torch.cat([x[:1], 50 * x[1:2] + 9, x[2:] * torch.nan])
    assert_near(layer(among_outliers)[:1], layer(x[:1]))


@for_layers("elementwise")
def test_a_value_does_not_depend_on_its_token(name):
    jacobian = torch.autograd.functional.jacobian(trained(name, DIM), torch.randn(DIM))
    assert torch.equal(jacobian, jacobian.diag().diag())


@for_layers("scale_invariant")
def test_scale_invariance(name):
    layer, x = trained(name, DIM), 100 * sample(name, 3)[0]
    assert_near(layer(37 * x), layer(x))


@for_layers("shift_invariant")
def test_shift_invariance(name):
    layer, x = trained(name, DIM), sample(name, 3)[0]
    assert_near(layer(x + 3), layer(x))


@pytest.mark.parametrize("method", layers(), ids=lambda method: method.name)
def test_the_record_is_truthful(method):
    layer = bare(method.name, DIM)
    assert ("parameter_free" in method.traits) == (not list(layer.parameters()))
    assert getattr(normkit.nn, type(layer).__name__) is type(layer)
