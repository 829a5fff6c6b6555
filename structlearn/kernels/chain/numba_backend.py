"""The chain kernels of `reference`, compiled for the CPU: tensors in, tensors out."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from structlearn.kernels.chain.numba_forward_backward import forward_backward_rows
from structlearn.kernels.chain.numba_paths import Gradients, finish_values
from structlearn.kernels.chain.numba_viterbi import viterbi_rows
from structlearn.kernels.runtime.compiled import Array, as_array
from structlearn.kernels.runtime.threads import run_rows

_NO_LABELS = np.empty((0, 0), np.int64)


class _Arrays(NamedTuple):
    """A batch of chains with one type for both kinds of transitions, to compile only once."""

    emissions: Array
    transitions: Array  # (1, 1, K, K) if shared
    shared: bool
    start: Array
    end: Array
    mask: Array

    @classmethod
    def of(
        cls, emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, mask: Tensor
    ) -> "_Arrays":
        shared, edges = transitions.dim() == 2, as_array(transitions)
        edges = edges[None, None] if shared else edges
        return cls(
            as_array(emissions), edges, shared, as_array(start), as_array(end), as_array(mask)
        )

    def nanoseconds(self, per_position: float, per_edge: float) -> float:
        rows, size, num_labels = self.emissions.shape
        edges = num_labels**2 * (1 if self.shared else 8)
        return float(rows * size * (per_position + per_edge * edges))

    def cost_table(self, costs: Tensor | None) -> Array:
        return np.empty((0, 0), self.emissions.dtype) if costs is None else as_array(costs)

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
        return torch.from_numpy(values), *map(torch.from_numpy, arrays)

    def search(self, labels: Array, costs: Array, normalize: bool) -> Array:
        paths = np.empty(self.mask.shape, np.int64)
        work = self.nanoseconds(25, 0.04)
        run_rows(viterbi_rows, len(paths), work, *self, labels, costs, normalize, paths)
        return paths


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
    chain = _Arrays.of(emissions, transitions, start, end, mask)
    truths = _NO_LABELS if labels is None else as_array(labels)
    return torch.from_numpy(chain.search(truths, chain.cost_table(costs), normalize))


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
    chain = _Arrays.of(emissions, transitions, start, end, mask)
    values, gradients = np.empty(len(chain.mask)), chain.zero_gradients(need_gradients)
    work = chain.nanoseconds(60, 0.2 if need_gradients else 0.07)
    run_rows(forward_backward_rows, len(values), work, *chain, values, gradients)
    truths = _NO_LABELS if labels is None else as_array(labels)
    finish_values(
        *chain, truths, _NO_LABELS, chain.cost_table(None), False, False, values, gradients
    )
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
    chain = _Arrays.of(emissions, transitions, start, end, mask)
    truths, table = as_array(labels), chain.cost_table(costs)
    rivals = chain.search(truths if with_cost else _NO_LABELS, table, normalize)
    values, gradients = np.zeros(len(truths)), chain.zero_gradients(need_gradients)
    finish_values(*chain, truths, rivals, table, normalize, with_cost, values, gradients)
    return chain.results(values, gradients, need_gradients)
