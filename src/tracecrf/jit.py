"""How numba kernels are compiled."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numba


def kernel(function: Callable[..., Any] | None = None, allocates: bool = True, **options: Any) -> Any:
    """`numba.njit` that releases the GIL and keeps its machine code between runs.

    Unless it `allocates`, it needs no runtime. That counts references to each array that is passed to an
    inlined function, which can make a loop ten times slower.
    """
    if function is None:
        return partial(kernel, allocates=allocates, **options)
    options["_nrt"] = allocates
    compiled = numba.njit(nogil=True, error_model="numpy", **options)(function)
    with suppress(RuntimeError):  # Neither the install nor the cache folder is writable: compile each run.
        compiled.enable_caching()
    return compiled
