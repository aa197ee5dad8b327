"""Check a split against the model's own logp."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from pymc_tall._errors import NotTallError
from pymc_tall.kernels.proposal import State
from pymc_tall.model.graph import Graph, ancestors
from pymc_tall.model.split import Split

_ENOUGH_ROWS = 50_000


class Verifier:
    """``arrays`` are the parts of ``logps`` from which the terms were made."""

    def __init__(
        self, model: pm.Model, graph: Graph, logps: Sequence[Variable], arrays: Sequence[Variable]
    ) -> None:
        self._model, self._graph, self._logps, self._arrays = model, graph, logps, arrays
        varying = [v for v in ancestors(logps) if hasattr(v, "dtype") and v.owner]
        self._single = any(v.dtype in ("float16", "float32") and graph.size(v) > 1 for v in varying)

    def verify(self, split: Split, thetas: np.ndarray) -> float:
        """Raise unless base + rows is the model's logp at each θ. Return the passes that it took."""
        graph, lengths = self._graph.in_memory(self._logps), {t.rows.n for t in split.terms}
        if graph is self._graph and len(lengths) == 1 and split.n_rows > 2 * _ENOUGH_ROWS:
            # Thinning goes by length alone, which lags and stacks defeat. Then all rows decide.
            (n,), stride = lengths, max(max(lengths) // _ENOUGH_ROWS, 1)
            with suppress(NotTallError, ValueError, IndexError, AssertionError):
                self._compare(self._thinned(n, stride), stride, split, thetas, compile=False)
                return (1 + len(thetas)) / stride
        self._compare(graph, 1, split, thetas, compile=graph is self._graph)
        return 1 + len(thetas) if graph is self._graph else 0

    def _thinned(self, n: int, stride: int) -> Graph:
        graph, rows = self._graph, {}
        for var in ancestors(self._logps):
            if not var.owner and not graph.by_parameter(var) and n in graph.shape(var):
                index = tuple(slice(None, None, stride if m == n else 1) for m in graph.shape(var))
                rows[var] = graph.value(var)[index]
        if not rows:
            raise ValueError("no column is as long as the terms")
        return graph.with_rows(rows, self._logps)

    def _compare(
        self, graph: Graph, stride: int, split: Split, thetas: np.ndarray, compile: bool
    ) -> None:
        """Compare on the rows that ``graph`` holds: the first ones, ``stride`` apart."""
        phis = list(split.coefficients(thetas))
        ours = np.array([State.at(split.base.prior, theta).logp for theta in thetas])
        for term, array in zip(split.terms, self._arrays):
            if (n := term.rows.n * graph.size(array) // self._graph.size(array)) == term.rows.n:
                ours += term.totals(phis)
            else:
                ours += term.on(np.arange(n) * stride).totals(phis)
        for theta, value in zip(thetas, ours):
            point = split.parameters.unravel(theta)
            parts = graph.values(self._logps, {var: point[var.name] for var in graph.point})
            theirs = sum(np.sum(part, dtype=float) for part in parts)
            size = sum(np.abs(part).sum(dtype=float) for part in parts)
            if not np.isfinite(size):
                size = abs(value)
            tolerance = (1e-5 if self._single else 1e-9) * (size + 1000)
            # The graph as written can overflow where PyTensor's compiled version does not.
            if not abs(theirs - value) <= tolerance and compile:
                theirs = float(self._model.compile_logp()(point))
            if not abs(theirs - value) <= max(tolerance, 1e-6 * size):
                raise NotTallError(
                    f"Base plus rows is {value}, but the model's own logp is {theirs}, so the split "
                    "cannot be trusted. Use NUTS, and please report this model as a bug."
                )
