"""A model and its draws, ready for arithmetic on all rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm

from pymc_tall._compat import (
    as_groups,
    bambi_transforms,
    from_bambi,
    group,
    is_bambi_model,
    is_bambi_result,
)
from pymc_tall._errors import warn
from pymc_tall.chains.watch import disagreement
from pymc_tall.model.checks.refusals import check_variables
from pymc_tall.model.graph.inputs import has_centred_design, observed
from pymc_tall.model.graph.transforms import draws_of, unconstrain
from pymc_tall.model.reader import ModelReader
from pymc_tall.model.split import Split

_VERIFIED_DRAWS = 4  # each costs an evaluation of PyMC's logp, and probes add points around them


def in_pymc(idata: Any, model: Any, most: int, new_rows: bool) -> tuple[pm.Model, slice, Any]:
    """Return the PyMC model, which may be Bambi's, and up to ``most`` evenly spaced draws of it."""
    chains, draws = (idata["posterior"].sizes[dim] for dim in ("chain", "draw"))
    kept = slice(None, None, -(-draws // max(most // chains, 1)))
    posterior = idata["posterior"].isel(draw=kept)
    if is_bambi_model(model):
        spec, (model, posterior) = model, from_bambi(model, posterior)
        if new_rows and (learned := bambi_transforms(spec)) and not has_rows_of(idata, model):
            raise ValueError(
                f"The formula's {learned[0]}() takes its constants from the table, so this Bambi "
                "model is not the one that was fitted. Apply it to the columns beforehand."
            )
        return model, kept, posterior
    model = pm.modelcontext(model)
    if is_bambi_result(posterior) and has_centred_design(model):
        raise ValueError(
            "Bambi samples the intercept of centred predictors, and shifts it afterwards, "
            "so its draws are not those of its PyMC model. Pass the bambi.Model itself."
        )
    return model, kept, posterior


def evenly_spaced(count: int, total: int) -> np.ndarray:
    """Return up to ``count`` evenly spaced positions among ``total``."""
    return np.unique(np.linspace(0, total - 1, count).astype(int))


def has_rows_of(idata: Any, model: pm.Model) -> bool:
    """Say whether the result observed just what the model does."""
    stored = group(idata, "observed_data")
    return all(np.array_equal(stored.get(name, ()), y) for name, y in observed(model).items())


def column(given: Any, data: Any, name: str) -> Any:
    """Return a column of ``data=``, of Bambi's table, or of the model's ``pm.Data``."""
    for table in (data, given.data if is_bambi_model(given) else None):
        if table is not None and name in getattr(table, "columns", table):
            return table[name]
    model = None if is_bambi_model(given) else pm.modelcontext(given)
    if model is None or name not in [var.name for var in model.data_vars]:
        raise ValueError(f"Neither the model nor its data has a column {name!r}. Pass its values.")
    return model[name].get_value(borrow=True)


def failure_of(idata: Any, model: pm.Model) -> str | None:
    """Say which variable's chains disagree, if any do."""
    posterior = idata["posterior"]
    names = (rv.name for rv in model.free_RVs if rv.name in posterior)
    return disagreement({name: posterior[name].transpose("chain", "draw", ...) for name in names})


def warn_if_chains_disagree(idata: Any, model: pm.Model) -> None:
    """Warn of a result whose R-hat is bad."""
    if failure := failure_of(idata, model):
        warn(f"{failure}. The result is that of the draws, and may be far from the model's.")


@dataclass
class Draws:
    """A result, with evenly spaced draws in the terms of a PyMC model."""

    idata: Any
    model: pm.Model
    data: Any
    kept: slice  # of the draws
    thetas: np.ndarray  # (chain, draw, parameter)

    @classmethod
    def of(
        cls,
        idata: Any,
        model: Any,
        data: Any,
        most: int,
        allow_discrete: bool = False,
        new_rows: int | None = None,
    ) -> "Draws":
        """Keep up to ``most`` draws. ``new_rows`` is a seed for the effects of new groups."""
        idata = as_groups(idata)
        model, kept, posterior = in_pymc(idata, model, most, new_rows is not None)
        check_variables(model, allow_discrete)
        thetas = unconstrain(model, draws_of(model, posterior, new_rows))
        if not np.isfinite(thetas).all():
            chain, draw = np.argwhere(~np.isfinite(thetas))[0, :2]
            raise ValueError(
                f"Draw {draw * kept.step} of chain {chain} is NaN, or outside the support."
            )
        return cls(idata, model, data, kept, thetas)

    @property
    def flat(self) -> np.ndarray:
        """The draws of all chains, as (draw, parameter)."""
        return self.thetas.reshape(-1, self.thetas.shape[-1])

    def spaced(self, count: int) -> np.ndarray:
        """Return up to ``count`` evenly spaced positions in ``flat``."""
        return evenly_spaced(count, len(self.flat))

    @cached_property
    def reader(self) -> ModelReader:
        """The reader of the model."""
        return ModelReader(self.model, self.data, allow_discrete=True)

    def split(self) -> Split:
        """Return the model's split, checked against PyMC's logp at and around some draws."""
        split = self.reader.split()
        self.reader.verify(split, self.flat[self.spaced(_VERIFIED_DRAWS)])
        return split
