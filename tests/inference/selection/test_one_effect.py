"""These tests check the posterior of one single effect."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from sbmtl.inference.conditionals.background import Eigenbasis
from sbmtl.inference.conditionals.group_features import RotatedFeatures
from sbmtl.inference.numerics.design import RowDesign
from sbmtl.inference.numerics.solver import rotate_tasks
from sbmtl.inference.selection.one_effect import (
    Background,
    Regression,
    posterior_odds,
)
from sbmtl.models._layout import make_layout


@pytest.mark.parametrize("link", [0, 1], ids=["independent tasks", "linked tasks"])
def test_the_odds_of_an_effect_are_ratios_of_dense_normal_densities(link):
    """Where the noise or the background links the tasks, task-specific odds are a lower bound."""
    rng = np.random.default_rng(0)
    groups = [0, 1, 2, 2, 2]
    X = rng.normal(size=(4, 5)) + rng.normal(size=(4, 1))
    targets = rng.normal(size=(2, 4))  # (tasks, rows)
    relative_variances = np.array([0.5, 2, 1, 1, 1])
    background_variance = 0.2
    sigma = np.array([[1, 0.7 * link], [0.7 * link, 2]])
    psi = np.array([[0.5, -0.2 * link], [-0.2 * link, 0.8]])
    rate = 0.25

    components = Eigenbasis.of(RowDesign(X), relative_variances)
    tasks = rotate_tasks(np.linalg.cholesky(psi), sigma)
    model = Regression(
        features=RotatedFeatures(components.features, make_layout(groups, [])),
        components=components,
        tasks=tasks,
        response=tasks.forward @ targets @ components.response_rotation,
        log_group_shares=np.zeros(3),
        n_rows=4,
        shared_variances=0.4 * tasks.variances[None],
        specific_variances=np.array([[0.3, 0.9]]),
        rates=np.array([rate]),
        max_background_variance=np.inf,
        forward_squares=tasks.forward**2,
        backward_squares=tasks.backward**2,
        relative_design_effects=np.ones(3),
    )
    odds = posterior_odds(
        model,
        Background.of(model, background_variance),
        expected_counts=np.ones((2, 1)),
        residuals=model.response,
        groups=np.arange(3),
    )

    from_background = np.kron(background_variance * sigma, X * relative_variances @ X.T)
    without_effect = np.kron(psi, np.eye(4)) + from_background

    def log_density(covariance):
        return stats.multivariate_normal(cov=covariance).logpdf(targets.ravel())

    def log_bayes_factor(group, covariance_between_tasks):
        columns = X[:, np.equal(groups, group)]
        with_effect = without_effect + np.kron(covariance_between_tasks, columns @ columns.T)
        return log_density(with_effect) - log_density(without_effect)

    set_priors = np.array([rate * (1 - rate), rate * (1 - rate), rate**2])
    for group in range(3):
        assert_allclose(odds.shared_log_odds[0, group], log_bayes_factor(group, 0.4 * sigma))
        by_set = [log_bayes_factor(group, np.diag(v)) for v in ([0.3, 0], [0, 0.9], [0.3, 0.9])]
        exact = special.logsumexp(by_set, b=set_priors / set_priors.sum())
        shortfall = exact - odds.component_log_odds[group]
        assert -1e-9 < shortfall < (0.05 if link else 1e-9)
