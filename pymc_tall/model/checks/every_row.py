"""Compare every row of a term with PyTensor's own operations, a window of rows at a time."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape

from pymc_tall import _compat
from pymc_tall._errors import NotTallError
from pymc_tall.formula.program import run
from pymc_tall.model.graph.facts import Graph, aligned
from pymc_tall.model.graph.perform import perform
from pymc_tall.model.graph.traversal import ancestors, inputs_read, is_elementwise
from pymc_tall.model.rules.scalarize import conjuncts
from pymc_tall.model.terms.term import Term
from pymc_tall.rows.source import Chunk

_CONSTANTS = 1e-6  # relative: PyTensor keeps some constants in single precision, good to 1e-7
_MARGIN = 8  # on our bound for rounding, since PyTensor orders its operations otherwise


class Mismatch(NamedTuple):
    """A row on which the two disagree."""

    row: int
    ours: float
    theirs: float


def first_mismatch(
    graph: Graph, array: Variable, term: Term, point: dict, phi: np.ndarray, precision: float
) -> Mismatch | None:
    """Compare ``term`` at φ with the entries of ``array``, from which it was read, at ``point``."""
    found = Mismatch(0, np.nan, np.nan)
    for windows in _attempts(graph, array, term, point):
        visit = partial(_compare, term.without_rows(), phi, precision, windows.program)
        if not (mismatches := term.rows.sum_beside(visit, windows.inputs)):
            return None
        found = next((m for m in mismatches if not np.isnan(m.theirs)), found)
    return found


def _attempts(graph: Graph, array: Variable, term: Term, point: dict) -> Iterator["_Windows"]:
    """The graph as written; with PyTensor's guards against overflow; and on all rows at once.

    The last is for rows that read from afar, as in ``mu[order]``, and for blocks.
    """
    n, wholes = term.rows.n, (False,) if graph.is_remote(array) else (False, True)
    for whole in wholes if n in graph.shape(array) and term.unit == "row" else (True,):
        yield _Windows(graph, array, n, point, whole)
        yield _Windows(graph, _compat.rewritten([array])[0], n, point, whole)


def _window(length: int, n: int, rows: range) -> slice:
    """Return what some of n rows read of an axis. It may have several entries a row, and a lag."""
    each, lag = divmod(length, n)
    return slice(each * rows.start, each * rows.stop + lag) if each else slice(0, length)


class _Step(NamedTuple):
    """An operation, cut loose from its graph so that it can travel to Dask's workers."""

    node: Apply
    output: int
    inputs: list[int]  # places among the values so far
    shape: tuple[int, ...]  # on all rows
    indexes: dict[int, int]  # the inputs that are positions on an axis, with that axis's length


class _Program(NamedTuple):
    """Computes a term's array from the windows of its leaves."""

    n: int
    shapes: list[tuple[int, ...]]  # of the leaves, on all rows
    steps: list[_Step]

    def cut(self, leaves: Sequence, rows: range, first: int = 0) -> list:
        """Return what ``rows`` read of ``leaves``, which begin at row ``first``."""
        rows = range(rows.start - first, rows.stop - first)
        return [
            leaf[tuple(_window(length, self.n, rows) for length in shape)]
            if max(shape, default=0) >= self.n
            else leaf
            for leaf, shape in zip(leaves, self.shapes)
        ]

    def __call__(self, leaves: list, rows: range) -> np.ndarray:
        values = [aligned(x, x.dtype) if isinstance(x, np.ndarray) else x for x in leaves]
        for node, output, places, shape, indexes in self.steps:
            inputs = [values[place] for place in places]
            for k, length in indexes.items():
                inputs[k] = inputs[k] % length - _window(length, self.n, rows).start
            shape = tuple((w := _window(length, self.n, rows)).stop - w.start for length in shape)
            if isinstance(node.op, CheckAndRaise):
                values.append(inputs[0] + (0 if all(map(np.all, inputs[1:])) else -np.inf))
            elif isinstance(node.op, (Reshape, JoinDims, SplitDims)):
                values.append(inputs[0].reshape(shape))
            elif _only_broadcasts(node):
                values.append(np.broadcast_to(inputs[0], shape))
            else:
                values.append(perform(node, output, inputs, is_ours=True))
        return values[-1]


def _only_broadcasts(node: Apply) -> bool:
    return isinstance(node.op, (SpecifyShape, pt.basic.Alloc)) or is_elementwise(node, ps.Second)


