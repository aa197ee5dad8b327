"""Check draws against two identities of the true posterior, with no reference run.

Integration by parts gives E[g] = 0 and E[(θ − mean) gᵀ] = −I for the gradient g of the log
posterior. If draws from a Gaussian posterior of covariance Σ are shifted by b and widened w times,
then −Σ E[g] = b and −E[(θ − mean) gᵀ] = w² I, so the same averages also measure the errors.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import arviz as az
import numpy as np
import pandas as pd
from scipy import stats

from pymc_tall._errors import NotTallError
from pymc_tall.diagnostics import belonging
from pymc_tall.diagnostics.draws import Draws
from pymc_tall.diagnostics.flat import entry_names, logp_and_gradient
from pymc_tall.kernels.density import quietly
from pymc_tall.kernels.propose.metric import DenseMetric, fit_metric
from pymc_tall.model.checks.probes import logps
from pymc_tall.steps import arguments

_FALSE_ALARMS = 0.005  # over all parameters: rare enough that a failure is worth believing
_FEWEST_EFFECTIVE = 50  # with fewer draws than this, standard errors mean little
_COARSEST = 1.0  # a bias of one sd; and in the variance, all the way down to none
_SHORTEST = 8  # draws in a chain: an ESS needs a few in each of its halves
_ESS_PER_DF = 5  # the ESS is an estimate too, so the t has fewer degrees of freedom
_MOST_LINES = 20  # of the printed table, to fit on a screen
_BLIND_SPOTS = """\
The audit cannot see a mode that the draws never visit, the weights of separate modes, or errors
beyond the mean and the spread. It fails correct draws if the density jumps, or ends at a hard edge."""


@dataclass(frozen=True)
class Audit:
    """The result of `audit`. Print it; its wording may change between releases.

    Attributes
    ----------
    passed : bool
        Whether the draws are consistent with the posterior. False, too, if the audit cannot tell.
    table : pandas.DataFrame
        A row for each parameter that is not integrated out, on the unconstrained scale. ``bias``
        is the error of its mean, in posterior sds, and ``width`` is its sd over the true one.
        ``bias_se`` and ``width_se`` are their standard errors, and ``flagged`` says whether it failed.
    """

    passed: bool
    table: pd.DataFrame
    _verdict: str

    def __repr__(self) -> str:
        table = self.table
        if len(table) > _MOST_LINES:
            z = np.maximum(abs(table.bias / table.bias_se), abs((table.width - 1) / table.width_se))
            table = table.loc[z.nlargest(_MOST_LINES).index]
        rest = f"\n... and {len(self.table) - len(table):,} more" * (len(table) < len(self.table))
        return f"{self._verdict}\n\n{table.round(3).to_string()}{rest}\n\n{_BLIND_SPOTS}"


def audit(
    idata: Any,
    model: Any = None,
    *,
    draws: int = 1000,
    data: Any = None,
) -> Audit:
    """Check any sampler's draws against the model's full-data gradient.

    It finds biases that R-hat and ESS cannot, and fails correct draws about 1 time in 200.

    Parameters
    ----------
    idata : DataTree or InferenceData
        A result that holds the model's free variables, but for latent ones.
    model : pymc.Model or bambi.Model, optional
        By default, the model of the enclosing ``with`` block.
    draws : int, default 1000
        The most draws at which to take the gradient. The time grows with draws × rows.
    data : dataframe or dict, optional
        The real rows, if the step was given ``data``.

    Returns
    -------
    Audit
        ``passed``, and a ``table`` of each parameter's bias and width.

    Raises
    ------
    ValueError
        If the result records other rows, or another logp, than the model has.
    """
    fit = Draws.of(idata, model, data, arguments.count("draws", draws, least=2 * _FEWEST_EFFECTIVE))
    thetas = fit.thetas
    if thetas[..., 0].size < _FEWEST_EFFECTIVE or thetas.shape[1] < _SHORTEST:
        raise ValueError(
            f"An audit needs {_FEWEST_EFFECTIVE} draws in all, and {_SHORTEST} in each chain."
        )
    with quietly():
        gradients = _gradients(fit).reshape(thetas.shape)
        if not np.isfinite(gradients).all():
            raise ValueError(
                "The model's gradient is not finite at some draws, so they are not from its "
                "posterior. Check that this is the model, with the data, that was sampled."
            )
        return _judge(thetas, gradients, _labels(fit))


def _gradients(fit: Draws) -> np.ndarray:
    try:
        split = fit.split()
    except NotTallError:  # the model has no split, or PyMC's logp disagrees with it
        if fit.data is not None or fit.latent:
            raise
        split = None
    belonging.check_rows(fit, split)
    if split:
        belonging.check_logp(fit, partial(logps, split))
        return split.gradients(fit.flat)
    logp = logp_and_gradient(fit.model)
    belonging.check_logp(fit, lambda some: [logp(theta)[0] for theta in some])
    return np.array([logp(theta)[1] for theta in fit.flat])


def _labels(fit: Draws) -> list[str]:
    model, labels = fit.model, []
    point = model.initial_point(0)
    for rv, var in (x for x in zip(model.free_RVs, model.value_vars) if x[1] not in fit.latent):
        shape, dims = point[var.name].shape, model.named_vars_to_dims.get(rv.name) or ()
        axes: list[Any] = [range(length) for length in shape]
        for k, dim in enumerate(dims[: len(shape)]):
            if len(model.coords.get(dim) or ()) == shape[k]:
                axes[k] = model.coords[dim]
        labels += entry_names(var.name, axes)
    return labels


def _mixed(metric: DenseMetric, x: np.ndarray, power: int) -> np.ndarray:
    """Multiply the last axis by a power of the metric's symmetric matrix."""
    x = x.copy()
    x[..., metric.block] = x[..., metric.block] @ np.linalg.matrix_power(metric.matrix, power)
    return x


