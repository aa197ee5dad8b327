"""A chain's access to the rows' residuals: subsamples with their bounds, and full passes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from pymc_tall._jit import dot
from pymc_tall.kernels.accept.acceptance import Bound, Move, Shuffle
from pymc_tall.kernels.density import Density, locate
from pymc_tall.kernels.predictors import cubes
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.model.terms.term import Term
from pymc_tall.proxy.kinds import move_factors
from pymc_tall.proxy.proxy import Proxy, rounding
from pymc_tall.proxy.region import Position
from pymc_tall.rows.source import Chunk

_QUIET_TOTAL = 20.0  # of the bounds; residuals a fifth their size then give noise of variance 1


@dataclass(slots=True)
class Point:
    """A value of θ, with all that is known about it without reading a row."""

    state: State
    phi: np.ndarray
    polynomial: float
    known: float  # base + direct rows + proxy
    position: Position
    inside: bool
    total: float | None = None  # of all residuals, once a pass has found it
    error_bound: float | None = None  # on that total, once cells have given it


@dataclass(slots=True)
class Sample:
    """Rows from any of the terms, in the order in which they were drawn."""

    positions: np.ndarray  # among the rows of all terms, end to end
    bounds: np.ndarray  # empty if the rows were fetched without a bound
    parts: list[tuple[Term, Any, Chunk]]  # for each term: its places in the sample, and its rows


class Residuals:
    """Implements ``kernels.acceptance.Residuals``, and counts what it reads."""

    def __init__(
        self, proxy: Proxy, density: Density, power: float = 1.0, inflate: bool = False
    ) -> None:
        """With ``inflate``, bounds are loosened so that a test whose noise is Σ r²/B stays quiet."""
        self.proxy, self.power, self._inflate = proxy, power, inflate
        self.density = density
        self.n = proxy.n_rows
        self.pass_cost = sum(term.rows.pass_cost for term in proxy.terms)
        self.rows_read = self.full_passes = 0
        self._rounding = 0.0  # of a sum over all rows
        self._terms = proxy.terms
        self._starts = np.cumsum([0] + [term.rows.n for term in self._terms])
        # Then each predictor's own move enters its bound, and not the largest.
        self._by_pairs = not any(term.formula.bounds_by_direction(4) for term in self._terms)
        if proxy.weighted is not None:
            shape = len(proxy.terms), len(proxy.region.limits)
            self._totals = np.reshape([rows.totals for rows in proxy.weighted], shape)
            self._by_stratum = self._totals.sum(axis=0)
            self._heaviest = max((rows.heaviest for rows in proxy.weighted), default=0.0)

    @cached_property
    def shuffle(self) -> Shuffle:
        """The order in which rows are drawn without replacement."""
        return Shuffle(self.n)

    @cached_property
    def _is_direct(self) -> np.ndarray:
        marks = np.zeros(self.n, bool)
        for start, positions in zip(self._starts, self.proxy.direct_positions):
            marks[start + positions] = True
        return marks

    def point(self, state: State) -> Point:
        """Return the point for a state of ``self.density``."""
        phi, polynomial, for_proposals = locate(self.density, state.theta)
        position = self.proxy.region.locate(phi)
        known = state.logp / self.power - for_proposals + polynomial
        inside = position.inside and self.proxy.weighted is not None
        return Point(state, phi, polynomial, known, position, inside)

    def _bound(self, factors: np.ndarray) -> Bound:
        total = dot(self._by_stratum, factors)
        if self._inflate and total > _QUIET_TOTAL:
            total, factors = total**2 / _QUIET_TOTAL, factors * total / _QUIET_TOTAL
        return Bound(total, self._heaviest, factors)

    def point_bound(self, point: Point) -> Bound:
        """Bound each residual at one point of the trust region."""
        return self._bound(self.proxy.kind.point_factors(point.position.radii))

    def error_bound(self, point: Point) -> float:
        """Return the proxy's ``error_bound`` at a point."""
        if point.error_bound is None:
            point.error_bound = self.proxy.error_bound(point.phi)
        return point.error_bound

    def region_bound(self) -> Bound | None:
        """Bound each residual at all points of the trust region."""
        if self.proxy.weighted is None:
            return None
        return self._bound(self.proxy.kind.point_factors(self.proxy.region.limits))

    def move_bound(self, move: Move) -> Bound | None:
        """Bound the change in each residual: from the two ends, or along a short move."""
        if not (move.current.inside and move.proposed.inside):
            return None
        a, b = move.current.position, move.proposed.position  # type: ignore[attr-defined]
        order, watched = self.proxy.kind.order, self.proxy.region.watched
        return self._bound(move_factors(order, self._by_pairs, self._by_stratum, watched, a, b))

    def draw(self, bound: Bound, size: int, rng: np.random.Generator) -> Sample:
        """Draw rows with replacement, in proportion to their bounds."""
        assert self.proxy.weighted is not None
        if size == 0:
            return Sample(np.empty(0, int), np.empty(0), [])
        cumulative = (self._totals * bound.factors).cumsum()
        drawn = cumulative.searchsorted(cumulative[-1] * rng.random(size), side="right")
        terms, strata = np.divmod(drawn, len(bound.factors))
        sample = Sample(np.empty(size, int), np.empty(size), [])
        for t, places in self._places(terms):
            chunk, weights = self.proxy.weighted[t].draw(strata[places], rng)
            self._add(sample, t, places, chunk, weights.bounds(bound.factors))
        return sample

    def take(self, positions: np.ndarray, bound: Bound | None = None) -> Sample:
        """Fetch the rows at ``positions``."""
        sample = Sample(positions.copy(), np.empty(0 if bound is None else len(positions)), [])
        for t, places in self._places(self._starts.searchsorted(positions, side="right") - 1):
            local = positions[places] - self._starts[t]
            if bound is None or self.proxy.weighted is None:
                self._add(sample, t, places, self._terms[t].rows.take(local), None)
            else:
                chunk, weights = self.proxy.weighted[t].take(local)
                self._add(sample, t, places, chunk, weights.bounds(bound.factors))
        return sample

    def _places(self, terms: np.ndarray) -> list[tuple[int, Any]]:
        if len(self._terms) == 1:
            return [(0, slice(None))] if len(terms) else []
        return [(t, terms == t) for t in np.unique(terms)]

    def _add(self, sample: Sample, t: int, places: Any, chunk: Chunk, bounds: Any) -> None:
        sample.positions[places] = chunk.positions + self._starts[t]
        if bounds is not None:
            sample.bounds[places] = bounds
        sample.parts.append((self._terms[t], places, chunk))

    def _evaluate(self, sample: Sample, points: Sequence[Any]) -> np.ndarray:
        """Return each residual, as (points, rows)."""
        proxy, anchor = self.proxy, self.proxy.region.anchor
        self.rows_read += len(sample.positions)
        results = np.empty((len(points), len(sample.positions)))
        phis = np.array([anchor, *(point.phi - anchor for point in points)])
        for term, places, chunk in sample.parts:
            batch, etas = term.predict(chunk, phis)
            moves = zip(etas[1:], points) if proxy.kind.has_cubic else ()
            cubed = [cubes(term.design, batch, shift, point.position.e) for shift, point in moves]
            results[:, places] = proxy.kind.residuals(term.formula, batch.columns, etas, cubed)
        return results if proxy.tempering == 1 else proxy.tempering * results

    def at(self, sample: Sample, *points: Point) -> np.ndarray:
        """Return the residuals at each point, as (points, rows), checked against their bounds."""
        found = zip(self._evaluate(sample, points), points)
        return np.array([self._checked(sample, residuals, [point]) for residuals, point in found])

    def change(self, sample: Sample, move: Move) -> np.ndarray:
        """Return the change in each row's residual, checked against its bound."""
        before, after = self._evaluate(sample, move[:2])
        return self._checked(sample, after - before, move[:2])

    def _checked(self, sample: Sample, residuals: np.ndarray, points: Sequence[Any]) -> np.ndarray:
        bounds = sample.bounds
        if not len(bounds) and self.proxy.n_direct:
            return np.where(self._is_direct[sample.positions], 0, residuals)
        if not len(bounds) or (np.abs(residuals) <= bounds).all():
            return residuals
        residuals = np.where(bounds > 0, residuals, 0)  # direct rows are counted elsewhere
        if not (np.abs(residuals) <= bounds).all():
            allowed, anchor = bounds.copy(), self.proxy.region.anchor
            for (term, places, chunk), point in product(sample.parts, points):
                allowed[places] += self.proxy.tempering * rounding(term, anchor, point.phi, chunk)
            if not (fine := np.abs(residuals) <= allowed).all():
                k = int(fine.argmin())
                t = self._starts.searchsorted(sample.positions[k], side="right") - 1
                row = f"Row {sample.positions[k] - self._starts[t]} of {self._terms[t].name!r}"
                raise violation(f"{row} has a remainder of {residuals[k]:.3g}", bounds[k])
        return residuals.clip(-bounds, bounds)

    def totals(self, *points: Point) -> list[float]:
        """Return the sum of all residuals at each point, checked against its bound.

        It costs a full pass, once a point.
        """
        proxy, new = self.proxy, [point for point in points if point.total is None]
        if new:
            self.rows_read += self.n
            self.full_passes += 1
            phis = [point.phi for point in new]
            sums = proxy.tempering * sum((t.totals(phis) for t in self._terms), np.zeros(len(new)))
            for point, total in zip(new, sums):
                total -= proxy.direct_total(point.phi) + proxy.expansion.value + point.polynomial
                point.total = float(total) if np.isfinite(total) else -np.inf
                if proxy.cells:
                    self.check_total(point.phi, point.total, self.error_bound(point))
                elif point.inside and math.isfinite(point.known):
                    self.check_total(point.phi, point.total, self.point_bound(point).total)
        return [point.total for point in points]  # type: ignore[misc]

    def check_total(self, phi: np.ndarray, total: float, bound: float) -> None:
        """Raise if a pass has found a sum of residuals that the bounds rule out."""
        if abs(total) > bound + self._rounding:  # it takes a pass, so keep it while it will do
            self._rounding = 2 * self.proxy.rounding(phi)
            if abs(total) > bound + self._rounding:
                raise violation(f"The remainders add up to {total:.3g}", bound)


def violation(finding: str, bound: float) -> RuntimeError:
    """Return the error for a bound that does not hold."""
    return RuntimeError(
        f"{finding}, beyond its bound of {bound:.3g}, so the draws cannot be trusted. If the data "
        "changed during sampling, sample again. Otherwise use NUTS, and please report this model "
        "as a bug."
    )
