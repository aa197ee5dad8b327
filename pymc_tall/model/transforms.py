"""Between a result's variables and θ."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor

from pymc_tall.model.graph import Graph


def unconstrain(model: pm.Model, posterior: Any) -> np.ndarray:
    """Return the draws of any sampler as θ: an array of (chain, draw, parameter)."""
    rvs = model.free_RVs
    if missing := [rv.name for rv in rvs if rv.name not in posterior]:
        raise ValueError(
            f"The posterior lacks the model's free variables {missing}. Pass the model that was "
            "sampled, and keep all its free variables in var_names."
        )
    outputs = []
    for rv in rvs:
        if posterior[rv.name].shape[2:] != (shape := Graph({}).shape(rv)):
            raise ValueError(f"The draws of {rv.name!r} do not have the model's shape, {shape}.")
        transform = model.rvs_to_transforms[rv]
        outputs.append(rv if transform is None else transform.forward(rv, *rv.owner.inputs))
    forward = pytensor.function(rvs, outputs, mode="FAST_COMPILE", on_unused_input="ignore")
    draws = [
        posterior[rv.name].transpose("chain", "draw", ...).values.astype(rv.dtype) for rv in rvs
    ]
    shape = draws[0].shape[:2]
    thetas = [
        np.concatenate([np.ravel(x) for x in forward(*(d[i] for d in draws))], dtype=float)
        for i in np.ndindex(shape)
    ]
    return np.reshape(thetas, (*shape, -1))
