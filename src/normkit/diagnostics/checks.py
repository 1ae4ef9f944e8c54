"""The checks that turn measurements into findings.

A fault gives one finding, however many layers have it. The limits are rules of thumb.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from normkit.diagnostics.measurement import Records
from normkit.diagnostics.statistics import FLOAT16_MAX, Row, ratio

_MIN_HEADROOM = 4  # other input easily gives a peak that is a few times higher
_GROWTH, _IDLE_INFLUENCE, _IDLE_FRACTION, _NO_INFLUENCE = 1000, 0.005, 0.25, 1e-4
_GRADIENT_RATIO, _COLLAPSED, _MIN_KEYS = 100, 0.1, 4
_DEPTH_ADVICE = "Training with LayerNorm Scaling, or with a norm after each branch, curbs that."
_DEPTH_CALL = 'normkit.lab.compare(placements=["pre", "lns", "peri"])'
_EPS_FRACTION, _DEAD_FRACTION = 0.5, 0.1
_MEAN_SHIFT, _VARIANCE_RATIO = 0.75, 3
_TIME_FRACTION, _MIN_SECONDS = 0.25, 0.05


@dataclass(frozen=True)
class Finding:
    """Something that deserves a look.

    Attributes:
        kind: A fixed name, such as ``"massive_activations"``.
        summary: What is wrong, and why it matters.
        evidence: The numbers behind it.
        advice: What to do.
        call: The normkit call for that, given ``model`` and ``example``.
        sites: Where it shows, the worst first.
    """

    kind: str
    summary: str
    evidence: str
    advice: str
    call: str
    sites: list[str]


def worst_first(rows: Iterable[Row], badness: Callable[[Row], float], limit: float) -> list[Row]:
    return sorted((row for row in rows if badness(row) > limit), key=badness, reverse=True)


def number(row: Row, key: str) -> float:
    """Return a number, or NaN for none, which is over no limit."""
    return math.nan if row.get(key) is None else row[key]


def names(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(row["site"] if "site" in row else row["name"] for row in rows))


def where(rows: list[Row]) -> str:
    first, *others = names(rows)
    return f"{first or 'the model'!r}" + (f" (and {len(others)} more)" if others else "")


def non_finite(diagnosis: Records) -> Finding | None:
    bad = diagnosis.first_non_finite
    if bad is None:
        return None
    layer, again = repr(bad["layer"] or "the model"), "normkit.diagnose(model, example)"
    evidence, advice, call = {
        "input": (f"The input {bad['tensor']!r} holds them already.", "Clean the input.", again),
        "weights": (
            f"The first bad layer is {layer}, whose {bad['tensor']!r} holds them.",
            "Go back to an earlier checkpoint, and watch the training that follows it.",
            "normkit.diagnostics.Monitor(model)",
        ),
        "computed": (
            f"The first bad layer is {layer}. Its input and its own weights are finite.",
            "If this is an overflow, a run in float32 shows how large the values grow.",
            "normkit.diagnose(model.float(), example)",
        ),
    }[bad["cause"]]
    summary = "Activations are NaN or infinite, so nothing after them can be measured."
    return Finding("non_finite", summary, evidence, advice, call, [bad["layer"]])


def float16_headroom(diagnosis: Records) -> Finding | None:
    def badness(row: Row) -> float:  # an infinite peak is another finding's
        return 1 / headroom if (headroom := number(row, "float16_headroom")) else math.nan

    rows = worst_first([*diagnosis.stream, *diagnosis.norms], badness, 1 / _MIN_HEADROOM)
    if not rows:
        return None
    headroom = rows[0]["float16_headroom"]
    return Finding(
        "float16_headroom",
        f"Activations {'overflow' if headroom < 1 else 'come close to overflowing'} float16.",
        f"At {where(rows)} they reach {FLOAT16_MAX / headroom:,.0f}, and float16 ends at 65,504.",
        "Run the model in bfloat16 or float32. In new training, a norm on each branch's output "
        "keeps the residual stream small.",
        'normkit.lab.compare(placements=["pre", "peri"])',
        names(rows),
    )


def massive_activations(diagnosis: Records) -> Finding | None:
    def over_median(row: Row) -> float:
        return abs(row["value"]) / row["median"]

    rows = worst_first(diagnosis.massive_activations, over_median, 0)
    if not rows:
        return None
    worst = rows[0]
    token = "the first token" if worst["first_token"] else f"position {worst['position']}"
    return Finding(
        "massive_activations",
        "A few huge values sit in the residual stream. They act as biases, and ruin quantization.",
        f"At {where(rows)}, channel {worst['channel']} of {token} is {worst['value']:,.0f}, which "
        f"is {over_median(worst):,.0f} times the median magnitude.",
        "Do not clip them: a model relies on them. Training with a gate after each norm keeps "
        "them smaller.",
        'normkit.swap(model, "gatednorm", example)',
        names(rows),
    )


def outlier_channels(diagnosis: Records) -> Finding | None:
    rows = worst_first(diagnosis.outlier_channels, lambda row: row["ratio"], 0)
    if not rows:
        return None
    worst = rows[0]
    return Finding(
        "outlier_channels",
        "Some channels are large at most tokens, so they set each norm's scale for all others.",
        f"At {where(rows)}, channel {worst['channel']} averages {worst['ratio']:,.0f} times the "
        "median magnitude.",
        "Quantize activations by channel. In training, a learned scale ahead of each norm can "
        "take over their part.",
        'normkit.swap(model, "preaffine", example)',
        names(rows),
    )


def variance_growth(diagnosis: Records) -> Finding | None:
    def variance(row: Row) -> float:
        later = row["variance_without_first"]
        return number(row, "variance") if later is None else later

    # From the first block's output on, since embeddings are often far smaller than any branch.
    outputs = {row["block"]: row for row in diagnosis.stream if row["block"] is not None}
    starts = {row["stream"]: variance(row) for row in reversed(outputs.values())}

    def growth(row: Row) -> float:
        return ratio(variance(row), starts[row["stream"]]) if starts[row["stream"]] else math.nan

    rows = worst_first(outputs.values(), growth, _GROWTH)
    if not rows or diagnosis.first_non_finite:
        return None
    return Finding(
        "variance_growth",
        "The residual stream's variance explodes with depth, and drowns out later blocks.",
        f"It grows from {starts[rows[0]['stream']]:.3g} after the first block to "
        f"{variance(rows[0]):.3g} at {rows[0]['site']!r}.",
        _DEPTH_ADVICE,
        _DEPTH_CALL,
        names(rows),
    )


def idle_blocks(diagnosis: Records) -> Finding | None:
    # If none is much busier, they were started so, as with SkipInit, LayerScale or DeepNorm.
    busiest = max((row["influence"] or 0 for row in diagnosis.blocks), default=0)
    limit = min(_IDLE_INFLUENCE, busiest / 10)
    rows = worst_first(diagnosis.blocks, lambda row: -number(row, "influence"), -limit)
    if not rows or not busiest > _IDLE_INFLUENCE:
        return None
    if len(rows) < _IDLE_FRACTION * len(diagnosis.blocks) and rows[0]["influence"] > _NO_INFLUENCE:
        return None
    return Finding(
        "idle_blocks",
        "Blocks hardly change the residual stream, so they are wasted: the curse of depth.",
        f"{len(rows)} of {len(diagnosis.blocks)} blocks have an influence below "
        f"{limit:.2g}; that of {rows[0]['name']!r} is {rows[0]['influence']:.2g}.",
        f"They are the first to prune. {_DEPTH_ADVICE}",
        _DEPTH_CALL,
        names(rows),
    )


def non_finite_gradients(diagnosis: Records) -> Finding | None:
    if math.isfinite(diagnosis.gradient_norm or 0) or diagnosis.first_non_finite:
        return None
    rows = [row for row in diagnosis.blocks[::-1] if not math.isfinite(row["gradient_norm"] or 0)]
    return Finding(
        "non_finite_gradients",
        "Gradients are NaN or infinite, although the activations are finite.",
        f"Backward first meets them in {where(rows)}." if rows else "They lie outside the blocks.",
        "In float16 a loss scaler skips such a step. Otherwise, find the step that it began at.",
        "normkit.diagnostics.Monitor(model)",
        names(rows),
    )


def uneven_gradients(diagnosis: Records) -> Finding | None:
    finite = (row for row in diagnosis.blocks if math.isfinite(number(row, "gradient_norm")))
    rows = worst_first(finite, lambda row: row["gradient_norm"], -1)
    if not rows or not rows[0]["gradient_norm"] > _GRADIENT_RATIO * rows[-1]["gradient_norm"]:
        return None
    return Finding(
        "uneven_gradients",
        "Gradients vanish or explode along the depth, so no one learning rate suits all blocks.",
        f"Their norm is {rows[0]['gradient_norm']:.3g} in {rows[0]['name']!r} and "
        f"{rows[-1]['gradient_norm']:.3g} in {rows[-1]['name']!r}.",
        "A placement with no norm on the residual stream, or DeepNorm's scaling, evens them out.",
        'normkit.lab.compare(placements=["post", "pre", "deepnorm"])',
        names([rows[-1], rows[0]]),
    )


def attention_collapse(diagnosis: Records) -> Finding | None:
    judged = (row for row in diagnosis.attention if row["uniform_entropy"] > math.log(_MIN_KEYS))
    rows = worst_first(judged, lambda row: -row["entropy"] / row["uniform_entropy"], -_COLLAPSED)
    if not rows:
        return None
    return Finding(
        "attention_collapse",
        "Attention has collapsed onto single keys, which in training often precedes a loss spike.",
        f"In {where(rows)}, its entropy is {rows[0]['entropy']:.2g} nats, where even weights "
        f"would have {rows[0]['uniform_entropy']:.2g}.",
        "Norms on queries and keys bound the scores.",
        'normkit.lab.compare(attentions=["softmax", "softmax:qk_norm=head"])',
        names(rows),
    )


def running_statistics(diagnosis: Records) -> Finding | None:
    def badness(row: Row) -> float:
        if row.get("running_statistics") == "not finite":
            return math.inf
        factor = abs(math.log(number(row, "running_variance_ratio")) / math.log(_VARIANCE_RATIO))
        return max(number(row, "running_mean_shift") / _MEAN_SHIFT, factor)

    # Before any training, a mismatch says nothing about a run in training mode.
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
            f"{worst['running_mean_shift']:.2g} standard deviations off, and its variance is "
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


def float16_squares(diagnosis: Records) -> Finding | None:
    failing = (row for row in diagnosis.norms if row.get("squares_overflow_float16"))
    rows = worst_first(failing, lambda row: row["peak"], 0)
    if not rows:
        return None
    return Finding(
        "float16_squares",
        "Norms square their input in its own dtype, which goes wrong in float16 above 256.",
        f"The input of {where(rows)} reaches {rows[0]['peak']:,.0f}, and a float16 copy of the "
        "norm gives another result on such a value.",
        "normkit's layers take their statistics in float32.",
        f"normkit.swap(model, {rows[0]['kind']!r}, example, where={rows[0]['kind']!r})",
        names(rows),
    )


def eps_dominates(diagnosis: Records) -> Finding | None:
    rows = worst_first(diagnosis.norms, lambda row: number(row, "eps_share"), _EPS_FRACTION)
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


def dead_gains(diagnosis: Records) -> Finding | None:
    def deliberate(row: Row) -> bool:  # a usual way to start a block as the identity
        return row.get("dead_gains") == 1 and row["placement"] in ("branch_end", "peri")

    judged = (row for row in diagnosis.norms if not deliberate(row))
    rows = worst_first(judged, lambda row: number(row, "dead_gains"), _DEAD_FRACTION)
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


def slow_norms(diagnosis: Records) -> Finding | None:
    time = diagnosis.time
    if not time or time["norm_share"] < _TIME_FRACTION:
        return None
    if time["norm_share"] * time["forward_seconds"] < _MIN_SECONDS:  # too short to trust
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


CHECKS = (  # the gravest first
    non_finite,
    non_finite_gradients,
    running_statistics,
    float16_headroom,
    float16_squares,
    eps_dominates,
    dead_gains,
    massive_activations,
    outlier_channels,
    variance_growth,
    idle_blocks,
    uneven_gradients,
    attention_collapse,
    slow_norms,
)
