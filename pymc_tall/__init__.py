"""PyMC step methods for tall data. The names in ``__all__`` are public; all else is private."""

from importlib.metadata import version

from pymc_tall._errors import BadDataError, NotTallError, TallWarning
from pymc_tall.steps.approximate import AusterityMH, MinibatchBarker, NaiveMH
from pymc_tall.steps.confidence import ConfidenceMH
from pymc_tall.steps.exact import DelayedAcceptanceMH, ExactMH, FireflyMC, PseudoMarginalMH

__all__ = [
    "AusterityMH",
    "BadDataError",
    "ConfidenceMH",
    "DelayedAcceptanceMH",
    "ExactMH",
    "FireflyMC",
    "MinibatchBarker",
    "NaiveMH",
    "NotTallError",
    "PseudoMarginalMH",
    "TallWarning",
]
__version__ = version("pymc_tall")
