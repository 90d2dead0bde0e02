"""This module has one sweep, which updates every group's factor q(γ_i, W_i) once."""

import numpy as np

from ...posterior.groups import side_by_side
from ..conjugate import intercept_factor
from .elbo import with_elbo
from .moments import batch_moments
from .state import Hyperparameters, Setup, State
from .weights import likelihood_messages, update_groups


def sweep(
    setup: Setup,
    hyperparameters: Hyperparameters,
    sparse_mean: np.ndarray,
    leverages: list[np.ndarray],
) -> State:
    """Update every group once, and give the new q with its ELBO.

    ``sparse_mean`` is the present ⟨W⟩ of the original tasks, P×D. ``leverages`` has the groups'
    present leverages, for each batch.
    """
    tasks = setup.rotate_tasks(hyperparameters)
    task_variances = np.asarray(tasks.variances)
    rotated_mean = np.asarray(tasks.forward @ sparse_mean)
    precisions = setup.precisions(hyperparameters, tasks)
    residuals = setup.residuals(hyperparameters, tasks, sparse_mean)
    grid = setup.grid(hyperparameters.search)
    log_masses = np.log(setup.search.masses(hyperparameters.search, grid))
    have_one_prior = log_masses.shape[1] == 1

    messages = []
    posteriors = []
    moments = []
    new_means = []
    fit_variances = np.zeros_like(residuals)
    all_roots = map(np.asarray, hyperparameters.group_roots)
    for batch, roots, old_leverages in zip(setup.group_batches, all_roots, leverages, strict=True):
        first_messages = likelihood_messages(
            batch,
            roots=roots,
            task_variances=task_variances,
            precisions=precisions,
            weights=rotated_mean,
            residuals=residuals,
        )
        update = update_groups(
            batch,
            first_messages,
            precisions=precisions,
            weights=rotated_mean,
            old_leverages=old_leverages,
            log_masses=log_masses if have_one_prior else log_masses[:, batch.groups],
            grid=grid.points,
        )
        new_moments = batch_moments(
            update.messages, update.posterior, grid.points, roots, task_variances
        )
        residuals = residuals - update.fit_change
        fit_variances += batch.fit_variances(new_moments.covariances)
        messages.append(update.messages)
        posteriors.append(update.posterior)
        moments.append(new_moments)
        new_means.append(update.messages.weights(update.posterior.mean))

    intercepts = intercept_factor(
        setup.data, hyperparameters.response, hyperparameters.response_noise
    )
    state = State(
        hyperparameters=hyperparameters,
        tasks=tasks,
        precisions=precisions,
        grid=grid,
        messages=tuple(messages),
        posteriors=tuple(posteriors),
        moments=tuple(moments),
        sparse_mean=side_by_side(new_means),
        residuals=residuals,
        fit_variances=fit_variances,
        intercepts=intercepts,
    )
    return with_elbo(setup, state)
