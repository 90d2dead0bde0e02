"""Draws of the two covariances between tasks: Σ = VVᵀ + τC, and Ψ = LLᵀ + diag(d)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, correlation_of
from ...models._constants import FACTOR_RATE, FACTOR_SHAPE, NOISE_FLOOR, NOISE_PRIOR, TAU_PRIOR
from ...models._hierarchy import Hierarchy
from ...models._hyperparameters import Hyperprior
from ..data.problem import Problem
from .state import Noise, TaskCovariance, accepts


class Scatter(NamedTuple):
    """RRᵀ, P×P, for some number of independent columns R."""

    products: np.ndarray
    n_columns: float


class Scores(NamedTuple):
    """The sums of R = LZ + noise, once Z is drawn."""

    gram: np.ndarray  # ZZᵀ
    cross: np.ndarray  # RZᵀ
    squares: np.ndarray  # of each row of R

    def errors(self, loadings: np.ndarray) -> np.ndarray:
        """The squares of each row of R − LZ."""
        return self.squares + (loadings * (loadings @ self.gram - 2 * self.cross)).sum(1)

    def stretched(self, factors: np.ndarray) -> "Scores":
        """With each row of Z times its factor."""
        return Scores(self.gram * np.outer(factors, factors), self.cross * factors, self.squares)


def draw_scores(
    rng: np.random.Generator, scatter: Scatter, loadings: np.ndarray, diagonal: np.ndarray
) -> Scores:
    """Z | R has the precision A = I + LᵀD⁻¹L and the mean A⁻¹LᵀD⁻¹R.

    Any R with these products gives the same sums, so it is taken to have at most P columns that
    are not zero. The scores of the rest have a Wishart's Gram matrix, by Bartlett's decomposition.
    """
    (products, n_columns), rank = scatter, loadings.shape[1]
    values, vectors = np.linalg.eigh(products)
    kept = slice(max(len(values) - int(np.ceil(n_columns)), 0), None)
    columns = vectors[:, kept] * np.sqrt(values[kept].clip(0))
    left = n_columns - columns.shape[1] - np.arange(rank)
    bartlett = np.tril(rng.standard_normal((rank, rank)), -1) * (left > 0)
    bartlett += np.diag(np.sqrt(2 * rng.standard_gamma(left.clip(0) / 2)))

    scaled = loadings.T / diagonal
    whiten = np.linalg.inv(np.linalg.cholesky(np.eye(rank) + scaled @ loadings))
    white = whiten @ scaled @ columns + rng.standard_normal((rank, columns.shape[1]))
    scores, rest = whiten.T @ white, whiten.T @ bartlett
    return Scores(scores @ scores.T + rest @ rest.T, columns @ scores.T, np.diag(products))


def draw_variance(
    rng: np.random.Generator,
    current: np.ndarray | float,
    errors: np.ndarray | float,
    count: np.ndarray | float,
    prior: Hyperprior,
) -> np.ndarray:
    """A Metropolis step under a log-normal prior, which proposes errors/χ²(count)."""
    trial = errors / rng.chisquare(count, np.shape(current))
    gain = prior.log_density(np.log(trial)) - prior.log_density(np.log(current))
    return np.where(accepts(rng, gain), trial, current)


def residual_shape(hierarchy: Hierarchy, noise: np.ndarray) -> np.ndarray:
    """C, for one Ψ or many."""
    return np.asarray(correlation_of(noise)) if hierarchy.follows_noise else np.eye(noise.shape[-1])


def task_matrix(hierarchy: Hierarchy, drawn: TaskCovariance, noise: np.ndarray) -> np.ndarray:
    """Σ."""
    if hierarchy.task_covariance is not None:
        return hierarchy.task_covariance
    return drawn.loadings @ drawn.loadings.T + drawn.tau * residual_shape(hierarchy, noise)


def _held(
    rng: np.random.Generator,
    old: TaskCovariance,
    scores: Scores,
    whiten: np.ndarray,
    root: np.ndarray,
    count: int,
) -> TaskCovariance:
    """A Metropolis step for U = V/√τ, where τ = 1/(1 + |RU|²/P) holds the size of Σ.

    It proposes from the conditional at the present τ, whose precision is (whitenᵀ whiten)⁻¹.
    """

    def tau_of(u: np.ndarray) -> float:
        return 1 / (1 + ((root @ u) ** 2).sum() / len(u))

    def mean_from(u: np.ndarray) -> np.ndarray:
        return scores.cross @ whiten.T @ whiten / np.sqrt(tau_of(u))

    def log_weight(u: np.ndarray, source: np.ndarray) -> float:
        tau, distance = tau_of(u), np.linalg.solve(whiten.T, (u - mean_from(source)).T)
        misfit = scores.errors(np.sqrt(tau) * u).sum() / tau + count * np.log(tau)
        return ((distance**2).sum() - misfit - (u**2).sum()) / 2

    u = old.loadings / np.sqrt(old.tau)
    trial = mean_from(u) + rng.standard_normal(u.shape) @ whiten
    if not accepts(rng, log_weight(trial, u) - log_weight(u, trial)):
        return old
    return TaskCovariance(np.sqrt(tau_of(trial)) * trial, tau_of(trial))


def _whitened(
    rng: np.random.Generator, drawn: TaskCovariance, weights: np.ndarray, root: np.ndarray
) -> tuple[np.ndarray, Scatter, Scores]:
    """R⁻¹V, the scatter of R⁻¹W, and the sums of a draw of Z."""
    white, loadings = np.linalg.solve(root, weights), np.linalg.solve(root, drawn.loadings)
    scatter = Scatter(white @ white.T, white.shape[1])
    return loadings, scatter, draw_scores(rng, scatter, loadings, np.full(len(white), drawn.tau))


def _left(scatter: Scatter, scores: Scores, loadings: np.ndarray) -> Scatter:
    """That of the columns of W − VZ and of V."""
    half = loadings @ (scores.gram @ loadings.T / 2 + loadings.T / 2 - scores.cross.T)
    return Scatter(scatter.products + half + half.T, scatter.n_columns + loadings.shape[1])


def draw_task_covariance(
    rng: np.random.Generator,
    old: TaskCovariance,
    weights: np.ndarray,
    noise: np.ndarray,
    hierarchy: Hierarchy,
    log_likelihood: Callable[[TaskCovariance], float],
) -> TaskCovariance:
    """Z, then V, then τ, given the shared weights over their √v, P×n.

    With C = RRᵀ, the rows of R⁻¹V have the precision (I + ZZᵀ)/τ and the means R⁻¹WZᵀ(I + ZZᵀ)⁻¹.
    Each draw is a proposal, which is accepted by what else the data say: ``log_likelihood``.
    """
    if hierarchy.task_covariance is not None:
        return old

    def tested(old: TaskCovariance, new: TaskCovariance) -> TaskCovariance:
        return new if accepts(rng, log_likelihood(new) - log_likelihood(old)) else old

    root = np.linalg.cholesky(residual_shape(hierarchy, noise))
    loadings, scatter, scores = _whitened(rng, old, weights, root)
    whiten = np.linalg.inv(np.linalg.cholesky(np.eye(hierarchy.rank) + scores.gram))
    if hierarchy.holds_scale:
        loadings, tau = _held(
            rng, old._replace(loadings=loadings), scores, whiten, root, weights.size
        )
    else:
        shifts = np.sqrt(old.tau) * rng.standard_normal(loadings.shape)
        loadings, tau = (scores.cross @ whiten.T + shifts) @ whiten, old.tau
    drawn = tested(old, TaskCovariance(root @ loadings, tau))
    if not hierarchy.learns_tau:
        return drawn
    products, count = _left(scatter, scores, np.linalg.solve(root, drawn.loadings))
    if count:
        tau = float(draw_variance(rng, tau, np.trace(products), count * len(root), TAU_PRIOR))
    else:
        tau = rng.lognormal(TAU_PRIOR.centre, TAU_PRIOR.std)
    return tested(drawn, drawn._replace(tau=tau))


def draw_effects_scatter(
    rng: np.random.Generator,
    drawn: TaskCovariance,
    weights: np.ndarray,
    noise: np.ndarray,
    hierarchy: Hierarchy,
) -> Scatter:
    """What the weights say of C, where that is the noise's: the scatter of W − VZ and V over √τ."""
    if not hierarchy.follows_noise or hierarchy.task_covariance is not None:
        return Scatter(0 * noise, 0)
    root = np.linalg.cholesky(residual_shape(hierarchy, noise))
    loadings, scatter, scores = _whitened(rng, drawn, weights, root)
    products, count = _left(scatter, scores, loadings)
    return Scatter(root @ products @ root.T / drawn.tau, count)


