"""What spares a large fit time or memory gives the answers of the plain arithmetic."""

import collections
import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, optimize, sparse, special, stats

import sbmtl
from sbmtl import Model, likelihoods, priors
from sbmtl.inference.choose_terms.reading import read_source
from sbmtl.inference.data import batches
from sbmtl.inference.data.problem import correlations
from sbmtl.inference.ep import tuning
from sbmtl.inference.ep.fit import make_ep_problem, run
from sbmtl.inference.ep.linear import Cavity
from sbmtl.inference.ep.sites import Tilted, log_evidence, tilted_moments, wanted_moments
from sbmtl.inference.ep.state import Settings
from sbmtl.inference.numerics import backend as backends
from sbmtl.inference.numerics.backend import NUMPY
from sbmtl.inference.numerics.design import GramDesign, RowDesign
from sbmtl.inference.numerics.linalg import times_sparse
from sbmtl.inference.numerics.solver import TaskRotation, rotate_tasks

MODEL = Model(priors.VarianceGamma(), noise="per_task")


@pytest.fixture
def decompositions(monkeypatch):
    """Counts by type. Small problems take the shortcuts too, and get no signals."""
    monkeypatch.setattr("sbmtl.inference.entry.with_signals", lambda _, posterior: posterior)
    counts = collections.Counter()
    monkeypatch.setattr(tuning, "MANY_AXES", 1)
    for design in GramDesign, RowDesign:

        def decompose(self, roots, plain=design.decompose):
            counts[roots[0].dtype.name] += 1
            return plain(self, roots)

        monkeypatch.setattr(design, "decompose", decompose)
    return counts


def plain_fit(X, Y, model=MODEL, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "MANY_AXES", np.inf)
        return sbmtl.fit_ep(model, X, Y, **options)


def distance(first, second):
    """Between two posteriors' weights, in deviations."""
    return np.sqrt(((first.coef - second.coef) ** 2).sum() / (second.coef_std**2).sum())


@pytest.mark.parametrize("missing", [0.0, 0.2])
@pytest.mark.parametrize("shape", [(120, 400), (300, 80)], ids=["wide", "tall"])
def test_shortcuts_save_decompositions_and_keep_the_fixed_point(shape, missing, decompositions):
    X, Y = sbmtl.datasets.simulate(*shape, 4, 8, feature_correlation=0.7, missing=missing)[:2]
    quick = sbmtl.fit_ep(MODEL, X, Y)
    assert decompositions.total() < quick.n_iter
    assert set(decompositions) == {"float32" if shape[0] < shape[1] else "float64"}
    exact = plain_fit(X, Y, tol=1e-7)
    assert distance(quick, exact) < 0.05
    assert_allclose(quick.predict(X, True)[1], plain_fit(X, Y).predict(X, True)[1], rtol=0.01)
    assert distance(sbmtl.fit_ep(MODEL, X, Y, tol=1e-7), exact) < 1e-4


def test_little_noise_is_fitted_in_float64(decompositions):
    X, Y = sbmtl.datasets.simulate(120, 400, 4, 8, r_squared=0.99999)[:2]
    quick = sbmtl.fit_ep(MODEL, X, Y)
    assert decompositions["float64"]
    assert distance(quick, plain_fit(X, Y)) < 0.2


@pytest.mark.parametrize("missing", [0.0, 0.2])
@pytest.mark.parametrize(("many_axes", "error"), [(np.inf, 1e-10), (1, 1e-3)])
def test_fits_from_the_spectrum_are_those_of_the_weights(many_axes, error, missing, monkeypatch):
    monkeypatch.setattr(tuning, "MANY_AXES", many_axes)
    X, Y = sbmtl.datasets.simulate(120, 400, 4, 8, noise_correlation=0.6, missing=missing)[:2]
    model = dataclasses.replace(MODEL, noise="correlated")
    problem = make_ep_problem(model, read_source(model, X, Y))
    fits = run(problem, NUMPY, 100, 1e-3, progress=False)[1].last.linear.fits
    expected = fits.weights @ problem.data.design.matrix.T
    assert_allclose(fits.response.of_features, expected, atol=error)


