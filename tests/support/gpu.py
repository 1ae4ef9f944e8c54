"""Where the Triton kernels' tests run: on a GPU, or else in Triton's interpreter."""

import dataclasses
import os

import numpy as np
import pytest
import torch

import normkit

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"

WITHOUT_KERNELS = {"masked_batchnorm", "repbn", "prepbn", "onlinenorm"}
NAMES = [  # the kernels for feature maps are the CPU's alone
    method.name
    for method in normkit.methods("token")
    if "fused" in method.traits and method.name not in WITHOUT_KERNELS
]

runs_kernels = [
    pytest.mark.skipif(
        not (INTERPRETED or torch.cuda.is_available()), reason="needs a GPU or TRITON_INTERPRET=1"
    ),
    pytest.mark.usefixtures("device"),
]


def round_as_a_gpu_does(monkeypatch):
    """The interpreter truncates to bfloat16. Rounding to nearest keeps the CPU's tolerances."""
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def to_nearest(values, source, target, mode):
        if (source, target) == (tl.bfloat16, tl.float32):
            return values.astype(np.uint32) << 16
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
        return convert(values, source, target, mode)

    monkeypatch.setattr(interpreter, "_convert_float", to_nearest)


def hurry_the_interpreter(monkeypatch):
    """Its time goes by the operation, whatever the tile's size, and into patching its language."""
    from triton.runtime import interpreter

    from normkit.kernels.triton import launch

    patch, start, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once_a_launch(function):
        package = function.__module__.partition(".")[0]
        if package not in patched:
            patched.add(package)
            return patch(function)
        return None

    def launch_afresh(*arguments, **options):
        patched.discard("normkit")
        return start(*arguments, **options)

    class FewTiles(launch._Job):
        """Six tiles each way still take every loop round. NumPy would drift down a taller one."""

        def __init__(self, *arguments):
            super().__init__(*arguments)
            rows, block, heads = self.tiling[:3]
            rows <<= (max(self.tiles - 1, 0) // 6).bit_length()
            block <<= ((self.blocks // heads - 1) // 6).bit_length()
            self.cut(self.tiling._replace(rows=min(rows, 4096, 2**20 // block), block=block))

    builder = interpreter.interpreter_builder  # it works out overflows, and then ignores them
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    monkeypatch.setattr(builder, "options", options)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once_a_launch)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    monkeypatch.setattr(launch, "_Job", FewTiles)
