import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpyro import distributions

import sbmtl
from sbmtl import likelihoods, priors

NUTS = pytest.param("nuts", marks=pytest.mark.full)
BRIEF_NUTS = {"draws": 200, "warmup": 200, "chains": 1}
EASY_FOR_NUTS = {"prior": priors.Laplace(chi=2.0), "rank": 0}


class LogNormal(priors.Prior):
    location: float | None = priors.learnt(1.0, low=-30, high=30)

    def precision(self, n_tasks, group_size):
        return distributions.LogNormal(self.location, 2.0)


class GammaTargets(likelihoods.Likelihood):
    """A user's own."""

    shape: float | None = priors.learnt(2.0)

    def distribution(self, f, noise_std):
        return distributions.Gamma(self.shape, self.shape / jnp.exp(f))


LIKELIHOODS = {
    "gaussian": likelihoods.Gaussian(),
    "probit": likelihoods.Probit(),
    "student_t": likelihoods.StudentT(dof=6),
    "lognormal": likelihoods.LogNormal(),
    "poisson": likelihoods.Poisson(),
    "negative_binomial": likelihoods.NegativeBinomial(dispersion=0.4),
    "ordinal": likelihoods.Ordinal(levels=[1, 2, 3, 5], thresholds=[-1, 0.2, 0.8]),
    "censored": likelihoods.Censored(lower=-0.5, upper=2),
    "censored_log": likelihoods.Censored(lower=0.6, log=True),
    "own": GammaTargets(shape=4),
}


def mostly_full(cases, in_ci):
    """Leave these cases to the full run, apart from those whose ``str`` is listed."""
    assert set(in_ci) <= set(map(str, cases))
    return [pytest.param(c, marks=[] if str(c) in in_ci else pytest.mark.full) for c in cases]


def small_problem(n_rows=40, n_features=6, n_tasks=3, seed=0, noise=0.5):
    """Features 0 and 1 are active."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features))
    W = np.zeros((n_tasks, n_features))
    W[:, :2] = (1 + rng.random((n_tasks, 2))) * rng.choice([-1, 1], (n_tasks, 2))
    return X, X @ W.T + noise * rng.normal(size=(n_rows, n_tasks)), W


def fit(method, X, Y, sample_weight=None, options=None, **declaration):
    """Fit with a prior that suits the method. A fit that does not converge fails the test."""
    usual = {"ep": {"prior": priors.VarianceGamma()}, "vi": {"prior": priors.StudentT()}}
    usual["gibbs"] = {"prior": priors.SpikeAndSlab()}
    model = sbmtl.Model(**usual.get(method, EASY_FOR_NUTS) | {"noise": "per_task"} | declaration)
    options = (BRIEF_NUTS if method == "nuts" else {}) | (options or {})
    run = getattr(sbmtl, f"fit_{method}")
    return run(model, X, Y, sample_weight=sample_weight, progress=False, **options)


def linked(n_rows=150, seed=0):
    """f0 has the copy f1 and the mirrored near copy f2, and acts on a and b. f9 acts on c alone."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 40))
    X[:, 1], X[:, 2] = 3 * X[:, 0], -X[:, 0] + 0.03 * X[:, 2]
    Y = X[:, [0, 9]] @ [[1, -1, 0], [0, 0, 0.8]] + rng.normal(size=(n_rows, 3))
    return pd.DataFrame(X).add_prefix("f"), pd.DataFrame(Y, columns=list("abc"))


def sets_of(posterior):
    return {frozenset(row.features): row.tasks for row in posterior.signals().itertuples()}
