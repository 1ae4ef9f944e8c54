"""Running a native loop on torch's own threads.

Numba's threading layers are not used. Each can end the process, one in a forked DataLoader worker
and another under concurrent callers, and a second pool would fight torch's for the cores.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from normkit._process import is_forked

_GRAIN = 16_384  # with fewer values than this, a thread costs more than it saves
SERIAL_BELOW = 2 * _GRAIN


def _find_openmp() -> Any:
    """Return the entry point of the OpenMP runtime that torch links, if it has GNU's interface."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    parallel.restype = None
    return parallel


_openmp_parallel = _find_openmp()


@functools.cache
def serial(address: int) -> Callable[[Any], None]:
    """Return the loop at ``address`` as a function of its job."""
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)


@functools.cache
def _fallback_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="normkit")


def count_parts(rows: int, width: int) -> int:
    """Return into how many ranges to cut the rows: one per thread, if there is enough work."""
    return max(1, min(torch.get_num_threads(), rows, rows * width // _GRAIN))


def run(loop: int, job: Any, parts: int) -> None:
    """Call the loop at address ``loop`` on up to ``parts`` threads, with the GIL released."""
    if parts == 1 or is_forked():  # a forked child would wait for its parent's threads for ever
        serial(loop)(job)
    elif _openmp_parallel:
        # Always the whole team, as torch does: OpenMP ends the threads that a region leaves out.
        _openmp_parallel(loop, job, torch.get_num_threads(), 0)
    else:
        helpers = [_fallback_pool().submit(serial(loop), job) for _ in range(parts - 1)]
        try:
            serial(loop)(job)
        finally:
            for helper in helpers:
                helper.result()
