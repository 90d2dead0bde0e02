"""Whole fits with each likelihood: against the truth, against NUTS, and in every setting."""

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

OPEN = LIKELIHOODS | {
    "student_t": "student_t",
    "negative_binomial": "negative_binomial",
    "ordinal": "ordinal",
    "own": GammaTargets(),
}
"""With their parameters left to be learnt."""
BUILT_IN = [name for name in LIKELIHOODS if name != "own"]
LATENT = ["gaussian", "probit", "lognormal", "ordinal", "censored", "censored_log"]
W = np.array([0.6, -0.4, 0, 0, 0])


def mixed(names, n_rows, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, len(W)))
    X[:, 1] += 0.5 * X[:, 0]
    Y = {}
    for name in names:
        noise = np.array([0.5 if LIKELIHOODS[name].has_noise else 1.0])
        residuals = rng.normal(0, noise**0.5, n_rows)
        Y[name] = LIKELIHOODS[name]._simulate(rng, 0.3 + X @ W, residuals, noise)
    return X, pd.DataFrame(Y)


def fit_mixed(method, X, Y, **more):
    return fit(method, X, Y, likelihood=[OPEN[name] for name in Y], **more)


@pytest.mark.parametrize(
    ("method", "names"),
    [
        ("ep", BUILT_IN),
        pytest.param("ep", ["own", "poisson"], marks=pytest.mark.slow),
        pytest.param("vi", LATENT, marks=pytest.mark.slow),
        pytest.param("gibbs", LATENT, marks=pytest.mark.slow),
    ],
)
def test_weights_and_parameters_are_learnt_and_intervals_cover(method, names, tmp_path):
    (X, Y), (X_test, Y_test) = mixed(names, 1500), mixed(names, 400, seed=1)
    posterior = fit_mixed(method, X, Y.mask(np.random.default_rng(0).random(Y.shape) < 0.2))
    assert_allclose(posterior.coef, np.tile(W, (len(names), 1)), atol=0.11)
    assert_allclose(
        posterior.noise_variance[[LIKELIHOODS[n].has_noise for n in names]], 0.5, rtol=0.2
    )
    for name, parameter, tolerance in [
        ("student_t", "dof", 2.5),
        ("negative_binomial", "dispersion", 0.1),
        ("ordinal", "thresholds", 0.1),
        ("own", "shape", 0.4),
    ]:
        if name in names:
            learnt, true = (
                getattr(k[name], parameter) for k in (posterior.likelihoods, LIKELIHOODS)
            )
            assert_allclose(learnt, true, atol=tolerance)
    lower, upper = posterior.predict_interval(X_test, 0.9)
    inside = ((lower <= Y_test) & (Y_test <= upper)).drop(columns="probit", errors="ignore").mean()
    strictly = ((lower < Y_test) & (Y_test < upper)).mean()
    assert inside.min() > 0.86, inside
    assert strictly.max() < 0.94, strictly
    if method == "vi":
        options = {"guide": "paper", "start": "uniform", "accelerate": False}
        plain = fit_mixed("vi", X[:300], Y[:300], options=options)
        assert np.diff(plain.elbo).min() > -1e-6

    posterior.save(tmp_path / "m.nc")
    loaded = sbmtl.load(tmp_path / "m.nc")
    assert (loaded.model, loaded.likelihoods) == (posterior.model, posterior.likelihoods)
    fitted_score = posterior.log_predictive(X_test, Y_test)
    assert loaded.log_predictive(X_test, Y_test) == pytest.approx(fitted_score, abs=1e-3)
    tree = loaded.to_arviz(X_test[:20], Y_test[:20], draws=40)
    assert np.isfinite(tree["log_likelihood"]["Y"]).all()


