"""The three structured losses, over any structure. None is ever negative."""

import torch
from torch import Tensor

from structlearn.errors import InputError, InputTypeError
from structlearn.kernels.runtime.custom_ops import Reduction, reduce
from structlearn.structures.base import Structure
from structlearn.structures.mps import on_the_cpu

__all__ = ["Reduction", "crf_loss", "hinge_loss", "perceptron_loss"]


@on_the_cpu
def hinge_loss(
    s: Structure, y: Tensor, reduction: Reduction = "mean", partial: bool = False
) -> Tensor:
    """The margin-rescaled hinge, max over y' of [F(y') + Δ(y, y')] − F(y).

    Where an inexact search finds nothing above `y`, the loss is 0.

    Args:
        s: a batch of B rows.
        y: the true outputs, (B, ...).
        reduction: "mean" over the rows, "sum", or "none" for shape (B,).
        partial: whether -100 in `y` marks an unknown part. Δ then counts only the known parts, and
            F(y) is the best score among the outputs that agree with them. That is not convex.

    >>> from structlearn import Candidates
    >>> hinge_loss(Candidates(torch.tensor([[2.0, 1.5]])), torch.tensor([0]))
    tensor(0.5000)
    """
    _check(s, reduction)
    if s._fuses and not partial and (loss := s._fused_loss("hinge", y, reduction)) is not None:
        return loss
    return _reduce(s._margin_loss(y, with_cost=True, partial=partial), reduction)


@on_the_cpu
def perceptron_loss(s: Structure, y: Tensor, reduction: Reduction = "mean") -> Tensor:
    """The hinge without a cost, max over y' of F(y') − F(y). Arguments as in `hinge_loss`.

    >>> from structlearn import Candidates
    >>> perceptron_loss(Candidates(torch.tensor([[2.0, 1.5]])), torch.tensor([1]))
    tensor(0.5000)
    """
    _check(s, reduction)
    if s._fuses and (loss := s._fused_loss("perceptron", y, reduction)) is not None:
        return loss
    return _reduce(s._margin_loss(y, with_cost=False, partial=False), reduction)


@on_the_cpu
def crf_loss(
    s: Structure,
    y: Tensor,
    reduction: Reduction = "mean",
    partial: bool = False,
    margin: bool = False,
) -> Tensor:
    """The negative log-likelihood, log Σ exp F(y') − F(y).

    Args:
        s, y, reduction: as in `hinge_loss`.
        partial: whether -100 in `y` marks an unknown part. The loss sums over its values.
        margin: whether to add the cost, as log Σ exp [F(y') + Δ(y, y')] − F(y): the softmax-margin
            of Gimpel and Smith (2010). Without it, this loss does not read a structure's `costs`.

    >>> from structlearn import Candidates
    >>> crf_loss(Candidates(torch.zeros(1, 2)), torch.tensor([0]))
    tensor(0.6931)
    """
    _check(s, reduction)
    name = "softmax-margin" if margin else "crf"
    if s._fuses and not partial and (loss := s._fused_loss(name, y, reduction)) is not None:
        return loss
    return _reduce(s._likelihood_loss(y, margin=margin, partial=partial), reduction)


def _check(s: Structure, reduction: str) -> None:
    if not isinstance(s, Structure):
        raise InputTypeError(f"s must be a Structure, such as a Chain, got {type(s).__name__}")
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def _reduce(losses: Tensor, reduction: Reduction) -> Tensor:
    return reduce(losses, reduction, losses.dtype if losses.is_floating_point() else torch.float32)
