"""These test targets that are missing: under correlated noise, in large numbers, and by design."""

import numpy as np
import pytest
from helpers import fit, small_problem
from numpy.testing import assert_allclose
from numpyro import handlers
from scipy import linalg, stats

import sbmtl
from sbmtl import SparseMultiTaskRegressor, priors
from sbmtl.datasets import simulate
from sbmtl.inference.ep import corrections
from sbmtl.inference.numerics.linalg import solve_observed
from sbmtl.models._arrays import correlation_of

NOISE_COVARIANCE = np.array([[1.0, 0.7, -0.4], [0.7, 2.0, 0.3], [-0.4, 0.3, 0.9]])

# This is the prior variance of an intercept or a covariate's weight, on the standardised scale.
UNSHRUNK_VARIANCE = 25


def observed_precision(covariance, targets):
    """Invert the block of a covariance that a row observes, and pad the inverse with zeros."""
    is_observed = ~np.isnan(targets)
    block = np.ix_(is_observed, is_observed)
    precision = np.zeros_like(covariance)
    precision[block] = np.linalg.inv(covariance[block])
    return precision


def with_missing(Y, proportion=0.3):
    return np.where(np.random.default_rng(0).random(Y.shape) < proportion, np.nan, Y)


def default_posterior(X, Y):
    return SparseMultiTaskRegressor().fit(X, Y).posterior_


# --- Correlated noise ---


@pytest.mark.parametrize("is_diagonal", [False, True])
def test_each_row_is_solved_with_the_block_that_it_observes(is_diagonal):
    rng = np.random.default_rng(0)
    covariance = np.diag(np.arange(1.0, 7)) if is_diagonal else np.cov(rng.normal(size=(6, 12)))
    residuals = rng.normal(size=(200, 6))
    sample_weights = rng.random(200)
    missing_proportions = np.linspace(0, 1, 200)[:, None]  # from a full row to an empty row
    residuals[rng.random(residuals.shape) < missing_proportions] = np.nan

    scores, information = solve_observed(covariance, residuals, sample_weights)
    precisions = np.array([observed_precision(covariance, row) for row in residuals])
    expected_scores = np.einsum("npq,nq->np", precisions, np.nan_to_num(residuals))
    assert_allclose(scores, expected_scores, atol=1e-10)
    assert_allclose(information, np.tensordot(sample_weights, precisions, 1), atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(40, 6), (12, 20)], ids=["tall", "wide"])
def test_means_under_a_gaussian_prior_are_those_of_the_dense_posterior(shape):
    X, Y, _ = small_problem(*shape)
    X = X - X.mean(0)
    Y = with_missing(Y)
    posterior = fit(
        "ep",
        X,
        Y,
        options={"tol": 1e-7, "max_iter": 2000},
        prior=priors.StudentT(omega=1e4, phi=2e4),  # which is nearly a standard normal
        noise="correlated",
        noise_variance=NOISE_COVARIANCE,
        task_covariance=np.eye(3),
        standardize=False,
    )

    # The unknowns are each task's weights followed by its intercept.
    design = np.column_stack([X, np.ones(len(X))])
    prior_precisions = np.append(np.ones(X.shape[1]), 1 / UNSHRUNK_VARIANCE)
    precision = np.diag(np.tile(prior_precisions, 3))
    precision_times_mean = np.zeros(len(precision))
    for x, y in zip(design, Y, strict=True):
        noise_precision = observed_precision(NOISE_COVARIANCE, y)
        precision += np.kron(noise_precision, np.outer(x, x))
        precision_times_mean += np.kron(noise_precision @ np.nan_to_num(y), x)
    exact_mean = np.linalg.solve(precision, precision_times_mean).reshape(3, -1)
    assert_allclose(posterior.coef, exact_mean[:, :-1], atol=0.01)


@pytest.mark.parametrize("missing_proportion", [0.3, 0.6])
def test_the_noise_is_recovered_beside_a_label(missing_proportion):
    X, Y, _ = small_problem(3000, n_tasks=4, noise=0.0)
    true_covariance = linalg.block_diag(1.0, NOISE_COVARIANCE)
    Y += np.random.default_rng(0).multivariate_normal(np.zeros(4), true_covariance, len(Y))
    Y[:, 0] = Y[:, 0] > 0
    Y = with_missing(Y, missing_proportion)
    likelihoods = ["probit", "gaussian", "gaussian", "gaussian"]
    posterior = fit("ep", X, Y, likelihood=likelihoods, noise="auto")
    assert_allclose(posterior.noise_covariance, true_covariance, atol=0.15)


def test_vi_and_ep_agree_under_a_fixed_noise_that_a_label_shares():
    X, Y, _ = small_problem(200)
    Y[:, 0] = Y[:, 0] + np.random.default_rng(0).normal(size=200) > 0
    declaration = {
        "likelihood": ["probit", "gaussian", "gaussian"],
        "noise": "correlated",
        "noise_variance": NOISE_COVARIANCE,
    }
    vi = fit("vi", X, with_missing(Y), options={"guide": "groups", "tol": 1e-5}, **declaration)
    ep = fit("ep", X, with_missing(Y), **declaration)
    assert_allclose(vi.noise_covariance, ep.noise_covariance)
    assert np.abs(vi.coef - ep.coef).max() < 0.5 * ep.coef_std.max()


