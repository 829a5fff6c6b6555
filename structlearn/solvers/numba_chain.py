"""The solvers' inner loops, compiled for `LinearChain`.

Only outputs are stored. A difference of two outputs' φ is written out from the features when it is
needed, which touches only the positions where they differ.
"""

from math import inf
from typing import NamedTuple

import numpy as np

from structlearn.errors import InputError
from structlearn.kernels.chain.numba_paths import label_cost
from structlearn.kernels.chain.numba_viterbi import add_costs, best_path
from structlearn.kernels.runtime import simd
from structlearn.kernels.runtime.compiled import Array, helper, inlined, kernel
from structlearn.solvers import numba_blocks as blocks
from structlearn.solvers.numba_blocks import Block, Entries, Planes

_LOOKAHEAD = 3  # positions


class Corpus(NamedTuple):
    """n checked examples with N positions in all. w is [weight, transitions, start, end], flat."""

    bounds: Array  # (n + 1,) each example's positions
    labels: Array  # (N,)
    starts: Array  # (N + 1,) each position's features
    columns: Array
    values: Array  # empty if all are 1
    num_features: int
    num_labels: int
    boundary: bool
    barriers: Array  # (K + 2, K), 0 or -inf: for the transitions, then the start and the end
    costs: Array  # (K, K), or empty for Hamming
    normalize: bool
    longest: int  # the most positions in one example
    most_nonzeros: int  # in one ψ


class Search(NamedTuple):
    """Scratch space for Viterbi."""

    emissions: Array
    lattice: Array
    table: Array
    arriving: Array


@kernel
def new_search(corpus: Corpus, w: Array) -> Search:
    """Scratch space for any example of the corpus."""
    width = simd.padded(corpus.num_labels, w)
    rows = np.empty((2, corpus.longest, width), w.dtype)
    table = np.empty((corpus.num_labels, width), w.dtype)
    return Search(rows[0], rows[1], table, np.empty(width, w.dtype))


@kernel
def new_planes(corpus: Corpus, w: Array) -> Planes:
    """Room for one vector, in slot 1. Slot 0 stays empty."""
    bounds, room = np.zeros((2, 2), np.int64), corpus.most_nonzeros
    return Planes(bounds[0], bounds[1], np.empty(room, np.uint32), np.empty(room, w.dtype))


@helper
def _load_transitions(corpus: Corpus, w: Array, table: Array) -> None:
    labels, padding = corpus.num_labels, simd.splat(w, -inf)
    for i in range(labels):
        row = (corpus.num_features + i) * labels
        for j in range(0, table.shape[1], simd.lane_count(w)):
            barrier = simd.load_first(corpus.barriers, (i, j), labels - j, padding)
            simd.store(table, (i, j), simd.load_first(w, row + j, labels - j, padding) + barrier)


@helper
def _prefetch_rows(corpus: Corpus, w: Array, first: int, last: int) -> None:
    """Ask for the weights of these positions' features, which lie all over memory."""
    labels = corpus.num_labels
    for entry in range(corpus.starts[first], corpus.starts[last]):
        simd.prefetch(w, corpus.columns[entry] * labels)
        simd.prefetch(w, corpus.columns[entry] * labels + labels - 1)


@helper
def _emit(corpus: Corpus, w: Array, position: int, out: Array) -> None:
    """Fill a padded row with the emissions at a position."""
    labels, zero = corpus.num_labels, simd.splat(w, 0.0)
    begin, end = corpus.starts[position], corpus.starts[position + 1]
    columns, values = corpus.columns[begin:end], corpus.values[begin:end]
    lanes = simd.lane_count(w)
    for j in range(0, len(out), 2 * lanes):  # two sums at a time hide the latency of each
        low = high = zero
        for entry in range(len(columns)):
            row = columns[entry] * labels + j
            value = simd.splat(w, values[entry] if len(values) else 1.0)
            low = simd.multiply_add(value, simd.load_first(w, row, labels - j, zero), low)
            rest = simd.load_first(w, row + lanes, labels - j - lanes, zero)
            high = simd.multiply_add(value, rest, high)
        simd.store(out, j, low)
        simd.store_first(out, j + lanes, len(out) - j - lanes, high)


