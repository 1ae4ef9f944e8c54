"""Choosing the norms that an adaptation can change."""

from collections.abc import Callable, Iterable, Mapping

from normkit._model.detect.sites import Site
from normkit.errors import RewriteError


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
