"""Checks that a result was sampled from the model, and the rows, that came with it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pymc_tall._compat import group, recorded_logp
from pymc_tall._errors import warn
from pymc_tall._provenance import LATENT
from pymc_tall.diagnostics.draws import Draws
from pymc_tall.kernels.density import quietly
from pymc_tall.model.checks.probes import logps
from pymc_tall.model.graph import inputs
from pymc_tall.model.graph.stand_ins import by_name
from pymc_tall.model.split import Split

REMEDY = (
    "Pass the model that was sampled, with the rows that it had then: undo any pm.set_data, and "
    "give the same data= as to the step."
)
_BLOCK = 2**16  # rows compared at a time, so that no table is copied
_LOGP_DRAWS = 8  # one difference would do, if chains never stuck
_GRADIENT_DRAWS = 24  # their mean gradient is then good to 0.2 sd
_SPREAD_DRAWS = 500  # for sds that are good to 5%
_SUSPECT, _FOREIGN = 4, 10  # sds. An error of b sds costs the score b² / 2
_HARMLESS = 0.1  # a smaller error in logp hardly changes a posterior
_SINGLE = 1e-7  # relative: a number may have been saved in single precision
_SINGLE_SUM = 1e-4  # computing in single precision can lose this much of each row
_POWERS = 0.7 ** np.arange(60)  # 1 / temperature, down to 1e-9


def checked_split(fit: Draws) -> Split:
    """Return the model's split, after all of these checks."""
    with quietly():
        split = fit.split()
        check_rows(fit, split)
        check_logp(fit, partial(logps, split))
        check_plausible(fit, split)
    return split


def check_rows(fit: Draws, split: Split | None) -> None:
    """Raise if the result records other rows than the model has."""
    stats = group(fit.idata, "sample_stats")
    # Rows are counted in blocks if latent values were integrated out, and else singly.
    is_integrated = LATENT in fit.idata["posterior"].attrs
    counted = (
        split is not None and "total_rows" in stats and is_integrated == bool(split.integrated)
    )
    if split and counted and (total := int(stats["total_rows"].max())) != split.n_rows:
        raise ValueError(f"The draws are from {total:,} rows, not {split.n_rows:,}. {REMEDY}")
    observed, stored = inputs.observed(fit.model), group(fit.idata, "observed_data")
    names = {rv.name for rv in fit.model.observed_RVs}
    missing = set(observed) - set(stored) if fit.data is None else set()  # stand-ins are left out
    if stored and (set(stored) - names or missing):
        raise ValueError(f"The result observed {sorted(stored)}, not {sorted(names)}. {REMEDY}")
    pairs = (observed, stored), (inputs.named_data(fit.model), group(fit.idata, "constant_data"))
    for current, recorded in pairs:
        for name in filter(recorded.__contains__, current):
            now, then = np.atleast_1d(current[name]), np.atleast_1d(recorded[name].values)
            if now.shape == then.shape:
                # With data=, both are stand-ins, and any will do.
                stand_in = fit.data is not None and (
                    current is observed or name in by_name(fit.model, fit.data)
                )
                if not stand_in and (row := _first_difference(now, then)) is not None:
                    raise ValueError(
                        f"Row {row} of {name!r} is not the one in the result. {REMEDY}"
                    )
            elif not counted and fit.data is None:  # else one of them is a stand-in
                raise ValueError(
                    f"{name!r} has the shape {now.shape}, and in the result {then.shape}. {REMEDY}"
                )


def _first_difference(now: np.ndarray, then: np.ndarray) -> int | None:
    for start in range(0, len(now), _BLOCK):
        a, b = now[start : start + _BLOCK], then[start : start + _BLOCK]
        if not np.array_equal(a, b):
            differs = ~np.isclose(a, b, rtol=_SINGLE, atol=0, equal_nan=True)
            if differs.any():
                return start + int(np.argwhere(differs)[0, 0])
    return None


def check_logp(fit: Draws, logps: Callable[[np.ndarray], Any]) -> None:
    """Raise if the sampler recorded a logp that is not the model's, up to a constant."""
    recorded = recorded_logp(fit.idata)
    if recorded is None or fit.latent:  # a sampler records the logp of those too
        return
    at = fit.spaced(_LOGP_DRAWS)
    theirs, ours = recorded[:, fit.kept].ravel()[at], np.asarray(logps(fit.flat[at]))
    dtypes = [recorded.dtype, *(var.dtype for var in fit.model.value_vars)]
    tolerance = _HARMLESS + (_SINGLE_SUM if "float32" in dtypes else _SINGLE) * abs(theirs).max()
    gap = min(np.ptp(ours - theirs), np.ptp(ours + theirs))  # NumPyro records the negative
    if gap > tolerance:
        raise ValueError(
            f"From draw to draw, the result's lp and the model's logp differ by up to {gap:.3g}, so "
            f"the draws are from another model, or have been edited. {REMEDY}"
        )


def check_plausible(fit: Draws, split: Split) -> None:
    """Raise if the draws lie far from the posterior. They may be too wide, or tempered."""
    thetas = fit.flat[fit.spaced(_GRADIENT_DRAWS)]
    if len(thetas) < _GRADIENT_DRAWS // 2:  # too few to have a spread
        return
    centred = fit.flat[fit.spaced(_SPREAD_DRAWS)]
    centred -= centred.mean(axis=0)
    whole, base = split.gradients(thetas), replace(split, terms=[]).gradients(thetas)
    if not np.isfinite(whole).all():
        raise ValueError(f"The model's gradient is not finite at some draws. {REMEDY}")
    distance, deviations = _distance(centred, whole), thetas - thetas.mean(axis=0)
    for power in _POWERS:
        gradients = base + power * (whole - base)
        # For draws at this temperature this mean is -1. They must be about as wide.
        if distance < _SUSPECT or (deviations * gradients).mean() > -0.5:
            break
        distance = min(distance, _distance(centred, gradients))
    message = f"The draws lie about {distance:,.0f} of their sds from this model's posterior."
    if distance > _FOREIGN:
        raise ValueError(f"{message} {REMEDY} If you did, the sampler has failed: see audit.")
    if distance > _SUSPECT:
        warn(f"{message} The score is that of the draws, not of the model. See audit.")


def _distance(centred: np.ndarray, gradients: np.ndarray) -> float:
    """Return how far the draws are from where the mean gradient is 0, in their own sds."""
    # Each parameter, then Newton's direction, which the other half of the gradients chooses.
    along = centred @ gradients[::2].mean(axis=0)
    newton = centred.T @ along / (len(along) * along.std())  # one sd long
    distances = []
    for g in (gradients * centred.std(axis=0), gradients[1::2] @ newton[:, None]):
        # The gradient of right draws has an sd of 1 in these units, and that of wide ones more.
        distances.append(abs(g.mean(axis=0)) / g.std(axis=0).clip(min=1))
    return float(np.nan_to_num(np.concatenate(distances)).max())
