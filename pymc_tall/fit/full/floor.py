"""The floor: NUTS on all rows, in the model's own coordinates. It rests on none of set-up's guesses."""

import math
from collections.abc import Iterator

import numpy as np

from pymc_tall.fit import cost
from pymc_tall.fit.full.rows import all_rows
from pymc_tall.fit.job import Job
from pymc_tall.fit.pilot import FIRST_WINDOW, SHORT_RUN, begin, run_nuts
from pymc_tall.fit.result import Forecast, Origin, Rivals, Setup, Way
from pymc_tall.fit.search.mode import Mode
from pymc_tall.kernels.accept.decision import Test
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.optimise import SHORTENINGS
from pymc_tall.kernels.propose.proposal import State


class PlainNuts(Way):
    """Each chain has a start of its own, and a whole warm-up, as under ``pm.sample()``."""

    name, noun, summary = "nuts", "plain NUTS", "plain NUTS on all rows"
    subsamples = False
    warm_up = 500  # five windows for the metric, and then time for the step size

    def attempt(self, job: Job, mode: Mode, rivals: Rivals) -> Iterator[Forecast]:
        yield Forecast(cost.of_plain_nuts(job.model, job.model.n_rows))
        job.report("starting plain NUTS")
        proxy, origin = all_rows(job), _origin(job, mode)
        density = job.model.base.density(proxy.polynomial, proxy.direct)
        pilot = begin(density, _jittered(density, origin, job.rng), job.rng, mode.climber.discrete)
        # Beside other steps or jumps of effects, a chain cannot fit a metric for itself.
        if rivals.need_draws or not job.needs.recentre or len(mode.bimodal):
            pilot = run_nuts(density, pilot, SHORT_RUN, job.rng)
        yield Forecast(math.inf, Setup(self, job.model, proxy, pilot, origin=origin), is_ready=True)

    def reason(self, job: Job) -> str:
        return "no other way was quicker" if job.has_floor else ""

    def test(self, own: Test) -> None:
        return None

    def start(self, setup: Setup, rng: np.random.Generator) -> np.ndarray:
        assert setup.origin
        return _jittered(setup.density(), setup.origin, rng)

    def first_window(self, setup: Setup) -> int:
        return FIRST_WINDOW


def _origin(job: Job, mode: Mode) -> Origin:
    """PyMC's initial point. But where the search had to choose among peaks, its choice stands."""
    is_real = ~job.model.parameters.is_discrete
    if mode.near is None or not mode.was_chosen:
        return Origin(mode.climber.possible, is_real)
    return Origin(mode.near, is_real & mode.climber.is_scale)


def _jittered(density: Density, origin: Origin, rng: np.random.Generator) -> np.ndarray:
    """Move each entry by up to 1, as PyMC does; or by less, until the density there is usable."""
    jitter = origin.is_jittered * rng.uniform(-1, 1, len(origin.theta))
    for share in SHORTENINGS:
        if (state := State.at(density, origin.theta + share * jitter)).is_usable:
            return state.theta
    return origin.theta