@pytest.mark.full
def test_ep_and_gibbs_agree_with_nuts_for_every_likelihood():
    X, Y = mixed(list(LIKELIHOODS), 80)
    Y = Y.mask(np.random.default_rng(0).random(Y.shape) < 0.1)
    declared = {
        "prior": priors.Laplace(chi=8.0),
        "task_covariance": np.eye(Y.shape[1]),
        "noise": "per_task",
    }
    nuts = fit_mixed(
        "nuts", X, Y, options={"draws": 500, "warmup": 100, "target_accept": 0.8}, **declared
    )
    distances = np.abs(fit_mixed("ep", X, Y, **declared).coef - nuts.coef) / nuts.coef_std
    assert (distances.mean(1) < 0.2).all(), distances.mean(1)
    assert nuts.to_arviz()["posterior"]["likelihood_dof"].shape == (1, 500, 1)

    declared["task_covariance"] = np.eye(len(LATENT))
    nuts = fit_mixed(
        "nuts",
        X,
        Y[LATENT],
        options={"draws": 500, "warmup": 100, "target_accept": 0.8},
        **declared,
    )
    gibbs = fit_mixed("gibbs", X, Y[LATENT], options={"draws": 500}, **declared)
    assert ((np.abs(gibbs.coef - nuts.coef) / nuts.coef_std).mean(1) < 0.15).all()
    assert_allclose(*(own.likelihoods["ordinal"].thresholds for own in (gibbs, nuts)), atol=0.04)


@pytest.mark.filterwarnings("ignore:EP did not converge")  # both stop at one early iterate
def test_weights_and_dask_give_the_fit_of_plain_rows():
    dd = pytest.importorskip("dask.dataframe", reason="needs the dask extra")
    (X, Y), counts, brief = mixed(BUILT_IN, 90), np.resize([1, 2, 0], 90), {"max_iter": 8}
    X, rows = pd.DataFrame(X), np.repeat(range(90), counts)
    plain = fit_mixed("ep", X.iloc[rows], Y.iloc[rows], options=brief)

    def in_parts(chosen):
        parts = (dd.from_pandas(table.iloc[chosen].reset_index(drop=True), 3) for table in (X, Y))
        return fit("ep", *parts, likelihood=[OPEN[name] for name in Y], options=brief)

    for other, expected in [
        (fit_mixed("ep", X, Y, sample_weight=counts, options=brief), plain),
        (in_parts(range(90)), fit_mixed("ep", X, Y, options=brief)),
    ]:
        assert_allclose(other.predict(X, True), expected.predict(X, True), rtol=1e-3, atol=1e-4)
    # Copies in different parts are given less weight, but are not merged into one site.
    assert_allclose(in_parts(rows).predict(X, True), plain.predict(X, True), rtol=0.01, atol=1e-3)


@pytest.mark.full
def test_jax_gives_the_fit_of_numpy():
    X, Y = mixed(list(LIKELIHOODS), 100)
    fits = [fit_mixed("ep", X, Y, options={"backend": name}) for name in ("numpy", "jax")]
    assert_allclose(fits[0].coef, fits[1].coef, atol=1e-3)


def test_lognormal_is_the_gaussian_fit_of_the_logs_with_correlated_noise_too():
    data = simulate(80, 6, 3, 2, noise_correlation=0.6)
    logs = fit("ep", data.X, data.Y, noise="correlated")
    raw = fit("ep", data.X, np.exp(data.Y), noise="correlated", likelihood="lognormal")
    known = data.Y_test * [np.nan, 1, 1]
    expected = np.exp(logs.predict_interval(data.X_test, given=known))
    assert_allclose(raw.predict_interval(data.X_test, given=np.exp(known)), expected, rtol=1e-6)
    score = logs.log_predictive(data.X_test, data.Y_test) - data.Y_test.mean()
    assert_allclose(raw.log_predictive(data.X_test, np.exp(data.Y_test)), score)


