"""Hamiltonian Monte Carlo with its Gaussian part split off (Shahbaba, Lan, Johnson & Neal 2014).

In whitened coordinates, a standard normal's motion is a rotation of (x, p), which is done exactly.
Kicks add the rest of the force. A step has the three stages of Blanes, Casas & Sanz-Serna (2014).
"""

import math
from contextlib import AbstractContextManager
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymc_tall._jit import dot, jit
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.propose.autoregressive import MixedWithNuts
from pymc_tall.kernels.propose.nuts import DIVERGENCE
from pymc_tall.kernels.propose.proposal import Effort, Hamiltonian, State
from pymc_tall.kernels.propose.sparse_metric import SparseMetric, Window
from pymc_tall.kernels.threaded import Threaded

_B, _A = 0.11888010966548, 0.29619504261126  # the paper's, for the least error on a Gaussian
_KICKS, _TURNS = (_B, 0.5 - _B, 0.5 - _B), (_A, 1 - 2 * _A, _A)  # and a last kick of _B
# A quarter turn makes a Gaussian forget its start. A little more offsets the rejections, and a
# varied length keeps any direction from coming back to where it was.
_SHORTEST, _LONGEST = 0.45 * math.pi, 0.75 * math.pi


class Whitened(NamedTuple):
    """A state, with its position and gradient in whitened coordinates."""

    state: State
    x: np.ndarray
    force: np.ndarray


@jit
def _kick_and_turn(
    x: np.ndarray, p: np.ndarray, force: np.ndarray, kick: float, angle: float
) -> None:
    cos, sin = math.cos(angle), math.sin(angle)
    for i in range(len(x)):
        kicked = p[i] + kick * (force[i] + x[i])  # the rotation does the force −x
        x[i], p[i] = cos * x[i] + sin * kicked, cos * kicked - sin * x[i]


class SplitHamiltonian(Hamiltonian):
    """Split HMC, with a ``SparseMetric``. Each transition ends with its own Metropolis test."""

    name, fewest_gradients = "split HMC", 100  # a trajectory that is cut short is of little use
    settling_draws = 30  # one step is a draw, so only its size is left to tune
    _gamma = 0.25  # one trajectory's acceptance is noisier than NUTS's average
    _window: Window | None = None

    def __init__(
        self, density: Density, metric: SparseMetric, step_size: float, effort: Effort
    ) -> None:
        super().__init__(density, metric, step_size, effort)
        self._threaded = Threaded(density)
        self._last: Whitened | None = None  # where the last transition ended
        self._start: Whitened | None = None

    def threads(self, count: int) -> AbstractContextManager:
        return self._threaded.threads(count)

    def learn_metric(self, first_window: int) -> None:
        """There is one window, which lasts until tuning stops."""
        self._window = Window(self.metric)

    def _whitened(self, state: State) -> Whitened:
        for known in (self._last, self._start):
            if known and known.state is state:
                return known
        metric = self.metric
        return Whitened(
            state,
            metric.whiten(state.theta - metric.centre),
            metric.whiten_gradient(state.gradient),
        )

    def _transition(self, state: State, rng: np.random.Generator) -> tuple[State, int, float, bool]:
        return self.moved(self._whitened(state), rng)

    def moved(self, start: Whitened, rng: np.random.Generator) -> tuple[State, int, float, bool]:
        """Make a transition from a whitened state."""
        self._start = self._last = start
        duration = rng.uniform(_SHORTEST, _LONGEST)
        # Rounding at random lets tuning choose any mean number of steps.
        steps = min(
            max(int(duration / self.step_size + rng.random()), 1), 2**self.effort.max_depth // 3
        )
        size, before = min(duration / steps, 2 * self.step_size), self._threaded.evaluations
        p = rng.standard_normal(len(start.x))
        energy = dot(p, p) / 2 - start.state.logp
        end = self._follow(start, p, size, steps)
        error = dot(p, p) / 2 - end.state.logp - energy
        self._acceptance = math.exp(-max(error, 0)) if math.isfinite(error) else 0.0
        if rng.random() < self._acceptance:
            self._last, energy = end, energy + error
        return (
            self._last.state,
            self._threaded.evaluations - before,
            energy,
            not abs(error) < DIVERGENCE,
        )

    def _follow(self, start: Whitened, p: np.ndarray, size: float, steps: int) -> Whitened:
        """Return the end of a trajectory, and leave its momentum in ``p``."""
        x, force, metric = start.x.copy(), start.force, self.metric
        for stage in range(3 * steps):
            joined = 2 if stage and stage % 3 == 0 else 1  # with the last kick of the step before
            _kick_and_turn(x, p, force, joined * size * _KICKS[stage % 3], size * _TURNS[stage % 3])
            theta = metric.colour(x)
            theta += metric.centre
            logp, gradient = self._threaded(theta, with_value=stage == 3 * steps - 1)
            force = metric.whiten_gradient(gradient)
            if logp == -math.inf or not math.isfinite(dot(force, force)):
                logp = -math.inf
                break
        _kick_and_turn(x, p, force, size * _B, 0.0)
        return Whitened(State(theta, logp, gradient), x, force)

    def tune(self, state: State, accepted: bool) -> None:
        # Beyond one step for the longest trajectory, the step size means nothing.
        self._averaging.update(self._acceptance, _LONGEST)
        self.step_size = self._averaging.current
        if self._window and self._last:
            self._window.add(*self._last[1:], self._last is not self._start)

    def stop_tuning(self) -> None:
        super().stop_tuning()
        if self._window:
            self.metric = self._window.fitted()
            self._window = None
            self._last = None
            self._start = None


class SplitOrNuts(MixedWithNuts):
    """Where a density is only roughly normal, most moves are one step of split HMC."""

    name = "split HMC mixed with NUTS"
    _by_nuts = 0.1  # so long a step can stick in a hyperparameter's tail

    @cached_property
    def _split(self) -> SplitHamiltonian:
        metric = SparseMetric.plain(self._centre, np.arange(len(self._centre)), self._root)
        return SplitHamiltonian(self.density, metric, _LONGEST, Effort())

    def _move(self, state: State, rng: np.random.Generator) -> tuple[State, int, float, bool]:
        x, force = self._whitened(state), self._split.metric.whiten_gradient(state.gradient)
        new, gradients, energy, _ = self._split.moved(Whitened(state, x, force), rng)
        return new, gradients, energy, False  # only NUTS's divergences show a part that is missed
