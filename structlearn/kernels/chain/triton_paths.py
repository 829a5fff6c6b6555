"""The Triton twin of `paths`: positions, and the scores, costs and counts of given label paths.

A row's *steps* number its unmasked positions from 0. `positions` (T,) gives the position of each
step, and then the masked positions, so that it lists every position once. Helpers take pointers to
one row. `edge_stride` is the distance between two tables of transitions, and 0 if they are shared.
"""

import triton.language as tl

from structlearn.kernels.runtime.triton_tools import (
    Block,
    Pointer,
    Scalar,
    as_loss,
    helper,
    kernel,
    only_if,
)

SPAN = tl.constexpr(128)  # how many positions or labels are handled at once outside the K² loops


@helper
def find_positions(mask: Pointer, positions: Pointer, size: Scalar) -> Scalar:
    """Fill `positions` from `mask`, and return the number of steps."""
    length = 0
    for begin in range(0, size, SPAN):
        t = begin + tl.arange(0, SPAN)
        live = (tl.load(mask + t, t < size, 0) != 0).to(tl.int32)
        before = length + tl.cumsum(live, 0) - live
        tl.store(positions + tl.where(live == 1, before, size - 1 - (t - before)), t, t < size)
        length += tl.sum(live, 0)
    tl.debug_barrier()
    return length


@helper
def stride_of_edges(shared: Scalar, num_labels: Scalar) -> Scalar:
    """The `edge_stride`, as int64."""
    return (1 - shared).to(tl.int64) * num_labels * num_labels


@helper
def in_range(labels: Block, num_labels: Scalar) -> Block:
    """Whether each of `labels` is a label."""
    return (labels >= 0) & (labels < num_labels)


@helper
def label_costs(
    costs: Pointer, has_table: Scalar, truth: Block, guess: Block, used: Block, num_labels: Scalar
) -> Block:
    """The float64 cost of `guess` for `truth`: from `costs` (K, K) if `has_table`, else 0 or 1."""
    listed = tl.load(costs + truth * num_labels + guess, only_if(has_table, used), 0.0)
    wrong = used & (truth != guess)
    return tl.where(has_table != 0, listed.to(tl.float64), wrong.to(tl.float64))


@helper
def labels_at(
    path: Pointer, positions: Pointer, steps: Block, length: Scalar
) -> tuple[Block, Block, Block]:
    """The positions of `steps`, their labels, and the labels before those; 0 where none is."""
    live = steps < length
    linked = live & (steps > 0)
    t = tl.load(positions + steps, live, 0).to(tl.int64)
    before = tl.load(path + tl.load(positions + steps - 1, linked, 0), linked, 0)
    return t, tl.load(path + t, live, 0), before


@helper
def path_score(
    emissions: Pointer,
    transitions: Pointer,
    start: Pointer,
    end: Pointer,
    path: Pointer,
    positions: Pointer,
    length: Scalar,
    num_labels: Scalar,
    edge_stride: Scalar,
) -> Scalar:
    """The float64 score of `path` (T,), or NaN if a label of it is out of range."""
    total = tl.zeros((SPAN,), tl.float64)
    for begin in range(0, length, SPAN):
        steps = begin + tl.arange(0, SPAN)
        t, label, before = labels_at(path, positions, steps, length)
        sound = in_range(label, num_labels) & in_range(before, num_labels)
        used = sound & (steps < length)
        edge = transitions + (t - 1) * edge_stride + before * num_labels + label
        total += tl.load(emissions + t * num_labels + label, used, 0.0).to(tl.float64)
        total += tl.load(edge, used & (steps > 0), 0.0).to(tl.float64)
        total += tl.load(start + label, used & (steps == 0), 0.0).to(tl.float64)
        total += tl.load(end + label, used & (steps == length - 1), 0.0).to(tl.float64)
        total = tl.where(sound, total, float("nan"))
    return tl.sum(total, 0)


