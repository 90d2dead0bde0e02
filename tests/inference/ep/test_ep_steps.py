"""Each step of EP against dense algebra, on a design that is not orthogonal."""

import numpy as np
import pytest
from helpers import small_problem
from numpy.testing import assert_allclose
from scipy import sparse, special, stats

from sbmtl import Model, priors
from sbmtl.inference.choose_terms.reading import read_source
from sbmtl.inference.data.regression import residual_products, shrink_correlation
from sbmtl.inference.ep.fit import make_ep_problem
from sbmtl.inference.ep.iteration import Iteration
from sbmtl.inference.ep.linear import Cavity
from sbmtl.inference.ep.marginals import tilted_marginals
from sbmtl.inference.ep.sites import (
    Tilted,
    log_evidence,
    tilted_moments,
    update_sites,
    update_task_covariance,
    wanted_moments,
)
from sbmtl.inference.numerics import backend
from sbmtl.inference.numerics.backend import NUMPY, map_arrays
from sbmtl.inference.numerics.grid import Grid
from sbmtl.models._arrays import correlation_of
from sbmtl.models._hierarchy import Groups
from sbmtl.models._search_space import SearchSpace


def frozen(array):
    array = np.array(array)
    array.flags.writeable = False
    return array


def third_iteration(X, Y, **declaration):
    """The iteration, the state that it starts from, and its result. No input can be written to."""
    model = Model(priors.VarianceGamma(), **{"noise": "correlated"} | declaration)
    problem = make_ep_problem(model, read_source(model, X, Y))
    object.__setattr__(problem, "data", map_arrays(frozen, problem.data))
    iteration = Iteration.of(problem, NUMPY)
    state, _ = iteration.start(0.75)
    for _ in range(3):
        start = map_arrays(frozen, state)
        found = iteration.step(start, 0.75)
        state = found.state
    return iteration, start, found


@pytest.fixture(params=[(30, 8), (8, 12)], ids=["tall", "wide"])
def stepped(request, monkeypatch):
    """Five tasks, of which three are pooled, with the features cut into several slices."""
    monkeypatch.setattr(backend, "_FEWEST_COLUMNS", 3)
    monkeypatch.setattr(backend, "_CACHED_CELLS", 1)
    X, Y, _ = small_problem(*request.param, n_tasks=5)
    return third_iteration(X + X[:, [0]], Y, rank=2)


def conditionals(found, settings):
    """u, and the mean and variance of each rotated weight given each point: (points, P, D)."""
    c, h = found.tilted.cavity.precision[settings.class_of_task], found.tilted.cavity.linear
    u = found.tilted.grid[:, None, None] * found.linear.tasks.variances[:, None]
    return u, h / (c + 1 / u), 1 / (c + 1 / u)


def test_a_cavity_is_the_dense_posterior_without_that_site(stepped):
    iteration, state, found = stepped
    design, k = iteration.data.design, iteration.settings.class_of_task
    gram = design.cross(design.response(np.eye(design.matrix.shape[1])))
    forward, _, e = found.linear.tasks
    cross = forward @ design.cross(state.pseudo_data.response.of_features)
    locations, (c, h) = forward @ state.sites.location, found.tilted.cavity
    for task, j in np.ndindex(h.shape):
        precisions = 1 / (e[task] * state.sites.ratio[k[task]] * state.sites.scale)
        precisions[j] = 0
        covariance = np.linalg.inv(gram + np.diag(precisions))
        mean = covariance @ (cross[task] + precisions * locations[task])
        assert_allclose([c[k[task], j], h[task, j]], [1, mean[j]] / covariance[j, j], rtol=1e-6)


def test_evidence_is_the_density_of_the_cavitys_mean(stepped):
    iteration, _, found = stepped
    (c, h), settings = found.tilted.cavity, iteration.settings
    c, u = c[settings.class_of_task], conditionals(found, settings)[0]
    ratios = stats.norm(0, (u + 1 / c) ** 0.5).logpdf(h / c) - stats.norm(0, c**-0.5).logpdf(h / c)
    ours = log_evidence(found.tilted.cavity, found.tilted.grid, found.linear.tasks, settings)
    assert_allclose(ours, ratios.sum(1), rtol=1e-8, atol=1e-10)


def test_moments_are_sums_over_the_grid(stepped):
    iteration, _, found = stepped
    u, means, s = conditionals(found, iteration.settings)
    p, f = found.tilted.probabilities[1:, None], s / np.sqrt(u)
    moments = tilted_moments(found.tilted, found.linear.tasks, iteration.settings)
    assert_allclose(moments.s, (p * s).sum(0)[:3])
    assert_allclose(moments.s_variance + moments.s**2, (p * s**2).sum(0)[:3])
    assert_allclose(moments.f_by_last, (p * f * f[:, [-1]]).sum(0)[:3])
    hf = means / np.sqrt(u)
    assert_allclose(moments.leading_scatter, np.einsum("gaj,gbj->ab", p * hf, hf)[:2, :2])


def test_marginals_are_those_of_the_unrotated_mixture(stepped):
    iteration, _, found = stepped
    backward, (zero, *p) = found.linear.tasks.backward, found.tilted.probabilities[:, None]
    _, means, variances = conditionals(found, iteration.settings)
    means, variances = backward @ means, backward**2 @ variances
    mean, negative = (p * means).sum(0), (p * special.ndtr(-means / variances**0.5)).sum(0)
    identity = sparse.eye_array(mean.shape[1], format="csr")
    std, lfsr = tilted_marginals(
        found.tilted, found.linear.tasks, identity, iteration.settings
    ).std_and_lfsr()
    assert_allclose(std**2, (p * (means**2 + variances)).sum(0) - mean**2, rtol=1e-4)
    assert_allclose(lfsr, zero + np.minimum(negative, 1 - zero - negative), atol=1e-7)


