"""Tests of inputs that break similar tools. Most have one shape, so that they compile only once."""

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

# There are 40 rows, 6 features and 3 tasks. Only the first two features have an effect.
X, Y, W = small_problem()

for_vi_and_ep = pytest.mark.parametrize("method", ["vi", "ep"])
for_vi_ep_and_nuts = pytest.mark.parametrize("method", ["vi", "ep", NUTS])


def assert_same_fit(first, second, atol=1e-6):
    for name in ("coef", "coef_std", "intercept", "lfsr", "noise_variance", "relevance"):
        assert_allclose(getattr(first, name), getattr(second, name), atol=atol, err_msg=name)


def assert_finite(posterior):
    for name in ("coef", "coef_std", "lfsr", "intercept", "task_covariance", "relevance"):
        assert np.isfinite(getattr(posterior, name)).all(), name


def with_value(array, index, value):
    """Copy an array, and change the entries at one index."""
    array = array.copy()
    array[index] = value
    return array


@for_vi_and_ep
@pytest.mark.parametrize("dtype", [int, bool, np.uint8, np.float32])
def test_any_type_or_memory_layout_gives_the_float64_fit(method, dtype):
    values = (X > 0) if dtype is bool else (40 * X + 128).astype(dtype)
    features = np.asfortranarray(values)
    targets = Y.copy()
    features.flags.writeable = False
    targets.flags.writeable = False
    plain_features = np.array(features, float, order="C")
    assert_same_fit(fit(method, features, targets), fit(method, plain_features, Y))


@for_vi_and_ep
@pytest.mark.parametrize("target_scale", [1e6, 1e-6])
def test_results_follow_the_units_and_ignore_the_origin(method, target_scale):
    feature_scales = np.array([1e3, 1, 1, 1, 1, 1])
    moved_X = X * feature_scales + 1e6
    plain = fit(method, X, Y)
    moved = fit(method, moved_X, Y * target_scale)
    assert_allclose(moved.coef * feature_scales / target_scale, plain.coef, atol=1e-5)
    assert_allclose(moved.coef_std * feature_scales / target_scale, plain.coef_std, atol=1e-5)
    predictions = np.array(moved.predict(moved_X, return_std=True)) / target_scale
    assert_allclose(predictions, plain.predict(X, return_std=True), atol=1e-5)


@for_vi_ep_and_nuts
def test_constant_features_and_targets_take_no_part_in_the_fit(method):
    features = np.column_stack([X[:, :4], np.zeros(40), np.full(40, 0.1)])
    targets = np.column_stack([Y[:, 0], np.full(40, 7.0), Y[:, 1:]])
    posterior = fit(method, features, targets)
    assert_finite(posterior)
    assert posterior.coef.shape == (4, 6)
    assert not posterior.coef[:, 4:].any()
    assert_array_equal(posterior.support()[[0, 1, 4, 5]], [True, True, False, False])
    assert_array_equal(posterior.predict(X)[:, 1], 7.0)
    assert posterior.to_arviz(X)["posterior_predictive"]["Y"].shape[-1] == 4
    if method != "nuts":
        without_constant_target = fit(method, features, Y)
        assert_allclose(posterior.coef[[0, 2, 3]], without_constant_target.coef, atol=1e-9)


@for_vi_ep_and_nuts
def test_a_lone_constant_target_is_predicted_exactly(method):
    posterior = fit(method, X, np.full(40, 3.0))
    assert_finite(posterior)
    assert_array_equal(posterior.predict(X), 3.0)


@for_vi_and_ep
def test_a_target_equal_to_a_feature_gets_the_noise_floor_and_spoils_no_other(method):
    posterior = fit(method, X, np.column_stack([X[:, 3], Y[:, 1:]]))
    assert_finite(posterior)
    assert_allclose(posterior.noise_variance[0], 1e-8 * X[:, 3].var(), rtol=0.1)
    assert_allclose(posterior.coef[0], np.eye(6)[3], atol=1e-4)
    assert_allclose(posterior.coef[1:], W[1:], atol=0.3)


@for_vi_and_ep
def test_pure_noise_selects_nothing(method):
    for seed in range(5):
        data = simulate(100, 40, 5, 0, seed=seed)
        posterior = fit(method, data.X, data.Y)
        assert not posterior.support().any()
        assert data.signal_error(posterior.predict(data.X_test)) < 0.1


@for_vi_and_ep
def test_many_low_rank_tasks_find_all_features(method):
    data = simulate(150, 5, 30, 5)
    assert fit(method, data.X, data.Y).support().all()


