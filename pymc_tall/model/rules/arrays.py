"""How the row axis passes through changes of shape, joins, scans, solves and sparse products."""

import math
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pytensor.sparse.math as sparse
import pytensor.tensor as pt
import scipy.sparse
from pytensor.graph.basic import Variable
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.extra_ops import Repeat
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape

from pymc_tall import _compat
from pymc_tall._errors import NotTallError
from pymc_tall.formula import expressions as ex
from pymc_tall.model.checks.refusals import PastLimit
from pymc_tall.model.graph.spelling import unrolled
from pymc_tall.model.rules.arithmetic import elementwise, ties_rows
from pymc_tall.model.rules.blocks import block_totals
from pymc_tall.model.rules.rearranging import as_indexing
from pymc_tall.model.rules.scalarize import Scalarizer, rule
from pymc_tall.model.rules.sources import Pick

MOST_SPARSE_ENTRIES = 64  # in one row of a sparse design, since all rows are padded to the fullest


@rule(Reshape, JoinDims, SplitDims)
def _reshape(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    x = var.owner.inputs[0]
    old, new = s.graph.shape(x), s.graph.shape(var)
    n, shape = new[axis], (*new[:axis], 1, *new[axis + 1 :])
    for x_axis, length in enumerate(old):
        # The rows may be the middle of three axes (outer, n, inner) into which this one is split.
        outer, uneven = divmod(math.prod(new[:axis]), math.prod(old[:x_axis]))
        if uneven or not outer or length % (outer * n):
            continue
        if length == n:
            return s.rows(x, x_axis, pick).reshape(shape)
        inner = length // (outer * n)
        starts = [p * n * inner + q for p in range(outer) for q in range(inner)]
        if length > s.graph.n_parameters:  # else it is a table, in which rows look up their entries
            with suppress(NotTallError):
                picks = (Pick.of(pick.take(range(k, k + n * inner, inner))) for k in starts)
                parts = [s.rows(x, x_axis, part) for part in picks]
                return np.concatenate(parts, x_axis).reshape(shape)
    return _rearrangement(s, var, axis, pick)


@rule(Repeat)
def _rearrangement(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    if any(map(s.graph.by_parameter, var.owner.inputs[1:])):
        raise ties_rows(var, "has a shape that depends on the parameters")
    indexed = as_indexing(s.graph, var)
    return s.rows(indexed, axis - (var.ndim - indexed.ndim), pick)


@rule(pt.basic.Join)
def _join(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    joined, parts = _compat.join_parts(var.owner, s.graph.value)
    if joined != axis:
        return np.concatenate([s.rows(part, axis, pick) for part in parts], axis=joined)
    # Stacked data sets: each row computes every part, and keeps the one it is in.
    positions, start, result = np.asarray(pick.positions), 0, None
    for part in parts:
        length = s.graph.shape(part)[axis]
        if np.any((start <= positions) & (positions < start + length)):
            entries = s.rows(part, axis, Pick.of((positions - start).clip(0, length - 1)))
            reached = s.source(part, positions >= start, 0, Pick.of(range(len(positions))))
            result = entries if result is None else elementwise(ex.choose, reached, entries, result)
        start += length
    assert result is not None
    return result


@rule(Scan)
def _scan(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    """A scan along a short axis is written out step by step. One along the rows must keep no state."""
    if var.owner not in s.unrolled:
        s.unrolled[var.owner] = unrolled(s.graph, var.owner, along_rows=axis == 0)
    if not (outputs := s.unrolled[var.owner]):
        raise ties_rows(var, "carries a state from row to row, or has no fixed number of steps")
    return s.rows(outputs[var.index], axis, pick)


@rule(Blockwise)
def _blockwise(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    op = var.owner.op.core_op
    if isinstance(op, _compat.SOLVE):
        a, b = var.owner.inputs
        shape = s.graph.shape(a)
        # Solving with a row-free matrix is multiplying by its inverse, which the base computes.
        if axis != var.ndim - op.b_ndim and np.prod(shape[:-2]) == 1:
            identity = pt.constant(np.eye(shape[-1]))
            settings = {name: getattr(op, name) for name in op.__props__} | {"b_ndim": 2}
            inverse = type(op)(**settings)(a[(0,) * (a.ndim - 2)], identity)
            product = (b[..., None, :] * inverse).sum(-1) if op.b_ndim == 1 else inverse @ b
            return s.rows(product, axis, pick)
    raise ties_rows(var, "is not known to work row by row")


@rule(sparse.StructuredDot, sparse.Dot)
def _sparse_dot(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    """A sparse matrix adds up blocks of rows, or is a few (index, multiplier) pairs in each row."""
    a, b = var.owner.inputs
    design, table = (a, b) if axis == 0 and a.ndim == 2 else (b, a.T)
    matrix: Any = None if s.graph.by_parameter(design) else s.graph.value(design)
    if not scipy.sparse.issparse(matrix):
        raise ties_rows(var, "has no sparse matrix of data along the rows")
    matrix = scipy.sparse.csr_array(matrix if design is a else matrix.T)
    if s.runs_over_rows(table, 0) and s.graph.by_parameter(table):
        with suppress(NotTallError):  # then it is a table after all
            totals = block_totals(s, var, matrix, pick, partial(s.rows, table, 0))
            return totals if design is a else totals.T
    counts = np.diff(matrix.indptr)
    if counts.max() > MOST_SPARSE_ENTRIES:
        raise PastLimit(
            f"a row of its sparse design has {counts.max()} entries, and the limit is "
            f"{MOST_SPARSE_ENTRIES} (a dense array may have more)"
        )
    filled = np.arange(max(counts.max(), 1)) < counts[:, None]
    indices, multipliers = np.zeros(filled.shape, matrix.indices.dtype), np.zeros(filled.shape)
    indices[filled], multipliers[filled] = matrix.indices, matrix.data
    pairs = list(zip(*(s.source(design, x, 0, pick).flat for x in (indices, multipliers))))
    table, width = s.graph.canonical(table), s.graph.size(table) // matrix.shape[1]
    outputs = [
        ex.total([m * ex.make(ex.LOOKUP, i * width + j, payload=table) for i, m in pairs])
        for j in range(width)
    ]
    return np.expand_dims(np.array(outputs, object), axis) if var.ndim == 2 else np.array(outputs)
