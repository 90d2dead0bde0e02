"""Copies, near copies, and the fits that they keep from settling."""

import warnings

import numpy as np
import pytest
from genome import genotype_blocks
from helpers import fit, small_problem
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import RidgeCV

import sbmtl
from sbmtl import SparseMultiTaskRegressor
from sbmtl.inference.ep.iteration import Iteration


@pytest.mark.parametrize("n_features", [6, 60], ids=["tall", "wide"])
def test_copies_divide_one_weight_and_its_probability(n_features, tmp_path):
    X, Y, _ = small_problem(40, n_features)
    doubled = np.column_stack([X, 3 - 2 * X[:, 0], X[:, 0].astype(np.float32)])
    fit("ep", doubled, Y).save(tmp_path / "m.nc")
    tied, single = sbmtl.load(tmp_path / "m.nc"), fit("ep", X, Y, prior_weights={"x0": 3.0})
    copies = [0, n_features, n_features + 1]
    assert_allclose(tied.coef[:, copies], np.outer(single.coef[:, 0], [1, -0.5, 1]) / 3, rtol=0.02)
    assert_allclose(tied.lfsr[:, copies], 2 / 3, atol=1e-6)
    assert_allclose(tied.coef_std[:, 0], np.abs(single.coef[:, 0]) * 2**0.5 / 3, rtol=0.03)
    assert not tied.support()[copies].any()
    assert tied.model.groups is None
    assert tied.model.prior_weights is None
    signal = tied.signals().loc[tied.summary().loc["x0", "signal"]]
    assert set(signal["features"]) == {f"x{j}" for j in copies}
    assert "has a duplicate" in " ".join(tied.notices)


def test_groups_that_overlap_stay_apart():
    def error(jitter):
        rng = np.random.default_rng(5)
        distinct, W = rng.normal(size=(500, 81)), np.zeros((81, 3))
        W[8:13] = rng.normal(size=(5, 3))
        X = distinct[:, (4 * np.arange(20)[:, None] + np.arange(5)).ravel()]
        X, signal = X + jitter * rng.normal(size=X.shape), distinct @ W
        groups = np.repeat(np.arange(20), 5)
        found = fit("ep", X[:60], signal[:60] + rng.normal(size=(60, 3)) / 2, groups=groups)
        assert found.model.groups == tuple(groups)
        assert set(groups[found.support()]) == {2}
        return np.mean((found.predict(X[60:]) - signal[60:]) ** 2)

    assert error(0.0) < 2 * error(0.01)


@pytest.mark.parametrize(("n_rows", "n_features"), [(60, 20), (200, 100), (1000, 20)])
@pytest.mark.parametrize("missing", [0.0, 0.1])
def test_the_contrast_of_two_near_copies_is_found(n_rows, n_features, missing):
    rng = np.random.default_rng(42)
    X = rng.normal(size=(n_rows + 500, n_features))
    X[:, 1] = X[:, 0] + 0.1 * X[:, 1]
    Y = 10 * (X[:, [0]] - X[:, [1]]) + 0.5 * rng.normal(size=(len(X), 2))
    seen = np.where(rng.random((n_rows, 2)) < missing, np.nan, Y[:n_rows])
    ours = SparseMultiTaskRegressor().fit(X[:n_rows], seen)
    ridge = RidgeCV(np.logspace(-6, 6, 25)).fit(X[:n_rows], Y[:n_rows])
    errors = [np.mean((model.predict(X[n_rows:]) - Y[n_rows:]) ** 2) for model in (ours, ridge)]
    assert errors[0] < 1.1 * errors[1]


def near_copies(jitter):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(100, 30))
    X[:, 1:4] = X[:, [0]] + jitter * X[:, 1:4]
    signal = X[:, [0]] * [1, -1, 0.7] + X[:, [5]]
    return X, signal + rng.normal(size=signal.shape), signal


