"""torch-struct's searches, with semirings in which minus infinity is `-inf` and not -1e5.

torch-struct computes only a total. Its gradient marks the parts of the output that was chosen, or
in the log semiring gives their marginals.
"""

from math import inf
from typing import Any

import torch
import torch_struct
from torch import Tensor

from structlearn.kernels.logspace import draw, logsumexp


class _Exact:
    zero = -inf

    @staticmethod
    def zero_(values: Tensor) -> Tensor:
        return values.fill_(-inf)


class Log(_Exact, torch_struct.LogSemiring):  # type: ignore[misc]
    """Sums over all outputs."""

    @staticmethod
    def sum(values: Tensor, dim: int = -1) -> Tensor:
        return logsumexp(values, dim)

    @classmethod
    def matmul(cls, a: Tensor, b: Tensor) -> Tensor:
        return cls.sum(a.unsqueeze(-1) + b.unsqueeze(-3), -2)


def best(k: int) -> Any:
    """The semiring that keeps the k best outputs."""
    base = torch_struct.MaxSemiring if k == 1 else torch_struct.KMaxSemiring(k)
    return type("Best", (_Exact, base), {})


def sampling(generator: torch.Generator | None) -> Any:
    """The log semiring, in which the gradient of each sum goes to one term, drawn at random."""

    class Sampling(Log):
        @staticmethod
        def sum(values: Tensor, dim: int = -1) -> Tensor:
            values = values.movedim(dim, -1)
            drawn = values.gather(-1, draw(values.detach(), generator)[..., None])[..., 0]
            drawn = drawn.nan_to_num(neginf=0)
            return values.detach().logsumexp(-1) + (drawn - drawn.detach())

    return Sampling


def totals(kind: str, semiring: Any, potentials: Tensor, lengths: Tensor | None) -> Tensor:
    """Run the search of the distribution `kind`: (k, B). It turns on `potentials.requires_grad`."""
    found: Tensor = getattr(torch_struct, kind).struct(semiring).sum(potentials, lengths, _raw=True)
    return found
