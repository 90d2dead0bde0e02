"""Rare labels do not throw EP off, where features are rare or are near copies of each other."""

import numpy as np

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
