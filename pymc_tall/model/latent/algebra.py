"""Simplify a formula once some of its unknowns are given, and sort its summands."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from pymc_tall.formula import expressions as ex
from pymc_tall.formula.expressions import MINUS_INFINITY, ONE, ZERO, Expr
from pymc_tall.formula.operations import Op
from pymc_tall.model.terms.cut import linear_parts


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


_REBUILT: dict[Any, Callable[..., Expr]] = {
    Op.ADD: ex.add,
    Op.SUB: _subtract,
    Op.MUL: ex.times,
    Op.CHAIN: ex.times,
    Op.DIV: ex.over,
    Op.POW: ex.power,
    Op.POW_OF_DATA: ex.power,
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
