"""Norms on queries and keys, and on values, ahead of any attention."""

import math

from torch import Tensor, nn

from normkit._options import check_int
from normkit.attention.core import Layout
from normkit.errors import OptionError, unknown
from normkit.nn import FixNorm, RMSNorm, ScaleNorm

KINDS = ("l2", "head", "full", "qkv")


class QKNorm(nn.Module):
    """One of four things that go by nearly one name. All come before rotary positions.

    ``"l2"``: queries and keys have unit length, and their cosine is multiplied by one learned
    scalar, in place of ``1 / sqrt(head_dim)``. It starts at ``log2(length² - length)``. From Henry
    et al. (2020), "Query-Key Normalization for Transformers".

    ``"head"``: an RMSNorm over each head of the queries and one of the keys, each with one gain for
    all heads. Checked against Qwen3 in transformers.

    ``"full"``: the same over all heads at once. Checked against OLMo 2 in transformers.

    ``"qkv"``: ``"head"`` on the values too. From HybridNorm, arXiv:2503.04598.

    eps defaults to each source's: 1e-12, 1e-6, 1e-5 and 1e-5.
    """

    def __init__(self, kind: str, layout: Layout, eps: float | None, length: int) -> None:
        super().__init__()
        if kind not in KINDS:
            raise unknown("qk_norm", kind, KINDS)
        self.kind, self.length, size = kind, length, layout.head_dim
        eps = {"l2": 1e-12, "head": 1e-6}.get(kind, 1e-5) if eps is None else eps
        self.query: nn.Module
        self.key: nn.Module
        if kind == "l2":
            if check_int("typical_length", length) < 2:
                raise OptionError("typical_length must be 2 or more, but got 1.")
            self.query = ScaleNorm(size, eps=eps, **layout.factory)
            self.key = FixNorm(size, eps=eps)
        else:
            spans = (layout.num_heads, layout.num_kv_heads) if kind == "full" else (1, 1)
            self.query, self.key = (RMSNorm(span * size, eps, **layout.factory) for span in spans)
        self.value = RMSNorm(size, eps, **layout.factory) if kind == "qkv" else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if isinstance(self.query, ScaleNorm):
            nn.init.constant_(self.query.weight, math.log2(self.length**2 - self.length))

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Normalize ``(..., tokens, heads, head_dim)``."""
        if self.kind == "full":
            flat_query, flat_key = self.query(query.flatten(-2)), self.key(key.flatten(-2))
            return flat_query.view(query.shape), flat_key.view(key.shape), value
        return self.query(query), self.key(key), value if self.value is None else self.value(value)
