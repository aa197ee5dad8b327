"""The models that the benchmarks fit."""

import sys
from pathlib import Path

import numpy as np
import pymc as pm
from scipy.special import expit

PRIOR_SD = 2.5


def logistic_data(n: int, d: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return standard normal predictors, and outcomes whose log-odds have an sd of about 1."""
    beta, rng = np.random.default_rng(d).normal(0, d**-0.5, d), np.random.default_rng([seed, n])
    x = rng.standard_normal((n, d))
    return x, (rng.random(n) < expit(x @ beta)).astype(np.int64)


def logistic_model(x: np.ndarray, y: np.ndarray) -> pm.Model:
    """Return the logistic regression of y on x."""
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, PRIOR_SD, shape=x.shape[1])
        pm.Bernoulli("y", logit_p=pm.Data("x", x) @ beta, observed=pm.Data("y_data", y))
    return model


def shape_of(work: str) -> tuple[int, int]:
    """Return the rows and coefficients of a name such as "1e6x10"."""
    n, d = work.split("x")
    return int(float(n)), int(d)


def model_of(work: str) -> pm.Model:
    """Return "flights", "flights-centred", or a logistic regression such as "1e6x10"."""
    if not work.startswith("flights"):
        return logistic_model(*logistic_data(*shape_of(work)))
    sys.path.append(str(Path(__file__).parents[1]))
    import flights

    return flights.crossed_model(flights.load_flights(), centred=work.endswith("centred"))
