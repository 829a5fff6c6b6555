"""Structures in which each entry of an output picks one part: a label, a head or a candidate."""

from abc import abstractmethod
from math import inf, nan
from typing import Self

import torch
from torch import Tensor

from structlearn.padding import PAD
from structlearn.structures.parts import PartStructure


class Labelling(PartStructure):
    """The first scores are (B, ..., K), and an output picks one of the K in each *slot* (B, ...).

    So a score is a gather, and `given` is a mask. `part_costs` must take leading axes and labels
    out of range. `search` itself returns an absent output for a row that has none or is bad.
    """

    @abstractmethod
    def _slots(self) -> Tensor:
        """Which slots an output fills, as bools (B, ...)."""

    def _labels(self, y: Tensor) -> Tensor:
        """`y` with one entry for each slot."""
        return y

    def parts(self, y: Tensor) -> Tensor:
        return self._one_hot(self._output(y, "y", leading=True)) & self._slots()[..., None]

    def _one_hot(self, y: Tensor) -> Tensor:
        labels = torch.arange(self._tensors()[0].shape[-1], device=y.device)
        return self._labels(y)[..., None] == labels

    def _any_slot(self, marks: Tensor) -> Tensor:
        """Whether a row has a mark in some slot that it fills: (..., B, ...) to (..., B)."""
        slots = self._slots()
        return (marks & slots).unsqueeze(-1).flatten(-slots.dim()).any(-1)

    def _is_flawed(self, y: Tensor) -> Tensor:
        """Which of the outputs are none, (..., B)."""
        labels = self._labels(y)
        return self._any_slot((labels < 0) | (labels >= self._tensors()[0].shape[-1]))

    def _is_absent(self, y: Tensor) -> Tensor:
        return self._any_slot(self._slots()) & ~self._any_slot(self._labels(y) != PAD)

    def _sum(self, values: Tensor, y: Tensor, absent: float) -> Tensor:
        """The float64 sum of `values` (..., B, ..., K) over the parts of `y`; NaN if flawed."""
        labels, slots = self._labels(y), self._slots()
        index = labels.clamp(0, values.shape[-1] - 1)
        if values.dim() == slots.dim() + 1:  # many outputs must not each get a copy of the gradient
            stacked = index.unsqueeze(0).flatten(0, -1 - slots.dim()).movedim(0, -1)
            picked = values.gather(-1, stacked).movedim(-1, 0).reshape(index.shape)
        else:
            shape = torch.broadcast_shapes(values.shape[:-1], index.shape)
            picked = values.expand(*shape, -1).gather(-1, index.expand(shape)[..., None])[..., 0]
        total = picked.double().where(slots, 0).unsqueeze(-1).flatten(-slots.dim()).sum(-1)
        return total.masked_fill(self._is_flawed(y), nan).masked_fill(self._is_absent(y), absent)

    def _costs(self, y_true: Tensor, partial: bool) -> Tensor:
        """With NaN throughout a row that has a label out of range, which makes its search fail."""
        labels = self._labels(y_true)
        wrong = (labels.clamp(0, self._tensors()[0].shape[-1] - 1) != labels) & self._slots()
        costs = self.part_costs(y_true).detach().double().masked_fill(wrong[..., None], nan)
        return costs.masked_fill((labels == PAD)[..., None], 0) if partial else costs

    def _cost(self, y_true: Tensor, y: Tensor, partial: bool = False) -> Tensor:
        costs = self._sum(self._costs(y_true, partial), y, inf)
        return costs if partial else costs.masked_fill(self._is_flawed(y_true), nan)

    def _maximum(self, y_true: Tensor | None, partial: bool) -> Tensor:
        searched = self if y_true is None else self._with_costs(y_true, partial)
        return searched._score(searched._search(None))

    def _allowed_by(self, y: Tensor) -> Tensor:
        """The parts that agree with `y` wherever it is not -100."""
        return self._one_hot(y) | (self._labels(y) == PAD)[..., None]

    def _given(self, y: Tensor) -> Self:
        first, *others = self._tensors()
        return self._with_scores([first.where(self._allowed_by(y), -inf), *others])

    def _or_absent(self, y: Tensor) -> Tensor:
        return y
