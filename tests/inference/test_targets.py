"""Whole fits under each likelihood must recover the truth and agree with NUTS, in every setting."""

import numpy as np
import pandas as pd
import pytest
from helpers import LIKELIHOODS, GammaTargets, fit
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.multiclass import OneVsRestClassifier

import sbmtl
from sbmtl import priors
from sbmtl.datasets import simulate
from sbmtl.models._likelihoods.base import USER_DEFINED

# Targets are simulated from ``LIKELIHOODS``, and fitted with these, whose parameters are learnt.
LIKELIHOODS_TO_FIT = LIKELIHOODS | {
    "student_t": "student_t",
    "negative_binomial": "negative_binomial",
    "zero_inflated": "zero_inflated",
    "ordinal": "ordinal",
    "own": GammaTargets(),
}
ZEROS_AND_TRIALS = ["zero_inflated", "binomial"]
BUILT_IN = [name for name in LIKELIHOODS if name not in ["own", *ZEROS_AND_TRIALS]]
LATENT_NORMAL = ["gaussian", "probit", "lognormal", "ordinal", "censored", "censored_log"]

# Every simulated task has these weights, and this noise variance if its likelihood has one.
TRUE_WEIGHTS = np.array([0.6, -0.4, 0, 0, 0])
TRUE_NOISE_VARIANCE = 0.5

# Each entry is a likelihood, its learnt parameter, and how near that must come to the truth.
PARAMETER_TOLERANCES = [
    ("student_t", "dof", 2.5),
    ("negative_binomial", "dispersion", 0.1),
    ("zero_inflated", "zero_probability", 0.08),
    ("ordinal", "thresholds", 0.1),
    ("own", "shape", 0.4),
]


