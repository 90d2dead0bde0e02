"""The inputs that both estimators take: masked arrays, unnamed Series, Polars and Arrow."""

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
y = (2 * X["a"] - X["b"] + RNG.normal(size=60) / 3).rename("y")


def test_a_masked_value_is_missing():
    is_masked = np.zeros(X.shape, dtype=bool)
    is_masked[:3, 0] = True
    masked = np.ma.masked_equal(np.where(is_masked, -999, X), -999)
    with pytest.raises(ValueError, match=r"NaN.*impute=True"):
        SparseMultiTaskRegressor().fit(masked, y)
    regressor = SparseMultiTaskRegressor(impute=True).fit(masked, y)
    assert_allclose(regressor.coef_, [2, -1], atol=0.3)
    _, std = regressor.predict(masked, return_std=True)
    assert std[:3].min() > 2 * std[3:].max()


@pytest.mark.parametrize(
    "container",
    [
        pd.Series,
        lambda labels: labels,
        lambda labels: pl.Series(list(labels), dtype=pl.Enum(labels.categories)),
    ],
    ids=["pandas Series", "Categorical", "Polars Series"],
)
def test_an_ordered_label_needs_no_name(container):
    labels = pd.Categorical.from_codes((y > 0).astype(int), ["well", "sick"], ordered=True)
    classifier = SparseMultiTaskClassifier().fit(X, container(labels))
    assert classifier.posterior_.classes == {"y0": ("well", "sick")}
    assert classifier.coef_[0, 0] > 0


def test_a_polars_series_with_no_name_is_matched_by_position():
    regressor = SparseMultiTaskRegressor().fit(X, pl.Series("y", y.to_numpy()))
    assert regressor.score(X, pl.Series(y.to_numpy())) == regressor.score(X, y)


def test_an_arrow_table_is_read_as_its_pandas_frame():
    table = pa.table(X.set_axis(X.index**2))  # Arrow keeps an irregular index as a column
    groups = pd.Series({"b": "q", "a": "p"})
    regressor = SparseMultiTaskRegressor(groups=groups).fit(table, y.to_numpy())
    assert list(regressor.feature_names_in_) == ["a", "b"]
    model = sbmtl.Model(sbmtl.priors.VarianceGamma(), groups=groups)
    posterior = sbmtl.fit_ep(model, table, y.to_numpy())
    assert posterior.summary()["group"].to_dict() == {"a": "p", "b": "q"}


def test_equal_weights_that_sum_to_one_change_nothing():
    weighted = SparseMultiTaskClassifier().fit(X, y > 0, sample_weight=np.full(60, 1 / 60))
    unweighted = SparseMultiTaskClassifier().fit(X, y > 0)
    assert_allclose(weighted.coef_, unweighted.coef_, atol=1e-6)


def test_the_manuals_scorer_is_the_mean_log_predictive_of_an_observation():
    def negative_log_loss(observed, probabilities):
        return -log_loss(observed.ravel(), probabilities.ravel())

    labels = np.column_stack([y > 0, X["b"] + RNG.normal(size=60) > 0]).astype(int)
    classifier = SparseMultiTaskClassifier().fit(X, labels)
    scorer = make_scorer(negative_log_loss, response_method="predict_proba")
    expected = classifier.posterior_.log_predictive(X, labels)
    assert_allclose(scorer(classifier, X, labels), expected, rtol=1e-6)
