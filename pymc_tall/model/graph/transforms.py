"""Between a result's variables and the model's: their order, their new groups, and θ."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace

from pymc_tall._compat import without_named_dims
from pymc_tall.model.graph.facts import Graph


def draws_of(model: pm.Model, posterior: Any, seed: int | None = None) -> list[np.ndarray]:
    """Return the draws of each free variable, as (chain, draw, ...) in the model's own order.

    With a ``seed``, the model may have other groups than the draws. New ones come from the prior.
    """
    if missing := [rv.name for rv in model.free_RVs if rv.name not in posterior]:
        raise ValueError(
            f"The posterior lacks the model's free variables {missing}. Pass the model that was "
            "sampled (with Bambi, the bambi.Model), and keep all its free variables in var_names."
        )
    found: dict[Variable, np.ndarray] = {}
    for rv in model.free_RVs:
        shape = Graph({}).shape(without_named_dims([rv])[0])
        values, places = _aligned(model, rv.name, posterior[rv.name], shape, seed is not None)
        if any(not np.array_equal(at, np.arange(n)) for at, n in zip(places, values.shape[2:])):
            values = values[:, :, *np.ix_(*places)]
        is_new = [at < 0 for at in places]
        if any(map(np.any, is_new)):
            _check_independent(rv, is_new)
            _draw_new(rv, found, values, is_new, [seed or 0, len(found)])
        found[rv] = values.astype(rv.dtype, copy=False)
    return list(found.values())


def _aligned(
    model: pm.Model, name: str, draws: Any, shape: tuple[int, ...], may_differ: bool
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return a variable's draws, and for each axis where the model's entries are in them, or −1."""
    dims = model.named_vars_to_dims.get(name) or ()
    by_name = set(dims) == set(draws.dims) - {"chain", "draw"}
    draws = draws.transpose("chain", "draw", *(dims if by_name else [...]))
    if len(shape) != draws.ndim - 2 or not (may_differ or draws.shape[2:] == shape):
        raise ValueError(f"The draws of {name!r} do not have the model's shape, {shape}.")
    places = []
    for dim, length in zip(draws.dims[2:], shape):
        at = np.where(np.arange(length) < draws.sizes[dim], np.arange(length), -1)
        labels, stored = list(model.coords.get(dim) or ()), draws.indexes.get(dim)
        if dim in dims and stored is not None and len(labels) == length:
            words, stored_words = (pd.Index(map(str, x)) for x in (labels, stored))
            if stored.is_unique and not words.equals(stored_words):
                order = np.maximum(
                    *(x.get_indexer(y) for x, y in [(stored, labels), (stored_words, words)])
                )
                is_unlabelled = stored.equals(pd.RangeIndex(len(stored))) and order.min() < 0
                if order.min() >= 0 or (may_differ and (order.max() >= 0 or not is_unlabelled)):
                    at = order
                elif not is_unlabelled:
                    raise ValueError(
                        f"The draws of {name!r} have other labels along {dim!r} than the model. Pass "
                        "the model that was sampled, with the coords that it had then."
                    )
        places.append(at)
    return draws.values, places


def _check_independent(rv: Variable, is_new: list[np.ndarray]) -> None:
    together = getattr(rv.owner.op, "ndim_supp", rv.ndim)  # the last axes are drawn as one
    if any(map(np.any, is_new[rv.ndim - together :])):
        raise ValueError(
            f"The model has entries of {rv.name!r} that the draws lack, and its prior ties them to the "
            "others, so they cannot be drawn afterwards. Fit the model with those entries in it: they "
            "need no rows."
        )


def _draw_new(
    rv: Variable, parents: dict, values: np.ndarray, is_new: list, seed: list[int]
) -> None:
    """Fill the new entries of each draw from the prior, given that draw's hyperparameters."""
    inputs = [parent.type() for parent in parents]
    outputs = without_named_dims(clone_replace([rv], dict(zip(parents, inputs))))
    own = int(np.random.SeedSequence(seed).generate_state(1)[0])
    draw = pm.pytensorf.compile(inputs, outputs, random_seed=own, on_unused_input="ignore")
    mask = np.zeros(values.shape[2:], bool)
    for axis, marks in enumerate(is_new):
        np.moveaxis(mask, axis, 0)[marks] = True
    for at in np.ndindex(values.shape[:2]):
        values[at][mask] = draw(*(np.asarray(x[at]) for x in parents.values()))[0][mask]


def unconstrain(model: pm.Model, draws: list[np.ndarray]) -> np.ndarray:
    """Return the draws of the free variables as θ: an array of (chain, draw, parameter)."""
    rvs, outputs = model.free_RVs, []
    for rv in rvs:
        transform = model.rvs_to_transforms[rv]
        outputs.append(rv if transform is None else transform.forward(rv, *rv.owner.inputs))
    inputs = [rv.type() for rv in rvs]
    outputs = without_named_dims(clone_replace(outputs, dict(zip(rvs, inputs))))
    forward = pytensor.function(inputs, outputs, mode="FAST_COMPILE", on_unused_input="ignore")
    shape, thetas = draws[0].shape[:2], None
    for at in np.ndindex(shape):
        theta = np.concatenate([np.ravel(x) for x in forward(*(values[at] for values in draws))])
        thetas = np.empty((*shape, len(theta))) if thetas is None else thetas
        thetas[at] = theta
    assert thetas is not None
    return thetas
