"""The tests of terms share these simulated data and helpers."""

import numpy as np
import pandas as pd
import pytest

import sbmtl

each_method = pytest.mark.parametrize(
    ("method", "likelihood"),
    [
        *(("ep", name) for name in ("gaussian", "probit", "poisson")),
        ("vi", "gaussian"),
        pytest.param("gibbs", "gaussian", marks=pytest.mark.full),
    ],
)


def simulate_hump(n_rows=300, n_features=6, seed=0):
    """Give X, the true f and Y. The effect of x0 has an optimum, and that of x1 is a line."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n_rows, n_features))).add_prefix("x")
    f = (3 * np.exp(-(X["x0"] ** 2)) + X["x1"] / 2).to_numpy()[:, None] * [1, -1]
    return X, f, f + rng.normal(size=f.shape) / 2


def simulate_visits(n_subjects=100, n_null=15, seed=0):
    """Give X, the true f and Y for several visits of each subject.

    ``sex`` and the null features belong to the subject, and ``dose`` belongs to the visit.
    """
    rng = np.random.default_rng(seed)
    subject = np.repeat(np.arange(n_subjects), rng.integers(3, 8, n_subjects))
    X = pd.DataFrame(rng.normal(size=(n_subjects, n_null))[subject]).add_prefix("null")
    X["sex"] = rng.integers(2, size=n_subjects)[subject]
    X["dose"] = rng.normal(size=len(X))
    effects = rng.normal(size=(n_subjects, 2)) * [1, 1.5]
    f = np.outer(1.5 * X["sex"] + X["dose"] / 2, [1, -1]) + effects[subject]
    return X.assign(subject=[f"s{s}" for s in subject]), f, f + rng.normal(size=f.shape)


def saved_and_loaded(posterior, folder, **options):
    posterior.save(folder / "model.nc", **options)
    return sbmtl.load(folder / "model.nc")
