"""Operations that only move entries about, such as ``repeat`` and ``ravel``, written as indexing."""

from collections.abc import Callable

import numpy as np
import pytensor.scalar as ps
import pytensor.sparse.math as sparse
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.special import LogSoftmax, Softmax, log_softmax, softmax
from scipy.sparse import csr_array, identity, kron

from pymc_tall._compat import GET_ITEM, LOG_SUM_EXP, SET_ITEM, index_of, join_parts
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.lazy import resolved
from pymc_tall.model.graph.traversal import (
    adds_up,
    ancestors,
    inputs_read,
    is_elementwise,
    is_product,
)
from pymc_tall.model.rules.arithmetic import axes_of
from pymc_tall.model.rules.scalarize import conjuncts
from pymc_tall.model.rules.summands import longest_axis

_MOVING = (*GET_ITEM, Reshape)
_ALONG_AN_AXIS = (Softmax, LogSoftmax, CumOp, *LOG_SUM_EXP)


def as_indexing(graph: Graph, var: Variable) -> Variable:
    """Return ``var``, a rearrangement of its first input, as an index into that input."""
    return _gather(graph, var.owner.inputs[0], _sources(graph, var), {})


def _sources(graph: Graph, var: Variable) -> tuple:
    """Return where in its first input each entry of a rearrangement comes from."""
    x = var.owner.inputs[0]
    labels = np.arange(graph.size(x)).reshape(graph.shape(x))
    moved = graph.value(var, graph.point | {x: labels.astype("float64")}).astype(np.int64)
    # Some versions of NumPy unravel a long array wrongly, if its last axis has length 1.
    return tuple(i.reshape(moved.shape) for i in np.unravel_index(moved.ravel(), labels.shape))


def flattened(graph: Graph, var: Variable) -> Variable:
    """Return the entries of ``var`` as one vector, so that each can be a row."""
    return _gather(graph, var, np.unravel_index(np.arange(graph.size(var)), graph.shape(var)), {})


def on_rows(graph: Graph, var: Variable, axis: int, rows: np.ndarray) -> Variable:
    """Return some rows of ``var``, as its first axis, computed from those rows alone.

    It leaves out PyMC's checks of many rows, which the caller must make.
    """
    shape = graph.shape(var)
    order = [axis, *(k for k in range(var.ndim) if k != axis)]
    grid = np.ix_(rows, *(np.arange(shape[k]) for k in order[1:]))
    part = _gather(graph, var, tuple(grid[k] for k in np.argsort(order)), {}, checks=False)
    return pt.broadcast_to(part, np.broadcast_shapes(*(i.shape for i in grid)))


def with_fewer_rows(graph: Graph, root: Variable) -> Variable:
    """Return ``root`` with each ``mu[mask]`` of a long ``mu`` computed from those rows alone."""
    shorter = {}
    for var in ancestors([root]):
        if var.owner and isinstance(var.owner.op, GET_ITEM) and graph.by_parameter(var):
            x, *index = var.owner.inputs
            is_plain = not (
                graph.is_remote(var) or graph.varies(var) or any(map(graph.by_parameter, index))
            )
            if is_plain and graph.size(var) <= graph.n_parameters < graph.size(x):
                gathered = pt.as_tensor(as_indexing(graph, var), dtype=var.dtype)
                shorter[var] = pt.broadcast_to(gathered, graph.shape(var))
    return graph_replace(root, shorter) if shorter else root


