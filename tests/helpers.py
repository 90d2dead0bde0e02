import functools
import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning

import sbmtl
from sbmtl import priors


def small_problem(n_rows=40, n_features=6, n_tasks=3, seed=0, noise=0.5):
    """Features 0 and 1 are active."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features))
    W = np.zeros((n_tasks, n_features))
    W[:, :2] = (1 + rng.random((n_tasks, 2))) * rng.choice([-1, 1], (n_tasks, 2))
    return X, X @ W.T + noise * rng.normal(size=(n_rows, n_tasks)), W


def fit(method, X, Y, sample_weight=None, options=None, **declaration):
    """Fit with each method's usual prior. NUTS runs briefly, and is not asked to converge."""
    prior = declaration.pop(
        "prior", priors.VarianceGamma() if method == "ep" else priors.StudentT()
    )
    model = sbmtl.Model(prior, **{"noise": "per_task"} | declaration)
    run = functools.partial(getattr(sbmtl, f"fit_{method}"), sample_weight=sample_weight)
    if method != "nuts":
        return run(model, X, Y, progress=False, **options or {})
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return run(model, X, Y, **{"draws": 150, "warmup": 150, "chains": 1} | (options or {}))
