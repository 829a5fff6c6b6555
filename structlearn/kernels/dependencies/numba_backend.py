"""The tree kernels of `reference`, compiled for the CPU: tensors in, tensors out."""

import numpy as np
import torch
from torch import Tensor

from structlearn.kernels.dependencies import numba_edmonds, numba_eisner, numba_matrix_tree, trees
from structlearn.kernels.dependencies.numba_trees import find_flaws
from structlearn.kernels.runtime.compiled import Array, as_array
from structlearn.kernels.runtime.threads import run_rows
from structlearn.padding import PAD


def _nanoseconds(arcs: Array, per_arc: float, per_triple: float) -> float:
    rows, size, _ = arcs.shape
    return float(rows * size**2 * (per_arc + per_triple * size))


def flaws(heads: Tensor, lengths: Tensor, projective: bool, single_root: bool) -> Tensor:
    """See `reference.flaws`."""
    return torch.from_numpy(find_flaws(as_array(heads), as_array(lengths), projective, single_root))


def best_tree(arcs: Tensor, lengths: Tensor, projective: bool, single_root: bool) -> Tensor:
    """See `reference.best_tree`."""
    scores = as_array(arcs)
    heads = np.full((len(scores), scores.shape[1] - 1), PAD)
    search = (numba_eisner if projective else numba_edmonds).best_tree_rows
    work = _nanoseconds(scores, 3, 0.06 if projective else 0)
    run_rows(search, len(scores), work, scores, as_array(lengths), single_root, heads)
    return torch.from_numpy(heads)


def log_partition(
    arcs: Tensor, lengths: Tensor, projective: bool, single_root: bool, need_gradients: bool
) -> tuple[Tensor, Tensor]:
    """See `reference.log_partition`."""
    scores, counts = as_array(arcs), as_array(lengths)
    values = np.empty(len(scores))
    gradient = np.zeros(scores.shape if need_gradients else (0, 0, 0), scores.dtype)
    sum_trees = (numba_eisner if projective else numba_matrix_tree).log_partition_rows
    work = _nanoseconds(scores, 5, 0.2 if need_gradients else 0.06)
    run_rows(sum_trees, len(scores), work, scores, counts, single_root, values, gradient)
    found = torch.from_numpy(values), torch.from_numpy(gradient)
    if not need_gradients:
        return trees.results(arcs, lengths, found[0], None)
    return trees.results(arcs, lengths, *found) if np.isnan(values).any() else found
