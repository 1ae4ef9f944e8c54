"""The formulas, over the last axis, and the choice of a kernel for them.

Each function computes in float32 or wider and returns its input's dtype, unless it says otherwise.
"""

from normkit._exports import publish
from normkit.functional.backend import use_backend
from normkit.functional.methods.dyt import bhyt, dyt, eln
from normkit.functional.methods.layer_norm import add_layer_norm, fp16_layer_norm, layer_norm
from normkit.functional.methods.ms_norm import ms_layer_norm, ms_rms_norm
from normkit.functional.methods.rms_norm import add_rms_norm, crms_norm, partial_rms_norm, rms_norm
from normkit.functional.methods.scale_norm import scale_norm
from normkit.functional.methods.seednorm import seed_norm

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "bhyt",
    "crms_norm",
    "dyt",
    "eln",
    "fp16_layer_norm",
    "layer_norm",
    "ms_layer_norm",
    "ms_rms_norm",
    "partial_rms_norm",
    "rms_norm",
    "scale_norm",
    "seed_norm",
    "use_backend",
]

publish(__name__)
