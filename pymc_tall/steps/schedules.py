"""Step sizes that fall as a chain goes on."""

from dataclasses import dataclass

from pymc_tall.steps import arguments


@dataclass(frozen=True)
class PolynomialDecay:
    """Welling and Teh's schedule: step number k, counted from 0, has the size a (b + k)^−γ.

    Pass it as the ``step_size`` of `SGLD` or `SGHMC`. The count starts with tuning.

    Parameters
    ----------
    a : float
        The scale of all steps.
    b : float, default 1.0
        The decay sets in after about this many steps.
    gamma : float, default 0.55
        The exponent γ. The paper's theory needs 0.5 < γ ≤ 1.

    Notes
    -----
    Late draws cover less ground than early ones, so weight each draw by its ``step_size`` stat:
    ``idata.posterior["x"].weighted(idata.sample_stats["step_size"]).mean(("chain", "draw"))``.
    Such averages converge to the posterior's (Teh, Thiery & Vollmer 2016). ArviZ's summaries give
    all draws the same weight.
    """

    a: float
    b: float = 1.0
    gamma: float = 0.55

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            arguments.number(name, value)

    @classmethod
    def between(
        cls, first: float, last: float, steps: int, gamma: float = 0.55
    ) -> "PolynomialDecay":
        """Return the schedule that falls from one size to another.

        Parameters
        ----------
        first, last : float
            The sizes of step 0 and of step number ``steps``.
        steps : int
            The length of the run: (tune + draws) × ``steps_per_draw``.
        gamma : float, default 0.55
            The exponent γ.

        Returns
        -------
        PolynomialDecay
        """
        ratio = arguments.number("first", first) / arguments.number("last", last, below=first)
        b = arguments.count("steps", steps) / (ratio ** (1 / arguments.number("gamma", gamma)) - 1)
        return cls(first * b**gamma, b, gamma)

    def __call__(self, k: int) -> float:
        """Return the size of step number ``k``."""
        return self.a * (self.b + k) ** -self.gamma
