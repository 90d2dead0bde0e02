"""The multinomial probit likelihood must agree with simulated latent scores, and with SciPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import integrate, stats

import sbmtl
from sbmtl.models._likelihoods.largest_normal import draw_winner, winner_posterior

pytestmark = pytest.mark.usefixtures("float64")

CLASSES = sbmtl.likelihoods.Categorical()
MEAN = np.array([0.4, -1.0, 1.5, 0.0])
VARIANCE = np.array([0.3, 2.0, 0.1, 0.8])
NOISE = np.ones(4)
INDICATORS = np.eye(4)  # There is a row for each class.


def exact_probability(winner, mean, variance):
    """Integrate over the winner's value on a fine grid."""
    u = np.linspace(-40, 40, 4001)
    std = np.sqrt(variance)
    factors = stats.norm.cdf(u[:, None], mean, std)
    factors[:, winner] = stats.norm.pdf(u, mean[winner], std[winner])
    return integrate.trapezoid(factors.prod(1), u)


def exact_derivatives(winner, mean, variance, step=1e-3):
    """Give the gradient and the negative Hessian of the log probability, by central differences."""

    def at(shift):
        return np.log(exact_probability(winner, mean + shift, variance))

    steps = step * np.eye(len(mean))
    gradient = np.array([at(a) - at(-a) for a in steps]) / (2 * step)
    differences = [[at(a - b) + at(b - a) - at(a + b) - at(-a - b) for a in steps] for b in steps]
    return gradient, np.array(differences) / (2 * step) ** 2


@pytest.mark.parametrize(("n_classes", "spread"), [(3, 3.0), (6, 1.0), (100, 0.5)])
def test_probabilities_are_those_of_the_largest_normal(n_classes, spread):
    rng = np.random.default_rng(0)
    mean = rng.normal(0, spread, (1, 1, n_classes))
    variance = rng.uniform(0, 2, mean.shape)
    exact = [exact_probability(k, mean[0, 0], 1 + variance[0, 0]) for k in range(3)]

    predicted, _ = CLASSES._predict(mean, variance, np.ones(()))
    assert_allclose(predicted[0, 0, :3], exact, rtol=1e-3)
    assert predicted.sum() == pytest.approx(1)
    y = np.eye(3, n_classes)
    log_densities = CLASSES._log_predictive_density(y, mean[0], variance[0], np.ones(()))
    assert_allclose(log_densities, y * np.log(exact)[:, None], atol=2e-3)


def test_a_class_far_behind_has_a_finite_and_accurate_log_likelihood():
    f = np.array([-60.0, 0.0, -200.0])
    log_likelihood = CLASSES._log_prob(np.array([1.0, 0, 0]), f, np.ones(3))
    assert log_likelihood[0] == pytest.approx(stats.norm.logcdf(-60 / np.sqrt(2)))


@pytest.mark.parametrize("scale", [0.1, 1, 4])
def test_sites_match_the_tilted_moments_of_each_class(scale):
    variance = scale * VARIANCE
    for winner in (1, 2):
        score, information = exact_derivatives(winner, MEAN, 1 + variance)
        tilted_variance = variance - variance**2 * np.diag(information)
        matched = CLASSES._match_site(INDICATORS[winner], MEAN + variance * score, variance, NOISE)
        assert_allclose(matched[0], score, rtol=0.02, atol=1e-4)
        assert_allclose(matched[1], 1 / tilted_variance - 1 / variance, rtol=0.03, atol=3e-3)


def test_total_information_is_the_weighted_sum_of_the_negative_hessians():
    sample_weights = np.array([2.0, 0.5])
    hessians = [exact_derivatives(winner, MEAN, 1 + VARIANCE)[1] for winner in (0, 1)]
    posterior = winner_posterior(INDICATORS[:2] > 0, MEAN, 1 + VARIANCE)
    expected = np.tensordot(sample_weights, hessians, 1)
    assert_allclose(posterior.total_information(sample_weights), expected, atol=1e-4)


