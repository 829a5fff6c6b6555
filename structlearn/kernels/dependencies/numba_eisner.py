"""Eisner's projective searches, in float64. Vectors run along a row, so one sentence fills them.

A *span* runs from a start to an end position, and has its head at one of the two. An *open* span
holds the arc between its ends, and a *complete* one all of the head's descendants on that side.

A chart is indexed [kind, width, start], so that one vector holds eight spans of the same width,
and their halves lie side by side as well. Spans that run past the sentence have no weight.

A sum is first tried in probabilities, which keeps exponentials out of the cubic loop. A row whose
sum is too small for that is done again in log space.
"""

from math import inf, log

import numpy as np

from structlearn.kernels.dependencies.numba_trees import (
    LANES,
    SAFE,
    add_costs,
    fill_table,
    fill_table_against,
    normalise,
)
from structlearn.kernels.runtime import simd
from structlearn.kernels.runtime.compiled import Array, helper, kernel
from structlearn.kernels.runtime.simd import load, multiply_add, splat, store

# The kinds of span, named for the way that their arcs point. The two open spans over the same
# words are made alike, and share the inner one without their arcs.
OPEN_RIGHT, OPEN_LEFT, RIGHT, LEFT, _INNER = range(5)
# A span (start, end) of each kind joins first(start, split) to second(split + gap, end). There are
# end - start splits, from start + offset on. The columns are first, second, offset and gap.
_FACING = RIGHT, LEFT, 0, 1
_RULES = _FACING, _FACING, (OPEN_RIGHT, RIGHT, 1, 0), (LEFT, OPEN_LEFT, 0, 0), _FACING
_BEST, _PROBABILITIES, _LOGS = range(3)
_Mode = int | np.int64  # passed as an int64, or Numba would compile each helper once per mode
_LOWEST, _TINY = -np.finfo(np.float64).max, 1e-300


@helper
def _clear(chart: Array, length: int, value: float) -> None:
    """Set every span of the sentence, and those that a vector can reach beyond it."""
    for kind in range(len(chart)):
        for width in range(length + 1):
            for i in range(0, length - width + LANES, LANES):
                store(chart, (kind, width, i), splat(chart, value))


@helper
def _join(mode: _Mode, chart: Array, kind: int, width: int, count: int) -> None:
    """Build the `count` spans of one kind and width from their halves."""
    first, second, offset, gap = _RULES[kind]
    for i in range(0, count, LANES):
        at, sums, best = (kind, width, i), splat(chart, 0.0), splat(chart, -inf)
        if mode == _PROBABILITIES:
            for m in range(offset, offset + width):
                after = load(chart, (second, width - m - gap, i + m + gap))
                sums = multiply_add(load(chart, (first, m, i)), after, sums)
            store(chart, at, sums)
            continue
        for m in range(offset, offset + width):
            after = load(chart, (second, width - m - gap, i + m + gap))
            best = simd.maximum(load(chart, (first, m, i)) + after, best)
        store(chart, at, best)
        if mode == _LOGS:
            shift = simd.maximum(best, splat(chart, _LOWEST))
            for m in range(offset, offset + width):
                after = load(chart, (second, width - m - gap, i + m + gap))
                sums = sums + simd.exp(chart, load(chart, (first, m, i)) + after - shift)
            store(chart, at, sums)
            for start in range(i, i + LANES):
                chart[kind, width, start] = log(chart[kind, width, start])
            store(chart, at, load(chart, at) + best)


@helper
def _inside(mode: _Mode, table: Array, length: int, single_root: bool, chart: Array) -> float:
    """Fill the chart from the arcs in `table`, and return the value of the whole sentence."""
    nothing, neutral = (0.0, 1.0) if mode == _PROBABILITIES else (-inf, 0.0)
    _clear(chart, length, nothing)
    for word in range(length + 1):
        chart[RIGHT, 0, word] = chart[LEFT, 0, word] = neutral
    for word in range(1, length + 1):
        for head in range(word):
            chart[OPEN_RIGHT, word - head, head] = table[word, head]
        for head in range(word + 1, length + 1):
            chart[OPEN_LEFT, head - word, word] = table[word, head]
    for width in range(1, length + 1):
        count = length + 1 - width
        _join(mode, chart, _INNER, width, count)
        for kind in (OPEN_RIGHT, OPEN_LEFT):
            for i in range(0, count, LANES):
                arcs, inner = load(chart, (kind, width, i)), load(chart, (_INNER, width, i))
                spans = arcs * inner if mode == _PROBABILITIES else arcs + inner
                store(chart, (kind, width, i), spans)
        _join(mode, chart, RIGHT, width, count)
        _join(mode, chart, LEFT, width, count)
        if single_root and width < length:
            chart[RIGHT, width, 0] = nothing
    return float(chart[RIGHT, length, 0])


