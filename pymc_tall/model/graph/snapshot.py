"""What a model was when a step was built, so that a later change cannot pass unseen."""

import numpy as np
import pymc as pm
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType


class Snapshot:
    """The variables that make up a model's logp, and the data that they read."""

    def __init__(self, model: pm.Model) -> None:
        self.model, self._parts = model, _parts(model)
        roots = [var for part in self._parts for var in part[:2] if var is not None]
        shared = (v for v in ancestors(roots) if isinstance(v, SharedVariable))
        self._data = {
            var: var.get_value(borrow=True)
            for var in shared
            if not isinstance(var.type, RandomType)
        }

    def changed_variables(self) -> list[str]:
        """Return the names of the variables and Potentials that were added, removed or redefined."""
        return sorted({part[0].name for part in self._parts ^ _parts(self.model)})

    def changed_data(self) -> list[str]:
        """Return the names of the data that ``pm.set_data`` has replaced."""
        pairs = ((var, old, var.get_value(borrow=True)) for var, old in self._data.items())
        return sorted(str(v) for v, old, new in pairs if new is not old and not _same(old, new))


def _same(old: np.ndarray, new: np.ndarray) -> bool:
    """A dim's length is set again whenever its data is. Arrays may have changed in place."""
    return np.ndim(old) == np.ndim(new) == 0 and bool(old == new)


def _parts(model: pm.Model) -> set[tuple]:
    return {
        (var, model.rvs_to_values.get(var), id(model.rvs_to_transforms.get(var)))
        for var in model.basic_RVs + model.potentials
    }
