"""This module summarises q for a fit: weight by weight, and as one normal for prediction."""

import numpy as np

from ....models._arrays import cholesky
from ....models._layout import scaled_roots
from ...numerics.linalg import blocks_of
from ...numerics.solver import solve
from ...posterior.building import Marginals, normal_terms
from ...posterior.groups import LikelihoodMessages, side_by_side
from ...posterior.weights import GaussianWeights, IndependentWeights
from ..conjugate import with_marginal_variances
from .moments import mixtures_in_slices
from .state import Setup, State
from .weights import ConditionalPosterior

# A leverage of 1 would need a normal prior of infinite variance, so 1 − leverage is at least this.
_MIN_LEVERAGE_GAP = 1e-12
# The variance of a group's normal prior can always reach this many times its posterior variance.
_ALLOWED_VARIANCE_RATIO = 2
# This is added to that variance, so that a group without any effect still has a Cholesky factor.
_TINY_VARIANCE = 1e-200


def _transform_tasks(matrix: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Multiply the tasks' axis of ``values``, (..., P, size), by a P×P matrix."""
    return np.tensordot(values, matrix, (-2, 1)).swapaxes(-1, -2)


def _batch_marginals(
    setup: Setup, state: State, index: int, to_standardized: np.ndarray, rotated_mean: np.ndarray
) -> np.ndarray:
    """Give ⟨w⟩, ⟨w²⟩ and P(w < 0) of the standardised weights of one batch, (3, G, P, size).

    A weight is its sparse part plus its background, and given v it is normal. Let the background
    have the prior variance u, and the group the information J. Given the sparse part, the
    background has the covariance u(I − uJ), and takes up the part uJ of any move of that part.

    ``to_standardized`` maps each group's internal weights to its standardised ones,
    (G, size, size), and ``rotated_mean`` is ⟨W + B⟩ of the rotated tasks, P×D.
    """
    batch = setup.group_batches[index]
    messages = state.messages[index]
    posterior = state.posteriors[index]
    size = batch.group_size
    to_standardized = to_standardized[:, None]  # the same for every task

    group_shares = setup.eigenbasis.weights[batch.columns][::size]
    u = np.outer(group_shares, state.hyperparameters.background_variances(state.tasks))
    u = u[..., None, None]
    sparse_to_total = to_standardized @ (np.eye(size) - u * batch.information(state.precisions))
    background_variances = (u * sparse_to_total * to_standardized).sum(-1)
    overall_means = (to_standardized @ batch.by_group(rotated_mean)[..., None])[..., 0]
    # With this basis, a move of the coordinates gives the move of the standardised total weights.
    total_messages = messages._replace(basis=sparse_to_total @ messages.basis)

    # Without a background, the component of v = 0 is exactly zero, and so adds nothing.
    normals = slice(None) if state.hyperparameters.background_variance else slice(1, None)
    backward = np.asarray(state.tasks.backward)
    parts = []
    for mixtures in mixtures_in_slices(total_messages, posterior.probabilities, state.grid.points):
        groups = mixtures.groups
        deviations = mixtures.posterior_means - posterior.mean[groups]
        means = overall_means[groups] + mixtures.messages.weights(deviations)
        with_squared_basis = mixtures.messages._replace(basis=mixtures.messages.basis**2)
        sparse_variances = with_squared_basis.weights(mixtures.posterior_variances)
        variances = background_variances[groups] + sparse_variances
        terms = normal_terms(
            mixtures.probabilities[normals],
            _transform_tasks(backward, means[normals]),
            _transform_tasks(backward**2, variances[normals]),
        )
        parts.append(terms.sum(1))
    return np.concatenate(parts, axis=1)


def shrunk_std_and_lfsr(setup: Setup, state: State) -> tuple[np.ndarray, np.ndarray]:
    """Give the standard deviation and the lfsr of each standardised weight, P×D in solver order.

    The covariates are left out.
    """
    layout = setup.problem.layout
    rotated_mean = np.asarray(state.tasks.forward @ setup.mean_weights(state))
    maps = blocks_of(setup.problem.within_groups, layout.shapes)
    by_batch = [
        _batch_marginals(setup, state, index, np.asarray(to_standardized), rotated_mean)
        for index, to_standardized in enumerate(maps)
    ]
    mean, mean_square, probability_negative = side_by_side(by_batch)

    if state.hyperparameters.background_variance:
        probability_zero = np.zeros(len(layout.order))
    else:
        sizes = layout.sizes[layout.group_order]
        probability_zero = np.repeat(state.variance_probabilities()[0], sizes)
    marginals = Marginals(
        mean, mean_square, probability_negative, probability_zero, 1 - probability_zero
    )
    return marginals.std_and_lfsr()


def _matching_prior_variances(
    messages: LikelihoodMessages, posterior: ConditionalPosterior, grid: np.ndarray
) -> np.ndarray:
    """Give the variance of the normal prior that would leave each group as uncertain as q, (G,).

    That is Var(z)/(1 − c·Var(z)), where both Var(z) and the leverage c·Var(z) are averaged over the
    group's coordinates. It grows without limit as the leverage nears 1. So it is capped at ⟨z²⟩, or
    at twice Var(z) if that is larger.
    """
    variances = []
    leverages = []
    for mixtures in mixtures_in_slices(messages, posterior.probabilities, grid):
        deviations = mixtures.posterior_means - posterior.mean[mixtures.groups]
        by_component = mixtures.posterior_variances + deviations**2
        by_coordinate = (mixtures.probabilities * by_component).sum(0)
        variances.append(by_coordinate.mean((1, 2)))
        leverages.append((by_coordinate * mixtures.messages.precision).mean((1, 2)))
    variance = np.concatenate(variances)
    leverage = np.concatenate(leverages)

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
    for messages, posterior, roots, background_root in zip(
        state.messages, state.posteriors, hyperparameters.group_roots, background_roots, strict=True
    ):
        v = _matching_prior_variances(messages, posterior, state.grid.points) + _TINY_VARIANCE
        prior_roots.append(cholesky(v[:, None, None] * roots @ roots.mT + background_root**2))

    mean = setup.mean_weights(state)
    response = hyperparameters.response.of_features
    solution = solve(problem.data.design, response, tuple(prior_roots), state.tasks, mean)
    intercepts = with_marginal_variances(state.intercepts, hyperparameters.response_noise)
    return GaussianWeights.of(mean, solution.covariance, intercepts, problem.source.summary.n_rows)


def independent_weights(setup: Setup, state: State, std: np.ndarray) -> IndependentWeights:
    """Give an independent normal for each weight, for a problem that has excluded features.

    ``std`` holds the standard deviations of the shrunk weights, P×D in solver order.
    """
    intercepts = with_marginal_variances(state.intercepts, state.hyperparameters.response_noise)
    mean = np.hstack([setup.mean_weights(state), intercepts.mean])
    variance = np.hstack([std**2, intercepts.variance])
    return IndependentWeights(mean, variance, factor=np.ones(len(std)), chains=None)


def new_row_fit_variance(setup: Setup, state: State) -> np.ndarray:
    """Give the variance of a typical new row's fitted value, (P,), without a covariance of W.

    For a rotated task whose fit has d degrees of freedom, it is d/(N − d).
    """
    leverages = 1 - state.precisions + state.precisions**2 * state.fit_variances
    d = leverages.sum(1) + np.count_nonzero(setup.data.intercept_norms)
    rotated_variances = d / np.maximum(setup.data.total - d, 1)
    return np.asarray(state.tasks.backward**2 @ rotated_variances)