@pytest.mark.parametrize("shape", [(300, 30), (100, 300)], ids=["tall", "wide"])
def test_counts_from_zero_to_thousands_give_the_weights(shape):
    data = simulate(*shape, 3, 5, r_squared=0.75)
    counts = np.random.default_rng(0).poisson(np.exp(3 + data.X @ data.coef.T))
    assert counts.min() == 0 < 1000 < counts.max()
    posterior = fit("ep", data.X, counts, likelihood="poisson")
    assert_allclose(posterior.coef, data.coef, atol=0.08)


def test_student_t_ignores_wild_values_however_wild():
    data = simulate(200, 30, 3, 3, r_squared=0.7)
    wild = np.where(np.random.default_rng(0).random(data.Y.shape) < 0.02, [1e6, -50, 999], data.Y)
    fits = fit("ep", data.X, data.Y), fit("ep", data.X, wild, likelihood="student_t")
    clean, robust = (data.signal_error(posterior.predict(data.X_test)) for posterior in fits)
    assert robust < 1.5 * clean


def test_values_outside_a_range_name_their_row_and_methods_name_their_limits():
    X, Y = mixed(["poisson"], 30)
    for kind, value, need in [("poisson", 1.5, "whole numbers"), ("lognormal", 0, "values above")]:
        targets = Y + 1
        targets.iloc[7] = value
        with pytest.raises(ValueError, match=f"'poisson' of Y holds {value} in row 7.*{need}"):
            fit("ep", X, targets, likelihood=kind)
    with pytest.raises(ValueError, match=r'likelihood="poisson"\. fit_ep or fit_nuts can'):
        fit("vi", X, Y, likelihood="poisson")
    with pytest.raises(ValueError, match="order is not known"):
        fit("ep", X, np.resize(["low", "mid", "top"], 30), likelihood="ordinal")
    with pytest.raises(ValueError, match="Gaussian tasks only"):
        fit("ep", sbmtl.Statistics.from_data(X, Y + 1), None, likelihood="lognormal")
    with pytest.warns(UserWarning, match="Use negative_binomial"):
        fit("ep", X, 20 * Y, likelihood="poisson")


@pytest.mark.slow
def test_a_file_with_an_undefined_likelihood_opens_and_says_how_to_predict(tmp_path, monkeypatch):
    X, Y = mixed(["own"], 40)
    (posterior := fit_mixed("ep", X, Y)).save(tmp_path / "m.nc")
    monkeypatch.delitem(USER_DEFINED, "GammaTargets")
    assert_array_equal((loaded := sbmtl.load(tmp_path / "m.nc")).coef, posterior.coef)
    with pytest.raises(ValueError, match="define its class again"):
        loaded.predict(X)


def test_grades_in_words_are_the_fit_of_their_places():
    X, Y = mixed(["ordinal"], 200)
    words = Y["ordinal"].map({1: "low", 2: "fair", 3: "good", 5: "best"})
    ordered = pd.Categorical(words, ["low", "fair", "good", "best"], ordered=True)
    numbers = fit("ep", X, Y, likelihood="ordinal")
    posterior = fit("ep", X, pd.DataFrame({"ordinal": ordered}), likelihood="ordinal")
    probabilities = posterior.predict_levels(X)["ordinal"]
    assert_allclose(probabilities @ [1, 2, 3, 5], numbers.predict(X)[:, 0], atol=1e-3)
    seen = np.log(probabilities[range(200), ordered.codes]).mean()
    assert_allclose(posterior.log_predictive(X, words), seen)


