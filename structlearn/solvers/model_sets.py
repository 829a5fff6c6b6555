"""Working sets for any linear model, through its public methods.

A constraint's ψ costs a forward and a backward pass, so it is kept, as a sparse vector.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from structlearn.errors import InputError
from structlearn.kernels.runtime.compiled import Array, as_array, helper, kernel
from structlearn.models.packed import bounds_of
from structlearn.solvers import numba_blocks as blocks
from structlearn.solvers.numba_blocks import Block, Entries, Planes
from structlearn.solvers.shared.linearity import require_agreement, require_linear
from structlearn.solvers.shared.monitor import Monitor
from structlearn.solvers.shared.problem import Batch, Problem
from structlearn.solvers.shared.working_sets import WorkingSets, with_room

# Steps without a search cost little beside a search through torch, so a pass ends with a few.
_SWEEPS_PER_PASS = 5


class _Rival(NamedTuple):
    example: int
    output: Tensor
    violation: float | None = None  # these two are known if it comes from a search
    cost: float | None = None


class ModelSets(WorkingSets):
    """See `WorkingSets`."""

    patience = 3

    def __init__(self, problem: Problem, C: float) -> None:
        super().__init__(problem, C)
        require_linear(problem)
        self._bounds = np.zeros(1, np.int64)  # where each entry's ψ lies in the next two
        self._indices = np.empty(0, np.uint32)
        self._values = np.empty(0, self.w.dtype)
        self._longest = 0

    def search_and_step(self, monitor: Monitor) -> float:
        problem, random, gap = self.problem, monitor.random(), 0.0
        for indices in problem.shuffled(len(problem.batches[0].indices), random):
            problem.weights.write(torch.from_numpy(self.w))
            self._add(self._search(problem.batch(indices), 0.0)[1])
            gap += self.sweep(indices)
            if monitor.out_of_time():
                return gap
        for _ in range(_SWEEPS_PER_PASS):
            self.sweep(random.permutation(self.everyone))
        return gap

    def grow(self, epsilon: float) -> float:
        found = [self._search(batch, epsilon) for batch in self.problem.batches]
        self._add([rival for _, rivals in found for rival in rivals])
        self.problem.weights.write(torch.from_numpy(self.w))
        return sum(loss for loss, _ in found)

    def _search(self, batch: Batch, epsilon: float) -> tuple[float, list[_Rival]]:
        """C times the batch's hinge, and each output that is worth adding."""
        rivals, violations, costs = (tensor.cpu() for tensor in self.problem.search(batch))
        losses, caps = self.visit(batch.indices, blocks.MEASURE), self.entries.caps[batch.indices]
        found = as_array(violations.double())
        new = []
        for place in np.flatnonzero((found > losses) & (caps > 0)).tolist():
            example = int(batch.indices[place])
            output = self.problem.own_output(example, rivals[place])
            # A known output's violation is in `losses` already, and with more digits.
            if not _holds(self.entries, example, as_array(output).ravel()):
                if found[place] > losses[place] + epsilon:
                    new.append(_Rival(example, output, float(found[place]), float(costs[place])))
                losses[place] = found[place]
        return float((losses * caps).sum()), new

    def _add(self, rivals: list[_Rival]) -> None:
        """Add outputs with their ψ, and check each known violation against it."""
        if not rivals:
            return
        self.problem.weights.write(None)  # where the violation is the offset
        offsets = []
        self._bounds = with_room(self._bounds, self.count + len(rivals) + 1)
        for entry, (example, output, violation, cost) in enumerate(rivals, self.count):
            indices, values, offset = self.problem.constraint(example, output, cost)
            if not np.isfinite(offset):
                raise InputError(f"warm_start holds an output that example {example} forbids")
            if violation is not None:
                require_agreement(example, violation, offset, values * self.w[indices])
            begin = self._bounds[entry]
            end = self._bounds[entry + 1] = begin + len(indices)
            self._indices = with_room(self._indices, end)
            self._values = with_room(self._values, end)
            self._indices[begin:end], self._values[begin:end] = indices, values
            self._longest = max(self._longest, len(indices))
            offsets.append(offset)
        outputs = [as_array(rival.output).ravel() for rival in rivals]
        owners = np.array([rival.example for rival in rivals])
        sizes = np.array([len(y) for y in outputs])
        self.append(owners, sizes, np.concatenate(outputs), np.array(offsets))

    def _adopt(self, owners: Array, sizes: Array, outputs: Array) -> None:
        shape = [-1, *self.problem.ys[0].shape[1:]] if self.problem.ys[0].dim() else []
        pieces = zip(owners.tolist(), torch.from_numpy(outputs).split(sizes.tolist()), strict=True)
        self._add([_Rival(owner, piece.view(shape)) for owner, piece in pieces])

    def prune(self, patience: int) -> Array:
        kept = super().prune(patience)
        sizes = self._bounds[kept + 1] - self._bounds[kept]
        _close_up(self._bounds[kept], sizes, self._indices, self._values)
        self._bounds = bounds_of(sizes)
        return kept

    def visit(self, examples: Array, task: int, out: Array = blocks.NO_SUM) -> Array:
        stored = Planes(self._bounds[:-1], self._bounds[1:], self._indices, self._values)
        size = blocks.largest_set(self.entries, examples) + 1
        block = blocks.new_block(size, 2 * self._longest if task == blocks.IMPROVE else 0)
        return _visit(self.w, self.entries, stored, block, examples, task, out)


