"""Several paths of each chain, compiled, in float64: the k best, and samples.

Both make one forward pass, and then walk back once for each path.
"""

from math import inf, isnan, nan

import numpy as np

from structlearn.kernels.chain.numba_forward_backward import log_forward
from structlearn.kernels.chain.numba_lattice import (
    fill_lattice,
    fill_reverse,
    fill_table,
    find_positions,
    first_best,
    row_max,
)
from structlearn.kernels.chain.numba_viterbi import (
    max_forward,
    score_predecessors,
)
from structlearn.kernels.runtime import simd
from structlearn.kernels.runtime.compiled import Array, helper, kernel
from structlearn.kernels.runtime.simd import load, splat, store


@helper
def _offer(
    choices: Array, taken: int, score: float, rank: int, t: int, scores: Array, turns: Array
) -> None:
    """Queue the paths that follow the path `rank`, of `score`, back to step t and turn off there.

    `choices` (P,) scores the labels at t, and `taken` is that path's. The queue is what follows
    `rank` in `scores` (k,), falling, and in `turns` (k, 3), which holds rank, step and label.
    """
    last = len(scores) - 1
    offset = score - row_max(choices)
    for label in range(len(choices)):
        offered = offset + choices[label]
        if offered > scores[last] and label != taken and rank < last:
            place = last
            while place > rank + 1 and scores[place - 1] < offered:
                scores[place] = scores[place - 1]
                for field in range(3):
                    turns[place, field] = turns[place - 1, field]
                place -= 1
            scores[place] = offered
            turns[place, 0], turns[place, 1], turns[place, 2] = rank, t, label


@kernel
def topk_rows(
    first: int,
    last: int,
    emissions: Array,
    transitions: Array,
    shared: bool,
    start: Array,
    end: Array,
    mask: Array,
    paths: Array,
    scores: Array,
) -> None:
    """Fill `paths` (k, B, T), which holds -100, and `scores` (B, k), which holds `-inf`.

    The scores count from each row's best. This is the tree-trellis search of Soong and Huang
    (1991): the next best path follows a better one from the end, turns off, and then goes back
    by the best way.
    """
    _, size, num_labels = emissions.shape
    width, k = simd.padded(num_labels, scores), len(paths)
    storage, tables = simd.aligned(1, size + 1, width)[0], simd.aligned(2, num_labels, width)
    choices, table, reverse = storage[size], tables[0], tables[1]
    positions, turns = np.empty(size, np.int64), np.empty((k, 3), np.int64)
    table_is_sound = not shared or not isnan(fill_table(transitions[0, 0], table))
    if shared:
        fill_reverse(table, -inf, reverse)

    for row in range(first, last):
        length = find_positions(mask[row], positions)
        lattice, edges = storage[:length], transitions[0 if shared else row]
        if length == 0:
            scores[row, 0] = 0.0
            continue
        sound = not isnan(fill_lattice(emissions[row], positions, start, end, lattice))
        sound &= not isnan(max_forward(lattice, edges, shared, positions, table, choices))
        sound &= table_is_sound or length == 1
        for rank in range(0 if sound else k):
            scores[row, rank] = nan
        if sound:
            _offer(lattice[length - 1], -1, 0.0, -1, length - 1, scores[row], turns)
        for rank in range(k):
            score = scores[row, rank]
            if not score > -inf:
                break
            parent, turn, label = turns[rank, 0], turns[rank, 1], turns[rank, 2]
            for t in range(turn + 1, length):
                paths[rank, row, positions[t]] = paths[parent, row, positions[t]]
            for t in range(turn, 0, -1):
                paths[rank, row, positions[t]] = label
                slot = positions[t] - 1
                score_predecessors(lattice[t - 1], label, reverse, edges, slot, shared, choices)
                label = max(first_best(choices), 0)
                _offer(choices, label, score, rank, t - 1, scores[row], turns)
            paths[rank, row, positions[0]] = label


@helper
def _draw(choices: Array, uniform: float, weights: Array) -> int:
    """The first label whose cumulative share of softmax(`choices`) exceeds `uniform`."""
    shift, sums = splat(weights, row_max(choices)), splat(weights, 0.0)
    for j in range(0, len(choices), simd.lane_count(weights)):
        terms = simd.exp(weights, load(choices, j) - shift)
        store(weights, j, terms)
        sums = sums + terms
    left, drawn = uniform * simd.total(sums), 0
    for label in range(len(weights)):  # without a branch to mispredict
        drawn = label if (left >= 0) & (weights[label] > 0) else drawn
        left -= weights[label]
    return drawn


@kernel
def sample_rows(
    first: int,
    last: int,
    emissions: Array,
    transitions: Array,
    shared: bool,
    start: Array,
    end: Array,
    mask: Array,
    uniforms: Array,
    paths: Array,
) -> None:
    """Fill `paths` (n, B, T), which holds -100, by forward filtering and backward sampling."""
    _, size, num_labels = emissions.shape
    positions, shifts = np.empty(size, np.int64), np.empty(size)
    width = simd.padded(num_labels, shifts)
    storage, tables = simd.aligned(3, size + 1, width), simd.aligned(2, num_labels, width)
    choices, weights, table, reverse = storage[0, size], storage[1, size], tables[0], tables[1]
    if shared:
        shifts[:] = fill_table(transitions[0, 0], table)
        fill_reverse(table, -inf, reverse)

    for row in range(first, last):
        length = find_positions(mask[row], positions)
        lattice, alpha, arriving = storage[0, :length], storage[1, :length], storage[2, :length]
        if length == 0 or isnan(fill_lattice(emissions[row], positions, start, end, lattice)):
            continue
        edges = transitions[0 if shared else row]
        total = log_forward(lattice, edges, shared, positions, table, shifts, alpha, arriving)
        for i in range(len(paths) if total > -inf else 0):
            label = _draw(alpha[length - 1], uniforms[i, row, positions[length - 1]], weights)
            for t in range(length - 1, 0, -1):
                paths[i, row, positions[t]] = label
                slot = positions[t] - 1
                score_predecessors(alpha[t - 1], label, reverse, edges, slot, shared, choices)
                label = _draw(choices, uniforms[i, row, positions[t - 1]], weights)
            paths[i, row, positions[0]] = label
