"""Compiled Viterbi, in the dtype of the scores."""

from math import inf

import numpy as np

from structlearn.kernels.chain.numba_lattice import (
    fill_lattice,
    fill_table,
    find_positions,
    max_product,
    row_max,
)
from structlearn.kernels.runtime import simd
from structlearn.kernels.runtime.compiled import Array, helper, kernel, small_helper
from structlearn.kernels.runtime.simd import lane_count, load, splat, store
from structlearn.padding import PAD

# Path scores are moved back to 0 this often, so that float32 keeps its digits in a long chain.
_RECENTRE_EVERY = 8


@small_helper
def add_costs(row: Array, num_labels: int, truth: int, costs: Array, scale: float) -> None:
    """Add each label's cost to a lattice row. `costs` is (K, K), or empty for Hamming."""
    if len(costs) == 0:
        row[truth] -= scale  # the same search as with `scale` added to every other label
        return
    for j in range(num_labels):
        row[j] += scale * costs[truth, j]


@small_helper
def _advance(lattice: Array, t: int, table: Array, arriving: Array) -> None:
    """Turn row t from emissions into the best scores of the paths that end there."""
    max_product(lattice[t - 1], table, arriving)
    shift = row_max(arriving) if t % _RECENTRE_EVERY == 0 else 0.0
    centre = splat(lattice, shift if shift > -inf else 0.0)
    for j in range(0, len(arriving), lane_count(lattice)):
        store(lattice, (t, j), load(lattice, (t, j)) + (load(arriving, j) - centre))


@small_helper
def _best_predecessor(scores: Array, transitions: Array, label: int) -> int:
    """Finding this again on the way back costs K, where storing it on the way out costs K²."""
    best, choice = scores[0] + transitions[0, label], 0
    for i in range(1, len(transitions)):
        score = scores[i] + transitions[i, label]
        choice = i if score > best else choice
        best = score if score > best else best
    return choice


@helper
def _best_label(scores: Array) -> int:
    """The first label of highest score in a lattice row, or -1 if that is not finite."""
    best = row_max(scores)
    if -inf < best < inf:
        for label in range(len(scores)):
            if scores[label] == best:
                return label
    return -1


@helper
def best_path(lattice: Array, table: Array, arriving: Array, path: Array) -> bool:
    """Search `lattice` (n, P), overwriting it, and fill `path` (n,). False if there is no path.

    `arriving` (P,) is scratch space.
    """
    last = len(lattice) - 1
    for t in range(1, last + 1):
        _advance(lattice, t, table, arriving)
    label = path[last] = _best_label(lattice[last])
    if label < 0:
        return False
    for t in range(last - 1, -1, -1):
        label = path[t] = _best_predecessor(lattice[t], table, label)
    return True


@helper
def _best_path_per_position(
    lattice: Array, transitions: Array, positions: Array, table: Array, arriving: Array, path: Array
) -> bool:
    """`best_path` with `transitions` (T-1, K, K), which pass through `table` one at a time."""
    last = len(lattice) - 1
    for t in range(1, last + 1):
        if not fill_table(transitions[positions[t] - 1], table):
            return False
        _advance(lattice, t, table, arriving)
    label = path[last] = _best_label(lattice[last])
    if label < 0:
        return False
    for t in range(last - 1, -1, -1):
        label = path[t] = _best_predecessor(lattice[t], transitions[positions[t + 1] - 1], label)
    return True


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
) -> None:
    """Fill rows `first` to `last` of `paths` (B, T).

    Shared `transitions` come as (1, 1, K, K). Empty `labels` ask for the plain search.
    """
    _, size, num_labels = emissions.shape
    width = simd.padded(num_labels, emissions)
    storage = np.empty((size, width), emissions.dtype)
    table = np.empty((num_labels, width), emissions.dtype)
    arriving = np.empty(width, emissions.dtype)
    positions, path = np.empty(size, np.int64), np.empty(size, np.int64)
    table_is_sound = shared and fill_table(transitions[0, 0], table)

    for row in range(first, last):
        for t in range(size):
            paths[row, t] = PAD
        length = find_positions(mask[row], positions)
        lattice = storage[:length]
        if length == 0 or not fill_lattice(emissions[row], positions, start, end, lattice):
            continue
        found = True
        if len(labels):
            scale = 1 / length if normalize else 1.0
            for t in range(length):
                truth = labels[row, positions[t]]
                if 0 <= truth < num_labels:
                    add_costs(lattice[t], num_labels, truth, costs, scale)
                else:
                    found = False
        if shared:
            found &= (table_is_sound or length == 1) and best_path(lattice, table, arriving, path)
        else:
            edges = transitions[row]
            found &= _best_path_per_position(lattice, edges, positions, table, arriving, path)
        if found:
            for t in range(length):
                paths[row, positions[t]] = path[t]