@pytest.mark.parametrize("shape", [(200, 20), (80, 200)], ids=["tall", "wide"])
@pytest.mark.parametrize("correlation", [0.0, 0.6])
def test_one_missing_value_changes_little(shape, correlation):
    data = simulate(*shape, 5, 5, r_squared=0.7, noise_correlation=correlation)
    incomplete_Y = data.Y.copy()
    incomplete_Y[3, 1] = np.nan
    complete = default_posterior(data.X, data.Y)
    incomplete = default_posterior(data.X, incomplete_Y)
    assert_allclose(incomplete.noise_covariance, complete.noise_covariance, atol=0.08)
    assert_allclose(incomplete.coef, complete.coef, atol=0.08)
    _, complete_std = complete.predict(data.X_test, return_std=True)
    _, incomplete_std = incomplete.predict(data.X_test, return_std=True)
    assert_allclose(incomplete_std, complete_std, rtol=0.06)


def test_strongly_correlated_noise_is_found_with_no_signal():
    for seed in range(8):
        data = simulate(60, 200, 4, 5, r_squared=1e-6, noise_correlation=0.8, seed=seed)
        covariance = default_posterior(data.X, data.Y).noise_covariance
        assert covariance[np.triu_indices(4, 1)].mean() > 0.6 * np.diag(covariance).mean()


def test_a_dense_shared_signal_is_not_taken_for_noise():
    data = simulate(100, 200, 10, 200, r_squared=0.8, seed=11)

    def error_with(noise):
        regressor = SparseMultiTaskRegressor(noise=noise).fit(data.X, data.Y)
        return data.signal_error(regressor.predict(data.X_test))

    assert error_with("auto") < 1.05 * error_with("per_task")


def test_a_few_shared_rows_do_not_make_the_noise_correlated():
    """Thirty tasks have independent noise. Some pairs of them share fewer than ten rows."""
    for seed in range(4):
        data = simulate(120, 20, 30, 3, missing=np.linspace(0, 0.8, 30), seed=seed)
        correlations = correlation_of(default_posterior(data.X, data.Y).noise_covariance)
        assert np.abs(np.triu(correlations, 1)).max() < 0.25


def test_tasks_that_share_no_row_have_independent_noise():
    X, Y, _ = small_problem(60)
    observed_task = np.arange(60) % 3
    Y[observed_task[:, None] != np.arange(3)] = np.nan
    assert default_posterior(X, Y).model.noise == "per_task"


@pytest.mark.usefixtures("float64")
def test_the_programs_density_is_that_of_the_observed_targets():
    X, Y, _ = small_problem(30, n_tasks=4)
    Y[:, 1] = Y[:, 1] > 0
    Y = with_missing(Y, 0.4)
    gaussian_tasks = [0, 2, 3]
    noise_covariance = np.eye(4)
    noise_covariance[np.ix_(gaussian_tasks, gaussian_tasks)] = NOISE_COVARIANCE
    model = sbmtl.Model(
        priors.Laplace(chi=2.0),
        likelihood=["gaussian", "probit", "gaussian", "gaussian"],
        noise="correlated",
        noise_variance=noise_covariance,
    )
    trace = handlers.trace(handlers.seed(model, 0)).get_trace(X, Y)

    f = np.asarray(X @ trace["W"]["value"].T + trace["mu"]["value"])
    label_signs = 2 * Y[:, 1] - 1
    expected = np.nan_to_num(stats.norm.logcdf(label_signs * f[:, 1]))
    for row, residuals in enumerate((Y - f)[:, gaussian_tasks]):
        is_observed = ~np.isnan(residuals)
        if is_observed.any():
            covariance = NOISE_COVARIANCE[np.ix_(is_observed, is_observed)]
            expected[row] += stats.multivariate_normal(cov=covariance).logpdf(
                residuals[is_observed]
            )
    assert_allclose(trace["Y"]["fn"].log_prob(trace["Y"]["value"]), expected, atol=1e-8)

    simulated = handlers.seed(model, 0)(np.zeros((5000, 6)), n_tasks=4)
    assert_allclose(np.cov(simulated[:, gaussian_tasks].T), NOISE_COVARIANCE, atol=0.1)
    assert set(np.unique(simulated[:, 1])) <= {0, 1}


@pytest.mark.full
@pytest.mark.usefixtures("long_chains")
def test_ep_agrees_with_nuts_under_correlated_noise_with_missing_targets():
    data = simulate(120, 6, 3, 3, noise_correlation=0.8, missing=0.3)
    declaration = {"prior": priors.Laplace(chi=10.0), "rank": 0, "tau": 1.0, "noise": "correlated"}
    ep = fit("ep", data.X, data.Y, **declaration)
    nuts = fit("nuts", data.X, data.Y, options={"draws": 600}, **declaration)
    assert np.abs((ep.coef - nuts.coef) / nuts.coef_std).mean() < 0.1
    assert_allclose(ep.coef_std, nuts.coef_std, rtol=0.2)
    assert_allclose(ep.noise_covariance, nuts.noise_covariance, atol=0.12)


