"""Autoregressive proposals (Tierney 1994), for a density that is all but Gaussian.

In whitened coordinates, x′ = ρ x + √(1 − ρ²) z leaves a standard normal as it is. So a Metropolis test
needs only the weight, which is the density over that normal, and a draw costs one evaluation.
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_tall.kernels.density import Density
from pymc_tall.kernels.propose.metric import DenseMetric, fit_metric
from pymc_tall.kernels.propose.proposal import Effort, NoUTurn, State

# Means are as good as from (1 − ρ)/(1 + ρ) times as many independent draws. Squares correlate at ρ²,
# so this is as far as ρ can go and still give sds and tails as well as NUTS does.
_RHO = -0.6
# Draws that are stretched so far lie beyond those of any long run. If their log weights have an sd
# under 1, about a tenth of the moves fail at most.
_STRETCH = 2


class FittedNormal(NamedTuple):
    """θ is centre + root × a standard normal."""

    centre: np.ndarray
    root: np.ndarray
    whitening: np.ndarray  # the inverse of root


def fitted_normal(density: Density, draws: np.ndarray, last: DenseMetric) -> FittedNormal:
    """Fit a normal to draws and their gradients."""
    gradients = np.array([State.at(density, theta).gradient for theta in draws])
    metric = fit_metric(draws, gradients, last)
    root = np.column_stack([metric.colour(unit) for unit in np.eye(draws.shape[1])])
    # For a Gaussian, one Newton step from the draws' mean leads to the true one.
    centre = draws.mean(axis=0) + root @ (gradients.mean(axis=0) @ root)
    return FittedNormal(centre, root, np.linalg.inv(root))


def fits_the_tails(density: Density, draws: np.ndarray, normal: FittedNormal) -> bool:
    """The draws show where the normal has too little mass, and its own where it has too much."""
    (centre, root, whitening), own = normal, np.random.default_rng(0).standard_normal(draws.shape)
    far = _STRETCH * np.vstack([(draws - centre) @ whitening.T, own])
    return bool(np.std([State.at(density, centre + root @ x).logp + x @ x / 2 for x in far]) < 1)


class MixedWithNuts(NoUTurn):
    """A mixture of NUTS and a move on a fitted normal. Both are reversible, and so it is too."""

    settling_draws = 30  # enough to see that a chain is frozen
    _by_nuts: float  # of the transitions, so that a chain comes back from anywhere, as NUTS would

    def __init__(
        self,
        density: Density,
        metric: DenseMetric,
        step_size: float,
        effort: Effort,
        normal: FittedNormal,
    ) -> None:
        super().__init__(density, metric, step_size, effort)
        self._centre, self._root = normal.centre, normal.root / math.sqrt(density.power)
        self._whitening = normal.whitening * math.sqrt(density.power)

    def _transition(self, state: State, rng: np.random.Generator) -> tuple[State, int, float, bool]:
        return (super()._transition if rng.random() < self._by_nuts else self._move)(state, rng)

    def _whitened(self, state: State) -> np.ndarray:
        """BLAS's threads would fight those of other chains: PyMC does not limit them under fork."""
        return np.einsum("ij,j", self._whitening, state.theta - self._centre)

    def _move(self, state: State, rng: np.random.Generator) -> tuple[State, int, float, bool]:
        raise NotImplementedError

    def tune(self, state: State, accepted: bool) -> None:
        """Keep set-up's settings."""


class Autoregressive(MixedWithNuts):
    """Most moves are the autoregressive one."""

    name, _by_nuts = "autoregressive moves", 0.02

    def _move(self, state: State, rng: np.random.Generator) -> tuple[State, int, float, bool]:
        x = self._whitened(state)
        noise = rng.standard_normal(len(x))  # as a momentum, which turns with x
        moved = _RHO * x + math.sqrt(1 - _RHO**2) * noise
        new = State.at(self.density, self._centre + np.einsum("ij,j", self._root, moved))
        gain = new.logp - state.logp + (moved @ moved - x @ x) / 2
        energy = float(noise @ noise) / 2 - state.logp
        return new if -rng.standard_exponential() < gain else state, 1, energy, False
