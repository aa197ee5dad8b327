"""Leave out the Cholesky factorisations that PyTensor leaves out when it compiles PyMC's logp.

PyMC turns ``chol=L`` into L Lᵀ, and relies on a rewrite to get L back. That saves a factorisation in
each gradient. It also decides the posterior, if L can have a negative diagonal or a second triangle.
"""

from collections.abc import Sequence
from copy import copy

import pytensor.scalar as ps
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.tensor.elemwise import DimShuffle

from pymc_tall._compat import CHOLESKY, rewritten
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.traversal import ancestors, is_elementwise, is_product


def with_known_factors(graph: Graph, roots: Sequence[Variable]) -> list[Variable]:
    """Return ``roots``, or copies with fewer factorisations."""
    for var in ancestors(roots):
        if _is_factor(var) and graph.by_parameter(var) and (new := _known(graph, var)) is not None:
            return with_known_factors(graph, graph_replace(list(roots), {var: new}))
    return list(roots)


def _is_factor(var: Variable) -> bool:
    return bool(var.owner) and isinstance(getattr(var.owner.op, "core_op", None), CHOLESKY)


def _known(graph: Graph, factor: Variable) -> Variable | None:
    """PyTensor is shown only the products that make the matrix, so that it changes nothing else."""

    def shown_inputs(var: Variable) -> Sequence[Variable]:
        if var.ndim < 2 or not var.owner or getattr(var.tag, "lower_triangular", False):
            return ()
        is_shown = isinstance(var.owner.op, DimShuffle) or is_elementwise(var.owner, ps.Mul)
        return var.owner.inputs if is_shown or is_product(var) or var is factor else ()

    shown = ancestors([factor], inputs=shown_inputs)
    blanks = {var: var.type() for var in shown if graph.by_parameter(var) and not shown_inputs(var)}
    for var, blank in blanks.items():
        blank.tag = copy(var.tag)
    (new,) = rewritten(graph_replace([factor], blanks, strict=False))
    if any(map(_is_factor, ancestors([new]))):
        return None
    return graph_replace(new, {blank: var for var, blank in blanks.items()}, strict=False)
