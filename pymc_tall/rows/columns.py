"""Open what a user passes as ``data``, as Dask arrays whose blocks are checked as they are read."""

from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
from dask import is_dask_collection

from pymc_tall._errors import BadDataError

_BLOCK_BYTES = 2**26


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
    if isinstance(source, (pd.DataFrame, pd.Series)):
        source = source.astype(float).to_numpy()
    elif is_dask_collection(source) and hasattr(source, "to_dask_array"):
        source = source.astype(float).to_dask_array()
    if isinstance(source, da.Array):
        return source.copy().compute_chunk_sizes() if np.isnan(source.shape).any() else source
    whole = source
    while isinstance(getattr(whole, "base", None), np.memmap):
        whole = whole.base
    if getattr(whole, "filename", None) and whole.mode != "c":  # "c" keeps changes out of the file
        source = _Mapped(source, whole)
    stored = (getattr(source, "chunks", None) or (1,))[0]  # as in Zarr
    rows = _BLOCK_BYTES // (8 * max(int(np.prod(source.shape[1:])), 8))
    return da.from_array(source, (max(rows // stored, 1) * stored, *source.shape[1:]), name=False)


def open_column(name: str, source: Any, stand_in: np.ndarray) -> da.Array:
    """Return ``source``, if it has the shape of ``stand_in`` but for its first axis."""
    try:
        array = _as_dask(source if hasattr(source, "shape") else np.asarray(source))
    except (TypeError, ValueError, NotImplementedError) as error:
        raise BadDataError(
            f"data[{name!r}] cannot be read as an array of numbers: {error}"
        ) from error
    if array.dtype.kind not in "biuf":
        raise BadDataError(f"data[{name!r}] holds {array.dtype}. Turn it into numbers or codes.")
    if array.shape[1:] != stand_in.shape[1:] or array.ndim != stand_in.ndim:
        raise BadDataError(
            f"data[{name!r}] has the shape {array.shape}, and its stand-in in the model has "
            f"{stand_in.shape}. They may differ only in the first axis, which holds the rows."
        )
    if not len(array):
        raise BadDataError(f"data[{name!r}] has no rows.")
    array = array.rechunk((tuple(filter(None, array.chunks[0])), *array.shape[1:]))
    whole_numbers = stand_in.dtype.kind != "f"
    return array.map_blocks(_checked, name, whole_numbers, dtype=array.dtype, meta=array._meta)


def _checked(block: np.ndarray, name: str, whole_numbers: bool, block_info: Any = None) -> Any:
    """PyMC checks its own data like this. Unchecked, a NaN outcome would count as true."""
    block = np.asarray(block)
    if block.dtype.kind == "f" and (np.isnan(block.min()) or whole_numbers):
        bad = block != (np.floor(block) if whole_numbers else block)
        if bad.any():
            row, *column = np.argwhere(bad)[0]
            value, place = block[row, *column], f"column {column[0]} of " if column else ""
            row += block_info[0]["array-location"][0][0]
            fault, remedy = f"{value}, where the model has whole numbers", "Correct it"
            if np.isnan(value):
                fault, remedy = "NaN", "Drop such rows (DataFrame.dropna) or fill them in"
            raise BadDataError(f"Row {row} of {place}data[{name!r}] is {fault}. {remedy}.")
    return block
