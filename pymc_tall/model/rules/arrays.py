"""How the row axis passes through sums, products, joins and changes of shape."""

import math
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.sparse.math as sparse
import pytensor.tensor as pt
import scipy.sparse
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Variable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.extra_ops import CumOp, Repeat
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.special import LogSoftmax, Softmax

from pymc_tall import _compat
from pymc_tall._errors import NotTallError
from pymc_tall.formula import expressions as ex
from pymc_tall.formula.operations import Op
from pymc_tall.model.checks.refusals import PastLimit
from pymc_tall.model.rules.elementwise import native_rule
from pymc_tall.model.rules.rearranging import as_indexing
from pymc_tall.model.rules.scalarize import (
    Scalarizer,
    broadcast_input,
    elementwise,
    reduce_axes,
    rule,
    ties_rows,
)
from pymc_tall.model.rules.sources import Pick

MOST_SPARSE_ENTRIES = 64  # in one row of a sparse design
log_sum_exp = partial(reduce, ex.logaddexp)


def axes_of(var: Variable) -> tuple[int, ...]:
    """Return the axes of its first input along which an op works."""
    axis, ndim = var.owner.op.axis, var.owner.inputs[0].ndim
    return tuple(range(ndim)) if axis is None else tuple(np.atleast_1d(axis) % ndim)


@rule(SpecifyShape, ViewOp)
def _unchanged(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    return s.rows(var.owner.inputs[0], axis, pick)


@rule(CAReduce, *_compat.LOG_SUM_EXP)
def _reduction(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    op, (x,), axes = var.owner.op, var.owner.inputs, axes_of(var)
    entries = s.rows(x, [a for a in range(x.ndim) if a not in axes][axis], pick)
    if not isinstance(op, CAReduce):
        return reduce_axes(log_sum_exp, entries, axes).squeeze(axes)
    if isinstance(op.scalar_op, ps.Add):
        return reduce_axes(ex.total, entries, axes).squeeze(axes)
    combine = native_rule(op.scalar_op, x.dtype, var.dtype)
    if combine is None:
        raise ties_rows(var, "cannot be computed row by row")
    return reduce_axes(partial(reduce, combine), entries, axes).squeeze(axes)


@rule(*_compat.LOG_ADD_EXP)
def _log_add_exp(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    inputs = (broadcast_input(s, i, var.ndim, axis, pick) for i in var.owner.inputs)
    return elementwise(lambda *args: log_sum_exp(args), *inputs)


@rule(Softmax, LogSoftmax)
def _softmax(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    if axis in axes_of(var):
        raise ties_rows(var)
    x = s.rows(var.owner.inputs[0], axis, pick)
    logs = x - reduce_axes(log_sum_exp, x, axes_of(var))
    return (
        elementwise(partial(ex.make, Op.EXP), logs) if isinstance(var.owner.op, Softmax) else logs
    )


@rule(CumOp)
def _cumulative(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    if axis in axes_of(var):
        raise ties_rows(var)
    accumulate = np.cumsum if var.owner.op.mode == "add" else np.cumprod
    return accumulate(s.rows(var.owner.inputs[0], axis, pick), axis=axes_of(var)[0])


@rule(Reshape, JoinDims, SplitDims)
def _reshape(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    x = var.owner.inputs[0]
    old, new = s.graph.shape(x), s.graph.shape(var)
    n, shape = new[axis], (*new[:axis], 1, *new[axis + 1 :])
    for own_axis, length in enumerate(old):
        # The rows may be the middle of three axes (outer, n, inner) into which this one is split.
        outer, uneven = divmod(math.prod(new[:axis]), math.prod(old[:own_axis]))
        if uneven or not outer or length % (outer * n):
            continue
        if length == n:
            return s.rows(x, own_axis, pick).reshape(shape)
        inner = length // (outer * n)
        starts = [p * n * inner + q for p in range(outer) for q in range(inner)]
        if length > s.graph.n_parameters:  # else it is a table, in which rows look up their entries
            with suppress(NotTallError):
                picks = (Pick.of(pick.take(range(k, k + n * inner, inner))) for k in starts)
                parts = [s.rows(x, own_axis, own) for own in picks]
                return np.concatenate(parts, own_axis).reshape(shape)
    return _rearrangement(s, var, axis, pick)


@rule(Repeat)
def _rearrangement(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    if any(map(s.graph.by_parameter, var.owner.inputs[1:])):
        raise ties_rows(var, "has a shape that depends on the parameters")
    return broadcast_input(s, as_indexing(s.graph, var), var.ndim, axis, pick)


@rule(pt.basic.Join)
def _join(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    joined, parts = _compat.join_parts(var.owner, s.graph.value)
    if joined != axis:
        return np.concatenate([s.rows(part, axis, pick) for part in parts], axis=joined)
    # Stacked data sets: each row computes every part, and keeps its own.
    positions, start, result = np.asarray(pick.positions), 0, None
    for part in parts:
        length = s.graph.shape(part)[axis]
        if np.any((start <= positions) & (positions < start + length)):
            own = s.rows(part, axis, Pick.of((positions - start).clip(0, length - 1)))
            reached = s.source(part, positions >= start, 0, Pick.of(range(len(positions))))
            result = own if result is None else elementwise(ex.choose, reached, own, result)
        start += length
    assert result is not None
    return result


@rule(pt.math.Dot)
def _matmul(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    (a, b), ndim = var.owner.inputs, var.ndim
    left = s.row_free(a) if axis == ndim - 1 else broadcast_input(s, a, ndim, axis, pick)
    right = s.row_free(b) if axis == ndim - 2 else broadcast_input(s, b, ndim, axis, pick)
    products = left[..., :, :, None] * right[..., None, :, :]
    return reduce_axes(ex.total, products, (products.ndim - 2,)).squeeze(-2)


@rule(Blockwise)
def _blockwise(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    op = var.owner.op.core_op
    if isinstance(op, pt.math.Dot):
        return _matmul(s, var, axis, pick)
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
    """A sparse design is a few (index, weight) pairs in each row."""
    a, b = var.owner.inputs
    design, table = (a, b) if axis == 0 and a.ndim == 2 else (b, a.T)
    matrix: Any = None if s.graph.by_parameter(design) else s.graph.value(design)
    if not scipy.sparse.issparse(matrix):
        raise ties_rows(var, "has no sparse matrix of data along the rows")
    matrix = scipy.sparse.csr_array(matrix if design is a else matrix.T)
    counts = np.diff(matrix.indptr)
    if counts.max() > MOST_SPARSE_ENTRIES:
        raise PastLimit(
            f"a row of its sparse design has {counts.max()} entries, and the limit is "
            f"{MOST_SPARSE_ENTRIES} (a dense array may have more)"
        )
    filled = np.arange(max(counts.max(), 1)) < counts[:, None]
    indices, weights = np.zeros(filled.shape, matrix.indices.dtype), np.zeros(filled.shape)
    indices[filled], weights[filled] = matrix.indices, matrix.data
    pairs = list(zip(*(s.source(design, x, 0, pick).flat for x in (indices, weights))))
    table, width = s.graph.twin(table), s.graph.size(table) // matrix.shape[1]
    outputs = [
        ex.total([w * ex.make(ex.LOOKUP, i * width + j, payload=table) for i, w in pairs])
        for j in range(width)
    ]
    return np.expand_dims(np.array(outputs, object), axis) if var.ndim == 2 else np.array(outputs)
