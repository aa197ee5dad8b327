"""Compute one operation on whole arrays, with PyTensor's own Python code and in its types."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply
from pytensor.tensor.elemwise import CAReduce

from pymc_tall.model.graph.traversal import is_elementwise
from pymc_tall.model.rules.elementwise import as_function

# PyTensor's Python code for these loops over the entries, at a microsecond each.
_ON_ARRAYS: dict[type, Any] = {
    ps.Cast: lambda x: x,
    ps.Identity: lambda x: x,
    ps.Clip: np.clip,
    ps.Softplus: lambda x: np.logaddexp(0, x, dtype=float),
    ps.Log1mexp: lambda x: np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
}


def perform(node: Apply, index: int, inputs: Sequence, is_ours: bool = False) -> Any:
    """Return output number ``index`` of ``node``, on which PyTensor may leave notes if it is ours."""
    if is_elementwise(node, ps.ScalarOp):
        scalar_op, dtype = node.op.scalar_op, node.outputs[index].dtype
        if function := _ON_ARRAYS.get(type(scalar_op)):
            return np.asarray(function(*inputs)).astype(dtype, copy=False)
        if isinstance(scalar_op, (ps.Add, ps.Mul)) and len(inputs) > 2:  # it fails beyond 32 inputs
            first = np.asarray(inputs[0], dtype)
            return np.asarray(as_function(scalar_op)(first, *inputs[1:]), dtype)
        if is_ours and hasattr(scalar_op, "nfunc_spec"):  # a thunk would take as long as the rows
            node.op.perform(node, inputs, outputs := [[None] for _ in node.outputs])
            return outputs[index][0]
    if isinstance(node.op, CAReduce) and not node.inputs[0].ndim:  # NumPy would refuse its axis
        return np.asarray(inputs[0], node.outputs[0].dtype)
    node = node.clone()
    storage = {v: [x] for v, x in zip(node.inputs, inputs)} | {v: [None] for v in node.outputs}
    node.op.make_thunk(node, storage, {v: [True] for v in storage}, [], impl="py")()
    return storage[node.outputs[index]][0]
