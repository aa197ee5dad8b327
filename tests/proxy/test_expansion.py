"""The expansion against one written with NumPy design matrices, in its dense and sparse forms."""

from functools import cache

import numpy as np
import pymc as pm
import pytest
from scipy import sparse

from pymc_tall.proxy.likelihood import Likelihood
from tests import uncompiled

N = 1500
GROUPS = {"dense": 9, "sparse": 210}  # in each table; a Hessian is sparse above 200 coefficients
# A predictor is a sum of parts, each a variable, its weights and its index. With no index, the
# weights are a matrix.
LAYOUTS = {
    "one index": [[("a", "one", "g")]],
    "crossed": [[("a", "one", "g"), ("b", "x", "h")]],
    "a table read twice": [[("a", "one", "g"), ("a", "x", "h")]],
    "an index read twice": [[("a", "one", "g"), ("b", "x", "g")]],
    "dense by indexed": [[("beta", "X", None), ("a", "x", "g")]],
    "two predictors": [
        [("beta", "X", None), ("a", "one", "g"), ("b", "x", "h")],
        [("gamma", "Z", None), ("a", "z", "h")],
    ],
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS)
both_forms = pytest.mark.parametrize("form", GROUPS)


def expansion_at(parts, phi):
    """Return the quadratic expansion of all rows."""
    return Likelihood(parts, 1.0).expansion(phi)


def surveyed(parts):
    """Return the proxy with its cubic, and the rows that it leaves out."""
    proxy = uncompiled.bounded(parts).proxy
    return proxy, proxy.direct_positions[0]


class Case:
    """A Poisson model of one predictor or a normal one of two, and its design matrices in φ."""

    def __init__(self, layout, groups):
        rng, self.layout = np.random.default_rng(0), layout
        self.data = data = {"one": np.ones(N), "x": rng.normal(size=N), "z": rng.uniform(-1, 1, N)}
        data |= {name: rng.normal(0, 0.5, (N, 3)) for name in "XZ"}
        data |= {name: rng.integers(1, groups, size=N) for name in "gh"}  # no row reads group 0
        data["h"][:50] = data["g"][:50]  # these rows can read one coefficient twice
        self.y = rng.poisson(1.5, N)
        sizes = {name: groups if index else 3 for parts in layout for name, _, index in parts}
        with pm.Model() as model:
            variables = {name: pm.Normal(name, shape=size) for name, size in sizes.items()}
            eta = [sum(self._part(variables, *part) for part in parts) for parts in layout]
            if len(eta) == 1:
                pm.Poisson("y", pm.math.exp(eta[0]), observed=self.y)
            else:
                pm.Normal("y", eta[0], pm.math.exp(eta[1]), observed=self.y)
        self.parts = uncompiled.split(model)

        # φ is θ in some order. Each variable becomes the matrix that picks it out of φ.
        numbers = np.arange(sum(sizes.values()), dtype=float)
        order = self.parts.base.phi(numbers)
        np.testing.assert_array_equal(np.sort(order), numbers)
        picks = {k: v[:, None] == order for k, v in self.parts.parameters.unravel(numbers).items()}
        self.matrices = [[self._part(picks, *part) for part in parts] for parts in layout]
        self.design, self.size = [sum(parts) for parts in self.matrices], len(order)

    def _part(self, variables, name, weights, index):
        if index is None:
            return self.data[weights] @ variables[name]
        return (self.data[weights] * variables[name][self.data[index]].T).T

    def derivatives(self, phi):
        """Return each row's f_j, f_jk and f_jjj."""
        eta = [matrix @ phi for matrix in self.design]
        if len(eta) == 1:
            rate = np.exp(eta[0])
            return [self.y - rate], [[-rate]], [-rate]
        r, w = self.y - eta[0], np.exp(-2 * eta[1])
        seconds = [[-w, -2 * r * w], [-2 * r * w, -2 * r**2 * w]]
        return [r * w, r**2 * w - 1], seconds, [0 * r, 4 * r**2 * w]

    def quadratic(self, phi, rows=1.0):
        """Return the gradient and the Hessian of the rows that are marked."""
        firsts, seconds, _ = self.derivatives(phi)
        gradient = sum((rows * f) @ a for f, a in zip(firsts, self.design))
        hessian = sum(
            (a.T * (rows * f)) @ b
            for a, row in zip(self.design, seconds)
            for b, f in zip(self.design, row)
        )
        return gradient, hessian

    def cubic(self, phi, shared, e, rows):
        """Return Σ f_jjj (x³ + 3 x² δ) / 6, where ``e`` moves a group by x and ``shared`` by δ."""
        total, thirds = 0.0, self.derivatives(phi)[2]
        for parts, matrices, design, f in zip(self.layout, self.matrices, self.design, thirds):
            for x in (matrix @ e for matrix, (*_, index) in zip(matrices, parts) if index):
                total += (rows * f) @ (x**3 + 3 * x**2 * (design @ shared)) / 6
        return total


@cache
def case_of(layout, form):
    return Case(LAYOUTS[layout], GROUPS[form])


@every_layout
@both_forms
def test_gradient_and_hessian(layout, form):
    case = case_of(layout, form)
    phi = np.random.default_rng(1).normal(0, 0.3, case.size)
    expansion, (gradient, hessian) = expansion_at(case.parts, phi), case.quadratic(phi)
    assert sparse.issparse(expansion.hessian) == (form == "sparse")
    np.testing.assert_allclose(expansion.gradient, gradient, atol=1e-8)
    np.testing.assert_allclose(sparse.csr_array(expansion.hessian).toarray(), hessian, atol=1e-8)


@every_layout
@both_forms
def test_the_proxy_is_the_quadratic_and_cubic_of_the_rows_that_are_not_direct(layout, form):
    case, rng = case_of(layout, form), np.random.default_rng(2)
    proxy, exact = surveyed(case.parts)
    anchor, rows = proxy.region.anchor, ~np.isin(np.arange(N), exact)
    assert rows.mean() > 0.5
    gradient, hessian = case.quadratic(anchor, rows)
    for h in rng.normal(0, 0.2, (3, case.size)):
        point = uncompiled.point_at(proxy, anchor + h)
        e = point.position.e
        cubic = case.cubic(anchor, h - e, e, rows)
        assert abs(cubic) > 1e-3
        beyond_quadratic = point.polynomial - gradient @ h - h @ hessian @ h / 2
        np.testing.assert_allclose(beyond_quadratic, cubic, rtol=1e-6)


@both_forms
def test_with_one_index_the_error_is_of_fourth_order(form):
    case = case_of("one index", form)
    proxy, exact = surveyed(case.parts)
    anchor, rows = proxy.region.anchor, ~np.isin(np.arange(N), exact)
    h = np.random.default_rng(3).normal(0, 0.02, case.size)

    def log_likelihood(phi):
        eta = case.design[0] @ phi
        return rows @ (case.y * eta - np.exp(eta))

    def error(step):
        change = log_likelihood(anchor + step) - log_likelihood(anchor)
        return change - uncompiled.point_at(proxy, anchor + step).polynomial

    assert error(h) / error(h / 2) == pytest.approx(16, rel=0.02)
