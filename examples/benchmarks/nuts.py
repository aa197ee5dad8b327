"""nutpie, run for real or estimated.

An estimate is its compilation, plus its gradient count times the measured time of a gradient, over
two cores. The count and the ESS come from a real run on a twin of the model, with the same geometry
and without the rows: by default, its likelihood is the quadratic expansion of the true one.
"""

import time

import numpy as np
import nutpie
import pymc as pm
from peers import CHAINS, Run, draws_of
from scipy import sparse
from scipy.special import expit
from threadpoolctl import threadpool_limits


def _sample(compiled, adaptation: str, chains: int = CHAINS):
    options = {"chains": chains, "cores": 2, "seed": 1, "progress_bar": False}
    with threadpool_limits(1):  # or each chain starts BLAS threads, and runs 2.7 times slower
        return nutpie.sample(compiled, adaptation=adaptation, **options)


def real(model: pm.Model, adaptation: str, chains: int) -> Run:
    """Run nutpie."""
    started = time.perf_counter()
    idata = _sample(nutpie.compile_pymc_model(model), adaptation, chains)
    run = Run.of(started, draws_of(idata, model))
    run.more = {"gradients a draw": float(idata.sample_stats["n_steps"].mean())}
    return run


def compilation(model: pm.Model) -> float:
    """Return the seconds that nutpie takes to compile a model."""
    started = time.perf_counter()
    nutpie.compile_pymc_model(model)
    return time.perf_counter() - started


@threadpool_limits.wrap(limits=1)
def gradient_time(model: pm.Model) -> float:
    """Return the seconds that PyMC's compiled gradient takes on one core of an idle machine."""
    function = model.logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})
    theta = np.concatenate([np.ravel(x) for x in model.initial_point().values()]) + 0.1
    times: list[float] = []
    while len(times) < 4 or (sum(times[1:]) < 1.5 and len(times) < 1000):
        started = time.perf_counter()
        function(theta)
        times.append(time.perf_counter() - started)
    return float(np.median(times[1:]))


def _twin(model: pm.Model) -> pm.Model:
    """Return the model with its logistic likelihood replaced by a Gaussian in the coefficients."""
    x, y = model["x"].get_value(borrow=True), model.rvs_to_values[model.observed_RVs[0]].eval()
    names = ["beta"]
    if "by_dest" in model:
        groups = [model[name].get_value() for name in ("carrier_code", "dest_code")]
        x = sparse.hstack([x, *(sparse.eye(g.max() + 1, format="csr")[g] for g in groups)]).tocsr()
        names = ["b", "by_carrier", "by_dest"]
    phi = np.zeros(x.shape[1])
    for _ in range(6):
        p = expit(x @ phi)
        weighted = (
            x.multiply((p * (1 - p))[:, None]) if sparse.issparse(x) else (x.T * (p * (1 - p))).T
        )
        precision, slope, anchor = sparse.csr_array(x.T @ weighted).toarray(), x.T @ (y - p), phi
        phi = phi + np.linalg.solve(precision + np.eye(len(phi)), slope - phi)
    twin = pm.model.fgraph.clone_model(model)
    twin.observed_RVs.clear()
    with twin:
        h = pm.math.concatenate([twin[name] for name in names]) - anchor
        pm.Potential("rows", h @ slope - h @ precision @ h / 2)
    return twin


def estimate(model: pm.Model, adaptation: str, twin: pm.Model | None = None) -> Run:
    """Estimate nutpie's run."""
    started, compiling, twin = time.perf_counter(), compilation(model), twin or _twin(model)
    idata = _sample(nutpie.compile_pymc_model(twin), adaptation)
    count = sum(int(idata[g]["n_steps"].sum()) for g in ("warmup_sample_stats", "sample_stats"))
    run, seconds = Run.of(started, draws_of(idata, twin)), gradient_time(model)
    run.seconds, run.more = (
        compiling + count * seconds / 2,
        {"gradients": count, "gradient": seconds},
    )
    return run
