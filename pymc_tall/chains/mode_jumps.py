"""Exact jumps between modes, so that every chain gives each mode its share of the draws.

Each point belongs to the nearest mode, and a mode's own moves never leave its points. A jump from
mode a to mode b keeps the whitened position: θ′ = m_b + A_b A_a⁻¹ (θ − m_a), with the Jacobian
|A_b| / |A_a|. It is a Metropolis move, so poor estimates of the masses cost only acceptances.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from pymc_tall.fit.pilot import SHORT_RUN
from pymc_tall.fit.result import Setup
from pymc_tall.kernels.accept.poisson import thinned
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.proxy.residuals import Point, Residuals

_APART = 3  # sds, in some parameter: nearer pilots have covered one and the same mode


def _spread(setup: Setup) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the sd of each parameter, in the model's own coordinates."""
    draws = setup.draws()
    return draws.mean(axis=0), draws.std(axis=0).clip(1e-150)


def overlaps(setup: Setup, others: Sequence[Setup]) -> bool:
    """Say whether a pilot has ended in the mode of another."""
    mean, sd = _spread(setup)
    is_real = ~setup.model.parameters.is_discrete
    return any(
        (abs(mean - m) < _APART * np.maximum(sd, s))[is_real].all() for m, s in map(_spread, others)
    )


class Modes:
    """What all chains know of the modes."""

    def __init__(self, setups: Sequence[Setup]) -> None:
        self.setups, self.centres = setups, [setup.pilot.centre for setup in setups]
        self.log_volumes = np.array([setup.pilot.metric.log_volume() for setup in setups])
        # A Gaussian's mass is its mean density times e^(d/2) (2π)^(d/2) |A|.
        heights = [
            np.mean([State.at(density, x).logp for x in s.pilot.thetas[-SHORT_RUN:]])
            + s.proxy.expansion.value
            for s in setups
            for density in [s.density()]
        ]
        self.shares = softmax(heights + self.log_volumes)
        self.chances = 0.9 * self.shares + 0.1 / len(setups)  # in case an estimate is far too low
        means, sds = np.array([_spread(setup) for setup in setups]).swapaxes(0, 1)
        gaps = abs(means[:, None] - means) / np.maximum(sds[:, None], sds)
        self._telling = np.flatnonzero(gaps.max(axis=(0, 1)) >= _APART)
        self._means, self._sds = means[:, self._telling], sds[:, self._telling]

    def owner(self, theta: np.ndarray) -> int:
        """Return the mode to which the model's θ belongs."""
        return int((((theta[self._telling] - self._means) / self._sds) ** 2).sum(axis=1).argmin())

    def holds(self, k: int, theta: np.ndarray) -> bool:
        """Say whether a θ in the coordinates of mode k belongs to it."""
        return self.owner(self.setups[k].to_model(theta)) == k


class ModeJumps:
    """One chain's jumps."""

    def __init__(self, modes: Modes, rng: np.random.Generator) -> None:
        self._modes, self._rng = modes, rng
        self._residuals = [Residuals(setup.proxy, setup.density()) for setup in modes.setups]
        self.made, self.expected = 0, 0.0  # the second, if each mode were the Gaussian of its fit

    def jump(self, a: int, theta: np.ndarray) -> tuple[int, np.ndarray]:
        """Try a jump from θ in mode a. Return the mode, and θ in its coordinates."""
        modes = self._modes
        b = int(self._rng.choice(len(modes.chances), p=modes.chances))
        if b == a or not modes.holds(a, theta):
            return a, theta
        white = modes.setups[a].pilot.metric.whiten(theta - modes.centres[a])
        new = modes.centres[b] + modes.setups[b].pilot.metric.colour(white)
        odds = modes.chances[a] / modes.chances[b]
        self.expected += min(1.0, odds * modes.shares[b] / max(modes.shares[a], 1e-300))
        if not (modes.holds(b, new) and self._accepts(a, theta, b, new, math.log(odds))):
            return a, theta
        self.made += 1
        return b, new

    def _accepts(self, a: int, theta: np.ndarray, b: int, new: np.ndarray, known: float) -> bool:
        ends: list[tuple[int, Residuals, Point]] = []
        for sign, k, x in ((-1, a, theta), (1, b, new)):
            residuals = self._residuals[k]
            ends.append((sign, residuals, point := residuals.point(State.at(residuals.density, x))))
            known += sign * (
                point.known + residuals.proxy.expansion.value + self._modes.log_volumes[k]
            )
        threshold = -self._rng.standard_exponential() - known
        if not math.isfinite(threshold):
            return False
        if any(residuals.proxy.cells for _, residuals, _ in ends):  # as in the squeeze test
            bounds = (r.error_bound(point) if r.proxy.cells else math.inf for _, r, point in ends)
            if abs(threshold) > sum(bounds):
                return threshold < 0
            return sum(sign * r.totals(point)[0] for sign, r, point in ends) > threshold
        return sum(self._residual(*end) for end in ends) > threshold

    def _residual(self, sign: int, residuals: Residuals, point: Point) -> float:
        """Return one end's part of the log ratio, as the test of ``ExactMH`` would."""
        proxy = residuals.proxy
        if proxy.n_exact == proxy.n_rows:
            return 0.0
        bound = residuals.point_bound(point) if point.inside and proxy.kind.expands else None
        if bound is None or bound.total >= residuals.pass_cost:
            return sign * residuals.totals(point)[0]
        sample = residuals.draw(bound, self._rng.poisson(bound.total), self._rng)
        return thinned(sign * residuals.at(sample, point)[0], sample.bounds, self._rng)

    def reads(self) -> tuple[int, int]:
        """Return the rows read and the passes made since the last call."""
        found = (
            sum(r.rows_read for r in self._residuals),
            sum(r.full_passes for r in self._residuals),
        )
        for residuals in self._residuals:
            residuals.rows_read = residuals.full_passes = 0
        return found
