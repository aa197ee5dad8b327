"""Predictive scores by subsampling (Magnusson, Andersen, Jonasson & Vehtari 2020).

If a row's log-likelihood has the posterior mean m and variance v, its leave-one-out score is about
m − v/2, and its score as a new row about m + v/2. Exact values on some rows correct their sum.
"""

from typing import Any

import numpy as np
from scipy.special import logsumexp

from pymc_tall._compat import psis_loo, subsampled_loo
from pymc_tall._progress import spinner, tracked
from pymc_tall.diagnostics import belonging
from pymc_tall.diagnostics.draws import Draws, warn_if_chains_disagree
from pymc_tall.diagnostics.integrated import integrated_likelihoods
from pymc_tall.diagnostics.labels import group_codes, with_labels
from pymc_tall.diagnostics.units import Units
from pymc_tall.kernels.density import quietly
from pymc_tall.model.graph.inputs import row_labels
from pymc_tall.steps import arguments

_MOST_DRAWS = 10_000  # PSIS holds a number for each of them and each row of the subsample
_HELD = 2**23  # log-likelihoods at a time: 64 MB
_CONSTANT = 1e-9  # a smaller range of a row's log-likelihood is rounding
_INFLUENTIAL = 4  # random rows for each influential one: the approximation is poor in few rows


