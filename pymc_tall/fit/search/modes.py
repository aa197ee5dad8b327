"""Find the modes that have mass. Only a proof of one mode spares the climbs on all rows."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, softmax

from pymc_tall._meter import Meter, OverBudget
from pymc_tall.fit import cost
from pymc_tall.fit.job import Job
from pymc_tall.fit.probing import FEW_ENTRIES, FEW_PROBES, FEWEST_EFFECTS, ROUNDING, with_entry
from pymc_tall.fit.search.identification import check_conditioning, check_proper
from pymc_tall.fit.search.landscape import NO_GAIN, End, Landscape
from pymc_tall.fit.search.marginal import peaks_along, refined
from pymc_tall.fit.search.mode import Climber, Mode, Peak
from pymc_tall.fit.search.nominate import LOST, STARTS, nominees
from pymc_tall.fit.search.scan import bimodal_effects, shoulders
from pymc_tall.fit.search.shares import Shares
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.laplace import laplace

MOST_MODES = 8  # each costs a set-up
# Beyond so many rows, or so many bytes of them, climbs read a sample. Newton's method on all follows.
_MOST_ROWS, _MOST_BYTES = 10**6, 2**28
_A_LOOK, _A_CLIMB = 30, 150  # gradients. Only effects that call for a factorisation need more
_SURE_CLIMBS = 2  # from the best nominees, however far apart they seem
_RETREATS = 0.5, 0.1, 0.0  # shares of the way out from a point at which every row is possible
_BENT_WAYS = 2  # are tried from an end, to the nearest peaks: a ridge runs two ways
_NEGLIGIBLE = 0.01  # of the mass
_SWAPPED = 0.05  # of their distance, by which two values that have changed places may differ


class _Site(NamedTuple):
    """A candidate for a mode, with a landscape that is right near it."""

    mode: Mode
    landscape: Landscape
    end: End
    height: float  # that the landscape's values lack

    def holds(self, other: "_Site") -> bool:
        """Say whether the other lies in this mode."""
        end = End(other.end.x, self.landscape.at(other.end.x)[0])
        return end.value > self.end.value - LOST and self.landscape.are_joined(end, self.end)


class Search:
    """Finds the ``modes`` that may have mass, the heaviest first."""

    def __init__(self, job: Job) -> None:
        job.report("searching for modes")
        self.job, self._climber = job, Climber(job)
        self.relabelled = False  # whether the heaviest mode was also found with its labels swapped
        self.has_more = False  # whether there are more than set-up can serve
        self.is_unfinished = False  # whether its budget ended while climbs still found new ones
        self._ends: list[End] = []  # on all rows, one for each peak
        self._starts = 0
        self._expanded: Peak | None = None  # the peak whose expansion stands in for the rows
        self._meter = Meter(cost.search_budget(job.model) if job.has_floor else math.inf)
        self.modes, self.log_masses = [Mode(self._climber)], np.zeros(1)
        with self._or_else_blind():
            if not self._has_proof():
                self._search()

    @contextmanager
    def _or_else_blind(self) -> Iterator[None]:
        """If the block fails, forget what is known. Each chain then looks for itself, as NUTS's do."""
        try:
            with self._meter.running():
                yield
        except Exception as error:
            self.job.setbacks["the search for modes"] = self.job.excuse(error)
            self.modes, self._ends = [Mode(self._climber, is_searched=False)], []

    def _has_proof(self) -> bool:
        """The rules may need the signs of some columns. The passes that find the peak see them."""
        is_concave = self.job.likelihood.is_concave
        is_likely = self.job.model.base.is_concave and is_concave()
        return is_likely and bool(self.modes[0].peak) and is_concave()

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

    def _search(self) -> None:
        job, climber = self.job, self._climber
        # Effects with modes of their own are left to the chains, and no Gaussian stands for them.
        self._bimodal = bimodal_effects(climber)
        is_effect = climber.structure.is_effect & (job.model.parameters.sizes >= FEWEST_EFFECTS)
        self._effects = np.setdiff1d(np.flatnonzero(is_effect & ~climber.is_scale), self._bimodal)
        self._all = self._of_all_rows()
        self._others = np.setdiff1d(self._all.sharp, self._bimodal)
        self._from_pair(job.rng)
        self._give_up_if_unsettled()
        self._from_nominees()
        cheap = self._meter.spent + cost.MOMENT / 2
        while self._meter.spent < cost.search_budget(job.model) / 2 and (
            self._is_open
            or (self._starts < FEW_PROBES and not len(self._effects))
            or (self._starts < STARTS * len(self._ends) and self._meter.spent < cheap)
        ):
            self._from_pair(job.rng)
        self.is_unfinished = self._is_open
        self._weigh()
        if len(self._ends) < 2:
            del self._all  # and with it, its copy of the rows

    def _of_all_rows(self) -> Landscape:
        """Where passes are too dear for climbs, something stands in, and Newton's method follows."""
        job, climber, n = self.job, self._climber, self.job.model.n_rows
        has_many = max(climber.is_free.sum() - len(self._effects), job.is_dense.sum()) > FEW_ENTRIES
        is_exact = all(term.formula.is_quadratic for term in job.model.terms)
        is_tall = n and not job.why_rows_are_few()
        if is_tall and (is_exact or has_many) and job.likelihood.is_concave():
            # Such rows have one peak, so only the base can make more. Their expansion shows those.
            _, anchor, expansion = self._expanded = self.modes[0].peak
            self._sampling = 1.0  # how much the stand-in inflates a climb's errors
            return self._landscape(job.model.base.density(expansion.polynomial(anchor)))
        size = n * _MOST_BYTES // (1 + sum(term.bytes_in_memory for term in job.model.terms))
        size = n if job.why_rows_are_few() and job.fits_in_memory else min(_MOST_ROWS, size, n)
        self._sampling = n / size if size < n else 0.0
        rows = job.model.base.density(climber.no_proxy, job.likelihood.subsample(size, 1.0))
        return self._landscape(rows, climber.density(job.likelihood.subsample(worth=1.0)))

    def _landscape(self, density: Density, guide: Density | None = None) -> Landscape:
        free = np.flatnonzero(self._climber.is_free)
        return Landscape(self.job, density, free, self._effects, guide)

    @property
    def _hopeful(self) -> list[End]:
        """The ends that may have mass."""
        return self._within(LOST)

    def _within(self, gap: float) -> list[End]:
        """Return the ends so near the top. While the scales are held, each effect adds doubt."""
        doubt = gap + len(self._effects) / 2 + self._sampling * self._luck
        return [end for end in self._ends if end.value > self._ends[0].value - doubt]

    @property
    def _luck(self) -> float:
        """The most by which the peak of some rows may be lower on as many others."""
        return len(self._others) + cost.unusual_change(len(self._others))

    @property
    def _is_open(self) -> bool:
        """The share of starts that alone found their peak is the chance of a new one (Good 1953).

        Bumps of noise far below the best peak are no sign of a rival to it.
        """
        rivals = self._within(cost.unusual_change(len(self._others)))
        lone = sum(bool(end.hits == 1 and end.converged) for end in rivals)
        return len(self._ends) > 1 and lone > self._starts / STARTS / 2

    def _from_pair(self, rng: np.random.Generator) -> None:
        """Climb from where NUTS might start, or else from the prior; and from its mirror image."""
        climber, step = self._climber, rng.uniform(-1, 1, self.job.d)
        if self._starts >= FEW_PROBES and self._starts % FEW_PROBES:
            step = climber.prior_draws(1, int(rng.integers(2**30)))[0] - climber.initial
        for sign in (1, -1):
            theta = climber.start(climber.initial + sign * step, self._effects)
            self._arrive(self._all.point(theta))
            self._starts += 1

    def _from_nominees(self) -> None:
        """Climb on all rows from each that is in no known basin, and not lost beyond luck."""
        climber, rows, places = self._climber, self._all, self._others
        best = self._ends[0].x if self._ends else rows.point(climber.possible)
        pooled = best[: self.job.d].copy()
        for where in climber.structure.variables:
            if where.stop - where.start >= FEWEST_EFFECTS:
                pooled[where] = pooled[where].mean()
        found: list[End] = []
        for end in nominees(climber, pooled, places):
            if end.value > -np.inf and not self._relabels(end, found):
                found.append(end)
        starts = ((with_entry(best, places, end.x[places]), end.hits) for end in found)
        found = sorted((End(x, rows.at(x)[0], hits=k) for x, k in starts), key=lambda e: -e.value)
        luck = LOST + self._luck * self.job.model.n_rows / max(climber.subsample_size, 1)
        for k, end in enumerate(found):
            if k >= _SURE_CLIMBS and end.value < found[0].value - luck:
                break
            if not self._joins(end):
                self._arrive(end.x, end.hits)
                self._give_up_if_unsettled()

    def _arrive(self, x: np.ndarray, hits: int = 1) -> None:
        """Climb on all rows, and note the end."""
        rows, climber, theta = self._all, self._climber, x[: self.job.d]
        nearer = (rows.point(climber.possible + s * (theta - climber.possible)) for s in _RETREATS)
        x = next((y for y in chain([x], nearer) if rows.at(y)[0] > -np.inf), x)
        # A short climb shows whether it leads to a known peak. Only a new one is worth a long one.
        most = max(cost.MOMENT / 4, _A_CLIMB * rows.density.cost)
        short, long = np.clip([cost.MOMENT, cost.PATIENCE / 4], _A_LOOK * rows.density.cost, most)
        tolerance = NO_GAIN / (10 if len(self._effects) else 100)
        end = rows.climb(x, tolerance, short)._replace(hits=hits)
        if end.value == -np.inf or self._joins(end):
            return
        if len(self._ends) == 1 and not (first := self._ends[0]).converged:  # now it has a rival
            self._ends = [rows.climb(first.x, tolerance, long)._replace(hits=first.hits)]
        may_have_mass = bool(self._ends and end.value > self._hopeful[-1].value - LOST)
        if may_have_mass or (self._ends and not end.converged):
            end = rows.climb(end.x, ROUNDING, long)._replace(hits=hits)  # it may have stalled
        if end.value > -np.inf and not self._joins(end, may_have_mass):
            self._ends = sorted([*self._ends, end], key=lambda end: -end.value)

    def _give_up_if_unsettled(self) -> None:
        """Ends that neither settle nor meet cannot be weighed, unless one trails on every row."""
        rivals = self._within(self.job.model.n_rows)
        is_unsettled = len(rivals) > 1 and not any(end.converged for end in rivals[:2])
        if is_unsettled and self._meter.spent > cost.SCANS and self.job.has_floor:
            raise OverBudget

    def _joins(self, end: End, may_bend: bool = False) -> bool:
        """Count ``end`` with a known peak, if it belongs to one."""
        nearest = sorted(self._ends, key=lambda e: np.linalg.norm((e.x - end.x)[self._others]))
        # The effects' sds settle slowly, and tell no modes apart while the scales are held.
        ignored = np.append(self._bimodal, np.arange(self.job.d, len(end.x)))
        for k, known in enumerate(nearest):
            is_joined = k < FEW_PROBES and self._all.are_joined(end, known, ignored)
            if may_bend and k < _BENT_WAYS and abs(end.value - known.value) < LOST:
                is_joined = is_joined or self._all.are_on_one_ridge(end, known)
            if is_joined or self._relabels(end, [known]):
                higher = end if is_joined and end.value > known.value else known
                others = [x for x in self._ends if x is not known]
                joint = higher._replace(hits=end.hits + known.hits)
                self._ends = sorted([*others, joint], key=lambda end: -end.value)
                return True
        return False

    def _relabels(self, end: End, others: list[End]) -> bool:
        """Say whether it differs from another by swapped values, which prior and rows do not see."""
        a, likelihood, latent = end.x[: self.job.d], self.job.likelihood, self.job.model.integrated
        if latent and not latent.has_classes:  # a factor's loadings ±w change sign, not places
            return False
        for b in (x.x[: self.job.d] for x in others if abs(x.value - end.value) < NO_GAIN):
            changed = np.argsort(-(apart := abs(a - b)))[:FEW_ENTRIES]
            is_swapped = abs(a[changed, None] - b[changed]) < _SWAPPED * apart[changed, None]
            changes = (
                np.subtract(*(term.log_likelihood(batch, self._climber.phi(x)) for x in (a, b)))
                for term, batch in zip(likelihood.terms, likelihood.batches)
            )
            moved = is_swapped[apart[changed] > _SWAPPED * apart.max()].any(axis=1).sum()
            if moved > 1 and sum(x @ x for x in changes) < 1:  # as within one posterior sd
                self.relabelled = True
                return True
        return False

    def _site(self, x: np.ndarray, has_arrived: bool = True) -> _Site:
        """Near a peak, the rows' expansion there stands for them, if that is the cheaper."""
        job, rows, height = self.job, self._all, 0.0
        mode = Mode(self._climber, x[: job.d], has_arrived, self._bimodal)
        if self._expanded and self._climber.still_holds(self._expanded, x[: job.d]):
            mode.peak = self._expanded._replace(theta=x[: job.d])
        if not job.why_rows_are_few() or self._sampling:
            theta, anchor, expansion = mode.peak
            rows = self._landscape(job.model.base.density(expansion.polynomial(anchor)))
            x, height = rows.moved(x, theta), expansion.value
            mode.near = theta
        return _Site(mode, rows, End(x, rows.at(x)[0]), height)

    def _weigh(self) -> None:
        """Free the scales, and keep the modes whose masses on all rows are comparable."""
        job, climber, hopeful = self.job, self._climber, self._hopeful[: 2 * MOST_MODES]
        if not hopeful:  # no climb has got anywhere
            self.modes = [Mode(climber, is_searched=not job.has_floor)]
            return
        hopeful = self._ends[:2] if self.is_unfinished and len(hopeful) == 1 else hopeful
        sites = [self._site(end.x, end.converged and not self._sampling) for end in hopeful]
        sites = [x for site in sites for x in self._with_free_scales(site, len(sites) > 1)]
        small = [j for j in self._others if job.model.parameters.sizes[j] <= FEW_ENTRIES]
        sites += [self._site(x.x) for s in sites for x in shoulders(s.landscape, s.end, small)]
        self.modes, self.log_masses = [sites[0].mode], np.zeros(1)
        if len(sites) > 1:
            self._keep_heaviest(sites)
        for mode in self.modes:
            mode.was_chosen = len(sites) > 1 or len(self._ends) > 1
            mode.has_others = len(self.modes) > 1

    def _with_free_scales(self, site: _Site, is_compared: bool) -> list[_Site]:
        """Return the peaks along each group scale. To be compared, they must be placed well."""
        job, climber, rows = self.job, self._climber, site.landscape
        is_small = job.model.parameters.sizes <= FEW_ENTRIES
        scales = np.flatnonzero(climber.is_scale & climber.structure.is_hyper & is_small)
        if not (len(scales) and len(self._effects)) or len(self._bimodal) or climber.discrete:
            return [site]
        draws = climber.draws[:, places := np.union1d(self._others, scales)]
        low, middle, high = np.quantile(draws, ndtr([-0.5, 0, 0.5]), axis=0)
        sds = high - low  # for a normal; and heavy tails do not sway it

        def tension(x: np.ndarray) -> np.ndarray:
            return np.nan_to_num((x[places] - middle) / sds, posinf=0, neginf=0) ** 2 / 2

        best, others = site.end, []
        with Meter().running() as meter:
            for j in scales.tolist():
                is_dear = meter.spent > max(cost.MOMENT, 2 * _A_CLIMB * rows.density.cost)
                if is_dear and tension(best.x).max() < cost.UNUSUAL:
                    break
                best, *more = peaks_along(rows, best, j, lambda x: tension(x).sum())
                others += [refined(rows, end, j) for end in more]
                best = refined(rows, best, j) if others or is_compared else best
        if others or is_compared:
            return [self._site(end.x) for end in (best, *others)]
        site.mode.near = best.x[: job.d]
        return [site._replace(end=best)]

    def _keep_heaviest(self, sites: list[_Site]) -> None:
        """Weigh by Laplace's approximation; or by the heights, among very many parameters."""
        climber, parameters = self._climber, self.job.model.parameters
        is_shared = climber.is_scale & (parameters.sizes <= FEW_ENTRIES)
        places = np.union1d(self._others, np.flatnonzero(is_shared))
        places = places if len(places) <= 2 * FEW_ENTRIES else places[:0]
        fits = [
            # An expansion may rise without end, so nothing here may climb on it.
            laplace(s.landscape.at, s.end.x, places, climber.is_scale, may_climb=False)
            for s in sites * bool(len(places))
        ]
        masses = np.array([site.height + site.end.value for site in sites])
        masses = np.nan_to_num(masses + ([fit.log_volume for fit in fits] or 0), nan=-np.inf)
        least = masses.max() - cost.unusual_change(len(self._effects))
        kept: list[int] = []
        for k in np.argsort(-masses, kind="stable"):
            has_mass = masses[k] >= least or (self.is_unfinished and len(kept) < 2)
            if has_mass and not any(sites[j].holds(sites[k]) for j in kept):
                kept.append(k)
        self.has_more = bool(softmax(masses[kept])[MOST_MODES:].sum() > _NEGLIGIBLE)
        kept = kept[:MOST_MODES]
        self.modes, self.log_masses = [sites[k].mode for k in kept], masses[kept]
        if fits and len(kept) > 1:
            roots = [fits[k].scale[:, None] * fits[k].matrix for k in kept]
            centres = [sites[k].end.x[places] for k in kept]
            weights = np.maximum(masses[kept] - masses.max(), -cost.UNUSUAL)  # they may be far off
            shares = Shares(places, parameters.is_angle, centres, roots, weights)
            for k, mode in enumerate(self.modes):
                mode.log_share = partial(shares.log, k)

    def let_chains_arrive(self, seeds: Sequence[int]) -> bool:
        """Where there are several peaks, climb from each chain's own start. Say if modes changed."""
        if len(self._ends) < 2:
            return False
        before, count, best = self.modes, len(self._hopeful), self._ends[0].value
        self._meter.limit += cost.search_budget(self.job.model)
        with self._or_else_blind():
            for seed in seeds[::2]:
                self._from_pair(np.random.default_rng(seed))
            if len(self._hopeful) > count or self._ends[0].value > best + 1:
                self._weigh()
        return self.modes is not before
