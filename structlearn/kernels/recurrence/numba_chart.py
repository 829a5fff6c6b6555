"""The inside and outside passes of any recurrence, for eight rows at once, in float64.

A chart is (cells, 8), so that a vector runs across rows and all its lanes follow the same ways.

A chart of sums is (cells, 16). It keeps each sum as 2^exponent · mantissa, with a whole exponent of
any size and a mantissa of at least 1. So nothing underflows, as in log space, and yet no way needs
an exponential and no item a logarithm.
"""

from math import inf, log, nan
from typing import NamedTuple

import numpy as np

from structlearn.kernels.runtime import simd
from structlearn.kernels.runtime.compiled import Array, helper, kernel, small_helper
from structlearn.kernels.runtime.simd import Lanes, load, maximum, splat, store, where_less

ROWS = simd.VECTOR_BYTES // 8
TOP, TOTAL = 0, ROWS  # in `sums`: an item's highest exponent, and its ways' weights beside that
_ROUNDER = 1.5 * 2.0**52  # adding this rounds to a whole number
_NEGLIGIBLE = 1e-150  # a smaller count is dropped, before it can make slow subnormal numbers

Either = tuple[Array, Array]
"""A float32 and a float64 array, of which one has no rows. One compiled kernel then serves both."""


class Ways(NamedTuple):
    """What the kernels need of a `Table`."""

    factors: Array
    starts: Array
    goals: Array
    base: int


@small_helper
def _cells(factors: Array, way: int) -> tuple[np.uint32, np.uint32, np.uint32]:
    """Unsigned, so that Numba does not test each index for a negative number."""
    return np.uint32(factors[way, 0]), np.uint32(factors[way, 1]), np.uint32(factors[way, 2])


@small_helper
def _score(chart: Array, factors: Array, way: int) -> Lanes:
    a, b, c = _cells(factors, way)
    return load(chart, (a, 0)) + load(chart, (b, 0)) + load(chart, (c, 0))


@small_helper
def _weight(chart: Array, factors: Array, way: int, top: Lanes) -> Lanes:
    """The way's product over 2^top, and 0 where either exponent is infinite."""
    a, b, c = _cells(factors, way)
    below = maximum(_score(chart, factors, way) - top, splat(chart, -1023.0))
    scale = simd.power_of_two(below + splat(chart, _ROUNDER + 1023))
    return load(chart, (a, ROWS)) * load(chart, (b, ROWS)) * load(chart, (c, ROWS)) * scale


@helper
def _read(scores: Array, begin: int, chart: Array) -> None:
    """Copy the scores of up to eight rows into the cells of the parts."""
    first, count = np.uint64(begin), np.uint64(min(len(scores) - begin, ROWS))
    for part in range(np.uint64(scores.shape[1])):
        store(chart, (part + np.uint64(1), 0), splat(chart, 0.0))
        for lane in range(count):
            chart[part + np.uint64(1), lane] = scores[first + lane, part]


@helper
def _write(mass: Array, begin: int, marginals: Array) -> None:
    first, count = np.uint64(begin), np.uint64(min(len(marginals) - begin, ROWS))
    for part in range(np.uint64(marginals.shape[1])):
        for lane in range(count):
            marginals[first + lane, part] = mass[part + np.uint64(1), lane]


@helper
def _open(scores: Either, begin: int, base: int, chart: Array) -> None:
    """Fill the cells of the parts, with `+inf` for a NaN."""
    if len(scores[0]):
        _read(scores[0], begin, chart)
    else:
        _read(scores[1], begin, chart)
    store(chart, (0, 0), splat(chart, 0.0))
    for cell in range(base):
        score = simd.minimum(load(chart, (cell, 0)), splat(chart, inf))
        if chart.shape[1] > ROWS:
            lowered = simd.multiply_add(score, splat(chart, 1 / log(2)), splat(chart, -0.5))
            twos = lowered + splat(chart, _ROUNDER) - splat(chart, _ROUNDER)
            rest = simd.multiply_add(twos, splat(chart, -log(2)), score)
            rest = simd.minimum(maximum(rest, splat(chart, 0.0)), splat(chart, 1.0))
            store(chart, (cell, ROWS), simd.exp(chart, rest))
            score = twos
        store(chart, (cell, 0), score)


