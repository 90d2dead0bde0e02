"""The guide that keeps each W_i with its γ_i, the background, and the choice of a guide."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import mostly_full
from numpy.testing import assert_allclose
from numpyro.infer import SVI, Trace_ELBO
from numpyro.optim import Adam
from scipy import stats

import sbmtl
from sbmtl import Model, priors
from sbmtl.datasets import simulate
from sbmtl.inference.choose_terms.reading import read_source
from sbmtl.inference.data.problem import make_problem
from sbmtl.inference.start import initial_values
from sbmtl.inference.variational.groups.ascent import start
from sbmtl.inference.variational.groups.state import Setup
from sbmtl.inference.variational.groups.sweep import sweep
from sbmtl.models._background import background_weights

GROUPS = ["b", "a", "c", "a", "b", "b", "d", "e"]
LIKE_REAL = {"noise_correlation": 0.3, "feature_correlation": 0.4, "r_squared": 0.7}
SPARSE, LASSO = priors.VarianceGamma(), priors.GraphicalLasso()
CASES = {
    "plain": (Model(priors.StudentT(), rank=1), 40, 2, {}),
    "wide, with a background": (Model(SPARSE, background=True, noise="per_task"), 7, 8, {}),
    "spike and slab": (Model(priors.SpikeAndSlab(), groups=GROUPS, background=True), 40, 8, {}),
    "known groups and a covariate": (
        Model(
            priors.RegularizedHorseshoe(),
            groups=GROUPS,
            group_covariance={"a": [[2, 1], [1, 1]]},
            covariates=[7],
            background=True,
        ),
        *(40, 8, {}),
    ),
    "missing targets": (Model(SPARSE, background=True), 40, 8, {"missing": 0.3}),
    "labels": (Model(SPARSE, likelihood="probit"), 40, 2, {"missing": 0.2, "labels": True}),
    "all that is known of groups": (
        Model(
            priors.ByGroup({"a": priors.SpikeAndSlab()}, default=priors.Laplace()),
            groups=GROUPS,
            group_covariance=LASSO,
            task_covariance=LASSO,
            annotations=[1, 2, 3, 4, 2],
        ),
        *(40, 2, {}),
    ),
}


def fitted(name):
    model, n_rows, n_active, options = CASES[name]
    X, Y = simulate(n_rows, 8, 3, n_active, **LIKE_REAL, **options)[:2]
    return sbmtl.fit_vi(model, X, Y, guide="groups", tol=1e-5), X, Y


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", mostly_full(CASES, ["plain", "labels"]))
def test_elbo_is_numpyros_estimate_from_the_guide(name):
    vi, X, Y = fitted(name)
    data = vi.standardize(X, Y)
    estimate = jax.vmap(lambda key: -Trace_ELBO().loss(key, {}, vi.model, vi.guide, *data))
    terms = jax.jit(estimate)(jax.random.split(jax.random.key(0), 4000))
    assert (error := terms.std() / np.sqrt(len(terms))) < 0.06
    assert abs(vi.elbo[-1] - terms.mean()) < 4 * error


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_draws_have_the_reported_moments_and_survive_saving(name, tmp_path, monkeypatch):
    """The guide's own rates are those from before the signals raise any."""
    vi = fitted(name)[0]
    monkeypatch.setattr("sbmtl.inference.entry.with_signals", lambda _, posterior: posterior)
    own_rates = fitted(name)[0].lfsr
    assert (vi.lfsr >= own_rates).all()
    draws = vi.to_arviz(draws=8000)["posterior"]["W"].values
    assert (np.abs(draws.mean((0, 1)) - vi.coef) < 0.1 * vi.coef_std).all()
    assert_allclose(draws.std((0, 1)), vi.coef_std, rtol=0.1)
    assert_allclose(
        np.minimum((draws <= 0).mean((0, 1)), (draws >= 0).mean((0, 1))), own_rates, atol=0.04
    )
    vi.save(tmp_path / "model.nc", row_level=True)
    loaded = sbmtl.load(tmp_path / "model.nc")
    assert loaded.model == vi.model
    assert_allclose(loaded.to_arviz(draws=8000)["posterior"]["W"], draws)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_plain_sweeps_raise_the_elbo_with_no_safeguard(background, seed):
    data = simulate(50, 120, 3, 12, feature_correlation=0.95, group_size=1 + seed, seed=seed)
    model = Model(SPARSE, groups=data.groups, background=background)
    problem = make_problem(model, read_source(model, data.X, data.Y))
    setup = Setup(problem, initial_values(problem, orthogonal_groups=False)[0])
    q = start(setup, is_empty=False)
    leverages = [own.leverage for own in q.tilted]
    scattered = np.random.default_rng(seed).normal(0, 0.1, q.weights.shape)
    sweeps = [sweep(setup, q.point, scattered, [1 + own for own in leverages])]
    for _ in range(12):
        q = sweeps[-1]
        leverages = [own.leverage for own in q.tilted]
        sweeps.append(sweep(setup, q.point, q.tasks.backward @ q.weights, leverages))
    rises = np.diff([q.elbo for q in sweeps])
    assert rises.min() > -1e-9
    assert rises.sum() > 1e-3


