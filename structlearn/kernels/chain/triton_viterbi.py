"""Viterbi in Triton, with the costs and the way back in the same launch. Sums are float64.

A program searches one row, a step at a time. If shared transitions fit in one tile, they and the
best scores stay in registers. Otherwise tiles are read at each step, and the best scores take turns
in the two halves of `best` (2, K).
"""

import triton.language as tl

from structlearn.kernels.chain.triton_paths import (
    SPAN,
    find_positions,
    in_range,
    label_costs,
    stride_of_edges,
)
from structlearn.kernels.runtime.triton_tools import (
    INF,
    PAD,
    Block,
    Pointer,
    Scalar,
    helper,
    is_finite,
    kernel,
    load_scores,
)


@helper
def _screen(scores: Block) -> tuple[Block, Block]:
    """`scores` with `-inf` for NaN and `+inf`, which a maximum could lose, and 1 at those."""
    sound = scores < INF
    return tl.where(sound, scores, -INF), tl.where(sound, 0, 1)


@helper
def _nodes(
    scores: Block, t: Scalar, j: Block, num_labels: Scalar, rule: Block
) -> tuple[Block, Block]:
    """`_screen` of the `scores` of labels `j` at position `t`, with their costs added."""
    labels, costs, has_table, weight = rule
    truth = tl.load(labels + t, weight != 0, 0)
    known = in_range(truth, num_labels)
    used = j < tl.where(known, num_labels, 0)
    added = label_costs(costs, has_table, truth, j, used, num_labels)
    return _screen(tl.where(known, scores.to(tl.float64) + weight * added, INF))


@helper
def _advance_in_registers(
    emissions: Pointer,
    transitions: Pointer,
    rule: Block,
    positions: Pointer,
    best: Pointer,
    pointers: Pointer,
    length: Scalar,
    num_labels: Scalar,
    WIDTH: tl.constexpr,
) -> Scalar:
    """Take `best` from the first step to the last, and fill `pointers`. Nonzero if bad."""
    j = tl.arange(0, WIDTH)
    real = j < num_labels
    edges = transitions + j[:, None] * num_labels + j[None, :]
    table, flaws = _screen(load_scores(edges, real[:, None] & real[None, :]))
    bad = tl.max(flaws, 0)
    scores = load_scores(best + j, real)
    # Each load is issued a step before its use, so that no step waits for memory.
    t = tl.load(positions + 1).to(tl.int64)
    following = tl.load(positions + 2, length > 2, 0)
    emission = tl.load(emissions + t * num_labels + j, real, -INF)
    for step in range(1, length):
        next_t = following.to(tl.int64)
        next_emission = tl.load(emissions + next_t * num_labels + j, real, -INF)
        following = tl.load(positions + step + 2, step + 2 < length, 0)
        nodes, flawed = _nodes(emission, t, j, num_labels, rule)
        arriving, choice = tl.max(scores[:, None] + table, 0, return_indices=True)
        scores = arriving + nodes
        bad |= flawed
        tl.store(pointers + step * num_labels.to(tl.int64) + j, choice, real)
        t, emission = next_t, next_emission
    tl.debug_barrier()
    tl.store(best + (length - 1) % 2 * num_labels + j, scores, real)
    return tl.max(bad, 0)


