"""Lay out a proxy for the bounds on event rates, and bound it again on a larger region."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from pymc_tall.formula.program import Program
from pymc_tall.kernels.dynamics.rate_bounds import Envelope
from pymc_tall.model.split import Split
from pymc_tall.proxy.likelihood import Likelihood
from pymc_tall.proxy.proxy import Proxy
from pymc_tall.proxy.survey import survey

_GROWTH = 1.4  # a Gaussian's chance of getting this much further out is about squared


def envelope(proxy: Proxy, slopes: Program, places: np.ndarray) -> Envelope:
    """Return what ``rate_bounds`` needs, for a bounded proxy without a cubic."""
    assert proxy.weighted is not None
    p, region, size = proxy.polynomial, proxy.region, len(proxy.region.anchor)
    hessian = sparse.csr_array((p.curvatures, p.neighbours, p.starts), (size, size)).toarray()
    n_factors = len(region.whitening)
    rest = (np.eye(size) - region.loadings.T @ region.whitening)[: len(region.watched)]
    to_region = np.vstack(
        [region.whitening / max(n_factors, 1) ** 0.5, region.watched[:, None] * rest]
    )
    return Envelope(
        slopes,
        places,
        np.array([hessian, 0 * hessian]),
        np.array([to_region, 0 * to_region]),
        n_factors,
        region.limits,
        float(sum(rows.totals.sum() for rows in proxy.weighted)),
        proxy.kind.expands,
    )


def enlarged(model: Split, proxy: Proxy) -> Proxy:
    """Return the proxy for a larger trust region around the same anchor. It costs a pass."""
    region = replace(proxy.region, limits=_GROWTH * proxy.region.limits)
    return survey(Likelihood(model, proxy.tempering), region, proxy.kind, proxy.direct_positions)
