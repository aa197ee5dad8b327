"""Read the columns of a Dask dataframe together, so that they are in line whatever Dask does.

Dask plans each collection by itself. After a sort, a merge or a sample, two columns that are
computed apart come in different orders.
"""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple
from uuid import uuid4

import dask
import dask.array as da
import numpy as np

from pymc_tall import _compat

REMEDY = (
    "Pass one whole dataframe, as in data=frame.assign(...), or save it with to_parquet and read it "
    "back."
)


class Origin(NamedTuple):
    """What decides the order of a column's rows. Columns of one origin are in line."""

    key: Hashable
    is_stored: bool  # the order is that of an array or a file, so positions pair it with others


def is_frame(source: Any) -> bool:
    """Say whether ``source`` is a Dask dataframe or series."""
    return hasattr(source, "to_dask_array")


def origin(source: Any) -> Origin:
    """Return the origin of a column of any kind."""
    if is_frame(source):
        table = _compat.dask_table(source)
        return Origin(dask.base.tokenize(table), _compat.dask_is_stored(table))
    array = getattr(source, "data", None) if hasattr(source, "dims") else source  # xarray's
    computed = _compat.dask_computed_frames(array) if isinstance(array, da.Array) else frozenset()
    return Origin(computed, not computed)


def together(frames: Mapping[str, Any]) -> dict[str, da.Array]:
    """Return dataframes and series of one origin as arrays that share each read of a partition."""
    table, places = _compat.dask_table(next(iter(frames.values()))), {}
    series: list = []
    for name, frame in frames.items():
        own = [frame[column] for column in frame.columns] if frame.ndim > 1 else [frame]
        places[name] = slice(len(series), len(series) + len(own)) if frame.ndim > 1 else len(series)
        series += own
    named = {f"pymc_tall {k}": column for k, column in enumerate(series)}
    joint = (table if table.ndim > 1 else table.to_frame()).assign(**named)[list(named)]
    with dask.config.set({"dataframe.shuffle.method": "tasks"}):  # the one that keeps an order
        parts = joint.to_delayed()
    lengths = dask.compute(*map(dask.delayed(len), parts), optimize_graph=False)
    return {name: _as_array(parts, lengths, where) for name, where in places.items()}


def _as_array(parts: list, lengths: tuple, where: slice | int) -> da.Array:
    name = f"rows-{uuid4().hex}"
    widths = [where.stop - where.start] if isinstance(where, slice) else []
    tasks = {(name, k, *(0 for _ in widths)): (_take, p.key, where) for k, p in enumerate(parts)}
    meta = np.empty((0, *widths))
    return da.Array(dict(parts[0].dask) | tasks, name, (lengths, *zip(widths)), meta=meta)


def _take(partition: Any, where: slice | int) -> np.ndarray:
    return as_numbers(partition.iloc[:, where])


def as_numbers(table: Any) -> np.ndarray:
    """Return a pandas table's numbers, with NaN for any kind of missing value."""
    values = table.to_numpy()
    return values if values.dtype.kind in "biuf" else table.astype(float).to_numpy()
