"""Comparing a Triton kernel with its formula, before it first sees a user's tensors.

Triton compiles on the user's machine, for a GPU and with a version that normkit may never have
met. So each build of a kernel, forward and backward, first runs on made-up rows.
"""

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from normkit.functional.backend import (
    current_backend,
    fall_back,
    on_triton,
    takes_kernel,
    triton_is_installed,
    triton_kernels,
)
from normkit.kernels import Kernel

# call(backend, *by_row, *parameters), which returns a tensor or a tuple of them.
Call = Callable[..., Any]
Tensors = Sequence[Tensor | None]

# By a kernel's name and device: the builds that passed, and what went wrong with one that did not.
_passed: dict[Hashable, set[Hashable]] = {}
_failures: dict[Hashable, str] = {}
_announced: set[str] = set()
_lock = threading.Lock()


def choose_backend(kernel: Kernel, call: Call, by_row: Tensors, parameters: Tensors = ()) -> str:
    """Return the current backend if its kernel can serve a call, and else ``"reference"``."""
    x: Any = by_row[0]
    backend = current_backend()
    serves = takes_kernel((x, *parameters), backend, gpu=True) and (
        not on_triton(x, backend) or trusted(kernel, call, by_row, parameters, backend)
    )
    return backend if serves else "reference"


def trusted(kernel: Kernel, call: Call, by_row: Tensors, parameters: Tensors, backend: str) -> bool:
    """Return whether Triton may serve a call. If not, warn once, or raise if it was forced.

    ``by_row`` has the input, then any other activation or mask. Only their dtypes are read.
    """
    x: Any = by_row[0]
    if not triton_is_installed():
        fall_back("Triton is not installed (pip install triton)", backend)
        return False
    if not _passes(kernel, call, by_row, parameters):
        failure = _failures.get((kernel.name, x.device))
        fall_back(failure or "a kernel must run once before a CUDA graph captures it", backend)
        if failure and failure not in _announced:
            _announced.add(failure)
            warnings.warn(
                f"normkit falls back to PyTorch, as {failure}.", RuntimeWarning, stacklevel=2
            )
        return False
    return True


def _passes(kernel: Kernel, call: Call, by_row: Tensors, parameters: Tensors) -> bool:
    x: Any = by_row[0]
    place, learning = (kernel.name, x.device), torch.is_grad_enabled()
    if place in _failures and place not in _passed:
        return False
    tensors = (*by_row, *parameters)
    types = tuple(None if t is None else (t.dtype, learning and t.requires_grad) for t in tensors)
    try:
        variant = triton_kernels().variant(kernel, x.size(-1))
        build = (variant, kernel.constants[1], kernel.dtype, types)
        if build in _passed.get(place, ()):  # it stays, or a checkpoint's two runs would differ
            return True
        if place in _failures or _capturing(x):
            return False
        # A new thread has none of the caller's modes: autocast, inference, saved-tensor hooks.
        with _lock, ThreadPoolExecutor(1) as pool:
            fault = pool.submit(_compare, call, by_row, parameters, learning).result()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compilers and drivers share no base class
        fault = f"failed to build or run ({type(error).__name__}: {error})"
    if fault:
        _failures[place] = f"the Triton kernel {kernel.name!r} on {x.device} {fault}"
    else:
        _passed.setdefault(place, set()).add(build)
    return not fault


def _capturing(x: Tensor) -> bool:
    """A comparison waits for the GPU, which would break the capture of a CUDA graph."""
    with torch.cuda.device_of(x):
        return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _compare(call: Call, by_row: Tensors, parameters: Tensors, learning: bool) -> str | None:
    """Say how the kernel differs from the formula, which runs on the CPU, if it does."""
    x: Any = by_row[0]
    probes = _probes(by_row, parameters)
    wanted = [learning and t is not None and t.requires_grad for t in (*by_row, *parameters)]
    # The device's own autograd thread may be the caller, if checkpointing repeats a forward.
    with torch.autograd.set_multithreading_enabled(False):
        expected = _results(call, "reference", probes, wanted, torch.device("cpu"))
        actual = _results(call, "triton", probes, wanted, x.device)
    floats = [t for t in (*probes, *expected) if t is not None and t.is_floating_point()]
    # Loose enough for sums that cancel and for a few roundings. A wrong kernel is far off.
    tolerance = max(1e-3, *(4 * torch.finfo(tensor.dtype).eps for tensor in floats))
    for ours, theirs in zip(actual, expected, strict=True):
        scale = theirs.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True).clamp_min(1).double()
        if not torch.allclose(ours / scale, theirs / scale, 0, tolerance, equal_nan=True):
            return f"differs from the formula by {((ours - theirs) / scale).abs().max():.1e}"
    return None


def _probes(by_row: Tensors, parameters: Tensors) -> list[Tensor | None]:
    x: Any = by_row[0]
    width, generator = x.size(-1), torch.Generator().manual_seed(0)
    rows = min(max(3, 2**16 // width), 67)
    # Every other row is small, so that its dot product with a parameter leaves a tanh unsaturated.
    sizes = torch.where(torch.arange(rows) % 2 == 0, 1.0, width**-0.5)[:, None]

    def rows_like(tensor: Tensor) -> Tensor:
        if tensor.dtype == torch.bool:
            return torch.arange(rows) % 3 != 1
        return (sizes * (_normal((rows, width), generator) + 0.5)).to(tensor.dtype)

    def values_like(tensor: Tensor) -> Tensor:
        values = _normal(tensor.shape, generator)
        return (values.abs() + 0.5 if tensor.numel() == 1 else values).to(tensor.dtype)

    made = [None if tensor is None else rows_like(tensor) for tensor in by_row]
    return made + [None if tensor is None else values_like(tensor) for tensor in parameters]


def _results(
    call: Call, backend: str, probes: Tensors, wanted: Sequence[bool], device: torch.device
) -> list[Tensor]:
    """Return the outputs, and the gradients through the first output and through all."""
    tensors = [
        None if probe is None else probe.to(device, copy=True).requires_grad_(want)
        for probe, want in zip(probes, wanted, strict=True)
    ]
    result = call(backend, *tensors)
    outputs = list(result) if isinstance(result, tuple) else [result]
    leaves = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
    results, generator, loss = list(outputs), torch.Generator().manual_seed(1), 0.0
    for y in outputs if leaves else ():
        loss = (y * _normal(y.shape, generator).to(y)).sum() + loss
        results += torch.autograd.grad(loss, leaves, retain_graph=True)
    return [tensor.detach().cpu() for tensor in results]


def _normal(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32)
