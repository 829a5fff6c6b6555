"""Picks the back end that runs a kernel.

A structure's kernels live in one package, with a module per back end. The modules define functions
of the same names and signatures, and are imported on first use.
"""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, Literal

import torch

from structlearn.errors import BackendError

Backend = Literal["auto", "torch", "numba", "triton"]

_MODULES = {"torch": "reference", "numba": "numba_backend", "triton": "triton_backend"}


def check_backend(backend: str) -> None:
    """Raise unless `backend` is the name of a back end."""
    if backend != "auto" and backend not in _MODULES:
        raise BackendError(f"backend must be 'auto', 'torch', 'numba' or 'triton', got {backend!r}")


def run_kernel(family: str, kernel: str, backend: str, *arguments: Any) -> Any:
    """Call `kernel` of the package `family`. The first argument's device settles "auto"."""
    device: torch.device = arguments[0].device
    if backend == "auto":
        backend = "numba" if device.type == "cpu" else "torch"
    elif backend == "numba" and device.type != "cpu":
        raise BackendError(f"the numba back end runs on the CPU, but the scores are on {device}")
    return getattr(_load(family, backend), kernel)(*arguments)


@cache
def _load(family: str, backend: str) -> ModuleType:
    try:
        return import_module(f"structlearn.kernels.{family}.{_MODULES[backend]}")
    except ImportError as error:
        raise BackendError(f"the {backend} back end cannot run {family}: {error}") from error
