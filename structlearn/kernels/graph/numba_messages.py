"""Sequential tree-reweighted message passing, with local improvement of its output.

See Kolmogorov (2006), "Convergent tree-reweighted message passing for energy minimization". A pass
visits the nodes in order. Each hands equal shares of its belief to the edges that lead onwards, and
sends their maxima along them, less the largest. So no edge is left with a score above what was
taken off. Those amounts and the best of what the nodes keep add up to a bound on every output,
whatever the messages were before. An edge stores only its latest message.

An output is improved a node at a time (iterated conditional modes; Besag, 1986), and the best one
by expansion moves (Boykov, Veksler and Zabih, 2001).
"""

from math import inf
from typing import NamedTuple

import numpy as np

from structlearn.kernels.graph.numba_cut import cut_rows
from structlearn.kernels.graph.numba_order import incidence
from structlearn.kernels.runtime.compiled import (
    Array,
    allocating_helper,
    helper,
    kernel,
    small_helper,
)

# Every few sweeps the messages are rounded to an output. The search ends if the gap to the best
# output is closed, or if those sweeps have narrowed it by less than this share.
_SWEEPS_PER_OUTPUT, _LEAST_PROGRESS, _CLOSED = 4, 0.003, 1e-9
_MOST_IMPROVEMENTS, _MOST_EXPANSIONS = 20, 3  # each over all nodes and labels


class _Graph(NamedTuple):
    """One row. The *slots* 2e and 2e + 1 are the first and the second end of edge e."""

    unary: Array  # (N, K)
    different: Array  # (2G, K, K): each table as either end sees it, with -inf on the diagonal
    same: Array  # (G, K): the diagonals
    is_potts: Array  # (G,) whether all other entries are equal
    potts: Array  # (E,)
    starts: Array  # (N + 1,) where each node's entries lie in the next three
    slots: Array
    neighbours: Array
    tables: Array  # which of `different`
    messages: Array  # (E, K)
    scratch: Array  # (2, K)


@small_helper
def _send(g: _Graph, place: int, share: float) -> float:
    """Replace the message at a node's `place`, from its belief. Returns what was taken off it."""
    edge, table, size = g.slots[place] >> 1, g.tables[place], g.unary.shape[1]
    message, own, top, second = g.messages[edge], g.scratch[1], -inf, -inf
    for label in range(size):
        own[label] = share * g.scratch[0, label] - message[label]
        top, second = max(top, own[label]), max(second, min(top, own[label]))
    if g.is_potts[table >> 1]:
        for label in range(size):
            message[label] = (second if own[label] == top else top) + g.different[table, 0, -1]
    else:
        for label in range(size):
            message[label] = -inf
        for source in range(size):
            scores, offered = g.different[table, source], own[source]
            for label in range(size):
                message[label] = max(message[label], offered + scores[label])
    top = -inf
    for label in range(size):
        message[label] = max(message[label], own[label] + g.same[table >> 1, label] + g.potts[edge])
        top = max(top, message[label])
    for label in range(size):
        message[label] -= top
    return top


@helper
def _pass(g: _Graph, direction: int) -> float:
    """Send every message towards the later nodes, or for -1 the earlier. Returns a bound."""
    (count, size), belief, bound = g.unary.shape, g.scratch[0], 0.0
    for step in range(count):
        node, onwards, top = step if direction > 0 else count - 1 - step, 0, -inf
        begin, end = g.starts[node], g.starts[node + 1]
        for label in range(size):
            belief[label] = g.unary[node, label]
        for place in range(begin, end):
            onwards += (g.neighbours[place] - node) * direction > 0
            message = g.messages[g.slots[place] >> 1]
            for label in range(size):
                belief[label] += message[label]
        shares = max(onwards, end - begin - onwards, 1)
        for place in range(begin, end):
            if (g.neighbours[place] - node) * direction > 0:
                bound += _send(g, place, 1 / shares)
        for label in range(size):
            top = max(top, belief[label])
        bound += top * (shares - onwards) / shares
    return bound


@small_helper
def _edge_score(g: _Graph, place: int, own: int, other: int) -> float:
    if own == other:
        return float(g.same[g.tables[place] >> 1, own] + g.potts[g.slots[place] >> 1])
    return float(g.different[g.tables[place] ^ 1, other, own])


@helper
def _relabel(g: _Graph, labels: Array, rounding: bool) -> bool:
    """Give each node in turn its best label, given its neighbours'. Returns whether any changed.

    In `rounding`, the later neighbours have no label yet, and their messages stand in.
    """
    scores, changed = g.scratch[0], False
    for node in range(len(labels)):
        for label in range(len(scores)):
            scores[label] = g.unary[node, label]
        for place in range(g.starts[node], g.starts[node + 1]):
            other = g.neighbours[place]
            if rounding and other > node:
                for label in range(len(scores)):
                    scores[label] += g.messages[g.slots[place] >> 1, label]
            else:
                for label in range(len(scores)):
                    scores[label] += _edge_score(g, place, label, labels[other])
        for label in range(len(scores)):
            if scores[label] > scores[labels[node]]:
                labels[node], changed = label, True
    return changed


