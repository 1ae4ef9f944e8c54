"""ScaleNorm."""

import triton
import triton.language as tl

from normkit.kernels.triton.tiles import METHODS, Method, Row


@triton.jit
def length(squares: tl.tensor, width: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.sqrt(squares)


@triton.jit
def inverse_length(row: Row) -> tl.tensor:
    eps = row.constants[0]
    return 1.0 / tl.where(row.statistic < eps, eps, row.statistic)  # maximum() would drop a NaN


@triton.jit
def scale_norm(x: tl.tensor, row: Row) -> tl.tensor:
    return x * inverse_length(row) * row.parameters[0]


@triton.jit
def scale_norm_terms(x: tl.tensor, dy: tl.tensor, row: Row) -> tl.tuple:
    return dy * (x * inverse_length(row)), 0.0


@triton.jit
def scale_norm_gradients(
    x: tl.tensor, dy: tl.tensor, row: Row, projection: tl.tensor, _: tl.tensor
) -> tl.tuple:
    """``dx = weight (dy - z sum(dy z)) / length``; a floored length has no second term."""
    scale = inverse_length(row)
    z, along = x * scale, tl.where(row.statistic < row.constants[0], 0.0, projection)
    return (dy - z * along) * (scale * row.parameters[0]), dy * z, 0.0, 0.0


METHODS["scale_norm"] = Method(scale_norm, scale_norm_gradients, length, scale_norm_terms, scalar=0)
