"""Groups that act on one task alone."""

import itertools
import re

import jax
import numpy as np
import pytest
from helpers import fit
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer import Predictive
from scipy import sparse, special, stats
from test_ep_steps import third_iteration

import sbmtl
from sbmtl.inference.ep.marginals import tilted_marginals
from sbmtl.inference.ep.sites import tilted_moments, wanted_moments
from sbmtl.inference.ep.state import SlabState
from sbmtl.inference.ep.task_specific import Slab


def lone_effects(n_rows=150, n_features=60, n_tasks=12, size=0.6, seed=0):
    """Feature p acts on task p, for the first six. Returns X, Y and W."""
    rng = np.random.default_rng(seed)
    X, W = rng.normal(size=(n_rows, n_features)), np.zeros((n_tasks, n_features))
    lone = np.arange(min(6, n_tasks, n_features))
    W[lone, lone] = size
    return X, X @ W.T + rng.normal(size=(n_rows, n_tasks)), W


@pytest.mark.parametrize("open_tasks", [[0, 1, 2, 3], [0, 3]], ids=["all", "some"])
@pytest.mark.parametrize("groups", [None, [0, 0, 1, 2, 2, 2]], ids=["single", "grouped"])
def test_the_tilted_distribution_is_that_of_enumeration(groups, open_tasks, monkeypatch):
    """Each component is a dense Gaussian prior on a feature's weights, in unrotated tasks."""
    is_rare = ~np.isin(range(4), open_tasks)
    monkeypatch.setattr("sbmtl.inference.ep.task_specific.rare_labels", lambda _: is_rare)
    X, Y, _ = lone_effects(40, 6, 4, size=1.0)
    iteration, state, found = third_iteration(
        X + X[:, [0]] / 2, Y + Y[:, [0]] / 2, rank=2, groups=groups, task_specific=True
    )
    tilted, tasks, settings = found.tilted, found.linear.tasks, iteration.settings
    sigma = tasks.backward * tasks.variances @ tasks.backward.T
    lone = itertools.product(iteration.slab.points, open_tasks)
    priors = [0 * sigma, *(v * sigma for v in tilted.grid)]
    priors += [v * np.diag(np.eye(4)[p]) for v, p in lone]
    prior, search = iteration.hyperparameter_search, found.state.search
    masses = prior.masses(search, iteration.grid(tasks, state.search))[:, 0]
    masses = np.append(masses, np.repeat(found.state.slab.odds / len(open_tasks), len(open_tasks)))

    c, h = tilted.cavity.precision[settings.class_of_task], tilted.cavity.linear
    precisions = np.einsum("kp,kj,kq->jpq", tasks.forward, c, tasks.forward)
    estimates = np.linalg.solve(precisions, (tasks.forward.T @ h).T[..., None])
    totals = np.array(priors)[:, None] + np.linalg.inv(precisions)  # (components, D, P, P)
    gains = np.array(priors)[:, None] @ np.linalg.inv(totals)
    means, covariances = (gains @ estimates)[..., 0], gains @ np.linalg.inv(precisions)
    logs = -(estimates.mT @ np.linalg.solve(totals, estimates))[..., 0, 0]
    logs = (logs - np.linalg.slogdet(totals)[1]) / 2
    group = iteration.problem.layout.group_of_column[iteration.problem.layout.order]
    p = special.softmax(np.log(masses + 1e-300)[:, None] + logs @ (group == group[:, None]), axis=0)
    assert 0.01 < p[1 + len(tilted.grid) :].sum(0).max() < 0.999

    mean = np.einsum("cj,cjp->pj", p, means)
    second = np.einsum("cj,cjpq->jpq", p, covariances + means[..., None] * means[..., None, :])
    moments = tilted_moments(tilted, tasks, settings)
    wanted = wanted_moments(tilted, moments, tasks, settings)
    rotated = np.einsum("kp,jpq,kq->kj", tasks.forward, second, tasks.forward)
    assert_allclose(wanted.mean, tasks.forward @ mean, atol=1e-8)
    assert_allclose(wanted.variance, settings.class_means(rotated - wanted.mean**2), rtol=1e-6)

    spreads = np.sqrt(np.einsum("cjpp->cjp", covariances).clip(0))
    z = means / np.where(spreads > 1e-12, spreads, np.nan)
    signs = [np.einsum("cj,cjp->pj", p, np.nan_to_num(stats.norm.cdf(s * z))) for s in (1, -1)]
    marginals = tilted_marginals(tilted, tasks, sparse.eye_array(6, format="csr"), settings)
    std, lfsr = marginals.std_and_lfsr()
    assert_allclose(std**2, np.einsum("jpp->pj", second) - mean**2, rtol=1e-4)
    assert_allclose(lfsr, 1 - np.maximum(*signs), atol=1e-6)


def test_the_share_follows_the_evidence_but_grows_slowly():
    X, Y, _ = lone_effects()
    slab = Slab(third_iteration(X, Y, task_specific=True)[0].problem)
    evidence, shared = np.full((len(slab.points), 60), 1e-9), np.ones(60)
    evidence[:, :12], shared[:12] = 1.0, 1e-9
    search, counts = SlabState(), []
    for _ in range(5):
        search = slab.update(search, evidence, shared, np.ones(1), 1.0)
        counts.append(search.n_specific)
    assert_allclose(counts, [1, 2, 4, 8, 12], rtol=1e-3)
    assert search.odds.sum() == pytest.approx(12 / 48, 0.15)


