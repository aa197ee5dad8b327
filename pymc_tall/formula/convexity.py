"""Prove that an expression is concave, by the rules of composition (Boyd & Vandenberghe 2004, §3.2).

Nothing is evaluated: a function that is concave at any number of points may still have a valley.
The rules are sufficient and not necessary, so "no" only means that there is no proof.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pymc_tall.formula import expressions as ex
from pymc_tall.formula.expressions import Expr
from pymc_tall.formula.operations import Op

_ANY, _POSITIVE, _ZERO = frozenset({-1, 0, 1}), frozenset({1}), frozenset({0})


class Shape(NamedTuple):
    """What is proved of a function of the parameters, for every row."""

    convex: bool = False
    concave: bool = False
    signs: frozenset[int] = _ANY  # that its values can have
    log_concave: bool = False  # and in each row, 0 either everywhere or nowhere
    is_fixed: bool = False  # whether no parameter changes it

    @property
    def is_affine(self) -> bool:
        """Whether it is both convex and concave."""
        return self.convex and self.concave

    @classmethod
    def of_data(cls, values: np.ndarray | float) -> "Shape":
        """Return the shape of numbers that no parameter changes."""
        low, high = np.sign([np.min(values, initial=np.inf), np.max(values, initial=-np.inf)])
        signs = frozenset(s for s in _ANY if not (s < low or s > high))
        return cls.fixed(signs)

    @classmethod
    def fixed(cls, signs: frozenset[int]) -> "Shape":
        """Return the shape of such numbers, given their signs."""
        return cls(True, True, signs, -1 not in signs, True)


AFFINE = Shape(True, True)
_RISING_CONVEX = Op.EXP, Op.EXPM1, Op.SOFTPLUS, Op.LOGADDEXP
_RISING_CONCAVE = Op.LOG, Op.LOG1P, Op.SQRT
_HOLDS = {Op.LESS: {1}, Op.LESS_EQUAL: {0, 1}, Op.EQUAL: {0}}  # at these signs of b − a


def shape_of(root: Expr, leaves: Mapping[Expr, Shape]) -> Shape:
    """Return what follows for ``root`` from the shapes of its leaves."""
    known = dict(leaves)
    for expr in ex.walk([root], stop=known.__contains__):
        if expr not in known:
            shape = _composed(expr, args := [known[arg] for arg in expr.args])
            signs = shape.signs & Shape.of_data(np.array([expr.low, expr.high])).signs
            is_fixed = shape.is_fixed or all(arg.is_fixed for arg in args or [AFFINE])
            is_fixed |= not expr.by_parameter
            known[expr] = Shape.fixed(signs) if is_fixed else shape._replace(signs=signs)
    return known[root]


def either(*shapes: Shape) -> Shape:
    """Return the shape of an array whose entries come from these."""
    convex, concave, signs, log_concave, _ = zip(*shapes)
    return Shape(all(convex), all(concave), frozenset().union(*signs), all(log_concave))


def _composed(expr: Expr, args: list[Shape]) -> Shape:
    op, first = expr.op, (*args, Shape())[0]
    if op in (Op.NEG, Op.ADD, Op.SUB):
        last = args[-1] if op == Op.ADD else _negated(args[-1])
        return last if op == Op.NEG else _sum(first, last)
    if op in (Op.MUL, Op.CHAIN, Op.DIV):
        return _product(expr, *args)
    if op in _HOLDS:
        signs = _sum(args[1], _negated(first)).signs
        # Logps guard against a rate of 0, or a logarithm of −inf. Only data can bring those about.
        is_guard = op == Op.EQUAL and (
            (expr.args[1] is ex.ZERO and first.log_concave)
            or (expr.args[1] is ex.MINUS_INFINITY and first.concave)
        )
        return Shape(signs=frozenset(int(s in _HOLDS[op]) for s in signs), is_fixed=is_guard)
    if op == Op.SWITCH:
        return _switched(expr, *args)
    if op in _RISING_CONVEX:
        return Shape(either(*args).convex, log_concave=op == Op.EXP and first.concave)
    if op in _RISING_CONCAVE:
        return Shape(concave=first.concave or (op == Op.LOG and first.log_concave))
    if op in (Op.LOG1MEXP, Op.LOG_ERFC):  # concave and falling
        return Shape(concave=first.convex)
    if op in (Op.SQUARE, Op.ABS):
        return Shape(convex=first.is_affine)
    return Shape(log_concave=op in (Op.ERFC, Op.SIGMOID) and first.is_affine)


def _negated(a: Shape) -> Shape:
    return Shape(a.concave, a.convex, frozenset(-s for s in a.signs))


def _sum(a: Shape, b: Shape) -> Shape:
    pairs = [(s, t) for s in a.signs for t in b.signs]
    signs = _ANY if any(s * t < 0 for s, t in pairs) else frozenset(s or t for s, t in pairs)
    return Shape(a.convex and b.convex, a.concave and b.concave, signs)


def _product(expr: Expr, a: Shape, b: Shape) -> Shape:
    """A fixed factor keeps a curvature if it is never negative, and turns it if never positive."""
    signs = frozenset(s * t for s in a.signs for t in b.signs)
    if expr.op == Op.DIV and (not b.is_fixed or 0 in b.signs):
        return Shape()
    log_concave = a.log_concave and b.log_concave
    if not (a.is_fixed or b.is_fixed):
        return Shape(signs=signs, log_concave=log_concave)
    factor, x = (a, b) if a.is_fixed else (b, a)
    cases = ([_negated(x), AFFINE, x][s + 1] for s in factor.signs)
    return either(AFFINE, *cases)._replace(signs=signs, log_concave=log_concave)


def _switched(expr: Expr, condition: Shape, yes: Shape, no: Shape) -> Shape:
    test, a, b = expr.args
    if 0 not in condition.signs or condition.signs == _ZERO:
        return no if condition.signs == _ZERO else yes
    if condition.is_fixed:
        return either(yes, no)
    if test.op == Op.LESS and test.args == (b, ex.ZERO) and a is -b:  # that is |b|
        return Shape(convex=no.is_affine, signs=_ZERO | _POSITIVE)
    return Shape(signs=yes.signs | no.signs)
