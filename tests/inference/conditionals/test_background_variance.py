"""The search for the background's variance finds the least deviance on a fine grid."""

import numpy as np
import pytest

from sbmtl.inference.conditionals.background import Eigenbasis, best_variance


@pytest.mark.parametrize("true_variance", [1e-3, 0.02, 0.3, 50.0])
@pytest.mark.parametrize("seed", range(5))
def test_the_search_finds_the_least_deviance(true_variance, seed):
    rng = np.random.default_rng(seed)
    spectrum = rng.lognormal(0, 2, 60)
    task_variances = rng.lognormal(size=3)
    per_variance = np.outer(task_variances, spectrum)
    squares = (1 + true_variance * per_variance) * rng.chisquare(1, per_variance.shape)

    def deviance(variance):
        total = 1 + np.multiply.outer(variance, per_variance)
        return (np.log(total) + squares / total).sum((-2, -1))

    found = best_variance(Eigenbasis(None, spectrum, None), task_variances, squares)
    assert deviance(found) < deviance(np.geomspace(1e-6, 1e3, 4000)).min() + 1e-5
