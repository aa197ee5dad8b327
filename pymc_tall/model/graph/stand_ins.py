"""Put the real rows of ``data=`` in the place of the few that the model holds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable

from pymc_tall._compat import without_named_dims
from pymc_tall._errors import BadDataError, NotTallError, import_dask
from pymc_tall.model.checks.slips import fits, misfit
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.traversal import all_inputs, ancestors, is_elementwise


def _data_variables(model: pm.Model) -> dict[str, Variable]:
    return {v.name: v for v in model.named_vars.values() if isinstance(v, SharedVariable)}


def by_name(model: pm.Model, data: Any) -> Mapping[str, Any]:
    """Return ``data`` as a dict. A dataframe gives each ``pm.Data`` the column of its name."""
    known = list(_data_variables(model))
    if hasattr(data, "columns"):
        data = {name: data[name] for name in known if name in data.columns}
    if not isinstance(data, Mapping) or not data:
        raise ValueError(
            f"data must be a dataframe or a dict, with columns that are named as the model's pm.Data "
            f"variables: {known}."
        )
    return data


class StandIns:
    """The model's ``pm.Data`` variables that ``data`` names, with their real rows."""

    def __init__(self, model: pm.Model, data: Any, logps: Sequence[Variable]) -> None:
        import_dask("data=")
        from pymc_tall.rows.columns import open_columns
        from pymc_tall.rows.frames import check_in_line

        self._model, self._logps = model, logps
        known, data = _data_variables(model), by_name(model, data)
        if unknown := [name for name in data if name not in known]:
            raise BadDataError(
                f"data names {unknown}, but the model's pm.Data variables are {list(known)}. Wrap "
                "each column in pm.Data, the observed one too."
            )
        self._short = {known[name]: known[name].get_value(borrow=True) for name in data}
        for var, rows in self._short.items():
            if not rows.ndim or len(rows) < 2:  # one row would broadcast, and hide a mistake
                raise BadDataError(f"The stand-in {var.name!r} needs at least two rows.")
            if var.type.shape[0] is not None:  # its length is then built into the graph
                raise BadDataError(f"The stand-in {var.name!r} has a fixed shape. Leave that out.")
        for logp in logps:
            check_in_line({v.name: data[v.name] for v in ancestors([logp]) if v in self._short})
        columns = open_columns(data, {name: self._short[known[name]] for name in data})
        self.columns = {known[name]: column for name, column in columns.items()}

    def values(self) -> dict[Variable, Any]:
        """Return the columns, with the lengths of the dims along which their rows run."""
        values: dict[Variable, Any] = dict(self.columns)
        for var, column in self.columns.items():
            dim = (self._model.named_vars_to_dims.get(var.name) or [None])[0]
            if isinstance(length := self._model.dim_lengths.get(dim), SharedVariable):
                values[length] = np.asarray(len(column), length.dtype)
        return values

    def lengthened(self, point: Mapping[Variable, np.ndarray]) -> dict[Variable, np.ndarray]:
        """Return the value variables whose shapes follow the rows, with their real shapes."""
        real, short, found = Graph({}, self.values()), Graph({}), {}
        for var, x in point.items():
            (rv,) = without_named_dims([self._model.values_to_rvs[var]])
            if x.size and x.shape == short.shape(rv) != real.shape(rv):
                found[var] = np.broadcast_to(x.flat[0], real.shape(rv))
        return found

    def check(self, graph: Graph) -> None:
        """Raise if a stand-in would be used as if it were real."""
        for var in ancestors(self._logps):
            is_by_entry = is_elementwise(var.owner, ps.ScalarOp)
            if is_by_entry and graph.is_remote(var) and not fits(graph, var):
                raise self._mismatch(graph, var)
        model, lengths = self._model, {len(rows) for rows in self._short.values()}
        named, logps = model.observed_RVs + model.potentials, self._logps[len(model.free_RVs) :]
        for var, logp in zip(named, logps):
            if not graph.is_remote(logp) and lengths & set(graph.shape(logp)[:1]):
                raise self._mismatch(graph, logp, var.name)
        # PyMC computes these itself, from the rows that the model holds.
        for rv, value in zip(model.free_RVs, self._in_values(model.free_RVs)):
            if graph.is_remote(value):
                raise NotTallError(
                    f"The bounds of {rv.name!r} are computed from data=, and PyMC would take them "
                    "from the stand-in rows. Give them as numbers."
                )
        for rv in model.observed_RVs:
            inputs = [x for x in rv.owner.inputs if hasattr(x, "dtype")]
            if statistic := self._statistic(graph, self._in_values(inputs)):
                raise NotTallError(
                    f"{rv.name!r} reads {statistic} over all rows of data=. PyMC would take that from "
                    "the stand-in rows in every prediction. Compute it beforehand, as in "
                    "X.mean(axis=0).compute(), and write the numbers into the model."
                )

    def _in_values(self, variables: list[Variable]) -> list[Variable]:
        return without_named_dims(self._model.replace_rvs_by_values(variables))

    def _statistic(self, graph: Graph, roots: list[Variable]) -> str | None:
        """Name a number that is computed from all the rows, or from their count."""
        short = Graph(graph.point)
        reals = (v for v in ancestors(roots) if v.owner and "float" in getattr(v, "dtype", ""))
        operands = (
            x for v in reals if is_elementwise(v.owner, ps.ScalarOp) for x in v.owner.inputs
        )
        read = set(ancestors(roots))
        for x in read.intersection(operands):
            is_fixed = not (graph.by_parameter(x) or graph.is_remote(x) or graph.is_random(x))
            is_number = is_fixed and graph.size(x) == 1
            if is_number and not np.array_equal(graph.value(x), short.value(x), equal_nan=True):
                return "the count"
        for x in ancestors(roots):
            is_summary = (
                hasattr(x, "dtype") and graph.is_remote(x) and graph.shape(x) == short.shape(x)
            )
            if is_summary and not self._reads_a_table(graph, x):
                return f"the result of {x.owner.op}"
        return None

    def _reads_a_table(self, graph: Graph, var: Variable) -> bool:
        """Say whether all columns behind ``var`` are no longer than their stand-ins."""
        columns = (v for v in graph.data_behind(var) if v in self.columns)
        return all(len(self.columns[v]) == len(self._short[v]) for v in columns)

    def left_out(self, graph: Graph) -> set[str]:
        """Return the names of all that PyMC would compute from the stand-ins, and store."""
        model = self._model
        pairs = zip(model.deterministics, self._in_values(model.deterministics))
        names = {d.name for d, v in pairs if graph.is_remote(v) or self._statistic(graph, [v])}
        logps = self._logps[len(model.free_RVs) :]
        names |= {rv.name for rv, logp in zip(model.observed_RVs, logps) if graph.is_remote(logp)}
        # If data that a prior reads is missing from a result, predictions draw from that prior.
        in_priors = set(ancestors(self._logps[: len(model.free_RVs)], inputs=all_inputs))
        return names | {var.name for var in self.columns if var not in in_priors}

    def check_term(self, name: str, n: int) -> None:
        """Raise if a term that reads the columns has no more rows than their stand-ins."""
        if all(n <= len(rows) < len(self.columns[var]) for var, rows in self._short.items()):
            raise BadDataError(
                f"{name!r} would read only {n} rows of data=, since the stand-ins' length is "
                "written into the model as a number. Take it from the data, as in x.shape[0]."
            )

    def _mismatch(self, graph: Graph, var: Variable, name: str = "") -> BadDataError:
        leaves = graph.data_behind(var)
        real = {v.name: len(self.columns[v]) for v in leaves if v in self.columns}
        if len(set(real.values())) > 1:
            return BadDataError(f"The columns of data differ in length: {real}. Align them.")
        lengths = {len(rows) for rows in self._short.values()}
        missing = [v for v in leaves if v not in self.columns and lengths & set(graph.shape(v))]
        if not missing and not name:
            return misfit(graph, "the model", var)
        names = [
            v.name if isinstance(v, SharedVariable) else f"a constant ({v.name or 'unnamed'})"
            for v in missing
        ]
        return BadDataError(
            f"data lacks {names or 'a column'}, so {repr(name) if name else 'the model'} would read "
            "stand-in rows. Wrap every column in pm.Data, the observed one too, and name it in data."
        )
