"""From runs to one standing a variant."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from normkit.lab.results.run import Run
from normkit.lab.results.stats import paired_interval

# In nats. A smaller gap can be steady over seeds and still be nothing but rounding.
SMALLEST_GAP = 0.001


@dataclass(frozen=True)
class Standing:
    """How one variant did, at its chosen learning rate.

    Attributes:
        val_loss: The mean over the seeds that did not diverge.
        spread: Their sample standard deviation.
        accuracy, accuracy_spread: Likewise, for the share of targets predicted right.
        gap: The mean of this variant's loss minus the best variant's, seed by seed.
        interval: Half the width of the gap's 95% interval.
        verdict: ``"lowest"``, ``"worse"``, ``"within the noise"``, ``"cannot tell"`` (a single
            pair of runs) or ``"diverged"`` (on any seed).
    """

    variant: str
    learning_rate: float
    seeds: int
    diverged: int
    val_loss: float | None
    spread: float | None
    accuracy: float | None
    accuracy_spread: float | None
    gap: float | None
    interval: float | None
    verdict: str
    tokens_per_second: float
    memory_bytes: int
    optimizer_bytes: int


def summarize(runs: Sequence[Run]) -> list[Standing]:
    """Rank variants by mean loss. One that diverged on some seed comes after all that did not."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(run["variant"], []).append(run)

    def rank(group: list[Run]) -> tuple[int, float]:
        losses = _losses(group).values()
        return len(group) - len(losses), statistics.fmean(losses) if losses else math.inf

    ranked = sorted(groups.values(), key=rank)
    return [_standing(group, ranked[0]) for group in ranked]


def _losses(group: Sequence[Run]) -> dict[int, float]:
    return {run["seed"]: run["val_loss"] for run in group if run["val_loss"] is not None}


def _standing(group: Sequence[Run], best: Sequence[Run]) -> Standing:
    losses, best_losses = _losses(group), _losses(best)
    shared_seeds = [] if group is best else sorted(losses.keys() & best_losses.keys())
    differences = [losses[seed] - best_losses[seed] for seed in shared_seeds]
    gap = statistics.fmean(differences) if differences else None
    interval = paired_interval(differences)
    accuracies = [run["val_accuracy"] for run in group if run["val_accuracy"] is not None]
    if len(losses) < len(group):
        verdict = "diverged"
    elif group is best:
        verdict = "lowest"
    elif gap is None or interval is None:
        verdict = "cannot tell"
    else:
        verdict = "worse" if gap > max(interval, SMALLEST_GAP) else "within the noise"
    return Standing(
        variant=group[0]["variant"],
        learning_rate=group[0]["learning_rate"],
        seeds=len(group),
        diverged=len(group) - len(losses),
        val_loss=statistics.fmean(losses.values()) if losses else None,
        spread=statistics.stdev(losses.values()) if len(losses) > 1 else None,
        accuracy=statistics.fmean(accuracies) if accuracies else None,
        accuracy_spread=statistics.stdev(accuracies) if len(accuracies) > 1 else None,
        gap=gap,
        interval=interval,
        verdict=verdict,
        tokens_per_second=statistics.median(run["tokens_per_second"] for run in group),
        memory_bytes=max(run["memory_bytes"] for run in group),
        optimizer_bytes=max(run["optimizer_bytes"] for run in group),
    )
