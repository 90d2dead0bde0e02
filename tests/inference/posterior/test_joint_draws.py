"""Exported draws of γ and W are those of the declared posterior, jointly and below the grid."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import LogNormal, fit, small_problem
from numpy.testing import assert_allclose
from scipy import stats
from scipy.integrate import cumulative_trapezoid

import sbmtl
from sbmtl import priors
from sbmtl.inference.posterior.arviz import draws_of_groups
from sbmtl.inference.posterior.shrinkage import mean_shrinkage
from sbmtl.inference.public import fit_of
from sbmtl.models.priors import DescribedPrior

N_ROWS = 40
DRAWS = ("chain", "draw")
LOG_GAMMA = np.linspace(-12, 400, 40_001)


def orthogonal_problem():
    """Give two tasks and four orthogonal features, for which EP and the guide are exact."""
    rng = np.random.default_rng(0)
    columns = np.column_stack([np.ones(N_ROWS), rng.normal(size=(N_ROWS, 4))])
    X = np.linalg.qr(columns)[0][:, 1:] * N_ROWS**0.5
    return X, X @ [[1, -0.8], [0.3, 0.2], [0, 0], [0, 0]] + rng.normal(size=(N_ROWS, 2))


X, Y = orthogonal_problem()
KNOWN = {"task_covariance": np.eye(2), "noise_variance": 1.0, "noise": "shared"}


def fit_known(method, prior, **declaration):
    options = {"vi": {"guide": "groups"}, "gibbs": {"draws": 500}}.get(method)
    declaration = KNOWN | {"standardize": False} | declaration
    return fit(method, X, Y, options=options, prior=prior, **declaration)


def flat(draws, name):
    return np.concatenate(draws[name].values)


def exact_density(log_prior, feature):
    """Give the posterior density of a feature's ln γ, by quadrature."""
    std = np.sqrt(np.exp(-LOG_GAMMA) + 1 / N_ROWS)
    estimates = X[:, feature] @ Y / N_ROWS
    density = np.exp(log_prior + stats.norm.logpdf(estimates[:, None], 0, std).sum(0))
    return density / np.trapezoid(density, LOG_GAMMA)


def distance_from(density, draws):
    """Give the Kolmogorov distance of some draws of ln γ from a density."""
    cdf = cumulative_trapezoid(density, LOG_GAMMA, initial=0)
    return stats.kstest(draws, lambda values: np.interp(values, LOG_GAMMA, cdf)).statistic


def variance_gamma(shape, rate):
    return -shape * LOG_GAMMA - rate * np.exp(-LOG_GAMMA)


@pytest.mark.parametrize("method", ["ep", "vi", pytest.param("gibbs", marks=pytest.mark.slow)])
def test_gamma_weights_and_shrinkage_are_those_of_quadrature(method):
    weights = np.array([1, 1, 0.5, 2])
    prior = priors.VarianceGamma(omega=-0.1, chi=2.0)
    posterior = fit_known(method, prior, prior_weights=weights)
    draws = posterior.to_arviz()["posterior"]
    shrinkage = 1 / (1 + N_ROWS * np.exp(-LOG_GAMMA))

    for feature, weight in enumerate(weights):
        density = exact_density(variance_gamma(0.1 * weight, 1.0), feature)
        assert distance_from(density, flat(draws, "log_gamma")[:, feature]) < 0.06
        expected = np.trapezoid(density * shrinkage, LOG_GAMMA)
        assert flat(draws, "shrinkage")[:, feature].mean() == pytest.approx(expected, abs=0.03)
        assert mean_shrinkage(fit_of(posterior))[feature] == pytest.approx(expected, abs=0.03)

        # Given γ a weight is normal. The sampler holds it at zero if γ is below the grid.
        variance = 1 / (N_ROWS + flat(draws, "gamma")[:, [feature]])
        z = (flat(draws, "W")[..., feature] - variance * (X[:, feature] @ Y)) / variance**0.5
        is_checked = (variance[:, 0] > 1e-4) | (method != "gibbs")
        for of_task in z[is_checked].T:
            assert stats.kstest(of_task, "norm").pvalue > 1e-3


