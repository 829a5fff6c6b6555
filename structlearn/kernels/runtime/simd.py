"""SIMD vectors for Numba kernels.

LLVM does not vectorise a loop over 17 labels well, so the kernels name their vectors themselves.
`Lanes` holds 64 bytes: 16 float32 or 8 float64 numbers, with `+`, `-`, `*` and `/` lane by lane.
LLVM splits it over as many registers as the processor needs. These functions run in compiled code
only. An `index` is an integer or a tuple, the lanes lie along the last axis, which must be
contiguous, and no bounds are checked.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from structlearn.kernels.runtime.compiled import Array, helper, kernel, small_helper

Lanes = Any
_Typed = tuple[Any, Callable[..., Any]]
_intrinsic: Callable[[Callable[..., _Typed]], Callable[..., Any]] = intrinsic

VECTOR_BYTES = 64
_I32, _I64 = ir.IntType(32), ir.IntType(64)


class _LanesType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.count = dtype, VECTOR_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Lanes({dtype})")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: _LanesType) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.count))


def _repeat(builder: Any, value: Any, count: int) -> Any:
    blank = ir.Constant(ir.VectorType(value.type, count), ir.Undefined)
    first = builder.insert_element(blank, value, _I32(0))
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(_I32, count), None))


def _call(builder: Any, name: str, returns: Any, vector: Any, *arguments: Any) -> Any:
    """Call the LLVM intrinsic `name`, whose `{}` stands for the type `vector`."""
    suffix = f"v{vector.count}{vector.element.intrinsic_name}"
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name.format(suffix))
    return builder.call(function, arguments)


def _address(context: Any, builder: Any, signature: Any, values: Any, count: int) -> Any:
    """A pointer to `count` elements of the array in argument 0, at the index in argument 1."""
    array_type, index_type = signature.args[:2]
    if isinstance(index_type, types.BaseTuple):
        parts = zip(cgutils.unpack_tuple(builder, values[1]), index_type, strict=True)
    else:
        parts = zip([values[1]], [index_type], strict=True)
    index = [context.cast(builder, part, kind, types.intp) for part, kind in parts]
    array = context.make_array(array_type)(context, builder, values[0])
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
    element = context.get_value_type(array_type.dtype)
    return builder.bitcast(pointer, ir.VectorType(element, count).as_pointer())


def _first(builder: Any, used: Any, count: int) -> Any:
    """A mask of the first `used` lanes."""
    positions = ir.Constant(ir.VectorType(_I32, count), list(range(count)))
    return builder.icmp_signed("<", positions, _repeat(builder, builder.trunc(used, _I32), count))


def _convert(builder: Any, vector: Any, element: Any) -> Any:
    if vector.type.element == element:
        return vector
    change = builder.fpext if element == ir.DoubleType() else builder.fptrunc
    return change(vector, ir.VectorType(element, vector.type.count))


@_intrinsic
def lane_count(_: Any, array: Any) -> _Typed:
    """How many of this array's numbers one vector holds."""
    count = _LanesType(array.dtype).count
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, count)


@_intrinsic
def splat(_: Any, array: Any, number: Any) -> _Typed:
    """`number` in every lane, in the dtype of `array`."""
    lanes = _LanesType(array.dtype)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _repeat(builder, context.cast(builder, values[1], number, lanes.dtype), lanes.count)

    return lanes(array, number), emit


@_intrinsic
def load(_: Any, array: Any, index: Any) -> _Typed:
    """A whole vector from `array`, starting at `index`."""
    lanes = _LanesType(array.dtype)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values, lanes.count), align=1)

    return lanes(array, index), emit


@_intrinsic
def store(_: Any, array: Any, index: Any, lanes: Any) -> _Typed:
    """Write a whole vector into `array`, starting at `index`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values, lanes.count), 1)

    return types.none(array, index, lanes), emit


@_intrinsic
def load_first(_: Any, array: Any, index: Any, used: Any, rest: Any) -> _Typed:
    """Read at most `used` numbers, in the dtype of the vector `rest`, which fills the others."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _address(context, builder, signature, values, rest.count)
        vector = ir.VectorType(context.get_value_type(array.dtype), rest.count)
        mask = _first(builder, values[2], rest.count)
        arguments = pointer, _I32(1), mask, ir.Constant(vector, None)
        loaded = _call(builder, "llvm.masked.load.{}.p0", vector, vector, *arguments)
        return builder.select(mask, _convert(builder, loaded, values[3].type.element), values[3])

    return rest(array, index, types.int64, rest), emit


