"""The Gaussian random walk."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np

from pymc_tall.kernels.density import Density
from pymc_tall.kernels.propose.adaptation import DualAveraging
from pymc_tall.kernels.propose.metric import DenseMetric
from pymc_tall.kernels.propose.proposal import Proposed, State


class RandomWalk:
    """Propose θ′ = θ + step_size × A × a standard normal, where A is the metric."""

    def __init__(
        self, density: Density, metric: DenseMetric, step_size: float, target: float | None
    ) -> None:
        """``target`` is the acceptance rate to tune for; with None, the step size is fixed."""
        self.density, self.metric, self.step_size = density, metric, step_size
        self._averaging = None if target is None else DualAveraging(step_size, target, 0.5)

    def _moved(self, theta: np.ndarray, white: np.ndarray) -> State:
        return State.at(self.density, theta + self.step_size * self.metric.colour(white))

    def propose(self, state: State, rng: np.random.Generator) -> Proposed:
        """Propose a move."""
        new = self._moved(state.theta, rng.standard_normal(len(state.theta)))
        return Proposed(new, 0.0, 1, {"n_steps": 1})

    def tune(self, state: State, accepted: bool) -> None:
        """Adapt the step size to the acceptance rate."""
        if self._averaging:
            self._averaging.update(accepted)
            self.step_size = self._averaging.current

    def stop_tuning(self) -> None:
        """Freeze the step size."""
        if self._averaging:
            self.step_size = self._averaging.averaged

    def threads(self, count: int) -> AbstractContextManager:
        """Use no threads."""
        return nullcontext()
