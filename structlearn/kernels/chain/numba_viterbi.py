"""Compiled Viterbi (1967), in the dtype of the scores."""

from math import inf, isnan, nan

import numpy as np

from structlearn.kernels.chain.numba_lattice import (
    fill_lattice,
    fill_reverse,
    fill_table,
    find_positions,
    first_best,
    row_max,
)
from structlearn.kernels.runtime import simd
from structlearn.kernels.runtime.compiled import Array, helper, kernel, small_helper
from structlearn.kernels.runtime.simd import lane_count, load, splat, store
from structlearn.padding import PAD

# Path scores are moved back to 0 this often, so that float32 keeps its digits in a long chain.
_RECENTRE_EVERY = 8
# A larger fall between two such moves has taken digits: all paths met a penalty that centring left.
_STEEPEST_FALL = -1024.0


@small_helper
def add_costs(row: Array, num_labels: int, truth: int, costs: Array, scale: float) -> None:
    """Add each label's cost to a lattice row. `costs` is (K, K), or empty for Hamming."""
    if len(costs) == 0:
        row[truth] -= scale  # the same search as with `scale` added to every other label
        return
    for j in range(num_labels):
        row[j] += scale * costs[truth, j]


@small_helper
def _advance(lattice: Array, t: int, table: Array, arriving: Array) -> float:
    """Turn row t from emissions into the best scores of the paths to it, less what it returns."""
    simd.max_product(lattice[t - 1], table, arriving)
    shift = row_max(lattice[t - 1]) if t % _RECENTRE_EVERY == 0 else 0.0
    centre = splat(lattice, shift if shift > -inf else 0.0)
    for j in range(0, len(arriving), lane_count(lattice)):
        store(lattice, (t, j), load(lattice, (t, j)) + (load(arriving, j) - centre))
    return shift


@helper
def max_forward(
    lattice: Array,
    transitions: Array,
    shared: bool,
    positions: Array,
    table: Array,
    arriving: Array,
) -> float:
    """Overwrite `lattice` with the best score of a path to each label, up to a shift of each row.

    Unless `shared`, `transitions` (T-1, K, K) pass through `table` in turn. `arriving` (P,) is
    scratch space. Returns the steepest fall of the best score, or NaN for bad transitions.
    """
    fall = 0.0
    for t in range(1, len(lattice)):
        if not shared and isnan(fill_table(transitions[positions[t] - 1], table)):
            return nan
        fall = min(fall, _advance(lattice, t, table, arriving))
    return min(fall, row_max(lattice[len(lattice) - 1]))


@helper
def best_path(lattice: Array, table: Array, arriving: Array, path: Array) -> bool:
    """Search `lattice` (n, P), overwriting it, and fill `path` (n,). False if there is no path.

    This is for a `table` that changes with every row, and so is not worth transposing.
    """
    for t in range(1, len(lattice)):
        _advance(lattice, t, table, arriving)
    label = path[len(lattice) - 1] = first_best(lattice[len(lattice) - 1])
    for t in range(len(lattice) - 2 if label >= 0 else -1, -1, -1):
        best, choice = lattice[t, 0] + table[0, label], 0
        for i in range(1, len(table)):
            score = lattice[t, i] + table[i, label]
            choice = i if score > best else choice
            best = score if score > best else best
        label = path[t] = choice
    return label >= 0


@helper
def _centred_column(transitions: Array, label: int, out: Array) -> None:
    shift = -inf
    for i in range(len(transitions)):
        shift = max(shift, transitions[i, label])
    for i in range(len(out)):
        out[i] = transitions[i, label] - shift if i < len(transitions) else -inf


@small_helper
def score_predecessors(
    forward: Array,
    label: int,
    reverse: Array,
    transitions: Array,
    slot: int,
    shared: bool,
    out: Array,
) -> None:
    """Fill `out` (P,) with `forward` (P,) plus the edges into `label`, up to a constant.

    The edges are in `reverse` if `shared`, and otherwise in `transitions[slot]`. Finding the way
    back like this costs K a step, where storing it on the way out costs K².
    """
    if not shared:
        _centred_column(transitions[slot], label, reverse[label])
    for j in range(0, len(out), lane_count(out)):
        store(out, j, load(forward, j) + load(reverse, (label, j)))


@kernel
def viterbi_rows(
    first: int,
    last: int,
    emissions: Array,
    transitions: Array,
    shared: bool,
    start: Array,
    end: Array,
    mask: Array,
    labels: Array,
    costs: Array,
    normalize: bool,
    paths: Array,
    steep: Array,
) -> None:
    """Fill rows `first` to `last` of `paths` (B, T), and mark in `steep` (B,) those for float64.

    Shared `transitions` come as (1, 1, K, K). Empty `labels` ask for the plain search.
    """
    _, size, num_labels = emissions.shape
    width = simd.padded(num_labels, emissions)
    space = simd.aligned(1, 2 * num_labels + 1 + size, width, emissions.dtype)[0]
    table, reverse = space[:num_labels], space[num_labels : 2 * num_labels]
    scratch, storage = space[2 * num_labels], space[2 * num_labels + 1 :]
    positions = np.empty(size, np.int64)
    table_is_sound = not shared or not isnan(fill_table(transitions[0, 0], table))
    if shared:
        fill_reverse(table, -inf, reverse)

    for row in range(first, last):
        for t in range(size):
            paths[row, t] = PAD
        length = find_positions(mask[row], positions)
        lattice, edges = storage[:length], transitions[0 if shared else row]
        if length == 0 or isnan(fill_lattice(emissions[row], positions, start, end, lattice)):
            continue
        sound = True
        for t in range(length if len(labels) else 0):
            truth = labels[row, positions[t]]
            sound &= 0 <= truth < num_labels
            if sound:
                add_costs(lattice[t], num_labels, truth, costs, 1 / length if normalize else 1.0)
        fall = max_forward(lattice, edges, shared, positions, table, scratch)
        sound &= not isnan(fall) and (table_is_sound or length == 1)
        steep[row] = sound and fall < _STEEPEST_FALL
        label = first_best(lattice[length - 1]) if sound else -1
        if label >= 0:
            for t in range(length - 1, 0, -1):
                paths[row, positions[t]] = label
                slot = positions[t] - 1
                score_predecessors(lattice[t - 1], label, reverse, edges, slot, shared, scratch)
                label = max(first_best(scratch), 0)
            paths[row, positions[0]] = label
