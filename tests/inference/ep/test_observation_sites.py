"""An observation's cavity is recovered from its posterior mean."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from sbmtl import likelihoods


def inverse_mills_ratio(z):
    return np.exp(stats.norm.logpdf(z) - stats.norm.logcdf(z))


@pytest.mark.parametrize("cavity_variance", [1e-3, 1.0, 30.0, 1e3])
def test_a_labels_cavity_is_found_however_wide_it_is(cavity_variance):
    """Means are in units of the standard deviation of the label's latent variable."""

    def error_of_tilted_mean(cavity_mean, tilted_mean):
        shift = cavity_variance / (1 + cavity_variance) * inverse_mills_ratio(cavity_mean)
        return cavity_mean + shift - tilted_mean

    tilted_means = np.linspace(-3, 8, 23)
    cavity_means = np.array(
        [optimize.brentq(error_of_tilted_mean, -1e4, 10, args=(mean,)) for mean in tilted_means]
    )
    std = np.sqrt(1 + cavity_variance)
    ones = np.ones_like(tilted_means)
    score, _ = likelihoods.Probit()._match_site(
        ones, tilted_means * std, cavity_variance * ones, ones
    )
    assert_allclose(score * std, inverse_mills_ratio(cavity_means), rtol=1e-4, atol=1e-8)