def _gather(
    graph: Graph, var: Variable, index: tuple, known: dict, checks: bool = True
) -> Variable:
    """Return ``var[index]``, with the index moved down through arithmetic to data and tables."""
    shape, node = graph.shape(var), var.owner
    index = index[len(index) - len(shape) :]  # as in broadcasting
    index = tuple(i if length > 1 else 0 for i, length in zip(index, shape))
    key = (var, *map(id, index))

    def down(x: Variable, index: tuple = index) -> Variable:
        return _gather(graph, x, index, known, checks)

    if key in known:
        return known[key][0]
    if not graph.by_parameter(var):
        result = pt.constant(np.asarray(graph.value(var))[index], name=var.name)
    elif not node or max(graph.size(var), longest_axis(graph, var) // 2) <= graph.n_parameters:
        result = _at(var, index)
    elif isinstance(node.op, pt.basic.Alloc) or is_elementwise(node, ps.Second):
        result = down(inputs_read(var)[0])
    elif isinstance(node.op, Elemwise):
        result = node.op(*map(down, node.inputs))
    elif isinstance(node.op, CheckAndRaise):
        result = down(node.inputs[0])
        if checks:
            tests = [part for condition in node.inputs[1:] for part in conjuncts(condition)]
            tests = [_by_entry(graph, test, var, index, down) for test in tests]
            result = node.op(result, *map(pt.all, tests))
    elif isinstance(node.op, _ALONG_AN_AXIS) and len(axes_of(var)) == 1:
        result = _along_an_axis(graph, var, axes_of(var)[0], index, down)
    elif isinstance(node.op, OpFromGraph):
        result = down(graph.inlined(var))
    elif isinstance(node.op, (SpecifyShape, ViewOp)):
        result = down(node.inputs[0])
    elif isinstance(node.op, CAReduce) and node.op.axis is not None:
        x, axes = node.inputs[0], [axis % node.inputs[0].ndim for axis in node.op.axis]
        kept = (np.asarray(i)[..., *[None] * len(axes)] for i in index)
        grid = dict(zip(axes, np.ix_(*(np.arange(graph.shape(x)[k]) for k in axes))))
        inner = tuple(grid[k] if k in grid else next(kept) for k in range(x.ndim))
        entries = pt.broadcast_to(down(x, inner), np.broadcast_shapes(*(i.shape for i in inner)))
        result = node.op.clone(axis=tuple(range(entries.ndim - len(axes), entries.ndim)))(entries)
    elif (sums := _as_matrix(graph, var)) is not None:
        places = np.ravel_multi_index(np.broadcast_arrays(*index), shape)
        blocks, codes = np.unique(places, return_inverse=True)
        part, y = sums[blocks].tocoo(), node.inputs[1]
        entries = down(y, np.unravel_index(part.col, graph.shape(y))) * part.data
        result = _at(_at(pt.zeros(len(blocks), "float64"), (part.row,)).inc(entries), (codes,))
        result += down(node.inputs[0]) if isinstance(node.op, SET_ITEM) else 0
    elif isinstance(node.op, pt.basic.Join):
        (axis, parts), start = join_parts(node, graph.value), 0
        for part in parts:
            own = np.clip(index[axis] - start, 0, graph.shape(part)[axis] - 1)
            entries = down(part, (*index[:axis], own, *index[axis + 1 :]))
            result = pt.switch(index[axis] >= start, entries, result) if start else entries
            start += graph.shape(part)[axis]
    elif isinstance(node.op, DimShuffle):
        moved = dict(zip(node.op.new_order, index))
        result = down(node.inputs[0], tuple(moved.get(k, 0) for k in range(node.inputs[0].ndim)))
    elif is_product(var):
        *batch, i, j = (np.asarray(x)[..., None] for x in index)
        (a, b), k = node.inputs, np.arange(graph.shape(node.inputs[1])[-2])
        result = (down(a, (*batch, i, k)) * down(b, (*batch, k, j))).sum(axis=-1)
    elif isinstance(node.op, _MOVING) and not any(map(graph.by_parameter, node.inputs[1:])):
        result = down(node.inputs[0], tuple(source[index] for source in _sources(graph, var)))
    else:
        result = _at(var, index)
    known[key] = result, index  # which keeps the ids in the key from being used again
    return result


def _along_an_axis(
    graph: Graph, var: Variable, axis: int, index: tuple, down: Callable
) -> Variable:
    """Gather whole lines of the input, apply the operation to each, and take the wanted entries."""
    op, x = var.owner.op, var.owner.inputs[0]
    others = [
        np.asarray(i)[..., None] for k, i in enumerate(index) if k != axis or x.ndim > var.ndim
    ]
    inner = (*others[:axis], np.arange(graph.shape(x)[axis]), *others[axis:])
    lines = pt.broadcast_to(down(x, inner), shape := np.broadcast_shapes(*(i.shape for i in inner)))
    if isinstance(op, LOG_SUM_EXP):
        return pt.logsumexp(lines, axis=-1)
    if isinstance(op, CumOp):
        lines = CumOp(len(shape) - 1, op.mode)(lines)
    else:
        lines = (softmax if isinstance(op, Softmax) else log_softmax)(lines, axis=-1)
    return _at(lines, (*np.ix_(*map(np.arange, shape[:-1])), index[axis]))


def _at(var: Variable, index: tuple) -> Variable:
    """Return ``var[index]``. Given bare arrays, PyTensor would look at each entry in Python."""
    return var[tuple(pt.constant(i) if np.ndim(i) else i for i in index)]


def _by_entry(
    graph: Graph, condition: Variable, var: Variable, index: tuple, down: Callable
) -> Variable:
    """Rearrange a check of each entry of ``var`` in the same way, if ``index`` leaves none out."""
    shape, own = graph.shape(var), graph.shape(condition)
    if not shape or own[: len(shape)] != shape:
        return condition
    if not np.bincount(np.ravel_multi_index(index, shape).ravel(), minlength=graph.size(var)).all():
        return condition
    rest = np.ix_(*map(np.arange, own[len(shape) :]))  # as the categories of a probability vector
    return down(condition, (*(np.asarray(i)[..., *[None] * len(rest)] for i in index), *rest))


def _as_matrix(graph: Graph, var: Variable) -> csr_array | None:
    """If ``var`` adds up blocks of its second input, return that as a matrix on the entries."""
    op, (x, *others) = var.owner.op, var.owner.inputs
    if isinstance(op, (sparse.StructuredDot, sparse.Dot)) and not graph.by_parameter(x):
        width = graph.size(others[0]) // graph.shape(others[0])[0]
        return csr_array(kron(graph.value(x), identity(width)))
    if not (isinstance(op, SET_ITEM) and adds_up(var) and others[0].ndim):
        return None
    if any(map(graph.by_parameter, others[1:])):
        return None
    targets, sources = (np.arange(graph.size(v)).reshape(graph.shape(v)) for v in (x, others[0]))
    index = tuple(resolved(item, graph.value) for item in index_of(var.owner))
    places = tuple(map(np.ravel, np.broadcast_arrays(targets[index], sources)))
    return csr_array((np.ones(len(places[0])), places), shape=(targets.size, sources.size))
