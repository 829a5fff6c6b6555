"""Linear models whose outputs are one class, a set of labels, or one of the listed candidates."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from structlearn.kernels.backends import Backend
from structlearn.kernels.linear.corpus import Corpus
from structlearn.kernels.runtime.compiled import Array
from structlearn.models.base import LinearModel, zero_weights
from structlearn.models.packed import Packed, pack_vectors
from structlearn.models.steps import sequences, sparse_rows
from structlearn.structures.candidates import CandidateCosts, Candidates
from structlearn.structures.chain import Chain, ChainCosts


class LinearCandidates(LinearModel):
    """w·φ(x, y) with φ written out. An x is (N, D), a row per candidate; a y is a row's index.

    N may differ between examples, and x may be sparse. The parameter is `weight`, (D,).

    Args:
        num_features: D.
        costs, backend, validate: passed on to the `Candidates`.

    >>> model = sl.models.LinearCandidates(2)
    >>> result = sl.solvers.Perceptron().fit(model, [torch.eye(2)], [1])
    >>> sl.predict(model, [torch.tensor([[3.0, 0], [1, 1], [0, 2]])])
    [tensor(2)]
    """

    def __init__(
        self,
        num_features: int,
        *,
        costs: CandidateCosts = None,
        backend: Backend = "auto",
        validate: bool = True,
    ) -> None:
        super().__init__(costs, backend, validate, num_features=num_features)
        self.weight = zero_weights(num_features)

    def forward(self, xs: Sequence[Any]) -> Candidates:
        """The candidates of B matrices (N_i, D)."""
        packed = Packed.of(xs, len(self.weight), self.weight)
        scores, mask = packed.unpack(packed.times(self.weight[:, None])[:, 0])
        return Candidates(scores, mask=mask, **self._options())

    def _differences(self, xs: Sequence[Any], y_true: Tensor, y: Tensor) -> list[Tensor]:
        packed = Packed.of(xs, len(self.weight), self.weight)
        first = torch.from_numpy(packed.bounds[:-1]).to(y.device)
        return [packed.rows_at(first + y_true) - packed.rows_at(first + y)]


class MultiClass(LinearModel):
    """One of K classes; with the hinge, the Crammer-Singer SVM. An x is (F,), and a y a class.

    The parameter is `weight`, (F, K). There is no bias.

    Args:
        num_features, num_classes: F and K.
        costs: (K, K), indexed [true, predicted]; by default every mistake costs 1.
        sparse_grad: as in `LinearChain`.
        backend, validate: passed on to the `Candidates`.

    >>> model, xs = sl.models.MultiClass(3, 3), torch.eye(3)
    >>> result = sl.solvers.FrankWolfe().fit(model, xs, [2, 0, 1])
    >>> model(xs).argmax()
    tensor([2, 0, 1])
    """

    def __init__(
        self,
        num_features: int,
        num_classes: int,
        *,
        costs: CandidateCosts = None,
        sparse_grad: bool = False,
        backend: Backend = "auto",
        validate: bool = True,
    ) -> None:
        super().__init__(
            costs, backend, validate, num_features=num_features, num_classes=num_classes
        )
        self.sparse_grad = sparse_grad
        self.weight = zero_weights(num_features, num_classes)

    def forward(self, xs: Sequence[Any]) -> Candidates:
        """The classes of B dense or sparse vectors (F,), or of one matrix (B, F)."""
        scores = pack_vectors(xs, self.weight).times(self.weight, self.sparse_grad)
        return Candidates(scores, **self._options())

    def _corpus(self, xs: Sequence[Any], ys: list[Array], known: list[Array]) -> Corpus | None:
        """Each example as a chain of one position."""
        classes, costs = self.weight.shape[1], self.costs
        if costs is not None:
            if not isinstance(costs, Tensor) or costs.shape != (classes, classes):
                return None
            if not (costs.isfinite() & (costs >= 0)).all() or costs.diagonal().any():
                return None
        if not isinstance(xs, list) or any(y.ndim for y in ys):  # other sequences may be lazy
            return None
        barriers = self.weight.new_zeros(classes + 2, classes)
        return sequences(
            pack_vectors(xs, self.weight), ys, known, self.weight, False, barriers, costs
        )


class MultiLabel(LinearModel):
    """Any subset of L labels. An x is (F,), and a y is (L,) of zeros and ones.

    A label that is on scores `x @ weight[:, label]`. There is no bias.

    Args:
        num_features, num_labels: F and L.
        chained: whether to also learn `transitions` (L-1, 2, 2), a score for each joint value of
            two neighbouring labels.
        costs: as in `Chain`, over the two values. `torch.tensor([1, 3])` makes a missed label cost
            three times as much as a spurious one.
        sparse_grad: as in `LinearChain`.
        backend, validate: passed on to the `Chain`.

    >>> model, xs = sl.models.MultiLabel(2, 3), torch.eye(2)
    >>> result = sl.solvers.Perceptron().fit(model, xs, [[1, 0, 1], [0, 1, 1]])
    >>> sl.predict(model, xs)
    [tensor([1, 0, 1]), tensor([0, 1, 1])]
    """

    _weight_names = ("weight", "transitions")

    def __init__(
        self,
        num_features: int,
        num_labels: int,
        *,
        chained: bool = False,
        costs: ChainCosts = "hamming",
        sparse_grad: bool = False,
        backend: Backend = "auto",
        validate: bool = True,
    ) -> None:
        super().__init__(costs, backend, validate, num_features=num_features, num_labels=num_labels)
        self.sparse_grad = sparse_grad
        self.weight = zero_weights(num_features, num_labels)
        self.transitions = zero_weights(num_labels - 1, 2, 2) if chained else None

    def forward(self, xs: Sequence[Any]) -> Chain:
        """Chains of L positions, from B dense or sparse vectors (F,) or one matrix (B, F)."""
        scores = pack_vectors(xs, self.weight).times(self.weight, self.sparse_grad)
        emissions = torch.stack([torch.zeros_like(scores), scores], 2)
        if self.transitions is None:
            return Chain(emissions, scores.new_zeros(2, 2), **self._options())
        return Chain(emissions, self.transitions.expand(len(scores), -1, -1, -1), **self._options())

    def _differences(self, xs: Sequence[Any], y_true: Tensor, y: Tensor) -> list[Tensor]:
        x = pack_vectors(xs, self.weight).rows_at(torch.arange(len(y), device=y.device))
        if x.is_sparse:
            values = x._values()[:, None] * (y_true - y)[x._indices()[0]]
            differences = [sparse_rows(x._indices(), values, len(y), self.weight)]
        else:
            differences = [x[:, :, None] * (y_true - y)[:, None]]
        if self.transitions is not None:
            plus, minus = (one_hot(2 * v[:, :-1] + v[:, 1:], 4) for v in (y_true, y))
            differences.append(plus - minus)
        return differences
