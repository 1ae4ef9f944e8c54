"""Listening to a forward pass at its norms, sums, products and attention.

Hooks alone miss much: a residual sum is a ``+`` in some ``forward``, and so is many a norm. A
:class:`Key` names such a call in a way that holds from one pass to the next.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normkit._model.detect.usage import NORM_FUNCTIONS
from normkit._model.hooks import around_forward


class Key(NamedTuple):
    """The ``call``-th event of a kind, counted within the norm or module ``name``."""

    kind: str  # "module", "norm", "sum", "product" or "attention"
    name: str
    call: int


class Call(NamedTuple):
    function: Any  # None for a module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


After = Callable[[Any], None]
# It is told of a call before the call runs, and may return a function that wants the result.
Listener = Callable[[Key, Call], After | None]

_NAMES = {
    "sum": ("add", "add_", "__add__", "__radd__", "__iadd__", "addcmul", "addcmul_", "lerp"),
    "product": ("mul", "__mul__", "__rmul__"),
    "attention": ("softmax", "scaled_dot_product_attention", "multi_head_attention_forward"),
}
_KINDS = {
    getattr(namespace, name): kind
    for kind, names in _NAMES.items()
    for name in names
    for namespace in (torch, Tensor, nn.functional)
    if name in dir(namespace)
}


class Taps(TorchFunctionMode):
    """Tells a listener of one forward pass. What happens inside a norm is the norm's own affair."""

    def __init__(self, model: nn.Module, norms: Collection[str], listener: Listener) -> None:
        super().__init__()
        self.counts = Counter[tuple[str, str]]()
        self._model, self._norms, self._listener = model, norms, listener
        self._running: list[tuple[str, After | None]] = []
        self._in_norm = False

    @contextlib.contextmanager
    def attached(self, *, functions: bool = True) -> Iterator[None]:
        """Without ``functions`` only modules are reported, which costs the model less."""
        modules = [
            (name, module)
            for name, module in self._model.named_modules()
            if not name or name in self._norms or (functions and not _is_torch_leaf(module))
        ]
        mode = self if functions else contextlib.nullcontext()
        with around_forward(modules, self._enter, self._leave), mode:
            yield

    def _tell(self, kind: str, name: str, call: Call) -> After | None:
        key = Key(kind, name, self.counts[kind, name])
        self.counts[kind, name] += 1
        return self._listener(key, call)

    def _enter(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._in_norm:
            self._in_norm = name in self._norms
            with torch._C.DisableTorchFunction():
                after = self._tell(
                    "norm" if self._in_norm else "module", name, Call(None, args, kwargs)
                )
            self._running.append((name, after))

    def _leave(self, name: str, output: Any) -> None:
        if self._in_norm and name != self._running[-1][0]:
            return
        self._in_norm = False
        while (left := self._running.pop())[0] != name:  # an inner call raised, and was caught
            pass
        if after := left[1]:
            with torch._C.DisableTorchFunction():
                after(output)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, after = kwargs or {}, None
        if self._running and not self._in_norm:
            caller = self._running[-1][0]
            if func in NORM_FUNCTIONS:
                name = f"{caller}.{NORM_FUNCTIONS[func]}()".lstrip(".")
                if name in self._norms:
                    after = self._tell("norm", name, Call(func, args, kwargs))
            elif func in _KINDS and _concerns_a_signal(_KINDS[func], args):
                after = self._tell(_KINDS[func], caller, Call(func, args, kwargs))
        result = func(*args, **kwargs)
        if after:
            after(result)
        return result


def _is_torch_leaf(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.") and not module._modules


def _concerns_a_signal(kind: str, args: tuple[Any, ...]) -> bool:
    """Arithmetic on masks and positions differs from batch to batch, and must not be counted."""
    if kind == "attention":
        return True
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    signals = [t for t in tensors if t.is_floating_point() and t.dim() > 1 and not t.is_nested]
    if kind == "product":
        return bool(signals)
    return len(signals) > 1 and any(other.shape == signals[0].shape for other in signals[1:])


def terms(call: Call) -> tuple[Tensor, Tensor]:
    """Return the two tensors that a sum adds up."""
    name, (first, second, *rest) = call.function.__name__, call.args
    if name.startswith("addcmul"):
        return first, call.kwargs.get("value", 1) * second * (*rest, call.kwargs.get("tensor2"))[0]
    if name == "lerp":
        weight: Any = (*rest, call.kwargs.get("weight"))[0]
        return (1 - weight) * first, weight * second
    return first, second * call.kwargs["alpha"] if "alpha" in call.kwargs else second
