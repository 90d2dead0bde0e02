"""Rows are read in chunks of bounded size, and are sampled fairly."""

import numpy as np
import pytest
from helpers import fit, small_problem
from numpy.testing import assert_allclose
from scipy import sparse

import sbmtl
from sbmtl.inference.data import rows
from sbmtl.inference.data.rows import Chunk, local_rows, sample_rows


def test_tall_sparse_rows_are_streamed(monkeypatch):
    X, Y, _ = small_problem(700)
    from_dense = fit("ep", X, Y > 0, likelihood="probit")

    densified_lengths = []
    toarray = sparse.csr_array.toarray

    def recording_toarray(matrix):
        densified_lengths.append(matrix.shape[0])
        return toarray(matrix)

    monkeypatch.setattr(rows, "_CHUNK_VALUES", 100)
    monkeypatch.setattr(sparse.csr_array, "toarray", recording_toarray)
    streamed = fit("ep", sparse.csr_array(X), Y > 0, likelihood="probit")
    assert max(densified_lengths) <= 256
    assert_allclose(streamed.coef, from_dense.coef, atol=1e-7)


@pytest.mark.parametrize("is_in_memory", [True, False])
def test_a_sample_of_discrete_rows_has_the_rates_of_all(is_in_memory):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 2, (20_000, 3)).astype(float)
    y = (rng.random((20_000, 1)) < 0.3).astype(float)
    whole = Chunk(X, y, np.ones(20_000))
    sample = sample_rows(local_rows(whole), whole if is_in_memory else None, 2000)
    assert sample.targets.mean() == pytest.approx(0.3, abs=0.04)
    assert_allclose(sample.features.mean(0), 0.5, atol=0.04)


def test_many_discrete_rows_are_not_called_curved():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 10, (20_000, 2))
    y = 0.2 * X[:, 0] - 0.1 * X[:, 1] + rng.normal(size=20_000) > 0.5
    notices = sbmtl.SparseMultiTaskClassifier().fit(X, y).posterior_.notices
    assert not any("curved" in notice for notice in notices)
