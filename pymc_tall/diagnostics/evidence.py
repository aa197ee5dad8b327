"""The model's evidence, by bridge sampling in each mode (Meng & Wong 1996).

Half of the draws fit a Gaussian g. With w = p / g at the other half and at as many draws from g,
the evidence Z solves  mean_g[w / (w + Z)] = mean_p[Z / (w + Z)].
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg, optimize, special

from pymc_tall._errors import warn
from pymc_tall._streams import stream
from pymc_tall.diagnostics import belonging
from pymc_tall.diagnostics.draws import Draws, failure_of
from pymc_tall.fit.cost import UNUSUAL
from pymc_tall.fit.job import Job
from pymc_tall.fit.search.modes import Search
from pymc_tall.kernels.density import quietly
from pymc_tall.kernels.propose.adaptation import autocorrelations
from pymc_tall.model.checks.probes import logps
from pymc_tall.model.split import Split

_MOST_DRAWS = 8000
_ROW_VALUES = 3e8  # that may be computed: a few seconds
_FEWEST_POINTS = 100  # of each kind, whatever they cost; and the fewest draws that make a mode
_FAR = 10  # in log(w / Z): further out, a point has no weight on one side
_LARGEST_SE = 0.5  # beyond it, the standard error is itself too low more often than not


@dataclass(frozen=True)
class Evidence:
    """The result of `evidence`.

    Attributes
    ----------
    log_evidence : float
        The logarithm of the marginal likelihood.
    se : float
        Its Monte Carlo standard error.
    reliable : bool
        False if a `TallWarning` has said why the estimate cannot be trusted.
    """

    log_evidence: float
    se: float
    reliable: bool


def evidence(idata: Any, model: Any = None, *, random_seed: int = 0, data: Any = None) -> Evidence:
    """Estimate the marginal likelihood, from any sampler's draws and a few passes over the rows.

    It is the integral of PyMC's density, so a Potential counts as it is written, and an ordered
    prior without the constant that would make it integrate to 1. The difference between two models'
    values is the logarithm of their Bayes factor.

    Parameters
    ----------
    idata : DataTree or InferenceData
        A result that holds the model's free variables, but for latent ones. Each mode is weighed by
        itself, so the shares of the draws need not be right.
    model : pymc.Model or bambi.Model, optional
        By default, the model of the enclosing ``with`` block.
    random_seed : int, default 0
        For the draws from the Gaussian fits.
    data : dataframe or dict, optional
        The real rows, if the step was given ``data``.

    Returns
    -------
    Evidence
        ``log_evidence``, its ``se``, and whether it is ``reliable``.

    Raises
    ------
    ValueError
        If a prior is improper, or the draws are not from this model and these rows.

    Warns
    -----
    TallWarning
        If no Gaussian fits the draws, their chains disagree, they miss a mode, or they are not this
        posterior's.
    """
    draws, rng = Draws.of(idata, model, data, _MOST_DRAWS), stream(random_seed, "evidence")
    with quietly():
        if improper := draws.reader.improper():
            raise ValueError(
                f"The priors of {improper} are improper, so the model has no evidence. Give each a "
                "proper prior, or compare models with pymc_tall.loo."
            )
        belonging.check_rows(draws, split := draws.split())
        belonging.check_logp(draws, lambda thetas: logps(split, thetas))
        search = Search(Job(split, prior_draws=draws.reader.prior_draws))
        middle = np.angle(
            np.exp(1j * draws.thetas[..., is_angle := split.parameters.is_angle]).sum(axis=(0, 1))
        )

        def turned(thetas: np.ndarray) -> np.ndarray:
            """Bring each angle into the one turn that is centred on the draws."""
            new = thetas.copy()
            new[..., is_angle] -= 2 * np.pi * np.round((new[..., is_angle] - middle) / (2 * np.pi))
            return new

        thetas = turned(draws.thetas)
        peaks = turned(
            np.array(
                [mode.peak.theta for mode in search.modes] if search.modes[1:] else [thetas[0, 0]]
            )
        )
        owners = _owners(peaks, thetas)
        parts = [
            _Part(split, peaks, k, thetas[owners == k], rng)
            for k in range(len(peaks))
            if (owners == k).sum() >= _FEWEST_POINTS
        ]
        if not parts:
            raise ValueError(f"The evidence needs at least {_FEWEST_POINTS} draws in one mode.")
        points = np.vstack([part.points for part in parts])
        values = np.where((turned(points) == points).all(axis=1), logps(split, points), -np.inf)
        each = np.split(values, np.cumsum([len(part.points) for part in parts])[:-1])
        logs, errors, gaps = np.transpose([part.bridge(own) for part, own in zip(parts, each)])
        total, se = special.logsumexp(logs), np.linalg.norm(special.softmax(logs) * errors)
        masses = special.softmax(search.log_masses)
        missed = sum(
            masses[k] for k in range(len(peaks)) if all(part.number != k for part in parts)
        )
    is_foreign = gaps.max() > UNUSUAL
    doubts = {
        "no Gaussian fits the draws well enough; more draws may help": not se < _LARGEST_SE,
        f"the draws miss modes that hold about {missed:.0%} of the mass": missed > max(se, 0.02),
        "the draws are not from this posterior, but another prior or temperature": is_foreign,
        "there are more modes than can be weighed": search.has_more,
        "it covers only the labellings of the components that the draws visit": search.relabelled,
        "the chains disagree": len(peaks) == 1 and failure_of(draws.idata, draws.model),
    }
    if found := [doubt for doubt, applies in doubts.items() if applies]:
        warn(f"The estimate of the evidence is unreliable: {'; '.join(found)}.")
    return Evidence(float(total), float(se), not found)


def _owners(peaks: np.ndarray, thetas: np.ndarray) -> np.ndarray:
    """Return each θ's nearest peak, in the parameters that tell the peaks apart the most."""
    spread = np.ptp(peaks, axis=0)
    return np.argmin([(((thetas - peak) * spread) ** 2).sum(axis=-1) for peak in peaks], axis=0)