def simulate_targets(names, n_rows, seed=0):
    """Simulate features, and a frame with a target for each of these likelihoods, named for it."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, len(TRUE_WEIGHTS)))
    X[:, 1] += 0.5 * X[:, 0]
    f = 0.3 + X @ TRUE_WEIGHTS
    targets = {}
    for name in names:
        likelihood = LIKELIHOODS[name]
        noise = np.array([TRUE_NOISE_VARIANCE if likelihood.has_noise else 1.0])
        residuals = rng.normal(0, noise**0.5, n_rows)
        targets[name] = likelihood._simulate(rng, f, residuals, noise)
    return X, pd.DataFrame(targets)


def fit_targets(method, X, Y, **arguments):
    """Fit each target under the likelihood for which its column is named."""
    return fit(method, X, Y, likelihood=[LIKELIHOODS_TO_FIT[name] for name in Y], **arguments)


def with_missing(Y, proportion):
    return Y.mask(np.random.default_rng(0).random(Y.shape) < proportion)


def mean_squared_error(posterior, X, truth):
    return np.mean((posterior.predict(X) - truth) ** 2)


# --- Many likelihoods in one fit ---


def assert_parameters_are_recovered(posterior, names):
    assert_allclose(posterior.coef, np.tile(TRUE_WEIGHTS, (len(names), 1)), atol=0.11)
    has_noise = [LIKELIHOODS[name].has_noise for name in names]
    assert_allclose(posterior.noise_variance[has_noise], TRUE_NOISE_VARIANCE, rtol=0.2)
    for name, parameter, tolerance in PARAMETER_TOLERANCES:
        if name in names:
            learnt_value = getattr(posterior.likelihoods[name], parameter)
            assert_allclose(learnt_value, getattr(LIKELIHOODS[name], parameter), atol=tolerance)


def assert_intervals_cover(posterior, X, Y):
    """A discrete target can equal an end of its interval, so count it both ways."""
    lower, upper = posterior.predict_interval(X, 0.9)
    # A label's interval is that of its probability, and cannot hold the label itself.
    is_inside = ((lower <= Y) & (upper >= Y)).drop(columns="probit", errors="ignore")
    coverage = is_inside.mean()
    strict_coverage = ((lower < Y) & (upper > Y)).mean()
    assert coverage.min() > 0.86, coverage
    assert strict_coverage.max() < 0.94, strict_coverage


def assert_saving_keeps_the_fit(posterior, X, Y, path):
    posterior.save(path)
    loaded = sbmtl.load(path)
    assert loaded.model == posterior.model
    assert loaded.likelihoods == posterior.likelihoods
    assert loaded.log_predictive(X, Y) == pytest.approx(posterior.log_predictive(X, Y), abs=1e-3)
    draws = loaded.to_arviz(X[:20], Y[:20], draws=40)
    assert np.isfinite(draws["log_likelihood"]["Y"]).all()


@pytest.mark.parametrize(
    ("method", "names"),
    [
        ("ep", BUILT_IN),
        ("ep", ZEROS_AND_TRIALS),
        pytest.param("ep", ["own", "poisson"], marks=pytest.mark.full),
        pytest.param("vi", LATENT_NORMAL, marks=pytest.mark.slow),
        pytest.param("gibbs", LATENT_NORMAL, marks=pytest.mark.slow),
    ],
)
def test_weights_and_parameters_are_learnt_and_intervals_cover(method, names, tmp_path):
    X, Y = simulate_targets(names, 1500)
    X_test, Y_test = simulate_targets(names, 400, seed=1)
    posterior = fit_targets(method, X, with_missing(Y, 0.2))
    assert_parameters_are_recovered(posterior, names)
    assert_intervals_cover(posterior, X_test, Y_test)
    assert_saving_keeps_the_fit(posterior, X_test, Y_test, tmp_path / "model.nc")
    if method == "vi":
        options = {"guide": "paper", "start": "uniform", "accelerate": False}
        plain_ascent = fit_targets("vi", X[:300], Y[:300], options=options)
        assert np.diff(plain_ascent.elbo).min() > -1e-6


@pytest.mark.full
def test_ep_and_gibbs_agree_with_nuts_for_every_likelihood():
    def fit_simple_model(method, targets, options=None):
        return fit_targets(
            method,
            X,
            targets,
            options=options,
            prior=priors.Laplace(chi=8.0),
            task_covariance=np.eye(targets.shape[1]),
            noise="per_task",
        )

    def distance_by_task(posterior, nuts):
        return (np.abs(posterior.coef - nuts.coef) / nuts.coef_std).mean(1)

    X, Y = simulate_targets(list(LIKELIHOODS), 80)
    Y = with_missing(Y, 0.1)
    nuts_options = {"draws": 500, "warmup": 100, "target_accept": 0.8}

    nuts = fit_simple_model("nuts", Y, nuts_options)
    distances = distance_by_task(fit_simple_model("ep", Y), nuts)
    assert (distances < 0.2).all(), distances
    assert nuts.to_arviz()["posterior"]["likelihood_dof"].shape == (1, 500, 1)

    nuts = fit_simple_model("nuts", Y[LATENT_NORMAL], nuts_options)
    gibbs = fit_simple_model("gibbs", Y[LATENT_NORMAL], {"draws": 500})
    assert (distance_by_task(gibbs, nuts) < 0.15).all()
    assert_allclose(
        gibbs.likelihoods["ordinal"].thresholds, nuts.likelihoods["ordinal"].thresholds, atol=0.04
    )


@pytest.mark.filterwarnings("ignore:EP did not converge")  # all stop at the same early iteration
def test_weights_and_dask_give_the_fit_of_plain_rows():
    dd = pytest.importorskip("dask.dataframe", reason="needs the dask extra")
    X, Y = simulate_targets(BUILT_IN, 90)
    X = pd.DataFrame(X)
    sample_weight = np.resize([1, 2, 0], 90)
    repeated_rows = np.repeat(range(90), sample_weight)
    options = {"max_iter": 8}

    def fit_in_partitions(rows):
        dask_X = dd.from_pandas(X.iloc[rows].reset_index(drop=True), npartitions=3)
        dask_Y = dd.from_pandas(Y.iloc[rows].reset_index(drop=True), npartitions=3)
        likelihoods = [LIKELIHOODS_TO_FIT[name] for name in Y]
        return fit("ep", dask_X, dask_Y, likelihood=likelihoods, options=options)

    def assert_same_predictions(posterior, reference, rtol, atol):
        expected = reference.predict(X, return_std=True)
        assert_allclose(posterior.predict(X, return_std=True), expected, rtol=rtol, atol=atol)

    repeated = fit_targets("ep", X.iloc[repeated_rows], Y.iloc[repeated_rows], options=options)
    weighted = fit_targets("ep", X, Y, sample_weight=sample_weight, options=options)
    assert_same_predictions(weighted, repeated, rtol=1e-3, atol=1e-4)

    unweighted = fit_targets("ep", X, Y, options=options)
    assert_same_predictions(fit_in_partitions(range(90)), unweighted, rtol=1e-3, atol=1e-4)
    # Copies in different partitions are given less weight, but are not merged into one site.
    assert_same_predictions(fit_in_partitions(repeated_rows), repeated, rtol=0.01, atol=1e-3)


@pytest.mark.full
def test_jax_gives_the_fit_of_numpy():
    X, Y = simulate_targets(list(LIKELIHOODS), 100)
    numpy_fit = fit_targets("ep", X, Y, options={"backend": "numpy"})
    jax_fit = fit_targets("ep", X, Y, options={"backend": "jax"})
    assert_allclose(numpy_fit.coef, jax_fit.coef, atol=1e-3)


# --- Particular likelihoods ---


def test_lognormal_is_the_gaussian_fit_of_the_logs_with_correlated_noise_too():
    data = simulate(80, 6, 3, 2, noise_correlation=0.6)
    gaussian = fit("ep", data.X, data.Y, noise="correlated")
    lognormal = fit("ep", data.X, np.exp(data.Y), noise="correlated", likelihood="lognormal")

    given_logs = data.Y_test * [np.nan, 1, 1]
    assert_allclose(
        lognormal.predict_interval(data.X_test, given=np.exp(given_logs)),
        np.exp(gaussian.predict_interval(data.X_test, given=given_logs)),
        rtol=1e-6,
    )
    mean_log_jacobian = -data.Y_test.mean()
    assert_allclose(
        lognormal.log_predictive(data.X_test, np.exp(data.Y_test)),
        gaussian.log_predictive(data.X_test, data.Y_test) + mean_log_jacobian,
    )


@pytest.mark.parametrize("shape", [(300, 30), (100, 300)], ids=["tall", "wide"])
def test_counts_from_zero_to_thousands_give_the_weights(shape):
    data = simulate(*shape, 3, 5, r_squared=0.75)
    counts = np.random.default_rng(0).poisson(np.exp(3 + data.X @ data.coef.T))
    assert counts.min() == 0
    assert counts.max() > 1000
    posterior = fit("ep", data.X, counts, likelihood="poisson")
    assert_allclose(posterior.coef, data.coef, atol=0.08)


@pytest.mark.parametrize("likelihood", ["poisson", "negative_binomial", "zero_inflated"])
def test_ep_converges_on_counts_that_vary_less_than_poisson_counts(likelihood):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(800, 10))
    coef = rng.normal(0, 0.25, (4, 2))
    means = np.exp(1.5 + X[:, :2] @ coef.T)
    trials = np.ceil(2 * means).astype(int)
    Y = rng.binomial(trials, means / trials)
    regressor = sbmtl.SparseMultiTaskRegressor(likelihood=likelihood).fit(X, Y)
    assert regressor.posterior_.status.reason == "converged"
    assert_allclose(regressor.coef_[:, :2], coef, atol=0.05)


def test_student_t_ignores_outliers_however_extreme():
    data = simulate(200, 30, 3, 3, r_squared=0.7)
    is_outlier = np.random.default_rng(0).random(data.Y.shape) < 0.02
    with_outliers = np.where(is_outlier, [1e6, -50, 999], data.Y)
    clean_fit = fit("ep", data.X, data.Y)
    robust_fit = fit("ep", data.X, with_outliers, likelihood="student_t")
    clean_error = data.signal_error(clean_fit.predict(data.X_test))
    robust_error = data.signal_error(robust_fit.predict(data.X_test))
    assert robust_error < 1.5 * clean_error


def test_values_outside_a_range_name_their_row_and_methods_name_their_limits():
    X, Y = simulate_targets(["poisson"], 30)
    for likelihood, invalid_value, requirement in [
        ("poisson", 1.5, "whole numbers"),
        ("lognormal", 0, "values above"),
    ]:
        targets = Y + 1
        targets.iloc[7] = invalid_value
        message = f"'poisson' of Y holds {invalid_value} in row 7.*{requirement}"
        with pytest.raises(ValueError, match=message):
            fit("ep", X, targets, likelihood=likelihood)
    with pytest.raises(ValueError, match=r'likelihood="poisson"\. fit_ep or fit_vi can'):
        fit("gibbs", X, Y, likelihood="poisson")
    with pytest.raises(ValueError, match="order is not known"):
        fit("ep", X, np.resize(["low", "mid", "top"], 30), likelihood="ordinal")
    with pytest.raises(ValueError, match="Gaussian tasks only"):
        fit("ep", sbmtl.Statistics.from_data(X, Y + 1), None, likelihood="lognormal")
    with pytest.warns(UserWarning, match="Use negative_binomial"):
        fit("ep", X, 20 * Y, likelihood="poisson")


@pytest.mark.slow
def test_a_file_with_an_undefined_likelihood_opens_and_says_how_to_predict(tmp_path, monkeypatch):
    X, Y = simulate_targets(["own"], 40)
    posterior = fit_targets("ep", X, Y)
    posterior.save(tmp_path / "model.nc")
    monkeypatch.delitem(USER_DEFINED, "GammaTargets")
    loaded = sbmtl.load(tmp_path / "model.nc")
    assert_array_equal(loaded.coef, posterior.coef)
    with pytest.raises(ValueError, match="define its class again"):
        loaded.predict(X)


def test_ordinal_levels_in_words_give_the_fit_of_levels_in_numbers():
    X, Y = simulate_targets(["ordinal"], 200)
    words = Y["ordinal"].map({1: "low", 2: "fair", 3: "good", 5: "best"})
    ordered_words = pd.Categorical(words, ["low", "fair", "good", "best"], ordered=True)
    numbers_fit = fit("ep", X, Y, likelihood="ordinal")
    words_fit = fit("ep", X, pd.DataFrame({"ordinal": ordered_words}), likelihood="ordinal")

    probabilities = words_fit.predict_levels(X)["ordinal"]
    assert_allclose(probabilities @ [1, 2, 3, 5], numbers_fit.predict(X)[:, 0], atol=1e-3)
    probabilities_of_observed = probabilities[range(200), ordered_words.codes]
    assert_allclose(words_fit.log_predictive(X, words), np.log(probabilities_of_observed).mean())


def test_classes_have_probabilities_that_sum_to_one():
    # Gumbel noise makes the classes follow a multinomial logit.
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 6))
    utilities = 1.5 * X[:, :3] + rng.gumbel(size=(3000, 3))
    y = np.array(["red", "blue", "green"])[utilities.argmax(1)]
    X_train, X_test = np.split(X, [600])
    y_train, y_test = np.split(y, [600])

    classifier = sbmtl.SparseMultiTaskClassifier().fit(X_train, y_train)
    probabilities = classifier.predict_proba(X_test)
    assert classifier.classes_.tolist() == ["blue", "green", "red"]
    assert_allclose(probabilities.sum(1), 1)

    true_odds = np.exp(1.5 * X_test[:, [1, 2, 0]])  # in the order of ``classes_``
    truth = true_odds / true_odds.sum(1, keepdims=True)
    baseline = OneVsRestClassifier(LogisticRegression()).fit(X_train, y_train)
    baseline_error = np.abs(baseline.predict_proba(X_test) - truth).mean()
    assert np.abs(probabilities - truth).mean() < 1.1 * baseline_error

    assert classifier.score(X_test, y_test) == np.mean(classifier.predict(X_test) == y_test)
    probabilities_of_observed = probabilities[y_test[:, None] == classifier.classes_]
    log_predictive = classifier.posterior_.log_predictive(X_test, y_test)
    assert_allclose(log_predictive, np.log(probabilities_of_observed).mean())

    # A categorical target can also be fitted beside a label.
    Y_train = pd.DataFrame({"colour": y, "big": X[:, 4] + rng.normal(size=3000) > 0})[:600]
    classifier = sbmtl.SparseMultiTaskClassifier().fit(X_train, Y_train)
    assert [table.shape for table in classifier.predict_proba(X[:5])] == [(5, 3), (5, 2)]
    assert classifier.score(X_train, Y_train) == np.mean(classifier.predict(X_train) == Y_train)
    assert classifier.posterior_.task_names[::3] == ["colour=blue", "big"]


# --- Transfer to a new task ---


@pytest.fixture(scope="module")
def nine_of_ten_tasks():
    """Return data with 260 rows and ten tasks, and a fit to the first 200 rows and nine tasks."""
    data = simulate(260, 100, 10, 8, r_squared=0.8)
    return data, fit("ep", data.X[:200], data.Y[:200, :9])


def test_a_related_task_needs_few_rows_and_only_the_saved_means(nine_of_ten_tasks, tmp_path):
    data, posterior = nine_of_ten_tasks
    posterior.save(tmp_path / "means.nc", means_only=True)
    means_only = sbmtl.load(tmp_path / "means.nc")

    truth = data.X_test @ data.coef[9]
    transfer_error = 0.0
    ridge_error = 0.0
    for rows in np.split(np.arange(200, 260), 4):
        X_new = data.X[rows]
        y_new = data.Y[rows, 9]
        transferred = means_only.transfer(X_new, y_new)
        ridge = RidgeCV(np.logspace(-2, 5, 29)).fit(X_new, y_new)
        transfer_error += mean_squared_error(transferred, data.X_test, truth)
        ridge_error += mean_squared_error(ridge, data.X_test, truth)
    assert transfer_error / ridge_error < 0.4

    assert_array_equal(transferred.coef, posterior.transfer(X_new, y_new).coef)
    transferred.save(tmp_path / "new.nc", row_level=True)
    assert_array_equal(
        sbmtl.load(tmp_path / "new.nc").predict(data.X, return_std=True),
        transferred.predict(data.X, return_std=True),
    )


def test_transfer_is_least_squares_with_many_rows_and_refuses_too_few():
    data = simulate(400, 3, 2, 1)
    posterior = fit("ep", data.X, data.Y)
    unrelated_noise = data.Y[::-1, 0]
    y = 7 + data.X @ [1, 2, -3] + unrelated_noise
    transferred = posterior.transfer(data.X, y)

    design = np.column_stack([data.X, np.ones(400)])
    least_squares, (residual_sum_of_squares,) = np.linalg.lstsq(design, y)[:2]
    noise_variance = residual_sum_of_squares / (400 - 4)
    standard_errors = np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * noise_variance)
    estimates = np.append(transferred.coef, transferred.intercept)
    assert_allclose(estimates, least_squares, atol=0.3 * standard_errors.max())
    assert_allclose(transferred.coef_std[0], standard_errors[:3], rtol=0.1)

    with pytest.raises(ValueError, match="3 to 1,000 values"):
        posterior.transfer(data.X[:2], y[:2], likelihood="gaussian")
    with pytest.raises(ValueError, match=r"got Poisson\(\)"):
        posterior.transfer(data.X, y, likelihood="poisson")


def test_a_new_label_is_learnt_from_the_old_continuous_tasks(nine_of_ten_tasks):
    data, posterior = nine_of_ten_tasks
    labels = pd.Series(np.where(data.Y[200:, 9] > 0, "yes", "no"), name="ill")
    transferred = posterior.transfer(data.X[200:], labels)
    fitted_alone = fit("ep", data.X[200:], labels, likelihood="probit")
    assert transferred.classes == {"ill": ("no", "yes")}

    truth = stats.norm.cdf(data.X_test @ data.coef[9])
    transfer_error = mean_squared_error(transferred, data.X_test, truth)
    assert transfer_error < mean_squared_error(fitted_alone, data.X_test, truth) / 2
