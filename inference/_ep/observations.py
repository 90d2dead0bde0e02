"""How rows become the Gaussian pseudo-data that the linear stage sees, and how Ψ is learnt."""

from typing import Protocol

from ...models._arrays import Array, Scalar
from .linear import Linear
from .state import PseudoData, Settings, State


class Observations(Protocol):
    @property
    def is_exact(self) -> bool:
        """Whether the pseudo-data are the data, so that they need no first update."""

    def start(self) -> tuple[PseudoData, Array]:
        """The first pseudo-data, and the offsets that go with W = 0. On the host."""

    def update(
        self, state: State, linear: Linear, damping: float, settings: Settings
    ) -> tuple[PseudoData, Scalar]:
        """The next pseudo-data, and each task's mean squared slope of a prediction in its fit."""
