"""Triton kernels over the last axis of a tensor, with the same calls as the CPU's.

A file in ``methods`` brings a few functions of a *tile*, some rows by some channels in float32. The
shared ``loops`` do the rest: addresses, masks, dtypes, centring, the residual add, and the sums
along rows and for parameter gradients.

Importing this package imports Triton, so ``functional`` does so only once a kernel is wanted.
"""

from normkit.kernels.triton import channelwise
from normkit.kernels.triton.launch import INTERPRETED, backward, forward, variant
from normkit.kernels.triton.methods import dyt, layer_norm, rms_norm, scale_norm, seednorm  # noqa: F401 (they register)

__all__ = ["INTERPRETED", "backward", "channelwise", "forward", "variant"]
