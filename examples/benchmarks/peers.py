"""Each sampler, set up as its documentation advises. Clocks include mode finding and compilation."""

import threading
import time
import timeit
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import arviz as az
import numpy as np
import psutil
import pymc as pm
from pymc.step_methods.compound import BlockedStep
from scipy import optimize
from workloads import PRIOR_SD

CHAINS, DRAWS = 4, 1000


@dataclass
class Run:
    """A sampler's time, and a summary of its draws."""

    seconds: float
    ess: float  # the smallest bulk ESS
    mean: np.ndarray
    sd: np.ndarray
    first: np.ndarray  # the draws of the first three scalars
    more: dict[str, float]

    @classmethod
    def of(cls, started: float, draws: np.ndarray) -> "Run":
        """Stop the clock, and summarise (chain, draw, scalar) draws."""
        seconds = time.perf_counter() - started
        ess = min(float(az.ess(x)) for x in np.moveaxis(draws, -1, 0))
        return cls(
            seconds, ess, draws.mean((0, 1)), draws.std((0, 1)), np.vstack(draws[..., :3]), {}
        )

    def gaps(self, truth: "Run") -> tuple[float, float]:
        """Return the largest error of a mean, in sds, and the largest relative error of an sd."""
        errors = (self.mean - truth.mean) / truth.sd, self.sd / truth.sd - 1
        return tuple(np.abs(errors).max(axis=1))


def draws_of(idata, model: pm.Model) -> np.ndarray:
    """Return the free variables as one (chain, draw, scalar) array."""
    blocks = [idata.posterior[rv.name].values for rv in model.free_RVs]
    return np.concatenate([b.reshape(*b.shape[:2], -1) for b in blocks], axis=-1)


@contextmanager
def peak_memory() -> Iterator[list[int]]:
    """Yield a list that gathers the resident memory of this process and its children."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02):
            with suppress(psutil.Error):
                sizes.extend(p.memory_info().rss for p in [process, *process.children()])

    threading.Thread(target=watch).start()
    try:
        yield sizes
    finally:
        done.set()


def ours(model: pm.Model, method: type, draws: int = DRAWS, seed: int = 1, **options) -> Run:
    """Run one of our steps."""
    started = time.perf_counter()
    with model:
        with peak_memory() as sizes:  # the peak is in set-up; later, PyMC copies the data
            step = method(**options)
        idata = pm.sample(
            draws, step=step, chains=CHAINS, cores=2, random_seed=seed, progressbar=False
        )
    run = Run.of(started, draws_of(idata, model))
    rows = float(idata.sample_stats["rows_read"].mean())
    run.more = {"rows": rows, "MB": (max(sizes) - sizes[0]) / 1e6}
    run.more |= {"set-up's passes": step.plan.passes, "set-up's seconds": step.plan.seconds}
    return run


class _Idle(BlockedStep):
    """A step that does nothing."""

    stats_dtypes_shapes: dict = {}

    def __init__(self, vars) -> None:
        self.vars = vars

    def step(self, point):
        return point, [{}]


def nothing(model: pm.Model) -> Run:
    """Time ``pm.sample`` itself, which no step can beat. The ESS is left as NaN."""
    started = time.perf_counter()
    with model:
        options = {"chains": CHAINS, "cores": 2, "progressbar": False}
        idata = pm.sample(DRAWS, tune=200, step=_Idle(model.value_vars), **options)
    return Run.of(started, draws_of(idata, model) * np.nan)


def laplace(model: pm.Model) -> Run:
    """Draw from a Gaussian at the mode: BFGS, then differences of PyMC's gradient."""
    started, point = time.perf_counter(), model.initial_point()
    function = model.logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})
    n = len(model["x"].get_value(borrow=True))
    start = np.concatenate([np.ravel(x) for x in point.values()])
    options = {"gtol": 0.003 / n**0.5, "ftol": 0, "maxiter": 500}
    found = optimize.minimize(
        lambda theta: [-x / n for x in function(theta)],
        start,
        jac=True,
        method="L-BFGS-B",
        options=options,
    )
    precision = optimize.approx_fprime(found.x, lambda theta: -function(theta)[1].copy(), 1e-6)
    covariance = np.linalg.inv((precision + precision.T) / 2)
    draws = np.random.default_rng(1).multivariate_normal(found.x, covariance, (CHAINS, DRAWS))
    is_log = np.concatenate([np.full(x.size, name.endswith("_log__")) for name, x in point.items()])
    draws[..., is_log] = np.exp(draws[..., is_log])
    return Run.of(started, draws)


