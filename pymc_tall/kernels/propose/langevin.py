"""The stochastic-gradient Langevin proposal (Korattikara, Chen & Welling 2014, §6.4)."""

from collections.abc import Callable

import numpy as np

from pymc_tall._jit import dot
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.propose.metric import DenseMetric, whiten_gradient
from pymc_tall.kernels.propose.proposal import Proposed, State
from pymc_tall.kernels.propose.random_walk import RandomWalk

# Draws a minibatch, and returns the function θ → ĝ(θ) on those rows.
NewGradient = Callable[[], Callable[[np.ndarray], np.ndarray]]


class Langevin(RandomWalk):
    """One step of SGLD: in whitened coordinates, θ′ = θ + (ε²/2) ĝ(θ) + ε × a standard normal.

    The batch does not depend on θ, and the reverse density uses the same one. Each batch therefore
    gives a valid proposal, and any test can correct it.
    """

    def __init__(
        self,
        density: Density,
        metric: DenseMetric,
        step_size: float,
        target: float | None,
        new_gradient: NewGradient,
    ) -> None:
        super().__init__(density, metric, step_size, target)
        self._new_gradient = new_gradient

    def propose(self, state: State, rng: np.random.Generator) -> Proposed:
        """Propose a move."""
        gradient = self._new_gradient()

        def drift(theta: np.ndarray) -> np.ndarray:
            white = np.empty(len(theta))
            whiten_gradient(self.metric, gradient(theta), white)
            return self.step_size / 2 * white

        noise = rng.standard_normal(len(state.theta))
        forward = drift(state.theta) + noise
        new = self._moved(state.theta, forward)
        reverse_noise = forward + drift(new.theta)
        log_hastings = (dot(noise, noise) - dot(reverse_noise, reverse_noise)) / 2
        return Proposed(new, log_hastings, 3, {"n_steps": 1})
