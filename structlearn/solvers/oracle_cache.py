"""Remembers each example's recent most violated outputs, to make planes without searching."""

from collections import deque
from functools import partial

import torch
from torch import Tensor

from structlearn.padding import pad
from structlearn.solvers.shared.problem import Problem
from structlearn.structures.base import Structure

_Remembered = tuple[Tensor, Tensor]  # a batch's outputs (B, ...) and their costs (B,)


class OracleCache:
    """The answers of the last `size` passes, for each of the problem's batches."""

    def __init__(self, problem: Problem, size: int) -> None:
        self._problem = problem
        self._recent: list[deque[_Remembered]] = [deque(maxlen=size) for _ in problem.batches]

    def total_loss(self, search: bool, gradient: Tensor) -> float:
        """As `Problem.total_loss` for the hinge; without `search`, over the remembered outputs."""
        problem, total = self._problem, 0.0
        gradient.zero_()
        with problem.ranks.together(), torch.enable_grad():
            for batch, recent in zip(problem.batches, self._recent, strict=True):
                if search:
                    rivals, violations, costs = problem.search(batch)
                    recent.append((rivals, costs))
                else:
                    violations = problem.ask(batch, partial(_most_violated, recent))
                value = violations.clamp(min=0).double() @ batch.sample_weight
                total += value.item()
                problem.weights.add_gradient(value, gradient)
        problem.ranks.add(gradient)
        return problem.ranks.total(total)[0]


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
