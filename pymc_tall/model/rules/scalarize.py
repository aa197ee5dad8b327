"""Follow the row axis from a term down to its data, and write out what one row computes.

Each variable on the way becomes an array of scalar expressions whose row axis has length 1, so NumPy
does the transposing, summing and slicing. Which axis holds the rows is handed down from the term;
it is never guessed from a length. An op that has no rule is not row-wise.
"""

from collections.abc import Callable, Hashable
from functools import partial, reduce

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.subtensor import Subtensor

from pymc_tall import _compat
from pymc_tall._errors import NotTallError
from pymc_tall.formula import expressions as ex
from pymc_tall.formula.expressions import Expr
from pymc_tall.formula.operations import Op
from pymc_tall.model.checks.refusals import PastLimit
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.lazy import is_lazy
from pymc_tall.model.graph.traversal import ancestors, inputs_read, is_elementwise, is_product
from pymc_tall.model.rules.arithmetic import ACROSS, arithmetic_rule, elementwise, native, ties_rows
from pymc_tall.model.rules.sources import Pick, Source
from pymc_tall.model.rules.summands import longest_axis

MOST_ENTRIES = 20_000  # of any one variable, in one row: each is a Python object, built one by one
_FEW = 64  # row-free arithmetic is opened up to this size; on tables it would swell the formula
_TABLE = 2  # times the parameters: a transform may add an entry, or two tables be joined
_GLANCE = 4096  # entries of a column, which tell it from nearly all others without a pass
_NEARBY = 0.1  # an sd that leaves a special initial point, yet overflows nothing
_ROUNDING = 1e-6  # PyMC's formulas have some float32 constants

# (scalarizer, variable, its row axis, the rows) -> expressions
Rule = Callable[["Scalarizer", Variable, int, Pick], np.ndarray]
RULES: dict[type, Rule] = {}


