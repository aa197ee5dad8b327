"""Expectation propagation over shards (Vehtari et al. 2020, JMLR 21(17); Xu et al. 2014).

Each shard has a Gaussian site, which stands for its likelihood and its part of the prior.
"""

from collections.abc import Callable

import numpy as np

from pymc_tall.shards.gaussian import from_product, natural

# After one full step, these average the rounds, and so their Monte Carlo noise.
DAMPINGS = (1, 1 / 2, 1 / 3)


def propagate(
    draws: np.ndarray,
    tilted: Callable[[np.ndarray, np.ndarray], np.ndarray],
    rng: np.random.Generator,
) -> np.ndarray:
    """Refine the Gaussian fits of ``draws``, and sample their product.

    ``tilted(precisions, shifts)`` samples each shard's subposterior times a Gaussian of its own.
    """
    sites = natural(draws)
    for damping in DAMPINGS:
        cavities = [site.sum(axis=0) - site for site in sites]
        fitted = natural(tilted(*cavities))
        changes = [new - site.sum(axis=0) for new, site in zip(fitted, sites)]
        while not _proper(sites[0] + damping * changes[0]):
            damping /= 2
        sites = (sites[0] + damping * changes[0], sites[1] + damping * changes[1])
    return from_product(*sites, draws.shape[1], rng)


def _proper(precisions: np.ndarray) -> bool:
    """Whether all cavities are positive definite. Then so is the global fit."""
    try:
        np.linalg.cholesky(precisions.sum(axis=0) - precisions)
    except np.linalg.LinAlgError:
        return False
    return True
