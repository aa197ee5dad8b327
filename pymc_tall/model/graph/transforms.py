"""Between a result's variables and the model's: their order, their new groups, and θ."""

from collections.abc import Collection
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors

from pymc_tall._compat import without_named_dims
from pymc_tall._streams import stream
from pymc_tall.model.graph.facts import Graph


class Novelty(NamedTuple):
    """Allows a model other entries than its draws have. The new ones come from the prior."""

    seed: int
    fitted_rows: set[int]  # the length of each variable that the result has observed
    has_other_rows: bool


def draws_of(
    model: pm.Model, posterior: Any, new: Novelty | None = None, skipped: Collection[Variable] = ()
) -> dict[Variable, np.ndarray]:
    """Return each free variable's draws, as (chain, draw, ...), but for ``skipped`` value variables."""
    rvs = [rv for rv in model.free_RVs if model.rvs_to_values[rv] not in skipped]
    if missing := [rv.name for rv in rvs if rv.name not in posterior]:
        raise ValueError(
            f"The posterior lacks the model's free variables {missing}. Pass the model that was "
            "sampled (with Bambi, the bambi.Model), and keep all its free variables in var_names."
        )
    found: dict[Variable, np.ndarray] = {}
    for rv in rvs:
        shape = Graph({}).shape(without_named_dims([rv])[0])
        values, places = _aligned(model, rv.name, posterior[rv.name], shape, new)
        if any(not np.array_equal(at, np.arange(n)) for at, n in zip(places, values.shape[2:])):
            values = values[:, :, *np.ix_(*places)]
        is_new = [at < 0 for at in places]
        if any(map(np.any, is_new)):
            _check_independent(model, rv, is_new)
            # Two tables get the same draws only for the same new groups.
            dims = zip(model.named_vars_to_dims.get(rv.name) or (), is_new)
            labels = [list(compress(model.coords.get(dim) or (), marks)) for dim, marks in dims]
            _draw_new(rv, found, values, is_new, stream(new.seed if new else 0, rv.name, labels))
        found[rv] = values.astype(rv.dtype, copy=False)
    return found


def _aligned(
    model: pm.Model, name: str, draws: Any, shape: tuple[int, ...], new: Novelty | None
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return a variable's draws, and for each axis where the model's entries are in them, or −1."""
    dims = model.named_vars_to_dims.get(name) or ()
    by_name = set(dims) == set(draws.dims) - {"chain", "draw"}
    draws = draws.transpose("chain", "draw", *(dims if by_name else [...]))
    if len(shape) != draws.ndim - 2 or not (new or draws.shape[2:] == shape):
        raise ValueError(f"The draws of {name!r} do not have the model's shape, {shape}.")
    places = []
    for dim, length in zip(draws.dims[2:], shape):
        at = np.where(np.arange(length) < draws.sizes[dim], np.arange(length), -1)
        labels, stored = list(model.coords.get(dim) or ()), draws.indexes.get(dim)
        is_numbered = stored is None or stored.equals(pd.RangeIndex(len(stored)))
        if dim in dims and stored is not None and stored.is_unique and len(labels) == length:
            words, stored_words = (pd.Index(map(str, x)) for x in (labels, stored))
            order = np.maximum(stored.get_indexer(labels), stored_words.get_indexer(words))
            if not (new or order.min() >= 0 or is_numbered):
                raise ValueError(
                    f"The draws of {name!r} have other labels along {dim!r} than the model. Pass "
                    "the model that was sampled, with the coords that it had then."
                )
            at = order if new or order.min() >= 0 else at
        is_by_position = is_numbered and np.array_equal(at[at >= 0], np.flatnonzero(at >= 0))
        if new and is_by_position and _is_by_row(model, dim, length, draws.sizes[dim], new):
            if length != draws.sizes[dim]:
                at = np.full(length, -1)
            elif new.has_other_rows and at.max() >= 0:
                raise ValueError(
                    f"{name!r} has an entry for each row, and these are other rows than were fitted, "
                    "though as many. Give its dim labels that say which of them are new."
                )
        places.append(at)
    return draws.values, places


def _is_by_row(model: pm.Model, dim: str, length: int, before: int, new: Novelty) -> bool:
    """Say whether an axis runs along the rows, whose numbers are no labels."""
    for rv in model.observed_RVs:
        if (model.named_vars_to_dims.get(rv.name) or [None])[0] == dim:
            return True
        if before in new.fitted_rows and Graph({}).shape(without_named_dims([rv])[0])[:1] == (
            length,
        ):
            return True
    return False


def _check_independent(model: pm.Model, rv: Variable, is_new: list[np.ndarray]) -> None:
    together = getattr(rv.owner.op, "ndim_supp", rv.ndim)  # the last axes are drawn as one
    potentials = sorted(model.potentials, key=lambda x: _longest_array(model, x))
    if not model.observed_RVs:  # then the one of most rows is the likelihood
        potentials = potentials[:-1]
    ties = [f"the Potential {x.name!r}" for x in potentials if rv in ancestors([x], model.free_RVs)]
    if ties := ties + ["its prior"] * any(map(np.any, is_new[rv.ndim - together :])):
        raise ValueError(
            f"The model has entries of {rv.name!r} that the draws lack, and {ties[0]} ties them to the "
            "others, so they cannot be drawn afterwards. Fit the model with those entries in it: they "
            "need no rows."
        )


def _longest_array(model: pm.Model, potential: Variable) -> int:
    inputs = (
        x for x in ancestors([potential], model.free_RVs) if not x.owner and hasattr(x, "ndim")
    )
    return max(map(Graph({}).size, inputs), default=0)


def _draw_new(
    rv: Variable, parents: dict, values: np.ndarray, is_new: list, rng: np.random.Generator
) -> None:
    """Fill the new entries of each draw from the prior, given that draw's hyperparameters."""
    inputs = [parent.type() for parent in parents]
    outputs = without_named_dims(clone_replace([rv], dict(zip(parents, inputs))))
    own = int(rng.integers(2**62))
    draw = pm.pytensorf.compile(inputs, outputs, random_seed=own, on_unused_input="ignore")
    mask = np.zeros(values.shape[2:], bool)
    for axis, marks in enumerate(is_new):
        np.moveaxis(mask, axis, 0)[marks] = True
    for at in np.ndindex(values.shape[:2]):
        values[at][mask] = draw(*(np.asarray(x[at]) for x in parents.values()))[0][mask]


def unconstrain(model: pm.Model, draws: dict[Variable, np.ndarray]) -> np.ndarray:
    """Return the draws of the free variables as θ: an array of (chain, draw, parameter)."""
    rvs, outputs = list(draws), []
    for rv in rvs:
        transform = model.rvs_to_transforms[rv]
        outputs.append(rv if transform is None else transform.forward(rv, *rv.owner.inputs))
    inputs = [rv.type() for rv in rvs]
    outputs = without_named_dims(clone_replace(outputs, dict(zip(rvs, inputs))))
    forward = pytensor.function(inputs, outputs, mode="FAST_COMPILE", on_unused_input="ignore")
    shape, thetas = draws[rvs[0]].shape[:2], None
    for at in np.ndindex(shape):
        theta = np.concatenate([np.ravel(x) for x in forward(*(draws[rv][at] for rv in rvs))])
        thetas = np.empty((*shape, len(theta))) if thetas is None else thetas
        thetas[at] = theta
    assert thetas is not None
    return thetas
