"""What the Triton kernels share: how they are declared and launched, and sums of log scores.

Scores are added and compared in float64, so a small loss does not cancel. Only exponentials and
logarithms, which float64 makes slow, are taken in the scores' own dtype.

The threads of a program run apart. Whatever a program stores and then loads or stores again has a
`tl.debug_barrier()` in between, and what one program stores for another waits for the next launch.
"""

import inspect
import warnings
from collections.abc import Callable
from math import inf
from typing import Any, TypeAlias, TypeVar, cast

import torch
import triton
import triton.language as tl

from structlearn import padding
from structlearn.errors import BackendError
from structlearn.kernels.backends import CompileError, is_interpreting

Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor

INF = tl.constexpr(inf)
PAD = tl.constexpr(padding.PAD)

# Triton chooses between its compiler and its interpreter when a function is declared.
_COMPILES = isinstance(tl.sum, triton.JITFunction) or not is_interpreting()
_Function = TypeVar("_Function", bound=Callable[..., Any])


def helper(function: _Function) -> _Function:
    """Declare a function that kernels call."""
    return cast(_Function, triton.jit(function))


def kernel(function: Callable[..., None]) -> Any:
    """Declare a kernel that compiles once per dtype and tile, whatever the sizes and addresses."""
    parameters = inspect.signature(function).parameters
    names = [name for name, value in parameters.items() if value.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=names, do_not_specialize_on_alignment=names)


def launch(program: Any, grid: tuple[int, ...], *arguments: Any, **constants: int) -> None:
    """Run the kernel `program` on the device of its first argument, and on torch's stream there.

    Tensors must be contiguous. `constants` holds the kernel's tile sizes and Triton's options.
    """
    if 0 in grid:
        return
    if is_interpreting():
        if _COMPILES:
            raise BackendError("TRITON_INTERPRET=1 must be set before Triton is first imported")
        # The interpreter computes with NumPy, which warns of every log(0).
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            program[grid](*arguments, **constants)
        return
    try:
        with torch.cuda.device(arguments[0].get_device()):
            program[grid](*arguments, num_stages=1, enable_fp_fusion=False, **constants)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler, ptxas, the C compiler and the driver all differ
        raise CompileError(f"Triton cannot build {program.__name__} here: {error}") from error


def tiles(size: int, tile: int) -> int:
    """How many tiles cover `size`."""
    return -(-size // tile)


@helper
def only_if(flag: Scalar, mask: Block) -> Block:
    """`mask & (flag != 0)`, a form that Triton's interpreter refuses as the mask of a load."""
    return mask.to(tl.int32) * flag != 0


@helper
def is_finite(values: Block) -> Block:
    """Whether each value is neither infinite nor NaN."""
    return tl.abs(values) < INF


@helper
def as_loss(difference: Scalar) -> Scalar:
    """A difference of scores as a loss: never rounded below 0, and NaN unless finite."""
    return tl.where(is_finite(difference), tl.maximum(difference, 0.0), float("nan"))


@helper
def load_scores(pointers: Block, present: Block) -> Block:
    """Scores as float64, and `-inf` where they are not `present`."""
    return tl.load(pointers, present, -INF).to(tl.float64)


@helper
def shift_for(top: Block) -> Block:
    """What to take from scores whose largest is `top`, so that `-inf` makes no NaN."""
    return tl.where(top == -INF, 0.0, top)


@helper
def exp(exponents: Block, dtype: tl.constexpr) -> Block:
    """Float64 to float64, with the relative error of `dtype`. It is exactly 1 at 0."""
    return tl.exp(exponents.to(dtype)).to(tl.float64)


@helper
def log(total: Block, dtype: tl.constexpr) -> Block:
    """Float64 to float64, with the relative error of `dtype` even where `total` is next to 1."""
    rounded = total.to(dtype)
    lost = (total - rounded.to(tl.float64)).to(dtype)
    return (tl.log(rounded) + lost / tl.maximum(rounded, 1.0)).to(tl.float64)


@helper
def add_terms(top: Block, total: Block, scores: Block, dtype: tl.constexpr) -> tuple[Block, Block]:
    """Add exp(scores), along axis 0, to a sum that is kept as exp(top) · total.

    An empty sum is (-inf, 0). A score of NaN or `+inf` makes the total NaN.
    """
    higher = tl.maximum(top, tl.max(scores, 0))
    shift = shift_for(higher)
    return higher, total * exp(top - shift, dtype) + tl.sum(exp(scores - shift, dtype), 0)
