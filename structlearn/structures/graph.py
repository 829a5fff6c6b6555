"""Labels on the nodes of any graph."""

from dataclasses import KW_ONLY, dataclass
from math import nan

import torch
from torch import Tensor

from structlearn.errors import InputError
from structlearn.kernels.backends import Backend
from structlearn.kernels.graph.ops import Method
from structlearn.kernels.graph.scores import GraphScores
from structlearn.padding import PAD
from structlearn.structures.checks import Fault, check_tensor
from structlearn.structures.nodes import LabelCosts
from structlearn.structures.pairwise import PairwiseLabelling
from structlearn.structures.tensors import as_pytree, cast


@as_pytree
@dataclass(eq=False)
class Graph(PairwiseLabelling):
    """Scores for B graphs of N nodes, each with one of K labels. An output is (B, N).

    An output scores the sum of its nodes' and its edges' scores, and `-inf` forbids a part. Edges
    may repeat. Finding the best output is NP-hard in general: `exact` says whether the search is
    sure to, and `upper_bound` how far off it can be. The log partition, marginals (B, N, K),
    entropy and samples need a graph of small width.

    Args:
        unary: (B, N, K).
        edges: pairs of nodes, (E, 2); or (B, E, 2), padded with pairs of -100.
        pairwise: (K, K), (E, K, K) or (B, E, K, K), as [label of the first end, of the second].
        potts: a number, (E,) or (B, E), added where both ends of an edge have the same label.
        mask: (B, N), bools or 0/1 integers. A masked node is not in the graph, nor are its edges.
        allowed, costs, validate: as in `Chain`.
        method: "cut", for two labels and edges that attract; "elimination", for a small width; or
            "messages", which is approximate. "auto" takes for each row the first that suits it.
        sweeps: the most that message passing makes. By default 500 in Numba, which stops early,
            and otherwise 100.
        backend: what passes messages and finds the log partition. The exact searches and the
            samples are always compiled code on the host.

    >>> triangle = torch.tensor([[0, 1], [1, 2], [2, 0]])
    >>> graph = Graph(torch.zeros(1, 3, 2), triangle, 1 - torch.eye(2))  # 1 where the ends differ
    >>> graph.score(graph.argmax()), graph.exact, graph.methods()
    (tensor([2.]), True, ['elimination'])
    """

    unary: Tensor
    edges: Tensor
    pairwise: Tensor | None = None
    _: KW_ONLY
    potts: Tensor | None = None
    mask: Tensor | None = None
    allowed: Tensor | None = None
    costs: LabelCosts = "hamming"
    method: Method = "auto"
    sweeps: int | None = None
    backend: Backend = "auto"
    validate: bool = True

    def __post_init__(self) -> None:
        check_tensor("unary", self.unary, "floats")
        if len(shape := tuple(self.unary.shape)) != 3 or shape[2] == 0:
            raise InputError(f"unary must have shape (B, N, K) with K ≥ 1, got {shape}")
        check_tensor("edges", self.edges, "integers", self.unary)
        found = tuple(self.edges.shape)
        if len(found) < 2 or found[-1] != 2 or found[:-2] not in ((), shape[:1]):
            raise InputError(
                f"edges has shape {found}, but must have shape (E, 2) or ({shape[0]}, E, 2) "
                f"to match unary of shape {shape}"
            )
        self._check_arguments((), self._edge_shape())

    def _edge_shape(self) -> tuple[int, ...]:
        return (self.edges.shape[-2],)

    def _edge_kinds(self) -> tuple[Tensor, Tensor]:
        """Which of `edges` join two nodes, and which neither do that nor are padding."""
        first, second = cast(self.edges, torch.int64).unbind(-1)
        inside = (first.minimum(second) >= 0) & (first.maximum(second) < self.unary.shape[1])
        sound = inside & (first != second)
        return sound, ~sound & ((first != PAD) | (second != PAD))

    def _ends(self) -> Tensor:
        ends = cast(self.edges, torch.int64).where(self._edge_kinds()[0][..., None], -1)
        return ends if ends.dim() == 3 else ends[None]

    def _scores(self) -> GraphScores:
        graph, bad = PairwiseLabelling._scores(self), self._edge_kinds()[1].any(-1)
        return graph._replace(unary=graph.unary.masked_fill(bad.view(-1, 1, 1), nan))

    def _setting_faults(self) -> list[Fault]:
        message = (
            "edges[{index}] is {value}, but an edge joins two different nodes from 0 to "
            f"{self.unary.shape[1] - 1}, or is [-100, -100] for padding"
        )
        fault = Fault(self._edge_kinds()[1], self.edges, message)
        return [fault, *PairwiseLabelling._setting_faults(self)]
