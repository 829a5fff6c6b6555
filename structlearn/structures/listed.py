"""Recurrences whose outputs list their parts, so that a score is a gather and `given` is a mask."""

from abc import abstractmethod
from collections.abc import Sequence
from math import inf, nan
from typing import Any, Self

import torch
from torch import Tensor

from structlearn.kernels.logspace import LARGE
from structlearn.kernels.runtime.tracing import is_concrete
from structlearn.padding import PAD
from structlearn.structures.checks import Fault
from structlearn.structures.indicators import as_tuple, by_row
from structlearn.structures.lengths import trim
from structlearn.structures.parts import PartStructure
from structlearn.structures.recurrence import Recurrence


class Listed(Recurrence):
    """An output is (B, S, ...): an entry in each of the *slots* that its row has, and then -100.

    A subclass also defines `_decode`, which may leave anything in the padding. Its methods stay in
    bounds whatever `y` and the lengths hold.
    """

    @abstractmethod
    def _picks(self, y: Tensor) -> Sequence[Tensor]:
        """The parts of `y` (..., B, S, ...): in each tensor's flat rows, (..., B, N); or -1."""

    @abstractmethod
    def _flaws(self, y: Tensor, name: str) -> list[Fault]:
        """What makes `y` no output, each marked (..., B, S). The first is an entry out of range."""

    @abstractmethod
    def _allowed_by(self, y: Tensor) -> Sequence[Tensor]:
        """In the leading score tensors, the parts that agree with `y` wherever it is not -100."""

    def _too_long(self, y: Tensor) -> list[Fault]:
        """Where a sound `y` has a part that the scores have no place for."""
        return []

    def _centre(self, scores: Tensor) -> tuple[Tensor, Tensor] | None:
        """The finite masks in the first `scores`, and their sum in each output: both float64."""
        return None

    def _slots(self) -> Tensor:
        """Which slots each row has, (B, S)."""
        return self._range(self._tensors()[0].shape[1]) < by_row(self._lengths())[:, :1]

    def parts(self, y: Tensor) -> Any:
        counts = []
        for scores, picks in zip(self._tensors(), self._picks(self._output(y, "y")), strict=True):
            size = scores.shape[1:].numel()
            places = picks.clamp(-1, size - 1) + 1
            flat = places.new_zeros(len(places), size + 1).scatter_add(1, places, places.sign())
            counts.append(flat[:, 1:].reshape(scores.shape))
        return self._shaped(counts)

    def output(self, parts: Any) -> Tensor:
        return self.search([torch.where(counts > 0, 1.0, -inf) for counts in as_tuple(parts)])

    def part_costs(self, y_true: Tensor) -> Any:
        costs = [~allowed for allowed in self._allowed_by(y_true)]
        return costs[0] if len(costs) == 1 else tuple(costs)

    def unbatch(self, y: Tensor) -> list[Tensor]:
        return trim(self._checked(self._output(y, "y")), self._slots().sum(1))

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, device=self._tensors()[0].device)

    def _output_shape(self, y: Tensor, leading: bool) -> tuple[int, ...]:
        return self._tensors()[0].shape[:2]

    def _is_absent(self, y: Tensor) -> Tensor:
        slots, rank = self._slots(), len(self._output_shape(y, True))
        blank = (y == PAD).unsqueeze(-1).flatten(1 - rank).all(-1)
        return (blank | ~slots).all(-1) & slots.any(1)

    def _is_flawed(self, y: Tensor) -> Tensor:
        return torch.cat([fault.where for fault in self._flaws(y, "y")], -1).any(-1)

    def _sum(self, tensors: Sequence[Tensor], y: Tensor) -> Tensor:
        """The float64 sum, (..., B), of the leading `tensors` over the parts of `y`."""
        terms = []
        for values, picks in zip(tensors, self._picks(y), strict=False):
            flat = by_row(values)
            flat = flat if flat.shape[1] else torch.nn.functional.pad(flat, (0, 1))
            places = picks.clamp(0, flat.shape[1] - 1).movedim(-2, 0)
            picked = flat.gather(1, places.flatten(1)).view(places.shape).movedim(0, -2)
            terms.append(picked.double().where(picks >= 0, 0))
        return torch.cat(terms, -1).sum(-1)

    def _unless_flawed(self, values: Tensor, y: Tensor, absent: float) -> Tensor:
        values = values.masked_fill(self._is_flawed(y), nan).masked_fill(self._is_absent(y), absent)
        return values if self.lengths is None else values.masked_fill(self._bad_lengths(), nan)

    def _score(self, y: Tensor) -> Tensor:
        scores = self._sum(self._tensors(), y)
        for fault in self._too_long(y):
            scores = scores.masked_fill(fault.where.any(-1), -inf)
        return self._unless_flawed(scores, y, -inf)

    def _all_costs(self, y_true: Tensor, partial: bool) -> Sequence[Tensor]:
        costs = [each.detach() for each in as_tuple(self.part_costs(y_true))]
        if not partial:
            return costs
        pairs = zip(costs, self._allowed_by(y_true), strict=False)
        return [each.masked_fill(allowed, 0) for each, allowed in pairs]

    def _cost(self, y_true: Tensor, y: Tensor, partial: bool = False) -> Tensor:
        if y_true.dim() > len(self._output_shape(y, True)):
            pairs = zip(*torch.broadcast_tensors(y_true, y), strict=True)
            return torch.stack([self._cost(truth, each, partial) for truth, each in pairs])
        costs = self._unless_flawed(self._sum(self._all_costs(y_true, partial), y), y, inf)
        return costs if partial else costs.masked_fill(self._is_flawed(y_true), nan)

    def _with_costs(self, y_true: Tensor, partial: bool) -> Self:
        tensors, costs = self._tensors(), self._all_costs(y_true, partial)
        raised = [t.double() + each for t, each in zip(tensors, costs, strict=False)]
        return self._with_scores([*raised, *tensors[len(costs) :]])

    def _maximum(self, y_true: Tensor | None, partial: bool) -> Tensor:
        searched = self if y_true is None else self._with_costs(y_true, partial)
        best = searched.search(searched._shaped([t.detach() for t in searched._tensors()]))
        return searched._sum(searched._tensors(), best).masked_fill(self._is_absent(best), -inf)

    def _given(self, y: Tensor) -> Self:
        tensors, masks = self._tensors(), self._allowed_by(y)
        masked = [t.where(allowed, -inf) for t, allowed in zip(tensors, masks, strict=False)]
        return self._with_scores([*masked, *tensors[len(masks) :]])

    def _derive(self, k: int, drawn: bool = False, generator: Any = None) -> tuple[Tensor, Tensor]:
        outputs, values = Recurrence._derive(self, k, drawn, generator)
        if self.lengths is None:
            return outputs, values
        slots = self._slots()
        return outputs.where(slots.view(*slots.shape, *[1] * (outputs.dim() - 3)), PAD), values

    def _recentred(self) -> tuple[Self, Tensor | float]:
        widened = PartStructure._centred(self)
        first, *others = widened._tensors()
        if is_ordinary(first) or (shifts := self._centre(first.detach())) is None:
            return widened, 0.0
        return self._with_scores([(first - shifts[0]).to(first.dtype), *others]), shifts[1]

    def _output_faults(self, y: Tensor, name: str, may_be_absent: bool) -> list[Fault]:
        faults = self._flaws(y, name)
        if not may_be_absent:
            return faults
        present = ~self._is_absent(y)[..., None]
        return [fault._replace(where=fault.where & present) for fault in faults]

    def _known_faults(self, y: Tensor) -> list[Fault]:
        out_of_range = self._flaws(y, "y")[0]
        return [out_of_range._replace(where=out_of_range.where & (y != PAD))]

    def _truth_faults(self, y_true: Tensor) -> list[Fault]:
        *flaws, forbidden = PartStructure._truth_faults(self, y_true)
        return [*flaws, *self._too_long(y_true), forbidden]

    def _underived(self, y: Tensor, name: str) -> list[Fault]:
        return []  # `_flaws` finds them without a search


def is_ordinary(scores: Tensor) -> bool:
    """Whether no score is masked, if that can be seen without waiting for a device."""
    if not (scores.is_cpu and is_concrete(scores) and scores.numel()):
        return not scores.numel()
    return scores.detach().amin().item() > -LARGE
