"""The best, the k best and sampled derivations, read from a chart as `reference.derive` explains.

A program is one warp. It takes one sample, or all ranks of one row.
"""

import triton.language as tl

from structlearn.kernels.recurrence.triton_chart import goal_of, read_ways, value_of
from structlearn.kernels.runtime.triton_tools import (
    INF,
    Group,
    Pointer,
    Scalar,
    helper,
    is_finite,
    kernel,
)

_LANES = tl.constexpr(32)
_NONE = tl.constexpr(2**31 - 1)


@helper
def _best_after(item: Group, limit: Scalar, previous: Scalar) -> Group:
    """The score and number of the item's best way after `previous`, which scores `limit`."""
    chart, factors, first, last = item
    top, best = tl.full((), -INF, tl.float64), first
    for begin in range(first, last, _LANES):
        way = begin + tl.arange(0, _LANES)
        scores = read_ways(chart, factors, way.to(tl.int64), way < last)[0]
        scores = tl.where((scores < limit) | ((scores == limit) & (way > previous)), scores, -INF)
        highest = tl.max(scores, 0)
        best = tl.where(highest > top, tl.min(tl.where(scores == highest, way, _NONE), 0), best)
        top = tl.maximum(top, highest)
    return top, best


@helper
def _draw(item: Group, inside: Scalar, uniform: Scalar) -> Scalar:
    """The last possible way whose predecessors' chances do not add up to more than `uniform`."""
    chart, factors, first, last = item
    drawn = first
    for begin in range(first, last, _LANES):
        way = begin + tl.arange(0, _LANES)
        chances = tl.exp(read_ways(chart, factors, way.to(tl.int64), way < last)[0] - inside)
        reached = (chances > 0) & (tl.cumsum(chances, 0) - chances <= uniform)
        drawn = tl.max(tl.where(reached, way, drawn), 0)
        uniform -= tl.sum(chances, 0)
    return drawn


@helper
def _depart(waiting: Pointer, count: Scalar) -> Group:
    """The best of `count` waiting scores, and its place, which is cleared."""
    top, best = tl.full((), -INF, tl.float64), 0
    for begin in range(0, count, 8 * _LANES):
        n = begin + tl.arange(0, 8 * _LANES)
        scores = tl.load(waiting + n, n < count, -INF)
        highest = tl.max(scores, 0)
        best = tl.where(highest > top, tl.min(tl.where(scores == highest, n, _NONE), 0), best)
        top = tl.maximum(top, highest)
    tl.debug_barrier()
    tl.store(waiting + best, -INF)
    return top, best


@helper
def _fill(numbers: Pointer, first: Scalar, last: Scalar, value: tl.constexpr) -> None:
    for begin in range(first, last, _LANES):
        n = begin + tl.arange(0, _LANES)
        tl.store(numbers + n, value, n < last)


@helper
def _expand(way: Pointer, base: Scalar, parts: Pointer, stack: Pointer, state: Group) -> Group:
    """List the parts of a way, and stack its items. Returns the next item's cell, or 0."""
    count, depth = state
    cells, following = (tl.load(way), tl.load(way + 1), tl.load(way + 2)), 0
    for n in tl.static_range(3):
        is_part, is_item = (cells[n] > 0) & (cells[n] < base), cells[2 - n] >= base
        tl.store(parts + count, cells[n] - 1, is_part)
        tl.store(stack + depth, following, is_item & (following > 0))
        count += is_part.to(tl.int32)
        depth += (is_item & (following > 0)).to(tl.int32)
        following = tl.where(is_item, cells[2 - n], following)
    if (following == 0) & (depth > 0):
        tl.debug_barrier()
        depth -= 1
        following = tl.load(stack + depth)
        tl.debug_barrier()
    return following, count, depth


@kernel
def derive_rows(
    charts: Pointer,
    stride: tl.int64,
    ends: Pointer,
    goals: Pointer,
    num_goals: Scalar,
    factors: Pointer,
    starts: Pointer,
    base: Scalar,
    numbers: Pointer,
    records: Pointer,
    parts: Pointer,
    values: Pointer,
    rows: Scalar,
    ranks: Scalar,
    steps: Scalar,
    width: Scalar,
    DRAWN: tl.constexpr,
) -> None:
    """Fill `parts` (k, B, width) and `values` (k, B).

    Each program has `ranks` rows of `steps` float64 `numbers`: the uniforms if DRAWN, and else room
    for the score after each departure. Its `records` have twice as many rows, for the ways taken
    and the next best, and one more for the stack.
    """
    program = tl.program_id(0).to(tl.int64)
    chart, goal = charts + program % rows * stride, goal_of(ends, goals, num_goals, program % rows)
    numbers += program * ranks * steps
    taken = records + program * (2 * ranks + 1) * steps
    seconds, stack = taken + ranks * steps, taken + 2 * ranks * steps
    value, departure = value_of(chart, goal), -1
    for rank in range(ranks):
        if (rank > 0) & is_finite(value):
            tl.debug_barrier()
            value, departure = _depart(numbers, rank * steps)
        kept = tl.where(rank > 0, departure % steps, -1)
        listed = parts + (rank * rows + program) * width
        cell, step, count, depth = tl.where(is_finite(value), goal, 0), 0, 0, 0
        while cell > 0:
            first, last = tl.load(starts + cell - base), tl.load(starts + cell - base + 1)
            item, at = (chart, factors, first.to(tl.int32), last.to(tl.int32)), rank * steps + step
            if DRAWN:
                way = _draw(item, tl.load(chart + cell), tl.load(numbers + step))
            else:
                if step <= kept:
                    way = tl.load(tl.where(step < kept, taken, seconds) + departure - kept + step)
                else:
                    way = _best_after(item, INF, 0)[1]
                if rank + 1 < ranks:
                    score = read_ways(chart, factors, way.to(tl.int64), way >= 0)[0]
                    lower, second = _best_after(item, score, way)
                    tl.store(taken + at, way)
                    tl.store(seconds + at, second)
                    tl.store(numbers + at, tl.where(step >= kept, value + (lower - score), -INF))
            place = factors + 3 * way.to(tl.int64)
            cell, count, depth = _expand(place, base, listed, stack, (count, depth))
            step += 1
        _fill(listed, count, width, -1)
        if rank + 1 < ranks:
            _fill(numbers + rank * steps, step, steps, -INF)
        tl.store(values + rank * rows + program, value)
