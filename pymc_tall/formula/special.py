"""Special functions. SciPy's would keep the kernels out of numba's cache, and out of SIMD lanes."""

import math

import numpy as np
from scipy import special

from pymc_tall._jit import inner_jit
from pymc_tall.formula.vector import exp, fused, log, polynomial, sin

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B_2 to B_14
_PSI_SERIES = tuple(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))[::-1]
_STIRLING_SERIES = tuple(b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1))[::-1]
_SHIFT = 10  # from here on, those two series are good to the last digit
# (1 + 2x) erfcx(x) is a very smooth function of t = (x − 3.75) / (x + 3.75) on [−1, 1], so one
# polynomial serves every x ≥ 0 (Shepherd & Laframboise 1981).
_MIDDLE, _TERMS = 3.75, 24


def _erfcx_series() -> tuple[float, ...]:
    t = np.cos(np.pi * (np.arange(500) + 0.5) / 500)  # many points average their rounding away
    x = _MIDDLE * (1 + t) / (1 - t)
    fitted = np.polynomial.chebyshev.chebfit(t, (1 + 2 * x) * special.erfcx(x), _TERMS - 1)
    return tuple(np.polynomial.chebyshev.cheb2poly(fitted)[::-1].tolist())


_ERFCX_SERIES = _erfcx_series()


@fused
def _erfcx_of_size(x: float) -> float:
    t = 1 - 2 * _MIDDLE / (abs(x) + _MIDDLE)
    return polynomial(_ERFCX_SERIES, t) / 2 / (0.5 + abs(x))


def erfc(x: float) -> float:
    """Return 1 − erf(x)."""
    tail = exp(-x * x) * _erfcx_of_size(x)
    return 1.0 if x == 0 else 2 - tail if x < 0 else tail


def log_erfc(x: float) -> float:
    """Return log erfc(x), also where erfc(x) underflows."""
    right = _erfcx_of_size(x)
    return log(2 - exp(-x * x) * right if x < 0 else right) - (0.0 if x < 0 else x * x)


def erfcx(x: float) -> float:
    """Return exp(x²) erfc(x)."""
    both, right = 2 * exp(x * x), _erfcx_of_size(x)
    return both - right if x < 0 else right


@fused
def lgamma(x: float) -> float:
    """Return log |Γ(x)|, by Stirling's series, Γ(z + 1) = z Γ(z) and Γ(x) Γ(1 − x) = π / sin πx."""
    a, product = x if x > 0 else 1 - x, 1.0
    for j in range(_SHIFT):
        product *= a + j
    z, product = (a + _SHIFT, product) if a < _SHIFT else (a, 1.0)
    inverse = 1 / z
    series = polynomial(_STIRLING_SERIES, inverse * inverse)
    at_z = (z - 0.5) * (log(z) - 1) + (0.5 * math.log(2 * math.pi) - 0.5) + series * inverse
    mirror = abs(sin(math.pi * (x - np.rint(x)))) * (1 / math.pi)
    rest = log(product if x > 0 else mirror / product)
    return 0.0 if (x == 1) | (x == 2) else (at_z if x > 0 else -at_z) - rest


@fused
def psi(x: float) -> float:
    """Return the derivative of lgamma for x > 0, by its series and ψ(z + 1) = ψ(z) + 1 / z."""
    top, product = 0.0, 1.0  # of one fraction for the sum of the 1 / z, since divisions are slow
    for j in range(_SHIFT):
        top, product = top * (x + j) + product, product * (x + j)
    z, steps = (x + _SHIFT, top / product) if x < _SHIFT else (x, 0.0)
    inverse = 1 / z
    series = polynomial(_PSI_SERIES, inverse * inverse)
    value = log(z) - inverse / 2 - series * (inverse * inverse) - steps
    return value if x > 0 else math.nan


def polygamma(k: float, x: float) -> float:
    """Return derivative number k + 1 of lgamma, for x > 0."""
    if not x > 0:
        return math.nan
    order, factorial = int(k), math.gamma(k + 1)
    total = 0.0
    while x < 12:  # the recurrence moves x to where the asymptotic series is accurate
        total += factorial / x ** (order + 1)
        x += 1
    term = factorial / x**order
    total += (term / order if order else -math.log(x)) + term / (2 * x)
    term *= (order + 1) / (2 * x * x)
    for j in range(len(_BERNOULLI)):
        total += _BERNOULLI[j] * term
        term *= (2 * j + order + 2) * (2 * j + order + 3) / ((2 * j + 3) * (2 * j + 4) * x * x)
    return total if order % 2 else -total


@inner_jit
def _incomplete_gamma(a: float, x: float) -> tuple[float, float]:
    """Return P(a, x) and Q(a, x): the smaller by its series or its continued fraction."""
    if not (0 < a < math.inf and 0 < x < math.inf):
        lower = 0.0 if x == 0 and a > 0 else 1.0 if x > a >= 0 else math.nan
        return lower, 1 - lower
    front = math.exp(a * math.log(x) - x - math.lgamma(a))
    if x < a + 1:
        total = term = 1 / a
        while term > 1e-17 * total:  # until it no longer changes the sum
            a += 1
            term *= x / a
            total += term
        return front * total, 1 - front * total
    tail, depth = 0.0, 100 + 4 * math.sqrt(a)  # enough for 15 digits at x = a + 1
    for k in range(int(min(a, depth) if a % 1 == 0 else depth), 0, -1):  # at k = a, it ends
        tail = k * (a - k) / (x - a + 2 * k + 1 + tail)
    upper = front / (x - a + 1 + tail)
    return 1 - upper, upper


def gammainc(a: float, x: float) -> float:
    """Return the regularised lower incomplete gamma function."""
    return _incomplete_gamma(a, x)[0]


def gammaincc(a: float, x: float) -> float:
    """Return the upper one."""
    return _incomplete_gamma(a, x)[1]
