"""Working sets for the built-in `LinearChain` on the CPU, with every loop compiled."""

import numpy as np
import torch
from torch import Tensor

from structlearn.errors import InputError
from structlearn.kernels.runtime.compiled import Array, as_array
from structlearn.kernels.runtime.threads import run_rows
from structlearn.kernels.sparse_product import SparseRows
from structlearn.models.linear_chain import LinearChain
from structlearn.models.packed import Packed, bounds_of, ranges
from structlearn.solvers import numba_blocks as blocks
from structlearn.solvers import numba_chain
from structlearn.solvers.model_sets import ModelSets
from structlearn.solvers.numba_blocks import Block
from structlearn.solvers.numba_chain import Corpus
from structlearn.solvers.result import State
from structlearn.solvers.shared.monitor import Monitor
from structlearn.solvers.shared.problem import Problem
from structlearn.solvers.shared.working_sets import WorkingSets

_EXAMPLES_PER_CALL = 4096  # Ctrl-C and the time limit wait for a call to end


def open_working_sets(problem: Problem, C: float, state: State | None) -> WorkingSets:
    """Compiled working sets if the model allows them and general ones if not, from any `state`."""
    corpus = as_corpus(problem)
    sets = ModelSets(problem, C) if corpus is None else ChainSets(problem, C, corpus)
    if state is not None:
        sets.load(state)
    return sets


def as_corpus(problem: Problem) -> Corpus | None:
    """The examples for the compiled loops, or None if those might not do what the model does.

    Bad data also gives None: the general path then says what is wrong with it.
    """
    model, packed = problem.model, problem.inputs.xs
    if type(model) is not LinearChain or not isinstance(packed, Packed) or not _is_plain(model):
        return None
    if any(y.dim() != 1 for y in problem.ys) or (packed.lengths != problem.lengths).any():
        return None
    dtype = as_array(model.transitions).dtype
    rows = SparseRows.of(packed.rows) if isinstance(packed.rows, Tensor) else packed.rows
    starts, columns, values = rows.arrays(dtype)
    chain = model([])
    chain.argmax()  # checks the costs
    costs, normalize = chain._cost_rule()
    zeros = torch.zeros_like(model.transitions)
    moves, start, end = (
        model.constraints.apply(zeros, None, None)
        if model.constraints
        else (zeros, zeros[0], zeros[0])
    )
    barriers, labels = as_array(torch.vstack([moves, start, end])), as_array(torch.cat(problem.ys))
    if not (np.isfinite(values).all() and _are_allowed(labels, packed.lengths, barriers)):
        return None
    nonzeros = 2 * (np.diff(starts[packed.bounds]) + packed.lengths + 2)
    return Corpus(
        packed.bounds,
        labels,
        starts,
        columns,
        values,
        int(model.num_features),
        int(model.num_labels),
        model.start is not None,
        barriers,
        np.empty((0, 0), dtype) if costs is None else as_array(costs),
        normalize,
        int(packed.lengths.max()),
        int(nonzeros.max()),
    )


def _is_plain(model: LinearChain) -> bool:
    expected = [
        p for p in (model.weight, model.transitions, model.start, model.end) if p is not None
    ]
    labels = model.num_labels
    shapes = [(model.num_features, labels), (labels, labels), (labels,), (labels,)]
    return (
        model.backend in ("auto", "numba")
        and not (model._forward_hooks or model._forward_pre_hooks or "forward" in vars(model))
        and list(map(id, model.parameters())) == list(map(id, expected))
        and [p.shape for p in expected] in (shapes, shapes[:2])
        and (model.num_features + labels + 2) * labels <= 2**32
        and all(p.requires_grad and p.is_cpu for p in expected)
        and {p.dtype for p in expected} in ({torch.float32}, {torch.float64})
    )


def _are_allowed(labels: Array, lengths: Array, barriers: Array) -> bool:
    """Whether the joined paths of these `lengths` hold only labels and moves that are allowed."""
    num_labels = barriers.shape[1]
    if ((labels < 0) | (labels >= num_labels)).any():
        return False
    bounds = bounds_of(lengths[lengths > 0])
    previous = np.roll(labels, 1)
    previous[bounds[:-1]] = num_labels  # the row of the start
    return not (barriers[previous, labels].any() or barriers[-1, labels[bounds[1:] - 1]].any())


def search_all(corpus: Corpus, w: Array, with_cost: bool) -> tuple[Array, Array]:
    """The best paths, joined (N,), and how far each leads its true path (n,)."""
    paths, violations = np.empty_like(corpus.labels), np.empty(len(corpus.bounds) - 1)
    work = 10 * len(corpus.columns) + 0.05 * len(paths) * corpus.num_labels**2
    run_rows(
        numba_chain.search_rows, len(violations), work, corpus, w, with_cost, paths, violations
    )
    return paths, violations


def in_pieces(examples: Array) -> list[Array]:
    """`examples` cut into the shares of one compiled call each."""
    return np.array_split(examples, -(-len(examples) // _EXAMPLES_PER_CALL))


class ChainSets(WorkingSets):
    """See `WorkingSets`."""

    patience = 0

    def __init__(self, problem: Problem, C: float, corpus: Corpus) -> None:
        super().__init__(problem, C)
        self._corpus = corpus

    def search_and_step(self, monitor: Monitor) -> float:
        self.reserve(len(self.everyone), len(self._corpus.labels))
        block, gap = self._block(), 0.0
        for examples in in_pieces(monitor.random().permutation(self.everyone)):
            self.count, share = numba_chain.frank_wolfe_pass(
                self._corpus, self.w, self.entries, block, examples, self.owners, self.count
            )
            gap += share
            if monitor.out_of_time():
                break
        return gap

    def grow(self, epsilon: float) -> float:
        paths, violations = search_all(self._corpus, self.w, with_cost=True)
        slacks = self.visit(self.everyone, blocks.MEASURE)
        new = np.flatnonzero((violations > slacks + epsilon) & (self.entries.caps > 0))
        sizes = self.problem.lengths[new]
        self._add(new, paths[ranges(self._corpus.bounds[new], sizes)])
        return float((np.maximum(violations, slacks) * self.entries.caps).sum())

    def _adopt(self, owners: Array, sizes: Array, outputs: Array) -> None:
        fits = (sizes == self.problem.lengths[owners]).all()
        if not (fits and _are_allowed(outputs, sizes, self._corpus.barriers)):
            raise InputError("warm_start holds label sequences that this model does not allow")
        self._add(owners, outputs)

    def _add(self, owners: Array, paths: Array) -> None:
        costs = numba_chain.path_costs(self._corpus, owners, paths)
        self.append(owners, self.problem.lengths[owners], paths, costs)

    def visit(self, examples: Array, task: int, out: Array = blocks.NO_SUM) -> Array:
        return numba_chain.visit(
            self._corpus, self.w, self.entries, self._block(), examples, task, out
        )

    def _block(self) -> Block:
        """Room for the largest block, with its true output and one new one."""
        size = blocks.largest_set(self.entries, self.everyone) + 2
        return blocks.new_block(size, self._corpus.most_nonzeros)
