"""Outputs that are simply listed: classes, windows, proposals."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from math import inf, nan
from typing import Self

import torch
from torch import Tensor

from structlearn.errors import DataWarning, InputError
from structlearn.iou import BOX_RULE, as_boxes, is_malformed, unchecked_iou
from structlearn.kernels.backends import Backend, check_backend
from structlearn.kernels.logspace import centre, draw, logsumexp, nan_if_overflowed
from structlearn.kernels.runtime.tracing import is_concrete
from structlearn.padding import PAD
from structlearn.structures.boxes import Numbers, check_cost_scale
from structlearn.structures.checks import (
    Fault,
    check_shape,
    check_tensor,
    checked,
    cost_faults,
    mask_faults,
)
from structlearn.structures.labelling import Labelling
from structlearn.structures.mps import on_the_cpu
from structlearn.structures.tensors import as_pytree

CandidateCosts = Tensor | Callable[[Tensor], Tensor] | None


@as_pytree
@dataclass(eq=False)
class Candidates(Labelling):
    """Scores for N listed outputs in each of B rows. An output is an index, (B,).

    Args:
        scores: (B, N). A score of `-inf` forbids a candidate. The marginals have this shape.
        mask: (B, N), bools or 0/1 integers. A masked candidate is not read and cannot be chosen.
        costs: None for 0/1 costs; a tensor (N, N), (1, N, N) or (B, N, N), indexed
            [true, predicted]; or a function from the true indices (B,) to every cost, (B, N).
            The hinge reads it, and the CRF loss only with `margin=True`.
        backend: taken for likeness with the other structures. Each search here is a single torch
            call, which all back ends share.
        validate: whether to check values. If not, a row with a bad index gives NaN.

    >>> Candidates(torch.tensor([[0.0, 2.0, 1.0]])).topk(2)[0]
    tensor([[1],
            [2]])
    """

    scores: Tensor
    _: KW_ONLY
    mask: Tensor | None = None
    costs: CandidateCosts = None
    backend: Backend = "auto"
    validate: bool = True

    def __post_init__(self) -> None:
        check_backend(self.backend)
        check_tensor("scores", self.scores, "floats")
        shape = self.scores.shape
        if len(shape) != 2 or shape[1] == 0:
            raise InputError(f"scores must have shape (B, N) with N ≥ 1, got {tuple(shape)}")
        if self.mask is not None:
            check_tensor("mask", self.mask, "bools or 0/1 integers", self.scores)
            check_shape("mask", self.mask, [shape], "scores", self.scores)
        if self.costs is not None and not callable(self.costs):
            check_tensor("costs", self.costs, "numbers", self.scores)
            square = (shape[1], shape[1])
            shapes = [square, (1, *square), (shape[0], *square)]
            check_shape("costs", self.costs, shapes, "scores", self.scores)

    @staticmethod
    def of_boxes(
        scores: Tensor,
        boxes: Numbers,
        *,
        mask: Tensor | None = None,
        costs: float = 1.0,
        backend: Backend = "auto",
        validate: bool = True,
    ) -> "ListedBoxes":
        """Candidates that are boxes, such as sliding windows or proposals, at a cost of 1 − IoU.

        An output is still an index; `nearest` finds the one that stands in for a true box. Costs
        are computed as needed, in O(N) memory.

        Args:
            scores, mask, backend, validate: as in `Candidates`. A masked box is not read.
            boxes: x1, y1, x2, y2 in any unit: (N, 4), (1, N, 4) or (B, N, 4).
            costs: a number that multiplies 1 − IoU.
        """
        check_tensor("scores", scores, "floats")
        boxes = as_boxes(boxes, "boxes", scores.device)
        return ListedBoxes(
            scores, boxes=boxes, cost_scale=costs, mask=mask, backend=backend, validate=validate
        )

    def search(self, scores: Tensor) -> Tensor:
        best, index = self._listed(scores, -inf).max(1)
        return index.where(best.isfinite(), PAD)

    def part_costs(self, y_true: Tensor) -> Tensor:
        """The cost of every candidate: (B,) to (B, N)."""
        rows, count = self.scores.shape
        truth = y_true.clamp(0, count - 1)
        if self.costs is None:
            costs = ~self._one_hot(truth)
        elif isinstance(self.costs, Tensor):
            costs = self.costs.expand(rows, -1, -1)[torch.arange(rows, device=truth.device), truth]
        elif truth.dim() > 1:
            return torch.stack([self.part_costs(batch) for batch in y_true])
        else:
            costs = self.costs(truth)
            check_tensor("the result of costs", costs, "numbers", self.scores)
            check_shape("the result of costs", costs, [(rows, count)], "scores", self.scores)
        return self._listed(costs.detach(), False)

    def _output_shape(self, y: Tensor, leading: bool) -> tuple[int, ...]:
        return self.scores.shape[:1]

    def _slots(self) -> Tensor:
        return self.scores.new_ones(self.scores.shape[0], dtype=torch.bool)

    def _listed(self, values: Tensor, otherwise: float | bool) -> Tensor:
        return values if self.mask is None else values.where(self.mask.bool(), otherwise)

    def _scores(self) -> Tensor:
        return self._listed(self.scores.double(), -inf)

    def _centred(self) -> Self:
        return self._with_scores([centre(self._scores(), 1)[0]])

    def _sum(self, values: Tensor, y: Tensor, absent: float) -> Tensor:
        if values.dim() > 2 or y.dim() > 1:
            return Labelling._sum(self, values, y, absent)
        index = y.clamp(0, values.shape[1] - 1)  # one slot to a row takes far fewer calls
        picked = values.gather(1, index[:, None])[:, 0]
        return picked.masked_fill(index != y, nan).masked_fill(y == PAD, absent)

    def _score(self, y: Tensor) -> Tensor:
        return self._sum(self._scores(), y, -inf)

    def _log_partition(self) -> Tensor:
        return nan_if_overflowed(logsumexp(self._scores(), 1))

    def _marginals(self) -> tuple[Tensor, Sequence[Tensor]]:
        scores = self._centred().scores
        total = nan_if_overflowed(logsumexp(scores, 1))
        chances = (scores - total.masked_fill(total == -inf, 0)[:, None]).exp()
        return total, [self._listed(chances, 0)]

    def _sample(self, n: int, generator: torch.Generator | None) -> Tensor:
        scores = self._centred().scores.detach()
        return draw(scores.expand(n, -1, -1), generator).where(scores.amax(1).isfinite(), PAD)

    def _topk(self, k: int) -> tuple[Tensor, Tensor]:
        surplus = max(k - self.scores.shape[1], 0)
        best, index = torch.nn.functional.pad(self._scores(), (0, surplus), value=-inf).topk(k)
        best = best.where(best[:, :1] < inf, nan)
        return index.where(best.isfinite(), PAD).T, best.T

    def _setting_faults(self) -> list[Fault]:
        return mask_faults("mask", self.mask)

    def _known_faults(self, y: Tensor) -> list[Fault]:
        return Candidates._output_faults(self, y, "y", True)

    def _output_faults(self, y: Tensor, name: str, may_be_absent: bool) -> list[Fault]:
        wrong = self._is_flawed(y) & (y != PAD) if may_be_absent else self._is_flawed(y)
        shown = torch.stack([y, torch.full_like(y, self.scores.shape[1] - 1)], -1)
        message = name + "[{index}] is {value[0]}, but candidates run from 0 to {value[1]}"
        return [Fault(wrong, shown, message), *([] if may_be_absent else self._cost_faults(y))]

    def _cost_faults(self, y_true: Tensor) -> list[Fault]:
        if self.costs is None:
            return []
        return cost_faults(self.part_costs(y_true).double(), self._one_hot(y_true))

    def _hidden_faults(self, y_true: Tensor, fused: bool) -> list[Fault]:
        return self._setting_faults() + self._cost_faults(y_true)


@as_pytree
@dataclass(eq=False, kw_only=True)
class ListedBoxes(Candidates):
    """What `Candidates.of_boxes` returns."""

    boxes: Tensor
    cost_scale: float = 1.0

    def __post_init__(self) -> None:
        Candidates.__post_init__(self)
        check_cost_scale(self.cost_scale)
        rows, count = self.scores.shape
        check_tensor("boxes", self.boxes, "numbers", self.scores)
        shapes = [(count, 4), (1, count, 4), (rows, count, 4)]
        check_shape("boxes", self.boxes, shapes, "scores", self.scores)

    @on_the_cpu
    def nearest(self, xyxy: Numbers, warn_below: float = 0.5) -> tuple[Tensor, Tensor]:
        """The candidates (B,) that stand in for true boxes (B, 4), and their IoU with them, (B,).

        That is the allowed candidate of highest IoU or, if none overlaps, the one whose corners are
        closest. One `DataWarning` counts the rows whose IoU is under `warn_below`, and gives the
        worst. With `validate=False` there is no warning, and a bad row gives -100 and NaN.
        """
        xyxy = as_boxes(xyxy, "xyxy", self.scores.device)
        check_tensor("xyxy", xyxy, "numbers", self.scores)
        check_shape("xyxy", xyxy, [(self.scores.shape[0], 4)], "scores", self.scores)
        truths, boxes = xyxy.detach().double()[:, None], self._boxes()
        iou, forbidden = unchecked_iou(truths, boxes), self._scores() == -inf
        closeness = iou.where(iou > 0, -(truths - boxes).abs().sum(-1))
        best, index = closeness.masked_fill(forbidden, -inf).max(1)
        missing = is_malformed(xyxy) | ~best.isfinite()
        index, iou = index.masked_fill(missing, PAD), best.clamp(min=0).masked_fill(missing, nan)
        if self.validate:
            faults = [
                Fault(is_malformed(xyxy), xyxy, "xyxy[{0}] (row {0}) is {value}, but " + BOX_RULE),
                Fault(missing, best, "row {0} has no candidate that is allowed"),
            ]
            index = checked(index, self._setting_faults() + faults)
            if is_concrete(iou):
                _warn_of_poor_matches(iou, warn_below)
        return index, iou.to(self._dtype())

    def _boxes(self) -> Tensor:
        """(B, N, 4) float64, with NaN for a box that is malformed or masked."""
        boxes = self.boxes.detach().double()
        usable = self._listed(~is_malformed(boxes), False)
        return boxes.where(usable[..., None], nan).expand(*self.scores.shape, 4)

    @on_the_cpu
    def part_costs(self, y_true: Tensor) -> Tensor:
        boxes, rows = self._boxes(), torch.arange(self.scores.shape[0], device=y_true.device)
        truths = boxes[rows, y_true.clamp(0, self.scores.shape[1] - 1)]
        costs = float(self.cost_scale) * (1 - unchecked_iou(truths[..., None, :], boxes))
        return self._listed(costs, 0).to(self._dtype())

    def _setting_faults(self) -> list[Fault]:
        wrong = self._listed(is_malformed(self.boxes).expand(self.scores.shape), False)
        message = "box {1} of row {0} is {value}, but " + BOX_RULE
        shown = self.boxes.expand(*self.scores.shape, 4)
        return [*mask_faults("mask", self.mask), Fault(wrong, shown, message)]

    def _output_faults(self, y: Tensor, name: str, may_be_absent: bool) -> list[Fault]:
        faults = Candidates._output_faults(self, y, name, may_be_absent)
        if may_be_absent or self.mask is None:
            return faults
        masked = (self._one_hot(y) & ~self.mask.bool()).any(-1)
        return [
            *faults,
            Fault(masked, y, name + "[{index}] is {value}, a candidate that is masked"),
        ]


def _warn_of_poor_matches(iou: Tensor, least: float) -> None:
    if poor := int((iou < least).sum()):
        warnings.warn(
            f"{poor} of {len(iou)} true boxes have no candidate with an IoU of {least:g} or more, "
            f"so the nearest stands in; the worst IoU is {iou.min():.3f}, in row {iou.argmin()}",
            DataWarning,
            stacklevel=3,
        )
