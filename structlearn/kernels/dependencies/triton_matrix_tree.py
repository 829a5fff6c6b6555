"""The matrix-tree sum in Triton, in float64 and log space. `spanning` explains the elimination.

A program takes one row, whose matrix ends up holding each arc as it was when one of its ends went.
Words go from the last to the first, but one is *held* back and stands in the place of word 1. With
a single root that is the word whose other heads are weakest, since it may have none.
"""

import triton.language as tl

from structlearn.kernels.runtime.triton_tools import (
    INF,
    Block,
    Group,
    Pointer,
    Scalar,
    both,
    helper,
    kernel,
    shift_for,
)


@helper
def _placed(places: Block, held: Scalar) -> Block:
    return tl.where(places == 1, held, places)


@helper
def _share(part: Block, whole: Block) -> Block:
    return tl.where(part > -INF, tl.exp(part - shift_for(whole)), 0.0)


@helper
def _pivot(arcs: Pointer, held: Scalar, counted: Block, j: Block) -> Scalar:
    """The log sum of one word's `arcs` to the heads that are `counted`."""
    scores = tl.load(arcs + _placed(j, held), counted, -INF)
    top = tl.max(scores, 0)
    return top + tl.log(tl.sum(_share(scores, top), 0))


@helper
def _counted(turn: Scalar, single_root: Scalar, j: Block) -> Block:
    return (j < turn) & (j >= tl.where(turn > 1, single_root, 0))


@helper
def _passed(final: Pointer, size: Scalar, step: Group, places: Block, j: Block) -> Group:
    """The arcs that the dependents at `places` gain through the word that goes: where, and what."""
    turn, gone, held, onward = step
    dependents = _placed(places, held)
    real = (places < turn) & (j < turn)[None, :] & (places != j)
    arcs = tl.load(final + dependents * size + gone, places < turn, -INF)
    return dependents * size + _placed(j, held), real, tl.where(real, arcs + onward, -INF)


@kernel
def sum_trees(
    scores: Pointer,
    scratch: Pointer,
    values: Pointer,
    marginals: Pointer,
    size: Scalar,
    single_root: Scalar,
    need_marginals: Scalar,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Fill `values` (B,) and, if needed, `marginals` (B, N, N). `scratch` is (B, N + 3, N)."""
    row, j, slab = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH), tl.arange(0, HEIGHT)[:, None]
    scores, mass = scores + row * size * size, marginals + row * size * size
    final = scratch + row * (size + 3) * size
    pivots = final + size * size
    order = (pivots + size).to(tl.pointer_type(tl.int32))  # by turn: who went, and who was held
    for begin in range(0, size, HEIGHT):
        at, real = (begin + slab) * size + j, (begin + slab < size) & (j < size)[None, :]
        tl.store(final + at, tl.load(scores + at, real), real)
    total, held = tl.zeros((), tl.float64), 1
    for turn in range(size - 1, 0, -1):
        tl.debug_barrier()
        counted = _counted(turn, single_root, j)
        of_word = _pivot(final + turn * size, held, counted, j)
        of_held = _pivot(final + held * size, turn, counted, j)
        swap = (turn == 1) | ((single_root != 0) & (of_word < of_held))
        gone, held = tl.where(swap, held, turn), tl.where(swap, turn, held)
        pivot = tl.where(swap, of_held, of_word)
        total += pivot
        tl.store(pivots + turn, pivot)
        tl.store(order + turn, gone)
        tl.store(order + size + turn, held)
        onward = tl.load(final + gone * size + _placed(j, held), j < turn, -INF) - shift_for(pivot)
        for begin in range(1, turn, HEIGHT):
            at, real, passed = _passed(final, size, (turn, gone, held, onward), begin + slab, j)
            direct = tl.load(final + at, real, -INF)
            high, low = tl.maximum(direct, passed), tl.minimum(direct, passed)
            tl.debug_barrier()
            tl.store(final + at, high + tl.log(1 + _share(low, high)), real)
    tl.store(values + row, total)
    if need_marginals != 0:
        for turn in range(1, size):
            tl.debug_barrier()
            gone, held = tl.load(order + turn), tl.load(order + size + turn)
            own = gone * size + _placed(j, held)
            onward = tl.load(final + own, j < turn, -INF) - shift_for(tl.load(pivots + turn))
            through = tl.zeros((HEIGHT, WIDTH), tl.float64)
            for begin in range(1, turn, HEIGHT):
                at, real, passed = _passed(final, size, (turn, gone, held, onward), begin + slab, j)
                flows = tl.load(mass + at, real, 0.0) * _share(
                    passed, tl.load(final + at, real, 0.0)
                )
                into = mass + _placed(begin + slab, held) * size + gone
                tl.store(into, tl.sum(flows, 1, keep_dims=True), begin + slab < turn)
                through += flows
            by_head = tl.sum(through, 0)
            shares = tl.where(_counted(turn, single_root, j), tl.exp(onward), 0.0)
            tl.store(mass + own, by_head + (1 - tl.sum(by_head, 0)) * shares, j < turn)
        for begin in range(0, size, HEIGHT):
            tl.debug_barrier()
            at, real = (begin + slab) * size + j, (begin + slab < size) & (j < size)[None, :]
            arcs = tl.load(scores + at, real, -INF)
            used = both(total > -INF, arcs > -INF)
            found = tl.load(mass + at, used, 0.0) * _share(arcs, tl.load(final + at, used, INF))
            tl.debug_barrier()
            tl.store(mass + at, tl.maximum(found, 0.0), real)
