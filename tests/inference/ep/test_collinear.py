"""EP copes with features that are duplicates, or nearly so."""

import numpy as np
import pytest
from genome import genotype_blocks
from helpers import fit, small_problem
from numpy.testing import assert_allclose
from sklearn.linear_model import RidgeCV

import sbmtl
from sbmtl import SparseMultiTaskRegressor


@pytest.mark.parametrize("n_features", [6, 60], ids=["tall", "wide"])
def test_duplicates_divide_one_weight_and_its_probability(n_features, tmp_path):
    X, Y, _ = small_problem(40, n_features)
    with_duplicates = np.column_stack([X, 3 - 2 * X[:, 0], X[:, 0].astype(np.float32)])
    duplicates = [0, n_features, n_features + 1]
    fit("ep", with_duplicates, Y).save(tmp_path / "m.nc")
    tied = sbmtl.load(tmp_path / "m.nc")
    single_weight = fit("ep", X, Y, prior_weights={"x0": 3.0}).coef[:, 0]

    assert_allclose(tied.coef[:, duplicates], np.outer(single_weight, [1, -0.5, 1]) / 3, rtol=0.02)
    assert_allclose(tied.lfsr[:, duplicates], 2 / 3, atol=1e-6)
    assert_allclose(tied.coef_std[:, 0], np.abs(single_weight) * 2**0.5 / 3, rtol=0.03)
    assert not tied.support()[duplicates].any()
    assert tied.model.groups is None
    assert tied.model.prior_weights is None
    signal = tied.signals().loc[tied.summary().loc["x0", "signal"]]
    assert set(signal["features"]) == {f"x{j}" for j in duplicates}
    assert "has a duplicate" in " ".join(tied.notices)


def test_groups_that_share_a_column_are_not_merged():
    def held_out_error(jitter):
        """Fit twenty groups of five columns, in which each group's last is the next one's first."""
        rng = np.random.default_rng(5)
        distinct = rng.normal(size=(500, 81))
        W = np.zeros((81, 3))
        W[8:13] = rng.normal(size=(5, 3))
        signal = distinct @ W
        X = distinct[:, (4 * np.arange(20)[:, None] + np.arange(5)).ravel()]
        X = X + jitter * rng.normal(size=X.shape)
        Y = signal[:60] + rng.normal(size=(60, 3)) / 2
        groups = np.repeat(np.arange(20), 5)

        posterior = fit("ep", X[:60], Y, groups=groups)
        assert posterior.model.groups == tuple(groups)
        assert set(groups[posterior.support()]) == {2}
        return np.mean((posterior.predict(X[60:]) - signal[60:]) ** 2)

    assert held_out_error(jitter=0.0) < 2 * held_out_error(jitter=0.01)


def test_nearly_identical_features_keep_the_sparse_prior_and_their_joint_effect():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(100, 30))
    X[:, 1:4] = X[:, [0]] + 0.01 * X[:, 1:4]
    signal = X[:, [0]] * [1, -1, 0.7] + X[:, [5]]
    Y = signal + rng.normal(size=signal.shape)

    posterior = fit("ep", X, Y)
    without_copies = fit("ep", np.delete(X, [1, 2, 3], axis=1), Y)
    assert posterior.model.prior.omega > -0.1
    assert_allclose(posterior.coef[:, :4].sum(1), without_copies.coef[:, 0], atol=0.05)
    assert np.mean((posterior.predict(X) - signal) ** 2) < 0.06
    assert posterior.lfsr[:, :4].min() > 0.3


@pytest.mark.slow
def test_true_variants_are_selected_among_linked_ones(data_folder):
    data = np.load(data_folder / "n3finemapping.npz")
    # Any warning would fail the test, so this also shows that rare genotypes give none.
    regressor = SparseMultiTaskRegressor().fit(data["X"], data["Y"])
    assert regressor.support_[[652, 794]].all()
    assert regressor.support_.sum() <= 6


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_smooth_spectra_are_predicted_nearly_as_well_as_by_ridge():
    """No sparse answer is true here, and EP may warn that it has not converged."""

    def held_out_error(model, X, Y):
        return np.mean((model.fit(X[:60], Y[:60]).predict(X[60:]) - Y[60:]) ** 2)

    error = 0
    ridge_error = 0
    for seed in range(4):
        rng = np.random.default_rng(seed)
        bands = np.exp(-((np.linspace(0, 1, 150) - rng.random((8, 1))) ** 2) / 0.02)
        amounts = rng.normal(size=(360, 8))
        X = (amounts * 0.6 ** np.arange(8)) @ bands + 1e-3 * rng.normal(size=(360, 150))
        Y = amounts[:, :3] @ rng.normal(size=(3, 3)) + 0.3 * rng.normal(size=(360, 3))
        error += held_out_error(SparseMultiTaskRegressor(), X, Y)
        ridge_error += held_out_error(RidgeCV(np.logspace(-6, 6, 25)), X, Y)
    assert error / ridge_error < 1.25


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, pytest.param(4, marks=pytest.mark.full)])
def test_most_of_the_signal_of_a_few_causes_is_found_among_linked_genotypes(seed):
    rng = np.random.default_rng(seed)
    X = np.hstack(list(genotype_blocks(rng, 700, 5000))).astype(float)
    causes = X[:, rng.choice(5000, 3, replace=False)]
    causes = (causes - causes.mean(0)) / causes.std(0)
    signal = causes @ rng.normal(size=(3, 4)) @ np.linalg.cholesky(0.5 + 0.5 * np.eye(4)).T
    signal *= 0.3**0.5 / signal.std(0)
    Y = signal[:200] + 0.7**0.5 * rng.normal(size=(200, 4))
    predicted = SparseMultiTaskRegressor().fit(X[:200], Y).predict(X[200:])
    assert np.mean((predicted - signal[200:]) ** 2) < 0.2 * signal.var()


@pytest.mark.slow
def test_counts_with_task_specific_effects_on_linked_features_get_true_sets():
    rng = np.random.default_rng(0)
    X = np.repeat(rng.normal(size=(250, 15)), 8, axis=1) + 0.2 * rng.normal(size=(250, 120))
    W = np.zeros((120, 6))
    W[np.arange(6) * 16, np.arange(6)] = 0.6
    Y = rng.poisson(np.exp(0.5 + X @ W + rng.normal(size=(250, 6))))
    posterior = sbmtl.SparseMultiTaskRegressor(likelihood="negative_binomial").fit(X, Y).posterior_
    causes = {f"x{feature}" for feature in np.flatnonzero(W.any(1))}
    holds_cause = [bool(causes & set(features)) for features in posterior.signals().features]
    assert sum(holds_cause) >= 5
    assert len(holds_cause) <= 7
    assert np.abs(posterior.coef).max() < 1
