"""What set-up leaves for the chains, and the protocol of the ways that make it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymc_tall.fit.job import Job
from pymc_tall.fit.pilot import Pilot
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


class Setup(NamedTuple):
    """All that the chains of one mode need. None of it changes afterwards."""

    way: "Way"
    model: Split
    proxy: Proxy
    pilot: Pilot
    transport: Transport = UNCHANGED  # the coordinates of the density, the pilot and the chains
    unsettled: Unsettled | None = None

    def density(self, power: float = 1.0) -> Density:
        """Return the proxy posterior, for use in this process."""
        proxy = self.proxy
        return self.model.base.density(proxy.polynomial, proxy.exact, power, self.transport)

    def to_model(self, theta: np.ndarray) -> np.ndarray:
        """Return a chain's θ in the model's own coordinates."""
        return self.model.base.to_model(self.transport, theta)

    def from_model(self, theta: np.ndarray) -> np.ndarray:
        """Return the model's θ in a chain's coordinates."""
        return self.model.base.from_model(self.transport, theta)


class Forecast(NamedTuple):
    """What a way expects an independent draw to cost, as far as its set-up has got."""

    cost: float  # inf: only if no other way works
    setup: Setup | None = None  # the latest, from which other ways may start
    is_ready: bool = False  # then that is final, and a trial run measures the cost
    obstacle: str = ""  # why the way has given up


@dataclass
class Rivals:
    """What the other ways have reached. It is kept up to date while a way sets up."""

    cost: float = math.inf  # the lowest of their forecasts
    setup: Setup | None = None  # the latest of their set-ups


class Way:
    """A way to sample a mode. To add one, subclass this in a folder, and list it in ``ways.py``."""

    name: str  # as the option ``way`` takes it
    summary: str  # for the plan
    subsamples = True  # whether a draw is meant to cost less than a pass

    def attempt(self, job: Job, mode: Mode, rivals: Rivals) -> Iterator[Forecast]:
        """Set up in stages, with a forecast before each."""
        raise NotImplementedError

    def test(self, own: Test) -> Test | None:
        """Return the test that decides on a proposal, given the method's own. None: it stands."""
        return own

    def power(self, setup: Setup, rng: np.random.Generator) -> float:
        """Return the power of the proxy posterior on which Hamiltonian proposals run."""
        return 1.0

    def tuning_draws(self, setup: Setup) -> float:
        """Return the draws after which a chain that has started in the posterior is tuned."""
        return math.inf

    def guarantee(self, setup: Setup) -> str | None:
        """Return the guarantee, if it is not that of the method's own test."""
        return (
            "exact, since no row is left to a test"
            if setup.proxy.n_exact == setup.proxy.n_rows
            else None
        )
