"""Products of kernel density estimates (Neiswanger, Wang & Xing 2014).

The paper walks over the product's mixture components, which mixes slowly. Here the product is
evaluated directly, and sampled by Metropolis–Hastings with independent proposals.
"""

from collections.abc import Callable

import numpy as np
from scipy import special, stats
from scipy.spatial.distance import cdist

from pymc_tall.shards.gaussian import natural, product

_MOST_KERNELS = 4000  # for each shard, since every proposal meets every kernel
_BLOCK = 200  # proposals at a time, so that their distances to the kernels take a few MB
_PROPOSALS = 3  # for each draw, so that few draws repeat
_FIRST_VARIANCE, _DF = 2, 10  # a proposal must be wider than its target, in the tails too
_ROUNDS, _TRIALS = 2, 1000  # a rough fit of the proposal will do, since Metropolis–Hastings follows
_SHRINKAGE = 0.2  # towards the Gaussian product, lest a few lucky trials make the proposal narrow


def nonparametric(draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample the product of plain kernel estimates."""
    return _sample_product(draws, _plain, rng)


def semiparametric(draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample the product of Gaussian fits, each times a kernel estimate of its error."""
    return _sample_product(draws, _corrected_gaussian, rng)


def _kernel_sum(
    z: np.ndarray, atoms: np.ndarray, bandwidth: float, log_heights: float
) -> np.ndarray:
    parts = np.array_split(z, len(z) // _BLOCK + 1)
    logs = (log_heights - cdist(part, atoms, "sqeuclidean") / (2 * bandwidth**2) for part in parts)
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

    proposal = stats.multivariate_t(np.zeros(d), _FIRST_VARIANCE * np.eye(d), df=_DF)
    for _ in range(_ROUNDS):  # move the proposal to where the product is
        u, logs = log_ratios(proposal, _TRIALS)
        chances = special.softmax(logs)
        spread = np.atleast_2d(np.cov(u.T, aweights=chances, ddof=0))
        spread = (1 - _SHRINKAGE) * spread + _SHRINKAGE * np.eye(d)
        proposal = stats.multivariate_t(chances @ u, spread, df=_DF)

    u, logs = log_ratios(proposal, _PROPOSALS * n)
    current, chain = rng.choice(len(u), p=special.softmax(logs)), []
    for k, threshold in enumerate(rng.standard_exponential(len(u))):
        current = k if logs[k] + threshold > logs[current] else current
        chain.append(current)
    return mean + u[chain[::_PROPOSALS]] @ root.T
