"""What a model was when a step was built, so that a later change cannot pass unseen."""

import zlib
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from scipy import sparse

from pymc_tall._compat import inner_graph
from pymc_tall.model.graph.lazy import is_lazy
from pymc_tall.model.graph.stand_ins import by_name
from pymc_tall.model.graph.traversal import all_inputs, ancestors
from pymc_tall.rows.memory import THREADS

_BLOCK = 2**20  # entries to a checksum: worth a thread, and small to copy if they are not in a run


class Snapshot:
    """The variables that make up a model's logp, and checksums of all the data that it reads."""

    def __init__(self, model: pm.Model, data: Any, logps: list[Variable]) -> None:
        self.model, self._data, self._parts = model, data, _parts(model)
        self._checksums = self._take_checksums(logps)

    def changed_variables(self) -> list[str]:
        """Return the names of the variables and Potentials that were added, removed or redefined."""
        return sorted({part[0].name for part in self._parts ^ _parts(self.model)})

    def changed_data(self) -> bool:
        """Say whether any data in memory has been replaced, or changed in place."""
        # The graph is built anew, since a custom logp may read arrays that the model does not hold.
        return self._take_checksums(self.model.logp(sum=False)) != self._checksums

    def _take_checksums(self, logps: list[Variable]) -> list:
        leaves = ancestors(logps, inputs=_inputs)
        values = [_value(var) for var in leaves if isinstance(var, (Constant, SharedVariable))]
        if self._data is not None:
            values += by_name(self.model, self._data).values()
        with ThreadPoolExecutor(THREADS) as pool:
            return [_checksum(value, pool) for value in values]


def _inputs(var: Variable) -> list[Variable]:
    is_wrapped = var.owner and isinstance(var.owner.op, OpFromGraph)
    return [*all_inputs(var), *(inner_graph(var.owner.op)[1] if is_wrapped else ())]


def _value(var: Variable) -> Any:
    if not hasattr(var.type, "dtype"):  # a generator, or a slice
        return None
    return var.data if isinstance(var, Constant) else var.get_value(borrow=True)


def _checksum(value: Any, pool: ThreadPoolExecutor) -> Hashable:
    if is_lazy(value) and (not isinstance(value, xr.DataArray) or value.chunks):
        return str(value.__dask_keys__())  # a pass compares what it holds
    if sparse.issparse(value):
        value = value.tocsr()
        return tuple(_checksum(part, pool) for part in (value.data, value.indices, value.indptr))
    if isinstance(value, (pd.DataFrame, pd.Series, pd.Index, pd.api.extensions.ExtensionArray)):
        value = pd.util.hash_pandas_object(pd.DataFrame(value), index=False).to_numpy()
    elif isinstance(value, np.memmap) or (hasattr(value, "store") and hasattr(value, "chunks")):
        return id(value)  # on disk, so a pass compares it too
    elif value is None:
        return None
    array = np.atleast_1d(np.ma.filled(value, 0))
    array = array.T if array.flags.f_contiguous else array
    rows = max(_BLOCK * len(array) // max(array.size, 1), 1)
    blocks = [array[start : start + rows] for start in range(0, len(array), rows)]
    sums = (pool.map if len(blocks) > 1 else map)(_crc, blocks)
    return array.shape, array.dtype.str, np.ma.is_masked(value), *sums


def _crc(block: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(block).data)


def _parts(model: pm.Model) -> set[tuple]:
    return {
        (var, model.rvs_to_values.get(var), id(model.rvs_to_transforms.get(var)))
        for var in model.basic_RVs + model.potentials
    }
