"""The `lengths` argument, (B,) or None, of the structures whose rows are padded at the end."""

import torch
from torch import Tensor

from structlearn.kernels.runtime.tracing import is_concrete
from structlearn.structures.checks import Fault, check_shape, check_tensor


def check_lengths(lengths: Tensor | None, source: str, scores: Tensor) -> None:
    """Raise unless the type and the shape of `lengths` suit `scores`, named `source`."""
    if lengths is not None:
        check_tensor("lengths", lengths, "integers", scores)
        check_shape("lengths", lengths, [scores.shape[:1]], source, scores)


def lengths_or_full(lengths: Tensor | None, scores: Tensor, size: int) -> Tensor:
    """`lengths` as int64, or `size` for each row of `scores`."""
    if lengths is None:
        return scores.new_full(scores.shape[:1], size, dtype=torch.int64)
    return lengths if lengths.dtype is torch.int64 else lengths.long()


def length_faults(lengths: Tensor | None, size: int) -> list[Fault]:
    """What can be wrong with lengths that should lie between 0 and `size`."""
    if lengths is None:
        return []
    if lengths.is_cpu and is_concrete(lengths) and all(0 <= n <= size for n in lengths.tolist()):
        return []  # a look at the numbers costs far less than the tensors below
    lengths = lengths.long()
    shown = torch.stack([lengths, torch.full_like(lengths, size)], -1)
    message = "lengths[{index}] is {value[0]}, but the scores allow lengths from 0 to {value[1]}"
    return [Fault((lengths < 0) | (lengths > size), shown, message)]


def trim(y: Tensor, lengths: Tensor) -> list[Tensor]:
    """The rows of `y` (B, T, ...), each cut to its length."""
    return [row[: max(length, 0)] for row, length in zip(y, lengths.tolist(), strict=True)]
