"""The arrays from which a term reads its rows."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pymc_tall.formula import expressions as ex


@dataclass(frozen=True)
class Pick:
    """Which entries of an axis the rows read: row i reads entry ``positions[i]``."""

    positions: range | np.ndarray = field(compare=False)
    key: Hashable

    @classmethod
    def of(cls, positions: range | np.ndarray) -> "Pick":
        """Wrap ``positions``. Evenly spaced ones become a range, which takes views, not copies."""
        if isinstance(positions, np.ndarray):
            step = int(positions[1] - positions[0]) if len(positions) > 1 else 1
            if step <= 0 or np.any(np.diff(positions) != step):
                return cls(positions, positions.tobytes())
            positions = range(int(positions[0]), int(positions[-1]) + 1, step)
        return cls(positions, positions)

    def take(self, values: Any) -> Any:
        """Return the entries of ``values`` that the rows read."""
        p = self.positions
        if isinstance(p, range):
            return values[p.start : None if p.stop < 0 else p.stop : p.step]
        return values.start + values.step * p if isinstance(values, range) else values[p]


@dataclass(eq=False)
class Source:
    """A (rows, columns) array, in memory or in Dask, and its name in messages."""

    array: np.ndarray
    name: str

    def leaves(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return an expression for each column, arranged in ``shape``."""
        columns = [ex.make(ex.DATA, payload=(self, k)) for k in range(self.array.shape[1])]
        return np.array(columns, object).reshape(shape)
