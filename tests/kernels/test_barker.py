import numpy as np
from scipy.special import expit, ndtr

from pymc_tall.kernels.accept.barker import correction


def test_a_normal_plus_the_correction_is_logistic():
    values, masses = correction()
    x = np.linspace(-25, 25, 1777)
    assert masses.min() >= 0
    assert np.abs(ndtr(x[:, None] - values) @ masses - expit(x)).max() < 1e-6
    np.testing.assert_allclose(masses @ values**2, np.pi**2 / 3 - 1, rtol=1e-4)
