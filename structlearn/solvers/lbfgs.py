"""Full-batch L-BFGS, as in Nocedal and Wright, "Numerical Optimization", chapter 7.

With l1, or weights that must not be negative, it is the orthant-wise method of Andrew and Gao
(2007): a step follows the shortest subgradient, and stops a weight at 0 before it changes sign.

`torch.optim.LBFGS` cannot pause for a check without evaluating the objective twice, and allocates
several vectors per iteration, which with millions of weights takes longer than the pass itself.
"""

from collections import deque

import torch
from torch import Tensor

from structlearn.kernels.runtime.compiled import as_array
from structlearn.solvers.base import Run
from structlearn.solvers.result import State
from structlearn.solvers.shared.monitor import Monitor
from structlearn.solvers.shared.objective import Bracket
from structlearn.solvers.shared.problem import Problem

_MEMORY, _MAX_BACKTRACKS = 6, 25


class LbfgsRun(Run):
    """See `Gradient`. Every evaluation of the objective counts as a pass."""

    def __init__(self, problem: Problem, tol: float) -> None:
        self._problem, self._objective, self._tol = problem, problem.objective, tol
        self._w, self._gradient = problem.weights.read(), problem.weights.zeros()
        self._value = self._evaluate(self._w, self._gradient)
        self._steepest = self._objective.steepest(self._w, self._gradient)
        # Each step, the change in the gradient over it, and their inner product.
        self._pairs: deque[tuple[Tensor, Tensor, float]] = deque()
        self._spare: list[Tensor] = []
        # The inverse Hessian starts out diagonal. A weight with a large first gradient belongs to a
        # frequent feature, and so has a large curvature; on text this saves two passes in three.
        self._scales = self._gradient.abs().add_(1).rsqrt_()

    def _evaluate(self, w: Tensor, gradient: Tensor) -> float:
        """The objective at `w`. `gradient` gets that of its smooth terms."""
        self._problem.weights.write(w)
        loss = self._problem.total_loss(gradient)
        torch.add(w, gradient, alpha=self._objective.C, out=gradient)
        return self._problem.primal(loss).found

    def _dot(self, a: Tensor, b: Tensor) -> float:
        return self._problem.ranks.first((a @ b).item())

    def _vector(self) -> Tensor:
        return self._spare.pop() if self._spare else torch.empty_like(self._w)

    def check(self) -> tuple[Bracket, None]:
        self.converged = self._dot(self._steepest, self._steepest) / 2 <= self._tol * self._value
        self.finished = self.converged
        return Bracket(self._value), None

    def _direction(self) -> Tensor:
        """Minus the inverse Hessian, as the pairs estimate it, times the gradient."""
        direction, shares = torch.neg(self._steepest, out=self._vector()), []
        if not self._pairs:
            direction.mul_(self._scales)
            return direction.div_(max(self._dot(direction, direction) ** 0.5, 1.0))
        for step, change, product in reversed(self._pairs):
            shares.append(self._dot(step, direction) / product)
            direction.sub_(change, alpha=shares[-1])
        _, change, product = self._pairs[-1]
        scaled = torch.mul(change, self._scales, out=self._vector())
        direction.mul_(self._scales).mul_(product / self._dot(change, scaled))
        self._spare.append(scaled)
        for step, change, product in self._pairs:
            direction.add_(step, alpha=shares.pop() - self._dot(change, direction) / product)
        if self._objective.has_kinks:  # a weight leaves 0 only downhill
            direction.masked_fill_((self._w == 0) & (direction * self._steepest >= 0), 0)
        return direction

    def advance(self, monitor: Monitor) -> None:
        direction, w, gradient = self._direction(), self._vector(), self._vector()
        slope, size = self._dot(direction, self._steepest), 1.0
        for _ in range(_MAX_BACKTRACKS):
            torch.add(self._w, direction, alpha=size, out=w)
            if self._objective.has_kinks:
                w.masked_fill_(w * self._w < 0, 0)
            value = self._evaluate(w, gradient)
            monitor.count_pass()
            if value < self._value + 1e-4 * size * min(slope, 0.0):
                self._accept(torch.sub(w, self._w, out=direction), w, gradient, value)
                return
            if monitor.at_limit():
                break
            # The minimum of the parabola through what is known, kept between 0.1 and 0.5 of it.
            excess = max(value - self._value - size * slope, 1e-300)
            size *= min(max(-size * slope / (2 * excess), 0.1), 0.5)
        else:
            self.stuck = True
        self._problem.weights.write(self._w)

    def _accept(self, step: Tensor, w: Tensor, gradient: Tensor, value: float) -> None:
        change = torch.sub(gradient, self._gradient, out=self._gradient)
        if self._objective.has_kinks:  # the curvature among the weights that move
            change.masked_fill_(step == 0, 0)
        self._spare.append(self._w)
        self._w, self._gradient, self._value = w, gradient, value
        self._steepest = self._objective.steepest(w, gradient)
        if (product := self._dot(step, change)) > 0:  # always, if the objective is convex
            self._pairs.append((step, change, product))
        if len(self._pairs) > _MEMORY:
            self._spare += self._pairs.popleft()[:2]

    def state(self) -> State:
        return {"last": as_array(self._w).copy()}
