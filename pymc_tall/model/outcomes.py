"""What can be asked of an outcome, as functions from its random variable to a graph."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.moments.means import mean
from pymc.distributions.shape_utils import change_dist_size
from pymc.exceptions import UndefinedMomentException
from pytensor.graph.basic import Variable


def uncensored(rv: Any) -> tuple[Variable, dict[str, Variable]]:
    """Return an outcome without the limits that each row has for itself, and those limits.

    Such a limit says when a row was last seen. One that all rows share is part of the outcome.
    """
    if not isinstance(getattr(rv.owner, "op", None), CensoredRV):
        return rv, {}
    inner, *sides = rv.owner.inputs[-3:]
    limits = dict(zip(("lower", "upper"), sides))
    own = {side: limits.pop(side) for side, x in [*limits.items()] if x.ndim == rv.ndim > 0}
    shared = {side: x for side, x in limits.items() if not np.isinf(getattr(x, "data", 0)).all()}
    return pm.Censored.dist(inner, **shared) if shared else inner, own


def expected(rv: Variable, observed: Variable, replicates: int) -> Variable:
    """Return its mean; or where PyMC has no formula for that, the mean of some replicates."""
    try:
        return mean(rv)
    except (NotImplementedError, UndefinedMomentException):
        return change_dist_size(rv, (replicates,), expand=True).mean(axis=0)


def surviving(rv: Any, observed: Variable, times: np.ndarray) -> Variable:
    """Return the probability that it exceeds each time, along a new last axis."""
    try:
        return pt.stack([-pt.expm1(pm.logcdf(rv, t)) for t in times], axis=-1)
    except NotImplementedError:
        raise ValueError(
            "times= needs a distribution with a logcdf. Give the survival probabilities as a "
            "Deterministic, and name that in var_names."
        ) from None


def log_density(rv: Any, observed: Variable) -> Variable:
    """Return that of each observed value. The entries of a multivariate one share it."""
    logp = pm.logp(rv, observed)
    return pt.broadcast_arrays(pt.shape_padright(logp, rv.ndim - logp.ndim), observed)[0]
