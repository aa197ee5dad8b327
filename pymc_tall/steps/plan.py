"""What set-up found, in words."""

import math
from dataclasses import dataclass


def forecast_of(seconds_per_draw: float) -> str:
    """Say how long sampling will take."""
    if math.isnan(seconds_per_draw):
        return "As long as NUTS: each chain warms up by itself"
    return f"{1000 * seconds_per_draw:,.1f} s for 1,000 draws of one chain"


@dataclass(frozen=True)
class Plan:
    """The report behind ``step.plan``. Print it; its wording may change between releases.

    Attributes
    ----------
    rows : int
        The rows in all terms.
    exact_rows : int
        The rows that are read at every gradient, before identical ones are merged.
    passes : float
        The passes over the rows that set-up made.
    seconds : float
        The time that set-up took.
    rows_per_draw : float
        The rows that a draw read in a short trial run, on average. NaN if there was none: plain NUTS
        is not tried when nothing else is left.
    seconds_per_draw : float
        The time that a draw took there, work on the proxy included.
    guarantee : str
        What can be said about the draws.
    """

    rows: int
    exact_rows: int
    passes: float
    seconds: float
    rows_per_draw: float
    seconds_per_draw: float
    guarantee: str
    _title: str
    _details: tuple[tuple[str, str], ...]
    _fine_print: tuple[tuple[str, str], ...]

    def __repr__(self) -> str:
        share = f" ({self.rows_per_draw / self.rows:.2%} of the rows)" if self.rows else ""
        tried = f"{self.rows_per_draw:,.0f} rows a draw{share}"
        lines = [
            *self._details,
            ("set-up", f"{self.passes:.1f} passes, {self.seconds:.1f} s"),
            ("trial run", "none" if math.isnan(self.rows_per_draw) else tried),
            ("forecast", forecast_of(self.seconds_per_draw)),
            ("guarantee", self.guarantee),
            *self._fine_print,
        ]
        return "\n".join([self._title, *(f"  {label:<12}{text}" for label, text in lines)])
