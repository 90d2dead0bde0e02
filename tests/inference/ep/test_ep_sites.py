"""The sites of the weights match the tilted moments."""

from ep_helpers import given_each_grid_point, third_iteration
from helpers import small_problem
from numpy.testing import assert_allclose

from sbmtl.inference.ep.sites import _shared_targets, update_sites
from sbmtl.inference.ep.tilted import tilted_moments


def test_an_undamped_site_times_its_cavity_has_the_tilted_moments():
    """With one task the product form is exact. A variance that no site can give is capped."""
    X, Y, _ = small_problem(30, 8, n_tasks=1)
    iteration, state, iterate = third_iteration(X + X[:, [0]], Y)
    settings = iteration.settings
    tilted = iterate.tilted
    tasks = iterate.linear.tasks
    _, means, variances = given_each_grid_point(iterate, settings)
    probabilities = tilted.probabilities[1:, None]
    mean = (probabilities * means).sum(0)
    variance = (probabilities * (means**2 + variances)).sum(0) - mean**2

    targets = _shared_targets(tilted.cavity, tilted_moments(tilted, tasks, settings), settings)
    targets = targets._replace(max_site_variance=1e6 * targets.max_site_variance)
    sites = update_sites(
        state.sites,
        iterate.linear,
        tilted.cavity,
        targets,
        targets.mean,
        damping=1.0,
        settings=settings,
    )

    c, h = tilted.cavity
    site_precision = 1 / (tasks.variances * sites.factor * sites.scale)
    location = tasks.forward @ sites.location
    assert_allclose((h + site_precision * location) / (c + site_precision), mean)
    can_match = variance * c < 1
    assert can_match.sum() >= 6
    assert_allclose((1 / (c + site_precision))[can_match], variance[can_match])
