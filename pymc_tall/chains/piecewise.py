"""A chain of a piecewise-deterministic process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from pymc.exceptions import SamplingError

from pymc_tall.chains.gradient import StochasticGradient
from pymc_tall.chains.recipe import Recipe
from pymc_tall.fit.result import Setup
from pymc_tall.formula.program import Program
from pymc_tall.kernels.dynamics import thinning
from pymc_tall.kernels.dynamics.bouncy import bouncy
from pymc_tall.kernels.dynamics.thinning import BATCH, EVENTS, LAST_BATCH, STRETCHES, Path, Stop
from pymc_tall.kernels.dynamics.zigzag import zigzag
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.proxy.envelope import enlarged, envelope
from pymc_tall.proxy.proxy import Proxy

_STEP_TIME = 2.0  # in whitened coordinates, where the speed along each is about 1
_MOST_ENLARGEMENTS = 50  # in one draw; a path that needs more is leaving for infinity


class PiecewiseChain:
    """Runs a process, and gives it rows or a larger trust region when it asks."""

    log_share: Any = None  # a path that crosses a valley takes its proxy along

    def __init__(
        self,
        setup: Setup,
        slopes: tuple[Program, np.ndarray],
        process: Callable[..., tuple[Stop, float]],
        theta: np.ndarray,
        velocity: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.theta, self._slopes, self._process, self._rng = theta, slopes, process, rng
        d, horizon = len(theta), np.array([thinning.LONGEST_HORIZON])
        self._path = Path(theta.copy(), velocity, np.zeros(d), horizon, np.zeros(5, np.int64))
        self._axes = np.array([setup.pilot.metric.colour(unit) for unit in np.eye(d)])
        self._setup = setup
        self._use(setup.proxy)

    def move_to(self, theta: np.ndarray) -> bool:
        """Go to θ. The velocity is independent of it, and stays."""
        self.theta = self._path.theta[:] = theta
        return True

    def _use(self, proxy: Proxy) -> None:
        self._proxy, self._envelope = proxy, envelope(proxy, *self._slopes)
        self._gradient = StochasticGradient(self._setup._replace(proxy=proxy), None, self._rng)
        self.density = self._gradient.density
        self._refill()

    def _refill(self) -> None:
        batches = self._gradient.reserve(1 << 30)
        self._path.counts[[BATCH, LAST_BATCH]] = batches.start, batches.stop

    def advance(self, steps: int) -> dict[str, Any]:
        """Follow the path for a fixed time, and return the stats of the draw at its end."""
        path, counts, left, stop = self._path, self._path.counts, steps * _STEP_TIME, None
        counts[EVENTS] = rows = passes = proposals = 0
        while stop != Stop.TIME_UP:
            gradient, first, counts[STRETCHES] = self._gradient, counts[BATCH], 0
            stop, left = self._process(
                gradient.density, self._envelope, gradient.buffer, self._axes, path, left, self._rng
            )
            proposals += counts[BATCH] - first
            rows += (counts[BATCH] - first) * gradient.cost
            rows += (counts[STRETCHES] + 1) * self._proxy.n_merged
            if stop == Stop.NO_ROWS:
                self._refill()
            elif stop == Stop.EDGE and passes < _MOST_ENLARGEMENTS:
                self._use(enlarged(self._setup.model, self._proxy))
                passes += 1
            elif stop == Stop.VIOLATION:
                raise SamplingError(
                    "An event's rate passed its bound, so the draws cannot be trusted. If you "
                    "changed the data in place, build the step again. Otherwise use "
                    "DelayedAcceptanceMH or NUTS, and please report this model as a bug."
                )
            elif stop != Stop.TIME_UP or State.at(gradient.density, path.theta).logp == -np.inf:
                raise SamplingError(
                    "The path reached a point where the density is 0 or its gradient has no bound, "
                    "such as an edge of the support that depends on the parameters. Use ExactMH."
                )
        self.theta = path.theta.copy()
        return {
            "rows_read": rows + passes * self._proxy.n_rows,
            "full_passes": passes,
            "accepted": counts[EVENTS] / proposals if proposals else 1.0,
            "step_size": _STEP_TIME,
            "n_steps": proposals,
        }

    def stop_tuning(self) -> None:
        """There is nothing to freeze."""


# A kernel pickles as its source, and a worker would compile it again. These pickle by name.
def run_zigzag(*arguments: Any) -> tuple[Stop, float]:
    """Run the Zig-Zag process."""
    return zigzag(*arguments)


def run_bouncy(*arguments: Any, refresh_rate: float) -> tuple[Stop, float]:
    """Run the bouncy particle."""
    return bouncy(*arguments, refresh_rate)


@dataclass
class PiecewiseRecipe(Recipe):
    """``velocity`` draws a first one, given the generator and the number of parameters."""

    setup: Setup
    slopes: tuple[Program, np.ndarray]
    process: Callable[..., tuple[Stop, float]]
    velocity: Callable[[np.random.Generator, int], np.ndarray]
    first_steps: int = 1
    most_steps = 200  # each is hundreds of proposed events

    def chain(self, theta: np.ndarray, rng: np.random.Generator) -> PiecewiseChain:
        """Return a chain at θ."""
        return PiecewiseChain(
            self.setup, self.slopes, self.process, theta, self.velocity(rng, len(theta)), rng
        )
