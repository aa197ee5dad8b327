"""A Bambi model in PyMC's terms. Bambi need not be installed."""

import sys
from copy import copy
from typing import Any

import numpy as np
import pymc as pm

from pymc_tall._errors import BadDataError


def is_bambi_model(model: Any) -> bool:
    """Say whether ``model`` is a ``bambi.Model``."""
    return isinstance(model, getattr(sys.modules.get("bambi"), "Model", ()))


def is_bambi_result(posterior: Any) -> bool:
    """Say whether Bambi has tidied these draws."""
    return posterior.attrs.get("modeling_interface") == "bambi"


def pymc_model(model: Any) -> pm.Model:
    """Return the model given, that of the context, or the one that Bambi's ``fit`` will sample."""
    if not is_bambi_model(model):
        return pm.modelcontext(model)
    rows = np.flatnonzero(kept_rows(model))
    for component in model.conditional_parameters.values():
        for name, term in component.terms.items():  # centring would spread a NaN to every row
            check_finite(name, getattr(term, "predictor", term.data), rows)
    if not model.built:
        model.build()
    return model.backend.model


def check_finite(name: str, design: np.ndarray, rows: Any) -> None:
    """Raise if a term's columns are not all finite. The ``rows`` are their places in the table."""
    if (is_bad := ~np.isfinite(design.reshape(len(design), -1)).all(axis=1)).any():
        raise BadDataError(
            f"The term {name!r} is NaN or infinite in row {rows[is_bad.argmax()]} of the table. Drop "
            "that row, or change the term."
        )


def kept_rows(spec: Any) -> np.ndarray:
    """Mark the rows of its table that ``dropna=True`` has left."""
    return spec.data[spec.response_term._response.data.columns].notna().all(axis=1).to_numpy()


def built(spec: Any) -> Any:
    """Return the model, or a copy of it if it has yet to be built."""
    pymc_model(spec := spec if spec.built else copy(spec))
    return spec


def as_sampled(spec: Any, posterior: Any) -> Any:
    """Undo what Bambi does to the draws: it shifts the intercept, and drops the offsets."""
    # Draws that have lost their attrs are Bambi's too. Those straight from a sampler are not.
    if not is_bambi_result(posterior) and "inference_library" in posterior.attrs:
        return posterior
    if not hasattr(spec, "_re_center_intercept"):
        raise ValueError("This Bambi cannot undo its changes to the draws. Use Bambi 0.21.")
    draws = posterior.to_dataset() if hasattr(posterior, "to_dataset") else posterior
    try:
        return spec._re_center_intercept({"posterior": draws})["posterior"]
    except KeyError as error:
        raise ValueError(
            f"The posterior lacks a term of the Bambi model ({error}). Pass the one fitted."
        ) from None
