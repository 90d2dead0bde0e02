"""Simulated problems with a known truth."""

from typing import NamedTuple

import numpy as np

__all__ = ["Simulation", "paper_simulation", "simulate"]


class Simulation(NamedTuple):
    """Training rows, test rows, and the truth behind them.

    Parameters
    ----------
    X, Y, X_test, Y_test
        Features and targets.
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
            For ``X_test``.

        Returns
        -------
        float
            Their mean squared error.
        """
        return float(np.mean((predictions - self.X_test @ self.coef.T) ** 2))


def _sparse_weights(
    rng: np.random.Generator, covariance: np.ndarray, groups: np.ndarray, n_active: int
) -> np.ndarray:
    n_groups = groups.max() + 1
    if not 0 <= n_active <= n_groups:
        raise ValueError(f"n_active must be from 0 to {n_groups}; got {n_active}.")
    active = np.isin(groups, rng.choice(n_groups, n_active, replace=False))
    return np.linalg.cholesky(covariance) @ rng.normal(size=(len(covariance), len(groups))) * active


def paper_simulation(
    n_rows: int = 100, *, n_active: int = 25, noise: float = 0.1, n_test: int = 1000, seed: int = 0
) -> Simulation:
    """Simulate section 6 of the paper: 50 features and 5 tasks whose weights correlate ±0.9.

    The first three tasks agree with each other and oppose the last two.

    Parameters
    ----------
    n_rows, n_test
        Of training and of test data.
    n_active
        How many features have weights.
    noise
        σ.
    seed
        The same seed gives the same data.

    Returns
    -------
    Simulation
    """
    rng = np.random.default_rng(seed)
    loadings = np.sqrt(0.9) * np.array([1, 1, 1, -1, -1])
    covariance, groups = np.outer(loadings, loadings) + 0.1 * np.eye(5), np.arange(50)
    coef = _sparse_weights(rng, covariance, groups, n_active)
    X = rng.normal(size=(n_rows + n_test, 50))
    Y = X @ coef.T + noise * rng.normal(size=(len(X), 5))
    return Simulation(X[:n_rows], Y[:n_rows], X[n_rows:], Y[n_rows:], coef, covariance, groups)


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
        N, D and P.
    n_active, group_size
        How many groups of ``group_size`` neighbouring features have weights.
    r_squared
        The proportion of the variance, over all tasks, that is signal.
    rank
        Of the shared part of the task covariance, which is nine tenths of it.
    feature_correlation
        Between neighbouring columns; it decays geometrically with distance.
    noise_correlation
        Between the noise of any two tasks.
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
    loadings = rng.normal(size=(n_tasks, rank))
    loadings *= np.sqrt(0.9) / np.linalg.norm(loadings, axis=1, keepdims=True).clip(1e-12)
    covariance = loadings @ loadings.T + 0.1 * np.eye(n_tasks)
    groups = np.arange(n_features) // group_size
    coef = _sparse_weights(rng, covariance, groups, n_active)
    columns = rng.normal(size=(n_features, n_rows + n_test))
    for j in range(1, n_features if feature_correlation else 0):
        columns[j] *= np.sqrt(1 - feature_correlation**2)
        columns[j] += feature_correlation * columns[j - 1]
    X = np.ascontiguousarray(columns.T)
    if n_active:
        coef *= np.sqrt(r_squared / (1 - r_squared) / np.mean((X @ coef.T) ** 2))
    noise = np.sqrt(1 - noise_correlation) * rng.normal(size=(len(X), n_tasks))
    Y = X @ coef.T + noise + np.sqrt(noise_correlation) * rng.normal(size=(len(X), 1))
    Y = (Y > 0).astype(float) if labels else Y
    Y_train = np.where(rng.random((n_rows, n_tasks)) < missing, np.nan, Y[:n_rows])
    return Simulation(X[:n_rows], Y_train, X[n_rows:], Y[n_rows:], coef, covariance, groups)
