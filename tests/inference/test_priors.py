"""Priors outside the GIG family, held scales, and the structure that a user knows."""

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

X, Y, W = small_problem()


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
    ("own", "twin"),
    [
        (GammaByDensity(), priors.StudentT(omega=1.5)),
        (GigByDensity(), priors.NormalInverseGaussian(phi=0.3)),
    ],
    ids=["gamma", "GIG"],
)
def test_a_gig_declared_by_its_density_gives_the_built_in_fit(method, own, twin):
    options = {"tol": 1e-10 if method == "vi" else 1e-6}
    first, second = (
        fit(method, X, Y, options=options, prior=prior, task_covariance=np.eye(3))
        for prior in (own, twin)
    )
    assert_allclose(first.coef, second.coef, atol=1e-4)
    assert_allclose(first.coef_std, second.coef_std, rtol=1e-3)
    (name,) = vars(own)
    assert_allclose(getattr(first.model.prior, name), getattr(second.model.prior, name), rtol=5e-3)
    if method == "vi":
        assert first.elbo[-1] == pytest.approx(second.elbo[-1], abs=1e-5)


@pytest.mark.full
@pytest.mark.parametrize("prior", [priors.Horseshoe(), LogNormal()], ids=repr)
def test_any_density_under_every_method(prior):
    data = simulate(60, 12, 3, 3)
    model = Model(prior, noise="shared")
    plain = sbmtl.fit_vi(model, data.X, data.Y, guide="joint", start="uniform", accelerate=False)
    assert np.diff(plain.elbo).min() >= -1e-9
    vi = sbmtl.fit_vi(model, data.X, data.Y)
    ep = sbmtl.fit_ep(model, data.X, data.Y)
    nuts = sbmtl.fit_nuts(model, data.X, data.Y, chains=2, warmup=300, target_accept=0.95)
    distances = [(np.abs(p.coef - nuts.coef) / nuts.coef_std).mean() for p in (vi, ep)]
    assert distances[0] <= 0.4
    assert distances[1] <= 0.15


@pytest.mark.parametrize("method", ["vi", "ep", NUTS])
def test_a_held_scale_shrinks_as_much_as_it_says(method):
    """A narrow prior with Σ = I is ridge regression."""
    variance, noise = 0.01, 0.5
    narrow = priors.Custom(distributions.LogNormal(-np.log(variance), 1e-3))
    held = {"hold_scale": True, "rank": 0, "noise_variance": noise, "standardize": False}
    options = {"draws": 800} if method == "nuts" else {}  # fewer leave R-hat to chance
    posterior = fit(method, X, Y, prior=narrow, options=options, **held)
    centred = X - X.mean(0)
    covariance = np.linalg.inv(centred.T @ centred / noise + np.eye(6) / variance)
    errors = (posterior.coef - Y.T @ centred @ covariance / noise) / np.sqrt(np.diag(covariance))
    assert np.abs(errors).max() < (0.25 if method == "nuts" else 0.01)
    assert "scale is in force" in posterior.notices[0]


def test_a_fixed_scale_is_either_held_or_said_to_be_replaced():
    def fits(**declaration):
        return [fit("ep", X, Y, prior=priors.Horseshoe(scale=s), **declaration) for s in (1, 0.01)]

    loose, tight = fits()
    assert "hold_scale=True" in loose.notices[0]
    assert_allclose(loose.coef, tight.coef, atol=2e-3)
    loose, tight = fits(hold_scale=True)
    assert np.abs(tight.coef[:, 2:]).mean() < 0.5 * np.abs(loose.coef[:, 2:]).mean()
    assert np.trace(tight.model.task_covariance) == pytest.approx(3)
    with pytest.raises(ValueError, match="rank=0"):
        fit("vi", X, Y, hold_scale=True)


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


class WithAnAtom(distributions.Distribution):
    """Half of its mass is at infinity, as a spike is, where no density can show it."""

    support = distributions.constraints.positive

    def log_prob(self, value):
        return distributions.LogNormal().log_prob(value) + np.log(0.5)


@pytest.mark.parametrize("method", ["vi", "ep", "nuts"])
def test_a_point_mass_is_refused(method):
    with pytest.raises(ValueError, match=r"integrates to 0\.5.*SpikeAndSlab"):
        fit(method, X, Y, prior=priors.Custom(WithAnAtom()))


def test_a_prior_too_narrow_to_learn_is_refused():
    with pytest.raises(ValueError, match="too narrow"):
        fit("ep", X, Y, prior=priors.Custom(distributions.LogNormal(0.0, 1e-4)))


