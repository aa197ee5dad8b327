"""SGLD and SGHMC."""

from functools import partial
from typing import Any

from pymc_tall.chains.dynamics import HamiltonianDynamics, LangevinDynamics
from pymc_tall.steps import arguments
from pymc_tall.steps.diffusion import DiffusionStep
from pymc_tall.steps.docstrings import with_shared_docs

_BIASED = "none: biased by the step size; see the variance_inflation stat"
_ASSUMES = "a posterior near enough to Gaussian for that stat to measure the bias"


@with_shared_docs
class SGLD(DiffusionStep):
    """Stochastic-gradient Langevin dynamics: θ ← θ + (ε/2) ĝ + N(0, ε), with no accept step.

    Parameters
    ----------
    %(vars)s
    %(diffusion)s
    %(control_variate)s
    %(shared)s

    %(errors)s

    Notes
    -----
    **Guarantee.** None: the step size makes the draws too wide. For a Gaussian target of precision
    P and a gradient noise of variance V, their variance is (1 + εV/4) / (P (1 − εP/4)). The stat
    ``variance_inflation`` estimates that excess for the worst whitened coordinate, and above 10%
    there is a warning. A chain that blows up raises ``pymc.exceptions.SamplingError``.

    **Departures** from Welling & Teh (2011). The proxy is the gradient's control variate (Baker et
    al. 2019), direct rows are read at every step, coordinates are whitened, and the step size is
    constant. ``SGLD(control_variate=False, precondition=False, step_size=PolynomialDecay(...))``
    is the paper's method.

    Examples
    --------
    >>> with model:  # doctest: +SKIP
    ...     idata = pm.sample(step=SGLD())
    """

    _dynamics = LangevinDynamics

    _claims = _BIASED, _ASSUMES, "by default a control variate, whitening and a constant step"


@with_shared_docs
class SGHMC(DiffusionStep):
    """Stochastic-gradient HMC: θ ← θ + v, then v ← (1 − α) v + η ĝ + N(0, 2αη).

    Parameters
    ----------
    %(vars)s
    friction : float, optional
        α, from 0 to 1: the share of the velocity that a step removes. By default 1.5 √η, which
        follows the tuned step size η. With 0, the gradient's noise heats the chain without limit.
    %(diffusion)s
    %(control_variate)s
    %(shared)s

    %(errors)s

    Notes
    -----
    **Guarantee.** None: the step size makes the draws too wide. For a Gaussian target of precision
    P and a gradient noise of variance V, their variance is (1 + ηV/(2α)) / (P (1 − ηP/(4 − 2α))).
    The stat ``variance_inflation`` estimates that excess for the worst whitened coordinate, and
    overstates it at large steps. A chain that blows up raises ``pymc.exceptions.SamplingError``.

    **Departures** from Chen, Fox & Guestrin (2014). The proxy is the gradient's control variate,
    direct rows are read at every step, and coordinates are whitened. The momentum is never drawn
    again, and the injected noise is not reduced by an estimate of the gradient's (their β̂ is 0).
    """

    def __init__(self, vars: Any = None, *, friction: float | None = None, **shared: Any) -> None:
        if friction is not None and arguments.number("friction", friction, zero=True) > 1:
            raise ValueError(f"friction must be a number from 0 to 1, not {friction!r}.")
        if friction == 0 and shared.get("step_size") is None:
            raise ValueError("With friction=0 no step size has a small bias, so pass a step_size.")
        self._dynamics = partial(HamiltonianDynamics, friction=friction)
        super().__init__(vars, **shared)

    _claims = _BIASED, _ASSUMES, "by default a control variate and whitening; β̂ = 0"
