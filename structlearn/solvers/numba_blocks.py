"""Compiled steps on the dual of the structured SVM, one example's block at a time.

The dual is:  maximise Σ α·offset − ½‖Σ α ψ‖²,  with α ≥ 0 and each example's α summing to at most
its C. A step moves weight from one constraint of the example to another, with an exact line search:
the pairwise step of Osokin et al. (2016), "Minding the gaps for block Frank-Wolfe optimization of
structured SVMs".
"""

from typing import NamedTuple

import numpy as np

from structlearn.kernels.compiled import Array, helper, kernel

_STEPS_PER_VISIT = 5

MEASURE, IMPROVE = -1, -2
NO_SUM = np.empty(0)


class Entries(NamedTuple):
    """The working sets as linked lists. An entry is one output of one example; -1 ends a list."""

    heads: Array  # (n,) each example's newest entry
    caps: Array  # (n,) C times the sample weight
    links: Array  # (m,) the same example's next entry
    alphas: Array  # (m,)
    offsets: Array  # (m,) the violation at w = 0
    bounds: Array  # (m + 1,) where each output lies in `outputs`
    outputs: Array


class Planes(NamedTuple):
    """Sparse vectors ψ. An index may occur more than once in a vector, and its values add up."""

    begins: Array
    ends: Array
    indices: Array  # uint32, which spares each access a test for a negative index
    values: Array


class Block(NamedTuple):
    """Scratch space for one example. Slot 0 is the true output, whose ψ and offset are zero."""

    members: Array  # the entry in each slot
    alphas: Array
    offsets: Array
    violations: Array
    slots: Array  # a hash table, from an index of w to its place in the two arrays below
    indices: Array
    values: Array
    homes: Array  # the slot that each place took


@kernel
def new_block(size: int, nonzeros: int) -> Block:
    """Scratch space for `size` slots, any two of which have at most `nonzeros` values."""
    slots = 64
    while slots < 2 * nonzeros:
        slots *= 2
    indices, homes = np.empty(slots // 2, np.uint32), np.empty(slots // 2, np.uint32)
    floats = np.zeros((3, size))
    table, members = np.full(slots, -1, np.int32), np.empty(size, np.int64)
    return Block(
        members, floats[0], floats[1], floats[2], table, indices, np.empty(slots // 2), homes
    )


@helper
def violation(w: Array, planes: Planes, slot: int, offset: float) -> float:
    """offset − w·ψ, in float64."""
    indices = planes.indices[planes.begins[slot] : planes.ends[slot]]
    values = planes.values[planes.begins[slot] : planes.ends[slot]]
    even = odd = 0.0  # two sums, so that one addition need not wait for the last
    for pair in range(len(indices) // 2):
        even += np.float64(values[2 * pair]) * w[indices[2 * pair]]
        odd += np.float64(values[2 * pair + 1]) * w[indices[2 * pair + 1]]
    if len(indices) % 2:
        even += np.float64(values[-1]) * w[indices[-1]]
    return offset - (even + odd)


@helper
def open_block(entries: Entries, example: int, block: Block) -> int:
    """Fill the block's slots from an example's entries, and return how many there are."""
    size, entry, spare = 1, entries.heads[example], entries.caps[example]
    while entry >= 0:
        block.members[size], block.offsets[size] = entry, entries.offsets[entry]
        block.alphas[size] = entries.alphas[entry]
        spare -= entries.alphas[entry]
        size, entry = size + 1, entries.links[entry]
    block.alphas[0] = spare if spare > 1e-14 * entries.caps[example] else 0.0
    return size


@helper
def measure(w: Array, planes: Planes, block: Block, size: int) -> float:
    """Fill the block's violations, and return the largest: the example's slack ξ."""
    slack = 0.0
    for slot in range(1, size):
        block.violations[slot] = violation(w, planes, slot, block.offsets[slot])
        slack = max(slack, block.violations[slot])
    return slack


@helper
def _difference(planes: Planes, gainer: int, loser: int, block: Block) -> int:
    """Merge ψ[gainer] − ψ[loser] into the block's indices and values, and return their number."""
    nonzeros = (
        planes.ends[gainer] - planes.begins[gainer] + planes.ends[loser] - planes.begins[loser]
    )
    used, mask = 0, 63
    while mask + 1 < min(4 * nonzeros, len(block.slots)):  # no more than needed stays in cache
        mask = 2 * mask + 1
    for slot, sign in ((gainer, 1.0), (loser, -1.0)):
        for place in range(planes.begins[slot], planes.ends[slot]):
            index = np.int64(planes.indices[place])
            home = (index * 0x4F1BBCDCBFA53E0B >> 32) & mask
            while block.slots[home] >= 0 and block.indices[block.slots[home]] != index:
                home = (home + 1) & mask
            if block.slots[home] < 0:
                block.slots[home], block.homes[used] = used, home
                block.indices[used], block.values[used] = index, 0.0
                used += 1
            block.values[block.slots[home]] += sign * planes.values[place]
    for place in range(used):
        block.slots[block.homes[place]] = -1
    return used


@helper
def improve(w: Array, planes: Planes, entries: Entries, block: Block, size: int) -> float:
    """Take a few steps in a measured block. Returns its share of the duality gap before them."""
    alphas, violations, first_gap = block.alphas, block.violations, 0.0
    for step in range(min(size - 1, _STEPS_PER_VISIT)):
        if step > 0:
            measure(w, planes, block, size)
        gainer, loser, gap = 0, -1, 0.0
        for slot in range(size):
            if violations[slot] > violations[gainer]:
                gainer = slot
            if alphas[slot] > 0 and (loser < 0 or violations[slot] < violations[loser]):
                loser = slot
        for slot in range(size):
            gap += alphas[slot] * (violations[gainer] - violations[slot])
        first_gap = gap if step == 0 else first_gap
        if gap <= 0.2 * first_gap or gap <= 0:
            break
        used, curvature = _difference(planes, gainer, loser, block), 0.0
        for place in range(used):
            curvature += block.values[place] ** 2
        moved = min((violations[gainer] - violations[loser]) / curvature, alphas[loser])
        alphas[gainer] += moved
        alphas[loser] -= moved
        for place in range(used):
            w[block.indices[place]] += moved * block.values[place]
    for slot in range(1, size):
        entries.alphas[block.members[slot]] = alphas[slot]
    return first_gap


@helper
def work_on(
    w: Array, planes: Planes, entries: Entries, block: Block, size: int, task: int, out: Array
) -> float:
    """For the task `MEASURE` return an open block's slack; for `IMPROVE`, step and return its gap.

    Any other task is an index of w: the block's Σ α ψ from there on is added to `out`.
    """
    if task < 0:
        slack = measure(w, planes, block, size)
        return improve(w, planes, entries, block, size) if task == IMPROVE else slack
    for slot in range(1, size):
        for place in range(planes.begins[slot], planes.ends[slot]):
            index = planes.indices[place] - task
            if 0 <= index < len(out):
                out[index] += block.alphas[slot] * planes.values[place]
    return 0.0


@kernel
def link(owners: Array, first: int, heads: Array, links: Array) -> None:
    """Put the entries from `first` on, whose examples are `owners`, at the heads of their lists."""
    for entry, example in enumerate(owners, first):
        links[entry], heads[example] = heads[example], entry


@kernel
def largest_set(entries: Entries, examples: Array) -> int:
    """The most entries that one of `examples` has."""
    largest = 0
    for example in examples:
        size, entry = 0, entries.heads[example]
        while entry >= 0:
            size, entry = size + 1, entries.links[entry]
        largest = max(largest, size)
    return largest
