"""Settings for SGLD and SGHMC that follow from the gradient's noise."""

import math
from collections.abc import Callable
from typing import cast

import numpy as np

from pymc_tall.chains.diffusion import DiffusionChain, Schedule
from pymc_tall.chains.dynamics import Dynamics
from pymc_tall.chains.gradient import StochasticGradient
from pymc_tall.chains.recipe import Recipe
from pymc_tall.fit.result import Setup
from pymc_tall.kernels.propose.metric import DenseMetric
from pymc_tall.kernels.propose.proposal import State

_WALL = 500  # a whitened gradient; a typical one is 1, and one step at this one goes 10 sds
_STRIDE = 0.25  # of a tuned step, in posterior sds
_STEP_COST = 40  # a step takes as long as this many rows, beside its batch
_DRAWS, _ROWS = 400, 100  # at which, and on which, the noise is measured: to about 10%
_SMALLEST_BATCH = 10  # a smaller one takes no less time
_NOISE = 1.3  # where the step size is given, noise may add this factor to its bias


class DiffusionRecipe(Recipe):
    """Chooses the batch, the first step size and the steps a draw."""

    correlation = 0.25  # a step costs little next to what PyMC spends on a draw

    def __init__(
        self,
        setup: Setup,
        new_dynamics: Callable[[DenseMetric, np.random.Generator], Dynamics],
        step_size: float | Schedule | None,
        batch_size: int,
        precondition: bool,
        rng: np.random.Generator,
    ) -> None:
        self.setup, self._dynamics = setup, new_dynamics
        self._step_size, self._precondition = step_size, precondition
        pilot, given = self.setup.pilot, self._step_size
        ones = DenseMetric.diagonal(np.ones(pilot.thetas.shape[1]))
        self._metric = cast(DenseMetric, pilot.metric) if self._precondition else ones
        dynamics, (signal, row_noise) = self._dynamics(self._metric, rng), self._measure(rng)

        def moments(batch: float) -> np.ndarray:
            return np.array([signal + row_noise / batch, row_noise / batch])

        def size(batch: int) -> float:
            return given(0) if callable(given) else given or dynamics.tuned_size(moments(batch))

        def steps(batch: int) -> int:
            rate = dynamics.decay(size(batch) * signal.min())
            return math.ceil(-math.log(self.correlation) / rate)

        def cost(batch: int) -> tuple[float, ...]:
            """First keep the noise's bias small, then the steps few, then the work least."""
            noisy, quiet = (dynamics.inflation(size(batch), moments(m)) for m in (batch, np.inf))
            work = steps(batch) * (_STEP_COST + len(signal) + self.setup.proxy.n_merged + batch)
            enough = max(1.01 * dynamics.target, _NOISE * quiet)
            return max(noisy, enough), max(steps(batch), self.most_steps), work

        choices = np.geomspace(_SMALLEST_BATCH, max(setup.proxy.n_rows, _SMALLEST_BATCH), 40)
        batch = self._batch_size = batch_size or min(map(round, choices), key=cost)
        self._moments, self._first_size = moments(batch), size(batch)
        # What a Gaussian needs. Tuning may only add to it, since its windows are short and noisy.
        self.first_steps = self.fewest_steps = min(steps(batch), self.most_steps)
        self.rows_per_draw = self.first_steps * (batch + setup.proxy.n_merged)
        self.inflation = dynamics.inflation(self._first_size, self._moments)

    def _measure(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior means of g², and of the variance of ĝ on one row; both whitened."""
        gradient, density = StochasticGradient(self.setup, _ROWS, rng), self.setup.density()
        pilot = self.setup.pilot
        thetas = pilot.thetas[:: len(pilot.thetas) // _DRAWS]

        def squares(theta: np.ndarray) -> list[np.ndarray]:
            one, other = (gradient.at(theta, gradient.reserve(1).start) for _ in range(2))
            both = State.at(density, theta).gradient, one - other
            return [self._metric.whiten_gradient(x) ** 2 for x in both]

        signal, noise = np.nanmean(list(map(squares, thetas)), axis=0)
        # With no proxy the density lacks the rows, so go by the pilot's spread.
        if not self.setup.proxy.kind.expands:
            signal = np.ones(len(signal)) if self._precondition else thetas.var(axis=0) ** -1
        return signal.clip(1e-100), noise / 2 * gradient.size

    def _steepest(self) -> float:
        """Return the largest whitened gradient within a step of the pilot's draws."""
        pilot, density, rng = self.setup.pilot, self.setup.density(), np.random.default_rng(0)
        thetas = pilot.thetas[-_DRAWS:]
        steps = map(pilot.metric.colour, _STRIDE * rng.standard_normal(thetas.shape))
        gradients = (State.at(density, x + step).gradient for x, step in zip(thetas, steps))
        return float(np.nanmax(np.abs([pilot.metric.whiten_gradient(x) for x in gradients])))

    def chain(self, theta: np.ndarray, rng: np.random.Generator) -> DiffusionChain:
        """Return a chain at θ."""
        gradient = StochasticGradient(self.setup, self._batch_size, rng)
        return DiffusionChain(
            lambda: self._dynamics(self._metric, rng),
            gradient,
            self._step_size,
            self._moments,
            theta,
            self.setup.pilot.thetas,
        )

    def details(self) -> list[tuple[str, str]]:
        """Return the settings' lines of the plan."""
        return [
            ("batch size", f"{self._batch_size:,}"),
            ("step size", f"{self._first_size:.3g} at first"),
            ("inflation", f"of the worst variance, about {self.inflation:.1%}"),
        ]

    def warning(self) -> str | None:
        """Return why the draws will be biased, if so."""
        if self._steepest() > _WALL:
            return (
                "The posterior has a wall within reach of a step, as at an outlier in a predictor. A "
                "chain that hits it is thrown far off, and its draws will be wrong. Look for such a "
                "row, or use ExactMH."
            )
        dynamics = self._dynamics(self._metric, np.random.default_rng(0))
        return dynamics.too_wide(self.inflation, self._first_size)
