"""A group can act on one task alone."""

import itertools
import re
from typing import NamedTuple

import jax
import numpy as np
import pytest
from ep_helpers import third_iteration
from helpers import fit
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer import Predictive
from scipy import sparse, special, stats

import sbmtl
from sbmtl.inference.ep.marginals import tilted_marginals
from sbmtl.inference.ep.sites import site_targets
from sbmtl.inference.ep.state import SlabState
from sbmtl.inference.ep.task_specific import make_slab, update_slab
from sbmtl.inference.ep.tilted import tilted_moments


def task_specific_effects(n_rows=150, n_features=60, n_tasks=12, size=0.6, seed=0):
    """Simulate X, Y and W. Each of the first six features acts on the task with its own index."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features))
    W = np.zeros((n_tasks, n_features))
    active = np.arange(min(6, n_tasks, n_features))
    W[active, active] = size
    return X, X @ W.T + rng.normal(size=(n_rows, n_tasks)), W


def squared_error(weights, true_weights):
    return np.sum((weights - true_weights) ** 2)


class Mixture(NamedTuple):
    """A mixture of normals for the weights of each feature, in unrotated tasks."""

    probabilities: np.ndarray  # (components, D)
    means: np.ndarray  # (components, D, P)
    covariances: np.ndarray  # (components, D, P, P)


def enumerate_prior(step, eligible_tasks):
    """Give the covariance, (components, P, P), and the odds of every component of the prior."""
    iteration, state, iterate = step
    tasks = iterate.linear.tasks
    task_covariance = (tasks.backward * tasks.variances) @ tasks.backward.T
    indicators = np.eye(len(task_covariance))
    covariances = [v * task_covariance for v in [0, *iterate.tilted.grid]]
    for v, task in itertools.product(iteration.slab.variances, eligible_tasks):
        covariances.append(v * np.diag(indicators[task]))

    grid = iteration.grid(tasks, state.search)
    shared_masses = iteration.hyperparameter_search.masses(iterate.state.search, grid)[:, 0]
    specific_odds = np.repeat(iterate.state.slab.odds / len(eligible_tasks), len(eligible_tasks))
    return np.array(covariances), np.append(shared_masses, specific_odds)


def enumerate_tilted(step, eligible_tasks):
    """Multiply the cavities by each component of the prior in turn, by dense algebra."""
    iteration, _, iterate = step
    prior_covariances, prior_odds = enumerate_prior(step, eligible_tasks)
    prior_covariances = prior_covariances[:, None]

    rotation = iterate.linear.tasks.forward
    c = iterate.tilted.cavity.precision[iteration.settings.pool_of_task]
    h = iterate.tilted.cavity.weighted_mean
    cavity_precisions = np.einsum("kp,kj,kq->jpq", rotation, c, rotation)
    cavity_covariances = np.linalg.inv(cavity_precisions)
    cavity_means = np.linalg.solve(cavity_precisions, (rotation.T @ h).T[..., None])

    marginal_covariances = prior_covariances + cavity_covariances  # (components, D, P, P)
    distances = (cavity_means.mT @ np.linalg.solve(marginal_covariances, cavity_means))[..., 0, 0]
    log_likelihoods = -(distances + np.linalg.slogdet(marginal_covariances).logabsdet) / 2
    layout = iteration.problem.layout
    group = layout.group_of_column[layout.order]
    group_log_likelihoods = log_likelihoods @ (group == group[:, None])
    log_masses = np.log(prior_odds + 1e-300)[:, None] + group_log_likelihoods

    gains = prior_covariances @ np.linalg.inv(marginal_covariances)
    return Mixture(
        probabilities=special.softmax(log_masses, axis=0),
        means=(gains @ cavity_means)[..., 0],
        covariances=gains @ cavity_covariances,
    )


def lfsr_of(mixture):
    """Give 1 less the probability of each weight's likelier sign. A zero has neither sign."""
    std = np.sqrt(np.einsum("cjpp->cjp", mixture.covariances).clip(0))
    z = mixture.means / np.where(std > 1e-12, std, np.nan)
    positive = np.einsum("cj,cjp->pj", mixture.probabilities, np.nan_to_num(stats.norm.cdf(z)))
    negative = np.einsum("cj,cjp->pj", mixture.probabilities, np.nan_to_num(stats.norm.cdf(-z)))
    return 1 - np.maximum(positive, negative)


