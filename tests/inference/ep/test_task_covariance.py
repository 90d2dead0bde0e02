"""EP's estimate of Σ agrees with dense algebra."""

import numpy as np
from numpy.testing import assert_allclose

from sbmtl.inference.data.regression import residual_products
from sbmtl.inference.ep.linear import Cavity
from sbmtl.inference.ep.task_covariance import estimate_task_covariance
from sbmtl.inference.ep.tilted import Tilted, tilted_moments
from sbmtl.models._arrays import correlation_of

N_TASKS = 5


def shrinkage_target(data, linear, noise):
    """Give the matrix towards which Σ is shrunk, in the original tasks."""
    std = np.diag(noise) ** 0.5
    variances = np.diag(std**2)
    residual_noise = correlation_of(residual_products(data, linear.fits)) * np.outer(std, std)
    residual_noise += N_TASKS / data.total * (noise - residual_noise)

    weights = linear.fits.weights
    fitted_covariance = data.design.cross(data.design.response(weights)) @ weights.T / data.total
    departure = np.linalg.solve(variances + residual_noise, variances - residual_noise)
    dependence = np.linalg.norm(departure * std[:, None] / std, 2)
    from_noise = np.linalg.inv(np.linalg.inv(residual_noise) + np.diag(std**-2))
    correlation = correlation_of(from_noise + dependence * fitted_covariance)

    tasks = linear.tasks
    old_trace = np.trace((tasks.backward * tasks.variances) @ tasks.backward.T)
    return correlation * np.outer(std, std) * old_trace / (std @ std)


def test_weights_known_exactly_give_their_scatter_as_the_task_covariance(step):
    iteration, state, iterate = step
    settings = iteration.settings
    linear = iterate.linear
    weights = np.random.default_rng(0).normal(size=linear.fits.weights.shape)
    n_features = weights.shape[1]
    precision = 1e12
    group_variance = 2.0
    cavity = Cavity(np.full((3, n_features), precision), precision * linear.tasks.forward @ weights)
    tilted = Tilted(cavity, np.array([group_variance]), np.outer([0, 1], np.ones(n_features)))
    moments = tilted_moments(tilted, linear.tasks, settings)
    estimate = estimate_task_covariance(state, linear, cavity, moments, iteration.data, settings)

    target = shrinkage_target(iteration.data, linear, state.working.noise)
    expected = weights @ weights.T / group_variance + (N_TASKS + 1) * target
    assert_allclose(estimate, expected / np.diag(expected).mean(), rtol=1e-6, atol=1e-7)
