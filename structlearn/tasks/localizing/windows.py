"""The default model: one template, slid over the image at many sizes and aspect ratios."""

import math
from collections.abc import Sequence
from functools import lru_cache
from math import inf
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from structlearn.iou import unchecked_iou
from structlearn.structures.base import Structure
from structlearn.structures.candidates import Candidates
from structlearn.tasks.localizing.features import (
    CHANNELS,
    MIRRORED,
    as_pixels,
    cell_features,
    pixel_channels,
)
from structlearn.tasks.localizing.model import BoxModel, Example, Found, Seen, Truth
from structlearn.tasks.localizing.store import FeatureStore, Stored

SIZES = (1 / 16, 2.0)
"""The limits of a window's size, √(its area / the image's area)."""
ASPECTS = (1 / 8, 8.0)
"""The limits of a window's width over its height."""
MAX_SIZES, MAX_ASPECTS = 16, 5

_WINDOW = 6  # cells along a side of a window
_TEMPLATE = _WINDOW + 2  # the template also sees a cell of context all round
_CELL = 6  # pixels along a side of a cell
_SIZE_STEP, _ASPECT_STEP = 2 ** (1 / 3), 1.25
_FORMATS_PER_OCTAVE = 16  # images whose aspect ratios round alike share their windows
_LONGEST_IMAGE = 16  # times its breadth; a longer one is squeezed
_CARD_BATCH = 16  # images, of at most about 60 MB each while their features are computed
_PRIOR_TERMS = 7
_SAME_OBJECT = 0.3  # the IoU from which two boxes are taken to show one thing
_VOTERS, _VOTER_IOU, _VOTE_TEMPERATURE = 200, 0.4, 0.1


class _Layout(NamedTuple):
    """The N windows of one format of image. Its grids' cells, with borders, lie in one row."""

    grids: list[list[tuple[int, int]]]  # rows and columns, by size and aspect ratio
    boxes: Tensor  # (N, 4)
    prior_terms: Tensor  # (N, _PRIOR_TERMS)
    starts: Tensor  # (N,), the first cell that the template covers
    strides: Tensor  # (N,), from a cell to the one below it


class _Input(NamedTuple):
    features: Stored
    format: int
    owners: Stored  # (N,), the true or ignored box that each window shows, or -1
    number: int  # of this example's true box
    window: int  # the one that stands in for it


