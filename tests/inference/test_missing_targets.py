"""Missing targets: under correlated noise, where they depend on the features, and in numbers."""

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

NOISE = np.array([[1.0, 0.7, -0.4], [0.7, 2.0, 0.3], [-0.4, 0.3, 0.9]])


def padded_inverse(covariance, seen):
    inverse = np.zeros_like(covariance)
    inverse[np.ix_(seen, seen)] = np.linalg.inv(covariance[np.ix_(seen, seen)])
    return inverse


def with_missing(Y, share=0.3, seed=0):
    return np.where(np.random.default_rng(seed).random(Y.shape) < share, np.nan, Y)


@pytest.mark.parametrize("is_diagonal", [False, True])
def test_each_row_is_solved_with_its_own_block(is_diagonal):
    rng = np.random.default_rng(0)
    covariance = np.diag(np.arange(1.0, 7)) if is_diagonal else np.cov(rng.normal(size=(6, 12)))
    values, sample_weights = rng.normal(size=(200, 6)), rng.random(200)
    values[rng.random(values.shape) < np.linspace(0, 1, 200)[:, None]] = np.nan
    inverses = np.array([padded_inverse(covariance, ~np.isnan(row)) for row in values])
    solved, total = solve_observed(covariance, values, sample_weights)
    assert_allclose(solved, np.einsum("npq,nq->np", inverses, np.nan_to_num(values)), atol=1e-10)
    assert_allclose(total, np.tensordot(sample_weights, inverses, 1), atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(40, 6), (12, 20)], ids=["tall", "wide"])
def test_means_under_a_gaussian_prior_are_those_of_the_dense_posterior(shape):
    X, Y, _ = small_problem(*shape)
    X, Y = X - X.mean(0), with_missing(Y)
    fixed = {"noise_variance": NOISE, "task_covariance": np.eye(3), "standardize": False}
    nearly_normal = priors.StudentT(omega=1e4, phi=2e4)
    options = {"tol": 1e-7, "max_iter": 2000}
    found = fit("ep", X, Y, prior=nearly_normal, noise="correlated", options=options, **fixed)
    rows = np.column_stack([X, np.ones(len(X))])
    precision = np.diag(np.tile([*np.ones(X.shape[1]), 1 / 25], 3))
    linear = np.zeros(len(precision))
    for x, y in zip(rows, Y, strict=True):
        inverse = padded_inverse(NOISE, ~np.isnan(y))
        precision += np.kron(inverse, np.outer(x, x))
        linear += np.kron(inverse @ np.nan_to_num(y), x)
    exact = np.linalg.solve(precision, linear).reshape(3, -1)
    assert_allclose(found.coef, exact[:, :-1], atol=0.01)


@pytest.mark.parametrize("share", [0.3, 0.6])
def test_the_noise_is_recovered_beside_a_label(share):
    rng = np.random.default_rng(0)
    X, Y, _ = small_problem(3000, n_tasks=4, noise=0.0)
    Y += rng.multivariate_normal(np.zeros(4), truth := linalg.block_diag(1.0, NOISE), len(Y))
    Y[:, 0] = Y[:, 0] > 0
    mixed = {"likelihood": ["probit", *["gaussian"] * 3], "noise": "auto"}
    found = fit("ep", X, with_missing(Y, share), **mixed)
    assert_allclose(found.noise_covariance, truth, atol=0.15)


def test_vi_gives_a_label_no_correlated_noise():
    X, Y, _ = small_problem()
    mixed = {"likelihood": ["probit", "gaussian", "gaussian"], "noise": "correlated"}
    with pytest.raises(ValueError, match="not for a label"):
        fit("vi", X, np.column_stack([Y[:, 0] > 0, Y[:, 1:]]), noise_variance=NOISE, **mixed)