def test_an_undamped_site_times_its_cavity_has_the_tilted_moments():
    """With one task the product form is exact. A variance that no site can give is capped."""
    X, Y, _ = small_problem(30, 8, n_tasks=1)
    iteration, state, found = third_iteration(X + X[:, [0]], Y)
    settings, linear, (c, h) = iteration.settings, found.linear, found.tilted.cavity
    _, means, variances = conditionals(found, settings)
    p = found.tilted.probabilities[1:, None]
    mean = (p * means).sum(0)
    variance = (p * (means**2 + variances)).sum(0) - mean**2
    moments = tilted_moments(found.tilted, linear.tasks, settings)
    wanted = wanted_moments(found.tilted, moments, linear.tasks, settings)
    wanted = wanted._replace(widest=1e6 * wanted.widest)
    sites = update_sites(state.sites, linear, Cavity(c, h), wanted, 1.0, settings)
    precision = 1 / (linear.tasks.variances * sites.ratio * sites.scale)
    assert_allclose(
        (h + precision * (linear.tasks.forward @ sites.location)) / (c + precision), mean
    )
    can_match = variance * c < 1
    assert can_match.sum() >= 6
    assert_allclose((1 / (c + precision))[can_match], variance[can_match])


def test_weights_known_exactly_give_their_scatter_as_the_task_covariance(stepped):
    iteration, state, found = stepped
    settings, (forward, backward, e) = iteration.settings, found.linear.tasks
    weights = np.random.default_rng(0).normal(size=found.state.fits.weights.shape)
    precision, n_features = 1e12, weights.shape[1]
    cavity = Cavity(np.full((3, n_features), precision), precision * forward @ weights)
    tilted = Tilted(cavity, np.array([2.0]), np.outer([0, 1], np.ones(n_features)))
    moments = tilted_moments(tilted, found.linear.tasks, settings)
    ours = update_task_covariance(state, found.linear, cavity, moments, iteration.data, settings)
    std, data = np.diag(state.pseudo_data.noise) ** 0.5, iteration.data
    seen = correlation_of(residual_products(data, found.linear.fits)) * np.outer(std, std)
    seen += 5 / data.total * (state.pseudo_data.noise - seen)
    fitted = found.linear.fits.weights
    of_fits = data.design.cross(data.design.response(fitted)) @ fitted.T / data.total
    dependence = np.linalg.norm(
        np.linalg.solve(np.diag(std**2) + seen, np.diag(std**2) - seen) * std[:, None] / std, 2
    )
    centre = np.linalg.inv(np.linalg.inv(seen) + np.diag(std**-2))
    centre = correlation_of(centre + dependence * of_fits)
    centre *= np.outer(std, std) * np.trace(backward * e @ backward.T) / (std @ std)
    expected = weights @ weights.T / 2 + 6 * centre
    assert_allclose(ours, expected / np.diag(expected).mean(), rtol=1e-6, atol=1e-7)


def test_labels_and_gaps_leave_the_last_state_as_it_was():
    X, Y, _ = small_problem()
    Y[:, 0], Y[::3, 1] = Y[:, 0] > 0, np.nan
    likelihood = ["probit", "gaussian", "gaussian"]
    _, state, found = third_iteration(X, Y, noise="per_task", likelihood=likelihood)
    moved = np.diag(found.state.pseudo_data.noise) != np.diag(state.pseudo_data.noise)
    assert list(moved) == [False, True, True]


SINGLE = Groups(3, np.array([1]))


class CappedHorseshoe:
    """Twice 1/(1/v + 1), where v is the variance under a horseshoe of scale 0.1."""

    def cdf(self, doubled):
        capped = np.minimum(doubled / 2, 1 - 1e-15)
        return stats.betaprime(0.5, 0.5, scale=0.01).cdf(capped / (1 - capped))


@pytest.mark.parametrize(
    ("prior", "variance"),
    [
        (priors.VarianceGamma(omega=-0.01, chi=3.0), stats.gamma(0.01, scale=2 * 2 / 3)),
        (priors.StudentT(omega=0.2, phi=3.0), stats.invgamma(0.2, scale=2 * 3 / 2)),
        (priors.Horseshoe(scale=0.1), stats.betaprime(0.5, 0.5, scale=2 * 0.01)),
        (priors.RegularizedHorseshoe(scale=0.1, slab=1.0), CappedHorseshoe()),
    ],
)
def test_grid_masses_are_differences_of_the_distribution_function(prior, variance):
    points = np.geomspace(1e-4, 1e3, 40)
    edges = np.append(points * np.sqrt(points[0] / points[1]), np.inf)
    masses = Grid(points).masses(SearchSpace(prior), np.zeros((1, 0)), np.array([2.0]), SINGLE)
    assert_allclose(masses[0, 0], np.diff(variance.cdf(edges), prepend=0), atol=2e-4)


def test_shrinkage_removes_chance_correlations_and_keeps_a_factor():
    rng, pairs = np.random.default_rng(0), np.triu_indices(20, 1)
    noise = rng.normal(size=(60, 20))
    for rows, true in [(noise, 0.0), (noise + rng.normal(size=(60, 1)), 0.5)]:
        sample = np.cov((rows * np.arange(1, 21)).T)
        shrunk = shrink_correlation(sample, 59)
        assert_allclose(np.diag(shrunk), np.diag(sample))
        std = np.sqrt(np.diag(sample))
        before, after = ((m / np.outer(std, std))[pairs] for m in (sample, shrunk))
        assert abs(after.mean() - true) < 0.02
        assert np.mean((after - true) ** 2) < (0.8 if true else 0.05) * np.mean(
            (before - true) ** 2
        )
