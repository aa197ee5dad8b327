"""Integrate a formula over its latent values, and draw them from their conditional.

If f is quadratic in k values u, with its peak at m and the Hessian −LLᵀ, then

    log ∫ exp f du = f(m) − log det L + (k/2) log 2π,     u ~ m + L⁻ᵀε.

Discrete values are summed over their joint states, with such an integral in each.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from itertools import accumulate, product
from typing import NamedTuple

from pymc_tall.formula import expressions as ex
from pymc_tall.formula.derivatives import Derivative, degree
from pymc_tall.formula.expressions import MINUS_INFINITY, ONE, ZERO, Expr, over, times
from pymc_tall.formula.operations import Op
from pymc_tall.formula.taylor import argument
from pymc_tall.model.latent.algebra import simplified, summands, tidied
from pymc_tall.model.latent.slots import linear_forms, total

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class Integral(NamedTuple):
    """The draws read a uniform number as argument 0, and standard normal ones after it."""

    value: Expr
    draws: list[Expr]  # of the real values, and then of the discrete ones
    log_density: Expr  # of those draws


def integral(
    prior: Expr, rows: Expr, reals: Sequence[Expr], discrete: Mapping[Expr, int]
) -> Integral:
    """Integrate exp(prior + rows). Both must be quadratic in the ``reals``, and the prior proper.

    Each ``discrete`` value has the states 0, 1, 2, …
    """
    each = []
    for state in product(*map(range, discrete.values())):
        numbers = list(map(ex.constant, state))
        of_prior, of_rows = simplified([prior, rows], dict(zip(discrete, numbers)))
        given = _over_reals(of_prior, of_rows, reals)
        each.append(given._replace(draws=given.draws + numbers))
    each = [given for given in each if given.value is not MINUS_INFINITY] or each
    if len(each) == 1:
        return each[0]
    value = reduce(ex.logaddexp, (given.value for given in each))
    shares = [given.value - value for given in each]
    # From the last state down, each replaces the choice if the uniform lies below its upper end.
    ends = accumulate(map(Op.EXP, shares))
    options = [[*given.draws, given.log_density + share] for given, share in zip(each, shares)]
    chosen = options[-1]
    for end, option in reversed(list(zip(ends, options[:-1]))):
        chosen = [ex.switch(Op.LESS(argument(0), end), *pair) for pair in zip(option, chosen)]
    return Integral(value, chosen[:-1], chosen[-1])


class _Gaussian:
    """The density that is in proportion to exp f."""

    def __init__(self, f: Expr, us: Sequence[Expr]) -> None:
        self._f, self._us, self._along = f, us, [Derivative({u: ONE}) for u in us]
        self._lower: list[list[Expr]] = []
        starts = [_start(f, u, us) for u in us]
        slopes = [along(f) for along in self._along]
        for i, slope in enumerate(slopes):  # Cholesky's method, a row at a time
            bends = [-along(slope) for along in self._along[: i + 1]]
            *left, own = simplified(bends, dict.fromkeys(us, ZERO))
            row = self._whitened(left)
            self._lower.append([*row, Op.SQRT(own - ex.total([times(x, x) for x in row]))])
        newton = self._coloured(self._whitened(simplified(slopes, dict(zip(us, starts)))))
        self._peak = list(map(ex.add, starts, newton))
        self.log_height = ex.total([ex.log(row[-1]) - LOG_ROOT_TWO_PI for row in self._lower])

    def _whitened(self, gradient: list[Expr]) -> list[Expr]:
        """Return L⁻¹·gradient."""
        white: list[Expr] = []
        for x, row in zip(gradient, self._lower):
            white.append(over(x - _dot(row, white), row[-1]))
        return white

    def _coloured(self, white: list[Expr]) -> list[Expr]:
        """Return L⁻ᵀ·white."""
        step: list[Expr] = []
        for i in reversed(range(len(white))):
            below = (row[i] for row in self._lower[i + 1 :])
            step.insert(0, over(white[i] - _dot(below, step), self._lower[i][i]))
        return step

    def draw(self, noise: list[Expr]) -> list[Expr]:
        return list(map(ex.add, self._peak, self._coloured(noise)))

    def log_integral(self) -> Expr:
        return simplified([self._f], dict(zip(self._us, self._peak)))[0] - self.log_height

    def in_noise(self, error: Expr) -> tuple[Expr, list[Expr]]:
        """Write something linear in u as c + b·ε. Return c and b."""
        at_peak = dict(zip(self._us, self._peak))
        c, *slopes = simplified([error, *(along(error) for along in self._along)], at_peak)
        return c, self._whitened(slopes)


def _over_reals(prior: Expr, rows: Expr, us: Sequence[Expr]) -> Integral:
    """The value is the prior's integral, and then each Gaussian outcome given those before it.

    That is Kalman's filter. The formula for the whole is the same number, but as a small difference
    of large ones, and intervals for that would be hundreds of times wider.
    """
    (first, *of_prior), (second, linear, rest) = summands(prior), summands(rows)
    (form,) = linear_forms([rest])
    outcomes = {
        (weight, entry): factor
        for (weight, entry), factor in form.items()
        if entry.op == Op.SQUARE and degree(entry, us) and factor.high < 0
    }
    others = total({key: x for key, x in form.items() if key not in outcomes}) if outcomes else rest
    before = _Gaussian(ex.total([*of_prior, linear, others]), us)
    mean, parts = [ZERO] * len(us), [before.log_integral()]
    covariance = [[ONE if u is v else ZERO for u in us] for v in us]  # of ε
    for (weight, square), factor in outcomes.items():
        (c, b), precision = before.in_noise(square.args[0]), -2 * factor
        error, spread = c + _dot(b, mean), [_dot(row, b) for row in covariance]
        inflation = ONE + weight * precision * _dot(b, spread)
        parts += [-0.5 * weight * Op.SQUARE(error * Op.SQRT(precision / inflation))]
        parts += [-0.5 * ex.make(Op.LOG, inflation)]
        gains = [times(x, weight * precision / inflation) for x in spread]
        mean = [x - times(gain, error) for x, gain in zip(mean, gains)]
        covariance = [
            [x - times(gains[min(i, j)], spread[max(i, j)]) for j, x in enumerate(row)]
            for i, row in enumerate(covariance)
        ]
    after = _Gaussian(ex.total([*of_prior, rest]), us)
    noise = [argument(1 + i) for i in range(len(us))]
    value = ex.switch(ex.switch(first, ONE, second), MINUS_INFINITY, tidied(ex.total(parts)))
    return Integral(value, after.draw(noise), after.log_height - 0.5 * _dot(noise, noise))


def _dot(a: Iterable[Expr], b: Iterable[Expr]) -> Expr:
    return ex.total(list(map(times, a, b)))


def _start(f: Expr, u: Expr, us: Collection[Expr]) -> Expr:
    """Return the first thing that is subtracted from u, such as its prior's mean.

    Any point is exact. But from a far one, intervals for Newton's step would be wide.
    """
    others = (e.args[1] for e in ex.walk([f]) if e.op == Op.SUB and e.args[0] is u)
    return next((x for x in others if not degree(x, us)), ZERO)
