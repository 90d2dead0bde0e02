"""Simulated problems with a known truth."""

from typing import NamedTuple

import numpy as np

__all__ = ["Simulation", "paper_simulation", "simulate"]

# Each task's weights have unit variance, of which these parts are shared with other tasks and not.
_SHARED_VARIANCE = 0.9
_SPECIFIC_VARIANCE = 0.1
# With rank 0 a task has no loadings, and this floor on their norm avoids a division by zero.
_MIN_LOADING_NORM = 1e-12

# In the paper's simulation, the first three tasks oppose the last two.
_PAPER_N_FEATURES = 50
_PAPER_TASK_SIGNS = (1, 1, 1, -1, -1)


class Simulation(NamedTuple):
    """Training rows, test rows, and the truth behind them.

    Parameters
    ----------
    X, Y, X_test, Y_test
        The features and targets of the training rows, and of the test rows.
    coef, task_covariance
        The true W, P×D, and the Σ that it was drawn from.
    groups
        The group of each feature.
    """

    X: np.ndarray
    Y: np.ndarray
    X_test: np.ndarray
    Y_test: np.ndarray
    coef: np.ndarray
    task_covariance: np.ndarray
    groups: np.ndarray

    @property
    def active(self) -> np.ndarray:
        """Whether each feature has a non-zero weight."""
        return np.any(self.coef != 0, axis=0)

    def signal_error(self, predictions: np.ndarray) -> float:
        """Score predictions against the noise-free signal.

        Parameters
        ----------
        predictions
            The predicted targets of ``X_test``.

        Returns
        -------
        float
            Their mean squared error.
        """
        signal = self.X_test @ self.coef.T
        return float(np.mean((predictions - signal) ** 2))


def paper_simulation(
    n_rows: int = 100, *, n_active: int = 25, noise: float = 0.1, n_test: int = 1000, seed: int = 0
) -> Simulation:
    """Simulate section 6 of the paper: 50 features and 5 tasks whose weights correlate ±0.9.

    The first three tasks agree with each other and oppose the last two.

    Parameters
    ----------
    n_rows, n_test
        The numbers of training rows and of test rows.
    n_active
        How many features have weights.
    noise
        The standard deviation of the noise, σ.
    seed
        The same seed gives the same data.

    Returns
    -------
    Simulation
    """
    rng = np.random.default_rng(seed)
    n_tasks = len(_PAPER_TASK_SIGNS)
    loadings = np.sqrt(_SHARED_VARIANCE) * np.array(_PAPER_TASK_SIGNS)
    task_covariance = np.outer(loadings, loadings) + _SPECIFIC_VARIANCE * np.eye(n_tasks)
    groups = np.arange(_PAPER_N_FEATURES)
    coef = _draw_sparse_weights(rng, task_covariance, groups, n_active)

    X = rng.normal(size=(n_rows + n_test, _PAPER_N_FEATURES))
    Y = X @ coef.T + noise * rng.normal(size=(len(X), n_tasks))
    return Simulation(
        X=X[:n_rows],
        Y=Y[:n_rows],
        X_test=X[n_rows:],
        Y_test=Y[n_rows:],
        coef=coef,
        task_covariance=task_covariance,
        groups=groups,
    )


