"""Walk a PyTensor graph along the values that it reads, at any depth."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import Shape, Shape_i


def is_elementwise(node: Apply | None, scalar_type: type | tuple[type, ...]) -> bool:
    """Say whether ``node`` applies a scalar operation of the given type to each entry."""
    op = node and node.op
    return isinstance(op, Elemwise) and isinstance(op.scalar_op, scalar_type)


def is_product(var: Variable) -> bool:
    """Say whether ``var`` is a product of matrices, or of stacks of them."""
    op = var.owner and var.owner.op
    return isinstance(getattr(op, "core_op", op), pt.math.Dot)


def adds_up(var: Variable) -> bool:
    """Say whether all writes of a set operation to one place count. Otherwise only the last does."""
    op = var.owner.op
    return not (op.set_instead_of_inc or getattr(op, "ignore_duplicates", False))


def inputs_read(var: Variable) -> Sequence[Variable]:
    """Return the inputs whose values ``var`` reads, as opposed to their shapes."""
    node = var.owner
    if node is None or isinstance(node.op, (Shape, Shape_i)):
        return []
    return node.inputs[1:] if is_elementwise(node, ps.Second) else node.inputs


def all_inputs(var: Variable) -> Sequence[Variable]:
    """Return the inputs of ``var``, also those that only lend their shapes."""
    return var.owner.inputs if var.owner else []


def ancestors(
    roots: Sequence[Variable], known: Any = (), inputs: Callable[[Variable], Sequence] = inputs_read
) -> Iterator[Variable]:
    """Yield the variables that ``roots`` read, inputs first, and skip those in ``known``."""
    visited: set[Variable] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        var, ready = stack.pop()
        if ready:
            yield var
        elif var not in visited and var not in known:
            visited.add(var)
            stack.append((var, True))
            stack.extend((parent, False) for parent in reversed(inputs(var)))
