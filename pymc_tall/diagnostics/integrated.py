"""Each group's likelihood with its own effects u integrated out, at each draw of the rest, ψ.

    m_g(ψ) = ∫ p(y_g | u, ψ) p(u | ψ) du

Leaving a group out divides the posterior of ψ by m_g(ψ), which varies far less than p(y_g | u, ψ)
(Merkle, Furr & Rabe-Hesketh 2019). The integral is by adaptive Gauss–Hermite quadrature. Groups are
independent given ψ, so one pass over the rows evaluates a node for all of them.
"""

from functools import partial
from itertools import product

import numpy as np
from scipy import special, stats

from pymc_tall._progress import tracked
from pymc_tall.diagnostics.draws import Draws
from pymc_tall.diagnostics.own_effects import own_effects
from pymc_tall.diagnostics.units import Units
from pymc_tall.fit.probing import FEW_PROBES
from pymc_tall.model.split import Split
from pymc_tall.model.terms.term import Term
from pymc_tall.rows.source import Chunk

_NODES = {0: 1, 1: 11, 2: 6, 3: 4}  # along each axis, by the effects of a group
_POINTS = 64  # quasi-random ones serve for more effects than that
_CLOSE = 0.03  # the mean gap between a rule's log m and the next finer rule's, if it is fine enough
_PATIENCE = 30  # times the usual work, at most, for a finer rule
_MOST_NODES = 2**14
_WORK, _DRAWS = 1e9, (100, 1000)  # rows × nodes × draws take about 10 s; PSIS needs 100 draws
_HELD = 2**21  # entries of θ or φ at a time
_CURVATURES = 1 / 16, 1e8  # in units of the last fit: one round may widen it fourfold
_ONE_NODE = 0.9  # if one node has this share of an integral, the nodes have missed the integrand