def test_nearly_identical_features_keep_the_sparse_prior_and_their_joint_effect():
    X, Y, signal = near_copies(0.01)
    found = fit("ep", X, Y)
    assert found.model.prior.omega > -0.1
    alone = fit("ep", np.delete(X, [1, 2, 3], axis=1), Y)
    assert_allclose(found.coef[:, :4].sum(1), alone.coef[:, 0], atol=0.05)
    assert np.mean((found.predict(X) - signal) ** 2) < 0.06
    assert found.lfsr[:, :4].min() > 0.3


@pytest.mark.slow
def test_true_variants_are_selected_among_linked_ones(data_folder):
    data = np.load(data_folder / "n3finemapping.npz")
    fitted = SparseMultiTaskRegressor().fit(data["X"], data["Y"])  # rare genotypes do not warn
    assert fitted.support_[[652, 794]].all()
    assert fitted.support_.sum() <= 6


@pytest.mark.parametrize("max_iter", [3, 10, 30, 300])
def test_every_iteration_is_counted_and_within_max_iter(max_iter, monkeypatch):
    """These data need more than one start."""
    rng, steps, step = np.random.default_rng(42), [], Iteration.step
    monkeypatch.setattr(Iteration, "step", lambda *given: steps.append(1) or step(*given))
    X = rng.normal(size=(60, 20))
    X[:, 1] = X[:, 0] + 0.1 * X[:, 1]
    Y = 10 * (X[:, [0]] - X[:, [1]]) + 0.5 * rng.normal(size=(60, 2))
    with warnings.catch_warnings(record=True, action="always") as said:
        found = SparseMultiTaskRegressor(max_iter=max_iter).fit(X, Y)
    assert found.n_iter_ == len(steps) <= max_iter
    assert found.converged_ != any(w.category is ConvergenceWarning for w in said)
    assert not found.converged_ or np.abs(found.coef_[:, 0] - 10).max() < 2


def test_a_tighter_tolerance_gives_the_same_fit():
    X, Y = sbmtl.datasets.simulate(100, 500, 5, 10)[:2]
    tight = fit("ep", X, Y, options={"tol": 1e-7, "max_iter": 2000})
    assert_allclose(fit("ep", X, Y).coef, tight.coef, atol=0.02 * np.abs(tight.coef).max())


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_smooth_spectra_are_predicted_nearly_as_well_as_by_ridge():
    """No sparse answer is true here, and EP may warn that it has not converged."""
    errors = []
    for rng in map(np.random.default_rng, range(4)):
        bands = np.exp(-((np.linspace(0, 1, 150) - rng.random((8, 1))) ** 2) / 0.02)
        amounts = rng.normal(size=(360, 8))
        X = amounts * 0.6 ** np.arange(8) @ bands + 1e-3 * rng.normal(size=(360, 150))
        Y = amounts[:, :3] @ rng.normal(size=(3, 3)) + 0.3 * rng.normal(size=(360, 3))
        models = SparseMultiTaskRegressor(), RidgeCV(np.logspace(-6, 6, 25))
        errors.append(
            [np.mean((m.fit(X[:60], Y[:60]).predict(X[60:]) - Y[60:]) ** 2) for m in models]
        )
    assert np.divide(*np.sum(errors, 0)) < 1.25


def test_a_contrast_is_often_found_with_nearly_as_many_features_as_rows():
    errors = []
    for rng in map(np.random.default_rng, range(20, 30)):
        X = rng.normal(size=(560, 50))
        X[:, 1] = X[:, 0] + 0.1 * X[:, 1]
        Y = 10 * (X[:, [0]] - X[:, [1]]) + 0.5 * rng.normal(size=(560, 2))
        predicted = SparseMultiTaskRegressor().fit(X[:60], Y[:60]).predict(X[60:])
        errors.append(np.mean((predicted - Y[60:]) ** 2))
    assert (
        np.sum(np.less(errors, 0.35)) >= 4
    )  # the noise is 0.25, and the missed signal would add 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 4])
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
