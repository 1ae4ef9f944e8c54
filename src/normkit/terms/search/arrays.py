"""The arrays that the linker passes around, dense and sparse."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from normkit._extras import require

Floats: TypeAlias = NDArray[np.floating[Any]]
Integers: TypeAlias = NDArray[np.integer[Any]]
Flags: TypeAlias = NDArray[np.bool_]
Sparse: TypeAlias = Any  # a SciPy CSR array, which has no type stubs

sparse = require("scipy.sparse", extra="terms", purpose="Linking")


def sample(count: int, most: int) -> Integers:
    """Return up to ``most`` of ``range(count)`` in order, drawn the same way every time."""
    return np.sort(np.random.default_rng(0).permutation(count)[:most])
