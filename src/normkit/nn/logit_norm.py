"""Norms without parameters, just before a classifier or just after a router."""

import torch
from torch import Tensor

from normkit import functional
from normkit._options import check_float
from normkit.catalog import register
from normkit.errors import OptionError
from normkit.functional.dispatch import evaluate
from normkit.functional.statistics import centre
from normkit.nn.core.base import Device, DType, TokenNorm


@register(
    "featurenorm",
    family="head",
    paper="Normalization Is All You Need",
    checked_against="the abstract's claim: a norm in every layer of a ReLU network without biases",
    traits={"per_token", "scale_invariant", "parameter_free"},
)
class FeatureNorm(TokenNorm):
    """Give the last feature a fixed length, just before the classifier.

    ``y = scale * x / max(||x||, eps)``. It follows the abstract of "Normalization Is All You Need:
    Understanding Layer-Normalized Federated Learning under Extreme Label Shift", which finds this
    to be the part of LayerNorm that helps there. In a ReLU network without biases it is the same
    function as a norm in every layer.

    Args:
        scale: By default ``sqrt(dim)``, as in RMSNorm. The paper's is not known to us.

    Example:
        >>> FeatureNorm(4)(torch.tensor([0.0, 0.0, -8.0, 0.0])).tolist()
        [0.0, 0.0, -2.0, 0.0]
    """

    def __init__(
        self,
        dim: int,
        *,
        scale: float | None = None,
        eps: float = 1e-5,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(dim)
        self.scale = self.dim**0.5 if scale is None else check_float("scale", scale, above=0)
        self.eps = check_float("eps", eps, at_least=0)

    def normalize(self, x: Tensor) -> Tensor:
        return functional.scale_norm(x, self.scale, eps=self.eps)


@register(
    "gating_logitnorm",
    family="head",
    paper="arXiv:2406.06563",
    checked_against="the report's formula",
    traits={"per_token", "scale_invariant", "shift_invariant", "parameter_free"},
)
class GatingLogitNorm(TokenNorm):
    """Standardize a router's logits over its ``dim`` experts, ahead of the softmax.

    ``y = scale * (x - mean) / sqrt(unbiased variance + eps)``. The experts' order stays, and a
    larger ``scale`` sharpens their gates. With two experts the gates have a constant size, and the
    router gets no useful gradient. From the Skywork-MoE report, which gives neither the variance's
    divisor nor an eps.

    Example:
        >>> GatingLogitNorm(3, eps=0.0)(torch.tensor([10.0, 10.5, 11.0])).tolist()
        [-1.0, 0.0, 1.0]
    """

    def __init__(
        self,
        dim: int,
        *,
        scale: float = 1.0,
        eps: float = 1e-5,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(dim)
        if self.dim == 1:
            raise OptionError(
                "GatingLogitNorm needs two experts or more for a deviation, not dim=1."
            )
        self.scale, self.eps = (
            check_float("scale", scale, above=0),
            check_float("eps", eps, at_least=0),
        )

    def normalize(self, x: Tensor) -> Tensor:
        return evaluate(self._formula, x)

    def _formula(self, x: Tensor) -> Tensor:
        centred = centre(x)
        variance = centred.square().sum(-1, keepdim=True) / (self.dim - 1)
        return centred * (self.scale * torch.rsqrt(variance + self.eps))
