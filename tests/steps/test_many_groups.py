"""Many small groups, missing values and latent rows, against quadrature and closed forms."""

import os
import re
import signal
import threading
import warnings
from functools import cache

import matplotlib
import numpy as np
import pymc as pm
import pytest
from scipy import special

import pymc_tall as tall
from pymc_tall.kernels.propose import split_hmc
from tests import helpers
from tests.helpers import Z_LIMIT, quietly, sample, slowest, worst_z

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_written")]

GROUPS, N, COARSE = 300, 1500, 30
rng = np.random.default_rng(0)
fine, crossed = rng.integers(GROUPS, size=N), rng.integers(COARSE, size=N)
holder = np.arange(GROUPS) % COARSE
y = 1 + rng.normal(0, 0.8, GROUPS)[fine] + rng.normal(size=N)  # the coarse scale is 0
FIXED = np.eye(GROUPS)[fine]


def normal(name, scale, size, centred):
    return pm.Normal(name, 0, scale, shape=size) if centred else scale * pm.Normal(name, shape=size)


@cache
def hierarchy(form):
    """A Gaussian model with one unknown scale, and its posterior by quadrature over that."""
    second = holder[fine] if "nested" in form else crossed
    with pm.Model() as model:
        mean, tau = pm.Normal("mean", 0, 2), pm.HalfNormal("tau")
        if form == "nested priors":
            mu = pm.Normal("a", pm.Normal("u", mean, tau, shape=COARSE)[holder], 0.8)[fine]
        elif form == "sum to zero":
            mu = mean + pm.Normal("a", 0, 0.8, shape=GROUPS)[fine]
            mu += pm.ZeroSumNormal("u", tau, shape=COARSE)[second]
        else:
            mu = mean + normal("a", 0.8, GROUPS, "centred" in form)[fine]
            mu += normal("u", tau, COARSE, "centred" in form)[second]
        pm.Normal("y", mu, observed=y)
    coarse = np.eye(COARSE)[second] - (form == "sum to zero") / COARSE
    design = np.column_stack([np.ones(N), FIXED, coarse])
    gram, projected, taus = design.T @ design, design.T @ y, np.arange(0.002, 0.6, 0.004)
    logp, means, squares = [], [], []
    for t in taus:
        variances = np.r_[4, np.full(GROUPS, 0.64), np.full(COARSE, t**2)]
        covariance = np.linalg.inv(gram + np.diag(1 / variances))
        centre = covariance @ projected
        logdet = np.linalg.slogdet(covariance)[1] - np.log(variances).sum()
        logp.append((centre @ projected + logdet - t**2) / 2)
        means.append(centre[0])
        squares.append(centre[0] ** 2 + covariance[0, 0])
    mean, square = np.array([means, squares]) @ special.softmax(logp)
    truth = {
        "tau": helpers.moments(taus, np.array(logp)),
        "mean": (mean, (square - mean**2) ** 0.5),
    }
    return model, truth


@pytest.mark.parametrize(
    "form", ["nested", "crossed and centred", "nested priors", *slowest("sum to zero", "crossed")]
)
def test_a_weak_scale_over_small_groups(form):
    model, truth = hierarchy(form)
    with warnings.catch_warnings():
        warnings.simplefilter("error", tall.TallWarning)
        step = tall.ConfidenceMH(model=model)
    idata = sample(model, step, draws=1000)
    assert re.search("full passes: 3.. effects have only 1,500 rows", repr(step.plan))
    assert worst_z(idata, truth) < Z_LIMIT
    assert idata.sample_stats["n_steps"].mean() < 15
    assert helpers.mcse(idata.posterior["tau"].values) < truth["tau"][1] / 15  # an ESS over 200


@pytest.mark.parametrize("disperse", [True, False])
def test_tuning_stops_early_only_from_a_start_in_the_posterior(disperse):
    model, truth = hierarchy("nested")
    idata = sample(model, tall.ExactMH(model=model, disperse=disperse), discard_tuned_samples=False)
    assert (idata.warmup_sample_stats["n_steps"][:, -1] == 0).values.tolist() == [disperse] * 2
    assert worst_z(idata, truth) < Z_LIMIT


def test_an_integrator_that_loses_energy_is_caught(monkeypatch):
    model, truth = hierarchy("nested")
    step, exact = tall.ExactMH(model=model), split_hmc._kick_and_turn

    def with_friction(x, p, *rest):
        exact(x, p, *rest)
        p *= 0.7

    monkeypatch.setattr(split_hmc, "_kick_and_turn", with_friction)
    assert worst_z(sample(model, step), truth) > Z_LIMIT


@pytest.mark.parametrize("options", [{"mp_ctx": "fork"}, *slowest({"mp_ctx": "spawn"})])
def test_workers_give_the_same_draws(options):
    model = hierarchy("nested")[0]
    step = tall.ExactMH(model=model)
    one, two = (sample(model, step, draws=10, **o) for o in ({}, options | {"cores": 2}))
    np.testing.assert_array_equal(one.posterior["a"], two.posterior["a"])


