"""The step among the rest of PyMC and ArviZ."""

import copy
import gc
import inspect
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import arviz as az
import matplotlib
import numpy as np
import pymc as pm
import pytest
from pymc.sampling import mcmc

import pymc_tall as tall
from pymc_tall.steps import handover
from tests import helpers


@pytest.fixture(scope="module")
def logistic():
    """A model and its step, for tests that change neither."""
    model = helpers.logistic()
    return model, tall.ConfidenceMH(model=model)


def test_arviz_and_prediction_work_unchanged(tmp_path):
    matplotlib.use("agg")
    with helpers.logistic(), warnings.catch_warnings():
        warnings.simplefilter("error", tall.TallWarning)
        idata = pm.sample(step=tall.ConfidenceMH(), chains=4, cores=2, random_seed=1)
        predicted = pm.sample_posterior_predictive(idata.isel(draw=slice(5)), progressbar=False)
    summary = az.summary(idata, round_to=4)
    assert summary["r_hat"].max() < 1.01
    assert summary["ess_bulk"].min() > 2000
    assert predicted.posterior_predictive["y"].shape == (4, 5, 20_000)
    for plot in (az.plot_trace, az.plot_rank, az.plot_pair, az.plot_energy):
        assert plot(idata) is not None
    idata.to_netcdf(tmp_path / "fit.nc")
    stored = az.from_netcdf(tmp_path / "fit.nc")
    np.testing.assert_array_equal(stored.sample_stats["rows_read"], idata.sample_stats["rows_read"])


@pytest.mark.parametrize(
    "options",
    [
        {"delta": 0}, {"delta": 1}, {"delta": np.nan}, {"delta": "0.1"}, {"bound": "hoeffding"},
        {"proposal": "nuts"}, {"proxy": "linear"}, {"proposal_scale": -1}, {"temperature": 0},
    ],
)  # fmt: skip
def test_senseless_arguments(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        tall.ConfidenceMH(model=helpers.logistic(100), **options)


@pytest.mark.parametrize(
    "options", [{}, {"cores": 2, "mp_ctx": "fork"}, *helpers.slow({"cores": 2, "mp_ctx": "spawn"})]
)
def test_a_step_sets_up_again_after_set_data(options):
    y = helpers.toy_data("gaussian", 5000)
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), observed=pm.Data("values", y))
        step = tall.ConfidenceMH()
        pm.set_data({"values": 3 + y[:4000]})
    idata = helpers.sample(model, step, **options)
    assert helpers.worst_z(idata, {"mu": (3 + y[:4000].mean(), 4000**-0.5)}) < helpers.Z_LIMIT
    assert step.plan.rows == idata.sample_stats["total_rows"].max() == 4000


def test_after_more_rows_a_step_draws_as_a_new_one_does():
    model = helpers.logistic(220_000)
    whole = {name: model[name].get_value() for name in ("x", "y_data")}
    pm.set_data({name: rows[:200_000] for name, rows in whole.items()}, model)
    step = tall.ConfidenceMH(model=model)
    pm.set_data(whole, model)
    steps = step, tall.ConfidenceMH(model=model)
    old, new = (helpers.sample(model, x, draws=5, tune=5).posterior["beta"] for x in steps)
    assert step.plan.rows == 220_000
    np.testing.assert_array_equal(old, new)


def test_a_deterministic_over_rows_warns_if_it_is_to_be_stored():
    with helpers.logistic() as model, warnings.catch_warnings():
        pm.Deterministic("eta", model["x"] @ model["beta"])
        pm.Deterministic("odds", pm.math.exp(model["beta"]))
        warnings.simplefilter("error", tall.TallWarning)
        step = tall.ConfidenceMH()
        helpers.sample(model, step, draws=2, tune=0, var_names=["beta", "odds"])
        with pytest.raises(tall.TallWarning, match=r"'eta'.*0.6 GB.*var_names=\['beta', 'odds'\]"):
            pm.sample(step=step, chains=4)
        with pytest.warns(tall.TallWarning, match="eta") as w:
            pm.sample(2, tune=0, chains=1, step=step, compute_convergence_checks=False)
    assert [warning.filename for warning in w if "eta" in str(warning.message)] == [__file__]