class _Part:
    """One mode: the points at which logp is needed, and the Gaussian's density at them."""

    def __init__(
        self,
        split: Split,
        peaks: np.ndarray,
        number: int,
        draws: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        half, self.number = len(draws) // 2, number
        gaussian = _Gaussian(draws[:half], split.parameters.slices)
        count = min(
            int(max(_ROW_VALUES / 2 / len(peaks) / max(split.n_rows, 1), _FEWEST_POINTS)), half
        )
        kept = draws[half:][np.linspace(0, half - 1, count).astype(int)]
        self.points = np.vstack([kept, gaussian.draw(count, rng)])
        self._log_g = gaussian.logpdf(self.points)
        self._is_inside = _owners(peaks, self.points) == number

    def bridge(self, logp: np.ndarray) -> tuple[float, float, float]:
        """Return the mode's log mass, its standard error, and how many errors the draws are off.

        If they are the posterior's, the equation also holds with log(w / Z) as a factor on both sides.
        """
        at_draws, at_new = np.split(np.where(self._is_inside, logp - self._log_g, -np.inf), 2)
        at_new = np.nan_to_num(at_new, nan=-np.inf, neginf=-np.inf)

        def sides(log_z: float) -> tuple[np.ndarray, np.ndarray]:
            return special.expit(at_new - log_z), special.expit(log_z - at_draws)

        low, high = at_draws.min() - 700, max(at_draws.max(), at_new.max()) + 50  # where expit ends
        log_z = optimize.brentq(lambda x: sides(x)[0].mean() - sides(x)[1].mean(), low, high)
        new, old = sides(log_z)
        variance = _variance(new) / new.mean() ** 2 + _variance(old, True) / old.mean() ** 2
        logs = [np.clip(x - log_z, -_FAR, _FAR) for x in (at_new, at_draws)]
        level = np.average(np.concatenate(logs), weights=np.concatenate([new, old]))
        new, old = ((x - level) * side / side.mean() for x, side in zip(logs, (new, old)))
        noise = np.sqrt(_variance(new) + _variance(old, True) + variance / UNUSUAL**2)
        return log_z, np.sqrt(variance), abs(new.mean() - old.mean()) / noise


def _variance(x: np.ndarray, is_chain: bool = False) -> float:
    """Return that of the mean."""
    correlation = autocorrelations((x - x.mean())[:, None]).clip(0, 0.99)[0] * is_chain
    return x.var() / len(x) * (1 + correlation) / (1 - correlation)


class _Gaussian:
    """A dense Gaussian for the few leading parameters, and given those, one for each other by itself.

    The others' means and log sds are linear in the leading ones, which follows a funnel.
    """

    def __init__(self, draws: np.ndarray, blocks: list[slice]) -> None:
        n, d = draws.shape
        sizes = np.concatenate([np.full(b.stop - b.start, b.stop - b.start) for b in blocks])
        # Fitting a dense covariance of k parameters to n draws adds k² / 2n to the variance of log w.
        fitting = (size for size in np.unique(sizes) if (sizes <= size).sum() ** 2 <= 2 * n)
        self._leads = sizes <= max(fitting, default=0)
        self._mean = draws[:, self._leads].mean(axis=0)
        centred = draws[:, self._leads] - self._mean
        self._root = np.linalg.cholesky(centred.T @ centred / n)
        design, rest = self._design(draws), draws[:, ~self._leads]
        self._slopes = _shrunk(design, rest)
        left = rest - design @ self._slopes
        self._log_sd = _shrunk(design, (left / left.std(axis=0)) ** 2 - 1) / 2
        self._log_sd[0] += np.log((left / np.exp(design @ self._log_sd)).std(axis=0))

    def _design(self, thetas: np.ndarray) -> np.ndarray:
        white = linalg.solve_triangular(
            self._root, (thetas[:, self._leads] - self._mean).T, lower=True
        )
        return np.column_stack([np.ones(len(thetas)), white.T])

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        thetas = rng.standard_normal((count, len(self._leads)))
        thetas[:, self._leads] = self._mean + thetas[:, self._leads] @ self._root.T
        design = self._design(thetas)
        thetas[:, ~self._leads] = (
            design @ self._slopes + np.exp(design @ self._log_sd) * thetas[:, ~self._leads]
        )
        return thetas

    def logpdf(self, thetas: np.ndarray) -> np.ndarray:
        design = self._design(thetas)
        log_sds = design @ self._log_sd
        rest = (thetas[:, ~self._leads] - design @ self._slopes) / np.exp(log_sds)
        squares = (design[:, 1:] ** 2).sum(axis=1) + (rest**2).sum(axis=1)
        log_volume = np.log(self._root.diagonal()).sum() + log_sds.sum(axis=1)
        return -squares / 2 - log_volume - len(self._leads) * np.log(2 * np.pi) / 2


def _shrunk(design: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Regress on whitened columns, and shrink each slope towards its mean over the parameters."""
    slopes = design.T @ values / len(design)
    if values.shape[1]:
        sd = values.std(axis=0)
        scaled, noise = slopes[1:] / sd, 2 / len(design)  # draws are worth about half their number
        middle = scaled.mean(axis=1, keepdims=True)
        kept = (1 - noise / scaled.var(axis=1, keepdims=True).clip(1e-300)).clip(0, 1)
        slopes[1:] = sd * (middle + kept * (scaled - middle))
    return slopes
