"""``sample_shards``: deal, sample in Dask tasks, combine, check."""

import time
from contextlib import nullcontext
from typing import Any

import numpy as np
import pymc as pm

from pymc_tall._errors import NotTallError, import_dask, recording, warn
from pymc_tall._provenance import attributes
from pymc_tall.fit.search.feasible import feasible
from pymc_tall.kernels.density import quietly
from pymc_tall.kernels.propose.adaptation import blas_threads
from pymc_tall.model.bambi_fit import pymc_model
from pymc_tall.model.reader import ModelReader
from pymc_tall.model.split import Split
from pymc_tall.proxy.likelihood import Likelihood
from pymc_tall.shards import centres, concerns, gaussian, kernel_products
from pymc_tall.shards.propagation import propagate
from pymc_tall.shards.runs import Runs
from pymc_tall.steps import arguments
from pymc_tall.steps.playback import as_result
from pymc_tall.steps.request import warn_of_row_deterministics

# Of subposteriors, whose product is the posterior.
_PRODUCTS = {
    "consensus": gaussian.consensus,
    "parametric": gaussian.parametric,
    "nonparametric": kernel_products.nonparametric,
    "semiparametric": kernel_products.semiparametric,
}
_CENTRES = {"median": centres.median, "wasp": centres.wasp}
_MOST_PARAMETERS = 500  # each shard's covariance is estimated from its draws
_FEWEST_DRAWS = 4000  # for those estimates, however few the user wants
_DRAWS_PER_PARAMETER = 20  # so that the noise in a covariance is small beside its eigenvalues
_CHECKED_DRAWS = 40  # each costs a gradient of all rows, and a bias shows in far fewer than all


def sample_shards(
    model: pm.Model | None = None,
    *,
    shards: int,
    combine: str = "consensus",
    data: Any = None,
    client: Any = None,
    draws: int = 1000,
    chains: int = 4,
    random_seed: Any = None,
    progressbar: bool = True,
    var_names: list[str] | None = None,
    idata_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Deal the rows at random into shards, sample each in a Dask task, and combine the draws.

    Every combiner is approximate. For data beyond memory, prefer ``ConfidenceMH(data=...)``.

    Parameters
    ----------
    model : pymc.Model or bambi.Model, optional
        By default, the model of the enclosing ``with`` block.
    shards : int
        How many, at least 2. A shard's rows must fit in the memory of a worker.
    combine : str, default "consensus"
        "consensus", "parametric", "nonparametric", "semiparametric" or "ep" approximate the product
        of shard posteriors that each have 1/S of the prior. "median" and "wasp" find a centre among
        shard posteriors that each count their rows S times. "ep" samples every shard four times.
    data : dataframe or dict, optional
        The real rows, by the names of ``pm.Data`` stand-ins; see `ConfidenceMH`.
    client : distributed.Client, optional
        By default, whatever scheduler Dask would use.
    draws, chains : int
        The shape of the result. Shards tune themselves.
    random_seed : int or numpy.random.Generator, optional
        Fixes the deal and the draws.
    progressbar : bool, default True
        Whether to show a progress bar.
    var_names, idata_kwargs : optional
        As in ``pm.sample``.

    Returns
    -------
    DataTree or InferenceData
        As from ``pm.sample``.

    Raises
    ------
    NotTallError
        If the model is not a base plus a sum over rows, or has more than 500 parameters.
    BadDataError
        If a row cannot be used, or ``data`` does not fit the model.

    Warns
    -----
    TallWarning
        If the shards disagree, or the gradient of all rows shows the result to be off.
    """
    started, model = time.perf_counter(), pymc_model(model)
    shards = arguments.count("shards", shards, least=2)
    combine = arguments.choice("combine", combine, (*_PRODUCTS, *_CENTRES, "ep"))
    draws, chains = arguments.count("draws", draws), arguments.count("chains", chains)
    rng = np.random.default_rng(random_seed)
    dask = import_dask("sample_shards")
    scheduler = dask.config.set(scheduler=client) if client else nullcontext()
    with scheduler, recording() as said, blas_threads().limit(limits=1), quietly():
        reader = ModelReader(model, data)
        split = reader.split(adjustable=True)
        warn_of_row_deterministics(model, reader.row_deterministics(), var_names, chains, draws)
        _check(split, shards)
        d = len(split.parameters.initial)
        shape = chains, max(draws, -(-max(_FEWEST_DRAWS, _DRAWS_PER_PARAMETER * d) // chains))
        runs = Runs(split, shards, combine in _CENTRES, shape, rng, progressbar)
        first = runs.sample(np.zeros((shards, d, d)), np.zeros((shards, d)))
        problems = list(concerns.about_shards(runs.latest, runs.likelihood_power))
        if combine == "ep":
            thetas = propagate(first, runs.sample, rng)
        else:
            thetas = (_PRODUCTS | _CENTRES)[combine](first, rng)
        some = thetas[:: len(thetas) // _CHECKED_DRAWS]
        reader.verify(split, some[[0, -1]])
        if combine != "median":  # which is not meant to be the posterior
            problems += concerns.about_result(thetas, some, split.gradients(some))
        if problems:
            warn(
                f"The shards disagree too much to be combined by {combine!r}: {'; '.join(problems)}. "
                "Look for corrupt rows, use fewer shards, or use ConfidenceMH, which also takes data=."
            )
    stats = [{"rows_read": r, "total_rows": split.n_rows} for r in runs.rows_read[:, :draws].flat]
    thetas = thetas.reshape(*shape, d)[:, :draws]
    plan = f"{shards} shards, combined by {combine!r}"
    attrs: dict[str, Any] = attributes("sample_shards", "approximate", said, plan)
    attrs["sampling_time"] = time.perf_counter() - started
    options = {"var_names": var_names, "idata_kwargs": idata_kwargs}
    return as_result(model, split.parameters, thetas, stats, attrs, reader.left_out(), **options)


def _check(split: Split, shards: int) -> None:
    """Refuse what cannot be sharded. Name a bad row now, while it has its place in the whole."""
    if (d := len(split.parameters.initial)) > _MOST_PARAMETERS:
        raise NotTallError(
            f"The model has {d:,} parameters, and sample_shards takes {_MOST_PARAMETERS}. Use "
            "ConfidenceMH, which also takes data=."
        )
    if (fewest := min((term.rows.n for term in split.terms), default=0)) < 2 * shards:
        raise ValueError(f"{shards} shards are too many: a term has {fewest} rows to deal out.")
    feasible(split, Likelihood(split, 1.0), split.parameters.initial, np.random.default_rng(0))
