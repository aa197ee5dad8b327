"""Lay out the cut expressions: coefficients in the vector φ, and data in columns."""

from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_tall.formula import expressions as ex
from pymc_tall.formula.assemble import assemble
from pymc_tall.formula.expressions import Expr
from pymc_tall.formula.operations import Op
from pymc_tall.formula.taylor import Formula, argument
from pymc_tall.kernels.predictors import Design
from pymc_tall.model.checks.refusals import PastLimit
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.lazy import is_lazy
from pymc_tall.model.rules.sources import Source
from pymc_tall.model.terms.cut import OFFSET, Slot, fewest_predictors, linear_form
from pymc_tall.model.terms.matrix import find_matrices
from pymc_tall.model.terms.term import Term
from pymc_tall.rows.memory import MemoryRows
from pymc_tall.rows.source import Rows

MOST_PREDICTORS = 64  # a row's second derivatives grow with the square of their number
MOST_DENSE_COEFFICIENTS = 1000  # their Hessian costs each row the square of their number
_WHOLE = -1  # in place of a position: a table, whose entries must be together
_CHUNK_ENTRIES = 2**18  # a chunk's columns should stay in the cache
# Enough to hide Python's overhead, and few enough to divide among threads. They are no powers of two,
# since the entries of a row would then all compete for one set of the cache.
_CHUNK_ROWS = 2040, 32760


def _in_pytensor(op: Op | str) -> Callable:
    if op == Op.LOG_ERFC:
        return lambda x: pt.log(pt.erfc(x))
    return getattr(pt, Op(op).rules.tensor)  # type: ignore[arg-type]


class Coefficients:
    """The vector φ, which grows as the terms ask for coefficients."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.origins: dict[Expr, tuple[Variable, int]] = {}
        self._entries: dict[tuple[Variable, int], int] = {}  # (variable, flat position) → place
        self._size = 0
        self._scalars: dict[Expr, Variable] = {}

    def place(self, slot: Slot) -> int:
        """Return where in φ the slot's coefficient is, or where its table starts."""
        if slot.table is None:
            return self._placed(self._folded(slot.factor), 1)
        table = slot.table
        if slot.factor is not ex.ONE:
            table = self._graph.canonical(table * self.scalar(slot.factor))
        return self._placed((pt.as_tensor(table), _WHOLE), self._graph.size(table))

    def reserve(self, slots: Sequence[Slot]) -> None:
        """Place the entries of each variable together, since each run of them is compiled apart."""
        runs: dict[Variable, list[int]] = {}
        for var, position in (self._folded(s.factor) for s in slots if s.table is None):
            runs.setdefault(var, []).append(position)
        for var, positions in runs.items():
            for position in positions:
                self._placed((var, position), 1)

    def _placed(self, key: tuple[Variable, int], count: int) -> int:
        if key not in self._entries:
            self._entries[key], self._size = self._size, self._size + count
        return self._entries[key]

    def _folded(self, expr: Expr) -> tuple[Variable, int]:
        """Find an expression as an entry of a variable. Entries of β × τ share one product."""
        if expr.op == ex.COEFFICIENT:
            return expr.payload
        if expr in self.origins:
            return self.origins[expr]
        if expr.op in (Op.MUL, Op.DIV) and expr.args[0].by_parameter:
            var, position = self._folded(expr.args[0])
            product = _in_pytensor(expr.op)(var, self.scalar(expr.args[1]))
            return self._graph.canonical(product), position
        return self.scalar(expr), 0

    def scalar(self, expr: Expr) -> Variable:
        """Return a row-free expression as a PyTensor variable."""
        if expr not in self._scalars:
            if expr.op == Op.CONSTANT:
                scalar = pt.constant(np.float64(expr.payload))
            elif expr.op == ex.COEFFICIENT or expr in self.origins:
                var, position = self._folded(expr)
                scalar = var[tuple(map(int, np.unravel_index(position, self._graph.shape(var))))]
            else:
                args = list(map(self.scalar, expr.args))
                if expr.op == Op.POLYGAMMA:  # PyTensor wants its order as an integer
                    args[0] = args[0].astype("int64")
                scalar = _in_pytensor(expr.op)(*args)
            self._scalars[expr] = scalar.astype("float64")
        return self._scalars[expr]

    def pieces(self) -> list[Variable]:
        """Return the vectors that make up φ."""
        pieces = []
        for (var, is_table), entries in groupby(self._entries, lambda e: (e[0], e[1] == _WHOLE)):
            positions = [k for _, k in entries]
            whole = is_table or positions == list(range(self._graph.size(var)))
            flat = var.astype("float64").ravel()
            pieces.append(flat if whole else flat[np.array(positions)])
        return pieces