class WindowModel(BoxModel):
    """Scores a window by a template over its 6×6 cells and their border, plus a prior.

    Each size and aspect ratio has its own grid, on which the windows are square. The prior is a
    quadratic in a window's size, aspect ratio and place.

    Args:
        sizes, aspects: of the windows; see `SIZES` and `ASPECTS`.
        mirror: whether the template is symmetric. That has the same optimum as adding the mirror
            image of every example at half the C, for half the work.
    """

    kind = "windows"
    learning_rate = 0.03

    def __init__(self, sizes: Sequence[float], aspects: Sequence[float], mirror: bool) -> None:
        super().__init__()
        self.sizes, self.aspects, self.mirror = tuple(sizes), tuple(aspects), mirror
        self.weight = nn.Parameter(torch.zeros(CHANNELS, _TEMPLATE, _TEMPLATE).float())
        self.prior = nn.Parameter(torch.zeros(_PRIOR_TERMS).float())

    @classmethod
    def covering(cls, sizes: Tensor, aspects: Tensor, mirror: bool) -> "WindowModel":
        """A model with windows for all but the rarest of the true `sizes` and `aspects` (n,)."""
        smallest, largest = np.percentile(sizes.numpy(), [2, 98]) * [0.95, 1.1]
        narrowest, widest = np.percentile(aspects.numpy(), [10, 90])
        return cls(
            _steps(np.clip([smallest, largest], *SIZES).tolist(), _SIZE_STEP, MAX_SIZES),
            _steps(np.clip([narrowest, widest], *ASPECTS).tolist(), _ASPECT_STEP, MAX_ASPECTS),
            mirror,
        )

    @staticmethod
    def default_c(images: int) -> float:
        return max(0.04, 8 / images)

    def examples(self, seen: Seen, truth: Truth, store: FeatureStore) -> list[Example]:
        format, boxes = _format(*seen.size), torch.cat(truth).to(self.device)
        overlaps = unchecked_iou(self._layout(format).boxes, boxes[:, None])
        (fits, ys), (most, owners) = overlaps[: len(truth.boxes)].max(1), overlaps.max(0)
        owners = owners.int().where(most > _SAME_OBJECT, -1)
        shared = store.add(seen.features), format, store.add(owners)
        xs = [_Input(*shared, number, window) for number, window in enumerate(ys.tolist())]
        return list(map(Example, xs, ys, fits.tolist()))

    def forward(self, xs: Sequence[_Input]) -> "_Windows":
        return _Windows(self._template(), self.prior, xs, [self._layout(x.format) for x in xs])

    def find(self, seen: Seen, k: int) -> Found:
        layout = self._layout(_format(*seen.size))
        scores = _score_all(self._template(), self.prior, seen.features, layout)
        boxes, best = layout.boxes[:0], scores[:0]
        while len(boxes) < k and scores.max() > -inf:
            top, voters = scores.topk(min(_VOTERS, len(scores)))
            winner, box = layout.boxes[voters[0]], _vote(layout.boxes[voters], top)
            box = winner if _overlaps(boxes, box).any() else box
            boxes, best = torch.cat([boxes, box[None]]), torch.cat([best, top[:1]])
            scores[_overlaps(layout.boxes, box) | _overlaps(layout.boxes, winner)] = -inf
        return Found(boxes, best, None)

    def _template(self) -> Tensor:
        return (self.weight + self.weight[MIRRORED].flip(2)) / 2 if self.mirror else self.weight

    def _layout(self, format: int) -> _Layout:
        return _layout(self.sizes, self.aspects, format, self.device)

    def _batch_size(self, device: torch.device) -> int:
        return 1 if device.type == "cpu" else _CARD_BATCH  # one image's channels fill a CPU's cache

    def _shrink(self, image: Image.Image) -> tuple[int, list[Tensor]]:
        """The image's format, and its bytes (3, H, W) at the scale of each size of window."""
        format = _format(*image.size)
        grids = [_grid(size, 1, format) for size in self.sizes]
        shapes = [(columns * _CELL, rows * _CELL) for rows, columns in grids]
        scaled = (image.resize(s, Image.Resampling.BILINEAR, reducing_gap=3) for s in shapes)
        return format, list(map(as_pixels, scaled))

    def _extract(
        self, pixels: Sequence[tuple[int, list[Tensor]]], device: torch.device
    ) -> list[Tensor]:
        """The cells of every grid, (CHANNELS, cells). Images of one format go together."""
        found: dict[int, Tensor] = {}
        for format in {format for format, _ in pixels}:
            rows, cells = [row for row, (own, _) in enumerate(pixels) if own == format], []
            for scale, grids in enumerate(self._layout(format).grids):
                scaled = torch.stack([pixels[row][1][scale] for row in rows]).to(device)
                channels = pixel_channels(scaled)
                cells += [cell_features(channels, *grid).flatten(2) for grid in grids]
            found.update(zip(rows, torch.cat(cells, 2).half(), strict=True))
        return [found[row] for row in range(len(pixels))]


class _Windows(Structure):
    """Windows that are all scored only for a search. The score of one reads just its own cells."""

    def __init__(
        self, template: Tensor, prior: Tensor, xs: Sequence[_Input], layouts: list[_Layout]
    ) -> None:
        self._template, self._prior, self._xs, self._layouts = template, prior, xs, layouts
        self._scores: dict[int, Tensor] = {}  # by image, which several rows may share

    def score(self, y: Tensor) -> Tensor:
        crops, terms, steps = [], [], torch.arange(_TEMPLATE, device=y.device)
        for x, layout, window in zip(self._xs, self._layouts, y.tolist(), strict=True):
            cells = layout.starts[window] + layout.strides[window] * steps[:, None] + steps
            crops.append(x.features.load(y.device)[:, cells])
            terms.append(layout.prior_terms[window])
        matches = torch.stack(crops).to(self._template.dtype) * self._template
        return matches.sum((1, 2, 3)) + (torch.stack(terms) * self._prior).sum(1)

    def cost(self, y_true: Tensor, y: Tensor) -> Tensor:
        pairs = zip(self._layouts, torch.stack([y_true, y], 1), strict=True)
        return 1 - unchecked_iou(*torch.stack([layout.boxes[pair] for layout, pair in pairs], 1))

    def argmax(self) -> Tensor:
        return torch.cat([self._candidates(row).argmax() for row in range(len(self._xs))])

    def loss_augmented_argmax(self, y_true: Tensor) -> Tensor:
        rows = enumerate(y_true[:, None])
        return torch.cat([self._candidates(row).loss_augmented_argmax(y) for row, y in rows])

    @torch.no_grad()
    def _candidates(self, row: int) -> Candidates:
        """The row's windows, but for those that show another true box."""
        x, layout, device = self._xs[row], self._layouts[row], self._prior.device
        if x.features.number not in self._scores:
            scores = _score_all(self._template, self._prior, x.features.load(device), layout)
            self._scores[x.features.number] = scores
        owners = x.owners.load(device)
        allowed = (owners < 0) | (owners == x.number)
        allowed[x.window] = True
        scores = self._scores[x.features.number].where(allowed, -inf)
        return Candidates.of_boxes(scores[None], layout.boxes, validate=False)


