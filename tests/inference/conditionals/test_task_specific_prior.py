"""The prior of the task-specific effects is learnt as a general optimiser would learn it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from sbmtl.inference.conditionals.task_specific_prior import TaskSpecificPrior
from sbmtl.models._constants import TASK_RATE_CONCENTRATION
from sbmtl.models._hyperparameters import Hyperprior

N_GROUPS = 80
PRIOR = TaskSpecificPrior(
    rates=np.array([0.05, 0.25, 0.5]),
    log_variances=np.linspace(-4.5, 0.5, 6),
    odds_hyperprior=Hyperprior(-4.0, 2.0, -12.0, 0.0),
    median_hyperprior=Hyperprior(-2.0, 1.0, -3.0, 0.0),
)


def simulate_bayes_factors(n_effects):
    """Give Bayes factors against the shared prior, which favour the second rate and a large v."""
    logs = np.random.default_rng(0).normal(-2, 1, (3, 6, N_GROUPS))
    logs[1, 4, :n_effects] += 14
    return np.exp(logs)


def mode_by_optimiser(factors, prior_weights, n_excluded):
    """Give ln η, the log median and π at the mode of the density of ln η, ln median and ln π."""
    hyperpriors = PRIOR.odds_hyperprior, PRIOR.median_hyperprior

    def loss(free):
        log_odds, log_median, *logits = free
        proportions = special.softmax([0, *logits])
        slab = special.softmax(stats.norm.logpdf(PRIOR.log_variances, log_median))
        probabilities = special.expit(log_odds + np.log(prior_weights))
        mean_factors = np.einsum("r,v,rvg->g", proportions, slab, factors)
        log_density = np.log(1 - probabilities + probabilities * mean_factors).sum()
        log_density += n_excluded * special.log_expit(-log_odds)
        log_density += TASK_RATE_CONCENTRATION * np.log(proportions).sum()
        for value, hyperprior in zip(free[:2], hyperpriors, strict=True):
            log_density += stats.norm.logpdf(value, hyperprior.centre, hyperprior.std)
        return -log_density

    bounds = [(hyperprior.low, hyperprior.high) for hyperprior in hyperpriors] + [(-9, 9)] * 2
    free = optimize.minimize(loss, [-1, -1, 0, 0], bounds=bounds, tol=1e-12).x
    return free[0], free[1], special.softmax([0, *free[2:]])


@pytest.mark.parametrize(
    ("n_effects", "prior_weights", "n_excluded"),
    [(0, 1.0, 0), (12, 1.0, 0), (12, np.geomspace(5, 0.2, N_GROUPS), 500), (N_GROUPS, 1.0, 0)],
    ids=["no effect", "some effects", "prior weights and excluded groups", "odds at their bound"],
)
def test_the_estimates_reach_the_posterior_mode(n_effects, prior_weights, n_excluded):
    factors = simulate_bayes_factors(n_effects)
    unit = np.geomspace(1e-20, 1e20, N_GROUPS)
    estimates = PRIOR.start()
    for _ in range(40):
        estimates = PRIOR.update(
            estimates, unit * factors, unit, prior_weights, step=0.75, n_excluded=n_excluded
        )
    mode = mode_by_optimiser(factors, prior_weights, n_excluded)
    assert_allclose(np.hstack(estimates), np.hstack(mode), atol=1e-3)
