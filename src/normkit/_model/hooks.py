"""Watching a forward pass through hooks that are gone afterwards."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from normkit._model.inputs import Example


class StopForward(BaseException):
    """Ends a forward pass that has shown what was wanted of it. No model catches it."""


@contextlib.contextmanager
def around_forward(
    modules: Iterable[tuple[str, nn.Module]],
    before: Callable[[str, tuple[Any, ...], dict[str, Any]], object] | None = None,
    after: Callable[[str, Any], Any] | None = None,
) -> Iterator[None]:
    """Call back just before and after each ``forward``, inside any hooks that it already has.

    Meanwhile torch's transformer layers leave their fast path, which calls no child module and
    passes nested tensors on.

    Args:
        modules: Pairs of a name and a module.
        before: Gets the name, the arguments and the keyword arguments.
        after: Gets the name and the output. What it returns, unless None, replaces that output.
    """
    with contextlib.ExitStack() as stack:
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        for name, module in modules:
            if isinstance(module, torch.jit.ScriptModule):
                continue

            def entering(_: nn.Module, args: Any, kwargs: Any, name: str = name) -> None:
                if before:
                    before(name, args, kwargs)

            def leaving(_: nn.Module, args: Any, output: Any, name: str = name) -> Any:
                return after(name, output) if after else None

            stack.enter_context(module.register_forward_pre_hook(entering, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(leaving, prepend=True))
        yield


def in_call_order(model: nn.Module, names: Sequence[str], example: Example) -> list[str]:
    """Return those of the named modules that the example calls."""
    called: list[str] = []
    modules = [(name, model.get_submodule(name)) for name in names]
    with around_forward(modules, lambda name, *_: called.append(name)):
        example.run_or_explain(model)
    return list(dict.fromkeys(called))


def sole_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Return a call's one argument that is not None, if it is a tensor."""
    given = [value for value in (*args, *kwargs.values()) if value is not None]
    return given[0] if len(given) == 1 and isinstance(given[0], Tensor) else None
