"""This module updates the noise covariance Ψ, and the working response that goes with it.

If all tasks are Gaussian and correlated, Ψ is a full matrix. Otherwise it is LLᵀ + diag(d), for the
loadings L of the rows' factors, if there are any, and each task's *unique* noise variance d.
"""

import numpy as np

from ....models._arrays import correlation_of
from ....models._constants import NOISE_FLOOR
from ...conditionals.working_response import implied_score
from ...data.regression import Response, noise_variances
from ...numerics.backend import subtract
from ..conjugate import correlated_noise_step
from . import targets
from .covariances import Scatter, equivalent_scatter
from .elbo import rotated_noise_scatter
from .observations import ObservationSums, unique_variances
from .state import Hyperparameters, Setup, State, WeightInformation

# For this many steps, a full Ψ keeps nothing of its earlier fit.
_N_STEPS_THAT_FORGET = 18
# In one step, a label's weight may move the latent values of its rows by this much. A large weight
# may instead move by this proportion of itself.
_MAX_MOVE = 0.3
# This keeps the information of a constant feature from being divided by.
_TINY = 1e-300


def _complete_noise_scatter(setup: Setup, state: State, precisions: np.ndarray) -> Scatter:
    """Give the scatter of the noise, if all targets are observed Gaussians.

    The proportion λ of each residual belongs to the noise, and so informs Ψ.
    """
    degrees_of_freedom = setup.data.total - (1 - precisions).sum(1)
    return equivalent_scatter(
        state.tasks,
        rotated_scatter=rotated_noise_scatter(setup, state, precisions),
        effective_counts=np.asarray(degrees_of_freedom),
        variances=np.ones(len(precisions)),
    )


def _full_noise(
    setup: Setup, current: Hyperparameters, errors: Scatter, weights: Scatter | None
) -> np.ndarray:
    """Give the new Ψ as a full matrix, from the scatter of the noise and that of any weights.

    The first fits of Ψ can take effects for shared noise. Shrunk correlations often have a lower
    ELBO than those, which would then stay for good. So the early steps need not raise the ELBO.
    """
    old_noise = current.noise
    if weights is None:
        weights = Scatter(np.zeros_like(old_noise), n_vectors=0.0)
    variances, correlation = correlated_noise_step(
        variances=np.diag(old_noise),
        correlation=correlation_of(old_noise),
        errors=errors.matrix,
        total=errors.n_vectors,
        scatter=weights.matrix,
        n_columns=weights.n_vectors,
        floor=NOISE_FLOOR * setup.data.target_variance,
        must_rise=setup.has_exact_sweeps or current.n_steps >= _N_STEPS_THAT_FORGET,
        prior=setup.data.noise_prior,
    )
    return np.asarray(correlation * np.sqrt(np.outer(variances, variances)))


def _update_factored_noise(
    setup: Setup, rows: targets.RowPass, current: Hyperparameters, step: float
) -> Hyperparameters:
    """Update L and d, as far as they are learnt."""
    hierarchy = setup.hierarchy
    likelihoods = hierarchy.likelihoods
    loadings = current.noise_loadings
    unique_noise = unique_variances(current.noise, loadings)
    if hierarchy.learns_noise:
        best = targets.best_unique_noise(rows, setup.data, hierarchy.noise)
        unique_noise = unique_noise + step * (best - unique_noise)
    if loadings.size:
        last_move = current.noise_loadings_move
        n_rows = float(setup.data.total)
        loadings = targets.next_noise_loadings(rows, last_move, n_rows, likelihoods, step)
    unique_noise = np.where(likelihoods.has_unit_noise, 1 - (loadings**2).sum(1), unique_noise)
    return current._replace(
        noise=loadings @ loadings.T + np.diag(unique_noise),
        noise_loadings=loadings,
        noise_loadings_move=loadings - current.noise_loadings,
    )


