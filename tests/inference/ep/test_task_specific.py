"""Under EP, a group can act on only some of the tasks."""

import itertools
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from ep_helpers import third_iteration
from helpers import fit
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special, stats

import sbmtl
from sbmtl.inference.ep import sites
from sbmtl.inference.ep.linear import cavities
from sbmtl.inference.ep.marginals import tilted_marginals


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
    has_effect: np.ndarray  # whether each task has more than its background, (components, P)


def enumerate_prior(step, task_covariance):
    """Give the covariance, (components, P, P), and the odds of every kind of sparse part."""
    iteration, state, iterate = step
    grid = iteration.grid(iterate.linear.tasks, state.search, state.sites)
    covariances = [v * task_covariance for v in [0, *iterate.tilted.grid]]
    odds = list(iteration.hyperparameter_search.masses(iterate.state.search, grid)[:, 0])

    prior = iteration.task_specific_prior
    sets = np.array(list(itertools.product([0, 1], repeat=len(task_covariance)))[1:])
    by_rate = np.array([stats.bernoulli.pmf(sets, rate).prod(1) for rate in prior.rates])
    by_rate /= by_rate.sum(1, keepdims=True)
    set_odds = prior.odds(iterate.state.task_specific).T @ by_rate  # (variances, sets)
    covariances += [v * np.diag(tasks) for v, tasks in itertools.product(prior.variances, sets)]
    return np.array(covariances), np.append(odds, set_odds)


def enumerate_tilted(step):
    """Multiply the cavities by each component of the prior in turn, by dense algebra."""
    iteration, state, iterate = step
    tasks = iterate.linear.tasks
    task_covariance = (tasks.backward * tasks.variances) @ tasks.backward.T
    sparse_covariances, prior_odds = enumerate_prior(step, task_covariance)
    background_variances = state.background_variance * iteration.background_weights
    background_covariances = background_variances[:, None, None] * task_covariance
    prior_covariances = sparse_covariances[:, None] + background_covariances

    rotation = tasks.forward
    c, h = cavities(iterate.linear, state.sites, iteration.settings)
    c = c[iteration.settings.pool_of_task]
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
        has_effect=np.einsum("cpp->cp", sparse_covariances) > 0,
    )


def lfsr_of(mixture):
    """Give 1 less the probability of each weight's likelier sign.

    A zero has neither sign, and a background alone supports a sign only by its margin.
    """
    std = np.sqrt(np.einsum("cjpp->cjp", mixture.covariances).clip(1e-24))
    positive = stats.norm.cdf(mixture.means / std)
    signs = np.array([positive, 1 - positive])
    support = np.where(mixture.has_effect[:, None], signs, (2 * signs - 1).clip(0))
    return 1 - np.einsum("cj,scjp->spj", mixture.probabilities, support).max(0)


