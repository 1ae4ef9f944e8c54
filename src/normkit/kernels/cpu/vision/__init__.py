"""Numba kernels over feature maps, contiguous or channels-last.

A method brings *formulas* for one value, over ``lanes``. ``sweeps`` builds the pass over memory
around each, for any layout and dtype. ``planes`` runs the passes of a method whose statistics span
positions (``group_norm``, ``evonorm``, ``adain``), and ``layer_norm`` runs its own.
"""

from normkit.kernels.cpu.vision import layer_norm
from normkit.kernels.cpu.vision.launch import backward, batch_variance, forward

__all__ = ["backward", "batch_variance", "forward", "layer_norm"]
