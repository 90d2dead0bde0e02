"""A prior's masses on a grid agree with its distribution function."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from sbmtl import priors
from sbmtl.inference.numerics.grid import Grid
from sbmtl.models._hierarchy import Groups
from sbmtl.models._search_space import SearchSpace

SINGLE_FEATURE = Groups(3, np.array([1]))


class CappedHorseshoe:
    """The distribution of 2/(1/v + 1), where v is the variance under a horseshoe of scale 0.1."""

    def cdf(self, doubled):
        capped = np.minimum(doubled / 2, 1 - 1e-15)
        return stats.betaprime(0.5, 0.5, scale=0.01).cdf(capped / (1 - capped))


@pytest.mark.parametrize(
    ("prior", "doubled_variance"),
    [
        (priors.VarianceGamma(omega=-0.01, chi=3.0), stats.gamma(0.01, scale=2 * 2 / 3)),
        (priors.StudentT(omega=0.2, phi=3.0), stats.invgamma(0.2, scale=2 * 3 / 2)),
        (priors.Horseshoe(scale=0.1), stats.betaprime(0.5, 0.5, scale=2 * 0.01)),
        (priors.RegularizedHorseshoe(scale=0.1, slab=1.0), CappedHorseshoe()),
    ],
)
def test_grid_masses_are_differences_of_the_distribution_function(prior, doubled_variance):
    points = np.geomspace(1e-4, 1e3, 40)
    edges = np.append(points * np.sqrt(points[0] / points[1]), np.inf)
    no_hyperparameters = np.zeros((1, 0))
    factors = np.array([2.0])
    masses = Grid(points).masses(SearchSpace(prior), no_hyperparameters, factors, SINGLE_FEATURE)
    assert_allclose(masses[0, 0], np.diff(doubled_variance.cdf(edges), prepend=0), atol=2e-4)
