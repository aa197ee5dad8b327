"""A label or a weight for each row, as users give them."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_tall._errors import import_dask
from pymc_tall.diagnostics.draws import column, is_bambi_model
from pymc_tall.model.graph.stand_ins import by_name


def with_labels(model: Any, data: Any, **given: Any) -> tuple:
    """Return ``data``, and then the values of each argument, which may be a column's name.

    Those in a Dask dataframe are read together with the columns of ``data``.
    """
    values = {k: column(model, data, x) if isinstance(x, str) else x for k, x in given.items()}
    arrays = {f"{k}=": x for k, x in values.items() if x is not None and x is not True}
    if arrays and data is not None and not is_bambi_model(model):
        import_dask("data=")
        from pymc_tall.rows import frames

        data = dict(by_name(pm.modelcontext(model), data))
        frames.check_in_line(data | arrays)
        if labels := [k for k, x in arrays.items() if frames.is_frame(x)]:
            lazy = {k: x for k, x in (data | arrays).items() if frames.is_frame(x)}
            read = frames.together(lazy, labels)
            values |= {k.rstrip("="): read.pop(k) for k in labels}
            data |= read
    named = (
        pd.Series(np.asarray(x), name=name) if isinstance(name, str) and np.ndim(x) == 1 else x
        for name, x in zip(given.values(), values.values())
    )
    return data, *named


def per_row(argument: str, given: Any, n: int) -> np.ndarray:
    """Return an argument that is an array of n values."""
    values = np.asarray(given)
    if values.shape != (n,):
        raise ValueError(
            f"{argument} must have one value for each of {n:,} rows, not {values.shape}."
        )
    if (is_missing := pd.isna(values)).any():
        raise ValueError(
            f"Row {is_missing.argmax()} of {argument} is missing. Drop it or fill it in."
        )
    return values


def group_codes(argument: str, given: Any, n: int) -> tuple[np.ndarray, pd.Index]:
    """Return each row's group as a number, and the groups' sorted labels."""
    codes, labels = pd.factorize(per_row(argument, given, n), sort=True)
    return codes, pd.Index(labels, name=getattr(given, "name", None) or "group")
