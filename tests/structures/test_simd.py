"""The kernels' vector exponential, against NumPy's."""

import numpy as np
import pytest

from structlearn.kernels.runtime import simd
from structlearn.kernels.runtime.compiled import kernel

FLOORS = {np.float32: -87, np.float64: -700}
each_dtype = pytest.mark.parametrize("dtype", FLOORS)


@kernel
def exponentiate(x, out):
    for j in range(0, len(x), simd.lane_count(x)):
        simd.store(out, j, simd.exp(x, simd.load(x, j)))


def vector_exp(x):
    out = np.empty_like(x)
    exponentiate(x, out)
    return out


@each_dtype
def test_it_is_right_to_the_last_few_bits_over_its_whole_range(dtype):
    halfway = (np.arange(-120, 120) + 0.5) * np.log(2)  # where its series is furthest from 0
    x = np.concatenate([np.linspace(FLOORS[dtype], -FLOORS[dtype], 2**14), halfway]).astype(dtype)
    error = vector_exp(x) / np.exp(x.astype(np.longdouble)) - 1
    assert abs(error).max() < 3 * np.finfo(dtype).eps


@each_dtype
def test_it_is_exactly_one_at_zero_and_exactly_zero_below_its_floor(dtype):
    below = [np.nextafter(dtype(FLOORS[dtype]), dtype(-np.inf)), -750, -1e9, np.finfo(dtype).min]
    x = np.array([0.0, -0.0, -1e-30, -np.inf, *below] * 2, dtype)
    assert vector_exp(x).tolist() == [1, 1, 1, 0, 0, 0, 0, 0] * 2
