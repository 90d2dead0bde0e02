"""This module starts an ascent, and alternates steps and sweeps until the ELBO stops rising."""

import functools
from typing import NamedTuple

import numpy as np

from ....models._arrays import correlation_of
from ....models._search_space import SearchSpace
from ...conditionals.working_response import WorkingResponse
from ...data.regression import Intercepts, Response
from ...status import Reason
from ..stopping import Outcome, Stopping
from . import targets
from .hyperparameters import update_background, update_group_covariances, update_hyperparameters
from .priors import BayesFactors, update_priors
from .state import Hyperparameters, Setup, State
from .sweep import choose_candidates, sweep
from .task_specific import SpecificPosterior
from .weights import (
    cache_sized_slices,
    conditional_posterior,
    likelihood_messages,
    shared_log_marginals,
)

# Before the first sweep, the search for the prior's hyperparameters takes this many steps.
_N_INITIAL_PRIOR_STEPS = 6
# A graphical lasso begins with this many sweeps that have no penalty...
_N_UNPENALIZED_SWEEPS = 6
# ...and with steps of this length between them.
_UNPENALIZED_STEP = 0.5

# After a step that raises the ELBO, the next is this many times as long, up to a whole step.
_STEP_GROWTH = 1.3
# After any other step, the next is half as long, but no shorter than this.
_MIN_STEP = 1e-6


def _initial_noise(setup: Setup, *, from_zero: bool) -> np.ndarray:
    """Give the first Ψ, which is that of the initial values if the ascent uses their fit."""
    # Even an ascent from zero uses their fit if it needs a working response.
    uses_initial_fit = not from_zero or not setup.problem.is_complete
    if setup.hierarchy.learns_noise and uses_initial_fit:
        return setup.initial_values.noise
    return setup.problem.initial_noise()


def _initial_residual_shape(setup: Setup, noise: np.ndarray) -> np.ndarray:
    """Give the first C."""
    if setup.hierarchy.task_covariance is not None:
        return np.asarray(setup.hierarchy.task_covariance)
    if setup.hierarchy.follows_noise:
        return np.asarray(correlation_of(noise))
    return np.eye(len(noise))


def _initial_working_response(setup: Setup, noise: np.ndarray) -> WorkingResponse[Response]:
    """Give the working response at the fit of the initial values.

    An ascent from zero uses this too, because a Newton step from no effects would throw the working
    response of a rare label far out.
    """
    assert setup.row_batches is not None
    weights, intercepts = setup.problem.split(setup.initial_values.weights)
    n_tasks, n_features = weights.shape
    fits = setup.data.fits(weights, intercepts)

    # The weights are taken as known. Each intercept has the variance of a mean of N observations.
    intercept_variances = np.diag(noise)[:, None] * np.full(intercepts.shape, 1 / setup.data.total)
    predictor = targets.Predictor(
        dual=np.asarray(fits.dual),
        intercepts=Intercepts(intercepts, intercept_variances),
        to_original_tasks=np.eye(n_tasks),
        sparse_covariances=(np.zeros((n_features, n_tasks, 1, 1)),),
        row_rotation=setup.eigenbasis.response_rotation,
        background_fit_variances=None,
        noise=noise,
        correlated_tasks=setup.correlated_tasks,
        likelihood_parameters=setup.initial_values.parameters,
    )
    sums = setup.row_batches.sum(
        targets.sum_observations, predictor, likelihoods=setup.hierarchy.likelihoods
    )
    return targets.first_working_response(fits, sums)


def _initial_hyperparameters(
    setup: Setup, sparse_mean: np.ndarray, noise: np.ndarray
) -> Hyperparameters:
    """Give the first hyperparameters, for this first mean of the sparse part and this Ψ."""
    problem = setup.problem
    hierarchy = setup.hierarchy
    if setup.row_batches is None:
        working = WorkingResponse(setup.data.response, noise)
    else:
        working = _initial_working_response(setup, noise)
    identities = [np.tile(np.eye(size), (count, 1, 1)) for count, size in problem.layout.shapes]
    specific_prior = setup.task_specific_prior
    hyperparameters = Hyperparameters(
        search=setup.search.start(problem.weight_variance / setup.task_variance),
        task_specific=None if specific_prior is None else specific_prior.start(),
        noise=noise,
        residual_shape=_initial_residual_shape(setup, noise),
        loadings=np.zeros((problem.n_tasks, hierarchy.rank)),
        background_variance=hierarchy.background_variance or 0.0,
        group_roots=tuple(identities),
        group_covariances=(None,) * len(identities),
        wishart_hyperparameters=SearchSpace(hierarchy.wishart).start,
        likelihood_parameters=setup.initial_values.parameters,
        response=working.response,
        response_noise=np.asarray(working.noise),
    )

    # Each q(Ω_i) starts from the scatter that P rows would have if Ω_i were I.
    scatters = [problem.n_tasks * identity for identity in identities]
    hyperparameters = update_group_covariances(setup, hyperparameters, scatters)

    tasks = setup.rotate_tasks(hyperparameters)
    residuals = setup.residuals(hyperparameters, tasks, sparse_mean)
    return update_background(setup, hyperparameters, tasks, residuals**2, step=1.0)


