"""Each example's constraints and their dual weights, for `FrankWolfe` and `CuttingPlane`."""

from abc import ABC, abstractmethod

import numpy as np
import torch

from structlearn.errors import InputError
from structlearn.kernels.runtime.compiled import Array, as_array
from structlearn.models.packed import bounds_of, ranges
from structlearn.solvers.numba_blocks import IMPROVE, NO_SUM, Entries, link
from structlearn.solvers.result import State
from structlearn.solvers.shared.monitor import Monitor
from structlearn.solvers.shared.problem import Problem

_SLICE = 1 << 23  # w is summed in float64 this many numbers at a time


def with_room(array: Array, size: int) -> Array:
    """`array`, or a copy with room to spare if it is shorter than `size`."""
    if len(array) >= size:
        return array
    grown = np.zeros(size * 3 // 2, array.dtype)
    grown[: len(array)] = array
    return grown


class WorkingSets(ABC):
    """The dual state, and the weights `w` (D,) that it stands for, on the CPU.

    The first `count` elements of the entries' arrays are in use. A subclass knows how to search,
    and how to get ψ for an entry.
    """

    patience: int
    """For how many passes `FrankWolfe` keeps an entry that has no weight."""

    def __init__(self, problem: Problem, C: float) -> None:
        if problem.weights.size > 2**32:
            raise InputError("this solver takes at most 2³² weights; use solvers.Gradient")
        self.problem, self.count = problem, 0
        self.w = np.zeros(
            problem.weights.size, as_array(torch.empty(0, dtype=problem.weights.dtype)).dtype
        )
        self.everyone = np.arange(len(problem))
        self.owners, self._idle = np.empty(0, np.int64), np.empty(0, np.int64)
        self.entries = Entries(
            heads=np.full(len(problem), -1),
            caps=C * problem.sample_weight,
            links=np.empty(0, np.int64),
            alphas=np.empty(0),
            offsets=np.empty(0),
            bounds=np.zeros(1, np.int64),
            outputs=np.empty(0, np.int64),
        )

    @abstractmethod
    def search_and_step(self, monitor: Monitor) -> float:
        """One pass that searches, adds and steps. Returns an estimate of the duality gap."""

    @abstractmethod
    def grow(self, epsilon: float) -> float:
        """Search at the settled weights, and add each output violated by over `epsilon` beyond ξ.

        Returns C times the summed hinge.
        """

    @abstractmethod
    def visit(self, examples: Array, task: int, out: Array = NO_SUM) -> Array:
        """Do a task of `numba_blocks` for each of `examples`, and return the results."""

    @abstractmethod
    def _adopt(self, owners: Array, sizes: Array, outputs: Array) -> None:
        """Check the outputs of a saved state, and add them in order."""

    def sweep(self, examples: Array) -> float:
        """Step in each example's block, without searching. Returns their summed gaps."""
        return float(self.visit(examples, IMPROVE).sum())

    def settle(self) -> float:
        """Sum w afresh from α, free of the steps' rounding, into the model. Returns the dual."""
        square = 0.0
        for begin in range(0, len(self.w), _SLICE):
            part = np.zeros(min(_SLICE, len(self.w) - begin))
            self.visit(self.everyone, begin, part)
            square += float(torch.from_numpy(part) @ torch.from_numpy(part))
            self.w[begin : begin + _SLICE] = part
        self.problem.weights.write(torch.from_numpy(self.w))
        return self.gain() - square / 2

    def gain(self) -> float:
        """Σ α·offset."""
        return float((self.entries.alphas[: self.count] * self.entries.offsets[: self.count]).sum())

    def reserve(self, count: int, total_size: int) -> None:
        """Make room for `count` more entries whose outputs have `total_size` numbers in all."""
        entries, needed = self.entries, self.count + count
        self.owners, self._idle = with_room(self.owners, needed), with_room(self._idle, needed)
        self._idle[self.count :] = 0
        self.entries = entries._replace(
            links=with_room(entries.links, needed),
            alphas=with_room(entries.alphas, needed),
            offsets=with_room(entries.offsets, needed),
            bounds=with_room(entries.bounds, needed + 1),
            outputs=with_room(entries.outputs, entries.bounds[self.count] + total_size),
        )

    def append(self, owners: Array, sizes: Array, outputs: Array, offsets: Array) -> None:
        """Add entries of no weight. `outputs` holds theirs, flat and joined."""
        self.reserve(len(owners), len(outputs))
        entries, first, last = self.entries, self.count, self.count + len(owners)
        self.owners[first:last], entries.offsets[first:last] = owners, offsets
        entries.alphas[first:last] = 0
        entries.bounds[first : last + 1] = entries.bounds[first] + bounds_of(sizes)
        entries.outputs[entries.bounds[first] : entries.bounds[last]] = outputs
        link(self.owners[first:last], first, entries.heads, entries.links)
        self.count = last

    def prune(self, patience: int) -> Array:
        """Drop the entries that had no weight in more than `patience` calls. Returns those kept."""
        entries, count = self.entries, self.count
        idle = np.where(entries.alphas[:count] > 0, 0, self._idle[:count] + 1)
        kept = np.flatnonzero(idle <= patience)
        sizes = entries.bounds[kept + 1] - entries.bounds[kept]
        outputs, alphas = entries.outputs[ranges(entries.bounds[kept], sizes)], entries.alphas[kept]
        self.count, entries.heads[:] = 0, -1
        self.append(self.owners[kept], sizes, outputs, entries.offsets[kept])
        entries.alphas[: len(kept)], self._idle[: len(kept)] = alphas, idle[kept]
        return kept

    def state(self) -> State:
        """The outputs and their weights. ψ is not kept, so the state is valid for any features."""
        entries, count = self.entries, self.count
        return {
            "owners": self.owners[:count].copy(),
            "alphas": entries.alphas[:count].copy(),
            "sizes": np.diff(entries.bounds[: count + 1]),
            "outputs": entries.outputs[: entries.bounds[count]].copy(),
            "truth_sizes": self.problem.lengths,
            "output_shape": np.array(self.problem.ys[0].shape, np.int64),
        }

    def load(self, state: State) -> None:
        """Start from a `state`, with α scaled down wherever it exceeds this problem's C."""
        if "owners" not in state:
            raise InputError("warm_start must be a finished fit by FrankWolfe or CuttingPlane")
        if not np.array_equal(state["truth_sizes"], self.problem.lengths):
            raise InputError("warm_start is from a fit on other examples")
        owners, sizes, outputs = (state[k].astype(np.int64) for k in ("owners", "sizes", "outputs"))
        alphas, caps = state["alphas"], self.entries.caps
        if not (
            owners.shape == sizes.shape == alphas.shape == (owners.size,)
            and outputs.shape == (sizes.sum(),)
            and ((owners >= 0) & (owners < len(caps)) & (sizes >= 0) & (alphas >= 0)).all()
        ):
            raise InputError("the working sets are inconsistent")
        self._adopt(owners, sizes, outputs)
        totals = np.bincount(owners, alphas, len(caps))
        scales = np.divide(caps, totals, out=np.ones(len(caps)), where=totals > caps)
        self.entries.alphas[: self.count] = alphas * scales[owners]
