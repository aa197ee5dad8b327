"""Look over what ``pm.sample`` was asked for, before it starts."""

from typing import Any

from pymc_tall._errors import warn

_LARGE_RESULT = 5e8  # bytes; beyond this, a laptop may notice
_LARGE_DRAWS = 2e9  # bytes; PyMC holds them twice as it builds the result
_SMALL_VARIABLE = 1000  # entries, or 32 MB of draws


def review(asked: dict[str, Any], step_name: str, rows: int, sizes: dict[str, int]) -> None:
    """Refuse or warn of arguments that will not do what the user expects.

    ``sizes`` are those of the free variables.
    """
    if "target_accept" in asked["kwargs"].get("nuts", {}):
        raise ValueError(
            "pm.sample passes target_accept only to its own NUTS. Give it to the step: "
            f"step={step_name}(target_accept={asked['kwargs']['nuts']['target_accept']})."
        )
    size = 8 * asked["chains"] * asked["draws"] * rows
    if (asked["idata_kwargs"] or {}).get("log_likelihood") and size > _LARGE_RESULT:
        warn(
            f"log_likelihood will take {size / 1e9:.1f} GB, for {asked['chains']} x "
            f"{asked['draws']:,} draws of {rows:,} rows, and a pass for each draw. Leave it out, "
            "and compare models with pymc_tall.loo, which does not need it."
        )
    kept = {name: size for name, size in sizes.items() if name in (asked["var_names"] or sizes)}
    if (size := 8 * asked["chains"] * asked["draws"] * sum(kept.values())) > _LARGE_DRAWS:
        small = [name for name in kept if kept[name] <= _SMALL_VARIABLE]
        warn(
            f"The draws of {sum(kept.values()):,} parameters will take {size / 1e9:.1f} GB, and "
            f"twice that for a while. To keep only the small variables, pass var_names={small} "
            "to pm.sample."
        )
