"""Each stage of set-up by itself, against closed forms."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytensor
import pytest

from pymc_tall.fit.job import Job, Needs
from pymc_tall.fit.result import Rivals
from pymc_tall.fit.search import nominate
from pymc_tall.fit.search.landscape import End, Landscape
from pymc_tall.fit.search.marginal import peaks_along
from pymc_tall.fit.search.modes import Search
from pymc_tall.fit.taylor import explore
from pymc_tall.fit.taylor import way as setup
from pymc_tall.kernels.optimise import maximise
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.model.reader import ModelReader
from pymc_tall.proxy.kinds import NO_PROXY
from tests import helpers

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # searches stray into overflow


@cache
def counts(events):
    model, posterior = helpers.rare_counts(events)
    return ModelReader(model).split(), posterior


def at_mode(job):
    return setup.at_mode(job, Search(job).modes[0], setup.OnProxy())


def begun(events, **needs):
    model, posterior = counts(events)
    job = Job(model, Needs(**needs))
    return job, at_mode(job), posterior


def bound_rows(job, before):
    stages = setup.bound_rows(job, before)
    try:
        while True:
            next(stages)
    except StopIteration as end:
        return end.value


def test_the_mode():
    _, found, posterior = begun(400)
    assert abs(found.pilot.thetas[0, 0] - np.log(400 / 4000)) < 0.5 * posterior.std()


@pytest.mark.parametrize(
    ("events", "sds", "holds"), [(400, 0.5, True), (400, 3, False), (1, 0.95, False)]
)
def test_an_expansion_holds_only_near_its_peak_and_where_the_rows_agree(events, sds, holds):
    """A log rate's sd is 1 / √events, and the expansion's error at h sds is h³ / (6 √events)."""
    mode = Search(Job(counts(events)[0])).modes[0]
    peak = mode.peak
    theta = peak.anchor + sds / np.sqrt(-peak.expansion.hessian.diagonal())
    assert mode.climber.still_holds(peak, theta) == holds


def test_move_anchor_comes_back_from_far_off():
    job, found, posterior = begun(400)
    far = found.pilot.thetas[0] + 20 * posterior.std()
    astray = explore.afresh(
        job, explore.expanded_at(job, found, job.model.coefficients(far[None])[0]), far
    )
    draws = setup.move_anchor(job, astray).pilot.thetas
    assert abs(draws.mean() - posterior.mean()) < posterior.std()


def test_explore_restrains_a_proxy_that_is_improper():
    job, found, posterior = begun(400)
    convex = replace(found.proxy.expansion, hessian=-found.proxy.expansion.hessian / 100)
    mended, _ = explore.explore(job, found._replace(proxy=replace(found.proxy, expansion=convex)))
    assert mended.proxy.damping > 0
    assert abs(mended.pilot.thetas.mean() - posterior.mean()) < 3 * posterior.std()


def test_bound_rows_centres_a_region_on_the_posterior_and_changes_no_input():
    job, found, posterior = begun(400)
    before = setup.move_anchor(job, found)
    region = bound_rows(job, before).proxy.region
    for sds, inside in [(-3, True), (3, True), (-15, False), (15, False)]:
        phi = job.model.coefficients(np.array([[posterior.mean() + sds * posterior.std()]]))[0]
        assert region.locate(phi).inside == inside
    assert before.proxy.weighted is None


@pytest.mark.parametrize(("events", "exact"), [(2, 4000), (40, 0)])
def test_rows_are_direct_for_a_tail_only_with_few_events(events, exact):
    job = Job(counts(events)[0])
    attempt = setup.OnProxy().attempt(job, Search(job).modes[0], Rivals())
    assert next(forecast for forecast in attempt if forecast.is_ready).setup.proxy.n_direct == exact


@pytest.mark.parametrize("bounds", [True, False])
def test_as_needed_takes_the_proxy_away(bounds):
    job, found, _ = begun(400, taylor=False, bounds=bounds)
    proxy = setup.as_needed(job, setup.move_anchor(job, found)).proxy
    assert proxy.kind is NO_PROXY
    assert not proxy.polynomial.curvatures.any()
    assert (proxy.weighted is not None) == bounds


def test_a_transport_centres_only_the_groups_with_many_rows():
    group = np.repeat(np.arange(12), [1] * 6 + [2000] * 6)
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        a = pm.HalfNormal("tau") * pm.Normal("z", shape=12)
        pm.Normal(
            "y", a[group], observed=rng.normal(0, 0.3, 12)[group] + rng.normal(size=len(group))
        )
    job = Job(ModelReader(model).split())
    fit = setup.move_anchor(job, at_mode(job), Search(job).modes[0])
    low, high = (fit.to_model(fit.pilot.centre + x * np.eye(13)[0]) for x in (-0.1, 0.1))
    noisy = (fit.to_model(fit.pilot.centre + 1 + (x - 1) * np.eye(13)[0]) for x in (-0.1, 0.1))
    powers = (
        np.log(np.divide(*(abs(x - mean) for x, mean in zip(noisy, (low, high))))[1:])
        / (high - low)[0]
    )
    assert powers[:6].max() < 0.4  # the sd of z falls as this power of τ
    assert powers[6:].min() > 0.9


def test_a_climb_ends_where_its_slope_overflows():
    assert not maximise(lambda x: (0.0, np.full(1, 1e200)), np.zeros(1), np.full(1, 1e200), 5)[2]


@pytest.mark.slow
def test_the_weights_of_a_basis_have_one_mode_and_need_no_scans(monkeypatch):
    rng = np.random.default_rng(0)
    x = np.linspace(0, 1, 20_000)[:, None]
    with pm.Model() as model:
        kernel = pm.HalfNormal("sd") ** 2 * pm.gp.cov.Matern52(1, pm.LogNormal("length", -1, 0.5))
        trend = pm.gp.HSGP([30], c=1.5, cov_func=kernel).prior("trend", X=x)
        y = rng.negative_binomial(50, 50 / (50 + np.exp(4 + np.sin(5 * x[:, 0]) / 5)))
        mu = pm.math.exp(pm.Normal("a", 4) + trend)
        pm.NegativeBinomial("y", mu=mu, alpha=pm.Gamma("alpha", 2, 0.01), observed=y)
    scanned, scan = set(), nominate.scan
    monkeypatch.setattr(nominate, "scan", lambda *a, **k: scanned.add(a[3]) or scan(*a, **k))
    (mode,) = Search(Job(ModelReader(model).split())).modes
    assert len(mode.bimodal) == 0
    assert 0 < len(scanned) <= 4


@pytest.mark.slow
def test_a_lone_variable_in_single_precision_has_a_gradient_in_double():
    with pytensor.config.change_flags(floatX="float32"), pm.Model() as model:
        pm.Normal("y", pm.Normal("a", shape=10)[np.arange(500) % 10], observed=np.zeros(500))
        prior = ModelReader(model).split().base.prior
    np.testing.assert_allclose(State.at(prior, np.arange(10.0)).gradient, -np.arange(10))


def test_an_effects_sd_is_guessed_again_where_newtons_method_has_moved_it():
    with pm.Model() as model:
        pm.HalfNormal("u", shape=3)
    job = Job(ModelReader(model).split())
    landscape = Landscape(job, job.model.base.prior, np.arange(3), np.arange(3))
    far = np.repeat([-200.0, np.log(195)], 3)  # in the flat tail of log u, this sd does no harm
    assert landscape.at(np.r_[np.zeros(3), far[3:]])[0] < -1e100
    assert landscape.at(landscape.moved(far, np.zeros(3)))[0] > -20


def test_the_progress_of_unfinished_climbs_is_no_peak_along_a_scale():
    def at(x):
        """The marginal peaks at x[0] = 0. Each climb closes a fifth of a gap in x[1]."""
        return x[0] - np.exp(2 * x[0]) / 2 - x[1], np.array([1 - np.exp(2 * x[0]), -1])

    def climb(x, *limits):
        return End(y := x * [1, 0.8], at(y)[0], False)

    landscape = SimpleNamespace(at=at, climb=climb)
    (peak,) = peaks_along(landscape, climb(np.array([0.0, 50])), 0, lambda x: 0)
    assert abs(peak.x[0]) <= 1
