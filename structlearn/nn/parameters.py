"""Parameters that are never left holding uninitialised memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def zero_parameter(
    *shape: int, device: torch.device | str | None = None, dtype: torch.dtype | None = None
) -> nn.Parameter:
    """A parameter of zeros, which is still zero if it is built on `meta` and given memory later."""
    parameter: nn.Parameter = _Deferred(torch.zeros(shape, device=device, dtype=dtype))
    return parameter


class _Deferred(nn.Parameter):
    """A parameter on `meta`, whose `empty_like` is zero. On other devices it is a plain one.

    `to_empty` and transformers' `from_pretrained` give it memory by `empty_like`. The latter then
    initialises only the layers that it knows, and would leave ours to train from garbage.
    """

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        kind = cls if data.is_meta and type(data) is Tensor else nn.Parameter
        return nn.Parameter.__new__(kind, data, requires_grad)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        function = torch.zeros_like if function is torch.empty_like else function
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))
