"""Products of kernel density estimates (Neiswanger, Wang & Xing 2014).

The paper walks over the product's mixture components, which mixes slowly. Here the product is
evaluated directly, and sampled by Metropolis–Hastings with independent proposals.
"""

from collections.abc import Callable

import numpy as np
from scipy import special, stats
from scipy.spatial.distance import cdist

from pymc_tall.shards.gaussian import natural, product

_MOST_KERNELS = 4000
_PROPOSALS = 3  # for each draw


def nonparametric(draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample the product of plain kernel estimates."""
    return _sample_product(draws, _plain, rng)


def semiparametric(draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample the product of Gaussian fits, each times a kernel estimate of its error."""
    return _sample_product(draws, _corrected_gaussian, rng)


def _kernel_sum(
    z: np.ndarray, atoms: np.ndarray, bandwidth: float, log_weights: float
) -> np.ndarray:
    parts = np.array_split(z, len(z) // 200 + 1)
    logs = (log_weights - cdist(part, atoms, "sqeuclidean") / (2 * bandwidth**2) for part in parts)
    return np.concatenate([special.logsumexp(part, axis=1) for part in logs])


def _plain(z: np.ndarray, atoms: np.ndarray, bandwidth: float) -> np.ndarray:
    # Drawing the atoms in takes out the variance that the kernels add.
    return _kernel_sum(z, atoms * np.sqrt(1 - bandwidth**2), bandwidth, 0.0)


def _corrected_gaussian(z: np.ndarray, atoms: np.ndarray, bandwidth: float) -> np.ndarray:
    return _kernel_sum(z, atoms, bandwidth, (atoms**2).sum(axis=1) / 2) - (z**2).sum(axis=1) / 2


def _sample_product(draws: np.ndarray, estimate: Callable, rng: np.random.Generator) -> np.ndarray:
    _, n, d = draws.shape
    precisions, shifts = natural(draws)
    mean, covariance = product(precisions, shifts)
    root = np.linalg.cholesky(covariance)  # proposals live where the Gaussian product is white
    kept = draws[:, :: -(-n // _MOST_KERNELS)]
    bandwidth = kept.shape[1] ** (-1 / (4 + d))

    def log_ratios(proposal: stats.multivariate_t, count: int) -> tuple[np.ndarray, np.ndarray]:
        u = proposal.rvs(count, random_state=rng).reshape(count, d)
        total = -proposal.logpdf(u)
        for atoms, whitening in zip(kept, np.linalg.cholesky(precisions)):
            z, white = ((x - atoms.mean(axis=0)) @ whitening for x in (mean + u @ root.T, atoms))
            total += estimate(z, white, bandwidth)
        return u, total

    proposal = stats.multivariate_t(np.zeros(d), 2 * np.eye(d), df=10)
    for _ in range(2):  # move the proposal to where the product is
        u, logs = log_ratios(proposal, 1000)
        weights = special.softmax(logs)
        spread = np.atleast_2d(np.cov(u.T, aweights=weights, ddof=0))
        proposal = stats.multivariate_t(weights @ u, 0.8 * spread + 0.2 * np.eye(d), df=10)

    u, logs = log_ratios(proposal, _PROPOSALS * n)
    current, chain = rng.choice(len(u), p=special.softmax(logs)), []
    for k, slack in enumerate(rng.standard_exponential(len(u))):
        current = k if logs[k] + slack > logs[current] else current
        chain.append(current)
    return mean + u[chain[::_PROPOSALS]] @ root.T
