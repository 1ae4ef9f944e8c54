"""Placements that differ only in where the norms sit, and in what they start at."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from normkit._options import check_bool, check_float, check_fraction
from normkit.catalog import register
from normkit.errors import OptionError
from normkit.nn.placements.base import Placement, Position, Setup
from normkit.nn.placements.residual import Residual
from normkit.nn.placements.sublayers import redraw
from normkit.weights import TargetVariance


@register(
    "pre",
    family="placement",
    paper="arXiv:2002.04745",
    checked_against="torch.nn.TransformerEncoderLayer",
)
class Pre(Placement):
    """Pre-LN: ``x + F(N(x))``."""

    def residual(self, branch: nn.Module, position: Position) -> Residual:
        return Residual(branch, norm=self.new_norm(position.kind))


@register(
    "post",
    family="placement",
    paper="arXiv:1706.03762",
    checked_against="torch.nn.TransformerEncoderLayer",
)
@dataclass(kw_only=True)
class Post(Placement):
    """Post-LN: ``N(x + F(x))``.

    Args:
        xavier: Redraw the sublayers' matrices by Xavier's rule, as the original transformer does.
    """

    xavier: bool = False

    has_final_norm = False

    def residual(self, branch: nn.Module, position: Position) -> Residual:
        start = _start_by_xavier if check_bool("xavier", self.xavier) else None
        return Residual(branch, sum_norm=self.new_norm(position.kind), start=start)


def _start_by_xavier(residual: Residual) -> None:
    redraw(residual.branch, nn.init.xavier_normal_)


@register(
    "peri",
    family="placement",
    paper="arXiv:2502.02732",
    checked_against="Gemma 2's block in transformers",
)
@dataclass(kw_only=True)
class Peri(Placement):
    """Peri-LN: ``x + N(F(N(x)))``.

    It follows the abstract.

    Args:
        embedding_norm: Whether :meth:`first_norm` is a norm.
    """

    embedding_norm: bool = False

    def first_norm(self) -> nn.Module:
        wanted = check_bool("embedding_norm", self.embedding_norm)
        return self.new_norm("attention") if wanted else nn.Identity()

    def residual(self, branch: nn.Module, position: Position) -> Residual:
        before, after = self.new_norm(position.kind), self.new_norm(position.kind)
        return Residual(branch, norm=before, branch_norm=after)


@register(
    "mix", family="placement", paper="arXiv:2412.13795", checked_against="its formula, in float64"
)
@dataclass(kw_only=True)
class Mix(Placement):
    """Mix-LN: Post-LN in the first blocks, Pre-LN in the rest.

    Args:
        ratio: The share of Post-LN blocks, rounded down.
    """

    ratio: float = 0.25

    @property
    def post_blocks(self) -> int:
        return math.floor(
            round(check_fraction("ratio", self.ratio) * self.depth, 9)
        )  # 0.29 × 100 is 29

    @property
    def setup(self) -> Setup:
        return Setup(note=f"Post-LN in the first {self.post_blocks} of {self.depth} blocks")

    def residual(self, branch: nn.Module, position: Position) -> Residual:
        norm, is_early = self.new_norm(position.kind), position.block <= self.post_blocks
        return Residual(branch, sum_norm=norm) if is_early else Residual(branch, norm=norm)


@register(
    "hybrid",
    family="placement",
    paper="arXiv:2503.04598",
    checked_against="its formula, in float64",
)
class Hybrid(Placement):
    """HybridNorm: ``x + A(x)`` with norms on q, k and v, then ``N(x) + MLP(N(x))``.

    The attention itself must hold the three norms, as ``MultiHeadAttention(qk_norm="qkv")`` does.
    """

    @property
    def setup(self) -> Setup:
        return Setup(qk_norm="qkv", note="an RMSNorm on each head's queries, keys and values")

    def residual(self, branch: nn.Module, position: Position) -> Residual:
        if position.kind == "mlp":
            return Residual(branch, stream_norm=self.new_norm("mlp"))
        _require_qkv_norm(branch)
        return Residual(branch)


def _require_qkv_norm(attention: nn.Module) -> None:
    """Refuse an attention that is known to lack the norms. A user's own is taken on trust."""
    module: Any
    for module in attention.modules():
        is_ours = hasattr(module, "value_and_output") and hasattr(module, "qk_norm")
        lacks = is_ours and getattr(module.qk_norm, "kind", None) != "qkv"
        if lacks or isinstance(module, nn.MultiheadAttention):
            raise OptionError(
                "HybridNorm relies on norms of the queries, keys and values, which this attention "
                'lacks. Use normkit.attention.MultiHeadAttention with qk_norm="qkv".'
            )