def _fit_priors(
    setup: Setup, hyperparameters: Hyperparameters, sparse_mean: np.ndarray
) -> Hyperparameters:
    """Fit the groups' prior to the likelihood messages that this mean of the sparse part gives."""
    tasks = setup.rotate_tasks(hyperparameters)
    rotated_mean = np.asarray(tasks.forward @ sparse_mean)
    precisions = setup.precisions(hyperparameters, tasks)
    residuals = setup.residuals(hyperparameters, tasks, sparse_mean)
    grid = setup.grid(hyperparameters.search)

    # Only the Bayes factors are needed, and they do not depend on the prior's masses.
    flat_log_masses = np.full(1, -np.log(1 + len(grid.points)))
    posteriors = []
    specific_posteriors = []
    for batch, roots in zip(setup.group_batches, hyperparameters.group_roots, strict=True):
        messages = likelihood_messages(
            batch,
            roots=np.asarray(roots),
            task_variances=np.asarray(tasks.variances),
            precisions=precisions,
            weights=rotated_mean,
            residuals=residuals,
        )
        for groups in cache_sized_slices(messages, grid.points):
            posterior = conditional_posterior(messages.take(groups), flat_log_masses, grid.points)
            posteriors.append(posterior)
        if setup.task_specific_prior is not None:
            log_factors = shared_log_marginals(messages, flat_log_masses, grid.points)
            candidates = choose_candidates(
                setup, hyperparameters, tasks, batch, messages, log_factors
            )
            components = candidates.fit(messages).components
            eigenvectors = candidates.coordinates.eigenvectors
            specific_posteriors.append(SpecificPosterior(components, eigenvectors))
    bayes_factors = BayesFactors.of(setup, posteriors, specific_posteriors)

    for _ in range(_N_INITIAL_PRIOR_STEPS):
        hyperparameters = update_priors(setup, hyperparameters, bayes_factors, grid, step=1.0)
    return hyperparameters


def _advance(setup: Setup, state: State, step: float) -> State:
    """Take a step of the hyperparameters, and then a sweep."""
    hyperparameters = update_hyperparameters(setup, state, step)
    return sweep(setup, hyperparameters, state.unrotated_sparse_mean(), state.leverages())


def initial_state(setup: Setup, *, from_zero: bool) -> State:
    """Give the state from which an ascent starts: from no effects, or from the initial values."""
    sparse_mean, _ = setup.problem.split(setup.initial_values.weights)
    if from_zero:
        sparse_mean = np.zeros_like(sparse_mean)
    noise = _initial_noise(setup, from_zero=from_zero)
    hyperparameters = _initial_hyperparameters(setup, sparse_mean, noise)

    # The prior is fitted before the first sweep, or its starting values would undo those means.
    hyperparameters = _fit_priors(setup, hyperparameters, sparse_mean)._replace(lasso_strength=0.0)
    leverages = [np.zeros(batch.n_groups) for batch in setup.group_batches]
    state = sweep(setup, hyperparameters, sparse_mean, leverages)

    if setup.hierarchy.task_penalty or setup.hierarchy.group_penalty:
        for _ in range(_N_UNPENALIZED_SWEEPS):
            state = _advance(setup, state, _UNPENALIZED_STEP)
    return state._replace(hyperparameters=state.hyperparameters._replace(lasso_strength=1.0))


def state_with_added_features(setup: Setup, earlier: State) -> State:
    """Go on from the state of a problem that had only the first of these features.

    Every group must be a single feature. The added features start with no effect.
    """
    n_features = len(setup.problem.layout.order)
    n_added = n_features - earlier.sparse_mean.shape[1]
    hyperparameters = earlier.hyperparameters._replace(group_roots=(np.ones((n_features, 1, 1)),))
    sparse_mean = np.pad(earlier.unrotated_sparse_mean(), [(0, 0), (0, n_added)])
    leverages = np.pad(earlier.leverages()[0], (0, n_added))
    return sweep(setup, hyperparameters, sparse_mean, [leverages])


class _Progress(NamedTuple):
    """This is what an ascent carries from one sweep to the next."""

    current: State  # that from which the next step is taken
    best: State | None  # None until a sweep has succeeded
    step: float = 1.0
    has_failed: bool = False  # whether the latest sweep gave no finite ELBO


def _try_to_advance(setup: Setup, state: State, step: float) -> State | None:
    """Take a step and a sweep, or give None if the arithmetic fails."""
    try:
        proposal = _advance(setup, state, step)
    except np.linalg.LinAlgError:
        return None
    return proposal if np.isfinite(proposal.objective) else None


def _iterate_once(setup: Setup, progress: _Progress) -> tuple[_Progress, float]:
    """Try a step and a sweep, and adapt the step's length. Also return the objective."""
    current = progress.current
    shorter_step = max(progress.step / 2, _MIN_STEP)
    longer_step = min(_STEP_GROWTH * progress.step, 1.0)
    proposal = _try_to_advance(setup, current, progress.step)
    if proposal is None:
        return progress._replace(step=shorter_step, has_failed=True), current.objective

    has_risen = proposal.objective >= current.objective
    has_working_response = proposal.observation_sums is not None
    if has_risen or has_working_response:
        current = proposal
    best = progress.best
    if best is None or current.objective >= best.objective:
        best = current
    return _Progress(current, best, longer_step if has_risen else shorter_step), current.objective


def ascend(setup: Setup, start: State, stopping: Stopping) -> Outcome[State]:
    """Sweep until the ELBO stops changing, and give the state at which it was highest.

    A step that lowers the ELBO is rejected, and the next is half as long. That must end in a rise,
    because a sweep with no step at all cannot lower the ELBO. With a working response it can, so
    there the ascent goes on from the lower state.
    """
    iterate_once = functools.partial(_iterate_once, setup)
    progress, history, reason = stopping.iterate(iterate_once, _Progress(start, best=None))
    if progress.has_failed and reason == Reason.CONVERGED:
        reason = Reason.STALLED
    best = start if progress.best is None else progress.best
    return Outcome(best, history, reason)
