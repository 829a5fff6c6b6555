"""The one-slack cutting plane."""

from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from structlearn.errors import InputError
from structlearn.solvers.base import DualSolver, Run, check_positive
from structlearn.solvers.bundle import Bundle
from structlearn.solvers.chain_sets import open_working_sets
from structlearn.solvers.oracle_cache import OracleCache
from structlearn.solvers.result import State
from structlearn.solvers.shared.linearity import require_linear
from structlearn.solvers.shared.monitor import Monitor
from structlearn.solvers.shared.problem import Problem
from structlearn.solvers.weights import dot

_SHORTEST_REACH = 0.1
_TOLERATED_NOISE = 0.05  # of the objective. The estimate is often far too high


@dataclass(kw_only=True)
class OneSlack(DualSolver):
    """The one-slack cutting plane of Joachims et al. (2009): for a GPU, and for many machines.

    It minimises ½‖w‖² + C Σₙ hingeₙ. A pass searches all examples in batches, and sums their
    constraints into a single plane under the summed hinge. A small QP over the planes gives the
    next w and the lower bound. The search is made between that w and the best so far, which damps
    the method's swings (Franc and Sonnenburg, 2008). Idle planes are dropped, and the lightest are
    merged where they would take over 1 GB.

    Args:
        C: the weight of the summed losses.
        tol: stop once (primal - dual) / primal is at most this.
        cache_size: how many passes' outputs to remember. Planes are then made from those, without
            a search, for as long as they cut well. That pays when a search costs more than scoring
            this many outputs; with 0, every plane comes from a search.
        process_group: a `torch.distributed` group, such as `group.WORLD`. Each of its ranks then
            calls `fit` with its own shard, which may be empty, and all end with the same weights.
        max_passes, max_seconds, seed, callback, progress, batch_size: see `Solver`.
    """

    max_passes: int = 10_000
    cache_size: int = 0
    process_group: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("cache_size", self.cache_size, or_zero=True)

    def _start(self, problem: Problem, state: State | None, resumed: bool) -> Run:
        return _OneSlackRun(problem, self, state)


class _OneSlackRun(Run):
    def __init__(self, problem: Problem, solver: OneSlack, state: State | None) -> None:
        require_linear(problem)
        self._problem, self._C, self._cache_size = problem, solver.C, solver.cache_size
        self._cache = OracleCache(problem, solver.cache_size) if solver.cache_size else None
        self._bundle, self._gradient = Bundle(problem, solver.C), problem.weights.zeros()
        self._fingerprint = problem.fingerprint
        if state is not None:
            self._load(state)
        self._solution, self._dual = self._bundle.solve(inf if state is None else 0.0)
        self._best, self._best_primal = self._solution, inf
        self._reach = 1.0  # how far to go from the best w towards the QP's

    def _load(self, state: State) -> None:
        if "planes" in state:
            if not self._problem.matches(state["fingerprint"]):
                raise InputError("warm_start is from a fit on other examples, weights or costs")
            self._bundle.load(state["planes"], state["offsets"], state["plane_alphas"])
        elif "owners" in state and self._problem.ranks.group is None:
            sets = open_working_sets(self._problem, self._C, state)
            sets.settle()  # their weighted sum is one plane
            self._bundle.load(
                sets.w[None] / self._C, np.array([sets.gain() / self._C]), np.array([self._C])
            )
        else:
            raise InputError("warm_start must be a finished fit by a dual solver on the same ranks")

    def _cut(self, search: bool) -> tuple[Tensor, float]:
        """Add a plane. Returns the w at which it touches, and the objective that it gives there."""
        problem = self._problem
        w = torch.lerp(self._best, self._solution, self._reach).to(problem.weights.dtype)
        problem.weights.write(w)
        if self._cache is None:
            loss = problem.total_loss("hinge", self._gradient)
        else:
            loss = self._cache.total_loss(search, self._gradient)
        products = w.new_tensor([dot(w, w), dot(w, self._gradient)], dtype=torch.float64)
        square, slope = problem.ranks.agree(products).tolist()
        self._bundle.add(-self._gradient, loss - slope)
        return w.double(), square / 2 + self._C * loss

    def check(self) -> tuple[float, float]:
        w, primal = self._cut(search=True)
        if primal < self._best_primal:
            self._best, self._best_primal, self._reach = w, primal, min(2 * self._reach, 1.0)
        else:
            self._reach = max(self._reach / 2, _SHORTEST_REACH)
        return primal, self._dual

    def advance(self, monitor: Monitor) -> None:
        self._solve()
        for _ in range(self._cache_size):
            gap = self._best_primal - self._dual
            _, cached_primal = self._cut(search=False)
            self._solve()
            # Once the cached outputs make this w look better than the best, they have run dry.
            if cached_primal < self._best_primal - 0.05 * gap or monitor.out_of_time():
                break
        monitor.count_pass()

    def _solve(self) -> None:
        self._solution, self._dual = self._bundle.solve(0.05 * (self._best_primal - self._dual))

    def doubt(self, primal: float) -> str | None:
        # The planes are sums in the model's own dtype, where the other dual solvers use float64.
        problem, variance = self._problem, 0.0
        for batch in problem.batches:
            scores = problem.ask(batch, lambda s, y: s.score(y))
            variance += (scores * batch.sample_weight).square().sum().item()
        noise = (
            self._C
            * torch.finfo(problem.weights.dtype).eps
            / 2
            * problem.ranks.total(variance)[0] ** 0.5
        )
        if noise <= _TOLERATED_NOISE * primal:
            return None
        return (
            f"cannot vouch for its objective, {primal:.3g}, since rounding the scores can change "
            f"it by {noise:.1g}. Use model.double(), or a smaller C"
        )

    def state(self) -> State:
        return self._bundle.state() | {"fingerprint": self._fingerprint}
