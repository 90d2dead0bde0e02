"""The marginals of the weights agree with a plain sum over the mixture."""

import numpy as np
from ep_helpers import given_each_grid_point
from numpy.testing import assert_allclose
from scipy import sparse, special

from sbmtl.inference.ep.marginals import tilted_marginals


def test_marginals_are_those_of_the_unrotated_mixture(step):
    iteration, _, iterate = step
    tasks = iterate.linear.tasks
    zero = iterate.tilted.probabilities[0]
    probabilities = iterate.tilted.probabilities[1:, None]
    _, rotated_means, rotated_variances = given_each_grid_point(iterate, iteration.settings)
    means = tasks.backward @ rotated_means
    variances = tasks.backward**2 @ rotated_variances
    mean = (probabilities * means).sum(0)
    mean_square = (probabilities * (means**2 + variances)).sum(0)
    negative = (probabilities * special.ndtr(-means / variances**0.5)).sum(0)

    identity = sparse.eye_array(mean.shape[1], format="csr")
    std, lfsr = tilted_marginals(iterate.tilted, tasks, identity, iteration.settings).std_and_lfsr()
    assert_allclose(std**2, mean_square - mean**2, rtol=1e-4)
    assert_allclose(lfsr, zero + np.minimum(negative, 1 - zero - negative), atol=1e-7)
