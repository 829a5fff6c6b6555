"""Compiled forward-backward, always in float64.

With shared transitions a row is first tried in scaled probabilities, which keeps exponentials out
of the K² loop. That attempt checks that underflow lost nothing, and gives up otherwise. Such rows,
and all rows with per-position transitions, are done in log space.

Both backward passes hand each label's marginal back to its predecessors, in proportion to what they
sent forward. So no β is stored, and nothing can overflow.
"""

from math import inf, isnan, log, nan

import numpy as np

from structlearn.kernels.chain.numba_lattice import (
    fill_lattice,
    fill_table,
    find_positions,
    max_product,
    row_max,
    sum_product,
)
from structlearn.kernels.runtime import simd
from structlearn.kernels.runtime.compiled import Array, helper, kernel, small_helper
from structlearn.kernels.runtime.simd import load, multiply_add, splat, store

_LANES = simd.VECTOR_BYTES // 8
# Underflow takes less than K · 1e-300 from a sum, so a sum above this is still exact.
_SAFE = 1e-250
# Transition counts are summed over tiles that stay in the first-level cache.
_TILE_POSITIONS, _TILE_LABELS = 64, 4 * _LANES


@small_helper
def _exponentiate(scores: Array, shift: float, out: Array) -> None:
    """out = exp(scores - shift) on padded rows; all zero if the shift is `-inf`."""
    offset = splat(out, shift if shift > -inf else 0.0)
    for j in range(0, len(out), _LANES):
        store(out, j, simd.exp(out, load(scores, j) - offset))


@helper
def _underflow_is_harmless(
    t: int, lattice: Array, table: Array, arriving: Array, num_labels: int
) -> bool:
    """Whether each label that received next to nothing at t is in truth forbidden there."""
    for j in range(num_labels):
        if arriving[t, j] < _SAFE and lattice[t, j] > -inf:
            for i in range(num_labels):
                reached = t == 1 or arriving[t - 1, i] >= _SAFE
                if reached and lattice[t - 1, i] + table[i, j] > -inf:
                    return False
    return True


@helper
def _scaled_forward(
    lattice: Array, table: Array, factors: Array, table_shift: float, alpha: Array, arriving: Array
) -> float:
    """The log partition, or NaN if underflow may have changed it.

    `factors` is exp(table - table_shift). Fills `alpha` (n, P), each row up to a scale, and
    `arriving[t]`, which is `alpha[t - 1] @ factors`.
    """
    length, width = lattice.shape
    num_labels = len(table)
    log_partition = 0.0
    for t in range(length):
        shift = row_max(lattice[t])
        _exponentiate(lattice[t], shift, alpha[t])
        log_partition += shift + (table_shift if t > 0 else 0.0)

    mass = product = alpha[0].sum()
    one, zero = splat(alpha, 1.0), splat(alpha, 0.0)
    for t in range(1, length):
        sum_product(alpha[t - 1], factors, arriving[t])
        scale, masses, least = splat(alpha, 1 / mass), zero, one
        for j in range(0, width, _LANES):
            received = load(arriving, (t, j))
            weights = received * scale * load(alpha, (t, j))
            store(alpha, (t, j), weights)
            masses = masses + weights
            allowed = simd.where_less(splat(alpha, -inf), load(lattice, (t, j)), received, one)
            least = simd.minimum(least, allowed)
        mass = simd.total(masses)
        if not mass >= _SAFE:
            return nan
        if simd.smallest(least) < _SAFE and not _underflow_is_harmless(
            t, lattice, table, arriving, num_labels
        ):
            return nan
        product *= mass
        if not 1e-50 < product < 1e50:
            log_partition, product = log_partition + log(product), 1.0
    return log_partition + log(product)


@helper
def _scaled_backward(
    factors: Array, reverse: Array, alpha: Array, arriving: Array, marginals: Array, counts: Array
) -> None:
    """Fill `marginals` (n, P), and add the expected transitions to `counts` (K, P).

    `reverse` is the transpose of `factors`. Overwrites `arriving`.
    """
    length, width = alpha.shape
    scale, floor = splat(alpha, 1 / alpha[length - 1].sum()), splat(alpha, _SAFE)
    for j in range(0, width, _LANES):
        store(marginals, (length - 1, j), scale)
    shares = arriving  # each label's marginal, per unit that it received
    for t in range(length - 1, -1, -1):
        for j in range(0, width, _LANES):
            worth, held = load(marginals, (t, j)), load(alpha, (t, j))
            store(marginals, (t, j), worth * held)
            if t > 0:
                gain = held / simd.maximum(load(arriving, (t, j)), floor)
                store(shares, (t, j), worth * gain)
        if t > 0:
            sum_product(shares[t], reverse, marginals[t - 1])  # so far, per unit of alpha

    # Position 0 has no predecessor, so its row is free to hold sums.
    for begin in range(1, length, _TILE_POSITIONS):
        for left in range(0, width, _TILE_LABELS):
            tile = shares[begin : begin + _TILE_POSITIONS, left : left + _TILE_LABELS]
            sums = shares[0, left : left + _TILE_LABELS]
            for i in range(len(factors)):
                sum_product(alpha[begin - 1 :, i], tile, sums)
                for j in range(0, len(sums), _LANES):
                    at = (i, left + j)
                    store(
                        counts, at, multiply_add(load(sums, j), load(factors, at), load(counts, at))
                    )


