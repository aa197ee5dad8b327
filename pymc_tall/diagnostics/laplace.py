"""The Laplace approximation, as a result that ``compare`` and ``audit`` take."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm

from pymc_tall._provenance import attributes
from pymc_tall.diagnostics.flat import logp_and_gradient
from pymc_tall.kernels.laplace import laplace as newton
from pymc_tall.kernels.optimise import guess_scale, maximise
from pymc_tall.model.bambi_fit import pymc_model
from pymc_tall.model.base import Parameters
from pymc_tall.steps import arguments
from pymc_tall.steps.playback import as_result

_MOST_PARAMETERS = 2000  # a dense Hessian takes two passes for each
_AT_THE_MODE = 0.15  # the Newton step that is left, in sds


def laplace(
    model: pm.Model | None = None,
    *,
    draws: int = 1000,
    chains: int = 4,
    random_seed: Any = None,
) -> Any:
    """Draw from the Gaussian at the posterior's mode, to learn whether MCMC was needed.

    It works on the unconstrained scale, with the Jacobian, by PyMC's own gradient on all rows.

    Parameters
    ----------
    model : pymc.Model or bambi.Model, optional
        By default, the model of the enclosing ``with`` block.
    draws, chains : int, default 1000 and 4
        The shape of the result. The draws are independent.
    random_seed : int or numpy.random.Generator, optional
        For the draws.

    Returns
    -------
    DataTree or InferenceData
        As from ``pm.sample``. Put it beside a fit in `compare`.

    Raises
    ------
    ValueError
        If there is no mode with a Gaussian around it, as in many centred hierarchies. Also for
        discrete variables, and for more than 2,000 parameters.
    """
    model, started = pymc_model(model), time.perf_counter()
    shape = arguments.count("chains", chains), arguments.count("draws", draws)
    if model.discrete_value_vars or not model.value_vars:
        raise ValueError("A Laplace approximation needs free variables that are all continuous.")
    point = model.initial_point(0)
    parameters = Parameters({var.name: point[var.name] for var in model.value_vars})
    if (d := len(parameters.initial)) > _MOST_PARAMETERS:
        raise ValueError(f"The model has {d:,} parameters, and laplace takes {_MOST_PARAMETERS:,}.")
    logp = logp_and_gradient(model)
    with np.errstate(all="ignore"):
        mode, root = _gaussian(logp, parameters.initial)
    thetas = mode + np.random.default_rng(random_seed).standard_normal((*shape, d)) @ root.T
    attrs: dict[str, Any] = attributes("laplace", "none", [], "a Gaussian at the mode")
    attrs["sampling_time"] = time.perf_counter() - started
    return as_result(model, parameters, thetas, [{}] * (chains * draws), attrs)


def _gaussian(logp: Callable, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mode, and a root of the covariance."""
    everything, none = np.arange(len(theta)), np.zeros(len(theta), bool)
    for _ in range(8):  # scales change on the way up; two or three rounds are usual
        scale = guess_scale(logp, theta, np.random.default_rng(0))
        fit = newton(logp, maximise(logp, theta, scale, 200)[0], everything, none)
        theta, root = fit.mode, fit.scale[:, None] * fit.matrix
        if fit.is_peak and np.linalg.norm(logp(theta)[1] @ root) < _AT_THE_MODE:
            return theta, root
    raise ValueError(
        "The search found no mode with a Gaussian around it, so Laplace would not have done. In a "
        "centred hierarchy, the density can grow without end as a scale shrinks."
    )
