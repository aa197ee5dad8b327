"""A model and its draws, ready for arithmetic on all rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm

from pymc_tall.model.reader import ModelReader
from pymc_tall.model.split import Split
from pymc_tall.model.transforms import unconstrain


def thinned(idata: Any, model: pm.Model, most: int) -> np.ndarray:
    """Return θ at up to ``most`` evenly spaced draws, as (chain, draw, parameter)."""
    chains, draws = (idata["posterior"].sizes[dim] for dim in ("chain", "draw"))
    stride = -(-draws // max(most // chains, 1))
    thetas = unconstrain(model, idata["posterior"].isel(draw=slice(None, None, stride)))
    if not np.isfinite(thetas).all():
        chain, draw = np.argwhere(~np.isfinite(thetas))[0, :2]
        raise ValueError(f"Draw {draw * stride} of chain {chain} is NaN, or outside the support.")
    return thetas


def checked_split(model: pm.Model, data: Mapping[str, Any] | None, thetas: np.ndarray) -> Split:
    """Return the model's split, checked against its logp at two of the draws."""
    reader = ModelReader(model, data)
    split = reader.split()
    reader.verify(split, thetas[[0, -1], [0, -1]])
    return split