@pytest.mark.filterwarnings("ignore:NUTS did not converge")  # separable labels make it diverge
@for_vi_ep_and_nuts
def test_constant_and_separable_labels_are_predicted_well_but_never_with_certainty(method):
    labels = np.column_stack([np.zeros(40), np.ones(40), X[:, 0] > 0, Y[:, :2] > 0])
    posterior = fit(method, X, labels, likelihood="probit")
    with pytest.warns(UserWarning, match="times its training range"):
        probabilities = posterior.predict(np.vstack([X, 1e3 * X]))
    assert np.all((probabilities > 0) & (probabilities < 1))
    assert np.mean((probabilities[:40, :3] > 0.5) == labels[:, :3]) > 0.97


@pytest.mark.full
@for_vi_and_ep
def test_unevenly_missing_targets_bias_no_tasks_noise(method):
    missing_proportions = np.array([0, 0.1, 0.3, 0.5, 0.6])
    noise_ratios = []
    for seed in reversed(range(8)):
        data = simulate(100, 40, 5, 4, r_squared=0.8, missing=missing_proportions, seed=seed)
        posterior = fit(method, data.X, data.Y)
        simulated_noise_variance = np.nanvar(data.Y - data.X @ data.coef.T, axis=0)
        noise_ratios.append(posterior.noise_variance / simulated_noise_variance)
    assert_allclose(np.mean(noise_ratios, 0), 1, rtol=0.15)

    # The last of those simulations is checked further.
    assert_array_equal(posterior.support(), data.active)
    if method == "vi":
        unaccelerated = fit("vi", data.X, data.Y, options={"guide": "joint", "accelerate": False})
        assert np.diff(unaccelerated.elbo).min() >= -1e-9


