"""Elementary functions, written without branches so that they run in SIMD lanes.

Without Intel's SVML, numba calls the C library for one number at a time, and that was most of the
time of a pass. These agree with it to about two units in the last place.
"""

import math
from typing import Any

import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

from pymc_tall._jit import SCALAR, compiler, scalar_jit

fused = compiler(fastmath={"contract"}, **SCALAR)
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # whole multiples are exact
_ROUNDER = 1.5 * 2.0**52  # adding it leaves the nearest whole number in the lowest bits
_ROUNDER_BITS, _ROOT_HALF_BITS = (int(np.float64(x).view(np.int64)) for x in (_ROUNDER, 0.5**0.5))
# Each series lacks its first term, which is added last so that little is rounded away.
_EXPM1_SERIES = tuple(1 / math.factorial(k) for k in range(13, 1, -1))
_ATANH_SERIES = tuple(2 / k for k in range(19, 2, -2))
_ATAN_SERIES = tuple((-1) ** k / (2 * k + 1) for k in range(18, 0, -1))
_SINE_SERIES = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(10, 0, -1))
_PI_HIGH, _PI_LOW = 3.141592502593994, 1.5099579909783765e-07  # as for log(2)


@intrinsic
def polynomial(typing_context: Any, coefficients: Any, x: Any) -> Any:
    """Do ``np.polyval`` on a tuple, by Estrin's scheme: pairs of terms need not wait for each other.

    It is written out step by step. A loop here would keep rows out of SIMD lanes.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        terms, power = cgutils.unpack_tuple(builder, values[0])[::-1], values[1]
        while len(terms) > 1:
            odd = (builder.fmul(term, power, flags=["contract"]) for term in terms[1::2])
            pairs = [builder.fadd(*pair, flags=["contract"]) for pair in zip(terms[::2], odd)]
            terms, power = pairs + terms[2 * len(pairs) :], builder.fmul(power, power)
        return terms[0]

    return x(coefficients, x), generate


@scalar_jit
def _power_of_two(k: float) -> float:
    return np.int64((np.float64(k + _ROUNDER).view(np.int64) + 1023) << 52).view(np.float64)


@fused
def _reduced(x: float) -> tuple[float, float, float]:
    """Write exp(x) as 2^k (1 + m). Return m, and k in two halves: 2^k itself may be out of range."""
    k = np.rint(x * (1 / math.log(2.0)))
    r, half = x - k * _LN2_HIGH - k * _LN2_LOW, np.rint(k / 2)
    return r + r * r * polynomial(_EXPM1_SERIES, r), half, k - half


@fused
def exp(x: float) -> float:
    """Return exp(x). Below −746 it is 0, and above 710 infinite."""
    m, half, rest = _reduced(-746.0 if x < -746 else 710.0 if x > 710 else x)
    return (m * _power_of_two(half) + _power_of_two(half)) * _power_of_two(rest)


@fused
def expm1(x: float) -> float:
    """Return exp(x) − 1, as 2^k m + (2^k − 1)."""
    m, half, rest = _reduced(-40.0 if x < -40 else 710.0 if x > 710 else x)
    root = _power_of_two(half)
    return (m * root + (root - _power_of_two(-rest))) * _power_of_two(rest)


@fused
def _log_of_ratio(s: float) -> float:
    """Return log((1 + s) / (1 − s)) = 2 atanh(s), for a ratio between 1 / √2 and √2."""
    return 2 * s + s * s * s * polynomial(_ATANH_SERIES, s * s)


@fused
def log(x: float) -> float:
    """Return log(x), as k log(2) + log(m) with x = 2^k m and m near 1."""
    tiny = x < 1e-300  # then it may be subnormal, with no exponent to read
    bits = np.float64(x * 2.0**100 if tiny else x).view(np.int64)
    exponent = (bits - _ROOT_HALF_BITS) >> 52
    m = np.int64(bits - (exponent << 52)).view(np.float64)
    k = np.int64(exponent + _ROUNDER_BITS).view(np.float64) - _ROUNDER - (100.0 if tiny else 0.0)
    value = k * _LN2_HIGH + (_log_of_ratio((m - 1) / (m + 1)) + k * _LN2_LOW)
    special = -math.inf if x == 0 else x if x > 0 else math.nan
    return value if (x > 0) & (x < math.inf) else special


@scalar_jit
def log1p(x: float) -> float:
    """Return log(1 + x), with a correction for what the sum rounds away."""
    whole = 1 + x
    lost = (x - (whole - 1)) / whole
    return log(whole) + (lost if lost == lost else 0.0)


@fused
def _log1p_of_exp(x: float) -> float:
    """Return log(1 + exp(x)) for x ≤ 0. The sum is near 1 or near 2, so no exponent is read."""
    e = exp(x)
    is_large = e > math.sqrt(2.0) - 1
    s = (e - 1 if is_large else e) / (e + (3.0 if is_large else 2.0))
    return _log_of_ratio(s) + (math.log(2.0) if is_large else 0.0)


def log1mexp(x: float) -> float:
    """Return log(1 − exp(x)), by the form that is accurate on each side of −log 2."""
    e, is_far = exp(x), x < -0.7
    whole = 1 - e if is_far else -expm1(x)
    return log(whole) + ((1 - whole - e) / whole if is_far else 0.0)


def sigmoid(x: float) -> float:
    """Return 1 / (1 + exp(−x))."""
    return 1 / (1 + exp(-x))


def softplus(x: float) -> float:
    """Return log(1 + exp(x))."""
    return _log1p_of_exp(-abs(x)) + (x if x > 0 else 0.0)


@scalar_jit
def logaddexp(x: float, y: float) -> float:
    """Return log(exp(x) + exp(y))."""
    gap = 0.0 if x == y else abs(x - y)  # two infinities have no difference
    return (x if x > y else y) + _log1p_of_exp(-gap)


def power(a: float, b: float) -> float:
    """Return a^b, as exp(b log a). The error is like that of rounding b."""
    size = 1.0 if (b == 0) | (abs(a) == 1) else exp(b * log(abs(a)))
    sign = 1.0 if b == 2 * np.rint(b / 2) else -1.0 if b == np.rint(b) else math.nan
    return size * sign if a < 0 else size


@fused
def sin(x: float) -> float:
    """Return sin(x), as ± sin(r) with x = kπ + r. The error is like that of rounding x."""
    k = np.rint(x * (1 / math.pi))
    r = x - k * _PI_HIGH - k * _PI_LOW
    r = -2.0 if r < -2 else 2.0 if r > 2 else r  # a huge x leaves no digit of r
    value = r + r * r * r * polynomial(_SINE_SERIES, r * r)
    return value if k == 2 * np.rint(k / 2) else -value


@fused
def arctan(x: float) -> float:
    """Return arctan(x): the nearest multiple of π/4, plus a series in the tangent of the rest."""
    a, edge = abs(x), math.sqrt(2.0) - 1  # tan(π/8)
    is_small, is_large = a < edge, a > 1 / edge
    top = a if is_small else -1.0 if is_large else a - 1
    t = top / (1.0 if is_small else a if is_large else a + 1)
    rest = t + t * t * t * polynomial(_ATAN_SERIES, t * t)
    angle = rest + (0.0 if is_small else math.pi / 2 if is_large else math.pi / 4)
    return -angle if x < 0 else angle
