"""Exponentials and logarithms of arrays, written without branches so that they run in SIMD lanes.

Without Intel's SVML, numba calls the C library for one number at a time, and that was most of the
time of a pass. These agree with it to about two units in the last place.
"""

import math

import numpy as np

from pymc_tall._jit import compiler, inline_jit, inner_jit

_fused = compiler(fastmath={"contract"})
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # whole multiples are exact
_ROUNDER = 1.5 * 2.0**52  # adding it leaves the nearest whole number in the lowest bits
_ROUNDER_BITS, _ROOT_HALF_BITS = (int(np.float64(x).view(np.int64)) for x in (_ROUNDER, 0.5**0.5))
_EXP_SERIES = np.array([1 / math.factorial(k) for k in range(13, -1, -1)])
_ATANH_SERIES = 2 / np.arange(21, 0, -2)


@inline_jit
def _power_of_two(k: float) -> float:
    return np.int64((np.float64(k + _ROUNDER).view(np.int64) + 1023) << 52).view(np.float64)


@_fused
def exp(x: np.ndarray, out: np.ndarray) -> None:
    """Write exp(x), as 2^k exp(r) with |r| ≤ log(2) / 2."""
    for i in range(len(out)):
        a = -746.0 if x[i] < -746 else 710.0 if x[i] > 710 else x[i]
        k = np.rint(a * (1 / math.log(2.0)))
        r, series = a - k * _LN2_HIGH - k * _LN2_LOW, 0.0
        for j in range(14):
            series = series * r + _EXP_SERIES[j]
        half = np.rint(k / 2)  # 2^k itself may be out of range
        out[i] = series * _power_of_two(half) * _power_of_two(k - half)


@_fused
def log(x: np.ndarray, out: np.ndarray) -> None:
    """Write log(x), as k log(2) + 2 atanh((m − 1) / (m + 1)) with x = 2^k m and m near 1."""
    for i in range(len(out)):
        a = x[i]
        tiny = a < 1e-300
        bits = np.float64(a * 2.0**100 if tiny else a).view(np.int64)
        exponent = (bits - _ROOT_HALF_BITS) >> 52
        m = np.int64(bits - (exponent << 52)).view(np.float64)
        k = (
            np.int64(exponent + _ROUNDER_BITS).view(np.float64)
            - _ROUNDER
            - (100.0 if tiny else 0.0)
        )
        s, series = (m - 1) / (m + 1), 0.0
        for j in range(11):
            series = series * (s * s) + _ATANH_SERIES[j]
        special = -math.inf if a == 0 else a if a > 0 else math.nan
        out[i] = (
            k * _LN2_HIGH + (s * series + k * _LN2_LOW) if (a > 0) & (a < math.inf) else special
        )


@inner_jit
def log1p(x: np.ndarray, out: np.ndarray, scratch: np.ndarray) -> None:
    """Write log(1 + x), with a correction for what the sum rounds away."""
    for i in range(len(out)):
        scratch[i] = 1 + x[i]
    log(scratch, out)
    for i in range(len(out)):
        lost = (x[i] - (scratch[i] - 1)) / scratch[i]
        out[i] += lost if lost == lost else 0.0


@inner_jit
def sigmoid(x: np.ndarray, out: np.ndarray, scratch: np.ndarray) -> None:
    """Write 1 / (1 + exp(−x))."""
    for i in range(len(out)):
        scratch[i] = -x[i]
    exp(scratch, out)
    for i in range(len(out)):
        out[i] = 1 / (1 + out[i])


@inner_jit
def softplus(x: np.ndarray, out: np.ndarray, scratch: np.ndarray, small: np.ndarray) -> None:
    """Write log(1 + exp(x))."""
    for i in range(len(out)):
        scratch[i] = -abs(x[i])
    exp(scratch, small)
    log1p(small, out, scratch)
    for i in range(len(out)):
        out[i] += x[i] if x[i] > 0 else 0.0
