"""The models that the benchmarks fit, and the figure that they report."""

import arviz as az
import numpy as np
import pymc as pm
from scipy.special import expit


def logistic(n: int, d: int = 10) -> pm.Model:
    """Logistic regression on standard normal predictors, with a signal of sd about 1."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((n, d))
    y = (rng.random(n) < expit(x @ rng.normal(0, d**-0.5, d))).astype(np.int64)
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 2.5, shape=d)
        pm.Bernoulli("y", logit_p=pm.Data("x", x) @ beta, observed=y)
    return model


def draws_of(idata, model: pm.Model) -> np.ndarray:
    """Return the free variables as one (chain, draw, scalar) array."""
    blocks = [idata.posterior[rv.name].values for rv in model.free_RVs]
    return np.concatenate([b.reshape(*b.shape[:2], -1) for b in blocks], axis=-1)


def least_ess(draws: np.ndarray) -> float:
    """Return the smallest bulk ESS of any scalar."""
    return min(float(az.ess(x)) for x in np.moveaxis(draws, -1, 0))
