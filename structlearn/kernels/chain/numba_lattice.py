"""What the compiled chain searches share: padded copies of the scores, and products with them.

A *lattice* is (n, P): a row for each unmasked position, with the K labels padded to P, a whole
number of vectors. A *table* is (K, P) and holds transitions. Padding scores `-inf`.
"""

from collections.abc import Callable
from math import inf

from structlearn.kernels.runtime import simd
from structlearn.kernels.runtime.compiled import Array, helper, small_helper
from structlearn.kernels.runtime.simd import Lanes, lane_count, load, maximum, splat, store


@helper
def find_positions(mask: Array, positions: Array) -> int:
    """Write the unmasked indices of `mask` (T,) into `positions`, and return their number."""
    length = 0
    for t in range(len(mask)):
        positions[length] = t
        length += 1 if mask[t] else 0
    return length


@small_helper
def _copy_row(source: Array, target: Array, taint: Lanes) -> Lanes:
    """Copy (K,) into (P,). The result is `taint`, with a NaN if the row holds NaN or `+inf`."""
    zero, padding = splat(target, 0.0), splat(target, -inf)
    for j in range(0, len(target), lane_count(target)):
        scores = simd.load_first(source, j, len(source) - j, padding)
        store(target, j, scores)
        taint = taint + maximum(zero, scores) * zero
    return taint


@helper
def fill_table(transitions: Array, table: Array) -> bool:
    """Copy `transitions` (K, K) into `table`. False if they hold NaN or `+inf`."""
    taint = splat(table, 0.0)
    for i in range(len(transitions)):
        taint = _copy_row(transitions[i], table[i], taint)
    return bool(simd.total(taint) == 0)


@helper
def add_boundary(lattice: Array, start: Array, end: Array) -> bool:
    """Add `start` (K,) to the first row and `end` to the last. False on NaN or `+inf`."""
    sound = True
    for j in range(len(start)):
        lattice[0, j] += start[j]
        lattice[len(lattice) - 1, j] += end[j]
        sound &= (start[j] < inf) & (end[j] < inf)
    return sound


@helper
def fill_lattice(
    emissions: Array, positions: Array, start: Array, end: Array, lattice: Array
) -> bool:
    """Copy `emissions` (T, K) at `positions`, with the boundary. False on NaN or `+inf`."""
    taint = splat(lattice, 0.0)
    for t in range(len(lattice)):
        taint = _copy_row(emissions[positions[t]], lattice[t], taint)
    return add_boundary(lattice, start, end) and bool(simd.total(taint) == 0)


@small_helper
def row_max(row: Array) -> float:
    """The largest number in a padded row."""
    best = load(row, 0)
    for j in range(lane_count(row), len(row), lane_count(row)):
        best = maximum(best, load(row, j))
    largest: float = simd.largest(best)
    return largest


def _product(
    step: Callable[[Lanes, Lanes, Lanes], Lanes], identity: float
) -> Callable[[Array, Array, Array], None]:
    """A vector-matrix product in the semiring whose multiply-and-add is `step`."""

    @small_helper
    def product(vector: Array, matrix: Array, out: Array) -> None:
        # Up to four sums stay in registers, and hide the latency of each other's steps.
        # LLVM makes a copy of the inner loop for each number of them, without the tests.
        lanes = lane_count(matrix)
        for j in range(0, len(out), 4 * lanes):
            left = len(out) - j
            sum0 = sum1 = sum2 = sum3 = splat(matrix, identity)
            for i in range(len(matrix)):
                weight = splat(matrix, vector[i])
                sum0 = step(weight, load(matrix, (i, j)), sum0)
                if left > lanes:
                    sum1 = step(weight, load(matrix, (i, j + lanes)), sum1)
                    if left > 2 * lanes:
                        sum2 = step(weight, load(matrix, (i, j + 2 * lanes)), sum2)
                        if left > 3 * lanes:
                            sum3 = step(weight, load(matrix, (i, j + 3 * lanes)), sum3)
            store(out, j, sum0)
            if left > lanes:
                store(out, j + lanes, sum1)
            if left > 2 * lanes:
                store(out, j + 2 * lanes, sum2)
            if left > 3 * lanes:
                store(out, j + 3 * lanes, sum3)

    return product


@helper
def _add_max(a: Lanes, b: Lanes, best: Lanes) -> Lanes:
    return maximum(a + b, best)


max_product = _product(_add_max, -inf)
"""out[j] = max over i of vector[i] + matrix[i, j]"""
sum_product = _product(simd.multiply_add, 0.0)
"""out[j] = sum over i of vector[i] * matrix[i, j]"""
