"""Combiners that are exact for Gaussian subposteriors. Draws are (shard, draw, parameter)."""

import numpy as np


def natural(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each shard's precision matrix, and its precision times its mean."""
    _, n, d = draws.shape
    centred = draws - draws.mean(axis=1, keepdims=True)
    covariances = centred.mT @ centred / (n - d - 2)  # so that the inverse is unbiased
    precisions = np.linalg.inv(covariances)
    return precisions, np.einsum("sij,sj->si", precisions, draws.mean(axis=1))


def product(precisions: np.ndarray, shifts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and covariance of a product of Gaussians."""
    covariance = np.linalg.inv(precisions.sum(axis=0))
    return covariance @ shifts.sum(axis=0), covariance


def from_product(
    precisions: np.ndarray, shifts: np.ndarray, n: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw from a product of Gaussians, whatever the scales of its coordinates."""
    return rng.multivariate_normal(*product(precisions, shifts), n, method="cholesky")


def consensus(draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Average the shards' draws, in proportion to their precisions (Scott et al. 2016)."""
    precisions, shifts = natural(draws)
    return (draws @ precisions).sum(axis=0) @ product(precisions, shifts)[1]


def parametric(draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw from the product of the shards' Gaussian fits (Neiswanger, Wang & Xing 2014)."""
    return from_product(*natural(draws), draws.shape[1], rng)
