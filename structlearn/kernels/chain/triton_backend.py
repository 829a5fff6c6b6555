"""The chain kernels of `reference` for CUDA: tensors in, a few launches, tensors out.

A kernel's optional arguments are flags that it reads as it runs, so that they cost no compilation.
Where one is off, any tensor of the right dtype stands in for the pointer.
"""

import torch
from torch import Tensor

from structlearn.kernels.chain.paths import ChainScores
from structlearn.kernels.chain.triton_forward_backward import sum_rows
from structlearn.kernels.chain.triton_marginals import edge_marginals, label_marginals
from structlearn.kernels.chain.triton_paths import margin_rows
from structlearn.kernels.chain.triton_viterbi import viterbi_rows
from structlearn.kernels.runtime.triton_tools import launch, tiles

# A step is bound by latency, not by arithmetic. Each lane of a warp owns a next label, so that most
# of a reduction over the previous labels stays within a thread.
_IN_REGISTERS = [
    {"HEIGHT": 16, "WIDTH": 16, "IN_REGISTERS": True, "num_warps": 1},
    {"HEIGHT": 32, "WIDTH": 32, "IN_REGISTERS": True, "num_warps": 4},
    {"HEIGHT": 64, "WIDTH": 64, "IN_REGISTERS": True, "num_warps": 8},
]
# Left to itself, some versions of ptxas spill a register here to fit more programs on the card.
_BY_TILES = {"HEIGHT": 16, "WIDTH": 128, "IN_REGISTERS": False, "num_warps": 4, "maxnreg": 255}
_LABEL_TILE = {"STEPS": 16, "WIDTH": 32, "num_warps": 4}
_EDGE_TILE = {"STEPS": 8, "HEIGHT": 8, "WIDTH": 32, "num_warps": 4}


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
    """See `reference.viterbi`. One launch."""
    chain = _contiguous(emissions, transitions, start, end, mask)
    return _search(chain, labels, costs, normalize)[0]


def forward_backward(
    emissions: Tensor,
    transitions: Tensor,
    start: Tensor,
    end: Tensor,
    mask: Tensor,
    labels: Tensor | None,
    need_gradients: bool,
) -> tuple[Tensor, ...]:
    """See `reference.forward_backward`. One launch, and a transpose and two more for gradients."""
    chain = _contiguous(emissions, transitions, start, end, mask)
    rows, size, num_labels = emissions.shape
    shared, has_labels = transitions.dim() == 2, int(labels is not None)
    truths = mask.new_empty(1, dtype=torch.int64) if labels is None else labels.contiguous()
    directions = 2 if need_gradients else 1
    reverse = transitions.mT.contiguous() if need_gradients else chain.transitions
    values = mask.new_empty(rows, dtype=torch.float64)
    found = (
        mask.new_empty((directions, rows, size), dtype=torch.int32),  # positions
        mask.new_empty(rows, dtype=torch.int32),  # lengths
        values.new_empty((directions, rows, size, num_labels)),  # sums
        values,
    )
    launch(
        sum_rows,
        (rows, directions),
        *(*chain[:2], reverse, *chain[2:], truths, *found),
        *(size, num_labels, int(shared), has_labels),
        **_step_tile(chain),
    )
    gradients = [emissions.new_empty(shape) for shape in _gradient_shapes(chain, need_gradients)]
    if not need_gradients:
        return values, *gradients

    of_emissions, of_transitions, of_start, of_end = gradients
    known = (truths, *found, values.new_empty((rows, size)))
    sizes = (rows, size, num_labels, has_labels)
    launch(
        label_marginals,
        (rows * tiles(max(size, 1), _LABEL_TILE["STEPS"]),),
        *(chain.emissions, *known, of_emissions, of_start, of_end, *sizes),
        **_LABEL_TILE,
    )
    launch(
        edge_marginals,
        (rows * tiles(num_labels, _EDGE_TILE["HEIGHT"]) * tiles(num_labels, _EDGE_TILE["WIDTH"]),),
        *(chain.transitions, *known, of_transitions, *sizes),
        **_EDGE_TILE,
        SHARED=shared,
    )
    return values, *gradients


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
    """See `reference.margin`. Two launches, and four fills for gradients."""
    chain = _contiguous(emissions, transitions, start, end, mask)
    rows, size, num_labels = emissions.shape
    labels, table = labels.contiguous(), chain.start if costs is None else costs.contiguous()
    rivals, positions, lengths = _search(chain, labels if with_cost else None, costs, normalize)
    values = mask.new_empty(rows, dtype=torch.float64)
    gradients = [emissions.new_zeros(shape) for shape in _gradient_shapes(chain, need_gradients)]
    flags = (transitions.dim() == 2, costs is not None, normalize, with_cost, need_gradients)
    launch(
        margin_rows,
        (rows,),
        *(*chain[:4], labels, rivals, table, positions, lengths, values, *gradients),
        *(size, num_labels, *map(int, flags)),
        num_warps=4,
    )
    return values, *gradients


def _search(
    chain: ChainScores, labels: Tensor | None, costs: Tensor | None, normalize: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The best paths (B, T), and the `positions` (B, T) and `lengths` (B,) of the rows."""
    rows, size, num_labels = chain.emissions.shape
    paths = chain.mask.new_empty((rows, size), dtype=torch.int64)
    positions = paths.new_empty((rows, size), dtype=torch.int32)
    lengths, pointers = positions.new_empty(rows), positions.new_empty((rows, size, num_labels))
    best = paths.new_empty((rows, 2, num_labels), dtype=torch.float64)
    truths = paths if labels is None else labels.contiguous()
    table = chain.start if costs is None else costs.contiguous()
    flags = (chain.transitions.dim() == 2, costs is not None, normalize, labels is not None)
    launch(
        viterbi_rows,
        (rows,),
        *(*chain, truths, table, positions, lengths, best, pointers, paths),
        *(size, num_labels, *map(int, flags)),
        **_step_tile(chain),
    )
    return paths, positions, lengths


def _contiguous(*tensors: Tensor) -> ChainScores:
    return ChainScores(*[tensor.contiguous() for tensor in tensors])


def _step_tile(chain: ChainScores) -> dict[str, int]:
    if chain.transitions.dim() == 2:
        for tile in _IN_REGISTERS:
            if len(chain.start) <= tile["WIDTH"]:
                return tile
    return _BY_TILES


def _gradient_shapes(chain: ChainScores, needed: bool) -> list[tuple[int, ...]]:
    if not needed:
        return [(0,)] * 4
    rows, _, num_labels = chain.emissions.shape
    edges = (rows, *chain.transitions.shape[-3:])
    return [chain.emissions.shape, edges, (rows, num_labels), (rows, num_labels)]