def integrated_likelihoods(
    fit: Draws, split: Split, units: Units, codes: np.ndarray, progressbar: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return log m as (draws, groups), on evenly spaced draws, and the groups for which it failed."""
    integrator = _Integrator(fit, split, units, codes)
    with np.errstate(all="ignore"):
        integrator.refine(
            fit.spaced(FEW_PROBES), min(_PATIENCE * _WORK / units.n / _DRAWS[0], _MOST_NODES)
        )
    count = int(np.clip(_WORK // (units.n * len(integrator.nodes)), *_DRAWS))
    size = max(fit.flat.shape[1], split.base.n_coefficients, codes.max()) * len(integrator.nodes)
    draws = fit.spaced(count)
    batches = np.array_split(draws, min(len(draws), max(-(-len(draws) * size // _HELD), 10)))
    with np.errstate(all="ignore"):
        logs, failures = zip(*map(integrator, tracked(batches, "Leaving out groups", progressbar)))
    return np.vstack(logs), np.sum(failures, axis=0) > 0.1 * len(draws)


def _rule(d: int, level: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return nodes and log weights for an integral over d dimensions of about a standard normal."""
    if d in _NODES:
        x, w = special.roots_hermitenorm(round(_NODES[d] * 1.5**level))
        grid = np.array(list(product(range(len(x)), repeat=d)), int)
        return x[grid], (np.log(w) + x**2 / 2)[grid].sum(axis=1)
    half = stats.qmc.MultivariateNormalQMC(np.zeros(d), seed=rng).random(_POINTS * 4**level // 2)
    nodes = np.vstack([half, -half])
    return nodes, -stats.norm.logpdf(nodes).sum(axis=1) - np.log(len(nodes))


class _Integrator:
    """Arrays of effects are (draws, groups, effects). Absent effects are standard normal dummies."""

    nodes: np.ndarray  # of the last call

    def __init__(self, fit: Draws, split: Split, units: Units, codes: np.ndarray) -> None:
        self._fit, self._split, self._units, self._codes = fit, split, units, codes
        self._sizes, self._entries = np.bincount(codes), fit.reader.base_entries()
        improper, parameters = fit.reader.improper(), split.parameters
        names = [fit.model.rvs_to_values[fit.model[name]].name for name in improper]
        is_excluded = parameters.is_discrete | parameters.marks(names)
        self._own = own_effects(split, units.terms, codes, self._entries, fit.flat[0], is_excluded)
        self._is_real = self._own.places >= 0
        d, self._level, self._rng = self._is_real.shape[1], 0, np.random.default_rng(0)
        spread = fit.flat[fit.spaced(_DRAWS[0])].std(axis=0)[self._own.places]
        self._root = np.where(self._is_real & (spread > 0), spread, 1)[None, ..., None] * np.eye(d)
        self._rounds = 5  # of fitting, at first; later draws start from the last one's covariance

    def refine(self, draws: np.ndarray, most_nodes: float) -> None:
        """Take the first rule that agrees with the next finer one, on these draws."""
        logs, nodes = self(draws)[0], self.nodes
        while True:
            self._level += 1
            gaps = np.nan_to_num(abs(logs - (logs := self(draws)[0])), posinf=0)
            if gaps.mean() < _CLOSE:
                self._level, self.nodes = self._level - 1, nodes
                return
            if len(nodes := self.nodes) > most_nodes:
                raise ValueError(
                    f"With {nodes.shape[1]} effects to a group, their integral is still off by about "
                    f"{gaps.mean():.2g} at {len(nodes):,} points. Leave out smaller groups, or fit "
                    "again without some groups and use score."
                )

    def __call__(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # New points for each batch of draws, so that their errors average out.
        self.nodes, log_weights = _rule(self._is_real.shape[1], self._level, self._rng)
        thetas = self._fit.flat[draws]
        centre, root = thetas[:, self._own.places] * self._is_real, self._root
        for _ in range(self._rounds if self._is_real.size else 0):
            centre, root = self._refitted(thetas, centre, root)
        self._root, self._rounds = root[-1:], 2
        count = -(-len(self.nodes) * thetas.size // _HELD)
        parts = (
            np.einsum("...ij,nj->n...i", root, x)
            for x in np.array_split(self.nodes, min(count, len(self.nodes)))
        )
        logs = np.concatenate([self._log_joint(thetas, draws, centre + x) for x in parts])
        logs += log_weights[:, None, None]
        totals = special.logsumexp(logs := np.nan_to_num(logs, nan=-np.inf, neginf=-np.inf), axis=0)
        has_failed = ~(logs.max(axis=0) - totals < np.log(_ONE_NODE)) & self._is_real.any(axis=1)
        return (totals + np.linalg.slogdet(root)[1]).astype("f4"), has_failed.sum(axis=0)

    def _moved(self, thetas: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return θ for each of ``points`` and each draw, as one list."""
        moved = np.repeat(thetas[None], len(points), axis=0)
        moved[..., self._own.places[self._is_real]] = points[..., self._is_real]
        return moved.reshape(-1, thetas.shape[1])

    def _refitted(self, thetas: np.ndarray, centre: np.ndarray, root: np.ndarray) -> tuple:
        """Take a Newton step. Gradients one sd to each side give a curvature that sees past kinks."""
        axes = np.moveaxis(root, -1, 0)
        points = np.concatenate([centre + axes, centre - axes])
        slopes = self._split.gradients(self._moved(thetas, points))[:, self._own.places]
        slopes = np.where(self._is_real, slopes.reshape(points.shape), -points)
        up, down = np.split(np.einsum("...ij,n...i->...jn", root, slopes), 2, axis=-1)
        is_known = np.isfinite(up + down).all(axis=(-2, -1), keepdims=True)
        hessian = np.where(is_known, (down - up) / 2, 4 * np.eye(len(axes)))
        values, vectors = np.linalg.eigh((hessian + hessian.mT) / 2)
        shrink = vectors / np.sqrt(values.clip(*_CURVATURES))[..., None, :]
        slope = np.where(is_known, (up + down) / 2, 0).mean(axis=-1, keepdims=True)
        step = (shrink @ shrink.mT @ slope).clip(-3, 3)  # a draw is within a few sds of the centre
        return centre + (root @ step)[..., 0], root @ shrink

    def _log_joint(self, thetas: np.ndarray, draws: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return log p(y_g | u, ψ) + log p(u | ψ), as (points, draws, groups)."""
        units, moved, n_groups = self._units, self._moved(thetas, points), len(self._sizes)
        phis, logs = self._split.coefficients(moved), np.zeros((len(moved), n_groups))
        for term in units.terms:
            logs += term.rows.sum(partial(_by_group, term, self._codes, n_groups, phis))
        logs = logs.reshape(len(points), len(draws), n_groups) + np.outer(
            units.share[draws], self._sizes
        )
        for numbers, values in units.in_base:  # no effect that these read counts as a group's own
            logs += [np.bincount(self._codes[numbers], x, n_groups) for x in values[draws]]
        logs /= units.scale
        for theta, total in zip(moved, logs.reshape(len(moved), -1)) if self._own.priors else ():
            entries = self._entries(theta)
            for k, owners in self._own.priors.items():
                total += np.bincount(owners + 1, entries[k], n_groups + 1)[1:]
        return logs - (~self._is_real * (points**2 + np.log(2 * np.pi))).sum(axis=-1) / 2


def _by_group(
    term: Term, codes: np.ndarray, n_groups: int, phis: np.ndarray, chunk: Chunk
) -> np.ndarray:
    batch, groups = term.batch(chunk), codes[term.numbers(np.asarray(chunk.positions))]
    return np.array([np.bincount(groups, term.log_likelihood(batch, x), n_groups) for x in phis])
