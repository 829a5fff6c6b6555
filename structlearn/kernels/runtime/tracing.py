"""Whether a call is being run or traced."""

from typing import NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from structlearn.errors import NotSupportedError

_ORDINARY = {Tensor, torch.nn.Parameter, type(None), bool, str}


def is_concrete(*arguments: object, may_be_watched: bool = False) -> bool:
    """Whether the tensors among `arguments` hold values to read, with nothing tracing the call.

    `may_be_watched` allows a dispatch mode that records no graph, such as a counter of calls.
    The first argument's device stands for all.
    """
    if is_compiling():
        return False
    if torch._C._len_torch_dispatch_stack() and not (may_be_watched and _is_only_watched()):
        return False
    if torch._C._are_functorch_transforms_active() or torch._C._is_tracing():
        return False
    for argument in arguments:
        if type(argument) not in _ORDINARY and isinstance(argument, Tensor):
            return False
    return not getattr(arguments[0], "is_meta", False)


def _is_only_watched() -> bool:
    return not any(mode.is_infra_mode() for mode in _get_current_dispatch_mode_stack())


def has_memory(upstream: Tensor, saved: Tensor) -> bool:
    """`is_concrete` for a backward pass, which may also get the tensors of `is_grads_batched`."""
    try:
        concrete = is_concrete(upstream, saved, may_be_watched=True)
        return concrete and upstream.data_ptr() != 0 and saved.data_ptr() != 0
    except RuntimeError:
        return False


def is_transformed() -> bool:
    """Whether the call runs under a `torch.func` transform, outside a compiler."""
    return not is_compiling() and torch._C._are_functorch_transforms_active()


def is_exporting_onnx() -> bool:
    """Whether `torch.onnx.export` is tracing the call. It cannot translate custom ops."""
    return is_compiling() and torch.onnx.is_in_onnx_export()


def refuse_torchscript(module: torch.nn.Module) -> NoReturn:
    """A module's `__prepare_scriptable__`, which `torch.jit.script` calls before all else."""
    raise NotSupportedError(
        f"{type(module).__name__} does not support TorchScript. Use torch.compile, torch.export "
        "or torch.onnx.export, or script only the network that computes the scores"
    )
