"""Follow the row axis from a term down to its data, and write out what one row computes.

Each variable on the way becomes an array of scalar expressions whose row axis has length 1, so NumPy
does the transposing, summing and slicing. Which axis holds the rows is handed down from the term;
it is never guessed from a length. An op that has no rule here is not row-wise.
"""

from collections.abc import Callable, Hashable
from functools import reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.subtensor import Subtensor

from pymc_tall import _compat
from pymc_tall._errors import NotTallError
from pymc_tall.formula import expressions as ex
from pymc_tall.formula.expressions import Expr
from pymc_tall.formula.operations import Op
from pymc_tall.model.checks.refusals import PastLimit
from pymc_tall.model.graph.facts import Graph, ancestors, inputs_read, is_elementwise
from pymc_tall.model.graph.lazy import is_lazy
from pymc_tall.model.rules.elementwise import foreign_rule, native_rule
from pymc_tall.model.rules.sources import Pick, Source

MOST_ENTRIES = 20_000  # of any one variable, in one row
_MOST_OPERANDS = 31  # of a NumPy ufunc, beside its output
_FEW = 64  # row-free arithmetic on this many entries may move into the row formula

# (scalarizer, variable, its row axis, the rows) -> expressions
Rule = Callable[["Scalarizer", Variable, int, Pick], np.ndarray]
RULES: dict[type, Rule] = {}