@helper
def _decode(
    corpus: Corpus, w: Array, example: int, with_cost: bool, search: Search, path: Array
) -> None:
    """Fill `path` with the best labels, using the transitions already in `search.table`."""
    first, labels = corpus.bounds[example], corpus.num_labels
    length = corpus.bounds[example + 1] - first
    if length == 0:
        return
    lattice, scale = search.lattice[:length], 1 / length if corpus.normalize else 1.0
    _prefetch_rows(corpus, w, first, first + min(_LOOKAHEAD, length))
    for t in range(length):
        if t + _LOOKAHEAD < length:
            _prefetch_rows(corpus, w, first + t + _LOOKAHEAD, first + t + _LOOKAHEAD + 1)
        _emit(corpus, w, first + t, search.emissions[t])
        for j in range(0, lattice.shape[1], simd.lane_count(w)):
            scores = simd.load_first(search.emissions, (t, j), labels - j, simd.splat(w, -inf))
            simd.store(lattice, (t, j), scores)
        if with_cost:
            add_costs(lattice[t], labels, corpus.labels[first + t], corpus.costs, scale)
    for side, t in ((0, 0), (1, length - 1)):
        row = (corpus.num_features + labels + side) * labels
        for j in range(labels):
            lattice[t, j] += corpus.barriers[labels + side, j] + (
                w[row + j] if corpus.boundary else 0
            )
    if not best_path(lattice, search.table, search.arriving, path):
        raise InputError("the scores overflowed: scale the features down, or use float64")


@helper
def _put(planes: Planes, place: int, gaining: int, losing: int, value: float) -> int:
    planes.indices[place], planes.values[place] = gaining, value
    planes.indices[place + 1], planes.values[place + 1] = losing, -value
    return place + 2


@helper
def _put_features(
    corpus: Corpus, position: int, right: int, guess: int, planes: Planes, place: int
) -> int:
    """`_put` for each feature at a position, in a loop simple enough to be vectorised."""
    begin, end = corpus.starts[position], corpus.starts[position + 1]
    columns, weights = corpus.columns[begin:end], corpus.values[begin:end]
    indices, values = planes.indices[place:], planes.values[place:]
    for entry in range(len(columns)):
        row, value = columns[entry] * corpus.num_labels, weights[entry] if len(weights) else 1.0
        indices[2 * entry], values[2 * entry] = row + right, value
        indices[2 * entry + 1], values[2 * entry + 1] = row + guess, -value
    return place + 2 * len(columns)


@inlined
def _truth(corpus: Corpus, example: int) -> Array:
    return corpus.labels[corpus.bounds[example] : corpus.bounds[example + 1]]


@helper
def _write_difference(
    corpus: Corpus, example: int, plus: Array, minus: Array, planes: Planes
) -> None:
    """Write φ(x, plus) − φ(x, minus) into slot 1."""
    first, labels, place = corpus.bounds[example], corpus.num_labels, 0
    moves = corpus.num_features * labels
    for t in range(len(plus)):
        if t > 0 and (plus[t] != minus[t] or plus[t - 1] != minus[t - 1]):
            gaining, losing = plus[t - 1] * labels + plus[t], minus[t - 1] * labels + minus[t]
            place = _put(planes, place, moves + gaining, moves + losing, 1.0)
        if plus[t] == minus[t]:
            continue
        place = _put_features(corpus, first + t, plus[t], minus[t], planes, place)
        for side, position in ((0, 0), (1, len(plus) - 1)):
            if corpus.boundary and t == position:
                row = moves + (labels + side) * labels
                place = _put(planes, place, row + plus[t], row + minus[t], 1.0)
    planes.ends[1] = place


