"""Whether a language model was trained on a text."""

import torch
from torch import Tensor

from normkit._options import check_float, check_fraction
from normkit.catalog import register
from normkit.errors import InputError
from normkit.scores.logits import at_targets, by_slices, counted_targets


@register(
    "min_k_plus_plus",
    family="scores",
    summary="Min-K%++: score each sequence by how likely the model was trained on it.",
    paper="arXiv:2404.02936",
    checked_against="numbers from the authors' formula",
)
def min_k_plus_plus(
    logits: Tensor, targets: Tensor, k: float = 0.2, ignore_index: int = -100
) -> Tensor:
    """Score each sequence: the higher, the likelier that the model was trained on it.

    A token's score is its log-probability, standardized by the mean and deviation that the
    log-probability has under the model's own prediction. A sequence's is the mean of its lowest
    token scores. From "Min-K%++" (arXiv:2404.02936), and checked against numbers from its authors'
    formula. Unlike their script it keeps at least one token, and takes logits of ``-inf``.

    Args:
        logits: ``(batch, length, vocabulary)``. ``logits[:, t]`` predicts ``targets[:, t]``, so
            pass a language model's ``logits[:, :-1]`` and ``ids[:, 1:]``.
        targets: ``(batch, length)``.
        k: The share of the tokens that is averaged, rounded down.

    Example:
        >>> logits = torch.tensor([[[2.0, 0.0, -1.0], [0.5, 1.0, 0.0]]])
        >>> min_k_plus_plus(logits, torch.tensor([[0, 2]]), k=0.5)
        tensor([-1.7183])
    """
    k = check_fraction("k", check_float("k", k, above=0))
    counted = counted_targets("min_k_plus_plus", logits, targets, ignore_index)
    if logits.dim() != 3:
        raise InputError(
            "min_k_plus_plus needs logits of shape (batch, length, vocabulary), but got "
            f"{tuple(logits.shape)}. For one sequence, pass logits[None] and targets[None]."
        )
    lengths = counted.sum(1).tolist()
    if 0 in lengths:
        raise InputError(
            f"Sequence {lengths.index(0)} has no token to score: it is empty, or all its targets "
            f"are {ignore_index}. Leave it out. A text needs two tokens or more."
        )
    scores = by_slices(_token_scores, logits, targets * counted)
    # A NaN ranks first, so that it reaches the result and is seen.
    keys = scores.detach().masked_fill(scores.isnan(), -torch.inf).masked_fill(~counted, torch.inf)
    kept = torch.tensor([max(1, int(k * length)) for length in lengths], device=logits.device)
    lowest = keys.argsort(1).argsort(1) < kept[:, None]
    return scores.where(lowest, 0.0).sum(1) / kept


def _token_scores(logits: Tensor, targets: Tensor) -> Tensor:
    log_p = logits.log_softmax(-1)
    p = log_p.exp()
    finite = log_p.masked_fill(p == 0, 0.0)
    mean = (p * finite).sum(-1, keepdim=True)
    variance = (p * (finite - mean).square()).sum(-1)
    return (at_targets(log_p, targets) - mean[..., 0]) * variance.clamp_min(1e-12).rsqrt()
