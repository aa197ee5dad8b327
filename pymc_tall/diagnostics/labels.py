"""A label or a weight for each row, as users give them."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_tall.model.bambi_fit import is_bambi_model, kept_rows
from pymc_tall.model.graph.stand_ins import by_name


def with_labels(model: Any, data: Any, **given: Any) -> tuple:
    """Return ``data``, and then the values of each argument, which may name columns.

    Those in a Dask dataframe are read together with the columns of ``data``.
    """
    tables = _tables(model, data)
    parts: dict[tuple, Any] = {}  # by argument, and the name of the column if it has one
    for argument, x in given.items():
        names = [x] if isinstance(x, str) else x if isinstance(x, list | tuple) else ()
        if names and all(isinstance(n, str) and any(n in t for t in tables) for n in names):
            parts |= {(argument, n): next(t[n] for t in tables if n in t) for n in names}
        elif isinstance(x, str):
            raise ValueError(f"Neither the model nor its data has a column {x!r}. Pass its values.")
        elif hasattr(x, "columns") and x.ndim == 2:
            parts |= {(argument, name): x[name] for name in x.columns}
        elif x is not None and not np.isscalar(x):
            parts[argument, getattr(x, "name", None)] = x
    if data is not None:
        data, values = _read_together(
            model, data, {f"{k}={n or ''}": x for (k, n), x in parts.items()}
        )
        parts = dict(zip(parts, values))
    elif is_bambi_model(model) and model.dropna:
        kept = kept_rows(model)
        parts = {k: np.asarray(x)[kept] if len(x) == len(kept) else x for k, x in parts.items()}
    for argument in given:
        own = {name: np.asarray(x) for (k, name), x in parts.items() if k == argument}
        if len(own) > 1:
            given[argument] = pd.DataFrame(own)
        elif own:
            ((name, x),) = own.items()
            given[argument] = pd.Series(x, name=name) if x.ndim == 1 else x
    return data, *given.values()


def _tables(model: Any, data: Any) -> list:
    """Return what has columns: ``data``, and then Bambi's table or the model's ``pm.Data``."""
    given = [] if data is None else [_columns(data)]
    if is_bambi_model(model):
        return given or [model.data]
    shared = (x for x in pm.modelcontext(model).data_vars if hasattr(x, "get_value"))
    return [*given, {x.name: x.get_value(borrow=True) for x in shared}]


def _columns(data: Any) -> Any:
    return {name: data[name] for name in data.columns} if hasattr(data, "columns") else data


def _read_together(model: Any, data: Any, labels: dict[str, Any]) -> tuple[Any, list]:
    """For Bambi, all the columns are read, and ``data`` becomes a pandas table."""
    if is_bambi := is_bambi_model(model):
        columns = {name: x for name, x in _columns(data).items() if name in model.data} | labels
    elif labels:
        columns = dict(by_name(pm.modelcontext(model), data)) | labels
    else:
        return data, []
    if any(hasattr(x, "dask") for x in columns.values()):
        from pymc_tall.rows import frames

        frames.check_in_line(columns)
        lazy = {name: x for name, x in columns.items() if frames.is_frame(x)}
        if wanted := [name for name in lazy if is_bambi or name in labels]:
            columns |= frames.together(lazy, wanted)
    values = [columns.pop(name) for name in labels]
    if is_bambi and not isinstance(data, pd.DataFrame):
        data = pd.DataFrame({name: getattr(x, "array", x) for name, x in columns.items()})
    return data if is_bambi else columns, values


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
    if isinstance(given, pd.DataFrame):
        rows = pd.MultiIndex.from_arrays([per_row(argument, given[name], n) for name in given])
        codes = given.groupby(list(given)).ngroup().to_numpy()
        return codes, rows[np.unique(codes, return_index=True)[1]].set_names(list(given))
    codes, labels = pd.factorize(per_row(argument, given, n), sort=True)
    return codes, pd.Index(labels, name=getattr(given, "name", None) or "group")
