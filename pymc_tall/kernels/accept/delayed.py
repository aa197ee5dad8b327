"""Tests that read every row: plain Metropolis, and delayed acceptance (Christen & Fox 2005)."""

from pymc_tall.kernels.accept.decision import Decision


def full_data_test(d: Decision) -> bool:
    """Apply the Metropolis–Hastings rule itself."""
    return d.threshold < d.total()


def delayed_test(d: Decision) -> bool:
    """Test the two factors of the ratio in turn. Only moves that the proxy accepts cost a pass."""
    return d.threshold < 0 and -d.rng.standard_exponential() < d.total()
