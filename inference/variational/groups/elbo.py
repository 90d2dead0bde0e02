"""This module computes the ELBO after a sweep, ⟨ln p(Y | W, B, μ)⟩ − KL(q ‖ p)."""

import numpy as np
from scipy.special import gammaincc

from ....models.priors import family_of
from ...conditionals import background, graphical_lasso
from ...data.regression import residual_products
from ..conjugate import intercepts_divergence, log_noise_prior
from . import covariances
from .fitted_values import Predictor
from .state import Hyperparameters, Setup, State

# This keeps a ratio of variances from being 0/0 when no group has an effect.
_TINY = 1e-300


def rotated_noise_scatter(setup: Setup, state: State, precisions: np.ndarray) -> np.ndarray:
    """Give Σ_n ⟨ε_n ε_nᵀ⟩ for the rotated noise ε, less its variance given the sparse part, P×P.

    All targets must be observed Gaussians. Along the r directions of the features, the noise is the
    part λ of what the sparse part leaves. So its mean is λ∘R, and the uncertainty of the sparse
    part adds λ² times the variance of its fitted values. In all other directions, the noise is
    whatever the intercepts leave.
    """
    data = setup.data
    intercepts = state.intercepts
    scatter_without_features = residual_products(data, data.null_fits(intercepts.mean))
    elsewhere = scatter_without_features - setup.rotated_targets @ setup.rotated_targets.T
    elsewhere += np.diag(intercepts.variance @ data.intercept_norms)

    forward = state.tasks.forward
    mean_noise = precisions * state.residuals
    from_sparse_part = np.diag((precisions**2 * state.fit_variances).sum(1))
    return np.asarray(
        forward @ elsewhere @ forward.T + mean_noise @ mean_noise.T + from_sparse_part
    )


def _gaussian_log_likelihood(setup: Setup, state: State) -> float:
    """Give the expected log-likelihood, if all targets are observed Gaussians."""
    # Given the sparse part, the background leaves each fitted value with the variance 1 − λ.
    from_background = (1 - state.precisions).sum()
    scatter = rotated_noise_scatter(setup, state, state.precisions)
    squared_error = np.trace(scatter) + from_background
    log_determinant = np.linalg.slogdet(2 * np.pi * state.hyperparameters.noise).logabsdet
    return float(-(setup.data.total * log_determinant + squared_error) / 2)


def _predictor(setup: Setup, state: State) -> Predictor:
    """Describe q for a pass over the rows."""
    hyperparameters = state.hyperparameters

    # The background takes up some of any move of the sparse part, and leaves the proportion λ. So
    # the sparse part's covariances are scaled by each rotated task's mean of λ².
    remaining_variance = (state.precisions**2 * state.fit_variances).sum(1)
    scales = remaining_variance / (state.fit_variances.sum(1) + _TINY)
    scaled_covariances = [scales[:, None, None] * moments.covariances for moments in state.moments]

    has_background = bool(hyperparameters.background_variance)
    degrees_of_freedom = state.degrees_of_freedom() + np.count_nonzero(setup.data.intercept_norms)
    return Predictor(
        dual=np.asarray(setup.fits(state).dual),
        intercepts=state.intercepts,
        tasks=state.tasks,
        sparse_covariances=tuple(scaled_covariances),
        row_rotation=setup.eigenbasis.response_rotation,
        background_fit_variances=1 - state.precisions if has_background else None,
        mean_leverages=np.asarray(degrees_of_freedom / setup.data.total),
        noise=hyperparameters.noise,
        noise_loadings=hyperparameters.noise_loadings,
        likelihood_parameters=hyperparameters.likelihood_parameters,
    )


