"""Exact jumps between modes, so that every chain gives each mode its share of the draws.

A chain carries the label i of a mode, and samples π(θ) r_i(θ), with the shares r of
``fit/search/shares.py``. They add up to 1, so θ alone follows π. A jump from mode a to mode b keeps
the whitened position: θ′ = m_b + A_b A_a⁻¹ (θ − m_a), with the Jacobian |A_b| / |A_a|. It is a
Metropolis move, so poor estimates of the masses cost only acceptances.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats
from scipy.special import expit, log_expit, logsumexp, softmax

from pymc_tall.fit.job import DRAWS_TO_CORRELATE, FEWEST_DRAWS
from pymc_tall.fit.probing import FEW_ENTRIES, ROUNDING, TINY, spaced
from pymc_tall.fit.result import Setup
from pymc_tall.fit.search.shares import Shares
from pymc_tall.kernels.accept.poisson import thinned
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.proxy.residuals import Point, Residuals

_MOST_TRIES = 30  # of a jump, in a draw: they then cost about as much as its trajectories
_EXPLORING = 0.1  # of the jumps go to any mode, in case an estimate of its mass is far too low


class Modes:
    """What all chains know of the modes."""

    def __init__(
        self, setups: Sequence[Setup], guesses: np.ndarray, rng: np.random.Generator
    ) -> None:
        """The ``guesses`` at their log masses stand where trial jumps say nothing."""
        self.setups, self._centres = setups, [setup.pilot.centre for setup in setups]
        self._log_volumes = [setup.pilot.metric.log_volume() for setup in setups]
        draws = [spaced(setup.pilot.thetas, FEWEST_DRAWS) for setup in setups]
        # Mirror images of a curved ridge match once each axis points the way of its longer tail.
        is_small = setups[0].model.parameters.sizes <= FEW_ENTRIES
        self._signs = np.ones((len(setups), len(is_small)))
        for k, own in enumerate(draws):
            skews = stats.skew([self.whiten(k, theta)[is_small] for theta in own])
            self._signs[k, is_small] = np.where(skews < 0, -1, 1)
        densities, shares = [setup.density() for setup in setups], _fitted_shares(setups, rng)
        self._shares = shares(np.zeros(len(setups)))
        for _ in range(2):  # where modes overlap, masses and shares depend on each other
            pairs = [self._bridge(densities, draws, k) for k in range(1, len(setups))]
            log_masses, rates = np.array([(0.0, 1.0), *pairs]).T
            log_masses = np.where(rates * FEWEST_DRAWS > 1, log_masses, guesses - guesses[0])
            self._shares = shares(log_masses)
        self.masses = softmax(log_masses)
        self.chances = (1 - _EXPLORING) * self.masses + _EXPLORING / len(setups)
        rate = np.average(rates[1:], weights=self.chances[1:])
        is_worth_more = 1 / FEWEST_DRAWS < rate < 0.5  # or jumps are easy, or hopeless
        self.tries = int(min(2 / rate, _MOST_TRIES)) if is_worth_more else 1

    def _bridge(self, densities: list[Density], draws: list, k: int) -> tuple[float, float]:
        """Return mode k's log mass beside the first's (Bennett 1976), and how often jumps succeed."""

        def height(mode: int, theta: np.ndarray) -> float:
            return State.at(densities[mode], theta).logp + self.offset(mode, theta)

        def gains(a: int, b: int) -> np.ndarray:
            found = [height(b, self.moved(a, b, x)) - height(a, x) for x in draws[a]]
            return np.nan_to_num(found, nan=-np.inf).clip(-1 / TINY, 1 / TINY)

        there, back = gains(0, k), gains(k, 0)

        def imbalance(c: float) -> float:
            """The flow there less the flow back, in logarithms, under Barker's rule."""
            flows = [logsumexp(log_expit(x), b=1 / len(x)) for x in (there - c, back + c)]
            return flows[0] - flows[1]

        guess = (there.max() - back.max()) / 2
        reach = abs(there.max() + back.max()) + math.log(FEWEST_DRAWS) * 4
        log_mass = optimize.bisect(imbalance, guess - reach, guess + reach, disp=False)
        return log_mass, 2 * expit(there - log_mass).mean()

    def whiten(self, k: int, theta: np.ndarray) -> np.ndarray:
        """Return the position in mode k that a jump keeps."""
        return self._signs[k] * self.setups[k].pilot.metric.whiten(theta - self._centres[k])

    def moved(self, a: int, b: int, theta: np.ndarray) -> np.ndarray:
        """Return where a jump leads."""
        white = self._signs[b] * self.whiten(a, theta)
        return self._centres[b] + self.setups[b].pilot.metric.colour(white)

    def log_share(self, k: int, theta: np.ndarray) -> float:
        """Return log r_k, at a θ in the coordinates of mode k."""
        return self._shares.log(k, self.setups[k].to_model(theta))

    def offset(self, k: int, theta: np.ndarray) -> float:
        """Return what makes the log-densities of the modes' proxies comparable, across a jump."""
        constant = self.setups[k].proxy.expansion.value + self._log_volumes[k]
        return constant + self.log_share(k, theta)

    def label(self, theta: np.ndarray, rng: np.random.Generator) -> int:
        """Draw a label, given the model's θ."""
        logs = self._shares.logs(theta)
        return int(np.argmax(logs + rng.gumbel(size=len(logs))))


