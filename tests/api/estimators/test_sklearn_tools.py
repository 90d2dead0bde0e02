"""The estimators in scikit-learn's checks, and in its selectors, searches and scorers."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import small_problem
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.linear_model import RidgeCV
from sklearn.metrics import get_scorer, roc_auc_score
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    KFold,
    TunedThresholdClassifierCV,
    cross_val_predict,
    cross_val_score,
)
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from sbmtl import SparseMultiTaskClassifier, SparseMultiTaskRegressor, priors

X, Y, W = small_problem(80, noise=1.0)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.filterwarnings("ignore:Through sample_weight")  # they repeat 15 rows of 30 features
@parametrize_with_checks([SparseMultiTaskRegressor(), SparseMultiTaskClassifier()])
def test_scikit_learns_checks_pass(estimator, check):
    check(estimator)


def test_the_regressor_works_in_a_selector_and_in_a_pickled_grid_search():
    features, targets, _ = small_problem()
    pipeline = make_pipeline(SelectFromModel(SparseMultiTaskRegressor()), RidgeCV())
    selector = pipeline.fit(features, targets)[0]
    assert_array_equal(selector.get_support(indices=True), [0, 1])

    dense_prior = priors.StudentT(omega=1e3)
    sparse_prior = priors.VarianceGamma()
    search = GridSearchCV(SparseMultiTaskRegressor(), {"prior": [dense_prior, sparse_prior]}, cv=2)
    search.fit(features, targets)
    assert pickle.loads(pickle.dumps(search)).best_estimator_.prior == sparse_prior


@pytest.mark.parametrize("n_labels", [2, 3])
def test_the_multi_label_classifier_works_in_cross_validation_and_inspection(n_labels):
    labels = (Y[:, :n_labels] > 0).astype(int)
    pipeline = make_pipeline(StandardScaler(), SparseMultiTaskClassifier())
    held_out = cross_val_predict(pipeline, X, labels, cv=KFold(2), method="predict_proba")
    assert_allclose(held_out[40:], pipeline.fit(X[:40], labels[:40]).predict_proba(X[40:]))
    scores = cross_val_score(pipeline, X, labels, cv=KFold(2), scoring="roc_auc")
    assert_allclose(scores[1], roc_auc_score(labels[40:], held_out[40:]))

    classifier = pickle.loads(pickle.dumps(SparseMultiTaskClassifier().fit(X, labels)))
    dependence = partial_dependence(classifier, X, [0], grid_resolution=3)
    at_first_grid_value = X.copy()
    at_first_grid_value[:, 0] = dependence["grid_values"][0][0]
    expected = classifier.predict_proba(at_first_grid_value).mean(axis=0)
    assert_allclose(dependence["average"][:, 0], expected)
    importance = permutation_importance(classifier, X, labels, scoring="f1_micro", random_state=0)
    assert set(np.argsort(importance.importances_mean)[-2:]) == {0, 1}


def test_labels_can_be_calibrated_one_at_a_time_as_the_manual_says():
    labels = (Y > 0).astype(int)
    calibrated = MultiOutputClassifier(CalibratedClassifierCV(SparseMultiTaskClassifier(), cv=2))
    assert (calibrated.fit(X, labels).predict(X) == labels).mean() > 0.8


@pytest.mark.parametrize("scoring", ["roc_auc", "neg_log_loss", "accuracy"])
def test_an_ordered_label_scores_as_the_same_text_does(scoring):
    text = pd.Series(np.where(Y[:, 0] > 0, "case", "control"), name="ill")
    ordered = text.astype(pd.CategoricalDtype(["control", "case"], ordered=True))
    on_text = SparseMultiTaskClassifier().fit(X, text)
    on_ordered = SparseMultiTaskClassifier().fit(X, ordered)
    scorer = get_scorer(scoring)
    assert_allclose(scorer(on_text, X, text), scorer(on_ordered, X, ordered), rtol=1e-6)
    assert on_ordered.posterior_.classes["ill"] == ("control", "case")


def test_selectors_ignore_units_with_the_argument_that_the_manual_gives():
    features = X * [1e4, 1, 1, 1, 1, 1]
    regressor = SparseMultiTaskRegressor()
    for selector in (
        SelectFromModel(regressor, importance_getter="feature_importances_"),
        RFE(regressor, n_features_to_select=2, importance_getter="feature_importances_"),
    ):
        assert_array_equal(selector.fit(features, Y).get_support(), W.any(axis=0))


@pytest.mark.parametrize("random_effects", [None, ["site"]])
def test_the_classifier_works_in_the_tools_for_thresholds_calibration_and_selection(random_effects):
    features = pd.DataFrame(X).add_prefix("x").assign(site=np.arange(len(X)) % 4)
    y = np.where(Y[:, 0] > 1, "case", "well")
    classifier = SparseMultiTaskClassifier(random_effects=random_effects).fit(features, y)
    log_probabilities = classifier.predict_log_proba(features)
    assert_allclose(np.exp(log_probabilities), classifier.predict_proba(features))
    assert_allclose(classifier.decision_function(features), np.diff(log_probabilities).ravel())

    cautious = FixedThresholdClassifier(classifier, threshold=0.1, pos_label="case")
    is_flagged = cautious.fit(features, y).predict(features) == "case"
    assert_array_equal(is_flagged, classifier.predict_proba(features)[:, 0] >= 0.1)
    for tool in (TunedThresholdClassifierCV, CalibratedClassifierCV):
        assert tool(classifier, cv=2).fit(features, y).score(features, y) > 0.8

    selector = SelectFromModel(classifier, importance_getter="feature_importances_")
    assert list(selector.fit(features, y).get_feature_names_out()) == ["x0", "x1"]
