"""Running a user's model so that neither it nor the process keeps a trace."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


@contextlib.contextmanager
def preserved(model: nn.Module, *, random_state: bool = True) -> Iterator[None]:
    """Put back the model's modes and buffers afterwards: some modules count or observe in eval too.

    Args:
        model: Any module.
        random_state: Also put back the generators of Python, NumPy and torch.
    """
    modes = [(module, module.training) for module in model.modules()]
    with contextlib.ExitStack() as undo:
        for module, mode in modes:
            undo.callback(_set_mode, module, mode)
            if module._buffers:
                undo.enter_context(_preserved_buffers(module))
        if random_state:
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            for device in _accelerators(model):
                backend = torch.get_device_module(device)
                undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        # A weight that autocast keeps from a pass without gradients would get none in the next.
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


@contextlib.contextmanager
def evaluating(
    model: nn.Module, *, training: bool | None = False, seeded: bool = True
) -> Iterator[None]:
    """Run the model eagerly, in one mode and without gradients, and leave it :func:`preserved`.

    Args:
        model: Any module.
        training: Use training mode, and not eval. None leaves each module in its own.
        seeded: Make the same random draws each time. Otherwise they come from the user's
            generators, and advance them.
    """
    with contextlib.ExitStack() as stack:
        # Under inference mode composite operations stay whole, and a recording would differ.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(preserved(model, random_state=seeded))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if seeded:
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            for device in _accelerators(model):
                state = torch.Generator(device).manual_seed(0).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
        if training is not None:
            for module in model.modules():
                _set_mode(module, training)
        yield


def synchronize(device: torch.device) -> None:
    """Wait until a device has done all the work that it was given."""
    if device.type == "mps":  # there is only one, so this takes no argument
        torch.mps.synchronize()
    elif device.type not in ("cpu", "meta"):
        torch.get_device_module(device).synchronize(device)


def _set_mode(module: nn.Module, training: bool) -> None:
    if module.training != training:  # not train(), which some modules override to merge weights
        module.training = training


def _accelerators(model: nn.Module) -> set[torch.device]:
    kind = getattr(torch.accelerator.current_accelerator(), "type", None)
    return {p.device for p in model.parameters() if p.device.type == kind} if kind else set()


@contextlib.contextmanager
def _preserved_buffers(module: nn.Module) -> Iterator[None]:
    kept = [
        (name, buffer, buffer.detach().clone())
        for name, buffer in module._buffers.items()
        if buffer is not None and not nn.parameter.is_lazy(buffer) and not buffer.is_meta
    ]
    numbers = {key: value for key, value in vars(module).items() if isinstance(value, int | Tensor)}
    try:
        yield
    finally:
        for name, buffer, values in kept:
            if module._buffers[name] is not buffer:
                module._buffers[name] = buffer
                vars(module).update(numbers)  # a cache that was rebuilt has its length beside it
            # Through data: a write that autograd saw would spoil a backward that is still to come.
            if buffer.shape != values.shape:
                buffer.data = values
            elif not (type(buffer) is Tensor and (buffer.is_sparse or torch.equal(buffer, values))):
                buffer.data.copy_(values)


@contextlib.contextmanager
def safe_group_norm(model: nn.Module) -> Iterator[None]:
    """Give the model's GroupNorms :func:`contiguous_if_frozen` for a while."""
    with contextlib.ExitStack() as stack:
        for module in group_norms(model):
            stack.enter_context(module.register_forward_pre_hook(contiguous_if_frozen))
        yield


def group_norms(model: nn.Module) -> list[nn.Module]:
    """Return the modules that may call torch's GroupNorm."""
    modules = (m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule))
    return [module for module in modules if hasattr(module, "num_groups")]


def contiguous_if_frozen(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Pre-hook: torch's CPU GroupNorm segfaults in backward on frozen channels-last input."""
    x = args[0] if args else None
    if isinstance(x, Tensor) and x.is_cpu and torch.is_grad_enabled() and not x.requires_grad:
        return (x.contiguous(), *args[1:])
    return None
