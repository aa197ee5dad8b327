"""Fit a ``Transport``: compute the effects' Gaussian at some values of each hyperparameter."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.interpolate import CubicSpline
from scipy.sparse.linalg import LinearOperator, lsqr

from pymc_tall.fit.cost import UNUSUAL
from pymc_tall.fit.effects.gaussian import Conditional, Gaussian
from pymc_tall.fit.probing import FEW_PROBES, ROUNDING, TINY
from pymc_tall.kernels.transport import UNCHANGED, Floor, Transport

_SHIFT = 0.2  # of a hyperparameter, in its sds, to measure what it does
# A precision changes by about e^0.6 between knots, and they reach out a factor of e^1.5 at least.
_SPACING, REACH, _MOST_KNOTS = 0.6, 1.5, 16
# So many times closer, at most, where the posterior is narrow; and each gap may grow so many times.
_CLOSER = 4
# A scale that is within 8 sds of 0 may go far down on the log scale, so its knots reach e^-8 of it.
_DEEPEST = 8
_RIDGE = 5  # times its variance given the other hyperparameters, as at a correlation of 0.9
_UNFELT = 1e-7  # a relative change in all precisions, for which a hyperparameter gets no spline
_ONE_WAY = 0.9  # of the precisions' squared changes have one sign, if a hyperparameter is a scale
_ITERATIONS = 100  # for the prior mean. What they leave is smooth, and the rows decide it
_NEGLIGIBLE = 0.01  # the squared error in w, summed over all effects, for which no spline is kept
# A floor's corner is this share of the scale, and this share of its sd. A sharper one shortens steps.
_CORNER, _CORNER_IN_SDS = 0.25, 0.5
_BLOCK = 16  # numbers are kept in blocks: in SIMD lanes, so many take as long as one by itself
_FARTHEST = 100.0  # sds, or times the scale: no chain goes so far, so no knot or corner need


class _Axis(NamedTuple):
    """A line on which a hyperparameter moves. Each precision is about a + b exp(rate × distance)."""

    place: int
    direction: np.ndarray  # in θ. It is 1 at that place
    sd: float  # of the distance
    is_on_ridge: bool
    rate: float = 0.0
    is_in_rows: bool = False  # whether it changes the rows' part, as if non-centred, or the prior's
    power: float = 0.0  # the scale that it stands for is exp(power × distance); 0 if there is none

    @property
    def may_vanish(self) -> bool:
        """Whether that scale may be near 0."""
        return _DEEPEST * abs(self.power) * self.sd > 1


def fit_transport(conditional: Conditional, root: np.ndarray | None = None) -> Transport:
    """Return the coordinates. The sds of ``conditional`` must be marginal for the hyperparameters.

    ``root`` times its transpose is the covariance of the shared parameters, if that is known.
    """
    structure, centre, at_centre = conditional.structure, conditional.centre, conditional.gaussian
    here = conditional.diagonals(centre)
    places = np.union1d(np.flatnonzero(structure.is_hyper), conditional.in_rows)
    lines = _lines(conditional, places, root)
    directions = np.reshape([x.direction[places] for x in lines], [len(places)] * 2)
    to_distances = np.linalg.inv(directions.T)
    axes = [a for line in lines if (a := _axis(conditional, line, here))]
    of_prior = [a for a in axes if structure.is_hyper[a.place]]
    origin = _fixed_point(conditional, of_prior)[conditional.order]
    numbers, mixes = at_centre.numbers(origin), []
    parts: dict[str, list] = {"splines": [], "knots": [], "spans": [], "tables": [], "floors": []}
    parts["means"] = [(x.start, x.stop, centre[x].mean()) for x in structure.constrained]
    for axis in axes:
        found = _along(conditional, axis, -1) | {0.0: at_centre} | _along(conditional, axis, 1)
        if len(knots := np.array(sorted(found))) == 1:
            continue
        parts["floors"] += (
            _floor(conditional, axis, found) if structure.is_hyper[axis.place] else []
        )
        # As a scale falls, an error of the same size is ever more sds.
        worth = np.max([_sensitivities(found[x], origin) for x in (*knots[[0, -1]], 0)], axis=0)
        values = np.array([found.pop(x).numbers(origin) - numbers for x in knots], np.float32)
        changed = _worth_keeping(values, abs(knots) / axis.sd, worth)
        spans, values = np.flatnonzero(np.diff(changed, prepend=0, append=0)), values[:, changed]
        to_slopes = CubicSpline(knots, np.eye(len(knots)))(knots, 1).astype(np.float32)
        mixes.append(mix := to_distances[places.searchsorted(axis.place)])
        parts["splines"].append([axis.place, len(knots), changed.sum(), len(spans) // 2])
        parts["knots"].append(mix @ centre[places] + knots)
        parts["spans"].append(spans)
        parts["tables"].append(np.stack([values, to_slopes @ values], axis=1).ravel())
    return Transport(
        conditional.order.astype(np.uint32),
        at_centre.columns,
        origin,
        numbers,
        hypers=places.astype(np.uint32),
        mixes=np.array(mixes).reshape(len(mixes), len(places)),
        differences=structure.differences,
        log_volume=float(np.log(abs(structure.differences.a)).sum()),
        **{name: _end_to_end(x, getattr(UNCHANGED, name)) for name, x in parts.items()},
    )


def _end_to_end(parts: list, like: np.ndarray) -> Any:
    return np.concatenate([like.ravel(), *parts], dtype=like.dtype).reshape(-1, *like.shape[1:])


def _sensitivities(gaussian: Gaussian, origin: np.ndarray) -> np.ndarray:
    """Return about how far an error of 1 in each of the numbers would move w."""
    b = gaussian.numbers(origin)[-len(origin) :]
    starts, below = gaussian.columns
    noise = np.random.default_rng(0).normal(size=(FEW_PROBES, len(b)))
    spread = np.max([abs(gaussian.colour(x)) for x in noise], axis=0)
    solved = (abs(gaussian.mean - origin) + spread) / gaussian.s
    of_entries = solved[below] / np.repeat(gaussian.d, np.diff(starts))
    of_means = np.ones(len(gaussian.shrinkages))
    return np.concatenate([of_entries, of_means, abs(b) + 1, solved / gaussian.d, np.ones(len(b))])


def _worth_keeping(changes: np.ndarray, sds: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Mark the numbers that matter within two sds. The knots are so many ``sds`` out."""
    largest = np.max([abs(x) / max(k / 2, 1) for x, k in zip(changes, sds)], axis=0)
    squares = (largest * weights) ** 2
    ordered = np.sort(squares)
    least = ordered[min(ordered.cumsum().searchsorted(_NEGLIGIBLE), len(ordered) - 1)]
    is_kept, blocks = squares >= max(least, TINY), np.arange(len(squares)) // _BLOCK
    return (np.bincount(blocks, is_kept)[blocks] > 0) & np.isfinite(squares)


