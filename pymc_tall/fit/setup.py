"""Set-up: from a split model to a frozen proxy, with its exact rows, bounds and trust region.

Pilot runs and surveys alternate until a pilot on the surveyed proxy lands where the survey assumed.
It uses a fixed seed, so that ``random_seed`` alone fixes the draws.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymc_tall.fit.identification import check_conditioning, check_proper
from pymc_tall.fit.misfits import gross_misfits, light_tailed
from pymc_tall.fit.mode import ModeSearch
from pymc_tall.fit.pilot import Pilot, begin, run_pilot
from pymc_tall.fit.scales import fit_recentring
from pymc_tall.kernels.density import Density, ExactRows, Polynomial, proxy
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.kernels.recentring import UNCHANGED, Recentring, rescaled
from pymc_tall.model.split import Split
from pymc_tall.proxy.expansion import Expansion
from pymc_tall.proxy.likelihood import Likelihood
from pymc_tall.proxy.region import Region
from pymc_tall.proxy.survey import Survey, merge, survey, widened
from pymc_tall.rows.source import Weighted

_MOST_PILOTS, _MOST_SURVEYS = 12, 4
_MANY_EXACT = 200  # merged rows
_ESCAPE_ROWS = 30  # the rows a draw that leaving the trust region may cost, on average


@dataclass
class Proxy:
    """Everything that set-up leaves for the chains. None of it changes afterwards.

    weight × Σ_i ℓ_i(φ) = constant + polynomial(φ) + exact rows + the sum of the residuals.
    """

    split: Split
    weight: float  # 1 / temperature
    degree: int  # 2; 3 with a cubic for indexed coefficients; 0 for no proxy
    constant: float
    polynomial: Polynomial
    exact: list[ExactRows]
    exact_positions: list[np.ndarray]  # sorted, for each term
    region: Region
    weighted: list[Weighted] | None  # for each term; None if there are no bounds
    recentring: Recentring  # the coordinates of the density, the pilot and the chains
    pilot: Pilot
    passes: float
    several_modes: bool

    def density(self, power: float = 1.0) -> Density:
        """Return the proxy posterior, for use in this process."""
        return self.split.base.density(self.polynomial, self.exact, power, self.recentring)

    def to_model(self, theta: np.ndarray) -> np.ndarray:
        """Return a chain's θ in the model's own coordinates."""
        return rescaled(self.recentring, theta, theta, 1.0)

    def from_point(self, point: dict[str, np.ndarray]) -> np.ndarray:
        """Return PyMC's point as a chain's θ."""
        theta = self.split.parameters.ravel(point)
        return rescaled(self.recentring, theta, theta, -1.0)

    @property
    def n_exact(self) -> int:
        """The exact rows, before identical ones are merged."""
        return sum(map(len, self.exact_positions))

    @property
    def n_merged(self) -> int:
        """The rows that one evaluation of the density reads."""
        return sum(len(rows.weights) for rows in self.exact)


class Needs(NamedTuple):
    """What a method asks of set-up."""

    taylor: bool = True  # a proxy
    cubic: bool = True  # with a cubic for indexed coefficients
    bounds: bool = True  # bounds and exact rows
    recentre: bool = True  # chains may use other coordinates than the model's


def set_up(
    split: Split,
    needs: Needs,
    temperature: float,
    report: Callable[[str], None] = lambda stage: None,
) -> Proxy:
    """Build the proxy."""
    return _SetUp(split, 1 / temperature, report).run(needs)


class _SetUp:
    def __init__(self, split: Split, weight: float, report: Callable[[str], None]) -> None:
        self._split, self._report = split, report
        self._rng = np.random.default_rng(0)
        self._likelihood = Likelihood(split, weight)
        self._is_dense = np.full(self._likelihood.size, not split.terms)
        for term in split.terms:
            self._is_dense[term.design.dense[:, 2]] = True
        # Enough to whiten the dense coefficients, and to see how a few hundred groups correlate.
        n_dense, size = self._is_dense.sum(), len(self._is_dense)
        self._draws = int(np.clip(max(20 * n_dense, 4 * size * (size <= 400)), 400, 4000))

        report("finding the mode")
        self._search = ModeSearch(split, self._likelihood, self._rng)
        self._mode, self._anchor, self._expansion = mode = self._search.run()
        check_proper(split, self._likelihood, self._mode, self._search.subsample)
        check_conditioning(split, mode, self._is_dense)
        self._exact: list[ExactRows] = []
        self._misfits = [np.empty(0, int) for _ in split.terms]
        self._light = np.zeros(size, bool)
        self._recentring = UNCHANGED
        self._survey: Survey | None = None
        self._damping = 0.0

    def run(self, needs: Needs) -> Proxy:
        taylor, cubic, bounds, recentre = needs
        pilot = self._settle(3 if cubic and not self._is_dense.all() else 2, bounds, recentre)
        if bounds and not taylor:
            self._take_survey(self._region(pilot), 0, None)
        elif not taylor:
            self._expansion = replace(
                Expansion.zero(len(self._anchor)), value=self._expansion.value
            )
        found, terms = self._survey, self._split.terms
        region = found.region if found else replace(self._region(pilot), anchor=self._anchor)
        return Proxy(
            split=self._split,
            weight=self._likelihood.weight,
            degree=found.degree if found else 2 * taylor,
            constant=self._expansion.value,
            polynomial=self._polynomial(),
            exact=found.exact if found else [],
            exact_positions=found.exact_positions if found else [np.empty(0, int) for _ in terms],
            region=region,
            weighted=found.weighted if found else None,
            recentring=self._recentring,
            pilot=pilot,
            passes=self._likelihood.passes,
            several_modes=self._search.several_modes,
        )

    def _polynomial(self) -> Polynomial:
        region = self._survey.region if self._survey else None
        return self._expansion.polynomial(self._anchor, self._damping, region)

    def _density(self) -> Density:
        return self._split.base.density(self._polynomial(), self._exact, 1.0, self._recentring)

    def _region(self, pilot: Pilot) -> Region:
        escape = min(0.003, _ESCAPE_ROWS / max(self._split.n_rows, 1))
        slack = (1 - 0.5 / np.sqrt(pilot.thetas.shape[1])) ** -0.5  # for the lowest power β
        return Region.around(pilot.phis, self._is_dense, escape, slack)

    def _take_survey(self, region: Region, degree: int, kept: list[np.ndarray] | None) -> None:
        self._report("bounding the rows")
        region = widened(self._likelihood, region, degree)
        self._survey = survey(self._likelihood, region, degree, kept, self._light)
        self._exact = self._survey.exact
        self._anchor, self._expansion, self._damping = region.anchor, self._survey.expansion, 0.0

    def _settle(self, degree: int, bounds: bool, recentre: bool) -> Pilot:
        """Move the anchor to the proxy posterior's mean, and return a pilot on the last proxy."""
        pilot, surveys = self._begin(self._mode), 0
        centre = pilot.phis[0]
        for left in reversed(range(_MOST_PILOTS)):
            self._report("running a pilot on the proxy")
            density = self._density()
            if State.at(density, pilot.thetas[-1]).logp == -np.inf:  # new exact rows rule it out
                pilot = self._begin(self._mode)
            new = run_pilot(density, pilot, self._draws, self._rng)
            mean = new.phis.mean(axis=0)
            error = self._error_at(mean, centre)
            far_off = not error < 100 + 10 * len(mean)
            if far_off and not self._climbed(
                pilot, new
            ):  # the proxy is improper, or blind to a wall
                if not (bounds and self._exclude_misfits(new, error)):
                    self._restrain()
                continue
            pilot, centre = new, mean
            recentred, recentre = recentre and left > 0 and self._recentre(density, new), False
            if recentred:
                pilot = self._begin(new.thetas[-1])
            settled = self._survey and not self._damping and self._survey.region.holds(new.phis)
            if settled or surveys >= _MOST_SURVEYS:
                assert self._survey
                light = light_tailed(self._likelihood, self._survey, new.phis, self._rng)
                if left == 0 or not (light & ~self._light).any():
                    break
                self._light |= light
            if self._survey is None and abs(error) > 1 + 0.02 * len(mean) and left > _MOST_SURVEYS:
                # Still far off. A survey now would make far too many rows exact.
                if far_off or not (bounds and self._exclude_misfits(new, error)):
                    self._expand_at(mean)
            elif recentred:  # the next pilot will see much further
                continue
            elif not bounds or not left:
                break
            else:
                kept = self._rows_to_keep(surveys)
                self._take_survey(self._region(new), degree, kept)
                surveys += 1
        if len(pilot.thetas) == 1:
            raise RuntimeError(
                "Set-up found no proxy that fits this posterior: every pilot run strayed from the "
                "rows' likelihood. Check that every parameter has a proper prior, or use NUTS."
            )
        return pilot

    def _climbed(self, old: Pilot, new: Pilot) -> bool:
        """Say whether the true density is higher where the new pilot ended."""
        base = self._split.base.density(
            Polynomial.zero(len(self._anchor)), [], 1.0, self._recentring
        )
        before, after = self._likelihood.totals(old.phis[-1], new.phis[-1])
        return (
            after + State.at(base, new.thetas[-1]).logp
            > before + State.at(base, old.thetas[-1]).logp
        )

    def _expand_at(self, anchor: np.ndarray) -> None:
        self._anchor, self._damping = anchor, 0.0
        self._expansion = self._likelihood.expansion(anchor, self._misfits)

    def _exclude_misfits(self, pilot: Pilot, error: float) -> bool:
        """If a few rows are to blame for a pilot that went astray, make them exact."""
        if self._survey:
            return False
        some = pilot.phis[:: len(pilot.phis) // 4]
        found = list(
            map(
                np.union1d,
                self._misfits,
                gross_misfits(self._likelihood, self._anchor, some, error),
            )
        )
        if not sum(map(len, self._misfits)) < sum(map(len, found)) <= 10 * _MANY_EXACT:
            return False
        self._misfits, self._exact = found, []
        for term, positions in zip(self._split.terms, found):
            batch, counts = merge(
                [term.batch(term.rows.take(positions if len(positions) else np.zeros(1, int)))]
            )
            self._exact.append(
                term.as_exact(batch, self._likelihood.weight * counts * bool(len(positions)))
            )
        self._expand_at(self._anchor)
        return True

    def _rows_to_keep(self, surveys: int) -> list[np.ndarray] | None:
        """Return the exact rows that the next survey must not remove, so that surveys settle.

        The first survey rests on a pilot that knew no exact rows, and is forgotten. So is the
        second if it found many: they cost every gradient, and its pilot has just proved wrong.
        """
        if self._survey is None or surveys == 1:
            return self._misfits
        many = sum(len(rows.weights) for rows in self._survey.exact) > _MANY_EXACT
        return self._misfits if surveys == 2 and many else self._survey.exact_positions

    def _restrain(self) -> None:
        """Keep the next pilot from running off: hide the cubic from it, or else damp the proxy."""
        if self._survey and self._survey.region.stiffness.any():
            self._survey.region.stiffness[:] = 0
        else:
            self._damping = max(100 * self._damping, 1e-2)

    def _begin(self, theta: np.ndarray) -> Pilot:
        """Start a pilot at a θ in the model's own coordinates."""
        return begin(self._density(), rescaled(self._recentring, theta, theta, -1.0), self._rng)

    def _recentre(self, density: Density, pilot: Pilot) -> bool:
        """Choose the chains' coordinates, and say whether they differ from the model's."""
        search, blocks = self._search, self._split.parameters.slices
        self._recentring = fit_recentring(
            search.prior, density, blocks, search.is_scale, pilot.thetas
        )
        return len(self._recentring.children) > 0

    def _error_at(self, phi: np.ndarray, trusted: np.ndarray) -> float:
        """Return the proxy less the truth at φ. Near a trusted point that is not worth a pass."""
        step = phi - trusted
        if abs(step @ (self._expansion.hessian @ step)) < 1 + 0.05 * len(phi):
            return 0.0
        claimed = self._expansion.value + proxy(self._polynomial(), phi, np.empty(len(phi)))[0]
        for term, rows in zip(self._split.terms, self._exact):
            claimed += term.log_likelihood(rows.batch, phi) @ rows.weights
        return claimed - self._likelihood.totals(phi)[0]