def loo(
    idata: Any,
    model: Any = None,
    *,
    var_name: str | None = None,
    groups: Any = None,
    observations: int = 1000,
    random_seed: int = 0,
    data: Any = None,
    progressbar: bool = True,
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
        The observed variable, if the model has several. Its rows, or blocks, are left out whole.
    groups : array or str, optional
        A label for each row, or the name of a column of them. Whole groups are then left out, and
        each group's own effects are integrated out under their prior.
    observations : int, default 1000
        The random rows that get PSIS. So do a quarter as many of the most influential rows.
    random_seed : int, default 0
        Picks the random rows. Use the same one for all the models that you compare.
    data : dataframe or dict, optional
        The real rows, if the step was given ``data``.
    progressbar : bool, default True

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
    data, groups = with_labels(model, data, groups=groups)
    with spinner("loo", progressbar):
        fit = Draws.of(idata, model, data, _MOST_DRAWS, allow_discrete=True)
        split = belonging.checked_split(fit)
        warn_if_chains_disagree(fit.idata, fit.model)
        units = Units(fit, split, var_name)
    if groups is None:
        return _subsampled(fit, units, observations, random_seed, progressbar, left_out=True)

    codes, labels = group_codes("groups", groups, units.n)
    logs, is_unsure = integrated_likelihoods(fit, split, units, codes, progressbar)
    parts = np.array_split(logs, -(-logs.size // _HELD), axis=1)
    scores, fitted = np.hstack([(-_log_mean(-x.astype(float)), _log_mean(x)) for x in parts])
    # Plain importance sampling serves all but the groups whose weights vary most.
    most = np.argsort(scores - fitted)[:observations]
    pareto_k = np.full(len(labels), np.nan)
    scores[most], pareto_k[most] = _psis(
        logs[:, most].astype(float), fit.flat[fit.spaced(len(logs))][None]
    )
    pareto_k[is_unsure] = np.inf
    return subsampled_loo(
        pointwise=scores,
        surrogate=scores,
        p=(fitted - scores).sum(),
        subsampling_se=0.0,
        sampled=np.arange(len(labels)),
        pareto_k=pareto_k,
        labels=labels,
        n_samples=len(logs),
    )


def score(
    idata: Any,
    model: Any = None,
    *,
    var_name: str | None = None,
    observations: int = 20_000,
    random_seed: int = 0,
    data: Any = None,
    progressbar: bool = True,
) -> Any:
    """Return the log predictive density of the rows that the model holds now, such as a test set.

    Each row is scored by itself. Groups that the draws lack get their effects from the prior.

    Parameters
    ----------
    idata : DataTree or InferenceData
        A result of any sampler that holds all the model's free variables.
    model : pymc.Model or bambi.Model, optional
        By default, the model of the enclosing ``with`` block.
    var_name : str, optional
        The observed variable, if the model has several.
    observations : int, default 20000
        The random rows that are scored exactly. The others get a second-order approximation, which
        these correct.
    random_seed : int, default 0
        Picks those rows, and the effects of new groups. Use the same one for all models.
    data : dataframe or dict, optional
        The rows to score, in place of the model's ``pm.Data`` of the same names.
    progressbar : bool, default True

    Returns
    -------
    ELPDData
        As from `loo`, so ``az.compare`` takes it: ``elpd`` with its standard error ``se``, and each
        row's score. ``p`` is 0, since nothing is left out.

    Warns
    -----
    TallWarning
        If the chains disagree, with an R-hat over 1.1.
    """
    observations = arguments.count("observations", observations, least=2)
    with spinner("score", progressbar), quietly():
        fit = Draws.of(idata, model, data, _MOST_DRAWS, True, new_rows=random_seed)
        warn_if_chains_disagree(fit.idata, fit.model)
        units = Units(fit, fit.split(), var_name)
    return _subsampled(fit, units, observations, random_seed, progressbar, left_out=False)


def _subsampled(
    fit: Draws, units: Units, observations: int, seed: int, progressbar: bool, left_out: bool
) -> Any:
    n, m = units.n, min(observations, units.n)
    means, variances = units.moments()
    scores = means + variances * (-0.5 if left_out else 0.5)
    penalties = variances * left_out
    sampled = np.sort(np.random.default_rng(seed).choice(n, m, replace=False))
    is_undefined, count = ~np.isfinite(scores), m // _INFLUENTIAL
    influential = np.argpartition(np.where(is_undefined, -np.inf, -variances), count)[:count]
    influential = np.union1d(influential, np.flatnonzero(is_undefined))
    rows = np.union1d(sampled, influential)

    def exact(some: np.ndarray) -> tuple[np.ndarray, ...]:
        logs = units.log_likelihood(some)
        fitted = _log_mean(logs)
        return fitted, *(_psis(logs, fit.thetas) if left_out else (fitted, np.zeros(len(some))))

    parts = np.array_split(rows, -(-len(rows) * len(fit.flat) // _HELD))
    shown = tracked(parts, "Scoring rows", progressbar and len(parts) > 1)
    fitted, exact_scores, pareto_k = np.hstack(list(map(exact, shown)))

    # The difference estimator. Influential rows count for themselves, and random ones for the rest.
    is_known, is_sampled = np.isin(rows, influential), np.isin(rows, sampled)
    exact_penalties = np.where(fitted == exact_scores, 0, fitted - exact_scores)
    scores[rows[is_known]], penalties[rows[is_known]] = (
        x[is_known] for x in (exact_scores, exact_penalties)
    )
    errors = np.where(is_known, 0, exact_scores - scores[rows])[is_sampled]
    pointwise = scores + errors.mean() * np.isin(np.arange(n), sampled, invert=True)
    pointwise[sampled] += errors
    all_k = np.full(n, np.nan)
    all_k[rows] = pareto_k
    return subsampled_loo(
        pointwise=pointwise,
        surrogate=scores,
        p=penalties.sum() + n * (exact_penalties - penalties[rows])[is_sampled].mean(),
        subsampling_se=n * errors.std() * np.sqrt((1 - m / n) / max(m - 1, 1)),
        sampled=sampled,
        pareto_k=all_k,
        labels=row_labels(fit.model, units.name, n),
        n_samples=len(fit.flat),
    )


def _log_mean(logs: np.ndarray) -> np.ndarray:
    return logsumexp(logs, axis=0).astype(float) - np.log(len(logs))


def _psis(logs: np.ndarray, thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the leave-one-out score and Pareto k for each column of log-likelihoods."""
    # PSIS cannot fit a tail of equal weights. A constant row needs no fit; else a chain was stuck.
    scores, pareto_k = -_log_mean(-logs), np.where(np.ptp(logs, axis=0) > _CONSTANT, np.inf, 0)
    tail = np.sort(logs, axis=0)[: int(min(len(logs) / 5, len(logs) ** 0.5)) + 2]
    if (varies := np.ptp(tail, axis=0) > _CONSTANT).any():
        by_chain = logs[:, varies].reshape(*thetas.shape[:2], -1)
        scores[varies], pareto_k[varies] = psis_loo(thetas, by_chain)
    return scores, pareto_k