@pytest.mark.parametrize("n_rows", [10, 40])
def test_a_background_alone_is_the_dense_normal(n_rows):
    X, Y = simulate(n_rows, 20, 2, 20, feature_correlation=0.9)[:2]
    sigma, psi = np.array([[1, 0.6], [0.6, 2]]), np.array([[0.5, -0.2], [-0.2, 0.4]])
    fixed = {"task_covariance": sigma, "noise_variance": psi, "background_variance": 0.05}
    nothing = priors.VarianceGamma(omega=-1, chi=1e12)
    vi = sbmtl.fit_vi(Model(nothing, background=True, **fixed), X, Y)
    scale = Y.std(0)[:, None] / X.std(0)
    X, Y = vi.standardize(X, Y)
    shares = 1 / np.maximum((np.corrcoef(X.T) ** 2).sum(0) - 20 / n_rows, 1)
    prior, design = np.kron(sigma, np.diag(0.05 * shares / shares.mean())), np.kron(np.eye(2), X)
    total = design @ prior @ design.T + np.kron(psi, np.eye(n_rows))
    gain = prior @ design.T @ np.linalg.inv(total)
    assert_allclose(vi.coef, (gain @ Y.T.ravel()).reshape(2, 20) * scale, atol=1e-7)
    assert_allclose(
        vi.coef_std, np.diag(prior - gain @ design @ prior).reshape(2, 20) ** 0.5 * scale, rtol=1e-5
    )
    total += 25 * np.kron(np.eye(2), np.ones((n_rows, n_rows)))
    split_intercepts = np.log(1 - 0.2**2 / (0.5 * 0.4)) / 2
    evidence = stats.multivariate_normal(cov=total).logpdf(Y.T.ravel())
    assert vi.elbo[-1] == pytest.approx(evidence + split_intercepts, abs=0.01)


@pytest.mark.parametrize("guide", ["joint", "groups"])
def test_shared_noise_leaves_a_covariate_the_error_of_least_squares(guide):
    X, Y = simulate(200, 5, 3, 0, noise_correlation=0.9)[:2]
    vi = sbmtl.fit_vi(Model(SPARSE, covariates=[0]), X, Y, guide=guide, tol=1e-4)
    assert_allclose(vi.coef_std[:, 0], Y.std(0) / X[:, 0].std() / np.sqrt(200), rtol=0.1)


