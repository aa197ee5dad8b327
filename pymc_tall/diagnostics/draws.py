"""A model and its draws, ready for arithmetic on all rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm

from pymc_tall._compat import as_groups, from_bambi, is_bambi_model, is_bambi_result
from pymc_tall.chains.watch import disagreement
from pymc_tall.model.checks.refusals import check_variables
from pymc_tall.model.graph.inputs import has_centred_design
from pymc_tall.model.graph.transforms import unconstrain
from pymc_tall.model.reader import ModelReader
from pymc_tall.model.split import Split

_VERIFIED_DRAWS = 4  # each costs an evaluation of PyMC's logp, and probes add points around them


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
    ) -> "Draws":
        """Keep up to ``most`` draws. The model may be Bambi's."""
        idata = as_groups(idata)
        chains, draws = (idata["posterior"].sizes[dim] for dim in ("chain", "draw"))
        kept = slice(None, None, -(-draws // max(most // chains, 1)))
        posterior = idata["posterior"].isel(draw=kept)
        if is_bambi_model(model):
            model, posterior = from_bambi(model, posterior)
        else:
            model = pm.modelcontext(model)
            if is_bambi_result(posterior) and has_centred_design(model):
                raise ValueError(
                    "Bambi samples the intercept of centred predictors, and shifts it afterwards, "
                    "so its draws are not those of its PyMC model. Pass the bambi.Model itself."
                )
        check_variables(model, allow_discrete)
        thetas = unconstrain(model, posterior)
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
        return np.unique(np.linspace(0, len(self.flat) - 1, count).astype(int))

    def disagreement(self) -> str | None:
        """Say which variable's chains disagree, if any do."""
        posterior = self.idata["posterior"]
        names = (rv.name for rv in self.model.free_RVs if rv.name in posterior)
        return disagreement(
            {name: posterior[name].transpose("chain", "draw", ...) for name in names}
        )

    @cached_property
    def reader(self) -> ModelReader:
        """The reader of the model."""
        return ModelReader(self.model, self.data, allow_discrete=True)

    def split(self) -> Split:
        """Return the model's split, checked against PyMC's logp at and around some draws."""
        split = self.reader.split()
        self.reader.verify(split, self.flat[self.spaced(_VERIFIED_DRAWS)])
        return split
