"""The inside and outside passes of any recurrence in Triton. A program takes one row.

It goes through the items a *tile* at a time: some items of one level, by some of their ways. The
chart is float64, since it holds sums of scores. Exponentials are taken in the scores' dtype.
Expected counts are added as whole multiples of a small unit, so their order does not matter.
"""

import triton.language as tl

from structlearn.kernels.runtime.triton_tools import (
    INF,
    Block,
    Group,
    Pointer,
    Scalar,
    helper,
    is_finite,
    kernel,
)

_SPAN = tl.constexpr(1024)  # how many parts are copied at once


@helper
def read_ways(chart: Pointer, factors: Pointer, way: Block, present: Block) -> Group:
    """The scores of some ways, with `-inf` where they are not `present`; and their factors."""
    a = tl.load(factors + 3 * way, present, 0)
    b = tl.load(factors + 3 * way + 1, present, 0)
    c = tl.load(factors + 3 * way + 2, present, 0)
    scores = tl.load(chart + a) + tl.load(chart + b) + tl.load(chart + c)
    return tl.where(present & (scores == scores), scores, -INF), (a, b, c)


@helper
def goal_of(ends: Pointer, goals: Pointer, num_goals: Scalar, row: Scalar) -> Scalar:
    """The cell of the row's goal, or 0 if its end is out of range."""
    end = tl.load(ends + row)
    return tl.load(goals + end, (end >= 0) & (end < num_goals), 0).to(tl.int32)


@helper
def value_of(chart: Pointer, goal: Scalar) -> Scalar:
    """The row's inside score, or NaN if it is bad."""
    value = tl.load(chart + goal)
    return tl.where((goal > 0) & (value < INF), value, float("nan"))


@helper
def _weight(score: Block, top: Block, dtype: tl.constexpr) -> Block:
    """exp(score - top) in float64, and 0 where either is infinite."""
    return tl.exp(tl.where(is_finite(top), score - top, -INF).to(dtype)).to(tl.float64)


@helper
def _open_tile(plan: Group, tile: Scalar, ITEMS: tl.constexpr) -> Group:
    """A tile's items as a column, which of them are real, and where their ways begin and end."""
    tiles, count, starts = plan
    at = tiles + 2 * tl.minimum(tl.maximum(tile, 0), count - 1)
    item = tl.load(at) + tl.arange(0, ITEMS)[:, None]
    real = item < tl.load(at + 2)
    first, last = tl.load(starts + item, real, 0), tl.load(starts + item + 1, real, 0)
    return item, real, first, last


@helper
def _most_ways(plan: Group, tile: Scalar) -> Scalar:
    """Not fetched ahead: Triton 3.6 freezes a loop's variable that only bounds an inner loop."""
    return tl.load(plan[0] + 2 * tile + 1)


@helper
def _inside(
    plan: Group,
    factors: Pointer,
    room: Group,
    dtype: tl.constexpr,
    SUMMED: tl.constexpr,
    ITEMS: tl.constexpr,
    WAYS: tl.constexpr,
) -> None:
    chart, items, tops, totals = room
    following = _open_tile(plan, 0, ITEMS)
    for tile in range(plan[1]):
        item, real, first, last = following
        following = _open_tile(plan, tile + 1, ITEMS)  # these loads wait for no barrier
        top, total = tl.full((ITEMS, 1), -INF, tl.float64), tl.zeros((ITEMS, 1), tl.float64)
        for offset in range(0, _most_ways(plan, tile), WAYS):
            way = first + offset + tl.arange(0, WAYS)
            scores = read_ways(chart, factors, way, way < last)[0]
            higher = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
            if SUMMED:
                total *= _weight(top, higher, dtype)
                total += tl.sum(_weight(scores, higher, dtype), 1, keep_dims=True)
            top = higher
        if SUMMED:
            total = tl.maximum(total, 1.0)
            tl.store(tops + item, top, real)
            tl.store(totals + item, total, real)
            top += tl.log(total)
        tl.store(items + item, top, real)
        tl.debug_barrier()


