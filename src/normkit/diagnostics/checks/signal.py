"""Findings about the signal that passes through a model."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from normkit.diagnostics.checks.findings import Finding, names, number, where, worst_first
from normkit.diagnostics.observers.float16 import FLOAT16_MAX
from normkit.diagnostics.statistics.signal import Row, ratio

if TYPE_CHECKING:
    from normkit.diagnostics.result import Diagnosis

_LEAST_HEADROOM = 4  # other input easily gives a peak that is a few times higher
_GROWTH, _IDLE_INFLUENCE, _IDLE_SHARE, _NO_INFLUENCE = 1000, 0.005, 0.25, 1e-4
_GRADIENT_RATIO, _COLLAPSED, _FEWEST_KEYS = 100, 0.1, 4
_DEPTH_ADVICE = "Training with LayerNorm Scaling, or with a norm after each branch, curbs that."
_DEPTH_CALL = 'normkit.lab.compare(placements=["pre", "lns", "peri"])'


def non_finite(diagnosis: Diagnosis) -> Finding | None:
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


def float16_headroom(diagnosis: Diagnosis) -> Finding | None:
    def badness(row: Row) -> float:  # an infinite peak is another finding's
        return 1 / headroom if (headroom := number(row, "float16_headroom")) else math.nan

    rows = worst_first([*diagnosis.stream, *diagnosis.norms], badness, 1 / _LEAST_HEADROOM)
    if not rows:
        return None
    headroom = rows[0]["float16_headroom"]
    return Finding(
        "float16_headroom",
        f"Activations {'overflow' if headroom < 1 else 'come close to overflowing'} float16.",
        f"At {where(rows)} they reach {FLOAT16_MAX / headroom:,.0f}, and float16 ends at 65,504.",
        "Run the model in bfloat16 or float32. In new training, a norm on each branch's output "
        "keeps the stream small.",
        'normkit.lab.compare(placements=["pre", "peri"])',
        names(rows),
    )


def massive_activations(diagnosis: Diagnosis) -> Finding | None:
    def towering(row: Row) -> float:
        return abs(row["value"]) / row["median"]

    rows = worst_first(diagnosis.massive_activations, towering, 0)
    if not rows:
        return None
    worst = rows[0]
    token = "the first token" if worst["first_token"] else f"position {worst['position']}"
    return Finding(
        "massive_activations",
        "A few huge values sit in the stream. They act as biases, and ruin its quantization.",
        f"At {where(rows)}, channel {worst['channel']} of {token} is {worst['value']:,.0f}, which "
        f"is {towering(worst):,.0f} times the median magnitude.",
        "Do not clip them: a model relies on them. Training with a gate after each norm keeps "
        "them smaller.",
        'normkit.swap(model, "gatednorm", example)',
        names(rows),
    )


def outlier_channels(diagnosis: Diagnosis) -> Finding | None:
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


def variance_growth(diagnosis: Diagnosis) -> Finding | None:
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
        "The stream's variance explodes with depth, which drowns out what later blocks add.",
        f"It grows from {starts[rows[0]['stream']]:.3g} after the first block to "
        f"{variance(rows[0]):.3g} at {rows[0]['site']!r}.",
        _DEPTH_ADVICE,
        _DEPTH_CALL,
        names(rows),
    )


def idle_blocks(diagnosis: Diagnosis) -> Finding | None:
    # If none is much busier, they were started so, as with SkipInit, LayerScale or DeepNorm.
    busiest = max((row["influence"] or 0 for row in diagnosis.blocks), default=0)
    limit = min(_IDLE_INFLUENCE, busiest / 10)
    rows = worst_first(diagnosis.blocks, lambda row: -number(row, "influence"), -limit)
    if not rows or not busiest > _IDLE_INFLUENCE:
        return None
    if len(rows) < _IDLE_SHARE * len(diagnosis.blocks) and rows[0]["influence"] > _NO_INFLUENCE:
        return None
    return Finding(
        "idle_blocks",
        "Blocks hardly turn the stream, so their depth is wasted: the curse of depth.",
        f"{len(rows)} of {len(diagnosis.blocks)} blocks have an influence below "
        f"{limit:.2g}; that of {rows[0]['name']!r} is {rows[0]['influence']:.2g}.",
        f"They are the first to prune. {_DEPTH_ADVICE}",
        _DEPTH_CALL,
        names(rows),
    )


def non_finite_gradients(diagnosis: Diagnosis) -> Finding | None:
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


def uneven_gradients(diagnosis: Diagnosis) -> Finding | None:
    finite = (row for row in diagnosis.blocks if math.isfinite(number(row, "gradient_norm")))
    rows = worst_first(finite, lambda row: row["gradient_norm"], -1)
    if not rows or not rows[0]["gradient_norm"] > _GRADIENT_RATIO * rows[-1]["gradient_norm"]:
        return None
    return Finding(
        "uneven_gradients",
        "Gradients vanish or explode along the depth, so no one learning rate suits all blocks.",
        f"Their norm is {rows[0]['gradient_norm']:.3g} in {rows[0]['name']!r} and "
        f"{rows[-1]['gradient_norm']:.3g} in {rows[-1]['name']!r}.",
        "A placement that leaves the stream's path clear, or DeepNorm's scaling, evens them out.",
        'normkit.lab.compare(placements=["post", "pre", "deepnorm"])',
        names([rows[-1], rows[0]]),
    )


def attention_collapse(diagnosis: Diagnosis) -> Finding | None:
    judged = (row for row in diagnosis.attention if row["uniform_entropy"] > math.log(_FEWEST_KEYS))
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
