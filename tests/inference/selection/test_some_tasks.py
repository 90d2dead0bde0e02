"""A default fit finds effects on some of the tasks, and its summaries tell one story."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from sbmtl import SparseMultiTaskClassifier, SparseMultiTaskRegressor


def default_fit(X, Y):
    return SparseMultiTaskRegressor().fit(X, Y).posterior_


def relative_error(weights, true_weights):
    """Give the squared error as a proportion of that of estimating every weight as zero."""
    return np.sum((weights - true_weights) ** 2) / np.sum(true_weights**2)


def effects_on_pairs(rng, n_tasks, n_features, size):
    """Give weights in which each of the first eight features acts on two random tasks."""
    W = np.zeros((n_tasks, n_features))
    for feature in range(8):
        W[rng.choice(n_tasks, 2, replace=False), feature] = size * rng.choice([-1, 1], 2)
    return W


@pytest.fixture(scope="module", params=[0, 1], ids=["independent noise", "shared noise"])
def pairs(request):
    """Give a fit to effects on two of forty tasks each, and the true weights."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 60))
    W = effects_on_pairs(rng, n_tasks=40, n_features=60, size=0.55)
    noise = rng.normal(size=(150, 40)) + request.param * rng.normal(size=(150, 1))
    return default_fit(X, X @ W.T + noise), W


def test_effects_on_two_of_many_tasks_are_estimated_well(pairs):
    posterior, W = pairs
    assert relative_error(posterior.coef, W) < 0.1


def test_the_sets_name_the_tasks_on_which_the_effects_act(pairs):
    posterior, W = pairs
    found = {tuple(signal.features): signal.tasks for signal in posterior.signals().itertuples()}
    true = {(f"x{j}",): [f"y{p}" for p in np.flatnonzero(W[:, j])] for j in range(8)}
    assert found == true


def test_the_sets_and_the_summary_name_the_same_tasks_when_some_are_borderline():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 30))
    W = np.zeros((16, 30))
    for feature in range(6):
        W[rng.choice(16, 6, replace=False), feature] = [0.7, -0.3, 0.25, -0.2, 0.2, 0.15]
    posterior = default_fit(X, X @ W.T + rng.normal(size=(150, 16)))
    assert ((posterior.lfsr > 0.02) & (posterior.lfsr < 0.15)).sum() >= 3

    signals = posterior.signals()
    weights = posterior.summary("weight").reset_index()
    clear = weights[weights["lfsr"] < 0.05]
    assert len(signals) == 6
    for signal in signals.itertuples():
        (feature,) = signal.features
        assert set(signal.tasks) == set(clear.loc[clear["feature"] == feature, "task"])
        assert len(signal.tasks) == posterior.summary().loc[feature, "n_tasks"]


@pytest.mark.slow
def test_labels_just_below_and_just_above_one_in_ten_do_equally_well():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 30))
    W = effects_on_pairs(rng, n_tasks=16, n_features=30, size=0.7)
    latent = X @ W.T + rng.normal(size=(500, 16))
    rarer, commoner = (
        relative_error(SparseMultiTaskClassifier().fit(X, latent > threshold).coef_, W)
        for threshold in np.quantile(latent, [0.91, 0.89], axis=0)
    )
    assert max(rarer, commoner) < 0.1
    assert rarer == pytest.approx(commoner, abs=0.03)


@pytest.mark.parametrize("seed", range(3))
def test_the_mean_weights_of_near_copies_follow_their_pip(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(200, 25))
    X[:, :4] = X[:, [24]] + 0.04 * X[:, :4]
    X = X[:, :24]
    posterior = default_fit(X, np.outer(X[:, 0], [0.6, -0.5, 0.7]) + rng.normal(size=(200, 3)))
    pip = posterior.pip[:4]
    assert pip.max() < 0.9
    shares = posterior.coef[:, :4] / posterior.coef[:, :4].sum(1, keepdims=True)
    assert_allclose(shares, np.tile(pip / pip.sum(), (3, 1)), atol=0.1)
    weights = posterior.summary("weight")
    assert weights["coef"].between(weights["lower"], weights["upper"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("first_marker", range(500, 10_000, 1800))
def test_a_strong_locus_among_tightly_linked_markers_has_a_set(data_folder, first_marker):
    """The locus explains a fifth of the variance, so the background must not take it."""
    window = np.load(data_folder / "mice_hs.npz")["X"][:1000, first_marker : first_marker + 120]
    locus = 50 + window[:, 50:70].std(0).argmax()
    rng = np.random.default_rng(first_marker)
    Y = np.outer(stats.zscore(window[:, locus]), [0.5, -0.5, 0]) + rng.normal(size=(1000, 3))
    signals = default_fit(window, Y).signals()
    assert len(signals) == 1
    # A near copy of the locus can fit better by chance.
    members = [int(name.removeprefix("x")) for name in signals["features"].iloc[0]]
    assert np.abs(np.corrcoef(window[:, [locus, *members]].T)[0, 1:]).max() > 0.99
    assert signals["tasks"].iloc[0] == ["y0", "y1"]


def test_missing_targets_leave_the_explained_variance_much_as_it_was():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 80))
    W = rng.normal(0, 0.07, (6, 80))
    W[:, :2] = 0.4 * rng.choice([-1, 1], (6, 2))
    Y = X @ W.T + rng.normal(size=(300, 6))
    complete = default_fit(X, Y).explained_variance()
    incomplete = default_fit(X, np.where(rng.random(Y.shape) < 0.3, np.nan, Y)).explained_variance()
    assert complete["noise"].mean() == pytest.approx((1 / Y.var(0)).mean(), abs=0.05)
    assert incomplete["noise"].mean() == pytest.approx(complete["noise"].mean(), abs=0.04)
    # How the rest is divided also depends on which features are selected.
    assert_allclose(incomplete.mean(), complete.mean(), atol=0.06)