@helper
def _round(g: _Graph, labels: Array) -> None:
    """Turn the messages of a backward pass into `labels`, and improve those."""
    _relabel(g, labels, True)
    for _ in range(_MOST_IMPROVEMENTS):
        if not _relabel(g, labels, False):
            break


@helper
def _keep_better(g: _Graph, labels: Array, kept: Array, best: float) -> float:
    """Copy `labels` to `kept` if they score above `best`. Returns the higher score."""
    total = 0.0
    for node in range(len(labels)):
        total += g.unary[node, labels[node]]
        for place in range(g.starts[node], g.starts[node + 1]):
            if g.neighbours[place] < node:
                total += _edge_score(g, place, labels[node], labels[g.neighbours[place]])
    for node in range(len(labels) if total > best else 0):
        kept[node] = labels[node]
    return max(total, best)


@allocating_helper
def _expand(g: _Graph, ends: Array, labels: Array, label: int) -> Array:
    """The best output in which each node keeps its label or takes `label`, by a minimum cut.

    An edge that repels is made to attract by a penalty where only its first end changes.
    """
    unary, tables = np.empty((1, len(labels), 2)), np.empty((1, len(g.potts), 2, 2))
    for node in range(len(labels)):
        unary[0, node, 0], unary[0, node, 1] = g.unary[node, labels[node]], g.unary[node, label]
        for place in range(g.starts[node], g.starts[node + 1]):
            if g.slots[place] & 1 == 0:
                table, other = tables[0, g.slots[place] >> 1], labels[g.neighbours[place]]
                for pair in range(4):
                    first, second = (
                        label if pair >> 1 else labels[node],
                        label if pair & 1 else other,
                    )
                    table[pair >> 1, pair & 1] = _edge_score(g, place, first, second)
                table[1, 0] = min(table[1, 0], table[0, 0] + table[1, 1] - table[0, 1])
    moved, potts = np.zeros((1, len(labels)), np.int64), np.zeros((1, len(g.potts)))
    one = len(moved)  # a constant would have the cut compiled once more
    cut_rows(one - 1, one, unary, tables, potts, ends, one, moved, g.scratch[0])
    found: Array = moved[0]
    for node in range(len(labels)):
        found[node] = label if found[node] else labels[node]
    return found


@allocating_helper
def _prepare(
    unary: Array, tables: Array, is_potts: Array, potts: Array, ends: Array, run: int
) -> _Graph:
    (starts, slots), size = incidence(ends, len(unary)), unary.shape[1]
    neighbours, seen_as = np.empty_like(slots), np.empty_like(slots)
    for place, slot in enumerate(slots):
        neighbours[place] = ends[slot >> 1, 1 - (slot & 1)]
        seen_as[place] = 2 * ((slot >> 1) // run) + (slot & 1)
    different, same = np.empty((2 * len(tables), size, size)), np.empty((len(tables), size))
    for table in range(len(tables)):
        for i in range(size):
            same[table, i] = tables[table, i, i]
            for j in range(size):
                score = -inf if i == j else tables[table, i, j]
                different[2 * table, i, j] = different[2 * table + 1, j, i] = score
    room = np.zeros((len(ends), size)), np.empty((2, size))
    return _Graph(
        unary, different, same, is_potts, potts, starts, slots, neighbours, seen_as, *room
    )


@kernel
def message_rows(
    first: int,
    last: int,
    unary: Array,
    tables: Array,
    is_potts: Array,
    potts: Array,
    ends: Array,
    run: int,
    sweeps: int,
    labels: Array,
    bounds: Array,
) -> None:
    """Write each row's best `labels` and its bound, for scores from `relaxation.soften`."""
    for row in range(first, last):
        own, size = ends[row % len(ends) :], unary.shape[2]
        g = _prepare(unary[row], tables[row], is_potts[row], potts[row], own[0], run)
        trial, best, gap = np.zeros(unary.shape[1], np.int64), -inf, inf
        for sweep in range(sweeps):
            _pass(g, 1)
            bounds[row] = _pass(g, -1)
            if sweep % _SWEEPS_PER_OUTPUT and sweep < sweeps - 1:
                continue
            _round(g, trial)
            best = _keep_better(g, trial, labels[row], best)
            before, gap = gap, bounds[row] - best
            if gap <= _CLOSED or gap > (1 - _LEAST_PROGRESS) * before:
                break
        failures = 0
        for turn in range(_MOST_EXPANSIONS * size):
            if bounds[row] - best <= _CLOSED or failures == size:
                break
            moved, before = _expand(g, own, labels[row], turn % size), best
            best = _keep_better(g, moved, labels[row], best)
            failures = failures + 1 if best == before else 1
