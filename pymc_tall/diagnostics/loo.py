"""Subsampled PSIS-LOO (Magnusson, Andersen, Jonasson & Vehtari 2020), with the proxy as surrogate.

Let a row's predictors have posterior covariance V, and its formula f the gradient g and Hessian H
at their mean. To second order, the row's leave-one-out score is f + tr(HV)/2 − gᵀVg/2, and its
part of the effective parameters is gᵀVg. PSIS on a few rows corrects the sum of these.
"""

from functools import partial
from typing import Any

import numpy as np

from pymc_tall._compat import psis_loo, subsampled_loo
from pymc_tall._errors import warn
from pymc_tall.diagnostics import belonging
from pymc_tall.diagnostics.draws import Draws
from pymc_tall.formula.program import run
from pymc_tall.kernels.predictors import along, predictors
from pymc_tall.model.graph.inputs import row_factor, row_labels
from pymc_tall.model.split import Split
from pymc_tall.model.terms.term import Term
from pymc_tall.rows.source import Chunk
from pymc_tall.steps import arguments

_MOST_DRAWS = 10_000  # PSIS holds a number for each of them and each row of the subsample
_MOST_FACTORS = 100  # each costs every row a product, and PSIS corrects a rough covariance
_CONSTANT = 1e-9  # a smaller range of a row's log-likelihood is rounding
_INFLUENTIAL = 4  # random rows for each influential one: the surrogate is poor in few rows


