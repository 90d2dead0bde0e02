"""Checking whether a sampler's draws are good enough to judge another fit by."""

from typing import NamedTuple

import numpy as np

from ..posterior.factors import Draws
from .monte_carlo import effective_sizes
from .r_hat import largest_r_hat

# A quantity has mixed if no entry has an R-hat above this...
MAX_R_HAT = 1.05
# ...or a bulk effective sample size below this.
MIN_EFFECTIVE_SIZE = 100
# The draws cannot be trusted if this proportion of the transitions diverge, or more.
MAX_DIVERGENT_PROPORTION = 0.01

# A point mass holds most entries of these at one value, so that their R-hat says little.
_QUANTITIES_WITH_POINT_MASS = ("W", "log_scale", "shrinkage")


class Mixing(NamedTuple):
    """This is how well the worst entries of a quantity have mixed."""

    r_hat: float
    effective_size: float

    @classmethod
    def of(cls, draws: np.ndarray) -> "Mixing":
        """Check draws of shape (chain, draw, entries)."""
        return cls(largest_r_hat(draws), float(effective_sizes(draws, "bulk").min()))

    @property
    def is_good(self) -> bool:
        return self.r_hat <= MAX_R_HAT and self.effective_size >= MIN_EFFECTIVE_SIZE


class Health(NamedTuple):
    """This is the state of one sampler's draws."""

    mixing: dict[str, Mixing]  # by quantity
    divergent_proportion: float  # NaN if the sampler cannot diverge

    @classmethod
    def of(cls, quantities: Draws, statistics: Draws) -> "Health":
        """Check each quantity, (chain, draw, entries). ``statistics`` are the sampler's own."""
        monitored = dict(quantities)
        if "n_active" in statistics:
            summaries = np.stack(list(statistics.values()), axis=-1).astype(float)
            monitored |= {
                name: summaries for name in _QUANTITIES_WITH_POINT_MASS if name in quantities
            }
        diverging = statistics.get("diverging")
        return cls(
            mixing={name: Mixing.of(draws) for name, draws in monitored.items()},
            divergent_proportion=np.nan if diverging is None else float(diverging.mean()),
        )

    @property
    def has_diverged(self) -> bool:
        return self.divergent_proportion >= MAX_DIVERGENT_PROPORTION

    @property
    def unmixed(self) -> list[str]:
        """List the quantities that have not mixed."""
        return [name for name, mixing in self.mixing.items() if not mixing.is_good]

    def table_row(self) -> dict[str, float]:
        """Give the figures that ``Comparison.health`` describes."""
        return {
            "max_r_hat": max(mixing.r_hat for mixing in self.mixing.values()),
            "min_ess": min(mixing.effective_size for mixing in self.mixing.values()),
            "divergent_share": self.divergent_proportion,
        }
