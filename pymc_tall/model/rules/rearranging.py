"""Operations that only move entries about, such as ``repeat`` and ``ravel``, written as indexing."""

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from pymc_tall._compat import GET_ITEM
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.traversal import ancestors, inputs_read, is_elementwise


def as_indexing(graph: Graph, var: Variable) -> Variable:
    """Return ``var``, a rearrangement of its first input, as an index into that input."""
    return _gather(graph, var.owner.inputs[0], _sources(graph, var), {})


def _sources(graph: Graph, var: Variable) -> tuple:
    """Return where in its first input each entry of a rearrangement comes from."""
    x = var.owner.inputs[0]
    labels = np.arange(graph.size(x)).reshape(graph.shape(x))
    moved = graph.value(var, graph.point | {x: labels.astype("float64")}).astype(np.int64)
    return np.unravel_index(moved, labels.shape)


def flattened(graph: Graph, var: Variable) -> Variable:
    """Return the entries of ``var`` as one vector, so that each can be a row."""
    return _gather(graph, var, np.unravel_index(np.arange(graph.size(var)), graph.shape(var)), {})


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


def _gather(graph: Graph, var: Variable, index: tuple, known: dict) -> Variable:
    """Return ``var[index]``, with the index moved down through arithmetic to data and tables."""
    shape, node = graph.shape(var), var.owner
    index = index[len(index) - len(shape) :]  # as in broadcasting
    index = tuple(i if length > 1 else 0 for i, length in zip(index, shape))
    key = (var, *map(id, index))

    def down(x: Variable, index: tuple = index) -> Variable:
        return _gather(graph, x, index, known)

    if key in known:
        return known[key][0]
    if not graph.by_parameter(var):
        result = pt.constant(np.asarray(graph.value(var))[index], name=var.name)
    elif graph.size(var) <= graph.n_parameters:
        result = var[index]
    elif isinstance(node.op, pt.basic.Alloc) or is_elementwise(node, ps.Second):
        result = down(inputs_read(var)[0])
    elif isinstance(node.op, Elemwise):
        result = node.op(*map(down, node.inputs))
    elif isinstance(node.op, CheckAndRaise):
        result = node.op(down(node.inputs[0]), *node.inputs[1:])
    elif isinstance(node.op, DimShuffle):
        moved = dict(zip(node.op.new_order, index))
        result = down(node.inputs[0], tuple(moved.get(k, 0) for k in range(node.inputs[0].ndim)))
    elif isinstance(node.op, pt.math.Dot):
        (i, j) = (np.asarray(x)[..., None] for x in index)
        k = np.arange(graph.shape(node.inputs[1])[0])
        result = (down(node.inputs[0], (i, k)) * down(node.inputs[1], (k, j))).sum(axis=-1)
    elif isinstance(node.op, GET_ITEM) and not any(map(graph.by_parameter, node.inputs[1:])):
        result = down(node.inputs[0], tuple(source[index] for source in _sources(graph, var)))
    else:
        result = var[index]
    known[key] = result, index  # which keeps the ids in the key from being used again
    return result
