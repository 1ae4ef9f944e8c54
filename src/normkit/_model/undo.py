"""Changes to a model that can be taken back."""

import contextlib
import uuid
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from normkit._model.detect.standin import named_tensors

_ABSENT = object()
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAMPLE_SIZE = 1024


class Journal:
    """Makes each change and remembers its inverse. The old tensors live as long as it does."""

    def __init__(self) -> None:
        self._inverses: list[Callable[[], object]] = []

    def __bool__(self) -> bool:
        return bool(self._inverses)

    def on_undo(self, inverse: Callable[[], object]) -> None:
        self._inverses.append(inverse)

    def put(self, mapping: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        old = mapping.get(key, _ABSENT)
        self.on_undo(
            lambda: mapping.pop(key, None) if old is _ABSENT else mapping.__setitem__(key, old)
        )
        mapping[key] = value

    def set(self, owner: object, attribute: str, value: Any) -> None:
        self.put(vars(owner), attribute, value)

    def hook(
        self,
        module: nn.Module,
        hook: Callable[..., Any],
        *,
        pre: bool,
        with_kwargs: bool = False,
        outermost: bool = False,
    ) -> None:
        """Add a hook inside all that the module has, next to its ``forward``, or outside all."""
        # torch numbers hooks from zero in each process, so in an unpickled model a new hook could
        # take this one's key.
        key = uuid.uuid4().int >> 66
        table = module._forward_pre_hooks if pre else module._forward_hooks
        self.put(table, key, hook)
        cast("OrderedDict[int, Any]", table).move_to_end(key, last=pre != outermost)
        if with_kwargs:
            flags = (
                module._forward_pre_hooks_with_kwargs if pre else module._forward_hooks_with_kwargs
            )
            self.put(flags, key, True)

    def set_values(self, tensor: Tensor, values: Tensor) -> None:
        """Give a parameter new values. The object stays, so an optimizer still trains it."""
        old, gradient, dtype = tensor.data, tensor.grad, values.dtype

        def restore() -> None:
            # The model may have moved to another device or dtype since.
            moved = old.to(tensor.device, old.dtype if tensor.dtype == dtype else tensor.dtype)
            tensor.grad, tensor.data = None, moved
            tensor.grad = None if gradient is None else gradient.to(tensor)

        self.on_undo(restore)
        if (values.shape, dtype) != (tensor.shape, tensor.dtype):
            tensor.grad = None
        tensor.data = values

    def keep_values(self, module: nn.Module, names: Iterable[str] | None = None) -> None:
        """Let an undo bring back the present values of a module's tensors."""
        tensors = named_tensors(module)
        kept = {key: tensors[key].detach().clone() for key in (tensors if names is None else names)}

        def restore() -> None:
            now = named_tensors(module)  # moving a model replaces its buffers
            for name, values in kept.items():
                now[name].data.copy_(values)

        self.on_undo(restore)

    def keep_structure(self, module: nn.Module) -> None:
        """Let an undo bring back a module's class, attributes, children and hooks."""
        kind, attributes = type(module), dict(vars(module))
        # Only torch's own tables and their like: a subclass, such as a config, may be frozen.
        kinds = (dict, OrderedDict, set)
        tables = [(table, table.copy()) for table in attributes.values() if type(table) in kinds]

        def restore() -> None:
            mode, module.__class__ = module.training, kind
            vars(module).clear()
            vars(module).update(attributes, training=mode)
            for table, entries in tables:  # the very tables, so that hooks' handles still work
                table.clear()
                table.update(entries)

        self.on_undo(restore)

    def undo(self) -> None:
        while self._inverses:
            self._inverses.pop()()

    @contextlib.contextmanager
    def undone_on_failure(self) -> Iterator["Journal"]:
        """Undo everything if the block raises, an interrupt included."""
        try:
            yield self
        except BaseException:
            self.undo()
            raise


class WeightsWatch:
    """Tells whether a model's weights have changed, other than by a move to a device or a dtype."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._then = {name: (_checksum(p), _sample(p)) for name, p in self._parameters().items()}

    def first_changed(self) -> str:
        """Name a parameter that has changed, come or gone, if any has."""
        now = self._parameters()
        if renamed := self._then.keys() ^ now.keys():  # as under an adapter or a parametrization
            return min(renamed)
        for name, parameter in now.items():
            checksum, sample = self._then[name]
            if parameter.dtype == sample.dtype:
                is_same = _checksum(parameter) == checksum
            else:
                is_same = torch.equal(_sample(parameter), sample.to(parameter.dtype))
            if not is_same:
                return name
        return ""

    def _parameters(self) -> dict[str, Tensor]:
        return {
            name: parameter.detach()
            for name, parameter in self._model.named_parameters()
            if type(parameter) is nn.Parameter
            and parameter.is_floating_point()
            and not parameter.is_meta
        }


def _checksum(x: Tensor) -> int:
    """A sum of the bits, which is the same on any device and in any order."""
    integer = _INTEGERS[x.element_size()]
    return int(x.view(integer).sum(dtype=integer))


def _sample(x: Tensor) -> Tensor:
    return x.flatten()[:: x.numel() // _SAMPLE_SIZE | 1].to("cpu", copy=True)
