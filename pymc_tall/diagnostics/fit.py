"""A model and its draws, ready for arithmetic on all rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm

from pymc_tall.kernels.density import add_base, coefficients_at
from pymc_tall.kernels.proposal import State
from pymc_tall.model.split import ModelReader
from pymc_tall.model.transforms import unconstrain
from pymc_tall.proxy.expansion import Expansion


def thinned(idata: Any, model: pm.Model, most: int) -> np.ndarray:
    """Return θ at up to ``most`` evenly spaced draws, as (chain, draw, parameter)."""
    chains, draws = (idata["posterior"].sizes[dim] for dim in ("chain", "draw"))
    stride = -(-draws // max(most // chains, 1))
    thetas = unconstrain(model, idata["posterior"].isel(draw=slice(None, None, stride)))
    if not np.isfinite(thetas).all():
        chain, draw = np.argwhere(~np.isfinite(thetas))[0, :2]
        raise ValueError(f"Draw {draw * stride} of chain {chain} is NaN, or outside the support.")
    return thetas


class Fit:
    """The split of a model, checked against its logp at two of the draws ``thetas``."""

    def __init__(self, model: pm.Model, data: Mapping[str, Any] | None, thetas: np.ndarray) -> None:
        reader = ModelReader(model, data)
        self.split = split = reader.split()
        self.thetas = np.ascontiguousarray(thetas.reshape(-1, thetas.shape[-1]))
        size = split.base.n_coefficients
        self._prior = split.base.density(Expansion.zero(size).polynomial(np.zeros(size)))
        self.phis = np.array([coefficients_at(self._prior, theta) for theta in self.thetas])
        ends = self.thetas[[0, -1]]
        reader.verify(
            split, ends, self.phis[[0, -1]], [State.at(self._prior, x).logp for x in ends]
        )

    def gradients(self) -> np.ndarray:
        """Return the full-data gradient at each draw. One pass serves them all."""
        of_rows = sum((term.gradients(self.phis) for term in self.split.terms), 0 * self.phis)
        gradients = np.full(self.thetas.shape, np.nan)
        for theta, phi_gradient, gradient in zip(self.thetas, of_rows, gradients):
            add_base(self._prior, theta, phi_gradient, gradient)
        return gradients