def test_latent_moments_and_draws_are_those_of_the_scores_in_which_the_class_wins():
    rng = np.random.default_rng(0)
    latent = rng.normal(MEAN, 1, (400_000, 4))
    wins = latent.argmax(1) == 3
    mean, variance, entropy = CLASSES._latent_moments(INDICATORS[3], MEAN, NOISE)
    assert_allclose(mean, latent[wins].mean(0), atol=0.02)
    assert_allclose(variance, latent[wins].var(0), atol=0.02)
    log_densities = stats.norm.logpdf(latent[wins], MEAN).sum(1) - np.log(wins.mean())
    assert entropy.sum() == pytest.approx(-log_densities.mean(), abs=0.03)

    drawn = draw_winner(rng, np.tile(INDICATORS[3] > 0, (5000, 1)), np.tile(MEAN, (5000, 1)))
    assert stats.ks_2samp(drawn[:, 0], latent[wins, 3]).pvalue > 0.01


def test_quantiles_and_the_expected_log_likelihood_agree_with_draws_of_f():
    variance = VARIANCE / 4
    f = np.random.default_rng(0).normal(MEAN, np.sqrt(variance), (4000, 1, 4))
    log_probabilities = CLASSES._log_prob(INDICATORS, f, NOISE).sum(2)
    for proportion in (0.05, 0.95):
        quantile = CLASSES._quantile(proportion, MEAN[None, None], variance, NOISE)
        expected = np.quantile(np.exp(log_probabilities), proportion, axis=0)
        assert_allclose(quantile[0], expected, atol=0.02)

    bound = CLASSES._expected_log_likelihood(INDICATORS, MEAN, variance, NOISE).sum(1)
    shortfall = log_probabilities.mean(0) - bound
    assert ((shortfall > -0.02) & (shortfall < 0.25)).all()


def test_a_common_shift_of_the_draws_changes_no_probability():
    rng = np.random.default_rng(0)
    f = rng.normal(MEAN, np.sqrt(VARIANCE), (20_000, 1, 4)) + rng.normal(0, 5, (20_000, 1, 1))
    predicted, _ = CLASSES._predict(f, np.zeros(()), NOISE)
    exact = [exact_probability(k, MEAN, 1 + VARIANCE) for k in range(4)]
    assert_allclose(predicted[0, 0], exact, atol=0.01)


def test_the_constant_fit_gives_the_classes_their_frequencies():
    frequencies = np.array([0.6, 0.39, 0.009, 0.001])
    f, _ = CLASSES._constant_fit(frequencies, np.zeros(4), np.full(4, 1e7))
    assert_allclose([exact_probability(k, f, NOISE) for k in range(4)], frequencies, rtol=1e-3)


@pytest.mark.slow
def test_the_program_simulates_and_scores_one_class_in_each_row():
    model = sbmtl.Model(
        sbmtl.priors.Laplace(chi=2.0), rank=0, likelihood=["gaussian"] + 3 * ["categorical"]
    )
    X = np.random.default_rng(0).normal(size=(6, 2))

    def simulate():
        trace = handlers.trace(handlers.seed(model, 0)).get_trace(X, n_tasks=4)
        return {name: site["value"] for name, site in trace.items() if site["type"] == "sample"}

    sites = jax.tree.map(np.array, jax.jit(simulate)())
    Y = sites.pop("Y")
    assert (np.sort(Y[:, 1:]) == [0, 0, 1]).all()

    without_class = Y.copy()
    without_class[0, 1:] = np.nan
    score = jax.jit(lambda Y: log_density(model, (X, Y), {}, sites)[0])
    f = X[0] @ sites["W"][1:].T + sites["mu"][1:]
    expected = np.log(exact_probability(Y[0, 1:].argmax(), f, np.ones(3)))
    assert score(Y) - score(without_class) == pytest.approx(expected, abs=1e-4)

    Y[2, 1:] = 1
    with pytest.raises(ValueError, match=r"single 1.*row 2"):
        model(X, Y)
