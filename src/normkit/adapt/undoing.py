"""Putting a model back, also after it has trained since it was adapted."""

from collections.abc import Iterable

from torch import nn

from normkit._model.detect.standin import named_tensors
from normkit._model.undo import Journal
from normkit.errors import RewriteError
from normkit.rewrite.changes import Changes


class Adaptation:
    """An adaptation that goes on after the call that began it. It prints as a table.

    Attributes:
        changes: The norms that take part, and those that were skipped.
    """

    def __init__(self, model: nn.Module, changes: Changes) -> None:
        self._model, self.changes = model, changes

    def undo(self) -> None:
        """Put the model back as it was before the adaptation began."""
        self.changes.undo()

    def _require_active(self) -> None:
        if not self.changes._journal:
            raise RewriteError("This adaptation was undone. Begin a new one.")

    def __repr__(self) -> str:
        return repr(self.changes)


def keep_values(journal: Journal, module: nn.Module, names: Iterable[str] | None = None) -> None:
    """Let an undo bring back the present values of a module's tensors, whatever changes them."""
    tensors = named_tensors(module)
    kept = {name: tensors[name].detach().clone() for name in (tensors if names is None else names)}

    def restore() -> None:
        now = named_tensors(module)  # moving a model replaces its buffers
        for name, values in kept.items():
            now[name].data.copy_(values)

    journal.on_undo(restore)
