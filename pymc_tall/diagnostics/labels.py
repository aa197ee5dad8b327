"""A label or a weight for each row, as users give them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd


def per_row(argument: str, given: Any, n: int, column: Callable[[str], Any]) -> np.ndarray:
    """Return an argument that is an array of n values, or the name of a column of them."""
    values = np.asarray(column(given) if isinstance(given, str) else given)
    if values.shape != (n,):
        raise ValueError(
            f"{argument} must have one value for each of {n:,} rows, not {values.shape}."
        )
    if (is_missing := pd.isna(values)).any():
        raise ValueError(
            f"Row {is_missing.argmax()} of {argument} is missing. Drop it or fill it in."
        )
    return values


def group_codes(
    argument: str, given: Any, n: int, column: Callable[[str], Any]
) -> tuple[np.ndarray, pd.Index]:
    """Return each row's group as a number, and the groups' sorted labels."""
    codes, labels = pd.factorize(per_row(argument, given, n, column), sort=True)
    name = given if isinstance(given, str) else getattr(given, "name", None)
    return codes, pd.Index(labels, name=name or "group")
