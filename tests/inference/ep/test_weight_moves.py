"""Rare or clear labels do not throw EP off, even on features that are rare or nearly collinear."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale

import sbmtl


def test_rare_labels_on_many_near_copies_converge_quickly_and_predict_well():
    rng = np.random.default_rng(0)
    n_rows = 3000
    has_topic = rng.random((n_rows, 1)) < 0.015
    copies = has_topic ^ (rng.random((n_rows, 30)) < 0.0005)
    X = np.hstack([copies, rng.random((n_rows, 20)) < 0.05]).astype(float)
    probabilities = np.where(has_topic & (np.arange(12) < 2), 0.9, 0.01)
    Y = rng.random(probabilities.shape) < probabilities

    classifier = sbmtl.SparseMultiTaskClassifier().fit(X, Y)
    assert classifier.converged_
    assert classifier.n_iter_ < 50
    errors = classifier.posterior_.predict(X) - probabilities
    assert np.abs(errors[has_topic[:, 0]]).mean() < 0.03


@pytest.mark.parametrize("seed", range(3))
def test_collinear_features_of_a_clear_label_do_not_run_apart(seed):
    X, y = load_breast_cancer(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(scale(X), y, random_state=seed)
    classifier = sbmtl.SparseMultiTaskClassifier().fit(X_train, y_train)
    assert classifier.converged_
    assert classifier.n_iter_ < 70
    ours, logistic = (
        log_loss(y_test, model.predict_proba(X_test))
        for model in (classifier, LogisticRegression().fit(X_train, y_train))
    )
    assert ours < 1.3 * logistic


def test_labels_with_little_noise_converge_to_their_true_scale():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 10))
    y = 6 * X[:, 0] - 8 * X[:, 1] + rng.normal(size=3000) > 2
    classifier = sbmtl.SparseMultiTaskClassifier().fit(X, y)
    assert classifier.converged_
    assert classifier.n_iter_ < 120
    assert_allclose(classifier.posterior_.coef[0, :2], [6, -8], rtol=0.15)


@pytest.fixture
def tagged_pages(data_folder):
    """Give the words of 2,000 web pages and 150 of their tags. Long pages correlate the words."""
    with np.load(data_folder / "delicious.npz") as data:
        tags = np.random.default_rng(0).permutation(data["Y"].shape[1])[:150]
        X, Y = (data[name][data["train"]][:2000].astype(float) for name in "XY")
    return X, Y[:, tags]


@pytest.mark.full
def test_many_labels_on_correlated_words_converge_quickly(tagged_pages):
    classifier = sbmtl.SparseMultiTaskClassifier().fit(*tagged_pages)
    assert classifier.converged_
    assert classifier.n_iter_ < 40


@pytest.mark.full
def test_many_gaussian_tasks_on_correlated_words_converge(tagged_pages):
    X, Y = tagged_pages
    assert sbmtl.SparseMultiTaskRegressor(max_iter=80).fit(X, Y[:, Y.sum(0) > 2]).converged_
