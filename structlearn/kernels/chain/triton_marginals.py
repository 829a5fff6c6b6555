"""The marginals from the forward and backward sums, less the counts of any true labels.

No step depends on another here, so the work spreads over the whole card. Each step is normalised by
its own total, which removes the rounding that the sums gather along a long chain. These kernels
write every element of their gradients, and use no atomic addition, so results repeat exactly.
"""

import triton.language as tl

from structlearn.kernels.runtime.triton_tools import (
    INF,
    Block,
    Pointer,
    Scalar,
    add_terms,
    exp,
    helper,
    is_finite,
    kernel,
    load_scores,
    log,
    only_if,
    shift_for,
)


@helper
def _through(forward: Block, backward: Block, emissions: Block, used: Block) -> Block:
    """The log-sum over the paths through a label. Both directions have counted its emission."""
    emitted = shift_for(load_scores(emissions, used))
    return load_scores(forward, used) + (load_scores(backward, used) - emitted)


@kernel
def label_marginals(
    emissions: Pointer,
    labels: Pointer,
    positions: Pointer,
    lengths: Pointer,
    sums: Pointer,
    values: Pointer,
    totals: Pointer,
    of_emissions: Pointer,
    of_start: Pointer,
    of_end: Pointer,
    rows: Scalar,
    size: Scalar,
    num_labels: Scalar,
    has_labels: Scalar,
    STEPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program per row and tile of steps fills three gradients and the log `totals` (B, T)."""
    dtype: tl.constexpr = emissions.dtype.element_ty
    row = (tl.program_id(0) % rows).to(tl.int64)
    steps = tl.program_id(0) // rows * STEPS + tl.arange(0, STEPS)
    length, value = tl.load(lengths + row), tl.load(values + row)
    counted = steps < tl.where(is_finite(value), length, 0)
    t = row * size + tl.load(positions + row * size + steps, steps < size, 0)
    truth = tl.load(labels + t, only_if(has_labels, counted), -1)
    forward = sums + ((row * size + steps) * num_labels)[None, :]
    backward = forward + rows.to(tl.int64) * size * num_labels
    at = (t * num_labels)[None, :]

    highest = tl.full((STEPS,), -INF, tl.float64)
    total = tl.zeros((STEPS,), tl.float64)
    for left in range(0, num_labels, WIDTH):
        j = left + tl.arange(0, WIDTH)[:, None]
        used = (j < num_labels) & counted[None, :]
        through = _through(forward + j, backward + j, emissions + at + j, used)
        highest, total = add_terms(highest, total, through, dtype)
    tl.store(totals + row * size + steps, highest + log(total, dtype), counted)

    shift, scale = shift_for(highest)[None, :], 1 / tl.maximum(total, 1.0)[None, :]
    spoiled = (steps < tl.where(value != value, length, 0))[None, :]
    for left in range(0, num_labels, WIDTH):
        j = left + tl.arange(0, WIDTH)[:, None]
        real = j < num_labels
        through = _through(forward + j, backward + j, emissions + at + j, real & counted[None, :])
        share = exp(through - shift, dtype) * scale
        gradient = tl.where(j == truth[None, :], share - 1, share).to(dtype)
        shown = tl.where(spoiled, float("nan"), gradient)
        tl.store(of_emissions + at + j, shown, real & (steps < size)[None, :])
        # In an empty row, step 0 writes the zeros of both boundaries.
        boundary = tl.broadcast_to(row * num_labels + j, (WIDTH, STEPS))
        tl.store(of_start + boundary, gradient, real & (steps == 0)[None, :])
        tl.store(of_end + boundary, gradient, real & (steps == tl.maximum(length - 1, 0))[None, :])


@kernel
def edge_marginals(
    transitions: Pointer,
    labels: Pointer,
    positions: Pointer,
    lengths: Pointer,
    sums: Pointer,
    values: Pointer,
    totals: Pointer,
    of_transitions: Pointer,
    rows: Scalar,
    size: Scalar,
    num_labels: Scalar,
    has_labels: Scalar,
    STEPS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SHARED: tl.constexpr,
) -> None:
    """A program per row and tile of transitions fills their gradient.

    That is (B, K, K) if `SHARED`, summed over the steps in registers, and else (B, T-1, K, K).
    """
    dtype: tl.constexpr = transitions.dtype.element_ty
    across, down = tl.cdiv(num_labels, WIDTH), tl.cdiv(num_labels, HEIGHT)
    tile = tl.program_id(0) % (across * down)
    row = (tl.program_id(0) // (across * down)).to(tl.int64)
    i = tile // across * HEIGHT + tl.arange(0, HEIGHT)[None, :, None]
    j = tile % across * WIDTH + tl.arange(0, WIDTH)[None, None, :]
    real = (i < num_labels) & (j < num_labels)
    edge = i.to(tl.int64) * num_labels + j
    area = num_labels.to(tl.int64) * num_labels
    length = tl.where(is_finite(tl.load(values + row)), tl.load(lengths + row), 0)
    positions += row * size
    labels += row * size
    forward = sums + row * size * num_labels
    backward = forward + rows.to(tl.int64) * size * num_labels

    if SHARED:
        table = load_scores(transitions + edge, real)
        counts = tl.zeros((STEPS, HEIGHT, WIDTH), dtype)
    for begin in range(0, length if SHARED else size, STEPS):
        steps = (begin + tl.arange(0, STEPS)[:, None, None]).to(tl.int64)
        linked = (steps > 0) & (steps < length)
        t = tl.load(positions + steps, steps < size, 0)
        known = only_if(has_labels, linked)
        before = tl.load(labels + tl.load(positions + steps - 1, known, 0), known, -1)
        truth = tl.load(labels + t, known, -1)
        sent = load_scores(forward + (steps - 1) * num_labels + i, linked & (i < num_labels))
        ahead = load_scores(backward + steps * num_labels + j, linked & (j < num_labels))
        ahead -= tl.load(totals + row * size + steps, linked, 0.0)
        if not SHARED:
            at = (row * (size - 1) + t - 1) * area + edge
            table = load_scores(transitions + at, linked & real)
        # The table of a row with one step is not read, and may hold anything.
        share = tl.where(linked, tl.exp(tl.minimum((sent + table + ahead).to(dtype), 0.0)), 0.0)
        gradient = tl.where((i == before) & (j == truth), share - 1, share)
        if SHARED:
            counts += gradient
        else:
            tl.store(of_transitions + at, gradient, real & (t > 0))
    if SHARED:
        tl.store(of_transitions + row * area + edge, tl.sum(counts, 0, keep_dims=True), real)