def test_a_funnel_reports_divergences_and_takes_target_accept(caplog):
    with pm.Model() as model:
        a = pm.Normal("a", 0, pm.LogNormal("tau", 0, 3))  # two effects would be straightened
        pm.Normal("y", a, observed=np.zeros(600))
    step = helpers.quietly(tall.ConfidenceMH, model)
    with caplog.at_level(logging.WARNING):
        stats = helpers.sample(model, step, draws=1000).sample_stats
    assert stats["diverging"].any()
    assert "ConfidenceMH(target_accept=0.95)" in caplog.text
    with pytest.raises(ValueError, match=r"step=ConfidenceMH\(target_accept=0.99\)"):
        helpers.sample(model, step, target_accept=0.99)


def test_target_accept_shortens_the_steps():
    model = helpers.logistic()
    steps = (tall.ExactMH(model=model, target_accept=target) for target in (0.6, 0.99))
    bold, careful = (
        helpers.sample(model, s, draws=5).sample_stats["step_size"].mean() for s in steps
    )
    assert careful < 0.5 * bold


def test_naive_always_warns():
    with pytest.warns(tall.TallWarning, match="wrong distribution"):
        tall.NaiveMH(model=helpers.logistic())


def test_chains_start_apart_unless_asked_not_to():
    model, start = helpers.logistic(), np.array([-1.0, 0.0, 1.0])

    def first_draws(initvals=None, **options):
        step = tall.ConfidenceMH(model=model, proposal_scale=1e-9, steps_per_draw=1, **options)
        idata = helpers.sample(model, step, tune=0, draws=2, chains=3, initvals=initvals)
        return idata.posterior["beta"].values[:, 0]

    assert first_draws().std(axis=0).min() > 1e-3
    np.testing.assert_allclose(first_draws(disperse=False), 0, atol=1e-7)
    np.testing.assert_allclose(first_draws({"beta": start}), [start] * 3, atol=1e-7)
    each = first_draws([None, {model["beta"]: start}, None])
    assert list(np.isclose(each, start, atol=1e-7).all(axis=1)) == [False, True, False]


def test_ctrl_c_keeps_the_draws_so_far(logistic):
    def interrupt(trace, draw):
        if draw.draw_idx == 250:
            raise KeyboardInterrupt

    idata = helpers.sample(*logistic, chains=1, callback=interrupt)
    assert 50 <= idata.posterior.sizes["draw"] <= 51


@pytest.mark.usefixtures("ctrl_c")
def test_a_real_ctrl_c_keeps_them_wherever_it_lands():
    model = helpers.logistic()
    step = tall.ConfidenceMH(model=model, steps_per_draw=10)
    for delay in np.linspace(0.01, 0.03, 8):
        timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))

        def press(trace, draw, timer=timer):
            if draw.draw_idx == 20:
                timer.start()

        idata = helpers.sample(model, step, chains=1, tune=0, draws=10_000, callback=press)
        assert 20 <= idata.posterior.sizes["draw"] < 10_000
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    "change",
    [
        lambda beta: pm.Normal("late", beta[0], observed=np.ones(100)),
        lambda beta: pm.Potential("late", -beta.sum()),
        lambda beta: pm.Normal("late", beta[0]),
    ],
)
def test_a_step_is_stale_after_the_model_changes(change):
    with helpers.logistic() as model:
        step = tall.ConfidenceMH()
        change(model["beta"])
    spawned = {"cores": 2, "mp_ctx": "spawn"}
    for stale, options in product((lambda: step, lambda: copy.deepcopy(step)), ({}, spawned)):
        with pytest.raises(ValueError, match=r"gained or changed \['late'\]"):
            helpers.sample(model, stale(), **options)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_a_copied_step_gives_the_same_draws(clone, logistic):
    model, step = logistic
    first, second = (helpers.sample(model, s, draws=20, tune=20) for s in (step, clone(step)))
    np.testing.assert_array_equal(first.posterior["beta"], second.posterior["beta"])


