"""Reasons to refuse a model, or to warn about it, that need no arithmetic on its rows."""

from collections.abc import Sequence

import numpy as np
import pymc as pm
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, Join
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape

from pymc_tall._compat import GET_ITEM, without_named_dims
from pymc_tall._errors import BadDataError, NotTallError
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.traversal import ancestors, inputs_read
from pymc_tall.model.rules.summands import longest_axis

MOST_PARAMETERS = 1_000_000  # set-up holds about a hundred vectors of them
FEWEST_ROWS = 50  # a shorter term is part of the base: reading it whole costs less than sampling it
MANY_ROWS = 1000  # below this, reading all rows for each gradient is no great loss
TOLERATED = 20  # the base may read 1/20 of the rows: each gradient then still saves most of a pass
_COSTLY_ROWS = 10_000  # a number for each of these rows, and 4,000 draws, takes 0.3 GB
_FEW_DISCRETE = 200  # entries; so few cost little, even if each belongs to a row
_HARMLESS = (
    Elemwise, DimShuffle, Reshape, JoinDims, SplitDims, SpecifyShape, ViewOp, Alloc, Join,
    CheckAndRaise, *GET_ITEM,
)  # fmt: skip
_SUM_OUT = "Sum the discrete values out, as pm.Mixture does"


class PastLimit(NotTallError):
    """A term is past a size limit. Its rows may well be independent."""


def check_variables(model: pm.Model, allow_discrete: bool = False) -> None:
    """Refuse discrete parameters, imputed ones always, and a model with nothing to sample."""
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
    if not allow_discrete and (discrete := [var.name for var in model.discrete_value_vars]):
        raise NotTallError(
            f"The free variables {discrete} are discrete, and this method needs derivatives. "
            f"{_SUM_OUT}, or sample with ConfidenceMH or ExactMH."
        )


def check_discrete_are_row_free(graph: Graph, n_rows: int) -> None:
    """Refuse a discrete variable with about as many entries as there are rows."""
    for var in graph.point:
        if "float" not in var.dtype and graph.size(var) >= max(_FEW_DISCRETE, n_rows / 2):
            raise NotTallError(
                f"The free variable {var.name!r} is discrete, and has {graph.size(var):,} entries "
                f"for {n_rows:,} rows, so every draw would visit every row. {_SUM_OUT}: "
                f"pymc_extras.marginalize(model, [{var.name!r}]) returns such a model."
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


def check_reads_no_rows(
    graph: Graph, roots: Sequence[Variable], n_rows: int, what: str, allowed: int = 0
) -> None:
    """Refuse a row-free quantity that is computed from the parameters and over ``allowed`` rows."""
    limit = max(MANY_ROWS, n_rows // TOLERATED, 2 * graph.n_parameters, allowed + 1)

    def is_long(var: Variable) -> bool:
        return graph.by_parameter(var) and max(graph.shape(var), default=0) >= limit

    if readers := [var for var in ancestors(roots) if any(map(is_long, inputs_read(var)))]:
        raise NotTallError(
            f"In {what}, the operation {culprit(readers)} ties the rows together: it combines "
            "values from many rows that depend on the parameters, so no row can be read alone. "
            "If it centres or scales, apply it to the data instead; otherwise use NUTS."
        )


def culprit(readers: Sequence[Variable]) -> str:
    """Name the last of these operations that does more than move entries, or act on each alone."""
    ops = [var.owner.op for var in readers]
    return str(([op for op in ops if not isinstance(op, _HARMLESS)] or ops)[-1])


def row_deterministics(model: pm.Model, graph: Graph, n_rows: int) -> dict[str, int]:
    """Return the sizes of the Deterministics that read all rows for every draw that is stored."""
    if n_rows < _COSTLY_ROWS or not model.deterministics:
        return {}
    graphs = without_named_dims(model.replace_rvs_by_values(model.deterministics))
    pairs = zip(model.deterministics, graphs)
    return {d.name: graph.size(v) for d, v in pairs if longest_axis(graph, v) >= n_rows // 2}