# --- Targets that are missing for certain values of the features ---


def rarely_measured_clinic(n_measured, n_features=5):
    """Simulate 200 rows, of which the last 50 are from a clinic that has the effect 3.

    Feature 0 marks that clinic. The first task is observed in only ``n_measured`` of its rows.
    """
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, n_features))
    X[:, 0] = np.arange(200) >= 150
    Y = 3 * X[:, [0]] + X[:, [1]] + 0.5 * rng.normal(size=(200, 3))
    Y[150 + n_measured :, 0] = np.nan
    return X, Y


@pytest.mark.parametrize(("n_measured", "covariates"), [(3, None), (3, [0]), (0, [0])])
@pytest.mark.parametrize("n_features", [5, 250], ids=["tall", "wide"])
def test_uncertainty_is_that_of_the_rows_that_a_task_has(n_measured, covariates, n_features):
    X, Y = rarely_measured_clinic(n_measured, n_features)
    regressor = SparseMultiTaskRegressor(covariates=covariates).fit(X, Y)

    # The reference is a regression of the first task on the two active features, hardly shrunk.
    design = np.column_stack([X[:, :2] - X[:, :2].mean(0), np.ones(200)])
    observed_design = design[~np.isnan(Y[:, 0])]
    noise_variance = regressor.posterior_.noise_variance[0]
    prior_precisions = np.append(X[:, :2].var(0), 1) / (UNSHRUNK_VARIANCE * np.nanvar(Y[:, 0]))
    information = observed_design.T @ observed_design / noise_variance
    covariance = np.linalg.inv(information + np.diag(prior_precisions))
    weight_stds = np.sqrt(np.diag(covariance))[:2]
    fit_variances = np.einsum("na,ab,nb->n", design, covariance, design)

    assert_allclose(regressor.coef_std_[0, :2], weight_stds, rtol=0.2)
    _, predictive_stds = regressor.predict(X, return_std=True)
    assert_allclose(predictive_stds[:, 0], np.sqrt(fit_variances + noise_variance), rtol=0.2)
    draws = regressor.posterior_.to_arviz(draws=1000)["posterior"]["W"]
    assert_allclose(draws.std(["chain", "draw"])[0, :2], weight_stds, rtol=0.2)


def test_a_weight_that_was_never_seen_could_be_like_the_other_tasks(tmp_path):
    X, Y = rarely_measured_clinic(n_measured=0)
    default_posterior(X, Y).save(tmp_path / "model.nc")
    loaded = sbmtl.load(tmp_path / "model.nc")
    assert abs(loaded.coef[0, 0] - 3) < 2 * loaded.coef_std[0, 0] < 10
    assert loaded.lfsr[0, 0] > 0.3
    _, predictive_stds = loaded.predict(X, return_std=True)
    assert predictive_stds[150:, 0].min() > 1.5
    assert predictive_stds[:150, 0].max() < 0.6


def test_a_correction_that_is_cut_short_says_so(monkeypatch):
    monkeypatch.setattr(corrections, "_MAX_ELEMENTS", 1)
    X, Y = rarely_measured_clinic(n_measured=3)
    assert "only 1 of" in " ".join(fit("ep", X, Y).notices)


@pytest.mark.full
@pytest.mark.parametrize(("n_rows", "n_observed"), [(10, 10), (100, 8)])
def test_intervals_from_few_rows_cover(n_rows, n_observed):
    coverages = []
    for seed in range(100, 125):
        data = simulate(n_rows, 10, 4, 3, n_test=200, seed=seed)
        data.Y[n_observed:, 0] = np.nan
        lower, upper = fit("ep", data.X, data.Y).predict_interval(data.X_test)
        is_covered = (lower < data.Y_test) & (data.Y_test < upper)
        coverages.append(is_covered[:, 0].mean())
    assert 0.9 <= np.mean(coverages) <= 0.98


@pytest.mark.parametrize(("n_tasks", "seed"), [(4, 2), (4, 7), (4, 14), (2, 5), (2, 11)])
def test_many_features_do_not_fit_the_noise_that_incomplete_tasks_share(n_tasks, seed):
    data = sbmtl.datasets.simulate(150, 300, n_tasks, 3, noise_correlation=0.5, seed=seed)
    Y = np.where(np.random.default_rng(seed).random(data.Y.shape) < 0.25, np.nan, data.Y)
    regressor = sbmtl.SparseMultiTaskRegressor().fit(data.X, Y)
    assert data.signal_error(regressor.predict(data.X_test)) < 0.12
    assert regressor.posterior_._fit.estimates.noise[0, 1] > 0.1
