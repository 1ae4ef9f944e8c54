"""Findings about the norms themselves."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from normkit.diagnostics.checks.findings import Finding, names, number, where, worst_first
from normkit.diagnostics.statistics.signal import Row

if TYPE_CHECKING:
    from normkit.diagnostics.result import Diagnosis

_EPS_SHARE, _DEAD_SHARE = 0.5, 0.1
_MEAN_SHIFT, _VARIANCE_RATIO = 0.75, 3
_TIME_SHARE, _LEAST_SECONDS = 0.25, 0.05


def running_statistics(diagnosis: Diagnosis) -> Finding | None:
    def badness(row: Row) -> float:
        if row.get("running_statistics") == "not finite":
            return math.inf
        factor = abs(math.log(number(row, "running_variance_ratio")) / math.log(_VARIANCE_RATIO))
        return max(number(row, "running_mean_shift") / _MEAN_SHIFT, factor)

    # Before any training, a misfit says nothing about a run in training mode.
    judged = [
        row
        for row in diagnosis.norms
        if not (diagnosis.training and row.get("running_statistics") == "never updated")
    ]
    rows = worst_first(judged, badness, 1)
    if not rows:
        return None
    worst = rows[0]
    summary = "Running statistics do not fit the data, so eval differs from training."
    if worst["running_statistics"] == "not finite":
        evidence = f"Those of {where(rows)} hold NaN or infinity."
    else:
        evidence = (
            f"In the median channel of {where(rows)}, the data's mean is "
            f"{worst['running_mean_shift']:.2g} deviations off, and its variance is "
            f"{worst['running_variance_ratio']:.3g} times the running one."
        )
    if all(row["running_statistics"] == "never updated" for row in rows):
        advice = "They were never updated. To see what training sees, use the batch's own."
        call = "normkit.diagnose(model, example, training=True)"
    elif worst["kind"] == "instancenorm":
        advice = "Check the input's preprocessing. If it is right, use each sample's own, in eval."
        call = "normkit.swap(model, 'instancenorm', example, where='instancenorm')"
    else:
        advice = (
            "Check the input's preprocessing. If it is right, measure them again with AdaBN, on "
            "as much of such data as you have. It needs no labels and no training."
        )
        call = "normkit.adapt.adabn(model, example)"
    return Finding("running_statistics", summary, evidence, advice, call, names(rows))


def float16_squares(diagnosis: Diagnosis) -> Finding | None:
    failing = (row for row in diagnosis.norms if row.get("squares_overflow_float16"))
    rows = worst_first(failing, lambda row: row["peak"], 0)
    if not rows:
        return None
    return Finding(
        "float16_squares",
        "Norms square their input in its own type, which goes wrong in float16 above 256.",
        f"The input of {where(rows)} reaches {rows[0]['peak']:,.0f}, and a float16 copy of the "
        "norm gives another result on such a value.",
        "normkit's layers take their statistics in float32.",
        f"normkit.swap(model, {rows[0]['kind']!r}, example, where={rows[0]['kind']!r})",
        names(rows),
    )


def eps_dominates(diagnosis: Diagnosis) -> Finding | None:
    rows = worst_first(diagnosis.norms, lambda row: number(row, "eps_share"), _EPS_SHARE)
    if not rows:
        return None
    worst = rows[0]
    kind, name = worst["kind"], worst["name"]
    statistic = worst["eps"] * (1 / worst["eps_share"] - 1) or worst["eps"] * 1e-6
    smaller = 10.0 ** math.floor(math.log10(statistic) - 2)
    return Finding(
        "eps_dominates",
        "eps outweighs the variance, so norms scale their input by a near constant.",
        f"In {where(rows)}, an eps of {worst['eps']:g} is {worst['eps_share']:.0%} of what stands "
        "under the root.",
        "Lower eps, or scale the input up. A trained model then needs fine-tuning.",
        f"normkit.swap(model, {kind!r}, example, where={name!r}, eps={smaller:g})",
        names(rows),
    )


def dead_gains(diagnosis: Diagnosis) -> Finding | None:
    def deliberate(row: Row) -> bool:  # a usual way to start a block as the identity
        return row.get("dead_gains") == 1 and row["placement"] in ("branch_end", "peri")

    judged = (row for row in diagnosis.norms if not deliberate(row))
    rows = worst_first(judged, lambda row: number(row, "dead_gains"), _DEAD_SHARE)
    if not rows:
        return None
    return Finding(
        "dead_gains",
        "Gains have died, so their channels pass nothing on.",
        f"In {where(rows)}, {rows[0]['dead_gains']:.0%} of the gains are zero, or below a "
        "thousandth of their root mean square.",
        "Weight decay on gains is the usual cause. These groups exempt them.",
        "normkit.param_groups(model)",
        names(rows),
    )


def slow_norms(diagnosis: Diagnosis) -> Finding | None:
    time = diagnosis.time
    if not time or time["norm_share"] < _TIME_SHARE:
        return None
    if time["norm_share"] * time["forward_seconds"] < _LEAST_SECONDS:  # too short to trust
        return None
    rows = worst_first(diagnosis.norms, lambda row: number(row, "time_share"), 0)
    removable = rows[0]["foldable"] and rows[0]["running_statistics"]
    return Finding(
        "slow_norms",
        "Norms take much of the model's time.",
        f"They took {time['norm_share']:.0%} of a forward pass of {time['forward_seconds']:.2g} s.",
        "Fold them away." if removable else "Run them on fused kernels.",
        f"normkit.{'fold' if removable else 'accelerate'}(model, example)",
        names(rows),
    )