@helper
def _cost(corpus: Corpus, truth: Array, path: Array) -> float:
    cost = 0.0
    for t in range(len(truth)):
        cost += label_cost(corpus.costs, truth[t], path[t])
    return cost / len(truth) if corpus.normalize and len(truth) else cost


@helper
def _score_difference(
    corpus: Corpus, w: Array, emissions: Array, truth: Array, path: Array
) -> float:
    """F(path) − F(truth), from the `emissions` at the positions where they differ."""
    labels, lead = corpus.num_labels, 0.0
    moves = w[corpus.num_features * labels :]
    for t in range(len(truth)):
        if t > 0 and (truth[t] != path[t] or truth[t - 1] != path[t - 1]):
            lead += moves[path[t - 1] * labels + path[t]] - moves[truth[t - 1] * labels + truth[t]]
        if truth[t] != path[t]:
            lead += emissions[t, path[t]] - emissions[t, truth[t]]
    for side, t in ((0, 0), (1, len(truth) - 1)):
        if corpus.boundary and len(truth):
            lead += (
                moves[(labels + side) * labels + path[t]]
                - moves[(labels + side) * labels + truth[t]]
            )
    return lead


@inlined
def _path(entries: Entries, block: Block, slot: int, truth: Array) -> Array:
    entry = block.members[slot]
    return entries.outputs[entries.bounds[entry] : entries.bounds[entry + 1]] if slot else truth


@helper
def _measure(
    corpus: Corpus,
    w: Array,
    entries: Entries,
    example: int,
    block: Block,
    size: int,
    emissions: Array,
    stale: bool,
) -> float:
    """Fill the block's violations, and return the largest. If `stale`, redo emissions first."""
    truth, slack = _truth(corpus, example), 0.0
    for t in range(len(truth) if stale else 0):
        for slot in range(1, size):
            if entries.outputs[entries.bounds[block.members[slot]] + t] != truth[t]:
                _emit(corpus, w, corpus.bounds[example] + t, emissions[t])
                break
    for slot in range(1, size):
        lead = _score_difference(corpus, w, emissions, truth, _path(entries, block, slot, truth))
        block.violations[slot] = block.offsets[slot] + lead
        slack = max(slack, block.violations[slot])
    return slack


@helper
def _improve(
    corpus: Corpus,
    w: Array,
    entries: Entries,
    example: int,
    block: Block,
    size: int,
    emissions: Array,
    planes: Planes,
) -> float:
    """Take a few steps in a measured block. Returns its gap before them."""
    truth, first_gap = _truth(corpus, example), 0.0
    for step in range(min(size - 1, blocks.STEPS_PER_VISIT)):
        if step > 0:
            _measure(corpus, w, entries, example, block, size, emissions, True)
        gainer, loser, gap = blocks.choose_pair(block, size)
        first_gap = first_gap if step > 0 else gap
        if gap <= blocks.SHARE_OF_GAP_LEFT * first_gap:
            break
        plus, minus = _path(entries, block, loser, truth), _path(entries, block, gainer, truth)
        _write_difference(corpus, example, plus, minus, planes)
        blocks.move(w, entries, block, gainer, loser, blocks.difference(planes, 1, 0, block))
    return first_gap


@kernel
def search_rows(
    first: int,
    last: int,
    corpus: Corpus,
    w: Array,
    with_cost: bool,
    paths: Array,
    violations: Array,
) -> None:
    """Fill the best `paths` (N,) and their `violations` (n,) for examples `first` to `last`."""
    search, planes = new_search(corpus, w), new_planes(corpus, w)
    _load_transitions(corpus, w, search.table)
    for example in range(first, last):
        truth = _truth(corpus, example)
        path = paths[corpus.bounds[example] : corpus.bounds[example + 1]]
        _decode(corpus, w, example, with_cost, search, path)
        _write_difference(corpus, example, truth, path, planes)
        violations[example] = blocks.violation(w, planes, 1, with_cost * _cost(corpus, truth, path))


