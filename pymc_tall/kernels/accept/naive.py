"""Naive subsampling, which is wrong (Bardenet, Doucet & Holmes 2017, §6)."""

from pymc_tall.kernels.accept.decision import Decision


def naive_test(d: Decision, batch_size: int, noise_decides: bool) -> bool:
    """Scale one minibatch up to all rows, and treat the estimate as the truth.

    It is unbiased for the log-likelihood, but acceptance is not linear in that. The noise lets bad
    moves through, as a higher temperature would.
    """
    r = d.uniform(batch_size)
    estimate = r.sum() * d.n / max(len(r), 1)
    return estimate > (-d.known if noise_decides else d.threshold)
