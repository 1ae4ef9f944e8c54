"""What only the Triton kernels can get wrong: rows cut into blocks, and the edges of a tile."""

import pytest
import torch
from support import assert_near, exact_results, results, trained
from support.gpu import INTERPRETED, runs_kernels

import normkit
from normkit import functional

pytest.importorskip("triton")
pytestmark = runs_kernels

from normkit.functional import self_check  # noqa: E402
from normkit.kernels.triton import launch  # noqa: E402

MEASURED = ["layernorm", "rmsnorm", "srmsnorm", "scalenorm", "bhyt", "ms_layernorm", "ms_rmsnorm"]
on_a_gpu = pytest.mark.skipif(INTERPRETED, reason="needs a GPU")


@pytest.fixture(autouse=True)
def _forced(monkeypatch):
    monkeypatch.setattr(self_check, "_passes", lambda *arguments: True)
    with normkit.use_backend("triton"):
        yield


@pytest.mark.parametrize("name", [*MEASURED, "seednorm"])
@pytest.mark.parametrize("width", [8192, 8193])
def test_the_widest_row_in_one_block_and_the_next(name, width):
    layer, (x, dy) = trained(name, width), torch.randn(2, 2, width) + 1
    if name == "seednorm":
        layer.beta.data /= 20  # in float32 a gate near 1 leaves 1 - gate² few digits
    assert_near(results(layer, x, dy), exact_results(layer, x, dy))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_heads_of_several_blocks(dtype):
    layer, (x, dy) = trained("seednorm", 4200, num_heads=2), torch.randn(2, 3, 4200).to(dtype)
    layer.beta.data /= 5  # or the gate saturates, and has no gradient to get wrong
    assert_near(results(layer, x, dy), exact_results(layer, x, dy))


def test_add_and_norm_of_a_wide_row():
    layer, (x, residual, dy, d_total) = trained("layernorm", 9000), torch.randn(4, 2, 9000)
    y, total = layer(x.requires_grad_(), residual=residual)
    (dx,) = torch.autograd.grad([y, total], x, [dy, d_total])
    expected = exact_results(layer, x + residual, dy)
    assert_near([y, total, dx], [expected[0], x + residual, expected[1] + d_total])


def test_a_wide_constant_row_gives_the_bias_exactly():
    layer = trained("layernorm", 9000)
    assert torch.equal(layer(torch.full((1, 9000), -3e38))[0], layer.bias)


@pytest.mark.parametrize("width", [40, 9000])
def test_more_tiles_than_a_grid_may_have_programs(width, monkeypatch):
    monkeypatch.setattr(launch, "_MOST_PROGRAMS", 2)
    layer, (x, dy) = trained("layernorm", width), torch.randn(2, 3 + 5000 // width, width)
    assert_near(results(layer, x, dy), exact_results(layer, x, dy))


@pytest.mark.parametrize("name", ["layernorm", "rmsnorm", "scalenorm", "bhyt", "seednorm", "eln"])
def test_without_eps_the_zeros_beyond_an_edge_spread_no_nan(name):
    layer, (x, dy) = trained(name, 13, eps=0.0), torch.randn(2, 3, 13) + 3
    if name == "eln":
        layer.beta.data.zero_()
    assert_near(results(layer, x, dy), exact_results(layer, x, dy), floor=1)


def test_a_transposed_gradient_for_both_outputs():
    layer, (x, residual, dy, d_total) = trained("rmsnorm", 24), torch.randn(4, 24, 7).mT
    outputs = layer(x.requires_grad_(), residual=residual)
    (dx,) = torch.autograd.grad(outputs, x, [dy, d_total])
    assert_near(dx, exact_results(layer, x + residual, dy)[1] + d_total)


@pytest.mark.parametrize("name", ["layernorm", "dyt", "powernorm", "unifiednorm"])
def test_nothing_is_launched_for_no_rows(name, monkeypatch):
    layer, x = trained(name, 24), torch.randn(0, 24)
    for loop in (launch.loops.forward, launch.loops.backward):
        monkeypatch.setattr(loop, "run", None)
    assert results(layer, x, x)[0].shape == x.shape


def test_the_tensors_own_device_is_current_in_a_launch(monkeypatch):
    entered, x = [], torch.randn(2, 8)
    real = torch.cuda.device_of
    monkeypatch.setattr(torch.cuda, "device_of", lambda t: entered.append(t.device) or real(t))
    functional.rms_norm(x)
    assert entered == [x.device]


@pytest.mark.skipif(INTERPRETED or torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_gpu():
    layer, (x, dy) = trained("seednorm", 70).to("cuda:1"), torch.randn(2, 5, 70, device="cuda:1")
    assert_near(results(layer, x, dy), exact_results(layer, x, dy))


@on_a_gpu
def test_offsets_beyond_two_to_the_31():
    if torch.cuda.mem_get_info()[0] < 15 * 2**30:
        pytest.skip("needs 15 GiB of free memory")
    x, weight = torch.randn(2**19 + 2, 4096, dtype=torch.bfloat16), torch.randn(4096)
    tail = x[-3:].clone().requires_grad_()
    y, expected = functional.rms_norm(x.requires_grad_(), weight), functional.rms_norm(tail, weight)
    assert_near(y[-3:], expected)
    (dx,) = torch.autograd.grad(y, x, x.detach())
    assert_near(dx[-3:], torch.autograd.grad(expected, tail, tail.detach())[0])


def test_the_benchmark_runs(capsys):
    import gpu_speed

    cases = ["add+rmsnorm", "unifiednorm"]
    with normkit.use_backend("auto"):
        gpu_speed.main(["--no-tests", "--shapes", "4x32", "--types", "float32", "--only", *cases])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [row[0] for row in rows] == [f"| {case}" for case in cases]
    assert all(float(row[3]) > 0 for row in rows)
