"""What every proposal offers, and the Hamiltonian one."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from pymc_tall.kernels.density import Density, log_density
from pymc_tall.kernels.propose.adaptation import DualAveraging, MetricWindows
from pymc_tall.kernels.propose.metric import Metric
from pymc_tall.kernels.propose.nuts import MAX_DEPTH, nuts

TARGET_ACCEPTANCE = 0.85  # a little above Stan's, as gradients on the proxy are cheap


class State(NamedTuple):
    """θ, with the log density that proposals see and its gradient."""

    theta: np.ndarray
    logp: float
    gradient: np.ndarray

    @classmethod
    def at(cls, density: Density, theta: np.ndarray) -> "State":
        """Evaluate ``density``."""
        gradient = np.zeros(len(theta))
        return cls(theta, log_density(density, theta, gradient), gradient)


class Proposed(NamedTuple):
    """A proposed move from θ to θ′."""

    state: State
    log_hastings: float  # log q(θ | θ′) − log q(θ′ | θ)
    evaluations: int  # of the density; each reads the exact rows
    stats: dict[str, Any]


class Proposal(Protocol):
    """The first stage of a Metropolis step."""

    step_size: float

    def propose(self, state: State, rng: np.random.Generator) -> Proposed:
        """Propose a move."""

    def tune(self, state: State, accepted: bool) -> None:
        """Learn from the last step, which ended in ``state``."""

    def stop_tuning(self) -> None:
        """Freeze all settings."""


class Effort(NamedTuple):
    """How much NUTS one proposal is."""

    repeats: int = 1
    max_depth: int = MAX_DEPTH
    caution: float = 1.0  # the step size after tuning, over the one that tuning found
    target: float = TARGET_ACCEPTANCE  # of leapfrog steps, that tuning aims at
    turns: float = 1.0  # the length of split HMC's trajectories, over the usual
    jumps: bool = False  # whether the density has them; its gradient then says little of its scale


# No step is small enough to cross a jump without an error in energy, so NUTS would shrink its steps
# without end. A short line of points, of which half are worth taking, walks across them.
ACROSS_JUMPS = Effort(max_depth=3, target=0.5, jumps=True)


class Hamiltonian:
    """Propose where NUTS on the proxy posterior ends up.

    NUTS is reversible for that density, and so is NUTS repeated. The Hastings term is therefore
    minus the change in the density, and only what the density misses is left to be tested.
    """

    def __init__(
        self,
        density: Density,
        metric: Metric,
        step_size: float,
        first_window: int,
        effort: Effort = Effort(),  # noqa: B008 (it is immutable)
    ) -> None:
        self.density, self.step_size, self.effort = density, step_size, effort
        self.windows = MetricWindows(metric, first_window, effort.jumps)
        self._averaging = DualAveraging(step_size, effort.target)
        self._acceptance = effort.target

    def propose(self, state: State, rng: np.random.Generator) -> Proposed:
        """Propose a move."""
        new, n_steps, diverging = state, 0, False
        for _ in range(self.effort.repeats):
            # A varied step size keeps trajectories from circling a Gaussian in whole steps.
            size = self.step_size * (0.8 + 0.4 * rng.random())
            *end, steps, self._acceptance, energy, diverged = nuts(
                self.density, self.windows.metric, size, self.effort.max_depth, *new, rng
            )
            new, n_steps, diverging = State(*end), n_steps + steps, diverging or diverged
        stats = {"n_steps": n_steps, "diverging": diverging, "energy": energy}
        return Proposed(new, state.logp - new.logp, n_steps, stats)

    def tune(self, state: State, accepted: bool) -> None:
        """Adapt the step size to the trajectories' energy error, and the metric to the draws."""
        self._averaging.update(self._acceptance)
        if self.windows.update(state.theta, state.gradient):
            self._averaging = DualAveraging(self._averaging.averaged, self.effort.target)
        self.step_size = self._averaging.current

    def stop_tuning(self) -> None:
        """Freeze all settings."""
        self.step_size = self.effort.caution * self._averaging.averaged
