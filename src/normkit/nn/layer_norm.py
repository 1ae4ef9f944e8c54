"""LayerNorm and RMSNorm, with the options that real checkpoints need."""

from collections.abc import Callable, Container, Sequence
from typing import Any, ClassVar, overload

from torch import Tensor

from normkit import functional
from normkit._options import check_bool, check_float, check_int
from normkit.catalog import register
from normkit.errors import InputError, OptionError, unknown
from normkit.functional.checks import check_groups, check_input
from normkit.functional.methods.layer_norm import CASTS, Cast, check_residual, plan
from normkit.functional.shortcut import shortcut
from normkit.functional.vision.standard import over_channels, takes_planes
from normkit.nn.core.base import Device, DType, Norm, TokenNorm, attribute, keep_channels_last
from normkit.nn.core.sharding import accepts_shards


class _StandardNorm(Norm):
    """Brings the normalized axes last and flat, calls the function, and puts them back."""

    weight: Tensor | None
    bias: Tensor | None
    _name: ClassVar[str]
    _normalize: ClassVar[Callable[..., Tensor]]
    _add_and_normalize: ClassVar[Callable[..., tuple[Tensor, Tensor]]]

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None,
        elementwise_affine: bool,
        bias: bool,
        zero_centered: bool,
        cast: Cast,
        axis: int | None,
        device: Device,
        dtype: DType,
    ) -> None:
        super().__init__()
        several = isinstance(normalized_shape, Sequence) and len(normalized_shape) > 0
        sizes: Any = normalized_shape if several else (normalized_shape,)
        shape = self.normalized_shape = tuple(check_int("normalized_shape", size) for size in sizes)
        if cast not in CASTS:
            raise unknown("cast", cast, CASTS)
        if axis is not None and (type(axis) is not int or len(shape) > 1):
            raise OptionError(
                f"axis names the one axis that holds the channels, but got axis={axis!r} with "
                f"normalized_shape={shape}. Give an integer and one size, or leave axis out."
            )
        self.eps, self.cast, self.axis = eps, cast, axis
        self.elementwise_affine = check_bool("elementwise_affine", elementwise_affine)
        self.zero_centered = check_bool("zero_centered", zero_centered)
        self._learn(
            device,
            dtype,
            weight=(shape, 0.0 if zero_centered else 1.0) if elementwise_affine else None,
            bias=(shape, 0.0) if check_bool("bias", bias) and elementwise_affine else None,
        )

    @overload
    def forward(self, x: Tensor) -> Tensor: ...
    @overload
    def forward(self, x: Tensor, *, residual: Tensor) -> tuple[Tensor, Tensor]: ...
    @accepts_shards
    def forward(
        self, x: Tensor, *, residual: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Normalize ``x``. With a residual, return the norm of ``x + residual``, and that sum."""
        weight, bias = attribute(self, "weight"), attribute(self, "bias")
        if self.axis is None and weight is not None:
            settings = (self._name, self.eps, self.zero_centered, self.cast)
            if (result := shortcut(plan, settings, x, (weight, bias), residual)) is not None:
                return result
        self._check(x)
        if len(self.normalized_shape) > 1:
            weight = None if weight is None else weight.flatten()
            bias = None if bias is None else bias.flatten()
        options = {"eps": self.eps, "zero_centered": self.zero_centered, "cast": self.cast}
        if residual is None and self.axis == 1 and takes_planes(x, weight, bias):
            return over_channels(
                self._name, x, weight, bias, self.eps, self.zero_centered, self.cast
            )
        if residual is None:
            return self._restore(type(self)._normalize(self._rows(x), weight, bias, **options), x)
        check_residual(type(self).__name__, x, residual)
        y, total = type(self)._add_and_normalize(
            self._rows(x), self._rows(residual), weight, bias, **options
        )
        return self._restore(y, x), self._restore(total, x)

    def local_axes(self, rank: int) -> Container[int]:
        if self.axis is None:
            return range(rank - len(self.normalized_shape))
        return [axis for axis in range(rank) if self.axis not in (axis, axis - rank)]

    def _check(self, x: Tensor) -> None:
        check_input(type(self).__name__, x)
        shape, axis = self.normalized_shape, self.axis
        if axis is None:
            fits = x.size(-1) == shape[0] if len(shape) == 1 else x.shape[-len(shape) :] == shape
        else:
            fits = -x.dim() <= axis < x.dim() and x.size(axis) == shape[0]
        if not fits:
            place = "at the end" if axis is None else f"at axis {axis}"
            raise InputError(
                f"{type(self).__name__} was built for {shape} {place} of its input's shape, but "
                f"got shape {tuple(x.shape)}. Build it for that size, or name the channels' axis "
                "with axis=."
            )

    def _rows(self, x: Tensor) -> Tensor:
        if self.axis is not None:
            return x.movedim(self.axis, -1)
        return x.flatten(-len(self.normalized_shape)) if len(self.normalized_shape) > 1 else x

    def _restore(self, rows: Tensor, x: Tensor) -> Tensor:
        if self.axis is not None:
            y = rows.movedim(-1, self.axis)
            if x.movedim(self.axis, -1).is_contiguous() and not x.is_contiguous():
                return y
            return keep_channels_last(y.contiguous(), x)
        return keep_channels_last(rows.view(x.shape) if len(self.normalized_shape) > 1 else rows, x)


@register(
    "layernorm",
    paper="arXiv:1607.06450",
    checked_against="torch.nn.LayerNorm",
    traits={"per_token", "scale_invariant", "shift_invariant", "fused"},
)
class LayerNorm(_StandardNorm):
    """Give each token zero mean and unit variance, then a gain and a bias.

    ``y = weight * c / sqrt(mean(c²) + eps) + bias``, with ``c = x - mean(x)``. From Ba, Kiros and
    Hinton (2016), "Layer Normalization". It takes the arguments and state dict of
    ``torch.nn.LayerNorm``. Over a single channel ``c`` is zero, so the output is the bias.

    Args:
        normalized_shape: The size of the last axis, or of the last several.
        eps: Added to the variance, under the root.
        elementwise_affine: Whether to learn ``weight`` and ``bias``.
        bias: Whether to learn ``bias``.
        zero_centered: The gain is ``1 + weight``, summed in float32, and ``weight`` starts at
            zero (Gemma). Small steps then survive in bfloat16.
        cast: ``"after_gain"`` rounds once, to the input's type (torch, OLMo 2, Gemma).
            ``"before_gain"`` rounds the normalized value to the input's type and then applies the
            gain, so a float32 gain gives a float32 output (Llama).
        axis: The axis of the channels, if they are not last: 1 for ``(batch, channels, ...)``.

    Example:
        >>> LayerNorm(2, eps=0.0)(torch.tensor([40000.0, 40003.0])).tolist()
        [-1.0, 1.0]
    """

    _name = "layer_norm"
    _normalize = functional.layer_norm
    _add_and_normalize = functional.add_layer_norm

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: DType = None,
        *,
        zero_centered: bool = False,
        cast: Cast = "after_gain",
        axis: int | None = None,
    ) -> None:
        eps = check_float("eps", eps, at_least=0)
        super().__init__(
            normalized_shape,
            eps,
            elementwise_affine,
            bias,
            zero_centered,
            cast,
            axis,
            device,
            dtype,
        )


@register(
    "rmsnorm",
    paper="arXiv:1910.07467",
    checked_against="torch.nn.RMSNorm and the authors' TensorFlow code",
    traits={"per_token", "scale_invariant", "fused"},
)
class RMSNorm(_StandardNorm):
    """Divide each token by its root mean square, then apply a gain.

    ``y = weight * x / sqrt(mean(x²) + eps) + bias``. From Zhang and Sennrich (2019), "Root Mean
    Square Layer Normalization". Their two codes differ on the place of eps; this follows the
    TensorFlow one. It takes the state dict of ``torch.nn.RMSNorm``.

    The arguments are those of :class:`LayerNorm`, in ``torch.nn.RMSNorm``'s order. ``eps=None``
    means, as in torch, the machine epsilon of the type computed in: float32's for half input.

    Example:
        >>> y, stream = RMSNorm(2, eps=0.0)(torch.tensor([1.0, -5.0]), residual=torch.ones(2) * 2)
        >>> y.tolist(), stream.tolist()
        ([1.0, -1.0], [3.0, -3.0])
    """

    _name = "rms_norm"
    _normalize = functional.rms_norm
    _add_and_normalize = functional.add_rms_norm

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = 1e-6,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: DType = None,
        *,
        bias: bool = False,
        zero_centered: bool = False,
        cast: Cast = "after_gain",
        axis: int | None = None,
    ) -> None:
        eps = None if eps is None else check_float("eps", eps, at_least=0)
        super().__init__(
            normalized_shape,
            eps,
            elementwise_affine,
            bias,
            zero_centered,
            cast,
            axis,
            device,
            dtype,
        )


@register(
    "srmsnorm",
    paper="arXiv:2307.14995",
    checked_against="the authors' code",
    traits={"per_token", "scale_invariant", "parameter_free", "fused"},
)
class SRMSNorm(TokenNorm):
    """RMSNorm with nothing to learn.

    ``y = x / sqrt(mean(x²) + eps)``. From TransNormerLLM. With ``num_groups``, each equal slice of
    the channels has its own statistic.

    Example:
        >>> SRMSNorm(4, eps=0.0)(torch.tensor([0.0, 0.0, 8.0, 0.0])).tolist()
        [0.0, 0.0, 2.0, 0.0]
    """

    def __init__(
        self,
        dim: int,
        *,
        eps: float = 1e-6,
        num_groups: int = 1,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(dim)
        self.num_groups = check_groups(self.dim, num_groups)
        self.eps = check_float("eps", eps, at_least=0)

    def normalize(self, x: Tensor) -> Tensor:
        if self.num_groups == 1:
            return functional.rms_norm(x, eps=self.eps)
        groups = x.unflatten(-1, (self.num_groups, self.dim // self.num_groups))
        return functional.rms_norm(groups, eps=self.eps).flatten(-2)
