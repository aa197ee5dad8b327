"""Climb to one mode: on a few rows, and then by Newton's method on all of them.

A mode is only where a pilot run begins. It is never the anchor: the joint mode of a hierarchical
model can be far from all of the posterior's mass.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymc_tall.fit.cost import ROUNDS
from pymc_tall.fit.effects.structure import Structure
from pymc_tall.fit.job import Job
from pymc_tall.fit.pilot import KEPT, LogShare
from pymc_tall.fit.probing import FEW_ENTRIES, FEW_PROBES, NOWHERE, ROUNDING, with_entry
from pymc_tall.fit.search.feasible import feasible
from pymc_tall.fit.search.landscape import NO_GAIN, End, Landscape
from pymc_tall.fit.search.scales import collapsing, find_scales
from pymc_tall.kernels.density import Density, Polynomial, coefficients_at
from pymc_tall.kernels.optimise import SHORTENINGS
from pymc_tall.kernels.propose.discrete import Discrete, Flips
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.proxy.expansion import Expansion
from pymc_tall.proxy.likelihood import Likelihood

_DAMPINGS = 0, *10.0 ** np.arange(-3, 5)  # of the rows' curvature: from hardly felt to overwhelming
# A Newton step must gain this share of its promise; and so many sds off, it is the last.
_TRUSTED = 0.1
_OVERFLOWING = 100  # times the initial point's log-density: from further down, no climb returns
_PRIOR_DRAWS = 32  # they give its sds to within an eighth


class Peak(NamedTuple):
    """A point near a mode of all rows, and an expansion around ``anchor`` that is good there."""

    theta: np.ndarray
    anchor: np.ndarray
    expansion: Expansion


class Climber:
    """Climbs one model's densities. Group scales and discrete parameters stay as they start."""

    def __init__(self, job: Job) -> None:
        self.job, self.prior, parameters = job, job.model.base.prior, job.model.parameters
        self.initial, self._discrete = parameters.initial, np.flatnonzero(parameters.is_discrete)
        if State.at(self.prior, self.initial).logp == -np.inf:
            raise ValueError(
                "The priors, or a term of few rows, have no finite log-density at the model's "
                "initial point. Run model.debug() to see which, and give it a valid initval or data."
            )
        self.no_proxy = Polynomial.zero(job.likelihood.size)
        self.subsample = self.density(few := job.likelihood.subsample())
        self.subsample_size = sum(len(rows.counts) for rows in few)
        self.is_scale = find_scales(job) & ~parameters.is_discrete
        if job.n_effects:
            each = (range(b.start, b.stop) for b in parameters.slices)
            small = [j for places in each if len(places) <= FEW_ENTRIES for j in places]
            self.is_scale |= collapsing(self.subsample, self.initial, small)
        self.is_free, self.discrete = ~self.is_scale & ~parameters.is_discrete, None
        # Effects that could fit every row would send σ to 0.
        self.is_free &= 2 * parameters.sizes <= max(job.model.n_rows, FEW_ENTRIES * 2)
        if len(self._discrete):
            self.discrete = Discrete.of(self.prior, self.initial, self._discrete, self.is_scale)
            self.initial = self._with_likely_values(self.discrete)

    def density(self, rows: list) -> Density:
        """Return the posterior of some rows."""
        density = self.job.model.base.density(self.no_proxy, rows)
        density.n_direct = 0  # a subsample's share of a pass is counted once, when it is fetched
        return density

    @cached_property
    def structure(self) -> Structure:
        """Which parameters are effects."""
        return Structure(self.job)

    def phi(self, theta: np.ndarray) -> np.ndarray:
        """Return φ(θ)."""
        return coefficients_at(self.prior, theta)

    def prior_draws(self, count: int, seed: int) -> np.ndarray:
        """Return draws of θ from the prior, or from around the initial point if there are none."""
        around = np.random.default_rng(seed).normal(self.initial, 1, (count, len(self.initial)))
        draws = self.job.prior_draws(count, seed) if self.job.prior_draws else around
        return np.where(np.isfinite(draws), draws, around)

    @cached_property
    def draws(self) -> np.ndarray:
        """Enough draws from the prior to show its range, if memory allows."""
        return self.prior_draws(min(max(KEPT // self.job.d, FEW_PROBES), _PRIOR_DRAWS), 0)

    def start(self, towards: np.ndarray, effects: np.ndarray = NOWHERE) -> np.ndarray:
        """Return a point on the way from the initial one, drawn in where the rows overflow."""
        middle = State.at(self.subsample, self.initial).logp
        moves = with_entry(self.is_free, effects, True)
        for shrink in SHORTENINGS:
            theta = self.initial + shrink * (towards - self.initial) * moves
            value = State.at(self.subsample, theta).logp
            if value > -np.inf and not value < middle - _OVERFLOWING * abs(middle):
                return theta
        return self.possible

    @cached_property
    def possible(self) -> np.ndarray:
        """A point near the initial one at which every row is possible."""
        return feasible(self.job.model, self.job.likelihood, self.initial, self.job.rng)

    def nearby(self) -> np.ndarray:
        """Return a start that is a hair off the initial point, which may be a saddle."""
        return self.start(self.initial + self.job.rng.uniform(-ROUNDING, ROUNDING, self.job.d))

    def _with_likely_values(self, discrete: Discrete) -> np.ndarray:
        """Return a point whose discrete values suit the few rows."""
        theta = self.climb(self.subsample, self.nearby()).x
        flips = Flips(self.subsample, discrete, theta, np.zeros(len(theta), bool))
        state = State.at(self.subsample, theta)
        for _ in range(2 * ROUNDS):
            state = flips.sweep(state, self.job.rng)
        return state.theta

    def climb(self, density: Density, theta: np.ndarray, tolerance: float = ROUNDING) -> End:
        """Climb from θ to a joint mode."""
        return Landscape(self.job, density, np.flatnonzero(self.is_free)).climb(theta, tolerance)

    def newton(self, likelihood: Likelihood, theta: np.ndarray) -> Peak:
        """Maximise base + proxy, with more damping each time that the rows reject the result."""
        expansion = likelihood.expansion(self.phi(theta))
        if not np.isfinite(expansion.value):
            theta = feasible(self.job.model, self.job.likelihood, theta, self.job.rng)
            expansion = likelihood.expansion(self.phi(theta))
        level = 0
        for _ in range(2 * ROUNDS):  # each costs two passes; the pilots finish the job
            peak = Peak(theta, self.phi(theta), expansion)
            start = State.at(self.prior, theta).logp
            for level in range(max(level - 1, 0), len(_DAMPINGS)):  # noqa: B020
                damping = _DAMPINGS[level]
                density = self.job.model.base.density(expansion.polynomial(peak.anchor, damping))
                theta, value, *_ = self.climb(density, peak.theta)
                if (promised := value - start) < NO_GAIN * (_TRUSTED if damping else 1):
                    return peak
                # An error of ε after a step of ρ sds leaves the mode about 3ε/ρ sds away.
                phi, close = self.phi(theta), 0.0 if damping else _TRUSTED * np.sqrt(2 * promised)
                if close and likelihood.likely_error(expansion, peak.anchor, phi) < close:
                    return peak._replace(theta=theta)
                rows = likelihood.totals(phi)[0] - expansion.value
                gained = State.at(self.prior, theta).logp - start + rows
                if gained > _TRUSTED * promised:
                    break
            else:
                return peak
            if abs(gained - promised) < close:
                return peak._replace(theta=theta)
            expansion = likelihood.expansion(phi)
        return Peak(theta, self.phi(theta), expansion)

    def still_holds(self, peak: Peak, theta: np.ndarray) -> bool:
        """Say whether a peak's expansion serves at θ too. That takes a pass, but no derivatives.

        θ must be no farther than a typical draw, and the error there as small as ``newton`` asks.
        """
        expansion, phi = peak.expansion, self.phi(theta)
        step = phi - peak.anchor
        bend = step @ (expansion.hessian @ step)
        if not abs(bend) < len(step):
            return False
        claimed = expansion.value + expansion.gradient @ step + bend / 2
        error = self.job.likelihood.totals(phi)[0] - claimed
        return bool(abs(error) < _TRUSTED * np.sqrt(abs(bend)))


@dataclass
class Mode:
    """One mode. Nothing is spent on all rows until a way asks for it."""

    climber: Climber
    near: np.ndarray | None = None  # None: it is the only one, and any climb gets there
    has_arrived: bool = False  # whether that is the end of a climb on all rows
    # The places of effects that each have several modes of their own.
    bimodal: np.ndarray = field(default_factory=NOWHERE.copy)
    was_chosen: bool = False  # whether climbs have ended at other peaks too
    has_others: bool = False  # whether some of those have mass
    log_share: LogShare | None = None  # of the density, that its pilots keep to
    is_searched: bool = True  # False: the search has failed, and nothing is known

    @cached_property
    def peak(self) -> Peak:
        """Its peak on all rows."""
        climber, likelihood = self.climber, self.climber.job.likelihood
        climber.job.report("finding the mode")
        if (theta := self.near) is None:
            theta = climber.climb(climber.subsample, climber.nearby()).x
        elif self.has_arrived:
            return Peak(theta, phi := climber.phi(theta), likelihood.expansion(phi))
        if likelihood.is_long and self.near is None:
            theta = climber.newton(likelihood.coarse, theta).theta
        return climber.newton(likelihood, theta)
