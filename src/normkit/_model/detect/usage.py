"""What one forward pass shows about norms: how modules are called, and functional calls."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from normkit._model.hooks import around_forward, sole_input
from normkit._model.inputs import Example

_FUNCTIONS = ("layer_norm", "rms_norm", "group_norm", "batch_norm", "instance_norm")
NORM_FUNCTIONS = {
    getattr(namespace, name): name for namespace in (nn.functional, torch) for name in _FUNCTIONS
}


@dataclass
class Usage:
    """How a module was called."""

    shapes: list[torch.Size] = field(default_factory=list)
    extra_arguments: bool = False  # some call passed a value besides the input


class FunctionCall(NamedTuple):
    function: str
    caller: str
    dim: int
    eps: float | None


class Watch(TorchFunctionMode):
    """Runs each example once and keeps what it saw."""

    def __init__(self, model: nn.Module, examples: Iterable[Example]) -> None:
        super().__init__()
        self.usage: dict[str, Usage] = {}
        self.function_calls: list[FunctionCall] = []
        self.used: set[int] = set()  # the ids of parameters that went into some operation
        self._running = [""]
        with around_forward(model.named_modules(), self._enter, self._leave), self:
            for example in examples:
                example.run_or_explain(model)

    def _enter(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._running.append(name)
        usage, x = self.usage.setdefault(name, Usage()), sole_input(args, kwargs)
        if x is None:
            usage.extra_arguments = True
        elif not x.is_nested:
            usage.shapes.append(x.shape)

    def _leave(self, name: str, output: Any) -> None:
        self._running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") != "__get__":  # as for a weight's dtype
            self.used |= {id(x) for x in (*args, *kwargs.values()) if isinstance(x, nn.Parameter)}
        if func in NORM_FUNCTIONS and args:
            self._note(NORM_FUNCTIONS[func], func, args, kwargs)
        return func(*args, **kwargs)

    def _note(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        x = args[0]
        if isinstance(x, nn.Parameter) or isinstance(x._base, nn.Parameter):
            return  # weight standardization, which borrows the function
        default = inspect.signature(getattr(nn.functional, name)).parameters["eps"].default
        floats = [value for value in args if isinstance(value, float)]  # eps is always the last
        eps = kwargs.get("eps", floats[-1] if floats else default)
        dim = x.size(-1 if name in ("layer_norm", "rms_norm") else 1)
        call = FunctionCall(name, self._running[-1], dim, eps)
        if call not in self.function_calls:
            self.function_calls.append(call)
