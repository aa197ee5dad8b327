"""The rows' log-likelihood during set-up: its subsample, its sum and its expansion."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from pymc_tall._meter import spend
from pymc_tall.formula.program import run
from pymc_tall.kernels.density import DirectRows
from pymc_tall.kernels.predictors import Batch, predictors
from pymc_tall.model.split import Split
from pymc_tall.model.terms.term import Term
from pymc_tall.proxy.expansion import Expansion, expand
from pymc_tall.proxy.kinds import QUADRATIC
from pymc_tall.rows.source import Chunk

# The few rows: enough to find a mode's basin, and few enough for hundreds of evaluations.
SUBSAMPLE, _ROWS_A_COEFFICIENT, _ROWS_A_TERM = 4000, 40, 200
_LONG = 24  # times the few rows; on shorter tables, a Newton step on all rows is no dearer
_FAIR = 0.4  # the few rows' curvature may be off by this share and still speak for all
_NOISE = 1e-6  # of a row's log-likelihood: over a million rows, such errors may add up to 1
_SMOOTHING = 0.1  # of the distance in η over which one row's log-likelihood changes by 1


class Likelihood:
    """All terms together, times ``tempering``."""

    def __init__(self, split: Split, tempering: float) -> None:
        self.terms, self.tempering, self.size = split.terms, tempering, split.base.n_coefficients
        self._split, self._n = split, split.n_rows
        self._dense = sum(len(term.design.dense) for term in self.terms)
        self._few = max(SUBSAMPLE, _ROWS_A_COEFFICIENT * self._dense)
        self._extremes: list[np.ndarray] = []  # of each formula's columns, once a pass has run

    @cached_property
    def coarse(self) -> "Likelihood":
        """A subsample whose mode is one Newton step from the true one."""
        # Its mode is off by √(n / m) sds in each direction, and a Newton step squares that error.
        wanted = max(min(5 * self._dense * self._n**0.5, self._n / 8), self._few)
        rng, terms = np.random.default_rng(0), []
        for term in self.terms:
            size = min(term.rows.n, max(round(wanted * term.rows.n / self._n), _ROWS_A_TERM))
            terms.append(term.on(np.sort(rng.choice(term.rows.n, size, replace=False))))
        split = replace(self._split, terms=terms)
        return Likelihood(split, min(1.0, self.tempering * self._n / max(split.n_rows, 1)))

    @cached_property
    def batches(self) -> list[Batch]:
        """A few random rows of each term."""
        return self._batches(self._few)

    def _batches(self, count: int) -> list[Batch]:
        batches = []
        for term, coarse in zip(self.terms, self.coarse.terms):
            size = min(term.rows.n, max(round(count * term.rows.n / self._n), _ROWS_A_TERM))
            if size <= coarse.rows.n:
                chunk = coarse.rows.take(np.arange(size) * coarse.rows.n // size)
            else:
                edges = np.arange(size + 1) * term.rows.n // size  # one row from each stretch
                chunk = term.rows.take(np.random.default_rng(size).integers(edges[:-1], edges[1:]))
            batches.append((coarse if size <= coarse.rows.n else term).batch(chunk))
        return batches

    @property
    def expansion_cost(self) -> float:
        """What it costs to expand all rows."""
        return sum(term.rows.n * term.expansion_cost for term in self.terms)

    @property
    def is_long(self) -> bool:
        """Whether Newton steps on the ``coarse`` rows are worth taking first."""
        return self._n >= _LONG * self._few

    def likely_error(self, expansion: Expansion, anchor: np.ndarray, phi: np.ndarray) -> float:
        """Estimate, from the few rows, how far an expansion can be off at φ. Infinite: unknown."""
        error, spread = 0.0, np.zeros(self.size)
        for term, batch in zip(self.terms, self.batches):
            eta, shift = (predictors(term.design, batch, x) for x in (anchor, phi - anchor))
            (residuals,) = QUADRATIC.residuals(term.formula, batch.columns, (eta, shift))
            m, scale = len(residuals), self.tempering * term.rows.n
            error += scale * (abs(residuals.mean()) + 3 * residuals.std() / m**0.5)
            derivatives = run(term.formula.expansion(), batch.columns, eta)
            spread += scale / m * expand(term, batch, derivatives, self.size).spread
        # A rare predictor or a small group may be all but missing from them.
        fair = (np.abs(spread - expansion.spread) <= _FAIR * expansion.spread).all()
        return error if fair else np.inf

    def subsample(self, count: int | None = None, worth: float | None = None) -> list[DirectRows]:
        """Return some random rows of each term, weighted to be ``worth`` that share of all rows.

        By default they stand for themselves alone: scaled up to n, a group that is seen once would
        swamp its prior. But under a high temperature even all rows are worth less than that.
        """
        return [
            term.as_direct(batch, np.full(m, min(1.0, share) if worth is None else worth * share))
            for term, batch in zip(self.terms, self._batches(count) if count else self.batches)
            for m in [batch.columns.shape[1]]
            for share in [self.tempering * term.rows.n / m]
        ]

    def is_concave(self) -> bool:
        """Say whether each row that has been read so far is proved concave in its predictors."""
        pairs = zip(self.terms, self.batches)
        seen = self._extremes or [b.columns[term.formula.columns] for term, b in pairs]
        return all(term.formula.is_concave(x) for term, x in zip(self.terms, seen))

    def totals(self, *phis: np.ndarray) -> np.ndarray:
        """Return the log-likelihood at each φ."""
        spend((1 + len(phis)) * self._n * self._split.row_cost)
        return self.tempering * sum((t.totals(list(phis)) for t in self.terms), np.zeros(len(phis)))

    def is_noise(self, phi: np.ndarray) -> bool:
        """Say whether rounding has swamped the log-likelihood, going by a few rows."""
        for term, batch in zip(self.terms, self.batches):
            m = batch.columns.shape[1]
            some = batch.select(np.arange(0, m, 1 + m // _ROWS_A_TERM))
            shares = term.rounding(some, phi) / (1 + abs(term.log_likelihood(some, phi)))
            if np.nan_to_num(shares).mean() > _NOISE:
                return True
        return False

    def expansion(self, phi: np.ndarray, left_out: list[np.ndarray] | None = None) -> Expansion:
        """Expand all rows to second order, with kinks smoothed so that they have a curvature."""
        spend(self.expansion_cost)
        total = Expansion.zero(self.size)
        left_out = left_out or [np.empty(0, int)] * len(self.terms)
        extremes = []
        for term, batch, rows in zip(self.terms, self.batches, left_out):
            found = term.rows.sum(partial(_expand, term, phi, kink_widths(term, batch, phi), rows))
            total += found.expansion
            extremes.append(np.hstack(found.extremes))
        self._extremes = extremes
        return total * self.tempering


def within(chunk: Chunk, positions: np.ndarray) -> np.ndarray:
    """Return the places in a chunk of a pass of those sorted ``positions`` that it holds."""
    start, stop = chunk.positions[0], chunk.positions[-1] + 1
    return positions[slice(*positions.searchsorted([start, stop]))] - start


@dataclass
class _Expanded:
    """Some chunks' expansion, and for each the least and the greatest of the formula's columns."""

    expansion: Expansion
    extremes: list[np.ndarray]

    def __add__(self, other: "_Expanded") -> "_Expanded":
        return _Expanded(self.expansion + other.expansion, self.extremes + other.extremes)


def _expand(
    term: Term, phi: np.ndarray, widths: np.ndarray | None, left_out: np.ndarray, chunk: Chunk
) -> _Expanded:
    batch = term.batch(chunk)
    eta = predictors(term.design, batch, phi)
    if np.isfinite(phi).all() and not np.isfinite(eta).all():
        raise term.bad_row(chunk, int(np.isfinite(eta).all(axis=0).argmin()))
    derivatives = smooth_derivatives(term, batch, eta, widths)
    derivatives[:, within(chunk, left_out)] = 0
    read = batch.columns[term.formula.columns]
    extremes = np.c_[read.min(axis=1), read.max(axis=1)]
    return _Expanded(expand(term, batch, derivatives, len(phi)), [extremes])


def smooth_derivatives(
    term: Term, batch: Batch, eta: np.ndarray, widths: np.ndarray | None
) -> np.ndarray:
    """Return the outputs of ``Formula.expansion``, with kinks smoothed and no slope infinite."""
    derivatives = run(term.formula.expansion(), batch.columns, eta)
    if widths is not None:
        _smooth(term, batch, eta, widths, derivatives)
    if not np.isfinite(derivatives[1:].sum()):
        derivatives[1:][~np.isfinite(derivatives[1:])] = 0
    return derivatives


def kink_widths(term: Term, batch: Batch, phi: np.ndarray) -> np.ndarray | None:
    """Return how far to smooth each predictor, or None if no row has a kink that near."""
    sides = term.comparisons(batch, phi)
    if np.all(sides == sides[:, :1]):
        return None
    formula, eta = term.formula, predictors(term.design, batch, phi)
    slopes = np.nan_to_num(run(formula.gradient(), batch.columns, eta)[1:], posinf=0, neginf=0)
    widths = _SMOOTHING / np.sqrt((slopes**2).mean(axis=1)).clip(1e-8)
    for step in (*np.diag(widths), *-np.diag(widths)):
        moved = eta + step[:, None]
        flips = (run(formula.comparisons(), batch.columns, moved) != sides).any(axis=0)
        if np.isfinite(run(formula.value(), batch.columns, moved)[0, flips]).any():  # else an edge
            return widths
    return None


def _smooth(
    term: Term, batch: Batch, eta: np.ndarray, widths: np.ndarray, derivatives: np.ndarray
) -> None:
    """Replace second derivatives by differences of the gradient, in rows that stay possible."""
    k = len(eta)
    steps = np.diag(widths)[:, :, None]
    up, down = (
        np.array([run(term.formula.gradient(), batch.columns, eta + sign * s) for s in steps])
        for sign in (1, -1)
    )
    secant = (up - down)[:, 1:] / (2 * widths[:, None, None])
    possible = np.isfinite(up[:, 0] + down[:, 0])
    for row, (i, j) in enumerate(term.formula.pairs, start=1 + k):
        smoothed = (secant[i, j] + secant[j, i]) / 2
        derivatives[row] = np.where(possible[i] & possible[j], smoothed, derivatives[row])