@_intrinsic
def store_first(_: Any, array: Any, index: Any, used: Any, lanes: Any) -> _Typed:
    """Write at most `used` lanes, converted to the dtype of `array`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _address(context, builder, signature, values, lanes.count)
        vector = _convert(builder, values[3], context.get_value_type(array.dtype))
        fits = builder.icmp_signed(">=", values[2], _I64(lanes.count))
        with builder.if_else(fits) as (whole, part):  # a masked store is slow on some processors
            with whole:
                builder.store(vector, pointer, 1)
            with part:
                arguments = vector, pointer, _I32(1), _first(builder, values[2], lanes.count)
                _call(builder, "llvm.masked.store.{}.p0", ir.VoidType(), vector.type, *arguments)

    return types.none(array, index, types.int64, lanes), emit


@_intrinsic
def prefetch(_: Any, array: Any, index: Any) -> _Typed:
    """Start to fetch the cache line at `index`. An index out of bounds does no harm."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _address(context, builder, signature, values, 1)
        arguments = pointer, _I32(0), _I32(3), _I32(1)  # to read, into every level, as data
        _call(
            builder, "llvm.prefetch.p0", ir.VoidType(), ir.VectorType(ir.FloatType(), 1), *arguments
        )

    return types.none(array, index), emit


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """A function of two vectors, from `emit(builder, a, b)`."""

    def typed(_: Any, a: Any, b: Any) -> _Typed:
        return a(a, a), lambda _context, builder, _signature, values: emit(builder, *values)

    return _intrinsic(typed)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _smaller(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


maximum = _lanewise(_larger)
"""The larger of two vectors in each lane; the second where either is NaN."""
minimum = _lanewise(_smaller)
"""The smaller of two vectors in each lane; the second where either is NaN."""


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    compute = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b))

    def implement(a, b):  # type: ignore[no-untyped-def]  # Numba wants the two signatures equal
        return (lambda a, b: compute(a, b)) if isinstance(a, _LanesType) and a == b else None

    overload(function)(implement)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@_intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> _Typed:
    """`a * b + c`, in one instruction where the processor has one."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return _call(builder, "llvm.fmuladd.{}", values[0].type, values[0].type, *values)

    return a(a, a, a), emit


@_intrinsic
def where_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> _Typed:
    """`then` in the lanes where `a < b`, and `otherwise` in the rest."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *values[:2]), *values[2:])

    return a(a, a, a, a), emit


def _across(combine: Callable[..., Any]) -> Callable[..., Any]:
    """A function that folds a vector into a number, halving it with `combine(builder, a, b)`."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        vector = values[0]
        while (half := vector.type.count // 2) > 0:
            halves = [
                builder.shuffle_vector(vector, vector, ir.VectorType(_I32, half)(list(positions)))
                for positions in (range(half), range(half, 2 * half))
            ]
            vector = combine(builder, *halves)
        return builder.extract_element(vector, _I32(0))

    return _intrinsic(lambda _, lanes: (lanes.dtype(lanes), emit))


largest = _across(_larger)
smallest = _across(_smaller)
total = _across(lambda builder, a, b: builder.fadd(a, b))


@_intrinsic
def _power_of_two(_: Any, biased: Any) -> _Typed:
    """The float64 lanes whose exponent fields are the low bits of `biased`."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        bits = builder.bitcast(values[0], ir.VectorType(_I64, biased.count))
        shifted = builder.shl(bits, _repeat(builder, _I64(52), biased.count))
        return builder.bitcast(shifted, values[0].type)

    return biased(biased), emit


_EXP_FLOOR = -700.0
_ROUNDER = 1.5 * 2.0**52 + 1023  # adding it rounds to an integer, and adds the exponent's bias
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06
_TAYLOR = tuple(1 / math.factorial(power) for power in range(12, -1, -1))


@small_helper
def exp(like: Array, x: Lanes) -> Lanes:
    """e^x for float64 lanes up to 700, with exactly 0 below -700. `like` is any float64 array."""
    floor, rounder = splat(like, _EXP_FLOOR), splat(like, _ROUNDER)
    clipped = maximum(x, floor)
    biased = multiply_add(clipped, splat(like, 1 / math.log(2)), rounder)
    twos = biased - rounder
    rest = multiply_add(twos, splat(like, -_LN2_HIGH), clipped)
    rest = multiply_add(twos, splat(like, -_LN2_LOW), rest)
    square = rest * rest  # two short chains of steps, where one would be twice as long
    even, odd = splat(like, _TAYLOR[0]), splat(like, _TAYLOR[1])
    for place in range(2, len(_TAYLOR) - 1, 2):
        even = multiply_add(even, square, splat(like, _TAYLOR[place]))
        odd = multiply_add(odd, square, splat(like, _TAYLOR[place + 1]))
    series = multiply_add(multiply_add(even, rest, odd), rest, splat(like, 1.0))
    return where_less(x, floor, splat(like, 0.0), series * _power_of_two(biased))


@helper
def padded(count: int, like: Array) -> int:
    """`count` rounded up to whole vectors of the dtype of `like`, for the length of a row.

    Rows a multiple of 512 bytes apart would crowd into a few cache sets, so they get one more.
    """
    lanes: int = lane_count(like)
    vectors = (count + lanes - 1) // lanes
    return (vectors + 1 if vectors % 8 == 0 else vectors) * lanes


@kernel
def aligned(count: int, rows: int, width: int) -> Array:
    """Room for float64 tables, on a vector's boundary: a load across two cache lines is slower."""
    size = count * rows * width
    space = np.empty(size + VECTOR_BYTES // 8)
    skipped = -np.int64(space.ctypes.data) % VECTOR_BYTES // 8
    return space[skipped : skipped + size].reshape(count, rows, width)
