"""The factor that gives an activation's output a variance of one."""

import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor, nn

from normkit.errors import OptionError, unknown

Activation: TypeAlias = str | Callable[[Tensor], Tensor]

# The authors of scaled weight standardization sampled these, and their checkpoints need them.
_PUBLISHED = {
    "identity": 1.0,
    "celu": 1.270926833152771,
    "elu": 1.2716004848480225,
    "gelu": 1.7015043497085571,
    "glu": 1.8484294414520264,
    "leaky_relu": 1.70590341091156,
    "log_sigmoid": 1.9193484783172607,
    "log_softmax": 1.0002083778381348,
    "relu": 1.7139588594436646,
    "relu6": 1.7131484746932983,
    "selu": 1.0008515119552612,
    "sigmoid": 4.803835391998291,
    "silu": 1.7881293296813965,
    "softplus": 1.9203323125839233,
    "softsign": 2.338853120803833,
    "tanh": 1.5939117670059204,
}


def activation_gain(activation: Activation) -> float:
    """Return ``1 / sqrt(Var[activation(z)])`` for ``z ~ N(0, 1)``.

    A name gives the constant published with arXiv:2101.08692, which is up to 0.1% from the
    integral. Any elementwise function or module is integrated.

    Example:
        >>> round(activation_gain("relu"), 5), round(activation_gain(torch.relu), 5)
        (1.71396, 1.71286)
    """
    if isinstance(activation, str):
        if activation not in _PUBLISHED:
            raise unknown("activation", activation, _PUBLISHED)
        return _PUBLISHED[activation]
    if not callable(activation) or isinstance(activation, type):
        raise OptionError(
            f"activation takes a name, a function or a module such as nn.Mish(), but got "
            f"{activation!r}."
        )
    # An even grid, because Gauss-Hermite nodes converge slowly at a kink.
    z = torch.linspace(-10, 10, 20_001, dtype=torch.float64, device="cpu")
    density = torch.softmax(-z.square() / 2, 0)
    own = activation.parameters() if isinstance(activation, nn.Module) else ()
    with torch.no_grad():
        y = activation(z.to(next(iter(own), z), copy=True)).to(z)
    variance = math.nan if y.shape != z.shape else float(density @ (y - density @ y).square())
    if not 1e-24 < variance < math.inf:
        raise OptionError(
            f"{activation!r} has no gain: it must act on each value alone, be finite from -10 to "
            "10, and not be constant."
        )
    return variance**-0.5


def activation_function(activation: Activation) -> Callable[[Tensor], Tensor]:
    """Return the elementwise function that a name stands for."""
    if not isinstance(activation, str):
        return activation
    names = _PUBLISHED.keys() - {"glu", "log_softmax"}
    if activation not in names:
        raise unknown("elementwise activation", activation, names)
    renamed = {"identity": torch.positive, "log_sigmoid": nn.functional.logsigmoid}
    return renamed.get(activation) or getattr(nn.functional, activation)
