"""What every rewrite shares: all or nothing, the check on the example, and the report."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from normkit._model.inputs import Example, relative_error, summarize
from normkit._model.undo import Journal
from normkit.errors import RewriteError
from normkit.report import terminal
from normkit.report.table import Table

# The change in output that rounding alone explains, by the coarsest type in use. float64 gets no
# tighter bound than this because most models' norms drop to float32 inside.
TOLERANCE = {torch.float64: 1e-5, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}

_histories: weakref.WeakKeyDictionary[nn.Module, list[object]] = weakref.WeakKeyDictionary()


@dataclass(repr=False, eq=False)
class Changes:
    """What a rewrite did. It prints as a table.

    Attributes:
        changed: The names of the norms that were changed.
        skipped: For each other chosen norm, the reason.
        notes: What to know about the rewritten model.
        max_error: The largest change in an output, relative to that output's largest value. None
            if there was nothing to measure it on.
        details: For each changed norm, what became of it.
    """

    changed: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    max_error: float | None = None
    details: dict[str, str] = field(default_factory=dict)
    _journal: Journal = field(default_factory=Journal)
    _histories: list[list[object]] = field(default_factory=list)
    _token: object = field(default_factory=object)

    def undo(self) -> None:
        """Put the model back. Weights that the rewrite edited return to their values of then."""
        if not self._journal:
            return
        if any(history[-1] is not self._token for history in self._histories):
            raise RewriteError("A later rewrite builds on this one. Undo the later one first.")
        self._journal.undo()
        self._forget()

    def _forget(self) -> None:
        """Give up the chance to undo, and with it the original tensors."""
        for history in self._histories:
            history.remove(self._token)
        self._journal, self._histories = Journal(), []

    def _add(self, name: str, detail: str) -> None:
        self.changed.append(name)
        self.details[name] = detail

    def _report(self) -> tuple[Table, list[str]]:
        outcomes: dict[str, list[str]] = {}
        for name in self.changed:
            outcomes.setdefault(self.details[name], []).append(name)
        for name, reason in self.skipped.items():
            outcomes.setdefault(f"skipped: {reason}", []).append(name)
        rows = [
            [str(len(names)), names[0] + ", ..." * (len(names) > 1), outcome]
            for outcome, names in outcomes.items()
        ]
        summary = f"{len(self.changed)} changed, {len(self.skipped)} skipped."
        if self.max_error is not None:
            summary += f" Relative error: {self.max_error:.1e}."
        return Table(["Count", "Norms", "Outcome"], rows, (0,)), [summary, *self.notes]

    def __repr__(self) -> str:
        return terminal.to_text(*self._report())


@contextlib.contextmanager
def transaction(model: nn.Module) -> Iterator[tuple[Changes, Journal]]:
    """Undo everything in the journal if the block raises, an interrupt included."""
    changes = Changes()
    with changes._journal.undone_on_failure(), torch.inference_mode(False), torch.no_grad():
        yield changes, changes._journal
    if changes._journal:
        # On every module, since the next rewrite may be of a part or of a larger whole.
        changes._histories = [_histories.setdefault(module, []) for module in model.modules()]
        for history in changes._histories:
            history.append(changes._token)


class Baseline:
    """A model's outputs before a rewrite. No hook is set: one would turn off torch's fast paths."""

    def __init__(self, model: nn.Module, examples: Sequence[Example]) -> None:
        self._model, self._examples = model, examples
        self._outputs = [self._kept(i, one.run_or_explain(model)) for i, one in enumerate(examples)]
        first = self._outputs[0]
        if not any(tensor.numel() for tensor in first):
            raise RewriteError(
                "The model returns no tensor for the example, so a rewrite cannot be checked. "
                "Rewrite a part of it that does. The model is unchanged."
            )
        if any(tensor.is_meta or tensor.isnan().any() for tensor in first):
            raise RewriteError(
                "The model's output for the example has NaN or no values, so a rewrite cannot be "
                "checked. Give another example. The model is unchanged."
            )
        self.dtype = coarsest_type([*model.parameters(), *first])

    @staticmethod
    def _kept(index: int, outputs: list[Tensor]) -> list[Tensor]:
        """Keep the first example's outputs whole, and an even sample of its variations'."""
        if index == 0:
            return outputs
        return [tensor.flatten()[:: tensor.numel() >> 14 | 1].clone() for tensor in outputs]

    def error(self) -> float:
        try:
            return max(
                relative_error(self._kept(index, example.run(self._model)), self._outputs[index])
                for index, example in enumerate(self._examples)
            )
        except Exception as error:
            raise RewriteError(
                f"The rewritten model fails on the example ({summarize(error)}). A parent module "
                "probably relies on a norm's class or attributes: leave that norm out with where=. "
                "The model is unchanged."
            ) from error

    def confirm(self, changes: Changes) -> None:
        """Measure the change in output, and raise if rounding cannot explain it."""
        changes.max_error = error = self.error() if changes.changed else 0.0
        if not error <= TOLERANCE[self.dtype]:
            raise RewriteError(
                f"The rewrite moved the example's output by {error:.1e} of its size, where "
                f"{self.dtype} explains {TOLERANCE[self.dtype]:.0e}. Narrow it with where=, or "
                "rewrite the model in a wider type. The model is unchanged."
            )
        if error and self.dtype in (torch.float16, torch.bfloat16):
            changes.notes.append(
                f"The error is rounding in {self.dtype}. For a sharper check, rewrite in float32."
            )


def coarsest_type(tensors: Sequence[Tensor]) -> torch.dtype:
    types = {tensor.dtype for tensor in tensors} & TOLERANCE.keys()
    types |= {torch.get_autocast_dtype(d) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)}
    return max(types, key=TOLERANCE.__getitem__, default=torch.float32)
