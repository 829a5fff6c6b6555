"""The forward and backward sums in Triton, in log space, so that no score is too far from another.

The backward sums are the forward sums of the chain read from its end. So one kernel does both, side
by side, and a gradient waits for T steps and not 2T. A program fills `sums` (T, K), by step: the
log-sum over the paths from its end of the chain to each label, that label's emission included.

NaN and `+inf` need no check here: either one turns every later sum into NaN.
"""

import triton.language as tl

from structlearn.kernels.chain.triton_paths import (
    SPAN,
    find_positions,
    path_score,
    stride_of_edges,
)
from structlearn.kernels.runtime.triton_tools import (
    INF,
    Pointer,
    Scalar,
    add_terms,
    as_loss,
    exp,
    helper,
    kernel,
    load_scores,
    log,
    shift_for,
)


@helper
def _advance_in_registers(
    emissions: Pointer,
    transitions: Pointer,
    positions: Pointer,
    sums: Pointer,
    length: Scalar,
    num_labels: Scalar,
    heading: Scalar,
    WIDTH: tl.constexpr,
) -> None:
    """Fill `sums` after the step that it and `positions` point to. `heading` is 1 or -1."""
    dtype: tl.constexpr = emissions.dtype.element_ty
    j = tl.arange(0, WIDTH)
    real = j < num_labels
    edges = transitions + j[:, None] * num_labels + j[None, :]
    table = load_scores(edges, real[:, None] & real[None, :])
    scores = load_scores(sums + j, real)
    # Each load is issued a step before its use, so that no step waits for memory.
    t = tl.load(positions + heading).to(tl.int64)
    following = tl.load(positions + 2 * heading, length > 2, 0)
    emission = tl.load(emissions + t * num_labels + j, real, -INF)
    for step in range(1, length):
        next_emission = tl.load(emissions + following.to(tl.int64) * num_labels + j, real, -INF)
        following = tl.load(positions + (step + 2) * heading, step + 2 < length, 0)
        terms = scores[:, None] + table
        shift = shift_for(tl.max(terms, 0))
        total = tl.sum(exp(terms - shift[None, :], dtype), 0)
        scores = (shift + emission.to(tl.float64)) + log(total, dtype)
        tl.store(sums + step * heading.to(tl.int64) * num_labels + j, scores, real)
        emission = next_emission


@helper
def _advance_by_tiles(
    emissions: Pointer,
    transitions: Pointer,
    positions: Pointer,
    sums: Pointer,
    length: Scalar,
    num_labels: Scalar,
    heading: Scalar,
    edge_stride: Scalar,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`_advance_in_registers` for any number of labels, and for transitions by position."""
    dtype: tl.constexpr = emissions.dtype.element_ty
    previous = tl.load(positions).to(tl.int64)
    for step in range(1, length):
        t = tl.load(positions + step * heading).to(tl.int64)
        table = transitions + (tl.maximum(t, previous) - 1) * edge_stride
        for left in range(0, num_labels, WIDTH):
            j = left + tl.arange(0, WIDTH)
            real = j < num_labels
            emission = tl.load(emissions + t * num_labels + j, real, -INF)
            highest = tl.full((WIDTH,), -INF, tl.float64)
            total = tl.zeros((WIDTH,), tl.float64)
            for top in range(0, num_labels, HEIGHT):
                i = (top + tl.arange(0, HEIGHT)[:, None]).to(tl.int64)
                present = (i < num_labels) & real[None, :]
                edges = load_scores(table + i * num_labels + j[None, :], present)
                terms = load_scores(sums + i, i < num_labels) + edges
                highest, total = add_terms(highest, total, terms, dtype)
            scores = (highest + emission.to(tl.float64)) + log(total, dtype)
            tl.store(sums + heading * num_labels + j, scores, real)
        tl.debug_barrier()
        sums += heading * num_labels
        previous = t


@helper
def _log_partition(sums: Pointer, end: Pointer, num_labels: Scalar) -> Scalar:
    """From the forward `sums` (K,) of the last step."""
    dtype: tl.constexpr = end.dtype.element_ty
    highest = tl.full((), -INF, tl.float64)
    total = tl.full((), 0.0, tl.float64)
    for left in range(0, num_labels, SPAN):
        j = left + tl.arange(0, SPAN)
        terms = load_scores(sums + j, j < num_labels) + load_scores(end + j, j < num_labels)
        highest, total = add_terms(highest, total, terms, dtype)
    return highest + log(total, dtype)


@kernel
def sum_rows(
    emissions: Pointer,
    transitions: Pointer,
    reverse: Pointer,
    start: Pointer,
    end: Pointer,
    mask: Pointer,
    labels: Pointer,
    positions: Pointer,
    lengths: Pointer,
    sums: Pointer,
    values: Pointer,
    size: Scalar,
    num_labels: Scalar,
    shared: Scalar,
    has_labels: Scalar,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    IN_REGISTERS: tl.constexpr,
) -> None:
    """A program per row and direction fills `sums` (D, B, T, K) and `positions` (D, B, T).

    The forward ones also fill `lengths` (B,) and `values` (B,), with the log partition or, if
    `has_labels`, the loss. `reverse` is `transitions` indexed [next, previous].
    """
    row, backward = tl.program_id(0).to(tl.int64), tl.program_id(1)
    own = backward.to(tl.int64) * tl.num_programs(0) + row
    edge_stride = stride_of_edges(shared, num_labels)
    if backward == 1:
        transitions, start = reverse, end
    emissions += row * size * num_labels
    transitions += row * (size - 1) * edge_stride
    positions += own * size
    sums += own * size * num_labels
    length = find_positions(mask + row * size, positions, size)

    last = (length - 1).to(tl.int64)
    if length > 0:
        origin = backward * last
        at_origin = sums + origin * num_labels
        emitted = emissions + tl.load(positions + origin).to(tl.int64) * num_labels
        for left in range(0, num_labels, SPAN):
            j = left + tl.arange(0, SPAN)
            real = j < num_labels
            scores = load_scores(start + j, real) + load_scores(emitted + j, real)
            tl.store(at_origin + j, scores, real)
        tl.debug_barrier()
        if length > 1:
            chain = emissions, transitions, positions + origin, at_origin, length, num_labels
            if IN_REGISTERS:
                _advance_in_registers(*chain, 1 - 2 * backward, WIDTH)
            else:
                _advance_by_tiles(*chain, 1 - 2 * backward, edge_stride, HEIGHT, WIDTH)
        tl.debug_barrier()

    if backward == 0:
        value = tl.full((), 0.0, tl.float64)
        if length > 0:
            value = _log_partition(sums + last * num_labels, end, num_labels)
        if has_labels != 0:
            truth = labels + row * size
            value -= path_score(
                emissions,
                transitions,
                start,
                end,
                truth,
                positions,
                length,
                num_labels,
                edge_stride,
            )
            value = as_loss(value)
        tl.store(values + row, value)
        tl.store(lengths + row, length)
