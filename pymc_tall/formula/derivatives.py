"""Derivatives of scalar expressions.

``Derivative`` is forward mode. Applied repeatedly, with shared parts built once, it is Taylor-mode
arithmetic: the third derivatives of a formula cost a small multiple of the formula.
"""

import math
from collections.abc import Collection, Mapping, Sequence

from pymc_tall.formula import expressions as ex
from pymc_tall.formula.expressions import ZERO, Expr, make
from pymc_tall.formula.operations import STEPS, Op


class Derivative:
    """The derivative along one direction, given as a rate of change for each argument."""

    def __init__(self, direction: Mapping[Expr, Expr]) -> None:
        self._known = dict(direction)

    def __call__(self, root: Expr) -> Expr:
        known = self._known
        for expr in ex.walk([root], stop=lambda e: e in known or not e.by_parameter):
            if expr not in known:
                rates = [known.get(arg, ZERO) for arg in expr.args]
                constant = expr.op in STEPS or all(rate is ZERO for rate in rates)
                known[expr] = ZERO if constant else _rule(expr, rates)
        return known[root]


def gradient(f: Expr, arguments: Sequence[Expr]) -> list[Expr]:
    """Return the derivatives of f in all its arguments, by one sweep back: reverse mode."""
    parts: dict[Expr, list[Expr]] = {f: [ex.ONE]}
    for y in reversed(list(ex.walk([f], stop=lambda e: not e.by_parameter))):
        if y in parts and y.args and y.op not in STEPS:
            weight = ex.total(parts.pop(y))
            for k, x in enumerate(y.args):
                if x.by_parameter:
                    slope = _rule(y, [ex.ONE if j == k else ZERO for j in range(len(y.args))])
                    parts.setdefault(x, []).append(weight @ slope)
    return [ex.total(parts.get(x, [])) for x in arguments]


def degree(f: Expr, unknowns: Collection[Expr]) -> float:
    """Bound the degree of f as a polynomial in some parts. It is infinite unless rules prove one."""
    found: dict[Expr, float] = {}
    for e in ex.walk([f], stop=lambda e: e in unknowns or not e.by_parameter):
        own = [found.get(arg, 0) for arg in e.args]
        if e in unknowns:
            found[e] = 1
        elif e.op in (Op.MUL, Op.SQUARE):
            found[e] = own[0] + own[-1]
        elif e.op in (Op.ADD, Op.SUB, Op.NEG) or (e.op == Op.SWITCH and not own[0]):
            found[e] = max(own)
        elif e.op == Op.DIV and not own[1]:
            found[e] = own[0]
        else:
            found[e] = math.inf if any(own) else 0
    return found[f]


def _rule(y: Expr, rates: list[Expr]) -> Expr:
    """Return the rate of change of y, given those of its arguments."""
    if y.op == Op.FOREIGN:
        return ex.total([rate @ _difference(y, k) for k, rate in enumerate(rates)])
    return y.op.rules.derivative(y, *y.args, *rates)  # type: ignore[union-attr, misc]


def _difference(y: Expr, k: int) -> Expr:
    """A central difference in argument k. It shapes proposals only, so its error costs only time."""
    x = y.args[k]
    # Second differences are most accurate near the fourth root of the rounding error.
    step = 3e-4 * make(Op.SQRT, make(Op.SQUARE, x) + 1e-4)
    up, down = (
        make(y.op, *y.args[:k], moved, *y.args[k + 1 :], payload=y.payload)
        for moved in (x + step, x - step)
    )
    return (up - down) / (2 * step)


def rounding(f: Expr, of_arguments: Mapping[Expr, Expr]) -> Expr:
    """Bound the rounding error of f to first order, in units of the machine's precision.

    Each operation y(x) adds its own error to those that it inherits: e_y = |y| + Σ_k |∂y/∂x_k| e_k.
    So a small difference of large numbers has a large error.
    """
    errors = dict(of_arguments)
    for y in ex.walk([f], stop=lambda e: e in errors or not e.by_parameter):
        if y in errors:
            continue
        if y.op in STEPS:
            errors[y] = ZERO
        elif not y.by_parameter:
            errors[y] = make(Op.ABS, y)
        elif y.op == Op.SWITCH:
            errors[y] = ex.switch(y.args[0], errors[y.args[1]], errors[y.args[2]])
        else:
            inherited = (
                _rule(y, [errors[x] if j == k else ZERO for j, x in enumerate(y.args)])
                for k in range(len(y.args))
            )
            own = [y, ex.constant(y.op.rules.error if isinstance(y.op, Op) else 0)]
            errors[y] = ex.total([make(Op.ABS, part) for part in (*own, *inherited)])
    return errors[f]