@helper
def _hand_down(mode: _Mode, chart: Array, kind: int, width: int, count: int, mass: Array) -> None:
    """Share the marginals of the `count` spans of one kind and width among their halves."""
    first, second, offset, gap = _RULES[kind]
    for i in range(0, count, LANES):
        floor = splat(chart, _TINY if mode == _PROBABILITIES else _LOWEST)
        whole = simd.maximum(load(chart, (kind, width, i)), floor)
        held = load(mass, (kind, width, i))
        if mode == _PROBABILITIES:
            held = held / whole
        for m in range(offset, offset + width):
            before, after = (first, m, i), (second, width - m - gap, i + m + gap)
            if mode == _PROBABILITIES:
                flows = held * load(chart, before) * load(chart, after)
            else:  # a span that the single root rules out is less than its halves
                share = load(chart, before) + load(chart, after) - whole
                flows = held * simd.exp(chart, simd.minimum(share, splat(chart, 0.0)))
            store(mass, before, load(mass, before) + flows)
            store(mass, after, load(mass, after) + flows)


@helper
def _outside(mode: _Mode, chart: Array, length: int, mass: Array, marginals: Array) -> None:
    """Fill one row's `marginals` (T+1, T+1) from its chart."""
    _clear(mass, length, 0.0)
    mass[RIGHT, length, 0] = 1.0
    for width in range(length, 0, -1):
        count = length + 1 - width
        _hand_down(mode, chart, RIGHT, width, count, mass)
        _hand_down(mode, chart, LEFT, width, count, mass)
        for i in range(0, count, LANES):
            both = load(mass, (OPEN_RIGHT, width, i)) + load(mass, (OPEN_LEFT, width, i))
            store(mass, (_INNER, width, i), both)
        _hand_down(mode, chart, _INNER, width, count, mass)
    for word in range(1, length + 1):
        for head in range(word):
            marginals[word, head] = mass[OPEN_RIGHT, word - head, head]
        for head in range(word + 1, length + 1):
            marginals[word, head] = mass[OPEN_LEFT, head - word, word]


@helper
def _read_tree(chart: Array, length: int, stack: Array, heads: Array) -> None:
    """Take the best tree apart. Its splits are found again, which is cheaper than storing all."""
    stack[0, 0], stack[0, 1], stack[0, 2], depth = RIGHT, length, 0, 1
    while depth:
        depth -= 1
        kind, width, i = stack[depth, 0], stack[depth, 1], stack[depth, 2]
        if width == 0:
            continue
        if kind == OPEN_RIGHT:
            heads[i + width - 1] = i
        elif kind == OPEN_LEFT:
            heads[i - 1] = i + width
        first, second, offset, gap = _RULES[kind]
        best, split = -inf, offset
        for m in range(offset, offset + width):
            score = chart[first, m, i] + chart[second, width - m - gap, i + m + gap]
            if score > best:
                best, split = score, m
        for half in ((first, split, i), (second, width - split - gap, i + split + gap)):
            stack[depth, 0], stack[depth, 1], stack[depth, 2] = half
            depth += 1


@kernel
def best_tree_rows(
    first: int,
    last: int,
    arcs: Array,
    lengths: Array,
    single_root: bool,
    truths: Array,
    heads: Array,
) -> None:
    """Fill rows `first` to `last` of `heads`, which hold -100. `truths` may have no rows."""
    size, stack = arcs.shape[1], np.empty((2 * arcs.shape[1], 3), np.int64)
    space = simd.aligned(6, size, simd.padded(size + LANES, stack))
    chart, table = space[:5], space[5]
    for row in range(first, last):
        length = lengths[row]
        if not fill_table(arcs[row], length, table) > -inf:
            continue
        if len(truths):
            add_costs(truths[row], length, table)
        if -inf < _inside(np.int64(_BEST), table, length, single_root, chart) < inf:
            _read_tree(chart, length, stack, heads[row])


@kernel
def log_partition_rows(
    first: int,
    last: int,
    arcs: Array,
    lengths: Array,
    single_root: bool,
    truths: Array,
    values: Array,
    marginals: Array,
) -> None:
    """Fill rows `first` to `last` of `values` (B,), and of the zeroed `marginals` if not empty.

    If `truths` has rows, the values are less their scores.
    """
    size = arcs.shape[1]
    space = simd.aligned(12, size, simd.padded(size + LANES, values))
    chart, mass, table, weights = space[:5], space[5:10], space[10], space[11]
    for row in range(first, last):
        length = lengths[row]
        values[row] = fill_table_against(arcs[row], length, truths, row, table)
        if values[row] > -inf:
            values[row] += normalise(table, length, weights)
        if not values[row] > -inf:
            continue
        mode = np.int64(_PROBABILITIES)
        total = log(_inside(mode, weights, length, single_root, chart))
        if total < log(SAFE):
            mode = np.int64(_LOGS)
            total = _inside(mode, table, length, single_root, chart)
        values[row] += total
        if len(marginals) and total > -inf:
            _outside(mode, chart, length, mass, marginals[row])
