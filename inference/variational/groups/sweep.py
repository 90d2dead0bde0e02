"""This module has one sweep, which updates every group's factor q(γ_i, W_i) once."""

import numpy as np

from ...numerics.solver import TaskRotation
from ...posterior.groups import LikelihoodMessages, side_by_side
from ..conjugate import intercept_factor
from .elbo import with_objective
from .moments import batch_moments
from .state import Hyperparameters, Setup, State
from .task_specific import Candidates, OwnInformation, TaskCoordinates
from .weights import GroupBatch, likelihood_messages, shared_log_marginals, update_groups

# Newton's method still converges if its steps are up to this many times too long. So a weight's own
# information is divided by this before it is used, though never to below the common information.
_HARMLESS_OVERSHOOT = 2.0


def choose_candidates(
    setup: Setup,
    hyperparameters: Hyperparameters,
    tasks: TaskRotation,
    batch: GroupBatch,
    messages: LikelihoodMessages,
    log_shared_factors: np.ndarray,
) -> Candidates:
    """Choose the task-specific components of a batch that could matter under these messages."""
    assert setup.task_specific_prior is not None
    prior_odds = setup.task_specific_odds(hyperparameters)[..., batch.groups]
    coordinates = TaskCoordinates.of(messages, np.asarray(tasks.forward))
    own_information = None
    if (own := hyperparameters.own_information) is not None:
        by_group = batch.by_group(own.factors).mean(-1, keepdims=True)
        own_information = OwnInformation(
            factors=np.maximum(by_group / _HARMLESS_OVERSHOOT, 1),
            mean=batch.by_group(own.centre),
            unrotate=np.asarray(tasks.backward),
        )
    return Candidates.choose(
        setup.task_specific_prior,
        prior_odds,
        messages,
        coordinates._replace(own_information=own_information),
        log_shared_factors,
    )


def sweep(
    setup: Setup,
    hyperparameters: Hyperparameters,
    sparse_mean: np.ndarray,
    leverages: list[np.ndarray],
) -> State:
    """Update every group once, and give the new q with its objective.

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
    specific_posteriors = []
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
        batch_log_masses = log_masses if have_one_prior else log_masses[:, batch.groups]
        candidates = None
        if setup.task_specific_prior is not None:
            log_factors = shared_log_marginals(first_messages, batch_log_masses, grid.points)
            candidates = choose_candidates(
                setup, hyperparameters, tasks, batch, first_messages, log_factors
            )
        update = update_groups(
            batch,
            first_messages,
            precisions=precisions,
            weights=rotated_mean,
            old_leverages=old_leverages,
            log_masses=batch_log_masses,
            grid=grid.points,
            candidates=candidates,
        )
        new_mean = update.messages.weights(update.posterior.mean)
        new_moments = batch_moments(
            update.messages, update.posterior, grid.points, roots, task_variances
        )
        if update.specific is not None:
            added = update.specific.added_covariances(np.asarray(tasks.forward), new_mean)
            new_moments = new_moments._replace(covariances=new_moments.covariances + added)
            specific_posteriors.append(update.specific)
        residuals = residuals - update.fit_change
        fit_variances += batch.fit_variances(new_moments.covariances)
        messages.append(update.messages)
        posteriors.append(update.posterior)
        moments.append(new_moments)
        new_means.append(new_mean)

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
        specific_posteriors=tuple(specific_posteriors),
        moments=tuple(moments),
        sparse_mean=side_by_side(new_means),
        residuals=residuals,
        fit_variances=fit_variances,
        intercepts=intercepts,
    )
    return with_objective(setup, state)
