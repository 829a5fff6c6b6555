"""In which order to take a graph's nodes: one at a time to eliminate them, or by colour."""

from heapq import heapify, heappop, heappush
from typing import NamedTuple

import numpy as np

from structlearn.kernels.runtime.compiled import Array, allocating_helper, kernel


class Plan(NamedTuple):
    """How to eliminate N nodes. Factor e < E is an edge, and factor E + s the message of step s.

    A factor is a table over its members' labels, in row-major order. It belongs to the *bucket* of
    the member that goes first.
    """

    order: Array  # (N,) the node that each step eliminates
    bounds: Array  # (E + N + 1,) where each factor's members lie in the next
    members: Array
    buckets: Array  # (N,) each step's first factor
    links: Array  # (E + N,) the next factor of the same bucket, or -1
    work: int  # the entries of all steps' tables; -1 if there would be too many


@allocating_helper
def incidence(ends: Array, size: int) -> tuple[Array, Array]:
    """Node n is the end `slot % 2` of edge `slot // 2` for `slots[starts[n] : starts[n + 1]]`."""
    flat, starts = ends.reshape(-1), np.zeros(size + 2, np.int64)
    for node in flat:
        starts[node + 2] += node >= 0
    for node in range(size):
        starts[node + 2] += starts[node + 1]
    slots = np.empty(starts[-1], np.int64)
    for slot, node in enumerate(flat):
        if node >= 0:
            slots[starts[node + 1]] = slot
            starts[node + 1] += 1
    return starts[:-1], slots


@kernel
def colours(ends: Array, size: int) -> Array:
    """For each node of each graph (R, E, 2), the least number that no earlier neighbour has."""
    found = np.zeros((len(ends), size), np.int64)
    for row in range(len(ends)):
        (starts, slots), taken_near = incidence(ends[row], size), np.full(size + 1, -1)
        for node in range(size):
            for slot in slots[starts[node] : starts[node + 1]]:
                other = ends[row, slot // 2, 1 - slot % 2]
                if other < node:
                    taken_near[found[row, other]] = node
            while taken_near[found[row, node]] == node:
                found[row, node] += 1
    return found


@allocating_helper
def _join(a: int, b: int, pairs: set[int], lists: list[int], newest: Array, degrees: Array) -> None:
    """Make two nodes neighbours. `lists` holds a neighbour, and then where the one before it is."""
    key = min(a, b) * len(degrees) + max(a, b)
    if key not in pairs:
        pairs.add(key)
        for node, other in ((a, b), (b, a)):
            lists.append(other)
            lists.append(newest[node])
            newest[node] = len(lists) - 2
            degrees[node] += 1


@kernel
def plan(ends: Array, size: int, num_labels: int, spare: int, per_edge: int) -> Plan:
    """Eliminate a node of least degree each time, which is the best order for a forest.

    The tables may have `per_edge` entries for each edge, and `spare` more. No one table may take
    more than `spare` and one edge's share.
    """
    count, pairs, lists, members = len(ends), {-size}, [size], [size]  # unread firsts set the types
    newest, degrees, steps = np.full(size, -1), np.zeros(size, np.int64), np.full(size, -1)
    order, bounds = np.empty(size, np.int64), np.ones(count + size + 1, np.int64)
    work, most = 0, spare
    for edge in range(count):
        if ends[edge, 0] >= 0:
            _join(ends[edge, 0], ends[edge, 1], pairs, lists, newest, degrees)
            members.append(ends[edge, 0])
            members.append(ends[edge, 1])
            most += per_edge
        bounds[edge + 1] = len(members)
    heap = [degrees[node] * size + node for node in range(size)]
    heapify(heap)
    for step in range(size):
        degree, node = divmod(heappop(heap), size)
        while steps[node] >= 0 or degree != degrees[node]:
            degree, node = divmod(heappop(heap), size)
        entries = float(max(num_labels, 2)) ** (degree + 1) if degree else 0.0
        if entries > spare + per_edge or work + entries > most:
            return Plan(order, bounds, order, order, order, -1)
        order[step], steps[node], work = node, step, work + int(entries)
        begin, place = len(members), newest[node]
        while place >= 0:
            if steps[lists[place]] < 0:
                members.append(lists[place])
            place = lists[place + 1]
        bounds[count + step + 1] = len(members)
        for i in range(begin, len(members)):
            for j in range(i + 1, len(members)):
                _join(members[i], members[j], pairs, lists, newest, degrees)
            degrees[members[i]] -= 1
            heappush(heap, degrees[members[i]] * size + members[i])
    buckets, links = np.full(size, -1), np.full(count + size, -1)
    for factor in range(count + size):
        step = size
        for place in range(bounds[factor], bounds[factor + 1]):
            step = min(step, steps[members[place]])
        if step < size:
            links[factor], buckets[step] = buckets[step], factor
    return Plan(order, bounds, np.array(members), buckets, links, work)
