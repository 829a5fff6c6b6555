"""Projective trees in plain torch, by the chart of Eisner (1996), "Three new probabilistic models".

A *span* runs from a start to an end position, and has its head at one of the two. An *open* span
holds the arc between its ends, and a *complete* one all of the head's descendants on that side.
Every tree is built in exactly one way, by joining two narrower spans at a time.

`scores` is (B, N, N) float64, indexed [dependent, head], with `-inf` for each arc that cannot be.
Every row has N - 1 words.
"""

from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch import Tensor

from structlearn.kernels.logspace import draw, logsumexp

# The kinds of span, named for the way that their arcs point. Open spans come first, since a
# complete span may be made from an open one of the same width.
OPEN_RIGHT, OPEN_LEFT, RIGHT, LEFT = range(4)
# A span (start, end) of each kind joins first(start, split) to second(split + gap, end). There are
# end - start splits, from start + offset on. The columns are first, second, offset and gap.
RULES = (
    (RIGHT, LEFT, 0, 1),
    (RIGHT, LEFT, 0, 1),
    (OPEN_RIGHT, RIGHT, 1, 0),
    (LEFT, OPEN_LEFT, 0, 0),
)

_Index = tuple[Any, ...]
_Choose = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


def _own_scores(scores: Tensor, single_root: bool) -> Tensor:
    """What each span adds to its two halves: (B, kind, start, end). Width 0 has no halves."""
    right, left = torch.zeros_like(scores), torch.zeros_like(scores)
    if single_root:  # a complete span from the root could otherwise be given a second arc
        right[:, 0, 1:-1] = -inf
    return torch.stack([scores.mT, scores, right, left], 1)


def _steps(size: int, device: torch.device) -> list[tuple[_Index, _Index, _Index]]:
    """Indexes into a chart, narrow spans first: S spans (B, S), and their halves (B, S, splits)."""
    positions, rows = torch.arange(size, device=device), slice(None)
    steps: list[tuple[_Index, _Index, _Index]] = []
    for width in range(1, size):
        starts, ends = positions[:-width], positions[width:]
        # Windows of `positions` are views, so that the indexes take no room.
        windows = positions.unfold(0, width + 1, 1)
        splits = windows[:, :-1], windows[:, 1:]
        for kind, (first, second, offset, gap) in enumerate(RULES):
            before = rows, first, starts[:, None], splits[offset]
            after = rows, second, splits[offset + gap], ends[:, None]
            steps.append(((rows, kind, starts, ends), before, after))
    return steps


def _inside(own: Tensor) -> Tensor:
    """The log-sum over the ways to build each span: (B, kind, start, end)."""
    chart = own.clone()
    for span, first, second in _steps(own.shape[2], own.device):
        chart[span] = own[span] + logsumexp(chart[first] + chart[second], 2)
    return chart


def inside_outside(
    scores: Tensor, single_root: bool, need_marginals: bool
) -> tuple[Tensor, Tensor | None]:
    """The log partition (B,) and, if needed, the marginals (B, N, N). Both are differentiable."""
    chart = _inside(_own_scores(scores, single_root))
    total = chart[:, RIGHT, 0, -1]
    if not need_marginals:
        return total, None
    # Each span hands its marginal down to its halves, in proportion to what they gave it.
    mass = torch.zeros_like(chart)
    mass[:, RIGHT, 0, -1] = (total > -inf).double()
    for span, first, second in reversed(_steps(scores.shape[1], scores.device)):
        joined = chart[first] + chart[second]
        shares = joined.masked_fill((joined == -inf).all(2, keepdim=True), 0).softmax(2)
        flows = mass[span][:, :, None] * shares
        mass[first] += flows
        mass[second] += flows
    return total, mass[:, OPEN_RIGHT].mT + mass[:, OPEN_LEFT]


