"""The change of coordinates, against differences."""

import numba
import numpy as np
import pytest
from scipy import sparse

from pymc_tall.kernels.recentring import Floor, Links, Recentring, Run, pull_back, push_forward


@numba.njit
def pulled(recentring, w, gradient):
    return pull_back(recentring, w, push_forward(recentring, w), gradient)


@pytest.fixture(scope="module")
def recentring():
    """Two scales and a mean, over three levels of nested effects."""
    rng = np.random.default_rng(0)
    runs = [
        Run(parent, first, rate, rng.random(size), rng.random(size))
        for parent, first, size, rate in [(0, 3, 4, 2.0), (1, 3, 7, -2.0), (0, 7, 3, 0.7)]
    ]
    origin, is_effect = rng.normal(size=10), np.arange(10) >= 3
    shifts = rng.normal(size=10) * is_effect
    floors = [Floor(0, origin[0], 1.0, 0.3), Floor(1, origin[1], -0.5, 2.0)]
    offsets = sparse.coo_array((rng.normal(size=5), ([3, 4, 5, 7, 3], [7, 7, 8, 9, 9])))
    mean_slopes = sparse.coo_array((rng.normal(size=3), ([3, 7, 9], [2, 2, 2])))
    return Recentring.of(
        runs, origin, origin - shifts, shifts, floors, *map(Links.of, (offsets, mean_slopes))
    )


def jacobian(function, w):
    return np.array([function(w + h) - function(w - h) for h in 1e-5 * np.eye(len(w))]).T / 2e-5


@pytest.mark.parametrize("seed", range(3))
def test_inverse_jacobian_and_gradient(recentring, seed):
    w, slope = recentring.origin + np.random.default_rng(seed).normal(0, 0.6, (2, 10))
    np.testing.assert_allclose(recentring.from_model(recentring.to_model(w)), w, atol=1e-9)

    def density(w):
        return slope @ recentring.to_model(w) + pulled(recentring, w, slope.copy())

    log_jacobian = pulled(recentring, w, gradient := slope.copy())
    assert log_jacobian == pytest.approx(np.linalg.slogdet(jacobian(recentring.to_model, w))[1])
    np.testing.assert_allclose(gradient, jacobian(density, w), atol=1e-6)


def test_nothing_changes_while_the_shared_parameters_are_at_the_origin(recentring):
    w = recentring.origin + np.arange(10) * (np.arange(10) >= 3)
    np.testing.assert_allclose(recentring.to_model(w), w)
