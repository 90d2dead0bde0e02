"""Masked arrays, Series with no name, Polars and Arrow in the estimators."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss, make_scorer

import sbmtl
from sbmtl import SparseMultiTaskClassifier, SparseMultiTaskRegressor

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(60, 2)), columns=["a", "b"])
Y = (2 * X["a"] - X["b"] + RNG.normal(size=60) / 3).rename("y")


def test_a_masked_cell_is_missing():
    masked = np.ma.masked_equal(X.assign(a=X["a"].mask(X.index < 3, -999)).to_numpy(), -999)
    with pytest.raises(ValueError, match=r"NaN.*impute=True"):
        SparseMultiTaskRegressor().fit(masked, Y)
    model = SparseMultiTaskRegressor(impute=True).fit(masked, Y)
    assert_allclose(model.coef_, [2, -1], atol=0.3)
    std = model.predict(masked, return_std=True)[1]
    assert std[:3].min() > 2 * std[3:].max()


@pytest.mark.parametrize(
    "container", [pd.Series, lambda y: y, lambda y: pl.Series(list(y), dtype=pl.Enum(y.categories))]
)
def test_an_ordered_label_needs_no_name(container):
    state = pd.Categorical.from_codes((Y > 0).astype(int), ["well", "sick"], ordered=True)
    model = SparseMultiTaskClassifier().fit(X, container(state))
    assert model.posterior_.classes == {"y0": ("well", "sick")}
    assert model.coef_[0, 0] > 0


def test_a_polars_series_with_no_name_is_matched_by_position():
    model = SparseMultiTaskRegressor().fit(X, pl.Series("y", Y.to_numpy()))
    assert model.score(X, pl.Series(Y.to_numpy())) == model.score(X, Y)


def test_an_arrow_table_is_its_pandas_frame():
    table, groups = pa.table(X.set_axis(X.index**2)), pd.Series({"b": "q", "a": "p"})
    model = SparseMultiTaskRegressor(groups=groups).fit(table, Y.to_numpy())
    assert list(model.feature_names_in_) == ["a", "b"]
    posterior = sbmtl.fit_ep(
        sbmtl.Model(sbmtl.priors.VarianceGamma(), groups=groups), table, Y.to_numpy()
    )
    assert posterior.summary()["group"].to_dict() == {"a": "p", "b": "q"}


def test_equal_weights_that_sum_to_one_are_no_weights():
    weighted = SparseMultiTaskClassifier().fit(X, Y > 0, sample_weight=np.full(60, 1 / 60))
    assert_allclose(weighted.coef_, SparseMultiTaskClassifier().fit(X, Y > 0).coef_, atol=1e-6)


def test_the_manuals_scorer_is_the_log_loss_of_a_cell():
    labels = np.column_stack([Y > 0, X["b"] + RNG.normal(size=60) > 0]).astype(int)
    model = SparseMultiTaskClassifier().fit(X, labels)
    scorer = make_scorer(
        lambda y, p: -log_loss(y.ravel(), p.ravel()), response_method="predict_proba"
    )
    assert_allclose(scorer(model, X, labels), model.posterior_.log_predictive(X, labels), rtol=1e-6)