@helper
def _outside(
    plan: Group,
    factors: Pointer,
    room: Group,
    counts: Group,
    dtype: tl.constexpr,
    ITEMS: tl.constexpr,
    WAYS: tl.constexpr,
) -> None:
    """Each item hands its expected count down to its factors."""
    chart, _, tops, totals = room
    mass, of_items = counts
    following = _open_tile(plan, plan[1] - 1, ITEMS)
    for tile in range(plan[1] - 1, -1, -1):
        item, real, first, last = following
        following = _open_tile(plan, tile - 1, ITEMS)
        top, total = tl.load(tops + item, real, 0.0), tl.load(totals + item, real, 1.0)
        share = tl.load(of_items + item, real, 0, cache_modifier=".cg").to(tl.float64) / total
        for offset in range(0, _most_ways(plan, tile), WAYS):
            way = first + offset + tl.arange(0, WAYS)
            scores, cells = read_ways(chart, factors, way, way < last)
            flow = (share * _weight(scores, top, dtype) + 0.5).to(tl.int64)
            for n in tl.static_range(3):
                tl.atomic_add(mass + cells[n], flow, (flow > 0) & (cells[n] > 0), sem="relaxed")
        tl.debug_barrier()


@kernel
def fill_charts(
    scores: Pointer,
    ends: Pointer,
    goals: Pointer,
    num_goals: Scalar,
    factors: Pointer,
    starts: Pointer,
    base: Scalar,
    charts: Pointer,
    stride: tl.int64,
    num_items: Scalar,
    tiles: Pointer,
    num_tiles: Scalar,
    values: Pointer,
    marginals: Pointer,
    one: tl.int64,
    SUMMED: tl.constexpr,
    ITEMS: tl.constexpr,
    WAYS: tl.constexpr,
) -> None:
    """Fill `charts` and `values` (B,); and `marginals` (B, P), unless the count `one` is 0.

    If SUMMED, a row of `charts` goes on with each item's best way, its total, and then the counts.
    """
    dtype: tl.constexpr = scores.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    chart, plan = charts + row * stride, (tiles, num_tiles, starts)
    room = chart, chart + base, chart + base + num_items, chart + base + num_items + num_items
    for begin in range(0, base, _SPAN):
        cell = begin + tl.arange(0, _SPAN)
        part = tl.load(scores + row * (base - 1) + cell - 1, (cell > 0) & (cell < base), 0.0)
        tl.store(chart + cell, tl.where(part < INF, part, INF), cell < base)
    tl.debug_barrier()
    _inside(plan, factors, room, dtype, SUMMED, ITEMS, WAYS)
    goal = goal_of(ends, goals, num_goals, row)
    value = value_of(chart, goal)
    tl.store(values + row, value)
    if SUMMED:  # noqa: SIM102 (settled by the compiler)
        if one != 0:
            mass = (room[3] + num_items).to(tl.pointer_type(tl.int64))
            for begin in range(0, base + num_items, _SPAN):
                cell = begin + tl.arange(0, _SPAN)
                count = tl.where(cell == goal, tl.where(is_finite(value), one, 0), 0)
                tl.store(mass + cell, count, cell < base + num_items)
            tl.debug_barrier()
            _outside(plan, factors, room, (mass, mass + base), dtype, ITEMS, WAYS)
            for begin in range(1, base, _SPAN):
                cell = begin + tl.arange(0, _SPAN)
                found = tl.load(mass + cell, cell < base, 0, cache_modifier=".cg").to(tl.float64)
                mark = tl.where(value == value, 0.0, float("nan"))
                found += tl.where(tl.load(chart + cell, cell < base, 0.0) == INF, mark, 0.0)
                found *= 1 / one.to(tl.float64)
                tl.store(marginals + row * (base - 1) + cell - 1, found, cell < base)