@helper
def _advance_by_tiles(
    emissions: Pointer,
    transitions: Pointer,
    rule: Block,
    positions: Pointer,
    best: Pointer,
    pointers: Pointer,
    length: Scalar,
    num_labels: Scalar,
    edge_stride: Scalar,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> Scalar:
    """`_advance_in_registers` for any number of labels, and for transitions by position."""
    bad = tl.zeros((WIDTH,), tl.int32)
    for step in range(1, length):
        t = tl.load(positions + step).to(tl.int64)
        table = transitions + (t - 1) * edge_stride
        sent = best + (step - 1) % 2 * num_labels
        for left in range(0, num_labels, WIDTH):
            j = left + tl.arange(0, WIDTH)
            real = j < num_labels
            emission = tl.load(emissions + t * num_labels + j, real, -INF)
            arriving = tl.full((WIDTH,), -INF, tl.float64)
            choice = tl.zeros((WIDTH,), tl.int32)
            for top in range(0, num_labels, HEIGHT):
                i = (top + tl.arange(0, HEIGHT)[:, None]).to(tl.int64)
                present = (i < num_labels) & real[None, :]
                edges, flaws = _screen(tl.load(table + i * num_labels + j[None, :], present, -INF))
                scores = load_scores(sent + i, i < num_labels) + edges.to(tl.float64)
                highest, index = tl.max(scores, 0, return_indices=True)
                choice = tl.where(highest > arriving, top + index, choice)
                arriving = tl.maximum(arriving, highest)
                bad |= tl.max(flaws, 0)
            nodes, flawed = _nodes(emission, t, j, num_labels, rule)
            bad |= flawed
            tl.store(best + step % 2 * num_labels + j, arriving + nodes, real)
            tl.store(pointers + step * num_labels.to(tl.int64) + j, choice, real)
        tl.debug_barrier()
    return tl.max(bad, 0)


@helper
def _first_step(
    emissions: Pointer, start: Pointer, rule: Block, t: Scalar, best: Pointer, num_labels: Scalar
) -> Scalar:
    """Fill `best` (K,) for position `t`. Nonzero if bad."""
    bad = 0
    for left in range(0, num_labels, SPAN):
        j = left + tl.arange(0, SPAN)
        real = j < num_labels
        scores = load_scores(start + j, real) + load_scores(emissions + t * num_labels + j, real)
        nodes, flawed = _nodes(scores, t, j, num_labels, rule)
        tl.store(best + j, nodes, real)
        bad |= tl.max(flawed, 0)
    return bad


@helper
def _last_label(best: Pointer, end: Pointer, num_labels: Scalar) -> Scalar:
    """The label in which the best path ends, or -1 if its score is not finite or `end` is bad."""
    score = tl.full((), -INF, tl.float64)
    label, bad = 0, 0
    for left in range(0, num_labels, SPAN):
        j = left + tl.arange(0, SPAN)
        real = j < num_labels
        scores, flawed = _screen(load_scores(best + j, real) + load_scores(end + j, real))
        highest, index = tl.max(scores, 0, return_indices=True)
        label = tl.where(highest > score, left + index, label)
        score = tl.maximum(score, highest)
        bad |= tl.max(flawed, 0)
    return tl.where(is_finite(score) & (bad == 0), label, -1)


@kernel
def viterbi_rows(
    emissions: Pointer,
    transitions: Pointer,
    start: Pointer,
    end: Pointer,
    mask: Pointer,
    labels: Pointer,
    costs: Pointer,
    positions: Pointer,
    lengths: Pointer,
    best: Pointer,
    pointers: Pointer,
    paths: Pointer,
    size: Scalar,
    num_labels: Scalar,
    shared: Scalar,
    has_table: Scalar,
    normalize: Scalar,
    with_cost: Scalar,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    IN_REGISTERS: tl.constexpr,
) -> None:
    """A program per row fills `paths` (B, T), `positions` (B, T) and `lengths` (B,).

    `best` (B, 2, K) and `pointers` (B, T, K) are scratch space.
    """
    row = tl.program_id(0).to(tl.int64)
    edge_stride = stride_of_edges(shared, num_labels)
    emissions += row * size * num_labels
    transitions += row * (size - 1) * edge_stride
    positions += row * size
    best += row * 2 * num_labels
    pointers += row * size * num_labels
    paths += row * size
    for begin in range(0, size, SPAN):
        everywhere = begin + tl.arange(0, SPAN)
        tl.store(paths + everywhere, PAD, everywhere < size)
    length = find_positions(mask + row * size, positions, size)
    tl.store(lengths + row, length)

    if length > 0:
        weight = with_cost.to(tl.float64) / tl.maximum(length * normalize, 1).to(tl.float64)
        rule = labels + row * size, costs, has_table * with_cost, weight
        bad = _first_step(emissions, start, rule, tl.load(positions).to(tl.int64), best, num_labels)
        tl.debug_barrier()
        if length > 1:
            chain = emissions, transitions, rule, positions, best, pointers, length, num_labels
            if IN_REGISTERS:
                bad |= _advance_in_registers(*chain, WIDTH)
            else:
                bad |= _advance_by_tiles(*chain, edge_stride, HEIGHT, WIDTH)
        tl.debug_barrier()
        label = _last_label(best + (length - 1) % 2 * num_labels, end, num_labels)
        if (label >= 0) & (bad == 0):
            for back in range(length):
                step = (length - 1 - back).to(tl.int64)
                t = tl.load(positions + step)
                before = tl.load(pointers + step * num_labels + label, step > 0, 0)
                tl.store(paths + t, label)
                label = tl.minimum(before, num_labels - 1)
