"""Minibatches for the stochastic gradient."""

from collections.abc import Callable

import numpy as np

from pymc_tall.kernels.density import add_base, add_proxy_and_exact_rows, coefficients_at
from pymc_tall.kernels.stochastic_gradient import Minibatch, add_residual_gradient
from pymc_tall.proxy.setup import Proxy


class StochasticGradient:
    """Unbiased estimates of the true posterior's gradient."""

    def __init__(self, proxy: Proxy) -> None:
        self._proxy = proxy
        # The rows' control variate is the plain quadratic, so the density must hold just that.
        polynomial = proxy.polynomial
        quadratic = polynomial._replace(cubic=np.empty(0), damping=0 * polynomial.damping)
        self.density = proxy.split.base.density(quadratic, proxy.exact, 1.0, proxy.recentring)

    def draw(self, size: int, rng: np.random.Generator) -> list[Minibatch]:
        """Draw about ``size`` rows with replacement, from each term in proportion to its length."""
        proxy, batches = self._proxy, []
        for term, exact in zip(proxy.split.terms, proxy.exact_positions):
            m = max(round(size * term.rows.n / proxy.split.n_rows), 1)
            positions = rng.integers(term.rows.n, size=m)
            weights = np.full(m, proxy.weight * term.rows.n / m)
            if len(exact):
                weights[exact[exact.searchsorted(positions) % len(exact)] == positions] = 0
            slopes = term.formula.residual_gradient(min(proxy.degree, 2))
            batches.append(
                Minibatch(slopes, term.design, term.batch(term.rows.take(positions)), weights)
            )
        return batches

    def on(self, batches: list[Minibatch]) -> Callable[[np.ndarray], np.ndarray]:
        """Return θ → ĝ(θ) on the given rows."""

        def estimate(theta: np.ndarray) -> np.ndarray:
            phi = coefficients_at(self.density, theta)
            phi_gradient, gradient = np.empty(len(phi)), np.full(len(theta), np.nan)
            add_proxy_and_exact_rows(self.density, phi, phi_gradient)
            for rows in batches:
                add_residual_gradient(rows, self._proxy.polynomial.anchor, phi, phi_gradient)
            add_base(self.density, theta, phi_gradient, gradient)
            return gradient

        return estimate
