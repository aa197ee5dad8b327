"""A fitted Bambi model on a new table, with the levels, knots and centring that it has learnt.

Bambi's own code makes the priors and the outcome, and evaluates each term on the new rows.
"""

from copy import copy
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from pymc_tall._errors import BadDataError
from pymc_tall.model.bambi_fit import check_finite, kept_rows

_CHUNK = 2**16  # rows of a term that are evaluated at a time
_FEW_KINDS = 1000  # of rows. A term with no more, such as a factor, is held once for each kind
_WITNESSES = 20  # fitted rows that go with each chunk, and must come out as they did


def on_table(spec: Any, table: pd.DataFrame, has_outcome: bool) -> pm.Model:
    """Return a PyMC model with the fitted one's variables, and further entries for new groups."""
    builders, rows = import_module("bambi.backend.terms"), _Table(spec, table)
    coords = {k: v for k, v in spec.backend.model.coords.items() if k != "__obs__"}
    codes = {}
    for component in spec.conditional_parameters.values():
        for term in component.group_specific_terms.values():
            dim = next(iter(builders.GroupSpecificTerm(term, True).coords))
            coords[dim], codes[term.name] = rows.groups(term.term)
    backend = copy(spec.backend)
    backend.components = {name: copy(x) for name, x in backend.components.items()}
    with pm.Model(coords=coords) as backend.model:
        backend.model.add_coord("__obs__", length=len(table))
        for x in backend.constant_components.values():
            x.build(backend, spec)
        for x in backend.distributional_components.values():
            x.output = _predictor(spec, x, rows, codes)
        y = builders.ResponseTerm(_response(spec, rows, has_outcome), spec.family).build(
            backend, spec
        )
        if is_ordinal(spec):
            _with_category_probabilities(backend.model, spec, y.owner.inputs[-1])
        backend.build_potentials(spec)
    return backend.model


def is_ordinal(spec: Any) -> bool:
    """Say whether the outcome has ordered categories."""
    return "threshold" in spec.marginal_parameters


def _with_category_probabilities(model: pm.Model, spec: Any, p: Any) -> None:
    """Bambi predicts these under the name that its PyMC model gives to the cumulative ones."""
    parent = spec.parameters[spec.family.likelihood.parent]
    model.deterministics.remove(model[name := parent.alias or parent.name])
    del model.named_vars[name]
    pm.Deterministic(name, p, dims=model.named_vars_to_dims.pop(name))


def _predictor(spec: Any, fitted: Any, rows: "_Table", codes: dict) -> Any:
    builders, component = import_module("bambi.backend.terms"), fitted.component
    extra = (1,) * bool(spec.response_term.coords)  # the axis of an outcome's categories
    total = pt.zeros((len(rows.table), *extra))
    if component.intercept_term:
        total += builders.InterceptTerm(component.intercept_term).build(spec)
    for term in component.offset_terms.values():
        total += rows.whole(term.term).reshape(-1, *extra)
    for term in component.common_terms.values():
        design, kinds = rows.design(term.term)
        if fitted.design_matrix_without_intercept is not None:
            design -= term.data.mean(axis=0)
        part = pt.dot(design, builders.CommonTerm(term).build(spec))
        total += part if kinds is None else part[kinds]
    for term in map(copy, component.hsgp_terms.values()):
        total += _gaussian_process(builders.HSGPTerm(term).build(spec), term, rows.whole(term.term))
    default = import_module("bambi.backend.utils").noncentered_default_for(spec, component.name)
    for term in component.group_specific_terms.values():
        effects = builders.GroupSpecificTerm(term, default).build(spec)[codes[term.name]]
        if len(term.coords) > 1:
            effects = (effects * pt.shape_padright(rows.whole(term.term.expr), len(extra))).sum(1)
        elif term.kind != "intercept":
            effects *= rows.whole(term.term.expr).reshape(-1, *extra)
        total += effects
    return total


def _gaussian_process(on_fitted_rows: Any, term: Any, x: np.ndarray) -> Any:
    """Building the term on the fitted rows has made its weights, and fixed its basis."""
    model, scale = pm.modelcontext(None), term.maximum_distance if term.scale_predictors else 1
    model.deterministics.remove(on_fitted_rows)
    weights = model[f"{on_fitted_rows.name}_weights"]
    if term.by_levels is None:
        return pt.dot(term.hsgp.prior_linearized((x - term.mean) / scale)[0].eval(), weights)
    by = x[:, -1].astype(int)
    x = (x[:, :-1] - term.mean[by]) / scale
    return sum(
        pt.dot(term.hsgp[level].prior_linearized(x)[0].eval() * (by == k)[:, None], weights[:, k])
        for k, level in enumerate(term.by_levels)
    )


class _Rows(np.ndarray):
    """Bambi squeezes the outcome, which would take the axis from a single row."""

    has_settings = False  # in further columns, which Bambi will take apart and squeeze again

    def squeeze(self, axis: Any = None) -> Any:  # type: ignore[override]
        new = self.reshape(len(self), *(n for n in self.shape[1:] if n > 1))
        return new if self.has_settings else np.asarray(new)


