"""The chain kernels of `reference`, compiled for the CPU: tensors in, tensors out."""

from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor, empty_like

from structlearn.errors import InputTypeError
from structlearn.kernels.chain.numba_batch import Addresses, Batch
from structlearn.kernels.chain.numba_forward_backward import in_float32, in_float64
from structlearn.kernels.chain.numba_lists import sample_rows, topk_rows
from structlearn.kernels.chain.numba_paths import margin_rows, weigh_rows
from structlearn.kernels.chain.numba_viterbi import RETRY, viterbi_rows
from structlearn.kernels.runtime.compiled import as_array
from structlearn.kernels.runtime.threads import run_rows
from structlearn.padding import PAD

_LIKE = {torch.float32: np.float32(0), torch.float64: np.float64(0)}
_MASK_IS_WIDE = {torch.bool: 0, torch.int64: 1}


class _Call:
    """One call's `batch`. It holds every tensor whose address it has given out."""

    __slots__ = ("batch", "held", "like")

    def __init__(
        self, emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, mask: Tensor
    ) -> None:
        if not (dtype := emissions.dtype) is transitions.dtype is start.dtype is end.dtype:
            raise InputTypeError("the scores differ in dtype from those that were traced")
        emissions, transitions = emissions.contiguous(), transitions.contiguous()
        start, end, mask = start.contiguous(), end.contiguous(), mask.contiguous()
        self.held, self.like = [emissions, transitions, start, end, mask], _LIKE[dtype]
        rows, size, labels = emissions.shape
        self.batch: Batch = (
            emissions.data_ptr(),
            transitions.data_ptr(),
            start.data_ptr(),
            end.data_ptr(),
            mask.data_ptr(),
            rows,
            size,
            labels,
            1 if transitions.ndim == 2 else 0,
            _MASK_IS_WIDE[mask.dtype],
        )

    def address(self, tensor: Tensor | None, dtype: torch.dtype = torch.int64) -> int:
        if tensor is None:
            return 0
        self.held.append((tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous())
        return self.held[-1].data_ptr()

    def run(self, kernel: Any, per_position: float, per_edge: float, *arguments: Any) -> bool:
        """Run over all rows. The two numbers estimate nanoseconds."""
        rows, size, labels, shared = self.batch[5:9]
        if rows == 1:
            return bool(kernel(0, 1, self.batch, self.like, *arguments))
        work = rows * size * (per_position + per_edge * labels * labels * (1 if shared else 8))
        return run_rows(kernel, rows, work, self.batch, self.like, *arguments)

    def cost_rule(self, labels: Tensor, costs: Tensor | None, normalize: bool) -> Addresses:
        """The `rule` of `viterbi_rows`."""
        return self.address(labels), self.address(costs, self.held[0].dtype), +normalize

    def search(self, labels: Tensor | None, costs: Tensor | None, normalize: bool) -> Tensor:
        """The best paths. Rows for which float32 has too few digits are searched in float64."""
        rule = (0, 0, 0) if labels is None else self.cost_rule(labels, costs, normalize)
        paths = empty_like(self.held[4], dtype=torch.int64)
        if self.run(viterbi_rows, 25, 0.04, rule, paths.data_ptr()):
            (emissions, transitions, start, end, mask), rows = self.held[:5], paths[:, 0] == RETRY
            edges = transitions if transitions.dim() == 2 else transitions[rows]
            wide = _Call(
                emissions[rows].double(), edges.double(), start.double(), end.double(), mask[rows]
            )
            paths[rows] = wide.search(None if labels is None else labels[rows], costs, normalize)
        return paths

    def results(self, need_gradients: bool) -> tuple[tuple[Tensor, ...], int, Addresses]:
        """Room for a value op's results, and the addresses of its values and its gradients."""
        rows, size, labels, shared = self.batch[5:9]
        new = self.held[0].new_empty
        values = new(rows, dtype=torch.float64)
        if not need_gradients:
            return (values, new(0), new(0), new(0), new(0)), values.data_ptr(), (0, 0, 0, 0)
        edges = new(rows, labels, labels) if shared else new(self.held[1].shape)
        own, start, end = new(rows, size, labels), new(rows, labels), new(rows, labels)
        addresses = own.data_ptr(), edges.data_ptr(), start.data_ptr(), end.data_ptr()
        return (values, own, edges, start, end), values.data_ptr(), addresses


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
    return _Call(emissions, transitions, start, end, mask).search(labels, costs, normalize)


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
    call = _Call(emissions, transitions, start, end, mask)
    (results, *out), truths = call.results(need_gradients), call.address(labels)
    per_edge = 0.12 if need_gradients else 0.05
    narrow = emissions.dtype is torch.float32 and transitions.dim() == 2
    if not narrow or call.run(in_float32, 70, per_edge, truths, False, *out):
        call.run(in_float64, 90, 2 * per_edge, truths, narrow, *out)
    return results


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
    call = _Call(emissions, transitions, start, end, mask)
    best = call.search(labels if with_cost else None, costs, normalize)
    results, values, gradients = call.results(need_gradients)
    rule = call.cost_rule(labels, costs, normalize)
    margin_rows(call.batch, call.like, rule, with_cost, best.data_ptr(), values, gradients)
    return results


def weigh(
    of_emissions: Tensor,
    of_transitions: Tensor,
    of_start: Tensor,
    of_end: Tensor,
    upstream: Tensor,
    scale: float,
) -> tuple[Tensor, ...]:
    """See `reference.weigh`. There is at least one row."""
    own, edges = of_emissions.contiguous(), of_transitions.contiguous()
    first, last = of_start.contiguous(), of_end.contiguous()
    (rows, labels), count, ends = first.shape, own.numel(), first.numel()
    start = first.new_empty(labels)
    moves = empty_like(edges) if edges.ndim == 4 else first.new_empty(labels, labels)
    targets = empty_like(own), moves, start, empty_like(start)
    weigh_rows(
        _LIKE[own.dtype],
        (rows, count, edges.numel(), ends, ends, count, moves.numel(), labels, labels),
        (own.data_ptr(), edges.data_ptr(), first.data_ptr(), last.data_ptr()),
        tuple(map(Tensor.data_ptr, targets)),
        (upstream.data_ptr(), upstream.numel()),
        scale,
    )
    return targets


def topk(
    emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, mask: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """See `reference.topk`."""
    paths, scores = np.full((k, *mask.shape), PAD), np.full((len(mask), k), -inf)
    _Call(emissions, transitions, start, end, mask).run(topk_rows, 30 * k, 0.1, paths, scores)
    return torch.from_numpy(paths), torch.from_numpy(scores.T.copy())


def sample(
    emissions: Tensor,
    transitions: Tensor,
    start: Tensor,
    end: Tensor,
    mask: Tensor,
    uniforms: Tensor,
) -> Tensor:
    """See `reference.sample`."""
    call, paths = _Call(emissions, transitions, start, end, mask), np.full(uniforms.shape, PAD)
    call.run(sample_rows, 30 * len(paths), 0.1, as_array(uniforms), paths)
    return torch.from_numpy(paths)
