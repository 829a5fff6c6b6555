"""Torch arithmetic on log scores, in which `-inf` gives zero gradients and never NaN."""

from math import inf, nan

import torch
from torch import Tensor

LARGE = 1e4  # float64 sums of smaller scores keep all the digits that matter


def logsumexp(scores: Tensor, dim: int) -> Tensor:
    """`torch.logsumexp`, with a zero gradient where every term is `-inf`."""
    empty = (scores == -inf).all(dim, keepdim=True)
    return scores.masked_fill(empty, 0).logsumexp(dim).masked_fill(empty.squeeze(dim), -inf)


def centre(scores: Tensor, *dims: int) -> tuple[Tensor, Tensor]:
    """`scores` less their largest along `dims`, and that shift: 0 where it is not finite.

    Where every output has just one of these parts, this changes no probability, and keeps a large
    mask or offset from taking the digits of the other scores.
    """
    shift = scores.detach().amax(dims, keepdim=True).nan_to_num(0, 0, 0)
    return scores - shift, shift


def if_masked(best: Tensor) -> Tensor:
    """The `best` scores of groups of parts, in float64, where a finite mask covers all; else 0.

    Taking any other shift from float32 scores would round the ordinary ones in the group.
    """
    best = best.double().nan_to_num(0, 0, 0)
    return best.where(best <= -LARGE, 0)


def nan_if_overflowed(values: Tensor) -> Tensor:
    """`values` with NaN for `+inf`: a row that holds either has no meaning."""
    return values.masked_fill(values == inf, nan)


def draw(scores: Tensor, generator: torch.Generator | None) -> Tensor:
    """Draw an index along the last axis, with probability softmax(scores): (..., N) to (...).

    This is the Gumbel-max trick, which needs no normalising and never draws a `-inf`.
    """
    uniform = scores.new_empty(scores.shape, dtype=torch.float64).uniform_(generator=generator)
    noise = -(-uniform.clamp(min=1e-300).log()).log()
    return (scores + noise).argmax(-1)


def as_loss(differences: Tensor) -> Tensor:
    """Differences of scores as losses: never rounded below 0, and NaN unless finite."""
    return differences.clamp(min=0).where(differences.isfinite(), nan)
