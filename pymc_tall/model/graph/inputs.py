"""The data that a model holds now."""

import numpy as np
import pandas as pd
import pymc as pm
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors

from pymc_tall._compat import total_sizes, without_named_dims
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.traversal import is_product

_CENTRED = 1e-4  # centring leaves means of 1e-16 of the old ones, or 1e-7 in single precision


def observed(model: pm.Model) -> dict[str, np.ndarray]:
    """Return each observed variable's rows, unless they are a random batch."""
    graph, found = Graph({}), {}
    for rv in model.observed_RVs:
        (value,) = without_named_dims([model.rvs_to_values[rv]])
        if not graph.is_random(value):
            found[rv.name] = graph.value(value)
    return found


def named_data(model: pm.Model) -> dict[str, np.ndarray]:
    """Return the ``pm.Data`` that logp reads. The rest may change freely, for predictions."""
    read = set(ancestors(model.basic_RVs + model.potentials))
    return {var.name: Graph({}).value(var) for var in model.data_vars if var in read}


def row_factor(model: pm.Model, name: str, n_rows: int | None) -> float:
    """Return the factor that ``total_size=`` puts on each row. ``n_rows`` is that of ``data=``."""
    graph, rv = Graph({}), model[name]
    if rv not in model.observed_RVs or not (totals := total_sizes(rv)):
        return 1.0
    shape = graph.shape(model.rvs_to_values[rv])
    lengths = zip(totals, (n_rows or shape[0], *shape[1:]))
    return float(np.prod([graph.value(total) / n for total, n in lengths if total is not None]))


def row_labels(model: pm.Model, name: str, n_rows: int) -> pd.Index:
    """Return the labels of a variable's rows, named for their dim; or else their numbers."""
    for dim in filter(None, model.named_vars_to_dims.get(name) or ()):
        if Graph({}).value(model.dim_lengths[dim]) == n_rows:
            return pd.Index(model.coords[dim] or range(n_rows), name=dim, tupleize_cols=False)
    return pd.RangeIndex(n_rows, name="row")


def has_centred_design(model: pm.Model) -> bool:
    """Say whether the model multiplies by a constant matrix whose columns all have mean 0."""
    factors = (var.owner.inputs[0] for var in ancestors(model.observed_RVs) if is_product(var))
    matrices = (x.data for x in factors if isinstance(x, Constant) and x.ndim == 2)
    return any((abs(x.mean(0, dtype=float)) <= _CENTRED * abs(x.max(0))).all() for x in matrices)
