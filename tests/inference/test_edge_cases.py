"""Inputs that break similar tools. Most share one shape, to share one compilation."""

import inspect
import pickle
import tracemalloc

import arviz as az
import numpy as np
import pandas as pd
import pytest
from helpers import NUTS, fit, small_problem
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

import sbmtl
from sbmtl import priors
from sbmtl.datasets import simulate
from sbmtl.inference.choose_terms.reading import read_source
from sbmtl.inference.data.problem import make_problem

X, Y, W = small_problem()
both = pytest.mark.parametrize("method", ["vi", "ep"])
every = pytest.mark.parametrize("method", ["vi", "ep", NUTS])
both_at_a_new_shape = pytest.mark.parametrize("method", ["vi", "ep"])
every_at_a_new_shape = pytest.mark.parametrize("method", ["vi", "ep", NUTS])


def assert_same_fit(first, second, atol=1e-6):
    for name in ("coef", "coef_std", "intercept", "lfsr", "noise_variance", "relevance"):
        assert_allclose(getattr(first, name), getattr(second, name), atol=atol, err_msg=name)


def assert_finite(posterior):
    for name in ("coef", "coef_std", "lfsr", "intercept", "task_covariance", "relevance"):
        assert np.isfinite(getattr(posterior, name)).all(), name


@both
@pytest.mark.parametrize("dtype", [int, bool, np.uint8, np.float32])
def test_any_type_or_memory_layout_gives_the_float64_fit(method, dtype):
    typed = np.asfortranarray((X > 0) if dtype is bool else (40 * X + 128).astype(dtype))
    targets = Y.copy()
    typed.flags.writeable = targets.flags.writeable = False
    assert_same_fit(fit(method, typed, targets), fit(method, np.array(typed, float, order="C"), Y))


@both
@pytest.mark.parametrize("unit", [1e6, 1e-6])
def test_results_follow_the_units_and_ignore_the_origin(method, unit):
    stretch = np.array([1e3, 1, 1, 1, 1, 1])
    plain, moved = fit(method, X, Y), fit(method, X * stretch + 1e6, Y * unit)
    assert_allclose(moved.coef * stretch / unit, plain.coef, atol=1e-5)
    assert_allclose(moved.coef_std * stretch / unit, plain.coef_std, atol=1e-5)
    predictions = np.array(moved.predict(X * stretch + 1e6, return_std=True)) / unit
    assert_allclose(predictions, plain.predict(X, return_std=True), atol=1e-5)


@every
def test_constant_features_and_targets(method):
    flat_X = np.column_stack([X[:, :4], np.zeros(40), np.full(40, 0.1)])
    posterior = fit(method, flat_X, np.column_stack([Y[:, 0], np.full(40, 7.0), Y[:, 1:]]))
    assert_finite(posterior)
    assert posterior.coef.shape == (4, 6)
    assert not posterior.coef[:, 4:].any()
    assert_array_equal(posterior.support()[[0, 1, 4, 5]], [True, True, False, False])
    assert_array_equal(posterior.predict(X)[:, 1], 7.0)
    assert posterior.to_arviz(X)["posterior_predictive"]["Y"].shape[-1] == 4
    if method != "nuts":
        assert_allclose(posterior.coef[[0, 2, 3]], fit(method, flat_X, Y).coef, atol=1e-9)


@every
def test_only_constant_targets(method):
    posterior = fit(method, X, np.full(40, 3.0))
    assert_finite(posterior)
    assert_array_equal(posterior.predict(X), 3.0)


@both
def test_target_equal_to_a_feature(method):
    posterior = fit(method, X, np.column_stack([X[:, 3], Y[:, 1:]]))
    assert_finite(posterior)
    assert_allclose(posterior.noise_variance[0], 1e-8 * X[:, 3].var(), rtol=0.1)
    assert_allclose(posterior.coef[0], np.eye(6)[3], atol=1e-4)
    assert_allclose(posterior.coef[1:], W[1:], atol=0.3)


@both_at_a_new_shape
def test_pure_noise_selects_nothing(method):
    for seed in range(5):
        truth = simulate(100, 40, 5, 0, seed=seed)
        posterior = fit(method, truth.X, truth.Y)
        assert not posterior.support().any()
        assert truth.signal_error(posterior.predict(truth.X_test)) < 0.1


@both_at_a_new_shape
def test_many_low_rank_tasks_find_all_features(method):
    truth = simulate(150, 5, 30, 5)
    assert fit(method, truth.X, truth.Y).support().all()


