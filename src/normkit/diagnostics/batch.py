"""One batch of input, and which positions of the tensors that it gives rise to are padding."""

import inspect
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
from torch import Tensor, nn

from normkit._model.inputs import Example
from normkit.diagnostics.statistics.tokens import Grid, Tokens
from normkit.errors import InputError
from normkit.functional.statistics import upcast

_MASKS = re.compile(r"(\w+_)?(attention|padding)_mask|mask")
_DECODER = re.compile(r"decoder_|tgt|labels$")
_OTHER_STREAM = re.compile(r"encoder_|memory_|cross_|global_")  # masks of keys from elsewhere
_IGNORED_LABEL = -100
_FEW_TOKENS = 13  # unlikely to be mistaken for a width


def batches_in(given: Any) -> tuple[Iterator[Any], int | None]:
    """Return the batches of one example or of an iterable of them, and their number if known."""
    is_one = isinstance(given, Tensor | tuple | Mapping | str | bytes | np.ndarray)
    if is_one or not isinstance(given, Iterable):
        return iter([given]), 1
    try:
        count = len(given) if isinstance(given, Sized) else None
    except TypeError:  # a data loader over a stream has the method, and no length
        count = None
    # A data loader turns tuples into lists.
    return (tuple(batch) if isinstance(batch, list) else batch for batch in given), count


