"""Compiles the kernels, which span several files, into one cached function."""

import zlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

_kernels: list[Callable[..., Any]] = []


def register_kernel(function: Function) -> Function:
    _kernels.append(function)
    # The kernels do not allocate, and without reference counting they compile and run much faster.
    return cast(Function, register_jitable(error_model="numpy", _nrt=False)(function))


def compute_fingerprint() -> int:
    """Return a checksum of the bytecode of all kernels and of the numeric constants that they read."""
    parts = []
    for kernel in _kernels:
        code = kernel.__code__
        values = (*code.co_consts, *map(kernel.__globals__.get, code.co_names))
        parts.append((code.co_code, code.co_names, [value for value in values if isinstance(value, int | float)]))
    return zlib.crc32(repr(parts).encode())