@pytest.mark.parametrize("unit", [1e-30, 1.0, 1e30])
def test_sums_over_the_grid_in_float32_keep_the_site_of_a_clear_effect(unit):
    """With z-scores up to 100, 1 − variance·c falls to 10⁻⁴, and a site is its inverse."""
    rng = np.random.default_rng(0)
    settings = Settings(5, 3, "per_task", True, True, None, ((50, 1),), True)
    tasks = TaskRotation(np.eye(5), np.eye(5), np.array([9.0, 3, 1, 1, 1]))
    c, grid = rng.uniform(1, 2, (3, 50)) / unit, np.geomspace(1e-3, 1e9, 40) * unit
    z = rng.choice([-1, 1], (5, 50)) * np.geomspace(0.1, 100, 50)
    cavity = Cavity(c, z * c[settings.class_of_task] ** 0.5)

    def sums(dtype):
        logs = np.pad(log_evidence(cavity, grid, tasks, settings, dtype), [(1, 0), (0, 0)])
        tilted = Tilted(cavity, grid, special.softmax(logs, 0))
        moments = tilted_moments(tilted, tasks, settings, dtype)
        mean, variance, *_ = wanted_moments(tilted, moments, tasks, settings)
        return mean, 1 - variance * c, np.diag(moments.leading_scatter)

    for single, double in zip(sums(np.float32), sums(float), strict=True):
        assert not np.array_equal(single, double)
        assert_allclose(single, double, rtol=0.02)


def test_one_task_effects_weighed_in_float32(decompositions):
    X, Y = sbmtl.datasets.simulate(120, 400, 4, 4)[:2]
    Y[:, 1] += 5 * X[:, 7]
    model = dataclasses.replace(MODEL, task_specific=True)
    quick = sbmtl.fit_ep(model, X, Y)
    assert set(decompositions) == {"float32"}
    exact = plain_fit(X, Y, model)
    assert quick.lfsr[1, 7] < 1e-6 < 0.9 < quick.lfsr[0, 7]
    assert distance(quick, exact) < 0.05
    assert_allclose(quick.coef_std[1, 7], exact.coef_std[1, 7], rtol=0.01)


@pytest.mark.parametrize("dtype", [np.float32, float])
@pytest.mark.parametrize("zeros", [[], [0, 3, 17], [18, 19], range(20)])
def test_wide_rows_are_decomposed_with_columns_of_zeros(zeros, dtype):
    rng = np.random.default_rng(0)
    X, roots = rng.normal(size=(6, 20)), rng.uniform(1, 2, 20).astype(dtype)
    X[:, list(zeros)], X[0, 5] = 0, 0
    values, basis, vectors = RowDesign(X).decompose((roots[:, None, None],))
    error = 1000 * np.finfo(dtype).eps
    assert_allclose(values**0.5, linalg.svdvals(X * roots)[::-1], atol=error)
    assert_allclose(vectors @ basis, X * roots, atol=error)


@pytest.mark.parametrize("is_full", [False, True])
def test_a_rotation_to_the_leading_tasks_alone(is_full):
    rng = np.random.default_rng(0)
    noise, covariance = stats.wishart(20, np.eye(12)).rvs(2, rng)
    noise = noise if is_full else np.diag(np.diag(noise))
    root = np.linalg.cholesky(noise) if is_full else np.diag(noise) ** 0.5
    forward, backward, variances = rotate_tasks(root, covariance, 3)
    exact, rotated = linalg.eigvalsh(covariance, noise)[::-1], forward @ covariance @ forward.T
    assert_allclose(variances, [*exact[:3], *[exact[3:].mean()] * 9])
    assert_allclose(rotated[:3], np.diag(exact)[:3], atol=1e-12)
    assert_allclose([forward @ noise @ forward.T, forward @ backward], [np.eye(12)] * 2, atol=1e-12)
    with pytest.raises(np.linalg.LinAlgError):
        rotate_tasks(root, covariance * np.nan, 3)


