"""Every method must fit classes as one multinomial target, with calibrated probabilities."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import sbmtl
from sbmtl import priors
from sbmtl._report.meaning import describe_effect
from sbmtl.inference.public import fit_of
from sbmtl.models._arrays import correlation_of

MODEL = sbmtl.Model(priors.SpikeAndSlab(), likelihood="categorical", task_specific=True)


def probit_classes(n_rows, n_classes=4, n_features=6, size=1.5, seed=0):
    """Simulate X and the classes of a multinomial probit, in which three features act."""
    rng = np.random.default_rng(seed)
    W = rng.normal(0, size, (3, n_classes))
    X = rng.normal(size=(n_rows, n_features))
    return X, rng.normal(X[:, :3] @ W).argmax(1)


def test_clear_classes_have_calibrated_probabilities_and_the_log_loss_of_a_multinomial():
    X, y = probit_classes(4000, n_classes=5)
    classifier = sbmtl.SparseMultiTaskClassifier().fit(X[:500], y[:500])
    probabilities = classifier.predict_proba(X[500:])
    accuracy = classifier.score(X[500:], y[500:])
    assert probabilities.max(1).mean() == pytest.approx(accuracy, abs=0.03)
    peer = LogisticRegression().fit(X[:500], y[:500]).predict_proba(X[500:])
    assert log_loss(y[500:], probabilities) < 1.01 * log_loss(y[500:], peer)

    is_uncertain = probabilities[:50] > 0.01
    lower, upper = classifier.posterior_.predict_interval(X[500:550])
    assert ((lower < probabilities[:50]) & (probabilities[:50] < upper))[is_uncertain].all()


def test_a_feature_that_favours_one_class_counts_against_the_others():
    """The weights of the classes sum to zero, as only their differences can be known."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 20))
    y = rng.normal(X[:, [0]] * [0, 0, 1, 0, 0]).argmax(1)
    posterior = sbmtl.SparseMultiTaskClassifier().fit(X, y).posterior_
    signals = posterior.signals()
    assert [list(features) for features in signals.features] == [["x0"]]
    assert "y0=2" in signals.tasks.iloc[0]
    assert np.sign(posterior.coef[:, 0]).tolist() == [-1, -1, 1, -1, -1]
    assert len(signals.tasks.iloc[0]) == (posterior.lfsr[:, 0] < 0.05).sum()


@pytest.mark.slow
def test_weights_count_as_copies_and_missing_classes_as_absent_rows():
    X, y = probit_classes(240, size=0.8)
    sample_weight = np.resize([1, 2], 240)
    is_missing = np.arange(240) % 3 == 0
    weighted = sbmtl.fit_ep(MODEL, X, np.where(is_missing, np.nan, y), sample_weight=sample_weight)
    rows = np.repeat(np.flatnonzero(~is_missing), sample_weight[~is_missing])

    copied = sbmtl.fit_ep(MODEL, X[rows], y[rows])
    assert_allclose(weighted.predict(X), copied.predict(X), atol=0.04)


@pytest.fixture(scope="module")
def two_classifications_and_two_measurements():
    """Return X, and a frame whose two measurements share their noise."""
    X, colour = probit_classes(200, n_classes=3)
    rng = np.random.default_rng(1)
    shape = rng.normal(X[:, 2:]).argmax(1)
    sizes = X[:, :2] + rng.normal(size=(200, 1)) + rng.normal(0, 0.5, (200, 2))
    Y = pd.DataFrame({"colour": colour, "shape": shape, "a": sizes[:, 0], "b": sizes[:, 1]})
    return X, Y