class Batch:
    """The arguments of one call. Its masks are known by the names that libraries give them.

    Attributes:
        masks_fit: False once a tensor with padding in it could not be lined up with its mask.
    """

    def __init__(self, model: nn.Module, given: Any) -> None:
        if given is None or isinstance(given, str | bytes | np.ndarray):
            raise InputError(
                f"The example is {'None' if given is None else 'a ' + type(given).__name__}. Give "
                "a tensor, a tuple of arguments or a dict of keyword arguments that the model "
                "accepts."
            )
        self.given, self.masks_fit = given, True
        parameters = inspect.signature(model.forward).parameters.values()
        self._names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        example = Example.of(given)
        if not any(p.kind is p.VAR_POSITIONAL for p in parameters):  # the rest is for the loss
            example = Example(example.args[: len(self._names)], example.kwargs)
        # One tensor given twice, to an encoder and its decoder say, must be traced as two.
        self.example = Example(
            tuple(map(_apart, example.args)), {k: _apart(v) for k, v in example.kwargs.items()}
        )
        arguments: list[tuple[Any, Any]] = [*enumerate(example.args), *example.kwargs.items()]
        self.tensors = {self.name_of(k): v for k, v in arguments if isinstance(v, Tensor)}
        if empty := [name for name, tensor in self.tensors.items() if not tensor.numel()]:
            raise InputError(f"The example's {empty[0]} is empty. Give at least one sample.")
        self.masks = self._find_masks()
        self._grids: dict[Any, Grid] = {}
        self.sequence_first = False
        self._stream: tuple[Tensor, object, Tokens] | None = None

    def name_of(self, key: int | str) -> str:
        return key if isinstance(key, str) else dict(enumerate(self._names)).get(key, f"#{key}")

    @property
    def size(self) -> int:
        if self.masks:
            return len(next(iter(self.masks.values())))
        first = next((tensor for tensor in self.tensors.values() if tensor.dim() > 1), None)
        return 1 if first is None else first.size(int(self.sequence_first))

    def corner(self) -> Example:
        """Return the first few tokens of the first two samples, or the first image."""
        tensors, whole = self.tensors.values(), self.example
        samples = 1 if any(tensor.dim() > 3 for tensor in tensors) else 2
        lengths = {t.size(1) for t in tensors if t.dim() == 2 and not t.is_floating_point()}

        def cut(value: Any) -> Any:
            if not isinstance(value, Tensor) or not value.dim() or len(value) != self.size:
                return value
            is_sequence = value.dim() in (2, 3) and value.size(1) in lengths
            return (value[:samples, :_FEW_TOKENS] if is_sequence else value[:samples]).contiguous()

        return Example(tuple(map(cut, whole.args)), {k: cut(v) for k, v in whole.kwargs.items()})

    def _find_masks(self) -> dict[bool, Tensor]:
        """Return masks that are true at real tokens, by whether they are a decoder's."""
        masks = {}
        for name, mask in self.tensors.items():
            if not _MASKS.fullmatch(name) or _OTHER_STREAM.match(name):
                continue
            if mask.dim() != 2 or not self._partners(mask, bool(_DECODER.match(name))):
                self.masks_fit = False  # a mask over pairs of tokens, perhaps
                continue
            additive = mask.is_floating_point() and bool((mask < 0).any())
            real = mask == 0 if additive or "padding" in name else mask != 0
            if not real.any():
                raise InputError(
                    f"The example's {name} leaves no token. Give a batch that has some."
                )
            masks[bool(_DECODER.match(name))] = real
        # An encoder-decoder model makes its decoder's input from the labels.
        labels = self.tensors.get("labels")
        if labels is not None and labels.dim() == 2 and not labels.is_floating_point():
            masks.setdefault(True, labels != _IGNORED_LABEL)
        return masks

    def _partners(self, mask: Tensor, decoder: bool) -> set[str]:
        """Return the inputs whose positions a mask describes."""
        return {
            name
            for name, tensor in self.tensors.items()
            if not _MASKS.fullmatch(name)
            and bool(_DECODER.match(name)) == decoder
            and sorted(tensor.shape[:2]) == sorted(mask.shape)
        }

    def mask_for(self, origins: frozenset[str]) -> Tensor | None:
        """Return the mask of a tensor that depends on these inputs, if there is padding in it."""
        decoder = any(_DECODER.match(name) for name in origins)
        mask = self.masks.get(decoder)
        # An image beside a text has no padding. Without origins, the inputs came in a container.
        if mask is None or (origins and origins.isdisjoint(self._partners(mask, decoder))):
            return None
        return None if mask.all() else mask

    def grid(self, samples: int, sides: Sequence[int], origins: frozenset[str]) -> Grid:
        """Return the real positions among ``samples`` by ``sides``; tokens run along the first."""
        key = (samples, tuple(sides), origins)
        if key not in self._grids:
            mask = self.mask_for(origins)
            if mask is not None and sides and mask.shape == (samples, sides[0]):
                mask = mask.repeat_interleave(math.prod(sides[1:]), 1)
            elif mask is not None:
                pooled = samples == len(mask) and math.prod(sides) == 1
                mask, self.masks_fit = None, self.masks_fit and pooled
            self._grids[key] = Grid(samples, math.prod(sides), mask, is_sequence=len(sides) == 1)
        return self._grids[key]

    def stream(self, tensor: Tensor, axes: tuple[int, ...], origins: frozenset[str]) -> Tokens:
        """Like :meth:`tokens`. A block's output is next a norm's input and a skip: sum it once."""
        # An inference tensor keeps no count of the writes to it.
        reading = (object() if tensor.is_inference() else tensor._version, axes, origins)
        if not self._stream or self._stream[0] is not tensor or self._stream[1] != reading:
            self._stream = tensor, reading, self.tokens(tensor, axes, origins)
        return self._stream[2]

    def release(self) -> None:
        self._stream = None

    def tokens(self, tensor: Tensor, axes: tuple[int, ...], origins: frozenset[str]) -> Tokens:
        """View a tensor as ``(samples, positions, channels)``, whatever its layout."""
        x, size = tensor.detach(), self.size
        x = x.movedim(1, -1) if axes == (1,) else x.flatten(axes[0])
        if x.dim() == 1:
            x = x[None]
        if x.dim() == 2 and len(x) > size and len(x) % size == 0:  # the tokens are flattened
            x = x.unflatten(0, (size, -1))
        elif x.dim() > 2 and x.size(1) == size and (self.sequence_first or len(x) != size):
            x = x.transpose(0, 1)
        if x.dim() == 4 and axes != (1,) and x.stride(2) > x.stride(1):
            x = x.transpose(1, 2)  # heads that were split off the channels, and moved forward
        grid = self.grid(len(x), x.shape[1:-1], origins)
        values = upcast(x.reshape(len(x), -1, x.size(-1)))
        return Tokens(values, grid, is_feature_map=axes == (1,) and tensor.dim() > 2)


def _apart(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value
