"""Posterior predictive draws, a few at a time, for ``predict`` and ``predictive_check``."""

from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd

from pymc_tall._progress import tracked
from pymc_tall.diagnostics.draws import evenly_spaced
from pymc_tall.diagnostics.new_rows import NewRows
from pymc_tall.model.outcomes import log_density
from pymc_tall.model.simulator import Simulator
from pymc_tall.steps import arguments

WORK, _FEWEST_DRAWS = 4e8, 200  # so many values are simulated in about 10 s
_HELD = 2**23  # values at a time: 64 MB
_CHUNK = 2**20  # rows of data= that are read at a time


class Simulation:
    """A model and a result, from which the variables can be simulated one after another."""

    def __init__(
        self,
        idata: Any,
        model: Any,
        data: Any,
        draws: int | None,
        seed: int,
        progressbar: bool,
        has_outcome: bool,
    ) -> None:
        self._most = None if draws is None else arguments.count("draws", draws, least=2)
        rows = NewRows(idata, model, data, 2**62, seed, has_outcome)
        self.idata, self.model, self._data = rows.idata, rows.model, rows.data
        self._seed, self._progressbar = seed, progressbar
        self._draws = {
            rv: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for rv, x in rows.values.items()
        }
        self._total = len(next(iter(self._draws.values())))
        self.n_parameters = sum(x[0].size for x in self._draws.values())

    def names(self, argument: str, given: Any) -> list[str]:
        """Return the variables that an argument names. By default, the observed ones."""
        known = [var.name for var in self.model.observed_RVs + self.model.deterministics]
        names = [given] if isinstance(given, str) else given
        names = known[: len(self.model.observed_RVs)] if given is None else list(names)
        if not names or set(names) - set(known):
            raise ValueError(f"{argument} must name observed variables or Deterministics: {known}.")
        return names

    def open(self, name: str, ask: Callable | None = None) -> Simulator:
        """Return a variable's simulator."""
        return Simulator(self.model, name, self._draws, self._data, ask)

    def choose_draws(self, simulators: Iterable[Simulator]) -> None:
        """Choose the same for all. The spacing is a power of 2, so that any two tables share draws."""
        total, size = self._total, max(np.prod(x.shape) for x in simulators)
        spacing = min(2 * total * size / WORK, total / _FEWEST_DRAWS)
        self.kept = np.arange(0, total, 2 ** int(np.log2(max(spacing, 1))))
        self.kept = evenly_spaced(min(self._most, total), total) if self._most else self.kept

    def row_axis(self, shape: tuple[int, ...], by: Any) -> int:
        """Return the axis for which ``by`` has a label for each entry, or else the first."""
        return shape.index(len(by)) if np.ndim(by) and len(by) in shape else 0

    def axes(self, name: str, shape: tuple[int, ...]) -> list[pd.Index]:
        """Return the labels along each axis of a variable, named for their dims."""
        dims, axes = self.model.named_vars_to_dims.get(name) or [None] * len(shape), []
        for k, (dim, n) in enumerate(zip_longest(dims, shape)):
            labels = self.model.coords.get(dim) or ()
            labels = pd.Index(labels, tupleize_cols=False) if len(labels) == n else pd.RangeIndex(n)
            axes.append(labels.rename(dim or f"{name}_dim_{k}"))
        return axes

    def by_rows(self, simulator: Simulator, axis: int) -> Iterator[np.ndarray]:
        """Yield all draws of one chunk of rows after another, as (draws, rows, other axes)."""
        n, others = simulator.shape[axis], np.delete(simulator.shape, axis)
        size = int(np.clip(_HELD // (len(self.kept) * others.prod()), 2, max(n, 2)))
        simulator.compile(axis, size, self._seed)
        for start in tracked(range(0, n, size), "Simulating", self._progressbar):
            rows = range(start, min(start + size, n))
            yield simulator(self.kept, rows, np.empty((len(self.kept), len(rows), *others)))

    def by_draws(self, simulator: Simulator, axis: int, repeats: int = 0) -> Iterator[np.ndarray]:
        """Yield all rows for one draw after another, with the rows first. Then repeat the last draw."""
        n, others = simulator.shape[axis], np.delete(simulator.shape, axis)
        simulator.compile(axis, n if self._data is None else _CHUNK, self._seed)
        count = max(_HELD // int(np.prod(simulator.shape)), 1)
        kept = np.pad(self.kept, (0, repeats), "edge")
        is_shown = self._progressbar and simulator.ask is not log_density  # it runs beside another
        for start in tracked(range(0, len(kept), count), "Simulating", is_shown):
            draws = kept[start : start + count]
            yield from simulator(draws, range(n), np.empty((len(draws), n, *others)))
