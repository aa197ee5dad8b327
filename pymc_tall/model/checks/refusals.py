"""Reasons to refuse a model, or to warn about it, that need no arithmetic on its rows."""

from collections.abc import Collection, Mapping, Sequence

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


def is_imputed(var: Variable) -> bool:
    """Say whether a variable, or its value variable, holds what PyMC imputes."""
    return "_unobserved" in var.name


def check_variables(
    model: pm.Model, allow_discrete: bool = False, latent: Collection[Variable] = ()
) -> None:
    """Refuse a model with nothing to sample, and discrete parameters that are not summed out."""
    if not model.free_RVs:
        raise ValueError("The model has no free variables to sample.")
    discrete = [var.name for var in model.discrete_value_vars if var not in latent]
    if discrete and not allow_discrete:
        raise NotTallError(
            f"The free variables {discrete} are discrete, and this method needs derivatives. "
            f"{_SUM_OUT}, or sample with ConfidenceMH or ExactMH."
        )


def check_discrete_are_row_free(
    model: pm.Model, graph: Graph, n_rows: int, obstacles: Mapping[Variable, str]
) -> None:
    """Refuse discrete values for single rows. The ``obstacles`` say why they are not summed out."""
    for var in (var for var in graph.point if "float" not in var.dtype):
        why = f" It cannot be summed out: {obstacles[var]}." if var in obstacles else ""
        if is_imputed(var) and graph.size(var) > 1:
            name = var.name.removesuffix("_unobserved")
            halves = model[f"{name}_observed"], model[var.name]
            marks = {rv: np.full(Graph({}).shape(rv), k) for k, rv in enumerate(halves)}
            joined = Graph(marks).value(model[name])
            rows = joined.reshape(len(joined), -1).any(axis=1)
            raise BadDataError(
                f"{name!r} is missing (NaN) in {rows.sum():,} rows, first in row {rows.argmax()}, "
                f"so PyMC has imputed a discrete parameter for each.{why} Drop those rows "
                "(DataFrame.dropna) and build the model again."
            )
        if graph.size(var) >= max(_FEW_DISCRETE, n_rows / 2):
            raise NotTallError(
                f"The free variable {var.name!r} is discrete, and has {graph.size(var):,} entries "
                f"for {n_rows:,} rows, so every draw would visit every row.{why} Write the model "
                "without it, as pm.Mixture does, or use PyMC's own steps."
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