def _score_all(template: Tensor, prior: Tensor, features: Tensor, layout: _Layout) -> Tensor:
    """Every window's score, (N,): each cell against each template cell, then sums of shifts."""
    products = template.flatten(1).T @ features.to(template.dtype)
    cells, start, scores = products.shape[1], 0, []
    for rows, columns in (grid for grids in layout.grids for grid in grids):
        shape = _TEMPLATE, _TEMPLATE, rows - _WINDOW + 1, columns - _WINDOW + 1
        strides = _TEMPLATE * cells + columns + 2, cells + 1, columns + 2, 1
        scores.append(products.as_strided(shape, strides, start).sum((0, 1)).flatten())
        start += (rows + 2) * (columns + 2)
    return torch.cat(scores) + layout.prior_terms.to(prior.dtype) @ prior


def _vote(boxes: Tensor, scores: Tensor) -> Tensor:
    """The mean of the `boxes` (n, 4) near the first, by softmax. It falls between the windows."""
    near = unchecked_iou(boxes, boxes[0]) > _VOTER_IOU
    return (scores.where(near, -inf) / _VOTE_TEMPERATURE).softmax(0).to(boxes.dtype) @ boxes


def _overlaps(boxes: Tensor, box: Tensor) -> Tensor:
    """Which of `boxes` (n, 4) show the same thing as `box` (4,), or mostly lie in or around it."""
    shared = (boxes[:, 2:].minimum(box[2:]) - boxes[:, :2].maximum(box[:2])).clamp(min=0).prod(1)
    smaller = (boxes[:, 2:] - boxes[:, :2]).prod(1).minimum((box[2:] - box[:2]).prod())
    return (unchecked_iou(boxes, box) > _SAME_OBJECT) | (shared > 0.6 * smaller)


def _steps(ends: list[float], step: float, most: int) -> list[float]:
    """From one end to the other in equal ratios, of about `step` where `most` values allow."""
    first, last = ends
    count = min(math.ceil(math.log(last / first, step) - 0.1) + 1, most)
    return [float(value) for value in np.geomspace(first, last, count).clip(first, last)]


def _format(width: int, height: int) -> int:
    """An image's aspect ratio, as a rounded logarithm."""
    aspect = min(max(width / height, 1 / _LONGEST_IMAGE), _LONGEST_IMAGE)
    return round(math.log2(aspect) * _FORMATS_PER_OCTAVE)


def _grid(size: float, aspect: float, format: int) -> tuple[int, int]:
    """The rows and columns of the grid on which such a window covers 6×6 cells."""
    stretch = math.sqrt(2 ** (format / _FORMATS_PER_OCTAVE) / aspect)
    rows, columns = _WINDOW / size / stretch, _WINDOW / size * stretch
    return max(round(rows), _WINDOW), max(round(columns), _WINDOW)


@lru_cache(maxsize=64)
@torch.inference_mode(False)  # what is cached may later meet autograd
def _layout(
    sizes: tuple[float, ...], aspects: tuple[float, ...], format: int, device: torch.device
) -> _Layout:
    grids = [[_grid(size, aspect, format) for aspect in aspects] for size in sizes]
    corners, starts, strides, start = [], [], [], 0
    for rows, columns in (grid for of_size in grids for grid in of_size):
        y, x = np.indices((rows - _WINDOW + 1, columns - _WINDOW + 1)).reshape(2, -1)
        corners.append(np.stack([x, y, x + _WINDOW, y + _WINDOW], 1) / ((columns, rows) * 2))
        starts.append(start + y * (columns + 2) + x)
        strides.append(np.full_like(x, columns + 2))
        start += (rows + 2) * (columns + 2)
    x1, y1, x2, y2 = (boxes := np.concatenate(corners)).T
    size = np.log((x2 - x1) * (y2 - y1)) / 2 - np.log(sizes).mean()
    aspect = np.log((x2 - x1) / (y2 - y1) * 2 ** (format / _FORMATS_PER_OCTAVE))
    aspect = 3 * (aspect - np.log(aspects).mean())
    across, down = x1 + x2 - 1, y1 + y2 - 1
    terms = np.stack([size, size**2, aspect, aspect**2, across**2, down, down**2], 1)
    arrays = boxes.astype("f"), terms.astype("f"), np.concatenate(starts), np.concatenate(strides)
    return _Layout(grids, *(torch.from_numpy(array).to(device) for array in arrays))
