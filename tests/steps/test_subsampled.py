"""A user's own acceptance test, through the public protocol alone."""

from functools import cache

import nbformat
import numpy as np
import pymc as pm
import pytest

import pymc_tall as tall
from tests import helpers
from tests.helpers import Z_LIMIT, quietly, sample, worst_z
from tests.test_docs import execute

SOURCE = """
def hoeffding(d):
    if abs(d.threshold) >= d.bound:
        return d.threshold < 0
    z, look = np.empty(0), 0
    while np.isfinite(d.bound) and len(z) < d.n / 8:
        r, bounds = d.weighted(max(len(z), 16))
        z, look = np.append(z, d.bound * r / bounds), look + 1
        if abs(z.mean() - d.threshold) > d.bound * np.sqrt(2 * np.log(200 * look**2) / len(z)):
            return z.mean() > d.threshold
    return d.total() > d.threshold
"""
exec(SOURCE, SPACE := {"np": np})


@cache
def skewed():
    model, truth = helpers.rare_counts(events=30)
    return model, {"a": (truth.mean(), truth.std())}


def one_batch(d):
    return d.n * d.uniform(400).mean() > d.threshold


def test_a_right_test_is_right_and_a_wrong_one_is_caught():
    model, truth = skewed()
    right = sample(model, quietly(tall.SubsampledMH, model, test=SPACE["hoeffding"]), draws=1500)
    wrong = sample(model, quietly(tall.SubsampledMH, model, test=one_batch, proxy=None))
    assert worst_z(right, truth) < Z_LIMIT < worst_z(wrong, truth)
    assert tall.audit(right, model).passed
    assert not tall.audit(wrong, model).passed
    assert tall.compare({"right": right, "wrong": wrong}).sd_error["wrong"] > 0.5
    assert "hoeffding" in right.posterior.attrs["pymc_tall_guarantee"]


def with_direct_rows():
    x = np.append(np.random.default_rng(0).normal(size=3000), [40, -60])
    with pm.Model() as model:
        pm.Poisson("y", pm.math.exp(pm.Normal("b", 0, 0.1) * x), observed=np.arange(3002) % 3)
    return model


@pytest.mark.parametrize("proxy", ["taylor", None])
@pytest.mark.parametrize("scale", [0.003, 0.1])  # inside the trust region, and beyond it
def test_a_decision_keeps_its_promises(proxy, scale):
    model, seen = with_direct_rows(), []
    logp = model.compile_logp()

    def test(d):
        first, rest = d.uniform(1000), d.uniform(d.n)
        assert (len(first), len(rest), len(d.uniform(5))) == (1000, d.n - 1000, 0)
        assert first.sum() + rest.sum() == pytest.approx(d.total(), abs=1e-6)
        assert len(d.uniform(2 * d.n, replace=True)) == 2 * d.n
        a, b = ({"b": point.state.theta[0]} for point in d._move[:2])
        assert d.known + d.total() == pytest.approx(logp(b) - logp(a), abs=1e-6)
        if np.isfinite(d.bound):
            r, bounds = d.weighted(500)
            z = d.bound * r / bounds
            assert np.abs(z).max() <= d.bound
            assert abs(z.mean() - d.total()) < 5 * z.std() / 500**0.5 + 1e-9
        else:
            with pytest.raises(ValueError, match=r"use decision\.total"):
                d.weighted(1)
        seen.append(np.isfinite(d.bound))
        return d.total() > d.threshold

    step = quietly(tall.SubsampledMH, model, test=test, proxy=proxy, proposal_scale=scale)
    sample(model, step, draws=20, tune=0, chains=1)
    assert any(seen) if scale < 0.01 else not all(seen)
    if proxy:
        assert {3000, 3001} <= set(step.exact_positions["y"])
        assert len(step.exact_positions["y"]) == step.plan.exact_rows < 300


class Counting:
    calls = 0

    def __call__(self, d):
        self.calls += 1
        d.uniform(self.calls)
        return d.threshold < 0


def test_each_chain_has_its_own_copy_of_the_test():
    model, test = helpers.logistic(), Counting()
    step = quietly(tall.SubsampledMH, model, test=test, proposal_scale=0.01, steps_per_draw=1)
    rows = sample(model, step, draws=5, tune=0).sample_stats["rows_read"]
    assert rows.values.tolist() == [[1, 2, 3, 4, 5]] * 2
    assert test.calls == 0


@pytest.mark.parametrize(
    ("test", "error", "words"),
    [
        ("barker", TypeError, "function of one Decision"),
        (Counting, TypeError, "function of one Decision"),
        (lambda d: None, TypeError, "returned None"),
        (lambda d: 0.3, TypeError, "returned 0.3"),
        (lambda d: d.uniform(d.n / 7), ValueError, "whole number"),
    ],
)
def test_a_slip_is_named_before_sampling(test, error, words):
    with pytest.raises(error, match=words):
        tall.SubsampledMH(test=test, model=helpers.logistic())


@pytest.mark.slow
@pytest.mark.slowest
def test_a_test_from_a_notebook_cell_under_fork_and_spawn(tmp_path, monkeypatch):
    run = """
from scipy import stats
import arviz as az
with pm.Model():
    pm.Poisson("y", pm.math.exp(pm.Flat("a", initval=-5.0)), observed=np.arange(4000) < 30)
    step = tall.SubsampledMH(test=hoeffding)
    options = {"step": step, "chains": 2, "cores": 2, "random_seed": 1, "progressbar": False}
    fork, spawn = (pm.sample(mp_ctx=c, **options).posterior["a"].values for c in ("fork", "spawn"))
assert (fork == spawn).all()
assert abs(fork.mean() - stats.loggamma(30, loc=-np.log(4000)).mean()) < 4 * az.mcse(fork)
tall.plot_decision(step);
"""
    cells = ["import numpy as np, pymc as pm, pymc_tall as tall", SOURCE, run]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    assert any("image/png" in o.get("data", {}) for o in execute(notebook, tmp_path, monkeypatch))
