"""The vector operations of `simd` in NumPy, for debugging. `lanes_llvm` documents them."""

# ruff: noqa: D103

import ctypes
import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from structlearn.kernels.runtime.compiled import Array

_LANES = 8


def _window(array: Array, index: Any, count: int) -> Array:
    """`count` numbers from `index` on. As in compiled code, they may run past the end of a row."""
    *row, begin = index if isinstance(index, tuple) else (index,)
    line = array[tuple(row)]
    return as_strided(line, (begin + max(min(count, _LANES), 0),), (array.itemsize,))[begin:]


def lane_count(array: Array) -> int:
    return _LANES


def is_float64(array: Array) -> bool:
    return bool(array.dtype == np.float64)


def array_at(address: int, shape: tuple[int, ...], like: Any) -> Array:
    memory = (ctypes.c_char * (math.prod(shape) * like.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), like.dtype).reshape(shape)


def splat(array: Array, number: float) -> Array:
    return np.full(_LANES, number, array.dtype)


def load(array: Array, index: Any) -> Array:
    return _window(array, index, _LANES).copy()


def store(array: Array, index: Any, lanes: Array) -> None:
    _window(array, index, _LANES)[:] = lanes


def load_first(array: Array, index: Any, used: int, rest: Array) -> Array:
    first = _window(array, index, used)
    return np.concatenate([first, rest[len(first) :]], dtype=rest.dtype)


def store_first(array: Array, index: Any, used: int, lanes: Array) -> None:
    first = _window(array, index, used)
    first[:] = lanes[: len(first)]


def prefetch(array: Array, index: Any) -> None:
    """A hint, with no effect on any result."""


def where_less(a: Array, b: Array, then: Array, otherwise: Array) -> Array:
    return np.where(a < b, then, otherwise)


def maximum(a: Array, b: Array) -> Array:
    return np.where(a > b, a, b)


def minimum(a: Array, b: Array) -> Array:
    return np.where(a < b, a, b)


def multiply_add(a: Array, b: Array, c: Array) -> Any:
    return a * b + c


largest, smallest, total = np.max, np.min, np.sum


def first_equal(a: Array, b: Array) -> int:
    return int(np.append(a == b, True).argmax())


def power_of_two(biased: Array) -> Any:
    return (biased.view(f"i{biased.itemsize}") << np.finfo(biased.dtype).nmant).view(biased.dtype)


def max_product(vector: Array, matrix: Array, out: Array) -> None:
    out[:] = (vector[: len(matrix), None] + matrix[:, : len(out)]).max(0, initial=-np.inf)


def sum_product(vector: Array, matrix: Array, out: Array) -> None:
    out[:] = vector[: len(matrix)] @ matrix[:, : len(out)]
