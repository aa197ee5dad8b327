"""What set-up leaves for the chains. None of it changes afterwards."""

from typing import NamedTuple

import numpy as np

from pymc_tall.fit.mode import Modes
from pymc_tall.fit.pilot import Pilot
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.recentring import UNCHANGED, Recentring
from pymc_tall.model.split import Split
from pymc_tall.proxy.proxy import Proxy


class Fit(NamedTuple):
    """Where the posterior lies and how to move in it. It holds no rows."""

    pilot: Pilot
    recentring: Recentring = UNCHANGED  # the coordinates of the density, the pilot and the chains
    other_modes: Modes = Modes()
    way: str = ""  # and why, unless it is a Taylor proxy for all rows
    passes: float = 0.0  # that it took

    def to_model(self, theta: np.ndarray) -> np.ndarray:
        """Return a chain's θ in the model's own coordinates."""
        return self.recentring.to_model(theta)

    def from_model(self, theta: np.ndarray) -> np.ndarray:
        """Return the model's θ in a chain's coordinates."""
        return self.recentring.from_model(theta)


class Setup(NamedTuple):
    """The compiled model, the rows with their bounds, and the fit."""

    model: Split
    proxy: Proxy
    fit: Fit

    def density(self, power: float = 1.0) -> Density:
        """Return the proxy posterior, for use in this process."""
        return self.model.base.density(
            self.proxy.polynomial, self.proxy.exact, power, self.fit.recentring
        )

    def with_pilot(self, pilot: Pilot) -> "Setup":
        """Return the same proxy with another pilot."""
        return self._replace(fit=self.fit._replace(pilot=pilot))
