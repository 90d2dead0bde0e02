"""A second run finds an effect that belongs only to the difference of two collinear features."""

import numpy as np
import pytest
from ep_helpers import contrast_of_near_copies
from sklearn.linear_model import RidgeCV

from sbmtl import SparseMultiTaskRegressor


@pytest.mark.parametrize(("n_rows", "n_features"), [(60, 20), (200, 100), (1000, 20)])
@pytest.mark.parametrize("missing", [0.0, 0.1])
def test_the_contrast_of_two_near_copies_is_found(n_rows, n_features, missing):
    rng = np.random.default_rng(42)
    X, Y = contrast_of_near_copies(rng, n_rows + 500, n_features)
    observed = np.where(rng.random((n_rows, 2)) < missing, np.nan, Y[:n_rows])

    def held_out_error(model):
        return np.mean((model.predict(X[n_rows:]) - Y[n_rows:]) ** 2)

    regressor = SparseMultiTaskRegressor().fit(X[:n_rows], observed)
    ridge = RidgeCV(np.logspace(-6, 6, 25)).fit(X[:n_rows], Y[:n_rows])
    assert held_out_error(regressor) < 1.1 * held_out_error(ridge)


def test_a_contrast_is_often_found_with_nearly_as_many_features_as_rows():
    errors = []
    for seed in range(20, 30):
        X, Y = contrast_of_near_copies(np.random.default_rng(seed), 560, 50)
        predicted = SparseMultiTaskRegressor().fit(X[:60], Y[:60]).predict(X[60:])
        errors.append(np.mean((predicted - Y[60:]) ** 2))
    # The noise variance is 0.25, and missing the contrast would add 1.
    assert np.count_nonzero(np.less(errors, 0.35)) >= 4
