"""Find rows that a proxy cannot stand for, where no single row's bound gives them away."""

from functools import partial
from typing import Any

import numpy as np

from pymc_tall.kernels.predictors import Batch, along, predictors
from pymc_tall.model.terms.term import Term
from pymc_tall.proxy.kinds import QUADRATIC
from pymc_tall.proxy.likelihood import Likelihood
from pymc_tall.proxy.proxy import Proxy
from pymc_tall.proxy.survey import PROBE_SDS
from pymc_tall.rows.source import Chunk, Weighted

_GROSS_RESIDUAL = 0.5  # one such row decides a Metropolis test
_BLAME = 0.01  # of the error; so about a hundred rows at most
# Of the 8 that a Gaussian loses over 4 sds, the truth may keep this much. A rate that has seen six
# events does, and proposals then reach its 0.1% point a tenth as often as they should.
_HEAVIER_TAIL = 3.0
_DENSE_ROWS, _GROUP_ROWS = 400, 16  # drawn by weight; their residuals are nearly in proportion


def gross_misfits(
    likelihood: Likelihood, anchor: np.ndarray, phis: np.ndarray, error: float
) -> list[np.ndarray]:
    """Return each term's rows whose quadratic at the anchor is far too high at one of ``phis``.

    Where all rows together are off by a large ``error``, only those with a real part in it count.
    """
    limit = max(_GROSS_RESIDUAL, _BLAME * np.nan_to_num(error, posinf=0)) / likelihood.tempering
    visits = ((t, partial(_gross, t, anchor, phis, limit)) for t in likelihood.terms)
    return [np.concatenate(term.rows.sum(visit)) for term, visit in visits]


def _gross(term: Term, anchor: np.ndarray, phis: np.ndarray, limit: float, chunk: Chunk) -> list:
    batch, etas = term.predict(chunk, np.array([anchor, *(phis - anchor)]))
    residuals = QUADRATIC.residuals(term.formula, batch.columns, etas)
    return [chunk.positions[0] + np.flatnonzero(~(residuals > -limit).all(axis=0))]


def light_tailed(
    proxy: Proxy, phis: np.ndarray, rng: np.random.Generator, places: Any = slice(None)
) -> np.ndarray:
    """Mark the coefficients along which the proxy falls far faster than the truth.

    Among many rows with few events, each residual is tiny and their sum is not. Proposals would
    miss the tail, and R-hat would not tell. ``phis`` are a pilot's draws of φ[places].
    """
    gains = np.zeros((2, len(proxy.region.anchor)))  # the sums of the residuals, 4 sds up and down
    at_probe = proxy.kind.point_factors(PROBE_SDS)
    for term, rows in zip(proxy.terms, proxy.weighted or []):
        suspects = np.flatnonzero(rows.totals * at_probe > _HEAVIER_TAIL)
        if 0 in suspects:
            gains += _dense_gains(proxy, term, rows, phis - phis.mean(axis=0), places, rng)
        if suspects.any():
            gains += _group_gains(proxy, term, rows, suspects[suspects > 0], rng)
    return (gains > _HEAVIER_TAIL).any(axis=0)


def _at_probes(proxy: Proxy, term: Term, batch: Batch, shift: np.ndarray) -> np.ndarray:
    eta = predictors(term.design, batch, proxy.region.anchor)
    etas = eta, PROBE_SDS * shift, -PROBE_SDS * shift
    ends = QUADRATIC.residuals(term.formula, batch.columns, etas)
    return proxy.tempering * np.nan_to_num(ends, nan=-np.inf)


def _dense_gains(
    proxy: Proxy, term: Term, rows: Weighted, h: np.ndarray, places: Any, rng: np.random.Generator
) -> np.ndarray:
    chunk, weights = rows.draw(np.zeros(_DENSE_ROWS, int), rng)
    batch, gains = term.batch(chunk), np.zeros((2, len(proxy.region.anchor)))
    direction, numbers = gains[0].copy(), np.arange(gains.shape[1])[places]
    for k in np.unique(term.design.dense[:, 2]):
        draws = h[:, numbers.searchsorted(k)]
        direction[places] = draws @ h / (len(h) * draws.std())  # the others go along with it
        shift = along(term.design, batch, direction[None])[:, 0]
        sums = _at_probes(proxy, term, batch, shift) * rows.totals[0] / weights.values[0]
        gains[:, k] = sums.mean(axis=1) - 2 * sums.std(axis=1) / _DENSE_ROWS**0.5  # at the least
    return gains


def _group_gains(
    proxy: Proxy, term: Term, rows: Weighted, suspects: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    strata = suspects.repeat(_GROUP_ROWS)
    chunk, weights = rows.draw(strata, rng)
    batch, drawn_for = term.batch(chunk), weights.strata == strata
    shift = np.zeros((term.design.n_predictors, len(strata)))
    for (j, column), index, moves in zip(term.design.indexed, batch.indices, drawn_for):
        shift[j] += moves * batch.columns[column] * proxy.region.sd[index]
    chances = (drawn_for * weights.values[1:]).sum(axis=0) / rows.totals[strata]
    sums = _at_probes(proxy, term, batch, shift) / (_GROUP_ROWS * chances)
    return np.array([np.bincount(strata - 1, end, len(proxy.region.anchor)) for end in sums])
