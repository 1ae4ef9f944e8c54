"""LayerNorm, which is RMSNorm of a centred row, and the two memory-sharing norms.

``z`` is the normalized row, and ``g = dy * weight``.
"""

import triton
import triton.language as tl

from normkit.kernels.triton.methods.rms_norm import norm, norm_terms, weightless
from normkit.kernels.triton.tiles import METHODS, Method, Row, inverse_rms, rounded


@triton.jit
def layer_norm_gradients(
    x: tl.tensor, dy: tl.tensor, row: Row, sum_gz: tl.tensor, sum_g: tl.tensor
) -> tl.tuple:
    """``dx = (g - mean(g) - z mean(g z)) / rms``."""
    z, g = x * row.statistic, dy * row.parameters[0]
    dx = (g - sum_g / row.width - z * (sum_gz / row.width)) * row.statistic
    return dx, dy * rounded(z, row.constants[1]), dy, 0.0


@triton.jit
def output_terms(z: tl.tensor, dy: tl.tensor, row: Row) -> tl.tuple:
    return dy * z, dy


@triton.jit
def gradients_from_output(
    z: tl.tensor, dy: tl.tensor, row: Row, sum_gz: tl.tensor, sum_g: tl.tensor
) -> tl.tuple:
    """The gradient of either weightless norm, given its output in place of its input."""
    mean_g = tl.where(row.constants[1] != 0, sum_g / row.width, 0.0)
    return (dy - mean_g - z * (sum_gz / row.width)) * row.statistic, 0.0, 0.0, 0.0


_sharing = Method(weightless, gradients_from_output, inverse_rms, output_terms, from_output=True)

METHODS.update(
    layer_norm=Method(norm, layer_norm_gradients, inverse_rms, norm_terms, centred=True),
    memory_sharing=_sharing,
    centred_memory_sharing=_sharing._replace(centred=True),
)
