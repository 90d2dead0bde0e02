"""This module prepares the arguments that a user gives to ``Model.__call__``."""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from .._arrays import Array, times_blocks
from .._background import background_weights
from .._hierarchy import (
    Hierarchy,
)
from .._hyperparameters import is_traced
from .._likelihoods.tasks import TaskLikelihoods
from ..likelihoods import Likelihood


def checked_arrays(
    X: ArrayLike, Y: ArrayLike | None, n_tasks: int | None
) -> tuple[Array, Array | None, int]:
    """Convert X and Y to JAX matrices, check their shapes, and return them with P."""
    X = jnp.asarray(X, dtype=float)
    if X.ndim != 2:
        raise ValueError(f"X must be N×D; got shape {X.shape}.")
    if Y is None:
        if n_tasks is None:
            raise ValueError("Give Y to condition on, or n_tasks to simulate.")
        return X, None, n_tasks
    Y = jnp.asarray(Y, dtype=float)
    if Y.ndim == 1:
        Y = Y[:, None]
    if Y.ndim != 2 or len(Y) != len(X) or n_tasks not in (None, Y.shape[1]):
        raise ValueError(f"Y must be {len(X)}×{n_tasks or 'P'} to match X; got shape {Y.shape}.")
    return X, Y, Y.shape[1]


def _with_blocks_of_classes(likelihoods: Sequence[Likelihood]) -> list[Likelihood]:
    """Take each run of neighbouring categorical columns for the classes of one target."""
    by_task: list[Likelihood] = []
    for target, (likelihood, run) in enumerate(itertools.groupby(likelihoods)):
        n_columns = len(list(run))
        if likelihood._is_multinomial and n_columns == 1:
            raise ValueError(
                'The program takes classes as neighbouring "categorical" columns, with an '
                "indicator for each class."
            )
        by_task += [likelihood._of_target(target)] * n_columns
    return by_task


def _check_one_class_in_each_row(indicators: np.ndarray, tasks: np.ndarray) -> None:
    """Refuse a row of a categorical target that neither has exactly one class nor is missing."""
    is_valid = (indicators.sum(1) == 1) | np.isnan(indicators).all(1)
    if not is_valid.all():
        raise ValueError(
            f"Columns {tasks[0]} to {tasks[-1]} of Y are the classes of one target, so each row "
            f"needs a single 1, or else NaN throughout; row {is_valid.argmin()} has neither."
        )


def program_likelihoods(likelihoods: Sequence[Likelihood], Y: Array | None) -> TaskLikelihoods:
    """Check Y against the tasks' likelihoods, and read from it any undeclared ordinal levels.

    Neither is possible if Y is absent or traced, and the likelihoods are then left as they are.
    """
    likelihoods = _with_blocks_of_classes(likelihoods)
    if Y is None or is_traced(Y):
        return TaskLikelihoods(tuple(likelihoods))

    completed_likelihoods = []
    for task, targets in enumerate(np.asarray(Y, float).T):
        likelihood = likelihoods[task]
        observed_rows = np.flatnonzero(~np.isnan(targets))
        observed_values = targets[observed_rows]
        if likelihood._read_as == "ordinal" and getattr(likelihood, "levels", None) is None:
            likelihood = likelihood._with_levels(tuple(np.unique(observed_values).tolist()))
        invalid_rows = observed_rows[~likelihood._allows(observed_values)]
        if len(invalid_rows):
            row = invalid_rows[0]
            raise ValueError(
                f"Column {task} of Y holds {targets[row]:g} in row {row}, but {likelihood!r} "
                f"needs {likelihood._allowed_values_description}."
            )
        completed_likelihoods.append(likelihood)
    completed = TaskLikelihoods(tuple(completed_likelihoods))
    for tasks in completed.class_blocks:
        _check_one_class_in_each_row(np.asarray(Y)[:, tasks], tasks)
    return completed


def with_background_weights(
    hierarchy: Hierarchy, X: Array, sample_weight: ArrayLike | None
) -> Hierarchy:
    """Return the hierarchy with the background's relative variances a_j computed from X."""
    layout = hierarchy.layout
    row_weights = jnp.ones(len(X)) * jnp.asarray(1.0 if sample_weight is None else sample_weight)
    centred = X - row_weights @ X / row_weights.sum()
    design: Array = centred[:, layout.order] * jnp.sqrt(row_weights)[:, None]
    if hierarchy.known_roots is not None:
        design = times_blocks(design, hierarchy.known_roots)

    # The Gram matrix is the smaller of the two if there are more rows than features.
    is_tall = len(design) > design.shape[1]
    weights = background_weights(
        design.T @ design if is_tall else design,
        is_gram=is_tall,
        sizes=layout.sizes[layout.group_order],
        n_rows=row_weights.sum(),
    )
    return hierarchy.with_background_weights(weights)
