"""The models that the benchmarks fit."""

import numpy as np
import pymc as pm
from scipy.special import expit

PRIOR_SD = 2.5


def logistic_data(n: int, d: int) -> tuple[np.ndarray, np.ndarray]:
    """Return standard normal predictors, and outcomes whose log-odds have an sd of about 1."""
    rng = np.random.default_rng(0)
    beta, x = rng.normal(0, d**-0.5, d), rng.standard_normal((n, d))
    return x, (rng.random(n) < expit(x @ beta)).astype(np.int64)


def logistic_model(x: np.ndarray, y: np.ndarray) -> pm.Model:
    """Return the logistic regression of y on x."""
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, PRIOR_SD, shape=x.shape[1])
        pm.Bernoulli("y", logit_p=pm.Data("x", x) @ beta, observed=pm.Data("y_data", y))
    return model
