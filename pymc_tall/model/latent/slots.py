"""Cut a marginal's formula, and give each predictor one coefficient for each column that it reads.

The Cholesky factor reaches a column by many ways. The usual cut would give each a coefficient.
"""

from collections.abc import Sequence

from pymc_tall.formula import expressions as ex
from pymc_tall.formula.expressions import ONE, ZERO, Expr
from pymc_tall.formula.operations import Op
from pymc_tall.model.terms.cut import is_factor
from pymc_tall.model.terms.layout import MOST_PREDICTORS, cut_term

# A sum of data × an entry of a table, or 1, × a row-free factor. The first two are the key.
_Form = dict[tuple[Expr, Expr], Expr]


def with_few_slots(roots: Sequence[Expr]) -> list[tuple[Expr, list[Expr]]]:
    """Return each formula with its predictors."""
    from pymc_tall.model.latent.interpreted import interpreted  # it loads PyTensor's numba backend

    cuts = [cut_term(root, MOST_PREDICTORS) for root in roots]
    predictors, forms = [x for cut in cuts for x in cut], {}  # type: ignore[var-annotated]
    for e in ex.walk(predictors, stop=lambda e: is_factor(e) or e.op == ex.LOOKUP):
        forms[e] = _form(e, forms)
    factors = (x for predictor in predictors for x in forms[predictor].values())
    computed = list(dict.fromkeys(x for x in factors if x.by_parameter and x.op != ex.COEFFICIENT))
    vector = interpreted(computed) if computed else None
    entries = {x: ex.make(ex.COEFFICIENT, payload=(vector, k)) for k, x in enumerate(computed)}
    new = {
        p: ex.total([data * (entries.get(x, x) * entry) for (data, entry), x in forms[p].items()])
        for p in predictors
    }
    return [
        (
            ex.substitute([root], {p: new[p] for p in cut})[0],
            list(dict.fromkeys(new[p] for p in cut)),
        )
        for root, cut in zip(roots, cuts)
    ]


def _form(e: Expr, forms: dict[Expr, _Form]) -> _Form:
    if not e.by_row:
        return {(ONE, ONE): e} if e is not ZERO else {}
    if not e.by_parameter or e.op == ex.LOOKUP:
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