def rule(*op_types: type) -> Callable[[Rule], Rule]:
    """Declare how the row axis passes through some ops."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


def ties_rows(var: Variable, how: str = "works across rows") -> NotTallError:
    """Return the error for an operation that the row axis cannot pass through."""
    return NotTallError(f"the operation {var.owner.op} {how}")


def elementwise(function: Callable[..., Expr], *arrays: Any) -> np.ndarray:
    """Apply a function of expressions to each entry, with broadcasting."""
    if len(arrays) > _MOST_OPERANDS:
        entries = np.stack(np.broadcast_arrays(*arrays), axis=-1)
        return reduce_axes(lambda args: function(*args), entries, (entries.ndim - 1,))[..., 0]
    with np.errstate(all="ignore"):  # NumPy would report comparisons with a NaN constant
        return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


class Scalarizer:
    """Turns the variables of one term into expressions."""

    def __init__(self, graph: Graph, log_tables: bool = False) -> None:
        """With ``log_tables``, rows look up the logarithms of a table that is an exponential."""
        self.graph, self._log_tables = graph, log_tables
        self.has_log_tables = False
        self.origins: dict[Expr, tuple[Variable, int]] = {}  # where row-free expressions came from
        self.row_free_checks: list[Variable] = []  # conditions that the base must enforce
        self._known: dict[Hashable, np.ndarray] = {}
        self._sources: dict[Hashable, Source] = {}

    def rows(self, var: Variable, axis: int, pick: Pick) -> np.ndarray:
        """Return ``var``, with entry ``pick[i]`` of ``axis`` for row i. Length 1 broadcasts."""
        check_fixed_shape(self.graph, var)
        shape = self.graph.shape(var)
        if shape[axis] == 1:
            return self.row_free(var)
        var = self.graph.twin(var)
        if (var, axis, pick) not in self._known:
            shape = (*shape[:axis], 1, *shape[axis + 1 :])
            _check_width(var, shape)
            self._known[var, axis, pick] = np.broadcast_to(self._follow(var, axis, pick), shape)
        return self._known[var, axis, pick]

    def _follow(self, var: Variable, axis: int, pick: Pick) -> np.ndarray:
        node = var.owner
        if not self.graph.by_parameter(var):
            # Arithmetic on columns is done chunk by chunk, so that it needs no second copy.
            if node and (isinstance(node.op, (DimShuffle, pt.basic.Alloc)) or self._native(var)):
                return RULES[type(node.op)](self, var, axis, pick)
            try:
                return self.source(var, self.graph.value(var, lazy=True), axis, pick)
            except NotTallError:  # Dask cannot do it, but a rule may, row by row
                if not any(op_type in RULES for op_type in type(node.op).__mro__):
                    raise
        if node is None:
            raise NotTallError(f"the free variable {var.name!r} has a value for each row")
        check_fixed_shape(self.graph, *inputs_read(var))
        for op_type in type(node.op).__mro__:
            if op_type in RULES:
                return RULES[op_type](self, var, axis, pick)
        raise ties_rows(var, "is not known to work row by row")

    def source(self, var: Variable, value: np.ndarray, axis: int, pick: Pick) -> np.ndarray:
        """Return expressions that read the rows of ``value``, which was computed from ``var``."""
        shape = (*value.shape[:axis], 1, *value.shape[axis + 1 :])
        value = np.moveaxis(value, axis, 0)
        if is_lazy(value):
            key: Hashable = (value.name, pick)  # type: ignore[attr-defined]
        elif value.strides[0] == 0:  # the same in every row
            return elementwise(ex.constant, value[0]).reshape(shape)
        else:
            key = (value.ctypes.data, value.shape, value.strides, value.dtype, pick)
        if key not in self._sources:
            names = [v.name for v in ancestors([var]) if v.name and self.graph.size(v) > 1]
            array = pick.take(value).reshape(len(pick.positions), -1)
            self._sources[key] = Source(array, names[-1] if names else "")
            self._known[key] = value  # keeps the address in the key from being used again
        return self._sources[key].leaves(shape)

    def row_free(self, var: Variable) -> np.ndarray:
        """Return ``var``, which is the same for every row."""
        var = self.graph.twin(var)
        if var not in self._known:
            check_fixed_shape(self.graph, var)
            _check_width(var, self.graph.shape(var))
            if not self.graph.by_parameter(var):
                self._known[var] = elementwise(ex.constant, np.asarray(self.graph.value(var)))
            else:
                self._known[var] = np.broadcast_to(self._open(var), self.graph.shape(var))
                for position, expr in enumerate(self._known[var].flat):
                    self.origins.setdefault(expr, (var, position))
        return self._known[var]

    def _open(self, var: Variable) -> np.ndarray:
        """Look inside row-free arithmetic, so that the cut can choose σ over log σ and 1/σ."""
        node = var.owner
        if node and isinstance(node.op, DimShuffle):
            return shuffle(self.row_free(node.inputs[0]), node.op.new_order)
        if node and isinstance(node.op, pt.basic.Alloc):
            return self.row_free(node.inputs[0])
        if is_elementwise(node, ps.Second):
            return self.row_free(node.inputs[1])
        if node and isinstance(node.op, Subtensor) and (entry := self._entry(var)):
            return np.array(entry, object)
        if self.graph.size(var) <= _FEW and (function := self._native(var)):
            return elementwise(function, *map(self.row_free, node.inputs))
        return self.coefficients(var)

    def lookup(self, table: Variable, position: Expr) -> Expr:
        """Return the entry of a row-free variable that a row's data names."""
        if is_elementwise(table.owner, ps.Exp):
            self.has_log_tables = True
            if self._log_tables:
                return ex.make(
                    Op.EXP, self.lookup(self.graph.twin(table.owner.inputs[0]), position)
                )
        if table.owner and isinstance(table.owner.op, ViewOp):  # as a transform leaves behind
            return self.lookup(self.graph.twin(table.owner.inputs[0]), position)
        return ex.make(ex.LOOKUP, position, payload=table)

    def _entry(self, var: Variable) -> Expr | None:
        """Return ``b[j]`` as an entry of b, so that any number of them are one piece of φ."""
        graph, (x, *index) = self.graph, var.owner.inputs
        if var.ndim or graph.varies(x) or any(map(graph.by_parameter, index)):
            return None
        place = [int(graph.value(pt.as_tensor(i))) for i in _compat.index_of(var.owner)]
        if not all(-n <= k < n for k, n in zip(place, graph.shape(x))):
            raise IndexError(f"{x} has the shape {graph.shape(x)}, and no entry {place}")
        flat = int(np.ravel_multi_index(place, graph.shape(x), mode="wrap"))
        return ex.make(ex.COEFFICIENT, payload=(graph.twin(x), flat))

    def coefficients(self, var: Variable) -> np.ndarray:
        """Return the entries of a row-free variable as leaves."""
        leaves = [ex.make(ex.COEFFICIENT, payload=(var, k)) for k in range(self.graph.size(var))]
        return np.array(leaves, object).reshape(self.graph.shape(var))

    def _native(self, var: Variable) -> Callable[..., Expr] | None:
        if not is_elementwise(var.owner, ps.ScalarOp):
            return None
        # Narrow integers wrap around, which float64 arithmetic would not reproduce.
        if var.dtype in ("int8", "int16") or var.dtype.startswith("uint"):
            wraps = (ps.Add, ps.Sub, ps.Mul, ps.Neg, ps.Pow, ps.Sqr, ps.Cast)
            if is_elementwise(var.owner, wraps) and not self.graph.by_parameter(var):
                return None
        return native_rule(var.owner.op.scalar_op, var.owner.inputs[0].dtype, var.dtype)


def check_fixed_shape(graph: Graph, *variables: Variable) -> None:
    """Refuse a shape that depends on the parameters: a row formula is written once, for all θ."""
    for var in filter(graph.varies, variables):
        first = next(v for v in ancestors([var]) if graph.varies(v))
        raise ties_rows(first, "has a shape that depends on the parameters (pt.switch keeps one)")


