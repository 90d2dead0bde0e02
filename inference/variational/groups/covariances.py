"""This module has the updates of q(V) and q(Ω_i), and what those factors cost in the ELBO.

The factor q(V) = MN(M_V, C, S_V) is described by the loadings U and one number, the *spread* x:

    M_V = √(τ(1 + x))·U        S_V = τ(x/P)·I

Then the tasks' prior covariance is S = τ(C + UUᵀ), and each of the n columns of Z lowers the ELBO
by K·ln(1 + x)/2. In the arguments, ``shape`` is C and ``n_columns`` is n.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import multigammaln

from ....models._arrays import cholesky
from ....models._search_space import SearchSpace
from ....models.priors import InverseWishart
from ...numerics.newton import maximize
from ...numerics.solver import TaskRotation
from ...posterior.factors import GroupCovariances, QGroupCovariance
from ..paper.expectations import expected_log_wishart_prior, group_covariance_entropy
from ..paper.state import wishart_parameters

# The inverse Wishart's hyperparameters take only this many Newton steps, as each sweep takes more.
_MAX_WISHART_STEPS = 2
# This is added to a scatter's count, which would be zero if no feature had an effect.
_MIN_EFFECTIVE_COUNT = 1e-3


class Scatter(NamedTuple):
    """This is the expected sum of the outer products of some vectors, and their number."""

    matrix: np.ndarray
    n_vectors: float

    def with_vectors(self, covariance: np.ndarray, n_added: float) -> "Scatter":
        """Add this many imaginary vectors, which have this covariance."""
        return Scatter(self.matrix + n_added * covariance, self.n_vectors + n_added)


def equivalent_scatter(
    tasks: TaskRotation,
    rotated_scatter: np.ndarray,
    effective_counts: np.ndarray,
    variances: np.ndarray,
) -> Scatter:
    """Give a scatter of the original tasks, with one count for all, to update a covariance from.

    The covariance is diag(variances) when rotated. The ELBO's derivative in it is that of
    ``rotated_scatter``, which has a different effective count for each rotated task. Vectors that
    agree with the present covariance do not change that derivative, so they make up each count.

    EM would make them up to the number of all rows or features. The largest effective count is far
    smaller, and so the covariance moves faster.
    """
    count = float(effective_counts.max() + _MIN_EFFECTIVE_COUNT)
    completed = rotated_scatter + np.diag((count - effective_counts) * variances)
    return Scatter(np.asarray(tasks.backward @ completed @ tasks.backward.T), count)


def _squared_norm(loadings: np.ndarray, shape: np.ndarray) -> float:
    """Give tr(UᵀC⁻¹U)."""
    return float((loadings * np.linalg.solve(shape, loadings)).sum())


def loadings_spread(loadings: np.ndarray, shape: np.ndarray, n_columns: int) -> float:
    """Give the spread x that maximises the ELBO.

    It is the positive root of ax² + bx − P, where a = 1 + tr(UᵀC⁻¹U)/K and b = n + a − P.
    """
    n_tasks, rank = loadings.shape
    a = 1 + _squared_norm(loadings, shape) / max(rank, 1)
    b = n_columns + a - n_tasks
    return float((np.sqrt(b**2 + 4 * a * n_tasks) - b) / (2 * a))


def loadings_cost(loadings: np.ndarray, shape: np.ndarray, n_columns: int) -> float:
    """Give KL(q(V) ‖ p(V)), plus the amount by which the columns of Z lower the ELBO."""
    n_tasks, rank = loadings.shape
    x = loadings_spread(loadings, shape, n_columns)
    from_mean = (1 + x) * _squared_norm(loadings, shape)
    from_spread = x - n_tasks * (1 + np.log(x / n_tasks)) + n_columns * np.log1p(x)
    return float(from_mean + rank * from_spread) / 2


def update_loadings(scatter: Scatter, shape: np.ndarray, rank: int, spread: float) -> np.ndarray:
    """Give the best U, P×K, from the scatter of m columns of W, divided by τ.

    U lies along the K leading eigenvectors of the scatter, relative to C. Where the scatter has the
    eigenvalue s, that of C + UUᵀ is the e ≥ 1 that minimises m·ln e + s/e + (1 + x)e.
    """
    root = np.linalg.cholesky(shape)
    whitened_scatter = np.linalg.solve(root, np.linalg.solve(root, scatter.matrix).T)
    eigenvalues, eigenvectors = np.linalg.eigh(whitened_scatter)
    s = eigenvalues[::-1][:rank].clip(0)
    leading_vectors = eigenvectors[:, ::-1][:, :rank]

    m = scatter.n_vectors
    e = 2 * s / (m + np.sqrt(m**2 + 4 * (1 + spread) * s))
    loadings = root @ leading_vectors * np.sqrt(np.maximum(e - 1, 0))
    # If K exceeds P, the further columns are zero.
    return np.pad(loadings, [(0, 0), (0, rank - len(s))])


def residual_scatter(
    scatter: Scatter, shape: np.ndarray, loadings: np.ndarray, spread: float
) -> Scatter:
    """Turn the scatter of some columns of W into what they say of C.

    That is the scatter of the same columns of W − VZ, plus that of V.
    """
    n_tasks, rank = loadings.shape
    # This is the regression of Z on W, K×P.
    gain = np.linalg.solve(shape + loadings @ loadings.T, loadings).T
    to_residuals = np.eye(n_tasks) - loadings @ gain
    latent_covariance = np.eye(rank) - gain @ loadings
    along_loadings = scatter.n_vectors * latent_covariance + (1 + spread) * np.eye(rank)
    from_means = to_residuals @ scatter.matrix @ to_residuals.T
    return Scatter(from_means + loadings @ along_loadings @ loadings.T, scatter.n_vectors)


def _wishart_log_marginal(
    eigenvalues: np.ndarray, n_rows: int, upsilon: float, lambda_: float
) -> float:
    """Give the terms of the ELBO that depend on υ and λ, for one batch with its best q(Ω_i).

    ``eigenvalues`` are those of the groups' scatters, (G, size).
    """
    n_groups, size = eigenvalues.shape
    prior_dof = size + upsilon - 1
    posterior_dof = prior_dof + n_rows
    log_gamma_ratio = multigammaln(posterior_dof / 2, size) - multigammaln(prior_dof / 2, size)
    from_prior_scale = prior_dof * size * np.log(lambda_) / 2
    from_posterior_scales = posterior_dof * np.log(lambda_ + eigenvalues).sum() / 2
    return float(n_groups * (log_gamma_ratio + from_prior_scale) - from_posterior_scales)


def update_wishart_factors(
    scatters: list[np.ndarray | None],
    n_rows: int,
    wishart: InverseWishart,
    hyperparameters: np.ndarray,
) -> tuple[GroupCovariances, np.ndarray]:
    """Update the inverse Wishart's hyperparameters υ and λ, and then q(Ω_i). Return both.

        q(Ω_i) = InverseWishart(D_i + υ − 1 + n, λI + T_i)

    Here D_i is the group's size, and T_i is the scatter of the n = P + K rows of W_i and Z_i. υ and
    λ climb the ELBO that those factors would give. ``scatters`` holds T_i for each batch, or None
    for a batch that has no Ω_i.
    """
    spectra = [np.linalg.eigvalsh(scatter).clip(0) for scatter in scatters if scatter is not None]

    def objective(trial: np.ndarray) -> float:
        upsilon, lambda_ = wishart_parameters(wishart, trial)
        return sum(_wishart_log_marginal(values, n_rows, upsilon, lambda_) for values in spectra)

    bounds = SearchSpace(wishart).bounds
    hyperparameters = maximize(objective, hyperparameters, bounds, max_steps=_MAX_WISHART_STEPS)
    upsilon, lambda_ = wishart_parameters(wishart, hyperparameters)

    def best_factor(scatter: np.ndarray) -> QGroupCovariance:
        size = scatter.shape[1]
        dof = np.array(size + upsilon - 1.0 + n_rows)
        return QGroupCovariance(dof, cholesky(lambda_ * np.eye(size) + scatter))

    factors = tuple(None if scatter is None else best_factor(scatter) for scatter in scatters)
    return factors, hyperparameters


def group_covariances_cost(
    factors: GroupCovariances, n_rows: int, wishart: InverseWishart, hyperparameters: np.ndarray
) -> float:
    """Give the amount by which the q(Ω_i) lower the ELBO, for n = P + K rows of W_i and Z_i.

        Σ_i KL(q(Ω_i) ‖ p(Ω_i)) + n(⟨ln|Ω_i|⟩ + ln|⟨Ω_i⁻¹⟩|)/2

    The second term corrects for the use of ⟨Ω_i⁻¹⟩⁻¹ in place of Ω_i in the prior of those rows.
    """
    log_determinant_gap = 0.0
    for factor in factors:
        if factor is not None:
            log_determinant_of_mean = np.linalg.slogdet(factor.mean_inverse()).logabsdet
            gaps = factor.mean_log_determinant() + log_determinant_of_mean
            log_determinant_gap += float(gaps.sum())
    log_prior = expected_log_wishart_prior(factors, *wishart_parameters(wishart, hyperparameters))
    return float(n_rows * log_determinant_gap / 2 - group_covariance_entropy(factors) - log_prior)
