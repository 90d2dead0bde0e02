"""A kernel on time or place takes up the dependence between rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process.kernels import Matern
from term_examples import saved_and_loaded

import sbmtl
from sbmtl import SparseMultiTaskRegressor as Regressor
from sbmtl._cli.main import main

LENGTH_SCALE = 8.0


def series(n_rows=300, seed=0):
    """Give X, Y and the true covariance of the errors. Only x0 has an effect, which is 0.5."""
    rng = np.random.default_rng(seed)
    day = np.arange(float(n_rows))
    kernel = Matern(LENGTH_SCALE, nu=1.5)(day[:, None])
    smooth = np.linalg.cholesky(kernel + 1e-9 * np.eye(n_rows)) @ rng.normal(size=(n_rows, 10))
    X = pd.DataFrame(smooth[:, :6] + 0.5 * rng.normal(size=(n_rows, 6))).add_prefix("x")
    Y = 0.5 * X[["x0"]].to_numpy() + 1.5 * smooth[:, 6:] + 0.5 * rng.normal(size=(n_rows, 4))
    return X.assign(day=day), Y, 2.25 * kernel + 0.25 * np.eye(n_rows)


@pytest.mark.parametrize("method", ["ep", "vi"])
def test_a_covariate_gets_the_estimate_of_generalised_least_squares(method):
    X, Y, covariance = series()
    regressor = Regressor(dependence="day", covariates="x0", method=method)
    posterior = regressor.fit(X, Y).posterior_
    design = np.column_stack([X["x0"], np.ones(len(X))])
    whitened = np.linalg.solve(covariance, design).T
    inverse_information = np.linalg.inv(whitened @ design)
    std = inverse_information[0, 0] ** 0.5
    assert_allclose(posterior.coef[:, 0], (inverse_information @ whitened @ Y)[0], atol=std / 2)
    assert_allclose(posterior.coef_std[:, 0], std, rtol=0.2)
    assert "has the length scale" in " ".join(posterior.notices)
    assert posterior.support().tolist() == [True] + [False] * 5
    assert posterior.explained_variance()["random_effects"].min() > 0.5


@pytest.mark.parametrize(("method", "is_weighted"), [("ep", True), ("gibbs", False)])
def test_independent_rows_are_fitted_as_they_are_without_dependence(method, is_weighted):
    data = sbmtl.datasets.simulate(300, 10, 3, 3, seed=0)
    weights = np.random.default_rng(0).gamma(2, 0.5, 300) if is_weighted else None
    X = pd.DataFrame(data.X).add_prefix("x")
    plain = Regressor().fit(X, data.Y, weights).posterior_
    regressor = Regressor(dependence="day", method=method, random_state=0)
    posterior = regressor.fit(X.assign(day=np.arange(300)), data.Y, weights).posterior_
    assert "The rows show little or no dependence in 'day'." in posterior.notices
    noise = posterior.explained_variance()["noise"]
    assert_allclose(noise, plain.explained_variance()["noise"], rtol=0.05)


def test_gaps_are_filled_and_forecasts_widen_in_a_saved_model_too(tmp_path):
    X, Y, _ = series()
    is_test = np.arange(300) % 5 == 2
    posterior = Regressor(dependence="day").fit(X[~is_test], Y[~is_test]).posterior_
    far_future = X[is_test].assign(day=1000.0)
    for fit in posterior, saved_and_loaded(posterior, tmp_path):
        mean, std = fit.predict(X[is_test], return_std=True)
        assert_allclose(mean, posterior.predict(X[is_test]), atol=1e-6)
        assert 0.8 < np.std((Y[is_test] - mean) / std) < 1.2
        assert std.mean() < 0.7
        assert 1.2 < fit.predict(far_future, return_std=True)[1].mean() < 2


def test_dates_in_a_frame_or_a_file_are_days(tmp_path):
    X, Y, _ = series(150)
    expected = Regressor(dependence="day").fit(X, Y[:, 0]).predict(X)
    dated = X.assign(day=pd.Timestamp("2020-01-01") + pd.to_timedelta(X["day"], "D"))
    assert_allclose(
        Regressor(dependence="day").fit(dated, Y[:, 0]).predict(dated), expected, atol=0.01
    )

    data, model, out = (str(tmp_path / name) for name in ("series.csv", "model.nc", "out.csv"))
    dated.assign(y=Y[:, 0]).to_csv(data, index=False)
    assert not main(["fit", data, "--targets", "y", "--dependence", "day", "--out", model])
    assert not main(["predict", model, data, "--out", out])
    assert_allclose(pd.read_csv(out)["y"], expected, atol=0.01)

    dated.assign(y=Y[:, 0]).to_csv(data, index=False, date_format="%d/%m/%Y")
    with pytest.raises(ValueError, match="no date with the year first"):
        sbmtl.read_dataset(data, "y", dependence="day")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"day": 1.0}, "'day', which does not vary"), ({"day": "early"}, "'day' of dependence")],
)
def test_a_column_that_is_no_coordinate_is_refused(change, message):
    X, Y, _ = series(40)
    with pytest.raises(ValueError, match=message):
        Regressor(dependence="day").fit(X.assign(**change), Y)
