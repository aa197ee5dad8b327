"""Cut a marginal's formula, and give each predictor one coefficient for each column that it reads.

The Cholesky factor reaches a column by many ways. The usual cut would give each a coefficient.
"""

from collections.abc import Sequence

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_tall.formula import expressions as ex
from pymc_tall.formula.derivatives import degree
from pymc_tall.formula.expressions import ONE, ZERO, Expr
from pymc_tall.formula.operations import Op
from pymc_tall.model.interpreted import interpreted
from pymc_tall.model.latent.conditional import of_data
from pymc_tall.model.terms.cut import is_factor, is_linear_step, linear_parts
from pymc_tall.model.terms.layout import MOST_PREDICTORS, cut_term

# A sum of data × an entry × a row-free factor. The first two are the key. An entry is 1, a lookup in
# a table, or whatever else is not linear.
Form = dict[tuple[Expr, Expr], Expr]


def with_few_slots(roots: Sequence[Expr]) -> list[tuple[Expr, list[Expr]]]:
    """Return each formula with its predictors."""
    cuts = list(map(_cut, roots))
    predictors = [x for cut in cuts for x in cut]
    forms = linear_forms(predictors)
    factors = (x for form in forms for x in form.values())
    computed = list(dict.fromkeys(x for x in factors if x.by_parameter and x.op != ex.COEFFICIENT))
    vector = as_vector(computed)
    entries = {x: ex.make(ex.COEFFICIENT, payload=(vector, k)) for k, x in enumerate(computed)}
    new = {
        predictor: total({key: entries.get(x, x) for key, x in form.items()})
        for predictor, form in zip(predictors, forms)
    }
    return [
        (ex.substitute([root], {x: new[x] for x in cut})[0], list({new[x]: None for x in cut}))
        for root, cut in zip(roots, cuts)
    ]


def _cut(root: Expr) -> list[Expr]:
    """Prefer predictors in which the formula is quadratic to the fewest: its proxy is then exact."""
    linear = linear_parts(root)
    parts = ex.walk([root], stop=lambda e: e in linear or not e.by_parameter)
    outer = [e for e in parts if e in linear]
    is_exact = len(outer) <= MOST_PREDICTORS // 2 and degree(root, set(outer)) <= 2
    return outer if is_exact else cut_term(root, MOST_PREDICTORS)


def as_vector(row_free: Sequence[Expr]) -> Variable:
    """Return some expressions as one variable of the base."""
    if not any(x.by_parameter for x in row_free):
        return pt.constant(of_data(row_free, range(1))[:, 0])
    by_variable: dict[Variable, list[Expr]] = {}
    for leaf in (e for e in ex.walk(row_free) if e.op == ex.COEFFICIENT):
        by_variable.setdefault(leaf.payload[0], []).append(leaf)
    parts = (v.ravel()[[e.payload[1] for e in own]] for v, own in by_variable.items())
    values = pt.concatenate([x.astype("float64") for x in parts])
    return interpreted(row_free, [e for own in by_variable.values() for e in own], values)


def total(form: Form) -> Expr:
    """Return the sum that a form stands for."""
    return ex.total([data * (factor * entry) for (data, entry), factor in form.items()])


def linear_forms(roots: Sequence[Expr]) -> list[Form]:
    """Multiply out all that is linear."""
    forms: dict[Expr, Form] = {}
    for e in ex.walk(roots, stop=_is_leaf):
        forms[e] = _form(e, forms)
    return [forms[root] for root in roots]


def _is_leaf(e: Expr) -> bool:
    return is_factor(e) or not is_linear_step(e)


def _form(e: Expr, forms: dict[Expr, Form]) -> Form:
    if not e.by_row:
        return {(ONE, ONE): e} if e is not ZERO else {}
    if _is_leaf(e):
        return {(ONE, e) if e.by_parameter else (e, ONE): ONE}
    if e.op == Op.NEG:
        return {key: -x for key, x in forms[e.args[0]].items()}
    if e.op in (Op.MUL, Op.DIV):
        scale = ex.multiply if e.op == Op.MUL else ex.divide
        scaled, by = e.args if is_factor(e.args[1]) else e.args[::-1]
        if by.by_row:
            return {(scale(data, by), entry): x for (data, entry), x in forms[scaled].items()}
        return {key: scale(x, by) for key, x in forms[scaled].items()}
    a, b = (forms[arg] for arg in e.args[-2:])
    if e.op == Op.SWITCH:
        a = {(ex.switch(e.args[0], data, ZERO), entry): x for (data, entry), x in a.items()}
        b = {(ex.switch(e.args[0], ZERO, data), entry): x for (data, entry), x in b.items()}
    join = ex.subtract if e.op == Op.SUB else ex.add
    return {key: join(a.get(key, ZERO), b.get(key, ZERO)) for key in a | b}
