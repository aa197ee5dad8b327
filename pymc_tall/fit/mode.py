"""Get near the posterior: climb on a subsample from several starts, then take Newton steps.

The mode is only where the pilot run begins. It is never the anchor: the joint mode of a
hierarchical model can be far from all of the posterior's mass.
"""

from typing import NamedTuple

import numpy as np

from pymc_tall.fit.scales import find_scales
from pymc_tall.kernels.density import Density, Polynomial, coefficients_at
from pymc_tall.kernels.optimise import Objective, guess_scale, maximise
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.model.split import Split
from pymc_tall.proxy.expansion import Expansion
from pymc_tall.proxy.likelihood import Likelihood

_DAMPINGS = (0, 1e-3, 1e-2, 0.1, 1, 10, 100, 1e4)  # in units of the rows' curvature
_MOST_NEWTON_STEPS = 12  # each costs two passes; the pilots finish the job
# Climbs: several while they are cheap, and many more once they have ended in different modes.
_STARTS, _DEAR_STARTS, _MORE_STARTS, _MOST_CHEAP_PARAMETERS = 8, 2, 16, 100
_CLIMB_STEPS = 60  # between measurements of the scales
_NO_GAIN = 0.1  # in the log-density: half an sd from the mode, which is near enough


class Mode(NamedTuple):
    """A point near the mode, and an expansion around ``anchor`` that is good there."""

    theta: np.ndarray
    anchor: np.ndarray
    expansion: Expansion


def objective(density: Density) -> Objective:
    """Return ``density`` as a function of θ."""
    return lambda theta: State.at(density, theta)[1:]


class ModeSearch:
    """The search, for one model."""

    def __init__(self, split: Split, likelihood: Likelihood, rng: np.random.Generator) -> None:
        self._base, self._likelihood, self._rng = split.base, likelihood, rng
        self._initial = split.parameters.initial
        self.prior, self.several_modes = split.base.prior, False
        if State.at(self.prior, self._initial).logp == -np.inf:
            raise ValueError(
                "The priors, or a term of few rows, have no finite log-density at the model's "
                "initial point. Run model.debug() to see which, and give it a valid initval or data."
            )
        self.subsample = split.base.density(
            Polynomial.zero(likelihood.size), likelihood.subsample()
        )
        # Group scales keep their initial values until the pilot run.
        self._free = ~find_scales(split, rng)

    def _phi(self, theta: np.ndarray) -> np.ndarray:
        return coefficients_at(self.prior, theta)

    def run(self, near: np.ndarray | None = None) -> Mode:
        """Return the best mode found, and note whether the starts found several."""
        if near is not None:
            return self._newton(self._likelihood, near)
        starts = self._starts(
            _STARTS if len(self._initial) <= _MOST_CHEAP_PARAMETERS else _DEAR_STARTS
        )
        ends = [self._climb(self.subsample, start) for start in starts]
        if self._disagree(ends):
            ends += [self._climb(self.subsample, start) for start in self._starts(_MORE_STARTS)]
            self.several_modes = True
        theta, likelihood = max(ends, key=lambda end: end[1])[0], self._likelihood
        if likelihood.is_long:
            theta = self._newton(likelihood.coarse, theta).theta
        return self._newton(likelihood, theta)

    def _starts(self, count: int) -> list[np.ndarray]:
        """Return mirrored pairs around the initial point, drawn in where the rows overflow."""
        jitters = self._rng.uniform(-1, 1, (count // 2, len(self._initial))) * self._free
        middle, starts = State.at(self.subsample, self._initial).logp, []
        for jitter in np.vstack([jitters[:1] * 1e-6, jitters, -jitters]):
            for shrink in (1, 0.1, 1e-2, 1e-3, 1e-5):
                theta = self._initial + shrink * jitter
                if State.at(self.subsample, theta).logp > middle - 100 * abs(middle):  # no overflow
                    starts.append(theta)
                    break
        return starts or [self.feasible()]

    def feasible(self, near: np.ndarray | None = None) -> np.ndarray:
        """Return a point at which every row is possible, or raise ``BadDataError``."""
        theta = self._initial if near is None else near
        jitters = self._rng.normal(size=(3, len(theta))) * np.array([[1e-3], [0.1], [1]])
        # Never the initial point itself: at its round numbers, as in 0 ** (a − 1), a row may be
        # possible that is impossible all around.
        between = [self._initial + fraction * (theta - self._initial) for fraction in (0.9, 0.5)]
        points = [*(between + jitters[0]), self._initial - jitters[0], *(self._initial + jitters)]
        phis = [self._phi(point) for point in points]
        for point, total in zip(points, self._likelihood.totals(*phis)):
            if np.isfinite(total + State.at(self.prior, point).logp):
                return point
        self._likelihood.check_rows(phis)
        self._likelihood.check_rows(phis[2:3])
        return points[2]

    def _climb(self, density: Density, theta: np.ndarray) -> tuple[np.ndarray, float, bool]:
        for _ in range(3):  # scales change on the way up, so measure them again
            scale = guess_scale(objective(density), theta, self._rng) * self._free
            theta, value, converged = maximise(objective(density), theta, scale, _CLIMB_STEPS)
            if converged:
                break
        return theta, value, converged

    def _disagree(self, ends: list[tuple[np.ndarray, float, bool]]) -> bool:
        """Whether a valley lies between the best end and another."""
        best = max(ends, key=lambda end: end[1])[0]
        for theta, value, converged in ends:
            line = (theta + fraction * (best - theta) for fraction in (0.03, 0.1, 0.3, 0.5, 0.7))
            if converged and any(State.at(self.subsample, x).logp < value - 1 for x in line):
                return True
        return False

    def _newton(self, likelihood: Likelihood, theta: np.ndarray) -> Mode:
        """Maximise base + proxy, with more damping each time that the rows reject the result."""
        expansion = likelihood.expansion(self._phi(theta))
        if not np.isfinite(expansion.value):
            theta = self.feasible(theta)
            expansion = likelihood.expansion(self._phi(theta))
        level = 0
        for _ in range(_MOST_NEWTON_STEPS):
            mode = Mode(theta, self._phi(theta), expansion)
            start = State.at(self.prior, theta).logp
            for level in range(max(level - 1, 0), len(_DAMPINGS)):  # noqa: B020
                damping = _DAMPINGS[level]
                density = self._base.density(expansion.polynomial(mode.anchor, damping))
                theta, value, _ = self._climb(density, mode.theta)
                if (promised := value - start) < _NO_GAIN / (10 if damping else 1):
                    return mode
                # An error of ε after a step of ρ sds leaves the mode about 3ε/ρ sds away.
                phi, close = self._phi(theta), 0.0 if damping else 0.1 * np.sqrt(2 * promised)
                if close and likelihood.likely_error(expansion, mode.anchor, phi) < close:
                    return mode._replace(theta=theta)
                rows = likelihood.totals(phi)[0] - expansion.value
                if (gained := State.at(self.prior, theta).logp - start + rows) > promised / 10:
                    break
            else:
                return mode
            if abs(gained - promised) < close:
                return mode._replace(theta=theta)
            expansion = likelihood.expansion(phi)
        return Mode(theta, self._phi(theta), expansion)
