"""This module summarises q for a fit: weight by weight, and as one normal for prediction."""

from typing import NamedTuple

import numpy as np

from ....models._arrays import cholesky
from ....models._layout import scaled_roots
from ...numerics.linalg import blocks_of
from ...numerics.solver import TaskRotation, solve
from ...posterior.building import Marginals, background_terms, moments_if_acting, normal_terms
from ...posterior.groups import LikelihoodMessages, side_by_side
from ...posterior.weights import GaussianWeights, IndependentWeights
from ..conjugate import with_marginal_variances
from .moments import mixtures_in_slices
from .state import Setup, State
from .task_specific import SpecificPosterior, transform_task_blocks, transform_tasks

# A leverage of 1 would need a normal prior of infinite variance, so 1 − leverage is at least this.
_MIN_LEVERAGE_GAP = 1e-12
# The variance of a group's normal prior can always reach this many times its posterior variance.
_ALLOWED_VARIANCE_RATIO = 2
# This is added to that variance, so that a group without any effect still has a Cholesky factor.
_TINY_VARIANCE = 1e-200
# This is added to a probability that is divided by.
_TINY_PROBABILITY = 1e-300


class _TotalWeights(NamedTuple):
    """This gives the standardised weights of a batch, with their background, from the sparse part.

    Let the background have the prior variance u, and the group the information J. Given the sparse
    part, the background has the covariance u(I − uJ), and takes up the part uJ of any move of it.
    """

    messages: LikelihoodMessages  # whose basis turns a move of z into one of the rotated weights
    from_sparse_part: np.ndarray  # the same for a move of the sparse part, (G, P, size, size)
    cancelled: np.ndarray  # the part of that move which the background takes back
    mean_at_zero: np.ndarray  # of the rotated weights, if the sparse part is zero, (G, P, size)
    variance: np.ndarray  # of the rotated weights, given the sparse part, (G, P, size)


def _total_weights(
    setup: Setup, state: State, index: int, to_standardized: np.ndarray, rotated_mean: np.ndarray
) -> _TotalWeights:
    """Describe the standardised weights of the batch with this index.

    ``to_standardized`` maps each group's internal weights to its standardised ones,
    (G, size, size), and ``rotated_mean`` is ⟨W + B⟩ of the rotated tasks, P×D.
    """
    batch = setup.group_batches[index]
    messages = state.messages[index]
    size = batch.group_size
    to_standardized = to_standardized[:, None]  # the same for every task

    group_shares = setup.eigenbasis.weights[batch.columns][::size]
    u = np.outer(group_shares, state.hyperparameters.background_variances(state.tasks))
    u = u[..., None, None]
    cancelled = to_standardized @ (u * batch.information(state.precisions))
    from_sparse_part = to_standardized - cancelled
    sparse_mean = batch.by_group(state.sparse_mean)
    mean = np.matvec(to_standardized, batch.by_group(rotated_mean))
    mean_at_zero = mean - np.matvec(from_sparse_part, sparse_mean)
    if not state.hyperparameters.background_variance:
        mean_at_zero = np.zeros_like(mean)  # and not the errors of rounding
    return _TotalWeights(
        messages=messages._replace(basis=from_sparse_part @ messages.basis),
        from_sparse_part=from_sparse_part,
        cancelled=cancelled,
        mean_at_zero=mean_at_zero,
        variance=(u * from_sparse_part * to_standardized).sum(-1),
    )


def _shared_terms(state: State, index: int, total: _TotalWeights) -> np.ndarray:
    """Give what the shared effects add to ⟨w⟩, ⟨w²⟩ and P(w < 0), (3, G, P, size).

    Given its group's v, a weight is normal.
    """
    backward = np.asarray(state.tasks.backward)
    probabilities = state.posteriors[index].probabilities
    parts = []
    for mixtures in mixtures_in_slices(total.messages, probabilities, state.grid.points):
        groups = mixtures.groups
        means = total.mean_at_zero[groups] + mixtures.messages.weights(mixtures.posterior_means[1:])
        with_squared_basis = mixtures.messages._replace(basis=mixtures.messages.basis**2)
        sparse_variances = with_squared_basis.weights(mixtures.posterior_variances[1:])
        terms = normal_terms(
            mixtures.probabilities[1:],
            transform_tasks(backward, means),
            transform_tasks(backward**2, total.variance[groups] + sparse_variances),
        )
        parts.append(terms.sum(1))
    return np.concatenate(parts, axis=1)


