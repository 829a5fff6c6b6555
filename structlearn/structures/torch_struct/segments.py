"""Segmentations, for torch-struct's `SemiMarkovCRF`.

Release 0.5 is right only if all rows have the full length, and if that is at least 2. So it gets
rows of N steps, each numbered by the position that it first enters. Step 0 chooses the label of
position 0, and the steps past a row's length can only repeat its last label.
"""

from math import inf

import torch
from torch import Tensor

from structlearn.errors import InputError
from structlearn.structures.checks import Fault
from structlearn.structures.torch_struct.layout import Layout

INSIDE = -1
"""The output at a position where no segment ends."""


class Segments(Layout):
    """Scores are (B, N-1, K, C, C), as [start, width, previous, next]. Outputs are (B, N)."""

    @staticmethod
    def size(shape: tuple[int, ...]) -> int:
        if len(shape) != 5 or shape[2] < 2 or shape[3] != shape[4] or shape[3] == 0:
            raise InputError(
                "the scores of a SemiMarkovCRF must have shape (B, N-1, K, C, C) "
                f"with K ≥ 2 and C ≥ 1, got {tuple(shape)}"
            )
        return shape[1] + 1

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, device=self.lengths.device)

    def _ends(self, steps: int, widths: int) -> Tensor:
        """The position at which each step ends, if it has each width: (steps, widths)."""
        return self._range(steps)[:, None] + self._range(widths) - 1

    def slots(self) -> Tensor:
        return self._range(self.shape[1] + 1) < self.lengths[:, None]

    def used(self) -> Tensor:
        _, starts, widths, _, _ = self.shape
        fits = self._ends(starts + 1, widths)[1:] < self.lengths[:, None, None]
        return (fits & (self._range(widths) > 0))[..., None, None]

    def centre(self, scores: Tensor) -> Tensor:
        """Every output covers each token once, so a token's shift is taken from all that cover it.

        Ordinary scores stay: beside a huge shift in one segment, a small one would be lost.
        """
        _, tokens, widths, _, _ = self.shape
        if tokens == 0:
            return scores
        reach = self._range(tokens) - self._range(tokens)[:, None, None]
        covers = (reach >= 0) & (reach < self._range(widths)[:, None])  # [start, width, token]
        best = scores.detach().amax((3, 4))[..., None].where(covers, -inf).amax((1, 2))
        shifts = best.where((best.abs() > 1e4) & best.isfinite(), 0)
        return scores - shifts[:, None, None].where(covers, 0).sum(3)[..., None, None]

    def potentials(self, scores: Tensor, y_true: Tensor | None) -> tuple[Tensor, None]:
        steps, labels = self.shape[1] + 1, self._range(self.shape[3])
        scores = scores[:, :, : max(steps, 2)]
        potentials = torch.nn.functional.pad(scores, (0, 0, 0, 0, 0, 0, 1, 0), value=-inf)
        present, is_first = self.slots()[..., None, None], self._range(steps)[:, None, None] == 0
        repeats = ~present & (labels[:, None] == labels)
        free = torch.where(is_first, (labels[:, None] == 0) & (present | repeats), repeats)
        one_wide = self._range(scores.shape[2])[:, None, None] == 1
        potentials = potentials.masked_fill(free[:, :, None] & one_wide, 0)
        if y_true is not None:
            potentials = potentials + self._step_costs(y_true, scores.shape[2])[:, :, :, None]
        return potentials.mT.contiguous(), None

    def _step_costs(self, y_true: Tensor, widths: int) -> Tensor:
        """The wrong entries of each step, by its width and next label: (B, N, widths, C)."""
        steps, slots = y_true.shape[1], self.slots()
        ends = self._ends(steps, widths).clamp(0, steps - 1)
        boundaries = (slots & (y_true != INSIDE)).long()
        earlier = boundaries.cumsum(1) - boundaries
        wrong = slots[..., None] & (y_true[..., None] != self._range(self.shape[3]))
        return (earlier[:, ends] - earlier[:, :, None])[..., None] + wrong[:, ends]

    def outputs(self, parts: Tensor) -> Tensor:
        rows, steps, widths, labels, _ = parts.shape
        marks = (parts.sum(4).long() * (self._range(labels) - INSIDE)).sum(3).flatten(1)
        ends = self._ends(steps, widths).clamp(0, steps - 1).flatten().expand(rows, -1)
        return marks.new_full((rows, steps), INSIDE).scatter_add(1, ends, marks)

    def _segments(self, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For positions 1 to N-1: whether a segment ends there, its start and its width."""
        positions = self._range(y.shape[-1])
        boundaries = self.slots() & (y != INSIDE)
        starts = (positions * boundaries).cummax(-1).values[..., :-1]
        return boundaries[..., 1:], starts, positions[1:] - starts

    def score(self, scores: Tensor, y: Tensor) -> Tensor:
        ending, starts, widths = self._segments(y)
        rows, widest = self._range(self.shape[0])[:, None], self.shape[2] - 1
        labels = y.clamp(0, self.shape[3] - 1)
        at = rows, starts, widths.clamp(max=widest), labels.gather(-1, starts), labels[..., 1:]
        return scores[at].double().masked_fill(widths > widest, -inf).where(ending, 0).sum(-1)

    def cost(self, y_true: Tensor, y: Tensor) -> Tensor:
        return ((y_true != y) & self.slots()).sum(-1, dtype=torch.float64)

    def faults(self, y: Tensor, name: str) -> list[Fault]:
        slots, positions, labels = self.slots(), self._range(y.shape[-1]), self.shape[3]
        at_an_end = slots & ((positions == 0) | (positions == self.lengths[:, None] - 1))
        stem = name + "[{index}] is {value}, but "
        outside = f"labels run from 0 to {labels - 1}, with -1 where no segment ends"
        return [
            Fault(slots & ((y < INSIDE) | (y >= labels)), y, stem + outside),
            Fault(at_an_end & (y == INSIDE), y, stem + "a row begins and ends with a label"),
        ]

    def truth_faults(self, y_true: Tensor) -> list[Fault]:
        ending, _, widths = self._segments(y_true)
        message = (
            "the true output of row {0} is forbidden: it has a segment of width {value}, "
            f"but the scores allow at most {self.shape[2] - 1}"
        )
        return [Fault(ending & (widths >= self.shape[2]), widths, message)]