def test_threads_give_the_same_draws(monkeypatch):
    monkeypatch.setattr("pymc_tall.kernels.threaded._FEWEST_ROWS", 10)
    model, draws = hierarchy("nested")[0], []
    step = tall.ExactMH(model=model)
    for threads in (1, 2):
        monkeypatch.setattr("pymc_tall.steps.request.THREADS", threads)
        draws.append(sample(model, step, draws=10, cores=1).posterior["a"])
        assert step._recipe.threads == threads
    np.testing.assert_array_equal(*draws)


def test_a_skewed_latent_variable_for_each_row():
    counts = np.random.default_rng(1).negative_binomial(3, 0.5, 600)
    with pm.Model() as model:
        rates = pm.Gamma("rates", 3, pm.Exponential("b", 1), shape=len(counts))
        pm.Poisson("y", rates, observed=counts)
    b = np.linspace(0.6, 1.5, 400)
    logp = 3 * len(counts) * np.log(b) - (counts + 3).sum() * np.log1p(b) - b
    idata = sample(model, tall.ExactMH(model=model), draws=1000)
    assert worst_z(idata, {"b": helpers.moments(b, logp)}) < Z_LIMIT


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("missing", ["x", "y"])
def test_missing_values_leave_the_complete_rows_to_a_proxy(missing):
    rng, n = np.random.default_rng(2), 20_000
    x, is_gone = rng.normal(size=n), rng.random(n) < 0.02
    data = {"x": x, "y": 0.7 * x + rng.normal(size=n)}
    with pm.Model() as model:
        seen = data | {missing: np.where(is_gone, np.nan, data[missing])}
        predictor = pm.Normal("x", observed=seen["x"]) if missing == "x" else x
        pm.Normal("y", pm.Normal("b") * predictor, observed=seen["y"])
    b, y = np.linspace(0.65, 0.75, 300), data["y"]
    logp = b * (x @ (y * ~is_gone)) - b**2 * (1 + x @ (x * ~is_gone)) / 2
    if missing == "x":  # then y is N(0, 1 + b²)
        logp -= (is_gone.sum() * np.log1p(b**2) + y @ (y * is_gone) / (1 + b**2)) / 2
    step = quietly(tall.ConfidenceMH, model)
    idata = sample(model, step, var_names=["b", f"{missing}_unobserved"])
    mean, sd = helpers.moments(b, logp)
    first = (mean * y / (1 + mean**2), (1 + mean**2) ** -0.5) if missing == "x" else (mean * x, 1)
    imputed = idata.posterior[f"{missing}_unobserved"].values[..., 0]
    assert worst_z(idata, {"b": (mean, sd)}) < Z_LIMIT
    assert abs(helpers.z_scores(imputed, first[0][is_gone][0], first[1])).max() < Z_LIMIT
    assert step.plan.exact_rows < 0.05 * n


def test_the_size_of_the_draws_is_given_before_sampling():
    model = hierarchy("nested")[0]
    step = tall.ExactMH(model=model)
    with warnings.catch_warnings():
        warnings.simplefilter("error", tall.TallWarning)
        with pytest.raises(tall.TallWarning, match=r"332 parameters will take 5.3 GB.*var_names"):
            sample(model, step, draws=1_000_000)


@pytest.mark.parametrize("method", [tall.SGLD, tall.ZigZag, tall.FireflyMC])
def test_other_steps_name_the_one_to_use(method):
    with pm.Model():
        pm.Normal("y", pm.Normal("a", shape=N), observed=y)
        with pytest.raises(tall.NotTallError, match="Use (ConfidenceMH or )?ExactMH"):
            method()


def test_rows_from_data_give_the_same_posterior():
    with pm.Model() as model:
        a = pm.Normal("a", shape=GROUPS)
        pm.Normal("y", a[pm.Data("g", fine[:10])], observed=pm.Data("v", y[:10]))
    step = tall.ExactMH(model=model, data={"g": fine, "v": y})
    precision = 1 + FIXED.sum(axis=0)
    truth = {"a": (y @ FIXED / precision, precision**-0.5)}
    assert worst_z(sample(model, step), truth) < Z_LIMIT + 1  # the worst of 600


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_stops_set_up(monkeypatch):
    reached = threading.Event()

    def press(*_):
        reached.set()
        os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(split_hmc.SplitHamiltonian, "tune", press)
    with pytest.raises(KeyboardInterrupt):
        tall.ExactMH(model=hierarchy("nested")[0])
    assert reached.is_set()


def test_a_decision_can_be_plotted_though_the_step_makes_none():
    matplotlib.use("agg")
    step = tall.ConfidenceMH(model=helpers.logistic(280))
    assert "full passes" in repr(step.plan)
    assert tall.plot_decision(step).lines