class _Factors(NamedTuple):
    """The conditional of Λ = L/√d and d, which is independent by task once the scores are drawn.

    A residual is √d(Λz + ε). A column of the effects' scatter is the same over σ, and a label's σ
    is 1, so both make a task's draw a Metropolis step.
    """

    of_rows: Scores
    n_rows: float
    of_effects: Scores
    n_effects: float
    precision: np.ndarray  # of each column of Λ
    has_noise: np.ndarray

    def settled(self, relative: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
        """d, of which a label's follows from its Λ."""
        return np.where(self.has_noise, diagonal, 1 / (1 + (relative**2).sum(1)))

    def squares(self, relative: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
        """Those of each task's ε, and of its Λ under the prior."""
        total = 1 + (relative**2).sum(1)
        of_rows = self.of_rows.errors(relative * diagonal[:, None] ** 0.5) / diagonal
        of_effects = self.of_effects.errors(relative / total[:, None] ** 0.5) * total
        return of_rows + of_effects + relative**2 @ self.precision

    def log_density(self, relative: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
        """Over Λ and ln d."""
        log_total, log_own = np.log1p((relative**2).sum(1)), np.log(diagonal)
        misfit = (
            self.squares(relative, diagonal) + self.n_rows * log_own - self.n_effects * log_total
        )
        return self.has_noise * NOISE_PRIOR.log_density(log_own + log_total) - misfit / 2

    def draw_loadings(
        self, rng: np.random.Generator, old: np.ndarray, diagonal: np.ndarray
    ) -> np.ndarray:
        """The proposal is the regression on the scores, at the present d and σ."""
        root = np.linalg.cholesky(
            self.of_rows.gram + self.of_effects.gram + np.diag(self.precision)
        )
        whiten = np.linalg.inv(root)

        def white_mean(source: np.ndarray) -> np.ndarray:
            cross = self.of_rows.cross / self.settled(source, diagonal)[:, None] ** 0.5
            total = 1 + (source**2).sum(1, keepdims=True)
            return (cross + self.of_effects.cross * total**0.5) @ whiten.T

        def log_weight(relative: np.ndarray, source: np.ndarray) -> np.ndarray:
            distance = ((relative @ root - white_mean(source)) ** 2).sum(1)
            return self.log_density(relative, self.settled(relative, diagonal)) + distance / 2

        trial = (white_mean(old) + rng.standard_normal(old.shape)) @ whiten
        is_kept = accepts(rng, log_weight(trial, old) - log_weight(old, trial))
        return np.where(is_kept[:, None], trial, old)

    def draw_diagonal(
        self, rng: np.random.Generator, loadings: np.ndarray, old: np.ndarray
    ) -> np.ndarray:
        """With L held, the proposal is errors/χ², at the present σ."""
        count = self.n_rows + self.n_effects + loadings.shape[1]

        def errors(diagonal: np.ndarray) -> np.ndarray:
            return diagonal * self.squares(loadings / diagonal[:, None] ** 0.5, diagonal)

        def log_weight(diagonal: np.ndarray, source: np.ndarray) -> np.ndarray:
            ratio, relative = errors(source) / diagonal, loadings / diagonal[:, None] ** 0.5
            of_change = ratio - count * np.log(ratio) - loadings.shape[1] * np.log(diagonal)
            return self.log_density(relative, diagonal) + of_change / 2

        trial = errors(old) / rng.chisquare(count, len(old))
        is_kept = accepts(rng, log_weight(trial, old) - log_weight(old, trial))
        return np.where(self.has_noise & is_kept, trial, old)

    def draw_stretch(
        self, rng: np.random.Generator, old: np.ndarray, diagonal: np.ndarray
    ) -> np.ndarray:
        """Λ after each factor's scores are multiplied by a number, and its loadings divided by it.

        Without this step, a strong factor and its scores would hold each other in place.
        """
        squares = np.diag(self.of_rows.gram + self.of_effects.gram)
        if (count := self.n_rows + self.n_effects - len(old)) <= 0:
            return old
        factors = np.sqrt(rng.chisquare(count, len(squares)) / squares)
        of_rows, of_effects = self.of_rows.stretched(factors), self.of_effects.stretched(factors)
        moved, trial = self._replace(of_rows=of_rows, of_effects=of_effects), old / factors
        gain = moved.log_density(trial, self.settled(trial, diagonal)) - self.log_density(
            old, diagonal
        )
        return trial if accepts(rng, gain.sum()) else old


def _log_density(scatter: Scatter, covariance: Array) -> float:
    """Of normal columns with this scatter, up to a constant."""
    products, n_columns = scatter
    squares = np.trace(np.linalg.solve(covariance, products))
    return -(n_columns * np.linalg.slogdet(covariance)[1] + squares) / 2


def as_factors(correlation: Array, variances: Array, n_factors: int) -> Noise:
    """Give a start for Ψ, as factor analysis does.

    Each task's own part of the noise is what the other tasks cannot predict of it, and the loadings
    are the principal components of the correlations in those units.
    """
    own_std = np.diag(np.linalg.inv(correlation)) ** -0.5
    values, vectors = np.linalg.eigh(correlation / np.outer(own_std, own_std))
    leading = slice(len(values) - n_factors, None)
    relative = vectors[:, leading] * np.sqrt((values[leading] - 1).clip(0))
    diagonal = np.asarray(variances) / (1 + (relative**2).sum(1))
    loadings = relative * diagonal[:, None] ** 0.5
    return Noise(loadings @ loadings.T + np.diag(diagonal), diagonal, loadings)


class NoisePrior(NamedTuple):
    has_noise: np.ndarray
    counts: np.ndarray  # of each task's residuals
    floor: np.ndarray  # that is added to their squares
    is_shared: bool
    n_factors: int

    @classmethod
    def of(cls, problem: Problem, counts: np.ndarray) -> "NoisePrior | None":
        """None if there is nothing to learn."""
        hierarchy, data = problem.hierarchy, problem.data
        n_factors = hierarchy.n_noise_factors
        if hierarchy.noise_covariance is not None or not (hierarchy.learns_noise or n_factors):
            return None
        floor = NOISE_FLOOR * np.asarray(data.target_variance) * counts
        return cls(
            np.asarray(data.has_noise), counts, floor, hierarchy.noise == "shared", n_factors
        )

    def of_factor(self, old: Noise, products: np.ndarray) -> Callable[[float], float] | None:
        """The log density of ln of a factor for all of Ψ, given these products of the residuals.

        There is none if a task's variance is fixed.
        """
        if not self.has_noise.all():
            return None
        squares = np.trace(np.linalg.solve(old.matrix, products + np.diag(self.floor)))
        logs = np.log(np.diag(old.matrix))[: 1 if self.is_shared else None]
        return lambda shift: float(
            NOISE_PRIOR.log_density(logs + shift).sum()
            - (self.counts.sum() * shift + squares * np.exp(-shift)) / 2
        )

    def _draw_independent(
        self, rng: np.random.Generator, old: Noise, products: np.ndarray
    ) -> Noise:
        """Ψ without factors, from the residuals' products."""
        own, errors = self.has_noise, np.diag(products).clip(0) + self.floor
        given = old.diagonal, errors, self.counts
        if self.is_shared:
            given = old.diagonal[own][0], errors[own].sum(), self.counts[own].sum()
        variances = np.where(own, draw_variance(rng, *given, NOISE_PRIOR), 1.0)
        return old._replace(matrix=np.diag(variances), diagonal=variances)

    def draw(
        self, rng: np.random.Generator, old: Noise, products: np.ndarray, of_effects: Scatter
    ) -> Noise:
        """The scores, the factors' precisions, d and Λ in turn."""
        if not self.n_factors:
            return self._draw_independent(rng, old, products)
        of_rows = Scatter(products + np.diag(self.floor), self.counts[0])
        variances = np.diag(old.matrix)
        squares = (old.loadings**2).T @ (1 / old.diagonal)
        unit_loadings = old.loadings / variances[:, None] ** 0.5
        factors = _Factors(
            of_rows=draw_scores(rng, of_rows, old.loadings, old.diagonal),
            n_rows=of_rows.n_columns,
            of_effects=draw_scores(rng, of_effects, unit_loadings, old.diagonal / variances),
            n_effects=of_effects.n_columns,
            precision=rng.gamma(FACTOR_SHAPE + len(products) / 2, 1 / (FACTOR_RATE + squares / 2)),
            has_noise=self.has_noise,
        )
        diagonal = factors.draw_diagonal(rng, old.loadings, old.diagonal)
        relative = factors.draw_loadings(rng, old.loadings / diagonal[:, None] ** 0.5, diagonal)
        relative = factors.draw_stretch(rng, relative, factors.settled(relative, diagonal))
        variances = factors.settled(relative, diagonal) * (1 + (relative**2).sum(1))
        return self._rescaled(rng, relative, variances, of_rows, of_effects)

    def _rescaled(
        self,
        rng: np.random.Generator,
        relative: np.ndarray,
        variances: np.ndarray,
        of_rows: Scatter,
        of_effects: Scatter,
    ) -> Noise:
        """Metropolis steps on the size of Λ and on that of Ψ, with the scores and the factors'
        precisions integrated out. Between replicates the scores would hold both nearly still.
        """

        def at(logs: np.ndarray) -> tuple[Noise, float]:
            scaled, total = relative * np.exp(logs[0]), variances * np.exp(logs[1] * self.has_noise)
            diagonal = total / (1 + (scaled**2).sum(1))
            loadings = scaled * diagonal[:, None] ** 0.5
            matrix = loadings @ loadings.T + np.diag(diagonal)
            value = _log_density(of_rows, matrix) + _log_density(of_effects, correlation_of(matrix))
            rates = FACTOR_RATE + (scaled**2).sum(0) / 2
            value += logs[0] * scaled.size - (FACTOR_SHAPE + len(total) / 2) * np.log(rates).sum()
            value += NOISE_PRIOR.log_density(np.log(total[self.has_noise])).sum()
            return Noise(matrix, diagonal, loadings), value

        noise, value = at(logs := np.zeros(2))
        for step in np.diag(rng.normal(size=2)) * 2 / np.sqrt(of_rows.n_columns * len(variances)):
            trial, trial_value = at(logs + step)
            if accepts(rng, trial_value - value):
                logs, noise, value = logs + step, trial, trial_value
        return noise