@kernel
def _visit(
    w: Array, entries: Entries, stored: Planes, block: Block, examples: Array, task: int, out: Array
) -> Array:
    results = np.zeros(len(examples))
    begins, ends = np.zeros(len(block.members), np.int64), np.zeros(len(block.members), np.int64)
    planes = Planes(begins, ends, stored.indices, stored.values)
    for place, example in enumerate(examples):
        size = blocks.open_block(entries, example, block)
        for slot in range(1, size):
            entry = block.members[slot]
            begins[slot], ends[slot] = stored.begins[entry], stored.ends[entry]
            if task >= 0:
                blocks.add_to_sum(planes, slot, block.alphas[slot], task, out)
        if task == blocks.MEASURE:
            results[place] = _measure(w, planes, block, size)
        for step in range(min(size - 1, blocks.STEPS_PER_VISIT) if task == blocks.IMPROVE else 0):
            _measure(w, planes, block, size)
            gainer, loser, gap = blocks.choose_pair(block, size)
            results[place] = results[place] if step > 0 else gap
            if gap <= blocks.SHARE_OF_GAP_LEFT * results[place]:
                break
            used = blocks.difference(planes, gainer, loser, block)
            blocks.move(w, entries, block, gainer, loser, used)
    return results


@helper
def _measure(w: Array, planes: Planes, block: Block, size: int) -> float:
    """Fill the block's violations, and return the largest."""
    slack = 0.0
    for slot in range(1, size):
        block.violations[slot] = blocks.violation(w, planes, slot, block.offsets[slot])
        slack = max(slack, block.violations[slot])
    return slack


@kernel
def _holds(entries: Entries, example: int, output: Array) -> bool:
    entry = entries.heads[example]
    while entry >= 0:
        known = entries.outputs[entries.bounds[entry] : entries.bounds[entry + 1]]
        same = len(known) == len(output)
        for place in range(len(output) if same else 0):
            same &= known[place] == output[place]
        if same:
            return True
        entry = entries.links[entry]
    return False


@kernel
def _close_up(begins: Array, sizes: Array, indices: Array, values: Array) -> None:
    """Move the vectors that are kept to the front, in place."""
    target = 0
    for vector in range(len(begins)):
        for source in range(begins[vector], begins[vector] + sizes[vector]):
            indices[target], values[target] = indices[source], values[source]
            target += 1
