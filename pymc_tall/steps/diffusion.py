"""What SGLD and SGHMC share: settings from the gradient's noise, and the watch on their bias."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from pymc.exceptions import SamplingError
from pymc.stats.convergence import SamplerWarning, WarningType
from scipy.optimize import brentq

from pymc_tall.kernels.metric import Metric, whiten_gradient
from pymc_tall.kernels.proposal import State
from pymc_tall.proxy.gradient import StochasticGradient
from pymc_tall.steps import arguments
from pymc_tall.steps.base import STATS
from pymc_tall.steps.forecast import Trial
from pymc_tall.steps.gradient_step import GradientStep

Schedule = Callable[[int], float]

_TARGET_INFLATION, _LARGE_INFLATION = 0.015, 0.1  # the first leaves room for error below 2%
_BLOWN_UP = 1e20  # a mean squared gradient, in whitened coordinates
_MEMORY = 200  # draws over which the gradient's moments are averaged
_STEP_COST = 40  # a step takes as long as this many rows, beside its batch


class Dynamics:
    """One chain of a method. ``moments`` are the means of ĝ² and of its noise, as two rows."""

    def __init__(self, metric: Metric, rng: np.random.Generator) -> None:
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


class DiffusionChain:
    """Runs the dynamics, tunes their step size, and stops if they blow up."""

    def __init__(
        self,
        dynamics: Callable[[], Dynamics],
        gradient: StochasticGradient,
        step_size: float | Schedule | None,
        moments: np.ndarray,
        theta: np.ndarray,
    ) -> None:
        self.theta, self._gradient, self._moments = theta, gradient, moments.copy()
        self._new_dynamics, self._dynamics = dynamics, dynamics()
        self._tuning = step_size is None
        self._step_size = step_size or self._dynamics.tuned_size(moments)
        self._steps_taken = self._draws = 0

    def _sizes(self, steps: int) -> np.ndarray:
        if not callable(self._step_size):
            return np.full(steps, self._step_size)
        numbers = range(self._steps_taken, self._steps_taken + steps)
        sizes = np.array([self._step_size(k) for k in numbers], float)
        if not sizes.min() > 0:
            raise ValueError(f"The step_size schedule must stay above 0, but gave {sizes.min()}.")
        return sizes

    def advance(self, steps: int) -> dict[str, Any]:
        """Take some steps, and return the stats of the draw that they make."""
        sizes, theta, sums = self._sizes(steps), self.theta.copy(), np.zeros_like(self._moments)
        size, done, fine = sizes.mean(), 0, True
        while fine and done < steps:
            batches = self._gradient.reserve(steps - done)
            part = sizes[done : done + len(batches)]
            fine = self._dynamics.run(self._gradient, part, batches.start, theta, sums)
            done += len(batches)
        self._steps_taken, self._draws = self._steps_taken + steps, self._draws + 1
        # The last step's end has not been evaluated yet.
        if (
            fine
            and sums.max() < _BLOWN_UP
            and State.at(self._gradient.density, theta).logp > -np.inf
        ):
            # One far excursion must not halt tuning; a lasting one still tells within a few draws.
            seen = (
                np.minimum(sums / steps, 100 * self._moments[0]) if self._tuning else sums / steps
            )
            self._moments += (seen - self._moments) / min(self._draws + 50, _MEMORY)
            self.theta = theta
        elif self._tuning:
            self._moments *= 2
            self._dynamics = self._new_dynamics()
        else:
            raise SamplingError(
                f"A chain blew up, or left the posterior's support, at step_size={size:.3g}. Pass "
                "a smaller step_size or a larger batch_size. If the posterior has a hard edge or "
                "a funnel, use ExactMH."
            )
        if self._tuning and self._draws % 10 == 0:
            self._step_size = self._dynamics.tuned_size(self._moments)
        inflation = self._dynamics.inflation(size, self._moments)
        message = self._dynamics.too_wide(inflation, size)
        return {
            "rows_read": done * self._gradient.cost + self._gradient.cost - self._gradient.size,
            "full_passes": 0,
            "accepted": 1.0,
            "step_size": size,
            "n_steps": steps,
            "variance_inflation": inflation,
            "warning": message and SamplerWarning(WarningType.BAD_PARAMS, message, "warn"),
        }

    def stop_tuning(self) -> None:
        """Freeze the step size."""
        self._tuning = False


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

    def _first_steps(self) -> int:
        return self._fewest_steps

    def _new_chain(self, theta: np.ndarray, rng: np.random.Generator) -> DiffusionChain:
        gradient = StochasticGradient(self._proxy, self._batch_size, rng)
        return DiffusionChain(
            lambda: self._dynamics(rng), gradient, self._step_size, self._moments, theta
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
        dynamics = self._dynamics(np.random.default_rng(0))
        return dynamics.too_wide(self._inflation, self._first_size) or super()._doubts(trial)
