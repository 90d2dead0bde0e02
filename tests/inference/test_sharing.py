"""What a saved model keeps, and that its training rows cannot be read back from it."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import NUTS, fit
from numpy.testing import assert_allclose, assert_array_equal

import sbmtl
from sbmtl.datasets import simulate

GIBBS = pytest.param("gibbs", marks=pytest.mark.slow)


def reloaded(posterior, path, **options):
    posterior.save(path / "m.nc", **options)
    return sbmtl.load(path / "m.nc")


def genotypes(n_rows, n_common, n_private):
    """The last variants have one carrier each."""
    rng = np.random.default_rng(0)
    X = np.c_[rng.binomial(2, 0.3, (n_rows, n_common)), np.eye(n_rows, n_private)]
    return X, X[:, :2] @ rng.normal(size=(2, 2)) + rng.normal(size=(n_rows, 2))


def rows_read_back(path, X):
    """By taking each array of the file for a factor of XᵀX: the cross-products of a variant with
    one carrier are that carrier's centred row.
    """
    width, found = X.shape[1], 0
    with xr.open_datatree(path / "m.nc") as tree:
        arrays = [v.values.ravel() for node in tree.subtree for v in node.data_vars.values()]
    for array in (a for a in arrays if a.size > width and a.size % width == 0):
        for factor in (array.reshape(-1, width), array.reshape(width, -1).T):
            factor = factor * X.std(0) * len(X) ** 0.5 / np.linalg.norm(factor, axis=0).clip(1e-300)
            read = np.round(X.mean(0) + factor[:, X.sum(0) == 1].T @ factor)
            found = max(found, sum((read == row).all(1).any() for row in X))
    return found


@pytest.mark.parametrize("shape", [(30, 60, 30), (200, 20, 5)], ids=["wide", "tall"])
def test_no_row_is_read_back_unless_it_was_asked_for(shape, tmp_path):
    X, Y = genotypes(*shape)
    posterior = fit("ep", X, Y, options={"impute": True})
    posterior.save(tmp_path / "m.nc", row_level=True)
    assert rows_read_back(tmp_path, X) == shape[2]
    for options in ({}, {"means_only": True}):
        posterior.save(tmp_path / "m.nc", **options)
        assert rows_read_back(tmp_path, X) == 0
    with pytest.raises(ValueError, match="not both"):
        posterior.save(tmp_path / "m.nc", row_level=True, means_only=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*did not converge")  # any draws will do
@pytest.mark.parametrize("method", ["ep", "vi", "background", "gibbs", "nuts", "transfer"])
def test_the_draws_do_not_show_the_span_of_the_rows(method, tmp_path):
    """Along the rows, the whole posterior is far narrower than across them."""
    X, Y = simulate(12, 30, 2, 30, r_squared=0.99)[:2]
    dense = {"prior": sbmtl.priors.Laplace(chi=20.0), "noise_variance": 0.01, "rank": 0}
    if method == "background":
        dense |= {"prior": sbmtl.priors.Laplace(chi=1e4), "background": True}
    options = {"guide": "paper"} if method == "vi" else None
    name = {"transfer": "ep", "background": "vi"}.get(method, method)
    posterior = fit(name, X, Y, tau=1.0, options=options, **dense)
    if method == "transfer":
        posterior = posterior.transfer(X, Y[:, 0])

    def narrowing(**options):
        W = reloaded(posterior, tmp_path, **options).to_arviz()["posterior"]["W"].values[:, :, 0]
        centred = X - X.mean(0)
        return (W @ centred.T).var((0, 1)).sum() / (centred**2 @ W.var((0, 1))).sum()

    assert narrowing(row_level=True) < 0.7
    assert narrowing() == pytest.approx(1, abs=0.15)


@pytest.mark.filterwarnings("ignore:NUTS did not converge")
@pytest.mark.parametrize("method", ["ep", "vi", GIBBS, NUTS])
def test_a_default_file_keeps_the_means_and_every_weights_figures(method, tmp_path):
    truth = simulate(30, 40, 3, 2, r_squared=0.8, feature_correlation=0.9, n_test=20)
    posterior = fit(method, truth.X, truth.Y, covariates=[0], rank=1)
    loaded = reloaded(posterior, tmp_path)
    assert "row_level=True" in loaded.notices[-1]
    assert_allclose(loaded.predict(truth.X_test), posterior.predict(truth.X_test), atol=1e-12)
    summaries = (p.summary().drop(columns=["lower", "upper"]) for p in (loaded, posterior))
    pd.testing.assert_frame_equal(*summaries)
    assert_array_equal(loaded.coef_std, posterior.coef_std)
    assert_array_equal(loaded.lfsr, posterior.lfsr)
    assert np.isfinite(loaded.log_predictive(truth.X_test, truth.Y_test))
    assert np.isfinite(loaded.to_arviz(truth.X, truth.Y)["log_likelihood"]["Y"]).all()
    if method == "gibbs":
        assert len(posterior.signals())
        for coverage in (0.8, 0.95):
            pd.testing.assert_frame_equal(loaded.signals(coverage), posterior.signals(coverage))
        with pytest.raises(ValueError, match="row_level=True"):
            loaded.signals(0.91)


@pytest.mark.parametrize(
    "truth",
    [
        simulate(60, 200, 4, 5),
        simulate(60, 120, 6, 120, r_squared=0.8),
        simulate(60, 120, 4, 30, r_squared=0.9, feature_correlation=0.98),
        simulate(80, 100, 4, 10, missing=np.array([0, 0, 0.5, 0.8])),
    ],
    ids=["sparse", "dense", "collinear", "missing values"],
)
def test_its_intervals_cover_as_the_fitted_models_do(truth, tmp_path):
    def coverage(posterior):
        lower, upper = posterior.predict_interval(truth.X_test)
        return np.mean((lower < truth.Y_test) & (truth.Y_test < upper))

    posterior = sbmtl.SparseMultiTaskRegressor().fit(truth.X, truth.Y).posterior_
    assert coverage(reloaded(posterior, tmp_path)) == pytest.approx(coverage(posterior), abs=0.015)


def test_a_model_whose_rows_hide_among_many_is_saved_whole(tmp_path):
    X, Y = genotypes(200, 20, 0)
    posterior = fit("ep", X, Y, options={"impute": True})
    X[::2, 0] = np.nan
    assert_array_equal(reloaded(posterior, tmp_path).predict(X, True), posterior.predict(X, True))
