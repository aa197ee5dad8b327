"""A model's parameters as one vector: PyMC's own logp of it, and the names of its entries."""

from collections.abc import Callable, Iterable, Sequence
from itertools import product

import numpy as np
import pymc as pm


def logp_and_gradient(model: pm.Model) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
    """Compile PyMC's logp of θ. It reads all rows at each call, and serves any model."""
    function = model.logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})

    def at(theta: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = function(theta.astype(function.dtype))
        return float(value), gradient.astype(float)  # a copy, since PyMC may reuse its array

    return at


def entry_names(name: str, axes: Sequence[Iterable]) -> list[str]:
    """Return names such as "beta[hour]", given the labels along each axis of a variable."""
    return [f"{name}[{', '.join(map(str, at))}]" if at else name for at in product(*axes)]
