"""Structured prediction for PyTorch: exact searches, losses and structured-SVM solvers.

Names load on first use, so that importing the package does not import torch.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from structlearn import errors as errors
    from structlearn import testing as testing
    from structlearn.losses import crf_loss as crf_loss
    from structlearn.losses import hinge_loss as hinge_loss
    from structlearn.losses import perceptron_loss as perceptron_loss
    from structlearn.padding import pad as pad
    from structlearn.structures.base import Structure as Structure
    from structlearn.structures.candidates import Candidates as Candidates
    from structlearn.structures.chain import Chain as Chain

_SUBMODULES = (
    "errors",
    "testing",
)
_HOMES = {
    "Candidates": "structures.candidates",
    "Chain": "structures.chain",
    "Structure": "structures.base",
    "crf_loss": "losses",
    "hinge_loss": "losses",
    "pad": "padding",
    "perceptron_loss": "losses",
}
__all__ = [*_HOMES, *_SUBMODULES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return _import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