@pytest.mark.filterwarnings("ignore:NUTS did not converge")  # separable labels make it diverge
@every_at_a_new_shape
def test_constant_and_separable_labels(method):
    labels = np.column_stack([np.zeros(40), np.ones(40), X[:, 0] > 0, Y[:, :2] > 0])
    posterior = fit(method, X, labels, likelihood="probit")
    with pytest.warns(UserWarning, match="times its training range"):
        probability = posterior.predict(np.vstack([X, 1e3 * X]))
    assert np.all((probability > 0) & (probability < 1))
    assert np.mean((probability[:40, :3] > 0.5) == labels[:, :3]) > 0.97


@pytest.mark.slow
@both_at_a_new_shape
def test_unevenly_missing_targets(method):
    ratios, missing = [], np.array([0, 0.1, 0.3, 0.5, 0.6])
    for seed in reversed(range(8)):
        truth = simulate(100, 40, 5, 4, r_squared=0.8, missing=missing, seed=seed)
        posterior = fit(method, truth.X, truth.Y)
        ratios.append(
            posterior.noise_variance / np.nanvar(truth.Y - truth.X @ truth.coef.T, axis=0)
        )
    assert_allclose(np.mean(ratios, 0), 1, rtol=0.15)
    assert_array_equal(posterior.support(), truth.active)
    if method == "vi":
        plain = fit("vi", truth.X, truth.Y, options={"guide": "joint", "accelerate": False})
        assert np.diff(plain.elbo).min() >= -1e-9


def changed(array, place, value):
    array = array.copy()
    array[place] = value
    return array


@pytest.mark.parametrize("method", ["vi", "ep", "nuts"])
@pytest.mark.parametrize(
    ("features", "targets", "declaration", "cause"),
    [
        (X, changed(Y, np.s_[:, 1], np.nan), {}, "'y1' of Y has no observed"),
        (X, changed(Y, (3, 2), np.inf), {}, "'y2' of Y holds infinity in row 3"),
        (changed(X, (5, 4), -np.inf), Y, {}, "'x4' of X holds infinity in row 5"),
        (sparse.csr_array(changed(X, (5, 4), np.nan)), Y, {}, "'x4' of X holds NaN"),
        (X, Y[:-1], {}, "X has 40 rows, but Y has 39"),
        (X[:, 0], Y, {}, "two-dimensional"),
        (X[:2], Y[:2], {}, "at least 3 distinct rows"),
        (X, Y, {"likelihood": "probit"}, "must be binary, but column 'y0'"),
        (X, Y, {"likelihood": ["probit"]}, "names 1 tasks"),
        (X, Y, {"groups": [0, 1]}, "groups has 2 labels"),
        (X, Y, {"covariates": ["age"]}, "Covariate 'age'"),
        (X, Y, {"prior_weights": [1, 2]}, "2 values, but there are"),
        (X, Y, {"sample_weight": -np.ones(40)}, "sample_weight must be"),
    ],
)
def test_bad_data_names_the_cause(method, features, targets, declaration, cause):
    with pytest.raises(ValueError, match=cause):
        fit(method, features, targets, **declaration)


@both
def test_permutations_permute_the_result(method):
    rng = np.random.default_rng(1)
    rows, columns, tasks = rng.permutation(40), rng.permutation(6), np.array([2, 0, 1])
    plain, mixed = fit(method, X, Y), fit(method, X[rows][:, columns], Y[rows][:, tasks])
    assert_allclose(mixed.coef, plain.coef[tasks][:, columns], atol=1e-5)
    assert_allclose(mixed.coef_std, plain.coef_std[tasks][:, columns], atol=1e-5)


@pytest.mark.slow
@both_at_a_new_shape
def test_wide_fit_has_the_covariance_of_a_dense_solve(method):
    features, targets, _ = small_problem(10, 20)
    features -= features.mean(0)
    tasks = np.eye(3) + 0.5
    gaussian = priors.StudentT(omega=1e4, phi=2e4)  # γ is 1 to within 1%
    fixed = {"noise_variance": 0.3, "task_covariance": tasks, "standardize": False}
    posterior = fit(method, features, targets, prior=gaussian, options={"tol": 1e-6}, **fixed)
    precision = np.kron(np.eye(3), features.T @ features) / 0.3
    covariance = np.linalg.inv(precision + np.kron(np.linalg.inv(tasks), np.eye(20)))
    assert_allclose(posterior.coef_std.ravel(), np.sqrt(np.diag(covariance)), rtol=0.01)
    assert_allclose(
        posterior.coef.ravel(), covariance @ (targets.T @ features).ravel() / 0.3, atol=0.01
    )
    draws = posterior.to_arviz(draws=20_000)["posterior"]["W"].values.reshape(-1, 60)
    assert_allclose(np.cov(draws.T), covariance, atol=0.06)


