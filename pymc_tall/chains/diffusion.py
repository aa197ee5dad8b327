"""A chain of SGLD or SGHMC: it tunes its step size, and keeps watch on its bias."""

from collections.abc import Callable
from typing import Any

import numpy as np
from pymc.exceptions import SamplingError
from pymc.stats.convergence import SamplerWarning, WarningType

from pymc_tall.chains.dynamics import Dynamics
from pymc_tall.chains.gradient import StochasticGradient
from pymc_tall.kernels.propose.proposal import State

Schedule = Callable[[int], float]

_BLOWN_UP = 1e20  # a mean squared gradient, in whitened coordinates
_MEMORY = 200  # draws over which the gradient's moments are averaged
_ASTRAY = 3.0  # a root mean square in sds; right draws give 1, and heavy tails may give 2
_HEAD_START = 50  # draws that set-up's measurement of them is worth
_ARRIVAL = 20  # draws that a chain may need to come from a far start


class DiffusionChain:
    """Runs the dynamics, tunes their step size, and stops if they blow up."""

    log_share: Any = None  # small steps do not cross a valley

    def __init__(
        self,
        dynamics: Callable[[], Dynamics],
        gradient: StochasticGradient,
        step_size: float | Schedule | None,
        moments: np.ndarray,
        theta: np.ndarray,
        pilot: np.ndarray,
    ) -> None:
        self._centre, self._sd = pilot.mean(axis=0), pilot.std(axis=0)
        self._squares = np.ones(len(theta))  # of the distance from that centre, in those sds
        self.theta, self._gradient, self._moments = theta, gradient, moments.copy()
        self.density, self._expected = gradient.density, moments
        self._new_dynamics, self._dynamics = dynamics, dynamics()
        self._tuning = step_size is None
        self._step_size = step_size or self._dynamics.tuned_size(moments)
        self._steps_taken = self._draws = 0

    def move_to(self, theta: np.ndarray) -> bool:
        """Go to θ."""
        self.theta = theta
        return True

    def _sizes(self, steps: int) -> np.ndarray:
        if not callable(self._step_size):
            return np.full(steps, self._step_size)
        numbers = range(self._steps_taken, self._steps_taken + steps)
        sizes = np.array([self._step_size(k) for k in numbers], float)
        if not sizes.min() > 0:
            raise ValueError(f"The step_size schedule must stay above 0, but gave {sizes.min()}.")
        return sizes

    def _remember(self, latest: np.ndarray) -> None:
        if self._tuning:
            if self._draws <= _ARRIVAL:
                return
            # One far excursion must not halt tuning; a lasting one still tells within a few draws.
            latest = np.minimum(latest, 100 * self._moments[0])
        self._moments += (latest - self._moments) / min(self._draws + _HEAD_START, _MEMORY)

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
        fine = fine and sums.max() < _BLOWN_UP
        if fine and State.at(self.density, theta).logp > -np.inf:  # the last step's end
            self.theta = theta
            self._remember(sums / steps)
            if self._draws > _ARRIVAL:
                squares = ((theta - self._centre) / self._sd) ** 2
                self._squares += (squares - self._squares) / _MEMORY
        elif self._tuning:
            self._moments *= 2
            self._dynamics = self._new_dynamics()
        else:
            raise SamplingError(
                f"A chain blew up, or left the posterior's support, at step_size={size:.3g}. Pass "
                "a smaller step_size or a larger batch_size. If the posterior has a hard edge or "
                "a funnel, use ExactMH."
            )
        if self._tuning and self._draws % 10 == 0:  # solving for it takes as long as a draw
            self._step_size = self._dynamics.tuned_size(self._moments)
        inflation = self._dynamics.inflation(size, self._moments)
        message = self._dynamics.too_wide(inflation, size) or self.astray()
        return {
            "rows_read": done * self._gradient.cost + self._gradient.cost - self._gradient.size,
            "full_passes": 0,
            "accepted": 1.0,
            "step_size": size,
            "n_steps": steps,
            "variance_inflation": inflation,
            "warning": message and SamplerWarning(WarningType.BAD_PARAMS, message, "warn"),
        }

    def astray(self) -> str | None:
        """Warn of draws far from NUTS's on the proxy. The inflation knows only Gaussian errors."""
        if (distance := self._squares.max() ** 0.5) < _ASTRAY:
            return None
        return (
            f"The draws stray {distance:.0f} posterior sds from those of set-up's pilot run, so they "
            "are wrong. The gradient is far steeper in places than one step size can follow, as near "
            "an outlier in a predictor. Look for such a row, or use ExactMH."
        )

    def stop_tuning(self) -> None:
        """Freeze the step size."""
        if not self._tuning:  # the size was given, and the way from a far start is of no interest
            self._moments, self._draws = self._expected.copy(), 0
        self._tuning = False