class _Windows:
    """Divides a graph into leaves, which are computed once, and steps, which run on each window."""

    def __init__(self, graph: Graph, array: Variable, n: int, point: dict, whole: bool) -> None:
        self._graph, self._n, self._point, self._whole = graph, n, point, whole
        self._leaves: dict[Variable, Any] = {}
        order = list(ancestors([array], inputs=self._inputs))
        computed = [var for var in order if var not in self._leaves]
        places = {var: k for k, var in enumerate([*self._leaves, *computed])}
        steps = [self._step(var, [places[i] for i in self._inputs(var)]) for var in computed]
        self.program = _Program(n, list(map(graph.shape, self._leaves)), steps)

    def inputs(self, rows: range) -> list:
        """Return the leaves for some rows. They may be Dask arrays."""
        return self.program.cut(list(self._leaves.values()), rows)

    def _is_long(self, var: Variable) -> bool:
        return max(self._graph.shape(var), default=0) >= self._n

    def _inputs(self, var: Variable) -> Sequence[Variable]:
        graph, node = self._graph, var.owner
        if graph.by_parameter(var):
            is_leaf = not node or not any(map(self._is_long, ancestors([var])))
        else:  # arithmetic on columns is a step, so that it makes no copy of them
            is_leaf = not (
                self._is_long(var) and node and isinstance(node.op, (Elemwise, DimShuffle))
            )
        if is_leaf or self._whole:
            with suppress(NotTallError):  # Dask cannot compute it, so it becomes a step
                self._leaves[var] = graph.value(var, self._point, lazy=True)
                return []
        if isinstance(node.op, OpFromGraph):
            return [graph.inlined(var)]
        if isinstance(node.op, CheckAndRaise):
            return [node.inputs[0], *(part for c in node.inputs[1:] for part in conjuncts(c))]
        return inputs_read(var)

    def _step(self, var: Variable, places: list[int]) -> _Step:
        node, shape, indexes = var.owner, self._graph.shape(var), {}
        if isinstance(node.op, OpFromGraph):
            return _Step(pt.identity(var.type()).owner, 0, places, shape, {})
        if isinstance(node.op, _compat.GET_ITEM):
            items = (item for item in _compat.index_of(node) if not _compat.is_new_axis(item))
            for item, length in zip(items, self._graph.shape(node.inputs[0])):
                if length >= self._n and getattr(item, "ndim", False) and "int" in item.dtype:
                    indexes[node.inputs.index(item)] = length
        loose = Apply(node.op, *([v.type() for v in side] for side in (node.inputs, node.outputs)))
        return _Step(loose, var.index, places, shape, indexes)


def _compare(
    term: Term,
    phi: np.ndarray,
    precision: float,
    program: _Program,
    leaves: list,
    first: int,
    chunk: Chunk,
) -> list[Mismatch]:
    """Return the chunk's first mismatch, if any. ``leaves`` begin at row ``first``."""
    rows = range(chunk.positions[0], chunk.positions[-1] + 1)
    batch, (eta,) = term.predict(chunk, phi[None])
    ours = run(term.formula.value(), batch.columns, eta)[0]
    try:
        theirs = _by_row(program, program(program.cut(leaves, rows, first), rows), rows)
    except Exception:  # operations refuse a window that lacks their rows in many ways
        return [Mismatch(rows[0], ours[0], np.nan)]
    gaps, allowed = abs(ours - theirs), _CONSTANTS * (1 + abs(ours))
    if not len(odd := np.flatnonzero(~(gaps <= allowed))):
        return []
    batch, nudge = term.batch(chunk).select(odd), _MARGIN * precision
    # As written, log(1 − p) is off by the precision over 1 − p.
    allowed = allowed[odd] + nudge * np.exp(-np.fmax(ours, theirs)[odd].clip(max=0))
    fine = gaps[odd] <= allowed + term.rounding(batch, phi, nudge)
    fine |= term.changes_branch(batch, (1 - nudge) * phi, (1 + nudge) * phi)
    fine |= ~np.isfinite(ours[odd]) & ~np.isfinite(theirs[odd])
    return [Mismatch(rows[k], ours[k], theirs[k]) for k in odd[~fine][:1]]


def _by_row(program: _Program, entries: np.ndarray, rows: range) -> np.ndarray:
    """Add up each row's entries. In a wide table, each entry may be a row."""
    shape = program.steps[-1].shape if program.steps else program.shapes[-1]
    if program.n not in shape:
        return entries.flat[rows.start : rows.stop]
    entries = np.moveaxis(entries, shape.index(program.n), 0)
    return entries.reshape(len(rows), -1).sum(axis=1, dtype=float)
