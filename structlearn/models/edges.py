"""What the linear models of graphs share: their edges' weights, and a tree chosen from data."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from structlearn.errors import InputError
from structlearn.kernels.graph.ops import Method
from structlearn.models.base import LinearModel, zero_weights
from structlearn.padding import as_output
from structlearn.structures.pairwise import check_search


class EdgeModel(LinearModel):
    """Its `edge_weight` holds G tables (G, K, K), or if `attractive` G Potts scores (G,)."""

    def _add_edges(
        self,
        count: int,
        size: int,
        symmetric: bool,
        attractive: bool,
        method: Method,
        sweeps: int | None,
    ) -> None:
        check_search(method, sweeps, size)
        self.symmetric, self.attractive = symmetric, attractive
        self.method, self.sweeps = method, sweeps
        self.edge_weight = zero_weights(count) if attractive else zero_weights(count, size, size)
        self._nonnegative = ("edge_weight",) if attractive else ()

    def _tied(self, tables: Tensor) -> Tensor:
        """Weights as the edges use them, or their gradients: the map is its own transpose."""
        return (tables + tables.mT) / 2 if self.symmetric and not self.attractive else tables

    def _edge_options(self, scores: Tensor) -> dict[str, Any]:
        """The arguments of a `Graph` whose edges have these `scores`."""
        search = {"method": self.method, "sweeps": self.sweeps}
        return {"potts" if self.attractive else "pairwise": scores, **search, **self._options()}


def as_edges(edges: Any, name: str, size: int) -> Tensor:
    """Pairs of different nodes out of `size`, in any form, as (E, 2) int64 on the CPU."""
    pairs = as_output(edges, name).cpu()
    if pairs.numel() == 0:
        return pairs.view(0, 2)
    if pairs.dim() != 2 or pairs.shape[1] != 2:
        raise InputError(f"{name} has shape {tuple(pairs.shape)}, but must have shape (E, 2)")
    ends = pairs.numpy()
    for index in np.flatnonzero(((ends < 0) | (ends >= size)).any(1) | (ends[:, 0] == ends[:, 1])):
        raise InputError(
            f"{name}[{index}] is {ends[index].tolist()}, but an edge joins two different nodes "
            f"from 0 to {size - 1}"
        )
    return pairs


def chow_liu_tree(counts: Tensor) -> Tensor:
    """The tree (L-1, 2) over L variables that has the most mutual information on its edges.

    `counts` (L, L, K, K) says how often each two take each two values. See Chow and Liu (1968).
    """
    from scipy.sparse.csgraph import minimum_spanning_tree

    joint = counts / counts.sum((2, 3), keepdim=True)
    apart = joint.sum(2, keepdim=True) * joint.sum(3, keepdim=True)
    information = (joint * (joint / apart).log()).nansum((2, 3)).numpy(force=True)
    tree = minimum_spanning_tree(np.triu(1 + information.max() - information, 1))
    return torch.from_numpy(np.stack(tree.nonzero(), 1)).long()
