"""The two steps of `colouring`. A program takes NODES nodes of one colour, with all their labels.

Node n has the slots `slots[starts[n] : starts[n + 1]]`. At each, `turns` holds the sign of the
neighbour's colour less the node's own.
"""

import triton.language as tl

from structlearn.kernels.runtime.triton_tools import INF, Block, Pointer, Scalar, helper, kernel


@helper
def _open(
    unary: Pointer,
    nodes: Pointer,
    starts: Pointer,
    count: Scalar,
    num_labels: Scalar,
    NODES: tl.constexpr,
    LABELS: tl.constexpr,
) -> tuple[Block, Block, Block, Block, Block]:
    """This program's nodes, which of them exist, their first places, degrees and own scores."""
    index, labels = tl.program_id(0) * NODES + tl.arange(0, NODES), tl.arange(0, LABELS)[None, :]
    real = index < count
    node = tl.load(nodes + index, real, 0)
    first = tl.load(starts + node)
    degree = tl.where(real, tl.load(starts + node + 1) - first, 0).to(tl.int32)
    scores = tl.load(unary + node[:, None] * num_labels + labels, labels < num_labels, -INF)
    return node, real, first, degree, scores


@helper
def _edge_scores(
    tables: Pointer,
    table: Block,
    side: Block,
    other: Block,
    bonus: Block,
    used: Block,
    num_labels: Scalar,
    LABELS: tl.constexpr,
) -> Block:
    """An edge's scores for each label at its end `side`, with the label `other` across it."""
    labels = tl.arange(0, LABELS)[None, :]
    start = table * num_labels * num_labels + other * tl.where(side == 0, 1, num_labels)
    stride = tl.where(side == 0, num_labels, 1)
    scores = tl.load(tables + start[:, None] + labels * stride[:, None], used, 0.0)
    return scores + tl.where(labels == other[:, None], bonus[:, None], 0.0)


@kernel
def send_messages(
    unary: Pointer,
    tables: Pointer,
    potts: Pointer,
    messages: Pointer,
    is_potts: Pointer,
    nodes: Pointer,
    starts: Pointer,
    slots: Pointer,
    turns: Pointer,
    table_at: Pointer,
    terms: Pointer,
    count: Scalar,
    num_labels: Scalar,
    direction: Scalar,
    boost: Scalar,
    NODES: tl.constexpr,
    LABELS: tl.constexpr,
) -> None:
    """See `Turns.send`."""
    node, real, first, degree, belief = _open(
        unary, nodes, starts, count, num_labels, NODES, LABELS
    )
    labels, most = tl.arange(0, LABELS)[None, :], tl.max(degree, 0)
    onwards = tl.zeros_like(degree)
    for step in range(most):
        has = step < degree
        edge = tl.load(slots + first + step, has, 0) >> 1
        used = has[:, None] & (labels < num_labels)
        belief += tl.load(messages + edge[:, None] * num_labels + labels, used, 0.0)
        onwards += (tl.load(turns + first + step, has, 0) == direction).to(tl.int32)
    shares = tl.maximum(tl.maximum(onwards, degree - onwards), 1)
    belief = belief * (boost / shares.to(belief.dtype))[:, None]
    term = tl.max(belief, 1) * (shares - onwards).to(belief.dtype)
    simple = tl.load(is_potts)

    for step in range(most):
        sends = tl.load(turns + first + step, step < degree, 0) == direction
        slot = tl.load(slots + first + step, sends, 0)
        table = tl.load(table_at + first + step, sends, 0)
        bonus = tl.load(potts + (slot >> 1), sends, 0.0)
        used = sends[:, None] & (labels < num_labels)
        places = messages + (slot >> 1)[:, None] * num_labels + labels
        own = belief - tl.load(places, used, 0.0)
        if simple:
            corner = tables + table * num_labels * num_labels
            same = tl.load(corner[:, None] + labels * (num_labels + 1), used, 0.0)
            top = tl.max(own, 1)[:, None]
            leads = labels == tl.min(tl.where(own == top, labels, LABELS), 1)[:, None]
            second = tl.max(tl.where(leads, -INF, own), 1)[:, None]
            different = tl.load(corner + num_labels - 1, sends, 0.0)[:, None]
            sent = tl.maximum(
                tl.where(leads, second, top) + different, own + (same + bonus[:, None])
            )
            sent = tl.where(labels < num_labels, sent, -INF)
        else:
            sent = tl.full(own.shape, -INF, own.dtype)
            for label in range(num_labels):
                other = tl.zeros_like(slot) + label
                scores = _edge_scores(
                    tables, table, slot & 1, other, bonus, used, num_labels, LABELS
                )
                sent = tl.where(labels == label, tl.max(own + scores, 1)[:, None], sent)
        taken = tl.max(sent, 1)
        term += tl.where(sends, taken, 0.0)
        tl.debug_barrier()
        tl.store(places, sent - taken[:, None], used)
    tl.store(terms + node, term.to(tl.float64), real)


@kernel
def relabel_nodes(
    unary: Pointer,
    tables: Pointer,
    potts: Pointer,
    messages: Pointer,
    ends: Pointer,
    nodes: Pointer,
    starts: Pointer,
    slots: Pointer,
    turns: Pointer,
    table_at: Pointer,
    chosen: Pointer,
    count: Scalar,
    num_labels: Scalar,
    unlabelled: Scalar,
    NODES: tl.constexpr,
    LABELS: tl.constexpr,
) -> None:
    """See `Turns.relabel`. The neighbours whose turn is `unlabelled` have no label yet."""
    node, real, first, degree, scores = _open(
        unary, nodes, starts, count, num_labels, NODES, LABELS
    )
    labels = tl.arange(0, LABELS)[None, :]
    for step in range(tl.max(degree, 0)):
        has = step < degree
        slot, table = (
            tl.load(slots + first + step, has, 0),
            tl.load(table_at + first + step, has, 0),
        )
        known = has & (tl.load(turns + first + step, has, 0) != unlabelled)
        waiting = (has & ~known)[:, None] & (labels < num_labels)
        scores += tl.load(messages + (slot >> 1)[:, None] * num_labels + labels, waiting, 0.0)
        other = tl.load(chosen + tl.load(ends + (slot ^ 1), known, 0), known, 0)
        bonus = tl.load(potts + (slot >> 1), known, 0.0)
        used = known[:, None] & (labels < num_labels)
        scores += _edge_scores(tables, table, slot & 1, other, bonus, used, num_labels, LABELS)
    best = tl.min(tl.where(scores == tl.max(scores, 1)[:, None], labels, num_labels - 1), 1)
    tl.store(chosen + node, best.to(tl.int64), real)
