"""What one forward pass shows about norms: how modules are called, and functional calls."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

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


def sole_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Return a call's one argument that is not None, if it is a tensor."""
    given = [value for value in (*args, *kwargs.values()) if value is not None]
    return given[0] if len(given) == 1 and isinstance(given[0], Tensor) else None


@contextlib.contextmanager
def around_forward(
    modules: Iterable[tuple[str, nn.Module]],
    before: Callable[[str, tuple[Any, ...], dict[str, Any]], None],
    after: Callable[[str, Any], None],
) -> Iterator[None]:
    """Call back just before and after each ``forward``, inside any hooks that it already has."""
    with contextlib.ExitStack() as stack:
        for name, module in modules:
            if isinstance(module, torch.jit.ScriptModule):
                continue

            def entering(_: nn.Module, args: Any, kwargs: Any, name: str = name) -> None:
                before(name, args, kwargs)

            def leaving(_: nn.Module, args: Any, output: Any, name: str = name) -> None:
                after(name, output)

            stack.enter_context(module.register_forward_pre_hook(entering, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(leaving, prepend=True))
        yield


class Watch(TorchFunctionMode):
    """Runs the example once and keeps what it saw."""

    def __init__(self, model: nn.Module, example: Example) -> None:
        super().__init__()
        self.usage: dict[str, Usage] = {}
        self.function_calls: list[FunctionCall] = []
        self._running = [""]
        with around_forward(model.named_modules(), self._enter, self._leave), self:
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
