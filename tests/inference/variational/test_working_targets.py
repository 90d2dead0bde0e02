"""Tests of the guide "groups" and of screening on targets that are not all observed Gaussians."""

import re

import numpy as np
import pandas as pd
import pytest
from helpers import GammaTargets
from numpy.testing import assert_allclose
from scipy import sparse, stats
from scipy.special import logsumexp
from sklearn.linear_model import PoissonRegressor

import sbmtl
from sbmtl import Model, SparseMultiTaskClassifier, SparseMultiTaskRegressor, priors
from sbmtl.inference import choose_method

SPARSE_PRIOR = priors.VarianceGamma()
QUICKLY = {"guide": "groups", "start": "ard", "tol": 1e-5}


@pytest.fixture
def screening(monkeypatch):
    monkeypatch.setattr(choose_method, "MIN_WORK_FOR_SCREENING", 0)


def polygenic_traits(heritability, noise_correlation, shape=(400, 1000, 12)):
    """Simulate genotypes, and traits of unit variance on which every variant has a tiny effect."""
    n_rows, n_features, n_tasks = shape
    rng = np.random.default_rng(0)
    X = rng.binomial(2, 0.3, (n_rows, n_features)).astype(float)
    genetic = stats.zscore(X) @ rng.normal(size=(n_features, n_tasks)) / n_features**0.5
    noise = noise_correlation**0.5 * rng.normal(size=(n_rows, 1))
    noise = noise + (1 - noise_correlation) ** 0.5 * rng.normal(size=(n_rows, n_tasks))
    return X, heritability**0.5 * genetic + (1 - heritability) ** 0.5 * noise


def mean_heritability(estimator):
    explained = estimator.posterior_.explained_variance()
    return (explained["selected"] + explained["background"]).mean()


def mean_correlation(covariance):
    std = np.sqrt(np.diag(covariance))
    return (covariance / np.outer(std, std))[np.triu_indices(len(std), 1)].mean()


@pytest.mark.usefixtures("screening")
@pytest.mark.parametrize("noise", ["correlated", pytest.param("per_task", marks=pytest.mark.slow)])
def test_missing_traits_keep_their_heritability(noise):
    X, Y = polygenic_traits(heritability=0.5, noise_correlation=0.0)
    Y[np.random.default_rng(1).random(Y.shape) < 0.3] = np.nan
    estimator = SparseMultiTaskRegressor(noise=noise).fit(X, Y)
    assert mean_heritability(estimator) == pytest.approx(0.5, abs=0.1)


@pytest.mark.slow
@pytest.mark.usefixtures("screening")
@pytest.mark.parametrize("heritability", [0.0, 0.5])
def test_the_noise_that_labels_share_is_not_taken_for_heritability(heritability):
    X, latent = polygenic_traits(heritability, noise_correlation=0.7)
    estimator = SparseMultiTaskClassifier().fit(X, latent > 0)
    assert mean_heritability(estimator) == pytest.approx(heritability, abs=0.2)
    if not heritability:
        assert mean_correlation(estimator.posterior_.noise_covariance) == pytest.approx(
            0.7, abs=0.1
        )


@pytest.mark.slow
@pytest.mark.usefixtures("screening")
def test_screened_counts_are_predicted_alike_from_sparse_and_dense_features():
    X, latent = polygenic_traits(heritability=0.5, noise_correlation=0.0, shape=(150, 200, 2))
    counts = np.random.default_rng(1).poisson(np.exp(X[:, :1] + 0.7 * latent))
    estimator = SparseMultiTaskRegressor(likelihood="negative_binomial")
    from_dense = estimator.fit(X, counts).predict(X)
    assert estimator.posterior_.method == "vi"
    assert estimator.support_.nonzero()[0].tolist() == [0]
    assert_allclose(from_dense.mean(0), counts.mean(0), rtol=0.11)
    assert_allclose(estimator.fit(sparse.csr_array(X), counts).predict(X), from_dense, rtol=1e-3)


def test_counts_with_an_exposure_have_the_weights_of_a_poisson_regression():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(300, 2)), columns=["a", "b"])
    years = rng.lognormal(size=300)
    counts = rng.poisson(years * np.exp(1 + X @ [0.8, -0.5]))
    model = Model(SPARSE_PRIOR, likelihood="poisson", exposure="years")
    vi = sbmtl.fit_vi(model, X.assign(years=years), counts, **QUICKLY)
    regression = PoissonRegressor(alpha=0, tol=1e-8).fit(X, counts / years, sample_weight=years)
    assert_allclose(vi.coef.ravel(), regression.coef_, atol=0.005)


def test_student_t_noise_ignores_outliers():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 3))
    y = X[:, 0] + 0.2 * rng.normal(size=150)
    y[np.argsort(X[:, 1])[-8:]] += 20
    vi = sbmtl.fit_vi(Model(SPARSE_PRIOR, likelihood="student_t"), X, y, **QUICKLY)
    assert_allclose(vi.coef.ravel(), [1, 0, 0], atol=0.06)


