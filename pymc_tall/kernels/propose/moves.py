"""Moves for what Hamiltonian trajectories do not reach: across a valley, and down a funnel."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from pymc_tall._meter import STEP, spend
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.propose.proposal import Moves, State


class Bimodal(NamedTuple):
    """Effects that may each have several modes, as under a mixture prior."""

    places: np.ndarray  # (variables' entries,) in θ
    steps: np.ndarray  # (entries, steps): differences between plausible values of each
    moves: int  # in a sweep


class EffectJumps(Moves):
    """Move one effect at a time, by plus or minus one of its fixed steps. That is symmetric."""

    def __init__(self, density: Density, bimodal: Bimodal) -> None:
        super().__init__(density)
        self._bimodal = bimodal

    def sweep(self, state: State, rng: np.random.Generator) -> State:
        places, steps, count = self._bimodal
        entries, columns = rng.integers(steps.shape, size=(count, 2)).T
        for place, step in zip(
            places[entries], steps[entries, columns] * rng.choice([-1, 1], count)
        ):
            theta = state.theta.copy()
            theta[place] += step
            state = self._decide(state, theta, 0.0, rng)
        return state


class Funnel(NamedTuple):
    """Shared parameters on which the effects' spread depends."""

    places: np.ndarray
    draws: np.ndarray  # of those, from pilot runs
    effects: np.ndarray  # their places
    near: np.ndarray  # a typical θ
    nudges: np.ndarray  # for each effect: about one sd, up or down


class CarriedEffects(Moves):
    """Move the shared parameters ψ, and carry the effects u along (Knorr-Held & Rue 2002).

    Given ψ, each effect is about N(m, s²). The move keeps (u − m) / s, so its Jacobian is Π s′ / s.
    If the effects are Gaussian and independent given ψ, it is a move on ψ's marginal posterior.
    """

    def __init__(self, density: Density, funnel: Funnel) -> None:
        super().__init__(density)
        self._funnel, self._sds = (
            funnel,
            funnel.draws.std(axis=0) + 1e-9 * (1 + abs(funnel.draws[0])),
        )
        # A kernel estimate of ψ's posterior, whose kernels reach to the fifth-nearest draw.
        self._atoms = np.unique(funnel.draws, axis=0) / self._sds
        nearest = min(6, len(self._atoms))
        self._widths = KDTree(self._atoms).query(self._atoms, [nearest])[0][:, 0] / 2 + 1e-3

    def _log_estimate(self, psi: np.ndarray) -> float:
        squares = ((psi / self._sds - self._atoms) ** 2).sum(axis=1) / self._widths**2
        return np.logaddexp.reduce(-squares / 2 - len(psi) * np.log(self._widths))

    def _new_value(self, psi: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Propose from that estimate, or else step along one axis. Return the Hastings term too."""
        if rng.random() < 0.5:
            k = rng.integers(len(self._atoms))
            new = self._sds * rng.normal(self._atoms[k], self._widths[k])
            return new, self._log_estimate(psi) - self._log_estimate(new)
        axis = np.arange(len(psi)) == rng.integers(len(psi))
        return psi + axis * self._sds * 10 ** rng.uniform(-1, 0.5) * rng.normal(), 0.0

    def _fit(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return m and s, by one Newton step from a fixed point: they must depend on ψ alone."""
        _, _, effects, near, nudges = self._funnel
        point, slopes = theta.copy(), []
        for values in (near[effects] - nudges, near[effects] + nudges):
            point[effects] = values
            slopes.append(self._at(point).gradient[effects])
        precision = (slopes[0] - slopes[1]) / (2 * nudges)
        variance = np.where(precision > 0, 1 / precision, nudges**2)
        return near[effects] + variance * (slopes[0] + slopes[1]) / 2, np.sqrt(variance)

    def sweep(self, state: State, rng: np.random.Generator) -> State:
        places, _, effects, *_ = self._funnel
        old = self._fit(state.theta)
        for _ in range(2 * len(places)):
            spend(2 * STEP)
            theta = state.theta.copy()
            theta[places], log_hastings = self._new_value(theta[places], rng)
            new = self._fit(theta)
            theta[effects] = new[0] + new[1] / old[1] * (theta[effects] - old[0])
            log_hastings += np.log(new[1] / old[1]).sum()
            before, state = state, self._decide(state, theta, log_hastings, rng)
            old = old if state is before else new
        return state
