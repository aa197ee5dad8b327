"""Choose between a proxy and full passes, before any pass is spent on the wrong one."""

from pymc_tall._errors import NotTallError
from pymc_tall.fit.explore import Job, NoProxyError
from pymc_tall.fit.groups.rows import LARGE_GROUP
from pymc_tall.fit.groups.setup import on_groups
from pymc_tall.fit.result import Setup
from pymc_tall.fit.setup import on_proxy

_MANY_EFFECTS = 50  # fewer cost a proxy little, however small their groups
_FEW_ROWS = 100  # for each parameter: the residuals are then too large to subsample
_MOST_FOR_A_PROXY = 100_000  # parameters; a pilot keeps hundreds of draws of them
_LATENT = 2  # rows for each effect, below which every row would be exact


def set_up(job: Job) -> Setup:
    """Set up in the way that the rows for each effect show to be cheaper."""
    n, d = job.model.n_rows, len(job.model.parameters.initial)
    effects, reason = min(int((~job.is_dense).sum()), d), ""
    if effects >= _MANY_EFFECTS and n < LARGE_GROUP * effects or d > _MOST_FOR_A_PROXY:
        reason = f"{effects:,} effects have only {n:,} rows, or {n / max(effects, 1):,.1f} for each"
    elif n < _FEW_ROWS * d:
        reason = f"the rows are only {n / d:,.1f} times as many as the parameters"
    if n and reason and job.may_read_all:
        return on_groups(job, reason)
    if d > _MOST_FOR_A_PROXY or (effects > LARGE_GROUP and n < _LATENT * effects):
        remedy = "Use ConfidenceMH or ExactMH, with their default proposal and proxy"
        if job.needs.full_passes:
            remedy = "The rows of data= are too many for that. Put them in the model, in memory"
        raise NotTallError(
            f"The model has {d:,} parameters for {n:,} rows, so every draw must visit "
            f"every row. {remedy}."
        )
    try:
        return on_proxy(job)
    except NoProxyError:
        if not job.may_read_all:
            raise
    return on_groups(job, "no proxy fits this posterior", may_mix=False)