@helper
def _path_cost(
    costs: Pointer,
    has_table: Scalar,
    truth: Pointer,
    guess: Pointer,
    positions: Pointer,
    length: Scalar,
    num_labels: Scalar,
) -> Scalar:
    """The summed cost of the positions where both paths hold a label."""
    total = tl.zeros((SPAN,), tl.float64)
    for begin in range(0, length, SPAN):
        steps = begin + tl.arange(0, SPAN)
        t = tl.load(positions + steps, steps < length, 0)
        right, label = tl.load(truth + t), tl.load(guess + t)
        used = (steps < length) & in_range(right, num_labels) & in_range(label, num_labels)
        total += label_costs(costs, has_table, right, label, used, num_labels)
    return tl.sum(total, 0)


@helper
def _add_counts(
    of_emissions: Pointer,
    of_transitions: Pointer,
    of_start: Pointer,
    of_end: Pointer,
    path: Pointer,
    positions: Pointer,
    length: Scalar,
    num_labels: Scalar,
    edge_stride: Scalar,
    SIGN: tl.constexpr,
) -> None:
    """Add `SIGN` for each use of a score. Sums of whole numbers are the same in any order."""
    signs = tl.full((SPAN,), SIGN, of_emissions.dtype.element_ty)
    for begin in range(0, length, SPAN):
        steps = begin + tl.arange(0, SPAN)
        t, label, before = labels_at(path, positions, steps, length)
        live = steps < length
        edge = of_transitions + (t - 1) * edge_stride + before * num_labels + label
        tl.atomic_add(of_emissions + t * num_labels + label, signs, live, sem="relaxed")
        tl.atomic_add(edge, signs, live & (steps > 0), sem="relaxed")
        tl.atomic_add(of_start + label, signs, steps == 0, sem="relaxed")
        tl.atomic_add(of_end + label, signs, steps == length - 1, sem="relaxed")


@kernel
def margin_rows(
    emissions: Pointer,
    transitions: Pointer,
    start: Pointer,
    end: Pointer,
    labels: Pointer,
    rivals: Pointer,
    costs: Pointer,
    positions: Pointer,
    lengths: Pointer,
    values: Pointer,
    of_emissions: Pointer,
    of_transitions: Pointer,
    of_start: Pointer,
    of_end: Pointer,
    size: Scalar,
    num_labels: Scalar,
    shared: Scalar,
    has_table: Scalar,
    normalize: Scalar,
    with_cost: Scalar,
    need_gradients: Scalar,
) -> None:
    """A program per row: how far `rivals` leads `labels`, and that lead's gradients.

    The gradients must be zero on entry.
    """
    row = tl.program_id(0).to(tl.int64)
    edge_stride = stride_of_edges(shared, num_labels)
    emissions += row * size * num_labels
    transitions += row * (size - 1) * edge_stride
    labels += row * size
    rivals += row * size
    positions += row * size
    length = tl.load(lengths + row)

    lead = path_score(
        emissions, transitions, start, end, rivals, positions, length, num_labels, edge_stride
    ) - path_score(
        emissions, transitions, start, end, labels, positions, length, num_labels, edge_stride
    )
    if with_cost != 0:
        cost = _path_cost(costs, has_table, labels, rivals, positions, length, num_labels)
        lead += cost / tl.maximum(length * normalize, 1).to(tl.float64)
    loss = as_loss(lead)
    tl.store(values + row, loss)

    if need_gradients != 0:
        of_emissions += row * size * num_labels
        of_transitions += row * tl.where(shared != 0, 1, size - 1) * num_labels * num_labels
        of_start += row * num_labels
        of_end += row * num_labels
        if loss == loss:
            gradients = of_emissions, of_transitions, of_start, of_end
            _add_counts(*gradients, rivals, positions, length, num_labels, edge_stride, 1)
            _add_counts(*gradients, labels, positions, length, num_labels, edge_stride, -1)
        else:
            for step in range(length):
                t = tl.load(positions + step).to(tl.int64)
                for left in range(0, num_labels, SPAN):
                    j = left + tl.arange(0, SPAN)
                    tl.store(of_emissions + t * num_labels + j, float("nan"), j < num_labels)
