"""The one objective:  ½‖w‖² + l1·‖w‖₁ + C Σₙ lossₙ, where a model may keep some of w ≥ 0."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from structlearn.losses import crf_loss, hinge_loss, perceptron_loss
from structlearn.solvers.shared.weights import dot
from structlearn.structures.base import Structure

LOSSES: dict[str, Callable[..., Tensor]] = {
    "hinge": hinge_loss,
    "crf": crf_loss,
    "perceptron": perceptron_loss,
}


class Bracket(NamedTuple):
    """A value that searches have `found`, and by how much the true one may exceed it.

    The `excess` is 0 if they are exact, and `inf` if they are neither exact nor bounded.
    """

    found: float
    excess: float = 0.0


@dataclass(frozen=True)
class Objective:
    """The weights of the terms, and a key of `LOSSES` with the flags to pass to it."""

    C: float = 1.0
    l1: float = 0.0
    loss: str = "hinge"
    flags: tuple[str, ...] = ()
    nonnegative: Tensor | None = field(default=None, compare=False)  # as `Weights` gives it

    @property
    def has_kinks(self) -> bool:
        """Whether some weights stop at 0, so that w is not simply Σ α ψ."""
        return bool(self.l1) or self.nonnegative is not None

    def losses(self, s: Structure, y: Tensor) -> Tensor:
        """The loss of each row, (B,)."""
        return LOSSES[self.loss](s, y, "none", **dict.fromkeys(self.flags, True))

    def regulariser(self, parts: Iterable[Tensor]) -> float:
        """½‖w‖² + l1·‖w‖₁, for w in `parts` of any shape."""
        flat = [part.detach().flatten() for part in parts]
        lengths = [dot(w, w.sign()) for w in flat] if self.l1 else []
        return sum(dot(w, w) for w in flat) / 2 + self.l1 * sum(lengths)

    def weights_of(self, sums: Tensor, begin: int = 0) -> Tensor:
        """The w that dual weights stand for, from element `begin` on.

        That is their Σ α ψ, shrunk by l1, and raised to 0 where w must not be negative.
        """
        w = torch.nn.functional.softshrink(sums, self.l1) if self.l1 else sums
        if self.nonnegative is None:
            return w
        return w.masked_fill(self.nonnegative[begin : begin + len(w)].to(w.device) & (w < 0), 0)

    def steepest(self, w: Tensor, gradient: Tensor) -> Tensor:
        """The shortest subgradient at `w`, from the `gradient` of the terms other than l1's."""
        if not self.has_kinks:
            return gradient
        at_zero = self.weights_of(-gradient).neg_()
        return at_zero.where(w == 0, w.sign().mul_(self.l1).add_(gradient))
