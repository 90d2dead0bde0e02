"""What the tests of saving and loading share."""

import pytest
from numpy.testing import assert_array_equal

import sbmtl

GIBBS = pytest.param("gibbs", marks=pytest.mark.slow)


def saved(posterior, folder, **options):
    """Save a posterior in a folder, in place of any earlier one, and give the file's path."""
    path = folder / "model.nc"
    posterior.save(path, **options)
    return path


def reloaded(posterior, folder, **options):
    """Save a posterior in a folder, and open it again."""
    return sbmtl.load(saved(posterior, folder, **options))


def assert_same_predictions(first, second, X):
    """Assert that two posteriors predict exactly the same means and standard deviations."""
    assert_array_equal(first.predict(X, return_std=True), second.predict(X, return_std=True))
