"""The compiled twin of `paths`: scores, costs and counts of given label paths.

`Gradients` are those of a value op, with shared transitions as (B, 1, K, K). They have no rows if
none is needed.
"""

from math import isfinite, isnan, nan

import numpy as np

from structlearn.kernels.chain.numba_lattice import find_positions
from structlearn.kernels.runtime.compiled import Array, helper, kernel

Gradients = tuple[Array, Array, Array, Array]


@helper
def label_cost(costs: Array, truth: int, guess: int) -> float:
    """The cost of one position. `costs` is (K, K), or empty for Hamming."""
    if len(costs) == 0:
        return 0.0 if truth == guess else 1.0
    return float(costs[truth, guess])


@helper
def is_path(labels: Array, positions: Array, num_labels: int) -> bool:
    """Whether `labels` (T,) are in range at all of `positions`."""
    sound = True
    for t in positions:
        sound &= (labels[t] >= 0) & (labels[t] < num_labels)
    return sound


@helper
def add_counts(
    labels: Array, positions: Array, shared: bool, sign: float, row: int, gradients: Gradients
) -> None:
    """Add `sign` to a row's gradients for each score that the path `labels` (T,) uses."""
    of_emissions, of_transitions, of_start, of_end = gradients
    of_start[row, labels[positions[0]]] += sign
    previous = -1
    for t in positions:
        of_emissions[row, t, labels[t]] += sign
        if previous >= 0:
            of_transitions[row, 0 if shared else t - 1, previous, labels[t]] += sign
        previous = labels[t]
    of_end[row, previous] += sign


@helper
def mark_bad(positions: Array, row: int, values: Array, of_emissions: Array) -> None:
    """Make a row NaN, with the gradients that `paths.results` describes."""
    values[row] = nan
    for t in positions[: len(positions) if len(of_emissions) else 0]:
        for j in range(of_emissions.shape[2]):
            of_emissions[row, t, j] = nan


@helper
def _score_difference(
    emissions: Array,
    transitions: Array,
    shared: bool,
    start: Array,
    end: Array,
    positions: Array,
    a: Array,
    b: Array,
) -> float:
    """F(a) − F(b) in one row, term by term, so that what the two share takes no digits."""
    before = positions[0]
    difference = np.float64(start[a[before]]) - start[b[before]]
    for t in positions:
        difference += np.float64(emissions[t, a[t]]) - emissions[t, b[t]]
        if t > before:
            table = transitions[0 if shared else t - 1]
            difference += np.float64(table[a[before], a[t]]) - table[b[before], b[t]]
        before = t
    return float(difference + (np.float64(end[a[before]]) - end[b[before]]))


@kernel
def margin_rows(
    emissions: Array,
    transitions: Array,
    shared: bool,
    start: Array,
    end: Array,
    mask: Array,
    labels: Array,
    best: Array,
    costs: Array,
    normalize: bool,
    with_cost: bool,
    values: Array,
    gradients: Gradients,
) -> None:
    """Fill `values` (B,) and the zeroed `gradients` with the margin of `best` over `labels`.

    A row whose value is NaN on entry is bad.
    """
    rows, size, num_labels = emissions.shape
    storage = np.empty(size, np.int64)
    for row in range(rows):
        positions = storage[: find_positions(mask[row], storage)]
        truth, guess, margin = labels[row], best[row], nan
        if len(positions) == 0:
            continue
        if is_path(truth, positions, num_labels) and guess[positions[0]] >= 0:
            edges = transitions[0 if shared else row]
            margin = _score_difference(
                emissions[row], edges, shared, start, end, positions, guess, truth
            )
            cost = 0.0
            for t in positions[: len(positions) if with_cost else 0]:
                cost += label_cost(costs, truth[t], guess[t])
            margin += cost / len(positions) if normalize else cost
        if isnan(values[row]) or not isfinite(margin):
            mark_bad(positions, row, values, gradients[0])
            continue
        values[row] = max(margin, 0.0)
        if len(gradients[0]):
            add_counts(guess, positions, shared, 1.0, row, gradients)
            add_counts(truth, positions, shared, -1.0, row, gradients)


@helper
def _weigh(gradient: Array, weights: Array, out: Array) -> None:
    """Fill `out` (B·N,) with the weighted rows of `gradient` (B·N,), or (N,) with their sum."""
    size = len(gradient) // len(weights)
    for row in range(len(weights)):
        source, weight = gradient[row * size : (row + 1) * size], weights[row]
        if row * size < len(out):
            target = out[row * size : (row + 1) * size]
            for j in range(size):
                target[j] = weight * source[j]
        else:
            for j in range(size):
                out[j] += weight * source[j]


@kernel
def weigh_rows(gradients: Gradients, upstream: Array, scale: float, out: Gradients) -> None:
    """See `reference.weigh`. `upstream` is (B,) or (1,), with B ≥ 1."""
    weights = np.empty(len(gradients[0]), upstream.dtype)
    for row in range(len(weights)):
        weights[row] = scale * upstream[row % len(upstream)]
    _weigh(gradients[0].reshape(-1), weights, out[0].reshape(-1))
    _weigh(gradients[1].reshape(-1), weights, out[1].reshape(-1))
    _weigh(gradients[2].reshape(-1), weights, out[2].reshape(-1))
    _weigh(gradients[3].reshape(-1), weights, out[3].reshape(-1))
