"""These are the draws of a factor model, which both covariances between the tasks have.

The model is R = LZ + E. Each column of R has a value for each task, L holds the *loadings*, and the
*factor scores* Z are standard normal. The errors E are independent, with the variances d. So a
column of R has the covariance LLᵀ + diag(d).

For Ψ, the columns of R are the residuals of the rows. For Σ, they are the shared weights.
"""

from typing import NamedTuple

import numpy as np

from ...models._hyperparameters import Hyperprior
from .random_draws import accepts


class Scatter(NamedTuple):
    """This is the sufficient statistic of some independent normal columns R."""

    products: np.ndarray  # RRᵀ, P×P
    n_columns: float

    def log_likelihood(self, covariance: np.ndarray) -> float:
        """Give the log density of the columns under this covariance, up to a constant."""
        squares = np.trace(np.linalg.solve(covariance, self.products))
        return -(self.n_columns * np.linalg.slogdet(covariance)[1] + squares) / 2


class FactorSums(NamedTuple):
    """These are the sufficient statistics for regressing R on a draw of the factor scores Z."""

    gram: np.ndarray  # ZZᵀ, K×K
    cross: np.ndarray  # RZᵀ, P×K
    squares: np.ndarray  # the sum of squares of each row of R, (P,)

    def squared_errors(self, loadings: np.ndarray) -> np.ndarray:
        """Give the sum of squares of each row of R − LZ, (P,)."""
        return self.squares + (loadings * (loadings @ self.gram - 2 * self.cross)).sum(1)

    def stretched(self, stretches: np.ndarray) -> "FactorSums":
        """Multiply each row of Z by its stretch."""
        gram = self.gram * np.outer(stretches, stretches)
        return FactorSums(gram, self.cross * stretches, self.squares)


def _draw_wishart_root(rng: np.random.Generator, dof: float, size: int) -> np.ndarray:
    """Draw a triangular root of a standard Wishart matrix, by Bartlett's decomposition.

    The matrix is singular if there are fewer degrees of freedom than its size.
    """
    dof_by_column = dof - np.arange(size)
    root = np.tril(rng.standard_normal((size, size)), -1)
    root[:, dof_by_column <= 0] = 0
    chi_squares = 2 * rng.standard_gamma(dof_by_column.clip(0) / 2)
    return root + np.diag(np.sqrt(chi_squares))


def draw_factor_sums(
    rng: np.random.Generator, scatter: Scatter, loadings: np.ndarray, diagonal: np.ndarray
) -> FactorSums:
    """Draw the factor scores Z given R, and give their sums.

    With D = diag(d), a column of Z has the precision A = I + LᵀD⁻¹L, and Z has the mean A⁻¹LᵀD⁻¹R.

    Every R with the same scatter gives the sums the same distribution. So R is taken to have at
    most P columns that are not zero. The scores of its zero columns enter only through their Gram
    matrix, which is Wishart. The cost therefore does not grow with the number of columns.
    """
    n_tasks, n_factors = loadings.shape
    eigenvalues, eigenvectors = np.linalg.eigh(scatter.products)
    n_nonzero = min(int(np.ceil(scatter.n_columns)), n_tasks)
    leading = slice(n_tasks - n_nonzero, None)
    nonzero_columns = eigenvectors[:, leading] * np.sqrt(eigenvalues[leading].clip(0))
    wishart_root = _draw_wishart_root(rng, scatter.n_columns - n_nonzero, n_factors)

    weighted_loadings = loadings.T / diagonal
    precision = np.eye(n_factors) + weighted_loadings @ loadings
    inverse_root = np.linalg.inv(np.linalg.cholesky(precision))
    whitened_mean = inverse_root @ weighted_loadings @ nonzero_columns
    scores = inverse_root.T @ (whitened_mean + rng.standard_normal((n_factors, n_nonzero)))
    zero_columns_root = inverse_root.T @ wishart_root
    return FactorSums(
        gram=scores @ scores.T + zero_columns_root @ zero_columns_root.T,
        cross=nonzero_columns @ scores.T,
        squares=np.diag(scatter.products),
    )


def draw_error_variance(
    rng: np.random.Generator,
    current: np.ndarray | float,
    squared_errors: np.ndarray | float,
    n_errors: np.ndarray | float,
    log_variance_prior: Hyperprior,
) -> np.ndarray:
    """Take a Metropolis step for the variance of some normal errors, under a log-normal prior.

    The proposal is squared_errors/χ²(n_errors). That is the posterior under a flat prior on the
    log variance, so the real prior alone decides whether to accept it.
    """
    proposal = squared_errors / rng.chisquare(n_errors, np.shape(current))
    log_prior = log_variance_prior.log_density
    is_accepted = accepts(rng, log_prior(np.log(proposal)) - log_prior(np.log(current)))
    return np.where(is_accepted, proposal, current)
