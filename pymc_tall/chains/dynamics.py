"""SGLD and SGHMC, each with what it knows of its own bias."""

import math
from typing import Any

import numpy as np
from scipy.optimize import brentq

from pymc_tall.chains.gradient import StochasticGradient
from pymc_tall.kernels.dynamics import sghmc, sgld
from pymc_tall.kernels.propose.metric import DenseMetric

_TARGET_INFLATION, _LARGE_INFLATION = 0.015, 0.1  # the first leaves room for error below 2%
_DAMPING = 1.5  # friction over √η; 2 is critical for a standard normal


class Dynamics:
    """One chain of a method. ``moments`` are the means of ĝ² and of its noise, as two rows."""

    def __init__(self, metric: DenseMetric, rng: np.random.Generator) -> None:
        self.metric, self.rng = metric, rng
        # Effects that are each too wide by ι shift their common scale by about ι √d of its sds.
        self.target = _TARGET_INFLATION * min(1.0, 10 / len(metric.scale) ** 0.5)

    def run(
        self, gradient: StochasticGradient, sizes: np.ndarray, first: int, theta: Any, sums: Any
    ) -> bool:
        """Take steps in place, and add to the ``sums`` of the moments. False: it blew up."""
        raise NotImplementedError

    def inflation(self, step_size: float, moments: np.ndarray) -> float:
        """Return the share by which the worst variance is too large."""
        raise NotImplementedError

    def decay(self, step_size: float) -> float:
        """Return the rate for each step at which a standard normal's autocorrelation falls."""
        raise NotImplementedError

    def tuned_size(self, moments: np.ndarray) -> float:
        """Return the step size that meets the target for the inflation."""
        return math.exp(
            brentq(lambda x: self.inflation(math.exp(x), moments) - self.target, -200, 200)
        )

    def too_wide(self, inflation: float, step_size: float) -> str | None:
        """Return the warning for a large inflation."""
        if inflation <= _LARGE_INFLATION * self.target / _TARGET_INFLATION:
            return None
        return (
            f"The variance inflation is about {inflation:.0%} at step_size={step_size:.3g}: the "
            "draws are too spread out, and R-hat and ESS will not show it. Pass a smaller "
            "step_size or a larger batch_size, or use ExactMH."
        )


class LangevinDynamics(Dynamics):
    """SGLD."""

    def run(
        self, gradient: StochasticGradient, sizes: np.ndarray, first: int, theta: Any, sums: Any
    ) -> bool:
        rows = gradient.density, gradient.buffer, first
        return sgld.sgld(*rows, self.metric, sizes, theta, sums[0], self.rng)

    def inflation(self, step_size: float, moments: np.ndarray) -> float:
        return sgld.inflation(step_size, moments[0]).max()

    def decay(self, step_size: float) -> float:
        return step_size / 2


class HamiltonianDynamics(Dynamics):
    """SGHMC. With no ``friction``, it follows the step size."""

    def __init__(
        self, metric: DenseMetric, rng: np.random.Generator, friction: float | None
    ) -> None:
        super().__init__(metric, rng)
        self._fixed = friction
        d = len(metric.scale)
        self._momentum, self._last = rng.standard_normal(d), np.zeros(d)

    def _friction(self, sizes: Any) -> Any:
        if self._fixed is None:
            return np.minimum(_DAMPING * np.sqrt(sizes), 1.0)
        return self._fixed + 0 * sizes

    def run(
        self, gradient: StochasticGradient, sizes: np.ndarray, first: int, theta: Any, sums: Any
    ) -> bool:
        rows = (gradient.density, gradient.buffer, first)
        state = (theta, self._momentum, self._last)
        return sghmc.sghmc(*rows, self.metric, sizes, self._friction(sizes), *state, sums, self.rng)

    def inflation(self, step_size: float, moments: np.ndarray) -> float:
        return sghmc.inflation(step_size, self._friction(step_size), *moments).max()

    def decay(self, step_size: float) -> float:
        root = step_size**0.5  # with much friction, the motion is a slow diffusion
        return root / max(self._friction(step_size) / root, 2.0)