def _unfold(ranks: Tensor, size: int, choose: _Choose) -> Tensor:
    """Take whole trees apart, a span at a time, and return their heads: (M, B) to (M, B, N-1).

    `choose(kind, start, end, rank)` gives the number of a span's split and the ranks of its halves.
    """
    rules = torch.tensor(RULES, device=ranks.device)
    zero, words = torch.zeros_like(ranks), size - 1
    # A tree has two spans per word that are wider than a point. Each waits its turn in the queue.
    queue = ranks.new_zeros(*ranks.shape, 2 * words + 1, 4)
    queue[:, :, 0] = torch.stack([zero + RIGHT, zero, zero + words, ranks], -1)
    waiting, heads = zero + 1, ranks.new_zeros(*ranks.shape, size)
    for turn in range(2 * words):
        kind, start, end, rank = queue[:, :, turn].clone().unbind(-1)
        dependent = end * (kind == OPEN_RIGHT) + start * (kind == OPEN_LEFT)
        heads.scatter_(2, dependent[..., None], (start + end - dependent)[..., None])
        first, second, offset, gap = rules[kind].unbind(-1)
        number, first_rank, second_rank = choose(kind, start, end, rank)
        split = start + offset + number
        for half in ((first, start, split, first_rank), (second, split + gap, end, second_rank)):
            slot = waiting[..., None, None].expand(-1, -1, 1, 4)
            queue.scatter_(2, slot, torch.stack(half, -1)[:, :, None])
            waiting = waiting + (half[1] < half[2])
    return heads[..., 1:]


def best_trees(scores: Tensor, single_root: bool, k: int) -> tuple[Tensor, Tensor]:
    """The k best trees (k, B, N-1) and their scores (k, B), which are `-inf` in surplus slots."""
    size, device = scores.shape[1], scores.device
    own = _own_scores(scores, single_root)
    chart = torch.nn.functional.pad(own[..., None], (0, k - 1), value=-inf)
    pointers = torch.zeros_like(chart, dtype=torch.int64)
    # Halves of ranks a and b, counted from 1, are no better than a·b - 1 other pairs.
    pairs = [(a, b) for a in range(k) for b in range(k // (a + 1))]
    first_ranks, second_ranks = torch.tensor(pairs, device=device).T
    for span, first, second in _steps(size, device):
        joined = chart[first][..., first_ranks] + chart[second][..., second_ranks]
        best, pointers[span] = joined.flatten(2).topk(k)
        chart[span] = own[span][..., None] + best
    rows = torch.arange(len(scores), device=device)

    def follow(kind: Tensor, start: Tensor, end: Tensor, rank: Tensor) -> Any:
        pointer = pointers[rows, kind, start, end, rank]
        pair = pointer % len(pairs)
        return pointer // len(pairs), first_ranks[pair], second_ranks[pair]

    ranks = torch.arange(k, device=device)[:, None].expand(-1, len(scores))
    return _unfold(ranks, size, follow), chart[:, RIGHT, 0, -1].T


def sample(
    scores: Tensor, single_root: bool, n: int, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    """Draw n trees (n, B, N-1), each split given the span around it; and the log partition (B,)."""
    size, device = scores.shape[1], scores.device
    chart = _inside(_own_scores(scores, single_root))
    rules, numbers = torch.tensor(RULES, device=device), torch.arange(size, device=device)
    rows = torch.arange(len(scores), device=device)[:, None]

    def draw_split(kind: Tensor, start: Tensor, end: Tensor, rank: Tensor) -> Any:
        first, second, offset, gap = rules[kind[..., None]].unbind(-1)
        start, end = start[..., None], end[..., None]
        splits = (start + offset + numbers).minimum(end - gap)
        joined = chart[rows, first, start, splits] + chart[rows, second, splits + gap, end]
        return draw(joined.where(numbers < end - start, -inf), generator), rank, rank

    ranks = torch.zeros(n, len(scores), dtype=torch.int64, device=device)
    return _unfold(ranks, size, draw_split), chart[:, RIGHT, 0, -1]
