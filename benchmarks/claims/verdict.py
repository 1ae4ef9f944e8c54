"""The one rule that judges every claim."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from normkit.lab.results.stats import paired_interval

HOLDS, FAILS, UNDECIDED = "holds", "does not", "cannot tell at this scale"


class Judgement(NamedTuple):
    verdict: str
    gain: float
    interval: float  # half the width of the gain's 95% interval


def judge(gains: Sequence[float], margin: float = 0.0) -> Judgement:
    """Judge the claim that the true mean of the per-seed ``gains`` lies above ``-margin``.

    A claim to be better has no margin, and a claim to be no worse has one. The verdict goes by the
    side of that line on which the whole of Student's 95% interval lies. So a lack of evidence
    decides nothing, either way.
    """
    if not all(map(math.isfinite, gains)):
        return Judgement(UNDECIDED, math.nan, math.nan)
    gain, interval = statistics.fmean(gains), paired_interval(gains)
    if interval is None:
        return Judgement(UNDECIDED, gain, math.nan)
    if gain - interval > -margin:
        return Judgement(HOLDS, gain, interval)
    return Judgement(FAILS if gain + interval < -margin else UNDECIDED, gain, interval)
