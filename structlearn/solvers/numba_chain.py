"""The solvers' inner loops, compiled for `LinearChain`.

Only outputs are stored. A constraint's ψ is written out again from the features whenever its
example is visited, which touches only the positions that the output gets wrong.
"""

from math import inf
from typing import NamedTuple

import numpy as np

from structlearn.errors import InputError
from structlearn.kernels import simd
from structlearn.kernels.chain.numba_paths import label_cost
from structlearn.kernels.chain.numba_viterbi import add_costs, best_path
from structlearn.kernels.compiled import Array, helper, kernel
from structlearn.solvers import numba_blocks as blocks
from structlearn.solvers.numba_blocks import Block, Entries, Planes

_LOOKAHEAD = 3  # positions


class Corpus(NamedTuple):
    """n checked examples with N positions in all. w is [weight, transitions, start, end], flat."""

    bounds: Array  # (n + 1,) each example's positions
    labels: Array  # (N,) int32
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

    lattice: Array
    table: Array
    arriving: Array


@kernel
def new_search(corpus: Corpus, w: Array) -> Search:
    """Scratch space for any example of the corpus."""
    width = simd.padded(corpus.num_labels, w)
    lattice = np.empty((corpus.longest, width), w.dtype)
    return Search(lattice, np.empty((corpus.num_labels, width), w.dtype), np.empty(width, w.dtype))


@kernel
def new_planes(corpus: Corpus, w: Array, size: int) -> Planes:
    """Room for the ψ of `size` slots. Pages that are never written take no memory."""
    room = size * corpus.most_nonzeros
    begins, ends = np.zeros(size, np.int64), np.zeros(size, np.int64)
    return Planes(begins, ends, np.empty(room, np.uint32), np.empty(room, w.dtype))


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
def _decode(
    corpus: Corpus, w: Array, example: int, with_cost: bool, search: Search, path: Array
) -> None:
    """Fill `path` with the best labels, using the transitions already in `search.table`."""
    first, labels = corpus.bounds[example], corpus.num_labels
    length = corpus.bounds[example + 1] - first
    if length == 0:
        return
    lattice, zero, padding = search.lattice[:length], simd.splat(w, 0.0), simd.splat(w, -inf)
    scale = 1 / length if corpus.normalize else 1.0
    _prefetch_rows(corpus, w, first, first + min(_LOOKAHEAD, length))
    for t in range(length):
        if t + _LOOKAHEAD < length:
            _prefetch_rows(corpus, w, first + t + _LOOKAHEAD, first + t + _LOOKAHEAD + 1)
        for j in range(0, lattice.shape[1], simd.lane_count(w)):
            scores = zero
            for entry in range(corpus.starts[first + t], corpus.starts[first + t + 1]):
                row = simd.load_first(w, corpus.columns[entry] * labels + j, labels - j, zero)
                value = corpus.values[entry] if len(corpus.values) else 1.0
                scores = simd.multiply_add(simd.splat(w, value), row, scores)
            simd.store(lattice, (t, j), padding)
            simd.store_first(lattice, (t, j), labels - j, scores)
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


@helper
def _write_plane(corpus: Corpus, example: int, path: Array, planes: Planes, slot: int) -> float:
    """Write ψ = φ(x, y*) − φ(x, path) after that of the slot before. Returns the path's cost."""
    first, labels = corpus.bounds[example], corpus.num_labels
    truth = corpus.labels[first : corpus.bounds[example + 1]]
    moves, last = corpus.num_features * labels, len(truth) - 1
    place, cost = planes.ends[slot - 1], 0.0
    planes.begins[slot] = place
    for t in range(len(truth)):
        right, guess = truth[t], path[t]
        if t > 0 and (right != guess or truth[t - 1] != path[t - 1]):
            gaining, losing = truth[t - 1] * labels + right, path[t - 1] * labels + guess
            place = _put(planes, place, moves + gaining, moves + losing, 1.0)
        if right == guess:
            continue
        cost += label_cost(corpus.costs, right, guess)
        place = _put_features(corpus, first + t, right, guess, planes, place)
        for side, position in ((0, 0), (1, last)):
            if corpus.boundary and t == position:
                row = moves + (labels + side) * labels
                place = _put(planes, place, row + right, row + guess, 1.0)
    planes.ends[slot] = place
    return cost / len(truth) if corpus.normalize and len(truth) else cost


