"""Split and bound a model without compiling its base, which takes seconds for each new model."""

from functools import partial
from unittest.mock import patch

import numpy as np

from pymc_tall.fit.search.feasible import impossible_rows
from pymc_tall.kernels.accept.acceptance import Move
from pymc_tall.kernels.density import proxy as polynomial_at
from pymc_tall.model.checks.every_row import first_mismatch
from pymc_tall.model.reader import ModelReader
from pymc_tall.proxy.kinds import NO_PROXY, QUADRATIC, WITH_CUBIC
from pymc_tall.proxy.likelihood import Likelihood
from pymc_tall.proxy.region import Region
from pymc_tall.proxy.residuals import Point, Residuals
from pymc_tall.proxy.survey import survey


class InterpretedBase:
    def __init__(self, graph, parameters, parts, coefficients, adjustable):
        self.graph, self.parameters, self.parts, self.pieces = (
            graph,
            parameters,
            parts,
            coefficients,
        )
        self.n_coefficients = sum(map(graph.size, coefficients))

    def _values(self, variables, theta):
        point = self.parameters.unravel(theta)
        return self.graph.values(variables, {v: point[v.name] for v in self.graph.point})

    def logp(self, theta):
        return sum(np.sum(value) for value in self._values(self.parts, theta))

    def phi(self, theta):
        return np.concatenate(self._values(self.pieces, theta))

    def density(self, *args):
        return None


def split(model, data=None):
    with patch("pymc_tall.model.reader.Base", InterpretedBase):
        return ModelReader(model, data).split()


def sum_of_rows(model, data=None):
    """Return logp near the initial point."""
    parts = split(model, data)
    theta = parts.parameters.initial + np.linspace(0.1, 0.3, len(parts.parameters.initial))
    phi = parts.base.phi(theta)
    for term in parts.terms:  # as set-up names a row that no point makes possible
        if found := term.rows.sum(partial(impossible_rows, term, phi)):
            raise term.bad_row(found[0], 0)
    return parts.base.logp(theta) + sum(term.totals([phi])[0] for term in parts.terms)


def assert_equals_logp(model, parts):
    """Base plus rows must be what PyMC's own function computes."""
    logp, rng = model.compile_logp(mode="FAST_COMPILE"), np.random.default_rng(0)
    for _ in range(2):
        theta = parts.parameters.initial + rng.normal(0, 0.2, len(parts.parameters.initial))
        rows = sum(term.totals([parts.base.phi(theta)])[0] for term in parts.terms)
        expected = logp(parts.parameters.unravel(theta))
        assert np.isfinite(expected)
        np.testing.assert_allclose(parts.base.logp(theta) + rows, expected, rtol=1e-6)


def assert_every_row(model, data=None, sd=0.2):
    """Each row must have the value that PyTensor's own operations give it."""
    reader = ModelReader(model, data)
    with patch("pymc_tall.model.reader.Base", InterpretedBase):
        parts = reader.split()
    theta = np.random.default_rng(0).normal(parts.parameters.initial, sd)
    values, graph = parts.parameters.unravel(theta), reader._graph
    point, phi = {var: values[var.name] for var in graph.point}, parts.base.phi(theta)
    precision = np.finfo(model.value_vars[0].dtype).eps
    with np.errstate(all="ignore"):
        for term, array in zip(parts.terms, reader._arrays):
            assert first_mismatch(graph, array, term, point, phi, float(precision)) is None


def bounded(parts, taylor=True, sd=0.01):
    """Return the residuals for a made-up posterior around a random point."""
    rng = np.random.default_rng(1)
    centre = parts.parameters.initial + rng.normal(0, 0.2, len(parts.parameters.initial))
    phis = np.array([parts.base.phi(centre + rng.normal(0, sd, len(centre))) for _ in range(150)])
    is_dense = np.zeros(phis.shape[1], bool)
    for term in parts.terms:
        is_dense[term.design.dense[:, 2]] = True
    kind = (QUADRATIC if is_dense.all() else WITH_CUBIC) if taylor else NO_PROXY
    with np.errstate(all="ignore"):
        proxy = survey(Likelihood(parts, 1.0), Region.around(phis, is_dense, 0.01, 1), kind, None)
    return Residuals(proxy, None)


def residuals(step):
    setup = step._recipe.setup
    return Residuals(setup.proxy, setup.density())


def point_at(proxy, phi):
    position = proxy.region.locate(phi)
    value = polynomial_at(proxy.polynomial, phi, np.empty(len(phi)))[0]
    return Point(None, phi, value, 0.0, position, position.inside)


def random_point(proxy, rng, depth):
    """Return a point at ``depth`` times the distance from the anchor to the region's edge."""
    region = proxy.region
    h = rng.normal(size=len(region.loadings)) @ region.loadings
    if len(region.sd):
        h = h + rng.normal(size=len(region.sd)) * region.sd
    radii = region.locate(region.anchor + h).radii
    return point_at(proxy, region.anchor + depth * h / (radii / region.limits).max())


def worst_ratio(residuals, tries=4):
    """Return the largest |residual| / bound over all rows, at and between random points.

    It also checks that the rows' residuals add up to the log-likelihood less the proxy.
    """
    proxy, rng, worst = residuals.proxy, np.random.default_rng(2), 0.0
    everything = np.arange(residuals.n)
    starts = np.cumsum([0] + [term.rows.n for term in proxy.terms])
    exact = np.concatenate([start + rows for start, rows in zip(starts, proxy.direct_positions)])
    rows = np.setdiff1d(everything, exact)
    unchecked = residuals.take(rows)
    for _ in range(tries):
        edge, inner = random_point(proxy, rng, 0.999), random_point(proxy, rng, rng.random())
        near = point_at(proxy, 0.95 * edge.phi + 0.05 * inner.phi)
        at_edge = residuals.at(unchecked, edge)[0]
        np.testing.assert_allclose(at_edge.sum(), residuals.totals(edge)[0], rtol=1e-6, atol=1e-6)
        cases = [(at_edge, residuals.point_bound(edge)), (at_edge, residuals.region_bound())]
        for move in (Move(edge, inner, 0.0), Move(edge, near, 0.0)):
            cases.append((residuals.change(unchecked, move), residuals.move_bound(move)))
        for values, bound in cases:
            bounds = residuals.take(rows, bound).bounds
            np.testing.assert_allclose(bounds.sum(), bound.total, rtol=1e-6, atol=1e-12)
            assert bounds.max(initial=0) <= bound.largest * (1 + 1e-9)
            worst = max(worst, (np.abs(values) / (bounds + 1e-10)).max(initial=0))
    return worst
