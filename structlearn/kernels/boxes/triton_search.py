"""The best box in Triton, with or without its cost, and the margin losses.

`bound_bands` finds each band's best plain box in one walk (Kadane's algorithm). Without size scores
and costs that is the answer. With them it gives a score that the row reaches, and a bound on each
group of bands, so `score_boxes` scores every box of only the groups that could do better.

Each program leaves a score and a *key*, which numbers its box, for `pick_boxes`. Of equal scores
the lowest key wins. A score of `+inf` marks a bad row.
"""

import triton.language as tl

from structlearn.kernels.boxes.triton_bands import (
    LANES,
    SPAN,
    TOPS,
    extend_boxes,
    is_placed,
    load_box,
    overlap,
    own_shape,
    place_of,
    running_sums,
)
from structlearn.kernels.runtime.triton_tools import (
    INF,
    PAD,
    Block,
    Pointer,
    Scalar,
    as_loss,
    helper,
    is_finite,
    kernel,
    load_scores,
    only_if,
)

_NO_KEY = tl.constexpr(2**62)


@helper
def _key(
    x1: Scalar, y1: Block, last_x: Block, last_y: Block, height: Scalar, width: Scalar
) -> Block:
    return ((y1.to(tl.int64) * width + x1) * height + last_y) * width + last_x


@helper
def _best(scores: Block, keys: Block) -> tuple[Scalar, Scalar]:
    highest = tl.max(scores, 0)
    return highest, tl.min(tl.where(scores == highest, keys, _NO_KEY), 0)


@kernel
def bound_bands(
    cells: Pointer,
    size_scores: Pointer,
    shapes: Pointer,
    scores: Pointer,
    keys: Pointer,
    bounds: Pointer,
    reached: Pointer,
    height: Scalar,
    width: Scalar,
    has_sizes: Scalar,
    own_sizes: Scalar,
    need_bounds: Scalar,
) -> None:
    """A program per group of bands fills `scores` and `keys` from its best plain boxes.

    If `need_bounds`, it fills `bounds`, which no score in the group exceeds before its cost is
    added, and raises `reached` (B,) to its score.
    """
    group = tl.program_id(0)
    row, x1, skipped = place_of(group, width)
    lines, columns = own_shape(shapes, row, height, width)
    cells += row * height * width + x1
    size_scores += row * own_sizes * height * width
    across = skipped + tl.arange(0, LANES)
    real = across < columns - x1
    sized = only_if(has_sizes, real)

    nothing = tl.full((LANES,), -INF, tl.float64)
    run, best, best_size = nothing, nothing, nothing
    run_top = tl.zeros((LANES,), tl.int32)
    top, bottom, bad = run_top, run_top, run_top
    for y in range(tl.where(skipped < columns - x1, lines, 0)):
        line = y * width
        size = tl.load(size_scores + line + across, sized, 0.0).to(tl.float64)
        strips = running_sums(cells + line, skipped, columns - x1, tl.float64)
        bad = tl.where((strips < INF) & (size < INF), bad, 1)
        run_top = tl.where(run > 0, run_top, y)
        run = tl.where(run > 0, run + strips, strips)
        top, bottom = tl.where(run > best, run_top, top), tl.where(run > best, y, bottom)
        best, best_size = tl.where(run > best, run, best), tl.maximum(best_size, size)

    size = tl.load(size_scores + (bottom - top) * width + across, sized, 0.0)
    found = tl.where(real, tl.where(bad == 0, best + size.to(tl.float64), INF), -INF)
    score, key = _best(found, _key(x1, top, x1 + across, bottom, height, width))
    tl.store(scores + group, score)
    tl.store(keys + group, key)
    if need_bounds != 0:
        tl.store(bounds + group, tl.max(tl.where(real & (bad == 0), best + best_size, -INF), 0))
        tl.atomic_max(reached + row, score, sem="relaxed")


@kernel
def score_boxes(
    cells: Pointer,
    size_scores: Pointer,
    shapes: Pointer,
    truths: Pointer,
    bounds: Pointer,
    reached: Pointer,
    scores: Pointer,
    keys: Pointer,
    height: Scalar,
    width: Scalar,
    has_sizes: Scalar,
    own_sizes: Scalar,
    costs: tl.float64,
) -> None:
    """A program per group of bands and tile of top edges fills `scores` and `keys`.

    `truths` is read only if `costs` is above 0.
    """
    program = tl.program_id(0)
    group, top = program // tl.cdiv(height, TOPS), program % tl.cdiv(height, TOPS) * TOPS
    row, x1, skipped = place_of(group, width)
    bound, to_beat = tl.load(bounds + group), tl.load(reached + row)
    score = tl.where(to_beat == INF, to_beat, -INF)
    key = tl.full((), _NO_KEY, tl.int64)

    if (bound > -INF) & (bound + costs >= to_beat) & (to_beat < INF):
        lines, columns = own_shape(shapes, row, height, width)
        cells += row * height * width + x1
        size_scores += row * own_sizes * height * width
        none = tl.full((), 0, tl.int64)
        truth = none, none, none, none
        if costs > 0:
            truth = load_box(truths + 4 * row)
        x2 = x1 + skipped + tl.arange(0, LANES) + 1
        y1 = top + tl.arange(0, TOPS)[:, None]
        may_overlap = (x1 < truth[2]) & (x1 + skipped + LANES > truth[0]) & (top < truth[3])
        may_overlap &= is_placed(truth, lines, columns)
        sums = tl.zeros((TOPS, LANES), tl.float64)
        best = tl.full((LANES,), -INF, tl.float64)
        best_top = tl.zeros((LANES,), tl.int32)
        best_bottom = best_top
        for y in range(top, lines):
            sums, found = extend_boxes(
                sums, cells, size_scores, has_sizes, top, y, skipped, columns - x1, width
            )
            # The search is for score − costs · IoU, so that most boxes need no division.
            if may_overlap & (y >= truth[1]):
                shared, union = overlap(truth, x1, y1, x2[None, :], tl.cast(y + 1, tl.int32))
                found -= costs * shared * (1 / tl.where(y1 <= y, union, 1.0))
            highest, index = tl.max(found, 0, return_indices=True)
            best_top = tl.where(highest > best, top + index, best_top)
            best_bottom = tl.where(highest > best, y, best_bottom)
            best = tl.maximum(best, highest)
        score, key = _best(best, _key(x1, best_top, x2 - 1, best_bottom, height, width))
    tl.store(scores + program, score)
    tl.store(keys + program, key)


