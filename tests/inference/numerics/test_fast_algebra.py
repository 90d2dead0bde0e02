"""The quick forms of some linear algebra give the answers of the plain forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse, stats

from sbmtl.inference.numerics.design import RowDesign
from sbmtl.inference.numerics.linalg import times_sparse
from sbmtl.inference.numerics.solver import rotate_tasks


@pytest.mark.parametrize("dtype", [np.float32, float])
@pytest.mark.parametrize("zero_columns", [[], [0, 3, 17], [18, 19], range(20)])
def test_wide_rows_are_decomposed_with_columns_of_zeros(zero_columns, dtype):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6, 20))
    roots = rng.uniform(1, 2, 20).astype(dtype)
    X[:, list(zero_columns)] = 0
    X[0, 5] = 0
    values, basis, vectors = RowDesign(X).decompose((roots[:, None, None],))
    error = 1000 * np.finfo(dtype).eps
    assert_allclose(values**0.5, linalg.svdvals(X * roots)[::-1], atol=error)
    assert_allclose(vectors @ basis, X * roots, atol=error)


@pytest.mark.parametrize("is_correlated", [False, True])
def test_a_rotation_finds_the_leading_tasks_and_pools_the_remaining_tasks(is_correlated):
    noise, covariance = stats.wishart(20, np.eye(12)).rvs(2, np.random.default_rng(0))
    if is_correlated:
        noise_root = np.linalg.cholesky(noise)
    else:
        noise = np.diag(np.diag(noise))
        noise_root = np.diag(noise) ** 0.5
    exact = linalg.eigvalsh(covariance, noise)[::-1]

    forward, backward, variances = rotate_tasks(noise_root, covariance, n_leading=3)
    assert_allclose(variances[:3], exact[:3])
    assert_allclose(variances[3:], np.full(9, exact[3:].mean()))
    assert_allclose((forward @ covariance @ forward.T)[:3], np.diag(exact)[:3], atol=1e-12)
    assert_allclose(forward @ noise @ forward.T, np.eye(12), atol=1e-12)
    assert_allclose(forward @ backward, np.eye(12), atol=1e-12)
    with pytest.raises(np.linalg.LinAlgError):
        rotate_tasks(noise_root, covariance * np.nan, n_leading=3)


@pytest.mark.parametrize("density", [0, 0.01, 0.5])
@pytest.mark.parametrize("n_columns", [0, 12, 20])
def test_a_product_with_a_nearly_diagonal_matrix_is_the_dense_product(density, n_columns):
    rng = np.random.default_rng(0)
    dense = rng.normal(size=(5, 20))
    nearly_identity = (np.eye(20) + (rng.random((20, 20)) < density))[:, :n_columns]
    reversed_and_scaled = nearly_identity[::-1] * np.arange(n_columns)
    for matrix in nearly_identity, reversed_and_scaled:
        assert_allclose(times_sparse(dense, sparse.csr_array(matrix)), dense @ matrix)
