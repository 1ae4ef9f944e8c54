"""When a call takes a kernel, and when the formula."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from support import KERNEL_TYPES, assert_near, exact_results, for_methods, trained
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._trace import trace  # torch 2.16 no longer exports it

import normkit
from normkit import functional
from normkit.catalog import lookup
from normkit.errors import BackendError, InputError
from normkit.functional import shortcut
from normkit.kernels import cpu


@pytest.fixture
def launches(monkeypatch):
    seen = []

    names = {cpu.loops.forward: "forward", cpu.loops.backward: "backward", cpu.tiles.loop: "tiles"}
    addresses = {cpu.loops.address_of(loop): name for loop, name in names.items()}
    real = cpu.threads.serial

    def counted(address):
        if address not in addresses:
            return real(address)
        return lambda job: seen.append(addresses[address]) or real(address)(job)

    monkeypatch.setattr(cpu.threads, "serial", counted)
    monkeypatch.setattr(cpu.threads, "_openmp_parallel", lambda loop, job, *_: counted(loop)(job))
    monkeypatch.setattr(shortcut, "_launches", {})
    return seen


@for_methods("fused")
@pytest.mark.parametrize("dtype", KERNEL_TYPES, ids=str)
def test_kernels_are_the_default_also_with_float32_parameters(name, dtype, launches):
    y = normkit.create(name, 8)(torch.randn(2, 8, dtype=dtype, requires_grad=True))
    in_forward = len(launches)
    y.sum().backward()
    if "batch_statistics" in lookup(name).traits:  # a statistic takes a pass of its own
        assert "tiles" in launches[:in_forward]
        assert "tiles" in launches[in_forward:]
    else:
        assert launches == ["forward", "backward"]


def test_autocast_and_inference_mode_keep_the_kernel(launches):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), normkit.nn.RMSNorm(8))
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        assert model(torch.randn(2, 8)).dtype == torch.bfloat16
    assert launches == ["forward"]


def test_the_reference_backend_is_scoped_to_its_block_and_thread(launches):
    layer, x = normkit.nn.RMSNorm(8), torch.randn(2, 8)
    with normkit.use_backend("reference"), ThreadPoolExecutor(1) as pool:
        layer(x).sum().backward()
        assert launches == []
        pool.submit(layer, x).result()
    layer(x)
    assert launches == ["forward", "forward"]


class Tagged(torch.Tensor):
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda layer, x: layer(x.double()), "float64"),
        (lambda layer, x: layer(x.as_subclass(Tagged)), "Tagged"),
        (lambda layer, x: layer.to("meta")(x.to("meta")), "meta"),
        (lambda layer, x: torch.vmap(layer)(x), "torch.func"),
        (lambda layer, x: make_fx(layer)(x), "dispatch mode"),
        (lambda layer, x: torch.export.export(layer, (x,)), "exported"),
        (lambda layer, x: functional.crms_norm(x), "no kernel"),
        (lambda layer, x: torch.autograd.grad(layer(x).sum(), x, create_graph=True), "second"),
    ],
)
def test_a_forced_backend_raises_where_auto_falls_back(call, cause):
    layer, x = normkit.nn.RMSNorm(8), torch.randn(2, 8, requires_grad=True)
    call(layer, x)
    with normkit.use_backend("cpu"), pytest.raises(BackendError, match=cause):
        call(layer, x)


def test_a_backend_that_does_not_exist():
    with pytest.raises(normkit.NormkitError, match="mean 'cpu'"), normkit.use_backend("cpus"):
        pass


@for_methods("fused")
def test_triton_refuses_a_tensor_on_the_cpu(name, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    layer, cause = normkit.create(name, 8), "needs a GPU|no Triton kernel"
    with normkit.use_backend("triton"), pytest.raises(BackendError, match=cause):
        layer(torch.randn(2, 8))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_records_the_formula_and_not_a_constant():
    layer, (x, other) = trained("layernorm", 8), torch.randn(2, 3, 8)
    with torch.no_grad():
        assert_near(trace(layer, x)(other), layer(other))


def test_a_dtensor_never_reaches_a_kernel(launches):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh, x, weight = init_device_mesh("cpu", (1,)), torch.randn(4, 8), torch.randn(8)
        sharded = distribute_tensor(x, mesh, [Shard(0)])
        y = functional.rms_norm(sharded, distribute_tensor(weight, mesh, [Replicate()]))
        assert_near(y.full_tensor(), torch.rms_norm(x, [8], weight, 1e-6))
    finally:
        dist.destroy_process_group()
    assert launches == []


def test_a_default_device_or_type_does_not_leak_into_a_launch():
    layer, x = trained("layernorm", 8), torch.randn(2, 8)
    expected = layer(x)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            assert torch.equal(layer(x), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_input_changed_in_place_fails_in_backward():
    x = torch.randn(2, 8, requires_grad=True).clone()
    y = normkit.nn.RMSNorm(8)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: functional.rms_norm(x, torch.ones(4)),
        lambda x: functional.layer_norm(x, None, torch.ones(2, 8)),
        lambda x: functional.rms_norm(x, (8,), torch.ones(8)),
        lambda x: functional.dyt(x, torch.ones(8)),
        lambda x: functional.add_rms_norm(x, x[:1]),
        lambda x: functional.scale_norm(x, torch.ones(0)),
    ],
)
def test_shapes_are_checked_before_any_address_is_used(call):
    with pytest.raises(InputError, match="shape"):
        call(torch.randn(2, 8))


@pytest.mark.parametrize("name", ["rmsnorm", "ms_rmsnorm"])
def test_a_hook_that_compresses_saved_tensors_sends_backward_to_the_formula(name, launches):
    layer, (x, dy) = trained(name, 768), torch.randn(2, 64, 768)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, lambda tensor: tensor):
        y = layer(x.requires_grad_())
    assert_near(torch.autograd.grad(y, x, dy)[0], exact_results(layer, x, dy)[1], 2**-6)
    assert launches == ["forward"]


def test_a_learned_eps_gets_its_gradient():
    eps, x = torch.tensor(0.5, requires_grad=True), torch.randn(3, 8)
    plain = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
    gradients = [
        torch.autograd.grad(y.sum(), eps) for y in (functional.rms_norm(x, eps=eps), plain)
    ]
    assert_near(*gradients)
