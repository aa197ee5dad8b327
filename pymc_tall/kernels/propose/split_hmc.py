"""Hamiltonian Monte Carlo with its Gaussian part split off (Shahbaba, Lan, Johnson & Neal 2014).

In whitened coordinates, a standard normal's motion is a rotation of (x, p), which is done exactly.
Kicks add the rest of the force. A step has the three stages of Blanes, Casas & Sanz-Serna (2014).
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_tall._jit import dot, jit
from pymc_tall.kernels.propose.adaptation import DualAveraging
from pymc_tall.kernels.propose.basis import Basis
from pymc_tall.kernels.propose.nuts import DIVERGENCE
from pymc_tall.kernels.propose.proposal import Proposed, State
from pymc_tall.kernels.threaded import Threaded

_B, _A = 0.11888010966548, 0.29619504261126  # the paper's, for the least error on a Gaussian
_KICKS, _TURNS = (_B, 0.5 - _B, 0.5 - _B), (_A, 1 - 2 * _A, _A)  # and a last kick of _B
# A quarter turn makes a Gaussian forget its start. A little more offsets the rejections, and a
# varied length keeps any direction from coming back to where it was.
_SHORTEST, _LONGEST = 0.45 * math.pi, 0.75 * math.pi
_MOST_STEPS = 340  # in a trajectory: as many gradients as NUTS takes at most
_GAMMA = 0.25  # of dual averaging: one trajectory's acceptance is noisier than NUTS's average
TARGET_ACCEPTANCE = 0.8  # as in Stan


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


class SplitHamiltonian:
    """Each proposal is a whole Metropolis step for the density, and so is reversible for it."""

    def __init__(
        self,
        density: Threaded,
        basis: Basis,
        step_size: float,
        turns: float = 1.0,
        target: float = TARGET_ACCEPTANCE,
    ) -> None:
        """``turns`` lengthens the trajectories, for a posterior with slow directions."""
        self.density, self.basis, self.step_size, self._turns = density, basis, step_size, turns
        self._averaging, self._acceptance = DualAveraging(step_size, target, _GAMMA), target
        self.last: Whitened | None = None  # where the last proposal ended
        self._start: Whitened | None = None

    def _whitened(self, state: State) -> Whitened:
        for known in (self.last, self._start):
            if known and known.state is state:
                return known
        basis = self.basis
        return Whitened(
            state, basis.whiten(state.theta - basis.centre), basis.whiten_gradient(state.gradient)
        )

    def propose(self, state: State, rng: np.random.Generator) -> Proposed:
        """Propose a move."""
        self._start = self.last = start = self._whitened(state)
        duration = self._turns * rng.uniform(_SHORTEST, _LONGEST)
        # Rounding at random lets tuning choose any mean number of steps.
        steps = min(max(int(duration / self.step_size + rng.random()), 1), _MOST_STEPS)
        size, before = min(duration / steps, 2 * self.step_size), self.density.evaluations
        p = rng.standard_normal(len(start.x))
        energy = dot(p, p) / 2 - state.logp
        end = self._follow(start, p, size, steps)
        error = dot(p, p) / 2 - end.state.logp - energy
        self._acceptance = math.exp(-max(error, 0)) if math.isfinite(error) else 0.0
        if rng.random() < self._acceptance:
            self.last, energy = end, energy + error
        evaluations = self.density.evaluations - before
        stats = {"n_steps": evaluations, "diverging": not abs(error) < DIVERGENCE, "energy": energy}
        return Proposed(self.last.state, state.logp - self.last.state.logp, evaluations, stats)

    def _follow(self, start: Whitened, p: np.ndarray, size: float, steps: int) -> Whitened:
        """Return the end of a trajectory, and leave its momentum in ``p``."""
        x, force, basis = start.x.copy(), start.force, self.basis
        for stage in range(3 * steps):
            joined = 2 if stage and stage % 3 == 0 else 1  # with the last kick of the step before
            _kick_and_turn(x, p, force, joined * size * _KICKS[stage % 3], size * _TURNS[stage % 3])
            theta = basis.colour(x)
            theta += basis.centre
            logp, gradient = self.density(theta, with_value=stage == 3 * steps - 1)
            force = basis.whiten_gradient(gradient)
            if logp == -math.inf or not math.isfinite(dot(force, force)):
                logp = -math.inf
                break
        _kick_and_turn(x, p, force, size * _B, 0.0)
        return Whitened(State(theta, logp, gradient), x, force)

    def tune(self, state: State, accepted: bool) -> None:
        """Adapt the step size. Beyond one step for the longest trajectory, it means nothing."""
        self._averaging.update(self._acceptance, self._turns * _LONGEST)
        self.step_size = self._averaging.current

    def stop_tuning(self) -> None:
        """Freeze the step size."""
        self.step_size = self._averaging.averaged
