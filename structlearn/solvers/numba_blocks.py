"""Compiled steps on the dual of the structured SVM, one example's block at a time.

The dual is:  maximise Σ α·offset − ½‖Σ α ψ‖²,  with α ≥ 0 and each example's α summing to at most
its C. A step moves weight from one constraint of the example to another, with an exact line search:
the pairwise step of Osokin et al. (2016), "Minding the gaps for block Frank-Wolfe optimization of
structured SVMs".
"""

from typing import NamedTuple

import numpy as np

from structlearn.kernels.runtime.compiled import Array, helper, kernel

# Solving a block exactly is wasted while the others still move. So a visit ends after this many
# steps, or once the block's gap has fallen to this share.
STEPS_PER_VISIT, SHARE_OF_GAP_LEFT = 3, 0.2

# What a visit does in a block: return its slack ξ, or step and return its gap before the steps.
# Any other task is an index of w, from which the block's Σ α ψ is added to a sum.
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
def difference(planes: Planes, gainer: int, loser: int, block: Block) -> int:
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
def choose_pair(block: Block, size: int) -> tuple[int, int, float]:
    """The most violated slot, the least violated that has weight, and the block's duality gap."""
    alphas, violations = block.alphas, block.violations
    gainer, loser, gap = 0, -1, 0.0
    for slot in range(size):
        if violations[slot] > violations[gainer]:
            gainer = slot
        if alphas[slot] > 0 and (loser < 0 or violations[slot] < violations[loser]):
            loser = slot
    for slot in range(size):
        gap += alphas[slot] * (violations[gainer] - violations[slot])
    return gainer, loser, gap


@helper
def move(w: Array, entries: Entries, block: Block, gainer: int, loser: int, used: int) -> None:
    """Move the best amount of weight, along the `used` values that `difference` has merged."""
    curvature = 0.0
    for place in range(used):
        curvature += block.values[place] ** 2
    moved = min(
        (block.violations[gainer] - block.violations[loser]) / curvature, block.alphas[loser]
    )
    for slot, change in ((gainer, moved), (loser, -moved)):
        block.alphas[slot] += change
        if slot > 0:
            entries.alphas[block.members[slot]] = block.alphas[slot]
    for place in range(used):
        w[block.indices[place]] += moved * block.values[place]


@helper
def add_to_sum(planes: Planes, slot: int, alpha: float, begin: int, out: Array) -> None:
    """Add α ψ to `out`, which holds the part of w from index `begin`."""
    for place in range(planes.begins[slot], planes.ends[slot]):
        index = planes.indices[place] - begin
        if 0 <= index < len(out):
            out[index] += alpha * planes.values[place]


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
