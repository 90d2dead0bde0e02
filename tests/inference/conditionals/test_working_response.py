import numpy as np
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

from sbmtl.inference.conditionals.working_response import implied_score, newton_step


def test_the_working_response_of_gaussian_targets_is_the_targets():
    rng = np.random.default_rng(0)
    noise = np.array([[1.0, 0.6], [0.6, 2.0]])
    targets, fitted = rng.normal(size=(2, 2, 5))
    log_density = multivariate_normal(cov=noise).logpdf
    residuals = (targets - fitted).T
    score = np.array(
        [(log_density(residuals - step) - log_density(residuals + step)) / 2 for step in np.eye(2)]
    )

    assert_allclose(newton_step(fitted, score, noise), targets)
    assert_allclose(implied_score(targets, fitted, np.linalg.inv(noise)), score)
