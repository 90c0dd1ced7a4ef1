"""How numba kernels are compiled."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numba


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`numba.njit` that releases the GIL and keeps its machine code between runs."""
    if function is None:
        return partial(kernel, **options)
    compiled = numba.njit(nogil=True, error_model="numpy", **options)(function)
    with suppress(RuntimeError):  # Neither the install nor the cache folder is writable: compile each run.
        compiled.enable_caching()
    return compiled