def _fitted_shares(setups: Sequence[Setup], rng: np.random.Generator) -> partial[Shares]:
    """Fit the small variables, and the entries that differ most. The masses are still to come."""
    parameters, draws = setups[0].model.parameters, []
    for setup in setups:
        pilot, own = setup.pilot, list(spaced(setup.pilot.thetas, FEWEST_DRAWS))
        noise = rng.normal(size=(max(DRAWS_TO_CORRELATE * FEW_ENTRIES - len(own), 0), len(own[0])))
        own += [pilot.centre + pilot.metric.colour(x) for x in noise]
        draws.append(np.array([setup.to_model(theta) for theta in own]))
    means, sds = (np.array([f(x, axis=0) for x in draws]) + TINY for f in (np.mean, np.std))
    gaps = np.ptp(means, axis=0) / sds.max(axis=0) + np.ptp(np.log(sds), axis=0)
    is_wanted = (parameters.sizes <= FEW_ENTRIES) | (gaps > 2)
    places = np.lexsort([-gaps, ~is_wanted])[: min(max(is_wanted.sum(), 1), FEW_ENTRIES)]
    roots, ridge = [], ROUNDING**2 * np.eye(len(places))
    for x, mean, sd in zip(draws, means[:, places], sds[:, places]):
        white = (x[:, places] - mean) / sd
        roots.append(sd[:, None] * np.linalg.cholesky(white.T @ white / len(x) + ridge))
    return partial(Shares, places, parameters.is_angle, means[:, places], roots)


class _End(NamedTuple):
    """Of a jump."""

    residuals: Residuals
    point: Point
    known: float  # its part of the log ratio, but for the residuals


class ModeJumps:
    """One chain's jumps."""

    def __init__(self, modes: Modes, rng: np.random.Generator) -> None:
        self._modes, self._rng = modes, rng
        self._residuals = [Residuals(setup.proxy, setup.density()) for setup in modes.setups]
        self.made, self.expected = 0, 0.0  # the second, if each draw's mode were independent

    def jump(self, a: int, theta: np.ndarray) -> tuple[int, np.ndarray]:
        """Draw the label afresh, and try some jumps. Return the mode, and θ in its coordinates."""
        modes, first, here = self._modes, a, None
        if (b := modes.label(in_model := modes.setups[a].to_model(theta), self._rng)) != a:
            a, theta = b, modes.setups[b].from_model(in_model)
        for b in self._rng.choice(len(modes.chances), modes.tries, p=modes.chances).tolist():
            if b != a:
                here = here or self._end(a, theta)
                there = self._end(b, new := modes.moved(a, b, theta))
                if self._accepts(here, there):
                    a, theta, here = b, new, there
        self.made, self.expected = self.made + (a != first), self.expected + 1 - modes.masses[first]
        return a, theta

    def _end(self, k: int, theta: np.ndarray) -> _End:
        residuals, modes = self._residuals[k], self._modes
        point = residuals.point(State.at(residuals.density, theta))
        known = point.known + modes.offset(k, theta) - math.log(modes.chances[k])
        return _End(residuals, point, known)

    def _accepts(self, here: _End, there: _End) -> bool:
        """The proxies decide first, so most jumps that fail read no row."""
        if not -self._rng.standard_exponential() < there.known - here.known < math.inf:
            return False
        ends, threshold = [(-1, *here[:2]), (1, *there[:2])], -self._rng.standard_exponential()
        if abs(threshold) > sum(residuals.error_bound(point) for _, residuals, point in ends):
            return True
        return sum(self._residual(*end) for end in ends) > threshold

    def _residual(self, sign: int, residuals: Residuals, point: Point) -> float:
        """Return one end's part of the log ratio, as the test of ``ExactMH`` would."""
        proxy = residuals.proxy
        if proxy.is_whole:
            return 0.0
        bound = residuals.point_bound(point) if point.inside and proxy.kind.expands else None
        if bound is None or bound.total >= residuals.pass_cost:
            return sign * residuals.totals(point)[0]
        sample = residuals.draw(bound, self._rng.poisson(bound.total), self._rng)
        return thinned(sign * residuals.at(sample, point)[0], sample.bounds, self._rng)

    def reads(self) -> tuple[int, int]:
        """Return the rows read and the passes made since the last call."""
        rows = sum(r.rows_read for r in self._residuals)
        passes = sum(r.full_passes for r in self._residuals)
        for residuals in self._residuals:
            residuals.rows_read = residuals.full_passes = 0
        return rows, passes
