"""Linear models whose outputs are one class, a set of labels, or one of the listed candidates."""

from collections.abc import Sequence
from typing import Any

import torch

from structlearn.kernels.backends import Backend
from structlearn.models.base import LinearModel, zero_weights
from structlearn.models.packed import Packed, score_vectors
from structlearn.structures.candidates import CandidateCosts, Candidates
from structlearn.structures.chain import Chain, ChainCosts


class LinearCandidates(LinearModel):
    """w·φ(x, y) with φ written out. An x is (N, D), a row per candidate; a y is a row's index.

    N may differ between examples, and x may be sparse. The parameter is `weight`, (D,).

    Args:
        num_features: D.
        costs, backend, validate: passed on to the `Candidates`.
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


class MultiClass(LinearModel):
    """One of K classes; with the hinge, the Crammer-Singer SVM. An x is (F,), and a y a class.

    The parameter is `weight`, (F, K). There is no bias.

    Args:
        num_features, num_classes: F and K.
        costs: (K, K), indexed [true, predicted]; by default every mistake costs 1.
        sparse_grad: as in `LinearChain`.
        backend, validate: passed on to the `Candidates`.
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
        return Candidates(score_vectors(xs, self.weight, self.sparse_grad), **self._options())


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
    """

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
        scores = score_vectors(xs, self.weight, self.sparse_grad)
        emissions = torch.stack([torch.zeros_like(scores), scores], 2)
        if self.transitions is None:
            return Chain(emissions, scores.new_zeros(2, 2), **self._options())
        return Chain(emissions, self.transitions.expand(len(scores), -1, -1, -1), **self._options())
