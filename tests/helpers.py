"""The data, declarations and ways of fitting that tests in several folders share."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpyro import distributions

import sbmtl
from sbmtl import likelihoods, priors
from sbmtl.inference.selection.design_effects.estimate import DesignEffects

# NUTS takes too long for CI, so a test that is run for several methods lists it by this parameter.
NUTS = pytest.param("nuts", marks=pytest.mark.full)
BRIEF_NUTS = {"draws": 200, "warmup": 200, "chains": 1}
# This model has no funnel and no loadings, so a brief chain converges.
EASY_FOR_NUTS = {"prior": priors.Laplace(chi=2.0), "rank": 0}

# Each method fits this model unless a test declares otherwise.
USUAL_DECLARATIONS = {
    "ep": {"prior": priors.VarianceGamma()},
    "vi": {"prior": priors.StudentT()},
    "gibbs": {"prior": priors.SpikeAndSlab()},
    "nuts": EASY_FOR_NUTS,
}


class LogNormal(priors.Prior):
    """A prior that a user might define, with one learnt hyperparameter."""

    location: float | None = priors.learnt(1.0, low=-30, high=30)

    def precision(self, n_tasks, group_size):
        return distributions.LogNormal(self.location, 2.0)


class GammaTargets(likelihoods.Likelihood):
    """A likelihood that a user might define, with the mean exp(f) and one learnt parameter."""

    shape: float | None = priors.learnt(2.0)

    def distribution(self, f, noise_std):
        return distributions.Gamma(self.shape, self.shape / jnp.exp(f))


# An example of each likelihood, with its parameters fixed.
LIKELIHOODS = {
    "gaussian": likelihoods.Gaussian(),
    "probit": likelihoods.Probit(),
    "student_t": likelihoods.StudentT(dof=6),
    "lognormal": likelihoods.LogNormal(),
    "poisson": likelihoods.Poisson(),
    "negative_binomial": likelihoods.NegativeBinomial(dispersion=0.4),
    "zero_inflated": likelihoods.ZeroInflated(dispersion=0.2, zero_probability=0.3),
    "binomial": likelihoods.Binomial(trials=8),
    "ordinal": likelihoods.Ordinal(levels=[1, 2, 3, 5], thresholds=[-1, 0.2, 0.8]),
    "censored": likelihoods.Censored(lower=-0.5, upper=2),
    "censored_log": likelihoods.Censored(lower=0.6, log=True),
    "own": GammaTargets(shape=4),
}


def mostly_full(cases, in_ci):
    """Mark these cases as ``full``, apart from those whose ``str`` is listed in ``in_ci``."""
    assert set(in_ci) <= set(map(str, cases))
    return [
        pytest.param(case, marks=[] if str(case) in in_ci else pytest.mark.full) for case in cases
    ]


def small_problem(n_rows=40, n_features=6, n_tasks=3, seed=0, noise=0.5):
    """Simulate X, Y and W (tasks × features). Only features 0 and 1 are active."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features))
    sizes = 1 + rng.random((n_tasks, 2))
    signs = rng.choice([-1, 1], (n_tasks, 2))
    W = np.zeros((n_tasks, n_features))
    W[:, :2] = sizes * signs
    Y = X @ W.T + noise * rng.normal(size=(n_rows, n_tasks))
    return X, Y, W


def fit(method, X, Y, sample_weight=None, options=None, **declaration):
    """Fit by one method, with a prior that suits it.

    ``options`` go to the method, and ``declaration`` goes to the model. A fit that does not
    converge gives a warning, which fails the test.
    """
    declaration = {"noise": "per_task", **USUAL_DECLARATIONS[method], **declaration}
    model = sbmtl.Model(**declaration)
    options = options or {}
    if method == "nuts":
        options = BRIEF_NUTS | options
    fit_model = getattr(sbmtl, f"fit_{method}")
    return fit_model(model, X, Y, sample_weight=sample_weight, progress=False, **options)


def linked_problem(n_rows=150, seed=0):
    """Simulate frames of 40 features, of which three are linked, and of the targets a, b and c.

    f0 acts on a and b. f1 is a multiple of f0, and f2 is nearly its negative. f9 acts on c alone.
    """
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 40))
    X[:, 1] = 3 * X[:, 0]
    X[:, 2] = -X[:, 0] + 0.03 * X[:, 2]
    Y = X[:, [0, 9]] @ [[1, -1, 0], [0, 0, 0.8]] + rng.normal(size=(n_rows, 3))
    return pd.DataFrame(X).add_prefix("f"), pd.DataFrame(Y, columns=["a", "b", "c"])


def tasks_by_credible_set(posterior):
    """Map the features of each credible set to the tasks on which it acts."""
    return {frozenset(signal.features): signal.tasks for signal in posterior.signals().itertuples()}


def without_selection(problem, fit):
    """Stand in for the pipeline's step of selection, and keep the method's estimates."""
    return fit, DesignEffects.none(fit)
