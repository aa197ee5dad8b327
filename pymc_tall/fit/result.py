"""What set-up leaves for the chains, and the protocol of the ways that make it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymc_tall.fit.discontinuities import across_an_edge
from pymc_tall.fit.job import DRAWS_TO_CORRELATE, FEWEST_DRAWS, Job
from pymc_tall.fit.pilot import SHORT_RUN, Pilot
from pymc_tall.fit.probing import spaced
from pymc_tall.fit.search.mode import Mode
from pymc_tall.kernels.accept.decision import Test
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.transport import UNCHANGED, Transport
from pymc_tall.model.split import Split
from pymc_tall.proxy.proxy import Proxy


class Unsettled(NamedTuple):
    """Parameters that a pilot cannot vouch for, since trajectories never change their modes."""

    places: np.ndarray  # indicators, and effects of several modes
    draws: np.ndarray  # of those, from the prior
    refitted: np.ndarray  # the places to climb in, after a start from such a draw


class Origin(NamedTuple):
    """Where a chain starts that owes nothing to a pilot."""

    theta: np.ndarray  # a point at which every row is possible
    is_jittered: np.ndarray


class Setup(NamedTuple):
    """All that the chains of one mode need. None of it changes afterwards."""

    way: "Way"
    model: Split
    proxy: Proxy
    pilot: Pilot
    transport: Transport = UNCHANGED  # the coordinates of the density, the pilot and the chains
    unsettled: Unsettled | None = None
    origin: Origin | None = None  # if chains do not start from the pilot's draws
    power: float = 1.0  # of the proxy posterior, as Hamiltonian proposals see it

    def density(self, power: float = 1.0) -> Density:
        """Return the proxy posterior, for use in this process."""
        proxy = self.proxy
        return self.model.base.density(proxy.polynomial, proxy.direct, power, self.transport)

    def to_model(self, theta: np.ndarray) -> np.ndarray:
        """Return a chain's θ in the model's own coordinates."""
        return self.model.base.to_model(self.transport, theta)

    def draws(self, count: int = SHORT_RUN) -> np.ndarray:
        """Return some of the pilot's draws, in the model's own coordinates."""
        return np.array([self.to_model(theta) for theta in spaced(self.pilot.thetas, count)])

    def edge(self) -> np.ndarray | None:
        """Return the model's θ on either side of an edge of the support, if the pilot has met one."""
        if not self.pilot.divergences or self.pilot.discrete:
            return None
        sides = across_an_edge(self.density(), spaced(self.pilot.thetas, SHORT_RUN))
        return None if sides is None else np.array([self.to_model(theta) for theta in sides])

    def from_model(self, theta: np.ndarray) -> np.ndarray:
        """Return the model's θ in a chain's coordinates."""
        return self.model.base.from_model(self.transport, theta)


class Forecast(NamedTuple):
    """What a way expects an independent draw to cost, if its set-up goes on."""

    cost: float  # inf: go on only if no other way works; or, once it is ready, not at all
    setup: Setup | None = None  # the latest, from which other ways may start
    is_ready: bool = False  # then a trial run measures that set-up
    can_refit: bool = False  # whether, if it fails from here, better draws might mend it


@dataclass
class Rivals:
    """What the other ways have reached. It is kept up to date while a way sets up."""

    cost: float = math.inf  # the lowest of their forecasts and trials
    setup: Setup | None = None  # the latest of their set-ups
    guide: Setup | None = None  # the latest whose trial has mixed
    need_draws: bool = True  # whether anything awaits a pilot: a comparison, a refit or other modes


class Way:
    """A way to sample a mode. To add one, subclass this in a folder, and list it in ``ways.py``."""

    name: str  # as the option ``way`` takes it
    noun: str  # in the plan, if it has failed
    summary: str  # in the plan, if it is chosen
    subsamples = True  # whether a draw is meant to cost less than a pass
    warm_up = 0  # the draws that each chain needs, if set-up's tuning does not serve it

    def attempt(self, job: Job, mode: Mode, rivals: Rivals) -> Iterator[Forecast]:
        """Set up in stages, with a forecast before each. Raise ``NotTallError`` if it cannot serve."""
        raise NotImplementedError

    def reason(self, job: Job) -> str:
        """Say why no subsample serves, if this way reads all rows."""
        return "" if self.subsamples else job.why_rows_are_few()

    def test(self, own: Test) -> Test | None:
        """Return the test that decides on a proposal, given the method's own. None: it stands."""
        return own

    def power(self, setup: Setup, rng: np.random.Generator) -> float:
        """Return the power of the proxy posterior on which Hamiltonian proposals run."""
        return 1.0

    def start(self, setup: Setup, rng: np.random.Generator) -> np.ndarray:
        """Return a chain's own start."""
        return setup.pilot.dispersed(setup.density(), ~setup.model.parameters.is_discrete, rng)

    def first_window(self, setup: Setup) -> int:
        """Return the tuning draws after which a chain first fits its metric again. 0: it never does."""
        # A shorter one would fit a worse metric than the pilot's, and a dense one needs more draws.
        return max(FEWEST_DRAWS - SHORT_RUN, DRAWS_TO_CORRELATE * setup.pilot.thetas.shape[1])

    def tuning_draws(self, setup: Setup) -> float:
        """Return the draws that tune a chain: few, unless its pilot mixed slowly or serves nothing."""
        is_tuned = not self.warm_up and setup.pilot.is_plain
        return setup.pilot.sampler.settling_draws if is_tuned else math.inf

    def guarantee(self, setup: Setup) -> str | None:
        """Return the guarantee, if it is not that of the method's own test."""
        return "exact, since no row is left to a test" if setup.proxy.is_whole else None