@pytest.mark.slow
def test_each_part_of_a_prior_has_its_own_tail():
    prior = priors.ByGroup(
        {2: LogNormal(location=17.0), 3: priors.GIG(omega=0.05, chi=1.0, phi=1e-12)},
        default=priors.Laplace(chi=2.0),
    )
    log_gamma = flat(fit_known("ep", prior).to_arviz()["posterior"], "log_gamma")
    gamma = np.exp(LOG_GAMMA)
    log_priors = {
        2: stats.norm.logpdf(LOG_GAMMA, 17, 2),
        3: 0.05 * LOG_GAMMA - (1 / gamma + 1e-12 * gamma) / 2,
    }
    for feature, log_prior in log_priors.items():
        assert distance_from(exact_density(log_prior, feature), log_gamma[:, feature]) < 0.04


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*did not converge")  # any draws will do
def test_the_samplers_tail_follows_each_draws_hyperparameters():
    draws = fit_known("gibbs", priors.VarianceGamma(chi=2.0)).to_arviz()["posterior"]
    # Far below the grid, the excess of ln γ is exponential with the rate −ω.
    excess = flat(draws, "log_gamma") - 20
    standardized = (-flat(draws, "omega")[:, None] * excess)[excess > 0]
    assert len(standardized) > 100
    assert stats.kstest(standardized, "expon").pvalue > 1e-3


@pytest.mark.parametrize("method", ["ep", "vi"])
def test_a_group_that_is_switched_off_has_no_scale_and_no_weights(method):
    posterior = fit_known(method, priors.SpikeAndSlab(inclusion=0.3, scale=0.5))
    draws = posterior.to_arviz()["posterior"]
    is_off = flat(draws, "scale") == 0
    assert_allclose(1 - is_off.mean(0), fit_of(posterior).estimates.pip, atol=0.03)
    assert (flat(draws, "shrinkage")[is_off] == 1).all()
    assert not flat(draws, "W")[:, 0][is_off].any()
    slab = stats.norm(-2 * np.log(0.5), 1)
    assert stats.kstest(flat(draws, "log_gamma")[is_off], slab.cdf).pvalue > 1e-3


EXTRAS = {"background": True, "task_specific": True}


@pytest.mark.parametrize(
    ("method", "extras"),
    [
        ("ep", {}),
        pytest.param("ep", EXTRAS, marks=pytest.mark.slow),
        pytest.param("vi", {}, marks=pytest.mark.slow),
        pytest.param("vi", EXTRAS, marks=pytest.mark.full),
    ],
)
def test_draws_of_all_groups_or_a_few_have_the_reported_moments(method, extras, tmp_path):
    data = sbmtl.datasets.simulate(80, 12, 3, 2, seed=1)
    targets = data.Y + np.outer(data.X[:, 7], [0.6, 0, 0])
    options = {"guide": "groups"} if method == "vi" else None
    declaration = {"groups": [0, 1, 0, 2, 3, 4, 5, 6, 7, 7, 7, 8], "covariates": [11], **extras}
    prior = priors.SpikeAndSlab()
    posterior = fit(method, data.X, targets, options=options, prior=prior, **declaration)
    posterior.save(tmp_path / "default.nc")
    posterior.save(tmp_path / "whole.nc", row_level=True)
    whole = sbmtl.load(tmp_path / "whole.nc")
    xr.testing.assert_equal(posterior.to_arviz(draws=8), whole.to_arviz(draws=8))
    std = fit_of(posterior).preprocessing.user_scale(fit_of(posterior).estimates.std)

    for each in (posterior, sbmtl.load(tmp_path / "default.nc")):
        few = draws_of_groups(fit_of(each), [7, 6, 0], draws=8000)
        assert list(few["feature"]) == ["x8", "x9", "x10", "x7", "x0", "x2"]
        covariate = draws_of_groups(fit_of(each), [], features=[11], draws=8000)
        everything = each.to_arviz(draws=8000)["posterior"]
        for draws in (everything, few, covariate):
            features = [posterior.feature_names.index(name) for name in draws["feature"].values]
            assert_allclose(draws["W"].mean(DRAWS), posterior.coef[:, features], atol=0.01)
            assert_allclose(draws["W"].std(DRAWS), std[:, features], rtol=0.08, atol=0.008)
        shrinkage = mean_shrinkage(fit_of(each))
        assert_allclose(everything["shrinkage"].mean(DRAWS), shrinkage, atol=0.02)
        assert_allclose(few["shrinkage"].mean(DRAWS), shrinkage[[7, 6, 0]], atol=0.02)


