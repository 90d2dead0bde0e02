"""The one loop that VI and EP run: jitted steps, and a verdict after each."""

import contextlib
import enum
import numbers
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from threadpoolctl import threadpool_limits
from tqdm import tqdm

_QUIET_SECONDS = 5.0
_SERIAL_LAPACK_SIZE = 800


class Status(enum.Enum):
    CONVERGED = enum.auto()
    OUT_OF_ITERATIONS = enum.auto()
    UNSTABLE = enum.auto()


class Outcome[State](NamedTuple):
    state: State
    history: list[float]
    status: Status


def iterate[State](
    step: Callable[[State], tuple[State, float]],
    state: State,
    verdict: Callable[[list[float]], Status | None],
    max_iter: int,
    label: str | None,
) -> Outcome[State]:
    """Step until ``verdict`` ends the run. With a label, a long run shows a progress bar."""
    history: list[float] = []
    with tqdm(
        total=max_iter,
        desc=label,
        disable=not label,
        delay=_QUIET_SECONDS,
        mininterval=1,
        leave=False,
    ) as bar:
        for _ in range(max_iter):
            state, figure = step(state)
            history.append(figure)
            bar.set_postfix_str(f"{figure:.6g}", refresh=False)
            bar.update()
            if status := verdict(history):
                return Outcome(state, history, status)
    return Outcome(state, history, Status.OUT_OF_ITERATIONS)


@contextlib.contextmanager
def fitting(factorized_size: int) -> Iterator[None]:
    """Compute in float64, leaving JAX's global settings alone.

    LAPACK's threads spin after each call and starve XLA's, so small factorisations use one.
    """
    limit = 1 if factorized_size < _SERIAL_LAPACK_SIZE else None
    with jax.enable_x64(True), threadpool_limits(limit, user_api="blas"):
        yield


def check_count(name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}; got {value!r}.")


def check_stopping(max_iter: Any, tol: Any) -> None:
    check_count("max_iter", max_iter)
    if not isinstance(tol, numbers.Real) or not float(tol) >= 0:
        raise ValueError(f"tol must be a number, zero or more; got {tol!r}.")


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}; got {value!r}.")


def warn_unconverged(message: str) -> None:
    from sklearn.exceptions import ConvergenceWarning

    warnings.warn(message, ConvergenceWarning, stacklevel=3)
