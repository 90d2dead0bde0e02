"""The Bayes factors and the moments of the tilted distribution agree with plain sums."""

import numpy as np
import pytest
from ep_helpers import given_each_grid_point
from numpy.testing import assert_allclose
from scipy import special, stats

from sbmtl.inference.ep.background import Background
from sbmtl.inference.ep.linear import Cavity
from sbmtl.inference.ep.sites import _shared_targets
from sbmtl.inference.ep.state import Settings
from sbmtl.inference.ep.tilted import Tilted, log_bayes_factors, tilted_moments
from sbmtl.inference.numerics.solver import TaskRotation


def test_a_bayes_factor_is_a_ratio_of_densities_of_the_cavitys_mean(step):
    settings = step.iteration.settings
    tilted = step.iterate.tilted
    cavity_variance = 1 / tilted.cavity.precision[settings.pool_of_task]
    cavity_mean = tilted.cavity.weighted_mean * cavity_variance
    u, _, _ = given_each_grid_point(step.iterate, settings)
    with_effect = stats.norm(0, (u + cavity_variance) ** 0.5).logpdf(cavity_mean)
    without_effect = stats.norm(0, cavity_variance**0.5).logpdf(cavity_mean)

    logs = log_bayes_factors(tilted.cavity, tilted.grid, step.iterate.linear.tasks, settings)
    assert_allclose(logs, (with_effect - without_effect).sum(1), rtol=1e-8, atol=1e-10)


def test_moments_are_sums_over_the_grid(step):
    iteration, _, iterate = step
    u, means, s = given_each_grid_point(iterate, iteration.settings)
    probabilities = iterate.tilted.probabilities[1:, None]
    f = s / np.sqrt(u)
    hf = means / np.sqrt(u)

    moments = tilted_moments(iterate.tilted, iterate.linear.tasks, iteration.settings)
    assert_allclose(moments.mean_s, (probabilities * s).sum(0)[:3])
    assert_allclose(moments.variance_of_s + moments.mean_s**2, (probabilities * s**2).sum(0)[:3])
    assert_allclose(moments.f_times_pooled_f, (probabilities * f * f[:, [-1]]).sum(0)[:3])
    scatter = np.einsum("gaj,gbj->ab", probabilities * hf, hf)
    assert_allclose(moments.leading_scatter, scatter[:2, :2])


@pytest.mark.parametrize("unit", [1e-30, 1.0, 1e30])
def test_sums_over_the_grid_in_float32_keep_the_site_of_a_clear_effect(unit):
    """With z-scores up to 100, 1 − variance·c falls to 10⁻⁴, and a site is divided by it."""
    rng = np.random.default_rng(0)
    settings = Settings(
        n_tasks=5,
        n_pools=3,
        noise_structure="per_task",
        learns_noise=True,
        learns_task_covariance=True,
        tau=None,
        batch_shapes=((50, 1),),
        is_complete=True,
    )
    tasks = TaskRotation(np.eye(5), np.eye(5), np.array([9.0, 3, 1, 1, 1]))
    grid = np.geomspace(1e-3, 1e9, 40) * unit
    c = rng.uniform(1, 2, (3, 50)) / unit
    z = rng.choice([-1, 1], (5, 50)) * np.geomspace(0.1, 100, 50)
    cavity = Cavity(c, z * c[settings.pool_of_task] ** 0.5)
    no_background = Background(np.zeros_like(c), np.ones_like(c))

    def sums(dtype):
        logs = np.pad(log_bayes_factors(cavity, grid, tasks, settings, dtype), [(1, 0), (0, 0)])
        tilted = Tilted(cavity, no_background, grid, special.softmax(logs, 0))
        moments = tilted_moments(tilted, tasks, settings, dtype)
        targets = _shared_targets(cavity, moments, settings)
        return targets.mean, 1 - targets.variance * c, np.diag(moments.leading_scatter)

    for single, double in zip(sums(np.float32), sums(float), strict=True):
        assert not np.array_equal(single, double)
        assert_allclose(single, double, rtol=0.02)