def _lines(conditional: Conditional, places: np.ndarray, root: np.ndarray | None) -> list[_Axis]:
    """Return a line for each hyperparameter. On a ridge, the later ones follow it.

    Splines only add up the changes along their lines. Two coefficients of an AR(2) each change the
    factor by far more than they do together, so the error of their sum would swamp it. Those that only
    scale the effects, as an HSGP's do, add up well on the log scale, and keep their floors.
    """
    units = 1.0 * (places[:, None] == np.arange(len(conditional.centre)))
    lines = [_Axis(int(k), x, conditional.sds[k], False) for k, x in zip(places, units)]
    if root is None or not np.isin(places, shared := conditional.structure.shared).all():
        return lines
    covariance = (part := root[shared.searchsorted(places)]) @ part.T
    inflations = covariance.diagonal() * np.linalg.pinv(covariance, hermitian=True).diagonal()
    ridge = np.flatnonzero(inflations > _RIDGE)
    if not any(_changes_ties(conditional, lines[k]) for k in ridge):
        return lines
    lower = np.linalg.qr(part[ridge].T, "r").T  # Cholesky's factor, but for its signs
    for k, column, own in zip(ridge, lower.T, lower.diagonal()):
        lines[k] = _Axis(lines[k].place, column / own @ units[ridge], abs(own), True)
    return lines


def _changes_ties(conditional: Conditional, line: _Axis) -> bool:
    """Say whether it changes the prior's partial correlations."""

    def ties(distance: float) -> sparse.csr_array:
        prior = conditional.slopes(conditional.centre + distance * line.direction)[1]
        to_unit = sparse.diags_array(abs(prior.diagonal()).clip(TINY) ** -0.5)
        return to_unit @ sparse.triu(prior, 1) @ to_unit

    return bool((ties(line.sd) - ties(0)).power(2).sum() > ROUNDING)


def _axis(conditional: Conditional, line: _Axis, here: np.ndarray) -> _Axis | None:
    shift, whole = _SHIFT * line.sd, abs(here).sum(axis=0).clip(TINY)
    up, down = (
        (conditional.diagonals(conditional.centre + x * line.direction) - here) / whole
        for x in (shift, -shift)
    )
    of_parts, rise = ((up - down) ** 2).sum(axis=1), (up - down).sum(axis=0) / 2
    if not _UNFELT < abs(up).max() + abs(down).max() < np.inf:
        return None
    # The ratio of two successive changes is exp(rate × shift). No rate is below a relative change,
    # or below the root of a relative bend, which is all that there is at a minimum.
    ratio = up.sum(axis=0) @ rise / (-down.sum(axis=0) @ rise)
    rate, shares = np.nan_to_num(np.log(ratio), posinf=0, neginf=0), abs(here) / whole + ROUNDING
    sizes = np.maximum(abs(up - down), abs(up + down) ** 0.5) / 2
    own = np.maximum(abs(up - down) / shares, (abs(up + down) / shares) ** 0.5) / 2
    least = np.arcsinh(np.average(own, weights=np.minimum(sizes, 1) ** 2))
    is_one_way = abs(rise @ abs(rise)) > _ONE_WAY * (rise @ rise)
    rate = np.copysign(max(abs(rate) * is_one_way, least), rise @ abs(rise)) / shift
    is_in_rows = bool(of_parts[0] > of_parts[1])
    # A floor would bend a ridge. And the base may hold a short term, whose part rises with a scale.
    is_scale = is_one_way and not line.is_on_ridge and (rate < 0 or here[0] @ abs(rise) != 0)
    power = float(rate / 2 if is_in_rows else -rate / 2) * bool(is_scale)
    return line._replace(rate=float(rate), is_in_rows=is_in_rows, power=power)


