"""Forward-mode derivatives of scalar expressions.

Applied repeatedly, with shared parts built once, this is Taylor-mode arithmetic: the third
derivatives of a formula cost a small multiple of the formula.
"""

import math
from collections.abc import Mapping

from pymc_tall.formula import expressions as ex
from pymc_tall.formula.expressions import ONE, ZERO, Expr, chain, make
from pymc_tall.formula.program import Op


class Derivative:
    """The derivative along one direction, given as a rate of change for each argument."""

    def __init__(self, direction: Mapping[Expr, Expr]) -> None:
        self._known = dict(direction)

    def __call__(self, root: Expr) -> Expr:
        known = self._known
        for expr in ex.walk([root], stop=lambda e: e in known or not e.by_parameter):
            if expr not in known:
                rates = [known.get(arg, ZERO) for arg in expr.args]
                constant = expr.op in ex.STEPS or all(rate is ZERO for rate in rates)
                known[expr] = ZERO if constant else _rule(expr, rates)
        return known[root]


def _rule(y: Expr, d: list[Expr]) -> Expr:
    """Return the rate of change of y, given the rates ``d`` of its arguments."""
    a, b = y.args[0], y.args[-1]
    match y.op:
        case Op.ADD:
            return d[0] + d[1]
        case Op.SUB:
            return d[0] - d[1]
        case Op.NEG:
            return -d[0]
        case Op.MUL | Op.CHAIN:
            return chain(d[0], b) + chain(a, d[1])
        case Op.DIV:
            return chain(d[0] - chain(y, d[1]), 1 / b)
        case Op.SWITCH:
            return ex.switch(a, d[1], d[2])
        case Op.POW:
            return chain(d[0], chain(b, ex.power(a, b - 1))) + chain(d[1], chain(y, ex.log(a)))
        case Op.LOGADDEXP:
            share = make(Op.SIGMOID, b - a)
            return chain(make(Op.SUB, ONE, share), d[0]) + chain(share, d[1])
        case Op.FOREIGN:
            return ex.total([chain(rate, _difference(y, k)) for k, rate in enumerate(d)])
    return chain(_slope(y, a), d[0])


def _slope(y: Expr, x: Expr) -> Expr:
    """Return dy/dx for a function of one variable."""
    match y.op:
        case Op.SQUARE:
            return 2 * x
        case Op.EXP:
            return y
        case Op.EXPM1:
            return make(Op.EXP, x)
        case Op.LOG:
            return 1 / x
        case Op.LOG1P:
            return 1 / (1 + x)
        case Op.LOG1MEXP:
            return make(Op.EXP, x) / make(Op.EXPM1, x)
        case Op.SQRT:
            return 0.5 / y
        case Op.SIGMOID:
            return y * make(Op.SUB, ONE, y)  # as written: sigmoid(−x) would cost another exp
        case Op.SOFTPLUS:
            return make(Op.SIGMOID, x)
        case Op.ERFC:
            return -2 / math.sqrt(math.pi) * make(Op.EXP, -make(Op.SQUARE, x))
        case Op.ERFCX:
            return 2 * x * y - 2 / math.sqrt(math.pi)
        case Op.LGAMMA:
            return make(Op.POLYGAMMA, x, payload=0)
        case Op.POLYGAMMA:
            return make(Op.POLYGAMMA, x, payload=y.payload + 1)
        case Op.SIN:
            return make(Op.SIN, x + math.pi / 2)
        case Op.ARCTAN:
            return 1 / (1 + make(Op.SQUARE, x))
    raise NotImplementedError(f"no derivative for {y.op!r}")


def _difference(y: Expr, k: int) -> Expr:
    """A central difference in argument k. It shapes proposals only, so its error costs only time."""
    x = y.args[k]
    step = 3e-4 * make(Op.SQRT, make(Op.SQUARE, x) + 1e-4)
    up, down = (
        make(y.op, *y.args[:k], moved, *y.args[k + 1 :], payload=y.payload)
        for moved in (x + step, x - step)
    )
    return (up - down) / (2 * step)