def update_noise(
    setup: Setup,
    state: State,
    current: Hyperparameters,
    precisions: np.ndarray,
    weights: Scatter | None,
    step: float,
) -> Hyperparameters:
    """Update Ψ, unless it is fixed.

    If Σ follows the noise correlations, then the weights inform a full Ψ too, and ``weights`` is
    their scatter.
    """
    if setup.hierarchy.noise_covariance is not None:
        return current
    rows = state.row_pass
    if rows is None:
        errors = _complete_noise_scatter(setup, state, precisions)
    elif setup.has_full_noise:
        errors = targets.noise_scatter(rows)
    else:
        return _update_factored_noise(setup, rows, current, step)

    if setup.has_full_noise:
        best = _full_noise(setup, current, errors, weights)
    else:
        counts = np.full(len(current.noise), errors.n_vectors)
        structure = setup.hierarchy.noise
        best = np.diag(noise_variances(setup.data, np.diag(errors.matrix), counts, structure))
    return current._replace(noise=current.noise + step * (best - current.noise))


def _follow_noise(
    setup: Setup, response_noise: np.ndarray, old: Hyperparameters, new: Hyperparameters
) -> np.ndarray:
    """Make the noise of a working response follow the step of Ψ that was taken since its pass."""
    if setup.has_full_noise:
        change = np.linalg.cholesky(new.noise) @ np.linalg.inv(np.linalg.cholesky(old.noise))
        return np.asarray(change @ response_noise @ change.T)

    old_unique_noise = unique_variances(old.noise, old.noise_loadings)
    new_unique_noise = unique_variances(new.noise, new.noise_loadings)
    variances = unique_variances(response_noise, old.noise_loadings)
    has_noise = setup.hierarchy.likelihoods.has_noise
    variances *= np.where(has_noise, new_unique_noise / old_unique_noise, 1.0)
    return new.noise_loadings @ new.noise_loadings.T + np.diag(variances)


def max_task_steps(
    setup: Setup,
    rows: targets.RowPass,
    weights: np.ndarray,
    score_change: Response,
    own_information: WeightInformation | None,
) -> np.ndarray:
    """Give the proportion of a change in its score that each task can safely take, (P,).

    Many features can meet the same few positive rows of a rare label. The common precision does
    not show that, so a sweep would give each of them the whole effect. The score of a label
    therefore moves no further than would move any one of its ``weights``, P×D, by a little.
    """
    is_label = setup.hierarchy.likelihoods.is_label
    if own_information is None or not is_label.any():
        return np.ones(len(is_label))
    eigenbasis = setup.eigenbasis
    by_weight = score_change.of_features @ eigenbasis.response_rotation @ eigenbasis.features.T
    precisions = np.diag(rows.predictor.response_precision)
    information = own_information.factors * np.outer(precisions, setup.problem.column_squares)
    moves = np.abs(by_weight) / (information + _TINY)
    limits = _MAX_MOVE * np.maximum(1 / setup.informative_sizes, np.abs(weights))
    return np.where(is_label, 1 / (moves / limits).max(1, initial=1), 1.0)


def update_response(
    setup: Setup, state: State, current: Hyperparameters, step: float
) -> Hyperparameters:
    """Update any working response, and the likelihoods' parameters. Ψ must have been updated."""
    rows = state.row_pass
    if rows is None:
        return current._replace(response_noise=current.noise)

    fits = setup.fits(state)
    old_score = implied_score(current.response, fits.response, rows.predictor.response_precision)
    change = subtract(rows.sums.score, old_score)
    weights = np.asarray(fits.weights)
    own = current.own_information
    task_steps = np.minimum(step, max_task_steps(setup, rows, weights, change, own))
    response, response_noise = targets.update_working_response(
        old_score, fits, rows, float(setup.data.total), step, task_steps
    )
    parameters = current.likelihood_parameters
    if isinstance(rows.sums, ObservationSums) and len(parameters):
        likelihoods = setup.hierarchy.likelihoods
        scores = rows.sums.parameter_scores
        parameters = np.asarray(likelihoods.parameter_step(parameters, scores, step))
    response_noise = _follow_noise(
        setup, np.asarray(response_noise), state.hyperparameters, current
    )
    kappa = targets.information_factors(rows, setup.problem)
    if own is not None and kappa is not None:
        # The centre moves with the score, so that a step of zero changes no message.
        own = WeightInformation(
            factors=own.factors + step * (kappa - own.factors),
            centre=own.centre + task_steps[:, None] * (state.unrotated_sparse_mean() - own.centre),
        )
    return current._replace(
        response=response,
        response_noise=response_noise,
        likelihood_parameters=parameters,
        own_information=own,
    )
