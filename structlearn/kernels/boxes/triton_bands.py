"""How the Triton box kernels walk a map.

A *band* is a range of columns, and a *strip* is one line of a band. A program is one warp. It takes
the bands that share a left edge, a width to each lane, and walks down the lines, so that its loads
are contiguous. A sum only ever adds a box's own cells, and is float64. Offsets between maps are
int64, and those within a map int32.
"""

import triton.language as tl

from structlearn.kernels.runtime.triton_tools import (
    INF,
    Block,
    Pointer,
    Scalar,
    helper,
    load_scores,
)

LANES = tl.constexpr(32)  # the widths of one program
TOPS = tl.constexpr(8)  # the top edges of one program, where every box is scored
SPAN = tl.constexpr(512)  # how many numbers a program per row handles at once


@helper
def own_shape(shapes: Pointer, row: Scalar, height: Scalar, width: Scalar) -> tuple[Scalar, Scalar]:
    """A map's height and width, or 0 and 0 if it is misshapen."""
    lines, columns = tl.load(shapes + 2 * row), tl.load(shapes + 2 * row + 1)
    fits = (lines >= 1) & (lines <= height) & (columns >= 1) & (columns <= width)
    return tl.where(fits, lines, 0).to(tl.int32), tl.where(fits, columns, 0).to(tl.int32)


@helper
def place_of(group: Scalar, width: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """The row and left edge of a group of bands, and how many narrower bands share that edge."""
    groups = tl.cdiv(width, LANES)
    return (group // groups // width).to(tl.int64), group // groups % width, group % groups * LANES


@helper
def running_sums(line: Pointer, skipped: Scalar, count: Scalar, dtype: tl.constexpr) -> Block:
    """For each lane, the sum of the first `skipped + lane + 1` of the `count` numbers at `line`.

    `skipped` is a multiple of `LANES`, and less than `count`.
    """
    lanes = tl.arange(0, LANES)
    sums = tl.cumsum(tl.load(line + skipped + lanes, skipped + lanes < count, 0).to(dtype), 0)
    if skipped > 0:
        before = tl.zeros((LANES,), dtype)
        for left in range(0, skipped, LANES):
            before += tl.load(line + left + lanes).to(dtype)
        sums += tl.sum(before, 0)
    return sums


@helper
def extend_boxes(
    sums: Block,
    cells: Pointer,
    size_scores: Pointer,
    has_sizes: Scalar,
    top: Scalar,
    y: Scalar,
    skipped: Scalar,
    room: Scalar,
    width: Scalar,
) -> tuple[Block, Block]:
    """Add line `y` to the cell `sums` (TOPS, LANES) of the boxes whose top edges start at `top`.

    Returns the new sums, and the scores of the boxes that end with that line: `-inf` where there is
    no such box. `cells` points to the left edge, which has `room` columns from there on.
    """
    below = y - (top + tl.arange(0, TOPS)[:, None])
    across = skipped + tl.arange(0, LANES)[None, :]
    strips = running_sums(cells + y * width, skipped, room, tl.float64)
    sums = tl.where(below >= 0, sums + strips[None, :], 0.0)
    real = (below >= 0) & (across < room)
    scores = sums
    if has_sizes != 0:
        scores += load_scores(size_scores + (below * width + across), real)
    return sums, tl.where(real, scores, -INF)


@helper
def load_box(boxes: Pointer) -> tuple[Scalar, Scalar, Scalar, Scalar]:
    """x1, y1, x2, y2."""
    return tl.load(boxes), tl.load(boxes + 1), tl.load(boxes + 2), tl.load(boxes + 3)


@helper
def is_placed(box: Block, lines: Scalar, columns: Scalar) -> Scalar:
    """Whether a box is not empty, and lies within a map of that shape."""
    x1, y1, x2, y2 = box
    return (x1 >= 0) & (x1 < x2) & (x2 <= columns) & (y1 >= 0) & (y1 < y2) & (y2 <= lines)


@helper
def overlap(truth: Block, x1: Block, y1: Block, x2: Block, y2: Block) -> tuple[Block, Block]:
    """The float64 areas of intersection and union of boxes with the box `truth`."""
    left, top, right, bottom = truth
    x1, y1, x2, y2 = x1.to(tl.float64), y1.to(tl.float64), x2.to(tl.float64), y2.to(tl.float64)
    across = tl.minimum(x2, right.to(tl.float64)) - tl.maximum(x1, left.to(tl.float64))
    down = tl.minimum(y2, bottom.to(tl.float64)) - tl.maximum(y1, top.to(tl.float64))
    shared = tl.maximum(across, 0.0) * tl.maximum(down, 0.0)
    true_area = ((right - left) * (bottom - top)).to(tl.float64)
    return shared, true_area + (x2 - x1) * (y2 - y1) - shared
