"""The chain kernels of `reference` for CUDA. Each is one launch, and no other work for the card.

A kernel's optional arguments come with flags that it reads as it runs, so that they cost no
compilation. Where one is off, any tensor of the right dtype stands in for the pointer.
"""

from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from structlearn.kernels.chain.triton_forward_backward import sum_rows
from structlearn.kernels.chain.triton_gradients import COLUMNS, NUMBERS, weigh_rows
from structlearn.kernels.chain.triton_paths import rank_rows, sample_rows
from structlearn.kernels.chain.triton_viterbi import viterbi_rows
from structlearn.kernels.runtime.triton_tools import launch, tiles

_Chain = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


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
    chain = emissions, transitions, start, end, mask
    results = mask.new_empty(0, dtype=torch.float64), *[start.new_empty(0)] * 4
    return _search(chain, labels, costs, results, (normalize, labels is not None, False, False))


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
    chain = emissions, transitions, start, end, mask
    results = _empty_results(emissions, transitions, need_gradients)
    truths = mask.new_empty(0, dtype=torch.int64) if labels is None else labels.contiguous()
    spare, has_labels = emissions.shape[2] * need_gradients, int(labels is not None)
    _launch_rows(sum_rows, chain, spare, truths, has_labels, *results, int(need_gradients))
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
    chain = emissions, transitions, start, end, mask
    results = _empty_results(emissions, transitions, need_gradients)
    _search(chain, labels, costs, results, (normalize, with_cost, True, need_gradients))
    return results


def topk(
    emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, mask: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """See `reference.topk`."""
    paths = mask.new_empty((k, *mask.shape), dtype=torch.int64)
    scores = mask.new_empty((k, len(mask)), dtype=torch.float64)
    _launch_rows(rank_rows, (emissions, transitions, start, end, mask), k, paths, scores, k)
    return paths, scores


def sample(
    emissions: Tensor,
    transitions: Tensor,
    start: Tensor,
    end: Tensor,
    mask: Tensor,
    uniforms: Tensor,
) -> Tensor:
    """See `reference.sample`."""
    chain = emissions, transitions, start, end, mask
    paths = mask.new_empty(uniforms.shape, dtype=torch.int64)
    _launch_rows(sample_rows, chain, 0, paths, uniforms.contiguous(), len(uniforms))
    return paths


def weigh(
    of_emissions: Tensor,
    of_transitions: Tensor,
    of_start: Tensor,
    of_end: Tensor,
    upstream: Tensor,
    scale: float,
) -> tuple[Tensor, ...]:
    """See `reference.weigh`."""
    rows, size, num_labels = of_emissions.shape
    by_position = of_transitions.dim() == 4
    edges = of_transitions.shape if by_position else of_transitions.shape[1:]
    shapes = of_emissions.shape, edges, num_labels, num_labels
    results = tuple(of_emissions.new_empty(shape) for shape in shapes)
    num_nodes, num_edges = size * num_labels, prod(of_transitions.shape[1:])
    programs = tiles(num_labels, COLUMNS.value) + rows * tiles(num_nodes, NUMBERS.value)
    if by_position:
        programs += rows * tiles(num_edges, NUMBERS.value)
    else:
        programs += tiles(num_edges, COLUMNS.value)
    launch(
        weigh_rows,
        (programs,),
        *[gradient.contiguous() for gradient in (of_emissions, of_transitions, of_start, of_end)],
        *(*results, upstream, upstream.dim(), float(scale)),
        *(rows, num_nodes, num_edges, num_labels, int(by_position)),
        num_warps=4,
    )
    return results


def _search(
    chain: _Chain,
    labels: Tensor | None,
    costs: Tensor | None,
    results: tuple[Tensor, ...],
    flags: tuple[bool, ...],
) -> Tensor:
    """The best paths (B, T). `flags` are those of `viterbi_rows`, from `normalize` on."""
    _, _, start, _, mask = chain
    paths = mask.new_empty(mask.shape, dtype=torch.int64)
    truths = paths if labels is None else labels.contiguous()
    table = (start if costs is None else costs).contiguous()
    switches = map(int, (costs is not None, *flags))
    _launch_rows(viterbi_rows, chain, 0, paths, truths, table, *results, *switches)
    return paths


def _launch_rows(program: Any, chain: _Chain, spare: int, *arguments: Tensor | int) -> None:
    """Run a program for each row, with `spare` more numbers of scratch space for each position."""
    emissions, transitions = chain[:2]
    rows, size, num_labels = emissions.shape
    sums = program is sum_rows or program is sample_rows
    tile = _tile(num_labels, transitions.dim() == 4, emissions.dtype == torch.float64, sums)
    room = size * (2 + num_labels + spare) + tile["WIDTH"] + tile["RESIDENT"] * tile["WIDTH"] ** 2
    scratch = emissions.new_empty((rows, room), dtype=torch.float64)
    tensors = [tensor.contiguous() for tensor in chain]
    launch(program, (rows,), *tensors, scratch, size, num_labels, room, *arguments, **tile)


@cache
def _tile(num_labels: int, by_position: bool, wide: bool, sums: bool) -> dict[str, int]:
    """The kernels' constants, and Triton's options. Scores are float64 if `wide`.

    Each thread takes a label, and a resident table may fill half of its registers. Slabs are
    smaller beside one, since they are then outside the K² loop, and cost time to compile.
    """
    width = max(8, 1 << (num_labels - 1).bit_length())
    resident = not by_position and width <= (64 if wide else 128)
    warps = min(max(width // 32, 1), 8)
    if resident and width == 64 and not sums:
        warps = 4 if wide else 1  # the fewest that spill nothing: warps wait for each other
    return {
        "HEIGHT": min(max((4 if resident else 8) * 32 * warps // width, 1), width),
        "WIDTH": width,
        "BY_POSITION": by_position,
        "RESIDENT": resident,
        "num_warps": warps,
        "enable_fp_fusion": True,
    }


def _empty_results(emissions: Tensor, transitions: Tensor, needed: bool) -> tuple[Tensor, ...]:
    """Room for a value op's values and four gradients, which are empty unless `needed`."""
    rows, _, num_labels = emissions.shape
    edges = (rows, *transitions.shape[-3:])
    shapes = [emissions.shape, edges, (rows, num_labels), (rows, num_labels)]
    gradients = [emissions.new_empty(shape if needed else 0) for shape in shapes]
    return emissions.new_empty(rows, dtype=torch.float64), *gradients
