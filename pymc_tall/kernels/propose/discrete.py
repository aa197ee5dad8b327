"""Moves for discrete parameters, which θ holds as whole numbers.

A flip alone seldom succeeds on tall data: the continuous parameters fit the old value to a
thousandth. So each value z of the discrete parameters has a Gaussian fit (m, A) of the continuous
ones, and a move from z to z′ carries those along, to m′ + A′A⁻¹(θ − m). This is a reversible
jump (Green 1995) with the Jacobian |A′| / |A|. A poor fit costs acceptances, never correctness.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pymc_tall.kernels.density import Density
from pymc_tall.kernels.laplace import Gaussian, laplace
from pymc_tall.kernels.propose.metric import Metric
from pymc_tall.kernels.propose.proposal import Effort, Hamiltonian, Proposed, State

MOST_CARRIED = 200  # parameters of either kind: a fit costs a few gradients for each
_FEW_VALUES = 32  # up to this many are proposed uniformly, as they may have no order
_WIDEST = 2**30  # of a step among more values
_CACHE = 2**23  # entries of each of the fits' matrices, or 64 MB
_MOST_MOVES = 500  # in a sweep; more steps a draw make up for the rest
# The shares of moves that swap two entries, as for rival predictors, and that step by one.
_SWAPS, _UNIT_STEPS = 0.2, 0.1


class Discrete(NamedTuple):
    """Where the discrete parameters lie in θ, and the values that each was seen to allow."""

    places: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray
    is_scale: np.ndarray  # for each entry of θ: a group scale, which must not be maximised

    @classmethod
    def of(
        cls, prior: Density, theta: np.ndarray, places: np.ndarray, is_scale: np.ndarray
    ) -> "Discrete":
        """Step away from θ until the prior ends."""

        def end(k: int, sign: int) -> float:
            moved, reach = theta.copy(), 0
            while reach < _WIDEST:
                further = reach + 1 if reach < _FEW_VALUES else 2 * reach
                moved[k] = theta[k] + sign * further
                if State.at(prior, moved).logp == -math.inf:
                    break
                reach = further
            return theta[k] + sign * reach

        lowest, highest = (np.array([end(k, sign) for k in places]) for sign in (-1, 1))
        return cls(places, lowest, highest, is_scale)

    def neighbour(self, theta: np.ndarray, own: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Change θ at one or two of ``places[own]``. The way back is just as likely."""
        kind, first, second, size, side = rng.random(5)
        j, new = own[int(first * len(own))], theta.copy()
        k, span, sign = self.places[j], self.highest[j] - self.lowest[j], 1 - 2 * (side < 0.5)
        if kind < _SWAPS and len(own) > 1:
            other = self.places[own[int(second * len(own))]]
            new[k], new[other] = theta[other], theta[k]
        elif kind > 1 - _UNIT_STEPS or not span:  # other parameters may have moved the ends
            new[k] += sign
        elif span >= _FEW_VALUES:  # any order of magnitude
            new[k] += sign * math.floor(span**size)
        elif 0 <= (position := theta[k] - self.lowest[j]) <= span:
            new[k] = self.lowest[j] + (position + 1 + math.floor(size * span)) % (span + 1)
        return new


class Jumps:
    """Metropolis moves of the discrete parameters on a density. ``held`` entries stay as they are."""

    def __init__(
        self, density: Density, discrete: Discrete, near: np.ndarray, held: np.ndarray
    ) -> None:
        self._density, self._discrete, self.evaluations = density, discrete, 0
        self._own = np.flatnonzero(~held[discrete.places])
        self._moving = np.setdiff1d(np.flatnonzero(~held), discrete.places)
        bits = np.log2(1 + discrete.highest - discrete.lowest)[self._own].clip(min=1)
        self._moves = min(math.ceil(bits.sum()), _MOST_MOVES)
        self.carries = 0 < len(self._moving) <= MOST_CARRIED >= len(discrete.places)
        if self.carries:
            # Every fit starts from the same point, so that it is a function of z alone.
            self._first = laplace(self._at, near, self._moving, discrete.is_scale)
            self._fit: Callable = lru_cache(_CACHE // max(len(self._moving), 32) ** 2)(
                self._new_fit
            )

    def _at(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        self.evaluations += 1
        return State.at(self._density, theta)[1:]

    def _new_fit(self, z: bytes) -> Gaussian:
        theta = self._first.mode.copy()
        theta[self._discrete.places] = np.frombuffer(z)
        return laplace(self._at, theta, self._moving, self._discrete.is_scale, self._first)

    def fit(self, theta: np.ndarray) -> Gaussian:
        """Return the fit for the discrete values in θ."""
        return self._fit(theta[self._discrete.places].tobytes())

    def sweep(self, state: State, rng: np.random.Generator) -> State:
        """Make about one move for each bit of the discrete parameters."""
        moving = self._moving
        for _ in range(self._moves):
            theta, log_jacobian = self._discrete.neighbour(state.theta, self._own, rng), 0.0
            if (theta == state.theta).all():
                continue
            if self.carries:
                old, new = self.fit(state.theta), self.fit(theta)
                white = old.inverse @ (theta - old.mode)[moving]
                theta[moving] = new.mode[moving] + new.scale * (new.matrix @ white)
                log_jacobian = new.log_volume - old.log_volume
            proposed = State(theta, *self._at(theta))
            if -rng.standard_exponential() < proposed.logp - state.logp + log_jacobian:
                state = proposed
        return state

    def metric(self, theta: np.ndarray) -> Metric:
        """Return the metric that fits the discrete values in θ."""
        fit, scale = self.fit(theta), np.zeros(len(theta))
        scale[self._moving] = fit.scale
        return Metric(scale, self._moving, fit.matrix)


class JumpsAndHamiltonian(Hamiltonian):
    """A sweep, NUTS and another sweep. That reads the same backwards, so it is reversible too."""

    def __init__(
        self,
        density: Density,
        metric: Metric,
        step_size: float,
        first_window: int,
        effort: Effort,
        jumps: Jumps,
    ) -> None:
        super().__init__(density, metric, step_size, 0 if jumps.carries else first_window, effort)
        self._jumps = jumps

    def propose(self, state: State, rng: np.random.Generator) -> Proposed:
        """Propose a move."""
        jumps, before = self._jumps, self._jumps.evaluations
        new = jumps.sweep(state, rng)
        if jumps.carries:
            self.windows.metric = jumps.metric(new.theta)
        new, _, n_steps, stats = super().propose(new, rng)
        new = jumps.sweep(new, rng)
        return Proposed(new, state.logp - new.logp, n_steps + jumps.evaluations - before, stats)