def test_a_step_that_was_pickled_without_its_model_says_so(logistic):
    step = logistic[1]
    script = "import pickle, sys; pickle.load(sys.stdin.buffer).vars"
    done = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(step), capture_output=True
    )
    assert b"its model is not at hand" in done.stderr


def test_a_misspelt_option_names_the_public_class():
    with helpers.logistic(100):
        with pytest.raises(TypeError, match="^ExactMH has no argument 'temprature'.*'temperature'"):
            tall.ExactMH(temprature=2)
        with pytest.raises(TypeError, match="^ExactMH takes only vars by position"):
            tall.ExactMH(None, 0.1)


def test_asking_for_the_log_likelihood_gives_its_size(logistic):
    model, step = logistic
    with warnings.catch_warnings():
        warnings.simplefilter("error", tall.TallWarning)
        with pytest.raises(tall.TallWarning, match="log_likelihood will take 0.6 GB.*loo"):
            helpers.sample(model, step, chains=4, draws=1000, idata_kwargs={"log_likelihood": True})


@pytest.mark.parametrize("change", ["in place", "inside logp", "closure"])
def test_any_change_of_the_data_is_followed(change):
    y, weights = np.repeat([0.0, 4.0], 2000), np.repeat([1.0, 0.0], 2000)
    with pm.Model() as model:
        w = pm.Data("w", weights) if change == "inside logp" else weights

        def logp(value, mu):
            return (2 * w / 2 if change == "closure" else w) * pm.logp(pm.Normal.dist(mu), value)

        pm.CustomDist("y", pm.Flat("mu"), logp=logp, observed=y)
        step = tall.ConfidenceMH()
        plan, weights[:] = step.plan, weights[::-1].copy()
        if change == "inside logp":
            pm.set_data({"w": weights})
    assert step.vars
    assert step.plan is plan
    assert helpers.worst_z(helpers.sample(model, step), {"mu": (4, 2000**-0.5)}) < helpers.Z_LIMIT


@pytest.fixture(scope="module")
def two_parameters():
    return helpers.normal(helpers.toy_data("gaussian", 2000))


@pytest.mark.parametrize("other", [pm.DEMetropolisZ, pm.HamiltonianMC])
@pytest.mark.parametrize("zarr_trace", [False, True])
def test_beside_steps_whose_accepted_is_a_flag(other, zarr_trace, two_parameters):
    model, truth = two_parameters
    trace = helpers.zarr_trace() if zarr_trace else None
    with model:
        steps = [
            helpers.quietly(tall.ExactMH, model, vars=[model["mu"]]),
            other([model["log_sigma"]], **{"S": np.ones(1)} if other is pm.DEMetropolisZ else {}),
        ]
    idata = helpers.sample(model, steps, trace=trace, draws=1000)
    assert helpers.worst_z(idata, truth) < helpers.Z_LIMIT
    assert idata.posterior.attrs["pymc_tall_step"] == "ExactMH"


def test_diagnostics_read_a_zarr_trace(two_parameters):
    matplotlib.use("agg")
    (model, _), trace = two_parameters, helpers.zarr_trace()
    step = tall.ExactMH(model=model)
    results = {
        "memory": helpers.sample(model, step),
        "zarr": helpers.sample(model, step, trace=trace),
    }
    costs = tall.compare(results | {"store": trace})["rows_per_ess"]
    np.testing.assert_allclose(costs, costs.iloc[0])
    assert tall.plot_cost(results["zarr"]) and tall.plot_cost(trace)  # noqa: PT018


