"""Exponentials and logarithms, written without branches so that they run in SIMD lanes.

Without Intel's SVML, numba calls the C library for one number at a time, and that was most of the
time of a pass. These agree with it to about two units in the last place.
"""

import math

import numpy as np

from pymc_tall._jit import SCALAR, compiler, scalar_jit

_fused = compiler(fastmath={"contract"}, **SCALAR)
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # whole multiples are exact
_ROUNDER = 1.5 * 2.0**52  # adding it leaves the nearest whole number in the lowest bits
_ROUNDER_BITS, _ROOT_HALF_BITS = (int(np.float64(x).view(np.int64)) for x in (_ROUNDER, 0.5**0.5))
_EXP_SERIES = np.array([1 / math.factorial(k) for k in range(13, -1, -1)])
_ATANH_SERIES = 2 / np.arange(21, 0, -2)


@scalar_jit
def _power_of_two(k: float) -> float:
    return np.int64((np.float64(k + _ROUNDER).view(np.int64) + 1023) << 52).view(np.float64)


@_fused
def exp(x: float) -> float:
    """Return exp(x), as 2^k exp(r) with |r| ≤ log(2) / 2."""
    a = -746.0 if x < -746 else 710.0 if x > 710 else x  # beyond these, it is 0 or infinite
    k = np.rint(a * (1 / math.log(2.0)))
    r, series = a - k * _LN2_HIGH - k * _LN2_LOW, 0.0
    for j in range(14):
        series = series * r + _EXP_SERIES[j]
    half = np.rint(k / 2)  # 2^k itself may be out of range
    return series * _power_of_two(half) * _power_of_two(k - half)


@_fused
def log(x: float) -> float:
    """Return log(x), as k log(2) + 2 atanh((m − 1) / (m + 1)) with x = 2^k m and m near 1."""
    tiny = x < 1e-300  # then it may be subnormal, with no exponent to read
    bits = np.float64(x * 2.0**100 if tiny else x).view(np.int64)
    exponent = (bits - _ROOT_HALF_BITS) >> 52
    m = np.int64(bits - (exponent << 52)).view(np.float64)
    k = np.int64(exponent + _ROUNDER_BITS).view(np.float64) - _ROUNDER - (100.0 if tiny else 0.0)
    s, series = (m - 1) / (m + 1), 0.0
    for j in range(11):
        series = series * (s * s) + _ATANH_SERIES[j]
    special = -math.inf if x == 0 else x if x > 0 else math.nan
    return k * _LN2_HIGH + (s * series + k * _LN2_LOW) if (x > 0) & (x < math.inf) else special


@scalar_jit
def log1p(x: float) -> float:
    """Return log(1 + x), with a correction for what the sum rounds away."""
    whole = 1 + x
    lost = (x - (whole - 1)) / whole
    return log(whole) + (lost if lost == lost else 0.0)


def sigmoid(x: float) -> float:
    """Return 1 / (1 + exp(−x))."""
    return 1 / (1 + exp(-x))


def softplus(x: float) -> float:
    """Return log(1 + exp(x))."""
    return log1p(exp(-abs(x))) + (x if x > 0 else 0.0)


@scalar_jit
def logaddexp(x: float, y: float) -> float:
    """Return log(exp(x) + exp(y))."""
    gap = 0.0 if x == y else abs(x - y)  # two infinities have no difference
    return (x if x > y else y) + log1p(exp(-gap))