@pytest.mark.parametrize("eligible_tasks", [[0, 1, 2, 3], [0, 3]], ids=["all", "some"])
@pytest.mark.parametrize("groups", [None, [0, 0, 1, 2, 2, 2]], ids=["single", "grouped"])
def test_the_tilted_distribution_is_that_of_enumeration(groups, eligible_tasks, monkeypatch):
    is_rare = ~np.isin(range(4), eligible_tasks)
    monkeypatch.setattr("sbmtl.inference.ep.task_specific.rare_labels", lambda _: is_rare)
    X, Y, _ = task_specific_effects(40, 6, 4, size=1.0)
    step = third_iteration(
        X + X[:, [0]] / 2, Y + Y[:, [0]] / 2, rank=2, groups=groups, task_specific=True
    )
    tilted = step.iterate.tilted
    tasks = step.iterate.linear.tasks
    settings = step.iteration.settings

    mixture = enumerate_tilted(step, eligible_tasks)
    probabilities, means, covariances = mixture
    acts_on_one_task = probabilities[1 + len(tilted.grid) :].sum(0)
    assert 0.01 < acts_on_one_task.max() < 0.999
    mean = np.einsum("cj,cjp->pj", probabilities, means)
    products = covariances + means[..., None] * means[..., None, :]
    mean_products = np.einsum("cj,cjpq->jpq", probabilities, products)

    targets = site_targets(tilted, tilted_moments(tilted, tasks, settings), tasks, settings)
    rotated_squares = np.einsum("kp,jpq,kq->kj", tasks.forward, mean_products, tasks.forward)
    rotated_variance = settings.pool_means(rotated_squares - targets.mean**2)
    assert_allclose(targets.mean, tasks.forward @ mean, atol=1e-8)
    assert_allclose(targets.variance, rotated_variance, rtol=1e-6)

    marginals = tilted_marginals(tilted, tasks, sparse.eye_array(6, format="csr"), settings)
    std, lfsr = marginals.std_and_lfsr()
    assert_allclose(std**2, np.einsum("jpp->pj", mean_products) - mean**2, rtol=1e-4)
    assert_allclose(lfsr, lfsr_of(mixture), atol=1e-6)


def test_the_odds_follow_the_bayes_factors_but_grow_slowly():
    """Twelve of sixty groups clearly act on one task alone."""
    X, Y, _ = task_specific_effects()
    slab = make_slab(third_iteration(X, Y, task_specific=True).iteration.problem)
    specific_factors = np.full((len(slab.variances), 60), 1e-9)
    specific_factors[:, :12] = 1.0
    shared_factors = np.ones(60)
    shared_factors[:12] = 1e-9

    state = SlabState()
    counts = []
    for _ in range(5):
        state = update_slab(
            slab, state, specific_factors, shared_factors, prior_weights=np.ones(1), damping=1.0
        )
        counts.append(state.n_groups)
    assert_allclose(counts, [1, 2, 4, 8, 12], rtol=1e-3)
    assert state.odds.sum() == pytest.approx(12 / 48, rel=0.15)


def test_task_specific_effects_are_found_and_kept_to_their_tasks():
    specific_error = 0
    shared_error = 0
    for seed in reversed(range(8)):
        X, Y, W = task_specific_effects(seed=seed)
        shared = fit("ep", X, Y, task_specific=False)
        specific = fit("ep", X, Y, task_specific=True)
        shared_error += squared_error(shared.coef, W)
        specific_error += squared_error(specific.coef, W)
    assert specific_error / shared_error < 1 / 3

    # The remaining checks are of the last fit, in which one null weight has z = 3.7 by chance.
    assert (specific.lfsr[W != 0] < 0.05).all()
    assert (specific.lfsr[W == 0] < 0.05).sum() <= 1
    assert re.match("An estimated [67] group.* act on one task alone", specific.notices[0])
    scales = specific.to_arviz(draws=200)["posterior"]["scale"].median(["chain", "draw"]).values
    assert scales[:6].min() > 100 * np.median(scales[6:])


