"""Viterbi in Triton, with or without costs, and in the same launch the margin losses.

The forward pass keeps scores and no back pointers. The way back finds each one that it needs.
"""

import triton.language as tl

from structlearn.kernels.chain.triton_forward import best_label, forward, scores_before
from structlearn.kernels.chain.triton_gradients import clear_gradients
from structlearn.kernels.chain.triton_lattice import (
    Lattice,
    clear_path,
    in_enough_digits,
    label_at,
    load_labels,
    open_row,
    position_of,
    shift_scores,
    store_labels,
    table_offset,
)
from structlearn.kernels.runtime.triton_tools import (
    INF,
    Block,
    Group,
    Pointer,
    Scalar,
    any_of,
    as_loss,
    both,
    helper,
    is_finite,
    kernel,
)

_STEPS = tl.constexpr(32)  # how many steps of a path are scored at once


@helper
def _costs(row: Lattice, rule: Group, truth: Block, guess: Block, dtype: tl.constexpr) -> Block:
    """The cost of `guess` for `truth`: listed in `costs` (K, K), or else 0 or 1."""
    costs, has_costs, normalize = rule
    known = (truth >= 0) & (guess >= 0) & (guess < row.num_labels)
    listed = tl.load(costs + truth * row.num_labels + guess, both(has_costs, known), 0.0)
    each = tl.where(has_costs != 0, listed.to(dtype), (truth != guess).to(dtype))
    return each * (1 / tl.maximum(row.length * normalize, 1).to(dtype))


@helper
def _add_costs(row: Lattice, nodes: Pointer, labels: Pointer, rule: Group) -> Scalar:
    """Returns whether every label and cost is sound."""
    flawed = row.slab + row.j < 0
    for begin in range(0, row.length, row.height):
        steps = begin + row.slab
        truth, live = label_at(row, labels, steps), steps < row.length
        scores = load_labels(row, nodes + steps * row.num_labels, live)
        scores += _costs(row, rule, truth, row.j[None, :], scores.dtype)
        tl.debug_barrier()
        store_labels(row, nodes + steps * row.num_labels, scores, live)
        flawed |= (live & (truth < 0)) | ~(scores < INF)
    tl.debug_barrier()
    return not any_of(flawed)


@helper
def _search(
    row: Lattice,
    alphas: Pointer,
    path: Pointer,
    labels: Pointer,
    rule: Group,
    with_cost: Scalar,
    RESIDENT: tl.constexpr,
) -> Scalar:
    """Write the best `path`, if there is one. Returns whether there is."""
    _, found = shift_scores(row, alphas)
    if with_cost != 0:
        found &= _add_costs(row, alphas, labels, rule)
    if found:
        found = is_finite(forward(row, alphas, False, True, RESIDENT))
    if found:
        label = 0
        for step in range(row.length - 1, -1, -1):
            label = best_label(row, scores_before(row, alphas, step, label))[1]
            tl.store(path + tl.load(row.positions + step), label)
    return found


@helper
def _parts(row: Lattice, path: Pointer, steps: Block) -> Group:
    """For emissions, transitions, start and end: which one `path` uses at `steps`, and if any."""
    label, previous = label_at(row, path, steps), label_at(row, path, steps - 1)
    node = position_of(row, steps) * row.num_labels + label
    edge = table_offset(row, steps) + previous * row.num_labels + label
    known, last = label >= 0, steps == row.length - 1
    used = known, known & (previous >= 0), known & (steps == 0), known & last
    return (node, edge, label, label), used


@helper
def _margin(row: Lattice, path: Pointer, labels: Pointer, rule: Group, with_cost: Scalar) -> Scalar:
    """The loss, in float64. Scores are subtracted part by part, so that any shift cancels."""
    scores = row.emissions, row.transitions, row.start, row.end
    total = tl.zeros((_STEPS,), tl.float64)
    for begin in range(0, row.length, _STEPS):
        steps = begin + tl.arange(0, _STEPS)
        found, found_used = _parts(row, path, steps)
        true, true_used = _parts(row, labels, steps)
        for n in tl.static_range(4):
            gain = tl.load(scores[n] + found[n], found_used[n], 0.0).to(tl.float64)
            total += gain - tl.load(scores[n] + true[n], true_used[n], 0.0).to(tl.float64)
        if with_cost != 0:
            total += _costs(row, rule, true[2], found[2], tl.float64)
        total = tl.where(
            (steps < row.length) & ~(found_used[0] & true_used[0]), float("nan"), total
        )
    return as_loss(tl.where(row.sound, tl.sum(total, 0), float("nan")))


@helper
def _count_parts(row: Lattice, gradients: Group, path: Pointer, SIGN: tl.constexpr) -> None:
    """Add `SIGN` for each use of a score. Sums of whole numbers are the same in any order."""
    signs = tl.full((_STEPS,), SIGN, row.emissions.dtype.element_ty)
    for begin in range(0, row.length, _STEPS):
        parts, used = _parts(row, path, begin + tl.arange(0, _STEPS))
        for n in tl.static_range(4):
            tl.atomic_add(gradients[n] + parts[n], signs, used[n], sem="relaxed")


@kernel
def viterbi_rows(
    emissions: Pointer,
    transitions: Pointer,
    start: Pointer,
    end: Pointer,
    mask: Pointer,
    scratch: Pointer,
    size: Scalar,
    num_labels: Scalar,
    room: tl.int64,
    paths: Pointer,
    labels: Pointer,
    costs: Pointer,
    values: Pointer,
    of_emissions: Pointer,
    of_transitions: Pointer,
    of_start: Pointer,
    of_end: Pointer,
    has_costs: Scalar,
    normalize: Scalar,
    with_cost: Scalar,
    need_values: Scalar,
    need_gradients: Scalar,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BY_POSITION: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    """Fill `paths` (B, T), and if they are needed the losses `values` (B,) and their gradients."""
    chain, sizes = (emissions, transitions, start, end, mask), (size, num_labels, room)
    row = open_row(chain, scratch, sizes, HEIGHT, WIDTH, BY_POSITION, RESIDENT)
    path, rule = clear_path(row, paths, 0), (costs, has_costs, normalize)
    labels += tl.program_id(0).to(tl.int64) * size
    if row.length > 0:
        in_enough_digits(_search, row, (path, labels, rule, with_cost), RESIDENT)
    if need_values != 0:
        tl.debug_barrier()
        loss = _margin(row, path, labels, rule, with_cost)
        tl.store(values + tl.program_id(0), loss)
        if need_gradients != 0:
            gradients = clear_gradients(row, (of_emissions, of_transitions, of_start, of_end), loss)
            if loss == loss:
                _count_parts(row, gradients, path, 1)
                _count_parts(row, gradients, labels, -1)
