"""Find rows that a proxy cannot stand for, where no single row's bound gives them away."""

from functools import partial

import numpy as np

from pymc_tall.formula.program import run
from pymc_tall.kernels.predictors import along, predictors
from pymc_tall.model.terms.term import Term
from pymc_tall.proxy.bounds import point_factors
from pymc_tall.proxy.likelihood import Likelihood
from pymc_tall.proxy.survey import PROBE_SDS, Survey
from pymc_tall.rows.source import Chunk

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
    likelihood.count_pass()
    limit = max(_GROSS_RESIDUAL, _BLAME * np.nan_to_num(error, posinf=0)) / likelihood.weight
    visits = ((t, partial(_gross, t, anchor, phis, limit)) for t in likelihood.terms)
    return [np.concatenate(term.rows.sum(visit)) for term, visit in visits]


def _gross(term: Term, anchor: np.ndarray, phis: np.ndarray, limit: float, chunk: Chunk) -> list:
    batch, (eta, *shifts) = term.predict(chunk, np.array([anchor, *(phis - anchor)]))
    residuals = [
        run(term.formula.residual(2), batch.columns, np.vstack([eta, h]))[0] for h in shifts
    ]
    return [chunk.positions[0] + np.flatnonzero(~(np.array(residuals) > -limit).all(axis=0))]


def light_tailed(
    likelihood: Likelihood, found: Survey, phis: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Mark the coefficients along which the proxy falls far faster than the truth.

    Among many rows with few events, each residual is tiny and their sum is not. Proposals would
    miss the tail, and R-hat would not tell. ``phis`` are draws from the proxy posterior.
    """
    region, h = found.region, phis - phis.mean(axis=0)
    gains = np.zeros((2, len(region.anchor)))  # 4 sds up, and down
    at_probe = point_factors(np.array(PROBE_SDS), found.degree)
    for term, rows in zip(likelihood.terms, found.weighted or []):
        suspects = np.flatnonzero(rows.totals * at_probe > _HEAVIER_TAIL)
        strata = suspects.repeat(np.where(suspects == 0, _DENSE_ROWS, _GROUP_ROWS))
        if not len(strata):
            continue
        chunk, weights = rows.draw(strata, rng)
        batch, own = term.batch(chunk), weights.strata == strata
        eta = predictors(term.design, batch, region.anchor)

        def residuals(shift: np.ndarray) -> np.ndarray:
            arguments = (np.vstack([eta, sign * PROBE_SDS * shift]) for sign in (1, -1))  # noqa: B023
            values = [run(term.formula.residual(2), batch.columns, a)[0] for a in arguments]  # noqa: B023
            return likelihood.weight * np.nan_to_num(values, nan=-np.inf)

        dense, shift = strata == 0, np.zeros_like(eta)
        for (j, column), index, mine in zip(term.design.indexed, batch.indices, own):
            shift[j] += mine * batch.columns[column] * region.sd[index]
        chances = (own * weights.values[1:]).sum(axis=0) / rows.totals[strata]
        for gain, values in zip(gains, residuals(shift) / (_GROUP_ROWS * chances)):
            np.add.at(gain, strata[~dense] - 1, values[~dense])
        chances = weights.values[0, dense] / rows.totals[0]
        for k in np.unique(term.design.dense[:, 2]) if dense.any() else ():
            direction = h[:, k] @ h / (len(h) * h[:, k].std())  # the others go along with it
            values = residuals(along(term.design, batch, direction[None])[:, 0])[:, dense] / chances
            error = values.std(axis=1) / _DENSE_ROWS**0.5
            gains[:, k] += values.mean(axis=1) - 2 * error
    return (gains > _HEAVIER_TAIL).any(axis=0)
