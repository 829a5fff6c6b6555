"""What the adapter needs to know about one of torch-struct's distributions."""

from abc import ABC, abstractmethod

from torch import Tensor

from structlearn.structures.checks import Fault


class Layout(ABC):
    """Translates between our scores and outputs, and torch-struct's potentials and parts.

    Args:
        shape: of the scores, (B, ...).
        lengths: (B,) int64, all in range.
    """

    def __init__(self, shape: tuple[int, ...], lengths: Tensor) -> None:
        self.shape, self.lengths = shape, lengths

    @staticmethod
    @abstractmethod
    def size(shape: tuple[int, ...]) -> int:
        """The greatest length that scores of this shape allow. Raises if the shape is wrong."""

    @abstractmethod
    def slots(self) -> Tensor:
        """Which entries of an output (B, ...) are not padding, as bools of the same shape."""

    @abstractmethod
    def used(self) -> Tensor:
        """Which scores are read, as bools that broadcast to their shape."""

    @abstractmethod
    def centre(self, scores: Tensor) -> Tensor:
        """`scores`, as `potentials` gets them, less large shifts that all outputs share."""

    @abstractmethod
    def potentials(self, scores: Tensor, y_true: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The potentials and lengths for torch-struct, with each part's cost if `y_true` is given.

        `scores` is float64, with `-inf` in every entry that is not used.
        """

    @abstractmethod
    def outputs(self, parts: Tensor) -> Tensor:
        """The outputs (B, ...) whose parts are marked by ones in a tensor like the potentials."""

    @abstractmethod
    def score(self, scores: Tensor, y: Tensor) -> Tensor:
        """F, (..., B) float64. It stays in bounds whatever `y` holds."""

    @abstractmethod
    def cost(self, y_true: Tensor, y: Tensor) -> Tensor:
        """Δ, (..., B) float64. It stays in bounds whatever the outputs hold."""

    @abstractmethod
    def faults(self, y: Tensor, name: str) -> list[Fault]:
        """What can be wrong with `y` (..., B, ...). Each fault's `where` is (..., B, entries)."""

    def truth_faults(self, y_true: Tensor) -> list[Fault]:
        """Why a sound `y_true` may be forbidden, other than by a score of `-inf`."""
        return []
