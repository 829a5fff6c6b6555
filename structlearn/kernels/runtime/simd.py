"""SIMD vectors for Numba kernels.

LLVM does not vectorise a loop over 17 labels well, so the kernels name their vectors themselves.
`Lanes` holds 8 float64 numbers, or 8 or 16 float32 ones, with `+`, `-`, `*` and `/` lane by lane.
LLVM splits it over as many registers as the processor needs. These functions run in kernels only.
An `index` is an integer or a tuple, the lanes lie along the last axis, which must be contiguous,
and no bounds are checked.
"""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from structlearn.kernels.runtime.compiled import INTERPRETED, Array, helper, kernel, small_helper

if INTERPRETED and not TYPE_CHECKING:
    from structlearn.kernels.runtime import lanes_numpy as _lanes
else:
    from structlearn.kernels.runtime import lanes_llvm as _lanes

Lanes = Any
VECTOR_BYTES = 64  # of float64

lane_count, is_float64, splat = _lanes.lane_count, _lanes.is_float64, _lanes.splat
load, load_first, prefetch = _lanes.load, _lanes.load_first, _lanes.prefetch
array_at = _lanes.array_at
store, store_first = _lanes.store, _lanes.store_first
maximum, minimum, multiply_add = _lanes.maximum, _lanes.minimum, _lanes.multiply_add
where_less, first_equal = _lanes.where_less, _lanes.first_equal
largest, smallest, total = _lanes.largest, _lanes.smallest, _lanes.total
power_of_two = _lanes.power_of_two
max_product, sum_product = _lanes.max_product, _lanes.sum_product

_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06
_TAYLOR = tuple(1 / math.factorial(power) for power in range(12, -1, -1))


@small_helper
def exp(like: Array, x: Lanes) -> Lanes:
    """e^x for lanes in the dtype of `like`. It is exactly 0 below -700, or -87 in float32."""
    wide = is_float64(like)
    floor = splat(like, -700.0 if wide else -87.0)
    # Adding this rounds to an integer, and adds the exponent's bias.
    rounder = splat(like, 1.5 * 2.0**52 + 1023 if wide else 1.5 * 2.0**23 + 127)
    clipped = maximum(x, floor)
    biased = multiply_add(clipped, splat(like, 1 / math.log(2)), rounder)
    twos = biased - rounder
    rest = multiply_add(twos, splat(like, -_LN2_HIGH), clipped)
    rest = multiply_add(twos, splat(like, -_LN2_LOW), rest)
    square = rest * rest  # two short chains of steps, where one would be twice as long
    first = 0 if wide else 6
    even, odd = splat(like, _TAYLOR[first]), splat(like, _TAYLOR[first + 1])
    for place in range(first + 2, len(_TAYLOR) - 1, 2):
        even = multiply_add(even, square, splat(like, _TAYLOR[place]))
        odd = multiply_add(odd, square, splat(like, _TAYLOR[place + 1]))
    series = multiply_add(multiply_add(even, rest, odd), rest, splat(like, 1.0))
    return where_less(x, floor, splat(like, 0.0), series * power_of_two(biased))


@helper
def padded(count: int, like: Array) -> int:
    """`count` rounded up to whole vectors of the dtype of `like`, for the length of a row.

    Rows a multiple of 512 bytes apart would crowd into a few cache sets, so they get one more.
    """
    lanes: int = lane_count(like)
    width = (count + lanes - 1) // lanes * lanes
    return width + lanes if width * like.itemsize % 512 == 0 else width


@kernel
def aligned(count: int, rows: int, width: int, dtype: Any = np.float64) -> Array:
    """Room for tables, on a cache line's boundary: a load across two lines is slower."""
    size = count * rows * width
    space = np.empty(size + 16, dtype)
    skipped = -np.int64(space.ctypes.data) % 64 // space.itemsize
    return space[skipped : skipped + size].reshape(count, rows, width)