def test_correlated_features_keep_their_correlation_under_ep():
    features = X @ np.linalg.cholesky(0.9 ** np.abs(np.subtract.outer(range(4), range(4)))).T
    posterior = fit("ep", features, Y, prior=priors.Laplace(chi=8.0), standardize=False, **KNOWN)

    # The reference is importance sampling of γ from its prior, with W integrated out.
    variances = np.random.default_rng(0).exponential(1 / 4, (20_000, 4))
    covariances = np.linalg.inv(features.T @ features + np.eye(4) / variances[:, None])
    scores = features.T @ Y
    means = covariances @ scores
    log_weights = np.linalg.slogdet(covariances)[1] - np.log(variances).sum(1)
    weights = np.exp(log_weights + (scores * means).sum((1, 2)) / 2)
    expected = np.cov(means[..., 0].T, aweights=weights) + np.average(covariances, 0, weights)
    expected_correlation = expected / np.sqrt(np.outer(*[np.diag(expected)] * 2))

    for draws in (posterior.to_arviz()["posterior"], draws_of_groups(fit_of(posterior), [0, 1])):
        correlation = np.corrcoef(flat(draws, "W")[:, 0].T)
        assert correlation[0, 1] == pytest.approx(expected_correlation[0, 1], abs=0.1)
    assert expected_correlation[0, 1] < -0.5


def test_the_likelihood_of_eps_draws_is_that_of_its_fit_when_features_are_collinear():
    features = X @ np.linalg.cholesky(0.99 + 0.01 * np.eye(4)).T
    targets = 3 * features[:, :1] + 0.3 * (Y - X @ np.linalg.lstsq(X, Y)[0])
    posterior = fit("ep", features, targets)
    log_likelihood = posterior.to_arviz(features, targets)["log_likelihood"]["Y"].sum("cell")
    residuals = targets - posterior.predict(features)
    at_mean = stats.norm.logpdf(residuals, 0, posterior.noise_variance**0.5).sum()
    # Twice the difference is the effective number of parameters, of which there are ten.
    assert 0 < 2 * (at_mean - log_likelihood.mean()) < 10


def test_one_of_two_duplicates_has_the_effect_in_each_draw():
    features = np.column_stack([X, -2 * X[:, 0]]) + 3
    posterior = fit("ep", features, Y, prior=priors.SpikeAndSlab())
    draws = posterior.to_arviz()["posterior"]
    is_on = flat(draws, "scale")[:, [0, 4]] > 0
    assert (is_on.sum(1) == 1).all()
    assert is_on[:, 0].mean() == pytest.approx(0.5, abs=0.04)
    assert ((flat(draws, "W")[:, 0, [0, 4]] != 0) == is_on).all()
    fitted_at_mean = flat(draws, "W") @ features.mean(0) + flat(draws, "mu")
    assert_allclose(fitted_at_mean.std(0), np.sqrt(posterior.noise_variance / N_ROWS), rtol=0.1)

    later = draws_of_groups(fit_of(posterior), [4])
    assert ((flat(later, "W")[:, 0] != 0) == (flat(later, "scale") > 0)).all()
    assert_allclose(later["W"].mean(DRAWS)[:, 0], posterior.coef[:, 4], atol=0.03)


def test_a_default_file_ties_weights_to_scales_even_if_its_prior_is_a_description(tmp_path):
    posterior = fit_known("ep", priors.VarianceGamma(omega=-0.2, chi=2.0))
    model = dataclasses.replace(posterior.model, prior=DescribedPrior(description="Mine()"))
    sbmtl.Posterior(dataclasses.replace(fit_of(posterior), model=model)).save(tmp_path / "fit.nc")
    draws = sbmtl.load(tmp_path / "fit.nc").to_arviz()["posterior"]
    variance = 1 / (N_ROWS + flat(draws, "gamma")[:, 3])
    z = (flat(draws, "W")[:, 0, 3] - variance * (X[:, 3] @ Y[:, 0])) / variance**0.5
    assert stats.kstest(z, "norm").pvalue > 1e-3
    assert_allclose(draws["shrinkage"].mean(DRAWS), mean_shrinkage(fit_of(posterior)), atol=0.02)


@pytest.mark.full
def test_the_papers_guide_draws_a_few_groups_as_it_draws_all():
    features, targets, _ = small_problem()
    options = {"guide": "paper"}
    posterior = fit("vi", features, targets, options=options, groups=[0, 0, 1, 2, 3, 3])
    everything = posterior.to_arviz()["posterior"].to_dataset()
    few = draws_of_groups(fit_of(posterior), [3, 1])
    expected = everything.sel(feature_group=[3, 1], feature=few["feature"])
    assert_allclose(few["W"].std(DRAWS), expected["W"].std(DRAWS), rtol=0.1)
    assert_allclose(
        np.log(few["scale"]).mean(DRAWS), np.log(expected["scale"]).mean(DRAWS), atol=0.1
    )
    assert_allclose(
        mean_shrinkage(fit_of(posterior)), everything["shrinkage"].mean(DRAWS), atol=0.03
    )


def test_new_rows_are_standardised_without_targets():
    frame = pd.DataFrame(3 * X + 1).add_prefix("f")
    assert_allclose(fit("ep", frame, Y).standardize(frame[:5]), X[:5])