def _check_width(var: Variable, shape: tuple[int, ...]) -> None:
    if (width := np.prod(shape, dtype=object)) > MOST_ENTRIES:
        raise PastLimit(
            f"one row reads {width:,} entries of {var}, and the limit is {MOST_ENTRIES:,}"
        )


def shuffle(array: np.ndarray, new_order: tuple) -> np.ndarray:
    """Do to ``array`` what a DimShuffle does."""
    kept = [axis for axis in new_order if axis != "x"]
    dropped = [axis for axis in range(array.ndim) if axis not in kept]
    shape = [1 if axis == "x" else array.shape[axis] for axis in new_order]
    return array.transpose(kept + dropped).reshape(shape)


def reduce_axes(function: Callable[[list[Expr]], Expr], array: np.ndarray, axes: tuple) -> Any:
    """Combine the entries along ``axes``, which stay, with length 1."""
    shape = [1 if axis in axes else length for axis, length in enumerate(array.shape)]
    rest = [axis for axis in range(array.ndim) if axis not in axes]
    groups = array.transpose(rest + list(axes)).reshape(int(np.prod(shape)), -1)
    return np.array([function(list(group)) for group in groups], object).reshape(shape)


@rule(Elemwise)
def _elemwise(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    node = var.owner
    if is_elementwise(node, ps.Second):
        return s.rows(node.inputs[1], axis, pick)
    function = s._native(var) or foreign_rule(node.op.scalar_op, len(node.inputs))
    if function is None:
        raise ties_rows(var, "cannot be computed row by row")
    return elementwise(function, *(s.rows(i, axis, pick) for i in node.inputs))


@rule(DimShuffle)
def _dimshuffle(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    order = var.owner.op.new_order
    return shuffle(s.rows(var.owner.inputs[0], order[axis], pick), order)


@rule(pt.basic.Alloc)
def _alloc(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    return broadcast_input(s, var.owner.inputs[0], var.ndim, axis, pick)


def broadcast_input(s: Scalarizer, var: Variable, ndim: int, axis: int, pick: Pick) -> np.ndarray:
    """Return an input that is broadcast to ``ndim`` axes, of which ``axis`` holds the rows."""
    own_axis = axis - (ndim - var.ndim)
    return s.row_free(var) if own_axis < 0 else s.rows(var, own_axis, pick)


@rule(OpFromGraph)
def _wrapped_graph(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    return s.rows(s.graph.inlined(var), axis, pick)


@rule(CheckAndRaise)
def _check(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    """PyMC tests all rows at once and gives −inf; so does a test of each row by itself."""
    graph, length = s.graph, s.graph.shape(var)[axis]
    valid = ex.ONE
    for condition in (part for c in var.owner.inputs[1:] for part in conjuncts(c)):
        shape = graph.shape(condition)
        if length not in shape:
            s.row_free_checks.append(condition)
        elif not _is_identity(graph, condition):
            own_axis = axis if shape[axis : axis + 1] == (length,) else shape.index(length)
            try:  # any axis of this length will do, since every entry is tested in some row
                holds = reduce(ex.multiply, s.rows(condition, own_axis, pick).flat)
            except NotTallError:
                holds = None
            if holds is ex.ONE or (holds is not None and pick == Pick.of(range(length))):
                valid = valid * holds
            else:  # rows that are left out would go untested
                s.row_free_checks.append(condition)
    value = s.rows(var.owner.inputs[0], axis, pick)
    return elementwise(lambda v: ex.switch(valid, v, ex.MINUS_INFINITY), value)


def conjuncts(condition: Variable) -> list[Variable]:
    """Return arrays whose entries are all true just when those of ``condition`` are."""
    node = condition.owner
    wrappers = (pt.basic.ScalarFromTensor, pt.basic.MakeVector, pt.math.All, DimShuffle)
    if node and (isinstance(node.op, wrappers) or is_elementwise(node, ps.AND)):
        return [part for i in node.inputs for part in conjuncts(i)]
    return [condition]


def _is_identity(graph: Graph, condition: Variable) -> bool:
    """Whether a check is ``isclose(a, b)`` with a = b for all parameters, as in Σp = 1.

    Interval arithmetic could never confirm it. An equality of smooth functions that holds at a
    random point holds everywhere.
    """
    gaps = [
        v
        for v in ancestors([condition])
        if is_elementwise(v.owner, ps.Abs)
        and is_elementwise(v.owner.inputs[0].owner, ps.Sub)
        and graph.by_parameter(v)
    ]
    if not gaps or not is_elementwise(condition.owner, ps.OR):
        return False
    rng, graph = np.random.default_rng(0), graph.in_memory()
    point = {v: (a + rng.normal(0, 0.1, a.shape)).astype(a.dtype) for v, a in graph.point.items()}
    gap = graph.value(gaps[-1], point)
    return not np.any(gap > 1e-6)  # PyMC's formulas have some float32 constants