def test_duplicates_share_one_features_background():
    X = np.random.default_rng(0).normal(size=(2000, 4))[:, [0, 0, 0, 0, 1, 2, 3]]
    for matrix, is_gram in [(X.T @ X, True), (X, False)]:
        weights = background_weights(matrix, is_gram, np.ones(7, int), 2000)
        assert_allclose(weights, np.array([1, 1, 1, 1, 4, 4, 4]) * 7 / 16, rtol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((100, 500, 5, 10), {}),
        ((100, 200, 6, 200), {"r_squared": 0.8}),
        ((120, 200, 5, 8), {"missing": 0.3, "feature_correlation": 0.7}),
    ],
    ids=["sparse", "dense", "missing"],
)
def test_the_estimators_vi_predicts_about_as_well_as_ep(shape, options):
    data = simulate(*shape, **options, seed=11)
    vi, ep = (sbmtl.SparseMultiTaskRegressor(method=m).fit(data.X, data.Y) for m in ("vi", "ep"))
    assert vi.posterior_.model.background
    assert data.signal_error(vi.predict(data.X_test)) < 1.5 * data.signal_error(
        ep.predict(data.X_test)
    )


def test_shared_noise_with_missing_targets_is_not_taken_for_a_background():
    data = simulate(150, 600, 6, 5, r_squared=0.2, noise_correlation=0.8, missing=0.15)
    vi, ep = (sbmtl.SparseMultiTaskRegressor(method=m).fit(data.X, data.Y) for m in ("vi", "ep"))
    drawn = np.ma.cov(np.ma.masked_invalid(data.Y - data.X @ data.coef.T).T)
    assert_allclose(vi.posterior_.noise_covariance, drawn, atol=0.15)
    errors = [data.signal_error(found.predict(data.X_test)) for found in (vi, ep)]
    assert errors[0] < 1.5 * errors[1]


def test_auto_takes_the_guide_that_suits_the_data_and_says_so():
    sparse, collinear = simulate(60, 250, 3, 3), simulate(200, 20, 3, 20, feature_correlation=0.9)
    for data, name in [(sparse, "groups"), (collinear, "joint")]:
        vi = sbmtl.fit_vi(Model(priors.StudentT()), data.X, data.Y)
        assert any(f'took the guide "{name}"' in notice for notice in vi.notices)
        assert 0.7 < vi.noise_variance.mean() < 1.4


def test_labels_with_missing_values_collapse_only_a_named_guide_which_says_so():
    X, Y = simulate(150, 60, 5, 9, missing=0.3, labels=True)[:2]
    model = Model(priors.StudentT(), likelihood="probit")
    of_ep = np.linalg.norm(sbmtl.fit_ep(model, X, Y).coef)
    assert 0.8 < np.linalg.norm(sbmtl.fit_vi(model, X, Y, guide="groups").coef) / of_ep < 1.25
    with pytest.warns(UserWarning, match="'paper' has collapsed"):
        collapsed = sbmtl.fit_vi(model, X, Y, guide="paper", start="uniform", tol=1e-5)
    assert np.linalg.norm(collapsed.coef) < 0.3 * of_ep
    assert "has collapsed" in repr(collapsed)


@pytest.mark.full
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("guide", ["paper", "groups"])
def test_svi_trains_the_guide_for_a_changed_model(guide):
    X, Y = simulate(40, 6, 2, 2)[:2]
    vi = sbmtl.fit_vi(Model(priors.StudentT(omega=2), rank=1), X, Y, guide=guide)
    data = vi.standardize(X, Y)
    noisier = dataclasses.replace(vi.model, noise_variance=20 * vi.model.noise_variance)
    svi = SVI(noisier, vi.guide, Adam(0.02), Trace_ELBO())
    losses = svi.run(jax.random.key(0), 400, *data, progress_bar=False).losses
    assert losses[-100:].mean() < losses[:10].mean() - 2


@pytest.mark.full
def test_pareto_k_tells_an_exact_guide_from_an_overconfident_one():
    X, Y = simulate(300, 6, 1, 6, feature_correlation=0.95, r_squared=0.9)[:2]
    model = Model(priors.StudentT(omega=1e4, phi=2e4), task_covariance=[[1.0]])
    near, split = (sbmtl.fit_vi(model, X, Y, guide=guide) for guide in ("joint", "groups"))
    assert near.pareto_k(X, Y) < 0.5
    assert split.pareto_k(X, Y) > 0.7
