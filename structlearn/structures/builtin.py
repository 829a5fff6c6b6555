"""The rules that all built-in structures follow, so that each states only its mathematics."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterable
from math import inf, isnan, nan
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from structlearn.errors import InputError, NotSupportedError
from structlearn.kernels.logspace import as_loss
from structlearn.kernels.runtime.custom_ops import is_concrete
from structlearn.structures.base import Structure, forbidden_truth
from structlearn.structures.checks import Fault, check_count, check_tensor, checked


class BuiltinStructure(Structure):
    """A structure whose public methods check their arguments and round their results.

    A subclass is a dataclass, registered by `as_pytree`, and defines the private methods below.
    Those check nothing, never read out of bounds, and return float64, so that a loss near zero does
    not cancel. A bad output gives NaN there. An *absent* output, -100 throughout, is what a search
    returns for a row that has no output or holds a NaN; it scores `-inf` and costs `inf`.

    Each public method makes at most one host sync, and none with `validate=False`.
    """

    validate: bool

    def __init_subclass__(cls) -> None:
        # The fused losses call no public method, so they would ignore a user's version of one.
        if vars(cls).keys() & {*Structure.__abstractmethods__, "log_partition"}:
            for name in (
                "_score_difference",
                "_margin_loss",
                "_likelihood_loss",
                "_partial_likelihood_loss",
            ):
                setattr(cls, name, getattr(Structure, name))
        if "cost" in vars(cls) and "loss_augmented_argmax" not in vars(cls):
            setattr(cls, "loss_augmented_argmax", _search_for_another_cost)  # noqa: B010

    @abstractmethod
    def _tensors(self) -> Iterable[Tensor | None]:
        """The score tensors. The first is never None, and has the batch axis."""

    @abstractmethod
    def _output_shape(self) -> tuple[int, ...]:
        """The shape of a batch of outputs, (B, ...)."""

    @abstractmethod
    def _score(self, y: Tensor) -> Tensor:
        """F: (..., B, ...) to (..., B)."""

    @abstractmethod
    def _cost(self, y_true: Tensor, y: Tensor) -> Tensor:
        """Δ, with the leading axes of the two broadcast."""

    @abstractmethod
    def _search(self, y_true: Tensor | None) -> Tensor:
        """The argmax, loss-augmented if `y_true` is given."""

    @abstractmethod
    def _log_partition(self) -> Tensor:
        """(B,): `-inf` with zero gradient for a row that has no output."""

    @abstractmethod
    def _output_faults(self, y: Tensor, name: str, may_be_absent: bool) -> list[Fault]:
        """What can be wrong with the values in the argument `name`."""

    def _setting_faults(self) -> list[Fault]:
        """What can be wrong with the values in the constructor's arguments."""
        return []

    def _truth_faults(self, y_true: Tensor) -> list[Fault]:
        """What can be wrong with the true outputs of a loss."""
        return [*self._output_faults(y_true, "y", False), forbidden_truth(self._score(y_true))]

    def _marginals(self) -> Tensor:
        raise self._lacks("marginals")

    def _entropy(self) -> Tensor:
        raise self._lacks("entropy")

    def _sample(self, n: int, generator: torch.Generator | None) -> Tensor:
        raise self._lacks("sample")

    def _topk(self, k: int) -> tuple[Tensor, Tensor]:
        """The k best outputs and their scores, which need no gradient. Surplus slots are absent."""
        raise self._lacks("topk")

    def score(self, y: Tensor) -> Tensor:
        y = self._output(y, "y", leading=True)
        return self._checked(self._score(y).to(self._dtype()), y=y)

    def argmax(self) -> Tensor:
        return self._checked(self._search(None))

    def cost(self, y_true: Tensor, y: Tensor) -> Tensor:
        y_true, y = self._output(y_true, "y_true", leading=True), self._output(y, "y", leading=True)
        return self._checked(self._cost(y_true, y).to(self._dtype()), y_true=y_true, y=y)

    def loss_augmented_argmax(self, y_true: Tensor) -> Tensor:
        y_true = self._output(y_true, "y_true")
        return self._checked(self._search(y_true), y_true=y_true)

    def log_partition(self) -> Tensor:
        return self._checked(self._log_partition().to(self._dtype()))

    def marginals(self) -> Tensor:
        return self._checked(self._marginals().to(self._dtype()))

    def log_prob(self, y: Tensor) -> Tensor:
        y = self._output(y, "y", leading=True)
        log_partition = self._log_partition()
        log_prob = self._score(y) - log_partition.masked_fill(log_partition == -inf, 0)
        return self._checked(log_prob.clamp(max=0).to(self._dtype()), y=y)

    def entropy(self) -> Tensor:
        return self._checked(self._entropy().to(self._dtype()))

    def sample(self, n: int, generator: torch.Generator | None = None) -> Tensor:
        check_count("n", n)
        return self._checked(self._sample(n, generator))

    def topk(self, k: int) -> tuple[Tensor, Tensor]:
        check_count("k", k)
        outputs, found = self._topk(k)
        scores = self._score(outputs).where(found.isfinite(), found.detach())
        return self._checked(outputs), scores.to(self._dtype())

    def _score_difference(self, y: Tensor, other: Tensor) -> Tensor:
        scores = self._score(torch.stack([y, other]))
        return scores[0] - scores[1]

    def _margin_loss(self, y_true: Tensor, with_cost: bool) -> Tensor:
        y_true = self._output(y_true, "y")
        rival = self._search(y_true if with_cost else None)
        losses = self._score(rival) - self._score(y_true)
        if with_cost:
            losses = losses + self._cost(y_true, rival)
        return self._checked_loss(as_loss(losses), y_true)

    def _likelihood_loss(self, y_true: Tensor) -> Tensor:
        y_true = self._output(y_true, "y")
        return self._checked_loss(as_loss(self._log_partition() - self._score(y_true)), y_true)

    def _dtype(self) -> torch.dtype:
        """The dtype of results, and of the scores as kernels get them."""
        for tensor in self._tensors():
            if tensor is not None and tensor.dtype is torch.float64:
                return torch.float64
        return torch.float32

    def _output(self, y: Tensor, name: str, leading: bool = False) -> Tensor:
        """`y` as int64, after checking its type and shape. `leading` allows axes before B."""
        scores = next(iter(self._tensors()))
        assert scores is not None
        check_tensor(name, y, "integers", scores)
        shape = self._output_shape()
        if (y.shape[-len(shape) :] if leading else y.shape) != shape:
            raise InputError(
                f"{name} has shape {tuple(y.shape)}, but must have shape {tuple(shape)} "
                f"to match scores of shape {tuple(scores.shape)}"
            )
        return y.long()

    def _checked(
        self, result: Tensor, y_true: Tensor | None = None, y: Tensor | None = None
    ) -> Tensor:
        if not self.validate:
            return result
        faults = self._setting_faults()
        if y_true is not None:
            faults += self._output_faults(y_true, "y_true", False)
        if y is not None:
            faults += self._output_faults(y, "y", True)
        return checked(result, faults)

    def _checked_loss(self, losses: Tensor, y_true: Tensor) -> Tensor:
        """`losses` (B,) in the dtype of results. A bad true output must have made its loss NaN."""
        losses = losses.to(self._dtype())
        if not self.validate:
            return losses
        faults = self._setting_faults()
        if is_concrete(losses):  # the true outputs need a look only if some loss is NaN
            signs = losses
            for fault in faults:
                signs = signs.detach().masked_fill(fault.where.any(), nan)
            if not any(map(isnan, signs.tolist())) and (len(signs) or not faults):
                return losses
        return checked(losses, faults + self._truth_faults(y_true))