def test_spike_and_slab_on_an_orthogonal_design_is_exact():
    rng = np.random.default_rng(0)
    features = np.linalg.qr((rows := rng.normal(size=(30, 4))) - rows.mean(0))[0]
    estimates, odds = np.array([0.2, 2.0, 3.0, -6.0]), np.array([1, 4, 0.5, 1])
    posterior = fit(
        "ep",
        features,
        features @ estimates,
        options={"tol": 1e-8},
        prior=priors.SpikeAndSlab(inclusion=0.2, scale=2.0),
        prior_weights=odds,
        **{"hold_scale": True, "noise_variance": 1.0, "standardize": False},
    )
    variances = 4 * np.exp(stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000))[:, None]
    slab = odds / 4 * stats.norm(0, np.sqrt(1 + variances)).pdf(estimates)
    shrinkage = (slab * variances / (1 + variances)).mean(0)
    expected = estimates * shrinkage / (slab.mean(0) + stats.norm.pdf(estimates))
    assert_allclose(posterior.coef[0], expected, rtol=0.01)


def test_different_priors_print_differently():
    mixed = distributions.Categorical(np.array([0.5, 0.5]))
    densities = [
        *(distributions.HalfCauchy(scale) for scale in (1.0, 2.0)),
        *(distributions.LogNormal(0.0, scale) for scale in (1.0, 2.0)),
        *(priors.Horseshoe(scale=scale).precision(1, 1) for scale in (1.0, 2.0)),
        *(
            distributions.MixtureSameFamily(mixed, distributions.Gamma(np.array([1.0, shape])))
            for shape in (2.0, 3.0)
        ),
    ]
    assert len({repr(priors.Custom(density)) for density in densities}) == len(densities)


@pytest.mark.full
@pytest.mark.filterwarnings("default:EP did not converge")  # where almost nothing can be detected
@pytest.mark.parametrize("prior", [priors.VarianceGamma(), priors.Horseshoe()], ids=repr)
def test_prior_weights_help_when_they_are_right(prior):
    errors = np.zeros(3)
    for seed in range(10):
        data = simulate(50, 200, 3, 6, seed=seed)
        hinted = data.active | (np.arange(200) % 10 == 0)
        for k, weight in enumerate([10, 1, 0.1]):
            weights = np.where(hinted, weight, 1)
            posterior = fit("ep", data.X, data.Y, prior=prior, prior_weights=weights)
            errors[k] += data.signal_error(posterior.predict(data.X_test))
    assert errors[0] < 0.8 * errors[1] < errors[2]


def test_prior_weights_and_known_covariances_are_matched_by_name_and_saved(tmp_path):
    frame, groups = pd.DataFrame(X, columns=list("abcdef")), list("uuvvww")
    kernel = np.array([[2.0, 0.5], [0.5, 1.0]])
    plain = {"prior_weights": [3, 1, 0.2], "group_covariance": {"u": kernel}}
    named = {
        "prior_weights": pd.Series({"w": 0.2, "u": 3}),
        "group_covariance": {"u": pd.DataFrame(kernel[::-1, ::-1], ["b", "a"], ["b", "a"])},
    }
    first, second = (fit("ep", frame, Y, groups=groups, **given) for given in (plain, named))
    assert_allclose(first.coef, second.coef)
    second.save(tmp_path / "model.nc")
    assert sbmtl.load(tmp_path / "model.nc").model == second.model


@pytest.mark.slow
@pytest.mark.parametrize("method", ["vi", "ep", NUTS])
def test_a_known_covariance_gives_the_dense_gaussian_posterior(method):
    kernel = 3 * np.exp(-(np.subtract.outer(np.arange(4), np.arange(4)) ** 2) / 8)
    columns, variance, noise = [0, 2, 3, 5], 0.02, 0.5
    posterior = fit(
        method,
        X,
        Y,
        prior=priors.Custom(distributions.LogNormal(-np.log(variance), 1e-3)),
        groups=["k", "a", "k", "k", "b", "k"],
        group_covariance={"k": kernel},
        **{"hold_scale": True, "rank": 0, "noise_variance": noise, "standardize": False},
    )
    prior, centred = np.eye(6), X - X.mean(0)
    prior[np.ix_(columns, columns)] = kernel
    covariance = np.linalg.inv(centred.T @ centred / noise + np.linalg.inv(variance * prior))
    std, slack = np.sqrt(np.diag(covariance)), 0.25 if method == "nuts" else 0.02
    assert np.abs((posterior.coef - Y.T @ centred @ covariance / noise) / std).max() < slack
    assert np.abs(posterior.coef_std / std - 1).max() < slack
    scales = posterior.to_arviz()["posterior"]["scale"].mean(("chain", "draw"))
    assert_allclose(scales, variance * np.array([3, 1, 1]), rtol=0.02)


@pytest.mark.slow
def test_a_rank_above_the_number_of_tasks():
    model = Model(priors.StudentT(), rank=5, noise="shared")
    above, full = (sbmtl.fit_vi(m, X, Y) for m in (model, dataclasses.replace(model, rank=3)))
    assert above.to_arviz()["posterior"]["V"].shape[2:] == (3, 5)
    plain = sbmtl.fit_vi(model, X, Y, guide="joint", start="uniform", accelerate=False)
    assert np.diff(plain.elbo).min() >= -1e-9
    assert_allclose(above.coef, full.coef, atol=0.02)
