"""Kernels among threads, forked workers and caches."""

import os
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_near, exact_results, results, run_python, trained

from normkit import functional
from normkit.kernels.cpu import rows, threads

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and Linux's sysconf")

ONE_STEP = """
    import torch, normkit
    x = torch.randn(64, 1024, requires_grad=True)
    with normkit.use_backend("cpu"):
        y = normkit.create("rmsnorm", 1024)(x)
        y.sum().backward()
    torch.testing.assert_close(y, torch.rms_norm(x, [1024], None, 1e-6))
"""


@pytest.fixture
def thread_count():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("openmp", [True, False])
def test_any_thread_count_with_or_without_openmp(count, openmp, thread_count, monkeypatch):
    if not openmp:
        monkeypatch.setattr(threads, "_openmp_parallel", None)
    thread_count(count)
    layer, (x, dy) = trained("layernorm", 512), torch.randn(2, 333, 512)
    assert_near(results(layer, x, dy), exact_results(layer, x, dy))
    assert threads.count_parts(333, 512) == torch.get_num_threads() == count


@pytest.mark.parametrize("openmp", [True, False])
def test_concurrent_threads(openmp, monkeypatch):
    if not openmp:
        monkeypatch.setattr(threads, "_openmp_parallel", None)
    layer, batches = trained("seednorm", 256), torch.randn(40, 2, 300, 256)
    expected = [results(layer, x, dy) for x, dy in batches]
    with ThreadPoolExecutor(6) as pool:
        assert_near(list(pool.map(lambda batch: results(layer, *batch), batches)), expected)


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_forked_dataloader_worker_after_the_parent_used_threads(backend):
    script = f"""
        import torch, normkit
        torch.set_num_threads(2)
        layer, x = normkit.create("rmsnorm", 1024).requires_grad_(False), torch.randn(256, 1024)
        with normkit.use_backend("{backend}"):
            expected = layer(x).numpy()

        def normalize(batch):
            torch.set_num_threads(2)  # some workers undo the loader's setting of one
            with normkit.use_backend("cpu"):
                return bool(abs(layer(x).numpy() - expected).max() < 1e-5)

        loader = torch.utils.data.DataLoader(
            range(4), num_workers=2, collate_fn=normalize, timeout=60,
            multiprocessing_context="fork",
        )
        print(list(loader))
    """
    assert run_python(script).strip() == "[True, True, True, True]"


@pytest.mark.slow
def test_a_second_process_compiles_nothing():
    exec(textwrap.dedent(ONE_STEP), {})  # this process is the first
    log = run_python(ONE_STEP, env=os.environ | {"NUMBA_DEBUG_CACHE": "1"})
    assert log.count("data loaded") == 5  # three loops and two row functions
    assert "saved" not in log


@pytest.mark.slow
def test_work_on_the_cpu_never_imports_triton():
    trap = """
    import sys, torch

    class Trap:
        def find_spec(name, *_):
            assert "triton" not in name.split("."), name

    sys.meta_path.insert(0, Trap)
    """
    run_python(trap + ONE_STEP + "    normkit.create('powernorm', 1024)(x).sum().backward()")


@pytest.mark.slow
def test_an_install_with_nowhere_to_cache():
    unwritable = """
    from numba.core import caching

    def refuse(locator):
        raise PermissionError("read-only file system")

    caching._CacheLocator.ensure_cache_path = refuse
    """
    assert run_python(unwritable + ONE_STEP, env=os.environ | {"NUMBA_DEBUG_CACHE": "1"}) == ""


def test_a_new_shape_compiles_nothing():
    results(trained("rmsnorm", 8), *torch.randn(2, 3, 8))
    compiled = rows.address.cache_info().misses
    results(trained("rmsnorm", 1300), *torch.randn(2, 5, 211, 1300))
    assert rows.address.cache_info().misses == compiled


@pytest.mark.slow
@linux_only
def test_offsets_beyond_two_to_the_31():
    if os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") < 15 * 2**30:
        pytest.skip("needs 9 GiB of free memory")
    # Pages that are never written cost nothing, so only the outputs take memory.
    x = torch.empty(2**19 + 2, 4096, dtype=torch.bfloat16)
    x[-3:] = torch.randn(3, 4096)
    tail, weight = x[-3:].clone().requires_grad_(), torch.randn(4096)
    y = functional.rms_norm(x.requires_grad_(), weight)
    (dx,) = torch.autograd.grad(y, x, x.detach())
    expected = functional.rms_norm(tail, weight)
    assert torch.equal(y[-3:], expected)
    assert torch.equal(dx[-3:], torch.autograd.grad(expected, tail, tail.detach())[0])
