"""The planes of the one-slack problem, and the small QP over them."""

from collections.abc import Iterator
from math import inf

import numpy as np
import torch
from torch import Tensor

from structlearn.errors import InputError
from structlearn.kernels.runtime.compiled import Array, as_array, kernel
from structlearn.solvers.result import State
from structlearn.solvers.shared.problem import Problem
from structlearn.solvers.shared.weights import dot

_IDLE_ROUNDS = 30  # a plane without weight for this long is dropped
_MOST_PLANES, _FEWEST_PLANES, _PLANE_BYTES = 1000, 8, 1 << 30
_FLOAT64_AT_ONCE = 1 << 22
_MAX_STEPS, _MAX_TURNS = 20_000, 50


class Bundle:
    """m lower bounds on the summed hinge, each `offset − ψ·w`, and their dual weights α.

    The planes stay on the model's device. Plane 0 is the bound 0, and the weights sum to C.
    """

    def __init__(self, problem: Problem) -> None:
        weights, self._ranks, self._objective = problem.weights, problem.ranks, problem.objective
        self._planes = weights.zeros()[None]
        room = _PLANE_BYTES // (weights.size * self._planes.element_size())
        self._limit = min(max(room, _FEWEST_PLANES), _MOST_PLANES)
        self._gram = np.zeros((self._limit, self._limit))
        self._offsets, self._alphas, self._idle = np.zeros((3, self._limit))
        self._alphas[0], self._count = self._objective.C, 1

    def add(self, plane: Tensor, offset: float) -> None:
        """Add ψ (D,), first making room if the bundle is at its limit."""
        if self._count == self._limit:
            self._merge_lightest()
        if self._count == len(self._planes):
            more = min(self._count, self._limit - self._count)
            self._planes = torch.cat([self._planes, self._planes.new_empty(more, len(plane))])
        self._count += 1
        self._set(self._count - 1, plane, offset, 0.0)

    def _set(self, slot: int, plane: Tensor, offset: float, alpha: float) -> None:
        self._planes[slot] = plane
        self._offsets[slot], self._alphas[slot], self._idle[slot] = offset, alpha, 0
        row = self._times(self._planes[slot])
        self._gram[slot, : self._count] = self._gram[: self._count, slot] = row

    def _times(self, vector: Tensor) -> Array:
        """Each plane times `vector`, (m,). The ranks get the same, as they must solve one QP."""
        pairs = zip(self._blocks(), vector.double().split(self._width()), strict=True)
        products = torch.stack([block @ part for block, part in pairs]).sum(0)
        return as_array(self._ranks.broadcast(products))

    def _sums(self) -> Tensor:
        """Σ α ψ, in float64."""
        alphas = torch.tensor(self._alphas[: self._count], device=self._planes.device)
        return torch.cat([alphas @ block for block in self._blocks()])

    def _width(self) -> int:
        return max(_FLOAT64_AT_ONCE // self._count, 1)

    def _blocks(self) -> Iterator[Tensor]:
        """The planes in float64, some columns at a time."""
        return (block.double() for block in self._planes[: self._count].split(self._width(), 1))

    def _remove(self, slot: int) -> None:
        last = self._count = self._count - 1
        self._planes[slot] = self._planes[last].clone()
        for array in (self._offsets, self._alphas, self._idle, self._gram, self._gram.T):
            array[slot] = array[last]

    def _merge_lightest(self) -> None:
        """Replace two planes by their weighted mean, which leaves w and the dual as they are."""
        first, second = sorted(
            (1 + np.argsort(self._alphas[1 : self._count], kind="stable")[:2]).tolist()
        )
        total = self._alphas[first] + self._alphas[second]
        share = self._alphas[second] / total if total else 1.0
        plane = torch.lerp(self._planes[first], self._planes[second], share)
        offset = self._offsets[first] + share * (self._offsets[second] - self._offsets[first])
        self._remove(second)
        self._set(first, plane, offset, total)

    def hinge(self, w: Tensor) -> float:
        """The highest of the bounds at `w`, in the planes' own dtype."""
        products = as_array(self._planes[: self._count] @ w)
        return float((self._offsets[: self._count] - products).max())

    def solve(self, tolerance: float) -> tuple[Tensor, float]:
        """Maximise the dual to within `tolerance`. Returns Σ α ψ in float64, and the dual."""
        count = self._count
        if self._objective.has_kinks:
            dual = self._maximise_with_kinks(self._offsets[:count], self._alphas[:count], tolerance)
        else:
            dual = _maximise(self._gram, self._offsets[:count], self._alphas[:count], tolerance)
        self._idle[:count] = np.where(self._alphas[:count] > 0, 0, self._idle[:count] + 1)
        for slot in 1 + np.flatnonzero(self._idle[1:count] > _IDLE_ROUNDS)[::-1]:
            self._remove(slot)
        return self._sums(), dual

    def _maximise_with_kinks(self, offsets: Array, alphas: Array, tolerance: float) -> float:
        """The dual is the most of α·offsets − ½‖Σ α ψ − u‖² over every u with elements within ±l1.

        Where w must not be negative, u has no lower limit. For a fixed u that is the plain QP with
        other offsets, and the best u is Σ α ψ − w. The two are found in turn, with the momentum of
        Beck and Teboulle (2009).
        """
        gram, last = self._gram[: self._count, : self._count], np.zeros(self._count)
        for turn in range(_MAX_TURNS + 1):
            w = self._objective.weights_of(self._sums())
            products = self._times(w)
            slopes = offsets - products
            if turn == _MAX_TURNS or alphas @ (slopes.max() - slopes) <= tolerance:
                break
            shifts = gram @ alphas - products  # each plane times u
            ahead, last = shifts + turn / (turn + 3) * (shifts - last), shifts
            _maximise(self._gram, offsets + ahead, alphas, 0.1 * tolerance)
        return self._ranks.first(float(alphas @ offsets) - dot(w, w) / 2)

    def state(self) -> State:
        """The planes but the first, with their offsets and weights."""
        used = slice(1, self._count)
        arrays = as_array(self._planes[used]), self._offsets[used], self._alphas[used]
        return {
            name: a.copy()
            for name, a in zip(("planes", "offsets", "plane_alphas"), arrays, strict=True)
        }

    def load(self, planes: Array, offsets: Array, alphas: Array) -> None:
        """Add planes with weights, scaled down if they sum to more than C."""
        shapes_fit = (
            offsets.shape == alphas.shape == (len(planes),)
            and planes.shape[1:] == self._planes.shape[1:]
        )
        if not (shapes_fit and (alphas >= 0).all()):
            raise InputError("the planes do not fit this model")
        C = self._alphas[0]
        alphas = alphas * (C / max(alphas.sum(), C))
        for plane, offset, alpha in zip(planes, offsets, alphas, strict=True):
            self.add(torch.from_numpy(plane), offset)
            self._alphas[self._count - 1] = alpha
        self._alphas[0] = max(C - alphas.sum(), 0.0)


@kernel
def _maximise(gram: Array, offsets: Array, alphas: Array, tolerance: float) -> float:
    """Maximise α·offsets − ½ αᵀGα in place, keeping α ≥ 0 and its sum. Returns the value.

    Each step moves weight between two planes, chosen as in Fan, Chen and Lin (2005).
    """
    count, slopes = len(alphas), offsets.copy()
    for i in range(count):
        for j in range(count):
            slopes[j] -= alphas[i] * gram[i, j]
    for _ in range(_MAX_STEPS):
        toward = np.argmax(slopes)
        away, best_gain, step, gap = -1, -inf, 0.0, 0.0
        for j in range(count):
            rise = slopes[toward] - slopes[j]
            if alphas[j] > 0 and rise > 0:
                gap += alphas[j] * rise
                curvature = max(gram[toward, toward] + gram[j, j] - 2 * gram[toward, j], 1e-300)
                if rise * rise / curvature > best_gain:
                    away, best_gain, step = j, rise * rise / curvature, rise / curvature
        if gap <= tolerance or away < 0:
            break
        step = min(step, alphas[away])
        alphas[toward] += step
        alphas[away] -= step
        for j in range(count):
            slopes[j] -= step * (gram[toward, j] - gram[away, j])
    value = 0.0
    for j in range(count):
        value += alphas[j] * (offsets[j] + slopes[j]) / 2
    return value