@pytest.mark.parametrize("shape", [(200, 20), (80, 200)], ids=["tall", "wide"])
@pytest.mark.parametrize("correlation", [0.0, 0.6])
def test_one_missing_value_changes_little(shape, correlation):
    truth = simulate(*shape, 5, 5, r_squared=0.7, noise_correlation=correlation)
    Y = truth.Y.copy()
    Y[3, 1] = np.nan
    whole, holed = (SparseMultiTaskRegressor().fit(truth.X, y).posterior_ for y in (truth.Y, Y))
    assert_allclose(holed.noise_covariance, whole.noise_covariance, atol=0.08)
    assert_allclose(holed.coef, whole.coef, atol=0.08)
    assert_allclose(*(p.predict(truth.X_test, True)[1] for p in (holed, whole)), rtol=0.06)


def test_strongly_correlated_noise_is_found_with_no_signal():
    for seed in range(8):
        truth = simulate(60, 200, 4, 5, r_squared=1e-6, noise_correlation=0.8, seed=seed)
        noise = SparseMultiTaskRegressor().fit(truth.X, truth.Y).posterior_.noise_covariance
        assert noise[np.triu_indices(4, 1)].mean() > 0.6 * np.diag(noise).mean()


def test_a_dense_shared_signal_is_not_taken_for_noise():
    truth = simulate(100, 200, 10, 200, r_squared=0.8, seed=11)
    found, told = (
        SparseMultiTaskRegressor(noise=noise).fit(*truth[:2]) for noise in ("auto", "per_task")
    )
    errors = [truth.signal_error(fitted.predict(truth.X_test)) for fitted in (found, told)]
    assert errors[0] < 1.05 * errors[1]


def noise_correlations(X, Y):
    return correlation_of(SparseMultiTaskRegressor().fit(X, Y).posterior_.noise_covariance)


def unevenly_observed(seed):
    """Thirty tasks with independent noise. Some pairs of them share fewer than ten rows."""
    return simulate(120, 20, 30, 3, missing=np.linspace(0, 0.8, 30), seed=seed)


def test_a_few_shared_rows_do_not_make_the_noise_correlated():
    for seed in range(4):
        assert np.abs(np.triu(noise_correlations(*unevenly_observed(seed)[:2]), 1)).max() < 0.25


def test_tasks_that_share_no_row_have_independent_noise():
    X, Y, _ = small_problem(60)
    Y[np.arange(60)[:, None] % 3 != np.arange(3)] = np.nan
    assert SparseMultiTaskRegressor().fit(X, Y).posterior_.model.noise == "per_task"


def test_the_programs_density_is_that_of_the_observed_cells(float64):
    X, Y, _ = small_problem(30, n_tasks=4)
    Y = with_missing(np.column_stack([Y[:, 0], Y[:, 1] > 0, Y[:, 2:]]), 0.4)
    gaussian, noise = [0, 2, 3], np.eye(4)
    noise[np.ix_(gaussian, gaussian)] = NOISE
    model = sbmtl.Model(
        priors.Laplace(chi=2.0),
        likelihood=["gaussian", "probit", "gaussian", "gaussian"],
        noise="correlated",
        noise_variance=noise,
    )
    trace = handlers.trace(handlers.seed(model, 0)).get_trace(X, Y)
    f = np.asarray(X @ trace["W"]["value"].T + trace["mu"]["value"])
    expected = np.nan_to_num(stats.norm.logcdf((2 * Y[:, 1] - 1) * f[:, 1]))
    for n, residuals in enumerate((Y - f)[:, gaussian]):
        if (seen := ~np.isnan(residuals)).any():
            normal = stats.multivariate_normal(cov=NOISE[np.ix_(seen, seen)])
            expected[n] += normal.logpdf(residuals[seen])
    assert_allclose(trace["Y"]["fn"].log_prob(trace["Y"]["value"]), expected, atol=1e-8)
    simulated = handlers.seed(model, 0)(np.zeros((5000, 6)), n_tasks=4)
    assert_allclose(np.cov(simulated[:, gaussian].T), NOISE, atol=0.1)
    assert set(np.unique(simulated[:, 1])) <= {0, 1}


