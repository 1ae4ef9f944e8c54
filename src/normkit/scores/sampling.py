"""How far a sampler's renormalization at each step distorts the odds of whole sequences."""

import torch
from torch import Tensor

from normkit._options import check_float, check_fraction, check_int
from normkit.catalog import register
from normkit.functional.checks import check_input
from normkit.scores.logits import by_slices


@register(
    "log_local_normalizer",
    family="scores",
    paper="arXiv:2503.21929",
    checked_against="transformers' warpers",
)
def log_local_normalizer(
    logits: Tensor,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
) -> Tensor:
    """Return ``ln Z`` for each row of ``(..., vocabulary)``, where a sampler divides by ``Z``.

    The sampler keeps some tokens and draws from ``p^(1/temperature) / Z`` among them, with
    ``p = softmax(logits)``. The sum of ``-ln Z`` over a sequence is its log distortion: by that
    much, up to a constant, the sampler favours it over one that normalizes whole sequences once.
    From "Local Normalization Distortion and the Thermodynamic Formalism of Decoding Strategies"
    (arXiv:2503.21929), and compared with a reading of its authors' code, which uses one sampler at
    a time. Checked against transformers' warpers and an enumerated model.

    Args:
        temperature: Applied first, then ``top_k``, then ``top_p``, as in transformers.
        top_k: Keep this many of the likeliest tokens. transformers also keeps any that tie.
        top_p: Keep the fewest likeliest tokens that hold this share of what is left.

    Example:
        >>> log_local_normalizer(torch.tensor([0.5, 0.3, 0.2]).log(), top_k=2).exp()
        tensor(0.8000)
    """
    check_input("log_local_normalizer", logits)
    temperature = check_float("temperature", temperature, above=0)
    vocabulary = logits.size(-1)
    count = vocabulary if top_k is None else min(check_int("top_k", top_k), vocabulary)
    mass = 1.0 if top_p is None else check_fraction("top_p", check_float("top_p", top_p, above=0))

    def log_normalizer(logits: Tensor) -> Tensor:
        weights = logits.log_softmax(-1) / temperature
        if count < vocabulary or mass < 1:
            weights = weights.topk(count).values
        if mass < 1:
            reached = weights.softmax(-1).cumsum(-1) >= mass
            beyond = torch.nn.functional.pad(reached[..., :-1], (1, 0))
            weights = weights.masked_fill(beyond, -torch.inf)
        return weights.logsumexp(-1)

    return by_slices(log_normalizer, logits)
