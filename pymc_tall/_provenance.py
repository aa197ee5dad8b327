"""The attributes by which a result says how it was made. Stored results keep these names."""

from collections.abc import Iterable
from importlib.metadata import version

LATENT = "pymc_tall_latent"  # a line for each value variable: "f by row", or "a by block"


def attributes(step: str, guarantee: str, warnings: Iterable[str], plan: str) -> dict[str, str]:
    """Return them as plain strings, which netCDF and Zarr both keep."""
    return {
        "pymc_tall_step": step,
        "pymc_tall_version": version("pymc_tall"),
        "pymc_tall_guarantee": guarantee,
        "pymc_tall_plan": plan,
        "pymc_tall_warnings": "\n".join(dict.fromkeys(warnings)),
    }
