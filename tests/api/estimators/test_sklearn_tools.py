"""The tools of scikit-learn that read ``classes_`` or ``coef_``."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import small_problem
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.metrics import get_scorer, roc_auc_score
from sklearn.model_selection import KFold, cross_val_predict, cross_val_score
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sbmtl import SparseMultiTaskClassifier, SparseMultiTaskRegressor

X, Y, W = small_problem(80, noise=1.0)


@pytest.mark.parametrize("n_labels", [2, 3])
def test_the_multi_label_classifier_in_scikit_learns_tools(n_labels):
    labels = (Y[:, :n_labels] > 0).astype(int)
    pipeline = make_pipeline(StandardScaler(), SparseMultiTaskClassifier())
    held_out = cross_val_predict(pipeline, X, labels, cv=KFold(2), method="predict_proba")
    assert_allclose(held_out[40:], pipeline.fit(X[:40], labels[:40]).predict_proba(X[40:]))
    scores = cross_val_score(pipeline, X, labels, cv=KFold(2), scoring="roc_auc")
    assert_allclose(scores[1], roc_auc_score(labels[40:], held_out[40:]))

    fitted = pickle.loads(pickle.dumps(SparseMultiTaskClassifier().fit(X, labels)))
    dependence = partial_dependence(fitted, X, [0], grid_resolution=3)
    at_the_least = np.column_stack([np.full(80, dependence["grid_values"][0][0]), X[:, 1:]])
    assert_allclose(dependence["average"][:, 0], fitted.predict_proba(at_the_least).mean(0))
    importance = permutation_importance(fitted, X, labels, scoring="f1_micro", random_state=0)
    assert set(np.argsort(importance.importances_mean)[-2:]) == {0, 1}


def test_calibration_by_the_way_round_that_the_manual_gives():
    calibrated = MultiOutputClassifier(CalibratedClassifierCV(SparseMultiTaskClassifier(), cv=2))
    assert (calibrated.fit(X, 1 * (Y > 0)).predict(X) == (Y > 0)).mean() > 0.8


def test_each_item_of_classes_acts_as_the_array_of_its_pair():
    pair = SparseMultiTaskClassifier().fit(X, np.where(Y > 0, "yes", "no")).classes_[1]
    negative, positive = pair
    assert (negative, positive, pair.tolist(), pair.shape) == ("no", "yes", ["no", "yes"], (2,))
    assert_array_equal(pair[np.array([1, 1, 0])], ["yes", "yes", "no"])
    assert_array_equal(pair == "yes", [False, True])


@pytest.mark.parametrize("scoring", ["roc_auc", "neg_log_loss", "accuracy"])
def test_an_ordered_label_scores_as_the_same_text_does(scoring):
    text = pd.Series(np.where(Y[:, 0] > 0, "case", "control"), name="ill")
    ordered = text.astype(pd.CategoricalDtype(["control", "case"], ordered=True))
    fits = [SparseMultiTaskClassifier().fit(X, y) for y in (text, ordered)]
    scores = [get_scorer(scoring)(f, X, y) for f, y in zip(fits, (text, ordered), strict=True)]
    assert_allclose(*scores, rtol=1e-6)
    assert fits[1].posterior_.classes["ill"] == ("control", "case")


def test_selectors_ignore_units_with_the_argument_that_the_manual_gives():
    features, options = X * [1e4, 1, 1, 1, 1, 1], {"importance_getter": "feature_importances_"}
    regressor = SparseMultiTaskRegressor()
    for selector in (
        SelectFromModel(regressor, **options),
        RFE(regressor, n_features_to_select=2, **options),
    ):
        assert_array_equal(selector.fit(features, Y).get_support(), W.any(0))