def _along(conditional: Conditional, axis: _Axis, sign: int) -> dict[float, Gaussian]:
    """Return the Gaussian at each knot on one side of the centre, as far as there is one."""
    sd, usual = axis.sd, _SPACING / abs(axis.rate)
    usual, last = min(usual, _FARTHEST * sd), conditional.gaussian
    found: dict[float, Gaussian] = {}
    distance, spacing = 0.0, np.clip(2 * sd, usual / _CLOSER, usual)  # close where the posterior is
    reach = max(UNUSUAL * sd, REACH / _SPACING * usual)
    reach = _DEEPEST / abs(axis.power) if axis.may_vanish and sign * axis.power < 0 else reach
    if not axis.power and not axis.is_on_ridge and _DEEPEST * abs(axis.rate) / 2 * sd > 1:
        reach = max(reach, _DEEPEST / abs(axis.rate))  # a weakly known share has two long tails
    while len(found) < _MOST_KNOTS and distance < reach:
        distance += spacing
        theta = conditional.centre + sign * distance * axis.direction
        if not (new := conditional.at(theta, last.mean)):
            break
        found[sign * distance] = last = new
        spacing = min(_CLOSER * spacing, max(usual, distance / _CLOSER))  # far out, all is straight
    return found


def _fixed_point(conditional: Conditional, axes: list[_Axis]) -> np.ndarray:
    """Return effects at which no hyperparameter changes φ or the prior's gradient: the prior mean.

    Measured from there, b tends to a constant both for a large scale and for a small one.
    """
    structure, origin, places = conditional.structure, conditional.centre.copy(), conditional.places
    size, matrices, changes = conditional.curvature.shape[0], [], []
    weights = np.r_[abs(conditional.curvature.diagonal()) ** 0.5, conditional.sds[places]]
    for axis in axes:
        shift = min(_SHIFT / abs(axis.rate), axis.sd)
        ends = [conditional.centre + x * axis.direction for x in (shift, -shift)]
        up, down = (sparse.vstack([j, -prior], "csr") for j, prior in map(conditional.slopes, ends))
        difference = (up - down) * (abs(up - down) > ROUNDING * (abs(up) + abs(down)))
        is_changed = np.diff(difference.indptr) > 0
        scaled = weights * axis.sd / shift
        change = structure.outputs(ends[0]) - structure.outputs(ends[1])
        matrices.append((sparse.diags_array(scaled) @ difference)[is_changed])
        changes.append((scaled * np.r_[change[:size], change[size:][places]])[is_changed])
    if axes:
        matrix = sparse.vstack(matrices, "csr")
        norms = np.nan_to_num(matrix.power(2).sum(axis=0) ** -0.5, posinf=0)
        scaled = matrix @ sparse.diags_array(norms)
        # Given the matrix itself, SciPy would import JAX to ask whether it is one of its arrays.
        operator = LinearOperator(scaled.shape, scaled.dot, scaled.T.dot, dtype=float)
        solved = lsqr(operator, np.concatenate(changes), ROUNDING, iter_lim=_ITERATIONS)[0]
        origin[places] -= np.nan_to_num(norms * solved)
    return origin


def _floor(conditional: Conditional, axis: _Axis, found: dict[float, Gaussian]) -> list[Floor]:
    """Where rows say little of each effect, the posterior is Gaussian in τ, and else in log τ."""
    near = min((x for x in found if x), key=abs)
    growth = (found[0.0].d * found[0.0].s / (found[near].d * found[near].s)) ** 2 - 1
    parts = (growth / np.expm1(axis.rate * near)).clip(0, 1)  # of each precision, that it changes
    if not axis.power or not (parts > ROUNDING).any():
        return []
    of_prior = (1 - parts if axis.is_in_rows else parts)[parts > ROUNDING].mean()
    corner = max(_CORNER / of_prior**2, _CORNER_IN_SDS * abs(axis.power) * axis.sd)
    return [Floor(axis.place, conditional.centre[axis.place], axis.power, min(corner, _FARTHEST))]
