"""Keep the rows of a Dask dataframe in one order, in every column and at every read.

Dask plans each column by itself, with a shuffle of its own for a sort or a merge. And its default
shuffles leave rows in the order in which tasks happen to finish.
"""

import re
from collections.abc import Mapping
from typing import Any
from uuid import uuid4

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed

from pymc_tall import _compat
from pymc_tall._errors import BadDataError

REMEDY = (
    "After a sort, a merge or a random step, save the table (to_parquet) and read it back. Or pass "
    "the columns of one Dask dataframe as they are, without .values."
)


def is_frame(source: Any) -> bool:
    """Say whether ``source`` is a Dask dataframe or series."""
    return hasattr(source, "to_dask_array")


def _keys(graph: Mapping, pattern: str) -> list[tuple]:
    return [
        key
        for key, task in graph.items()
        if isinstance(key, tuple)
        and any(re.match(pattern, name) for name in _compat.dask_names(key, task))
    ]


def partitions(frames: Mapping[str, Any]) -> dict[str, list[Delayed]]:
    """Return each frame's partitions. If rows are moved, all columns share the tasks that do it."""
    with dask.config.set({"dataframe.shuffle.method": "tasks"}):  # the one that keeps an order
        as_written = {name: f.to_delayed(optimize_graph=False) for name, f in frames.items()}
        if any(_keys(parts[0].dask, _compat.DASK_REORDERING) for parts in as_written.values()):
            return as_written
        return {name: f.to_delayed() for name, f in frames.items()}  # reads only what is used


def as_array(frame: Any, parts: list[Delayed]) -> da.Array:
    """Join the partitions of ``frame`` into an array, whose length is yet unknown."""
    name, widths = f"rows-{uuid4().hex}", [len(frame.columns)] if frame.ndim > 1 else []
    tasks = {(name, k, *(0 for _ in widths)): (as_floats, part.key) for k, part in enumerate(parts)}
    chunks = ((np.nan,) * len(parts), *zip(widths))
    meta = np.empty((0, *widths))
    return da.Array(dict(parts[0].dask) | tasks, name, chunks, meta=meta)


def as_floats(table: Any) -> np.ndarray:
    """Return a pandas table's numbers, with NaN for any kind of missing value."""
    return table.astype(float).to_numpy()


def in_turn(array: da.Array) -> da.Array:
    """Return ``array``, with each shuffle on disk made to write its partitions in their order."""
    graph = dict(array.dask)
    writes = sorted(_keys(graph, _compat.DASK_DISK_WRITE))
    for before, key in zip(writes, writes[1:]):
        if before[0] == key[0]:
            graph[key] = (_after, before, graph[key])
    return da.Array(graph, array.name, array.chunks, meta=array._meta) if writes else array


def _after(_: Any, result: Any) -> Any:
    return result


def check_shuffled_alike(columns: Mapping[str, da.Array], sources: Mapping[str, Any]) -> None:
    """Refuse arrays that come from shuffles of their own, unless those deal the rows alike."""
    outputs = {
        name: frozenset(keys)
        for name, array in columns.items()
        if (keys := _keys(array.dask, f"{_compat.DASK_SHUFFLED}|{_compat.DASK_NETWORK_SHUFFLE}"))
    }
    if len(set(outputs.values())) < 2 or all(is_frame(sources[name]) for name in outputs):
        return

    def deals(name: str) -> frozenset:
        """For each shuffle or merge: whether it is on disk, and the lengths of its partitions."""
        keys, graph = sorted(outputs[name]), dict(columns[name].dask)
        lengths = dask.compute(*(dask.delayed(len)(Delayed(key, graph)) for key in keys))
        return frozenset(
            ("disk" in shuffle, *(n for key, n in zip(keys, lengths) if key[0] == shuffle))
            for shuffle in {key[0] for key in keys}
        )

    by_network = any(_keys(columns[name].dask, _compat.DASK_NETWORK_SHUFFLE) for name in outputs)
    if by_network or len(set(map(deals, outputs))) > 1:
        raise BadDataError(
            f"The columns {list(outputs)} of data are each shuffled or merged by themselves, so "
            f"their rows may not line up. {REMEDY}"
        )
