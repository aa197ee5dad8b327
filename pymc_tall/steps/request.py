"""Look over what ``pm.sample`` was asked for, before it starts."""

from typing import Any

from pymc_tall._errors import warn

_LARGE_RESULT = 5e8  # bytes; beyond this, a laptop may notice


def review(asked: dict[str, Any], step_name: str, rows: int) -> None:
    """Refuse or warn of arguments that will not do what the user expects."""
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
