"""Get near the posterior: climb on a subsample from several starts, then take Newton steps.

The mode is only where the pilot run begins. It is never the anchor: the joint mode of a
hierarchical model can be far from all of the posterior's mass.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_tall.fit.feasible import feasible
from pymc_tall.fit.scales import find_scales
from pymc_tall.kernels.density import Density, Polynomial, coefficients_at
from pymc_tall.kernels.laplace import laplace
from pymc_tall.kernels.optimise import Objective, guess_scale, maximise, restricted
from pymc_tall.kernels.propose.discrete import Discrete, Jumps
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
_SWEEPS = 20  # of the discrete parameters: each then has had many chances
_ALONG = 0, 0.03, 0.1, 0.3, 0.5, 0.7, 0.9, 0.97, 1  # where a valley is looked for, between two ends
_MOST_MODES = 4  # each costs a set-up, and needs a chain
_COMPARABLE = 7  # in log mass: a mode with under a thousandth would hardly show in the draws
_LOST, _LUCK = 50, 5  # a gap in height, and its standard errors, that no width makes up for
_SAME = 0.02  # of the distance between two peaks: what a climb's tolerance may leave


class Mode(NamedTuple):
    """A point near the mode, and an expansion around ``anchor`` that is good there."""

    theta: np.ndarray
    anchor: np.ndarray
    expansion: Expansion


class Hints(NamedTuple):
    """Values of θ that the search is given."""

    prior_draws: Callable[[int], np.ndarray] | None = None
    earlier: np.ndarray | None = None  # a draw from a fit to other rows
    only: np.ndarray | None = None  # look for no mode but the one that is here


class Modes(NamedTuple):
    """What the search found besides the heaviest mode."""

    rivals: tuple[np.ndarray, ...] = ()  # θ at those of comparable mass
    relabelled: bool = False  # whether one is the heaviest with its labels swapped


class _End(NamedTuple):
    """Of a climb."""

    theta: np.ndarray
    value: float
    converged: bool


def objective(density: Density) -> Objective:
    """Return ``density`` as a function of θ."""
    return lambda theta: State.at(density, theta)[1:]


def scales_at(
    density: Density, theta: np.ndarray, discrete: Discrete | None, rng: np.random.Generator
) -> np.ndarray:
    """Guess each parameter's sd. A discrete one gets 0."""
    places = np.delete(np.arange(len(theta)), discrete.places if discrete else [])
    scale = np.zeros(len(theta))
    scale[places] = guess_scale(restricted(objective(density), theta, places), theta[places], rng)
    return scale