def _task_specific_terms(
    tasks: TaskRotation, specific: SpecificPosterior, total: _TotalWeights
) -> tuple[np.ndarray, np.ndarray]:
    """Give what the task-specific effects add to ⟨w⟩, ⟨w²⟩ and P(w < 0), and to P(w has no sign).

    Given such an effect on its group, a weight is one of two normals, as its task takes part or
    not. Its background reacts to that, and to the mean of the effect in the other tasks.
    """
    forward = np.asarray(tasks.forward)
    backward = np.asarray(tasks.backward)
    own_task = backward * forward.T
    retained = transform_task_blocks(own_task, total.from_sparse_part)
    takes_part = specific.task_probabilities()[..., None]
    mean_if_acting, variance_if_acting = moments_if_acting(
        takes_part,
        mean=np.matvec(retained, specific.mean()),
        second_moment=(retained @ specific.second_moments() * retained).sum(-1),
    )

    has_effect = specific.group_probabilities()[:, None, None]
    effect_mean = specific.mean() / (has_effect + _TINY_PROBABILITY)
    rotated_reaction = np.matvec(total.cancelled, transform_tasks(forward, effect_mean))
    background_mean = transform_tasks(backward, total.mean_at_zero - rotated_reaction)
    own_reaction = np.matvec(transform_task_blocks(own_task, total.cancelled), effect_mean)
    mean_if_spared = background_mean + own_reaction
    background_variance = transform_tasks(backward**2, total.variance)

    acting_terms = normal_terms(
        takes_part, mean_if_spared + mean_if_acting, background_variance + variance_if_acting
    )
    spared_terms, has_no_sign = background_terms(
        (has_effect - takes_part).clip(0), mean_if_spared, background_variance
    )
    return acting_terms + spared_terms, has_no_sign


def _batch_marginals(state: State, index: int, total: _TotalWeights) -> np.ndarray:
    """Give ⟨w⟩, ⟨w²⟩, P(w < 0) and P(w has no sign) for one batch, (4, G, P, size)."""
    terms = _shared_terms(state, index, total)
    has_no_effect = state.posteriors[index].probabilities[0]
    has_no_sign = np.zeros(terms.shape[1:])
    if state.specific_posteriors:
        specific = state.specific_posteriors[index]
        specific_terms, has_no_sign = _task_specific_terms(state.tasks, specific, total)
        terms += specific_terms
        has_no_effect = (has_no_effect - specific.group_probabilities()).clip(0)

    # A group whose sparse part is zero has its background alone.
    backward = np.asarray(state.tasks.backward)
    null_terms, null_without_sign = background_terms(
        has_no_effect[:, None, None],
        transform_tasks(backward, total.mean_at_zero),
        transform_tasks(backward**2, total.variance),
    )
    return np.concatenate([terms + null_terms, (has_no_sign + null_without_sign)[None]])


def shrunk_std_and_lfsr(setup: Setup, state: State) -> tuple[np.ndarray, np.ndarray]:
    """Give the standard deviation and the lfsr of each standardised weight, P×D in solver order.

    The covariates are left out.
    """
    rotated_mean = np.asarray(state.tasks.forward @ setup.mean_weights(state))
    maps = blocks_of(setup.problem.within_groups, setup.problem.layout.shapes)
    by_batch = []
    for index, to_standardized in enumerate(maps):
        total = _total_weights(setup, state, index, np.asarray(to_standardized), rotated_mean)
        by_batch.append(_batch_marginals(state, index, total))
    mean, mean_square, is_negative, has_no_sign = side_by_side(by_batch)
    return Marginals(mean, mean_square, is_negative, has_no_sign, 1 - has_no_sign).std_and_lfsr()


