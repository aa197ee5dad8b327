"""A model's logp, as a base and terms that are sums over rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymc_tall.kernels.density import add_base, coefficients_at
from pymc_tall.model.base import Base, Parameters
from pymc_tall.model.terms.term import Term


class Integrated(NamedTuple):
    """The latent variables that are integrated out, and so are no part of θ."""

    sizes: dict[str, int]  # of their value variables
    unit: str  # what has values of its own: a "row", or a "block"
    has_classes: bool  # whether any of them is discrete


@dataclass
class Split:
    """logp(θ) = base(θ) + the sum over each term's rows. It holds no reference to the model."""

    parameters: Parameters
    base: Base
    terms: list[Term]
    in_base: list[str]  # in words: what the base computes beside the priors
    integrated: Integrated | None = None

    @property
    def n_rows(self) -> int:
        """The number of rows in all terms."""
        return sum(term.rows.n for term in self.terms)

    @property
    def row_cost(self) -> float:
        """What a row adds to a gradient's cost, on average."""
        return sum(term.cost * term.rows.n for term in self.terms) / max(self.n_rows, 1) or 1.0

    @property
    def passes(self) -> float:
        """The passes over all rows that have been made so far."""
        return sum(term.rows.passes * term.rows.n / self.n_rows for term in self.terms)

    def without_rows(self) -> "Split":
        """Return a copy that is small to pickle. Give its terms rows before you use them."""
        return replace(self, terms=[term.without_rows() for term in self.terms])

    def coefficients(self, thetas: np.ndarray) -> np.ndarray:
        """Return φ at each θ."""
        prior = self.base.prior
        return np.array([coefficients_at(prior, theta) for theta in np.ascontiguousarray(thetas)])

    def gradients(self, thetas: np.ndarray) -> np.ndarray:
        """Return the full-data gradient at each θ. One pass serves them all."""
        phis, prior = self.coefficients(thetas), self.base.prior
        of_rows = sum((term.gradients(phis) for term in self.terms), np.zeros_like(phis))
        gradients = np.full(thetas.shape, np.nan)
        for theta, phi_gradient, gradient in zip(np.ascontiguousarray(thetas), of_rows, gradients):
            add_base(prior, theta, phi_gradient, gradient)
        return gradients
