"""The one loop that VI and EP run: a step, and a verdict after each."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from tqdm import tqdm

_QUIET_SECONDS = 5.0


class Status(enum.Enum):
    CONVERGED = enum.auto()
    OUT_OF_ITERATIONS = enum.auto()
    CIRCLING = enum.auto()
    UNSTABLE = enum.auto()


class Outcome[State](NamedTuple):
    state: State
    history: list[float]
    status: Status


def progress_bar(label: str | None, total: int) -> tqdm:
    """It shows only with a label, on a terminal, and once the work has taken a few seconds."""
    disable = None if label else True
    return tqdm(
        total=total, desc=label, disable=disable, delay=_QUIET_SECONDS, mininterval=1, leave=False
    )


def iterate[State](
    step: Callable[[State], tuple[State, float]],
    state: State,
    verdict: Callable[[list[float]], Status | None],
    max_iter: int,
    label: str | None,
) -> Outcome[State]:
    """Step until ``verdict`` ends the run. With a label, a long run shows a progress bar."""
    history: list[float] = []
    with progress_bar(label, max_iter) as bar:
        for _ in range(max_iter):
            state, figure = step(state)
            history.append(figure)
            bar.set_postfix_str(f"{figure:.6g}", refresh=False)
            bar.update()
            if status := verdict(history):
                return Outcome(state, history, status)
    return Outcome(state, history, Status.OUT_OF_ITERATIONS)
