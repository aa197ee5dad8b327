"""Each model that is not tall, and each kind of bad data, gets its own message."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_tall as tall
from tests import helpers

N = 3000
x, y = np.random.default_rng(0).normal(size=(2, N))


def observe(mu):
    pm.Normal("y", mu, observed=y)


def gaussian_process():
    covariance = pm.gp.cov.ExpQuad(1, ls=pm.HalfNormal("length"))
    many = np.linspace(0, 1, 100_000)  # its covariance matrix would take 80 GB
    pm.gp.Marginal(cov_func=covariance).marginal_likelihood("y", many[:, None], many, sigma=1.0)


def minibatch():
    xs, ys = pm.Minibatch(x, y, batch_size=64)
    pm.Normal("y", pm.Normal("b") * xs, observed=ys, total_size=N)


def centred():
    mu = pt.exp(pm.Normal("b") * x)
    observe(mu - mu.mean())


NOT_TALL = {
    "latent variable for each row": lambda: observe(pm.Normal("noise", shape=N)),
    "Sum.* ties the rows together": centred,
    "Cum.* works across rows": lambda: observe(pt.cumsum(pm.Normal("b") * x)),
    "Sort.* not known to work row by row": lambda: observe(pt.sort(pm.Normal("b") * x)),
    "Cholesky": gaussian_process,
    "Minibatch": minibatch,
    r"\['k'\] are discrete": lambda: observe(pm.Poisson("k", 2) * x),
    "40 predictors.* limit is 32": lambda: observe(
        pt.tanh(x[:, None] * pm.Normal("w", shape=40)).sum(1)
    ),
    "1,200 coefficients.* limit is 1,000": lambda: observe(
        np.ones((N, 1200), "float32") @ pm.Normal("b", shape=1200)
    ),
    "limit is 100,000": lambda: pm.Normal(
        "y", pm.Normal("a", shape=150_000)[np.arange(300_000) // 2], observed=np.zeros(300_000)
    ),
}


@pytest.mark.parametrize("message", NOT_TALL)
def test_not_tall(message):
    with pm.Model():
        NOT_TALL[message]()
        with pytest.raises(tall.NotTallError, match=message):
            tall.ConfidenceMH()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("x", np.nan, "Row 12345 of 'y' reads NaN from column 1 of 'x'.*dropna"),
        ("x", np.inf, "Row 12345 of 'y' reads inf from column 1 of 'x'"),
        ("y_data", 2, "Row 12345 of 'y'.*y_data = 2.*outside the support"),
    ],
)
def test_one_bad_row(name, value, message):
    model = helpers.logistic()
    data = model[name].get_value()
    data[(12345, 1)[: data.ndim]] = value
    model[name].set_value(data)
    with pytest.raises(tall.BadDataError, match=message):
        tall.ConfidenceMH(model=model)


def test_index_beyond_the_groups():
    groups = np.arange(N) % 3
    groups[77] = 3
    with pm.Model():
        observe(pm.Normal("beta", 0, 2, shape=3)[pm.Data("g", groups)])
        with pytest.raises(tall.BadDataError, match="Row 77 of 'y' has a group index beyond"):
            tall.ConfidenceMH()


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_imputed_observations():
    with pm.Model():
        pm.Normal("y", pm.Normal("b") * x, observed=np.where(np.arange(N) % 1000 == 41, np.nan, y))
        with pytest.raises(tall.BadDataError, match="'y' .* in 3 rows, first in row 41.*dropna"):
            tall.ConfidenceMH()