def _search_for_another_cost(structure: Structure, y_true: Tensor) -> Tensor:
    name = type(structure).__name__
    raise NotSupportedError(f"{name} has its own cost, so it needs its own loss_augmented_argmax")


def cast(scores: Tensor, dtype: torch.dtype) -> Tensor:
    """`scores.to(dtype)`, which takes microseconds even when it has nothing to do."""
    return scores if scores.dtype is dtype else scores.to(dtype)


def entropy_of(log_partition: Tensor, parts: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """The log partition (B,) less the expected score; 0 for a row that has no output.

    `parts` pairs each score tensor with its marginals, (B, ...), to which it broadcasts.
    """
    entropy = log_partition
    for scores, marginals in parts:
        expected = marginals * scores.where(marginals != 0, 0)
        entropy = entropy - expected.unsqueeze(-1).flatten(1).sum(1)
    return entropy.clamp(min=0)


_Class = TypeVar("_Class", bound=type)


def as_pytree(cls: _Class) -> _Class:
    """Let torch see the tensors in a dataclass, as DDP, FSDP and `torch.export` need to."""
    names = [field.name for field in dataclasses.fields(cls)]

    def flatten_with_keys(structure: Any) -> tuple[list[Any], Any]:
        values = {name: getattr(structure, name) for name in names}
        tensors = [name for name in names if isinstance(values[name], Tensor)]
        children = [(pytree.GetAttrKey(name), values.pop(name)) for name in tensors]
        return children, [tensors, values]

    def flatten(structure: Any) -> tuple[list[Any], Any]:
        children, context = flatten_with_keys(structure)
        return [child for _, child in children], context

    def unflatten(children: Iterable[Any], context: Any) -> Any:
        # The leaves may be anything by now, so the constructor's checks must not run.
        structure: Any = object.__new__(cls)
        vars(structure).update(zip(context[0], children, strict=True), **context[1])
        return structure

    pytree.register_pytree_node(
        cls,
        flatten,
        unflatten,
        flatten_with_keys_fn=flatten_with_keys,
        serialized_type_name=f"structlearn.{cls.__name__}",
    )
    return cls
