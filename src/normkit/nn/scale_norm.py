"""Relatives of RMSNorm that measure or scale a token differently."""

import math

from torch import Tensor

from normkit import functional
from normkit._options import check_bool, check_float
from normkit.catalog import Recipe, register
from normkit.functional.methods.scale_norm import measured_channels
from normkit.nn.core.base import Device, DType, TokenNorm


@register(
    "prmsnorm",
    paper="arXiv:1910.07467",
    checked_against="the authors' code",
    traits={"per_token", "scale_invariant"},
)
class PartialRMSNorm(TokenNorm):
    """RMSNorm that measures only the first few channels.

    ``y = weight * x / rms(x[..., :k]) + bias``, with ``k = int(p * dim)``. The output is unbounded
    when those channels are small. From the RMSNorm paper, whose code treats a ``p`` outside [0, 1]
    as 1 where this raises.

    Example:
        >>> PartialRMSNorm(4, p=0.5, eps=0.0)(torch.tensor([2.0, -2.0, 8.0, 0.0])).tolist()
        [1.0, -1.0, 4.0, 0.0]
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        dim: int,
        *,
        p: float = 0.0625,
        eps: float = 1e-6,
        bias: bool = False,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(dim)
        self.p, self.eps = check_float("p", p), check_float("eps", eps, at_least=0)
        measured_channels(dim, p)
        self._learn(
            device, dtype, weight=(dim, 1), bias=(dim, 0) if check_bool("bias", bias) else None
        )

    def normalize(self, x: Tensor) -> Tensor:
        return functional.partial_rms_norm(x, self.weight, self.bias, p=self.p, eps=self.eps)


def _crmsnorm_recipe(width: int) -> Recipe:
    return Recipe(note=f"the stream is the compressed form of a zero-mean one of {width + 1}")


@register(
    "crmsnorm",
    paper="Pre-RMSNorm and Pre-CRMSNorm Transformers",
    checked_against="the authors' code",
    traits={"per_token", "scale_invariant", "parameter_free"},
    recipe=_crmsnorm_recipe,
)
class CRMSNorm(TokenNorm):
    """LayerNorm of a zero-mean token that is stored without its last channel.

    ``y = x / sqrt((sum(x²) + sum(x)²) / (dim + 1) + eps)``, so ``dim`` is the model's width minus
    one, and the layer is no drop-in replacement in a trained model.

    Example:
        >>> CRMSNorm(3, eps=0.0)(torch.tensor([2.0, 2.0, -2.0])).tolist()  # the fourth is -2
        [1.0, 1.0, -1.0]
    """

    def __init__(
        self, dim: int, *, eps: float = 1e-5, device: Device = None, dtype: DType = None
    ) -> None:
        super().__init__(dim)
        self.eps = check_float("eps", eps, at_least=0)

    def normalize(self, x: Tensor) -> Tensor:
        return functional.crms_norm(x, eps=self.eps)


@register(
    "scalenorm",
    paper="Transformers without Tears",
    checked_against="the authors' code",
    traits={"per_token", "scale_invariant", "fused"},
)
class ScaleNorm(TokenNorm):
    """Give every token the same learned length.

    ``y = weight * x / max(||x||, eps)``. The one ``weight`` starts at ``sqrt(dim)``, and eps is a
    floor on the length, not a term under the root.

    Example:
        >>> ScaleNorm(4)(torch.tensor([0.0, 0.0, -8.0, 0.0])).tolist()
        [0.0, 0.0, -2.0, 0.0]
    """

    eps_on_variance = False
    weight: Tensor

    def __init__(
        self, dim: int, *, eps: float = 1e-5, device: Device = None, dtype: DType = None
    ) -> None:
        super().__init__(dim)
        self.eps = check_float("eps", eps, at_least=0)
        self._learn(device, dtype, weight=(1, math.sqrt(dim)))

    def normalize(self, x: Tensor) -> Tensor:
        return functional.scale_norm(x, self.weight, eps=self.eps)


def _fixnorm_recipe(width: int) -> Recipe:
    layers = dict.fromkeys(("attention", "mlp", "final"), "scalenorm")
    return Recipe(
        layers=layers | {"embedding": "fixnorm", "head": "fixnorm"},
        options={"embedding": {"scale": math.sqrt(width)}},
        note="FixNorm on the embeddings and on the head's rows, ScaleNorm everywhere else",
    )


@register(
    "fixnorm",
    paper="Transformers without Tears",
    checked_against="torch.nn.functional.normalize, which the authors call",
    traits={"per_token", "scale_invariant", "parameter_free", "fused"},
    recipe=_fixnorm_recipe,
)
class FixNorm(TokenNorm):
    """Give every word embedding the same fixed length.

    ``y = scale * x / max(||x||, eps)``. Its authors use ``scale = sqrt(dim)`` on the input side
    and 1 on the output side.

    Example:
        >>> FixNorm(2, scale=3.0)(torch.tensor([0.0, 4.0])).tolist()
        [0.0, 3.0]
    """

    eps_on_variance = False

    def __init__(
        self,
        dim: int,
        *,
        scale: float = 1.0,
        eps: float = 1e-12,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(dim)
        self.scale, self.eps = check_float("scale", scale), check_float("eps", eps, at_least=0)

    def normalize(self, x: Tensor) -> Tensor:
        return functional.scale_norm(x, self.scale, eps=self.eps)
