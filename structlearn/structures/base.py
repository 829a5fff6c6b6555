"""The interface that losses and solvers see."""

from abc import ABC, abstractmethod
from math import inf, nan
from typing import ClassVar

import torch
from torch import Tensor

from structlearn.errors import NotSupportedError
from structlearn.kernels.runtime.custom_ops import Reduction
from structlearn.padding import trim
from structlearn.structures.checks import Fault, checked


class Structure(ABC):
    """A batch of B scored output spaces, with a cost Δ. It owns no parameters.

    Most structures are sums over parts, and are shortest as a `PartStructure`. Any other defines
    `score`, `argmax`, `cost` and `loss_augmented_argmax`, and then works with every margin loss and
    solver. The likelihood also needs `log_partition`. Outputs are int64 tensors of shape (B, ...),
    with -100 for padding.

    Attributes:
        exact: whether the two searches always find the maximum. Set it to False for an
            approximate search, and define `upper_bound` to keep the solvers' certificates.

    >>> s = sl.Candidates(torch.tensor([[2.0, 1.5]]))  # any structure
    >>> y = s.argmax()
    >>> y, s.score(y), s.loss_augmented_argmax(y)
    (tensor([0]), tensor([2.]), tensor([1]))
    """

    exact: bool = True
    _fuses: ClassVar[bool] = False  # whether the losses may try `_fused_loss`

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
        return score if y_true is None else score + self.cost(y_true, best).detach().nan_to_num()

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
        """This structure restricted to the outputs that agree with `y` wherever it is not -100.

        `given(y).argmax()` is forced decoding.
        """
        raise self._lacks("given")

    def unbatch(self, y: Tensor) -> list[Tensor]:
        """The B outputs in `y`, each without its padding."""
        return [trim(output) for output in y]

    def _score_difference(self, y: Tensor, other: Tensor) -> Tensor:
        """F(y) − F(other), (B,), for outputs that are known to be sound."""
        return self.score(y) - self.score(other)

    def _compare(self, y: Tensor, found: Tensor, with_cost: bool) -> tuple[Tensor, Tensor, Tensor]:
        """F(y), F(found) and Δ or 0, each (B,), for what a search has `found` against `y`."""
        truth = self.score(y)
        costs = self.cost(y, found).detach() if with_cost else torch.zeros_like(truth)
        return truth, self.score(found), costs

    def _partial_argmax(self, y_known: Tensor) -> Tensor:
        """The argmax of the score plus the cost over the parts of `y_known` that are not -100."""
        return self.loss_augmented_argmax(y_known)

    def _partial_cost(self, y_known: Tensor, y: Tensor) -> Tensor:
        """Δ over the parts of `y_known` that are not -100, (B,)."""
        return self.cost(y_known, y)

    # The losses, each (B,), from the public methods alone.

    def _margin_loss(self, y: Tensor, with_cost: bool, partial: bool) -> Tensor:
        truth = self.given(y).argmax() if partial else y
        true_score = self.score(truth)
        faults = [forbidden_truth(true_score)]
        if partial:
            best, owed = self._partial_argmax(y), self._partial_cost(y, truth)
            message = "the cost of row {0} counts unknown parts: it is {value} where y agrees"
            faults.append(Fault(owed > 0, owed, message))
        else:
            best = self.loss_augmented_argmax(y) if with_cost else self.argmax()
        margins = self.score(best) - true_score
        if with_cost:
            margins = margins + (self._partial_cost if partial else self.cost)(y, best)
        if self.exact:
            faults.append(missed_maximum(margins, true_score, with_cost))
            margins = margins.masked_fill(margins == -inf, nan)  # the search found nothing
        return checked(margins.clamp(min=0), faults)

    def _likelihood_loss(self, y: Tensor, margin: bool, partial: bool) -> Tensor:
        if margin:
            raise self._lacks("crf_loss(margin=True), which needs a cost that is a sum over parts")
        truth = self.given(y).log_partition() if partial else self.score(y)
        return (self.log_partition() - checked(truth, [forbidden_truth(truth)])).clamp(min=0)

    def _fused_loss(self, name: str, y: Tensor, reduction: Reduction) -> Tensor | None:
        """The loss "hinge", "perceptron", "crf" or "softmax-margin", if one kernel gives it."""
        return None

    def _is_on_mps(self) -> bool:
        """Whether the searches must move to the CPU: see `mps`."""
        return False

    def _lacks(self, method: str) -> NotSupportedError:
        return NotSupportedError(f"{type(self).__name__} does not offer {method}")


def forbidden_truth(scores: Tensor) -> Fault:
    """The fault of a true output that scores `-inf`, from its `scores` (B,)."""
    return Fault(scores == -inf, scores, "the true output of row {0} is forbidden: it scores -inf")


def missed_maximum(margins: Tensor, true_scores: Tensor, with_cost: bool) -> Fault:
    """The fault of a search whose answer is below the true output by more than rounding."""
    rounding = max(1e-4, 4 * torch.finfo(margins.dtype).eps) * (1 + true_scores.abs())
    message = (
        f"in row {{0}}, {'loss_augmented_' if with_cost else ''}argmax returned an output that "
        "scores {value:.4g} below the true output, so the search is not exact. If it is "
        "approximate, set exact = False on the structure"
    )
    return Fault((margins < -rounding) & (margins > -inf), -margins, message)
