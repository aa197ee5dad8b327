"""Operations that only move entries about, such as ``repeat`` and ``ravel``, written as indexing."""

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.traversal import inputs_read, is_elementwise


def as_indexing(graph: Graph, var: Variable) -> Variable:
    """Return ``var``, a rearrangement of its first input, as an index into that input."""
    x = var.owner.inputs[0]
    labels = np.arange(graph.size(x)).reshape(graph.shape(x))
    moved = graph.value(var, graph.point | {x: labels.astype("float64")}).astype(np.int64)
    return _gather(graph, x, np.unravel_index(moved, labels.shape), {})


def flattened(graph: Graph, var: Variable) -> Variable:
    """Return the entries of ``var`` as one vector, so that each can be a row."""
    return _gather(graph, var, np.unravel_index(np.arange(graph.size(var)), graph.shape(var)), {})


def _gather(graph: Graph, var: Variable, index: tuple, known: dict) -> Variable:
    """Return ``var[index]``, with the index moved down through arithmetic to data and tables."""
    shape, node = graph.shape(var), var.owner
    index = index[len(index) - len(shape) :]  # as in broadcasting
    index = tuple(i if length > 1 else 0 for i, length in zip(index, shape))
    key = (var, *map(id, index))

    def down(x: Variable, index: tuple = index) -> Variable:
        return _gather(graph, x, index, known)

    if key in known:
        return known[key]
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
    else:
        result = var[index]
    known[key] = result
    return result