@kernel
def pick_boxes(
    shapes: Pointer,
    truths: Pointer,
    scores: Pointer,
    keys: Pointer,
    boxes: Pointer,
    count: Scalar,
    height: Scalar,
    width: Scalar,
    has_truths: Scalar,
) -> None:
    """A program per row fills `boxes` (B, 4) from `scores` and `keys` (B, count)."""
    row = tl.program_id(0).to(tl.int64)
    score = tl.full((), -INF, tl.float64)
    key = tl.full((), _NO_KEY, tl.int64)
    for begin in range(0, count, SPAN):
        n = begin + tl.arange(0, SPAN)
        found = load_scores(scores + row * count + n, n < count)
        highest, its_key = _best(found, tl.load(keys + row * count + n, n < count, 0))
        key = tl.where((highest > score) | ((highest == score) & (its_key < key)), its_key, key)
        score = tl.maximum(score, highest)
    exists = is_finite(score)
    if has_truths != 0:
        lines, columns = own_shape(shapes, row, height, width)
        exists &= is_placed(load_box(truths + 4 * row), lines, columns)
    corner = key // width // height
    tl.store(boxes + 4 * row, tl.where(exists, corner % width, PAD))
    tl.store(boxes + 4 * row + 1, tl.where(exists, corner // width, PAD))
    tl.store(boxes + 4 * row + 2, tl.where(exists, key % width + 1, PAD))
    tl.store(boxes + 4 * row + 3, tl.where(exists, key // width % height + 1, PAD))


@helper
def _covers(box: Block, x: Block, y: Block) -> Block:
    x1, y1, x2, y2 = box
    return (x1 <= x) & (x < x2) & (y1 <= y) & (y < y2)


@helper
def _size_index(box: Block, width: Scalar) -> Scalar:
    x1, y1, x2, y2 = box
    return (y2 - y1 - 1) * width + (x2 - x1 - 1)


@kernel
def margin_maps(
    cells: Pointer,
    size_scores: Pointer,
    shapes: Pointer,
    truths: Pointer,
    rivals: Pointer,
    values: Pointer,
    of_cells: Pointer,
    of_sizes: Pointer,
    height: Scalar,
    width: Scalar,
    has_sizes: Scalar,
    own_sizes: Scalar,
    need_gradients: Scalar,
    costs: tl.float64,
) -> None:
    """A program per row: how far `rivals` leads `truths`, and that lead's gradients."""
    dtype: tl.constexpr = cells.dtype.element_ty
    row, area = tl.program_id(0).to(tl.int64), height * width
    truth, rival = load_box(truths + 4 * row), load_box(rivals + 4 * row)
    lines, columns = own_shape(shapes, row, height, width)
    placed = is_placed(truth, lines, columns) & is_placed(rival, lines, columns)

    # The cells of both boxes cancel, and are left out. None is forbidden, since the rival has them.
    leads = tl.zeros((SPAN,), tl.float64)
    for begin in range(0, tl.where(placed, area, 0), SPAN):
        n = begin + tl.arange(0, SPAN)
        gained, lost = _covers(rival, n % width, n // width), _covers(truth, n % width, n // width)
        scores = tl.load(cells + row * area + n, gained != lost, 0.0).to(tl.float64)
        leads += tl.where(gained, scores, -scores)
    size_scores += row * own_sizes * area
    sized = placed & (has_sizes != 0)
    lead = tl.load(size_scores + _size_index(rival, width), sized, 0.0).to(tl.float64)
    lead -= tl.load(size_scores + _size_index(truth, width), sized, 0.0).to(tl.float64)
    shared, union = overlap(truth, *rival)
    lead += tl.sum(leads, 0) + costs * (1 - shared / union)
    loss = tl.where(placed, as_loss(lead), float("nan"))
    tl.store(values + row, loss)

    given_lines, given_columns = tl.load(shapes + 2 * row), tl.load(shapes + 2 * row + 1)
    for begin in range(0, area * need_gradients, SPAN):
        n = begin + tl.arange(0, SPAN)
        x, y = n % width, n // width
        by_cell = _covers(rival, x, y).to(dtype) - _covers(truth, x, y).to(dtype)
        by_size = (n == _size_index(rival, width)).to(dtype)
        by_size -= (n == _size_index(truth, width)).to(dtype)
        spoiled = tl.where((y < given_lines) & (x < given_columns), float("nan"), 0.0)
        tl.store(of_cells + row * area + n, tl.where(loss == loss, by_cell, spoiled), n < area)
        by_size = tl.where(loss == loss, by_size, 0.0)
        tl.store(of_sizes + row * area + n, by_size, n < area * has_sizes)
