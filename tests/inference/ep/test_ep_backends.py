"""A wide range of fits by EP each give one answer, whatever the backend or the rounding."""

from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sbmtl
from sbmtl import Model, priors
from sbmtl.datasets import Simulation, simulate
from sbmtl.inference.data import batches
from sbmtl.inference.ep import tuning
from sbmtl.inference.numerics import backend as backends


class SizeAware(priors.Prior):
    """A user's own prior, whose shape grows with the size of the group."""

    shape: float | None = priors.learnt(0.3, low=1e-4, high=10)
    chi: float | None = priors.learnt(1.0)

    def gig(self, n_tasks, group_size):
        return -self.shape * group_size, self.chi, 0


def half_cauchy():
    from numpyro.distributions import HalfCauchy

    return priors.Custom(HalfCauchy(2.0))


def tall(**options):
    return simulate(60, 12, 3, 3, n_test=6, **options)


def wide(**options):
    return simulate(30, 60, 4, 3, r_squared=0.8, n_test=6, **options)


def with_label_and_missing_values(data):
    """Make the first task a label, and remove a quarter of the second task's values."""
    Y = data.Y.copy()
    Y[:, 0] = Y[:, 0] > 0
    Y[::4, 1] = np.nan
    return data._replace(Y=Y)


def with_duplicate_feature(data):
    X = data.X.copy()
    X[:, -1] = -2 * X[:, np.argmax(data.active)]
    return data._replace(X=X)


def with_constant_task(data):
    return data._replace(Y=np.column_stack([data.Y, np.full(len(data.Y), 7.0)]))


class Case(NamedTuple):
    data: Simulation
    model: Model
    sample_weight: np.ndarray | None = None


SPARSE = priors.VarianceGamma()
ALL_EFFECTS = {"background": True, "task_specific": True}
CASES = {
    "wide and collinear": Case(wide(feature_correlation=0.9), Model(SPARSE, noise="per_task")),
    "pooled tasks": Case(simulate(50, 20, 15, 4, n_test=6), Model(SPARSE, rank=2, **ALL_EFFECTS)),
    "rank 0, a constant task and sample weights": Case(
        with_constant_task(tall()),
        Model(priors.StudentT(), rank=0, noise="shared"),
        sample_weight=np.random.default_rng(0).integers(0, 3, 60),
    ),
    "one task, a duplicate and ARD": Case(
        with_duplicate_feature(simulate(40, 8, 1, 2, n_test=6)), Model(priors.ARD())
    ),
    "groups, covariates and a user's prior": Case(
        tall(noise_correlation=0.6),
        Model(SizeAware(), groups=[0, 0, 1, 2, 2, 2, 3, 4, 4, 5, 6, 6], covariates=[9]),
    ),
    "correlated noise with missing targets": Case(
        simulate(60, 200, 5, 5, noise_correlation=0.7, missing=0.2, n_test=6), Model(SPARSE)
    ),
    "wide labels": Case(wide(labels=True), Model(SPARSE, likelihood="probit")),
    "mixed": Case(
        with_label_and_missing_values(tall()),
        Model(
            SPARSE, likelihood=["probit", "gaussian", "gaussian"], noise="per_task", **ALL_EFFECTS
        ),
    ),
    "fixed noise and tau": Case(tall(), Model(half_cauchy(), noise_variance=0.5, tau=0.3)),
    "fixed task covariance": Case(tall(), Model(SPARSE, task_covariance=np.eye(3) + 0.5)),
}
ATTRIBUTES = "coef", "coef_std", "lfsr", "intercept", "noise_variance", "task_correlation", "n_iter"


def results_of(case, backend):
    data = case.data
    posterior = sbmtl.fit_ep(
        case.model, data.X, data.Y, backend=backend, sample_weight=case.sample_weight
    )
    results = {name: getattr(posterior, name) for name in ATTRIBUTES}
    return results | {"predictions": posterior.predict(data.X_test, return_std=True)}


def test_tasks_of_equal_variance_give_one_answer():
    """This Σ has a repeated eigenvalue, so that rounding could choose the rotation."""
    data, model, _ = CASES["fixed task covariance"]
    posterior = sbmtl.fit_ep(model, data.X, data.Y)
    perturbed = sbmtl.fit_ep(model, data.X, data.Y * (1 + 1e-13))
    assert_allclose(posterior.lfsr, perturbed.lfsr, atol=1e-7)


@pytest.mark.parametrize(
    "name",
    [name if name == "mixed" else pytest.param(name, marks=pytest.mark.slow) for name in CASES],
)
def test_numpy_and_jax_agree(name):
    on_jax = results_of(CASES[name], "jax")
    for key, expected in results_of(CASES[name], "numpy").items():
        tolerance = 1e-6 * np.abs(expected).max()
        assert_allclose(on_jax[key], expected, rtol=0, atol=tolerance, err_msg=key)


@pytest.mark.slow
def test_short_compiled_batches_give_the_same_fit_of_labels(monkeypatch):
    monkeypatch.setattr(batches, "_MIN_CPU_BATCH_ROWS", 20)
    monkeypatch.setattr(batches, "_CPU_BATCH_VALUES", 1)
    X, Y = simulate(90, 6, 3, 2)[:2]
    model = Model(SPARSE, likelihood="probit")
    on_numpy = sbmtl.fit_ep(model, X, Y > 0, backend="numpy")
    on_jax = sbmtl.fit_ep(model, X, Y > 0, backend="jax")
    assert_allclose(on_jax.coef, on_numpy.coef, atol=1e-6)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:Through sample_weight or copies")
def test_wide_rows_on_a_device_give_the_hosts_fit(monkeypatch):
    """Every problem is made to take the path of a GPU, on whatever device JAX has.

    This one has a duplicate, a constant, a group, a covariate, sample weights, missing targets and
    a task-specific effect.
    """
    monkeypatch.setattr(backends, "has_gpu", lambda: True)
    monkeypatch.setattr(backends, "_WORK_THAT_REPAYS_A_GPU", 0)
    monkeypatch.setattr("sbmtl.inference.data.rows._CHUNK_VALUES", 1)
    monkeypatch.setattr(tuning, "MIN_SIZE_FOR_SHORTCUTS", np.inf)

    rng = np.random.default_rng(0)
    X = rng.integers(3, size=(300, 320), dtype=np.uint8)
    X[:, 1] = 2 - X[:, 0]
    X[:, 2] = 1
    Y = X[:, [0, 4, 9]] @ rng.normal(size=(3, 3)) + rng.normal(size=(300, 3))
    Y[:, 0] += 2 * X[:, 20]
    Y[X[:, 9] == 2, 1] = np.nan
    sample_weight = rng.integers(1, 3, 300)
    groups = [0, 1, 2, 3, 3, 3, *range(6, 320)]
    model = Model(SPARSE, groups=groups, covariates=[9], task_specific=True, noise="auto")

    on_device = sbmtl.fit_ep(model, X, Y, backend="auto", sample_weight=sample_weight)
    on_host = sbmtl.fit_ep(model, X, Y, backend="numpy", sample_weight=sample_weight)
    assert on_device.notices == on_host.notices
    for name in "coef", "coef_std", "lfsr":
        assert_allclose(getattr(on_device, name), getattr(on_host, name), atol=1e-7)
    assert_allclose(
        on_device.predict(X[::-1], return_std=True),
        on_host.predict(X[::-1], return_std=True),
        atol=1e-7,
    )
