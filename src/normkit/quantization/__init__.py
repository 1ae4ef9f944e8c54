"""Normalization for quantized models: ahead of rounding, and to repair what rounding moved."""

from normkit._exports import publish
from normkit.quantization.bias_correction import correct_bias
from normkit.quantization.bn_reestimation import reestimate, synthesize
from normkit.quantization.codebook import nsn_codebook
from normkit.quantization.equalization import equalize
from normkit.quantization.hadamard import hadamard_transform
from normkit.quantization.norm_tweaking import tweak_norms
from normkit.quantization.nsn import NSNCodes, nsn_quantize, nsn_restore, nsn_transform
from normkit.quantization.quest import QuESTLinear, quest_quantize

__all__ = [
    "NSNCodes",
    "QuESTLinear",
    "correct_bias",
    "equalize",
    "hadamard_transform",
    "nsn_codebook",
    "nsn_quantize",
    "nsn_restore",
    "nsn_transform",
    "quest_quantize",
    "reestimate",
    "synthesize",
    "tweak_norms",
]

publish(__name__)
