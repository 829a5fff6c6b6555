"""Checks on a structure's arguments: types and shapes at once, values when a result is made."""

from collections.abc import Sequence
from math import isnan, nan
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from structlearn.errors import InputError, InputTypeError
from structlearn.kernels.runtime.custom_ops import register_op
from structlearn.kernels.runtime.tracing import is_concrete, is_exporting_onnx

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_DTYPES = {
    "floats": (torch.float32, torch.float64, torch.bfloat16, torch.float16),
    "integers": _INTEGERS,
    "bools or 0/1 integers": (torch.bool, *_INTEGERS),
    "bools": (torch.bool,),
}
_DTYPES["numbers"] = _DTYPES["floats"] + _INTEGERS


def check_tensor(name: str, value: Any, holds: str, beside: Tensor | None = None) -> None:
    """Raise unless `value` is a dense tensor that `holds` a key of `_DTYPES`, on one device."""
    if not isinstance(value, Tensor):
        raise InputTypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in _DTYPES[holds]:
        raise InputTypeError(f"{name} must hold {holds}, got {value.dtype}")
    if value.layout is not torch.strided:
        raise InputTypeError(f"{name} must be a dense tensor, got {value.layout}")
    if beside is not None and value.device != beside.device:
        raise InputError(f"{name} is on {value.device}, but the scores are on {beside.device}")


def check_shape(
    name: str, value: Tensor, shapes: Sequence[Sequence[int]], source: str, scores: Tensor
) -> None:
    """Raise unless `value` has one of `shapes`, which follow from `scores`, named `source`."""
    for shape in shapes:
        if len(shape) == value.dim() and value.shape == shape:
            return
    wanted = " or ".join([str(tuple(shape)) for shape in shapes])
    raise InputError(
        f"{name} has shape {tuple(value.shape)}, but must have shape {wanted} "
        f"to match {source} of shape {tuple(scores.shape)}"
    )


def check_argument(
    name: str, value: Any, holds: str, scores: Tensor, source: str, *shapes: tuple[int, ...]
) -> None:
    """`check_tensor` and `check_shape` of an argument, beside `scores`, named `source`."""
    fits = (
        isinstance(value, Tensor)
        and value.dtype in _DTYPES[holds]
        and value.layout is torch.strided
    )
    if not (fits and ((value.is_cpu and scores.is_cpu) or value.device == scores.device)):
        check_tensor(name, value, holds, scores)
    if len(shape := value.shape) != len(shapes[0]) or shape != shapes[0]:
        check_shape(name, value, shapes, source, scores)


def check_count(name: str, value: Any) -> None:
    """Raise unless `value` is a positive integer."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputTypeError(f"{name} must be an integer, got {type(value).__name__}")
    if value < 1:
        raise InputError(f"{name} must be at least 1, got {value}")


def check_number(name: str, value: object, least: float, most: float) -> None:
    """Raise unless `value` is a number from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, float | int | Real):
        raise InputTypeError(f"{name} must be a number, got {type(value).__name__}")
    if not least <= float(value) <= most:
        raise InputError(f"{name} must be between {least:g} and {most:g}, got {value}")


class Fault(NamedTuple):
    """Something that may be wrong with the values in a tensor.

    `message` is filled in from the first true element of `where`: `{index}` is its index, `{0}`,
    `{1}`, ... are the parts of that index, and `{value}` is `shown` at that index.
    """

    where: Tensor
    shown: Tensor
    message: str


def mask_faults(name: str, mask: Tensor | None) -> list[Fault]:
    """What can be wrong with an integer mask."""
    if mask is None or mask.dtype is torch.bool:
        return []
    message = name + "[{index}] is {value}, but a mask holds only 0 and 1"
    return [Fault((mask != 0) & (mask != 1), mask, message)]


def cost_faults(costs: Tensor, on_truth: Tensor | None) -> list[Fault]:
    """What can be wrong with a tensor of costs. `on_truth` marks the costs of right answers."""
    stem = "costs[{index}] is {value}, but "
    faults = [Fault(~(costs.isfinite() & (costs >= 0)), costs, stem + "a cost is finite and ≥ 0")]
    if on_truth is not None:
        faults.append(Fault(on_truth & (costs != 0), costs, stem + "the right answer costs 0"))
    return faults


def checked(result: Tensor, faults: list[Fault]) -> Tensor:
    """`result`, after raising `InputError` for the first of `faults` found. One host sync."""
    if not faults or is_exporting_onnx():  # an ONNX graph cannot raise
        return result
    places = [fault.where for fault in faults]
    shown = [fault.shown.detach() for fault in faults]
    messages = [fault.message for fault in faults]
    if is_concrete(*places):
        _raise_first(places, shown, messages)
        return result
    # A compiled graph keeps an op only if its result is used, so the op returns a zero to add.
    zero: Tensor = _check_op(places, shown, "\n".join(messages))
    return result + zero


def shows_a_fault(losses: Tensor, faults: list[Fault]) -> bool:
    """Whether some loss is NaN, or one of `faults` is found. One host sync."""
    if faults:
        found = torch.stack([fault.where.any() for fault in faults]).any()
        losses = losses.detach().sum().masked_fill(found, nan)
    return any(map(isnan, losses.tolist())) if losses.dim() else isnan(losses.item())


def _raise_first(places: list[Tensor], shown: list[Tensor], messages: list[str]) -> None:
    found = torch.stack([place.any() for place in places]).tolist()
    if True in found:
        first = found.index(True)
        index = places[first].nonzero()[0].tolist()
        value = shown[first][tuple(index)].tolist()
        raise InputError(messages[first].format(*index, index=str(index)[1:-1], value=value))


def _check(places: list[Tensor], shown: list[Tensor], messages: str) -> Tensor:
    _raise_first(places, shown, messages.split("\n"))
    return places[0].new_zeros((), dtype=torch.int64)


_check_op = register_op(
    "check",
    "(Tensor[] places, Tensor[] shown, str messages) -> Tensor",
    _check,
    lambda places, *_: places[0].new_empty((), dtype=torch.int64),
    capturable=False,  # it reads values on the host
)
