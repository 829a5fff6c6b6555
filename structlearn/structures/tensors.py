"""The tensors that a structure holds: naming them as its scores, copying, and showing torch."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from structlearn.structures.base import Structure

_Class = TypeVar("_Class", bound=type)
_Structure = TypeVar("_Structure", bound=Structure)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, which takes microseconds even when it has nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def score_fields(*names: str) -> Any:
    """A property `scores` that stands for the attributes `names`, less those that are None."""

    def read(structure: Structure) -> Any:
        tensors = [tensor for name in names if (tensor := getattr(structure, name)) is not None]
        return tensors[0] if len(tensors) == 1 else tuple(tensors)

    def write(structure: Structure, scores: Any) -> None:
        present = [name for name in names if getattr(structure, name) is not None]
        for name, tensor in zip(present, [scores] if len(present) == 1 else scores, strict=True):
            setattr(structure, name, tensor)

    return property(read, write, doc=f"The scores among {', '.join(names)} that were given.")


def shallow_copy(structure: _Structure) -> _Structure:
    """A copy that shares every attribute. The constructor and its checks do not run."""
    copy = object.__new__(type(structure))
    for name, value in vars(structure).items():
        object.__setattr__(copy, name, value)
    return copy


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """`value` with `change` applied to each tensor, through structures, tuples and lists."""
    if isinstance(value, Structure):
        copy = shallow_copy(value)
        vars(copy).update({name: map_tensors(each, change) for name, each in vars(value).items()})
        return copy
    if type(value) in (tuple, list):
        return type(value)(map_tensors(each, change) for each in value)
    return change(value) if isinstance(value, Tensor) else value


def as_pytree(cls: _Class) -> _Class:
    """Let torch see the tensors in a structure, as DDP, FSDP and `torch.export` need to."""
    is_dataclass = dataclasses.is_dataclass(cls)
    names = [field.name for field in dataclasses.fields(cls)] if is_dataclass else []

    def holds_tensors(value: Any) -> bool:
        return isinstance(value[0] if type(value) is tuple and value else value, Tensor)

    def flatten_with_keys(structure: Any) -> tuple[list[Any], Any]:
        values = {name: getattr(structure, name) for name in names or vars(structure)}
        tensors = [name for name in values if holds_tensors(values[name])]
        children = [(pytree.GetAttrKey(name), values.pop(name)) for name in tensors]
        return children, [tensors, values]

    def flatten(structure: Any) -> tuple[list[Any], Any]:
        children, context = flatten_with_keys(structure)
        return [child for _, child in children], context

    def unflatten(children: Iterable[Any], context: Any) -> Any:
        # The leaves may be anything by now, so the constructor's checks must not run.
        structure: Any = object.__new__(cls)
        vars(structure).update(zip(context[0], children, strict=True), **context[1])
        return structure

    pytree.register_pytree_node(
        cls,
        flatten,
        unflatten,
        flatten_with_keys_fn=flatten_with_keys,
        serialized_type_name=f"structlearn.{cls.__name__}",
    )
    return cls