class ModeSearch:
    """The search, for one model."""

    def __init__(self, split: Split, likelihood: Likelihood, rng: np.random.Generator) -> None:
        self._base, self._likelihood, self._rng = split.base, likelihood, rng
        self._initial, self._is_discrete = split.parameters.initial, split.parameters.is_discrete
        self._split, self.prior = split, split.base.prior
        if State.at(self.prior, self._initial).logp == -np.inf:
            raise ValueError(
                "The priors, or a term of few rows, have no finite log-density at the model's "
                "initial point. Run model.debug() to see which, and give it a valid initval or data."
            )
        self.subsample = split.base.density(
            Polynomial.zero(likelihood.size), likelihood.subsample()
        )
        # Group scales keep their initial values until the pilot run.
        self._is_scale = find_scales(split, rng) & ~self._is_discrete
        self._free, self.discrete = ~self._is_scale & ~self._is_discrete, None
        if len(places := np.flatnonzero(self._is_discrete)):
            self.discrete = Discrete.of(self.prior, self._initial, places, self._is_scale)

    def _phi(self, theta: np.ndarray) -> np.ndarray:
        return coefficients_at(self.prior, theta)

    def run(self, hints: Hints) -> tuple[Mode, Modes]:
        """Return the heaviest mode that climbs from several starts find, and the others."""
        if hints.only is not None:
            return self._newton(self._likelihood, hints.only), Modes()
        if self.discrete:
            self._initial = self._with_likely_values(self.discrete)
        is_cheap = len(self._initial) <= _MOST_CHEAP_PARAMETERS
        count = _STARTS if is_cheap else _DEAR_STARTS
        ends = [self._climb(self.subsample, start) for start in self._starts(count)]
        best, far = max(ends, key=lambda end: end.value), self._from_prior(hints, count)
        if len(self._peaks([best, *ends, *far])) > 1:
            ends += [self._climb(self.subsample, start) for start in self._starts(_MORE_STARTS)]
            ends += self._from_prior(hints, 2 * count)[len(far) :] + far
            return self._weigh(self._peaks(sorted(ends, key=lambda end: -end.value)))
        # The few rows' mode lies about √d of their sds from the true one.
        lowest = best.value - len(best.theta) - _COMPARABLE
        if hints.earlier is not None and State.at(self.subsample, hints.earlier).logp > lowest:
            return self._newton(self._likelihood, hints.earlier), Modes()
        return self._on_all_rows(best.theta), Modes()

    def _on_all_rows(self, theta: np.ndarray) -> Mode:
        if self._likelihood.is_long:
            theta = self._newton(self._likelihood.coarse, theta).theta
        return self._newton(self._likelihood, theta)

    def _with_likely_values(self, discrete: Discrete) -> np.ndarray:
        """Return a point whose discrete values suit the few rows."""
        theta = self._climb(self.subsample, self._starts(2)[0]).theta
        jumps = Jumps(self.subsample, discrete, theta, np.zeros(len(theta), bool))
        state = State.at(self.subsample, theta)
        for _ in range(_SWEEPS):
            state = jumps.sweep(state, self._rng)
        return state.theta

    def _from_prior(self, hints: Hints, count: int) -> list[_End]:
        """Climb from mirrored pairs of the prior's draws, which reach modes that lie far apart."""
        if hints.prior_draws is None:
            return []
        steps = (hints.prior_draws(count // 2) - self._initial) * self._free
        starts = (self._initial + sign * step for step in steps for sign in (1, -1))
        rng = np.random.default_rng(0)
        return [self._climb(self.subsample, start, rng) for start in starts]

    def _peaks(self, ends: list[_End]) -> list[np.ndarray]:
        """Return the first end, and each other that valleys part from all the peaks before it."""
        peaks = [ends[0].theta]
        for theta, value, converged in ends[1:]:
            if converged and np.isfinite(value) and all(self._parted(theta, p) for p in peaks):
                peaks.append(theta)
        return peaks

    def _parted(self, a: np.ndarray, b: np.ndarray) -> bool:
        first, *between, last = (
            State.at(self.subsample, a + fraction * (b - a)).logp for fraction in _ALONG
        )
        return min(between) < min(first, last) - 1

    def _weigh(self, peaks: list[np.ndarray]) -> tuple[Mode, Modes]:
        """Follow the peaks that may matter to all rows, and compare their masses there."""
        kinds: list[np.ndarray] = []
        twins: set[int] = set()  # the kinds that were also found with other labels
        for theta in peaks:
            same = [k for k, other in enumerate(kinds) if self._is_relabelled(theta, other)]
            twins.update(same)
            if not same and len(kinds) < _MOST_MODES and self._may_rival(theta, peaks[0]):
                kinds.append(theta)
        modes = list(map(self._on_all_rows, kinds))
        masses = np.nan_to_num(list(map(self._log_mass, modes)), nan=-np.inf)
        first, *others = np.argsort(-masses, kind="stable")
        ends = [_End(modes[k].theta, masses[k] - masses[first], True) for k in (first, *others)]
        rivals = self._peaks([end for end in ends if end.value > -_COMPARABLE])[1:]
        return modes[first], Modes(tuple(rivals), first in twins)

    def _is_relabelled(self, a: np.ndarray, b: np.ndarray) -> bool:
        """Say whether two points are equally high, and have the same coefficients in two orders."""
        heights = [State.at(self.subsample, theta).logp for theta in (a, b)]
        old, new = self._phi(a), self._phi(b)
        left = np.abs(np.sort(old) - np.sort(new)).max()
        return abs(heights[0] - heights[1]) < _NO_GAIN and left < _SAME * np.abs(old - new).max()

    def _may_rival(self, theta: np.ndarray, best: np.ndarray) -> bool:
        """Say whether the few rows' preference for the best peak could be luck."""
        gap, variance = 0.0, 0.0
        for term, batch in zip(self._likelihood.terms, self._likelihood.batches):
            a, b = (term.log_likelihood(batch, self._phi(x)) for x in (best, theta))
            gap += term.rows.n * np.mean(a - b)
            variance += term.rows.n**2 * np.var(a - b) / len(a)
        gap = self._likelihood.tempering * (gap - _LUCK * variance**0.5)
        return not gap + State.at(self.prior, best).logp - State.at(self.prior, theta).logp > _LOST

    def _log_mass(self, mode: Mode) -> float:
        """Return Laplace's approximation, up to a constant; or the height, where that is dear."""
        density = self._base.density(mode.expansion.polynomial(mode.anchor))
        if not 0 < len(places := np.flatnonzero(self._free)) <= _MOST_CHEAP_PARAMETERS:
            return mode.expansion.value + State.at(density, mode.theta).logp
        fit = laplace(objective(density), mode.theta, places, self._is_scale)
        return mode.expansion.value + fit.height + fit.log_volume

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
        near = self._initial if near is None else near
        return feasible(self._split, self._likelihood, near, self._rng)

    def _believed(self, density: Density, start: np.ndarray) -> Objective:
        """Return ``density``, but −inf where rounding has swamped the rows' log-likelihood.

        A difference of huge numbers can be anything, and a climb would find its highest error.
        """
        sound = start

        def at(theta: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal sound
            value, gradient = State.at(density, theta)[1:]
            if value > -np.inf and abs(theta - sound).max() > 1:  # nearer, no size changes much
                if self._likelihood.is_noise(self._phi(theta)):
                    return -np.inf, gradient
                sound = theta
            return value, gradient

        return at

    def _climb(
        self, density: Density, theta: np.ndarray, rng: np.random.Generator | None = None
    ) -> _End:
        if self._likelihood.is_noise(self._phi(theta)):
            return _End(theta, -np.inf, False)
        for _ in range(3):  # scales change on the way up, so measure them again
            scale = scales_at(density, theta, self.discrete, rng or self._rng) * self._free
            theta, value, converged = maximise(
                self._believed(density, theta), theta, scale, _CLIMB_STEPS
            )
            if converged:
                break
        return _End(theta, value, converged)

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
