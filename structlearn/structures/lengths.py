"""The `lengths` argument, (B,), (B, D) or None, of structures that are padded at the end."""

from itertools import cycle

import torch
from torch import Tensor

from structlearn.kernels.runtime.tracing import is_concrete
from structlearn.structures.checks import Fault, check_shape, check_tensor


def check_lengths(lengths: Tensor | None, source: str, scores: Tensor) -> None:
    """Raise unless the type and the shape of `lengths` suit `scores`, named `source`."""
    if lengths is not None:
        check_tensor("lengths", lengths, "integers", scores)
        check_shape("lengths", lengths, [scores.shape[:1]], source, scores)


def lengths_or_full(lengths: Tensor | None, scores: Tensor, *sizes: int) -> Tensor:
    """`lengths` as int64, or for each row of `scores` the one size, (B,), or all D, (B, D)."""
    if lengths is not None:
        return lengths if lengths.dtype is torch.int64 else lengths.long()
    full = [scores.new_full(scores.shape[:1], size, dtype=torch.int64) for size in sizes]
    return full[0] if len(full) == 1 else torch.stack(full, 1)


def outside(lengths: Tensor, *sizes: int) -> Tensor:
    """Which `lengths` do not lie between 0 and their size."""
    limits = sizes[0] if len(sizes) == 1 else lengths_or_full(None, lengths, *sizes)
    return (lengths < 0) | (lengths > limits)


def length_faults(lengths: Tensor | None, *sizes: int) -> list[Fault]:
    """What can be wrong with lengths that should lie between 0 and their size."""
    if lengths is None:
        return []
    if lengths.is_cpu and is_concrete(lengths):  # a look costs far less than the tensors below
        pairs = zip(lengths.flatten().tolist(), cycle(sizes))
        if all(0 <= length <= size for length, size in pairs):
            return []
    lengths = lengths.long()
    limits = lengths_or_full(None, lengths, *sizes).view_as(lengths)
    message = "lengths[{index}] is {value[0]}, but the scores allow lengths from 0 to {value[1]}"
    return [Fault((lengths < 0) | (lengths > limits), torch.stack([lengths, limits], -1), message)]


def trim(y: Tensor, lengths: Tensor) -> list[Tensor]:
    """The rows of `y` (B, T, ...), each cut to its length."""
    return [row[: max(length, 0)] for row, length in zip(y, lengths.tolist(), strict=True)]