def rule(*op_types: type) -> Callable[[Rule], Rule]:
    """Declare how the row axis passes through some ops."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


class Scalarizer:
    """Turns the variables of one term into expressions."""

    def __init__(
        self, graph: Graph, latent: bool = False, log_tables: bool = False, regroup: bool = False
    ) -> None:
        """With ``latent``, a variable with an entry for each row is a table of effects.

        With ``log_tables``, rows look up the logarithms of a table that is an exponential. With
        ``regroup``, rows that read the total of one block raise ``Shared``.
        """
        self.graph, self._latent, self._log_tables = graph, latent, log_tables
        self.has_log_tables, self.may_regroup, self.may_gather = False, regroup, True
        self.members: set[Pick] = set()  # of the blocks whose totals are read
        self.origins: dict[Expr, tuple[Variable, int]] = {}  # where row-free expressions came from
        self.row_checks: list[Expr] = []  # conditions without which a row is impossible
        self.row_free_checks: list[Variable] = []  # conditions that the base must enforce
        self.tested: list[tuple[Variable, int, Pick]] = []  # the entries in ``row_checks``
        self.unrolled: dict[Apply, list[Variable]] = {}  # the outputs of scans
        self._known: dict[Hashable, np.ndarray] = {}
        self._sources: dict[Hashable, Source] = {}
        self._whole_columns: dict[bytes, list[Expr]] = {}  # by some of their entries

    def rows(self, var: Variable, axis: int, pick: Pick) -> np.ndarray:
        """Return ``var``, with entry ``pick[i]`` of ``axis`` for row i.

        Length 1 broadcasts, and so does a negative ``axis``: one that ``var`` lacks.
        """
        check_fixed_shape(self.graph, var)
        shape = self.graph.shape(var)
        if axis < 0 or shape[axis] == 1:
            return self.row_free(var)
        var = self.graph.canonical(var)
        if (var, axis, pick) not in self._known:
            shape = (*shape[:axis], 1, *shape[axis + 1 :])
            _check_width(var, shape)
            try:
                entries = self._follow(var, axis, pick)
            except NotTallError:
                if not (self._latent and self._is_table(var)):
                    raise
                entries = self._look_up(var, axis, pick)
            self._known[var, axis, pick] = np.broadcast_to(entries, shape)
        return self._known[var, axis, pick]

    def _is_table(self, var: Variable) -> bool:
        """Say whether all parts of ``var`` are about as small as θ, so the base can compute it."""
        graph = self.graph
        parts = (v for v in ancestors([var]) if hasattr(v.type, "shape"))
        is_small = all(graph.size(v) <= _TABLE * graph.n_parameters for v in parts)
        return is_small and graph.by_parameter(var) and not graph.is_remote(var)

    def _look_up(self, var: Variable, axis: int, pick: Pick) -> np.ndarray:
        """Let each row look up its entries of a table: they are effects with one row."""
        shape = self.graph.shape(var)
        position = self.source(pt.constant(0), np.arange(shape[axis]), 0, pick).item()
        firsts = np.arange(self.graph.size(var)).reshape(shape).take([0], axis).astype(object)
        return elementwise(
            partial(self.lookup, var), firsts + position * float(np.prod(shape[axis + 1 :]))
        )

    def _follow(self, var: Variable, axis: int, pick: Pick) -> np.ndarray:
        graph, node = self.graph, var.owner
        # Arithmetic on columns is done chunk by chunk, so that it needs no second copy.
        if not graph.by_parameter(var) and not _only_spreads(var) and not native(graph, var):
            try:
                return self.source(var, graph.value(var, lazy=True), axis, pick)
            except NotTallError:  # Dask cannot do it, but a rule may, row by row
                if not _rule_for(var):
                    raise
        elif node is None:
            raise NotTallError(f"the free variable {var.name!r} has a value for each row")
        check_fixed_shape(graph, *inputs_read(var))
        if follow := _rule_for(var):
            return follow(self, var, axis, pick)
        raise ties_rows(var, "is not known to work row by row")

    def source(self, var: Variable, value: np.ndarray, axis: int, pick: Pick) -> np.ndarray:
        """Return expressions that read the rows of ``value``, which was computed from ``var``."""
        shape = (*value.shape[:axis], 1, *value.shape[axis + 1 :])
        value = np.moveaxis(value, axis, 0)
        if is_lazy(value):
            key: Hashable = (value.name, pick)  # type: ignore[attr-defined]
        elif value.strides[0] == 0 or (self._may_repeat(var, value) and (value == value[0]).all()):
            return elementwise(ex.constant, value[0]).reshape(shape)
        else:
            key = (value.ctypes.data, value.shape, value.strides, value.dtype, pick)
        if key not in self._sources:
            names = [v.name for v in ancestors([var]) if v.name and self.graph.size(v) > 1]
            array = pick.take(value).reshape(len(pick.positions), -1)
            self._sources[key] = Source(array, names[-1] if names else "")
            self._known[key] = value  # keeps the address in the key from being used again
        leaves = self._sources[key].leaves(shape)
        is_whole = value.dtype.kind in "iub" and not is_lazy(value)
        return elementwise(self._first_equal, leaves) if is_whole else leaves

    def _first_equal(self, leaf: Expr) -> Expr:
        """Equal indexes must be one column. Or one effect, looked up twice, would be two predictors."""

        def column(leaf: Expr) -> np.ndarray:
            return leaf.payload[0].array[:, leaf.payload[1]]

        own = column(leaf)
        alike = self._whole_columns.setdefault(own[:: 1 + len(own) // _GLANCE].tobytes(), [])
        for other in alike:
            if other is leaf or np.array_equal(column(other), own):
                return other
        alike.append(leaf)
        return leaf

    def _may_repeat(self, var: Variable, value: np.ndarray) -> bool:
        """Say whether it is a check, or is made of single numbers, as a limit of truncation is."""
        if value.dtype == bool or not var.owner:
            return value.dtype == bool
        return not any(x.ndim and self.graph.size(x) > 1 for x in self.graph.data_behind(var))

    def row_free(self, var: Variable) -> np.ndarray:
        """Return ``var``, which is the same for every row."""
        var = self.graph.canonical(var)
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
        graph, node = self.graph, var.owner
        if node and isinstance(node.op, Subtensor) and (entry := self._entry(var)):
            return np.array(entry, object)
        is_small = graph.size(var) <= _FEW and native(graph, var)
        is_cheap = is_small or _only_spreads(var) or is_elementwise(node, ps.Second)
        if is_cheap and (compute := arithmetic_rule(var)):
            return compute(graph, var, lambda x, _: self.row_free(x))
        leaves = [ex.make(ex.COEFFICIENT, payload=(var, k)) for k in range(graph.size(var))]
        return np.array(leaves, object).reshape(graph.shape(var))

    def lookup(self, table: Variable, position: Expr) -> Expr:
        """Return the entry of a row-free variable that a row's data names."""
        node = table.owner
        is_exponential = is_elementwise(node, ps.Exp)
        self.has_log_tables |= is_exponential
        is_view = node and isinstance(node.op, ViewOp)  # as a transform leaves behind
        if is_view or (is_exponential and self._log_tables):
            inner = self.lookup(self.graph.canonical(node.inputs[0]), position)
            return inner if is_view else ex.make(Op.EXP, inner)
        return ex.make(ex.LOOKUP, position, payload=table)

    def runs_over_rows(self, var: Variable, axis: int) -> bool:
        """Say whether an axis is too long, or too costly, to be that of a table of coefficients."""
        graph, length = self.graph, self.graph.shape(var)[axis]
        most = _TABLE * graph.n_parameters
        return length > graph.n_parameters or (length >= _FEW and longest_axis(graph, var) > most)

    def is_wasted(self, table: Variable, taken: Variable) -> bool:
        """Say whether a table is far larger than θ, and than what the rows take from it."""
        graph = self.graph
        return graph.size(table) >= max(graph.size(taken), _TABLE * graph.n_parameters + 1, _FEW)

    def _entry(self, var: Variable) -> Expr | None:
        """Return ``b[j]`` as an entry of b, so that any number of them are one piece of φ."""
        graph, (x, *index) = self.graph, var.owner.inputs
        if var.ndim or graph.varies(x) or any(map(graph.by_parameter, index)):
            return None
        place = [int(graph.value(pt.as_tensor(i))) for i in _compat.index_of(var.owner)]
        if not all(-n <= k < n for k, n in zip(place, graph.shape(x))):
            raise IndexError(f"{x} has the shape {graph.shape(x)}, and no entry {place}")
        flat = int(np.ravel_multi_index(place, graph.shape(x), mode="wrap"))
        return ex.make(ex.COEFFICIENT, payload=(graph.canonical(x), flat))


