"""The kernels, compiled for 64-bit Arm. That shows nothing in them is x86's alone; it runs none."""

import re

import llvmlite.binding as llvm
import numba
import pytest

from normkit.kernels import BFLOAT16, FLOAT16, FLOAT32
from normkit.kernels.cpu import jit, rows
from normkit.kernels.cpu.methods import dyt
from normkit.kernels.cpu.vision import group_norm, sweeps

TRIPLE = "aarch64-unknown-linux-gnu"


def arm_assembly(function, signature):
    """Return a function's code for a plain Armv8, from the IR that Numba emits here."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        machine = llvm.Target.from_triple(TRIPLE).create_target_machine(cpu="generic", opt=3)
    except RuntimeError:
        pytest.skip("this llvmlite was built without Arm")
    text = numba.cfunc(signature, **jit._OPTIONS)(function).inspect_llvm()
    assert "llvm.x86" not in text
    assert " asm " not in text
    module = llvm.parse_assembly(re.sub(r'"target-(cpu|features)"="[^"]*"', "", text))
    module.triple, module.data_layout = TRIPLE, str(machine.target_data)
    module.verify()
    return machine.emit_assembly(module)


def test_a_kernel_with_every_conversion_and_tanh_compiles(monkeypatch):
    monkeypatch.setattr(rows, "inner_address", arm_assembly)
    types = BFLOAT16, FLOAT16, FLOAT32
    assembly = rows.address.__wrapped__(dyt.dyt_backward, rows.known(768, 0), *types)
    assert "prfm" in assembly  # Arm's prefetch
    assert not re.search(r"\bbl\s+__(extend|trunc|gnu)", assembly)  # helpers that Numba lacks


def test_a_masked_sweep_over_a_feature_map_compiles(monkeypatch):
    monkeypatch.setattr(sweeps, "native_address", arm_assembly)
    form = sweeps.Form(True, 2, BFLOAT16, FLOAT16, FLOAT16)
    assembly = sweeps.address.__wrapped__(group_norm.silu_gradient, form)
    assert re.search(r"fmla\s+v\d+\.4s", assembly)  # on vectors
    assert not re.search(r"\bbl\s+__(extend|trunc|gnu)", assembly)
