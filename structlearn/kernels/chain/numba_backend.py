"""The chain kernels of `reference`, compiled for the CPU: tensors in, tensors out."""

from math import inf, nan
from typing import NamedTuple

import numpy as np
from torch import Tensor, from_numpy

from structlearn.kernels.chain.numba_forward_backward import in_float32, in_float64
from structlearn.kernels.chain.numba_lists import sample_rows, topk_rows
from structlearn.kernels.chain.numba_paths import Gradients, margin_rows, weigh_rows
from structlearn.kernels.chain.numba_viterbi import viterbi_rows
from structlearn.kernels.runtime.compiled import Array, borrow
from structlearn.kernels.runtime.threads import run_rows
from structlearn.padding import PAD

_NO_LABELS = np.empty((0, 0), np.int64)


class _Arrays(NamedTuple):
    """A batch of chains with one type for both kinds of transitions, to compile only once."""

    emissions: Array
    transitions: Array  # (1, 1, K, K) if shared
    shared: bool
    start: Array
    end: Array
    mask: Array

    def nanoseconds(self, per_position: float, per_edge: float) -> float:
        rows, size, num_labels = self.emissions.shape
        edges = num_labels**2 * (1 if self.shared else 8)
        return float(rows * size * (per_position + per_edge * edges))

    def cost_table(self, costs: Tensor | None) -> Array:
        return np.empty((0, 0), self.emissions.dtype) if costs is None else borrow(costs)

    def zero_gradients(self, needed: bool) -> Gradients:
        rows, size, num_labels = self.emissions.shape
        rows, dtype = rows if needed else 0, self.emissions.dtype
        return (
            np.zeros((rows, size, num_labels), dtype),
            np.zeros((rows, *self.transitions.shape[1:]), dtype),
            np.zeros((rows, num_labels), dtype),
            np.zeros((rows, num_labels), dtype),
        )

    def results(self, values: Array, gradients: Gradients, needed: bool) -> tuple[Tensor, ...]:
        arrays = list(gradients) if needed else [array.reshape(0) for array in gradients]
        if needed and self.shared:
            arrays[1] = arrays[1][:, 0]
        return from_numpy(values), *map(from_numpy, arrays)

    def search(self, labels: Array, costs: Array, normalize: bool) -> Array:
        paths, steep = np.empty(self.mask.shape, np.int64), np.zeros(len(self.mask), bool)
        work = self.nanoseconds(25, 0.04)
        run_rows(viterbi_rows, len(paths), work, *self, labels, costs, normalize, paths, steep)
        if np.count_nonzero(steep) and self.emissions.itemsize == 4:
            truths = labels[steep] if len(labels) else labels
            paths[steep] = self.in_float64(steep).search(truths, costs.astype(float), normalize)
        return paths

    def in_float64(self, rows: Array) -> "_Arrays":
        edges = self.transitions if self.shared else self.transitions[rows]
        scores = self.emissions[rows], edges, self.start, self.end
        emissions, edges, start, end = [each.astype(float) for each in scores]
        return _Arrays(emissions, edges, self.shared, start, end, self.mask[rows])


def _arrays(
    emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, mask: Tensor
) -> _Arrays:
    edges, present = borrow(transitions), borrow(mask)
    shared = edges.ndim == 2
    edges = edges[None, None] if shared else edges
    present = present if present.itemsize == 1 else present != 0
    return _Arrays(borrow(emissions), edges, shared, borrow(start), borrow(end), present)


def _zero_values(mask: Tensor) -> Array:
    """(B,), with NaN where an integer mask holds more than 0 and 1."""
    if mask.element_size() == 1:
        return np.zeros(mask.shape[0])
    return np.where((borrow(mask) >> 1).any(1), nan, 0.0)


def viterbi(
    emissions: Tensor,
    transitions: Tensor,
    start: Tensor,
    end: Tensor,
    mask: Tensor,
    labels: Tensor | None,
    costs: Tensor | None,
    normalize: bool,
) -> Tensor:
    """See `reference.viterbi`."""
    chain = _arrays(emissions, transitions, start, end, mask)
    truths = _NO_LABELS if labels is None else borrow(labels)
    return from_numpy(chain.search(truths, chain.cost_table(costs), normalize))


def forward_backward(
    emissions: Tensor,
    transitions: Tensor,
    start: Tensor,
    end: Tensor,
    mask: Tensor,
    labels: Tensor | None,
    need_gradients: bool,
) -> tuple[Tensor, ...]:
    """See `reference.forward_backward`."""
    chain = _arrays(emissions, transitions, start, end, mask)
    values, gradients = _zero_values(mask), chain.zero_gradients(need_gradients)
    truths, pending = _NO_LABELS if labels is None else borrow(labels), values != inf
    work = chain.nanoseconds(40, 0.1 if need_gradients else 0.04)
    arguments = (len(values), work, *chain, truths, pending, values, gradients)
    if chain.shared and chain.emissions.itemsize == 4:
        run_rows(in_float32, *arguments)
    if np.count_nonzero(pending):
        run_rows(in_float64, *arguments)
    return chain.results(values, gradients, need_gradients)


def margin(
    emissions: Tensor,
    transitions: Tensor,
    start: Tensor,
    end: Tensor,
    mask: Tensor,
    labels: Tensor,
    costs: Tensor | None,
    normalize: bool,
    with_cost: bool,
    need_gradients: bool,
) -> tuple[Tensor, ...]:
    """See `reference.margin`."""
    chain = _arrays(emissions, transitions, start, end, mask)
    truths, table = borrow(labels), chain.cost_table(costs)
    best = chain.search(truths if with_cost else _NO_LABELS, table, normalize)
    values, gradients = _zero_values(mask), chain.zero_gradients(need_gradients)
    margin_rows(*chain, truths, best, table, normalize, with_cost, values, gradients)
    return chain.results(values, gradients, need_gradients)


def weigh(
    of_emissions: Tensor,
    of_transitions: Tensor,
    of_start: Tensor,
    of_end: Tensor,
    upstream: Tensor,
    scale: float,
) -> tuple[Tensor, ...]:
    """See `reference.weigh`."""
    own, edges, start, end = map(borrow, (of_emissions, of_transitions, of_start, of_end))
    moves = np.empty(edges.shape[1:] if edges.ndim == 3 else edges.shape, own.dtype)
    labels = start.shape[1]
    out = (
        np.empty(own.shape, own.dtype),
        moves,
        np.empty(labels, own.dtype),
        np.empty(labels, own.dtype),
    )
    weigh_rows((own, edges, start, end), borrow(upstream).reshape(-1), scale, out)
    return tuple(map(from_numpy, out))


def topk(
    emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, mask: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """See `reference.topk`."""
    chain = _arrays(emissions, transitions, start, end, mask)
    paths, scores = np.full((k, *mask.shape), PAD), np.full((len(mask), k), -inf)
    run_rows(topk_rows, len(mask), chain.nanoseconds(30 * k, 0.1), *chain, paths, scores)
    return from_numpy(paths), from_numpy(scores.T.copy())


def sample(
    emissions: Tensor,
    transitions: Tensor,
    start: Tensor,
    end: Tensor,
    mask: Tensor,
    uniforms: Tensor,
) -> Tensor:
    """See `reference.sample`."""
    chain, paths = _arrays(emissions, transitions, start, end, mask), np.full(uniforms.shape, PAD)
    work = chain.nanoseconds(50 * len(paths), 1.5)
    run_rows(sample_rows, len(mask), work, *chain, borrow(uniforms), paths)
    return from_numpy(paths)