@kernel
def visit(
    corpus: Corpus, w: Array, entries: Entries, block: Block, examples: Array, task: int, out: Array
) -> Array:
    """Do a `task` of `blocks` for each example. All but the steps are exact to float64."""
    results = np.zeros(len(examples))
    planes = new_planes(corpus, w)
    emissions = new_search(corpus, w).emissions
    for place, example in enumerate(examples):
        size, truth = blocks.open_block(entries, example, block), _truth(corpus, example)
        if task == blocks.IMPROVE:
            _measure(corpus, w, entries, example, block, size, emissions, True)
            results[place] = _improve(corpus, w, entries, example, block, size, emissions, planes)
            continue
        for slot in range(1, size):
            _write_difference(corpus, example, truth, _path(entries, block, slot, truth), planes)
            if task == blocks.MEASURE:
                violation = blocks.violation(w, planes, 1, block.offsets[slot])
                results[place] = max(results[place], violation)
            else:
                blocks.add_to_sum(planes, 1, block.alphas[slot], task, out)
    return results


@kernel
def path_costs(corpus: Corpus, owners: Array, paths: Array) -> Array:
    """The cost of each of the joined `paths`, which belong to the examples `owners`."""
    costs, begin = np.empty(len(owners)), 0
    for place, example in enumerate(owners):
        truth = _truth(corpus, example)
        costs[place], begin = _cost(corpus, truth, paths[begin:]), begin + len(truth)
    return costs


@kernel
def frank_wolfe_pass(
    corpus: Corpus,
    w: Array,
    entries: Entries,
    block: Block,
    examples: Array,
    owners: Array,
    count: int,
) -> tuple[int, float]:
    """Search, add and step for each example. Returns the new count of entries, and the gap."""
    search, planes, gap = new_search(corpus, w), new_planes(corpus, w), 0.0
    for example in examples:
        truth = _truth(corpus, example)
        end = entries.bounds[count] + len(truth)
        path = entries.outputs[entries.bounds[count] : end]  # the next entry's, should it be kept
        _load_transitions(corpus, w, search.table)
        _decode(corpus, w, example, True, search, path)
        size = blocks.open_block(entries, example, block)
        slack = _measure(corpus, w, entries, example, block, size, search.emissions, False)
        cost = _cost(corpus, truth, path)
        block.violations[size] = cost + _score_difference(corpus, w, search.emissions, truth, path)
        if block.violations[size] > slack:
            block.members[size], block.offsets[size], block.alphas[size] = count, cost, 0.0
            entries.offsets[count], entries.alphas[count] = cost, 0.0
            entries.bounds[count + 1], owners[count] = end, example
            entries.links[count], entries.heads[example] = entries.heads[example], count
            size, count = size + 1, count + 1
        gap += _improve(corpus, w, entries, example, block, size, search.emissions, planes)
    return count, gap


@kernel
def perceptron_pass(
    corpus: Corpus, w: Array, lag: Array, examples: Array, sample_weight: Array, visits: int
) -> int:
    """Update `w` on each mistake, and `lag` as `Perceptron` describes. Returns their number."""
    search, planes = new_search(corpus, w), new_planes(corpus, w)
    path, mistakes, stale = np.empty(corpus.longest, np.int64), 0, True
    for visit_number, example in enumerate(examples, visits):
        if stale:
            _load_transitions(corpus, w, search.table)
        _decode(corpus, w, example, False, search, path)
        _write_difference(corpus, example, _truth(corpus, example), path, planes)
        stale = False
        for t in range(corpus.bounds[example + 1] - corpus.bounds[example]):
            stale |= path[t] != corpus.labels[corpus.bounds[example] + t]
        mistakes += stale
        for place in range(planes.ends[1]):
            change = sample_weight[example] * planes.values[place]
            w[planes.indices[place]] += change
            if len(lag):
                lag[planes.indices[place]] += visit_number * change
    return mistakes