@pytest.mark.parametrize("method", ["vi", "ep", "nuts"])
@pytest.mark.parametrize(
    ("features", "targets", "declaration", "cause"),
    [
        (X, with_value(Y, np.s_[:, 1], np.nan), {}, "'y1' of Y has no observed"),
        (X, with_value(Y, (3, 2), np.inf), {}, "'y2' of Y holds infinity in row 3"),
        (with_value(X, (5, 4), -np.inf), Y, {}, "'x4' of X holds infinity in row 5"),
        (sparse.csr_array(with_value(X, (5, 4), np.nan)), Y, {}, "'x4' of X holds NaN"),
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
def test_bad_data_are_refused_with_the_cause(method, features, targets, declaration, cause):
    with pytest.raises(ValueError, match=cause):
        fit(method, features, targets, **declaration)


@for_vi_and_ep
def test_permuting_the_data_permutes_the_result(method):
    rng = np.random.default_rng(1)
    rows = rng.permutation(40)
    columns = rng.permutation(6)
    tasks = np.array([2, 0, 1])
    plain = fit(method, X, Y)
    permuted = fit(method, X[rows][:, columns], Y[rows][:, tasks])
    assert_allclose(permuted.coef, plain.coef[tasks][:, columns], atol=1e-5)
    assert_allclose(permuted.coef_std, plain.coef_std[tasks][:, columns], atol=1e-5)


@pytest.mark.slow
@for_vi_and_ep
def test_with_more_features_than_rows_a_normal_prior_gives_the_exact_posterior(method):
    features, targets, _ = small_problem(n_rows=10, n_features=20)
    features -= features.mean(0)
    noise_variance = 0.3
    task_covariance = np.eye(3) + 0.5
    posterior = fit(
        method,
        features,
        targets,
        options={"tol": 1e-6},
        prior=priors.StudentT(omega=1e4, phi=2e4),  # γ is 1 to within 1%
        noise_variance=noise_variance,
        task_covariance=task_covariance,
        standardize=False,
    )

    information = np.kron(np.eye(3), features.T @ features) / noise_variance
    prior_precision = np.kron(np.linalg.inv(task_covariance), np.eye(20))
    covariance = np.linalg.inv(information + prior_precision)
    mean = covariance @ (targets.T @ features).ravel() / noise_variance
    assert_allclose(posterior.coef_std.ravel(), np.sqrt(np.diag(covariance)), rtol=0.01)
    assert_allclose(posterior.coef.ravel(), mean, atol=0.01)
    draws = posterior.to_arviz(draws=20_000)["posterior"]["W"].values.reshape(-1, 60)
    assert_allclose(np.cov(draws.T), covariance, atol=0.06)


@pytest.mark.parametrize("likelihood", ["gaussian", "probit"])
def test_memory_is_linear_in_the_rows(likelihood):
    def peak_memory(n_rows):
        """Measure a fit and a prediction. They run on NumPy, whose every array is traced."""
        features, targets, _ = small_problem(n_rows, noise=2)
        tracemalloc.start()
        posterior = fit("ep", features, targets > 0, likelihood=likelihood)
        posterior.predict(features, return_std=True)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    assert peak_memory(16_000) < 4.2 * peak_memory(4_000)


@for_vi_and_ep
def test_a_posterior_does_not_grow_with_the_rows(method):
    def pickled_size(n_rows):
        features, targets, _ = small_problem(n_rows)
        return len(pickle.dumps(fit(method, features, targets)))

    assert pickled_size(4000) < 1.2 * pickled_size(40)


@for_vi_ep_and_nuts
def test_with_one_task_and_one_feature_predictions_have_the_shape_of_the_target(method):
    feature = X[:, :1]
    fitted_to_vector = fit(method, feature, 2 * X[:, 0] + X[:, 1] / 4)
    assert fitted_to_vector.predict(feature).shape == (40,)
    assert_allclose(fitted_to_vector.coef, [[2]], atol=0.15)
    if method != "nuts":
        fitted_to_column = fit(method, feature, Y[:, :1])
        assert fitted_to_column.predict(feature).shape == (40, 1)


@pytest.mark.parametrize("method", ["ep", "vi", "gibbs"])
def test_a_covariate_is_fitted_when_every_other_feature_is_constant(method):
    features = np.column_stack([X[:, 0], np.ones(len(X))])
    estimator = sbmtl.SparseMultiTaskRegressor(method=method, covariates=[0]).fit(features, Y)
    least_squares_slopes, _ = np.polyfit(X[:, 0], Y, deg=1)
    assert_allclose(estimator.coef_[:, 0], least_squares_slopes, atol=0.06)


@for_vi_and_ep
def test_a_fit_of_one_iteration_warns_but_is_complete(method):
    with pytest.warns(ConvergenceWarning, match="max_iter") as caught:
        posterior = fit(method, X, Y, options={"max_iter": 1})
    assert caught[0].filename == inspect.getfile(fit)  # the warning points at the caller
    n_runs = 3 if method == "vi" else 1
    assert not posterior.converged
    assert posterior.n_iter == n_runs
    assert_finite(posterior)
    assert len(posterior.summary()) == 6


@for_vi_and_ep
def test_the_columns_of_frames_are_matched_by_name(method):
    frame = pd.DataFrame(X, columns=list("abcdef"))
    posterior = fit(method, frame, Y)
    expected = fit(method, X, Y).predict(X, return_std=True)
    reordered_frame = frame[list("fedcba")]
    assert_allclose(posterior.predict(reordered_frame, return_std=True), expected, atol=1e-9)
    with pytest.raises(ValueError, match="lacks the column 'c'"):
        posterior.predict(frame.rename(columns={"c": "C"}))


@for_vi_and_ep
def test_arviz_summarises_independent_draws_quietly(method, caplog):
    posterior = fit(method, X, Y)
    summary = az.summary(posterior.to_arviz(), round_to="none")
    assert np.isfinite(summary["r_hat"].to_numpy(float)).all()
    names = [f"W[y{task}, x{feature}]" for task in range(3) for feature in range(2)]
    assert_allclose(summary.loc[names, "mean"], posterior.coef[:, :2].ravel(), atol=0.01)
    assert_allclose(summary.loc[names, "sd"], posterior.coef_std[:, :2].ravel(), rtol=0.1)
    assert not caplog.records


@pytest.mark.slow
@for_vi_and_ep
@pytest.mark.parametrize("likelihood", ["gaussian", "probit"])
def test_weights_are_frequencies_and_sparse_input_changes_nothing(method, likelihood):
    targets = Y if likelihood == "gaussian" else Y > 0
    counts = np.random.default_rng(0).integers(0, 3, 40)
    weighted = fit(method, sparse.csr_matrix(X), targets, counts, likelihood=likelihood)
    repeated = fit(method, X.repeat(counts, 0), targets.repeat(counts, 0), likelihood=likelihood)
    assert_same_fit(weighted, repeated, atol=1e-3)


def test_a_huge_outlier_is_reported():
    with pytest.warns(UserWarning, match="'y1' has values over 30 robust standard deviations"):
        fit("ep", X, with_value(Y, (0, 1), 1e4))


def test_a_job_too_large_for_memory_is_refused_with_the_estimate():
    huge_matrix = sparse.csr_array((400_000, 400_000))
    with pytest.raises(MemoryError, match=r"would need about [\d,.]+ GB"):
        sbmtl.fit_ep(sbmtl.Model(priors.ARD()), huge_matrix, np.arange(400_000.0))


def test_the_rank_is_at_most_the_number_of_tasks_that_are_not_constant():
    targets = np.column_stack([Y[:, :2], np.ones(40)])
    model = sbmtl.Model(priors.ARD(), rank=3)
    problem = make_problem(model, read_source(model, X, targets))
    assert problem.n_tasks == 2
    assert problem.hierarchy.rank == 2
