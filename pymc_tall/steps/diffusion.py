"""What SGLD and SGHMC share: settings that follow from the gradient's noise."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
from pymc.exceptions import SamplingError

from pymc_tall.chains.diffusion import DiffusionChain, Dynamics, Schedule
from pymc_tall.kernels.propose.metric import Metric, colour, whiten_gradient
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.proxy.gradient import StochasticGradient
from pymc_tall.steps import arguments
from pymc_tall.steps.base import STATS
from pymc_tall.steps.forecast import Trial
from pymc_tall.steps.gradient_step import GradientStep

_WALL = 500  # a whitened gradient; a typical one is 1, and one step at this one goes 10 sds
_STRIDE = 0.25  # of a tuned step, in posterior sds
_STEP_COST = 40  # a step takes as long as this many rows, beside its batch


class DiffusionStep(GradientStep):
    """A subclass supplies ``_dynamics`` and ``_claims``."""

    _correlation = 0.25  # a step costs little next to what PyMC spends on a draw
    default_tune_steps = 200  # each is many steps
    stats_dtypes_shapes = STATS | {"variance_inflation": (np.float64, [])}

    def __init__(
        self,
        vars: Any = None,
        *,
        step_size: float | Schedule | None = None,
        batch_size: int | None = None,
        precondition: bool = True,
        **shared: Any,
    ) -> None:
        if step_size is not None:
            arguments.number("step_size", step_size(0) if callable(step_size) else step_size)
        self._step_size = step_size
        self._batch_size = 0 if batch_size is None else arguments.count("batch_size", batch_size)
        self._recentre = self._precondition = arguments.choice(
            "precondition", precondition, (True, False)
        )
        super().__init__(vars, **shared)

    def _dynamics(self, rng: np.random.Generator) -> Dynamics:
        raise NotImplementedError

    def _prepare(self, rng: np.random.Generator) -> None:
        super()._prepare(rng)
        pilot, given = self._proxy.pilot, self._step_size
        ones = Metric.diagonal(np.ones(pilot.thetas.shape[1]))
        self._metric = pilot.metric if self._precondition else ones
        dynamics, (signal, row_noise) = self._dynamics(rng), self._measure(rng)

        def moments(batch: float) -> np.ndarray:
            return np.array([signal + row_noise / batch, row_noise / batch])

        def size(batch: int) -> float:
            return given(0) if callable(given) else given or dynamics.tuned_size(moments(batch))

        def steps(batch: int) -> int:
            rate = dynamics.decay(size(batch) * signal.min())
            return math.ceil(-math.log(self._correlation) / rate)

        def cost(batch: int) -> tuple[float, ...]:
            """First keep the noise's bias small, then the steps few, then the work least."""
            noisy, quiet = (dynamics.inflation(size(batch), moments(m)) for m in (batch, np.inf))
            work = steps(batch) * (_STEP_COST + len(signal) + self._proxy.n_merged + batch)
            enough = max(1.01 * dynamics.target, 1.3 * quiet)
            return max(noisy, enough), max(steps(batch), self._most_steps), work

        choices = np.geomspace(10, max(self._proxy.split.n_rows, 10), 40).round().astype(int)
        batch = self._batch_size = self._batch_size or min(choices.tolist(), key=cost)
        self._moments, self._first_size = moments(batch), size(batch)
        # What a Gaussian needs. Tuning may only add to it, since its windows are short and noisy.
        self._fewest_steps = min(steps(batch), self._most_steps)
        self._inflation = dynamics.inflation(self._first_size, self._moments)

    def _measure(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior means of g², and of the variance of ĝ on one row; both whitened."""
        gradient, density = StochasticGradient(self._proxy, 100, rng), self._proxy.density()
        pilot = self._proxy.pilot
        thetas = pilot.thetas[:: len(pilot.thetas) // 400]
        white = np.empty((2, *thetas.shape))
        for theta, signal, noise in zip(thetas, *white):
            one, other = (gradient.at(theta, gradient.reserve(1).start) for _ in range(2))
            whiten_gradient(self._metric, State.at(density, theta).gradient, signal)
            whiten_gradient(self._metric, one - other, noise)
        signal, noise = np.nanmean(white**2, axis=1)
        if not self._taylor:  # the density lacks the rows, so go by the pilot's spread
            signal = np.ones(len(signal)) if self._precondition else thetas.var(axis=0) ** -1
        return signal.clip(1e-100), noise / 2 * gradient.size

    def _steepest(self) -> float:
        """Return the largest whitened gradient within a step of the pilot's draws."""
        pilot, density, rng = self._proxy.pilot, self._proxy.density(), np.random.default_rng(0)
        steepest, (step, white) = 0.0, np.empty((2, pilot.thetas.shape[1]))
        for theta in pilot.thetas[-400:]:
            colour(pilot.metric, _STRIDE * rng.standard_normal(len(theta)), step)
            whiten_gradient(pilot.metric, State.at(density, theta + step).gradient, white)
            steepest = max(steepest, np.abs(white).max())
        return steepest

    def _first_steps(self) -> int:
        return self._fewest_steps

    def _new_chain(self, theta: np.ndarray, rng: np.random.Generator) -> DiffusionChain:
        gradient = StochasticGradient(self._proxy, self._batch_size, rng)
        return DiffusionChain(
            lambda: self._dynamics(rng),
            gradient,
            self._step_size,
            self._moments,
            theta,
            self._proxy.pilot.thetas,
        )

    def _trial(self, rng: np.random.Generator) -> Trial:
        with suppress(SamplingError):
            return super()._trial(rng)
        self._inflation = max(self._inflation, 1.0)  # it is for the chains to raise the error
        return Trial(self._fewest_steps * (self._batch_size + self._proxy.n_merged), 1.0, 0.0, 1)

    def _details(self) -> list[tuple[str, str]]:
        return [
            ("batch size", f"{self._batch_size:,}"),
            ("step size", f"{self._first_size:.3g} at first"),
            ("inflation", f"of the worst variance, about {self._inflation:.1%}"),
        ]

    def _doubts(self, trial: Trial) -> str | None:
        if self._steepest() > _WALL:
            return (
                "The posterior has a wall within reach of a step, as at an outlier in a predictor. A "
                "chain that hits it is thrown far off, and its draws will be wrong. Look for such a "
                "row, or use ExactMH."
            )
        dynamics = self._dynamics(np.random.default_rng(0))
        return dynamics.too_wide(self._inflation, self._first_size) or super()._doubts(trial)
