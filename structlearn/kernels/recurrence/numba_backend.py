"""The recurrence kernels of `reference`, compiled for the CPU: tensors in, tensors out."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from structlearn.kernels.recurrence.numba_chart import ROWS, Ways, inside_outside_groups
from structlearn.kernels.recurrence.numba_derivations import derive_groups
from structlearn.kernels.recurrence.table import Table, table_of
from structlearn.kernels.runtime.compiled import Array, as_array
from structlearn.kernels.runtime.threads import run_rows


def _run(
    kernel: Callable[..., None],
    table: Table,
    nanoseconds_per_way: float,
    scores: Tensor,
    ends: Tensor,
    *arrays: Array,
) -> None:
    groups = -(-len(scores) // ROWS)
    work = groups * (len(table.ways) * nanoseconds_per_way + table.cells * 5)
    ways = Ways(table.ways, table.starts, table.goals, table.base)
    # In float64, so that each kernel is compiled once.
    run_rows(kernel, groups, work, ways, as_array(scores.double()), as_array(ends), *arrays)


def inside_outside(
    scores: Tensor, ends: Tensor, name: str, sizes: Sequence[int], need_gradients: bool
) -> tuple[Tensor, Tensor]:
    """See `reference.inside_outside`."""
    values, marginals = np.empty(len(scores)), np.empty(scores.shape if need_gradients else (0, 0))
    work = 25 if need_gradients else 12
    _run(inside_outside_groups, table_of(name, sizes), work, scores, ends, values, marginals)
    gradient = torch.from_numpy(marginals if need_gradients else marginals.reshape(0))
    return torch.from_numpy(values), gradient.to(scores.dtype)


def derive(
    scores: Tensor, ends: Tensor, uniforms: Tensor | None, name: str, sizes: Sequence[int], k: int
) -> tuple[Tensor, Tensor]:
    """See `reference.derive`."""
    table, rows = table_of(name, sizes), len(scores)
    parts, values = np.full((k, rows, table.width), -1, np.int64), np.empty((k, rows))
    draws = np.empty((0, rows, table.steps)) if uniforms is None else as_array(uniforms)
    _run(derive_groups, table, 2 if uniforms is None else 12, scores, ends, draws, parts, values)
    return torch.from_numpy(parts), torch.from_numpy(values)
