"""Labels on nodes, with a score for the pair of labels on each edge."""

from abc import abstractmethod
from collections.abc import Sequence
from math import inf, nan
from typing import Self, get_args

import torch
from torch import Tensor
from torch.nn.functional import pad

from structlearn.errors import InputError
from structlearn.kernels import logspace
from structlearn.kernels.backends import Backend, check_backend
from structlearn.kernels.graph import ops
from structlearn.kernels.graph.ops import Method
from structlearn.kernels.graph.scores import GraphScores, edge_counts, edge_score
from structlearn.padding import PAD
from structlearn.structures.checks import check_argument, check_count
from structlearn.structures.mps import on_the_cpu
from structlearn.structures.nodes import NodeLabelling
from structlearn.structures.tensors import cast, score_fields, shallow_copy


def check_search(method: str, sweeps: int | None, num_labels: int) -> None:
    """Raise unless `method` names a search that can take this many labels."""
    if method not in get_args(Method):
        raise InputError(f"method must be one of {get_args(Method)}, got {method!r}")
    if method == "cut" and num_labels != 2:
        raise InputError(f"method='cut' needs two labels, but there are {num_labels}")
    if sweeps is not None:
        check_count("sweeps", sweeps)


class PairwiseLabelling(NodeLabelling):
    """What `Graph` and `Grid` share: all but the shapes of their arguments."""

    unary: Tensor
    pairwise: Tensor | None
    potts: Tensor | None
    method: Method
    sweeps: int | None
    backend: Backend

    scores = score_fields("unary", "pairwise", "potts")

    @abstractmethod
    def _ends(self) -> Tensor:
        """The edges as `GraphScores` has them, before the mask. Nodes are numbered flat."""

    @abstractmethod
    def _edge_shape(self) -> tuple[int, ...]:
        """The shape of one number for each edge of a row."""

    def _width(self) -> int:
        """That of a grid, or 0."""
        return 0

    @property
    def exact(self) -> bool:
        """Whether every row is searched by elimination or by a cut, and so without fail."""
        stated: bool | None = vars(self).get("exact")
        return "messages" not in self.methods() if stated is None else stated

    @exact.setter
    def exact(self, exact: bool) -> None:
        vars(self)["exact"] = exact

    @on_the_cpu
    def methods(self) -> list[str]:
        """The search of each row: "elimination", "cut" or "messages"."""
        names: list[str] = ops.choose(self._scores(), self.method, self._width()).tolist()
        return names

    @on_the_cpu
    def upper_bound(self, y_true: Tensor | None = None) -> Tensor:
        """A number that no output's score exceeds, or with `y_true` its score plus cost: (B,).

        For a row whose search is exact it is the maximum. It is rounded upwards.
        """
        wide = self._with_scores([scores.detach().double() for scores in self._tensors()])
        if y_true is not None:
            self._require_own_costs("upper_bound")
            y_true = self._output(y_true, "y_true")
            wide = wide._with_costs(y_true, partial=False)
        best, others = wide._solve()
        bound = wide._score(best).maximum(others)
        rounded = bound.to(self._dtype())
        above = rounded.nextafter(torch.full_like(rounded, inf))
        return self._checked(above.where(rounded < bound, rounded), y_true=y_true)

    def parts(self, y: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        """How often each row of `y` uses each of `scores`; all have a batch axis."""
        y = self._output(y, "y")
        tables, same = edge_counts(self._scores(), y.flatten(1))
        return NodeLabelling.parts(self, y), *self._as_edge_scores(tables, same)

    def search(self, scores: Tensor | Sequence[Tensor]) -> Tensor:
        return self._with_scores([scores] if isinstance(scores, Tensor) else scores)._solve()[0]

    def _check_arguments(self, *shared: tuple[int, ...]) -> None:
        """Check all but `unary`. `shared` lists the leading axes of `pairwise` that lack B."""
        unary, edges = self.unary, self._edge_shape()
        rows, size = unary.shape[0], unary.shape[-1]
        if self.pairwise is not None:
            shapes = [(*axes, size, size) for axes in (*shared, (rows, *edges))]
            check_argument(
                "pairwise", self.pairwise, "floats", unary, "the edges, and unary", *shapes
            )
        if isinstance(self.potts, int | float):
            wide = torch.promote_types(unary.dtype, torch.float32)
            self.potts = unary.new_full((), self.potts, dtype=wide)
        if self.potts is not None:
            shapes = [(), edges, (rows, *edges)]
            check_argument("potts", self.potts, "floats", unary, "the edges, and unary", *shapes)
        self._check_options("unary", unary)
        check_search(self.method, self.sweeps, size)
        check_backend(self.backend)

    def _has_rows(self, scores: Tensor, label_axes: int) -> bool:
        """Whether the edges' `scores`, which end in `label_axes` axes of K, have a batch axis."""
        return scores.dim() > label_axes + len(self._edge_shape())

    def _as_edge_scores(self, tables: Tensor, same: Tensor | None) -> list[Tensor]:
        """Counts (B, G, K, K) and (B, E) as `pairwise` and `potts` are, but with a batch axis."""
        counts, rows = [], tables.shape[:1]
        if (scores := self.pairwise) is not None:
            shape = scores.shape if self._has_rows(scores, 2) else rows + scores.shape
            counts.append(tables.reshape(shape))
        if self.potts is not None and same is not None:
            counts.append(
                same.view(*rows, *self._edge_shape()) if self.potts.dim() else same.sum(1)
            )
        return counts

    def _allowed_unary(self, dtype: torch.dtype) -> Tensor:
        unary = cast(self.unary, dtype)
        return unary if self.allowed is None else unary.where(self.allowed, -inf)

    def _scores(self) -> GraphScores:
        """What the kernels take. To them a masked node has no edge, and only the label 0."""
        dtype, size, ends = self._dtype(), self.unary.shape[-1], self._ends()
        unary = self._allowed_unary(dtype).flatten(1, -2)
        if self.mask is not None:
            mask, only_first = self._mask().flatten(1), unary.new_full((size,), -inf)
            only_first[:1].zero_()
            unary, flat = unary.where(mask[:, :, None], only_first), ends.flatten(1) + 1
            present = pad(mask, (1, 0)).gather(1, flat.expand(mask.shape[0], -1))
            ends = ends.where((present[:, ::2] & present[:, 1::2])[:, :, None], -1)
        tables, potts = unary.new_zeros(1, 1, size, size), self.potts
        if self.pairwise is not None:
            tables = cast(self.pairwise, dtype)
            tables = (tables if self._has_rows(tables, 2) else tables[None])[:, None].flatten(1, -3)
        if potts is not None:
            potts = cast(potts if self._has_rows(potts, 0) else potts[None], dtype)
            potts = potts[:, None].flatten(1).expand(-1, ends.shape[1])
        return GraphScores(unary, tables, potts, ends)

    def _solve(self) -> tuple[Tensor, Tensor]:
        """The best outputs found, and (B,) what no other output exceeds: see `ops.search`."""
        settings = self.method, self.sweeps or 0, self._width(), self.backend
        labels, others = ops.search(*self._scores(), *settings)
        return self._masked(labels.view(self.unary.shape[:-1])), others

    def _masked(self, labels: Tensor) -> Tensor:
        return labels if self.mask is None else labels.where(self._mask(), PAD)

    def _score(self, y: Tensor) -> Tensor:
        graph, nodes = self._scores(), self.unary.dim() - 2
        total = self._sum(graph.unary.view(self.unary.shape), y, 0)
        total = total + edge_score(graph, y.flatten(-nodes))
        return total.masked_fill(self._is_absent(y), -inf)

    def _centred(self) -> Self:
        centred = [logspace.centre(self._allowed_unary(torch.float64), -1)[0]]
        if self.pairwise is not None:
            centred.append(logspace.centre(self.pairwise.double(), -2, -1)[0])
        return self._with_scores(centred if self.potts is None else [*centred, self.potts.double()])

    def _maximum(self, y_true: Tensor | None, partial: bool) -> Tensor:
        if type(self).search is not PairwiseLabelling.search:
            return super()._maximum(y_true, partial)
        searched = self if y_true is None else self._with_costs(y_true, partial)
        best, others = searched._solve()
        return searched._score(best).masked_fill(others.isnan(), nan)

    def _margin_loss(self, y: Tensor, with_cost: bool, partial: bool) -> Tensor:
        lenient = shallow_copy(self)  # finding out whether the search is exact would take time
        lenient.exact = not self._derived and self.exact
        return NodeLabelling._margin_loss(lenient, y, with_cost, partial)

    def _log_partition(self) -> Tensor:
        graph, shift = self._scores().without_potts()
        return ops.log_partition(*_for_sums(graph), self.backend) + shift

    def _marginals(self) -> tuple[Tensor, Sequence[Tensor]]:
        graph = self._centred()._scores()
        merged, _ = graph.without_potts()  # centred tables have no shift
        total, nodes, tables = ops.log_partition.with_gradients(*_for_sums(merged), self.backend)
        same = None
        if graph.potts is not None:  # each edge had a table of its own
            same = tables.diagonal(dim1=2, dim2=3).sum(2)
            shared = tables.new_zeros(tables.shape[0], *graph.tables.shape[1:])
            tables = shared.index_add(1, graph.table_of_edges(), tables)
        nodes = nodes.view(self.unary.shape).where(self._mask()[..., None], 0)
        return total, [nodes, *self._as_edge_scores(tables, same)]

    def _sample(self, n: int, generator: torch.Generator | None) -> Tensor:
        graph = self._scores()
        rows, size, _ = graph.unary.shape
        uniforms = graph.unary.new_empty(rows, n, size, dtype=torch.float64)
        drawn = ops.sample(*graph, uniforms.uniform_(generator=generator))
        return self._masked(drawn.transpose(0, 1).reshape(n, *self.unary.shape[:-1]))


def _for_sums(graph: GraphScores) -> tuple[Tensor, Tensor, Tensor]:
    unary, tables, _, ends = graph
    return unary, tables.expand(unary.shape[0], -1, -1, -1), ends