def loo(
    idata: Any,
    model: Any = None,
    *,
    var_name: str | None = None,
    observations: int = 1000,
    random_seed: int = 0,
    data: Any = None,
) -> Any:
    """Estimate the leave-one-out predictive score from a few passes and a subsample of the rows.

    It needs no ``log_likelihood`` group, and never holds a number for each draw and row.

    Parameters
    ----------
    idata : DataTree or InferenceData
        A result of any sampler that holds all the model's free variables.
    model : pymc.Model or bambi.Model, optional
        By default, the model of the enclosing ``with`` block.
    var_name : str, optional
        The observed variable, if the model has several. Its rows are left out whole.
    observations : int, default 1000
        The random rows that get PSIS. So do a quarter as many of the most influential rows.
    random_seed : int, default 0
        Picks the random rows. Use the same one for all the models that you compare.
    data : dataframe or dict, optional
        The real rows, if the step was given ``data``.

    Returns
    -------
    ELPDData
        As from ``az.loo(pointwise=True)``, so ``az.compare`` takes it. ``subsampling_se`` is the
        standard error that subsampling adds. The pointwise values have the model's dimension and
        labels, if it gives any. ``pareto_k`` is NaN for the rows that did not get PSIS.

    Raises
    ------
    ValueError
        If the draws are not from this model and these rows.

    Warns
    -----
    TallWarning
        If the chains disagree, with an R-hat over 1.1.
    """
    observations = arguments.count("observations", observations, least=2)
    fit = Draws.of(idata, model, data, _MOST_DRAWS, allow_discrete=True)
    split = belonging.checked_split(fit)
    if failure := fit.disagreement():
        warn(f"{failure}. The score is that of the draws, and may be far from the model's.")
    terms = _terms(split, var_name)
    thetas, phis, name, n = fit.thetas, split.coefficients(fit.flat), terms[0].name, terms[0].rows.n
    scale = row_factor(fit.model, name, None if data is None else n)
    # What reads no row, such as n log σ, is shared equally. It is the last of the coefficients here.
    phis = np.column_stack([phis, fit.reader.row_free_part(name, fit.flat) / (n * len(terms))])
    surrogate = partial(_surrogate, scale, phis.mean(axis=0), _factors(phis - phis.mean(axis=0)))
    parts = (np.hstack(term.rows.sum(partial(surrogate, term))) for term in terms)
    scores, penalties = sum(parts, np.zeros((2, n)))

    m = min(observations, n)
    sampled = np.sort(np.random.default_rng(random_seed).choice(n, m, replace=False))
    influence = np.where(np.isfinite(scores), penalties, np.inf)
    influential = np.argpartition(-influence, m // _INFLUENTIAL)[: m // _INFLUENTIAL]
    rows = np.union1d(sampled, influential)
    log_likelihood = np.zeros((len(phis), len(rows)))
    for term in terms:
        batch = term.batch(term.rows.take(rows))
        log_likelihood += (
            np.array([term.log_likelihood(batch, phi) + phi[-1] for phi in phis]) / scale
        )
    # PSIS cannot fit a tail of equal weights. A constant row needs no fit; else a chain was stuck.
    exact_scores = np.log(len(phis)) - np.logaddexp.reduce(-log_likelihood, axis=0)
    pareto_k = np.where(np.ptp(log_likelihood, axis=0) > _CONSTANT, np.inf, 0)
    tail = np.sort(log_likelihood, axis=0)[: int(min(len(phis) / 5, len(phis) ** 0.5)) + 2]
    if (varies := np.ptp(tail, axis=0) > _CONSTANT).any():
        by_chain = log_likelihood[:, varies].reshape(*thetas.shape[:2], -1)
        exact_scores[varies], pareto_k[varies] = psis_loo(thetas, by_chain)
    fitted = np.logaddexp.reduce(log_likelihood, axis=0) - np.log(len(log_likelihood))

    # The difference estimator. Influential rows count for themselves, and random ones for the rest.
    is_known, is_sampled = np.isin(rows, influential), np.isin(rows, sampled)
    scores[rows[is_known]] = exact_scores[is_known]
    penalties[rows[is_known]] = (fitted - exact_scores)[is_known]
    errors = (exact_scores - scores[rows])[is_sampled]
    pointwise = scores + errors.mean() * np.isin(np.arange(n), sampled, invert=True)
    pointwise[sampled] += errors
    all_k = np.full(n, np.nan)
    all_k[rows] = pareto_k
    return subsampled_loo(
        pointwise=pointwise,
        surrogate=scores,
        p=penalties.sum() + n * (fitted - exact_scores - penalties[rows])[is_sampled].mean(),
        subsampling_se=n * errors.std(ddof=1) * np.sqrt((1 - m / n) / m),
        sampled=sampled,
        pareto_k=all_k,
        labels=row_labels(fit.model, name, n),
        n_samples=len(log_likelihood),
    )


def _terms(split: Split, name: str | None) -> list[Term]:
    """Return the terms of one variable. A Potential may add up several sums over its rows."""
    names = list(dict.fromkeys(term.name for term in split.terms))
    matching = [term for term in split.terms if name in (None, term.name)]
    if len({(term.name, term.rows.n) for term in matching}) != 1:
        raise ValueError(
            f"var_name must name one sum over many rows, and this model has {names}. For a "
            "variable of few rows, use az.loo."
        )
    return matching


def _factors(centred: np.ndarray) -> np.ndarray:
    """Return F, of few rows, such that FᵀF is about the covariance of the draws."""
    if centred.shape[1] <= _MOST_FACTORS:
        return np.linalg.qr(centred, mode="r") / np.sqrt(len(centred))
    some = centred[:: -(-len(centred) // _MOST_FACTORS)]
    return some / np.sqrt(len(some))


def _surrogate(
    scale: float, centre: np.ndarray, factors: np.ndarray, term: Term, chunk: Chunk
) -> list:
    """Return each row's approximate score, and its part of the effective parameters."""
    batch, k = term.batch(chunk), term.design.n_predictors
    etas = predictors(term.design, batch, centre)
    f, *rest = run(term.formula.expansion(2), batch.columns, etas) / scale
    moves, curvature = along(term.design, batch, factors), 0.0
    for (i, j), second in zip(term.formula.pairs, rest[k:]):
        curvature = curvature + (2 - (i == j)) * second * np.einsum("fr,fr->r", moves[i], moves[j])
    changes = np.einsum("jr,jfr->fr", rest[:k], moves) + factors[:, -1:] / scale
    penalty = np.einsum("fr,fr->r", changes, changes)
    scores = f + centre[-1] / scale + (curvature - penalty) / 2
    return [np.array([scores, penalty])]  # lists add up by joining