def simulate(
    n_rows: int,
    n_features: int,
    n_tasks: int,
    n_active: int,
    *,
    r_squared: float = 0.5,
    rank: int = 2,
    feature_correlation: float = 0.0,
    noise_correlation: float = 0.0,
    group_size: int = 1,
    missing: float | np.ndarray = 0.0,
    labels: bool = False,
    n_test: int = 1000,
    seed: int = 0,
) -> Simulation:
    """Simulate a sparse multi-task problem with unit noise.

    Parameters
    ----------
    n_rows, n_features, n_tasks
        The numbers of training rows, features and tasks: N, D and P.
    n_active, group_size
        How many groups of ``group_size`` neighbouring features have weights.
    r_squared
        The proportion of the variance, over all tasks, that is signal.
    rank
        The rank of the shared part of the task covariance, which is nine tenths of it.
    feature_correlation
        The correlation between neighbouring features. It decays geometrically with distance.
    noise_correlation
        The correlation between the noise of any two tasks.
    missing
        The proportion of training targets that are NaN: one number, or one per task.
    labels
        Whether the targets are 0/1 labels, by their sign.
    n_test
        The number of test rows.
    seed
        The same seed gives the same data.

    Returns
    -------
    Simulation

    Examples
    --------
    >>> import sbmtl
    >>> data = sbmtl.datasets.simulate(100, 500, 5, n_active=10)
    >>> data.X.shape, data.Y.shape, int(data.active.sum())
    ((100, 500), (100, 5), 10)
    """
    rng = np.random.default_rng(seed)
    task_covariance = _draw_task_covariance(rng, n_tasks, rank)
    groups = np.arange(n_features) // group_size
    coef = _draw_sparse_weights(rng, task_covariance, groups, n_active)
    X = _draw_features(rng, n_rows + n_test, n_features, feature_correlation)
    if n_active:
        # The noise has unit variance, so the signal needs the variance R² / (1 − R²).
        signal_variance = np.mean((X @ coef.T) ** 2)
        coef *= np.sqrt(r_squared / (1 - r_squared) / signal_variance)

    specific_noise = np.sqrt(1 - noise_correlation) * rng.normal(size=(len(X), n_tasks))
    shared_noise = np.sqrt(noise_correlation) * rng.normal(size=(len(X), 1))
    Y = X @ coef.T + specific_noise + shared_noise
    if labels:
        Y = (Y > 0).astype(float)
    is_missing = rng.random((n_rows, n_tasks)) < missing
    return Simulation(
        X=X[:n_rows],
        Y=np.where(is_missing, np.nan, Y[:n_rows]),
        X_test=X[n_rows:],
        Y_test=Y[n_rows:],
        coef=coef,
        task_covariance=task_covariance,
        groups=groups,
    )


def _draw_task_covariance(rng: np.random.Generator, n_tasks: int, rank: int) -> np.ndarray:
    """Draw Σ as a shared part of the given rank, plus a diagonal part."""
    loadings = rng.normal(size=(n_tasks, rank))
    norms = np.linalg.norm(loadings, axis=1, keepdims=True).clip(_MIN_LOADING_NORM)
    loadings *= np.sqrt(_SHARED_VARIANCE) / norms
    return loadings @ loadings.T + _SPECIFIC_VARIANCE * np.eye(n_tasks)


def _draw_sparse_weights(
    rng: np.random.Generator, task_covariance: np.ndarray, groups: np.ndarray, n_active: int
) -> np.ndarray:
    """Draw W, P×D, whose columns are N(0, Σ) in ``n_active`` random groups and zero elsewhere."""
    n_groups = groups.max() + 1
    if not 0 <= n_active <= n_groups:
        raise ValueError(f"n_active must be from 0 to {n_groups}; got {n_active}.")
    active_groups = rng.choice(n_groups, n_active, replace=False)
    standard_normals = rng.normal(size=(len(task_covariance), len(groups)))
    weights = np.linalg.cholesky(task_covariance) @ standard_normals
    weights[:, ~np.isin(groups, active_groups)] = 0
    return weights


def _draw_features(
    rng: np.random.Generator, n_rows: int, n_features: int, correlation: float
) -> np.ndarray:
    """Draw standard normal features, N×D, that follow an AR(1) process along each row."""
    columns = rng.normal(size=(n_features, n_rows))
    if correlation:
        for feature in range(1, n_features):
            columns[feature] *= np.sqrt(1 - correlation**2)
            columns[feature] += correlation * columns[feature - 1]
    return np.ascontiguousarray(columns.T)