@pytest.mark.parametrize(
    ("method", "options"),
    [
        pytest.param("ep", {}, marks=pytest.mark.slow),
        pytest.param("ep", {"backend": "jax"}, marks=pytest.mark.full),
        pytest.param("gibbs", {"chains": 2}, marks=pytest.mark.full),
    ],
)
def test_classes_beside_other_targets_share_no_noise_and_survive_saving(
    two_classifications_and_two_measurements, method, options, tmp_path
):
    X, Y = two_classifications_and_two_measurements
    likelihood = ["categorical", "categorical", "gaussian", "gaussian"]
    model = sbmtl.Model(priors.Laplace(), rank=1, likelihood=likelihood, noise="correlated")
    posterior = getattr(sbmtl, f"fit_{method}")(model, X, Y, progress=False, **options)

    correlation = correlation_of(posterior.noise_covariance)
    assert_array_equal(correlation[:7], np.eye(7, 9))
    assert correlation[7, 8] == pytest.approx(0.8, abs=0.08)

    probabilities = np.asarray(posterior.predict(X))[:, :7]
    assert_allclose(np.add.reduceat(probabilities, [0, 3], axis=1), 1)
    given = posterior.predict(X, given=Y.assign(colour=np.nan, b=np.nan))
    assert_allclose(np.asarray(given)[:, :3], probabilities[:, :3], atol=0.03)

    posterior.save(tmp_path / "model.nc")
    loaded = sbmtl.load(tmp_path / "model.nc")
    assert_allclose(np.asarray(loaded.predict(X))[:, :7], probabilities, atol=0.03)
    simulated = posterior.to_arviz(X, Y, draws=8).posterior_predictive["Y"].values
    assert (np.add.reduceat(simulated[..., :7], [0, 3], axis=-1) == 1).all()


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:NUTS did not converge")  # The chain is brief.
def test_nuts_gives_classes_no_share_in_the_noise(two_classifications_and_two_measurements):
    X, Y = two_classifications_and_two_measurements
    likelihood = ["categorical", "categorical", "gaussian", "gaussian"]
    model = sbmtl.Model(priors.Laplace(), rank=1, likelihood=likelihood, noise="correlated")
    posterior = sbmtl.fit_nuts(model, X[:80], Y[:80], chains=1, warmup=40, draws=20, progress=False)
    correlation = correlation_of(posterior.noise_covariance)
    assert_array_equal(correlation[:7], np.eye(7, 9))
    assert correlation[7, 8] == pytest.approx(0.8, abs=0.15)


@pytest.mark.full
def test_a_hundred_small_classes_are_fitted_with_no_false_alarm():
    X, y = probit_classes(1500, n_classes=100, size=0.4)
    classifier = sbmtl.SparseMultiTaskClassifier().fit(X[:700], y[:700])
    assert not any("curved" in notice for notice in classifier.posterior_.notices)
    rows = 700 + np.flatnonzero(np.isin(y[700:], y[:700]))
    losses = [
        log_loss(y[rows], estimator.predict_proba(X[rows]), labels=classifier.classes_)
        for estimator in (classifier, LogisticRegression().fit(X[:700], y[:700]))
    ]
    assert losses[0] < losses[1]


def test_a_fixed_noise_cannot_correlate_classes():
    X, y = probit_classes(40, n_classes=3)
    model = sbmtl.Model(priors.Laplace(), likelihood="categorical", noise_variance=np.eye(3) + 0.5)
    with pytest.raises(ValueError, match="cannot correlate a class"):
        sbmtl.fit_ep(model, X, y)


def importance_sampled_contrasts(x, y, n_draws=100_000):
    """Give the posterior mean and standard deviation of three classes' centred weights on x.

    The prior is a multivariate Student-t. With three classes, a row's likelihood is that of a
    bivariate normal, which Owen's T function gives exactly.
    """
    rng = np.random.default_rng(0)
    # This is an orthonormal basis of the contrasts. The common shifts integrate out.
    basis = np.linalg.svd(np.ones((1, 3)))[2][1:]
    proposal = stats.multivariate_t(np.zeros(4), np.diag([0.5, 0.5, 0.1, 0.1]), df=5, seed=rng)
    draws = proposal.rvs(n_draws)
    weights, intercepts = draws[:, :2] @ basis, draws[:, 2:] @ basis
    log_ratios = stats.multivariate_t(np.zeros(2), np.eye(2), df=6).logpdf(draws[:, :2])
    log_ratios += stats.norm.logpdf(draws[:, 2:], 0, 5).sum(1) - proposal.logpdf(draws)
    for value, observed in zip(x, y, strict=True):
        f = weights * value + intercepts
        h, k = (f[:, [observed]] - np.delete(f, observed, 1)).T / np.sqrt(2)
        tails = special.owens_t(h, (k / h - 0.5) / 0.75**0.5)
        tails += special.owens_t(k, (h / k - 0.5) / 0.75**0.5)
        probability = (special.ndtr(h) + special.ndtr(k) - (h * k < 0)) / 2 - tails
        log_ratios += np.log(probability.clip(1e-300))
    masses = special.softmax(log_ratios)
    mean = masses @ weights
    return mean, np.sqrt(masses @ (weights - mean) ** 2)


