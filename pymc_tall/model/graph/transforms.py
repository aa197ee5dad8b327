"""Between a result's variables and θ."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
from pytensor.graph.replace import clone_replace

from pymc_tall._compat import without_named_dims
from pymc_tall.model.graph.facts import Graph


def unconstrain(model: pm.Model, posterior: Any) -> np.ndarray:
    """Return the draws of any sampler as θ: an array of (chain, draw, parameter)."""
    rvs = model.free_RVs
    if missing := [rv.name for rv in rvs if rv.name not in posterior]:
        raise ValueError(
            f"The posterior lacks the model's free variables {missing}. Pass the model that was "
            "sampled (with Bambi, the bambi.Model), and keep all its free variables in var_names."
        )
    inputs, outputs, draws = [], [], [_aligned(model, rv.name, posterior[rv.name]) for rv in rvs]
    for rv, values in zip(rvs, draws):
        if values.shape[2:] != (shape := Graph({}).shape(without_named_dims([rv])[0])):
            raise ValueError(f"The draws of {rv.name!r} do not have the model's shape, {shape}.")
        transform = model.rvs_to_transforms[rv]
        outputs.append(rv if transform is None else transform.forward(rv, *rv.owner.inputs))
        inputs.append(rv.type())
    outputs = without_named_dims(clone_replace(outputs, dict(zip(rvs, inputs))))
    forward = pytensor.function(inputs, outputs, mode="FAST_COMPILE", on_unused_input="ignore")
    draws = [values.astype(rv.dtype) for rv, values in zip(rvs, draws)]
    shape = draws[0].shape[:2]
    thetas = [
        np.concatenate([np.ravel(x) for x in forward(*(d[i] for d in draws))], dtype=float)
        for i in np.ndindex(shape)
    ]
    return np.reshape(thetas, (*shape, -1))


def _aligned(model: pm.Model, name: str, draws: Any) -> np.ndarray:
    """Return a variable's draws, with its dims and their labels in the model's order."""
    dims = model.named_vars_to_dims.get(name) or ()
    by_name = set(dims) == set(draws.dims) - {"chain", "draw"}
    draws = draws.transpose("chain", "draw", *(dims if by_name else [...]))
    for dim in set(dims) & set(draws.indexes):
        labels, stored = list(model.coords.get(dim) or ()), draws.indexes[dim]
        if len(labels) != len(stored) or list(map(str, labels)) == list(map(str, stored)):
            continue
        if stored.is_unique and (order := stored.get_indexer(pd.Index(labels))).min() >= 0:
            draws = draws.isel({dim: order})
        elif not stored.equals(pd.RangeIndex(len(stored))):  # which stands for no labels
            raise ValueError(
                f"The draws of {name!r} have other labels along {dim!r} than the model. Pass the "
                "model that was sampled, with the coords that it had then."
            )
    return draws.values
