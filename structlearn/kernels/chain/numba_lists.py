"""Several paths of each chain, compiled, in float64: the k best, and samples.

Both make one forward pass, and then walk back once for each path.
"""

from math import inf, isnan, nan
from typing import Any

import numpy as np

from structlearn.kernels.chain.numba_batch import Batch, find_positions, open_chains
from structlearn.kernels.chain.numba_forward_backward import (
    exponentiate,
    log_forward,
    scaled_forward,
)
from structlearn.kernels.chain.numba_lattice import (
    fill_lattice,
    fill_reverse,
    fill_table,
    first_with,
    row_max,
)
from structlearn.kernels.chain.numba_viterbi import fill_column, max_forward, score_predecessors
from structlearn.kernels.runtime import simd
from structlearn.kernels.runtime.compiled import Array, helper, kernel, small_helper
from structlearn.kernels.runtime.simd import load, store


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
def topk_rows(first: int, last: int, batch: Batch, like: Any, paths: Array, scores: Array) -> None:
    """Fill `paths` (k, B, T), which holds -100, and `scores` (B, k), which holds `-inf`.

    The scores count from each row's best. This is the tree-trellis search of Soong and Huang
    (1991): the next best path follows a better one from the end, turns off, and then goes back
    by the best way.
    """
    chains = open_chains(batch, like)
    emissions, transitions, shared, start, end = chains[:5]
    (_, size, num_labels), k = emissions.shape, len(paths)
    width = simd.padded(num_labels, scores)
    lattices, tables = simd.aligned(2, size + 1, width), simd.aligned(2, num_labels, width)
    arriving, choices, table, reverse = lattices[1], lattices[1, 0], tables[0], tables[1]
    positions, shifts, turns = np.empty(size, np.int64), np.empty(size), np.empty((k, 3), np.int64)
    if shared:
        shifts[:] = fill_table(transitions[0, 0], table)
        fill_reverse(table, -inf, reverse)

    for row in range(first, last):
        length, _ = find_positions(chains, row, positions)
        lattice, edges = lattices[0, :length], transitions[0 if shared else row]
        if length == 0:
            scores[row, 0] = 0.0
            continue
        sound = not isnan(fill_lattice(emissions[row], positions, start, end, lattice))
        sound &= not isnan(max_forward(lattice, edges, shared, positions, table, shifts, arriving))
        if not sound:
            scores[row, :] = nan
            continue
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
                if not shared:
                    fill_column(edges[positions[t] - 1], label, shifts[t], reverse[label])
                score_predecessors(lattice[t - 1], reverse[label], choices)
                label = first_with(choices, arriving[t, label])
                _offer(choices, label, score, rank, t - 1, scores[row], turns)
            paths[rank, row, positions[0]] = label


@small_helper
def _draw(weights: Array, num_labels: int, uniform: float) -> int:
    """The first label whose cumulative share of the padded `weights` exceeds `uniform`."""
    sums = load(weights, 0)
    for j in range(simd.lane_count(weights), len(weights), simd.lane_count(weights)):
        sums = sums + load(weights, j)
    left, drawn = uniform * simd.total(sums), 0
    for label in range(num_labels):  # without a branch to mispredict
        drawn = label if (left >= 0) & (weights[label] > 0) else drawn
        left -= weights[label]
    return drawn


@kernel
def sample_rows(
    first: int, last: int, batch: Batch, like: Any, uniforms: Array, paths: Array
) -> None:
    """Fill `paths` (n, B, T), which holds -100, by forward filtering and backward sampling."""
    chains = open_chains(batch, like)
    emissions, transitions, shared, start, end = chains[:5]
    _, size, num_labels = emissions.shape
    positions, shifts = np.empty(size, np.int64), np.empty(size)
    width = simd.padded(num_labels, shifts)
    lattices, tables = simd.aligned(3, size + 1, width), simd.aligned(4, num_labels, width)
    table, reverse, factors, reverse_factors = tables[0], tables[1], tables[2], tables[3]
    weights = lattices[0, size]
    if shared:
        shifts[:] = fill_table(transitions[0, 0], table)
        exponentiate(table.reshape(-1), 0.0, factors.reshape(-1))
        fill_reverse(table, -inf, reverse)
        fill_reverse(factors, 0.0, reverse_factors)

    for row in range(first, last):
        length, _ = find_positions(chains, row, positions)
        lattice, alpha, arriving = lattices[0, :length], lattices[1, :length], lattices[2, :length]
        if length == 0 or isnan(fill_lattice(emissions[row], positions, start, end, lattice)):
            continue
        edges, final = transitions[0 if shared else row], length - 1
        scaled = shared and not isnan(
            shifts[final] + scaled_forward(lattice, table, factors, alpha, arriving)
        )
        if not scaled:
            total = log_forward(lattice, edges, shared, positions, table, shifts, alpha, arriving)
            if not total > -inf:
                continue
            exponentiate(alpha[final], total, alpha[final])
        for i in range(len(paths)):
            t = positions[final]
            paths[i, row, t] = _draw(alpha[final], num_labels, uniforms[i, row, t])
        for step in range(final, 0, -1):
            t, before = positions[step], positions[step - 1]
            for i in range(len(paths)):  # the samples do not wait for each other
                label = paths[i, row, t]
                if scaled:
                    for j in range(0, width, simd.lane_count(weights)):
                        sent = load(alpha, (step - 1, j)) * load(reverse_factors, (label, j))
                        store(weights, j, sent)
                else:
                    if not shared:
                        fill_column(edges[t - 1], label, shifts[step], reverse[label])
                    score_predecessors(alpha[step - 1], reverse[label], weights)
                    exponentiate(weights, arriving[step, label], weights)
                paths[i, row, before] = _draw(weights, num_labels, uniforms[i, row, before])
