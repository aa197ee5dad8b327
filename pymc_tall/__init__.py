"""PyMC step methods for tall data. The names in ``__all__`` are public; all else is private."""

from importlib.metadata import version

from pymc_tall._errors import BadDataError, NotTallError, TallWarning
from pymc_tall.steps.confidence import ConfidenceMH

__all__ = ["BadDataError", "ConfidenceMH", "NotTallError", "TallWarning"]
__version__ = version("pymc_tall")
