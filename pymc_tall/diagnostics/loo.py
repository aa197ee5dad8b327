"""Predictive scores by subsampling (Magnusson, Andersen, Jonasson & Vehtari 2020).

If a row's log-likelihood has the posterior mean m and variance v, its leave-one-out score is about
m − v/2, and its score as a new row about m + v/2. Exact values on some rows correct their sum.
"""

from typing import Any

import numpy as np
from scipy.special import logsumexp

from pymc_tall._compat import psis_loo, subsampled_loo
from pymc_tall._progress import spinner, tracked
from pymc_tall._streams import stream
from pymc_tall.diagnostics import belonging
from pymc_tall.diagnostics.draws import Draws, warn_if_chains_disagree
from pymc_tall.diagnostics.integrated import integrated_likelihoods
from pymc_tall.diagnostics.labels import group_codes, with_labels
from pymc_tall.diagnostics.new_rows import NewRows
from pymc_tall.diagnostics.restored import restored
from pymc_tall.diagnostics.units import Units
from pymc_tall.kernels.density import quietly
from pymc_tall.model.graph.inputs import row_labels
from pymc_tall.model.graph.stand_ins import by_name
from pymc_tall.model.graph.transforms import draws_of
from pymc_tall.steps import arguments

_MOST_DRAWS = 10_000  # PSIS holds a number for each of them and each row of the subsample
_HELD = 2**23  # log-likelihoods at a time: 64 MB
_CONSTANT = 1e-9  # a smaller range of a row's log-likelihood is rounding
_CLOSE = 0.05  # an approximate score is good enough within this: 5% of the density
_ROWS_AT_ONCE = 2**15  # their columns then stay in the cache for all draws
_LARGEST_GAIN = 700  # beyond it, exp underflows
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

    It needs no ``log_likelihood`` group, and never holds a number for each draw and row. Where a step
    would integrate latent values out, it does so too.

    Parameters
    ----------
    idata : DataTree or InferenceData
        A result of any sampler that holds the model's free variables, but for latent ones.
    model : pymc.Model or bambi.Model, optional
        By default, the model of the enclosing ``with`` block.
    var_name : str, optional
        The observed variable, if the model has several. Its rows, or blocks, are left out whole.
    groups : array, str or list of str, optional
        A label for each row, or the names of columns of them. Whole groups are then left out, and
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
        units = Units(fit, split, var_name, in_turn=groups is not None)
    if groups is None:
        return _by_rows(fit, units, observations, random_seed, progressbar)

    codes, labels = group_codes("groups", groups, units.n)
    if fit.reader.latents and not fit.reader.latents.lie_within(units.name, codes):
        # Other groups' rows read the same latent values, so those are not a group's own.
        model, kept, posterior = restored(fit.idata, model, _MOST_DRAWS, random_seed)
        fit = Draws(fit.idata, model, data, kept).at(draws_of(model, posterior))
        units = Units(fit, fit.split(), var_name)
    logs, is_unsure = integrated_likelihoods(fit, units.split, units, codes, progressbar)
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
        labels=labels.to_flat_index().rename(labels.name or "group"),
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
        A result of any sampler that holds the model's free variables, but for latent ones.
    model : pymc.Model or bambi.Model, optional
        By default, the model of the enclosing ``with`` block.
    var_name : str, optional
        The observed variable, if the model has several.
    observations : int, default 20000
        The random rows that are scored exactly. The others get a second-order approximation, which
        these check and correct. All rows that are like one on which it fails are scored exactly too.
    random_seed : int, default 0
        Picks those rows, and the effects of new groups. Use the same one for all models.
    data : dataframe or dict, optional
        The rows to score, in place of the model's ``pm.Data`` of the same names. With Bambi, a
        new table.
    progressbar : bool, default True

    Returns
    -------
    ELPDData
        As from `loo`, so ``az.compare`` takes it: ``elpd`` with its standard error ``se``, and each
        row's score. ``p`` is 0, since nothing is left out.

    Raises
    ------
    ValueError
        If the draws are too few to cover what the rows say, as of new groups with little noise.

    Warns
    -----
    TallWarning
        If the chains disagree, with an R-hat over 1.1.
    """
    observations = arguments.count("observations", observations, least=2)
    (data,) = with_labels(model, data)
    with spinner("score", progressbar), quietly():
        rows = NewRows(idata, model, data, _MOST_DRAWS, random_seed, integrate=True)
        columns = {} if rows.data is None else by_name(rows.model, rows.data)
        # A single row would broadcast, so it is scored twice.
        if is_single := bool(columns) and all(np.shape(x)[:1] == (1,) for x in columns.values()):
            rows.data = {name: np.repeat(np.asarray(x), 2, axis=0) for name, x in columns.items()}
        units = Units(fit := rows.draws(), fit.split(), var_name)
    means, variances, bends = units.moments()
    rough, risks = means + variances / 2, np.nan_to_num(variances + bends, nan=np.inf)
    sampled, known = _chosen(rough, risks, observations, random_seed)
    exact, gains = np.full((2, units.n), np.nan)
    some = np.union1d(sampled, known)
    exact[some], gains[some] = _exact_scores(units, some, progressbar)
    if (is_off := abs(exact - rough) > _CLOSE).any():
        known = np.union1d(known, np.flatnonzero(risks >= risks[is_off].min() / 2))
        if len(some := np.setdiff1d(known, some)):
            exact[some], gains[some] = _exact_scores(units, some, progressbar)
    pointwise, error = _corrected(rough, exact, sampled, known)
    # The logarithm of a mean is too low, by about what it has gained from doubling the draws.
    if (bias := np.nansum(gains)) > max(units.n * _CLOSE * 2, units.n**0.5):
        raise ValueError(
            f"The score would be too low by {bias:,.0f} or more, since few of the draws come near "
            f"some rows, above all row {np.nanargmax(gains)}. Sample more draws; or for new groups, "
            "use loo(groups=), which integrates their effects out."
        )
    n = 1 if is_single else units.n
    return subsampled_loo(
        pointwise=pointwise[:n],
        surrogate=rough[:n],
        p=0,
        subsampling_se=error,
        sampled=sampled[:n],
        pareto_k=np.where(np.isnan(exact[:n]), np.nan, 0),
        labels=row_labels(fit.model, units.name, n),
        n_samples=len(fit.flat),
        is_score=True,
    )


def _exact_scores(units: Units, rows: np.ndarray, progressbar: bool) -> np.ndarray:
    """Return each row's score, and by how much that exceeds its score from half of the draws."""
    found, parts = [], np.array_split(rows, -(-len(rows) // _ROWS_AT_ONCE))
    for part in tracked(parts, "Scoring rows", progressbar and len(parts) > 1):
        logs = units.log_likelihoods(part)
        top, sums = np.full(len(part), np.finfo(float).min), np.zeros((2, len(part)))
        for count, values in enumerate(logs, 1):
            higher = np.flatnonzero(values > top)  # soon few
            sums[:, higher] *= np.exp(top[higher] - values[higher])
            top[higher] = values[higher]
            sums[count % 2] += np.exp(values - top)
        with np.errstate(all="ignore"):
            mean = sums.sum(axis=0) / count
            gains = np.log(mean) - np.log(sums * 2 / count).mean(axis=0)
            found.append([top + np.log(mean), np.minimum(gains, _LARGEST_GAIN) * (count > 1)])
    return np.hstack(found)


def _chosen(rough: np.ndarray, risks: np.ndarray, count: int, seed: int) -> tuple:
    """Return random rows; and those whose rough values are least sure, which count for themselves."""
    count, is_undefined = min(count, len(rough)), ~np.isfinite(rough)
    sampled = np.sort(stream(seed, "rows").choice(len(rough), count, replace=False))
    order = np.argpartition(np.where(is_undefined, -np.inf, -risks), count // _INFLUENTIAL)
    return sampled, np.union1d(order[: count // _INFLUENTIAL], np.flatnonzero(is_undefined))


def _corrected(
    rough: np.ndarray, exact: np.ndarray, sampled: np.ndarray, known: np.ndarray
) -> tuple:
    """Return each row's value by the difference estimator, and the standard error of their sum."""
    others = np.setdiff1d(sampled, known)
    errors, n, m = exact[others] - rough[others], len(rough) - len(known), len(others)
    values = rough + (errors.mean() if m else 0)
    values[known], values[others] = exact[known], exact[others]
    return values, n * errors.std() * np.sqrt((1 - m / n) / max(m - 1, 1)) if m else 0.0


def _by_rows(fit: Draws, units: Units, observations: int, seed: int, progressbar: bool) -> Any:
    means, variances, _ = units.moments()
    sampled, known = _chosen(rough := means - variances / 2, variances, observations, seed)
    rows, (fitted, exact, pareto_k) = np.union1d(sampled, known), np.full((3, units.n), np.nan)
    parts = np.array_split(rows, -(-len(rows) * len(fit.flat) // _HELD))
    for part in tracked(parts, "Scoring rows", progressbar and len(parts) > 1):
        logs = np.fromiter(units.log_likelihoods(part), (float, len(part)), len(fit.flat))
        fitted[part], (exact[part], pareto_k[part]) = _log_mean(logs), _psis(logs, fit.thetas)
    pointwise, error = _corrected(rough, exact, sampled, known)
    penalties = np.subtract(fitted, exact, out=np.zeros(units.n), where=fitted != exact)
    return subsampled_loo(
        pointwise=pointwise,
        surrogate=rough,
        p=_corrected(variances, penalties, sampled, known)[0].sum(),
        subsampling_se=error,
        sampled=sampled,
        pareto_k=pareto_k,
        labels=row_labels(fit.model, units.name, units.n),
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
