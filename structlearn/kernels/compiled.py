"""What the Numba kernels share: how they are compiled, cached and spread over threads.

Numba checks only a kernel's own file against its disk cache. After editing a `helper` that kernels
in other files call, run `make clean`.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# No fastmath: it assumes that there are no infinities.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

# A thread takes about this long to wake, so a smaller share of the work is not worth handing over.
_LEAST_NANOSECONDS_PER_THREAD = 100_000


def kernel(function: _Function) -> _Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    try:
        return cast(_Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # no folder can be written, neither beside the code nor in the user's home
        return cast(_Function, numba.njit(**_OPTIONS)(function))


def helper(function: _Function) -> _Function:
    """Compile a function that only kernels call. It cannot allocate, so its views are free."""
    return cast(_Function, numba.njit(_nrt=False, no_cpython_wrapper=True, **_OPTIONS)(function))


def as_array(tensor: Tensor) -> Array:
    """A CPU tensor as a C-contiguous array, sharing its memory where it can."""
    return np.ascontiguousarray(tensor.numpy(force=True))


def run_rows(function: Callable[..., None], rows: int, nanoseconds: float, *arguments: Any) -> None:
    """Call `function(first, last, *arguments)` on ranges that cover `rows`, on torch's thread count.

    `nanoseconds` estimates the work on one thread. Numba's own `parallel=True` is of no use here:
    it changes torch's thread count, and kills forked DataLoader workers.
    """
    shares = min(rows, int(nanoseconds / _LEAST_NANOSECONDS_PER_THREAD), torch.get_num_threads())
    if shares <= 1:
        function(0, rows, *arguments)
        return
    ranges = [(rows * i // shares, rows * (i + 1) // shares) for i in range(shares)]
    handed = [(span, _pool().submit(function, *span, *arguments)) for span in ranges[1:]]
    function(*ranges[0], *arguments)
    for span, future in handed:
        if future.cancel():  # no thread was free to start it
            function(*span, *arguments)
        else:
            future.result()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="structlearn")


if hasattr(os, "register_at_fork"):  # a child inherits the pool, but none of its threads
    os.register_at_fork(after_in_child=_pool.cache_clear)
