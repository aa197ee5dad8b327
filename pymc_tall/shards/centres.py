"""Combiners that find a centre among shard posteriors, each with its likelihood to the power S."""

import numpy as np
from scipy.spatial.distance import cdist, pdist

_KERNEL_DRAWS = 3000  # over all shards, since the kernel is taken between every two
_MEDIAN_ITERATIONS, _BARYCENTRE_ITERATIONS = 200, 100  # cheap beside sampling, so fixed and ample
_OUTLYING = 0.5  # of an equal proportion: a shard with less is dropped, so that it adds no tail


def median_proportions(draws: np.ndarray) -> np.ndarray:
    """Return the shards' proportions in their geometric median, under a kernel distance."""
    shards, n, d = draws.shape
    x = draws[:, :: max(n * shards // _KERNEL_DRAWS, 1)] / np.median(draws.std(axis=1), axis=0)
    # The kernel must span the gaps between sound shards, or all would look equally far apart.
    scale = 2 * d + np.median(pdist(x.mean(axis=1), "sqeuclidean"))
    gram = np.array(
        [[np.exp(-cdist(a, b, "sqeuclidean") / (2 * scale)).mean() for b in x] for a in x]
    )
    proportions = np.full(shards, 1 / shards)
    for _ in range(_MEDIAN_ITERATIONS):  # Weiszfeld's iteration
        squares = gram.diagonal() - 2 * gram @ proportions + proportions @ gram @ proportions
        proportions = squares.clip(1e-12) ** -0.5  # the median may fall on a shard
        proportions /= proportions.sum()
    proportions[proportions < _OUTLYING / shards] = 0
    return proportions / proportions.sum()


def median(draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample the median posterior (Minsker, Srivastava, Lin & Dunson 2014), a mixture of shards."""
    shards, n, _ = draws.shape
    return draws[rng.choice(shards, n, p=median_proportions(draws)), np.arange(n)]


def _root(matrix: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.sqrt(values.clip(0))[..., None, :] @ vectors.mT


def wasp(draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Approximate the Wasserstein barycentre (Srivastava, Cevher, Tran-Dinh & Dunson 2015).

    Each parameter's quantiles are the shards' averages, which is exact in one dimension. They are
    tied together by the correlations of the barycentre of the shards' Gaussian fits.
    """
    _, n, d = draws.shape
    x = (draws - draws.mean(axis=1, keepdims=True)) / draws.std(axis=1).mean(axis=0)
    covariances = x.mT @ x / n
    covariance = covariances.mean(axis=0)
    for _ in range(_BARYCENTRE_ITERATIONS):
        root = _root(covariance)
        covariance = _root(root @ covariances @ root).mean(axis=0)
    ranks = (rng.standard_normal((n, d)) @ _root(covariance)).argsort(axis=0).argsort(axis=0)
    return np.take_along_axis(np.sort(draws, axis=1).mean(axis=0), ranks, axis=0)
