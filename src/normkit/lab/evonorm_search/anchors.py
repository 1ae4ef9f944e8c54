"""Three small networks in which a layer must do well, so that it does not overfit to one."""

import functools
from collections.abc import Callable

from torch import Tensor, nn

from normkit.lab.models.resnet import MapNormPlan, ResNet
from normkit.weights.normalizer_free import ScaledActivation, SqueezeExcite

_EXPANSION = 3
_SQUEEZE = 0.25 / _EXPANSION  # a quarter of the block's input


def _resnet(norm: str, width: int, classes: int) -> nn.Module:
    return ResNet(norm, width=width, num_classes=classes)


class _InvertedResidual(nn.Module):
    """Widen, filter each channel alone, and narrow again with no activation."""

    def __init__(
        self, plan: MapNormPlan, inputs: int, outputs: int, kernel: int, excite: bool
    ) -> None:
        super().__init__()
        wide, stride = _EXPANSION * inputs, outputs // inputs
        self.adds = stride == 1
        self.branch = nn.Sequential(
            nn.Conv2d(inputs, wide, 1, bias=False),
            plan.activated(wide),
            nn.Conv2d(wide, wide, kernel, stride, kernel // 2, groups=wide, bias=False),
            plan.activated(wide),
            SqueezeExcite(wide, _SQUEEZE, ScaledActivation("silu")) if excite else nn.Identity(),
            nn.Conv2d(wide, outputs, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x) if self.adds else self.branch(x)


def _mobile(norm: str, width: int, classes: int, *, kernel: int, excite: bool) -> nn.Module:
    plan = MapNormPlan(norm, width)
    return nn.Sequential(
        nn.Conv2d(3, width, 3, 2, 1, bias=False),
        plan.activated(width),
        _InvertedResidual(plan, width, 2 * width, 3, excite),
        _InvertedResidual(plan, 2 * width, 2 * width, kernel, excite),
        nn.Conv2d(2 * width, 4 * width, 1, bias=False),
        plan.activated(4 * width),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4 * width, classes),
    )


#: Each is called with a norm's variant, the width of its stem, and the number of classes.
ANCHORS: dict[str, Callable[[str, int, int], nn.Module]] = {
    "resnet": _resnet,
    "mobilenet": functools.partial(_mobile, kernel=3, excite=False),
    "efficientnet": functools.partial(_mobile, kernel=5, excite=True),
}
