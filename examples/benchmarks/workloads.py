"""The models that the benchmarks fit."""

import sys
from pathlib import Path

import curves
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


def softmax(n: int) -> pm.Model:
    """Return a choice among 8 classes, from an intercept and 3 predictors."""
    rng = np.random.default_rng(0)
    beta, x = rng.normal(0, 0.5, (4, 8)), np.column_stack([np.ones(n), rng.normal(size=(n, 3))])
    y = (x @ beta + rng.gumbel(size=(n, 8))).argmax(axis=1)
    with pm.Model() as model:
        scores = x @ pm.Normal("beta", 0, PRIOR_SD, shape=(4, 7))
        pm.Categorical("y", logit_p=pm.math.concatenate([np.zeros((n, 1)), scores], 1), observed=y)
    return model


def ordinal(n: int) -> pm.Model:
    """Return an ordered logistic regression with 9 levels and 3 predictors."""
    rng, cuts = np.random.default_rng(0), np.linspace(-2.5, 2.5, 8)
    x = rng.normal(size=(n, 3))
    y = cuts.searchsorted(x @ [0.5, -0.3, 0.8] + rng.logistic(size=n))
    with pm.Model() as model:
        ordered = pm.distributions.transforms.ordered
        cutpoints = pm.Normal("cutpoints", cuts, PRIOR_SD, transform=ordered)
        eta = x @ pm.Normal("beta", 0, PRIOR_SD, shape=3)
        pm.OrderedLogistic("y", eta, cutpoints, compute_p=False, observed=y)
    return model


def correlated(n: int) -> pm.Model:
    """Return 3 correlated slopes for each of 20 groups."""
    rng = np.random.default_rng(0)
    group, x = rng.integers(20, size=n), rng.normal(size=(n, 3))
    y = rng.normal((x * rng.normal(size=(20, 3))[group]).sum(axis=1))
    with pm.Model() as model:
        root, *_ = pm.LKJCholeskyCov("root", n=3, eta=2, sd_dist=pm.Exponential.dist(1))
        slopes = pm.Normal("mean", shape=3) + pm.Normal("z", shape=(20, 3)) @ root.T
        pm.Normal("y", (x * slopes[group]).sum(axis=1), pm.HalfNormal("sigma"), observed=y)
    return model


BY_ROWS = {"softmax": (softmax, 10**6), "ordinal": (ordinal, 10**6), "lkj": (correlated, 10**5)}


def shape_of(work: str) -> tuple[int, int]:
    """Return the rows and coefficients of a name such as "1e6x10"."""
    n, d = work.split("x")
    return int(float(n)), int(d)


def model_of(work: str) -> pm.Model:
    """Return a model by its name: a logistic regression's is like "1e6x10"."""
    if work in curves.CURVES:
        return curves.model_of(work)
    if work in BY_ROWS:
        build, rows = BY_ROWS[work]
        return build(rows)
    if not work.startswith("flights"):
        return logistic_model(*logistic_data(*shape_of(work)))
    sys.path.append(str(Path(__file__).parents[1]))
    import flights

    return flights.crossed_model(flights.load_flights(), centred=work.endswith("centred"))
