"""What adaptations share: choosing the norms that they can change, and a handle to undo them."""

from collections.abc import Callable, Iterable, Mapping

from torch import nn

from normkit._model.detect.sites import Site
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


def sift(
    sites: Iterable[Site], obstacle: Callable[[Site], str], wanted: str
) -> tuple[list[Site], dict[str, str]]:
    """Return the sites without an obstacle, of which there must be one, and the others' reasons."""
    reasons = {site: obstacle(site) for site in sites}
    skipped = {site.name: reason for site, reason in reasons.items() if reason}
    if len(skipped) == len(reasons):
        raise nothing_to_adapt(wanted, skipped)
    return [site for site, reason in reasons.items() if not reason], skipped


def nothing_to_adapt(wanted: str, skipped: Mapping[str, str]) -> RewriteError:
    reason = next((f" {name!r}: {why}." for name, why in skipped.items()), "")
    return RewriteError(f"The model has no {wanted}.{reason} The model is unchanged.")
