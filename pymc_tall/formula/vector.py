"""Elementary functions, written without branches so that they run in SIMD lanes.

Without Intel's SVML, numba calls the C library for one number at a time, and that was most of the
time of a pass. These agree with it to about two units in the last place.
"""

import math

import numpy as np

from pymc_tall._jit import SCALAR, compiler, scalar_jit

fused = compiler(fastmath={"contract"}, **SCALAR)
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # whole multiples are exact
_ROUNDER = 1.5 * 2.0**52  # adding it leaves the nearest whole number in the lowest bits
_ROUNDER_BITS, _ROOT_HALF_BITS = (int(np.float64(x).view(np.int64)) for x in (_ROUNDER, 0.5**0.5))
_EXP_SERIES = np.array([1 / math.factorial(k) for k in range(13, -1, -1)])
_ATANH_SERIES = 2 / np.arange(21, 0, -2)
_ATAN_SERIES = np.array([(-1) ** k / (2 * k + 1) for k in range(19, -1, -1)])
_SINE_SERIES = np.array([(-1) ** k / math.factorial(2 * k + 1) for k in range(10, -1, -1)])
_PI_HIGH, _PI_LOW = 3.141592502593994, 1.5099579909783765e-07  # as for log(2)


@scalar_jit
def _power_of_two(k: float) -> float:
    return np.int64((np.float64(k + _ROUNDER).view(np.int64) + 1023) << 52).view(np.float64)


@fused
def exp(x: float) -> float:
    """Return exp(x), as 2^k exp(r) with |r| ≤ log(2) / 2."""
    a = -746.0 if x < -746 else 710.0 if x > 710 else x  # beyond these, it is 0 or infinite
    k = np.rint(a * (1 / math.log(2.0)))
    r, series = a - k * _LN2_HIGH - k * _LN2_LOW, 0.0
    for j in range(14):
        series = series * r + _EXP_SERIES[j]
    half = np.rint(k / 2)  # 2^k itself may be out of range
    return series * _power_of_two(half) * _power_of_two(k - half)


@fused
def expm1(x: float) -> float:
    """Return exp(x) − 1, as 2^k (exp(r) − 1) + (2^k − 1)."""
    a = -40.0 if x < -40 else 710.0 if x > 710 else x  # beyond these, it is −1 or infinite
    k = np.rint(a * (1 / math.log(2.0)))
    r, series = a - k * _LN2_HIGH - k * _LN2_LOW, 0.0
    for j in range(13):
        series = series * r + _EXP_SERIES[j]
    half = np.rint(k / 2)
    root = _power_of_two(half)
    return (r * series * root + (root - _power_of_two(half - k))) * _power_of_two(k - half)


@fused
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


def log1mexp(x: float) -> float:
    """Return log(1 − exp(x)), by the form that is accurate on each side of −log 2."""
    far, near = log1p(-exp(x)), log(-expm1(x))
    return far if x < -0.7 else near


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


@fused
def sin(x: float) -> float:
    """Return sin(x), as ± sin(r) with x = kπ + r. The error is like that of rounding x."""
    k = np.rint(x * (1 / math.pi))
    r, series = x - k * _PI_HIGH - k * _PI_LOW, 0.0
    r = -2.0 if r < -2 else 2.0 if r > 2 else r  # a huge x leaves no digit of r
    for j in range(11):
        series = series * (r * r) + _SINE_SERIES[j]
    return r * series if k == 2 * np.rint(k / 2) else -r * series


@fused
def arctan(x: float) -> float:
    """Return arctan(x): the nearest multiple of π/4, plus a series in the tangent of the rest."""
    a, edge = abs(x), math.sqrt(2.0) - 1  # tan(π/8)
    is_small, is_large = a < edge, a > 1 / edge
    top = a if is_small else -1.0 if is_large else a - 1
    t, series = top / (1.0 if is_small else a if is_large else a + 1), 0.0
    for j in range(20):
        series = series * (t * t) + _ATAN_SERIES[j]
    angle = t * series + (0.0 if is_small else math.pi / 2 if is_large else math.pi / 4)
    return -angle if x < 0 else angle
