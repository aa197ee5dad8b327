"""A density as a climb sees it: with each random effect blurred by its own sd.

The joint mode of a hierarchy says nothing of its mass: there a scale is 0, or far too large. So the
height is [logp(θ + s∘ε) + logp(θ − s∘ε)] / 2 + Σ log s, for fixed signs ε, and a climb moves the
sds s too. That is variational inference with one pair of draws. For independent Gaussian effects,
its maximum is the marginal density of the other parameters.
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_tall._meter import Meter
from pymc_tall.fit.cost import ROUNDS
from pymc_tall.fit.job import Job
from pymc_tall.fit.probing import NOWHERE, NUDGE, TINY
from pymc_tall.kernels.density import Density, coefficients_at
from pymc_tall.kernels.optimise import (
    Objective,
    guess_scale,
    maximise,
    objective_of,
    restricted,
)
from pymc_tall.kernels.threaded import Threaded
from pymc_tall.rows.memory import THREADS

NO_GAIN = 0.1  # in the log-density: half an sd from the mode, which is near enough
_FIRST_STEPS = 15  # after which the scales are guessed again. Each further round is twice as long
_FAR = 3  # on the unconstrained scale: over a shorter move, no number's size changes much
# Shares of the way between two ends. No period fits them all, and a peak may be narrow.
_ALONG = 0.38, 0.87, 0.09
_MOST_HALVINGS = 6  # of a bent way: its pieces then fit a ridge that is 4⁶ times longer than wide
_BEND = 0.25  # of a chord's length: so far from it, a ridge may well run
_SPIKE = 20  # in a log scale or a row's log-likelihood: no data resolve a billionth of their range
_LOW = 0.1  # a quantile of the rows that is clear of any spike, and of outliers
_LEAST_BEND = 1 / 16  # an effect that seems flat has its sd raised four times at once, at most


class End(NamedTuple):
    """Of a climb."""

    x: np.ndarray  # θ, and then log s
    value: float
    converged: bool = True
    hits: int = 1  # the starts that have led to it


class Landscape:
    """The entries of θ at ``free`` climb, and those at ``blurred`` are effects."""

    def __init__(
        self,
        job: Job,
        density: Density,
        free: np.ndarray,
        blurred: np.ndarray = NOWHERE,
        guide: Density | None = None,
    ) -> None:
        """A ``guide`` is a cheaper density with about the same curvature."""
        self._job, self.density, self.blurred, self._d = job, density, blurred, job.d
        self.sharp = np.setdiff1d(free, blurred)
        self._threaded, self._guide = Threaded(density), objective_of(guide or density)
        self._signs = np.random.default_rng(0).choice([-1.0, 1.0], len(blurred))
        self._guessed = NOWHERE, NOWHERE  # the last x and its ``sds``

    def point(self, theta: np.ndarray) -> np.ndarray:
        """Return θ, with a first guess at the effects' sds."""
        return np.append(theta, np.full(len(self.blurred), math.log(NUDGE)))

    def moved(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """Return x at another θ. An sd that suited a flat tail there may reach over a cliff here."""
        if not len(self.blurred):
            return theta
        guesses = np.append(theta, x[self._d :]), self.point(theta)
        return max(map(self._with_fitted_sds, guesses), key=lambda y: self.at(y)[0])

    def at(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the height and its gradient."""
        if not len(self.blurred):
            return self._threaded(x)
        theta, noise = x[: self._d], np.zeros(self._d)
        noise[self.blurred] = self._signs * np.exp(x[self._d :])
        (up, of_up), (down, of_down) = (self._threaded(theta + y) for y in (noise, -noise))
        of_sds = 1 + ((of_up - of_down) * noise)[self.blurred] / 2
        return (up + down) / 2 + x[self._d :].sum(), np.append((of_up + of_down) / 2, of_sds)

    def climb(self, x: np.ndarray, tolerance: float = NO_GAIN / 100, most: float = math.inf) -> End:
        """Climb until steps gain less than ``tolerance``, or a round ends past the ``most`` work."""
        if self._is_noise(x):
            return End(x, -np.inf, False)
        with self._threaded.threads(THREADS), Meter().running() as meter:
            for steps in _FIRST_STEPS << np.arange(ROUNDS // 2):
                x = self._with_fitted_sds(x)
                x, value, converged = maximise(self._believed(x), x, self.sds(x), steps, tolerance)
                if converged or meter.spent > most:
                    break
        if self._has_collapsed(x):
            self._job.has_spike, value = True, -np.inf
        return End(x - self._turns(x), value, converged and value > -np.inf)

    def sds(self, x: np.ndarray) -> np.ndarray:
        """Guess the sd of each entry that climbs, given the others."""
        if np.array_equal(x, self._guessed[0]):  # as for each scan from one point
            return self._guessed[1]
        theta, sds = x[: self._d], np.zeros(len(x))
        self._guessed = x.copy(), sds
        part = restricted(self._guide, theta, self.sharp)
        sds[self.sharp] = guess_scale(part, theta[self.sharp], self._job.rng)
        sds[self.blurred], sds[self._d :] = np.exp(x[self._d :]), 0.5**0.5
        return sds

    def _with_fitted_sds(self, x: np.ndarray) -> np.ndarray:
        """The slope in log s is 1 − s² × the curvature, which says what s should be."""
        if not len(self.blurred):
            return x
        value, gradient = self.at(x)
        for _ in range(ROUNDS // 2):
            new = x.copy()
            new[self._d :] -= np.log(np.fmax(1 - gradient[self._d :], _LEAST_BEND)) / 2
            if abs(new - x).mean() < NUDGE or not (found := self.at(new))[0] > value:
                break
            x, (value, gradient) = new, found
        return x

    def _turns(self, x: np.ndarray) -> np.ndarray:
        """Return the whole turns of each angle."""
        is_angle = np.pad(self._job.model.parameters.is_angle, (0, len(self.blurred)))
        return 2 * np.pi * np.round(x / (2 * np.pi)) * is_angle

    def _has_collapsed(self, x: np.ndarray) -> bool:
        """Say whether a scale has collapsed onto tied rows, where the density has no upper limit."""
        job, theta = self._job, x[: self._d]
        if abs(theta - job.model.parameters.initial).max() < _SPIKE:
            return False
        pairs = zip(job.model.terms, job.likelihood.batches)
        phi = coefficients_at(self.density, theta)
        values = (term.log_likelihood(batch, phi) for term, batch in pairs)
        return any(x.max() > _SPIKE + 2 * abs(np.quantile(x, _LOW)) for x in values)

    def _is_noise(self, x: np.ndarray) -> bool:
        return self._job.likelihood.is_noise(coefficients_at(self.density, x[: self._d]))

    def _believed(self, start: np.ndarray) -> Objective:
        """Return ``at``, but −inf where rounding has swamped the rows' log-likelihood.

        A difference of huge numbers can be anything, and a climb would find its highest error.
        """
        sound = start

        def at(x: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal sound
            value, gradient = self.at(x)
            if value > -np.inf and abs(x - sound).max() > _FAR:
                if self._is_noise(x):
                    return -np.inf, gradient
                sound = x
            return value, gradient

        return at

    def are_joined(self, a: End, b: End, ignored: np.ndarray = NOWHERE) -> bool:
        """Say whether the way from a to b keeps above its chord, as it does within one mode.

        A valley dips below the chord, and so does the foot of a spike that stands on a hill.
        """
        step = b.x - a.x - self._turns(b.x - a.x)
        step[ignored] = 0
        rise = (self.at(a.x + step)[0] if len(ignored) else b.value) - a.value
        return all(self.at(a.x + t * step)[0] > a.value + t * rise - 1 for t in _ALONG)

    def are_on_one_ridge(self, a: End, b: End, halvings: int = _MOST_HALVINGS) -> bool:
        """Say whether a bent way joins them. Its middle climbs across the chord, and so on."""
        if self.are_joined(a, b):
            return True
        step = b.x - a.x - self._turns(b.x - a.x)
        sds = self.sds(middle := a.x + step / 2) * np.isin(np.arange(len(step)), self.sharp)
        along = np.divide(step, sds, out=np.zeros(len(sds)), where=sds > 0)
        along /= (length := np.linalg.norm(along) + TINY)
        pull = (_BEND * length) ** -2  # or the middle would wander along a ridge of more dimensions

        def across(y: np.ndarray) -> np.ndarray:
            return y - along * (along @ y)

        def height(y: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self.at(middle + sds * across(y))
            return value - pull * y @ y / 2, across(sds * gradient) - pull * y

        y, value, _ = maximise(height, 0 * sds, 1.0 * (sds > 0), _FIRST_STEPS, NO_GAIN / 10)
        value += pull * y @ y / 2
        top, is_high = End(middle + sds * across(y), value), value > (a.value + b.value) / 2 - 1
        halves = (self.are_on_one_ridge(*ends, halvings - 1) for ends in ((a, top), (top, b)))
        return bool(is_high and halvings) and all(halves)