@pytest.mark.parametrize("are_linked", [False, True], ids=["independent tasks", "linked tasks"])
@pytest.mark.parametrize("background", [None, 0.01], ids=["sparse", "background"])
@pytest.mark.parametrize("groups", [None, [0, 0, 1, 2, 2, 2]], ids=["single", "grouped"])
def test_the_tilted_distribution_is_that_of_enumeration(
    groups, background, are_linked, monkeypatch
):
    """The moments are exact unless Σ or Ψ links the tasks, which then get a mean field."""
    if not are_linked:
        monkeypatch.setattr("sbmtl.inference.conditionals.task_specific.MIN_COMPONENT_ODDS", 1e-300)
    update_sites = mock.Mock(wraps=sites.update_sites)
    monkeypatch.setattr(sites, "update_sites", update_sites)
    X, Y, _ = task_specific_effects(40, 6, 4, size=1.0)
    step = third_iteration(
        X + X[:, [0]] / 2,
        Y + Y[:, [0]] / 2,
        rank=2 if are_linked else 0,
        noise="correlated" if are_linked else "per_task",
        groups=groups,
        task_specific=True,
        background=background is not None,
        background_variance=background,
    )
    tilted = step.iterate.tilted
    tasks = step.iterate.linear.tasks
    settings = step.iteration.settings

    mixture = enumerate_tilted(step)
    probabilities, means, covariances, _ = mixture
    acts_on_some_tasks = probabilities[1 + len(tilted.grid) :].sum(0)
    assert ((acts_on_some_tasks > 0.1) & (acts_on_some_tasks < 0.99)).any()
    mean = np.einsum("cj,cjp->pj", probabilities, means)
    products = covariances + means[..., None] * means[..., None, :]
    mean_products = np.einsum("cj,cjpq->jpq", probabilities, products)
    rotated_mean = tasks.forward @ mean
    rotated_squares = np.einsum("kp,jpq,kq->kj", tasks.forward, mean_products, tasks.forward)
    rotated_variance = settings.pool_means(rotated_squares - rotated_mean**2)

    targets = update_sites.call_args.args[3]
    assert_allclose(targets.mean, rotated_mean, atol=0.02 if are_linked else 1e-8)
    assert_allclose(targets.variance, rotated_variance, rtol=0.15 if are_linked else 1e-6)

    marginals = tilted_marginals(tilted, tasks, sparse.eye_array(6, format="csr"), settings)
    std, lfsr = marginals.std_and_lfsr()
    variance = np.einsum("jpp->pj", mean_products) - mean**2
    assert_allclose(std**2, variance, rtol=0.25 if are_linked else 1e-4)
    # The lfsr treats a mixture over the slab's variances as one normal.
    exact_lfsr = lfsr_of(mixture)
    # It also ignores how a task's background reacts to an effect on other tasks. That matters only
    # where the sign is unclear.
    is_rough = are_linked & (background is not None) & (np.minimum(lfsr, exact_lfsr) > 0.2)
    assert_allclose(lfsr[~is_rough], exact_lfsr[~is_rough], atol=0.05 if are_linked else 0.005)
    assert_allclose(lfsr[is_rough], exact_lfsr[is_rough], atol=0.25)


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
    scales = specific.to_arviz(draws=200)["posterior"]["scale"].median(["chain", "draw"]).values
    assert scales[:6].min() > 100 * np.median(scales[6:])


def test_labels_gain_from_task_specific_effects_by_default():
    default_error = 0
    shared_error = 0
    for seed in range(3):
        X, Y, W = task_specific_effects(300, size=0.8, seed=seed)
        default = sbmtl.SparseMultiTaskClassifier(task_specific=None).fit(X, Y > 0)
        shared = sbmtl.SparseMultiTaskClassifier(task_specific=False).fit(X, Y > 0)
        default_error += squared_error(default.coef_, W)
        shared_error += squared_error(shared.coef_, W)
    assert default_error < shared_error / 3


@pytest.mark.slow
def test_moderate_effects_of_independent_features_are_selected():
    """Each has a z-score of about 5."""
    n_selected = 0
    for seed in range(3):
        X, Y, W = task_specific_effects(100, 40, 10, size=0.5, seed=seed)
        lfsr = sbmtl.SparseMultiTaskRegressor().fit(X, Y).posterior_.lfsr
        n_selected += (lfsr[W != 0] < 0.05).sum()
    assert n_selected >= 15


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
    classifier = sbmtl.SparseMultiTaskClassifier().fit(X, Y)
    assert classifier.posterior_.lfsr.min() > 0.05
    assert classifier.predict_proba(X)[:, 1:].max() < 0.2
    assert classifier.posterior_.coef_std.max() < 10


def test_the_estimator_declares_task_specific_effects_and_a_bare_model_does_not():
    X, Y, _ = task_specific_effects(40, 6, 2)
    assert not sbmtl.Model(sbmtl.priors.Laplace()).task_specific
    assert sbmtl.SparseMultiTaskRegressor().fit(X, Y).posterior_.model.task_specific


@pytest.mark.full
def test_the_default_fit_agrees_with_the_gibbs_sampler_on_its_model():
    """Unclear signs are not compared, as EP counts the least variances as zero and Gibbs cannot."""
    X, Y, W = task_specific_effects(100, 40, 10, size=0.5)
    W[:3, 8] = 0.4
    Y += np.outer(X[:, 8], W[:, 8])
    ep = sbmtl.SparseMultiTaskRegressor().fit(X, Y).posterior_
    assert ep.model.background
    gibbs = sbmtl.fit_gibbs(ep.model, X, Y, chains=2, draws=400, progress=False)
    differences = np.abs(ep.coef - gibbs.coef) / gibbs.coef_std
    assert differences.mean() < 0.1
    assert differences.max() < 0.5
    is_fairly_clear = np.minimum(ep.lfsr, gibbs.lfsr) < 0.1
    assert is_fairly_clear[W != 0].mean() > 0.75
    assert_allclose(ep.lfsr[is_fairly_clear], gibbs.lfsr[is_fairly_clear], atol=0.05)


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
