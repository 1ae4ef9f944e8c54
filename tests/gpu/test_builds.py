"""Compiling the kernels for GPUs that are not here, from the arguments of real launches."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
from support.gpu import INTERPRETED

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")

from triton.backends.compiler import GPUTarget  # noqa: E402

from normkit.kernels import BFLOAT16, Kernel  # noqa: E402
from normkit.kernels import triton as kernels  # noqa: E402
from normkit.kernels.triton import tiles  # noqa: E402

TARGETS = {"sm_90": GPUTarget("cuda", 90, 32), "gfx942": GPUTarget("hip", "gfx942", 64)}

# A kernel, its parameters (v: a value a channel, s: a scalar, -: none), and a width. A method that
# holds whole rows is built at its widest, where it needs the most registers.
CASES = {
    "layer_norm": (Kernel("layer_norm", (1e-5, 0)), "vv", 8192),
    "rms_norm": (Kernel("rms_norm", (1e-6, BFLOAT16)), "v-", 8192),
    "weightless_rms_norm": (Kernel("weightless_rms_norm", (1e-6, 0)), "--", 100),
    "memory_sharing": (Kernel("memory_sharing", (1e-6, 0)), "", 64),
    "centred_memory_sharing": (Kernel("memory_sharing", (1e-6, 1)), "", 768),
    "scale_norm": (Kernel("scale_norm", (1e-5, 0)), "s", 8192),
    "seed_norm": (Kernel("seed_norm", (1e-6, 1)), "vvv", 4096),
    "dyt": (Kernel("dyt"), "vvs", 768),
    "eln": (Kernel("eln", (1e-5, 0)), "v-s", 768),
    "bhyt": (Kernel("bhyt", (1e-6, 10)), "vs", 8192),
    "channel_affine": (Kernel("channel_affine"), "vvv", 768),
    "wide": (Kernel("layer_norm", (1e-5, 0)), "vv", 20_000),
    "heads": (Kernel("seed_norm", (1e-6, 12)), "vvv", 768),
    "unaligned": (Kernel("layer_norm", (1e-5, 0)), "vv", 4095),
    "one channel": (Kernel("layer_norm", (0, 0)), "--", 1),
}


@pytest.fixture(params=TARGETS)
def builds(request, monkeypatch):
    """Compile each launch as Triton's runtime would for the target, and run none."""
    built, target = [], TARGETS[request.param]
    driver = SimpleNamespace(
        get_current_device=lambda: request.param,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )

    run = triton.JITFunction.run

    def build(loop, *arguments, grid, warmup, **options):
        (programs,) = grid
        assert 0 < programs * options["num_warps"] * target.warp_size < 2**32
        built.append(run(loop, *arguments, grid=grid, warmup=True, **options))

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", build)
    return built


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def step(case, rows, dtype=torch.bfloat16, *, add=False):
    kernel, kinds, width = CASES[case]
    x = empty(rows, width, dtype=dtype)
    parameters = [None if kind == "-" else empty(width if kind == "v" else 1) for kind in kinds]
    y, total, saved = kernels.forward(kernel, x, parameters, x if add else None)
    kernels.backward(kernel, x, parameters, saved, y, total, [True, *(k != "-" for k in kinds)])


def surrogate_step(rows):
    x, mask, vector = empty(rows, 768), empty(rows, dtype=torch.bool), empty(768, dtype=torch.float)
    kernels.channelwise.square_sums(x, mask)
    kernels.channelwise.rescaled(x, vector, vector)
    kernels.channelwise.gradient_sums(x, x, mask)
    kernels.channelwise.corrected(x, x, mask, vector, vector)


def assert_sound(built):
    assert built
    for kernel in built:
        ir = kernel.asm["ttir"]
        assert kernel.src.signature["rows"] == "i64"
        assert re.search(r"%rows: i64 loc", ir)  # with no attribute, such as divisibility
        for operation in ("arith.muli", "tt.addptr"):
            assert not re.search(rf"{operation} .*i32", ir)
        assert "atomic" not in ir
        assert "f64" not in ir
        assert not re.search(r"arith\.(add|sub|mul|div)f .*f16", ir)
        assert spilled(kernel) == 0


def spilled(kernel):
    """Return how many bytes of a thread's registers went to memory."""
    if "amdgcn" in kernel.asm:
        return int(re.search(r"private_segment_fixed_size: +(\d+)", kernel.asm["amdgcn"])[1])
    (cubin,) = (path for name, path in kernel.metadata_group.items() if name.endswith(".cubin"))
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def test_every_method_is_built():
    assert set(tiles.METHODS) <= {*CASES, "square_sums", "gradient_sums", "rescale"}


@pytest.mark.parametrize("case", CASES)
def test_a_method_builds_with_wide_offsets_and_spills_nothing(case, builds):
    step(case, 100)
    assert_sound(builds)


@pytest.mark.parametrize("case", ["layer_norm", "seed_norm", "dyt", "wide", "heads"])
def test_rows_are_read_16_bytes_at_a_time(case, builds):
    step(case, 100)
    for kernel in builds:
        code = kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]
        assert re.search(r"ld\.global\.v4\.b32|_load_dwordx4", code)


def test_add_and_norm_builds(builds):
    step("layer_norm", 100, torch.float32, add=True)
    assert_sound(builds)


def test_the_passes_of_running_statistics_build(builds):
    surrogate_step(100)
    assert_sound(builds)


def test_a_new_row_count_compiles_nothing(builds):
    def built_for(rows):
        builds.clear()
        for case in ("weightless_rms_norm", "heads", "wide", "one channel"):
            step(case, rows)
        surrogate_step(rows)
        return [kernel.hash for kernel in builds]

    first = built_for(100)
    for rows in (1, 2, 16, 17, 4096, 50_001):
        assert built_for(rows) == first


def test_more_than_two_to_the_31_rows(builds, request):
    step("memory_sharing", 100, torch.float16)
    step("memory_sharing", 2**31 + 1, torch.float16)
    assert_sound(builds)
    if "sm_90" in request.node.name:  # for AMD, Triton builds once more when a tensor passes 2 GiB
        assert [kernel.hash for kernel in builds[:2]] == [kernel.hash for kernel in builds[2:]]