def _matching_prior_variances(setup: Setup, state: State, index: int) -> np.ndarray:
    """Give the variance of the normal prior that would leave each group as uncertain as q, (G,).

    That is Var(z)/(1 − c·Var(z)), where both Var(z) and the leverage c·Var(z) are averaged over the
    group's coordinates. It grows without limit as the leverage nears 1. So it is capped at ⟨z²⟩, or
    at twice Var(z) if that is larger. A task-specific effect is spread over all the coordinates,
    with the variance that keeps its leverage.
    """
    messages = state.messages[index]
    posterior = state.posteriors[index]
    variances = []
    leverages = []
    for mixtures in mixtures_in_slices(messages, posterior.probabilities, state.grid.points):
        means = mixtures.posterior_means
        deviations = means - (mixtures.probabilities * means).sum(0)
        by_component = mixtures.posterior_variances + deviations**2
        by_coordinate = (mixtures.probabilities * by_component).sum(0)
        variances.append(by_coordinate.mean((1, 2)))
        leverages.append((by_coordinate * mixtures.messages.precision).mean((1, 2)))
    variance = np.concatenate(variances)
    leverage = np.concatenate(leverages)

    if state.specific_posteriors:
        information = setup.group_batches[index].information(state.precisions)
        total_leverage = (information * state.moments[index].covariances).sum(-1).mean((1, 2))
        mean_precision = messages.precision.mean((1, 2)) + _TINY_VARIANCE
        variance += (total_leverage - leverage).clip(0) / mean_precision
        leverage = np.maximum(leverage, total_leverage)

    mean_square = variance + (posterior.mean**2).mean((1, 2))
    cap = np.maximum(mean_square, _ALLOWED_VARIANCE_RATIO * variance)
    return np.minimum(variance / (1 - leverage).clip(_MIN_LEVERAGE_GAP), cap)


def gaussian_weights(setup: Setup, state: State) -> GaussianWeights:
    """Give a normal distribution of all the weights, for prediction.

    It has the means of q. Its covariance is the exact one under normal priors that would leave each
    group as uncertain as q does. Unlike q, it knows that correlated features can trade an effect.
    """
    problem = setup.problem
    hyperparameters = state.hyperparameters
    background_variances = hyperparameters.background_variance * setup.eigenbasis.weights
    background_roots = scaled_roots(problem.layout, background_variances)

    prior_roots = []
    for index, roots in enumerate(hyperparameters.group_roots):
        v = _matching_prior_variances(setup, state, index) + _TINY_VARIANCE
        background_root = background_roots[index]
        prior_roots.append(cholesky(v[:, None, None] * roots @ roots.mT + background_root**2))

    mean = setup.mean_weights(state)
    response = hyperparameters.response.of_features
    solution = solve(problem.data.design, response, tuple(prior_roots), state.tasks, mean)
    intercepts = with_marginal_variances(
        state.intercepts, setup.data.intercept_prior, hyperparameters.response_noise
    )
    return GaussianWeights.of(mean, solution.covariance, intercepts, problem.source.summary.n_rows)


def independent_weights(setup: Setup, state: State, std: np.ndarray) -> IndependentWeights:
    """Give an independent normal for each weight, for a problem that has excluded features.

    ``std`` holds the standard deviations of the shrunk weights, P×D in solver order.
    """
    intercepts = with_marginal_variances(
        state.intercepts, setup.data.intercept_prior, state.hyperparameters.response_noise
    )
    mean = np.hstack([setup.mean_weights(state), intercepts.mean])
    variance = np.hstack([std**2, intercepts.variance])
    return IndependentWeights(mean, variance, factor=np.ones(len(std)), chains=None)


def new_row_fit_variance(setup: Setup, state: State) -> np.ndarray:
    """Give the variance of a typical new row's fitted value, (P,), without a covariance of W.

    For a rotated task whose fit has d degrees of freedom, it is d/(N − d).
    """
    d = state.degrees_of_freedom() + np.count_nonzero(setup.data.intercept_norms)
    rotated_variances = d / np.maximum(setup.data.total - d, 1)
    return np.asarray(state.tasks.backward**2 @ rotated_variances)
