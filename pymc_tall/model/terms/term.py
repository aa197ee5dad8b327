"""A term: an observed variable or Potential that is a sum over rows."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pymc_tall._errors import BadDataError
from pymc_tall.formula.program import Program, run, run_into
from pymc_tall.formula.taylor import Formula
from pymc_tall.kernels.direct_rows import DirectRows, add_rows
from pymc_tall.kernels.predictors import Batch, Design, predict, predictors
from pymc_tall.model.checks.causes import Causes
from pymc_tall.model.prices import row_cost
from pymc_tall.model.terms.matrix import Matrix
from pymc_tall.rows.memory import FETCH_COST, MemoryRows
from pymc_tall.rows.source import Chunk, Rows

_NO_ARGUMENTS = np.empty((0, 0))
DOUBLE = float(np.finfo(float).eps)
_POINTS = 64  # values of φ at a time, so that a chunk's predictors take a few MB


@dataclass
class Term:
    """The rows of a term, and how to get each row's log-likelihood from the coefficients."""

    name: str
    rows: Rows
    source_names: list[str]  # of the arrays in ``rows``; empty where the model gave none
    source_columns: list[slice | list[int]]  # the columns of each array that are read
    n_read: int  # their number
    derive: Program  # the columns that are read → further columns, then indices
    design: Design
    formula: Formula
    matrices: list[Matrix]
    row_numbers: np.ndarray | None = None  # if these are only some of the variable's rows
    unit: str = "row"  # or "block", if each adds up several rows of the user's table
    causes: Causes = field(default_factory=Causes)

    def batch(self, chunk: Chunk, skip: Collection[int] = ()) -> Batch:
        """Widen some rows to float64, and compute all that depends on their data alone.

        The columns of the arrays numbered in ``skip`` are left unset.
        """
        room = np.empty((self.n_read + self.derive.n_outputs, len(chunk.positions)))
        n_columns = len(room) - len(self.design.indexed)
        columns, indices = room[:n_columns], room[n_columns:]
        start = 0
        for number, (array, wanted) in enumerate(zip(chunk.arrays, self.source_columns)):
            part = array[:, wanted].T
            if number not in skip:
                columns[start : start + len(part)] = part
            start += len(part)
        if self.derive.n_outputs:
            run_into(self.derive, columns, _NO_ARGUMENTS, room[start:])
        if len(indices) and np.isnan(indices).any():
            k = int(np.isnan(indices).any(axis=0).argmax())
            raise BadDataError(
                f"{self._where(chunk, k)} has a group index beyond the model's "
                f"groups{self._shown(chunk, k)}. Correct the index, or give the variable that it "
                "indexes more entries."
            )
        return Batch(columns, indices.astype(np.int32))

    def predict(self, chunk: Chunk, phis: np.ndarray) -> tuple[Batch, np.ndarray]:
        """Return a batch for the formula alone, and η at each φ as (φ, predictors, rows)."""
        matrices = [m for m in self.matrices if m.suits(chunk.arrays[m.source])]
        batch, design = self.batch(chunk, [m.source for m in matrices]), self.design
        if matrices:
            design = design._replace(dense=design.dense[~np.any([m.is_own for m in matrices], 0)])
        etas = predict(design, batch, phis)
        for matrix in matrices:
            matrix.add(chunk.arrays[matrix.source], phis, etas)
        return batch, etas

    def for_formula(self, batch: Batch, rows: np.ndarray) -> np.ndarray:
        """Return the columns of some rows, with only those set that the formula reads itself."""
        columns = np.empty((max(self.formula.columns, default=0) + 1, len(rows)))
        for k in self.formula.columns:
            columns[k] = batch.columns[k, rows]
        return columns

    def on(self, positions: np.ndarray) -> "Term":
        """Return a term of only some rows, copied into memory."""
        arrays = self.rows.take(positions).arrays
        rows = MemoryRows(arrays, len(positions), self.rows.chunk_size)
        return replace(self, rows=rows, row_numbers=self.numbers(positions))

    def without_rows(self) -> "Term":
        """Return a copy that is small to pickle."""
        return replace(self, rows=MemoryRows([], 0, 1))

    def log_likelihood(self, batch: Batch, phi: np.ndarray) -> np.ndarray:
        """Return each row's log-likelihood."""
        return run(self.formula.value(), batch.columns, predictors(self.design, batch, phi))[0]

    def rounding(self, batch: Batch, phi: np.ndarray, precision: float = DOUBLE) -> np.ndarray:
        """Bound the rounding error of each row's log-likelihood."""
        eta = predictors(self.design, batch, phi)
        sizes = predictors(self.design, batch._replace(columns=abs(batch.columns)), abs(phi))
        errors = run(self.formula.rounding(), batch.columns, np.vstack([eta, sizes]))[0]
        return precision * np.nan_to_num(errors, nan=0, posinf=np.inf)

    def changes_branch(self, batch: Batch, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Mark the rows whose comparisons come out differently at two values of φ."""
        first, second = (self.comparisons(batch, phi) for phi in (a, b))
        return (first != second).any(axis=0)

    def comparisons(self, batch: Batch, phi: np.ndarray) -> np.ndarray:
        """Return each comparison that depends on the parameters, as (comparisons, rows)."""
        return run(self.formula.comparisons(), batch.columns, predictors(self.design, batch, phi))

    @property
    def cost(self) -> float:
        """What a row adds to a gradient's cost."""
        return row_cost(self.formula.gradient(), self.design)

    @property
    def expansion_cost(self) -> float:
        """What it costs to expand a row. Each predictor adds a gradient's worth of derivatives."""
        return FETCH_COST * (1 + self.design.n_predictors) * self.cost

    @property
    def bytes_in_memory(self) -> int:
        """What all rows would take as direct rows."""
        return 8 * self.rows.n * (self.n_read + self.derive.n_outputs)

    def totals(self, phis: Any) -> np.ndarray:
        """Make one pass, and return the log-likelihood of all rows at each φ."""

        def add_up(chunk: Chunk) -> np.ndarray:
            sums = []
            for start in range(0, len(phis), _POINTS):
                batch, etas = self.predict(chunk, np.array(phis[start : start + _POINTS]))
                sums += [run(self.formula.value(), batch.columns, eta).sum() for eta in etas]
            return np.array(sums)

        return self.rows.sum(add_up)

    def gradients(self, phis: np.ndarray) -> np.ndarray:
        """Make one pass, and return the gradient of all rows at each φ."""

        def add_up(chunk: Chunk) -> np.ndarray:
            batch, sums = self.batch(chunk), np.zeros(phis.shape)
            rows = self.as_direct(batch, np.ones(len(chunk.positions)))
            for phi, gradient in zip(phis, sums):
                add_rows(rows, phi, gradient, 0, len(rows.counts), False)
            return sums

        return self.rows.sum(add_up)

    def as_direct(self, batch: Batch, counts: np.ndarray) -> DirectRows:
        """Return rows in the form in which a density reads them."""
        is_one = np.array([(column == 1).all() for column in (*batch.columns, counts)])
        k, dense, indexed = self.design
        varying = {*dense[~is_one[dense[:, 1]], 0], *indexed[:, 0]}
        same = tuple(j for j in range(k) if j not in varying)
        if keys := self.formula.repeating(same):  # neighbours then share a count's log Γ(y + α)
            order = np.lexsort(batch.columns[keys])
            batch, counts = batch.select(order), counts[order]
        return DirectRows(*self.formula.sweeps(same), self.design, batch, counts, is_one)

    def numbers(self, positions: Any) -> Any:
        """Return the places of some of these rows among all those of the variable."""
        return positions if self.row_numbers is None else self.row_numbers[positions]

    def _where(self, chunk: Chunk, k: int) -> str:
        return f"{self.unit.title()} {self.numbers(chunk.positions[k])} of {self.name!r}"

    def _shown(self, chunk: Chunk, k: int) -> str:
        named = zip(chunk.arrays, self.source_names)
        shown = ", ".join(f"{name} = {a[k, 0]}" for a, name in named if name and a.shape[1] == 1)
        return f" ({shown})" if shown else ""

    def _is_masked(self, chunk: Chunk, k: int) -> bool:
        """Say whether row k is the same whatever numbers replace those that it lacks."""
        both = [np.where(np.isfinite(a[k]), a[k], [[0.5], [2.0]]) for a in chunk.arrays]
        batch = self.batch(Chunk(np.full(2, chunk.positions[k]), both))
        size = 1 + max(self.design.dense[:, 2].max(initial=0), batch.indices.max(initial=0))
        # Positive coefficients suit scales and rates, and unequal ones cannot cancel.
        first, second = self.log_likelihood(batch, np.random.default_rng(0).uniform(0.1, 0.9, size))
        return bool(np.isfinite(first) and first == second)

    def bad_row(self, chunk: Chunk, k: int) -> BadDataError:
        """Return the error for row k of ``chunk``, whose log-likelihood is not finite."""
        if cause := self.causes.spread() or (self.unit == "block" and self.causes.in_a_block()):
            return BadDataError(cause)
        where = self._where(chunk, k)
        for array, wanted, name in zip(chunk.arrays, self.source_columns, self.source_names):
            values = array[k, wanted].astype(float)
            if not np.isfinite(values).all():
                column = np.arange(array.shape[1])[wanted][~np.isfinite(values)][0]
                place = f"column {column} of " if array.shape[1] > 1 else ""
                found = "NaN" if np.isnan(array[k, column]) else array[k, column]
                everywhere = len(array) > 1 and np.isnan(array[:, column]).all()
                hint = "So do its neighbours: was it scaled by a mean over a NaN? "
                remedy = "Drop such rows (DataFrame.dropna) or fill them in"
                if self._is_masked(chunk, k):
                    remedy = (
                        "The model masks that cell, but a mask does not keep it out of the gradient. "
                        "Fill the masked cells with any number (DataFrame.fillna(0))"
                    )
                return BadDataError(
                    f"{where} reads {found} from {place}{repr(name) if name else 'a predictor'}. "
                    f"{hint if everywhere else ''}{remedy}, then build the model again."
                )
        if cause := self.causes.invalid(int(self.numbers(chunk.positions[k]))):
            return BadDataError(cause)
        return BadDataError(
            f"{where} has no finite log-likelihood{self._shown(chunk, k)}: it lies outside "
            "the support of the likelihood. Correct or drop such rows, or choose a likelihood that "
            "allows them. If the support depends on a parameter, give that an initval that fits."
        )
