"""Apple's MPS has no float64, so its tensors are searched on the CPU."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from structlearn.structures.tensors import map_tensors

_Function = TypeVar("_Function", bound=Callable[..., Any])


def on_the_cpu(function: _Function) -> _Function:
    """Run a function of a structure `s` on the CPU if that is on MPS, and move results back."""

    @wraps(function)
    def call(s: Any, *arguments: Any, **keywords: Any) -> Any:
        if not (hasattr(s, "_is_on_mps") and s._is_on_mps()):
            return function(s, *arguments, **keywords)
        moved = map_tensors(s, Tensor.cpu)
        if callable(costs := getattr(s, "costs", None)):
            moved.costs = lambda y: costs(y.to("mps")).cpu()
        keywords = {name: _to_cpu(value) for name, value in keywords.items()}
        found = function(moved, *map(_to_cpu, arguments), **keywords)
        return map_tensors(found, lambda tensor: tensor.to("mps"))

    return cast(_Function, call)


def _to_cpu(argument: Any) -> Any:
    if isinstance(argument, torch.Generator) and argument.device.type != "cpu":
        seed = torch.randint(2**31, (), generator=argument, device=argument.device)
        return torch.Generator().manual_seed(int(seed))
    return map_tensors(argument, Tensor.cpu)
