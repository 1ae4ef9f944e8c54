"""Telling a difference between two variants from the noise of seeds."""

import math
import statistics
from collections.abc import Sequence


def paired_interval(differences: Sequence[float]) -> float | None:
    """Return half the width of the 95% interval for the mean of per-seed differences.

    Two variants under one seed see the same batches from the same start, so their runs pair up.
    One pair gives no interval.
    """
    count = len(differences)
    if count < 2:
        return None
    return t_critical(count - 1) * statistics.stdev(differences) / math.sqrt(count)


def t_critical(degrees: int, coverage: float = 0.95) -> float:
    """Return the ``t`` with ``P(|T| < t) = coverage`` under Student's distribution.

    >>> round(t_critical(2), 3)
    4.303
    """
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        angle = (low + high) / 2
        low, high = (angle, high) if _covered(angle, degrees) < coverage else (low, angle)
    return math.sqrt(degrees) * math.tan(low)


def _covered(angle: float, degrees: int) -> float:
    """``P(|T| < sqrt(degrees) tan(angle))``.

    In the angle the density is proportional to ``cos^(degrees - 1)``, and integrating that by
    parts steps the degrees up by two.
    """
    sin, cos = math.sin(angle), math.cos(angle)
    if degrees % 2:
        first, probability, term = 1, 2 * angle / math.pi, 2 * sin * cos / math.pi
    else:
        first, probability, term = 2, sin, sin * cos * cos / 2
    for current in range(first, degrees, 2):
        probability += term
        term *= cos * cos * (current + 1) / (current + 2)
    return probability
