"""What a fit returns."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from structlearn.kernels.runtime.compiled import Array
from structlearn.models.packed import bounds_of
from structlearn.padding import trim

State = dict[str, Array]
"""All that a run needs to go on, for a warm start or a checkpoint."""


def _gap(primal: float, dual: float | None) -> float | None:
    return None if dual is None else (primal - dual) / primal if primal > 0 else 0.0


@dataclass(frozen=True)
class Check:
    """One row of a history. Its fields can also be read by name, as `row["primal"]`.

    Attributes:
        passes: training passes over the data so far.
        seconds: since the fit began, without the time that Numba took to compile.
        primal: the objective of the weights that the fit would keep if it stopped here.
        dual: the best lower bound on the optimum so far, if the solver has one.
    """

    passes: int
    seconds: float
    primal: float
    dual: float | None

    @property
    def gap(self) -> float | None:
        """(primal - dual) / primal."""
        return _gap(self.primal, self.dual)

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


class WorkingSet(NamedTuple):
    """One example's constraints. Those of positive weight are its support vectors.

    The weights α (M,) sum to at most C, and w = Σ α (φ(x, y*) − φ(x, y)) over all examples.
    """

    outputs: list[Tensor]
    weights: Tensor


@dataclass(frozen=True, eq=False)
class Result:
    """How a fit ended. Pass it as `warm_start` to go on from there.

    Attributes:
        primal: the objective of the weights left in the model, from a fresh pass over the data.
        dual: a lower bound on the optimum, or None if the solver has none.
        converged: whether (primal - dual) / primal ≤ tol, or the solver's own rule without a dual.
        history: a row per check. The first is the starting point.
        updates: how many times `Perceptron` changed the weights; None for other solvers.
        trained: False if a limit ended the fit before any step had bettered the starting weights.
    """

    primal: float
    dual: float | None
    converged: bool
    history: list[Check] = field(repr=False)
    updates: int | None = None
    _state: State = field(default_factory=dict, repr=False)
    trained: bool = True

    @property
    def gap(self) -> float | None:
        """(primal - dual) / primal."""
        return _gap(self.primal, self.dual)

    @cached_property
    def working_sets(self) -> list[WorkingSet] | None:
        """The final working set of each example, from `CuttingPlane` and `FrankWolfe`."""
        state = self._state
        if "owners" not in state:
            return None
        shape = [-1, *state["output_shape"][1:]] if len(state["output_shape"]) else []
        pieces = torch.from_numpy(state["outputs"]).long().split(state["sizes"].tolist())
        order = np.argsort(state["owners"], kind="stable")
        bounds = bounds_of(np.bincount(state["owners"], minlength=len(state["truth_sizes"])))
        return [
            WorkingSet(
                [trim(pieces[e].view(shape)) for e in entries],
                torch.tensor(state["alphas"][entries]),
            )
            for entries in np.split(order, bounds[1:-1])
        ]
