"""Telling a slip of the keyboard from another word, which n-gram cosines cannot."""

import re
from collections.abc import Sequence

import numpy as np

from normkit.terms.arrays import Flags
from normkit.terms.extras import OSA, cpdist

MOST_SLIPS = 2

_SHORTEST = 4, 16  # the lengths from which a name may have one slip, and two
# "type 1" is no misspelling of "type 2", nor "factor vii" of "factor viii", nor "b" of "c".
_MARKS = re.compile(r"\d+|\b(?:[ivx]+|[a-z])\b")


def are_slips(texts: Sequence[str], names: Sequence[str]) -> Flags:
    """Tell whether each text is its name, but for a character added, lost, changed or swapped.

    >>> are_slips(["nrse", "nurse 2", "rn"], ["nurse", "nurse 1", "rp"]).tolist()
    [True, False, False]
    """
    distances = cpdist(texts, names, scorer=OSA.distance, score_cutoff=MOST_SLIPS)
    slips = distances <= np.searchsorted(_SHORTEST, list(map(len, names)), side="right")
    for pair in np.flatnonzero(slips).tolist():
        slips[pair] = _MARKS.findall(texts[pair]) == _MARKS.findall(names[pair])
    return slips