@helper
def _log_forward(
    alpha: Array, transitions: Array, shared: bool, positions: Array, table: Array, arriving: Array
) -> float:
    """The log partition, or NaN for bad transitions. Turns the lattice `alpha` into log α."""
    length, width = alpha.shape
    sums, lowest = arriving[0], splat(alpha, -np.finfo(np.float64).max)
    for t in range(1, length):
        if not shared and not fill_table(transitions[positions[t] - 1], table):
            return nan
        max_product(alpha[t - 1], table, arriving[t])
        for j in range(0, width, _LANES):
            shift, terms = simd.maximum(load(arriving, (t, j)), lowest), splat(alpha, 0.0)
            for i in range(len(table)):
                edge = splat(alpha, alpha[t - 1, i]) + load(table, (i, j))
                terms = terms + simd.exp(alpha, edge - shift)
            store(sums, j, terms)
        for j in range(len(table)):
            arriving[t, j] += log(sums[j])
            alpha[t, j] += arriving[t, j]
    shift = row_max(alpha[length - 1])
    _exponentiate(alpha[length - 1], shift, sums)
    return shift + log(sums.sum())


@helper
def _log_backward(
    alpha: Array,
    transitions: Array,
    shared: bool,
    positions: Array,
    table: Array,
    arriving: Array,
    log_partition: float,
    marginals: Array,
    counts: Array,
    edge_marginals: Array,
) -> None:
    """Fill `marginals` (n, P), and add to `counts` (K, P) or fill `edge_marginals` (T-1, K, K)."""
    length, width = alpha.shape
    num_labels, lowest = len(table), splat(alpha, -np.finfo(np.float64).max)
    _exponentiate(alpha[length - 1], log_partition, marginals[length - 1])
    for t in range(length - 1, 0, -1):
        slot = positions[t] - 1
        if not shared:
            fill_table(transitions[slot], table)
        for j in range(num_labels, width):
            marginals[t - 1, j] = 0.0
        for i in range(num_labels):
            sent, handed_back = splat(alpha, alpha[t - 1, i]), splat(alpha, 0.0)
            for j in range(0, width, _LANES):
                received = simd.maximum(load(arriving, (t, j)), lowest)
                share = simd.exp(alpha, sent + load(table, (i, j)) - received)
                pairs = share * load(marginals, (t, j))
                handed_back = handed_back + pairs
                if shared:
                    store(counts, (i, j), load(counts, (i, j)) + pairs)
                else:
                    simd.store_first(edge_marginals, (slot, i, j), num_labels - j, pairs)
            marginals[t - 1, i] = simd.total(handed_back)


@small_helper
def _unpad(source: Array, target: Array) -> None:
    for j in range(0, len(source), _LANES):
        simd.store_first(target, j, len(target) - j, load(source, j))


@helper
def _factorise(table: Array, factors: Array, reverse: Array) -> float:
    """Fill `factors` with exp(table - shift) and `reverse` with its transpose; return the shift."""
    shift = -inf
    for i in range(len(table)):
        shift = max(shift, row_max(table[i]))
    for i in range(len(table)):
        _exponentiate(table[i], shift, factors[i])
        for j in range(len(table)):
            reverse[j, i] = factors[i, j]
    return shift


@kernel
def forward_backward_rows(
    first: int,
    last: int,
    emissions: Array,
    transitions: Array,
    shared: bool,
    start: Array,
    end: Array,
    mask: Array,
    values: Array,
    gradients: tuple[Array, Array, Array, Array],
) -> None:
    """Fill rows `first` to `last` of `values` (B,), and of the zeroed `gradients` if not empty.

    Shared `transitions` come as (1, 1, K, K), and their gradient as (B, 1, K, K).
    """
    of_emissions, of_transitions, of_start, of_end = gradients
    _, size, num_labels = emissions.shape
    width = simd.padded(num_labels, values)
    lattices, tables = np.empty((3, size, width)), np.zeros((4, num_labels, width))
    table, factors, reverse, counts = tables[0], tables[1], tables[2], tables[3]
    positions = np.empty(size, np.int64)
    table_is_sound = not shared or fill_table(transitions[0, 0], table)
    table_shift = _factorise(table, factors, reverse) if shared and table_is_sound else 0.0

    for row in range(first, last):
        length = find_positions(mask[row], positions)
        values[row] = 0.0 if length == 0 else nan
        lattice, alpha, arriving = lattices[0, :length], lattices[1, :length], lattices[2, :length]
        if length == 0 or not fill_lattice(emissions[row], positions, start, end, lattice):
            continue
        if length > 1 and not table_is_sound:
            continue
        edges = transitions[0 if shared else row]
        if shared:
            values[row] = _scaled_forward(lattice, table, factors, table_shift, alpha, arriving)
        scaled = not isnan(values[row])
        if not scaled:
            values[row] = _log_forward(lattice, edges, shared, positions, table, arriving)
        if len(of_emissions) == 0 or not values[row] > -inf:
            continue

        marginals = lattice if scaled else alpha  # whichever the backward pass does not read
        if scaled:
            _scaled_backward(factors, reverse, alpha, arriving, marginals, counts)
        else:
            _log_backward(
                lattice,
                edges,
                shared,
                positions,
                table,
                arriving,
                values[row],
                marginals,
                counts,
                of_transitions[row],
            )
        for t in range(length):
            _unpad(marginals[t], of_emissions[row, positions[t]])
        _unpad(marginals[0], of_start[row])
        _unpad(marginals[length - 1], of_end[row])
        for i in range(num_labels if shared else 0):
            _unpad(counts[i], of_transitions[row, 0, i])
            for j in range(width):
                counts[i, j] = 0.0
