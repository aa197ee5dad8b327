"""Keep watch on a chain. R-hat and ESS miss one that never moves."""

from typing import Any

from pymc.exceptions import SamplingError
from pymc.stats.convergence import SamplerWarning, WarningType

_SHORT_HALT, _LONG_HALT = 25, 100  # in draws: one that needs explaining, and one that nothing does
_BY_CHANCE = 1e-12  # the chance of a halt, below which it is not luck
_HARDLY_EVER = 0.05  # the share of draws that move, below which they are of no use


class Watch:
    """For one chain. With ``tuned``, the proposals are ours, so a frozen chain is our fault."""

    def __init__(self, name: str, tuned: bool) -> None:
        self._name, self._tuned = name, tuned
        self._draws = self._moves = self._unmoved = self._unmoved_in_tuning = 0
        self._said: set[WarningType] = set()

    def needs_restart(self, moved: bool) -> bool:
        """Take in a tuning draw, and say whether the chain should start again somewhere else."""
        self._unmoved_in_tuning = 0 if moved else self._unmoved_in_tuning + 1
        return self._tuned and not moved and self._unmoved_in_tuning % _SHORT_HALT == 0

    def left_its_start(self) -> SamplerWarning:
        """Return the warning for a restart from values that the user chose."""
        message = (
            f"{self._name}: a chain could not move from its initvals, so it has started again from "
            "the posterior that set-up found. To have set-up look near them, give them to the "
            "variables, as initval=."
        )
        return SamplerWarning(WarningType.BAD_PARAMS, message, "warn")

    def warning(self, moved: bool, stats: dict[str, Any]) -> SamplerWarning | None:
        """Take in a kept draw. Each warning comes once, as PyMC logs it with every draw."""
        self._draws, self._moves = self._draws + 1, self._moves + moved
        self._unmoved = 0 if moved else self._unmoved + 1
        for warning in (self._stuck(), stats.get("warning"), self._diverged(stats)):
            if warning and warning.kind not in self._said:
                self._said.add(warning.kind)
                return warning
        return None

    def _diverged(self, stats: dict[str, Any]) -> SamplerWarning | None:
        if not stats.get("diverging"):
            return None
        advice = f"To raise target_accept, give it to the step: {self._name}(target_accept=0.95)."
        return SamplerWarning(WarningType.DIVERGENCES, f"A draw diverged. {advice}", "warn")

    def _stuck(self) -> SamplerWarning | None:
        if self._unmoved < _SHORT_HALT:
            return None
        halting = 1 - self._moves / (self._draws - self._unmoved + 1)
        if self._unmoved < _LONG_HALT and halting**self._unmoved > _BY_CHANCE:
            return None
        message = (
            f"{self._name}: a chain is stuck; it has not moved for {self._unmoved} draws. The "
            "proposals do not fit the posterior there, so the draws cannot be trusted. Look for a "
            "parameter that the data barely bound, and compare with NUTS on a subset of the rows."
        )
        if self._tuned and self._unmoved >= _LONG_HALT and self._moves < _HARDLY_EVER * self._draws:
            raise SamplingError(message)
        return SamplerWarning(WarningType.BAD_ACCEPTANCE, message, "warn")
