"""A fit, carried over to the rows that are to be predicted, scored or checked."""

from contextlib import suppress
from typing import Any

import numpy as np
import pymc as pm

from pymc_tall._compat import as_groups, group
from pymc_tall._errors import NotTallError
from pymc_tall.diagnostics import belonging
from pymc_tall.diagnostics.draws import Draws, warn_if_chains_disagree
from pymc_tall.diagnostics.restored import by_row, holds_fitted_rows, restored
from pymc_tall.model.bambi_fit import built, is_bambi_model, kept_rows, pymc_model
from pymc_tall.model.bambi_table import is_ordinal, on_table
from pymc_tall.model.graph.inputs import observed
from pymc_tall.model.graph.transforms import Novelty, draws_of

_ENOUGH_DRAWS = 500  # to see whether they are a model's


class NewRows:
    """A PyMC ``model`` of those rows, its ``data``, and the draws of its free variables.

    New rows have latent values of their own, which have no draws. With ``integrate``, no rows do.
    """

    def __init__(
        self,
        idata: Any,
        model: Any,
        data: Any,
        most: int,
        seed: int,
        has_outcome: bool = True,
        integrate: bool = False,
    ) -> None:
        self.idata, self.data = as_groups(idata), data
        spec = built(model) if is_bambi_model(model) else None
        fitted = pymc_model(spec or model)
        skipped = [] if spec else by_row(self.idata, fitted)
        if skipped and data is None and not integrate:
            is_new, draws = not holds_fitted_rows(self.idata, fitted), self.idata["posterior"]
            skipped = [x for x in skipped if is_new and fitted.values_to_rvs[x].name not in draws]
        self._skipped = skipped
        self.model, self.kept, posterior = restored(self.idata, spec or fitted, most, seed, skipped)
        if spec:
            _check_is_the_fitted(self.idata, spec, data is None)
            if data is not None or is_ordinal(spec):
                table = spec.data[kept_rows(spec)] if data is None else data
                self.model, self.data = on_table(spec, table, has_outcome), None
        warn_if_chains_disagree(self.idata, self.model)
        lengths = {len(y) for y in group(self.idata, "observed_data").values() if y.ndim}
        is_other = data is not None or has_other_outcomes(self.idata, self.model)
        novelty = Novelty(seed, lengths, is_other)
        self.values = draws_of(self.model, posterior, novelty, self._skipped)

    def draws(self) -> Draws:
        """Return them, ready for arithmetic on all rows."""
        fit = Draws(self.idata, self.model, self.data, self.kept, self._skipped, must=True)
        return fit.at(self.values)


def has_other_outcomes(idata: Any, model: pm.Model) -> bool:
    """Say whether the result shows that it has observed other values than the model does."""
    stored = group(idata, "observed_data")
    pairs = ((stored[name].values, y) for name, y in observed(model).items() if name in stored)
    return any(not np.array_equal(then, np.atleast_1d(now)) for then, now in pairs)


def _check_is_the_fitted(idata: Any, spec: Any, is_its_table_used: bool) -> None:
    """A Bambi model of another table has learnt other levels, knots and centres."""
    remedy = (
        "A Bambi model of another table has other levels, knots and centring than the draws. Pass "
        "the model that was fitted, and the new table as data=."
    )
    if has_other_outcomes(idata, spec.backend.model):
        raise ValueError(f"This model's rows are not those of the result. {remedy}")
    # It may have the same outcomes, and other predictors.
    if is_its_table_used and not spec.backend.fit and group(idata, "observed_data"):
        try:
            with suppress(NotTallError):
                belonging.checked_split(Draws.of(idata, spec, None, _ENOUGH_DRAWS, True))
        except ValueError as error:
            raise ValueError(
                f"The draws are not from this model and its table. {remedy}"
            ) from error