def _terms(thetas: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Return terms whose means are 0 for the true posterior, as (4, chain, draw, parameter).

    They are each parameter's bias and its width² − 1; then both in whitened coordinates, which
    show errors in the correlations.
    """
    d, half = thetas.shape[-1], thetas.shape[1] // 2
    centred, terms = thetas - thetas.mean(axis=(0, 1)), np.empty((4, *thetas.shape))
    halves = np.s_[:, :half], np.s_[:, half:]
    for this, other in zip(halves, halves[::-1]):
        # A whitening fitted to the same draws would fit their noise, and bias the widths.
        flat = thetas[other].reshape(-1, d), gradients[other].reshape(-1, d)
        metric = fit_metric(*flat, DenseMetric.diagonal(np.ones(d)))
        x, g = centred[this] / metric.scale, gradients[this] * metric.scale
        variance = np.ones(d)
        variance[metric.block] = (metric.matrix**2).sum(axis=0)
        newton, white = _mixed(metric, g, 2), _mixed(metric, g, 1)
        terms[:, *this] = [
            -newton / np.sqrt(variance),
            -x * newton / variance - 1,
            white,
            -_mixed(metric, x, -1) * white - 1,
        ]
    return terms


def _judge(thetas: np.ndarray, gradients: np.ndarray, labels: list[str]) -> Audit:
    terms = np.moveaxis(_terms(thetas, gradients), -1, 1)
    n, flat = thetas[..., 0].size, terms.reshape(*terms.shape[:2], -1)
    ess = np.array([[float(az.ess(x, method="mean")) for x in kind] for kind in terms])
    ess = np.nan_to_num(ess, nan=1).clip(1, n)
    mean, sd = flat.mean(axis=-1), flat.std(axis=-1)
    error = sd / np.sqrt(ess)
    # Squares are skewed, which makes a t-statistic's far tail heavy. Hall (1992) takes that out.
    t, skew = mean / sd, ((flat - mean[..., None]) ** 3).mean(axis=-1) / sd**3
    z = np.sqrt(ess) * (t + skew * t**2 / 3 + skew**2 * t**3 / 27 + skew / (6 * ess))
    limit = stats.t.isf(_FALSE_ALARMS / (2 * z.size), ess / _ESS_PER_DF)
    flagged = ~(np.abs(z) < limit).all(axis=0)
    width = np.sqrt((mean[1] + 1).clip(0))
    columns = {"bias": mean[0], "bias_se": error[0], "width": width}
    table = pd.DataFrame(columns | {"width_se": error[1] / (2 * width), "flagged": flagged}, labels)

    missed, passed = (limit * error)[:2], False
    bias, spread = missed.max(axis=1)
    if flagged.any():
        verdict = (
            f"FAILED: {flagged.sum():,} of {len(flagged):,} parameters are off, at {n:,} draws."
        )
    elif ess.min() < _FEWEST_EFFECTIVE:
        verdict = f"FAILED: the {n:,} draws are worth only {ess.min():.0f}, too few to check."
    elif not missed.max() < _COARSEST:
        verdict = (
            f"CANNOT TELL, at {n:,} draws: a bias of {bias:.2f} sd, or an error in an sd of "
            f"{spread / 2:,.0%}, could go unnoticed. The gradient is noisiest for "
            f"{labels[missed.max(axis=0).argmax()]}. Raise draws=, or compare with a run of NUTS."
        )
    else:
        passed = True
        verdict = (
            f"Passed, at {n:,} draws. A bias under about {bias:.2f} sd, or an error in an sd under "
            f"about {spread / 2:.0%}, could go unnoticed."
        )
    return Audit(passed, table, verdict)
