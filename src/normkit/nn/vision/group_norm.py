"""BatchNorm, GroupNorm and InstanceNorm over ``(batch, channels, ...)``."""

from collections.abc import Container

from torch import Tensor, nn

from normkit._options import check_bool, check_float, check_int
from normkit.catalog import register
from normkit.functional.checks import check_groups
from normkit.functional.feature_maps import check_count
from normkit.functional.vision.standard import group_norm
from normkit.nn.core.base import Device, DType, Norm, check_channels_first
from normkit.nn.core.sharding import Shardable, accepts_shards
from normkit.nn.vision.base import like


@register(
    "batchnorm",
    family="feature_map",
    paper="arXiv:1502.03167",
    checked_against="torch.nn.BatchNorm1d, 2d and 3d",
    traits={"batch_statistics"},
)
class BatchNorm(nn.modules.batchnorm._BatchNorm, Shardable):
    """Standardize each channel over the batch, and keep running statistics for eval.

    This is ``torch.nn.BatchNorm1d``, ``2d`` and ``3d`` in one class: the same arguments, state
    dict and operation, for any rank from 2.

    Example:
        >>> BatchNorm(1)(torch.tensor([[0.0], [100.0]])).round().tolist()
        [[-1.0], [1.0]]
    """

    def __init__(
        self,
        dim: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(
            check_int("dim", dim),
            check_float("eps", eps, above=0),
            None if momentum is None else check_float("momentum", momentum, at_least=0),
            check_bool("affine", affine),
            check_bool("track_running_stats", track_running_stats),
            device,
            dtype,
        )

    forward = accepts_shards(nn.modules.batchnorm._BatchNorm.forward)

    def local_axes(self, rank: int) -> Container[int]:
        return () if self.training or self.running_mean is None else (0,)

    def _check_input_dim(self, input: Tensor) -> None:
        check_channels_first(self, input, self.num_features)
        if self.training or not self.track_running_stats:
            check_count(type(self).__name__, input, "nhw")


@register(
    "groupnorm",
    family="feature_map",
    paper="arXiv:1803.08494",
    checked_against="torch.nn.GroupNorm",
    traits={"per_sample", "scale_invariant", "shift_invariant", "fused"},
)
class GroupNorm(Norm):
    """Standardize each sample over groups of channels and all positions.

    ``y = weight * (x - mean) / sqrt(variance + eps) + bias``. One group is not LayerNorm over the
    channels of each pixel: for that use ``LayerNorm(dim, axis=1)``. It takes the state dict of
    ``torch.nn.GroupNorm``.

    Example:
        >>> GroupNorm(4, num_groups=2)(torch.tensor([[0.0, 9.0, 50.0, 20.0]])).round().tolist()
        [[-1.0, 1.0, 1.0, -1.0]]
    """

    weight: Tensor | None
    bias: Tensor | None
    apply_act = False

    def __init__(
        self,
        dim: int,
        num_groups: int = 32,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__()
        self.dim = check_int("dim", dim)
        self.num_groups = check_groups(self.dim, num_groups)
        self.eps, self.affine = check_float("eps", eps, at_least=0), check_bool("affine", affine)
        self._learn(
            device, dtype, weight=(dim, 1) if affine else None, bias=(dim, 0) if affine else None
        )

    @accepts_shards
    def forward(self, x: Tensor) -> Tensor:
        check_channels_first(self, x, self.dim)
        check_count(
            type(self).__name__, x, "hw" if self.num_groups == self.dim else self.num_groups
        )
        y = group_norm(x, self.num_groups, self.weight, self.bias, self.eps, silu=self.apply_act)
        return like(y, x)


@register(
    "groupnorm_silu",
    family="feature_map",
    paper="arXiv:2006.11239",
    checked_against="torch.nn.GroupNorm followed by SiLU",
    traits={"per_sample", "scale_invariant", "shift_invariant", "has_activation", "fused"},
)
class GroupNormSiLU(GroupNorm):
    """GroupNorm and the SiLU after it in one layer, as diffusion models pair them.

    ``y = u * sigmoid(u)``, where ``u`` is the output of :class:`GroupNorm`. Its kernel never stores
    ``u``. It takes the state dict of ``torch.nn.GroupNorm``.

    Args:
        apply_act: False leaves GroupNorm alone.

    Example:
        >>> GroupNormSiLU(1, num_groups=1)(torch.tensor([[[0.0, 100.0]]])).round().tolist()
        [[[-0.0, 1.0]]]
    """

    nearest_activation = "silu"

    def __init__(
        self,
        dim: int,
        num_groups: int = 32,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device = None,
        dtype: DType = None,
        *,
        apply_act: bool = True,
    ) -> None:
        super().__init__(dim, num_groups, eps, affine, device, dtype)
        self.apply_act = check_bool("apply_act", apply_act)


@register(
    "instancenorm",
    family="feature_map",
    paper="arXiv:1607.08022",
    checked_against="torch's InstanceNorm layers",
    traits={"per_sample", "scale_invariant", "shift_invariant", "parameter_free", "fused"},
)
class InstanceNorm(GroupNorm):
    """Standardize each channel of each sample over its positions.

    It is GroupNorm with one channel a group. As in ``torch.nn.InstanceNorm2d``, there is no gain or
    bias unless ``affine`` is set. It keeps no running statistics.

    Example:
        >>> InstanceNorm(1)(torch.tensor([[[0.0, 100.0]]])).round().tolist()
        [[[-1.0, 1.0]]]
    """

    def __init__(
        self,
        dim: int,
        eps: float = 1e-5,
        affine: bool = False,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(dim, dim, eps, affine, device, dtype)
