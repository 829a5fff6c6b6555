"""What chains, graphs and grids share: a label for each node, masks, and the costs of labels."""

from typing import Literal, Self

import torch
from torch import Tensor

from structlearn.errors import InputError
from structlearn.kernels.chain.paths import label_costs
from structlearn.padding import PAD
from structlearn.structures.checks import Fault, check_argument, cost_faults, mask_faults
from structlearn.structures.labelling import Labelling
from structlearn.structures.mps import on_the_cpu
from structlearn.structures.tensors import cast, shallow_copy

LabelCosts = Literal["hamming", "normalized"] | Tensor


class NodeLabelling(Labelling):
    """The first scores are (B, ..., K), for nodes (B, ...). `Chain` describes the attributes."""

    mask: Tensor | None
    allowed: Tensor | None
    costs: LabelCosts

    @on_the_cpu
    def part_costs(self, y_true: Tensor) -> Tensor:
        """What each label of each node adds to Δ(y_true, y): (B, ..., K)."""
        mask, num_labels = self._mask(), self._tensors()[0].shape[-1]
        return label_costs(mask, num_labels, y_true, *self._cost_rule()).to(self._dtype())

    def unbatch(self, y: Tensor) -> list[Tensor]:
        """The labels of `y` (B, N) at each row's unmasked nodes."""
        mask = self._mask()
        return list(self._output(y, "y")[mask].split(mask.sum(1).tolist())) if len(mask) else []

    def _output_shape(self, y: Tensor, leading: bool) -> tuple[int, ...]:
        return self._tensors()[0].shape[:-1]

    def _mask(self) -> Tensor:
        if self.mask is None:
            first = self._tensors()[0]
            return first.new_ones(first.shape[:-1], dtype=torch.bool)
        return cast(self.mask, torch.bool)

    _slots = _mask

    def _cost_rule(self) -> tuple[Tensor | None, bool]:
        """The `costs` and `normalize` that kernels take."""
        if isinstance(self.costs, str):
            return None, self.costs == "normalized"
        costs = self.costs.detach().to(self._dtype())
        return (costs if costs.dim() == 2 else costs[:, None] * ~self._same_label()), False

    def _same_label(self) -> Tensor:
        first = self._tensors()[0]
        return torch.eye(first.shape[-1], dtype=torch.bool, device=first.device)

    def _given(self, y: Tensor) -> Self:
        copy, allowed = shallow_copy(self), self._allowed_by(y)
        copy.allowed = allowed if self.allowed is None else allowed & self.allowed
        return copy

    def _check_options(self, name: str, first: Tensor) -> None:
        """Check the types and shapes of `mask`, `allowed` and `costs`, beside the scores `name`."""
        shape, labels = tuple(first.shape), first.shape[-1]
        if self.mask is not None:
            check_argument("mask", self.mask, "bools or 0/1 integers", first, name, shape[:-1])
        if self.allowed is not None:
            check_argument("allowed", self.allowed, "bools", first, name, shape)
        if not isinstance(self.costs, str):
            check_argument("costs", self.costs, "numbers", first, name, (labels,), (labels, labels))
        elif self.costs not in ("hamming", "normalized"):
            raise InputError(
                f"costs must be 'hamming', 'normalized' or a tensor, got {self.costs!r}"
            )

    def _setting_faults(self) -> list[Fault]:
        faults = mask_faults("mask", self.mask)
        return faults if type(self.costs) is str else faults + self._cost_faults()

    def _cost_faults(self) -> list[Fault]:
        if isinstance(self.costs, str):
            return []
        return cost_faults(self.costs, self._same_label() if self.costs.dim() == 2 else None)

    def _known_faults(self, y: Tensor) -> list[Fault]:
        return [self._range_fault(y, "y")]

    def _range_fault(self, y: Tensor, name: str) -> Fault:
        num_labels = self._tensors()[0].shape[-1]
        wrong = self._mask() & ((y < 0) | (y >= num_labels)) & (y != PAD)
        limit = torch.full_like(y, num_labels - 1)
        message = name + "[{index}] is {value[0]}, but labels run from 0 to {value[1]}"
        return Fault(wrong, torch.stack([y, limit], -1), message)

    def _output_faults(self, y: Tensor, name: str, may_be_absent: bool) -> list[Fault]:
        mask = self._mask()
        unknown = mask & (y == PAD)
        if may_be_absent:
            unknown = unknown & ~self._is_absent(y)[(..., *[None] * (mask.dim() - 1))]
        message = (
            "[{index}] is -100 at an unmasked position. Leave the position out with "
            "mask=, or take its label as unknown with partial=True"
        )
        return [self._range_fault(y, name), Fault(unknown, y, name + message)]
