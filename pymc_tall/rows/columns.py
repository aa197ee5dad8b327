"""Open what a user passes as ``data``, as Dask arrays whose blocks are checked as they are read."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from pymc_tall._errors import BadDataError
from pymc_tall.rows import frames

_BLOCK_BYTES = 2**26  # enough to hide Dask's cost for a task, and little for each thread to hold
_FEWEST_COLUMNS = 8  # a narrow array counts as this wide, since it is read together with others


class _Mapped:
    """A memmap that is mapped anew for each block, so that no process holds on to its pages."""

    def __init__(self, array: np.memmap, whole: np.memmap) -> None:
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim
        self._file, self._strides = whole.filename, array.strides
        self._offset = whole.offset + array.ctypes.data - whole.ctypes.data

    def __getitem__(self, index: Any) -> np.ndarray:
        file = np.memmap(self._file, np.uint8, "r")  # type: ignore[call-overload]
        return np.ndarray(self.shape, self.dtype, file, self._offset, self._strides)[index]


def _as_dask(source: Any) -> da.Array:
    if isinstance(source, (pd.DataFrame, pd.Series, pd.Index, pd.api.extensions.ExtensionArray)):
        source = frames.as_numbers(source if source.ndim > 1 else pd.Series(source))
    elif isinstance(source, xr.DataArray) and source.chunks:
        source = source.data
    elif not hasattr(source, "shape") or not isinstance(getattr(source, "dtype", 0), np.dtype):
        source = np.asarray(source)
    if isinstance(source, da.Array):
        return source.copy().compute_chunk_sizes() if np.isnan(source.shape).any() else source
    whole = source
    while isinstance(getattr(whole, "base", None), np.memmap):
        whole = whole.base
    is_mapped = getattr(whole, "filename", None) and not np.ma.isMaskedArray(source)
    if is_mapped and whole.mode != "c":  # "c" keeps changes out of the file
        source = _Mapped(source, whole)
    stored = (getattr(source, "chunks", None) or (1,))[0]  # as in Zarr
    rows = _BLOCK_BYTES // (8 * max(int(np.prod(source.shape[1:])), _FEWEST_COLUMNS))
    chunks = (max(rows // stored, 1) * stored, *source.shape[1:])
    return da.from_array(source, chunks, name=False, asarray=False)  # blocks keep their masks


def open_columns(
    data: Mapping[str, Any], stand_ins: Mapping[str, np.ndarray]
) -> dict[str, da.Array]:
    """Return each column in the type of its stand-in, which is the type that the model computes in."""
    arrays: dict[str, da.Array] = {}
    origins = {name: frames.origin(f) for name, f in data.items() if frames.is_frame(f)}
    for name, source in data.items():
        with _reading(name):
            if name not in origins:
                arrays[name] = _as_dask(source)
            elif name not in arrays:
                arrays |= frames.together(
                    {k: data[k] for k in origins if origins[k] == origins[name]}
                )
    return {name: _like(name, array, stand_ins[name]) for name, array in arrays.items()}


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, NotImplementedError) as error:
        raise BadDataError(
            f"data[{name!r}] cannot be read as an array of numbers: {error}"
        ) from error


def _like(name: str, array: da.Array, stand_in: np.ndarray) -> da.Array:
    """Return ``array``, if it has the shape of ``stand_in`` but for its first axis."""
    if array.dtype.kind not in "biuf":
        raise BadDataError(f"data[{name!r}] holds {array.dtype}. Turn it into numbers or codes.")
    if array.shape[1:] != stand_in.shape[1:] or array.ndim != stand_in.ndim:
        raise BadDataError(
            f"data[{name!r}] has the shape {array.shape}, and its stand-in in the model has "
            f"{stand_in.shape}. They may differ only in the first axis, which holds the rows."
        )
    if not len(array):
        raise BadDataError(f"data[{name!r}] has no rows.")
    meta = np.empty((0,) * array.ndim, stand_in.dtype)
    array = array.map_blocks(_checked, name, stand_in.dtype, dtype=stand_in.dtype, meta=meta)
    return array.rechunk((tuple(filter(None, array.chunks[0])), *array.shape[1:]))


def _checked(block: Any, name: str, dtype: np.dtype, block_info: Any = None) -> np.ndarray:
    """PyMC checks its own data like this. Unchecked, a NaN outcome would count as true."""
    spans = block_info[0]["array-location"]
    if len(block) != spans[0][1] - spans[0][0]:
        raise BadDataError(f"data[{name!r}] changes its length between reads. {frames.REMEDY}")
    masked, block = np.ma.getmask(block), np.asarray(block)
    with np.errstate(all="ignore"):
        cast = block.astype(dtype, copy=False)
    bad = masked
    if dtype.kind != "f" and not np.can_cast(block.dtype, dtype):
        bad = bad | (cast != block)
    elif block.dtype.kind == "f" and np.isnan(block.min(initial=0)):
        bad = bad | np.isnan(block)
    if not bad.any():
        return cast
    at = tuple(np.argwhere(bad)[0])
    row, *column = (k + start for k, (start, _) in zip(at, spans))
    value, place = block[at], f"column {column[0]} of " if column else ""
    fault, remedy = f"{value}, where the model has whole numbers", "Correct it"
    if (is_masked := masked.ndim and masked[at]) or np.isnan(value):
        fault = "masked" if is_masked else "NaN"
        remedy = "Drop such rows (DataFrame.dropna) or fill them in"
    elif value == np.floor(value):
        fault = f"{value}, which the type of its stand-in, {dtype}, cannot hold"
        remedy = "Correct it, or give the stand-in as floats"
    raise BadDataError(f"Row {row} of {place}data[{name!r}] is {fault}. {remedy}.")