@pytest.mark.full
@pytest.mark.parametrize(
    ("method", "options", "tolerance"),
    [
        ("ep", {}, 0.06),
        ("gibbs", {"chains": 2, "draws": 3000}, 0.03),
        ("nuts", {"chains": 1, "warmup": 300, "draws": 2000}, 0.03),
    ],
)
def test_each_method_agrees_with_importance_sampling(method, options, tolerance):
    rng = np.random.default_rng(0)
    x = stats.zscore(rng.normal(size=50))
    y = rng.normal(np.outer(x, [0.8, 0, -0.5])).argmax(1)
    model = sbmtl.Model(
        priors.StudentT(omega=3.0, phi=6.0), task_covariance=np.eye(3), likelihood="categorical"
    )
    posterior = getattr(sbmtl, f"fit_{method}")(model, x[:, None], y, progress=False, **options)
    mean, std = importance_sampled_contrasts(x, y)
    assert_allclose(posterior.coef[:, 0], mean, atol=tolerance)
    if method != "ep":  # EP's independent classes give a weight more variance than its contrast.
        assert_allclose(posterior.coef_std[:, 0], std, rtol=0.1)


@pytest.mark.full
def test_transfer_fits_new_classes_as_one_target():
    """From 60 rows, one fit can be overconfident by chance, so calibration is judged over five."""
    overconfidence = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(2000, 10))
        W = rng.normal(0, 1.5, (3, 4))
        old = sbmtl.fit_ep(sbmtl.Model(priors.Laplace()), X[:100], rng.normal(X[:100, :3] @ W))
        y = np.array(list("abcd"))[rng.normal(X[:, :3] @ W).argmax(1)]
        probabilities = old.transfer(X[:60], y[:60]).predict(X[60:])
        accuracy = np.mean(np.array(list("abcd"))[probabilities.argmax(1)] == y[60:])
        overconfidence.append(probabilities.max(1).mean() - accuracy)
        peer = LogisticRegression().fit(X[:60], y[:60]).predict_proba(X[60:])
        assert log_loss(y[60:], probabilities) < log_loss(y[60:], peer)
    assert abs(np.mean(overconfidence)) < 0.025


def test_the_report_gives_the_change_in_a_class_that_the_fit_predicts():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(2, size=800), rng.normal(size=800)])
    y = rng.normal(X @ [[1, -1, 0], [0, 0, 0.5]]).argmax(1)
    posterior = sbmtl.SparseMultiTaskClassifier().fit(X, y).posterior_
    row = {"task": "y0=0", "feature": "x0", "lower": 0.5, "upper": 1.5}
    sentence = describe_effect(fit_of(posterior), row | {"coef": posterior.coef[0, 0]})
    stated = np.array(re.findall(r"([\d.]+)%", sentence)[:2], float) / 100
    predicted = [posterior.predict(X * [0, 1] + [x, 0])[:, 0].mean() for x in (0, 1)]
    assert_allclose(stated, predicted, atol=0.05)


@pytest.mark.slow
def test_ep_settles_quickly_when_each_class_has_a_feature_of_its_own():
    rng = np.random.default_rng(2)
    X = rng.normal(size=(3500, 60))
    y = (2.5 * X[:, :10] + rng.gumbel(size=(3500, 10))).argmax(1)
    classifier = sbmtl.SparseMultiTaskClassifier().fit(X[:500], y[:500])
    assert classifier.posterior_.status.n_iter < 50
    confidence = classifier.predict_proba(X[500:]).max(1).mean()
    assert confidence == pytest.approx(classifier.score(X[500:], y[500:]), abs=0.03)
