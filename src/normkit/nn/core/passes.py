"""Recognizing a forward pass that activation checkpointing repeats.

A forward that runs inside a backward is a repeat. It must move no state, and must see the mask and
the statistics of its first run, although several other passes may have run since. So each layer
remembers its open passes, and finds the right one by a sample of the input.
"""

import collections
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree

from normkit.errors import BackendError, InputError
from normkit.functional.tokens import Tokens

MOST_OPEN = 256
_MOST_CLOSED = 8  # a retained graph may repeat a pass once more
_SAMPLE, _NEAR = 61, 0.05

Result = TypeVar("Result")


class Pass:
    """One forward pass in training.

    Attributes:
        loss_scale: How much larger this process's gradients are than the true ones.
    """

    def __init__(self, tokens: Tokens, loss_scale: Tensor | float) -> None:
        self.tokens, self.loss_scale = tokens, loss_scale
        self._results: list[Any] = []
        self._next = 0

    def once(self, action: Callable[[], Result]) -> Result:
        """Run ``action`` without gradient. In a repeat, return what it returned the first time."""
        if self._next == len(self._results):
            with torch.no_grad():
                self._results.append(pinned(action()))
        self._next += 1
        return self._results[self._next - 1]


@dataclass(eq=False)
class _Entry:
    this: Pass
    shape: torch.Size
    sample: Tensor
    moment: int  # autograd's count of operations
    reentrant: bool
    closed: bool = False


def is_repeat() -> bool:
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def _in_reentrant_checkpoint() -> bool:
    """Reentrant checkpointing runs inside an autograd Function, which turns this flag off."""
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return False
    return not torch._C._is_fwd_grad_enabled()


def require_a_graph(term: str) -> None:
    if _in_reentrant_checkpoint():
        raise BackendError(
            f"Under reentrant checkpointing, {term} would get no gradient. Checkpoint with "
            "use_reentrant=False, or give that term a weight of 0."
        )


def pinned(values: Result) -> Result:
    """Keep a compiler from computing these tensors again in backward, from state that has moved."""
    if not torch.compiler.is_compiling():
        return values
    return _pytree.tree_map_only(Tensor, _pin, values)


@torch.library.custom_op("normkit::pin", mutates_args=())
def _pin(values: Tensor) -> Tensor:
    """A copy that compilers cannot see into. It also notices a repeat, which they cannot."""
    if torch._C._current_graph_task_id() != -1:
        raise BackendError(
            "Activation checkpointing is repeating a compiled norm whose running statistics have "
            "moved since. Leave such layers out of the compilation: "
            "layer.forward = torch.compiler.disable(layer.forward)."
        )
    return values.clone()


_pin.register_fake(lambda values: torch.empty_like(values))


class Passes:
    def __init__(self) -> None:
        self._entries: collections.deque[_Entry] = collections.deque(maxlen=MOST_OPEN)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a layer has no open passes."""
        return Passes, ()

    def enter(self, owner: str, x: Tensor) -> Pass:
        """Return a new pass with no mask, or the one that this call repeats."""
        if is_repeat():
            return self.recall(owner, x)
        this = Pass(Tokens(), 1.0)
        self.remember(this, x)
        return this

    def remember(self, this: Pass, x: Tensor) -> None:
        if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
            return
        reentrant = _in_reentrant_checkpoint()
        hooked = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        if not reentrant and not hooked:
            return
        for entry in [entry for entry in self._entries if entry.closed][:-_MOST_CLOSED]:
            self._entries.remove(entry)
        moment = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
        self._entries.append(_Entry(this, x.shape, _sample(x), moment, reentrant))

    def recall(self, owner: str, x: Tensor) -> Pass:
        sample = _sample(x)
        entries = [e for e in self._entries if (e.shape, e.sample.device) == (x.shape, x.device)]
        if entries:
            changes = (torch.stack([entry.sample for entry in entries]) - sample).abs().sum(1)
            *distances, size = torch.cat([changes, sample.abs().sum()[None]]).tolist()
            nearest = min(distances)
            pairs = zip(entries, distances, strict=True)
            entries = [entry for entry, distance in pairs if distance == nearest <= _NEAR * size]
        if not entries:
            raise InputError(
                f"{owner} was called during backward, on an input that none of its last "
                f"{MOST_OPEN} forward passes had. Under checkpointing, the repeat must equal the "
                "first run: keep preserve_rng_state=True, and do not change the model's mode."
            )
        entry = min(entries, key=_lateness)
        entry.closed, entry.this._next = True, 0
        return entry.this


def _sample(x: Tensor) -> Tensor:
    values = x.detach().flatten()
    return values[:: values.numel() // _SAMPLE | 1].float().nan_to_num(0.0, 0.0, 0.0).clone()


def _lateness(entry: _Entry) -> tuple[bool, int]:
    """Rank passes of equal input by how near they ran to the operation that backward is at.

    A reentrant checkpoint is itself that operation, and began before the pass. Otherwise it is the
    checkpoint's last, and came after.
    """
    node = torch._C._current_autograd_node()
    gap = (0 if node is None else node._sequence_nr()) - entry.moment
    return (gap < 0) != entry.reentrant, abs(gap)
