"""Losses, rewards and scores that normalize a model's outputs."""

from normkit._exports import publish
from normkit.scores.evaluation import log_local_normalizer, mano_score, min_k_plus_plus
from normkit.scores.training import (
    error_norm_truncation_loss,
    normalized_logistic_loss,
    renorm_rewards,
)

__all__ = [
    "error_norm_truncation_loss",
    "log_local_normalizer",
    "mano_score",
    "min_k_plus_plus",
    "normalized_logistic_loss",
    "renorm_rewards",
]

publish(__name__)
