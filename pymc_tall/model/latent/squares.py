"""Replace the many rows of each small group by as few as it has latent values.

A group's rows add up to w ‖Dψ‖², where D is data, and ψ is linear in the latent values u. Put the q
columns first whose ψ reads u, and let D = QR. The norm is then that of Rψ, and only the first q rows
of R read u. The others, of all groups together, are one small matrix in the base.
"""

from collections.abc import Collection

import numpy as np
from pytensor.graph.basic import Variable

from pymc_tall.formula import expressions as ex
from pymc_tall.formula.derivatives import degree
from pymc_tall.formula.expressions import ONE, ZERO, Expr
from pymc_tall.formula.operations import Op
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.latent.algebra import summands
from pymc_tall.model.latent.conditional import of_data
from pymc_tall.model.latent.slots import as_vector, linear_forms, total
from pymc_tall.model.rules.sources import Source

_HELD = 2**21  # entries of D at a time
_SHORT_TABLE = 200  # entries, each of which gets a column of D


def compressed(graph: Graph, f: Expr, us: Collection[Expr], n: int) -> tuple[Expr, list[Variable]]:
    """Return a shorter formula for the n groups, and what it leaves to the base."""
    is_impossible, linear, rest = summands(f)
    (form,), alike, for_base = linear_forms([rest]), {}, []  # type: ignore[var-annotated]
    squares = [key for key in form if key[1].op == Op.SQUARE]
    for key, inside in zip(squares, linear_forms([entry.args[0] for _, entry in squares])):
        row: dict[Expr, Expr] = {}  # of D, by the part of ψ that each entry multiplies
        for (data, entry), factor in inside.items():
            for mask, own in _spelled_out(graph, entry):
                row[factor * own] = row.get(factor * own, ZERO) + data * mask
        alike.setdefault((form[key], frozenset(row)), {})[key] = row
    for (weight, _), rows in alike.items():
        psi: dict[tuple, Expr] = {}  # by its column: an intercept and its effect share one
        for part in next(iter(rows.values())):
            column = tuple(Op.SQRT(data) * row[part] for (data, _), row in rows.items())
            psi[column] = psi.get(column, ZERO) + part
        psi = dict(sorted(psi.items(), key=lambda item: -degree(item[1], us)))
        latent = [x for x in psi.values() if degree(x, us)]
        others = list(psi.values())[len(latent) :]
        if not 0 < len(latent) < len(rows) or any(x.by_row for x in others):
            continue
        tops, lower = _triangular(list(psi), len(latent), n)
        if np.isfinite(lower).all() and np.isfinite(tops).all():  # or else a bad row will be named
            form = {key: x for key, x in form.items() if key not in rows}
            for i, top in enumerate(Source(tops.reshape(n, -1), "").leaves(tops.shape[1:])):
                form[ONE, Op.SQUARE(ex.total((top * list(psi.values()))[i:].tolist()))] = weight
            vector = as_vector([weight, *others])
            for_base.append(vector[0] * ((lower * vector[1:]).sum(axis=1) ** 2).sum())
    return ex.switch(is_impossible, ex.MINUS_INFINITY, linear + total(form)), for_base


def _spelled_out(graph: Graph, entry: Expr) -> list[tuple[Expr, Expr]]:
    """Write the entry that a row looks up in a short table as a sum of masks times entries."""
    if entry.op != ex.LOOKUP or (size := graph.size(entry.payload)) > _SHORT_TABLE:
        return [(ONE, entry)]
    return [
        (
            Op.EQUAL(entry.args[0], ex.constant(k)),
            ex.make(ex.COEFFICIENT, payload=(entry.payload, k)),
        )
        for k in range(size)
    ]


def _triangular(columns: list[tuple], q: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first q rows of each group's R, and one R for all the other rows."""
    entries, m = [x for column in columns for x in column], len(columns)
    tops, lower, step = np.empty((n, q, m)), np.empty((0, m - q)), max(_HELD // len(entries), 1)
    for start in range(0, n, step):
        groups = range(n)[start : start + step]
        d = of_data(entries, groups).reshape(m, -1, len(groups)).T
        basis = np.linalg.qr(d[..., :q])[0]
        tops[start : start + step] = top = basis.swapaxes(1, 2) @ d
        left = (d[..., q:] - basis @ top[..., q:]).reshape(len(groups) * d.shape[1], m - q)
        lower = np.linalg.qr(np.vstack([lower, left]), "r")
    return tops, lower
