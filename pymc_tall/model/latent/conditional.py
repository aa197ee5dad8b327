"""Draw all latent values given θ: exactly, independently, and in one pass."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable

from pymc_tall.formula import expressions as ex
from pymc_tall.formula.assemble import assemble
from pymc_tall.formula.expressions import Expr
from pymc_tall.formula.operations import Op
from pymc_tall.formula.program import Program, run
from pymc_tall.formula.taylor import argument


def _on_columns(
    outputs: Sequence[Expr], rows: range, same: Collection[Expr] = ()
) -> tuple[Program, np.ndarray]:
    """Return a program, and the columns of data that it reads."""
    leaves = [e for e in ex.walk(outputs) if e.op == ex.DATA]
    columns = np.empty((len(leaves), len(rows)))
    for column, (source, k) in zip(columns, (e.payload for e in leaves)):
        column[:] = source.array[rows.start : rows.stop, k]
    reading = {e: ex.make(Op.COLUMN, payload=k) for k, e in enumerate(leaves)}
    return assemble(ex.substitute(outputs, reading), same), columns


def of_data(outputs: Sequence[Expr], rows: range) -> np.ndarray:
    """Compute expressions of the data alone."""
    return run(*_on_columns(outputs, rows), np.empty((0, 0)))


class Draw:
    """For the blocks of one kind. ``places`` says where each of their values goes.

    ``starts`` says where each row-free variable that they read lies, in one vector.
    """

    def __init__(
        self, outputs: list[Expr], n_reals: int, places: np.ndarray, starts: dict[Variable, int]
    ) -> None:
        self.places, rows = places, range(places.shape[1])
        parts = list(ex.walk(outputs))
        lookups = [e for e in parts if e.op == ex.LOOKUP]
        entries = [e for e in parts if e.op == ex.COEFFICIENT]
        self._lookups = of_data([e.args[0] + starts[e.payload] for e in lookups], rows).astype(int)
        self._noises = 1 + n_reals
        numbered = {e: argument(self._noises + k) for k, e in enumerate(lookups + entries)}
        same = set(map(numbered.__getitem__, entries))
        self._program, self._columns = _on_columns(ex.substitute(outputs, numbered), rows, same)
        # What is the same in all rows is written into the program at each draw, as a constant.
        code, numbers = self._program[:2]
        first = self._noises + len(lookups)
        self._constants = np.flatnonzero((code[:, 0] == Op.ARGUMENT) & (numbers >= first))
        where = np.array([starts[e.payload[0]] + e.payload[1] for e in entries], int)
        self._sources = where[numbers[self._constants].astype(int) - first]
        code[self._constants, 0] = Op.CONSTANT

    def __call__(self, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        numbers = self._program.numbers.copy()
        numbers[self._constants] = values[self._sources]
        arguments = np.empty((self._noises + len(self._lookups), self.places.shape[1]))
        rng.random(out=arguments[0])
        rng.standard_normal(out=arguments[1 : self._noises])
        arguments[self._noises :] = values[self._lookups]
        return run(self._program._replace(numbers=numbers), self._columns, arguments)


class Layout(NamedTuple):
    """Where a latent variable lies in the vector of them all: row after row."""

    where: slice
    shape: tuple[int, ...]
    axis: int  # of its rows
    dtype: str
    lowest: int  # of its states

    def of(self, vector: np.ndarray) -> np.ndarray:
        """Return its value."""
        rest = np.delete(self.shape, self.axis)
        rows = (vector[self.where] + self.lowest).reshape(self.shape[self.axis], *rest)
        return np.ascontiguousarray(np.moveaxis(rows, 0, self.axis), self.dtype)


class Conditional(NamedTuple):
    """Call it with the values of the row-free variables. It holds no reference to the model."""

    draws: list[Draw]
    layouts: dict[str, Layout]

    def __call__(
        self, row_free: Sequence[np.ndarray], rng: np.random.Generator
    ) -> tuple[dict[str, np.ndarray], float]:
        """Return the latent value variables, and the log of their conditional density."""
        values = np.concatenate([*map(np.ravel, row_free), []], dtype=float)
        size, log_density = max(x.where.stop for x in self.layouts.values()), 0.0
        vector = np.empty(size + 1)  # padding goes to the last place
        for draw in self.draws:
            found = draw(values, rng)
            vector[draw.places], log_density = found[:-1], log_density + found[-1].sum()
        return {name: layout.of(vector) for name, layout in self.layouts.items()}, log_density
