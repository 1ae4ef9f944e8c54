"""How accurate a classifier is on data without labels."""

import warnings
from typing import Literal

from torch import Tensor

from normkit._options import check_float
from normkit.catalog import register
from normkit.errors import InputError, unknown
from normkit.functional.checks import check_input
from normkit.functional.statistics import upcast

_MODES = ("auto", "softmax", "taylor")


@register(
    "mano_score",
    family="scores",
    summary="MaNo: score a classifier's accuracy from its logits, without labels.",
    paper="arXiv:2405.18979",
    checked_against="numbers from the authors' code",
)
def mano_score(
    logits: Tensor,
    p: float = 4,
    threshold: float = 5.0,
    mode: Literal["auto", "softmax", "taylor"] = "auto",
) -> Tensor:
    """Return a score from 0 to 1 that tends to rise with a classifier's accuracy on these samples.

    It is ``mean(Q^p)^(1/p)``, where each row of ``Q`` is a row of logits normalized to sum to one.
    It is not itself an accuracy, and scores compare only within one mode. From "MaNo"
    (arXiv:2405.18979), and checked against numbers from its authors' code, which averages the
    scores of batches where this takes one norm over all rows.

    Args:
        logits: ``(samples, classes)``. Raw ones: the Taylor form changes when they are shifted.
        mode: ``"softmax"``, or ``"taylor"`` for ``1 + z + z²/2`` less the row's minimum. ``"auto"``
            takes the softmax if ``-mean(log_softmax(logits))`` is above ``threshold``.

    Example:
        >>> mano_score(torch.tensor([[2.0, 0.0, -1.0], [0.5, 1.0, 0.0]]))
        tensor(0.6244)
    """
    p, threshold = check_float("p", p, above=0), check_float("threshold", threshold)
    if mode not in _MODES:
        raise unknown("mode", mode, _MODES)
    check_input("mano_score", logits)
    if logits.dim() != 2 or len(logits) == 0 or logits.size(1) < 2:
        raise InputError(
            "mano_score needs logits of shape (samples, classes), with a sample and two classes or "
            f"more, but got {tuple(logits.shape)}. Flatten any other axes into the samples."
        )
    z = upcast(logits)
    if mode == "softmax" or (mode == "auto" and -z.log_softmax(1).mean() > threshold):
        q = z.softmax(1)
    else:
        if z.size(1) == 2:
            warnings.warn(
                "With two classes, MaNo's Taylor form gives every model the same score. "
                'Pass mode="softmax".',
                stacklevel=2,
            )
        v = 1 + z + z.square() / 2
        v = v - v.amin(1, keepdim=True)
        q = v / v.sum(1, keepdim=True).clamp_min(1e-12)
    largest = q.detach().max().clamp_min(1e-12)  # dividing by it keeps q^p from underflowing
    return largest * (q / largest).pow(p).mean().pow(1 / p)
