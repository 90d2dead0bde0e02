"""The Matérn kernels agree with dense algebra, and so does what is learnt from them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import approx_fprime
from scipy.stats import multivariate_normal
from sklearn.gaussian_process.kernels import Matern

from sbmtl.inference.choose_terms.kernel.fourier import fourier_columns
from sbmtl.inference.choose_terms.kernel.interactions import _is_in_clear_product
from sbmtl.inference.choose_terms.kernel.marginal_likelihood import Kernel, MarginalLikelihood
from sbmtl.inference.choose_terms.kernel.working_sample import WorkingSample

KERNEL = Kernel(np.array([0.7]), 1.5, np.array([0.4, 1.0, 2.0]))


def small_likelihood():
    """Give a likelihood of weighted rows, its response, and their covariance over σ²."""
    rng = np.random.default_rng(0)
    z, Y, weights = rng.normal(size=(30, 3)), rng.normal(size=(30, 2)), rng.uniform(0.5, 2, 30)
    sample = WorkingSample(
        z, weights, Y, Y, z, np.ones(3, bool), np.array([0.0, 5.0]), np.eye(2)[0]
    )
    matern = Matern(1 / KERNEL.inverse_scales, nu=1.5)(z)
    covariance = np.diag(1 / weights) + 0.7 * z @ z.T + 1.5 * matern
    return MarginalLikelihood(sample, z, z), sample, covariance


def test_the_marginal_likelihood_is_that_of_normal_contrasts_at_their_best_noise():
    likelihood, sample, covariance = small_likelihood()
    contrasts = np.diff(np.eye(30), axis=0)
    covariance = contrasts @ covariance @ contrasts.T
    first, second = (contrasts @ sample.response).T
    best_noise = first @ np.linalg.solve(covariance, first) / 29
    expected = [
        multivariate_normal(cov=best_noise * covariance).logpdf(first),
        multivariate_normal(cov=5.0 * covariance).logpdf(second),
    ]
    constant = (np.log(sample.sample_weights).sum() - 29 * np.log(2 * np.pi)) / 2
    assert_allclose(
        likelihood.by_task(KERNEL, likelihood.correlations(KERNEL)) + constant, expected
    )


def test_the_gradient_is_that_of_finite_differences():
    likelihood, _, _ = small_likelihood()
    logs = np.log([*KERNEL.multipliers, KERNEL.variance, *KERNEL.inverse_scales])
    expected = approx_fprime(logs, lambda logs: likelihood._log_posterior(logs)[0])
    assert_allclose(likelihood._log_posterior(logs)[1], expected, atol=1e-4)


def test_left_out_errors_are_those_of_leaving_a_row_out():
    likelihood, sample, covariance = small_likelihood()
    # These are the equations of ordinary kriging, whose weights sum to 1.
    bordered = np.pad(covariance[1:, 1:], (0, 1), constant_values=1.0)
    bordered[-1, -1] = 0
    weights = np.linalg.solve(bordered, np.append(covariance[1:, 0], 1))[:-1]
    errors = sample.response[0] - weights @ sample.response[1:]
    assert_allclose(likelihood.left_out_errors(KERNEL)[0], errors * sample.sample_weights[0] ** 0.5)


def test_the_columns_give_the_matern_kernel_and_say_what_they_omit():
    z = np.random.default_rng(0).normal(size=(200, 3))
    columns, values = fourier_columns(z, KERNEL.inverse_scales, signal_to_noise=1e9)
    assert_allclose(columns.at(z), values, atol=1e-3)
    assert_allclose(values @ values.T, Matern(1 / KERNEL.inverse_scales, nu=1.5)(z), atol=0.06)
    assert columns.omitted_proportion(z).max() < 1e-3
    assert columns.omitted_proportion(z + 20).min() > 0.8


@pytest.mark.parametrize("size", [0.0, 0.3])
def test_the_search_starts_from_a_clear_product_but_not_from_unequal_noise(size):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(3000, 60))
    noise = rng.normal(size=(3000, 4)) * (0.2 + np.abs(z[:, [5]] * z[:, [6]]))
    residuals = size * z[:, [11]] * z[:, [40]] + noise
    sample = WorkingSample(
        z, np.ones(3000), residuals, residuals, z, np.zeros(60, bool), 0.0, np.eye(4)[0]
    )
    assert np.flatnonzero(_is_in_clear_product(sample, z)).tolist() == ([11, 40] if size else [])
