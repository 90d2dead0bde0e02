"""Every kind of table is read alike, and labelled rows and columns are matched or refused."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from helpers import fit, small_problem
from numpy.testing import assert_allclose, assert_array_equal

import sbmtl

X, Y, _ = small_problem()
ROWS = [f"r{i}" for i in range(40)]
FEATURES = pd.DataFrame(X, index=ROWS, columns=list("abcdef"))
TARGETS = pd.DataFrame(Y, index=ROWS, columns=list("uvw"))


def test_rows_in_another_order_are_refused_with_both_ways_out():
    shuffled = TARGETS[::-1]
    posterior = fit("ep", FEATURES, TARGETS)
    regressor = sbmtl.SparseMultiTaskRegressor().fit(FEATURES, TARGETS)
    for call in (regressor.fit, regressor.score, posterior.log_predictive, posterior.to_arviz):
        with pytest.raises(ValueError, match=r"another order\. Pass Y\.loc\[X\.index\]"):
            call(FEATURES, shuffled)
    with pytest.raises(ValueError, match="X and sample_weight have the same row labels"):
        fit("ep", FEATURES, TARGETS, pd.Series(1.0, ROWS[::-1]))
    for targets in (shuffled.loc[FEATURES.index], TARGETS.reset_index(drop=True)):
        assert_array_equal(fit("ep", FEATURES, targets).coef, posterior.coef)
    with pytest.warns(UserWarning, match="different row labels"):
        fit("ep", FEATURES[:-1], TARGETS[1:].set_axis(ROWS[1:]))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("groups", pd.Series(list("ppqrrr"), FEATURES.columns)),
        ("covariates", pd.Series(np.arange(6) == 1, FEATURES.columns)),
        ("noise_variance", pd.Series([0.1, 0.2, 0.4], TARGETS.columns)),
        ("likelihood", pd.Series(["gaussian", "gaussian", "probit"], TARGETS.columns)),
        (
            "task_covariance",
            pd.DataFrame(np.diag([1, 2, 4]) + 0.5, TARGETS.columns, TARGETS.columns),
        ),
    ],
)
def test_a_models_series_and_frames_are_matched_by_name(field, value):
    targets = TARGETS.assign(w=TARGETS["w"] > 0)
    by_position = fit("ep", FEATURES, targets, **{field: value.to_numpy()})
    reversed_value = value.iloc[::-1, ::-1] if value.ndim == 2 else value[::-1]
    by_name = fit("ep", FEATURES, targets, **{field: reversed_value})
    assert_array_equal(by_name.coef, by_position.coef)

    mislabelled = value.rename(index=str.upper)
    if value.ndim == 2:
        mislabelled = mislabelled.rename(columns=str.upper)
    with pytest.raises(ValueError, match=r"lacks '[au]'|Covariate 'B'"):
        fit("ep", FEATURES, targets, **{field: mislabelled})


def test_the_estimators_match_groups_by_name():
    groups = pd.Series(list("ppqrrr"), FEATURES.columns)
    fitted = sbmtl.SparseMultiTaskRegressor(groups=groups[::-1]).fit(FEATURES, TARGETS)
    assert fitted.posterior_.model.groups == tuple(groups)


def test_the_last_of_the_ordered_levels_that_occur_is_positive():
    values = np.where(Y[:, 0] > 0, "high", "low")
    y = pd.Series(pd.Categorical(values, ["low", "mid", "high"], ordered=True))
    for labels in (y, y.astype(pd.ArrowDtype(pa.array(y).type))):
        assert fit("ep", X, labels.rename("y"), likelihood="probit").classes["y"] == ("low", "high")


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.convert_dtypes(dtype_backend="numpy_nullable"),
        lambda frame: pa.Table.from_pandas(frame.astype({frame.columns[-1]: "category"})).to_pandas(
            types_mapper=pd.ArrowDtype
        ),
        pl.from_pandas,
    ],
    ids=["Arrow", "nullable", "Arrow dictionary", "Polars"],
)
def test_text_in_every_backend_is_ordinary_text(convert):
    features = FEATURES.assign(site=np.resize(["n", "s", "w"], 40)).reset_index(drop=True)
    labels = pd.DataFrame({"ill": np.where(Y[:, 0] > 0, "yes", "no")})
    plain = fit("ep", features, labels, likelihood="probit")
    converted = fit("ep", convert(features), convert(labels), likelihood="probit")
    assert converted.feature_names == plain.feature_names
    assert converted.classes == plain.classes
    assert_allclose(plain.predict(convert(features)), converted.predict(features))


def test_a_data_array_is_an_array():
    features = xr.DataArray(X)
    targets = xr.DataArray(Y)
    assert_array_equal(fit("ep", features, targets).predict(features), fit("ep", X, Y).predict(X))
    assert sbmtl.SparseMultiTaskRegressor().fit(features, targets).score(features, targets) > 0.9


def test_dask_features_go_with_targets_and_weights_in_memory(tmp_path):
    dd = pytest.importorskip("dask.dataframe", reason="needs the dask extra")
    frame = FEATURES.join(TARGETS).reset_index(drop=True)
    dd.from_pandas(frame, 3).to_parquet(tmp_path / "rows")
    lazy = dd.read_parquet(tmp_path / "rows")
    features = lazy[list(FEATURES)]

    def assert_same_fit(on_dask, in_memory, **declaration):
        expected = fit("ep", *in_memory, **declaration).coef
        assert_allclose(fit("ep", *on_dask, **declaration).coef, expected, atol=1e-6)

    assert_same_fit((features, frame[list(TARGETS)], 2.0), (X, Y, 2.0))
    assert_same_fit((features.values, lazy[list(TARGETS)].values), (X, Y))
    labels = pd.Series(np.where(Y[:, 0] > 0, "yes", "no"), name="ill")
    weights = np.arange(40.0)
    assert_same_fit((features, labels, weights), (X, labels, weights), likelihood="probit")
