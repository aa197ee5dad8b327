"""Cut a row's expression in two: predictors, linear in the coefficients, and the formula above."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from pymc_tall.formula import expressions as ex
from pymc_tall.formula.expressions import ONE, ZERO, Expr
from pymc_tall.formula.operations import Op


class Slot(NamedTuple):
    """A coefficient of one row: the row-free ``factor``, times ``table[position]`` if there is one."""

    factor: Expr
    table: Variable | None = None
    position: Expr | None = None


# A sum of multiplier × slot. Multipliers are data. The constant part is the multiplier of Slot(ONE).
LinearForm = dict[Slot, Expr]
OFFSET = Slot(ONE)


def fewest_predictors(root: Expr) -> list[Expr]:
    """Return the fewest linear parts of ``root`` through which it reads the parameters.

    That is a minimum vertex cut between the coefficients and the non-linear operations. Of equal
    cuts, the one nearest the coefficients is taken: μ and σ rather than (y − μ)/σ and σ.
    """
    order = [e for e in ex.walk([root], stop=lambda e: not e.by_parameter) if e.by_parameter]
    linear = linear_parts(root)  # expression k enters at vertex 2k and leaves at 2k + 1
    source, sink, unlimited = 2 * len(linear), 2 * len(linear) + 1, len(linear) + 1
    edges = {(2 * k, 2 * k + 1): 1 for k in linear.values()}
    if root in linear:
        edges[2 * linear[root] + 1, sink] = unlimited
    for expr in order:
        if expr.op in (ex.COEFFICIENT, ex.LOOKUP):
            edges[source, 2 * linear[expr]] = unlimited
        for arg in expr.args:
            if arg in linear:
                edges[2 * linear[arg] + 1, 2 * linear[expr] if expr in linear else sink] = unlimited
    if not edges:
        return []
    ends = np.array(list(edges), np.int32).T
    capacity = csr_array((np.array(list(edges.values()), np.int32), ends), shape=(sink + 1,) * 2)
    spare = capacity - maximum_flow(capacity, source, sink).flow
    spare.eliminate_zeros()
    reached = set(breadth_first_order(spare, source, return_predecessors=False))
    return [e for e, k in linear.items() if 2 * k in reached and 2 * k + 1 not in reached]


def linear_parts(root: Expr) -> dict[Expr, int]:
    """Number the parts of ``root`` that could be predictors."""
    linear: dict[Expr, int] = {}
    for expr in ex.walk([root], stop=lambda e: not e.by_parameter):
        if expr.by_parameter and _is_linear(expr, linear):
            linear[expr] = len(linear)
    return linear


def _is_linear(expr: Expr, linear: dict[Expr, int]) -> bool:
    if not expr.by_row or expr.op == ex.LOOKUP:
        return True
    return all(arg in linear for arg in expr.args if arg.by_parameter) and is_linear_step(expr)


def is_linear_step(expr: Expr) -> bool:
    """Say whether the operation keeps linear arguments linear."""
    if expr.op == Op.MUL:
        return any(map(is_factor, expr.args))
    if expr.op == Op.DIV:
        return is_factor(expr.args[1])
    if expr.op == Op.SWITCH:  # an infinite branch would leave nothing to expand around
        return not expr.args[0].by_parameter and ex.MINUS_INFINITY not in expr.args
    return expr.op in (Op.ADD, Op.SUB, Op.NEG)


def is_factor(expr: Expr) -> bool:
    """Whether it can join the multipliers (data) or the coefficients (row-free)."""
    return not (expr.by_row and expr.by_parameter)


def linear_form(root: Expr) -> LinearForm:
    """Write a predictor as a sum of slots. Row-free factors are folded into the coefficients."""
    forms: dict[Expr, LinearForm] = {}
    for expr in ex.walk([root], stop=lambda e: is_factor(e) or e.op == ex.LOOKUP):
        if not expr.by_parameter:
            forms[expr] = {OFFSET: expr}
        elif not expr.by_row:
            forms[expr] = {Slot(expr): ONE}
        elif expr.op == ex.LOOKUP:
            forms[expr] = {Slot(ONE, expr.payload, expr.args[0]): ONE}
        elif expr.op == Op.NEG:
            forms[expr] = {slot: -multiplier for slot, multiplier in forms[expr.args[0]].items()}
        elif expr.op in (Op.MUL, Op.DIV):
            a, b = expr.args if is_factor(expr.args[1]) else expr.args[::-1]
            forms[expr] = _scale(
                forms[a], b, ex.multiply if expr.op == Op.MUL else Expr.__truediv__
            )
        else:
            first, second = (forms[arg] for arg in expr.args[-2:])
            forms[expr] = {
                slot: _combine(expr, first.get(slot, ZERO), second.get(slot, ZERO))
                for slot in first | second
            }
    return {slot: multiplier for slot, multiplier in forms[root].items() if multiplier is not ZERO}


def _scale(form: LinearForm, by: Expr, operation: Callable[[Expr, Expr], Expr]) -> LinearForm:
    if not by.by_parameter:
        return {slot: operation(multiplier, by) for slot, multiplier in form.items()}
    scaled: LinearForm = {}
    for slot, multiplier in form.items():
        folded = slot._replace(factor=operation(slot.factor, by))
        scaled[folded] = scaled.get(folded, ZERO) + multiplier
    return scaled


def _combine(expr: Expr, a: Expr, b: Expr) -> Expr:
    if expr.op == Op.SWITCH:
        return ex.switch(expr.args[0], a, b)
    return a + b if expr.op == Op.ADD else a - b
