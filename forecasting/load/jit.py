"""numba decorators. Compiled functions release the GIL, so the scheduler can run concurrently."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba import njit

F = TypeVar("F", bound=Callable[..., Any])


def compile_exact(function: F) -> F:
    return cast(F, njit(cache=True, nogil=True)(function))


def compile_fastmath(function: F) -> F:
    """Compile `function` with fastmath, which allows vectorization. All its inputs must be finite."""
    return cast(F, njit(cache=True, nogil=True, fastmath=True, error_model="numpy")(function))
