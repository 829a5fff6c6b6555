"""Which graphs are narrow enough for elimination."""

from collections.abc import Iterator
from math import log

import numpy as np
import torch
from torch.nn.functional import max_pool2d

from structlearn.errors import NotSupportedError
from structlearn.kernels.graph.numba_order import Plan, plan
from structlearn.kernels.graph.scores import GraphScores
from structlearn.kernels.runtime.compiled import Array, as_array

# How many table entries a graph may need beyond its edges' shares: where message passing could
# stand in, and where nothing could.
_SPARE, _MOST_SPARE = 2**20, 2**24


def _share(num_labels: int) -> int:
    """The table entries that an edge may need: about the work of passing messages along it."""
    return max(64 * num_labels**2, 2**10)


def are_narrow(graph: GraphScores, width: int) -> Array:
    """Whether elimination is the better search, for each row of `ends`. See `pass_messages`."""
    _, size, num_labels = graph.unary.shape
    narrow, share = np.ones(len(graph.ends), bool), _share(num_labels)
    side = int(log(_SPARE + share, max(num_labels, 2)))
    if width > side and size // width > side:  # a whole square of that side needs too large a table
        gaps = (~graph.live).view(len(narrow), 2, -1, width).any(1, keepdim=True)
        narrow = as_array(max_pool2d(gaps.to(torch.float32), side).flatten(1).all(1))
    ends = as_array(graph.ends) if narrow.any() else narrow
    for row in np.flatnonzero(narrow):
        narrow[row] = plan(ends[row], size, num_labels, _SPARE, share).work >= 0
    return narrow


def plans(graph: GraphScores) -> Iterator[tuple[slice, Plan]]:
    """The rows that share each graph, and its plan. Raises for one that is too wide."""
    (rows, size, num_labels), ends = graph.unary.shape, as_array(graph.ends)
    for row, own in enumerate(ends if rows else [np.empty((0, 2), np.int64)]):
        found = plan(own, size, num_labels, _MOST_SPARE, _share(num_labels))
        if found.work < 0:
            raise NotSupportedError(
                f"the graph of row {row} is too wide for variable elimination with {num_labels} "
                "labels, so its log partition, marginals, entropy, samples and crf_loss are out "
                "of reach. Train with hinge_loss, and search with method='auto'"
            )
        yield slice(row, row + 1) if len(ends) > 1 else slice(0, rows), found
