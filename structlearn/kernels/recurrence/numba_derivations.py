"""The k best and sampled derivations, read from a chart as `reference.derive` explains."""

from math import exp, inf, log

import numpy as np

from structlearn.kernels.recurrence.numba_chart import (
    ROWS,
    TOP,
    TOTAL,
    Either,
    Ways,
    goal_of,
    inside,
    value_of,
)
from structlearn.kernels.runtime import simd
from structlearn.kernels.runtime.compiled import Array, helper, kernel, small_helper

_ITEM, _WAY, _SECOND = range(3)  # what is recorded of each step
# One row of a chart: scores or exponents; and for sums the mantissas, tops and totals.
_Column = tuple[Array, Array, Array, Array]


@small_helper
def _score(ways: Ways, row: Array, way: int) -> float:
    score: float = row[ways.factors[way, 0]] + row[ways.factors[way, 1]] + row[ways.factors[way, 2]]
    return score


@helper
def _best_after(ways: Ways, row: Array, item: int, previous: int) -> int:
    """The best way of `item` that ranks after the way `previous`, if that is not -1; or else -1."""
    limit, top, best = _score(ways, row, previous) if previous >= 0 else inf, -inf, -1
    for way in range(ways.starts[item], ways.starts[item + 1]):
        score = _score(ways, row, way)
        if score > top and (score < limit or (score == limit and way > previous)):
            top, best = score, way
    return best


@helper
def _draw(ways: Ways, column: _Column, item: int, uniform: float) -> int:
    """A way of `item`, by its weight in a chart of sums."""
    row, mantissas, tops, totals = column
    drawn, left = -1, uniform * totals[item]
    for way in range(ways.starts[item], ways.starts[item + 1]):
        weight = exp((_score(ways, row, way) - tops[item]) * log(2))
        for place in range(3):
            weight *= mantissas[ways.factors[way, place]]
        if weight > 0:  # the last of these takes what rounding leaves over
            drawn, left = way, left - weight
            if left < 0:
                break
    return drawn


@helper
def _follow(
    ways: Ways,
    column: _Column,
    stack: Array,
    steps: Array,
    kept: int,
    uniforms: Array,
    parts: Array,
) -> int:
    """Derive `stack[0]` into `parts`, with the ways of the first `kept` steps. Counts the steps."""
    depth, step, count = 1, 0, 0
    while depth:
        depth -= 1
        item = steps[step, _ITEM] = stack[depth] - ways.base
        if len(uniforms):
            steps[step, _WAY] = _draw(ways, column, item, uniforms[step])
        elif step >= kept:
            steps[step, _WAY] = _best_after(ways, column[0], item, -1)
        for place in range(3):
            cell, mirrored = ways.factors[steps[step, _WAY], place], 2 - place
            if 0 < cell < ways.base:
                parts[count], count = cell - 1, count + 1
            stack[depth] = ways.factors[steps[step, _WAY], mirrored]
            depth += stack[depth] >= ways.base
        step += 1
    return step


@helper
def _rank(
    ways: Ways,
    column: _Column,
    goal: int,
    room: tuple[Array, Array, Array, Array],
    parts: Array,
    values: Array,
) -> None:
    """Fill `parts` (k, width) and `values` (k,), whose first is known, with the k best."""
    stack, steps, waiting, departures = room  # for each rank, `departures` has its best step
    row, kept = column[0], 0
    for rank in range(len(values)):
        if rank:
            earlier = 0
            for other in range(rank):
                if waiting[other, departures[other]] > waiting[earlier, departures[earlier]]:
                    earlier = other
            kept = departures[earlier] + 1
            values[rank], waiting[earlier, kept - 1] = waiting[earlier, kept - 1], -inf
            if values[rank] == -inf:
                continue
            departures[earlier] = _largest(waiting[earlier])
            for step in range(kept):
                steps[rank, step, _WAY] = steps[
                    earlier, step, _SECOND if step == kept - 1 else _WAY
                ]
        stack[0] = goal
        count = _follow(ways, column, stack, steps[rank], kept, waiting[0, :0], parts[rank])
        for step in range(max(kept - 1, 0), count if rank + 1 < len(values) else 0):
            item, way = steps[rank, step, _ITEM], steps[rank, step, _WAY]
            second = steps[rank, step, _SECOND] = _best_after(ways, row, item, way)
            if second >= 0:
                loss = _score(ways, row, second) - _score(ways, row, way)
                waiting[rank, step] = values[rank] + loss
        departures[rank] = _largest(waiting[rank])


@helper
def _largest(numbers: Array) -> int:
    best = 0
    for n in range(len(numbers)):
        if numbers[n] > numbers[best]:
            best = n
    return best


@kernel
def derive_groups(
    first: int,
    last: int,
    ways: Ways,
    scores: Either,
    ends: Array,
    uniforms: Array,
    parts: Array,
    values: Array,
) -> None:
    """Fill `parts` (k, B, width), which holds -1, and `values` (k, B), for groups of eight rows.

    `uniforms` is (k, B, steps) for samples, and (0, B, steps) for the k best.
    """
    items, most, drawn = len(ways.starts) - 1, uniforms.shape[2], len(uniforms)
    chart = simd.aligned(1, ways.base + items, 2 * ROWS if drawn else ROWS)[0]
    sums = simd.aligned(1, items if drawn else 0, 2 * ROWS)[0]
    ranks = 1 if drawn else len(values)
    stack, steps = np.empty(most + 2, np.int64), np.empty((ranks, most, 3), np.int64)
    waiting, departures = np.empty((ranks, most)), np.zeros(ranks, np.int64)
    for begin in range(first * ROWS, last * ROWS, ROWS):
        inside(ways, scores, ends, begin, chart, sums)
        for row in range(begin, min(begin + ROWS, len(ends))):
            goal, lane = goal_of(ways, ends[row]), row - begin
            column = (
                chart[:, lane],
                chart[:, lane - ROWS],
                sums[:, TOP + lane],
                sums[:, TOTAL + lane],
            )
            values[:, row] = value_of(chart, goal, lane)
            if not values[0, row] > -inf:
                continue
            for n in range(drawn):
                stack[0] = goal
                _follow(ways, column, stack, steps[0], 0, uniforms[n, row], parts[n, row])
            if not drawn:
                waiting[:] = -inf
                room = stack, steps, waiting, departures
                _rank(ways, column, goal, room, parts[:, row], values[:, row])
