"""The inside and outside passes of any recurrence, for eight rows at once, in float64.

A chart is (cells, 8), so that a vector runs across rows and all its lanes follow the same ways.
"""

from math import inf, log, nan
from typing import NamedTuple

import numpy as np

from structlearn.kernels.runtime import simd
from structlearn.kernels.runtime.compiled import Array, helper, kernel, small_helper
from structlearn.kernels.runtime.simd import Lanes, load, maximum, multiply_add, splat, store

ROWS = simd.VECTOR_BYTES // 8
_HALVINGS = (16.0, 8.0, 4.0, 2.0, 1.0, 0.5, 0.25)
_POWERS = tuple(2.0**each for each in _HALVINGS)
_ARCTANH = tuple(2 / power for power in range(13, 0, -2))


class Ways(NamedTuple):
    """What the kernels need of a `Table`."""

    factors: Array
    starts: Array
    goals: Array
    base: int


@small_helper
def _log(chart: Array, x: Lanes) -> Lanes:
    """The logarithm of lanes from 1 to 2³²."""
    one, twos = splat(chart, 1.0), splat(chart, 0.0)
    for n in range(len(_POWERS)):
        power = splat(chart, _POWERS[n])
        twos = simd.where_less(x, power, twos, twos + splat(chart, _HALVINGS[n]))
        x = simd.where_less(x, power, x, x * splat(chart, 1 / _POWERS[n]))
    ratio, series = (x - one) / (x + one), splat(chart, 0.0)
    for n in range(len(_ARCTANH)):
        series = multiply_add(series, ratio * ratio, splat(chart, _ARCTANH[n]))
    return multiply_add(twos, splat(chart, log(2)), series * ratio)


@small_helper
def _score(chart: Array, factors: Array, way: int) -> Lanes:
    # Unsigned, so that Numba does not test each index for a negative number.
    a, b, c = np.uint32(factors[way, 0]), np.uint32(factors[way, 1]), np.uint32(factors[way, 2])
    return load(chart, (a, 0)) + load(chart, (b, 0)) + load(chart, (c, 0))


@small_helper
def _weight(chart: Array, score: Lanes, top: Lanes) -> Lanes:
    """exp(score - top), and 0 where either is infinite."""
    return simd.exp(chart, maximum(score - top, splat(chart, -inf)))


@helper
def goal_of(ways: Ways, end: int) -> int:
    """The cell of a row's goal, or 0 if `end` is out of range."""
    return ways.goals[end] if 0 <= end < len(ways.goals) else 0


@helper
def value_of(chart: Array, goal: int, lane: int) -> float:
    """A row's inside score, or NaN if it is bad."""
    return chart[goal, lane] if goal and chart[goal, lane] < inf else nan


@helper
def inside(ways: Ways, scores: Array, ends: Array, chart: Array, sums: Array) -> int:
    """Fill the `chart` of up to eight rows, and return how many items they need.

    Without `sums` it holds maxima. Else those, (2, I, 8), get each item's best way and the sum of
    all its ways' weights beside that one.
    """
    factors, starts, _, base = ways
    count = 0
    for end in ends:
        count = max(count, goal_of(ways, end) + 1 - base)
    store(chart, (0, 0), splat(chart, 0.0))
    for part in range(np.uint64(base - 1)):
        store(chart, (part + 1, 0), splat(chart, 0.0))
        for lane in range(np.uint64(len(ends))):
            chart[part + 1, lane] = scores[lane, part] if scores[lane, part] < inf else inf
    for item in range(np.uint64(count)):
        first, last = np.uint64(starts[item]), np.uint64(starts[item + 1])
        top = splat(chart, -inf)
        for way in range(first, last):
            top = maximum(_score(chart, factors, way), top)
        if sums.size:
            total = splat(chart, 1.0)
            store(sums, (0, item, 0), top)
            if last > first + 1:
                total = splat(chart, 0.0)
                for way in range(first, last):
                    total = total + _weight(chart, _score(chart, factors, way), top)
                total = maximum(total, splat(chart, 1.0))
                top = top + _log(chart, total)
            store(sums, (1, item, 0), total)
        store(chart, (base + np.int64(item), 0), top)
    return count


@helper
def _outside(ways: Ways, count: int, chart: Array, sums: Array, mass: Array) -> None:
    """Each item hands its expected count in `mass` down to its factors."""
    factors, starts, _, base = ways
    for item in range(count - 1, -1, -1):
        share = load(mass, (base + item, 0)) / load(sums, (1, item, 0))
        if simd.largest(share) == 0:
            continue
        top = load(sums, (0, item, 0))
        for way in range(np.uint64(starts[item]), np.uint64(starts[item + 1])):
            flow = share * _weight(chart, _score(chart, factors, way), top)
            for place in range(3):
                cell = np.uint32(factors[way, place])
                store(mass, (cell, 0), load(mass, (cell, 0)) + flow)


@kernel
def inside_outside_groups(
    first: int, last: int, ways: Ways, scores: Array, ends: Array, values: Array, marginals: Array
) -> None:
    """Fill `values` (B,), and `marginals` if it has rows, for some groups of eight rows."""
    items = len(ways.starts) - 1
    charts = simd.aligned(2 if len(marginals) else 1, ways.base + items, ROWS)
    chart, mass, sums = charts[0], charts[-1], simd.aligned(2, items, ROWS)
    for begin in range(first * ROWS, last * ROWS, ROWS):
        own = ends[begin : begin + ROWS]
        count = inside(ways, scores[begin : begin + ROWS], own, chart, sums)
        for lane in range(len(own)):
            values[begin + lane] = value_of(chart, goal_of(ways, own[lane]), lane)
        if not len(marginals):
            continue
        for cell in range(ways.base + count):
            store(mass, (cell, 0), splat(chart, 0.0))
        for lane in range(len(own)):
            mass[goal_of(ways, own[lane]), lane] = values[begin + lane] > -inf
        _outside(ways, count, chart, sums, mass)
        for part in range(np.uint64(ways.base - 1)):
            for lane in range(np.uint64(len(own))):
                row = np.uint64(begin + np.int64(lane))
                blamed = chart[part + 1, lane] == inf and np.isnan(values[row])
                marginals[row, part] = nan if blamed else mass[part + 1, lane]
