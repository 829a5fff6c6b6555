"""Outputs that are simply listed: classes, windows, proposals."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from math import inf, nan

import torch
from torch import Tensor

from structlearn.errors import DataWarning, InputError
from structlearn.iou import BOX_RULE, as_boxes, is_malformed, unchecked_iou
from structlearn.kernels.backends import Backend, check_backend
from structlearn.kernels.logspace import draw, logsumexp, nan_if_overflowed
from structlearn.kernels.runtime.custom_ops import is_concrete
from structlearn.padding import PAD
from structlearn.structures.boxes import Numbers, check_cost_scale
from structlearn.structures.builtin import BuiltinStructure, as_pytree, entropy_of
from structlearn.structures.checks import (
    Fault,
    check_shape,
    check_tensor,
    checked,
    cost_faults,
    mask_faults,
)

CandidateCosts = Tensor | Callable[[Tensor], Tensor] | None


@as_pytree
@dataclass(eq=False)
class Candidates(BuiltinStructure):
    """Scores for N listed outputs in each of B rows. An output is an index, (B,).

    Args:
        scores: (B, N). A score of `-inf` forbids a candidate. The marginals have this shape.
        mask: (B, N), bools or 0/1 integers. A masked candidate is not read and cannot be chosen.
        costs: None for 0/1 costs; a tensor (N, N), (1, N, N) or (B, N, N), indexed
            [true, predicted]; or a function from the true indices (B,) to every cost, (B, N).
        backend: taken for likeness with the other structures. Each search here is a single torch
            call, which all back ends share.
        validate: whether to check values. If not, a row with a bad index gives NaN.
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

    def _tensors(self) -> Iterable[Tensor | None]:
        return (self.scores,)

    def _output_shape(self) -> tuple[int, ...]:
        return self.scores.shape[:1]

    def _listed(self, values: Tensor, otherwise: float) -> Tensor:
        return values if self.mask is None else values.where(self.mask.bool(), otherwise)

    def _scores(self) -> Tensor:
        return self._listed(self.scores.double(), -inf)

    def _out_of_range(self, y: Tensor) -> Tensor:
        return (y < 0) | (y >= self.scores.shape[1])

    def _is_truth(self, y_true: Tensor) -> Tensor:
        return y_true[..., None] == torch.arange(self.scores.shape[1], device=y_true.device)

    def _costs_from(self, y_true: Tensor) -> Tensor:
        """The cost of every candidate: (..., B) to (..., B, N). NaN for a bad `y_true`."""
        rows, count = self.scores.shape
        truth = y_true.clamp(0, count - 1)
        if self.costs is None:
            costs = ~self._is_truth(truth)
        elif isinstance(self.costs, Tensor):
            costs = self.costs.expand(rows, -1, -1)[torch.arange(rows, device=truth.device), truth]
        elif truth.dim() > 1:
            return torch.stack([self._costs_from(batch) for batch in y_true])
        else:
            costs = self.costs(truth)
            check_tensor("the result of costs", costs, "numbers", self.scores)
            check_shape("the result of costs", costs, [(rows, count)], "scores", self.scores)
        costs = self._listed(costs.detach().double(), 0)
        return costs.masked_fill(self._out_of_range(y_true)[..., None], nan)

    def _pick(self, values: Tensor, y: Tensor, absent: float) -> Tensor:
        """`values` (..., B, N) at `y` (..., B), with the leading axes broadcast."""
        shape = torch.broadcast_shapes(values.shape[:-1], y.shape)
        index = y.clamp(0, self.scores.shape[1] - 1).expand(shape)
        picked = values.expand(*shape, -1).gather(-1, index[..., None])[..., 0]
        return picked.masked_fill(self._out_of_range(y), nan).masked_fill(y == PAD, absent)

    def _score(self, y: Tensor) -> Tensor:
        return self._pick(self._scores(), y, -inf)

    def _cost(self, y_true: Tensor, y: Tensor) -> Tensor:
        return self._pick(self._costs_from(y_true), y, inf)

    def _search(self, y_true: Tensor | None) -> Tensor:
        scores = self._scores().detach()
        best, index = (scores if y_true is None else scores + self._costs_from(y_true)).max(1)
        return index.where(best.isfinite(), PAD)

    def _log_partition(self) -> Tensor:
        return nan_if_overflowed(logsumexp(self._scores(), 1))

    def _marginals(self) -> Tensor:
        total = self._log_partition()
        return self._listed(
            (self._scores() - total.masked_fill(total == -inf, 0)[:, None]).exp(), 0
        )

    def _entropy(self) -> Tensor:
        return entropy_of(self._log_partition(), [(self._scores(), self._marginals())])

    def _sample(self, n: int, generator: torch.Generator | None) -> Tensor:
        scores = self._scores().detach()
        return draw(scores.expand(n, -1, -1), generator).where(scores.amax(1).isfinite(), PAD)

    def _topk(self, k: int) -> tuple[Tensor, Tensor]:
        surplus = max(k - self.scores.shape[1], 0)
        best, index = torch.nn.functional.pad(self._scores(), (0, surplus), value=-inf).topk(k)
        best = best.where(best[:, :1] < inf, nan)
        return index.where(best.isfinite(), PAD).T, best.T

    def _setting_faults(self) -> list[Fault]:
        return mask_faults("mask", self.mask)

    def _output_faults(self, y: Tensor, name: str, may_be_absent: bool) -> list[Fault]:
        wrong = self._out_of_range(y) & (y != PAD) if may_be_absent else self._out_of_range(y)
        shown = torch.stack([y, torch.full_like(y, self.scores.shape[1] - 1)], -1)
        message = name + "[{index}] is {value[0]}, but candidates run from 0 to {value[1]}"
        faults = [Fault(wrong, shown, message)]
        if not may_be_absent and self.costs is not None:
            faults += cost_faults(self._costs_from(y), self._is_truth(y))
        return faults

    def _checked_loss(self, losses: Tensor, y_true: Tensor) -> Tensor:
        # Bad costs need not make a loss NaN, so they are looked for every time.
        if self.validate and self.costs is not None:
            faults = self._setting_faults() + self._truth_faults(y_true)
            return checked(losses.to(self._dtype()), faults)
        return super()._checked_loss(losses, y_true)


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

    def _costs_from(self, y_true: Tensor) -> Tensor:
        boxes, rows = self._boxes(), torch.arange(self.scores.shape[0], device=y_true.device)
        truths = boxes[rows, y_true.clamp(0, self.scores.shape[1] - 1)]
        costs = float(self.cost_scale) * (1 - unchecked_iou(truths[..., None, :], boxes))
        return self._listed(costs, 0).masked_fill(self._out_of_range(y_true)[..., None], nan)

    def _setting_faults(self) -> list[Fault]:
        wrong = self._listed(is_malformed(self.boxes).expand(self.scores.shape), False)
        message = "box {1} of row {0} is {value}, but " + BOX_RULE
        shown = self.boxes.expand(*self.scores.shape, 4)
        return [*mask_faults("mask", self.mask), Fault(wrong, shown, message)]

    def _output_faults(self, y: Tensor, name: str, may_be_absent: bool) -> list[Fault]:
        faults = Candidates._output_faults(self, y, name, may_be_absent)
        if may_be_absent or self.mask is None:
            return faults
        masked = (self._is_truth(y) & ~self.mask.bool()).any(-1)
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
