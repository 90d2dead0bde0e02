"""Draws of Ψ from the residuals' products RᵀR, under each of its priors."""

import numpy as np
from scipy.special import multigammaln

from ....models._constants import NOISE_FLOOR, NOISE_PRIOR
from ..._data.problem import Problem
from . import tuning
from .factors import Scores, draw_scores, draw_variance
from .state import Noise


class Diagonal:
    """σ² is log-normal, as under NUTS."""

    n_factors = 0

    def __init__(self, problem: Problem, counts: np.ndarray):
        """``counts`` are those of the residuals in each task."""
        self.data, self.counts, self.has_noise = problem.data, counts, problem.data.has_noise
        self.is_shared = problem.hierarchy.noise == "shared"
        self.floor = NOISE_FLOOR * problem.data.target_variance * counts

    def variances(
        self, rng: np.random.Generator, old: np.ndarray, errors: np.ndarray
    ) -> np.ndarray:
        own, errors = self.has_noise, np.maximum(errors, self.floor)
        if self.is_shared:
            totals = errors[own].sum(), self.counts[own].sum()
            return np.where(own, draw_variance(rng, old[own][0], *totals, NOISE_PRIOR), 1.0)
        return np.where(own, draw_variance(rng, old, errors, self.counts, NOISE_PRIOR), 1.0)

    def draw_diagonal(self, rng: np.random.Generator, old: Noise, products: np.ndarray) -> Noise:
        variances = self.variances(rng, old.diagonal, np.diag(products))
        return old._replace(matrix=np.diag(variances), diagonal=variances)

    def draw(self, rng: np.random.Generator, old: Noise, products: np.ndarray) -> Noise:
        return self.draw_diagonal(rng, old, products)


class Wishart(Diagonal):
    """Ψ ~ InverseWishart(ν + P − 1, ν·diag(d)), with d/Var(y) ~ χ²(1) and ln ν uniform on a grid.

    The larger ν, the nearer Ψ is to a diagonal, so how much the tasks share is learnt.
    """

    def __init__(self, problem: Problem, counts: np.ndarray):
        super().__init__(problem, counts)
        n_tasks, total = problem.n_tasks, float(problem.data.total)
        self.pulls = np.geomspace(2, tuning.STRONGEST_PULL * total, tuning.PULL_POINTS)
        self.dofs = self.pulls + n_tasks - 1
        gammas = multigammaln((self.dofs + total) / 2, n_tasks) - multigammaln(
            self.dofs / 2, n_tasks
        )
        self.log_constants = gammas - total * n_tasks * np.log(self.pulls) / 2

    def draw(self, rng: np.random.Generator, old: Noise, products: np.ndarray) -> Noise:
        """ν with Ψ integrated out, then Ψ by Bartlett's decomposition, then d."""
        total, std, n_tasks = self.data.total, np.sqrt(old.diagonal), len(products)
        values, vectors = np.linalg.eigh((products + np.diag(self.floor)) / np.outer(std, std))
        values = values.clip(0)
        misfits = (self.dofs + total) * np.log1p(values / self.pulls[:, None]).sum(1) / 2
        g = (self.log_constants - misfits + rng.gumbel(size=len(misfits))).argmax()

        bartlett = np.tril(rng.standard_normal(products.shape))
        np.fill_diagonal(
            bartlett, np.sqrt(rng.chisquare(self.dofs[g] + total - np.arange(n_tasks)))
        )
        inverse_root = vectors / std[:, None] / np.sqrt(self.pulls[g] + values) @ bartlett
        root = np.linalg.inv(inverse_root)
        rate = 1 / self.data.target_variance + self.pulls[g] * (inverse_root**2).sum(1)
        diagonal = rng.chisquare(1 + self.dofs[g], n_tasks) / rate
        return old._replace(matrix=root.T @ root, diagonal=diagonal)


class Factors(Diagonal):
    """Ψ = LLᵀ + diag(d), for many tasks or for labels, whose d is what keeps their Ψ_pp at 1.

    L_pk ~ N(0, λ_k Var(y_p)), and a factor that is not needed has its λ shrink.
    """

    def __init__(self, problem: Problem, counts: np.ndarray):
        super().__init__(problem, counts)
        self.n_factors = min(problem.n_tasks - 1, tuning.MOST_FACTORS)

    def _residuals(self, products: np.ndarray) -> np.ndarray:
        """P×N, with these products. The scores' sums are the same for any such array."""
        values, vectors = np.linalg.eigh(products)
        n_rows = round(float(self.data.total))
        roots = (vectors * np.sqrt(values.clip(0)))[:, -n_rows:]
        return np.pad(roots, [(0, 0), (0, n_rows - roots.shape[1])])

    def _loadings(
        self, rng: np.random.Generator, old: Noise, scores: Scores, sizes: np.ndarray
    ) -> np.ndarray:
        """Each task's row from its conditional at the present d. A label's d moves with its row,
        so there the draw is a Metropolis proposal.
        """
        variance, root = self.data.target_variance[:, None], np.sqrt(sizes)
        values, vectors = np.linalg.eigh(scores.gram * np.outer(root, root))
        to_loadings, cross = vectors.T * root, scores.cross * root @ vectors

        def conditional(diagonal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            precision = 1 / variance + values / diagonal[:, None]
            return cross / diagonal[:, None] / precision, precision

        def log_weight(rows: np.ndarray, own: np.ndarray, source: np.ndarray) -> np.ndarray:
            (mean, precision), white = conditional(source), rows / root @ vectors
            proposal = (precision * (white - mean) ** 2 - np.log(precision)).sum(1)
            misfit = scores.errors(rows) / own + self.counts * np.log(own)
            return (proposal - misfit - (white**2 / variance).sum(1)) / 2

        mean, precision = conditional(old.diagonal)
        trial = (mean + rng.standard_normal(mean.shape) / np.sqrt(precision)) @ to_loadings
        left = 1 - (trial**2).sum(1)
        new = left.clip(1e-12)
        gain = log_weight(trial, new, old.diagonal) - log_weight(old.loadings, old.diagonal, new)
        is_kept = self.has_noise | ((left > 0) & (gain > -rng.standard_exponential(len(gain))))
        return np.where(is_kept[:, None], trial, old.loadings)

    def draw(self, rng: np.random.Generator, old: Noise, products: np.ndarray) -> Noise:
        """The scores, λ, L and d in turn."""
        scores = draw_scores(rng, self._residuals(products), old.loadings, old.diagonal)
        dof, size = tuning.FACTOR_PRIOR
        squares = dof * size + (1 / self.data.target_variance) @ old.loadings**2
        sizes = squares / rng.chisquare(dof + len(products), self.n_factors)
        loadings = self._loadings(rng, old, scores, sizes)
        own = self.variances(rng, old.diagonal, scores.errors(loadings))
        diagonal = np.where(self.has_noise, own, 1 - (loadings**2).sum(1))
        return Noise(loadings @ loadings.T + np.diag(diagonal), diagonal, loadings)


def noise_prior(problem: Problem, counts: np.ndarray) -> Diagonal | None:
    """None if there is nothing to learn."""
    hierarchy, summary = problem.hierarchy, problem.source.summary
    if hierarchy.noise_covariance is not None:
        return None
    if hierarchy.noise != "correlated" or problem.n_tasks == 1:
        return Diagonal(problem, counts) if hierarchy.learns_noise else None
    has_few_rows = summary.n_rows <= round(summary.total) < tuning.ROWS_PER_TASK * problem.n_tasks
    is_factored = has_few_rows or not problem.data.has_noise.all()
    return (Factors if is_factored else Wishart)(problem, counts)
