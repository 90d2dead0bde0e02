"""This module draws the noise covariance, Ψ = LLᵀ + diag(d).

Independent noise has no loadings L. For correlated noise, the prior is on the *relative loadings*
Λ = L/√d, and on each task's total variance σ² = d(1 + |Λ_p|²). Each column of Λ is normal, with a
precision that has a gamma prior. A task without a noise parameter, such as a label, has σ² = 1.

Two sets of columns inform correlated noise. The residuals of the rows have the covariance Ψ. If Σ
follows the noise, the *weight scatter* holds further columns, whose covariance is Ψ's correlation
matrix: see ``task_covariance.draw_weight_scatter``.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, correlation_of
from ...models._constants import FACTOR_RATE, FACTOR_SHAPE, NOISE_FLOOR, NOISE_PRIOR
from ..data.problem import Problem
from .factors import FactorSums, Scatter, draw_error_variance, draw_factor_sums
from .random_draws import accepts
from .state import Noise

# A Metropolis step in the logarithm of a scale is this number over the root of the count of all
# residuals, which is about the width of its posterior.
_RESCALING_STEP = 2


def _total_to_unshared(relative_loadings: np.ndarray) -> np.ndarray:
    """Give σ²/d = 1 + |Λ_p|² for each task."""
    return 1 + (relative_loadings**2).sum(1)


def _noise_from(relative_loadings: np.ndarray, variances: np.ndarray) -> Noise:
    """Build Ψ from Λ and σ²."""
    diagonal = variances / _total_to_unshared(relative_loadings)
    loadings = relative_loadings * diagonal[:, None] ** 0.5
    return Noise(loadings @ loadings.T + np.diag(diagonal), diagonal, loadings)


def initial_noise(correlation: Array, variances: Array, n_factors: int) -> Noise:
    """Give an initial Ψ with about these correlations, as factor analysis does.

    A task's unshared noise is the part that the other tasks cannot predict. The relative loadings
    are the principal components of the correlations, in units of that unshared noise.
    """
    unshared_std = np.diag(np.linalg.inv(correlation)) ** -0.5
    eigenvalues, eigenvectors = np.linalg.eigh(correlation / np.outer(unshared_std, unshared_std))
    leading = slice(len(eigenvalues) - n_factors, None)
    relative_loadings = eigenvectors[:, leading] * np.sqrt((eigenvalues[leading] - 1).clip(0))
    return _noise_from(relative_loadings, np.asarray(variances))


class _GivenFactorScores(NamedTuple):
    """This is the conditional posterior of Λ and d, given the factor scores z.

    It is independent between the tasks. A residual is √d(Λz + ε), for a standard normal ε, and a
    column of the weight scatter is the same divided by σ. Because σ depends on Λ, and a label's σ
    is fixed, the conditional is not conjugate. So each draw is a Metropolis step.
    """

    residual_sums: FactorSums
    n_rows: float
    counts: np.ndarray  # the number of each task's residuals
    weight_sums: FactorSums
    n_weight_columns: float
    loading_precisions: np.ndarray  # of each column of Λ, under the prior
    has_noise: np.ndarray  # whether each task has a noise parameter

    def constrained_diagonal(
        self, relative_loadings: np.ndarray, diagonal: np.ndarray
    ) -> np.ndarray:
        """Give d, where that of a task without a noise parameter follows from its Λ."""
        return np.where(self.has_noise, diagonal, 1 / _total_to_unshared(relative_loadings))

    def _standardized_squares(
        self, relative_loadings: np.ndarray, diagonal: np.ndarray
    ) -> np.ndarray:
        """Give each task's sum of squares of its ε, and of its Λ in units of the prior."""
        ratio = _total_to_unshared(relative_loadings)
        loadings = relative_loadings * diagonal[:, None] ** 0.5
        correlation_loadings = relative_loadings / ratio[:, None] ** 0.5
        from_residuals = self.residual_sums.squared_errors(loadings) / diagonal
        from_weights = self.weight_sums.squared_errors(correlation_loadings) * ratio
        from_prior = relative_loadings**2 @ self.loading_precisions
        return from_residuals + from_weights + from_prior

    def _log_density(self, relative_loadings: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
        """Give each task's log density of Λ and ln d, up to a constant."""
        log_ratio = np.log1p((relative_loadings**2).sum(1))  # ln(σ²/d)
        log_diagonal = np.log(diagonal)
        log_determinants = self.n_rows * log_diagonal - self.n_weight_columns * log_ratio
        log_determinants += (self.counts - self.n_rows) * (log_diagonal + log_ratio)
        deviance = self._standardized_squares(relative_loadings, diagonal) + log_determinants
        log_prior = np.where(self.has_noise, NOISE_PRIOR.log_density(log_diagonal + log_ratio), 0)
        return log_prior - deviance / 2

    def draw_diagonal(
        self, rng: np.random.Generator, loadings: np.ndarray, current: np.ndarray
    ) -> np.ndarray:
        """Take a Metropolis step for each task's d, with L held.

        The proposal is a sum of squared errors over χ², with the errors taken at the current σ.
        """
        n_factors = loadings.shape[1]
        n_errors = self.counts + self.n_weight_columns + n_factors

        def relative_loadings_at(diagonal: np.ndarray) -> np.ndarray:
            return loadings / diagonal[:, None] ** 0.5

        def squared_errors(origin: np.ndarray) -> np.ndarray:
            return origin * self._standardized_squares(relative_loadings_at(origin), origin)

        def log_posterior_over_proposal(diagonal: np.ndarray, origin: np.ndarray) -> np.ndarray:
            log_jacobian = -n_factors * np.log(diagonal) / 2  # from Λ to L
            log_posterior = self._log_density(relative_loadings_at(diagonal), diagonal)
            chi_square = squared_errors(origin) / diagonal
            log_proposal = (n_errors * np.log(chi_square) - chi_square) / 2
            return log_posterior + log_jacobian - log_proposal

        proposal = squared_errors(current) / rng.chisquare(n_errors, len(current))
        log_ratios = log_posterior_over_proposal(proposal, origin=current)
        log_ratios -= log_posterior_over_proposal(current, origin=proposal)
        return np.where(self.has_noise & accepts(rng, log_ratios), proposal, current)

    def draw_scale(
        self, rng: np.random.Generator, relative_loadings: np.ndarray, current: np.ndarray
    ) -> np.ndarray:
        """Take a Metropolis step for each task's d, with Λ held, and so the correlations too.

        ``draw_diagonal`` is nearly always rejected if the variance is far too large, as it is when
        a chain has just found its effects. With t = 1/√d, the residuals have the log-likelihood

            n ln t − at²/2 + bt,

        where a is their sum of squares, and b is the sum of their products with Λz. The proposal is
        the normal approximation at the peak of that function.
        """
        a = self.residual_sums.squares
        b = (relative_loadings * self.residual_sums.cross).sum(1)
        peak = (b + np.sqrt(b**2 + 4 * a * self.counts)) / (2 * a)
        std = (a + self.counts / peak**2) ** -0.5

        def log_posterior_over_proposal(t: np.ndarray) -> np.ndarray:
            log_jacobian = -np.log(t)  # from ln d to t
            log_proposal = -(((t - peak) / std) ** 2) / 2
            return self._log_density(relative_loadings, t**-2) + log_jacobian - log_proposal

        t = current**-0.5
        proposal = rng.normal(peak, std)
        proposal = np.where(proposal > 0, proposal, t)
        log_ratios = log_posterior_over_proposal(proposal) - log_posterior_over_proposal(t)
        return np.where(self.has_noise & accepts(rng, log_ratios), proposal**-2, current)

    def draw_relative_loadings(
        self, rng: np.random.Generator, current: np.ndarray, diagonal: np.ndarray
    ) -> np.ndarray:
        """Take a Metropolis step for each task's row of Λ.

        The proposal is the posterior of a regression on the factor scores, at the current d and σ.
        """
        gram = self.residual_sums.gram + self.weight_sums.gram
        root = np.linalg.cholesky(gram + np.diag(self.loading_precisions))
        inverse_root = np.linalg.inv(root)

        def whitened_mean(origin: np.ndarray) -> np.ndarray:
            unshared_std = self.constrained_diagonal(origin, diagonal)[:, None] ** 0.5
            from_residuals = self.residual_sums.cross / unshared_std
            from_weights = self.weight_sums.cross * _total_to_unshared(origin)[:, None] ** 0.5
            return (from_residuals + from_weights) @ inverse_root.T

        def log_posterior_over_proposal(value: np.ndarray, origin: np.ndarray) -> np.ndarray:
            log_posterior = self._log_density(value, self.constrained_diagonal(value, diagonal))
            log_proposal = -((value @ root - whitened_mean(origin)) ** 2).sum(1) / 2
            return log_posterior - log_proposal

        proposal = (whitened_mean(current) + rng.standard_normal(current.shape)) @ inverse_root
        log_ratios = log_posterior_over_proposal(proposal, origin=current)
        log_ratios -= log_posterior_over_proposal(current, origin=proposal)
        return np.where(accepts(rng, log_ratios)[:, None], proposal, current)

    def draw_stretch(
        self, rng: np.random.Generator, current: np.ndarray, diagonal: np.ndarray
    ) -> np.ndarray:
        """Propose to multiply each factor's scores by a number, and divide its loadings by it.

        Without this step, a strong factor's loadings and scores would hold each other in place.
        The result is the new Λ.
        """
        dof = self.n_rows + self.n_weight_columns - len(current)
        if dof <= 0:
            return current
        score_squares = np.diag(self.residual_sums.gram + self.weight_sums.gram)
        stretches = np.sqrt(rng.chisquare(dof, len(score_squares)) / score_squares)
        stretched = self._replace(
            residual_sums=self.residual_sums.stretched(stretches),
            weight_sums=self.weight_sums.stretched(stretches),
        )
        proposal = current / stretches
        log_ratios = stretched._log_density(proposal, self.constrained_diagonal(proposal, diagonal))
        log_ratios -= self._log_density(current, self.constrained_diagonal(current, diagonal))
        return proposal if accepts(rng, log_ratios.sum()) else current


class NoiseSampler(NamedTuple):
    """This holds what stays fixed while Ψ is drawn."""

    has_noise: np.ndarray  # whether each task has a noise parameter
    n_rows: float  # the total of the sample weights
    # The number of each task's residuals. It differs from ``n_rows`` if rows of unequal weight have
    # latent values, as those count once each. The density then gains the factor
    # σ^(n_rows − counts). The same power of √d would make the density infinite at d = 0.
    counts: np.ndarray
    floor: np.ndarray  # is added to each task's squared residuals, to keep Ψ invertible
    has_one_variance: bool  # whether all the tasks have the same noise variance
    n_factors: int
    can_share: np.ndarray  # whether each task loads on the factors, which a class does not

    @classmethod
    def of(cls, problem: Problem, counts: np.ndarray) -> "NoiseSampler | None":
        """Make the sampler of a problem's noise, or give None if there is nothing to learn."""
        hierarchy = problem.hierarchy
        can_share = hierarchy.likelihoods.can_share_noise
        n_factors = hierarchy.n_noise_factors if can_share.any() else 0
        if not hierarchy.learns_noise and not n_factors:
            return None
        return cls(
            has_noise=np.asarray(problem.data.has_noise),
            n_rows=float(problem.data.total),
            counts=counts,
            floor=NOISE_FLOOR * np.asarray(problem.data.target_variance) * counts,
            has_one_variance=hierarchy.noise == "shared",
            n_factors=n_factors,
            can_share=can_share,
        )

    def log_scale_density(
        self, current: Noise, products: np.ndarray
    ) -> Callable[[float], float] | None:
        """Give the log density of ln f, for a factor f that multiplies all of Ψ.

        ``products`` is the scatter of the residuals. The result is None if some task's variance is
        fixed, since Ψ cannot then be rescaled.
        """
        if not self.has_noise.all():
            return None
        squares = np.trace(np.linalg.solve(current.matrix, products + np.diag(self.floor)))
        n_residuals = self.counts.sum()
        log_variances = np.log(np.diag(current.matrix))
        if self.has_one_variance:
            log_variances = log_variances[:1]

        def log_density(log_scale: float) -> float:
            log_prior = NOISE_PRIOR.log_density(log_variances + log_scale).sum()
            deviance = n_residuals * log_scale + squares * np.exp(-log_scale)
            return float(log_prior - deviance / 2)

        return log_density

    def draw(
        self,
        rng: np.random.Generator,
        current: Noise,
        products: np.ndarray,
        weight_scatter: Scatter,
    ) -> Noise:
        """Draw Ψ, given the products of the residuals, P×P, and the weight scatter."""
        if not self.n_factors:
            return self._draw_independent(rng, current, products)

        # The tasks that share no noise are classes, whose part of Ψ is the identity.
        tasks = self.can_share
        block = np.ix_(tasks, tasks)
        of_sharing_tasks = self._replace(
            has_noise=self.has_noise[tasks], counts=self.counts[tasks], floor=self.floor[tasks]
        )
        drawn = of_sharing_tasks._draw_correlated(
            rng,
            Noise(current.matrix[block], current.diagonal[tasks], current.loadings[tasks]),
            products[block],
            weight_scatter._replace(products=weight_scatter.products[block]),
        )
        noise = Noise(np.eye(len(tasks)), np.ones(len(tasks)), np.zeros_like(current.loadings))
        noise.matrix[block] = drawn.matrix
        noise.diagonal[tasks] = drawn.diagonal
        noise.loadings[tasks] = drawn.loadings
        return noise

    def _draw_correlated(
        self,
        rng: np.random.Generator,
        current: Noise,
        products: np.ndarray,
        weight_scatter: Scatter,
    ) -> Noise:
        """Draw a Ψ in which every task loads on the factors."""
        residual_scatter = Scatter(products + np.diag(self.floor), self.n_rows)
        given = self._draw_factor_scores(rng, current, residual_scatter, weight_scatter)
        diagonal = given.draw_diagonal(rng, current.loadings, current.diagonal)
        relative_loadings = current.loadings / diagonal[:, None] ** 0.5
        diagonal = given.draw_scale(rng, relative_loadings, diagonal)
        relative_loadings = given.draw_relative_loadings(rng, relative_loadings, diagonal)
        relative_loadings = given.draw_stretch(rng, relative_loadings, diagonal)

        diagonal = given.constrained_diagonal(relative_loadings, diagonal)
        variances = diagonal * _total_to_unshared(relative_loadings)
        return self._rescale(rng, relative_loadings, variances, residual_scatter, weight_scatter)

    def _draw_independent(
        self, rng: np.random.Generator, current: Noise, products: np.ndarray
    ) -> Noise:
        """Draw a diagonal Ψ."""
        squared_errors = np.diag(products).clip(0) + self.floor
        if self.has_one_variance:
            drawn = draw_error_variance(
                rng,
                current=current.diagonal[self.has_noise][0],
                squared_errors=squared_errors[self.has_noise].sum(),
                n_errors=self.counts[self.has_noise].sum(),
                log_variance_prior=NOISE_PRIOR,
            )
        else:
            drawn = draw_error_variance(
                rng, current.diagonal, squared_errors, self.counts, NOISE_PRIOR
            )
        variances = np.where(self.has_noise, drawn, 1.0)
        return current._replace(matrix=np.diag(variances), diagonal=variances)

    def _draw_factor_scores(
        self,
        rng: np.random.Generator,
        current: Noise,
        residual_scatter: Scatter,
        weight_scatter: Scatter,
    ) -> _GivenFactorScores:
        """Draw the factor scores of both sets of columns, and the precision of each column of Λ."""
        residual_sums = draw_factor_sums(rng, residual_scatter, current.loadings, current.diagonal)
        variances = np.diag(current.matrix)
        weight_sums = draw_factor_sums(
            rng,
            weight_scatter,
            loadings=current.loadings / variances[:, None] ** 0.5,
            diagonal=current.diagonal / variances,
        )
        loading_squares = (current.loadings**2).T @ (1 / current.diagonal)
        shape = FACTOR_SHAPE + len(variances) / 2
        rates = FACTOR_RATE + loading_squares / 2
        return _GivenFactorScores(
            residual_sums=residual_sums,
            n_rows=self.n_rows,
            counts=self.counts,
            weight_sums=weight_sums,
            n_weight_columns=weight_scatter.n_columns,
            loading_precisions=rng.gamma(shape, 1 / rates),
            has_noise=self.has_noise,
        )

    def _rescale(
        self,
        rng: np.random.Generator,
        relative_loadings: np.ndarray,
        variances: np.ndarray,
        residual_scatter: Scatter,
        weight_scatter: Scatter,
    ) -> Noise:
        """Take a Metropolis step for the overall size of Λ, and then another for that of σ².

        The factor scores and the precisions of Λ are integrated out. Between tasks that are
        replicates, the scores would hold both sizes nearly still.
        """
        n_tasks = len(variances)

        def rescaled(log_scales: np.ndarray) -> tuple[Noise, float]:
            """Give Ψ with Λ and σ² each multiplied by its scale, and its log density."""
            log_loading_scale, log_variance_scale = log_scales
            new_loadings = relative_loadings * np.exp(log_loading_scale)
            new_variances = variances * np.exp(np.where(self.has_noise, log_variance_scale, 0))
            noise = _noise_from(new_loadings, new_variances)

            log_likelihood = residual_scatter.log_likelihood(noise.matrix)
            log_likelihood -= (self.counts - self.n_rows) @ np.log(new_variances) / 2
            correlation = np.asarray(correlation_of(noise.matrix))
            log_likelihood += weight_scatter.log_likelihood(correlation)
            rates = FACTOR_RATE + (new_loadings**2).sum(0) / 2
            log_prior = -(FACTOR_SHAPE + n_tasks / 2) * np.log(rates).sum()
            log_prior += NOISE_PRIOR.log_density(np.log(new_variances[self.has_noise])).sum()
            log_jacobian = log_loading_scale * new_loadings.size
            return noise, log_likelihood + log_prior + log_jacobian

        log_scales = np.zeros(2)
        noise, log_density = rescaled(log_scales)
        n_residuals = residual_scatter.n_columns * n_tasks
        steps = np.diag(rng.normal(size=2)) * _RESCALING_STEP / np.sqrt(n_residuals)
        for step in steps:
            proposal, proposed_log_density = rescaled(log_scales + step)
            if accepts(rng, proposed_log_density - log_density):
                log_scales = log_scales + step
                noise = proposal
                log_density = proposed_log_density
        return noise
