"""Evaluating a formula, through its kernel where that gives the same numbers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normkit.functional.autograd import Formula, bind, reference, run_backend
from normkit.functional.backend import current_backend, fall_back, on_triton, takes_kernel
from normkit.functional.self_check import trusted
from normkit.functional.shortcut import shortcut
from normkit.kernels import FLOAT32, Kernel


def with_kernel(plan: Callable[..., Kernel]) -> Callable[[Formula], Formula]:
    """Give a formula a kernel, which :func:`evaluate` then runs in its place where it can.

    Args:
        plan: Takes the formula's arguments, checks them, and returns the kernel's settings. Its
            answer is cached, so it may depend only on the options, on the dtype and width of
            ``x``, and on the parameters' dtypes and shapes.
    """

    def attach(formula: Any) -> Formula:
        formula.plan = plan
        return formula

    return attach


def evaluate(
    formula: Any, x: Tensor, *parameters: Tensor | None, options: tuple[Any, ...] = ()
) -> Tensor:
    """Return ``formula(x, *parameters, *options)``, contiguous and in the dtype of ``x``.

    The formula gets its tensors in float32 or wider.
    """
    if not hasattr(formula, "plan"):
        fall_back("this method has no kernel", current_backend())
        return reference(bind(formula, options), None, x, parameters)
    y = shortcut(formula, options, x, parameters)
    return plan_and_run(formula, options, x, parameters) if y is None else y


def plan_and_run(
    formula: Any,
    options: tuple[Any, ...],
    x: Tensor,
    parameters: Sequence[Tensor | None],
    residual: Tensor | None = None,
) -> Any:
    """Check a call, choose its backend, and run it. The arguments are those of ``shortcut``."""
    kernel, backend = formula.plan(x, *parameters, *options), current_backend()
    run = functools.partial(run_backend, bind(formula, options), kernel)
    if isinstance(kernel.constants[0], Tensor):  # it may want a gradient
        fall_back("kernels take eps as a number", backend)
    elif takes_kernel((x, residual, *parameters), backend, gpu=True):
        if not on_triton(x, backend):
            return run(backend, x, residual, *parameters)
        # torch's own operation costs less to launch, which decides at most models' widths.
        prefers_torch = backend == "auto" and residual is None
        if prefers_torch and (y := _by_torch(kernel, x, parameters)) is not None:
            return y
        if trusted(kernel, run, (x, residual), parameters, backend):
            return run(backend, x, residual, *parameters)
    return run("reference", x, residual, *parameters)


def _by_torch(kernel: Kernel, x: Tensor, parameters: Sequence[Tensor | None]) -> Tensor | None:
    """Return the kernel's result from one operation of torch's, or None if it has none."""
    if kernel.name not in ("layer_norm", "rms_norm", "weightless_rms_norm"):
        return None
    (weight, bias), (eps, rounding) = parameters, kernel.constants
    zero_centered = weight is not None and kernel.offsets[0] != 0
    mixed = any(tensor is not None and tensor.dtype != x.dtype for tensor in parameters)
    centred = kernel.name == "layer_norm"
    if zero_centered or mixed or rounding != FLOAT32 or (bias is not None and not centred):
        return None
    if torch.is_autocast_enabled(x.device.type):  # it would return float32
        with torch.autocast(x.device.type, enabled=False):
            return _by_torch(kernel, x, parameters)
    if centred:
        return torch.layer_norm(x, x.shape[-1:], weight, bias, eps).contiguous()
    return torch.rms_norm(x, x.shape[-1:], weight, eps).contiguous()