@helper
def _open(corpus: Corpus, entries: Entries, example: int, planes: Planes, block: Block) -> int:
    """`blocks.open_block`, with each entry's ψ written out and its offset, the cost, noted."""
    size = blocks.open_block(entries, example, block)
    for slot in range(1, size):
        entry = block.members[slot]
        path = entries.outputs[entries.bounds[entry] : entries.bounds[entry + 1]]
        block.offsets[slot] = entries.offsets[entry] = _write_plane(
            corpus, example, path, planes, slot
        )
    return size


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
    search, planes = new_search(corpus, w), new_planes(corpus, w, 2)
    _load_transitions(corpus, w, search.table)
    for example in range(first, last):
        path = paths[corpus.bounds[example] : corpus.bounds[example + 1]]
        _decode(corpus, w, example, with_cost, search, path)
        cost = _write_plane(corpus, example, path, planes, 1)
        violations[example] = blocks.violation(w, planes, 1, cost if with_cost else 0.0)


@kernel
def visit(
    corpus: Corpus,
    w: Array,
    entries: Entries,
    planes: Planes,
    block: Block,
    examples: Array,
    task: int,
    out: Array,
) -> Array:
    """Do `task` in each example's block; see `blocks.work_on`."""
    results = np.zeros(len(examples))
    for place, example in enumerate(examples):
        size = _open(corpus, entries, example, planes, block)
        results[place] = blocks.work_on(w, planes, entries, block, size, task, out)
    return results


@kernel
def frank_wolfe_pass(
    corpus: Corpus,
    w: Array,
    entries: Entries,
    planes: Planes,
    block: Block,
    examples: Array,
    owners: Array,
    count: int,
) -> tuple[int, float]:
    """Search, add and step for each example. Returns the new count of entries, and the gap."""
    search, gap = new_search(corpus, w), 0.0
    for example in examples:
        begin = entries.bounds[count]
        end = begin + corpus.bounds[example + 1] - corpus.bounds[example]
        path = entries.outputs[begin:end]
        _load_transitions(corpus, w, search.table)
        _decode(corpus, w, example, True, search, path)
        size = _open(corpus, entries, example, planes, block)
        slack = blocks.measure(w, planes, block, size)
        cost = _write_plane(corpus, example, path, planes, size)
        block.violations[size] = blocks.violation(w, planes, size, cost)
        if block.violations[size] > slack:  # so the path is not in the working set yet
            block.members[size], block.offsets[size], block.alphas[size] = count, cost, 0.0
            owners[count], entries.offsets[count], entries.bounds[count + 1] = example, cost, end
            entries.links[count], entries.heads[example] = entries.heads[example], count
            size, count = size + 1, count + 1
        gap += blocks.improve(w, planes, entries, block, size)
    return count, gap


@kernel
def perceptron_pass(
    corpus: Corpus, w: Array, lag: Array, examples: Array, sample_weight: Array, visits: int
) -> int:
    """Update `w` on each mistake, and `lag` as `Perceptron` describes. Returns their number."""
    search, planes = new_search(corpus, w), new_planes(corpus, w, 2)
    path, mistakes, stale = np.empty(corpus.longest, np.int32), 0, True
    for visit_number, example in enumerate(examples, visits):
        if stale:
            _load_transitions(corpus, w, search.table)
        _decode(corpus, w, example, False, search, path)
        _write_plane(corpus, example, path, planes, 1)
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