@pytest.mark.parametrize("backend", ["numpy", pytest.param("jax", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("noise", "missing"), [("per_task", 0.1), ("correlated", 0)])
def test_pooled_tasks_need_no_axes_of_their_own(noise, missing, backend, monkeypatch):
    X, Y = sbmtl.datasets.simulate(80, 12, 24, 3, missing=missing, noise_correlation=0.4)[:2]
    model = dataclasses.replace(MODEL, rank=2, noise=noise, task_specific=True)
    whole = sbmtl.fit_ep(model, X, Y)
    monkeypatch.setattr(tuning, "MANY_AXES", 13)
    leading = sbmtl.fit_ep(model, X, Y, backend=backend)
    for name in "coef", "coef_std", "lfsr":
        assert_allclose(getattr(leading, name), getattr(whole, name), atol=1e-7)
    assert_allclose(leading.predict(X, True), whole.predict(X, True), atol=1e-7)


@pytest.mark.full
def test_a_prior_that_is_still_becoming_sparse_is_not_taken_to_circle():
    """Least squares on the five true features alone would have an error of 6/200."""
    data = sbmtl.datasets.simulate(200, 8000, 20, 5, feature_correlation=0.7)
    posterior = sbmtl.fit_ep(MODEL, data.X, data.Y)
    assert not posterior.notices
    assert data.signal_error(posterior.predict(data.X_test)) < 1.3 * 6 / 200


@pytest.mark.parametrize("shape", [(30, 60), (60, 8)], ids=["wide", "tall"])
def test_small_integers_are_read_as_they_are_and_never_written_to(shape):
    rng = np.random.default_rng(0)
    X = rng.integers(3, size=shape, dtype=np.uint8)
    X[:, 1], X[:, 2] = X[:, 0], 1
    Y, floats = X[:, :2] + rng.normal(size=(len(X), 2)), X.astype(float)
    floats.flags.writeable = False
    assert read_source(MODEL, X, Y).whole.features.dtype == np.uint8
    assert_array_equal(sbmtl.fit_ep(MODEL, X, Y).coef, sbmtl.fit_ep(MODEL, floats, Y).coef)

    sample_weights = rng.integers(1, 4, len(X))
    found = correlations(read_source(MODEL, X, Y, sample_weights), np.array([0, 2, 5]))
    expected = np.corrcoef(np.delete(floats, 2, 1).repeat(sample_weights, 0).T)[[0, 4]]
    assert_allclose(np.delete(found[[0, 2]], 2, 1), expected, atol=1e-12)
    assert not found[1].any()


def test_correlations_survive_a_large_offset():
    X, Y = sbmtl.datasets.simulate(30, 60, 2, 2, feature_correlation=0.7)[:2]
    found = correlations(read_source(MODEL, X + 1e9, Y), np.arange(3))
    assert_allclose(found, np.corrcoef(X.T)[:3], atol=1e-5)


@pytest.fixture
def stand_in_gpu(monkeypatch):
    """Every problem takes the path of a GPU, on whatever device JAX has."""
    monkeypatch.setattr(backends, "has_gpu", lambda: True)
    monkeypatch.setattr(backends, "_WORK_THAT_REPAYS_A_GPU", 0)


@pytest.mark.full
@pytest.mark.usefixtures("stand_in_gpu")
@pytest.mark.filterwarnings("ignore:Through sample_weight or copies")
def test_wide_rows_on_a_device_give_the_hosts_fit(monkeypatch):
    """With a copy, a constant, a group, a covariate, frequencies, gaps and a one-task effect."""
    rng = np.random.default_rng(0)
    X = rng.integers(3, size=(300, 320), dtype=np.uint8)
    X[:, 1], X[:, 2] = 2 - X[:, 0], 1
    Y = X[:, [0, 4, 9]] @ rng.normal(size=(3, 3)) + rng.normal(size=(300, 3))
    Y[:, 0] += 2 * X[:, 20]
    Y[X[:, 9] == 2, 1] = np.nan
    groups = [0, 1, 2, 3, 3, 3, *range(6, 320)]
    model = dataclasses.replace(
        MODEL, groups=groups, covariates=[9], task_specific=True, noise="auto"
    )
    options = {"sample_weight": rng.integers(1, 3, 300)}
    monkeypatch.setattr("sbmtl.inference.data.rows._CHUNK_CELLS", 1)

    found, expected = (plain_fit(X, Y, model, backend=b, **options) for b in ("auto", "numpy"))
    assert found.notices == expected.notices
    for name in "coef", "coef_std", "lfsr":
        assert_allclose(getattr(found, name), getattr(expected, name), atol=1e-7)
    assert_allclose(found.predict(X[::-1], True), expected.predict(X[::-1], True), atol=1e-7)


@pytest.mark.usefixtures("stand_in_gpu")
@pytest.mark.parametrize("shape", [(30, 60), (600, 8)], ids=["wide", "tall"])
def test_rows_summarised_on_a_device_have_their_moments(shape, monkeypatch):
    monkeypatch.setattr("sbmtl.inference.data.rows._CHUNK_CELLS", 1)
    X, Y = sbmtl.datasets.simulate(*shape, 3, 2, missing=0.2)[:2]
    summary = read_source(MODEL, X + 1e6, Y, may_use_gpu=True).summary
    values = np.hstack([X + 1e6, Y])
    assert_array_equal(summary.n_missing, np.isnan(values).sum(0))
    assert_allclose(summary.columns.variance, np.nanvar(values, 0), rtol=1e-8)
    assert_array_equal(summary.columns.high, np.nanmax(values, 0))
    if shape[0] > shape[1]:
        assert type(summary.scatter) is np.ndarray
        assert_allclose(summary.scatter[:8, :8] / 600, np.cov(X.T, ddof=0), atol=1e-8)


@pytest.mark.slow
def test_short_batches_give_the_same_labels(monkeypatch):
    monkeypatch.setattr(batches, "_SHORT_ROWS", 20)
    monkeypatch.setattr(batches, "_SHORT_CELLS", 1)
    X, Y = sbmtl.datasets.simulate(90, 6, 3, 2)[:2]
    model = Model(priors.VarianceGamma(), likelihood="probit")
    ours, compiled = (sbmtl.fit_ep(model, X, Y > 0, backend=name) for name in ("numpy", "jax"))
    assert_allclose(compiled.coef, ours.coef, atol=1e-6)


def test_the_missing_value_of_r_is_a_gap_like_any_other():
    """It is a signalling NaN, on which arithmetic warns."""
    X, Y = sbmtl.datasets.simulate(40, 6, 3, 2, missing=0.2)[:2]
    from_r = np.where(np.isnan(Y), np.uint64(0x7FF00000000007A2), Y.view(np.uint64)).view(float)
    assert_array_equal(sbmtl.fit_ep(MODEL, X, from_r).coef, sbmtl.fit_ep(MODEL, X, Y).coef)


@pytest.mark.parametrize("extra", [0, 0.01, 0.5])
@pytest.mark.parametrize("n_columns", [0, 12, 20])
def test_a_product_with_a_nearly_diagonal_matrix(extra, n_columns):
    rng = np.random.default_rng(0)
    dense, matrix = rng.normal(size=(5, 20)), np.eye(20)
    matrix = (matrix + (rng.random((20, 20)) < extra))[:, :n_columns]
    for each in matrix, matrix[::-1] * np.arange(n_columns):
        assert_allclose(times_sparse(dense, sparse.csr_array(each)), dense @ each)


@pytest.mark.parametrize("variance", [1e-3, 1.0, 30.0, 1e3])
def test_a_labels_cavity_is_found_however_wide_it_is(variance):
    def hazard(z):
        return np.exp(stats.norm.logpdf(z) - stats.norm.logcdf(z))

    def miss(z, margin):
        return z + variance / (1 + variance) * hazard(z) - margin

    margins, std = np.linspace(-3, 8, 23), np.sqrt(1 + variance)
    z = np.array([optimize.brentq(miss, -1e4, 10, args=(margin,)) for margin in margins])
    ones = np.ones_like(z)
    slope, _ = likelihoods.Probit()._match_site(ones, margins * std, variance * ones, ones)
    assert_allclose(slope * std, hazard(z), rtol=1e-4, atol=1e-8)