@register(
    "hybrid_star",
    family="placement",
    paper="arXiv:2503.04598",
    checked_against="its formula, in float64",
)
class HybridStar(Hybrid):
    """HybridNorm*: HybridNorm with a Pre-LN first block."""

    def residual(self, branch: nn.Module, position: Position) -> Residual:
        if position.block == 1:
            _require_qkv_norm(branch)
            return Residual(branch, norm=self.new_norm(position.kind))
        return super().residual(branch, position)


@register(
    "lns", family="placement", paper="arXiv:2502.05795", checked_against="its formula, in float64"
)
class LayerNormScaling(Placement):
    """LayerNorm Scaling: ``x + F(N(x) / sqrt(l))`` in block ``l``."""

    @property
    def setup(self) -> Setup:
        note = "output projections that start no smaller than the other weights"
        return Setup(shrinks_outputs=False, note=note)

    def residual(self, branch: nn.Module, position: Position) -> Residual:
        return Residual(branch, norm=self.new_norm(position.kind), input_scale=position.block**-0.5)


@register(
    "sandwich",
    family="placement",
    paper="arXiv:2504.07866",
    checked_against="its formula, in float64",
)
@dataclass(kw_only=True)
class Sandwich(Peri):
    """Depth-scaled sandwich: Peri-LN whose second gains start at ``c / sqrt(blocks)``.

    Args:
        attention_gain: ``c`` for attention. The paper measured both on its own model.
        mlp_gain: ``c`` for the MLP.
        tiny_init: Redraw the sublayers' matrices with a deviation of ``1 / sqrt(2 dim blocks)``.
            The embeddings should then start with 0.5.
    """

    attention_gain: float = 0.283
    mlp_gain: float = 0.432
    tiny_init: bool = False

    @property
    def setup(self) -> Setup:
        return Setup(embedding_deviation=0.5, note="TinyInit") if self.tiny_init else Setup()

    def residual(self, branch: nn.Module, position: Position) -> Residual:
        name = "mlp_gain" if position.kind == "mlp" else "attention_gain"
        factor = check_float(name, getattr(self, name), above=0) / math.sqrt(self.depth)
        tiny = (
            (2 * self.dim * self.depth) ** -0.5 if check_bool("tiny_init", self.tiny_init) else None
        )
        before, after = self.new_norm(position.kind), self.new_norm(position.kind)
        start = functools.partial(_start_sandwich, dim=self.dim, factor=factor, deviation=tiny)
        return Residual(branch, norm=before, branch_norm=after, start=start)


def _start_sandwich(residual: Residual, dim: int, factor: float, deviation: float | None) -> None:
    norm: Any = residual.branch_norm
    holder = norm.get_submodule(getattr(norm, "heir", ""))
    gain, offset = getattr(holder, "weight", None), int(getattr(holder, "zero_centered", False))
    refusal = OptionError(
        f"The sandwich placement starts a norm's output small through its gain, and "
        f"{type(norm).__name__} has no gain that scales all its output. Use peri, or another norm."
    )
    if not isinstance(gain, nn.Parameter):
        raise refusal
    getattr(norm, "reset_parameters", lambda: gain.fill_(1))()
    probe, mode = torch.linspace(-1, 2, dim).to(gain)[None], norm.training
    wanted = factor * norm.eval()(probe)
    gain.add_(offset).mul_(factor).sub_(offset)
    # Roughly is enough: GatedNorm's gain also feeds its gate.
    scaled = gain.is_meta or (norm(probe) - wanted).norm() <= 0.1 * wanted.norm()
    norm.train(mode)
    if not scaled:
        raise refusal
    if deviation is not None:
        redraw(residual.branch, lambda weight: nn.init.normal_(weight, std=deviation))


@register(
    "tvr", family="placement", paper="arXiv:2503.17500", checked_against="its formula, in float64"
)
@dataclass(kw_only=True)
class Rescaled(Pre):
    """Pre-LN under Target Variance Rescaling, which shrinks weights that grew.

    See :class:`normkit.weights.TargetVariance`.

    Args:
        target: By default ``sqrt(2 / (5 dim))``, which is the paper's 0.02 at a width of 1000.
        by_depth: Divide the target by ``sqrt(l)`` in block ``l``.
    """

    target: float | None = None
    interval: int = 50
    threshold: float = 1.2
    by_depth: bool = False

    def residual(self, branch: nn.Module, position: Position) -> Residual:
        target = math.sqrt(2 / (5 * self.dim)) if self.target is None else self.target
        block = position.block if check_bool("by_depth", self.by_depth) else 1
        residual = super().residual(branch, position)
        residual.rescaling = TargetVariance(
            branch,
            target=check_float("target", target, above=0) / math.sqrt(block),
            interval=self.interval,
            threshold=self.threshold,
        )
        return residual
