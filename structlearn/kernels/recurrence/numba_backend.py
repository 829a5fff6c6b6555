"""The recurrence kernels of `reference`, compiled for the CPU: tensors in, tensors out."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from structlearn.kernels.recurrence.numba_chart import ROWS, Either, Ways, inside_outside_groups
from structlearn.kernels.recurrence.numba_derivations import derive_groups
from structlearn.kernels.recurrence.table import Table, table_of
from structlearn.kernels.runtime.compiled import Array, as_array
from structlearn.kernels.runtime.threads import run_rows

_NARROW, _WIDE = np.empty((0, 0), np.float32), np.empty((0, 0))


def _either(array: Array) -> Either:
    return (array, _WIDE) if array.dtype == np.float32 else (_NARROW, array)


def _run(
    kernel: Callable[..., None],
    table: Table,
    nanoseconds_per_way: float,
    scores: Tensor,
    ends: Tensor,
    *arrays: Array | Either,
) -> None:
    groups = -(-len(scores) // ROWS)
    work = groups * (len(table.ways) * nanoseconds_per_way + table.cells * 5)
    ways = Ways(table.ways, table.starts, table.goals, table.base)
    run_rows(kernel, groups, work, ways, _either(as_array(scores)), as_array(ends), *arrays)


def inside_outside(
    scores: Tensor, ends: Tensor, name: str, sizes: Sequence[int], need_gradients: bool
) -> tuple[Tensor, Tensor]:
    """See `reference.inside_outside`."""
    values = scores.new_empty(len(scores), dtype=torch.float64)
    marginals = scores.new_empty(scores.shape if need_gradients else 0)
    results = values.numpy(), _either(marginals.numpy() if need_gradients else _WIDE)
    work = 12 if need_gradients else 6
    _run(inside_outside_groups, table_of(name, sizes), work, scores, ends, *results)
    return values, marginals


def derive(
    scores: Tensor, ends: Tensor, uniforms: Tensor | None, name: str, sizes: Sequence[int], k: int
) -> tuple[Tensor, Tensor]:
    """See `reference.derive`."""
    table, rows = table_of(name, sizes), len(scores)
    parts, values = np.full((k, rows, table.width), -1, np.int64), np.empty((k, rows))
    draws = np.empty((0, rows, table.steps)) if uniforms is None else as_array(uniforms)
    _run(derive_groups, table, 2 if uniforms is None else 6, scores, ends, draws, parts, values)
    return torch.from_numpy(parts), torch.from_numpy(values)
