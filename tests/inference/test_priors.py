"""These test priors outside the GIG family, held scales, and the structure that a user knows."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from helpers import NUTS, LogNormal, fit, small_problem
from numpy.testing import assert_allclose
from numpyro import distributions
from scipy import stats

import sbmtl
from sbmtl import Model, priors
from sbmtl.datasets import simulate
from sbmtl.models.distributions import GIG

X, Y, _ = small_problem()

# Under these options VI is plain coordinate ascent, whose ELBO can never fall.
PLAIN_ASCENT = {"guide": "joint", "start": "uniform", "accelerate": False}


def gaussian_declaration(variance, noise_variance):
    """Declare weights that are all but N(0, variance), with Σ = I and a known noise variance."""
    return {
        "prior": priors.Custom(distributions.LogNormal(-np.log(variance), 1e-3)),
        "hold_scale": True,
        "rank": 0,
        "noise_variance": noise_variance,
        "standardize": False,
    }


def exact_gaussian_posterior(prior_covariance, noise_variance):
    """Compute the posterior mean, P×D, and standard deviation, (D,), of the weights for X and Y."""
    centred = X - X.mean(0)
    precision = centred.T @ centred / noise_variance + np.linalg.inv(prior_covariance)
    covariance = np.linalg.inv(precision)
    return Y.T @ centred @ covariance / noise_variance, np.sqrt(np.diag(covariance))


# --- Priors that are declared by their density ---


class GammaByDensity(priors.Prior):
    phi: float | None = priors.learnt(1.0)

    def precision(self, n_tasks, group_size):
        return distributions.Gamma(1.5, self.phi / 2)


class GigByDensity(priors.Prior):
    chi: float | None = priors.learnt(1.0)

    def precision(self, n_tasks, group_size):
        return GIG(0.5, self.chi, 0.3)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["vi", "ep"])
@pytest.mark.parametrize(
    ("users_prior", "built_in_prior", "hyperparameter"),
    [
        (GammaByDensity(), priors.StudentT(omega=1.5), "phi"),
        (GigByDensity(), priors.NormalInverseGaussian(phi=0.3), "chi"),
    ],
    ids=["gamma", "GIG"],
)
def test_a_gig_declared_by_its_density_gives_the_built_in_fit(
    method, users_prior, built_in_prior, hyperparameter
):
    options = {"tol": 1e-10 if method == "vi" else 1e-6}
    users_fit = fit(method, X, Y, options=options, prior=users_prior, task_covariance=np.eye(3))
    built_in = fit(method, X, Y, options=options, prior=built_in_prior, task_covariance=np.eye(3))
    assert_allclose(users_fit.coef, built_in.coef, atol=1e-4)
    assert_allclose(users_fit.coef_std, built_in.coef_std, rtol=1e-3)
    assert_allclose(
        getattr(users_fit.model.prior, hyperparameter),
        getattr(built_in.model.prior, hyperparameter),
        rtol=5e-3,
    )
    if method == "vi":
        assert users_fit.elbo[-1] == pytest.approx(built_in.elbo[-1], abs=1e-5)


@pytest.mark.full
@pytest.mark.parametrize("prior", [priors.Horseshoe(), LogNormal()], ids=repr)
def test_vi_and_ep_are_near_nuts_under_any_density(prior):
    data = simulate(60, 12, 3, 3)
    model = Model(prior, noise="shared")
    plain_ascent = sbmtl.fit_vi(model, data.X, data.Y, **PLAIN_ASCENT)
    assert np.diff(plain_ascent.elbo).min() >= -1e-9

    vi = sbmtl.fit_vi(model, data.X, data.Y)
    ep = sbmtl.fit_ep(model, data.X, data.Y)
    nuts = sbmtl.fit_nuts(model, data.X, data.Y, chains=2, warmup=300, target_accept=0.95)
    assert (np.abs(vi.coef - nuts.coef) / nuts.coef_std).mean() <= 0.4
    assert (np.abs(ep.coef - nuts.coef) / nuts.coef_std).mean() <= 0.15


class WithAPointMass(distributions.Distribution):
    """Half of the mass is at infinity, as that of a spike is, where no density can show it."""

    support = distributions.constraints.positive

    def log_prob(self, value):
        return distributions.LogNormal().log_prob(value) + np.log(0.5)


@pytest.mark.parametrize("method", ["vi", "ep", "nuts"])
def test_a_point_mass_is_refused(method):
    with pytest.raises(ValueError, match=r"integrates to 0\.5.*SpikeAndSlab"):
        fit(method, X, Y, prior=priors.Custom(WithAPointMass()))


def test_a_prior_too_narrow_to_learn_is_refused():
    with pytest.raises(ValueError, match="too narrow"):
        fit("ep", X, Y, prior=priors.Custom(distributions.LogNormal(0.0, 1e-4)))


def test_different_priors_print_differently():
    def gamma_mixture(second_shape):
        equal_weights = distributions.Categorical(np.array([0.5, 0.5]))
        components = distributions.Gamma(np.array([1.0, second_shape]))
        return distributions.MixtureSameFamily(equal_weights, components)

    densities = [
        distributions.HalfCauchy(1.0),
        distributions.HalfCauchy(2.0),
        distributions.LogNormal(0.0, 1.0),
        distributions.LogNormal(0.0, 2.0),
        priors.Horseshoe(scale=1.0).precision(1, 1),
        priors.Horseshoe(scale=2.0).precision(1, 1),
        gamma_mixture(2.0),
        gamma_mixture(3.0),
    ]
    assert len({repr(priors.Custom(density)) for density in densities}) == len(densities)


# --- Scales that are held ---


@pytest.mark.parametrize("method", ["vi", "ep", NUTS])
def test_a_held_scale_shrinks_as_much_as_it_says(method):
    """A narrow prior with Σ = I is ridge regression."""
    variance = 0.01
    noise_variance = 0.5
    options = {"draws": 800} if method == "nuts" else {}  # fewer leave R-hat to chance
    posterior = fit(method, X, Y, options=options, **gaussian_declaration(variance, noise_variance))
    exact_mean, exact_std = exact_gaussian_posterior(variance * np.eye(6), noise_variance)
    tolerance = 0.25 if method == "nuts" else 0.01
    assert np.abs((posterior.coef - exact_mean) / exact_std).max() < tolerance
    assert "scale is in force" in posterior.notices[0]


def test_a_fixed_scale_is_either_held_or_said_to_be_replaced():
    def fit_horseshoe(scale, **declaration):
        return fit("ep", X, Y, prior=priors.Horseshoe(scale=scale), **declaration)

    wide = fit_horseshoe(1)
    narrow = fit_horseshoe(0.01)
    assert "hold_scale=True" in wide.notices[0]
    assert_allclose(wide.coef, narrow.coef, atol=2e-3)

    wide = fit_horseshoe(1, hold_scale=True)
    narrow = fit_horseshoe(0.01, hold_scale=True)
    inactive = slice(2, None)
    assert np.abs(narrow.coef[:, inactive]).mean() < 0.5 * np.abs(wide.coef[:, inactive]).mean()
    assert np.trace(narrow.model.task_covariance) == pytest.approx(3)
    with pytest.raises(ValueError, match='Use guide="groups"'):
        fit("vi", X, Y, options={"guide": "joint"}, hold_scale=True)


@pytest.mark.parametrize(
    ("declaration", "notice"),
    [
        ({"groups": [0, 0, 1, 1, 2, 2]}, "holds Ω_i = I"),
        ({"prior": priors.ARD()}, "cuts ARD's"),
        ({"rank": 5}, "rank above 3"),
        ({"rank": 2, "task_covariance": np.eye(3)}, "rank"),
    ],
)
def test_ep_names_what_it_replaces(declaration, notice):
    assert notice in " ".join(fit("ep", X, Y, **declaration).notices)


def test_spike_and_slab_on_an_orthogonal_design_is_exact():
    rows = np.random.default_rng(0).normal(size=(30, 4))
    features, _ = np.linalg.qr(rows - rows.mean(0))
    least_squares = np.array([0.2, 2.0, 3.0, -6.0])
    prior_weights = np.array([1, 4, 0.5, 1])
    posterior = fit(
        "ep",
        features,
        features @ least_squares,
        options={"tol": 1e-8},
        prior=priors.SpikeAndSlab(inclusion=0.2, scale=2.0),
        prior_weights=prior_weights,
        hold_scale=True,
        noise_variance=1.0,
        standardize=False,
    )

    # Evenly spaced quantiles stand for the slab's log-normal variance, whose median is 2².
    levels = (np.arange(20_000) + 0.5) / 20_000
    slab_variances = 4 * np.exp(stats.norm.ppf(levels))[:, None]
    prior_odds = prior_weights / 4  # an inclusion of 0.2 has the odds 1/4
    slab_masses = prior_odds * stats.norm(0, np.sqrt(1 + slab_variances)).pdf(least_squares)
    total_mass = slab_masses.mean(0) + stats.norm.pdf(least_squares)
    shrinkage = (slab_masses * slab_variances / (1 + slab_variances)).mean(0) / total_mass
    assert_allclose(posterior.coef[0], shrinkage * least_squares, rtol=0.01)


# --- Structure that the user knows ---


@pytest.mark.full
@pytest.mark.filterwarnings("default:EP did not converge")  # where almost nothing can be detected
@pytest.mark.parametrize("prior", [priors.VarianceGamma(), priors.Horseshoe()], ids=repr)
def test_prior_weights_help_when_they_are_right(prior):
    error_by_weight = {10: 0.0, 1: 0.0, 0.1: 0.0}
    for seed in range(10):
        data = simulate(50, 200, 3, 6, seed=seed)
        is_hinted = data.active | (np.arange(200) % 10 == 0)
        for weight in error_by_weight:
            prior_weights = np.where(is_hinted, weight, 1)
            posterior = fit("ep", data.X, data.Y, prior=prior, prior_weights=prior_weights)
            error_by_weight[weight] += data.signal_error(posterior.predict(data.X_test))
    assert error_by_weight[10] < 0.8 * error_by_weight[1] < error_by_weight[0.1]


def test_prior_weights_and_known_covariances_are_matched_by_name_and_saved(tmp_path):
    features = pd.DataFrame(X, columns=list("abcdef"))
    groups = list("uuvvww")
    kernel = np.array([[2.0, 0.5], [0.5, 1.0]])
    by_position = fit(
        "ep", features, Y, groups=groups, prior_weights=[3, 1, 0.2], group_covariance={"u": kernel}
    )
    reversed_kernel = pd.DataFrame(kernel[::-1, ::-1], index=["b", "a"], columns=["b", "a"])
    by_name = fit(
        "ep",
        features,
        Y,
        groups=groups,
        prior_weights=pd.Series({"w": 0.2, "u": 3}),
        group_covariance={"u": reversed_kernel},
    )
    assert_allclose(by_position.coef, by_name.coef)
    by_name.save(tmp_path / "model.nc")
    assert sbmtl.load(tmp_path / "model.nc").model == by_name.model


@pytest.mark.slow
@pytest.mark.parametrize("method", ["vi", "ep", NUTS])
def test_a_known_covariance_gives_the_dense_gaussian_posterior(method):
    kernel = 3 * np.exp(-(np.subtract.outer(np.arange(4), np.arange(4)) ** 2) / 8)
    variance = 0.02
    noise_variance = 0.5
    posterior = fit(
        method,
        X,
        Y,
        groups=["k", "a", "k", "k", "b", "k"],
        group_covariance={"k": kernel},
        **gaussian_declaration(variance, noise_variance),
    )

    kernel_columns = [0, 2, 3, 5]
    feature_covariance = np.eye(6)
    feature_covariance[np.ix_(kernel_columns, kernel_columns)] = kernel
    exact_mean, exact_std = exact_gaussian_posterior(variance * feature_covariance, noise_variance)
    tolerance = 0.25 if method == "nuts" else 0.02
    assert np.abs((posterior.coef - exact_mean) / exact_std).max() < tolerance
    assert np.abs(posterior.coef_std / exact_std - 1).max() < tolerance
    scales = posterior.to_arviz()["posterior"]["scale"].mean(("chain", "draw"))
    assert_allclose(scales, variance * np.array([3, 1, 1]), rtol=0.02)


@pytest.mark.slow
def test_a_rank_above_the_number_of_tasks_gives_the_fit_of_full_rank():
    model = Model(priors.StudentT(), rank=5, noise="shared")
    excess_rank = sbmtl.fit_vi(model, X, Y)
    full_rank = sbmtl.fit_vi(dataclasses.replace(model, rank=3), X, Y)
    assert excess_rank.to_arviz()["posterior"]["V"].shape[2:] == (3, 5)
    assert_allclose(excess_rank.coef, full_rank.coef, atol=0.02)

    plain_ascent = sbmtl.fit_vi(model, X, Y, **PLAIN_ASCENT)
    assert np.diff(plain_ascent.elbo).min() >= -1e-9
