"""The interface that losses and solvers see."""

from abc import ABC, abstractmethod
from math import inf

import torch
from torch import Tensor

from structlearn.errors import NotSupportedError
from structlearn.padding import trim
from structlearn.structures.checks import Fault, checked


class Structure(ABC):
    """A batch of B scored output spaces, with a cost Δ. It owns no parameters.

    A subclass defines `score`, `argmax`, `cost` and `loss_augmented_argmax`, and then works with
    every margin loss and solver. The likelihood also needs `log_partition`. Outputs are int64
    tensors of shape (B, ...), with -100 for padding.

    Attributes:
        exact: whether the two searches always find the maximum. Set it to False for an
            approximate search, and define `upper_bound` to keep the solvers' certificates.
    """

    exact: bool = True

    @abstractmethod
    def score(self, y: Tensor) -> Tensor:
        """F(x, y), differentiable: (B, ...) to (B,). A forbidden output scores `-inf`."""

    @abstractmethod
    def argmax(self) -> Tensor:
        """The output of highest score, (B, ...)."""

    @abstractmethod
    def cost(self, y_true: Tensor, y: Tensor) -> Tensor:
        """Δ(y_true, y), which is never negative and is 0 where they are equal: (B,)."""

    @abstractmethod
    def loss_augmented_argmax(self, y_true: Tensor) -> Tensor:
        """The output of highest `score(y) + cost(y_true, y)`, (B, ...)."""

    def upper_bound(self, y_true: Tensor | None = None) -> Tensor:
        """A number that no output's score exceeds, or with `y_true` its score plus cost: (B,)."""
        if not self.exact:
            raise self._lacks("upper_bound")
        best = self.argmax() if y_true is None else self.loss_augmented_argmax(y_true)
        score = self.score(best).detach()
        return score if y_true is None else score + self.cost(y_true, best).detach()

    def log_partition(self) -> Tensor:
        """The log of the sum of exp(score) over all outputs, differentiable: (B,)."""
        raise self._lacks("log_partition")

    def marginals(self) -> Tensor:
        """The probability of each part under softmax(score), differentiable: (B, ...)."""
        raise self._lacks("marginals")

    def log_prob(self, y: Tensor) -> Tensor:
        """`score(y) - log_partition()`: (B, ...) to (B,)."""
        return self.score(y) - self.log_partition()

    def entropy(self) -> Tensor:
        """The entropy of softmax(score) in nats, differentiable: (B,)."""
        raise self._lacks("entropy")

    def sample(self, n: int, generator: torch.Generator | None = None) -> Tensor:
        """Draw n outputs from softmax(score): (n, B, ...)."""
        raise self._lacks("sample")

    def topk(self, k: int) -> tuple[Tensor, Tensor]:
        """The k best outputs (k, B, ...) and their scores (k, B), best first.

        Where a row has fewer than k outputs, the surplus slots hold -100 and score `-inf`.
        """
        raise self._lacks("topk")

    def given(self, y: Tensor) -> "Structure":
        """This structure restricted to the outputs that agree with `y` wherever it is not -100."""
        raise self._lacks("given")

    def unbatch(self, y: Tensor) -> list[Tensor]:
        """The B outputs in `y`, each without its padding."""
        return [trim(output) for output in y]

    def _score_difference(self, y: Tensor, other: Tensor) -> Tensor:
        """F(y) − F(other), (B,), for outputs that are known to be sound."""
        return self.score(y) - self.score(other)

    # The losses, each (B,). A structure overrides these where it can fuse the steps.

    def _margin_loss(self, y_true: Tensor, with_cost: bool) -> Tensor:
        truth = self.score(y_true)
        truth = checked(truth, [forbidden_truth(truth)])
        rival = self.loss_augmented_argmax(y_true) if with_cost else self.argmax()
        lead = self.score(rival) - truth
        return lead + self.cost(y_true, rival) if with_cost else lead

    def _likelihood_loss(self, y_true: Tensor) -> Tensor:
        truth = self.score(y_true)
        return self.log_partition() - checked(truth, [forbidden_truth(truth)])

    def _partial_likelihood_loss(self, y_true: Tensor) -> Tensor:
        known = self.given(y_true).log_partition()
        return self.log_partition() - checked(known, [forbidden_truth(known)])

    def _lacks(self, method: str) -> NotSupportedError:
        return NotSupportedError(f"{type(self).__name__} does not offer {method}")


def forbidden_truth(scores: Tensor) -> Fault:
    """The fault of a true output that scores `-inf`, from its `scores` (B,)."""
    return Fault(scores == -inf, scores, "the true output of row {0} is forbidden: it scores -inf")
