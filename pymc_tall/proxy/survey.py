"""The pass that fixes the proxy: it bounds each row, picks the direct rows and expands the rest."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pymc_tall._errors import NotTallError
from pymc_tall._meter import spend
from pymc_tall.formula.program import run
from pymc_tall.kernels.predictors import Batch, predictors
from pymc_tall.model.terms.term import Term
from pymc_tall.proxy.bounds import Boxes
from pymc_tall.proxy.expansion import Expansion, expand, expand_cubic
from pymc_tall.proxy.kinds import Kind
from pymc_tall.proxy.landmarks import Landmarks, watching
from pymc_tall.proxy.likelihood import Likelihood, within
from pymc_tall.proxy.proxy import Proxy
from pymc_tall.proxy.region import Region
from pymc_tall.rows.memory import MOST_FETCHED, MemoryRows
from pymc_tall.rows.source import Chunk, Weights

# A row is direct if its residual this many sds from the anchor is larger than this. With fewer direct
# rows the proxy's tails are too light, and chains miss the true tails with a healthy R-hat.
PROBE_SDS, _LARGEST_RESIDUAL = 4.0, 0.01
_PAGE = 1024  # coefficients, which with their gradient fit in the first cache
# A test reads a row about twice its weight in times, each as dear as 4 in a sweep; NUTS makes 8 sweeps.
HEAVIEST_WEIGHT = 1.0
_GROWTHS, _DEARER = (2.0, 1.4), 1.2  # wider regions to try, and how much more their tests may cost
_NEGLIGIBLE_TOTAL = 2.0  # of the weights: tests are then so short that tighter bounds gain nothing
# All tests together read such a row a few dozen times, which costs less than tightening its bound.
_NEGLIGIBLE_WEIGHT = 1e-3
# Landmarks must cut the weights so many times: they raise the radius, and lose ``_at_pair``. They
# reach 3 sds, so they cannot among fewer factors than 3² × 4^(2/3).
_TIGHTER, _FEWEST_FACTORS = 4, 23


@dataclass
class _Part:
    """What some chunks add."""

    expansion: Expansion
    direct: list[Batch]
    direct_positions: list[np.ndarray]
    read: np.ndarray  # for each coefficient: whether a row that is not direct indexes it

    def __add__(self, other: "_Part") -> "_Part":
        return _Part(*(a + b for a, b in zip(vars(self).values(), vars(other).values())))


def _likely_weights(
    likelihood: Likelihood, region: Region, kind: Kind, marks: list[Landmarks] | None = None
) -> tuple[float, int]:
    """From the few rows, estimate the total weight. Also count those of them that have no bound."""
    total, unbounded = 0.0, 0
    for t, (term, batch) in enumerate(zip(likelihood.terms, likelihood.batches)):
        if kind.expands and term.formula.is_quadratic:
            continue
        eta = predictors(term.design, batch, region.anchor)
        thirds = run(kind.expansion(term.formula), batch.columns, eta)[-len(eta) :]
        boxes = Boxes(term, batch, eta, region, marks[t] if marks else None)
        weights = boxes.weights(kind, thirds, np.inf).sum(axis=0)
        total += weights[np.isfinite(weights)].sum() * term.rows.n / len(weights)
        unbounded += int((~np.isfinite(weights)).sum())
    return likelihood.tempering * total, unbounded


def widened(likelihood: Likelihood, region: Region, kind: Kind) -> Region:
    """Widen the region where the subsample shows that to be nearly free. Leaving it costs a pass."""
    if any(term.formula.unbounded_ops for term in likelihood.terms):
        return region
    total, unbounded = _likely_weights(likelihood, region, kind)
    for growth in _GROWTHS:
        wider = replace(region, limits=growth * region.limits)
        new_total, new_unbounded = _likely_weights(likelihood, wider, kind)
        if (
            new_total <= max(_DEARER * total, _NEGLIGIBLE_TOTAL / 10)
            and new_unbounded == unbounded == 0
        ):
            return wider
    return region


def with_landmarks(
    likelihood: Likelihood,
    region: Region,
    kind: Kind,
    tables: np.ndarray,
    phis: np.ndarray,
    escape: float,
    tests: int,
) -> tuple[Region, list[Landmarks] | None]:
    """Add landmarks if they tighten the bounds, and so many ``tests`` would otherwise read a pass."""
    if len(region.loadings) < _FEWEST_FACTORS:
        return region, None
    before, unbounded = _likely_weights(likelihood, region, kind)
    if before * tests < sum(term.rows.n for term in likelihood.terms):
        return region, None
    rows = zip(likelihood.terms, likelihood.batches)
    marks = [Landmarks.among(term.design, batch, region, tables) for term, batch in rows]
    watchful, marks = watching(region, marks, phis, escape)
    after, still_unbounded = _likely_weights(likelihood, watchful, kind, marks)
    is_better = _TIGHTER * after < before and still_unbounded <= unbounded
    return (watchful, marks) if is_better else (region, None)


def survey(
    likelihood: Likelihood,
    region: Region,
    kind: Kind,
    already_direct: list[np.ndarray] | None,
    light: np.ndarray | None = None,
    marks: list[Landmarks] | None = None,
) -> Proxy:
    """Survey all rows, for a proxy of the given kind around the region's anchor.

    Rows that read a coefficient which is marked in ``light`` are direct.
    """
    spend(2 * likelihood.expansion_cost)  # the bounds cost as much again
    terms, size = likelihood.terms, likelihood.size
    bounded = not any(term.formula.unbounded_ops for term in terms)
    read, total, direct, positions, weights = np.zeros(size, bool), Expansion.zero(size), [], [], []
    for t, term in enumerate(terms):
        kept = already_direct[t] if already_direct else np.empty(0, int)
        boxed = partial(Boxes, term, region=region, marks=marks[t] if marks else None)
        visit = partial(
            _survey_chunk,
            term,
            region.anchor,
            boxed,
            kind,
            likelihood.tempering,
            kept,
            light,
            bounded,
        )
        if not isinstance(term.rows, MemoryRows):
            _check_direct_rows_fit(term, likelihood.coarse.terms[t], visit, len(region.limits))
        part, weighted = term.rows.weigh(visit, len(region.limits))
        read, total = read | part.read, total + part.expansion * likelihood.tempering
        batch, counts = merge(part.direct)
        direct.append(term.as_direct(batch, likelihood.tempering * counts))
        positions.append(np.concatenate(part.direct_positions))
        weights.append(weighted)
    if len(region.watched):
        region = replace(region, watched=region.watched * read)
    return Proxy(
        terms,
        likelihood.tempering,
        kind,
        region,
        total,
        direct,
        positions,
        weights if bounded else None,
    )


def _check_direct_rows_fit(term: Term, some: Term, visit: Callable, n_strata: int) -> None:
    """Refuse before a pass would bring too many direct rows into memory. ``some`` is a subsample."""
    if (size := term.bytes_in_memory) > MOST_FETCHED:
        share = sum(map(len, some.rows.weigh(visit, n_strata)[0].direct_positions)) / some.rows.n
        if share * size > MOST_FETCHED:
            raise NotTallError(
                f"No proxy fits about {share:.0%} of the rows of {term.name!r}, as with separation "
                f"or a kink. They would take {share * size / 1e9:.1f} GB of memory, and data= may "
                f"bring in {MOST_FETCHED / 1e9:.1f}. Use fewer rows, or put them in the model."
            )


def _survey_chunk(
    term: Term,
    anchor: np.ndarray,
    boxed: Callable[[Batch, np.ndarray], Boxes],
    kind: Kind,
    tempering: float,
    already_direct: np.ndarray,
    light: np.ndarray | None,
    bounded: bool,
    chunk: Chunk,
) -> tuple[_Part, Weights]:
    batch, size, k = term.batch(chunk), len(anchor), term.design.n_predictors
    eta = predictors(term.design, batch, anchor)
    derivatives = run(kind.expansion(term.formula), batch.columns, eta)
    # A quadratic is its own expansion, so it needs no boxes.
    boxes = None if kind.expands and term.formula.is_quadratic else boxed(batch, eta)
    direct = ~np.isfinite(derivatives).all(axis=0)
    direct[within(chunk, already_direct)] = True
    if light is not None:
        sizes = Batch(np.abs(batch.columns), batch.indices)
        direct |= predictors(term.design, sizes, 1.0 * light).any(axis=0)

    weights = np.zeros((1 + len(batch.indices), len(direct)))
    suspects = np.flatnonzero(~direct)
    if boxes and bounded:
        negligible = max(_NEGLIGIBLE_TOTAL / term.rows.n, _NEGLIGIBLE_WEIGHT) / tempering
        weights = tempering * boxes.weights(kind, derivatives[-k:], negligible)
        row_weights = weights.sum(axis=0)
        direct |= ~(row_weights < (HEAVIEST_WEIGHT if kind.expands else np.inf))
        # One predictor's sd is a small part of the radius that all factors share.
        radii = PROBE_SDS * (boxes.shared_sd / boxes.by_factors.clip(1e-300)).max(axis=0)
        dense, indexed = kind.point_factors(radii), kind.point_factors(PROBE_SDS)
        at_probe = dense * weights[0] + indexed * (row_weights - weights[0])
        suspects = np.flatnonzero(~direct & (at_probe > _LARGEST_RESIDUAL))
    if boxes and kind.expands and len(suspects):
        direct[suspects] = ~(tempering * _probe(boxes, suspects, kind) <= _LARGEST_RESIDUAL)

    rows = np.flatnonzero(direct)
    derivatives[:, rows] = weights[:, rows] = 0
    read = np.zeros(size, bool)
    read[batch.indices[:, ~direct]] = True
    if kind.expands:
        expansion = expand(term, batch, derivatives, size)
        if boxes and kind.has_cubic:
            thirds, moves = derivatives[-k:], boxes.along_factors
            expansion.cubic = expand_cubic(term.design, batch, thirds, moves, size)
    else:
        expansion = replace(Expansion.zero(size), value=derivatives[0].sum())
    part = _Part(expansion, [batch.select(rows)], [chunk.positions[0] + rows], read)
    return part, Weights(weights, 1 + batch.indices)


def _probe(boxes: Boxes, rows: np.ndarray, kind: Kind) -> np.ndarray:
    """Return the largest residual that each row has when one predictor moves by a few sds."""
    columns, eta = boxes.term.for_formula(boxes.batch, rows), boxes.eta[:, rows]
    by_group = boxes.by_group[:, rows]
    group_variance = np.zeros_like(eta) + boxes.by_predictor(by_group**2)
    sd = np.sqrt(boxes.shared_sd[:, rows] ** 2 + group_variance)
    largest = np.zeros(len(rows))
    for direction in np.vstack([np.eye(len(eta)), -np.eye(len(eta))]):
        shift = PROBE_SDS * direction[:, None] * sd
        x = shift * group_variance / sd.clip(1e-150) ** 2  # the groups' likely share of the shift
        cubes = x * x * (3 * shift - 2 * x)
        (residuals,) = kind.residuals(boxes.term.formula, columns, (eta, shift), [cubes])
        largest = np.maximum(largest, np.abs(residuals))
    return largest


def merge(batches: list[Batch]) -> tuple[Batch, np.ndarray]:
    """Join batches, and return each distinct row once, with its count."""
    whole = Batch(*(np.concatenate(arrays, axis=1) for arrays in zip(*batches)))
    # Sorted by pages of its longest table, a pass reads that from end to end. Within a page, a hash
    # puts identical rows side by side, and mixes the groups: sums into one place wait for each other.
    key, rng = np.zeros(whole.columns.shape[1]), np.random.default_rng(0)
    for column in (*whole.columns, *whole.indices):
        key += rng.random() * np.nan_to_num(column, posinf=0, neginf=0)
    key %= 1
    if whole.indices.size:
        key += whole.indices[np.ptp(whole.indices, axis=1).argmax()] // _PAGE
    order = key.argsort()
    is_new = np.arange(len(order)) == 0
    for column in (*whole.columns, *whole.indices):
        ordered = column[order]
        is_new[1:] |= ordered[1:] != ordered[:-1]
    firsts = np.flatnonzero(is_new)
    return whole.select(order[firsts]), np.diff(firsts, append=len(order))