def test_lone_effects_are_found_and_kept_to_their_tasks():
    errors = []
    for seed in reversed(range(8)):
        X, Y, W = lone_effects(seed=seed)
        shared, specific = (fit("ep", X, Y, task_specific=on) for on in (False, True))
        errors.append([np.sum((found.coef - W) ** 2) for found in (specific, shared)])
    assert np.divide(*np.sum(errors, 0)) < 1 / 3
    assert (specific.lfsr[W != 0] < 0.05).all()
    assert (specific.lfsr[W == 0] < 0.05).sum() <= 1  # one null weight has z = 3.7 by chance
    assert re.match("[67] group.* act on one task alone", specific.notices[0])
    scales = specific.to_arviz(draws=200)["posterior"]["scale"].median(["chain", "draw"]).values
    assert scales[:6].min() > 100 * np.median(scales[6:])


def test_labels_gain_too_and_shared_effects_lose_nothing():
    X, Y, W = lone_effects(300, size=0.8)
    errors = [
        np.sum((sbmtl.SparseMultiTaskClassifier(task_specific=on).fit(X, Y > 0).coef_ - W) ** 2)
        for on in (None, False)
    ]
    assert errors[0] < errors[1] / 3
    truth = sbmtl.datasets.simulate(100, 200, 5, 6, r_squared=0.7)
    on, off = (fit("ep", truth.X, truth.Y, task_specific=on) for on in (True, False))
    assert np.sum((on.coef - truth.coef) ** 2) < 1.1 * np.sum((off.coef - truth.coef) ** 2)
    assert_array_equal(on.support(), off.support())


def test_rare_labels_and_rare_features_do_not_meet_by_chance():
    rng = np.random.default_rng(0)
    X, Y = rng.random((1500, 80)) < 0.003, rng.random((1500, 30)) < 0.002
    Y[:, 0] = rng.random(1500) < 0.5
    found = sbmtl.SparseMultiTaskClassifier().fit(X, Y).posterior_
    assert "act on one task" not in " ".join(found.notices)
    assert re.search("Label 'y1', .* is too rare", " ".join(found.notices))


def test_ep_defaults_to_them_and_vi_refuses_them():
    X, Y, _ = lone_effects(40, 6, 2)
    assert not sbmtl.Model(sbmtl.priors.Laplace()).task_specific
    assert sbmtl.SparseMultiTaskRegressor().fit(X, Y).posterior_.model.task_specific
    with pytest.raises(ValueError, match=r"task_specific=True\. fit_ep or fit_gibbs or fit_nuts"):
        sbmtl.fit_vi(sbmtl.Model(sbmtl.priors.Laplace(), task_specific=True), X, Y)
    with pytest.raises(ValueError, match="task_specific=True"):
        sbmtl.SparseMultiTaskRegressor(method="vi", task_specific=True).fit(X, Y)


@pytest.mark.slow
def test_the_program_gives_a_group_every_task_or_one():
    declared = {"rank": 0, "groups": [1, 0, 1, 2], "covariates": [1], "task_specific": True}
    model = sbmtl.Model(sbmtl.priors.Laplace(chi=2.0), **declared)
    draw = Predictive(model, num_samples=400, parallel=True)
    draws = jax.jit(lambda: draw(jax.random.key(0), np.eye(4), n_tasks=3))()
    acts, choice = np.asarray(draws["W"] != 0), np.asarray(draws["one_task"])[:, None, [0, 0, 1]]
    assert acts[..., 1].all()
    assert (acts[..., [0, 2, 3]] == (choice == 0) | (choice == [[1], [2], [3]])).all()
    assert 0.05 < (choice > 0).mean() < 0.3


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:NUTS did not converge")  # a few transitions diverge
def test_nuts_and_the_gibbs_sampler_draw_one_posterior():
    X, Y, _ = lone_effects(60, 6, 3, size=0.5)
    Y += X[:, [4]] / 2 + np.random.default_rng(1).normal(size=(60, 1))
    model = sbmtl.Model(sbmtl.priors.Laplace(), rank=1, task_specific=True)
    nuts = sbmtl.fit_nuts(model, X, Y, chains=2, warmup=200, draws=600)
    comparison = sbmtl.compare(sbmtl.fit_gibbs(model, X, Y, chains=2, draws=2000), nuts)
    assert (comparison.table["mean_difference"] < 0.1).all(), comparison
    assert_allclose(comparison.table["std_ratio"], 1, atol=0.1)


def test_a_marker_of_one_transcript_in_mice(data_folder):
    data = np.load(data_folder / "mice_eqtl.npz")
    with pytest.warns(UserWarning, match="robust standard deviations"):
        fitted = sbmtl.SparseMultiTaskRegressor().fit(data["X"], data["Y"])
    assert fitted.coef_[72, list(data["feature_names"]).index("D4Mit17")] < -0.25
