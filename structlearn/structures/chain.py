"""Label sequences."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from math import inf
from typing import Literal

import torch
from torch import Tensor

from structlearn.errors import InputError
from structlearn.kernels.backends import Backend, check_backend
from structlearn.kernels.chain import ops, paths, reference, scanned
from structlearn.kernels.chain.paths import ChainScores
from structlearn.kernels.logspace import as_loss
from structlearn.kernels.runtime.custom_ops import is_exporting_onnx
from structlearn.padding import PAD
from structlearn.structures.builtin import BuiltinStructure, as_pytree, cast, entropy_of
from structlearn.structures.checks import (
    Fault,
    check_shape,
    check_tensor,
    checked,
    cost_faults,
    mask_faults,
)

ChainCosts = Literal["hamming", "normalized"] | Tensor


@as_pytree
@dataclass(eq=False)
class Chain(BuiltinStructure):
    """Scores for B sequences of T labels out of K. An output is (B, T), with -100 where masked.

    A sequence scores the sum of its emissions and transitions, the start score of its first label
    and the end score of its last. A score of `-inf` forbids a part. The marginals are (B, T, K).

    Args:
        emissions: (B, T, K).
        transitions: (K, K), or (B, T-1, K, K) where the edge into position t uses slice t-1.
            Both are indexed [previous, next].
        start, end: (K,).
        mask: (B, T), bools or 0/1 integers. A masked position is not in the chain: its neighbours
            are joined, and nothing stored there is read.
        allowed: (B, T, K) bools, the labels that each position may take.
        costs: "hamming" counts the wrong labels, and "normalized" divides that by the length.
            A tensor gives the cost of a wrong label: (K,) by the true label, or (K, K) as
            [true, predicted] with a zero diagonal.
        backend: "auto", "torch", "numba" or "triton". A named back end runs or raises.
        validate: whether to check values. If not, a row with a bad label gives NaN.
    """

    emissions: Tensor
    transitions: Tensor
    _: KW_ONLY
    start: Tensor | None = None
    end: Tensor | None = None
    mask: Tensor | None = None
    allowed: Tensor | None = None
    costs: ChainCosts = "hamming"
    backend: Backend = "auto"
    validate: bool = True

    def __post_init__(self) -> None:
        check_backend(self.backend)
        check_tensor("emissions", self.emissions, "floats")
        shape = self.emissions.shape
        if len(shape) != 3 or shape[2] == 0:
            raise InputError(f"emissions must have shape (B, T, K) with K ≥ 1, got {tuple(shape)}")
        rows, length, labels = shape
        edges = (rows, max(length - 1, 0), labels, labels)
        self._check("transitions", self.transitions, "floats", (labels, labels), edges)
        if self.start is not None:
            self._check("start", self.start, "floats", (labels,))
        if self.end is not None:
            self._check("end", self.end, "floats", (labels,))
        if self.mask is not None:
            self._check("mask", self.mask, "bools or 0/1 integers", (rows, length))
        if self.allowed is not None:
            self._check("allowed", self.allowed, "bools", (rows, length, labels))
        if not isinstance(self.costs, str):
            self._check("costs", self.costs, "numbers", (labels,), (labels, labels))
        elif self.costs not in ("hamming", "normalized"):
            raise InputError(
                f"costs must be 'hamming', 'normalized' or a tensor, got {self.costs!r}"
            )

    def _check(self, name: str, value: Tensor, holds: str, *shapes: tuple[int, ...]) -> None:
        check_tensor(name, value, holds, self.emissions)
        check_shape(name, value, shapes, "emissions", self.emissions)

    def given(self, y: Tensor) -> "Chain":
        """This chain with the labels in `y` (B, T) fixed, and those that are -100 left free.

        `given(y).argmax()` is forced decoding.
        """
        y = self._output(y, "y")
        return self._restricted(checked(y, [self._range_fault(y, "y")]) if self.validate else y)

    def unbatch(self, y: Tensor) -> list[Tensor]:
        """The labels of `y` (B, T) at each row's unmasked positions."""
        mask = self._mask()
        return list(self._output(y, "y")[mask].split(mask.sum(1).tolist())) if len(mask) else []

    def _tensors(self) -> Iterable[Tensor | None]:
        return self.emissions, self.transitions, self.start, self.end

    def _output_shape(self) -> tuple[int, ...]:
        return self.emissions.shape[:2]

    def _mask(self) -> Tensor:
        if self.mask is None:
            return self.emissions.new_ones(self.emissions.shape[:2], dtype=torch.bool)
        return self.mask.bool()

    def _scores(self, dtype: torch.dtype | None = None) -> ChainScores:
        dtype = dtype or self._dtype()
        emissions = cast(self.emissions, dtype)
        if self.allowed is not None:
            emissions = emissions.where(self.allowed, -inf)
        start, end = [
            emissions.new_zeros(emissions.shape[2]) if scores is None else cast(scores, dtype)
            for scores in (self.start, self.end)
        ]
        return ChainScores(emissions, cast(self.transitions, dtype), start, end, self._mask())

    def _cost_rule(self) -> tuple[Tensor | None, bool]:
        """The `costs` and `normalize` that kernels take."""
        if isinstance(self.costs, str):
            return None, self.costs == "normalized"
        costs = self.costs.detach().to(self._dtype())
        return (costs if costs.dim() == 2 else costs[:, None] * ~self._same_label()), False

    def _same_label(self) -> Tensor:
        return torch.eye(self.emissions.shape[2], dtype=torch.bool, device=self.emissions.device)

    def _restricted(self, y: Tensor) -> "Chain":
        labels = torch.arange(self.emissions.shape[2], device=y.device)
        allowed = (y[:, :, None] == labels) | (y[:, :, None] == PAD)
        return replace(self, allowed=allowed if self.allowed is None else allowed & self.allowed)

    def _score(self, y: Tensor) -> Tensor:
        return paths.path_score(self._scores(), y)

    def _cost(self, y_true: Tensor, y: Tensor) -> Tensor:
        return paths.path_cost(self._mask(), y_true, y, self.emissions.shape[2], *self._cost_rule())

    def _search(self, y_true: Tensor | None) -> Tensor:
        if y_true is None and is_exporting_onnx():
            return scanned.viterbi(self._scores())
        rule = (None, False) if y_true is None else self._cost_rule()
        return ops.viterbi(*self._scores(), y_true, *rule, self.backend)

    def _log_partition(self) -> Tensor:
        return ops.forward_backward(*self._scores(), None, self.backend)[0]

    def _marginals(self) -> Tensor:
        return ops.forward_backward(*self._scores(), None, self.backend, need_gradients=True)[1]

    def _entropy(self) -> Tensor:
        scores = self._scores(torch.float64)
        total, *marginals = ops.forward_backward(*scores, None, self.backend, need_gradients=True)
        return entropy_of(total, zip(scores[:4], marginals, strict=True))

    def _sample(self, n: int, generator: torch.Generator | None) -> Tensor:
        return reference.sample(self._scores(), n, generator)

    def _topk(self, k: int) -> tuple[Tensor, Tensor]:
        return reference.topk(self._scores(), k)

    def _margin_loss(self, y_true: Tensor, with_cost: bool) -> Tensor:
        y_true = self._output(y_true, "y")
        losses = ops.margin(*self._scores(), y_true, *self._cost_rule(), with_cost, self.backend)
        return self._checked_loss(losses[0], y_true)

    def _likelihood_loss(self, y_true: Tensor) -> Tensor:
        y_true = self._output(y_true, "y")
        losses = ops.forward_backward(*self._scores(), y_true, self.backend)
        return self._checked_loss(losses[0], y_true)

    def _partial_likelihood_loss(self, y_true: Tensor) -> Tensor:
        y_true = self._output(y_true, "y")
        known = self._restricted(y_true)._log_partition()
        losses = as_loss(self._log_partition() - known).to(self._dtype())
        if not self.validate:
            return losses
        message = "the known labels of row {0} are forbidden: no path agrees with them"
        faults = [self._range_fault(y_true, "y"), Fault(known == -inf, known, message)]
        return checked(losses, self._setting_faults() + faults)

    def _setting_faults(self) -> list[Fault]:
        faults = mask_faults("mask", self.mask)
        if not isinstance(self.costs, str):
            faults += cost_faults(self.costs, self._same_label() if self.costs.dim() == 2 else None)
        return faults

    def _range_fault(self, y: Tensor, name: str) -> Fault:
        num_labels = self.emissions.shape[2]
        wrong = paths.out_of_range(y, self._mask(), num_labels) & (y != PAD)
        limit = torch.full_like(y, num_labels - 1)
        message = name + "[{index}] is {value[0]}, but labels run from 0 to {value[1]}"
        return Fault(wrong, torch.stack([y, limit], -1), message)

    def _output_faults(self, y: Tensor, name: str, may_be_absent: bool) -> list[Fault]:
        mask = self._mask()
        unknown = mask & (y == PAD)
        if may_be_absent:
            unknown = unknown & ~paths.is_absent(y, mask)[..., None]
        message = (
            "[{index}] is -100 at an unmasked position. Leave the position out of the chain with "
            "mask=, or sum over its labels with crf_loss(..., partial=True)"
        )
        return [self._range_fault(y, name), Fault(unknown, y, name + message)]

    def _truth_faults(self, y_true: Tensor) -> list[Fault]:
        message = (
            "the true labels of row {0} are forbidden at position {1}: "
            "label {value} scores -inf there, or may not follow what comes before it"
        )
        forbidden = paths.part_scores(self._scores(), y_true[None])[:, :, 0] == -inf
        return [*self._output_faults(y_true, "y", False), Fault(forbidden, y_true, message)]
