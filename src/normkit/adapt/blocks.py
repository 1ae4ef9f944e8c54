"""A model's blocks, and what each is called with while those before it are being changed."""

import collections
import contextlib
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from normkit._model.batches import padding_of
from normkit._model.detect.sites import Site
from normkit._model.detect.usage import around_forward
from normkit._model.inputs import Example, tensors_in
from normkit._model.moments import StopForward
from normkit._model.select import ancestors
from normkit._model.trace.recording import projections_in_sight

_LISTS = nn.ModuleList | nn.ModuleDict | nn.Sequential


def repeated_blocks(model: nn.Module, norms: Iterable[Site]) -> list[str]:
    """Name the outermost members of lists that hold norms and have a sibling of their class.

    Failing those, any such members are the blocks, or else the model itself.
    """
    around = dict.fromkeys(name for site in norms for name in ancestors(site.name) if name)
    kinds = {}
    for name in around:
        module, parent = model.get_submodule(name), ancestors(name)[-1]
        is_called = not isinstance(module, nn.ModuleList | nn.ModuleDict)
        if is_called and isinstance(model.get_submodule(parent), _LISTS):
            kinds[name] = (parent, type(module))
    counts = collections.Counter(kinds.values())
    chosen = {name for name, kind in kinds.items() if counts[kind] > 1} or set(kinds)
    return [name for name in kinds if name in chosen and chosen.isdisjoint(ancestors(name))] or [""]


def in_call_order(model: nn.Module, names: Sequence[str], example: Example) -> list[str]:
    """Return those of the modules that the example calls."""
    called: list[str] = []
    modules = [(name, model.get_submodule(name)) for name in names]
    with around_forward(modules, lambda name, *_: called.append(name), lambda *_: None):
        example.run_or_explain(model)
    return list(dict.fromkeys(called))


class Feed:
    """One batch on its way through the blocks.

    While each block reads only the one before it, and tensors that the first of them got too, one
    forward pass shows the calls of them all. After any other block, the model runs again.
    """

    def __init__(self, model: nn.Module, example: Example) -> None:
        if "use_cache" in inspect.signature(model.forward).parameters:
            example = Example(example.args, {"use_cache": False, **example.kwargs})
        self._model, self._example, self.padding = model, example, padding_of(example)
        self._ahead: collections.deque[Example] = collections.deque()

    def call(self, blocks: Sequence[str]) -> Example | None:
        """Return the call of the first of the remaining blocks, if this batch reaches it."""
        if not self._ahead:
            self._record(blocks)
        return self._ahead[0] if self._ahead else None

    def advance(self, block: nn.Module) -> None:
        """Move past a block that will change no more."""
        done = self._ahead.popleft()
        if self._ahead:
            following, stream = self._ahead[0], done.run(block)[0]
            self._ahead[0] = Example((stream, *following.args[1:]), following.kwargs)

    def _record(self, blocks: Sequence[str]) -> None:
        shared: dict[int, Tensor] = {}
        latest: list[tuple[Tensor, int]] = []

        def entering(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            others = {id(x): x for x in tensors_in((args[1:], kwargs))}
            is_next = name == blocks[len(self._ahead)]
            if not self._ahead:
                if is_next:
                    shared.update(others)
                    self._ahead.append(Example(args, kwargs).copy())
                return
            chained = any(args and args[0] is x and x._version == then for x, then in latest)
            # An object other than a tensor may have state, which the blocks before would move.
            stateless = all(map(_is_plain, (*args[1:], *kwargs.values())))
            if not (is_next and chained and stateless and others.keys() <= shared.keys()):
                raise StopForward
            self._ahead.append(Example((None, *args[1:]), kwargs))

        def leaving(name: str, output: Any) -> None:
            if len(self._ahead) == len(blocks):
                raise StopForward
            latest[:] = [(x, x._version) for x in tensors_in(output)[:1]]

        modules = [(name, self._model.get_submodule(name)) for name in blocks]
        with (
            around_forward(modules, entering, leaving),
            projections_in_sight(),  # torch's encoder would hand its layers nested tensors
            contextlib.suppress(StopForward),
        ):
            self._example.run_or_explain(self._model)


def _is_plain(argument: Any) -> bool:
    if isinstance(argument, tuple):
        return all(map(_is_plain, argument))
    return argument is None or isinstance(argument, Tensor | int | float | str)
