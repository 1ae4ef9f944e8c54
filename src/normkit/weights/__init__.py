"""Normalization of weights, and the initializations and blocks that stand in for norms."""

from normkit._exports import publish
from normkit.weights.fixup import FixupBias, FixupBlock, FixupHead, fixup_param_groups
from normkit.weights.gains import activation_gain
from normkit.weights.initialization import lsuv, self_normalizing_init
from normkit.weights.lengths import weight_conditioning, weight_norm
from normkit.weights.normalizer_free import NormalizerFreeBlock, ScaledActivation
from normkit.weights.parametrizing import remove
from normkit.weights.perceptrons import isometry_gap, orthogonal_mlp, self_normalizing_mlp
from normkit.weights.propagation import Propagation, signal_propagation
from normkit.weights.spectral import spectral_norm
from normkit.weights.sphere import UnitEmbedding, UnitLinear
from normkit.weights.standardization import scaled_weight_standardization, weight_standardization
from normkit.weights.variance import TargetVariance

__all__ = [
    "FixupBias",
    "FixupBlock",
    "FixupHead",
    "NormalizerFreeBlock",
    "Propagation",
    "ScaledActivation",
    "TargetVariance",
    "UnitEmbedding",
    "UnitLinear",
    "activation_gain",
    "fixup_param_groups",
    "isometry_gap",
    "lsuv",
    "orthogonal_mlp",
    "remove",
    "scaled_weight_standardization",
    "self_normalizing_init",
    "self_normalizing_mlp",
    "signal_propagation",
    "spectral_norm",
    "weight_conditioning",
    "weight_norm",
    "weight_standardization",
]

publish(__name__)
