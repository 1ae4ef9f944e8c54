"""Divisive normalization: a channel is measured against a pool of all channels."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from normkit._options import check_bool, check_float
from normkit.catalog import register
from normkit.errors import InputError, OptionError
from normkit.functional.checks import check_axis, check_input
from normkit.functional.feature_maps import affine
from normkit.functional.statistics import upcast
from normkit.functional.vision.divisive import divisor, divisor_from_output, lower_bound
from normkit.nn.core.base import Device, DType
from normkit.nn.core.sharding import accepts_shards
from normkit.nn.vision.base import MapNorm, like

_PEDESTAL = 2.0**-36  # under each root, so that an entry at zero still has a gradient


@register(
    "gdn",
    family="feature_map",
    paper="arXiv:1511.06281",
    checked_against="CompressAI's GDN and GDN1",
    traits={"per_sample"},
)
class GDN(MapNorm):
    """Divide each channel by a learned pool of all channels at its position.

    ``y_i = x_i / d_i``, where ``d_i = sqrt(b_i + sum_j g_ij x_j²)``. The parameters ``beta`` and
    ``gamma`` hold the square roots of ``b`` and ``g``. One that falls below its bound counts as the
    bound, and gets only those gradients that lead back. From Ballé et al. (2016), "Density Modeling
    of Images Using a Generalized Normalization Transformation", with the exponents fixed.

    Args:
        inverse: ``y = x * d``, the decoder's layer. It has parameters of its own, and does not
            undo an encoder's layer: :meth:`invert` does.
        simplified: ``d_i = b_i + sum_j g_ij |x_j|``.
        beta_min: The bound on ``b``.
        gamma_init: ``g`` starts as this times the identity, and ``b`` as 1.

    Example:
        >>> layer = GDN(2, gamma_init=1.0)
        >>> layer.invert(layer(torch.tensor([[3.0, -4.0]]))).round(decimals=3).tolist()
        [[3.0, -4.0]]
    """

    beta: Tensor
    gamma: Tensor

    def __init__(
        self,
        dim: int,
        *,
        inverse: bool = False,
        simplified: bool = False,
        beta_min: float = 1e-6,
        gamma_init: float = 0.1,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(dim)
        self.inverse, self.simplified = (
            check_bool("inverse", inverse),
            check_bool("simplified", simplified),
        )
        self.beta_min = check_float("beta_min", beta_min, above=0)
        self.gamma_init = check_float("gamma_init", gamma_init, at_least=0)
        self._learn(device, dtype, beta=(dim, _stored(1)), gamma=((dim, dim), _stored(0)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.gamma.detach().diagonal().fill_(_stored(self.gamma_init))

    def normalize(self, x: Tensor) -> Tensor:
        d = divisor(x, *self._coefficients(x))
        return x * d if self.inverse else x / d

    def invert(self, y: Tensor) -> Tensor:
        """Return the input that gives the output ``y``, by a linear solve at each position."""
        if self.inverse:
            raise OptionError(
                "A GDN with inverse=True has no inverse in closed form. Call invert on the "
                "encoder's layer, which divides."
            )
        self.check(y)
        wide = upcast(y)
        d = divisor_from_output(wide, *self._coefficients(wide))
        if (~d.isfinite()).any():
            raise InputError(
                f"No input makes this GDN give this output, which reaches {wide.abs().max():.3g}. "
                "Its outputs are bounded: pass one of them, in a type fine enough to stay within."
            )
        return like(wide * d, y)

    def _coefficients(self, x: Tensor) -> tuple[Tensor, Tensor, int]:
        """Return ``b``, ``g`` and the power. The pedestal would underflow in a half type."""
        beta, gamma = (
            lower_bound(root.to(x.dtype), _stored(least)).square() - _PEDESTAL
            for root, least in ((self.beta, self.beta_min), (self.gamma, 0))
        )
        return beta, gamma, 1 if self.simplified else 2


def _stored(value: float) -> float:
    return math.sqrt(value + _PEDESTAL)


@register(
    "grn",
    family="block",
    paper="arXiv:2301.00808",
    checked_against="ConvNeXt V2's class in transformers",
    traits={"per_sample"},
)
class GRN(MapNorm):
    """Global Response Normalization: scale each channel by its size against the others'.

    ``y = x + weight * x * g / (mean(g) + eps) + bias``, where ``g`` is a channel's L2 norm over one
    sample's positions, and the mean is over the channels. Both parameters start at zero, so it
    starts as the identity. From "ConvNeXt V2", which puts it after the activation of each block's
    MLP. It loads the state dict of transformers' ``ConvNextV2GRN``.

    Args:
        axis: Where the channels are: 1, or -1 as within a ConvNeXt block.

    Example:
        >>> layer = GRN(2, eps=0.0)
        >>> _ = torch.nn.init.ones_(layer.weight)
        >>> layer(torch.tensor([[[1.0], [3.0]]])).tolist()
        [[[1.5], [7.5]]]
    """

    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        dim: int,
        *,
        eps: float = 1e-6,
        axis: Literal[1, -1] = 1,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(dim, eps)
        check_axis(axis)
        self.axis = axis
        self._learn(device, dtype, weight=(dim, 0), bias=(dim, 0))

    @accepts_shards
    def forward(self, x: Tensor) -> Tensor:
        if self.axis == 1:
            return super().forward(x)
        check_input("GRN", x)
        if x.dim() < 2 or x.size(-1) != self.dim:
            raise InputError(
                f"GRN was built for (batch, ..., {self.dim}), but got shape {tuple(x.shape)}. "
                "Build it for that many channels, with axis=1 or axis=-1 for where they are."
            )
        return like(self.normalize(upcast(x).movedim(-1, 1)).movedim(1, -1), x)

    def normalize(self, x: Tensor) -> Tensor:
        # Unlike a root of the sum of squares, the norm has a gradient at a channel of zeros.
        sizes = torch.linalg.vector_norm(x[..., None].flatten(2), dim=2)
        response = sizes / (sizes.mean(1, keepdim=True) + self.eps)
        return affine(x, 1 + self.weight * response, self.bias)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for key in {f"{prefix}weight", f"{prefix}bias"} & state.keys():
            if state[key].shape == (1, 1, 1, self.dim):  # as transformers stores them
                state[key] = state[key].flatten()
        super()._load_from_state_dict(state, prefix, *rest)
