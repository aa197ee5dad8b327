"""Check a split against the model's own logp."""

from collections.abc import Sequence

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from pymc_tall._errors import NotTallError
from pymc_tall.kernels.proposal import State
from pymc_tall.model.graph import Graph, ancestors
from pymc_tall.model.split import Split


def verify(
    model: pm.Model,
    graph: Graph,
    logps: Sequence[Variable],
    arrays: Sequence[Variable],
    split: Split,
    thetas: np.ndarray,
) -> None:
    """Raise unless base + rows is ``logps`` at each θ. ``arrays`` are what the terms were made from.

    Remote rows are checked on their first few.
    """
    head, phis = graph.in_memory(logps), split.coefficients(thetas)
    ours = np.array([State.at(split.base.prior, theta).logp for theta in thetas])
    for term, array in zip(split.terms, arrays):
        if (n := term.rows.n * head.size(array) // graph.size(array)) == term.rows.n:
            ours += term.totals(list(phis))
        else:
            batch = term.batch(term.rows.take(np.arange(n)))
            ours += [term.log_likelihood(batch, phi).sum() for phi in phis]
    varying = [v for v in ancestors(logps) if hasattr(v, "dtype") and v.owner]
    single = any(v.dtype in ("float16", "float32") and graph.size(v) > 1 for v in varying)
    for theta, value in zip(thetas, ours):
        point = split.parameters.unravel(theta)
        parts = head.values(logps, {var: point[var.name] for var in graph.point})
        theirs = sum(np.sum(part, dtype=float) for part in parts)
        size = sum(np.abs(part).sum(dtype=float) for part in parts)
        if not np.isfinite(size):
            size = abs(value)
        tolerance = (1e-5 if single else 1e-9) * (size + 1000)
        # The graph as written can overflow where PyTensor's compiled version does not.
        if not abs(theirs - value) <= tolerance and head is graph:
            theirs = float(model.compile_logp()(point))
        if not abs(theirs - value) <= max(tolerance, 1e-6 * size):
            raise NotTallError(
                f"Base plus rows is {value}, but the model's own logp is {theirs}, so the split "
                "cannot be trusted. Use NUTS, and please report this model as a bug."
            )
