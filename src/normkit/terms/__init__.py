"""Linking messy terms to the concepts of a vocabulary. Only encoders and training need torch."""

from typing import TYPE_CHECKING

from normkit._lazy import lazy_names

if TYPE_CHECKING:
    from normkit.terms.encoders import DEFAULT_ENCODER
    from normkit.terms.link_file import link_file
    from normkit.terms.linker import Linker
    from normkit.terms.results import Evaluation, Match
    from normkit.terms.training.encoder import train_encoder
    from normkit.terms.training.reranker import Reranker
    from normkit.terms.training.reranking import train_reranker
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "DEFAULT_ENCODER": "encoders",
            "Evaluation": "results",
            "Linker": "linker",
            "Match": "results",
            "Reranker": "training.reranker",
            "link_file": "link_file",
            "train_encoder": "training.encoder",
            "train_reranker": "training.reranking",
        },
    )

__all__ = [
    "DEFAULT_ENCODER",
    "Evaluation",
    "Linker",
    "Match",
    "Reranker",
    "link_file",
    "train_encoder",
    "train_reranker",
]
