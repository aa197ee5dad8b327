from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit, ndtr

from pymc_tall.kernels.accept.barker import barker_test, correction
from tests.helpers import Z_LIMIT


def test_a_normal_plus_the_correction_is_logistic():
    values, masses = correction()
    x = np.linspace(-25, 25, 1777)
    assert masses.min() >= 0
    assert np.abs(ndtr(x[:, None] - values) @ masses - expit(x)).max() < 1e-6
    np.testing.assert_allclose(masses @ values**2, np.pi**2 / 3 - 1, rtol=1e-4)


@pytest.mark.parametrize("noise", [0.1, 0.8])  # the sd of a batch's estimate
def test_it_accepts_as_often_as_barkers_rule(noise, monkeypatch):
    rng, n, batch, tries, chance = np.random.default_rng(0), 10**6, 200, 4000, expit(0.5 + 1)

    def uniform(size, replace):
        return rng.normal(1, noise * batch**0.5, size) / n

    def error():
        d = SimpleNamespace(n=n, known=0.5, rng=rng, uniform=uniform)
        share = np.mean([barker_test(d, batch) for _ in range(tries)])
        return abs(share - chance) / (chance * (1 - chance) / tries) ** 0.5

    assert error() < Z_LIMIT
    always_zero = np.zeros(1), np.ones(1)
    monkeypatch.setattr("pymc_tall.kernels.accept.barker.correction", lambda: always_zero)
    assert error() > Z_LIMIT
