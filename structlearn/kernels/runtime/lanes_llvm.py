"""The vector operations of `simd`, written in LLVM's instructions."""

import operator
from collections.abc import Callable
from math import inf
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from numba.np.arrayobj import populate_array

_Typed = tuple[Any, Callable[..., Any]]
_intrinsic: Callable[[Callable[..., _Typed]], Callable[..., Any]] = intrinsic

# The lanes of a vector, by the bits of a number. Sixteen would waste much on 17 labels, unless
# one register holds them all.
_COUNTS = {64: 8, 32: 16 if binding.get_host_cpu_features().get("avx512f") else 8}
_I32, _I64 = ir.IntType(32), ir.IntType(64)


class _LanesType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.count = dtype, _COUNTS[dtype.bitwidth]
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
def is_float64(_: Any, array: Any) -> _Typed:
    """Whether the array holds float64, as a constant."""
    answer = array.dtype == types.float64
    return types.boolean(array), lambda context, *_: context.get_constant(types.boolean, answer)


@_intrinsic
def array_at(_: Any, address: Any, shape: Any, like: Any) -> _Typed:
    """The C-contiguous array at `address`, of numbers of the type of `like`. It owns nothing."""
    kind = types.Array(types.unliteral(like), len(shape), "C")

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        element, sizes = context.get_data_type(kind.dtype), cgutils.unpack_tuple(builder, values[1])
        strides = [_I64(context.get_abi_sizeof(element))]
        for size in reversed(sizes):
            strides.insert(0, builder.mul(strides[0], size))
        array, data = context.make_array(kind)(context, builder), element.as_pointer()
        data = builder.inttoptr(values[0], data)
        populate_array(array, data, sizes, strides[1:], strides[-1], None)
        return array._getvalue()

    return kind(types.int64, types.UniTuple(types.int64, len(shape)), like), emit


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


def _add(builder: Any, a: Any, b: Any) -> Any:
    return builder.fadd(a, b)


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


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, "llvm.fmuladd.{}", a.type, a.type, a, b, c)


@_intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> _Typed:
    """`a * b + c`, in one instruction where the processor has one."""
    return a(a, a, a), lambda _context, builder, _signature, values: _multiply_add(builder, *values)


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
total = _across(_add)


@_intrinsic
def first_equal(_: Any, a: Any, b: Any) -> _Typed:
    """The first lane in which two vectors are equal, or the number of lanes."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("==", *values), ir.IntType(a.count))
        return builder.zext(builder.cttz(bits, cgutils.false_bit), _I64)

    return types.int64(a, a), emit


@_intrinsic
def power_of_two(_: Any, biased: Any) -> _Typed:
    """The lanes whose exponent fields are the low bits of `biased`."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        integer, mantissa = (_I64, 52) if biased.dtype == types.float64 else (_I32, 23)
        bits = builder.bitcast(values[0], ir.VectorType(integer, biased.count))
        shifted = builder.shl(bits, _repeat(builder, integer(mantissa), biased.count))
        return builder.bitcast(shifted, values[0].type)

    return biased(biased), emit


def _product(step: Callable[..., Any], add: Callable[..., Any], zero: float) -> Callable[..., Any]:
    """A vector-matrix product in the semiring whose multiply-and-add is `step(builder, a, b, c)`.

    The sums of up to 64 columns stay in registers, by a loop of its own for each number of vectors.
    """

    def typed(_: Any, *kinds: Any) -> _Typed:
        dtype = kinds[1].dtype
        lanes = _COUNTS[dtype.bitwidth]
        most = 8 if dtype == types.float32 else 4

        def emit(context: Any, builder: Any, _signature: Any, values: Any) -> None:
            vector_type = ir.VectorType(context.get_value_type(dtype), lanes)
            arrays = [
                context.make_array(kind)(context, builder, value)
                for kind, value in zip(kinds, values, strict=True)
            ]
            height, width = [builder.extract_value(array.shape, 0) for array in arrays[1:]]

            def pointer(which: int, *index: Any) -> Any:
                return cgutils.get_item_pointer(
                    context, builder, kinds[which], arrays[which], index
                )

            def vectors(first: Any, count: int) -> list[Any]:
                first = builder.bitcast(first, vector_type.as_pointer())
                return [builder.gep(first, [_I64(n)]) for n in range(count)]

            def add_row(i: Any, left: Any, sums: list[Any]) -> None:
                weight = _repeat(builder, builder.load(pointer(0, i)), lanes)
                for row, held in zip(vectors(pointer(1, i, left), len(sums)), sums, strict=True):
                    entries = builder.load(row, align=1)
                    builder.store(step(builder, weight, entries, builder.load(held)), held)

            def fill(left: Any, count: int) -> None:
                # Few sums would each wait for their last step, so odd rows get sums of their own.
                blank = vector_type([zero] * lanes)
                even = [cgutils.alloca_once_value(builder, blank) for _ in range(count)]
                odd = [cgutils.alloca_once_value(builder, blank) for _ in range(count)]
                with cgutils.for_range(builder, builder.lshr(height, _I64(1))) as pair:
                    i = builder.shl(pair.index, _I64(1))
                    add_row(i, left, even)
                    add_row(builder.add(i, _I64(1)), left, odd if 2 * count <= most else even)
                with builder.if_then(builder.trunc(height, ir.IntType(1))):
                    add_row(builder.sub(height, _I64(1)), left, even)
                for target, a, b in zip(vectors(pointer(2, left), count), even, odd, strict=True):
                    builder.store(add(builder, builder.load(a), builder.load(b)), target, 1)

            with cgutils.for_range_slice(builder, _I64(0), width, _I64(most * lanes)) as (left, _):
                cases = [builder.append_basic_block() for _ in range(most)]
                done = builder.append_basic_block()
                switch = builder.switch(builder.sub(width, left), cases[-1])
                for count, case in enumerate(cases, 1):
                    switch.add_case(_I64(count * lanes), case)
                    builder.position_at_end(case)
                    fill(left, count)
                    builder.branch(done)
                builder.position_at_end(done)

        return types.none(*kinds), emit

    return _intrinsic(lambda context, vector, matrix, out: typed(context, vector, matrix, out))


max_product = _product(
    lambda builder, a, b, c: _larger(builder, builder.fadd(a, b), c), _larger, -inf
)
"""out[j] = max over i of vector[i] + matrix[i, j], for `out` of whole vectors"""
sum_product = _product(_multiply_add, _add, 0.0)
"""out[j] = sum over i of vector[i] * matrix[i, j], for `out` of whole vectors"""
