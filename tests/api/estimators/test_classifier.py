"""The classifier: its probabilities, its labels and its accuracy."""

import numpy as np
import pytest
from helpers import EASY_FOR_NUTS, NUTS, small_problem
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import ndtr
from sklearn.metrics import roc_auc_score

from sbmtl import SparseMultiTaskClassifier

X, Y, _ = small_problem()
QUICK_NUTS = EASY_FOR_NUTS | {"max_iter": 300, "random_state": 0}


@pytest.mark.parametrize("method", ["ep", "vi", NUTS])
@pytest.mark.usefixtures("long_chains")
def test_every_method_recovers_the_probabilities(method):
    features, latent, weights = small_problem(200, noise=1.0)
    labels = latent > 0
    parameters = QUICK_NUTS if method == "nuts" else {}
    classifier = SparseMultiTaskClassifier(method=method, **parameters).fit(features, labels)
    assert classifier.posterior_.method == method
    assert classifier.converged_
    if method == "nuts":  # its prior here is not sparse, so the oracle is EP under the same one
        by_ep = SparseMultiTaskClassifier(**EASY_FOR_NUTS).fit(features, labels)
        expected = by_ep.predict_proba(features)
    else:
        expected = ndtr(features @ weights.T)
    assert np.abs(classifier.predict_proba(features) - expected).mean() < 0.04
    assert classifier.support_[:2].all()


@pytest.mark.slow
@pytest.mark.parametrize("pair", [(-1, 1), (False, True), ("no", "yes"), (2.0, 5.0)])
def test_any_two_labels_give_the_same_fit(pair):
    negative, positive = pair
    zero_one = SparseMultiTaskClassifier().fit(X, (Y > 0).astype(int))
    relabelled = SparseMultiTaskClassifier().fit(X, np.where(Y > 0, positive, negative))
    assert_array_equal(relabelled.predict_proba(X), zero_one.predict_proba(X))
    assert_array_equal(relabelled.predict(X), np.array(pair)[zero_one.predict(X)])


def test_accuracy_skips_missing_labels():
    labels = Y > 0
    is_missing = np.arange(40)[:, None] < [0, 10, 20]
    classifier = SparseMultiTaskClassifier().fit(X, labels)
    is_correct = classifier.predict(X) == labels
    accuracy = classifier.score(X, np.where(is_missing, np.nan, labels))
    assert_allclose(accuracy, is_correct[~is_missing].mean())


def test_each_item_of_classes_acts_as_the_array_of_its_pair():
    features, latent, _ = small_problem(80, noise=1.0)
    classifier = SparseMultiTaskClassifier().fit(features, np.where(latent > 0, "yes", "no"))
    pair = classifier.classes_[1]
    negative, positive = pair
    assert (negative, positive) == ("no", "yes")
    assert pair.tolist() == ["no", "yes"]
    assert pair.shape == (2,)
    assert_array_equal(pair[np.array([1, 1, 0])], ["yes", "yes", "no"])
    assert_array_equal(pair == "yes", [False, True])


def test_scene_is_classified_well(data_folder):
    scene = np.load(data_folder / "scene.npz")
    is_training = scene["train"]
    classifier = SparseMultiTaskClassifier().fit(scene["X"][is_training], scene["Y"][is_training])
    X_test = scene["X"][~is_training]
    Y_test = scene["Y"][~is_training]
    assert classifier.score(X_test, Y_test) >= 0.895
    assert roc_auc_score(Y_test, classifier.predict_proba(X_test), average="micro") >= 0.925
