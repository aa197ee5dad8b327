"""Keep watch on a chain. R-hat and ESS miss one that never moves."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pymc.stats.convergence import SamplerWarning, WarningType

from pymc_tall.chains.mode_jumps import ModeJumps

_SHORT_HALT, _LONG_HALT = 25, 100  # in draws: one that needs explaining, and one that nothing does
_BY_CHANCE = 1e-12  # the chance of a halt, below which it is not luck
_BAD_R_HAT = 1.1  # the chains then disagree by about half an sd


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

    def warning(
        self, moved: bool, stats: dict[str, Any], jumps: ModeJumps | None
    ) -> SamplerWarning | None:
        """Take in a kept draw. Each warning comes once, as PyMC logs it with every draw."""
        self._draws, self._moves = self._draws + 1, self._moves + moved
        self._unmoved = 0 if moved else self._unmoved + 1
        for warning in (
            self._stuck(),
            stats.get("warning"),
            self._diverged(stats),
            self._confined(jumps),
        ):
            if warning and warning.kind not in self._said:
                self._said.add(warning.kind)
                return warning
        return None

    def _confined(self, jumps: ModeJumps | None) -> SamplerWarning | None:
        if jumps is None or jumps.expected < 50 or jumps.made > jumps.expected / 50:
            return None
        message = (
            f"{self._name}: a chain can hardly jump between the modes, so the shares of the draws are "
            "not the modes' masses. Constrain the model to one mode at a time, and weigh the fits "
            "with pymc_tall.evidence."
        )
        return SamplerWarning(WarningType.CONVERGENCE, message, "warn")

    def _diverged(self, stats: dict[str, Any]) -> SamplerWarning | None:
        if not stats.get("diverging"):
            return None
        message = (
            "A draw diverged, so the draws may miss a narrow part of the posterior. For still smaller "
            f"steps, pass {self._name}(target_accept=0.95); or reparameterise, as for NUTS."
        )
        return SamplerWarning(WarningType.DIVERGENCES, message, "warn")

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
        return SamplerWarning(WarningType.BAD_ACCEPTANCE, message, "warn")


def disagreement(draws: Mapping[str, Any]) -> str | None:
    """Say which variable's chains disagree, by split R-hat. Each is (chain, draw, ...)."""
    worst, culprit = _BAD_R_HAT, None
    for name, variable in draws.items():
        x = np.asarray(variable).reshape(*variable.shape[:2], -1)
        if (half := x.shape[1] // 2) < 50:  # in fewer draws, it is high by chance
            return None
        x = x[:, : 2 * half, :: 1 + x.shape[2] // 1000].reshape(2 * len(x), half, -1).astype(float)
        within, between = x.var(axis=1).mean(axis=0), x.mean(axis=1).var(axis=0, ddof=1)
        r_hat = np.sqrt(1 + (between / within.clip(1e-20 * x[0, 0] ** 2 + 1e-300)).max(initial=0))
        worst, culprit = max((worst, culprit or ""), (r_hat, name))
    return f"The chains disagree: R-hat is {worst:.3g} for {culprit!r}" if culprit else None
