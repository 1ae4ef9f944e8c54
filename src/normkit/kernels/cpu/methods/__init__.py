"""The Numba kernels, with one file per method, named as in ``normkit.nn``."""
