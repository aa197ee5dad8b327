"""What every proposal offers, and what the Hamiltonian ones share."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np

from pymc_tall._meter import CALL, STEP, spend
from pymc_tall.kernels.density import Density, log_density
from pymc_tall.kernels.propose.adaptation import DualAveraging, MetricWindows
from pymc_tall.kernels.propose.metric import DenseMetric
from pymc_tall.kernels.propose.nuts import MAX_DEPTH, boxed, nuts

TARGET_ACCEPTANCE = 0.85  # a little above Stan's, as gradients on the proxy are cheap


class State(NamedTuple):
    """θ, with the log density that proposals see and its gradient."""

    theta: np.ndarray
    logp: float
    gradient: np.ndarray

    @classmethod
    def at(cls, density: Density, theta: np.ndarray) -> "State":
        """Evaluate ``density``."""
        spend(CALL + density.cost, density.n_direct)
        gradient = np.zeros(len(theta))
        return cls(theta, log_density(density, theta, gradient), gradient)

    @property
    def is_usable(self) -> bool:
        """Whether a trajectory can pass through it."""
        return bool(np.isfinite(self.logp + self.gradient @ self.gradient))


class Proposed(NamedTuple):
    """A proposed move from θ to θ′."""

    state: State
    log_hastings: float  # log q(θ | θ′) − log q(θ′ | θ)
    evaluations: int  # of the density; each reads the direct rows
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

    def threads(self, count: int) -> AbstractContextManager:
        """Return a context in which gradients may use so many threads."""


class Effort(NamedTuple):
    """How much Hamiltonian Monte Carlo one proposal is."""

    repeats: int = 1
    max_depth: int = MAX_DEPTH  # a trajectory has under 2^max_depth gradients
    caution: float = 1.0  # the step size after tuning, over the one that tuning found
    target: float = TARGET_ACCEPTANCE  # of leapfrog steps, that tuning aims at
    is_discontinuous: bool = False  # the density; its gradient then says little of its scale


# No step is small enough to cross a discontinuity without an error in energy, so NUTS would shrink its
# steps without end. A short line of points, of which half are worth taking, walks across them.
ACROSS_DISCONTINUITIES = Effort(max_depth=3, target=0.5, is_discontinuous=True)


class Hamiltonian:
    """Propose where a Markov chain on the proxy posterior ends up. A subclass makes its transition.

    Each transition is reversible for that density, and so is one repeated. The Hastings term is
    therefore minus the change in the density, and only what the density misses is left to be tested.
    """

    name: str
    fewest_gradients: int  # that a draw needs to be worth making
    settling_draws: int  # in which a chain that begins with a pilot's settings makes them its own
    _gamma = 0.05  # of dual averaging
    metric_at: Callable[[np.ndarray, DenseMetric], DenseMetric] | None = None  # by discrete values

    def __init__(self, density: Density, metric: Any, step_size: float, effort: Effort) -> None:
        self.density, self.metric, self.step_size, self.effort = density, metric, step_size, effort
        self._averaging = DualAveraging(step_size, effort.target, self._gamma)
        self._acceptance = effort.target
        self.moves: list[Moves] = []  # for what trajectories cannot move

    def _transition(self, state: State, rng: np.random.Generator) -> tuple[State, int, float, bool]:
        """Return the new state, its gradients and its energy, and whether it diverged."""
        raise NotImplementedError

    def learn_metric(self, first_window: int) -> None:
        """Have tuning fit the metric to its draws."""
        raise NotImplementedError

    def propose(self, state: State, rng: np.random.Generator) -> Proposed:
        """Propose a move. The other moves come before and, mirrored, after: that is reversible."""
        spend(STEP)
        new, n_steps, diverging = state, 0, False
        others = -sum(moves.evaluations for moves in self.moves)
        for moves in self.moves:
            new = moves.sweep(new, rng)
        for _ in range(self.effort.repeats):
            new, steps, energy, diverged = self._transition(new, rng)
            n_steps, diverging = n_steps + steps, diverging or diverged
        for moves in reversed(self.moves):
            new = moves.sweep(new, rng)
        others += sum(moves.evaluations for moves in self.moves)
        stats = {"n_steps": n_steps, "diverging": diverging, "energy": energy}
        return Proposed(new, state.logp - new.logp, n_steps + others, stats)

    def stop_tuning(self) -> None:
        """Freeze all settings."""
        self.step_size = self.effort.caution * self._averaging.averaged

    def tune(self, state: State, accepted: bool) -> None:
        """Adapt the step size to the trajectories' energy error, and the metric to the draws."""
        raise NotImplementedError

    def threads(self, count: int) -> AbstractContextManager:
        """Return a context in which gradients may use so many threads."""
        return nullcontext()


class Moves:
    """Metropolis moves on a density. A sweep repeats one reversible kernel."""

    def __init__(self, density: Density) -> None:
        self._density, self.evaluations = density, 0

    def _at(self, theta: np.ndarray) -> State:
        self.evaluations += 1
        return State.at(self._density, theta)

    def _decide(
        self, state: State, theta: np.ndarray, log_jacobian: float, rng: np.random.Generator
    ) -> State:
        new = self._at(theta)
        return new if -rng.standard_exponential() < new.logp - state.logp + log_jacobian else state

    def sweep(self, state: State, rng: np.random.Generator) -> State:
        """Make some moves."""
        raise NotImplementedError


class NoUTurn(Hamiltonian):
    """NUTS, with a ``DenseMetric``."""

    name, fewest_gradients = "NUTS", 15
    settling_draws = 150  # two windows, which measure how many steps a draw needs
    _windows: MetricWindows | None = None

    def learn_metric(self, first_window: int) -> None:
        self._windows = MetricWindows(self.metric, first_window, self.effort.is_discontinuous)

    def _transition(self, state: State, rng: np.random.Generator) -> tuple[State, int, float, bool]:
        # A varied step size keeps trajectories from circling a Gaussian in whole steps.
        size = self.step_size * (0.8 + 0.4 * rng.random())
        metric = self.metric_at(state.theta, self.metric) if self.metric_at else self.metric
        *end, steps, self._acceptance, energy, diverged = nuts(
            self.density, metric, size, self.effort.max_depth, *state, boxed(rng)
        )
        spend(steps * self.density.cost, steps * self.density.n_direct)
        return State(*end), steps, energy, diverged

    def tune(self, state: State, accepted: bool) -> None:
        self._averaging.update(self._acceptance)
        if self._windows and self._windows.update(state.theta, state.gradient):
            self.metric = self._windows.metric
            self._averaging = DualAveraging(self._averaging.averaged, self.effort.target)
        self.step_size = self._averaging.current