@pytest.mark.slow
@pytest.mark.usefixtures("long_chains")
def test_ep_agrees_with_nuts_under_correlated_noise_with_gaps():
    truth = simulate(120, 6, 3, 3, noise_correlation=0.8, missing=0.3)
    declaration = {"prior": priors.Laplace(chi=10.0), "rank": 0, "tau": 1.0, "noise": "correlated"}
    ep = fit("ep", truth.X, truth.Y, **declaration)
    nuts = fit("nuts", truth.X, truth.Y, options={"draws": 600}, **declaration)
    assert np.abs((ep.coef - nuts.coef) / nuts.coef_std).mean() < 0.1
    assert_allclose(ep.coef_std, nuts.coef_std, rtol=0.2)
    assert_allclose(ep.noise_covariance, nuts.noise_covariance, atol=0.12)


def unseen_site(n_seen, n_features=5):
    """Feature 0 marks a site with the effect 3, where the first task was measured so often."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, n_features))
    X[:, 0] = np.arange(200) >= 150
    Y = 3 * X[:, [0]] + X[:, [1]] + 0.5 * rng.normal(size=(200, 3))
    Y[150 + n_seen :, 0] = np.nan
    return X, Y


@pytest.mark.parametrize(("n_seen", "covariates"), [(3, None), (3, [0]), (0, [0])])
@pytest.mark.parametrize("n_features", [5, 250], ids=["tall", "wide"])
def test_deviations_are_those_of_the_rows_that_a_task_has(n_seen, covariates, n_features):
    X, Y = unseen_site(n_seen, n_features)
    fitted = SparseMultiTaskRegressor(covariates=covariates).fit(X, Y)
    rows = np.column_stack([X[:, :2] - X[:, :2].mean(0), np.ones(200)])
    seen, noise = rows[~np.isnan(Y[:, 0])], fitted.posterior_.noise_variance[0]
    prior = np.append(X[:, :2].var(0), 1) / (25 * np.nanvar(Y[:, 0]))
    exact = np.linalg.inv(seen.T @ seen / noise + np.diag(prior))
    assert_allclose(fitted.coef_std_[0, :2], np.sqrt(np.diag(exact))[:2], rtol=0.2)
    predictive = np.sqrt(np.einsum("na,ab,nb->n", rows, exact, rows) + noise)
    assert_allclose(fitted.predict(X, return_std=True)[1][:, 0], predictive, rtol=0.2)
    draws = fitted.posterior_.to_arviz(draws=1000)["posterior"]["W"].std(["chain", "draw"])
    assert_allclose(draws[0, :2], np.sqrt(np.diag(exact))[:2], rtol=0.2)


def test_a_weight_that_was_never_seen_could_be_like_the_other_tasks(tmp_path):
    X, Y = unseen_site(0)
    SparseMultiTaskRegressor().fit(X, Y).posterior_.save(tmp_path / "m.nc")
    loaded = sbmtl.load(tmp_path / "m.nc")
    assert abs(loaded.coef[0, 0] - 3) < 2 * loaded.coef_std[0, 0] < 10
    assert loaded.lfsr[0, 0] > 0.3
    std = loaded.predict(X, return_std=True)[1][:, 0]
    assert std[150:].min() > 1.5 > 0.6 > std[:150].max()


def test_a_correction_that_is_cut_short_says_so(monkeypatch):
    monkeypatch.setattr(corrections, "_MOST_FLOATS", 1)
    assert "only 1 of" in " ".join(fit("ep", *unseen_site(3)).notices)


@pytest.mark.slow
@pytest.mark.parametrize(("n_rows", "n_seen"), [(10, 10), (100, 8)])
def test_intervals_from_few_rows_cover(n_rows, n_seen):
    covered = []
    for seed in range(100, 125):
        truth = simulate(n_rows, 10, 4, 3, n_test=200, seed=seed)
        truth.Y[n_seen:, 0] = np.nan
        lower, upper = fit("ep", truth.X, truth.Y).predict_interval(truth.X_test)
        covered.append(((lower < truth.Y_test) & (truth.Y_test < upper))[:, 0].mean())
    assert 0.9 <= np.mean(covered) <= 0.98
