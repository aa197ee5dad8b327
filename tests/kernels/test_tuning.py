import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der
from scipy.signal import lfilter

from pymc_tall.kernels.optimise import maximise
from pymc_tall.kernels.propose.adaptation import steps_needed
from pymc_tall.kernels.propose.metric import DenseMetric, colour, fit_metric, whiten_gradient


def test_the_metric_of_a_gaussian_is_exact_from_any_draws():
    rng = np.random.default_rng(0)
    root = rng.normal(size=(5, 5)) * np.logspace(-3, 2, 5)[:, None]
    covariance, draws = root @ root.T, rng.normal(size=(20, 5)) @ root.T
    metric = fit_metric(draws, -draws @ np.linalg.inv(covariance), DenseMetric.diagonal(np.ones(5)))
    columns, rows = np.empty((2, 5, 5))
    for unit, column, row in zip(np.eye(5), columns, rows):
        colour(metric, unit, column)
        whiten_gradient(metric, unit, row)
    np.testing.assert_allclose(columns.T @ columns, covariance, rtol=1e-4)
    np.testing.assert_allclose(rows, columns.T)


@pytest.mark.parametrize(("correlation", "steps"), [(0.0, 1), (0.6, 2), (0.9, 7)])
def test_steps_needed(correlation, steps):
    draws = lfilter([1], [1, -correlation], np.random.default_rng(0).normal(size=50_000))
    assert steps_needed(draws[:, None], 1, 0.5) == steps


def test_the_climb_goes_round_a_region_of_zero_density():
    def objective(x):
        return (-rosen(x) if x[0] < 1.05 else -np.inf), -rosen_der(x)

    x, _, converged = maximise(objective, np.array([-1.2, 1.0]), np.ones(2), 500, 1e-10)
    assert converged
    np.testing.assert_allclose(x, 1, atol=1e-3)
