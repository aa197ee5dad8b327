"""Reasons to refuse a model, or to warn about it, that need no arithmetic on its rows."""

from collections.abc import Sequence

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from pymc_tall._compat import without_named_dims
from pymc_tall._errors import BadDataError, NotTallError, warn
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.traversal import ancestors, inputs_read
from pymc_tall.model.rules.summands import longest_axis

MOST_PARAMETERS = 1_000_000  # set-up holds about a hundred vectors of them
MANY_ROWS = 1000  # below this, reading all rows for each gradient is no great loss
TOLERATED = 20  # the base may read 1/20 of the rows: each gradient then still saves most of a pass
_TYPICAL_DRAWS = 4000  # four chains of pm.sample's default length
_COSTLY_ROWS = 10_000  # a number for each of these rows and those draws takes 0.3 GB


class PastLimit(NotTallError):
    """A term is past a size limit. Its rows may well be independent."""


def check_variables(model: pm.Model) -> None:
    """Refuse discrete parameters, imputed ones too, and a model with nothing to sample."""
    free = {
        rv.name for rv in model.free_RVs if model.rvs_to_values[rv] in model.discrete_value_vars
    }
    for rv in model.observed_RVs:
        name = rv.name.removesuffix("_observed")
        if f"{name}_unobserved" in free:
            graph, imputed = Graph({}), model[f"{name}_unobserved"]
            marks = {rv: np.zeros(graph.shape(rv)), imputed: np.ones(graph.shape(imputed))}
            joined = Graph(marks).value(model[name])
            rows = joined.reshape(len(joined), -1).any(axis=1)
            raise BadDataError(
                f"{name!r} is missing (NaN) in {rows.sum():,} rows, first in row {rows.argmax()}, "
                "so PyMC has imputed a discrete parameter for each. Drop those rows "
                "(DataFrame.dropna) and build the model again, or sum those values out."
            )
    if not model.free_RVs:
        raise ValueError("The model has no free variables to sample.")
    if discrete := [var.name for var in model.discrete_value_vars]:
        raise NotTallError(
            f"The free variables {discrete} are discrete, and the proxy needs derivatives. Sum them "
            "out (pm.Mixture, or pymc_extras.marginalize), or use PyMC's own step methods."
        )


def check_not_random(graph: Graph, name: str, logp: Variable) -> None:
    """Refuse a log-density that is a random estimate."""
    if graph.is_random(logp):
        raise NotTallError(
            f"The log-likelihood of {name!r} is random, as with pm.Minibatch or pm.Simulator. Give "
            "the model the whole data, without Minibatch and total_size: the step picks the rows."
        )


def check_parameter_count(graph: Graph) -> None:
    """Refuse a model whose parameters are too many."""
    if graph.n_parameters > MOST_PARAMETERS:
        largest = max(graph.point, key=graph.size)
        raise NotTallError(
            f"The model has {graph.n_parameters:,} parameters ({graph.size(largest):,} in {largest}), "
            f"and the limit is {MOST_PARAMETERS:,}. Use NUTS."
        )


def check_reads_no_rows(graph: Graph, roots: Sequence[Variable], n_rows: int, what: str) -> None:
    """Refuse a row-free quantity that is computed from the parameters and many rows."""
    limit = max(MANY_ROWS, n_rows // TOLERATED, 2 * graph.n_parameters)

    def is_long(var: Variable) -> bool:
        return max(graph.shape(var), default=0) >= limit

    for var in reversed([v for v in ancestors(roots) if graph.by_parameter(v)]):
        if var.owner and any(is_long(i) and graph.by_parameter(i) for i in inputs_read(var)):
            raise NotTallError(
                f"In {what}, the operation {var.owner.op} ties the rows together: it combines "
                "values from many rows that depend on the parameters, so no row can be read alone. "
                "If it centres or scales, apply it to the data instead; otherwise use NUTS."
            )


def warn_of_row_deterministics(model: pm.Model, graph: Graph, n_rows: int) -> None:
    """Warn of Deterministics that would read all rows for every draw that PyMC stores."""
    if n_rows < _COSTLY_ROWS or not model.deterministics:
        return
    graphs = without_named_dims(model.replace_rvs_by_values(model.deterministics))
    pairs = zip(model.deterministics, graphs)
    tall = {d.name: v for d, v in pairs if longest_axis(graph, v) >= n_rows // 2}
    if tall:
        gigabytes = sum(map(graph.size, tall.values())) * 8 * _TYPICAL_DRAWS / 1e9
        keep = [v.name for v in model.free_RVs + model.deterministics if v.name not in tall]
        warn(
            f"The Deterministics {list(tall)} read all rows for every draw, and take {gigabytes:.1f} "
            f"GB for 4 x 1,000 draws. Pass var_names={keep} to pm.sample, and use "
            "pm.compute_deterministics on a few draws afterwards."
        )
