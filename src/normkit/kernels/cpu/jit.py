"""How the kernels are compiled and cached."""

import ctypes
import functools
import hashlib
import pickle
import struct
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np

from normkit import kernels
from normkit.errors import BackendError

# Contraction to fused multiply-adds is the only liberty. Full fastmath would drop NaN and inf, and
# blanket reassociation would undo the centring; `machine.accumulate` allows it for sums alone.
_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy"}

inline: Callable[[Callable[..., Any]], Any] = numba.njit(forceinline=True, **_OPTIONS)

# LLVM vectorizes an `inline` function before it meets its caller. This one is pasted in earlier,
# so its loops gain from what the caller knows.
pasted: Callable[[Callable[..., Any]], Any] = numba.njit(inline="always", **_OPTIONS)

# Holding the compiled functions keeps their code alive, also if two threads built one at once.
_compiled: list[Any] = []


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    sources.append(Path(kernels.__file__))  # the dtypes' codes
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def native_address(function: Callable[..., None], signature: Any) -> int:
    """Compile a module-level function, or load it from disk, and return its address."""
    return _compile(function, signature).address


def inner_address(function: Callable[..., None], signature: Any) -> int:
    """Return the address behind the C wrapper, for ``machine.inner_caller``.

    The wrapper copies every argument once more, which on a short row takes longer than the row.
    """
    native = _compile(function, signature)
    address = native._library.get_pointer_to_function(native.native_name.removeprefix("cfunc."))
    if not address:
        raise BackendError(
            f"Numba {numba.__version__} does not expose a compiled kernel. Install another "
            "version, or run under normkit.use_backend('reference')."
        )
    return address


def specialized(function: Any, name: str, **constants: Any) -> Any:
    """Return a copy of a function with other globals. A closure would miss Numba's cache."""
    return FunctionType(function.__code__, function.__globals__ | constants, name)


def _compile(function: Callable[..., None], signature: Any) -> Any:
    # Numba dates a cache entry by the function's own file, and would miss a change to a helper
    # that it inlined. It names the entry after the function, so the name carries all the source.
    function.__qualname__ = f"{function.__name__}_{_source_digest()}"
    try:
        native = numba.cfunc(signature, cache=True, **_OPTIONS)(function)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):  # no usable cache
        native = numba.cfunc(signature, **_OPTIONS)(function)
    _compiled.append(native)
    return native


def _format(dtype: np.dtype[np.void]) -> str:
    if dtype.names is None:
        return "d" if dtype.kind == "f" else "q"
    return "".join(_format(dtype[name]) for name in dtype.names)


def record(*integers: str, floats: tuple[str, ...] = ()) -> np.dtype[np.void]:
    """Return the dtype of a job, which Python packs and compiled code reads with ``carray``."""
    return np.dtype([(name, "i8") for name in integers] + [(name, "f8") for name in floats])


def packer(dtype: np.dtype[np.void]) -> Callable[..., Any]:
    """Return a function from a record's fields, in order, to a new buffer that holds them."""
    pack_into, new = struct.Struct(_format(dtype)).pack_into, ctypes.c_int64 * (dtype.itemsize // 8)

    def pack(*fields: float) -> Any:
        pack_into(buffer := new(), 0, *fields)
        return buffer

    return pack