def _jax():
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax


def _log_prior(beta):
    return -0.5 * (beta @ beta) / PRIOR_SD**2


def _log_likelihood(beta, row):
    eta = row[0] @ beta
    return row[1] * eta - _jax().nn.softplus(eta)


def _mode(data) -> tuple[np.ndarray, np.ndarray]:
    """Return the mode of the logistic regression, and the posterior's precision there."""
    jax, (n, d) = _jax(), data[0].shape

    def loss(beta, data):
        return -(_log_prior(beta) + _log_likelihood(beta, data).sum()) / n

    objective = jax.jit(jax.value_and_grad(loss))
    options = {"gtol": 0.01 / n**0.5, "ftol": 0}  # to about 0.02 sd
    mode = optimize.minimize(objective, np.zeros(d), (data,), "L-BFGS-B", True, options=options).x
    x = np.asarray(data[0][:20_000])
    p = 1 / (1 + np.exp(-x @ mode))
    return mode, (x.T * p * (1 - p)) @ x * n / len(x)


def hmcecs(x: np.ndarray, y: np.ndarray) -> Run:
    """Run NumPyro's HMCECS with its Taylor proxy at the mode, on subsamples of 1,000 rows."""
    import numpyro
    from numpyro import distributions, infer

    numpyro.set_host_device_count(CHAINS)
    jax, started = _jax(), time.perf_counter()
    data = jax.device_put((x, y))

    def model(x, y):
        beta = numpyro.sample(
            "beta", distributions.Normal(0, PRIOR_SD).expand(x.shape[1:]).to_event(1)
        )
        with numpyro.plate("rows", len(y), subsample_size=1000) as rows:
            numpyro.sample("y", distributions.Bernoulli(logits=x[rows] @ beta), obs=y[rows])

    mode = {"beta": jax.numpy.asarray(_mode(data)[0])}
    inner = infer.NUTS(model, init_strategy=infer.init_to_value(values=mode))
    kernel = infer.HMCECS(inner, num_blocks=100, proxy=infer.HMCECS.taylor_proxy(mode))
    mcmc = infer.MCMC(
        kernel, num_warmup=500, num_samples=DRAWS, num_chains=CHAINS, progress_bar=False
    )
    mcmc.run(jax.random.key(1), *data)
    return Run.of(started, np.asarray(mcmc.get_samples(group_by_chain=True)["beta"]))


def _blackjax_chain(data, draws: int, thinning: int | None = None):
    """Return a compiled function from a key and the data to a chain's draws."""
    import blackjax
    from blackjax.sgmcmc import gradients

    jax, n = _jax(), len(data[1])
    mode, precision = _mode(data)
    low, high = np.linalg.eigvalsh(precision)[[0, -1]]
    step_size = 0.03 / high  # BlackJAX's is half of Welling and Teh's ε
    thinning = thinning or int(1.4 / (step_size * low))  # for our own autocorrelation, of 0.25

    def chain(key, data):
        plain = gradients.grad_estimator(_log_prior, _log_likelihood, n)
        sgld = blackjax.sgld(gradients.control_variates(plain, mode, data))

        def step(beta, key):
            rows, noise = jax.random.split(key)
            rows = jax.random.randint(rows, (100,), 0, n)
            return sgld.step(noise, beta, (data[0][rows], data[1][rows]), step_size), None

        def draw(beta, key):
            return (jax.lax.scan(step, beta, jax.random.split(key, thinning))[0],) * 2

        return jax.lax.scan(draw, mode, jax.random.split(key, draws))[1]

    return jax.jit(chain)


def blackjax_sgld(x: np.ndarray, y: np.ndarray) -> Run:
    """Run BlackJAX's SGLD with control variates, from the mode, on batches of 100."""
    jax, started = _jax(), time.perf_counter()
    data = jax.device_put((x, y))
    chain = _blackjax_chain(data, DRAWS + 20)
    with ThreadPoolExecutor(2) as pool:
        chains = pool.map(lambda k: np.asarray(chain(jax.random.key(k), data)), range(CHAINS))
    return Run.of(started, np.array(list(chains))[:, 20:])


def blackjax_step_time(x: np.ndarray, y: np.ndarray, steps: int) -> float:
    """Return the seconds that a step of BlackJAX's SGLD takes, once it is compiled."""
    jax = _jax()
    data = jax.device_put((x, y))
    chain = _blackjax_chain(data, 100, steps // 100)
    times = timeit.repeat(lambda: np.asarray(chain(jax.random.key(0), data)), number=1, repeat=6)
    return min(times) / steps
