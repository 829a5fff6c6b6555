"""A model with its training data: the objective, and the searches that solvers ask for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from structlearn.errors import InputError, StructlearnError
from structlearn.kernels.runtime.compiled import Array, as_array
from structlearn.losses import crf_loss, hinge_loss, perceptron_loss
from structlearn.models.inference import Inputs, by_position, run_model
from structlearn.models.packed import Packed
from structlearn.padding import as_output, pad, trim
from structlearn.solvers.shared.ranks import Ranks
from structlearn.solvers.weights import Weights
from structlearn.structures.base import Structure

LOSSES: dict[str, Callable[..., Tensor]] = {
    "hinge": hinge_loss,
    "crf": crf_loss,
    "perceptron": perceptron_loss,
}
_Answer = TypeVar("_Answer")


@dataclass(frozen=True)
class Batch:
    """B examples: their indices (B,), true outputs (B, ...) and weights (B,) float64."""

    indices: Array
    y: Tensor
    sample_weight: Tensor
    xs: Any = None  # kept only where putting the inputs together takes work


class Problem:
    """The n examples of this rank. Every error that it raises names the example at fault."""

    def __init__(
        self,
        model: nn.Module,
        xs: Sequence[Any],
        ys: Sequence[Any],
        sample_weight: Any,
        batch_size: int | None,
        process_group: Any,
    ) -> None:
        self.model, self.batch_size = model, batch_size
        self.device = Inputs(model, []).device
        self.ranks = Ranks(process_group, self.device)
        with self.ranks.together():
            self.weights, self.inputs = Weights(model), Inputs(model, xs)
            self.ys = [
                as_output(y, f"ys[{index}]") for index, y in enumerate(by_position(ys, "ys"))
            ]
            if len(self.inputs) != len(self.ys):
                raise InputError(f"xs has {len(self.inputs)} examples, but ys has {len(self.ys)}")
            self.sample_weight = _checked_weights(sample_weight, len(self.ys))
        self._length_checked = np.zeros(len(self), bool)
        self.count, self.total_weight = self.ranks.total(len(self), self.sample_weight.sum())
        if self.count == 0:
            raise InputError("xs is empty: there is nothing to fit")
        if self.total_weight == 0:
            raise InputError("sample_weight is zero for every example")

    def __len__(self) -> int:
        return len(self.ys)

    @cached_property
    def lengths(self) -> Array:
        """The length of each true output, (n,)."""
        return np.array([y.shape[0] if y.dim() else 1 for y in self.ys], np.int64)

    @cached_property
    def batches(self) -> list[Batch]:
        """Batches that cover the examples, with like lengths together."""
        return [self.batch(indices) for indices in self.inputs.group(self.batch_size, self.lengths)]

    def batch(self, indices: Array) -> Batch:
        """The examples at `indices`."""
        y = pad([self.ys[index] for index in indices.tolist()]).to(self.device)
        weights = torch.from_numpy(self.sample_weight[indices]).to(self.device)
        packed = isinstance(self.inputs.xs, Packed)
        return Batch(indices, y, weights, self.inputs.take(indices) if packed else None)

    def shuffled(self, size: int, random: np.random.Generator) -> Iterator[Array]:
        """The indices of batches in a random order, with like lengths together."""
        order, pool = random.permutation(len(self)), 50 * size
        order = order[np.lexsort((self.lengths[order], np.arange(len(order)) // pool))]
        for begin in random.permutation(range(0, len(order), size)):
            yield order[begin : begin + size]

    def ask(self, batch: Batch, question: Callable[[Structure, Tensor], _Answer]) -> _Answer:
        """`question(structure, y_true)` at the model's weights."""
        try:
            xs = self.inputs.take(batch.indices) if batch.xs is None else batch.xs
            structure = run_model(self.model, xs)
            answer = question(structure, batch.y)
            self._check_lengths(batch, structure)
            return answer
        except StructlearnError as error:
            if len(batch.indices) == 1:
                error.args = (f"example {batch.indices[0]}: {error}", *error.args[1:])
                raise
            failure = error
        for index in batch.indices:  # the example at fault fails alone too
            self.ask(self.batch(index[None]), lambda s, y: (s.score(y), hinge_loss(s, y)))
        raise failure

    def _check_lengths(self, batch: Batch, structure: Structure) -> None:
        """Refuse a y that is too long for its x, which a batch's padding would hide."""
        if batch.y.dim() > 1 and len(batch.y) > 1 and not self._length_checked[batch.indices].all():
            self._length_checked[batch.indices] = True
            read = np.array([y.shape[0] if y.dim() else 1 for y in structure.unbatch(batch.y)])
            for index in batch.indices[read != self.lengths[batch.indices]]:
                self.ask(self.batch(index[None]), lambda s, y: s.score(y))

    def losses(self, batch: Batch, loss: str) -> Tensor:
        """The loss of each example, (B,), differentiable and known to be finite."""
        losses = self.ask(batch, lambda s, y: LOSSES[loss](s, y, "none"))
        if not (losses.isfinite() & (losses >= 0)).all():
            if loss != "crf":
                self.search(batch, with_cost=loss == "hinge")  # tells a fault from rounding
            self._require_finite(batch, losses)
        return losses

    def search(self, batch: Batch, with_cost: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        """The most violated outputs (B, ...), their differentiable violations and costs (B,)."""

        def question(s: Structure, y: Tensor) -> tuple[Tensor, ...]:
            rivals, truth = s.loss_augmented_argmax(y) if with_cost else s.argmax(), s.score(y)
            costs = s.cost(y, rivals).detach() if with_cost else torch.zeros_like(truth)
            return rivals, s.score(rivals) - truth + costs, costs, truth.detach()

        rivals, violations, costs, truth = self.ask(batch, question)
        if not (violations.isfinite() & (violations >= -1e-4 * (1 + truth.abs()))).all():
            self.ask(batch, hinge_loss)  # says where, if a true output is forbidden
            self._require_finite(batch, violations)
            worst = int((violations / (1 + truth.abs())).argmin())
            raise InputError(
                f"example {batch.indices[worst]}: {'loss_augmented_' * with_cost}argmax returned "
                f"an output that scores {-violations[worst].item():.4g} below the true output, "
                "so the search is not exact"
            )
        return rivals, violations, costs

    def _require_finite(self, batch: Batch, values: Tensor) -> None:
        for index in batch.indices[~as_array(values.isfinite())][:1]:
            cause = "its features" if np.isfinite(self.weights.half_square()) else "the weights"
            raise InputError(
                f"example {index}: a score is not finite; {cause} hold NaN or infinity"
            )

    def own_output(self, index: int, padded: Tensor) -> Tensor:
        """A row of a batch's outputs, cut to the shape that example `index` has alone."""
        return trim(padded, int(self.lengths[index]))

    def constraint(
        self, index: int, output: Tensor, cost: float | None = None
    ) -> tuple[Array, Array, float]:
        """One example's ψ = φ(x, y*) − φ(x, y), sparse, and its violation at present.

        An output that comes with its `cost` is from `search`, and is not checked again.
        """
        rival = output[None].to(self.device)

        def question(s: Structure, y: Tensor) -> tuple[Tensor, float]:
            known = s.cost(y, rival).item() if cost is None else cost
            return s._score_difference(y, rival), known

        with torch.enable_grad():
            margin, known = self.ask(self.batch(np.array([index])), question)
            indices, values = self.weights.sparse_gradient(margin.sum())
        if not np.isfinite(values).all():
            raise InputError(f"example {index}: its features hold NaN or infinity")
        return indices, values, known - margin.item()

    def total_loss(self, loss: str, gradient: Tensor | None = None) -> float:
        """Σ sample_weight · loss over all ranks. Its gradient replaces `gradient` (D,) if given."""
        total = 0.0
        if gradient is not None:
            gradient.zero_()
        with self.ranks.together(), torch.set_grad_enabled(gradient is not None):
            for batch in self.batches:
                value = self.losses(batch, loss).double() @ batch.sample_weight
                total += value.item()
                if gradient is not None:
                    self.weights.add_gradient(value, gradient)
        if gradient is not None:
            self.ranks.add(gradient)
        return self.ranks.total(total)[0]

    @cached_property
    def fingerprint(self) -> Array:
        """Numbers that change with the data, the costs or the model, whatever type an x has.

        They are random projections of each example's score and hinge at fixed weights.
        """
        before, signature = self.weights.saved(), np.zeros((3, len(self)))
        signature[2] = self.sample_weight
        self.weights.write(self.weights.probe(0.1))
        try:
            with self.ranks.together(), torch.no_grad():
                for batch in self.batches:
                    found = self.ask(batch, lambda s, y: [s.score(y), hinge_loss(s, y, "none")])
                    signature[:2, batch.indices] = as_array(torch.stack(found).double())
        finally:
            self.weights.write(before)
        signs = np.random.default_rng(self.ranks.rank).choice([-1.0, 1.0], (len(self), 4))
        columns = np.column_stack([np.square(signature).sum(1), signature @ signs])
        return np.reshape(self.ranks.total(*columns.ravel()), columns.shape)

    def matches(self, fingerprint: Array) -> bool:
        """Whether `fingerprint` is this problem's, up to float32 rounding."""
        own = self.fingerprint
        return own.shape == fingerprint.shape and bool(
            (abs(own - fingerprint)[:, 1:] <= 1e-5 * np.sqrt(own[:, :1])).all()
        )


def _checked_weights(sample_weight: Any, count: int) -> Array:
    if sample_weight is None:
        return np.ones(count)
    weights = as_array(torch.as_tensor(sample_weight, dtype=torch.float64))
    if weights.shape != (count,):
        raise InputError(f"sample_weight has shape {weights.shape}, but must have shape ({count},)")
    for index in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1]:
        raise InputError(f"sample_weight[{index}] is {weights[index]}, but must be finite and ≥ 0")
    return weights
