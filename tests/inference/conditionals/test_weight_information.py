"""Each weight's own information agrees with a direct sum over the rows."""

import itertools
from types import SimpleNamespace

import numpy as np
from numpy.testing import assert_allclose

from sbmtl.inference.conditionals.weight_information import information_sums, relative_information
from sbmtl.inference.data.batches import Batch


def test_relative_information_is_a_ratio_of_two_means_of_the_rows_precisions():
    """Feature 0 is rare, and meets the most precise rows. Feature 3 is constant."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 4))
    X[2:, 0] = 0
    X[:, 3] = 0
    sample_weights = rng.uniform(0.5, 2, 20)
    precisions, cavity_variances = rng.uniform(0.01, 0.2, (2, 20, 3))
    precisions[:2] = 2
    precisions[5] = -0.3

    batch = Batch(X, np.ones((20, 1)), np.zeros((20, 3)), sample_weights)
    design = SimpleNamespace(squares=lambda: sample_weights @ X**2)
    kappa = relative_information(
        information_sums(batch, precisions, cavity_variances),
        data=SimpleNamespace(total=sample_weights.sum(), design=design),
        likelihoods=SimpleNamespace(is_conjugate=np.array([False, False, True])),
    )

    row_precisions = np.where(precisions > 0, 1 / (1 / precisions + cavity_variances), 0)
    ratios = np.ones((3, 4))
    for task, feature in itertools.product(range(2), range(3)):
        own = np.average(row_precisions[:, task], weights=sample_weights * X[:, feature] ** 2)
        ratios[task, feature] = own / np.average(row_precisions[:, task], weights=sample_weights)
    assert ratios.min() < 1
    assert ratios[:2, 0].min() > 3
    assert_allclose(kappa, ratios.clip(1))
