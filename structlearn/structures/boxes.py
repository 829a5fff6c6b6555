"""Every box of a score map."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from math import inf, nan
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor

from structlearn.errors import InputError, InputTypeError
from structlearn.iou import BOX_RULE, as_boxes, as_numbers, is_malformed, unchecked_iou
from structlearn.kernels.backends import Backend, check_backend
from structlearn.kernels.boxes import grid, ops
from structlearn.kernels.boxes.grid import Maps
from structlearn.kernels.logspace import centre
from structlearn.kernels.runtime.custom_ops import Reduction
from structlearn.kernels.runtime.tracing import is_concrete
from structlearn.padding import PAD
from structlearn.structures.checks import Fault, check_argument, check_tensor, checked
from structlearn.structures.indicators import as_tuple
from structlearn.structures.mps import on_the_cpu
from structlearn.structures.parts import PartStructure
from structlearn.structures.tensors import as_pytree, cast, score_fields

Numbers = Tensor | Sequence[float] | Sequence[Sequence[float]]


@as_pytree
@dataclass(eq=False)
class Boxes(PartStructure):
    """Scores for all the boxes of B maps. An output is (B, 4): x1, y1, x2, y2 in cells, half-open.

    A box scores the sum of the cells that it covers, plus the score of its size. A score of `-inf`
    forbids a cell or a size. The marginals are (B, H, W), the chance that each cell is covered.

    Args:
        cells: (B, H, W).
        size_scores: (H, W) or (B, H, W). A box h cells high and w wide gets [h-1, w-1].
        shapes: (B, 2) integers, each map's own height and width. A map lies in the top left corner
            of `cells`, and nothing beyond it is read.
        costs: a number that multiplies 1 − IoU. Only the hinge reads it.
        backend: "auto", "torch", "numba" or "triton". A named back end runs or raises.
        validate: whether to check values. If not, a row with a bad box or shape gives NaN.

    >>> Boxes(torch.tensor([[[-1.0, 2.0, 3.0], [-1.0, -4.0, 1.0]]])).argmax()
    tensor([[1, 0, 3, 1]])
    """

    cells: Tensor
    _: KW_ONLY
    size_scores: Tensor | None = None
    shapes: Tensor | None = None
    costs: float = 1.0
    backend: Backend = "auto"
    validate: bool = True

    scores = score_fields("cells", "size_scores")

    def __post_init__(self) -> None:
        check_backend(self.backend)
        check_tensor("cells", self.cells, "floats")
        shape = self.cells.shape
        if len(shape) != 3 or shape[1] == 0 or shape[2] == 0:
            raise InputError(f"cells must have shape (B, H, W) with H, W ≥ 1, got {tuple(shape)}")
        if self.size_scores is not None:
            self._check("size_scores", self.size_scores, "floats", shape[1:], shape)
        if self.shapes is not None:
            self._check("shapes", self.shapes, "integers", (shape[0], 2))
        check_cost_scale(self.costs)

    def _check(self, name: str, value: Tensor, holds: str, *shapes: tuple[int, ...]) -> None:
        check_argument(name, value, holds, self.cells, "cells", *shapes)

    def parts(self, y: Tensor) -> Any:
        """The cells that the boxes `y` (B, 4) cover, (B, H, W); and their sizes, if those score."""
        return self._shaped(grid.box_parts(self._maps(), self._output(y, "y")))

    def search(self, scores: Any) -> Tensor:
        Boxes.__post_init__(searched := self._with_scores(as_tuple(scores)))
        boxes: Tensor = ops.best_box(*searched._centred_maps(), None, 0.0, self.backend)
        return boxes

    def part_costs(self, y_true: Tensor) -> Tensor:
        raise self._lacks("part_costs or crf_loss(margin=True): 1 − IoU is no sum over cells")

    @on_the_cpu
    def from_pixels(self, xyxy: Numbers, image_sizes: Numbers) -> Tensor:
        """The grid boxes of highest IoU with boxes in pixels: (..., B, 4) to (..., B, 4) int64.

        Each map is taken to span its whole image, and the scores play no part.

        Args:
            xyxy: x1, y1, x2, y2 in pixels. A box may reach beyond its image, but must overlap it;
                with `validate=False`, one that does not gives -100.
            image_sizes: height and width in pixels, (B, 2), or (2,) for all rows.
        """
        xyxy = as_boxes(xyxy, "xyxy", self.cells.device)
        self._check("xyxy", xyxy, "numbers", (*xyxy.shape[:-2], self.cells.shape[0], 4))
        pixels, cells, faults = self._extents(image_sizes)
        exact = xyxy.detach().double() * cells / pixels
        # IoU rises as any one edge nears the true edge, so each is rounded either down or up.
        choices = torch.arange(16, device=exact.device)[:, None]
        upward = (choices >> torch.arange(4, device=exact.device)) % 2 == 1
        near = exact[..., None, :]
        options = near.ceil().where(upward, near.floor()).clamp(min=0).minimum(cells[:, None])
        best, choice = unchecked_iou(options, near).masked_fill(is_malformed(options), 0).max(-1)
        boxes = options.gather(-2, choice[..., None, None].expand_as(near))[..., 0, :]
        missed = ~(best > 0) | is_malformed(exact)
        boxes = boxes.masked_fill(missed[..., None], PAD).long()
        if not self.validate:
            return boxes
        stem = _place("xyxy", xyxy) + " is {value}, "
        faults += [
            Fault(is_malformed(xyxy), xyxy, stem + "but " + BOX_RULE),
            Fault(missed, xyxy, stem + "which is outside its image (sizes are height, width)"),
        ]
        return checked(boxes, self._setting_faults() + faults)

    @on_the_cpu
    def to_pixels(self, y: Tensor, image_sizes: Numbers) -> Tensor:
        """Grid boxes (..., B, 4) as x1, y1, x2, y2 in pixels, in floats. An absent box gives NaN.

        `image_sizes` is as in `from_pixels`.
        """
        y = self._output(y, "y", leading=True)
        pixels, cells, faults = self._extents(image_sizes)
        boxes = (y * pixels / cells).to(self._dtype())
        boxes = boxes.masked_fill(grid.is_misplaced(y, self._shapes())[..., None], nan)
        if not self.validate:
            return boxes
        return checked(boxes, self._setting_faults() + faults + self._output_faults(y, "y", True))

    def _extents(self, image_sizes: Numbers) -> tuple[Tensor, Tensor, list[Fault]]:
        """Width, height, width, height in pixels and in cells, (B, 4) float64, and any faults."""
        try:
            image_sizes = as_numbers(image_sizes, self.cells.device)
        except (TypeError, ValueError, RuntimeError) as error:
            problem = f"image_sizes must hold heights and widths, got {image_sizes!r:.60}"
            raise InputTypeError(problem) from error
        self._check("image_sizes", image_sizes, "numbers", (self.cells.shape[0], 2), (2,))
        wrong = ~((image_sizes > 0) & image_sizes.isfinite())
        message = "image_sizes[{index}] is {value}, but a height or width is finite and positive"
        sizes = image_sizes.detach().double().masked_fill(wrong, nan)
        pixels, cells = torch.stack(torch.broadcast_tensors(sizes, self._shapes().double()))
        return (
            pixels.flip(1).repeat(1, 2),
            cells.flip(1).repeat(1, 2),
            [Fault(wrong, image_sizes, message)],
        )

    def unbatch(self, y: Tensor) -> list[Tensor]:
        """The B boxes in `y`, each (4,)."""
        return list(self._output(y, "y"))

    def _output_shape(self, y: Tensor, leading: bool) -> tuple[int, ...]:
        return self.cells.shape[0], 4

    def _shapes(self) -> Tensor:
        if self.shapes is not None:
            return self.shapes.long()
        shapes = self.cells.new_full(
            (self.cells.shape[0], 2), self.cells.shape[1], dtype=torch.int64
        )
        shapes.select(1, 1).fill_(self.cells.shape[2])
        return shapes

    def _maps(self) -> Maps:
        cells, sizes = cast(self.cells, self._dtype()), self.size_scores
        sizes = cells.new_zeros(0, 0) if sizes is None else cast(sizes, cells.dtype)
        return Maps(cells, sizes, self._shapes())

    def _centred_maps(self) -> Maps:
        """Every box has one size, but no cell is in all of them."""
        cells, sizes, shapes = maps = self._maps()
        if self.size_scores is None:
            return maps
        if self.shapes is None:
            return Maps(cells, centre(sizes, -2, -1)[0], shapes)
        read = sizes.detach().where(grid.inside(cells, shapes), -inf)
        return Maps(cells, sizes - centre(read, 1, 2)[1], shapes)

    def _centred(self) -> Self:
        return self if self.size_scores is None else self._with_scores(self._centred_maps()[:2])

    def _given(self, y: Tensor) -> Self:
        raise self._lacks("given")

    def _or_absent(self, y: Tensor) -> Tensor:
        return y

    def _score(self, y: Tensor) -> Tensor:
        return grid.box_score(self._maps(), y)

    def _cost(self, y_true: Tensor, y: Tensor, partial: bool = False) -> Tensor:
        shapes = self._shapes()
        costs = grid.box_cost(shapes, y_true, y, float(self.costs))
        return costs.masked_fill(grid.is_misshapen(self.cells, shapes), nan)

    def _search(self, y_true: Tensor | None, partial: bool = False) -> Tensor:
        if partial or (y_true is None and not self._fuses):
            return PartStructure._search(self, y_true, partial)
        maps = self._centred_maps()
        boxes: Tensor = ops.best_box(*maps, y_true, float(self.costs), self.backend)
        return boxes

    def _log_partition(self) -> Tensor:
        return ops.log_partition(*self._maps(), self.backend)

    def _marginals(self) -> tuple[Tensor, Sequence[Tensor]]:
        found = ops.log_partition.with_gradients(*self._centred_maps(), self.backend)
        return found[0], found[1 : 1 + len(self._tensors())]

    def _sample(self, n: int, generator: torch.Generator | None) -> Tensor:
        uniforms = self.cells.new_empty((n, self.cells.shape[0]), dtype=torch.float64)
        maps = self._centred_maps()
        boxes: Tensor = ops.sample(*maps, uniforms.uniform_(generator=generator), self.backend)
        return boxes

    def _topk(self, k: int) -> tuple[Tensor, Tensor]:
        maps = self._centred_maps()
        boxes = ops.top_boxes(*maps, k, self.backend)
        return boxes, grid.box_score(maps, boxes).masked_fill(grid.is_bad(maps), nan)

    def _fused_loss(self, name: str, y: Tensor, reduction: Reduction) -> Tensor | None:
        if name not in ("hinge", "perceptron"):
            return None
        y, rule = self._output(y, "y"), (float(self.costs), name == "hinge")
        losses = ops.margin(*self._centred_maps(), y, *rule, self.backend, reduction=reduction)
        return self._checked_loss(losses, y, fused=True)

    def _hidden_faults(self, y_true: Tensor, fused: bool) -> list[Fault]:
        return []

    def _checked(
        self, result: Tensor, y_true: Tensor | None = None, y: Tensor | None = None
    ) -> Tensor:
        # A bad box or shape shows in a result that was computed from boxes, and to look for that
        # takes far fewer calls than to look for the fault.
        if self.validate and (y_true is not None or y is not None) and is_concrete(result):
            sound = result.isfinite() if result.is_floating_point() else result >= 0
            if sound.all():
                return result
        return PartStructure._checked(self, result, y_true, y)

    def _setting_faults(self) -> list[Fault]:
        if self.shapes is None:
            return []
        message = "shapes[{index}] is {value}, but a map is at least 1×1 and no larger than cells"
        return [Fault(grid.is_misshapen(self.cells, self._shapes()), self.shapes, message)]

    def _output_faults(self, y: Tensor, name: str, may_be_absent: bool) -> list[Fault]:
        shapes = self._shapes()
        wrong = grid.is_misplaced(y, shapes)
        message = (
            " is [{value[0]}, {value[1]}, {value[2]}, {value[3]}], but a box is x1, y1, x2, y2 in "
            "cells, with 0 ≤ x1 < x2 ≤ {value[5]} and 0 ≤ y1 < y2 ≤ {value[4]}"
        )
        shown = torch.cat([y, shapes.expand(*y.shape[:-1], 2)], -1)
        wrong = wrong & ~grid.is_absent(y) if may_be_absent else wrong
        return [Fault(wrong, shown, _place(name, y) + message)]


def _place(name: str, boxes: Tensor) -> str:
    """The start of a fault's message about one of `boxes` (..., B, 4)."""
    return name + "[{index}] (row {" + str(boxes.dim() - 2) + "})"


def check_cost_scale(costs: float) -> None:
    """Raise unless `costs` is a number that may multiply 1 − IoU."""
    if isinstance(costs, bool) or not isinstance(costs, (float, int, Real)):
        kind = type(costs).__name__
        raise InputTypeError(f"costs must be a number that multiplies 1 − IoU, got {kind}")
    if not 0 <= costs < inf:
        raise InputError(f"costs must be finite and ≥ 0, got {costs}")