@pytest.mark.parametrize("draws", [0, 50])
def test_the_warm_up_is_kept_if_there_is_nothing_else(draws, two_parameters):
    def interrupt(trace, draw):
        if draws and draw.draw_idx == 30:
            raise KeyboardInterrupt

    model, options = two_parameters[0], {"discard_tuned_samples": False, "callback": interrupt}
    idata = helpers.sample(model, tall.ExactMH(model=model), chains=1, draws=draws, **options)
    assert idata.warmup_posterior.sizes["draw"] >= 30
    assert idata.warmup_posterior.attrs["pymc_tall_step"] == "ExactMH"


def test_pymc_is_left_as_it_was(two_parameters, monkeypatch):
    model, before = two_parameters[0], dict(vars(mcmc))
    step = tall.ExactMH(model=model)
    monkeypatch.setattr(pm, "sample", partial(pm.sample, draws=5))
    assert "pymc_tall_step" in helpers.sample(model, step, draws=5).posterior.attrs
    for name in ("init_traces", "_sample_return"):
        assert vars(mcmc)[name] in (before[name], inspect.unwrap(before[name]))
    with model:
        assert (
            "pymc_tall_step" not in helpers.sample(model, pm.Metropolis(), draws=5).posterior.attrs
        )


@pytest.mark.parametrize("meeting", ["_print_step_hierarchy", "_sample_many"])
def test_two_threads_in_pm_sample_both_keep_our_hooks(meeting, monkeypatch):
    """They meet just before their traces are made, or just after."""
    y, before = helpers.toy_data("gaussian", 5000), dict(vars(mcmc))
    barrier, compiling, fits = threading.Barrier(2, timeout=60), threading.Lock(), []

    def meet(*args, **given):
        compiling.release()
        barrier.wait()
        compiling.acquire()
        return before[meeting](*args, **given)

    def sample(model, step):
        with compiling:  # PyTensor cannot compile in two threads at once
            return helpers.sample(model, step, draws=5, tune=0)

    for _ in range(2):
        with pm.Model() as model:
            pm.Normal("y", pm.Flat("mu"), observed=pm.Data("values", y[:10]))
            fits.append((model, tall.ExactMH(data={"values": y})))
    monkeypatch.setattr(mcmc, meeting, meet)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(sample, *zip(*fits)))
    for idata in results:
        assert idata.posterior.attrs["pymc_tall_step"] == "ExactMH"
        assert "observed_data" not in idata  # which would hold the stand-in rows


@pytest.mark.parametrize(
    "lost", ["pymc_tall._hooks.sample_locals", "pymc_tall.steps.base.watch_run"]
)
def test_a_fit_outlasts_the_renaming_of_pymcs_private_names(lost, monkeypatch):
    monkeypatch.setattr(lost, lambda: {"renamed": 1})
    y = helpers.toy_data("gaussian", 5000)
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), observed=pm.Data("values", y))
        step = tall.ConfidenceMH()
        pm.set_data({"values": 3 + y})
    idata = helpers.sample(model, step)
    assert helpers.worst_z(idata, {"mu": (3 + y.mean(), 5000**-0.5)}) < helpers.Z_LIMIT


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGTERM")
def test_a_killed_process_leaves_no_file_of_rows(tmp_path):
    script = (
        "import os, runpy, sys; kept = runpy.run_path(sys.argv[1])['Handover']([1]);"
        "print(os.listdir(os.environ['TMPDIR']), flush=True); os.kill(os.getpid(), 15)"
    )
    command, folder = [sys.executable, "-c", script, handover.__file__], {"TMPDIR": str(tmp_path)}
    # It returns when the last process that holds the pipes has ended.
    assert (
        b"pymc_tall_"
        in subprocess.run(command, env=os.environ | folder, capture_output=True).stdout
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_frozen", [False, True])
def test_set_up_leaves_the_garbage_collector_as_it_was(is_frozen):
    model = helpers.normal(helpers.toy_data("gaussian", 2000))[0]
    (gc.freeze if is_frozen else gc.unfreeze)()
    try:
        tall.ConfidenceMH(model=model)
        assert bool(gc.get_freeze_count()) == is_frozen
    finally:
        gc.unfreeze()
