"""MH-SS: an exact test that thins a Poisson number of rows (Prado, Nemeth & Sherlock 2024)."""

import numpy as np

from pymc_tall.kernels.accept.decision import Decision


def poisson_test(d: Decision, screen: bool) -> bool:
    """Keep row i Poisson(φ_i) times, where the reverse move would keep it Poisson(φ′_i) times.

    Because φ′_i − φ_i = r_i, the product of the kept ratios φ′/φ satisfies detailed balance. With
    ``screen``, the known part has a test of its own: fewer rows, fewer acceptances.
    """
    # The choice of a pass must be the same for the reverse move: use the rate, not the count.
    if d.bound >= d._residuals.pass_cost:
        return d.threshold < d.total()
    if screen and d.threshold >= 0:
        return False
    log_ratio = 0.0
    if count := d.rng.poisson(d.bound):
        log_ratio = thinned(*d.weighted(count), d.rng)
    return log_ratio > (-d.rng.standard_exponential() if screen else d.threshold)


def thinned(r: np.ndarray, bounds: np.ndarray, rng: np.random.Generator) -> float:
    """Return Σ log(φ′/φ) over the rows that are kept, of Poisson(S) drawn by their bounds."""
    forward, reverse = bounds - np.maximum(r, 0), bounds - np.maximum(-r, 0)
    kept = rng.random(len(r)) * bounds < forward
    return np.log(reverse[kept] / forward[kept]).sum()
