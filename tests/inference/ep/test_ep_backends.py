"""A spread of fits by EP gives one answer, whatever the backend or the rounding."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sbmtl
from sbmtl import Model, priors
from sbmtl.datasets import simulate


class SizeAware(priors.Prior):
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


def mixed(truth):
    """The first task as a label, and gaps in the second."""
    Y = truth.Y.copy()
    Y[:, 0], Y[::4, 1] = Y[:, 0] > 0, np.nan
    return truth._replace(Y=Y)


def with_copy(truth):
    X = truth.X.copy()
    X[:, -1] = -2 * X[:, np.argmax(truth.active)]
    return truth._replace(X=X)


def with_constant(truth):
    return truth._replace(Y=np.column_stack([truth.Y, np.full(len(truth.Y), 7.0)]))


MIXED = {"likelihood": ["probit", "gaussian", "gaussian"], "noise": "per_task"}
GROUPS = [0, 0, 1, 2, 2, 2, 3, 4, 4, 5, 6, 6]
SPARSE = priors.VarianceGamma()
COUNTS = np.random.default_rng(0).integers(0, 3, 60)

# name: the simulation, the model, and the options of the fit
FITS = {
    "wide and collinear": (wide(feature_correlation=0.9), Model(SPARSE, noise="per_task"), {}),
    "pooled tasks": (simulate(50, 20, 15, 4, n_test=6), Model(SPARSE, rank=2), {}),
    "rank 0, a constant task and sample weights": (
        with_constant(tall()),
        Model(priors.StudentT(), rank=0, noise="shared"),
        {"sample_weight": COUNTS},
    ),
    "one task, a duplicate and ARD": (
        with_copy(simulate(40, 8, 1, 2, n_test=6)),
        Model(priors.ARD()),
        {},
    ),
    "groups, covariates and an own prior": (
        tall(noise_correlation=0.6),
        Model(SizeAware(), groups=GROUPS, covariates=[9]),
        {},
    ),
    "correlated noise with missing targets": (
        simulate(60, 200, 5, 5, noise_correlation=0.7, missing=0.2, n_test=6),
        Model(SPARSE),
        {},
    ),
    "wide labels": (wide(labels=True), Model(SPARSE, likelihood="probit"), {}),
    "mixed": (mixed(tall()), Model(SPARSE, **MIXED), {}),
    "fixed noise and tau": (tall(), Model(half_cauchy(), noise_variance=0.5, tau=0.3), {}),
    "fixed task covariance": (tall(), Model(SPARSE, task_covariance=np.eye(3) + 0.5), {}),
}


def results(name, backend):
    truth, model, options = FITS[name]
    posterior = sbmtl.fit_ep(model, truth.X, truth.Y, backend=backend, **options)
    names = "coef", "coef_std", "lfsr", "intercept", "noise_variance", "task_correlation", "n_iter"
    found = {name: getattr(posterior, name) for name in names}
    return found | {"predictions": posterior.predict(truth.X_test, return_std=True)}


def test_tasks_of_equal_variance_give_one_answer():
    """This Σ has a repeated eigenvalue, so that rounding could choose the rotation."""
    truth, model, _ = FITS["fixed task covariance"]
    first, second = (sbmtl.fit_ep(model, truth.X, truth.Y * factor) for factor in (1, 1 + 1e-13))
    assert_allclose(first.lfsr, second.lfsr, atol=1e-7)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n == "mixed" else [pytest.mark.slow]) for n in FITS]
)
def test_numpy_and_jax_agree(name):
    on_jax = results(name, "jax")
    for key, expected in results(name, "numpy").items():
        assert_allclose(on_jax[key], expected, 0, 1e-6 * np.abs(expected).max(), err_msg=key)
