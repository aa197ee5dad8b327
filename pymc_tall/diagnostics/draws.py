"""A model and its draws, ready for arithmetic on all rows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm

from pymc_tall._compat import as_groups
from pymc_tall._errors import NotTallError, warn
from pymc_tall.chains.watch import disagreement
from pymc_tall.model.bambi_fit import as_sampled, built, is_bambi_model, is_bambi_result
from pymc_tall.model.checks.refusals import check_variables
from pymc_tall.model.graph.inputs import has_centred_design
from pymc_tall.model.graph.transforms import draws_of, unconstrain
from pymc_tall.model.reader import ModelReader
from pymc_tall.model.split import Split

_VERIFIED_DRAWS = 4  # each costs an evaluation of PyMC's logp, and probes add points around them


def in_pymc(idata: Any, model: Any, most: int) -> tuple[pm.Model, slice, Any]:
    """Return the PyMC model, which may be Bambi's, and up to ``most`` evenly spaced draws of it."""
    chains, draws = (idata["posterior"].sizes[dim] for dim in ("chain", "draw"))
    kept = slice(None, None, -(-draws // max(most // chains, 1)))
    posterior = idata["posterior"].isel(draw=kept)
    if is_bambi_model(model):
        return (spec := built(model)).backend.model, kept, as_sampled(spec, posterior)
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
    offered: Sequence = ()  # the value variables to integrate out, where that can be done
    must: bool = False  # whether all of them are
    thetas: np.ndarray = field(init=False)  # (chain, draw, parameter)

    @classmethod
    def of(
        cls, idata: Any, model: Any, data: Any, most: int, allow_discrete: bool = False
    ) -> "Draws":
        """Keep up to ``most`` draws. Latent values are integrated out, as a step would."""
        model, kept, posterior = in_pymc(idata := as_groups(idata), model, most)
        fit = cls(idata, model, data, kept, model.value_vars)
        check_variables(model, allow_discrete, fit.latent)
        return fit.at(draws_of(model, posterior, skipped=fit.latent))

    def at(self, values: dict) -> "Draws":
        """Take the ``values`` of the free variables."""
        self.thetas = thetas = unconstrain(self.model, values)
        if not np.isfinite(thetas).all():
            chain, draw = np.argwhere(~np.isfinite(thetas))[0, :2]
            raise ValueError(
                f"Draw {draw * self.kept.step} of chain {chain} is NaN, or outside the support."
            )
        return self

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
        return ModelReader(self.model, self.data, True, self.offered, self.must)

    @cached_property
    def latent(self) -> list:
        """The value variables that are integrated out."""
        with suppress(NotTallError):  # whoever needs the reader will meet this again
            return self.reader.latent
        return []

    def split(self) -> Split:
        """Return the model's split, checked against PyMC's logp at and around some draws."""
        split = self.reader.split()
        self.reader.verify(split, self.flat[self.spaced(_VERIFIED_DRAWS)])
        return split