def _response(spec: Any, rows: "_Table", has_outcome: bool) -> SimpleNamespace:
    """Without an outcome, only the trials and the limits of truncation are read."""
    new, table = copy(spec.response_term), rows.table
    new.term, (part,) = copy(new.term), new.term.components
    flags = {k: v for k, v in vars(new).items() if k.startswith("is_")}
    has_settings = part.kind == "proportion" or new.is_truncated or new.is_constrained
    if has_settings and not has_outcome:
        table = table.assign(**{part.call.args[0].name: 0})
    if has_settings:
        value = part.call.eval(_Table(spec, table).columns(new.term), part.env)
        new.term.data = value.eval() if part.kind == "proportion" else value
    elif getattr(part, "reference", None) is not None and has_outcome:
        new.term.data = 1 * (rows.columns(new.term)[part.name] == part.reference).to_numpy()
    elif has_outcome or (new.coords and not new.categorical):  # counts hold their own total
        new.term.data = rows.whole(new.term).reshape(-1, *new.term.data.shape[1:])
    else:
        first = new.term.data[:1, 0] if any(flags.values()) else new.term.data[:1]
        new.term.data, flags = first.repeat(len(table), axis=0), dict.fromkeys(flags, False)
    data = np.asarray(new.data).view(_Rows)
    data.has_settings = has_settings or any(flags.values())
    return SimpleNamespace(data=data, name=new.name, alias=new.alias, **flags)


class _Table:
    """Evaluates formulae's terms on new rows."""

    def __init__(self, spec: Any, table: pd.DataFrame) -> None:
        self.table, kept = table, np.flatnonzero(kept_rows(spec))
        self._places = np.linspace(0, len(kept) - 1, _WITNESSES).astype(int)
        self._witnesses = spec.data.iloc[kept[self._places]]
        if not len(table):
            raise BadDataError("data has no rows.")

    def columns(self, term: Any) -> pd.DataFrame:
        """Return those that a term reads."""
        names = [name for name in self._witnesses if name in term.var_names]
        if missing := [name for name in names if name not in self.table]:
            raise BadDataError(f"data lacks the columns {missing}, which {term.name!r} reads.")
        for name in names:
            if (is_missing := self.table[name].isna().to_numpy()).any():
                raise BadDataError(
                    f"Row {is_missing.argmax()} of {name!r} is missing. Drop it or fill it in."
                )
        return self.table[names].reset_index(drop=True)

    def _kinds(self, term: Any) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the first row of each kind, and each row's kind."""
        columns, kinds = self.columns(term), np.zeros(len(self.table), int)
        for name in columns:
            kinds = pd.factorize(kinds * len(kinds) + pd.factorize(columns[name])[0])[0]
        return columns.iloc[np.unique(kinds, return_index=True)[1]], kinds

    def design(self, term: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """Return a term's matrix: for each kind of row, with the rows' kinds; or for each row."""
        rows, kinds = self._kinds(term)
        if has_many := len(rows) > min(_FEW_KINDS, len(kinds) / 2):
            rows = self.columns(term)
        fitted = term.data[self._places].reshape(_WITNESSES, -1)
        design = np.empty((len(rows), fitted.shape[1]))
        for start in range(0, len(rows), _CHUNK):
            chunk = rows[start : start + _CHUNK]
            joined = pd.concat([self._witnesses[rows.columns], chunk], ignore_index=True)
            for part in (part for part in term.components if part.kind == "categoric"):
                values = _values(part, joined)[_WITNESSES:]
                if (is_unknown := ~values.isin(part.levels)).any():
                    raise BadDataError(
                        f"Row {chunk.index[is_unknown.argmax()]} of {part.name!r} is "
                        f"{values[is_unknown].tolist()[0]!r}, but the fit knows only {part.levels}. "
                        "Drop that row. Only a group-specific term can take a new level."
                    )
            found = np.asarray(term.eval_new_data(joined), float).reshape(len(joined), -1)
            check_finite(term.name, found[_WITNESSES:], chunk.index)
            if not np.allclose(found[:_WITNESSES], fitted):
                raise BadDataError(
                    f"The term {term.name!r} reads other rows than its own, so a new table would "
                    "change it. Compute it as a column beforehand, or use center() or scale()."
                )
            design[start : start + _CHUNK] = found[_WITNESSES:]
        return design, None if has_many else kinds

    def whole(self, term: Any) -> np.ndarray:
        """Return a term's matrix for each row."""
        design, kinds = self.design(term)
        return design if kinds is None else design[kinds]

    def groups(self, term: Any) -> tuple[list[str], np.ndarray]:
        """Return the fitted groups and then the new ones, and each row's place among them."""
        rows, kinds = self._kinds(term.factor)
        words = []
        for part in term.factor.components:
            known = dict(zip(part.levels, part.contrast_matrix.labels))
            words.append([known.get(x, str(x)) for x in _values(part, rows)])
        labels = [":".join(x) for x in zip(*words)]
        groups = [*term.groups, *sorted(set(labels) - set(term.groups))]
        return groups, pd.Index(groups).get_indexer(labels)[kinds]


def _values(part: Any, rows: pd.DataFrame) -> pd.Index:
    """Return each row's level of a factor, which is a column or a call such as ``C(x)``."""
    x = part.call.eval(rows, part.env) if hasattr(part, "call") else rows[part.name]
    return pd.Index(np.asarray(x.data if hasattr(x, "contrast") else x))
