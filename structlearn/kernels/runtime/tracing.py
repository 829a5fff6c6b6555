"""Whether a call is being run or traced."""

import torch
from torch import Tensor

_ORDINARY = (Tensor, torch.nn.Parameter)


def is_concrete(*arguments: object) -> bool:
    """Whether the tensors among `arguments` hold values to read, with nothing tracing the call."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
    ):
        return False
    for argument in arguments:
        if isinstance(argument, Tensor) and (type(argument) not in _ORDINARY or argument.is_meta):
            return False
    return True


def has_memory(*tensors: Tensor) -> bool:
    """`is_concrete` for a backward pass, which may also get the tensors of `is_grads_batched`."""
    try:
        return is_concrete(*tensors) and all(tensor.data_ptr() for tensor in tensors)
    except RuntimeError:
        return False


def is_transformed() -> bool:
    """Whether the call runs under a `torch.func` transform, outside a compiler."""
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def is_exporting_onnx() -> bool:
    """Whether `torch.onnx.export` is tracing the call. It cannot translate custom ops."""
    return torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export()