def _groups_divergence(setup: Setup, state: State) -> float:
    """Give Σ_i KL(q(γ_i, W_i) ‖ p(γ_i, W_i)), with any features that screening has excluded."""
    hierarchy = setup.hierarchy
    divergence = sum(posterior.divergence.sum() for posterior in state.posteriors)
    divergence += state.hyperparameters.search.divergence
    if setup.problem.n_excluded:
        # The sparse effect of each excluded feature is held at zero.
        prior_masses = setup.search.masses(state.hyperparameters.search, state.grid)
        divergence -= setup.problem.n_excluded * np.log(prior_masses[0, 0])
        if setup.task_specific_prior is not None:
            prior_odds = setup.task_specific_odds(state.hyperparameters)[..., 0].sum()
            divergence += setup.problem.n_excluded * np.log1p(prior_odds)
    if family_of(hierarchy.prior) == "improper":
        # This prior is cut off at the top of the grid, and only the mass below counts.
        omega, _, phi = hierarchy.prior.gig(1, 1)
        max_variance = np.exp(state.grid.edges[-1])
        mass_on_grid = gammaincc(omega, phi / 2 / max_variance)
        divergence -= len(hierarchy.layout.sizes) * np.log(mass_on_grid)
    return float(divergence)


def _covariances_cost(setup: Setup, hyperparameters: Hyperparameters) -> float:
    """Give the amount by which q(V) and the q(Ω_i) lower the ELBO."""
    hierarchy = setup.hierarchy
    loadings = hyperparameters.loadings
    n_tasks, rank = loadings.shape
    cost = covariances.loadings_cost(
        loadings, hyperparameters.residual_shape, setup.n_latent_columns
    )
    if hierarchy.sizes_with_covariance:
        cost += covariances.group_covariances_cost(
            hyperparameters.group_covariances,
            n_tasks + rank,
            hierarchy.wishart,
            hyperparameters.wishart_hyperparameters,
        )
    if hierarchy.group_penalty:
        # Under a graphical lasso, q(Ω_i) is a point mass.
        for roots in hyperparameters.group_roots:
            matrices = np.asarray(roots @ roots.mT)
            cost -= graphical_lasso.log_prior(matrices, hierarchy.group_penalty).sum()
    return cost


def _log_hyperprior(setup: Setup, state: State) -> float:
    """Give the log prior density of the hyperparameters that have a prior.

    The noise's loadings are left out. Their density has a spike at zero, which holds little mass.
    """
    hierarchy = setup.hierarchy
    hyperparameters = state.hyperparameters
    log_density = setup.search.log_prior(hyperparameters.search)
    if setup.learns_background:
        log_density += float(
            setup.log_background_prior(state.tasks, hyperparameters.background_variance)
        )
    if setup.task_specific_prior is not None:
        assert hyperparameters.task_specific is not None
        log_density += setup.task_specific_prior.log_hyperprior(hyperparameters.task_specific)
    if hierarchy.task_penalty:
        shape = hyperparameters.residual_shape
        log_density += float(graphical_lasso.log_prior(shape, hierarchy.task_penalty))
    if setup.data.noise_prior is not None:
        log_density += log_noise_prior(setup.data.noise_prior, np.diag(hyperparameters.noise))
    parameter_prior = hierarchy.likelihoods.hyperprior
    log_density += parameter_prior.log_density(hyperparameters.likelihood_parameters).sum()
    return float(log_density)


def _divergence(setup: Setup, state: State) -> float:
    """Give KL(q ‖ p), apart from that of the rows' factors."""
    return (
        _groups_divergence(setup, state)
        + intercepts_divergence(state.intercepts, setup.data.intercept_prior)
        + background.divergence(state.precisions, state.mean_squared_residuals())
        + _covariances_cost(setup, state.hyperparameters)
    )


def with_objective(setup: Setup, state: State) -> State:
    """Fill in the objective that the ascent climbs, and any pass over the rows."""
    if setup.row_passes is None:
        row_pass = None
        log_likelihood = _gaussian_log_likelihood(setup, state)
    else:
        row_pass = setup.row_passes.run(_predictor(setup, state))
        log_likelihood = float(row_pass.sums.log_likelihood)
    objective = log_likelihood - _divergence(setup, state) + _log_hyperprior(setup, state)
    return state._replace(row_pass=row_pass, objective=objective)


def elbo(setup: Setup, state: State) -> float:
    """Give the ELBO itself, with no correction and no priors of the hyperparameters."""
    if setup.row_passes is None:
        log_likelihood = _gaussian_log_likelihood(setup, state)
    else:
        log_likelihood = setup.row_passes.expected_log_likelihood(_predictor(setup, state))
    return log_likelihood - _divergence(setup, state)
