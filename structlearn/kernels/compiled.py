"""What the Numba kernels share: how they are compiled and cached.

Numba checks only a kernel's own file against its disk cache. After editing a `helper` that kernels
in other files call, run `make clean`.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# No fastmath: it assumes that there are no infinities.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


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
