"""A comparison as a table, and in words."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from normkit.lab.config import Settings
from normkit.report.table import Table

if TYPE_CHECKING:
    from normkit.lab.results.comparison import Comparison
    from normkit.lab.results.summary import Standing

_OVERLAP_WARNING, _EPOCHS_WARNING, _DRIFT_WARNING = 0.1, 10, 0.05


def table(comparison: Comparison) -> Table:
    columns: dict[str, Callable[[Standing], str]] = {
        "Variant": lambda row: row.variant,
        "Val loss": lambda row: _plus_minus(row.val_loss, row.spread),
        "Gap": lambda row: _plus_minus(row.gap, row.interval, sign="+"),
        "Verdict": _verdict,
        "Accuracy": lambda row: _plus_minus(row.accuracy, row.accuracy_spread),
        "Rate": lambda row: f"{row.learning_rate:g}",
        _speed(comparison): lambda row: f"{row.tokens_per_second:,.0f}",
        "MiB": lambda row: f"{row.memory_bytes / 2**20:,.1f}",
        "State bytes": lambda row: f"{row.optimizer_bytes:,}",
    }
    if not comparison.settings.for_images:
        del columns["Accuracy"]
    if comparison.settings.optimizers == Settings.optimizers:
        del columns["State bytes"]
    rows = [[cell(standing) for cell in columns.values()] for standing in comparison.standings]
    numeric = [place for place, name in enumerate(columns) if name not in ("Variant", "Verdict")]
    return Table(list(columns), rows, numeric)


def _speed(comparison: Comparison) -> str:
    return "Images/s" if comparison.settings.for_images else "Tokens/s"


def loss_unit(comparison: Comparison) -> str:
    return "nats an image" if comparison.settings.for_images else f"nats a {unit(comparison)}"


def unit(comparison: Comparison) -> str:
    return "byte" if comparison.settings.tokenizer is None else "token"


def _plus_minus(value: float | None, error: float | None, sign: str = "") -> str:
    if value is None:
        return ""
    return f"{value:{sign}.3f}" + ("" if error is None else f" ±{error:.3f}")


def _verdict(standing: Standing) -> str:
    if standing.diverged:
        return f"diverged {standing.diverged}/{standing.seeds}"
    return "within noise" if standing.verdict == "within the noise" else standing.verdict


def _conclusion(comparison: Comparison) -> str:
    standings = comparison.standings
    if comparison.next_run():
        return (
            f"Unfinished: {len(comparison.finished)} of {comparison.planned} runs are done. "
            "Run the same command to go on."
        )
    best = standings[0]
    if best.diverged:
        return "Every variant diverged on at least one seed. Try lower learning rates."
    if len(standings) == 1:
        return f"Only {best.variant} was run, so there is nothing to compare it with."
    lowest = f"{best.variant} has the lowest validation loss"
    if comparison.settings.seeds == 1:
        return f"{lowest}, but one seed cannot tell a difference from noise. Use three or more."
    tied = [standing.variant for standing in standings if standing.verdict == "within the noise"]
    if tied:
        return f"{lowest}, but its lead over {_listing(tied)} is within the noise."
    if all(standing.diverged for standing in standings[1:]):
        return f"{best.variant} is the only variant that never diverged."
    return f"{lowest}, by more than the noise."


def notes(comparison: Comparison) -> list[str]:
    """Return the conclusion, how to read the table, and whatever should make a reader doubt it."""
    lines = [
        _conclusion(comparison),
        f"Val loss: {loss_unit(comparison)} ± its deviation over seeds. Gap: to the lowest, "
        "paired by seed, ± its 95% interval. MiB: weights, gradients, optimizer state and saved "
        "activations.",
    ]
    at_an_edge: dict[str, list[str]] = {}
    for row in comparison.standings:
        grid = comparison.grid(row.variant)
        word = {grid[0]: "lowest", grid[-1]: "highest"}.get(row.learning_rate)
        if word and len(grid) > 1 and row.val_loss is not None:
            at_an_edge.setdefault(f"{word} rate, {row.learning_rate:g}", []).append(row.variant)
    lines += [
        f"{_listing(names)} did best at the grid's {edge}. A wider grid may change the result."
        for edge, names in at_an_edge.items()
    ]
    speeds = [
        [run["tokens_per_second"] for run in comparison.finished if run["variant"] == name]
        for name in comparison.variants
    ]
    drift = max((max(values) / min(values) - 1 for values in speeds if values), default=0)
    if drift > _DRIFT_WARNING:
        lines.append(
            f"One variant's speed varied by {drift:.0%} from run to run, so smaller differences "
            f"in {_speed(comparison)} are the machine's."
        )
    unfused = [name for name in comparison.variants if not comparison.variants[name]["fused"]]
    if unfused and comparison.settings.model != "resnet":
        lines.append(f"{_listing(unfused)} ran without a fully fused kernel, which costs speed.")
    return [*lines, *_doubts_about_data(comparison), *comparison.notices]


def _doubts_about_data(comparison: Comparison) -> list[str]:
    settings, data, lines = comparison.settings, comparison.data, []
    what, unit = ("data", "images") if settings.for_images else ("text", "passages")
    if data["overlap"] > _OVERLAP_WARNING:
        lines.append(
            f"About {data['overlap']:.0%} of the validation {what} also stands in the training "
            f"split, so the losses reward memorizing. Remove repeated {unit}."
        )
    targets = settings.batch_size * (1 if settings.for_images else settings.context)
    epochs = settings.steps * targets / sizes(comparison)["train"]
    if epochs > _EPOCHS_WARNING:
        lines.append(
            f"A run reads the training {what} {epochs:,.0f} times over, and may overfit it."
        )
    return [*lines, *data["notices"]]


def sizes(comparison: Comparison) -> dict[str, int]:
    return comparison.data["images" if comparison.settings.for_images else "tokens"]


def _listing(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"
