"""The recurrence kernels of `reference` for CUDA: one launch for a chart, and one to read it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from structlearn.errors import InputError
from structlearn.kernels.recurrence.table import Table, table_of
from structlearn.kernels.recurrence.triton_chart import fill_charts
from structlearn.kernels.recurrence.triton_derivations import derive_rows
from structlearn.kernels.runtime.triton_tools import launch

_captured: set["_Plan"] = set()  # a CUDA graph reads these for as long as it lives


class _Plan(NamedTuple):
    """A table on a device."""

    goals: Tensor
    factors: Tensor
    starts: Tensor
    tiles: Tensor  # (count + 1, 2): each tile's first item, and the most ways of an item in it
    shape: tuple[int, int, int]  # a tile's items and ways, and a program's warps


def _tile_shape(table: Table) -> tuple[int, int, int]:
    """Most of a row's time is the wait for each tile, so one should hold a level."""
    few_ways = len(table.ways) <= 4 * len(table.starts)
    return (256, 4, 8) if few_ways else (32, 32, 8)


def _plan(table: Table, device: torch.device) -> _Plan:
    if device not in table.on_devices:
        shape, count = _tile_shape(table), len(table.starts) - 1
        places = np.arange(count) - table.levels[:-1].repeat(np.diff(table.levels))
        firsts = np.flatnonzero(places % shape[0] == 0)
        most = np.maximum.reduceat(np.diff(table.starts), firsts)
        tiles = np.stack([np.append(firsts, count), np.append(most, 0)], 1).astype(np.int32)
        arrays = table.goals, table.ways, table.starts, tiles
        goals, factors, starts, bounds = [torch.as_tensor(each, device=device) for each in arrays]
        table.on_devices[device] = _Plan(goals, factors, starts, bounds, shape)
    plan: _Plan = table.on_devices[device]
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        _captured.add(plan)
    return plan


def _fill(
    table: Table, scores: Tensor, ends: Tensor, summed: bool, need_gradients: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The charts, their values, and any marginals."""
    plan, rows, count = _plan(table, scores.device), len(scores), len(table.starts) - 1
    room = table.cells * (1 + need_gradients) + 2 * count * summed
    charts = scores.new_empty((rows, room), dtype=torch.float64)
    values, marginals = (
        charts.new_empty(rows),
        scores.new_empty(scores.shape if need_gradients else 0),
    )
    one = need_gradients << (62 - max(table.steps, table.width).bit_length())
    launch(
        fill_charts,
        (rows,),
        *(scores.contiguous(), ends.contiguous(), plan.goals, len(table.goals)),
        *(plan.factors, plan.starts, table.base, charts, room, count),
        *(plan.tiles, len(plan.tiles) - 1, values, marginals, one),
        SUMMED=summed,
        **dict(zip(("ITEMS", "WAYS", "num_warps"), plan.shape, strict=True)),
        enable_fp_fusion=True,
    )
    return charts, values, marginals


def inside_outside(
    scores: Tensor, ends: Tensor, name: str, sizes: Sequence[int], need_gradients: bool
) -> tuple[Tensor, Tensor]:
    """See `reference.inside_outside`."""
    return _fill(table_of(name, sizes), scores, ends, True, need_gradients)[1:]


def derive(
    scores: Tensor, ends: Tensor, uniforms: Tensor | None, name: str, sizes: Sequence[int], k: int
) -> tuple[Tensor, Tensor]:
    """See `reference.derive`."""
    table, rows, drawn = table_of(name, sizes), len(scores), uniforms is not None
    programs, ranks = (k * rows, 1) if drawn else (rows, k)
    if (2 * ranks + 1) * table.steps >= 2**31:
        raise InputError(f"k is {k}, but on CUDA at most {2**30 // table.steps - 1} at this size")
    plan, charts = _plan(table, scores.device), _fill(table, scores, ends, drawn, False)[0]
    numbers = charts.new_empty((rows, k, table.steps)) if uniforms is None else uniforms
    records = plan.factors.new_empty((programs, 2 * ranks + 1, table.steps))
    parts, values = ends.new_empty((k, rows, table.width)), charts.new_empty((k, rows))
    launch(
        derive_rows,
        (programs,),
        *(charts, charts.shape[1], ends.contiguous(), plan.goals, len(table.goals)),
        *(plan.factors, plan.starts, table.base, numbers.contiguous(), records, parts, values),
        *(rows, ranks, table.steps, table.width),
        DRAWN=drawn,
        num_warps=1,
    )
    return parts, values
