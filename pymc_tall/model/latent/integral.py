"""Integrate a formula f over its latent values, and draw them from their conditional.

If f is quadratic in k values u, with its peak at m and the Hessian −LLᵀ, then

    log ∫ exp f du = f(m) − log det L + (k/2) log 2π,     u ~ m + L⁻ᵀε.

Discrete values are summed over their joint states, with such an integral in each.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial, reduce
from itertools import accumulate, product
from typing import Any, NamedTuple

from pymc_tall.formula import expressions as ex
from pymc_tall.formula.derivatives import Derivative, degree
from pymc_tall.formula.expressions import MINUS_INFINITY, ONE, ZERO, Expr
from pymc_tall.formula.operations import Op
from pymc_tall.formula.taylor import argument
from pymc_tall.model.terms.cut import linear_parts

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class Integral(NamedTuple):
    """The draws read a uniform number as argument 0, and standard normal ones after it."""

    value: Expr
    draws: list[Expr]  # of the real values, and then of the discrete ones
    log_density: Expr  # of those draws


def integral(f: Expr, reals: Sequence[Expr], discrete: Mapping[Expr, int]) -> Integral:
    """f must be quadratic in the ``reals``. Each ``discrete`` value has the states 0, 1, 2, …"""
    each = []
    for state in product(*map(range, discrete.values())):
        numbers = list(map(ex.constant, state))
        given = _gaussian(simplified([f], dict(zip(discrete, numbers)))[0], reals)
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


def _gaussian(f: Expr, us: Sequence[Expr]) -> Integral:
    is_impossible, linear, rest = summands(f)
    f, k, along = linear + rest, len(us), [Derivative({u: ONE}) for u in us]
    starts, slopes = [_start(f, u, us) for u in us], [d(f) for d in along]
    bends = [-along[j](slopes[i]) for i in range(k) for j in range(i + 1)]
    derivatives = simplified([*slopes, *bends], dict(zip(us, starts)))
    lower: dict[tuple[int, int], Expr] = {}
    z: list[Expr] = []
    precisions = iter(derivatives[k:])
    for i in range(k):  # Cholesky's method, with z = L⁻¹ × the slopes beside it
        for j in range(i + 1):
            left = _less_products(next(precisions), [(lower[i, p], lower[j, p]) for p in range(j)])
            lower[i, j] = _divide(left, lower[j, j]) if j < i else Op.SQRT(left)
        left = _less_products(derivatives[i], [(lower[i, p], z[p]) for p in range(i)])
        z.append(_divide(left, lower[i, i]))

    def moved(white: list[Expr]) -> list[Expr]:
        """Return the start plus L⁻ᵀ·white. With z, that is Newton's step to the peak."""
        steps: dict[int, Expr] = {}
        for i in reversed(range(k)):
            pairs = [(lower[p, i], step) for p, step in steps.items()]
            steps[i] = _divide(_less_products(white[i], pairs), lower[i, i])
        return [start + steps[i] for i, start in enumerate(starts)]

    # f(start) + z·z/2 is the same number, but as a difference that rounding can make far too high.
    (peak,) = simplified([f], dict(zip(us, moved(z))))
    log_height = ex.total([ex.log(lower[i, i]) - LOG_ROOT_TWO_PI for i in range(k)])
    noise = [argument(1 + i) for i in range(k)]
    return Integral(
        ex.switch(is_impossible, MINUS_INFINITY, tidied(peak - log_height)),
        moved(list(map(ex.add, z, noise))),
        log_height - ex.total([0.5 * Op.SQUARE(x) for x in noise]),
    )


def _start(f: Expr, u: Expr, us: Collection[Expr]) -> Expr:
    """Return the first thing that is subtracted from u, such as its prior's mean.

    Any point is exact. But from a far one, intervals for Newton's step would be wide.
    """
    others = (e.args[1] for e in ex.walk([f]) if e.op == Op.SUB and e.args[0] is u)
    return next((x for x in others if not degree(x, us)), ZERO)


def _less_products(start: Expr, pairs: list[tuple[Expr, Expr]]) -> Expr:
    return start - ex.total([_multiply(*pair) for pair in pairs])


def summands(f: Expr) -> tuple[Expr, Expr, Expr]:
    """Return where f is −inf; and elsewhere, its summands that are linear predictors, and the rest."""
    linear = linear_parts(f)

    @cache
    def parts(e: Expr) -> tuple[Expr, ...]:
        if e is MINUS_INFINITY:
            return ONE, ZERO, ZERO
        if e.op == Op.ADD or (e.op == Op.SUB and parts(e.args[1])[0] is ZERO):
            (first, *a), (second, *b) = map(parts, e.args)
            either = first if second is ZERO else ex.switch(first, ONE, second)
            return either, *map(ex.add if e.op == Op.ADD else ex.subtract, a, b)
        if e.op == Op.SWITCH and (not e.args[0].by_parameter or MINUS_INFINITY in e.args):
            (first, *a), (second, *b) = map(parts, e.args[1:])
            either, *both = map(partial(ex.switch, e.args[0]), [first, *a], [second, *b])
            return either, *(b if first is ONE else a if second is ONE else both)
        return (ZERO, e, ZERO) if e in linear or not e.by_parameter else (ZERO, ZERO, e)

    return parts(f)  # type: ignore[return-value]


def tidied(f: Expr) -> Expr:
    """Gather the linear summands, so that they make one predictor and not one each."""
    is_impossible, linear, rest = summands(f)
    return ex.switch(is_impossible, MINUS_INFINITY, linear + rest)


def _subtract(a: Expr, b: Expr) -> Expr:
    return ZERO if a is b else a.args[1] if a.op == Op.ADD and a.args[0] is b else a - b


def _multiply(a: Expr, b: Expr) -> Expr:
    return ZERO if ZERO in (a, b) else a * b


def _divide(a: Expr, b: Expr) -> Expr:
    return ZERO if a is ZERO else a / b


_REBUILT: dict[Any, Callable[..., Expr]] = {
    Op.ADD: ex.add,
    Op.SUB: _subtract,
    Op.MUL: _multiply,
    Op.CHAIN: _multiply,
    Op.DIV: _divide,
    Op.POW: ex.power,
    Op.LOG: ex.log,
    Op.LOG1P: ex.log1p,
    Op.SWITCH: ex.switch,
    Op.LOGADDEXP: ex.logaddexp,
    **{op: partial(ex.compare, op) for op in (Op.LESS, Op.LESS_EQUAL, Op.EQUAL)},
}


def simplified(roots: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    """Replace some parts, and let all that follows from them simplify."""
    new = dict(replacements)
    for e in ex.walk(roots):
        if e.op == Op.CHAIN or any(arg in new for arg in e.args):
            build = _REBUILT.get(e.op) or partial(ex.make, e.op, payload=e.payload)
            new[e] = build(*(new.get(arg, arg) for arg in e.args))
    return [new.get(root, root) for root in roots]
