"""Sets of labelled boxes that do not overlap much: what a detector gives."""

from dataclasses import KW_ONLY, dataclass
from math import inf, nan

import torch
from torch import Tensor

from structlearn.errors import InputError
from structlearn.iou import BOX_RULE, is_malformed, unchecked_iou
from structlearn.kernels.backends import Backend, check_backend
from structlearn.kernels.box_sets import ops
from structlearn.kernels.box_sets.reference import clash
from structlearn.padding import PAD
from structlearn.structures.base import Structure, forbidden_truth
from structlearn.structures.checks import (
    Fault,
    check_argument,
    check_count,
    check_number,
    check_tensor,
    checked,
    mask_faults,
)
from structlearn.structures.mps import on_the_cpu
from structlearn.structures.tensors import as_pytree, shallow_copy


@as_pytree
@dataclass(eq=False)
class BoxSets(Structure):
    """Any number of N candidate boxes, each with one of K classes, that do not overlap too much.

    An output is (B, M, 2): a candidate and a class for each box, and then -100. Its score is the
    sum of its boxes' scores, so the empty set scores 0. The searches are greedy, and so not exact
    (King, 2015, "Max-margin object detection"). They list their boxes by candidate.

    A box belongs to the true box of its class that it overlaps most, if by `min_iou` or more. A
    true box costs `miss` times 1 − IoU with the best of its own boxes, or `miss` if it has none.
    Every other box costs `false_alarm`.

    Args:
        scores: (B, N, K). A score of `-inf` forbids that class for that candidate.
        boxes: x1, y1, x2, y2 in any unit: (N, 4), (1, N, 4) or (B, N, 4).
        mask: (B, N) or (B, N, K), bools or 0/1 integers. What is masked is not read and cannot be
            chosen, so it is neither a target nor a mistake.
        max_iou: the most that two boxes may overlap: a number, or (K, K) by their classes. Of
            [j, k] and [k, j] the lower holds.
        max_cover: the same for the share of the smaller box that lies in the other.
        max_boxes: M, the most boxes that a search takes. Off the CPU it always makes that many
            steps, and never waits for the device.
        min_iou, miss, false_alarm: the cost.
        backend: "auto", "torch" or "numba".
        validate: whether to check values, with one host sync a call. If not, a bad row gives NaN.

    >>> boxes = torch.tensor([[0, 0, 10, 10], [1, 0, 11, 10], [20, 0, 30, 10]])
    >>> s = BoxSets(torch.tensor([[[2.0, 0.0], [1.0, 0.0], [-1.0, 3.0]]]), boxes)
    >>> s.unbatch(s.argmax())
    [tensor([[0, 0],
            [2, 1]])]
    """

    scores: Tensor
    boxes: Tensor
    _: KW_ONLY
    mask: Tensor | None = None
    max_iou: float | Tensor = 0.4
    max_cover: float | Tensor = 1.0
    max_boxes: int = 100
    min_iou: float = 0.5
    miss: float = 1.0
    false_alarm: float = 1.0
    backend: Backend = "auto"
    validate: bool = True

    exact = False

    def __post_init__(self) -> None:
        check_backend(self.backend)
        check_tensor("scores", self.scores, "floats")
        if self.scores.dim() != 3 or 0 in self.scores.shape[1:]:
            shape = tuple(self.scores.shape)
            raise InputError(f"scores must have shape (B, N, K) with N, K ≥ 1, got {shape}")
        rows, count, classes = self.scores.shape
        beside = self.scores, "scores"
        shapes = (count, 4), (1, count, 4), (rows, count, 4)
        check_argument("boxes", self.boxes, "numbers", *beside, *shapes)
        if self.mask is not None:
            masks = (rows, count), (rows, count, classes)
            check_argument("mask", self.mask, "bools or 0/1 integers", *beside, *masks)
        for name in ("max_iou", "max_cover"):
            if isinstance(limit := getattr(self, name), Tensor):
                check_argument(name, limit, "numbers", *beside, (classes, classes))
            else:
                check_number(name, limit, 0, 1)
        check_count("max_boxes", self.max_boxes)
        check_number("min_iou", self.min_iou, 1e-6, 1)
        check_number("miss", self.miss, 0, 1e20)
        check_number("false_alarm", self.false_alarm, 0, 1e20)

    @on_the_cpu
    def score(self, y: Tensor) -> Tensor:
        y = self._output(y, "y")
        return self._checked(self._score(y).to(self._dtype()), y=y)

    @on_the_cpu
    def argmax(self) -> Tensor:
        nothing = self.scores.new_empty((self.scores.shape[0], 0, 2), dtype=torch.int64)
        return self._checked(self._search(nothing, 0.0))

    @on_the_cpu
    def cost(self, y_true: Tensor, y: Tensor) -> Tensor:
        y_true, y = self._output(y_true, "y_true"), self._output(y, "y")
        return self._checked(self._cost(y_true, y).to(self._dtype()), y_true=y_true, y=y)

    @on_the_cpu
    def loss_augmented_argmax(self, y_true: Tensor) -> Tensor:
        y_true = self._output(y_true, "y_true")
        return self._checked(self._search(y_true, self.false_alarm), y_true=y_true)

    @on_the_cpu
    def nearest(self, xyxy: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The output (B, T, 2) that stands in for true boxes, and each one's IoU with it, (B, T).

        Each true box in turn gets the allowed candidate of highest IoU that does not overlap those
        before it too much. If no such candidate touches it, it gets -100 and an IoU of 0.

        Args:
            xyxy: (B, T, 4), in the unit of `boxes`. Padding is not read.
            labels: (B, T), their classes, and -100 for padding.
        """
        check_tensor("labels", labels, "integers", self.scores)
        if labels.dim() != 2 or labels.shape[0] != self.scores.shape[0]:
            wanted = f"({self.scores.shape[0]}, T)"
            raise InputError(f"labels must have shape {wanted}, got {tuple(labels.shape)}")
        check_argument("xyxy", xyxy, "numbers", labels, "labels", (*labels.shape, 4))
        labels, xyxy, last = labels.long(), xyxy.detach().double(), self.scores.shape[2] - 1
        unknown = ((labels < 0) | (labels > last)) & (labels != PAD)
        malformed = is_malformed(xyxy) & (labels != PAD)
        y, ious = self._stand_ins(xyxy, labels.masked_fill(unknown | malformed, PAD))
        # Where that is not checked, an output with half a box gives NaN.
        y[..., 1].masked_fill_(unknown | malformed, 0)
        faults = [
            Fault(unknown, labels, f"labels[{{index}}] is {{value}}, but classes end at {last}"),
            Fault(malformed, xyxy, "xyxy[{index}] (row {0}) is {value}, but " + BOX_RULE),
        ]
        return self._checked(y, *faults), ious.to(self._dtype())

    def _margin_loss(self, y: Tensor, with_cost: bool, partial: bool) -> Tensor:
        if partial:
            raise self._lacks("hinge_loss(partial=True); mask the candidates that are in doubt")
        y, unchecked = self._output(y, "y"), shallow_copy(self)
        unchecked.validate = False
        best = unchecked.loss_augmented_argmax(y) if with_cost else unchecked.argmax()
        truth, found, costs = unchecked._compare(y, best, with_cost)
        losses = (found - truth + costs).clamp(min=0).masked_fill(truth == -inf, nan)
        return self._checked(losses, self._clash_fault(y), forbidden_truth(truth), y=y)

    # What follows checks nothing, and works in float64.

    def _allowed_scores(self) -> Tensor:
        if self.mask is None:
            return self.scores
        mask = self.mask if self.mask.dim() == 3 else self.mask[..., None]
        return self.scores.where(mask.bool(), -inf)

    def _corners(self) -> Tensor:
        """(B, N, 4)."""
        return self.boxes.detach().double().expand(*self.scores.shape[:2], 4)

    def _limits(self) -> Tensor:
        """(K, K, 2): on the IoU, and on the cover."""
        zeros = self.scores.new_zeros((self.scores.shape[2],) * 2, dtype=torch.float64)
        limits = torch.stack([zeros + self.max_iou, zeros + self.max_cover], -1).detach()
        return limits.minimum(limits.transpose(0, 1))

    def _is_flawed(self, y: Tensor) -> Tensor:
        """Which slots (B, M) hold neither a box nor padding."""
        (places, labels), (_, count, classes) = y.unbind(2), self.scores.shape
        sound = (places >= 0) & (places < count) & (labels >= 0) & (labels < classes)
        return ~sound & (y != PAD).any(2)

    def _read(self, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The boxes (B, M, 4) and classes (B, M) of `y`, and which slots hold a box, (B, M)."""
        _, count, classes = self.scores.shape
        places = y[..., :1].clamp(0, count - 1).expand(-1, -1, 4)
        boxes = self.boxes.detach().expand(y.shape[0], count, 4).gather(1, places).double()
        return boxes, y[..., 1].clamp(0, classes - 1), y[..., 0] != PAD

    def _clashes(self, y: Tensor) -> Tensor:
        """Which pairs of slots (B, M, M) overlap too much, or are the same."""
        boxes, labels, used = self._read(y)
        limits = self._limits()[labels[:, :, None], labels[:, None]]
        wrong = clash(boxes[:, :, None], boxes[:, None], limits)
        wrong = wrong | (y[:, :, None] == y[:, None]).all(3)
        return (wrong & used[:, :, None] & used[:, None]).triu(1)

    def _score(self, y: Tensor) -> Tensor:
        scores, used = self._allowed_scores().flatten(1), y[..., 0] != PAD
        index = (y[..., 0] * self.scores.shape[2] + y[..., 1]).clamp(0, scores.shape[1] - 1)
        total = scores.gather(1, index).double().where(used, 0).sum(1)
        total = total.masked_fill(self._clashes(y).flatten(1).any(1), -inf)
        return total.where((scores.amax(1) < inf) & ~self._is_flawed(y).any(1), nan)

    def _cost(self, y_true: Tensor, y: Tensor) -> Tensor:
        # A slot of padding, so that there is always one to take a maximum over.
        true_boxes, true_labels, real = self._read(_padded(y_true))
        boxes, labels, used = self._read(y)
        alike = (labels[:, :, None] == true_labels[:, None]) & used[:, :, None] & real[:, None]
        ious, owners = unchecked_iou(boxes[:, :, None], true_boxes[:, None]).where(alike, 0).max(2)
        hits = ious.where(ious >= self.min_iou, 0)
        best = hits.new_zeros(real.shape).scatter_reduce(1, owners, hits, "amax")
        spare = (used.sum(1) - (best > 0).sum(1)).double()
        costs = self.miss * (real.double() - best).sum(1) + self.false_alarm * spare
        return costs.masked_fill(self._is_flawed(y_true).any(1) | self._is_flawed(y).any(1), nan)

    def _search(self, y_true: Tensor, false_alarm: float) -> Tensor:
        scores, classes = self._allowed_scores().detach().double(), self.scores.shape[2]
        scores = scores.where(scores.amax((1, 2), keepdim=True) < inf, -inf)
        true_boxes, true_labels, real = self._read(y_true)
        taken: Tensor = ops.greedy(
            *(scores, self._corners(), self._limits(), true_boxes, true_labels.where(real, PAD)),
            min(self.max_boxes, scores.shape[1] * classes),
            *map(float, (self.min_iou, self.miss, false_alarm)),
            self.backend,
        )
        end = scores.shape[1] * classes
        taken = taken.masked_fill(taken == PAD, end).sort(1).values[..., None]
        return torch.cat([taken // classes, taken % classes], 2).masked_fill(taken == end, PAD)

    def _stand_ins(self, xyxy: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        boxes, limits = self._corners(), self._limits()
        free, rows = self._allowed_scores() != -inf, torch.arange(len(boxes), device=boxes.device)
        y, ious = labels.new_full((*labels.shape, 2), PAD), xyxy.new_zeros(labels.shape)
        for index, label in enumerate(labels.T):
            own = label.clamp(min=0)
            iou = unchecked_iou(boxes, xyxy[:, index, None]).nan_to_num()
            iou, place = iou.where(free[rows, :, own] & (label != PAD)[:, None], 0).max(1)
            y[:, index] = torch.stack([place, label], 1).where(iou[:, None] > 0, PAD)
            ious[:, index] = iou
            out = clash(boxes[:, :, None], boxes[rows, place, None, None], limits[own, None])
            free = free & ~(out & (iou > 0)[:, None, None])
            free[rows, place, own] &= iou == 0
        return y, ious

    def _dtype(self) -> torch.dtype:
        return torch.promote_types(self.scores.dtype, torch.float32)

    def _is_on_mps(self) -> bool:
        return self.scores.is_mps

    # The checks.

    def _output(self, y: Tensor, name: str) -> Tensor:
        check_tensor(name, y, "integers", self.scores)
        if y.dim() != 3 or y.shape[::2] != (self.scores.shape[0], 2):
            wanted = f"({self.scores.shape[0]}, M, 2), a candidate and a class for each box"
            raise InputError(f"{name} has shape {tuple(y.shape)}, but must have shape {wanted}")
        return y.long()

    def _clash_fault(self, y: Tensor) -> Fault:
        message = "the true boxes {1} and {2} of row {0} overlap too much; `nearest` avoids that"
        return Fault(clashes := self._clashes(y), clashes, message)

    def _checked(self, result: Tensor, *last: Fault, **outputs: Tensor) -> Tensor:
        if not self.validate:
            return result
        boxes, limits = self._corners(), self._limits()
        malformed = is_malformed(boxes) & (self._allowed_scores() != -inf).any(2)
        message = "max_iou and max_cover of classes {0} and {1} are {value}, but lie from 0 to 1"
        faults = [
            *mask_faults("mask", self.mask),
            Fault(malformed, boxes, "box {1} of row {0} is {value}, but " + BOX_RULE),
            Fault(~((limits >= 0) & (limits <= 1)).all(2), limits, message),
        ]
        sizes = "one of {} candidates and one of {} classes".format(*self.scores.shape[1:])
        for name, y in outputs.items():
            message = f"{name}[{{index}}] is {{value}}, but must be {sizes}, or -100 twice"
            faults.append(Fault(self._is_flawed(y), y, message))
        return checked(result, [*faults, *last])


def _padded(y: Tensor) -> Tensor:
    return torch.nn.functional.pad(y, (0, 0, 0, 1), value=PAD)
