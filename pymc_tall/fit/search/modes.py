"""Search widely on few rows, whose posterior is wide and cheap; then add rows, and drop the lost.

This is annealing by the number of rows, as in Chopin (2002), with climbs in place of MCMC.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_tall._meter import CALL, Meter, require
from pymc_tall.fit import cost
from pymc_tall.fit.job import Job
from pymc_tall.fit.pilot import SHORT_RUN
from pymc_tall.fit.probing import FEW_ENTRIES, FEW_PROBES, ROUNDING
from pymc_tall.fit.search.identification import check_conditioning, check_proper
from pymc_tall.fit.search.mode import NO_GAIN, Climber, End, Mode
from pymc_tall.fit.search.scan import bimodal_effects, is_concave, scan
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.laplace import laplace
from pymc_tall.kernels.optimise import objective_of, step_cost
from pymc_tall.kernels.propose.proposal import State

MOST_MODES = 8  # each costs a set-up
_LOST = 50  # a gap in the log-density that no width makes up for
_UNSEEN = 12  # a mode with e^-12 of the mass would not show in the draws
_SPIKE = 20  # in a log scale or a row's log-likelihood: no data resolve a billionth of their range
_FIRST_ROWS, _GROWTH, _SETTLING_ROWS = 500, 4, 10_000  # the last tell apart what any number would
_ROWS_TO_PIN = 10  # down each dense coefficient
_LOW = 0.1  # a quantile of the rows that is clear of any spike, and of outliers
_STARTS = 8  # in a batch. So many scans cost little too, and see more than a test of concavity
_NEARBY = 4  # one start in so many is near the initial point, and the others come from the prior
_SWAPPED = 0.05  # of their distance, by which two values that have changed places may differ
_ROUGH = NO_GAIN / 100  # a gain in the log-density at which a climb on few rows stops
# Where a valley is looked for between two ends: most closely near them, since a peak may be narrow.
_VALLEY_POINTS = 9
_ALONG = (1 - np.cos(np.linspace(0, np.pi, _VALLEY_POINTS))) / 2


class _Rung(NamedTuple):
    """A subsample, with its posterior."""

    size: int
    rows: list
    density: Density
    climber: Climber


class Search:
    """Finds the ``modes`` that may have mass, the heaviest first."""

    def __init__(self, job: Job) -> None:
        job.report("searching for modes")
        self.job, self._climber = job, (climber := Climber(job))
        self.relabelled = False  # whether the heaviest mode was also found with its labels swapped
        self.has_spike = False  # whether a climb has found the density to be unbounded
        self.has_more = False  # whether there are more than set-up can serve
        self._bimodal, self._saw_others = np.empty(0, int), False
        self._meter = Meter(cost.search_budget(job.model) if job.has_floor else math.inf)
        self._rungs: list[_Rung] = []
        self._draws = climber.draws
        with self._or_else_blind():
            self._search()

    @contextmanager
    def _or_else_blind(self) -> Iterator[None]:
        """If the block fails, forget what is known. Each chain then looks for itself, as NUTS's do."""
        try:
            with self._meter.running():
                yield
        except Exception as error:
            self.job.setbacks["the search for modes"] = self.job.excuse(error)
            self.modes, self._rungs = [Mode(self._climber, is_searched=False)], []

    def _search(self) -> None:
        climber = self._climber
        starts = [
            climber.nearby(ROUNDING, self.job.rng),
            *map(climber.start, self._draws[: FEW_PROBES - 1]),
        ]
        if is_concave(climber, starts):
            self.modes = [Mode(climber)]
        else:
            self.modes = self._weighed(self._on_few_rows(starts))
            self.add(self._same_coefficients())

    def check(self) -> None:
        """Refuse bad rows, and a posterior that is improper or too thin for floating point."""
        job, climber, peak = self.job, self._climber, None
        if self.modes[0].is_searched and not job.has_small_groups:  # other ways begin at the peak
            with self._or_else_blind():
                peak = self.modes[0].peak
        near = self.modes[0].near
        theta = peak.theta if peak else climber.possible if near is None else near
        check_proper(job.model, job.likelihood, theta, climber.subsample)
        if peak:
            check_conditioning(job.model, peak, job.is_dense)

    def _rung(self, size: float) -> _Rung:
        rows = self.job.likelihood.subsample(size := int(min(size, self.job.model.n_rows)))
        density = self._climber.density(rows)
        self._rungs.append(_Rung(size, rows, density, self._climber.on(density, size)))
        return self._rungs[-1]

    def _on_few_rows(self, starts: list[np.ndarray]) -> list[End]:
        """Return the ends that are not lost, once more rows would change nothing."""
        job, climber = self.job, self._climber
        rung = self._rung(max(_FIRST_ROWS, _ROWS_TO_PIN * job.is_dense.sum()))
        ends = self._from_many_starts(rung, starts)
        self._bimodal = bimodal_effects(climber, ends[0].theta, self._draws)
        blocks = (b for b in job.model.parameters.slices if b.stop - b.start <= FEW_ENTRIES)
        blocks = (b for b in blocks if not self._is_concave_in(b, ends[0].theta))
        entries = [j for b in blocks for j in range(b.start, b.stop) if climber.is_free[j]]
        entries, is_plain = [j for j in entries if j not in self._bimodal], True
        while True:
            ends, entries, was_plain = self._scanned(rung, ends, entries)
            is_plain &= was_plain and len(ends) == 1
            is_settled = not entries and (len(ends) == 1 or rung.size > _SETTLING_ROWS)
            if is_settled or rung.size == job.model.n_rows or self._meter.spent > cost.SCANS:
                break
            rung = self._rung(_GROWTH * rung.size)
            ends = self._survivors(rung, [self._climb(rung, end.theta) for end in ends])
        self._is_plain = is_plain and not len(self._bimodal)
        return ends

    def _is_concave_in(self, block: slice, theta: np.ndarray) -> bool:
        """Say whether a variable, such as the weights of a basis, can do without its many scans."""
        points = np.tile(theta, (FEW_PROBES, 1))
        points[1:, block] = self._draws[: FEW_PROBES - 1, block]
        return block.stop - block.start >= _STARTS and is_concave(self._climber, list(points))

    def _climb(self, rung: _Rung, theta: np.ndarray) -> End:
        end = rung.climber.climb(rung.density, theta, _ROUGH)
        if not self._is_spike(rung, end.theta):
            return end
        self.has_spike = True
        return End(end.theta, -np.inf, False)

    def _is_spike(self, rung: _Rung, theta: np.ndarray) -> bool:
        """Say whether a scale has collapsed onto tied rows, where the density has no upper limit."""
        if abs(theta - self._climber.initial).max() < _SPIKE:
            return False
        pairs, phi = zip(self.job.model.terms, rung.rows), self._climber.phi(theta)
        values = (term.log_likelihood(rows.batch, phi) for term, rows in pairs)
        return any(x.max() > _SPIKE + 2 * abs(np.quantile(x, _LOW)) for x in values)

    def _from_many_starts(self, rung: _Rung, starts: list[np.ndarray]) -> list[End]:
        """Climb from the prior, and from where NUTS would start, while that finds more."""
        job, climber = self.job, rung.climber
        a_climb = SHORT_RUN * (rung.density.cost + step_cost(job.d))
        affordable = max(min(cost.MOMENT * job.model.row_cost, cost.SCANS / 2) / a_climb, 2)
        ends, seed = [self._climb(rung, starts[0])], 0
        peaks: list[End] = []
        while len(ends) < affordable:
            count, seed = int(min(max(len(ends), _STARTS), affordable + 1 - len(ends))), seed + 1
            more = [climber.nearby(1, job.rng) for _ in range(count // _NEARBY)]
            for draw in climber.prior_draws(-(-(count - len(more)) // 2), seed):
                more += [climber.start(draw), climber.start(2 * climber.initial - draw)]
            ends += [self._climb(rung, theta) for theta in more]
            before, peaks = len(peaks), self._survivors(rung, ends)
            if len(peaks) <= before or (seed == 1 and len(self._distinct(rung.density, ends)) == 1):
                break
        return peaks or self._survivors(rung, ends)

    def _scanned(
        self, rung: _Rung, ends: list[End], entries: list[int]
    ) -> tuple[list[End], list[int], bool]:
        """Scan from the best end. Return the ends, the entries in doubt, and whether all are plain."""
        price, in_doubt, is_plain = CALL + rung.density.cost, [], True
        along = partial(scan, rung.climber, rung.density, most=cost.SCANS / 2 / price)
        for j in entries:
            best = ends[0]
            found = [along(best.theta, j, self._draws[:, j])]
            if found[0].is_plain:
                continue
            if found[0].prominence < _LOST:  # a climb may have widened or flattened the feature
                other, share = best.theta.copy(), self.job.rng.uniform(0, 0.5)
                other[entries] = np.quantile(self._draws[:, entries], share, axis=0)
                found.append(along(other, j, self._draws[:, j]))
            climbed = [self._climb(rung, theta) for x in found for theta in x.peaks]
            ends, is_plain = self._survivors(rung, ends + climbed), False
            if found[0].prominence < _LOST or ends[0].value > best.value + 1:
                in_doubt.append(j)
            if self._meter.spent > cost.SCANS:
                break
        return ends, in_doubt, is_plain

    def _survivors(self, rung: _Rung, ends: list[End]) -> list[End]:
        """Return one end for each peak that more rows may yet favour, the highest first."""
        best = max(ends, key=lambda end: end.value)
        kinds: list[End] = []
        self._saw_others |= any(best.value - end.value > 1 for end in ends)
        hopeful = [end for end in ends if end is best or not self._is_lost(rung, end, best)]
        for end in self._distinct(rung.density, hopeful):
            twins = [self._is_relabelled(rung, end, other) for other in kinds]
            self.relabelled = self.relabelled or any(twins[:1])
            kinds += [end] * (not any(twins))
        return kinds[: 2 * MOST_MODES]

    def _distinct(self, density: Density, ends: list[End], depth: float = 1.0) -> list[End]:
        """Return the highest end, and each other that valleys part from all the peaks before it."""
        peaks, *others = sorted(ends, key=lambda end: -end.value)
        found = [peaks]
        for end in others:
            if end.converged and all(self._parted(density, end, peak, depth) for peak in found):
                found.append(end)
        return found

    def _parted(self, density: Density, a: End, b: End, depth: float) -> bool:
        step = b.theta - a.theta
        step -= 2 * np.pi * np.round(step / (2 * np.pi)) * self.job.model.parameters.is_angle
        step[self._bimodal] = 0  # their modes are left to the chains
        first, *between, last = (State.at(density, a.theta + x * step).logp for x in _ALONG)
        return min(between) < min(first, last) - depth

    def _is_lost(self, rung: _Rung, end: End, best: End) -> bool:
        """Say whether the rows' preference for the best end is beyond luck: five standard errors."""
        changes = self._row_changes(rung, best, end)
        unseen = 1 - rung.size / max(self.job.model.n_rows, 1)
        variance = unseen * sum(len(x) * x.var() for x in changes)
        return not best.value - end.value < _LOST / 2 + cost.UNUSUAL * variance**0.5

    def _row_changes(self, rung: _Rung, a: End, b: End) -> list[np.ndarray]:
        old, new = self._climber.phi(a.theta), self._climber.phi(b.theta)
        return [
            rows.counts
            * (term.log_likelihood(rows.batch, new) - term.log_likelihood(rows.batch, old))
            for term, rows in zip(self.job.model.terms, rung.rows)
        ]

    def _is_relabelled(self, rung: _Rung, a: End, b: End) -> bool:
        """Say whether two ends differ by swapped values, which prior and rows cannot tell apart."""
        apart = abs(a.theta - b.theta)
        changed = np.argsort(-apart)[:FEW_ENTRIES]
        is_swapped = (
            abs(a.theta[changed, None] - b.theta[changed]) < _SWAPPED * apart[changed, None]
        )
        return (
            abs(a.value - b.value) < NO_GAIN
            and is_swapped[apart[changed] > _SWAPPED * apart.max()].any(axis=1).sum() > 1
            and sum(x @ x for x in self._row_changes(rung, a, b)) < 1  # as within one posterior sd
        )

    def _weighed(self, ends: Sequence[End], known: Sequence[Mode] = ()) -> list[Mode]:
        """Follow the ends to all rows, and keep the modes whose masses there are comparable."""
        climber, alone = self._climber, len(ends) + len(known) == 1
        if alone:  # a way for many groups does best from the initial point, if that will do
            near = None if self._is_plain and self.job.why_rows_are_few() else ends[0].theta
            return [Mode(climber, near, self._bimodal, self._saw_others)]
        require(len(ends) * 2 * self.job.likelihood.expansion_cost)  # Newton's method needs two
        modes = [*known, *(Mode(climber, end.theta, self._bimodal) for end in ends)]
        masses = np.nan_to_num(list(map(self._log_mass, modes)), nan=-np.inf)
        # With scales held, each effect adds doubt.
        margin = _UNSEEN + climber.is_scale.any() * self.job.n_effects / 2
        kept: list[Mode] = []
        for k in np.argsort(-masses, kind="stable"):
            if not kept or (masses[k] > masses.max() - margin and self._is_new(modes[k], kept)):
                kept.append(modes[k])
        for mode in kept:
            mode.was_chosen, mode.has_others = True, len(kept) > 1
        self.has_more |= len(kept) > MOST_MODES
        return kept[:MOST_MODES]

    def log_masses(self) -> np.ndarray:
        """Return the modes' masses by Laplace's approximation, up to a constant."""
        return np.array(list(map(self._log_mass, self.modes)) if self.modes[1:] else [0.0])

    def _is_new(self, mode: Mode, others: list[Mode]) -> bool:
        """Say whether a mode differs from the others, going by its own expansion of all rows."""
        density, peak = self._expanded(mode), mode.peak
        own = End(peak.theta, State.at(density, peak.theta).logp, True)
        for other in others:
            end = End(other.peak.theta, State.at(density, other.peak.theta).logp, True)
            if end.value > own.value - _LOST and not self._parted(density, own, end, 1.0):
                return False
        return True

    def _expanded(self, mode: Mode) -> Density:
        return self.job.model.base.density(mode.peak.expansion.polynomial(mode.peak.anchor))

    def _log_mass(self, mode: Mode) -> float:
        """Return Laplace's approximation, up to a constant; or the height, where that is dear."""
        density, peak, climber = self._expanded(mode), mode.peak, self._climber
        height = peak.expansion.value + State.at(density, peak.theta).logp
        if not 0 < len(places := np.flatnonzero(climber.is_free)) <= 2 * FEW_ENTRIES:
            return height
        # An expansion may rise without end, so nothing here may climb on it.
        fit = laplace(objective_of(density), peak.theta, places, climber.is_scale, may_climb=False)
        return height + fit.log_volume

    def _same_coefficients(self) -> list[End]:
        """Look for other θ that give the best mode's φ. On few rows, they may have been one mode."""
        if self.job.d > FEW_ENTRIES or self._climber.discrete or self.job.why_rows_are_few():
            return []
        climber, peak = self._climber, self.modes[0].peak
        density, hessian = self._expanded(self.modes[0]), peak.expansion.hessian
        mirrored = 2 * climber.initial - peak.theta
        ends = [
            climber.climb(density, climber.start(x), _ROUGH) for x in (mirrored, *self._draws[:2])
        ]
        own = End(peak.theta, State.at(density, peak.theta).logp, True)
        steps = ((end, climber.phi(end.theta) - climber.phi(peak.theta)) for end in ends)
        near = [
            end
            for end, h in steps
            if abs(h @ (hessian @ h)) < _LOST and end.value > own.value - _LOST
        ]
        return [end for end in near if end.converged and self._parted(density, own, end, 1.0)]

    def add(self, ends: Sequence[End]) -> bool:
        """Weigh further ends against the modes, and say whether those have changed."""
        before = self.modes
        if ends:
            self.modes = self._weighed(ends, before)
        return any(all(mode is not old for old in before) for mode in self.modes)

    def arrivals(self, seeds: Sequence[int]) -> list[End]:
        """Climb from each chain's own draw of the prior. Return the ends that may be new modes."""
        if not self._rungs or self.modes[0].near is None:
            return []
        climber, (first, last) = self._climber, (self._rungs[0], self._rungs[-1])
        ends = [
            self._climb(first, first.climber.start(climber.prior_draws(1, seed)[0]))
            for seed in seeds
        ]
        known = [self._climb(last, mode.peak.theta) for mode in self.modes]
        ends = [self._climb(last, end.theta) for end in self._distinct(first.density, ends)]
        hopeful = [end for end in ends if end.converged and not self._is_lost(last, end, known[0])]
        return [
            end
            for end in hopeful
            if all(
                self._parted(last.density, end, x, 1.0) and not self._is_relabelled(last, end, x)
                for x in known
            )
        ]
