"""Read one Dask dataframe, a partition at a time, and take its columns by position.

Dask plans each collection by itself. After a sort, a merge or a sample, two columns that are
computed apart come in different orders; and so may two that it joins by their index.
"""

from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple
from uuid import uuid4

import dask
import dask.array as da
import numpy as np
import pandas as pd

from pymc_tall import _compat
from pymc_tall._errors import BadDataError

REMEDY = (
    "Make them plain columns of one dataframe, as in data=frame.assign(...), or save it with "
    "to_parquet and read it back."
)


class Origin(NamedTuple):
    """What decides the order of a column's rows. Columns of one origin are in line."""

    key: Hashable
    is_stored: bool  # the order is that of an array or a file, so positions pair it with arrays
    is_frame: bool = False


def is_frame(source: Any) -> bool:
    """Say whether ``source`` is a Dask dataframe or series."""
    return hasattr(source, "to_dask_array")


def origin(source: Any) -> Origin:
    """Return the origin of a column of any kind."""
    if is_frame(source):
        table = _compat.dask_table(source)
        return Origin(dask.base.tokenize(table), _compat.dask_is_stored(table), True)
    array = getattr(source, "data", None) if hasattr(source, "dims") else source  # xarray's
    computed = _compat.dask_computed_frames(array) if isinstance(array, da.Array) else frozenset()
    return Origin(computed, not computed)


def check_in_line(sources: Mapping[str, Any]) -> None:
    """Raise unless row k of each is certain to be the same row."""
    origins = set(map(origin, sources.values()))
    is_paired = all(x.is_stored for x in origins) and sum(x.is_frame for x in origins) < 2
    if len(origins) > 1 and not is_paired:
        raise BadDataError(
            f"The columns {sorted(sources)} are computed apart, so their rows may not line up. "
            f"{REMEDY}"
        )


def together(frames: Mapping[str, Any], labels: Collection[str] = ()) -> dict[str, Any]:
    """Return columns of one dataframe as arrays that share each read of a partition.

    Those that are ``labels`` are read at once, into pandas, and keep their types.
    """
    table = _compat.dask_table(next(iter(frames.values())))
    table = table if table.ndim > 1 else table.to_frame(table.name)
    own = {k: list(x.columns) if x.ndim > 1 else [x.name] for k, x in frames.items()}
    wanted = list(dict.fromkeys(name for names in own.values() for name in names))
    places = {k: list(map(wanted.index, names)) for k, names in own.items()}
    with dask.config.set({"dataframe.shuffle.method": "tasks"}):  # the one that keeps an order
        parts = table[wanted].to_delayed()
    some = [places[k][0] for k in labels]
    read = dask.compute(*(part.iloc[:, some] for part in parts), optimize_graph=False)
    lengths, found = tuple(map(len, read)), pd.concat(read, ignore_index=True)
    arrays = {
        k: _as_array(parts, lengths, where if frames[k].ndim > 1 else where[0])
        for k, where in places.items()
    }
    return arrays | {k: found.iloc[:, j] for j, k in enumerate(labels)}


def _as_array(parts: list, lengths: tuple, where: list[int] | int) -> da.Array:
    name = f"rows-{uuid4().hex}"
    widths = [len(where)] if isinstance(where, list) else []
    tasks = {(name, k, *(0 for _ in widths)): (_take, p.key, where) for k, p in enumerate(parts)}
    meta = np.empty((0, *widths))
    return da.Array(dict(parts[0].dask) | tasks, name, (lengths, *zip(widths)), meta=meta)


def _take(partition: Any, where: list[int] | int) -> np.ndarray:
    return as_numbers(partition.iloc[:, where])


def as_numbers(table: Any) -> np.ndarray:
    """Return a pandas table's numbers, with NaN for any kind of missing value."""
    values = table.to_numpy()
    return values if values.dtype.kind in "biuf" else table.astype(float).to_numpy()
