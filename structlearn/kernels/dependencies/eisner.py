"""Projective trees as a recurrence: Eisner (1996), "Three new probabilistic models".

`scores` is (B, N, N) float64, indexed [dependent, head], with `-inf` for each arc that cannot be.
Every row has N - 1 words.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from structlearn.kernels.backends import run_kernel
from structlearn.kernels.recurrence import ops
from structlearn.kernels.recurrence.rules import Rules
from structlearn.kernels.recurrence.table import pack, register


def _spans(rules: Rules, arcs: Any) -> tuple[Any, Any]:
    """The items [start, end] for a head at one end with all its descendants on that side."""
    rules.limit = 2**31  # the compiled CPU searches have none
    size, positions = len(arcs), np.arange(len(arcs))
    right, left, facing = rules.items(3, size, size)
    right[positions, positions] = left[positions, positions] = rules.empty
    for width in range(1, size):
        start = positions[:-width, None]
        split, end = start + positions[:width], start + width
        after = split + 1
        rules.add(facing[start, end], right[start, split], left[after, end])
        rules.add(right[start, end], facing[start, after], arcs[after, start], right[after, end])
        rules.add(left[start, end], left[start, split], arcs[split, end], facing[split, end])
    return right, left


def _any_roots(rules: Rules, arcs: Any) -> Any:
    return _spans(rules, arcs)[0][0, -1]


def _one_root(rules: Rules, arcs: Any) -> Any:
    if len(arcs) == 1:
        return rules.empty
    (right, left), tree = _spans(rules, arcs), rules.items()
    rules.add(tree, left[1, 1:], arcs[1:, 0], right[1:, -1])
    return tree


_NAMES = register(_any_roots), register(_one_root)


def _arguments(scores: Tensor, single_root: bool) -> tuple[Tensor, Tensor, str, list[int]]:
    ends = scores.new_zeros(scores.shape[0], dtype=torch.int64)
    return scores.flatten(1), ends, _NAMES[single_root], pack((), scores.shape[1:])


def inside_outside(
    scores: Tensor, single_root: bool, need_marginals: bool, backend: str = "torch"
) -> tuple[Tensor, Tensor | None]:
    """The log partition (B,) and, if needed, the marginals (B, N, N)."""
    arguments = *_arguments(scores, single_root), need_marginals
    total, marginals = run_kernel("recurrence", "inside_outside", backend, *arguments)
    return total, marginals.view(scores.shape) if need_marginals else None


def derive(
    scores: Tensor,
    single_root: bool,
    k: int,
    backend: str,
    drawn: bool = False,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """The heads (k, B, N-1) of the k best trees, or of k samples; and (k, B) scores or sums."""
    size, (flat, ends, name, sizes) = scores.shape[1], _arguments(scores, single_root)
    uniforms = ops.draw_uniforms(flat, name, sizes, k, generator) if drawn else None
    arcs, values = ops.derive(flat, ends, uniforms, name, sizes, k, backend)
    heads = arcs.new_zeros(k, scores.shape[0], size)
    return heads.scatter(2, arcs.clamp(min=0) // size, arcs % size)[..., 1:], values