def test_labels_gain_from_task_specific_effects_by_default():
    X, Y, W = task_specific_effects(300, size=0.8)
    default = sbmtl.SparseMultiTaskClassifier(task_specific=None).fit(X, Y > 0)
    shared = sbmtl.SparseMultiTaskClassifier(task_specific=False).fit(X, Y > 0)
    assert squared_error(default.coef_, W) < squared_error(shared.coef_, W) / 3


def test_shared_effects_lose_nothing():
    data = sbmtl.datasets.simulate(100, 200, 5, 6, r_squared=0.7)
    specific = fit("ep", data.X, data.Y, task_specific=True)
    shared = fit("ep", data.X, data.Y, task_specific=False)
    assert squared_error(specific.coef, data.coef) < 1.1 * squared_error(shared.coef, data.coef)
    assert_array_equal(specific.support(), shared.support())


def test_a_chance_coincidence_of_a_rare_label_and_a_rare_feature_is_no_effect():
    rng = np.random.default_rng(0)
    X = rng.random((1500, 80)) < 0.003
    Y = rng.random((1500, 30)) < 0.002
    Y[:, 0] = rng.random(1500) < 0.5
    notices = " ".join(sbmtl.SparseMultiTaskClassifier().fit(X, Y).posterior_.notices)
    assert "act on one task" not in notices
    assert re.search("Label 'y1', .* is too rare", notices)


def test_ep_defaults_to_task_specific_effects_and_vi_refuses_them():
    X, Y, _ = task_specific_effects(40, 6, 2)
    assert not sbmtl.Model(sbmtl.priors.Laplace()).task_specific
    assert sbmtl.SparseMultiTaskRegressor().fit(X, Y).posterior_.model.task_specific
    with pytest.raises(ValueError, match=r"task_specific=True\. fit_ep or fit_gibbs or fit_nuts"):
        sbmtl.fit_vi(sbmtl.Model(sbmtl.priors.Laplace(), task_specific=True), X, Y)
    with pytest.raises(ValueError, match="task_specific=True"):
        sbmtl.SparseMultiTaskRegressor(method="vi", task_specific=True).fit(X, Y)


@pytest.mark.slow
def test_the_program_gives_a_group_every_task_or_one():
    model = sbmtl.Model(
        sbmtl.priors.Laplace(chi=2.0),
        rank=0,
        groups=[1, 0, 1, 2],
        covariates=[1],
        task_specific=True,
    )
    draw = Predictive(model, num_samples=400, parallel=True)
    draws = jax.jit(lambda: draw(jax.random.key(0), np.eye(4), n_tasks=3))()
    is_nonzero = np.asarray(draws["W"] != 0)
    assert is_nonzero[..., 1].all()  # This is the covariate.

    # A group's choice is 0 for every task, or the number of its one task, counted from 1.
    choice = np.asarray(draws["one_task"])[:, None, [0, 0, 1]]
    is_chosen = (choice == 0) | (choice == [[1], [2], [3]])
    assert_array_equal(is_nonzero[..., [0, 2, 3]], is_chosen)
    assert 0.05 < (choice > 0).mean() < 0.3


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:NUTS did not converge")  # A few transitions diverge.
def test_nuts_and_the_gibbs_sampler_draw_one_posterior():
    X, Y, _ = task_specific_effects(60, 6, 3, size=0.5)
    Y += X[:, [4]] / 2 + np.random.default_rng(1).normal(size=(60, 1))
    model = sbmtl.Model(sbmtl.priors.Laplace(), rank=1, task_specific=True)
    nuts = sbmtl.fit_nuts(model, X, Y, chains=2, warmup=200, draws=600)
    gibbs = sbmtl.fit_gibbs(model, X, Y, chains=2, draws=2000)
    comparison = sbmtl.compare(gibbs, nuts)
    assert (comparison.table["mean_difference"] < 0.1).all(), comparison
    assert_allclose(comparison.table["std_ratio"], 1, atol=0.1)


def test_a_marker_that_acts_on_one_transcript_in_mice_is_found(data_folder):
    data = np.load(data_folder / "mice_eqtl.npz")
    with pytest.warns(UserWarning, match="robust standard deviations"):
        regressor = sbmtl.SparseMultiTaskRegressor().fit(data["X"], data["Y"])
    marker = list(data["feature_names"]).index("D4Mit17")
    assert regressor.coef_[72, marker] < -0.25
