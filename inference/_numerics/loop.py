"""Iteration: a loop with a verdict after each step, its progress bar, and Anderson acceleration."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

_QUIET_SECONDS, _SECONDS_BETWEEN_UPDATES = 5.0, 1.0


class Status(enum.Enum):
    CONVERGED = enum.auto()
    OUT_OF_ITERATIONS = enum.auto()
    UNSTABLE = enum.auto()


class Outcome[State](NamedTuple):
    state: State
    history: list[float]
    status: Status


def progress_bar(label: str | None, total: int | None = None) -> tqdm:
    """It shows only with a label, on a terminal, and once the work has taken a few seconds.

    Without a ``total`` it counts, and promises no time.
    """
    disable = None if label else True
    return tqdm(
        total=total,
        desc=label,
        disable=disable,
        delay=_QUIET_SECONDS,
        mininterval=_SECONDS_BETWEEN_UPDATES,
        leave=False,
    )


def iterate[State](
    step: Callable[[State], tuple[State, float]],
    state: State,
    verdict: Callable[[list[float]], Status | None],
    max_iter: int,
    label: str | None,
) -> Outcome[State]:
    """Step until ``verdict`` ends the run. With a label, a long run shows its ELBO."""
    history: list[float] = []
    with progress_bar(label) as bar:
        for _ in range(max_iter):
            state, figure = step(state)
            history.append(figure)
            bar.set_postfix_str(f"ELBO {figure:.6g}", refresh=False)
            bar.update()
            if status := verdict(history):
                return Outcome(state, history, status)
    return Outcome(state, history, Status.OUT_OF_ITERATIONS)


class Memory(NamedTuple):
    """The latest images g(x) and residuals g(x) − x, newest first, and how many were seen."""

    images: np.ndarray
    residuals: np.ndarray
    seen: np.ndarray


def extrapolate(
    memory: Memory | None, image: np.ndarray, residual: np.ndarray, depth: int
) -> tuple[Memory, np.ndarray]:
    """Record one step, and return the move from ``image`` to the mixture of least residual."""
    if memory is None:
        memory = Memory(
            images=np.zeros((depth, image.size)),
            residuals=np.zeros((depth, residual.size)),
            seen=np.zeros((), int),
        )
    images = np.vstack([image, memory.images[:-1]])
    residuals = np.vstack([residual, memory.residuals[:-1]])
    differences = np.where(np.arange(depth)[:, None] <= memory.seen, residuals - residual, 0)
    normal = differences @ differences.T
    ridge = (1e-10 * np.trace(normal) + 1e-300) * np.eye(depth)
    mixture = np.linalg.solve(normal + ridge, -differences @ residual)
    return Memory(images, residuals, memory.seen + 1), mixture @ images - mixture.sum() * image
