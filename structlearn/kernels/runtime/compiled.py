"""How the Numba kernels are compiled. With `NUMBA_DISABLE_JIT=1` they run as plain Python."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event
from numba.core.types.misc import unliteral
from numpy.typing import NDArray
from torch import Tensor

from structlearn.kernels.runtime.cache import KernelCache
from structlearn.kernels.runtime.helper_compiler import HelperCompiler

Array = NDArray[Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])

INTERPRETED: bool = numba.config.DISABLE_JIT  # type: ignore[attr-defined,unused-ignore]
# No fastmath: it assumes that there are no infinities.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
HELPER_OPTIONS = {"pipeline_class": HelperCompiler, "no_cpython_wrapper": True, "_nrt": False}


class _Announcer(event.Listener):  # type: ignore[misc]
    """Logs the first compilation of one of our kernels, which would otherwise look like a hang."""

    announced = False

    def on_start(self, started: Any) -> None:
        ours = started.data["dispatcher"].py_func.__module__.startswith("structlearn.")
        if ours and not self.announced:
            self.announced = True
            logging.getLogger("structlearn").info(
                "compiling kernels; later runs load them from disk"
            )

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Announcer())


def _compile(function: Callable[..., Any], **options: Any) -> Any:
    compiled = numba.njit(**_OPTIONS, **options)(function)
    # Numba would compile it once more for each constant that a kernel passes.
    resolve = compiled.get_call_template
    compiled.get_call_template = lambda kinds, named: resolve([*map(unliteral, kinds)], named)
    return compiled


def kernel(function: _Function) -> _Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    if INTERPRETED:
        return np.errstate(all="ignore")(function)
    compiled = _compile(function)
    with suppress(RuntimeError):  # no folder can be written, beside the code or in the user's home
        compiled._cache = KernelCache(function)
    return cast(_Function, compiled)


def helper(function: _Function, **options: bool) -> _Function:
    """Compile a function that only kernels call. It cannot allocate, so its views are free."""
    if INTERPRETED:
        return function
    return cast(_Function, _compile(function, **HELPER_OPTIONS | options))


def allocating_helper(function: _Function) -> _Function:
    """A `helper` that may make arrays, and so must count the references to its views."""
    return helper(function, _nrt=True)


def small_helper(function: _Function) -> _Function:
    """A `helper` that LLVM must inline, as passing its arrays costs as much as its work."""
    return helper(function, forceinline=True)


def inlined(function: _Function) -> _Function:
    """Paste a function into the kernels that call it. Unlike a `helper`, it may return a view."""
    return cast(_Function, numba.njit(inline="always")(function))


def as_array(tensor: Tensor) -> Array:
    """A CPU tensor as a C-contiguous array, sharing its memory where it can."""
    return np.ascontiguousarray(tensor.numpy(force=True))
