"""The tree kernels of `reference` for CUDA. Only the non-projective argmax leaves the card."""

from functools import partial
from typing import Any

from torch import Tensor

from structlearn.kernels.backends import through_the_cpu
from structlearn.kernels.dependencies import eisner, reference
from structlearn.kernels.dependencies.reference import flaws as flaws
from structlearn.kernels.dependencies.triton_matrix_tree import sum_trees
from structlearn.kernels.runtime.triton_tools import launch

# Longer sentences go to the CPU, whose search needs no table of T³ / 2 ways.
_LONGEST = 400


def _matrix_tree(
    scores: Tensor, single_root: bool, need_marginals: bool
) -> tuple[Tensor, Tensor | None]:
    rows, size, _ = scores.shape
    values, marginals = scores.new_empty(rows), scores.new_empty(scores.shape)
    width = max(64, 1 << (size - 1).bit_length())
    launch(
        sum_trees,
        (rows,),
        *(scores.contiguous(), scores.new_empty((rows, size + 3, size)), values, marginals),
        *(size, int(single_root), int(need_marginals)),
        HEIGHT=max(1024 // width, 1),
        WIDTH=width,
        num_warps=8,
    )
    return values, marginals if need_marginals else None


def _on_the_card(kernel: str, arguments: tuple[Any, ...], stays: bool, **searches: Any) -> Any:
    """The reference's `kernel` around Triton's `searches`, if it `stays`; or else Numba's."""
    if stays:
        return getattr(reference, kernel)(*arguments, **searches)
    return through_the_cpu("dependencies", kernel, *arguments)


def _fits(arcs: Tensor, projective: bool) -> bool:
    return projective and arcs.shape[1] - 1 <= _LONGEST


def best_tree(*arguments: Any) -> Any:
    """See `reference.best_tree`."""
    arcs, _, projective, _ = arguments
    return _on_the_card("best_tree", arguments, _fits(arcs, projective), engine="triton")


def log_partition(*arguments: Any) -> Any:
    """See `reference.log_partition`."""
    arcs, _, _, projective, *_ = arguments
    sums = partial(eisner.inside_outside, backend="triton") if projective else _matrix_tree
    stays = not projective or _fits(arcs, projective)
    return _on_the_card("log_partition", arguments, stays, sum_trees=sums)


def margin(*arguments: Any) -> Any:
    """See `reference.margin`."""
    arcs, _, _, projective, *_ = arguments
    return _on_the_card("margin", arguments, _fits(arcs, projective), engine="triton")
