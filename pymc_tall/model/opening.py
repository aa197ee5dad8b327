"""Open row-free variables into arrays of scalar expressions in θ, for our own interpreter."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import reduce

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import CAReduce, Elemwise

from pymc_tall import _compat
from pymc_tall._errors import NotTallError
from pymc_tall.formula import expressions as ex
from pymc_tall.formula.assemble import assemble, disassemble
from pymc_tall.formula.derivatives import Derivative
from pymc_tall.formula.operations import Op
from pymc_tall.formula.program import Program
from pymc_tall.formula.taylor import argument
from pymc_tall.model.concavity import LINEAR
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.perform import perform
from pymc_tall.model.graph.traversal import is_elementwise
from pymc_tall.model.interpreted import Interpreted
from pymc_tall.model.rules.arithmetic import arithmetic_rule, elementwise
from pymc_tall.model.rules.elementwise import native_rule

_SAME = pt.basic.ScalarFromTensor, pt.basic.TensorFromScalar
MOST_ENTRIES = 400  # that are worth interpreting: a matrix's factor or product has more operations


class Opener:
    """Opens functions of θ of up to ``limit`` entries. ``starts`` are the value variables' places.

    Without ``checks``, it is as if all of PyMC's checks of parameters passed.
    """

    def __init__(
        self, graph: Graph, starts: Mapping[str, int], limit: float = math.inf, checks: bool = True
    ) -> None:
        self._graph, self._starts, self._limit, self._checks = graph, starts, limit, checks
        self._known: dict[Variable, np.ndarray | NotTallError] = {}

    def __call__(self, var: Variable) -> np.ndarray:
        """Return its entries, or raise ``NotTallError`` with the cause."""
        if var not in self._known:
            try:
                self._known[var] = np.broadcast_to(self._open(var), self._graph.shape(var))
            except NotTallError as cause:
                self._known[var] = cause
        if isinstance(found := self._known[var], NotTallError):
            raise found.with_traceback(None)
        return found

    def if_possible(self, var: Variable) -> list[ex.Expr]:
        """Return its entries in one list, or else none."""
        with suppress(NotTallError):
            return list(self(var).flat)
        return []

    def _open(self, var: Variable) -> np.ndarray:
        graph, node = self._graph, var.owner
        if not hasattr(var.type, "dtype") or hasattr(var.type, "format") or graph.varies(var):
            raise NotTallError(f"{var} is no dense array of a fixed shape")
        limit = self._limit if graph.by_parameter(var) else max(self._limit, MOST_ENTRIES)
        if not 0 < (size := graph.size(var)) <= limit:
            raise NotTallError(f"{var} has {size:,} entries")
        if not graph.by_parameter(var):
            return elementwise(ex.constant, graph.value(var))
        if var in graph.point:
            places = self._starts[var.name] + np.arange(size).reshape(graph.shape(var))
            values = elementwise(argument, places)
            return values if "float" in var.dtype else elementwise(Op.FLOOR, values + 0.5)
        op, x = getattr(node.op, "core_op", node.op), node.inputs[0]
        if isinstance(op, CheckAndRaise) and self._checks:
            holds = reduce(ex.multiply, (e for c in node.inputs[1:] for e in self(c).flat))
            failed = ex.constant(-math.inf if isinstance(op, CheckParameterValue) else math.nan)
            return elementwise(lambda entry: ex.switch(holds, entry, failed), self(x))
        if isinstance(op, (CheckAndRaise, *_SAME)) or hasattr(x.type, "dims"):
            return self(x)
        if isinstance(op, pt.basic.MakeVector):
            return np.stack([self(i) for i in node.inputs])
        if isinstance(op, Interpreted):
            return np.array(disassemble(op.programs[0], [], list(self(x))), object)
        if isinstance(op, _compat.CHOLESKY):
            return _cholesky(self(x)) if op.lower else _cholesky(self(x).mT).mT
        if isinstance(op, _compat.SOLVE_TRIANGULAR) and not op.unit_diagonal:
            b = self(node.inputs[1])
            solved = _solved(self(x), b[..., None] if op.b_ndim == 1 else b, op.lower)
            return solved[..., 0] if op.b_ndim == 1 else solved
        if compute := arithmetic_rule(var):
            return self._arithmetic(var, compute)
        if isinstance(op, _compat.SOLVE) and not graph.by_parameter(x):
            return self._linear(var, node.inputs[1:], True)
        if isinstance(node.op, pt.basic.Join):
            axis, parts = _compat.join_parts(node, graph.value)
            return np.concatenate([self(part) for part in parts], axis)
        if isinstance(op, (*LINEAR, pt.basic.Split)) and not isinstance(op, pt.basic.Join):
            values = node.inputs[: 1 + isinstance(op, _compat.SET_ITEM)]
            return self._linear(var, values, not getattr(op, "set_instead_of_inc", True))
        raise NotTallError(f"there is no interval rule for {node.op}")

    def _arithmetic(self, var: Variable, compute: Callable) -> np.ndarray:
        op, x = var.owner.op, var.owner.inputs[0]
        is_scalar = isinstance(op, (Elemwise, CAReduce)) and not is_elementwise(
            var.owner, ps.Second
        )
        if not is_scalar or native_rule(op.scalar_op, x.dtype, var.dtype):
            entries = compute(self._graph, var, lambda x, _: self(x))
            if all(entry.op != Op.FOREIGN for entry in np.ravel(entries)):
                return entries
        raise NotTallError(f"there is no interval rule for {getattr(op, 'scalar_op', op)}")

    def _linear(self, var: Variable, inputs: Sequence[Variable], adds: bool) -> np.ndarray:
        """See where an operation copies numbered entries. If it ``adds``, give it one at a time."""
        graph, node = self._graph, var.owner
        if any(graph.by_parameter(i) and i not in inputs for i in node.inputs):
            raise NotTallError(f"{node.op} has an index that depends on the parameters")
        if "float" not in var.dtype:
            raise NotTallError(f"{node.op} moves whole numbers that depend on the parameters")
        inputs = list(dict.fromkeys(inputs))
        entries = [entry for i in inputs for entry in self(i).flat]

        def apply(numbers: np.ndarray) -> np.ndarray:
            parts = np.split(numbers, np.cumsum([graph.size(i) for i in inputs]))
            given = {i: x.reshape(graph.shape(i)).astype(var.dtype) for i, x in zip(inputs, parts)}
            values = [given[i] if i in given else graph.value(i) for i in node.inputs]
            return np.asarray(perform(node, var.index, values))

        if not adds:
            return np.array(entries, object)[apply(np.arange(len(entries))).astype(int)]
        result = np.full(graph.shape(var), ex.ZERO, object)
        for entry, unit in zip(entries, np.eye(len(entries))):
            column = apply(unit).ravel() if entry is not ex.ZERO else ()
            for k in np.flatnonzero(column):
                result.flat[k] += entry * float(column[k])
        return result


def _cholesky(a: np.ndarray) -> np.ndarray:
    """Return the lower factor. Where there is none, it has a NaN."""
    lower = np.full(a.shape, ex.ZERO, object)
    for j in range(a.shape[-1]):
        column = a[..., j:, j]
        for k in range(j):
            column = column - lower[..., j:, k] * lower[..., j : j + 1, k]
        lower[..., j:, j] = column / (root := elementwise(Op.SQRT, column[..., :1]))
        lower[..., j : j + 1, j] = root
    return lower


def _solved(a: np.ndarray, b: np.ndarray, is_lower: bool) -> np.ndarray:
    """Return a⁻¹b for a triangular a, by substitution."""
    rows: dict[int, np.ndarray] = {}
    for j in range(a.shape[-1])[:: 1 if is_lower else -1]:
        rest = b[..., j, :]
        for k, row in rows.items():
            rest = rest - elementwise(ex.times, a[..., j, k : k + 1], row)
        rows[j] = elementwise(ex.over, rest, a[..., j, j : j + 1])
    return np.stack([rows[j] for j in sorted(rows)], axis=-2)


def slopes_program(
    opener: Opener, d: int, parts: Sequence[Variable], pieces: Sequence[Variable]
) -> tuple[Program, np.ndarray]:
    """Return θ → the entries of ∂(φ, base)/∂θ that are not always 0, and their places.

    It can run on intervals. The work grows with the square of the number of parameters.
    """
    phi = [entry for piece in pieces for entry in opener(piece).flat] or [ex.ZERO]
    base = ex.total([entry for part in parts for entry in opener(part).flat])
    slopes: dict[tuple[int, int], ex.Expr] = {}
    for j in range(d):
        along = Derivative({argument(j): ex.ONE})
        slopes |= {(k, j): s for k, y in enumerate([*phi, base]) if (s := along(y)) is not ex.ZERO}
    return assemble(list(slopes.values())), np.array(list(slopes), np.int64).reshape(-1, 2)