def test_classes_have_probabilities_that_sum_to_one():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 6))
    y = np.array(["red", "blue", "green"])[(1.5 * X[:, :3] + rng.gumbel(size=(3000, 3))).argmax(1)]
    classifier = sbmtl.SparseMultiTaskClassifier().fit(X[:600], y[:600])
    probabilities, truth = classifier.predict_proba(X[600:]), np.exp(1.5 * X[600:, [1, 2, 0]])
    assert classifier.classes_.tolist() == ["blue", "green", "red"]
    assert_allclose(probabilities.sum(1), 1)
    peer = OneVsRestClassifier(LogisticRegression()).fit(X[:600], y[:600]).predict_proba(X[600:])
    truth /= truth.sum(1, keepdims=True)
    assert np.abs(probabilities - truth).mean() < 1.1 * np.abs(peer - truth).mean()
    assert classifier.score(X[600:], y[600:]) == np.mean(classifier.predict(X[600:]) == y[600:])
    seen = np.log(probabilities[y[600:, None] == classifier.classes_]).mean()
    assert_allclose(classifier.posterior_.log_predictive(X[600:], y[600:]), seen)

    both = pd.DataFrame({"colour": y, "big": X[:, 4] + rng.normal(size=3000) > 0})[:600]
    several = sbmtl.SparseMultiTaskClassifier().fit(X[:600], both)
    assert [own.shape for own in several.predict_proba(X[:5])] == [(5, 3), (5, 2)]
    assert several.score(X[:600], both) == np.mean(several.predict(X[:600]) == both)
    assert several.posterior_.task_names[::3] == ["colour=blue", "big"]


@pytest.fixture(scope="module")
def old():
    data = simulate(260, 100, 10, 8, r_squared=0.8)
    return data, fit("ep", data.X[:200], data.Y[:200, :9])


def test_a_related_task_needs_few_rows_and_only_the_saved_means(old, tmp_path):
    (data, posterior), errors = old, []
    posterior.save(tmp_path / "m.nc", means_only=True)
    shared, truth = sbmtl.load(tmp_path / "m.nc"), data.X_test @ data.coef[9]
    for rows in np.split(np.arange(200, 260), 4):
        new = shared.transfer(data.X[rows], data.Y[rows, 9])
        ridge = RidgeCV(np.logspace(-2, 5, 29)).fit(data.X[rows], data.Y[rows, 9])
        errors.append([np.mean((own.predict(data.X_test) - truth) ** 2) for own in (new, ridge)])
    assert np.divide(*np.sum(errors, 0)) < 0.4
    assert_array_equal(new.coef, posterior.transfer(data.X[rows], data.Y[rows, 9]).coef)
    new.save(tmp_path / "new.nc", row_level=True)
    assert_array_equal(
        sbmtl.load(tmp_path / "new.nc").predict(data.X, True), new.predict(data.X, True)
    )


def test_transfer_is_least_squares_with_many_rows_and_refuses_too_few():
    data = simulate(400, 3, 2, 1)
    posterior, y = fit("ep", data.X, data.Y), 7 + data.X @ [1, 2, -3] + data.Y[::-1, 0]
    new, design = posterior.transfer(data.X, y), np.column_stack([data.X, np.ones(400)])
    weights, (squares,) = np.linalg.lstsq(design, y)[:2]
    std = np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * squares / 396)
    assert_allclose(np.append(new.coef, new.intercept), weights, atol=0.3 * std.max())
    assert_allclose(new.coef_std[0], std[:3], rtol=0.1)
    with pytest.raises(ValueError, match="3 to 1,000 values"):
        posterior.transfer(data.X[:2], y[:2], likelihood="gaussian")
    with pytest.raises(ValueError, match=r"got Poisson\(\)"):
        posterior.transfer(data.X, y, likelihood="poisson")


def test_a_new_label_is_learnt_from_the_old_continuous_tasks(old):
    data, posterior = old
    labels = pd.Series(np.where(data.Y[200:, 9] > 0, "yes", "no"), name="ill")
    new = posterior.transfer(data.X[200:], labels)
    truth = stats.norm.cdf(data.X_test @ data.coef[9])
    alone = fit("ep", data.X[200:], labels, likelihood="probit")
    assert new.classes == {"ill": ("no", "yes")}
    errors = [np.mean((own.predict(data.X_test) - truth) ** 2) for own in (new, alone)]
    assert errors[0] < errors[1] / 2