def cut_term(root: Expr, most: int) -> list[Expr]:
    """Return the predictors of a row's expression, or refuse if they are too many."""
    found = fewest_predictors(root)
    if len(found) > most:
        raise PastLimit(
            f"a row has {len(found)} predictors (numbers that enter its log-likelihood "
            f"non-linearly), and the limit is {MOST_PREDICTORS}"
        )
    return found


def _rows(sources: Sequence[Source], n: int, chunk_size: int) -> Rows:
    arrays = [source.array for source in sources]
    if not any(map(is_lazy, arrays)):
        return MemoryRows(arrays, n, chunk_size)
    from pymc_tall.rows.remote import DaskRows  # Dask is optional

    return DaskRows(arrays, n, chunk_size, [source.name for source in sources])


def lay_out(name: str, n: int, root: Expr, cut: Sequence[Expr], phi: Coefficients) -> Term:
    """Build the term whose rows each compute ``root`` from the predictors ``cut``."""
    forms = [linear_form(predictor) for predictor in cut]
    offsets = [form.pop(OFFSET, ex.ZERO) for form in forms]
    f = ex.substitute([root], {p: argument(j) + offsets[j] for j, p in enumerate(cut)})[0]
    slots = [(j, slot, m) for j, form in enumerate(forms) for slot, m in form.items()]
    phi.reserve([slot for _, slot, _ in slots])
    dense = [(j, m, phi.place(s)) for j, s, m in slots if s.position is None]
    indexed = [(j, m, s.position + phi.place(s)) for j, s, m in slots if s.position is not None]
    if (n_dense := len({place for _, _, place in dense})) > MOST_DENSE_COEFFICIENTS:
        raise PastLimit(
            f"it has {n_dense:,} coefficients that every row reads, and the limit is "
            f"{MOST_DENSE_COEFFICIENTS:,} (dummy columns can be written as an index, a[group])"
        )

    # All that depends on the data alone is a column: the first ones are read, the rest derived.
    parts = ex.walk([f], stop=lambda e: not e.by_parameter)
    in_formula = [e for e in parts if e.by_row and not e.by_parameter]
    wanted = list(dict.fromkeys(in_formula + [m for _, m, _ in dense + indexed]))
    indices = [index for _, _, index in indexed]
    read: dict[Source, list[int]] = {}
    for leaf in ex.walk(wanted + indices):
        if leaf.op == ex.DATA:
            read.setdefault(leaf.payload[0], []).append(leaf.payload[1])
    leaves = [ex.make(ex.DATA, payload=(s, k)) for s, ks in read.items() for k in sorted(ks)]
    derived = [e for e in wanted if e.op != ex.DATA]
    column = {e: k for k, e in enumerate(leaves + derived)}

    def reading(expressions: list[Expr]) -> dict[Expr, Expr]:
        return {e: ex.make(Op.COLUMN, payload=column[e]) for e in expressions}

    def table(rows: list[tuple], width: int) -> np.ndarray:
        return np.array(rows, np.int64).reshape(-1, width)

    chunk_size = int(np.clip(_CHUNK_ENTRIES // (len(column) + len(cut) ** 2), *_CHUNK_ROWS))
    design = Design(
        len(cut),
        table([(j, column[multiplier], place) for j, multiplier, place in dense], 3),
        table([(j, column[multiplier]) for j, multiplier, _ in indexed], 2),
    )
    whole = [len(ks) == source.array.shape[1] for source, ks in read.items()]
    needed = [column[e] for e in ex.walk(in_formula + derived + indices) if e.op == ex.DATA]
    return Term(
        name=name,
        rows=_rows(list(read), n, chunk_size),
        source_names=[source.name for source in read],
        source_columns=[slice(None) if w else sorted(ks) for w, ks in zip(whole, read.values())],
        n_read=len(leaves),
        derive=assemble(ex.substitute(derived + indices, reading(leaves))),
        design=design,
        matrices=find_matrices(design, [len(ks) for ks in read.values()], whole, needed),
        formula=Formula(ex.substitute([f], reading(in_formula))[0], len(cut)),
    )
