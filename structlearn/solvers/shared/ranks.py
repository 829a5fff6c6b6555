"""The processes that share one fit, each holding a shard of the data."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from structlearn.errors import InputError


class Ranks:
    """The collectives that solvers use. Without a process group, each does nothing."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank = 0 if group is None else dist.get_rank(group)

    def add(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over the ranks, in place."""
        if self.group is not None:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def total(self, *numbers: float) -> list[float]:
        """Each number summed over the ranks."""
        if self.group is None:
            return list(numbers)
        return self.add(torch.tensor(numbers, dtype=torch.float64, device=self.device)).tolist()

    def largest(self, number: int) -> int:
        """The largest of the ranks' numbers."""
        if self.group is None:
            return number
        tensor = torch.tensor(number, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)
        return int(tensor)

    def any(self, flag: bool) -> bool:
        """Whether `flag` holds on some rank."""
        return self.largest(int(flag)) > 0

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Give `tensor` the first rank's values, in place."""
        if self.group is not None:
            dist.broadcast(tensor, dist.get_global_rank(self.group, 0), group=self.group)
        return tensor

    def first(self, number: float) -> float:
        """The first rank's number. Machines may round differently, but must decide alike."""
        return self.total(0.0 if self.rank else number)[0]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Run a block that has no collectives. If it fails on one rank, it fails on all."""
        try:
            yield
        except Exception:
            self.any(True)
            raise
        if self.any(False):
            raise InputError("the fit failed on another rank; see that rank's error")
