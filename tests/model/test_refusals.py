"""Each model that is not tall, and each kind of bad data, gets its own message."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pymc_tall as tall
from tests import helpers, uncompiled

N = 3000
x, y = np.random.default_rng(0).normal(size=(2, N))
WIDE = np.resize(x, 40_000)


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
    "Sum.* ties the rows together": centred,
    "Cum.* works across rows": lambda: observe(pt.cumsum(pm.Normal("b") * x)),
    "Sort.* not known to work row by row": lambda: observe(pt.sort(pm.Normal("b") * x)),
    "Scan.* carries a state from row to row": lambda: observe(
        pytensor.scan(pt.add, [pm.Normal("b") * x], [pt.zeros(())], return_updates=False)
    ),
    "operation Cum.* ties the rows": lambda: pm.Normal(
        "y", pt.cumsum(pm.Normal("b") * x).reshape((-1, 3)), observed=y.reshape(-1, 3)
    ),
    r"40,000 of its rows are in blocks of over 256 .block 0 has 400.*10,000": lambda: pm.Potential(
        "y", -pt.log(pt.bincount(np.arange(40_000) % 100, pt.exp(pm.Normal("b") * WIDE)))
    ),
    "Cholesky": gaussian_process,
    r"100,000 × 100,000: .*'y' has the shape \(100000, 1\).*ravel": lambda: pm.Normal(
        "y", pm.Normal("b") * pm.Data("x", np.ones(100_000)), observed=np.ones((100_000, 1))
    ),
    "Minibatch": minibatch,
    "past a size limit: a row has 70 predictors.* limit is 64": lambda: observe(
        pt.tanh(x[:, None] * pm.Normal("w", shape=70)).sum(1)
    ),
    "past a size limit: it has 1,200 coefficients.* limit is 1,000": lambda: observe(
        np.ones((N, 1200), "float32") @ pm.Normal("b", shape=1200)
    ),
    "limit is 1,000,000": lambda: observe(pm.Normal("a", shape=1_000_001)[np.arange(N)]),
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
def test_imputed_counts():
    with pm.Model():
        counts = np.where(np.arange(N) % 1000 == 41, np.nan, 2)
        pm.Poisson("y", pt.exp(pm.Normal("b") * x), observed=counts)
        with pytest.raises(tall.BadDataError, match="'y' .* in 3 rows, first in row 41.*dropna"):
            tall.ConfidenceMH()


def with_entry(array, value, row=2345):
    array = np.array(array)
    array[row] = value
    return array


def column(name, values):
    """``pm.Data`` refuses a NaN at first, but not later."""
    data = pm.Data(name, np.zeros_like(values))
    data.set_value(values.astype(data.dtype))
    return data


def standardised(values, log=False):
    data = pt.log(column("x", values)) if log else column("x", values)
    observe(pm.Normal("b") * (data - data.mean()) / data.std())


def chosen(value):
    table = x[:, None] * pm.Normal("b", shape=3)
    observe(table[pt.arange(N), pm.Data("g", with_entry(np.arange(N) % 3, value))])


def scaled(sigma):
    pm.Normal("y", pm.Normal("mu"), sigma, observed=y)


ONES, ORDER = np.ones(N), np.arange(N)[::-1]
BAD_DATA = {
    "Row 2345 of 'y' reads NaN from 'x'": lambda: standardised(with_entry(x, np.nan)),
    "Row 2345 of 'y' reads inf from 'x'": lambda: standardised(with_entry(x, np.inf)),
    "Row 2345 of 'y' reads -inf from Log of 'x'": lambda: standardised(with_entry(ONES, 0), True),
    "Row 2345 of 'b' reads NaN from 'x'": lambda: observe(
        pm.Normal("b", 0, column("x", with_entry(x, np.nan)).std())
    ),
    "Row 2345 of 'y' reads NaN from 'x', which spoils its block": lambda: pm.Potential(
        "y", pt.bincount(ORDER // 5, pm.Normal("b") * column("x", with_entry(x, np.nan))) ** 2
    ),
    "'x'. divides by 0": lambda: standardised(ONES),
    "Every row of 'y' breaks .*sigma > 0": lambda: scaled(0.0),
    "Row 2345 of 'y' .through 's'. .*sigma > 0": lambda: scaled(pm.Data("s", with_entry(ONES, 0))),
    "Row 2345 of 'y' .through 'w'. .*sigma > 0": lambda: scaled(
        pm.HalfNormal("s") * pm.Data("w", with_entry(ONES, -1))
    ),
    r"Row 2345 .* beyond .*g = 3": lambda: chosen(3),
    r"Row 2345 .* beyond .*g = -4": lambda: chosen(-4),
    r"Row 2345 .* beyond .*-3001": lambda: observe(
        (pm.Normal("b") * x)[pm.Data("i", with_entry(ORDER, -N - 1))]
    ),
    r"'v' has the shape \(3000,\), 'x' has the shape \(2999,\)": lambda: pm.Normal(
        "y", pm.Normal("b") * pm.Data("x", x[1:]), observed=pm.Data("v", y)
    ),
    r"'g' has the shape \(3001,\)": lambda: observe(
        pm.Normal("a", shape=3)[pm.Data("g", np.arange(N + 1) % 3)]
    ),
    r"'X' has the shape \(3000, 2\)": lambda: observe(
        pm.Data("X", np.ones((N, 2))) @ pm.Normal("b", shape=3)
    ),
}


@pytest.mark.parametrize("message", BAD_DATA)
def test_the_cause_is_named(message):
    with pm.Model() as model:
        BAD_DATA[message]()
    with pytest.raises(tall.BadDataError, match=message):
        uncompiled.sum_of_rows(model)
