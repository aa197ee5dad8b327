"""The full-data decision, with no row read unless a bound on all residuals leaves it open."""

from pymc_tall.kernels.accept.decision import Decision


def squeeze_test(d: Decision) -> bool:
    """Decide for a proxy on cells, whose bound is far below 1."""
    bound = d._residuals.error_bound
    if abs(d.threshold) > bound(d._move.current) + bound(d._move.proposed):
        return d.threshold < 0
    return d.total() > d.threshold
