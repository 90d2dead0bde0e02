"""The updates of q(V) and q(Ω_i), and what those factors cost in the ELBO.

Of q(V) = MN(M_V, C, S_V), take S_V = τ(x/P)·I and M_V = √(τ(1 + x))·U. Then S = τ(C + UUᵀ), and
each of the n columns of Z costs K·ln(1 + x)/2.
"""

import numpy as np
from scipy.special import multigammaln

from ....models._arrays import cholesky
from ....models._search_space import SearchSpace
from ....models.priors import InverseWishart
from ...numerics.newton import maximize
from ...posterior.factors import GroupCovariances, QGroupCovariance
from ..paper.expectations import expected_log_wishart_prior, group_covariance_entropy
from ..paper.state import wishart_parameters


def loadings_spread(loadings: np.ndarray, shape: np.ndarray, n_columns: int) -> float:
    """The best x, the root of (g + 1)x² + (n + g + 1 − P)x − P with g = tr(UᵀC⁻¹U)/K."""
    n_tasks, rank = loadings.shape
    a = 1 + (loadings * np.linalg.solve(shape, loadings)).sum() / max(rank, 1)
    b = n_columns + a - n_tasks
    return float((np.sqrt(b**2 + 4 * a * n_tasks) - b) / (2 * a))


def loadings_cost(loadings: np.ndarray, shape: np.ndarray, n_columns: int) -> float:
    """KL(q(V) ‖ p(V)), and the cost of the columns of Z."""
    (n_tasks, rank), x = loadings.shape, loadings_spread(loadings, shape, n_columns)
    of_mean = (1 + x) * (loadings * np.linalg.solve(shape, loadings)).sum()
    of_spread = x - n_tasks * (1 + np.log(x / n_tasks)) + n_columns * np.log1p(x)
    return float(of_mean + rank * of_spread) / 2


def update_loadings(
    scatter: np.ndarray, count: float, shape: np.ndarray, rank: int, x: float
) -> np.ndarray:
    """U, from the ``scatter`` over τ of ``count`` columns of W.

    It lies along the K leading eigenvectors of that scatter against C. With the eigenvalue s, that
    of C + UUᵀ is the e ≥ 1 that minimises count·ln e + s/e + (1 + x)e.
    """
    root = np.linalg.cholesky(shape)
    values, vectors = np.linalg.eigh(np.linalg.solve(root, np.linalg.solve(root, scatter).T))
    values, vectors = values[::-1][:rank].clip(0), vectors[:, ::-1][:, :rank]
    best = 2 * values / (count + np.sqrt(count**2 + 4 * (1 + x) * values))
    loadings = root @ vectors * np.sqrt(np.maximum(best - 1, 0))
    return np.pad(loadings, [(0, 0), (0, rank - len(values))])


def residual_scatter(
    scatter: np.ndarray, count: float, shape: np.ndarray, loadings: np.ndarray, x: float
) -> np.ndarray:
    """That of the same columns of W − VZ, and of V, which is what they say of C."""
    gain = np.linalg.solve(shape + loadings @ loadings.T, loadings).T
    left = np.eye(len(shape)) - loadings @ gain
    inner = count * (np.eye(len(gain)) - gain @ loadings) + (1 + x) * np.eye(len(gain))
    return left @ scatter @ left.T + loadings @ inner @ loadings.T


def update_group_covariances(
    scatters: list[np.ndarray | None], n_rows: int, wishart: InverseWishart, point: np.ndarray
) -> tuple[GroupCovariances, np.ndarray]:
    """q(Ω_i) = InverseWishart(D_i + υ − 1 + n, λI + T_i), for the scatter T_i of the n = P + K rows
    of W_i and Z_i. υ and λ first maximise the ELBO that those factors would give.
    """
    spectra = [np.linalg.eigvalsh(own).clip(0) for own in scatters if own is not None]

    def objective(point: np.ndarray) -> float:
        (upsilon, lambda_), total = wishart_parameters(wishart, point), 0.0
        for values in spectra:
            dof = (size := values.shape[1]) + upsilon - 1
            of_each = multigammaln((dof + n_rows) / 2, size) - multigammaln(dof / 2, size)
            total += len(values) * (of_each + dof * size * np.log(lambda_) / 2)
            total -= (dof + n_rows) * np.log(lambda_ + values).sum() / 2
        return total

    point = maximize(objective, point, SearchSpace(wishart).bounds, most_steps=2)
    upsilon, lambda_ = wishart_parameters(wishart, point)

    def factor(scatter: np.ndarray) -> QGroupCovariance:
        size = scatter.shape[1]
        root = cholesky(lambda_ * np.eye(size) + scatter)
        return QGroupCovariance(np.array(size + upsilon - 1.0 + n_rows), root)

    return tuple(None if own is None else factor(own) for own in scatters), point


def group_covariances_cost(
    factors: GroupCovariances, n_rows: int, wishart: InverseWishart, point: np.ndarray
) -> float:
    """Σ_i KL(q(Ω_i) ‖ p(Ω_i)) + n(⟨ln|Ω_i|⟩ + ln|⟨Ω_i⁻¹⟩|)/2."""
    gaps = sum(
        (q.mean_log_determinant() + np.linalg.slogdet(q.mean_inverse())[1]).sum()
        for q in factors
        if q is not None
    )
    of_prior = expected_log_wishart_prior(factors, *wishart_parameters(wishart, point))
    return float(n_rows * gaps / 2 - group_covariance_entropy(factors) - of_prior)