def _only_spreads(var: Variable) -> bool:
    """Say whether ``var`` only transposes or broadcasts its input."""
    return var.owner is not None and isinstance(var.owner.op, (DimShuffle, pt.basic.Alloc))


def _rule_for(var: Variable) -> Rule | None:
    """Return the op's entry in ``RULES``, or else its arithmetic, with the row axis handed down."""
    for op_type in type(var.owner.op).__mro__:
        if op_type in RULES and not is_product(var):  # which may be a Blockwise, as solves are
            return RULES[op_type]
    if (compute := arithmetic_rule(var)) is None:
        return None

    def follow(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
        def read(x: Variable, moved: dict) -> np.ndarray:
            if (x_axis := moved.get(axis, axis - (var.ndim - x.ndim))) is ACROSS:
                raise ties_rows(var)
            return s.rows(x, x_axis, pick)

        return compute(s.graph, var, read)

    return follow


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


@rule(CheckAndRaise)
def _check(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    """PyMC tests all rows at once, and one that fails makes them all −inf.

    So the test is for the row as a whole, even where a mixture or a mask would hide its own −inf.
    """
    graph, length = s.graph, s.graph.shape(var)[axis]
    for condition in (part for c in var.owner.inputs[1:] for part in conjuncts(c)):
        shape = graph.shape(condition)
        if length not in shape:
            s.row_free_checks.append(condition)
        elif not _is_identity(graph, condition):
            tested_axis = axis if shape[axis : axis + 1] == (length,) else shape.index(length)
            try:  # any axis of this length will do, since every entry is tested in some row
                holds = reduce(ex.multiply, s.rows(condition, tested_axis, pick).flat)
            except NotTallError:
                holds = None
            if holds is None:
                s.row_free_checks.append(condition)
            elif holds is not ex.ONE:
                s.row_checks.append(holds)
                s.tested.append((graph.canonical(condition), tested_axis, pick))
    return s.rows(var.owner.inputs[0], axis, pick)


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
    graph = graph.in_memory()
    gap = graph.value(gaps[-1], graph.random_point(_NEARBY, np.random.default_rng(0)))
    return not np.any(gap > _ROUNDING)
