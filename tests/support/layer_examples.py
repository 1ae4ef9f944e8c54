"""How the contract tests build and call a layer that needs more than its width and its input."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Example:
    """One layer's entry.

    Attributes:
        options: For ``normkit.create``.
        call: ``call(layer, x)`` returns a tensor of the shape of ``x``. It makes any further
            arguments from ``x``, sample by sample, so that they follow its batch, type and device,
            and so that the tests of gradients reach them too. It passes them by position.
        channels_first: Whether ``x`` is a feature map. By default it is for the families
            ``feature_map`` and ``conditional``.
        planar: The map must have exactly two axes of positions.
        prepare: Called on the layer once its parameters are random, without gradient.
        exempt: The reason, by the name of each test that cannot apply.
    """

    options: Mapping = field(default_factory=dict)
    call: Callable | None = None
    channels_first: bool | None = None
    planar: bool = False
    exempt: Mapping[str, str] = field(default_factory=dict)
    prepare: Callable | None = None


def _with_holes(layer, x):
    holes = torch.arange(x.size(-1), device=x.device) < 3
    return layer(x, holes.expand(x.size(0), 1, *x.shape[2:]))


def _with_the_batch_reversed(layer, x):
    return layer(x, torch.arange(x.size(0), device=x.device).flip(0))


EXAMPLES = {
    "regionnorm_b": Example(call=_with_holes),
    "regionnorm_l": Example(
        {"threshold": 0.5, "kernel_size": 3},
        planar=True,
        exempt={"test_a_token_of_zeros_gives_no_nan": "its shift is not zero at zero"},
    ),
    # Below its bound, an entry's gradient is by design not the true one.
    "gdn": Example(prepare=lambda layer: layer.gamma.abs_().add_(0.01)),
    "moex": Example(call=_with_the_batch_reversed),
}