@helper
def goal_of(ways: Ways, end: int) -> int:
    """The cell of a row's goal, or 0 if `end` is out of range."""
    return ways.goals[end] if 0 <= end < len(ways.goals) else 0


@helper
def value_of(chart: Array, goal: int, lane: int) -> float:
    """A row's inside score, or NaN if it is bad."""
    value: float = chart[goal, lane]
    if chart.shape[1] > ROWS:
        value = value * log(2) + log(chart[goal, ROWS + lane])
    return value if goal and value < inf else nan


@helper
def inside(ways: Ways, scores: Either, ends: Array, begin: int, chart: Array, sums: Array) -> int:
    """Fill the `chart` of the rows from `begin`, and return how many items they need.

    It is a chart of sums if `sums`, (I, 16), is not empty.
    """
    factors, starts, _, base = ways
    count = 0
    for row in range(begin, min(begin + ROWS, len(ends))):
        count = max(count, goal_of(ways, ends[row]) + 1 - base)
    _open(scores, begin, base, chart)
    for item in range(np.uint64(count)):
        first, last = np.uint64(starts[item]), np.uint64(starts[item + np.uint64(1)])
        cell, top = np.uint64(base) + item, splat(chart, -inf)
        for way in range(first, last):
            top = maximum(_score(chart, factors, way), top)
        if len(sums):
            total = splat(chart, 0.0)
            for way in range(first, last):
                total = total + _weight(chart, factors, way, top)
            total = where_less(splat(chart, 0.0), total, total, splat(chart, 1.0))
            store(sums, (item, TOP), top)
            store(sums, (item, TOTAL), total)
            for twos, power in ((256.0, 2.0**256), (128.0, 2.0**128)):
                top = where_less(total, splat(chart, power), top, top + splat(chart, twos))
                total = where_less(
                    total, splat(chart, power), total, total * splat(chart, 1 / power)
                )
            store(chart, (cell, ROWS), total)
        store(chart, (cell, 0), top)
    return count


@helper
def _outside(ways: Ways, count: int, chart: Array, sums: Array, mass: Array) -> None:
    """Each item hands its expected count in `mass` down to its factors."""
    factors, starts, _, base = ways
    for item in range(count - 1, -1, -1):
        share, top = load(mass, (base + item, 0)), load(sums, (item, TOP))
        share = where_less(share, splat(mass, _NEGLIGIBLE), splat(mass, 0.0), share)
        share = share / load(sums, (item, TOTAL))
        for way in range(np.uint64(starts[item]), np.uint64(starts[item + 1])):
            flow = share * _weight(chart, factors, way, top)
            for cell in _cells(factors, way):
                store(mass, (cell, 0), load(mass, (cell, 0)) + flow)


@kernel
def inside_outside_groups(
    first: int, last: int, ways: Ways, scores: Either, ends: Array, values: Array, marginals: Either
) -> None:
    """Fill `values` (B,), and `marginals` if they have rows, for some groups of eight rows."""
    items, needed = len(ways.starts) - 1, len(marginals[0]) + len(marginals[1]) > 0
    chart, sums = (
        simd.aligned(1, ways.base + items, 2 * ROWS)[0],
        simd.aligned(1, items, 2 * ROWS)[0],
    )
    mass = simd.aligned(1, len(chart) * needed, ROWS)[0]
    for begin in range(first * ROWS, last * ROWS, ROWS):
        count, lanes = inside(ways, scores, ends, begin, chart, sums), min(len(ends) - begin, ROWS)
        for lane in range(lanes):
            values[begin + lane] = value_of(chart, goal_of(ways, ends[begin + lane]), lane)
        if not needed:
            continue
        for cell in range(ways.base + count):
            store(mass, (cell, 0), splat(chart, 0.0))
        for lane in range(lanes):
            mass[goal_of(ways, ends[begin + lane]), lane] = values[begin + lane] > -inf
        _outside(ways, count, chart, sums, mass)
        for lane in range(lanes):
            if np.isnan(values[begin + lane]):
                for cell in range(ways.base):
                    mass[cell, lane] = nan if chart[cell, lane] == inf else 0.0
        if len(marginals[0]):
            _write(mass, begin, marginals[0])
        else:
            _write(mass, begin, marginals[1])
