"""Put the real rows of ``data=`` in the place of the few that the model holds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable

from pymc_tall._compat import without_named_dims
from pymc_tall._errors import BadDataError, NotTallError, import_dask, warn
from pymc_tall.model.checks.slips import fits, misfit
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.traversal import ancestors, is_elementwise


class StandIns:
    """The model's ``pm.Data`` variables that ``data`` names, with their real rows."""

    def __init__(self, model: pm.Model, data: Mapping[str, Any], logps: Sequence[Variable]) -> None:
        import_dask("data=")
        from pymc_tall.rows.columns import open_columns

        self._model, self._logps = model, logps
        known = {v.name: v for v in model.named_vars.values() if isinstance(v, SharedVariable)}
        if not isinstance(data, Mapping) or not data:
            raise ValueError(
                f"data must be a dict from pm.Data names, among {list(known)}, to rows."
            )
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
        # PyMC computes these itself, from the stand-ins.
        constrained = without_named_dims(model.replace_rvs_by_values(model.free_RVs))
        for rv, value in zip(model.free_RVs, constrained):
            if graph.is_remote(value):
                raise NotTallError(
                    f"The bounds of {rv.name!r} are computed from data=, and PyMC would take them "
                    "from the stand-in rows. Give them as numbers."
                )
        graphs = without_named_dims(model.replace_rvs_by_values(model.deterministics))
        if stale := [d.name for d, v in zip(model.deterministics, graphs) if graph.is_remote(v)]:
            warn(f"The Deterministics {stale} will be computed from the stand-in rows, not data=.")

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
