"""What ``fold`` and ``to_rmsnorm`` would do with each norm."""

import contextlib
from collections.abc import Callable

from normkit._model.state import evaluating
from normkit._model.trace.traced_model import TracedModel
from normkit._model.undo import Journal
from normkit.diagnostics.statistics import Row
from normkit.rewrite import centring
from normkit.rewrite.changes import Changes
from normkit.rewrite.fold import fold_sites
from normkit.rewrite.to_rmsnorm import not_layer_norm


def possible_rewrites(traced: TracedModel) -> dict[str, Row]:
    """Plan both rewrites for the model in eval mode, and carry out neither."""
    folds = Changes()
    with evaluating(traced.model):
        sites = [site for site in traced.sites if centring.is_layer_norm(site) or site.functional]
        plan = centring.plan(traced, sites, scales_allowed=True)
        with contextlib.suppress(_Planned):
            fold_sites(traced, traced.sites, folds, _ReadOnly())
    kept = (site for site in traced.sites if site not in plan.sites)
    unconverted = {site.name: plan.skipped.get(site.name) or not_layer_norm(site) for site in kept}
    return {
        site.name: {
            "foldable": site.name not in folds.skipped,
            "convertible": site.name not in unconverted,
            "why_not_foldable": folds.skipped.get(site.name),
            "why_not_convertible": unconverted.get(site.name),
        }
        for site in traced.sites
    }


class _Planned(Exception):
    """A rewrite has decided on every norm, and is about to make its first change."""


class _ReadOnly(Journal):
    """Every change notes its inverse first, so none gets past this."""

    def on_undo(self, inverse: Callable[[], object]) -> None:
        raise _Planned
