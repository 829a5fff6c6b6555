"""Given trees, in torch: their flaws, scores and costs.

`arcs` is (B, T+1, T+1), indexed [dependent, head]. `lengths` is (B,) int64. `heads` is (..., B, T)
int64: the head of word i+1, or 0 for the root. Nothing past a row's length is read.
"""

from math import inf, nan

import torch
from torch import Tensor

from structlearn.padding import PAD

# What can be wrong with one word's head. The first that applies is reported.
SOUND, CROSSING, SECOND_ROOT, CYCLE, OUT_OF_RANGE = range(5)


def word_mask(lengths: Tensor, size: int) -> Tensor:
    """The words that each row has, (B, T)."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def arc_mask(lengths: Tensor, size: int) -> Tensor:
    """The arcs that each row has, (B, T+1, T+1): none into the root, and no loops."""
    positions = torch.arange(size + 1, device=lengths.device)
    present = positions <= lengths[:, None]
    possible = (positions[:, None] > 0) & (positions[:, None] != positions)
    return present[:, :, None] & present[:, None, :] & possible


def bad_lengths(lengths: Tensor, size: int) -> Tensor:
    """The rows whose length is not between 0 and `size`, (B,)."""
    return (lengths < 0) | (lengths > size)


def is_absent(heads: Tensor, words: Tensor) -> Tensor:
    """The rows of `heads` that stand for "no tree": -100 at every word."""
    return ((heads == PAD) | ~words).all(-1) & words.any(-1)


def find_flaws(heads: Tensor, lengths: Tensor, projective: bool, single_root: bool) -> Tensor:
    """The flaw of each word of `heads` (B, T), or `SOUND`."""
    size = heads.shape[1]
    words = word_mask(lengths, size)
    outside = words & ((heads < 0) | (heads > lengths[:, None].clamp(max=size)))
    usable = words & ~outside
    parents = heads.where(usable, 0)
    flaws = heads.new_zeros(heads.shape)
    if projective:
        own = torch.arange(1, size + 1, device=heads.device)
        ends = parents.where(usable, own)
        left, right = ends.minimum(own)[:, :, None], ends.maximum(own)[:, :, None]
        crosses = (left < left.mT) & (left.mT < right) & (right < right.mT)
        flaws = flaws.masked_fill((crosses | crosses.mT).any(2), CROSSING)
    if single_root:
        roots = usable & (heads == 0)
        flaws = flaws.masked_fill(roots & (roots.cumsum(1) > 1), SECOND_ROOT)
    ancestors = torch.nn.functional.pad(parents, (1, 0))
    for _ in range(size.bit_length()):  # each round doubles the distance climbed
        ancestors = ancestors.gather(1, ancestors)
    return flaws.masked_fill(ancestors[:, 1:] != 0, CYCLE).masked_fill(outside, OUT_OF_RANGE)


def arc_scores(arcs: Tensor, words: Tensor, heads: Tensor) -> Tensor:
    """The score of each word's arc, (..., B, T) float64, and 0 past the length."""
    index = heads.clamp(0, heads.shape[-1])[None].flatten(0, -3).permute(1, 2, 0)
    picked = arcs[:, 1:].gather(2, index).permute(2, 0, 1).reshape(heads.shape)
    return picked.double().where(words, 0)


def tree_score(arcs: Tensor, lengths: Tensor, heads: Tensor, flaws: Tensor) -> Tensor:
    """The differentiable score of `heads`, (..., B) float64.

    An absent tree scores `-inf`, as does one with forbidden crossings. What is no tree scores NaN.
    """
    words = word_mask(lengths, heads.shape[-1])
    scores = arc_scores(arcs, words, heads).sum(-1)
    scores = scores.masked_fill((flaws == CROSSING).any(-1), -inf)
    scores = scores.masked_fill((flaws > CROSSING).any(-1), nan)
    scores = scores.masked_fill(is_absent(heads, words), -inf)
    return scores.masked_fill(bad_lengths(lengths, heads.shape[-1]), nan)


def wrong_arcs(lengths: Tensor, truth: Tensor, guess: Tensor) -> Tensor:
    """How many words have different heads in the two, (..., B) float64."""
    return ((truth != guess) & word_mask(lengths, guess.shape[-1])).sum(-1, dtype=torch.float64)


def arc_counts(lengths: Tensor, heads: Tensor) -> Tensor:
    """The gradient of the score of `heads` (B, T): ones and zeros, (B, T+1, T+1) float64."""
    size = heads.shape[1]
    chosen = heads[:, :, None] == torch.arange(size + 1, device=heads.device)
    counts = (chosen & word_mask(lengths, size)[:, :, None]).double()
    return torch.nn.functional.pad(counts, (0, 0, 1, 0))
