"""HybridNorm and HybridNorm*."""

from typing import Any

from torch import nn

from normkit.catalog import register
from normkit.errors import OptionError
from normkit.nn.placements.base import Placement, Position, Setup
from normkit.nn.placements.residual import Residual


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
    """Raise for an attention that is known to lack the norms. A user's own is taken on trust."""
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
