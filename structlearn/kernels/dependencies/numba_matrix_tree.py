"""The compiled matrix-tree sum, always in float64. `spanning` explains the elimination.

Words are eliminated from the last to the first, in place, so a matrix ends up holding each arc as
it was when one of its ends went. A row is first tried in probabilities. One whose sum is too small
for that is done again in log space.
"""

from math import exp, inf, log, log1p

import numpy as np

from structlearn.kernels.dependencies.numba_trees import (
    LANES,
    SAFE,
    fill_table_against,
    normalise,
)
from structlearn.kernels.runtime import simd
from structlearn.kernels.runtime.compiled import Array, helper, kernel
from structlearn.kernels.runtime.simd import load, multiply_add, splat, store


@helper
def _first_counted(word: int, single_root: bool) -> int:
    """The first head that counts in the pivot of `word`."""
    return 1 if single_root and word > 1 else 0


@helper
def _copy(source: Array, length: int, target: Array) -> None:
    for word in range(1, length + 1):
        for j in range(0, length + 1, LANES):
            store(target, (word, j), load(source, (word, j)))


@helper
def _eliminate(final: Array, length: int, single_root: bool, onward: Array, pivots: Array) -> float:
    """The sum over trees, or 0 if underflow may have changed it.

    Fills `onward` with each word's arcs over its pivot.
    """
    product, zero = 1.0, splat(final, 0.0)
    for word in range(length, 0, -1):
        sums = zero
        for j in range(_first_counted(word, single_root), word, LANES):
            sums = sums + simd.load_first(final, (word, j), word - j, zero)
        pivots[word] = simd.total(sums)
        product *= pivots[word]
        if not product >= SAFE:
            return 0.0
        scale = splat(final, 1 / pivots[word])
        for j in range(0, word, LANES):
            shares = simd.load_first(final, (word, j), word - j, zero) * scale
            store(onward, (word, j), shares)
            for dependent in range(1, word):
                at, arc = (dependent, j), splat(final, final[dependent, word])
                store(final, at, multiply_add(arc, shares, load(final, at)))
    return product


@helper
def _restore(
    final: Array, length: int, single_root: bool, onward: Array, pivots: Array, slopes: Array
) -> None:
    """Fill `slopes` with the derivative of the log partition in each arc's weight."""
    zero = splat(final, 0.0)
    for word in range(1, length + 1):
        for j in range(0, length + 1, LANES):
            store(slopes, (word, j), zero)
        for j in range(0, word, LANES):
            sums = zero
            for dependent in range(1, word):
                arc = splat(final, final[dependent, word])
                sums = multiply_add(arc, load(slopes, (dependent, j)), sums)
            store(slopes, (word, j), sums)
        passed = 0.0
        for dependent in range(1, word):
            sums = zero
            for j in range(0, word, LANES):
                sums = multiply_add(load(slopes, (dependent, j)), load(onward, (word, j)), sums)
            slopes[dependent, word] = simd.total(sums)
            passed += slopes[dependent, word] * final[dependent, word]
        lowest, scale = _first_counted(word, single_root), 1 / pivots[word]
        for head in range(word):
            slopes[word, head] = (slopes[word, head] + (head >= lowest) * (1 - passed)) * scale


@helper
def _log_add(a: float, b: float) -> float:
    high, low = max(a, b), min(a, b)
    return high + log1p(exp(low - high)) if low > high - 40 else high


@helper
def _share(part: float, whole: float) -> float:
    return exp(part - whole) if part > -inf else 0.0


@helper
def _log_pivot(final: Array, word: int, single_root: bool) -> float:
    pivot = -inf
    for head in range(_first_counted(word, single_root), word):
        pivot = _log_add(pivot, final[word, head])
    return pivot


@helper
def _swap_with_first(matrix: Array, length: int, word: int) -> None:
    for j in range(length + 1):
        matrix[1, j], matrix[word, j] = matrix[word, j], matrix[1, j]
    for i in range(1, length + 1):
        matrix[i, 1], matrix[i, word] = matrix[i, word], matrix[i, 1]


@helper
def _eliminate_logs(
    final: Array, length: int, single_root: bool, pivots: Array, swapped: Array
) -> float:
    """The log partition. `swapped` marks the words that changed places with word 1 in their turn.

    A word with no head left but the single root has to go last, and so does one whose other heads
    are so weak that its pivot would take the digits of the root's arcs.
    """
    total = 0.0
    for word in range(length, 0, -1):
        best_of_first = -inf
        for head in range(2, word + 1):
            best_of_first = max(best_of_first, final[1, head])
        swapped[word] = single_root and _log_pivot(final, word, single_root) < best_of_first
        if swapped[word]:
            _swap_with_first(final, length, word)
        pivot = pivots[word] = _log_pivot(final, word, single_root)
        if pivot == -inf:
            return -inf
        total += pivot
        for dependent in range(1, word):
            for head in range(word):
                passed = final[dependent, word] + (final[word, head] - pivot)
                final[dependent, head] = _log_add(final[dependent, head], passed)
    return total


@helper
def _restore_logs(final: Array, length: int, single_root: bool, pivots: Array, mass: Array) -> None:
    """Fill `mass` with the marginals of the final arcs."""
    for word in range(1, length + 1):
        for head in range(length + 1):
            mass[word, head] = 0.0
        pivot, total = pivots[word], 0.0
        for dependent in range(1, word):
            for head in range(word):
                if head != dependent:
                    passed = final[dependent, word] + (final[word, head] - pivot)
                    flow = mass[dependent, head] * _share(passed, final[dependent, head])
                    mass[dependent, word] += flow
                    mass[word, head] += flow
            total += mass[dependent, word]
        for head in range(_first_counted(word, single_root), word):
            mass[word, head] += (1 - total) * _share(final[word, head], pivot)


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
    space, pivots = simd.aligned(5, size, simd.padded(size, values)), np.empty(size)
    table, weights, final, onward, back = space[0], space[1], space[2], space[3], space[4]
    swapped = np.empty(size, np.bool_)
    for row in range(first, last):
        length = lengths[row]
        values[row] = fill_table_against(arcs[row], length, truths, row, table)
        if values[row] > -inf:
            values[row] += normalise(table, length, weights)
        if not values[row] > -inf:
            continue
        _copy(weights, length, final)
        product = _eliminate(final, length, single_root, onward, pivots)
        if product > 0:
            values[row] += log(product)
            if len(marginals):
                _restore(final, length, single_root, onward, pivots, back)
                for word in range(1, length + 1):
                    for head in range(length + 1):
                        marginals[row, word, head] = max(back[word, head] * weights[word, head], 0)
            continue
        _copy(table, length, final)
        total = _eliminate_logs(final, length, single_root, pivots, swapped)
        values[row] += total
        if len(marginals) and total > -inf:
            _restore_logs(final, length, single_root, pivots, back)
            for word in range(2, length + 1):
                if swapped[word]:
                    _swap_with_first(final, length, word)
                    _swap_with_first(back, length, word)
            for word in range(1, length + 1):
                for head in range(length + 1):
                    share = _share(table[word, head], final[word, head])
                    marginals[row, word, head] = max(back[word, head] * share, 0)
