"""The three structured losses, over any structure."""

from typing import Literal

from torch import Tensor

from structlearn.errors import InputError, InputTypeError
from structlearn.structures.base import Structure

Reduction = Literal["mean", "sum", "none"]


def hinge_loss(s: Structure, y: Tensor, reduction: Reduction = "mean") -> Tensor:
    """The margin-rescaled hinge, max over y' of [F(y') + Δ(y, y')] − F(y).

    Args:
        s: a batch of B rows.
        y: the true outputs, (B, ...).
        reduction: "mean" over the rows, "sum", or "none" for shape (B,).
    """
    _check(s, reduction)
    return _reduce(s._margin_loss(y, with_cost=True), reduction)


def perceptron_loss(s: Structure, y: Tensor, reduction: Reduction = "mean") -> Tensor:
    """The hinge without a cost, max over y' of F(y') − F(y). Arguments as in `hinge_loss`."""
    _check(s, reduction)
    return _reduce(s._margin_loss(y, with_cost=False), reduction)


def crf_loss(
    s: Structure, y: Tensor, reduction: Reduction = "mean", partial: bool = False
) -> Tensor:
    """The negative log-likelihood, log Σ exp F(y') − F(y). Arguments as in `hinge_loss`.

    With `partial=True`, -100 in `y` marks an unknown part, and the loss sums over its values.
    """
    _check(s, reduction)
    return _reduce(s._partial_likelihood_loss(y) if partial else s._likelihood_loss(y), reduction)


def _check(s: Structure, reduction: str) -> None:
    if not isinstance(s, Structure):
        raise InputTypeError(f"s must be a Structure, such as a Chain, got {type(s).__name__}")
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def _reduce(losses: Tensor, reduction: Reduction) -> Tensor:
    if reduction == "none":
        return losses
    # The mean over no rows is 0 here, where torch's would be NaN.
    return losses.mean() if reduction == "mean" and losses.shape[0] > 0 else losses.sum()