@pytest.mark.parametrize("likelihood", ["gaussian", "probit"])
def test_memory_is_linear_in_the_rows(likelihood):
    """On NumPy, whose every array is traced."""

    def peak(n_rows):
        features, targets, _ = small_problem(n_rows, noise=2)
        tracemalloc.start()
        fit("ep", features, targets > 0, likelihood=likelihood).predict(features, return_std=True)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(16_000) < 4.2 * peak(4_000)


@both
def test_a_posterior_does_not_grow_with_the_rows(method):
    few, many = (len(pickle.dumps(fit(method, *small_problem(n)[:2]))) for n in (40, 4000))
    assert many < 1.2 * few


@every_at_a_new_shape
def test_one_task_and_one_feature(method):
    vector = fit(method, X[:, :1], 2 * X[:, 0] + X[:, 1] / 4)
    assert vector.predict(X[:, :1]).shape == (40,)
    assert_allclose(vector.coef, [[2]], atol=0.15)
    if method != "nuts":
        assert fit(method, X[:, :1], Y[:, :1]).predict(X[:, :1]).shape == (40, 1)


@pytest.mark.parametrize("method", ["ep", "vi", "gibbs"])
def test_a_covariate_is_fitted_when_every_other_feature_is_constant(method):
    features = np.column_stack([X[:, 0], np.ones(len(X))])
    fitted = sbmtl.SparseMultiTaskRegressor(method=method, covariates=[0]).fit(features, Y)
    assert_allclose(fitted.coef_[:, 0], np.polyfit(X[:, 0], Y, 1)[0], atol=0.06)


@both
def test_one_iteration_warns_and_is_whole(method):
    with pytest.warns(ConvergenceWarning, match="max_iter") as warned:
        posterior = fit(method, X, Y, options={"max_iter": 1})
    assert warned[0].filename == inspect.getfile(fit)  # the caller
    n_starts = 3 if method == "vi" else 1
    assert (posterior.converged, posterior.n_iter) == (False, n_starts)
    assert_finite(posterior)
    assert len(posterior.summary()) == 6


@both
def test_frames_are_matched_by_name(method):
    frame = pd.DataFrame(X, columns=list("abcdef"))
    posterior = fit(method, frame, Y)
    expected = fit(method, X, Y).predict(X, return_std=True)
    assert_allclose(posterior.predict(frame[list("fedcba")], return_std=True), expected, atol=1e-9)
    with pytest.raises(ValueError, match="lacks the column 'c'"):
        posterior.predict(frame.rename(columns={"c": "C"}))


@both
def test_arviz_summarises_independent_draws_quietly(method, caplog):
    posterior = fit(method, X, Y)
    table = az.summary(posterior.to_arviz(), round_to="none")
    assert np.isfinite(table["r_hat"].to_numpy(float)).all()
    weights = table.loc[[f"W[y{p}, x{j}]" for p in range(3) for j in range(2)]]
    assert_allclose(weights["mean"], posterior.coef[:, :2].ravel(), atol=0.01)
    assert_allclose(weights["sd"], posterior.coef_std[:, :2].ravel(), rtol=0.1)
    assert not caplog.records


@pytest.mark.slow
@both_at_a_new_shape
@pytest.mark.parametrize("likelihood", ["gaussian", "probit"])
def test_weights_are_frequencies_and_sparse_input_changes_nothing(method, likelihood):
    targets = Y if likelihood == "gaussian" else Y > 0
    counts = np.random.default_rng(0).integers(0, 3, 40)
    weighted = fit(method, sparse.csr_matrix(X), targets, counts, likelihood=likelihood)
    repeated = fit(method, X.repeat(counts, 0), targets.repeat(counts, 0), likelihood=likelihood)
    assert_same_fit(weighted, repeated, atol=1e-3)


def test_a_huge_outlier_is_reported():
    with pytest.warns(UserWarning, match="'y1' has values over 30 robust standard deviations"):
        fit("ep", X, changed(Y, (0, 1), 1e4))


def test_a_job_too_large_for_memory_is_refused_with_the_estimate():
    huge = sparse.csr_array((400_000, 400_000))
    with pytest.raises(MemoryError, match=r"would need about [\d,.]+ GB"):
        sbmtl.fit_ep(sbmtl.Model(priors.ARD()), huge, np.arange(400_000.0))


def test_rank_follows_the_tasks_that_are_left():
    targets = np.column_stack([Y[:, :2], np.ones(40)])
    problem = make_problem(
        model := sbmtl.Model(priors.ARD(), rank=3), read_source(model, X, targets)
    )
    assert (problem.n_tasks, problem.hierarchy.rank) == (2, 2)
