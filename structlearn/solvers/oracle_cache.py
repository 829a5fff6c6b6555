"""Remembers each example's recent most violated outputs, to make planes without searching."""

from collections import deque
from functools import partial

import torch
from torch import Tensor

from structlearn.padding import pad
from structlearn.solvers.shared.problem import Batch, Problem
from structlearn.structures.base import Structure

_Remembered = tuple[Tensor, Tensor]  # a batch's outputs (B, ...) and their costs (B,)


class OracleCache:
    """The answers of the last `size` passes, for each of the problem's batches."""

    def __init__(self, problem: Problem, size: int) -> None:
        self._problem = problem
        self._recent: dict[int, deque[_Remembered]] = {
            id(batch): deque(maxlen=size) for batch in problem.batches
        }

    def search(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """As `Problem.losses` for the hinge, and remembers the outputs."""
        found = self._problem.search(batch, bounded=True)
        self._recent[id(batch)].append((found.outputs, found.costs.nan_to_num(posinf=0)))
        return found.violations.clamp(min=0), found.ceilings

    def recall(self, batch: Batch) -> tuple[Tensor, None]:
        """The hinge (B,) over the remembered outputs."""
        violations = self._problem.query(batch, partial(_most_violated, self._recent[id(batch)]))
        return violations.clamp(min=0), None


def _most_violated(recent: deque[_Remembered], s: Structure, y_true: Tensor) -> Tensor:
    """The largest violation among each row's remembered outputs, (B,)."""
    with torch.no_grad():
        choice = torch.stack([s.score(outputs) + costs for outputs, costs in recent]).argmax(0)
    rows = torch.arange(len(choice), device=choice.device)
    costs = torch.stack([costs for _, costs in recent])[choice, rows]
    # Outputs may differ in length from pass to pass, and `pad` fills the first axis.
    stacked = pad(outputs.movedim(0, -1) for outputs, _ in recent) if y_true.dim() > 1 else None
    outputs = (
        torch.stack([outputs for outputs, _ in recent])
        if stacked is None
        else stacked.movedim(-1, 1)
    )
    return s.score(outputs[choice, rows]) + costs - s.score(y_true)