def test_the_elbo_of_labels_that_share_noise_is_just_below_their_evidence():
    """No feature can act, so the evidence is an integral over the two intercepts."""
    rng = np.random.default_rng(0)
    noise = np.array([[1, 0.6], [0.6, 1]])
    labels = rng.multivariate_normal([0.3, -0.4], noise, 60) > 0
    no_effects = priors.StudentT(omega=1e3, phi=1e-6)
    model = Model(no_effects, likelihood="probit", noise_variance=noise, task_covariance=np.eye(2))
    vi = sbmtl.fit_vi(model, rng.normal(size=(60, 1)), labels, **QUICKLY)

    # The noise is a shared factor plus independent parts, and the factor is integrated out.
    grid, spacing = np.linspace(-2, 2, 81, retstep=True)
    factors, factor_weights = np.polynomial.hermite_e.hermegauss(30)
    is_positive = stats.norm.cdf((grid[:, None] + 0.6**0.5 * factors) / 0.4**0.5)
    by_label = [1 - is_positive, is_positive]
    log_prior = stats.norm(0, 5).logpdf(grid) + np.log(spacing)
    log_joint = log_prior[:, None] + log_prior
    for first, second in labels.astype(int):
        probabilities = by_label[first] * factor_weights @ by_label[second].T
        log_joint += np.log(probabilities / factor_weights.sum())
    assert 0 < logsumexp(log_joint) - vi.elbo[-1] < 1

    with pytest.raises(AttributeError, match='noise="per_task"'):
        _ = vi.guide


@pytest.mark.slow
def test_vi_converges_on_separable_labels():
    X = np.random.default_rng(0).normal(size=(260, 3))
    labels = X[:, :2] > 0
    vi = sbmtl.fit_vi(Model(SPARSE_PRIOR, likelihood="probit"), X[:60], labels[:60], start="ard")
    assert vi.converged
    assert len(vi.elbo) < 600
    assert ((vi.predict(X[60:]) > 0.5) == labels[60:]).mean() > 0.95


def test_the_papers_guides_refuse_counts_with_advice():
    X = np.random.default_rng(0).normal(size=(20, 2))
    with pytest.raises(ValueError, match=r'such as that of a count\. Use guide="groups"'):
        sbmtl.fit_vi(Model(SPARSE_PRIOR, likelihood="poisson"), X, np.arange(20), guide="joint")


@pytest.mark.full
def test_a_users_own_likelihood_gives_the_weights_of_ep():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 4))
    Y = rng.gamma(4, np.exp(X[:, :1] * [0.6, -0.4] + 0.3 * rng.normal(size=(200, 1))) / 4)
    model = Model(SPARSE_PRIOR, likelihood=GammaTargets())
    vi = sbmtl.fit_vi(model, X, Y, **QUICKLY)
    ep = sbmtl.fit_ep(model, X, Y)
    assert_allclose(vi.coef, ep.coef, atol=0.02)
    assert_allclose(vi.coef_std[:, 0], ep.coef_std[:, 0], rtol=0.2)


@pytest.mark.parametrize(
    ("likelihood", "shape", "is_screened"),
    [
        ("gaussian", (450, 6000), True),
        ("gaussian", (450, 4000), False),
        ("probit", (450, 6000), False),
        ("poisson", (1000, 10_000), True),
    ],
)
def test_screening_starts_later_for_targets_that_are_not_gaussian(likelihood, shape, is_screened):
    model = Model(SPARSE_PRIOR, likelihood=likelihood)
    assert choose_method.is_for_screening(model, sparse.csr_array(shape)) == is_screened


@pytest.mark.slow
def test_vi_settles_on_labels_with_a_few_positive_rows_among_rare_features():
    rng = np.random.default_rng(0)
    n_rows, n_features, n_tasks = 800, 250, 10
    # Some documents are far longer than others, so many rare words meet in the same few rows.
    X = (rng.random((n_rows, n_features)) < 0.01 * rng.lognormal(0, 1.2, (n_rows, 1))).astype(float)
    effects = np.zeros((n_features, n_tasks))
    effects[:4, :2] = 2
    noise = 0.6 * rng.normal(size=(n_rows, 1)) + 0.8 * rng.normal(size=(n_rows, n_tasks))
    latent = X @ effects + 0.03 * X.sum(1, keepdims=True) + noise
    Y = (latent > [1.0] * 2 + [2.7] * 8).astype(int)
    training, test = slice(400), slice(400, None)

    def test_loss(method):
        classifier = SparseMultiTaskClassifier(method=method).fit(X[training], Y[training])
        assert classifier.converged_
        probabilities = classifier.posterior_.predict(X[test])
        return -np.log(np.where(Y[test], probabilities, 1 - probabilities)).mean()

    assert test_loss("vi") < 1.03 * test_loss("ep")


def test_screening_keeps_few_features_even_where_effects_are_common(screening):
    data = sbmtl.datasets.simulate(200, 800, 10, 16, r_squared=0.7)
    posterior = SparseMultiTaskRegressor().fit(data.X, data.Y).posterior_
    (notice,) = [notice for notice in posterior.notices if "with screening" in notice]
    assert int(re.search(r"for the (\d+) most", notice)[1]) < 200
    assert posterior.support()[data.coef.any(0)].sum() >= 14
