"""This module has the forms in which a posterior holds the weights W.

Weights are in internal coordinates, which ``Preprocessing`` defines. So W is (P, D + 1): first the
*shrunk* columns, which have the sparse prior, then the covariates, and last the intercept. The
covariates and the intercept together are the *unshrunk* columns.

A row x has the *fitted values* Wx. They are linear in W, so a row can also stand for any other
linear function of the weights.
"""

import dataclasses
import functools
import math
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse

from ...models._arrays import Array, times_blocks
from ..data.regression import Intercepts
from ..data.rows import row_slices
from ..memory import require_memory
from ..numerics.backend import map_arrays
from ..numerics.linalg import block_diagonal, times_sparse
from ..numerics.solver import Covariance

type Rows = np.ndarray | sparse.csr_array

# By default there are as many chains and draws as NUTS makes, so that ArviZ can overlay the two.
_DEFAULT_CHAINS = 4
_DEFAULT_DRAWS = 2000

# By default there are fewer draws if they would hold more floats than this, which is 200 MB.
_MAX_DEFAULT_FLOATS = 25_000_000

# Making draws of W, and putting them in the user's units, takes about this many copies of them.
_COPIES_OF_DRAWS = 4

# Up to this many columns of a Gaussian are drawn from their own covariance, without the others.
_MAX_COLUMNS_DRAWN_ALONE = 1000

# A difference in means of under this many standard deviations is lost in the noise of the draws.
_NEGLIGIBLE_SHIFT = 0.05


class Weights(Protocol):
    """This is what every form of the weights can do. ``rows`` are internal, (rows, D + 1)."""

    @property
    def mean(self) -> np.ndarray:
        """Give the posterior mean, (P, D + 1)."""

    @property
    def n_components(self) -> int:
        """Give the number of components in a row's predictive mixture."""

    def variances(self) -> np.ndarray:
        """Give the posterior variance of each weight, (P, D + 1)."""

    def components(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the fitted values as a mixture of equally likely normals.

        The result is their means and variances, which broadcast to (components, rows, P).
        """

    def between_tasks(self, rows: np.ndarray) -> np.ndarray:
        """Give Cov(Wx), (rows, P, P), of which only the correlations need be right."""

    def draw(self, rng: np.random.Generator, n_draws: int | None) -> np.ndarray:
        """Give joint draws, (chain, draw, P, D + 1). By default, give as many as suit this form."""


def shape_of_draws(
    mean: np.ndarray, n_draws: int | None, chains: tuple[int, int] | None = None
) -> tuple[int, ...]:
    """Choose the shape (chain, draw, P, D + 1) for this many draws in all, and check the memory.

    ``chains`` is the number and length of a sampler's chains, which the draws cannot exceed.
    """
    if n_draws is None:
        n_wanted = _DEFAULT_DRAWS if chains is None else math.prod(chains)
        affordable_length = max(1, _MAX_DEFAULT_FLOATS // _DEFAULT_CHAINS // mean.size)
        n_draws = min(n_wanted, _DEFAULT_CHAINS * affordable_length)

    if chains is None:
        n_chains = _DEFAULT_CHAINS if n_draws % _DEFAULT_CHAINS == 0 else 1
        length = n_draws // n_chains
    else:
        n_chains, max_length = chains
        length = min(math.ceil(n_draws / n_chains), max_length)

    shape = (n_chains, length, *mean.shape)
    require_memory(_COPIES_OF_DRAWS * math.prod(shape), f"{n_draws:,} draws of W", "Ask for fewer.")
    return shape


def material_shift(shift: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Keep only the shifts that would show in the mean of draws with these standard deviations.

    Even a tiny shift would move a weight that is switched off away from zero.
    """
    return np.where(np.abs(shift) > _NEGLIGIBLE_SHIFT * std, shift, 0.0)


class Correction(NamedTuple):
    """These are R directions, in each of which one task's variance differs from the factored form.

    A task's *coordinates* lie along A of the covariance's eigenvectors and then along the unshrunk
    columns, each in units of its standard deviation. In those coordinates, the directions of a task
    are orthonormal.
    """

    eigenvector_indices: np.ndarray  # (A,)
    tasks: np.ndarray  # the task of each direction, (R,)
    ratios: np.ndarray  # of the true variance to the factored one, (R,)
    directions: np.ndarray  # (R, A + covariates + 1)


def _project(rows: Rows, vectors: Array) -> np.ndarray:
    """Give rows · vectorsᵀ, for rows that are dense or sparse."""
    vectors = np.asarray(vectors)
    if isinstance(rows, np.ndarray):
        return rows @ vectors.T
    return times_sparse(vectors, rows.T).T


@dataclasses.dataclass(frozen=True, eq=False)
class GaussianWeights:
    """This is a Gaussian in the factored form of ``Covariance``, from VI or EP.

    The unshrunk weights are independent of each other and of the shrunk ones, unless the correction
    links them.
    """

    mean: np.ndarray
    covariance: Covariance  # of the shrunk columns
    intercept_variance: np.ndarray  # of the unshrunk columns, (P, covariates + 1)
    correction: Correction | None = None

    n_components = 1

    @classmethod
    def of(
        cls, mean: Array, covariance: Covariance, intercepts: Intercepts, n_rows: int
    ) -> "GaussianWeights":
        """Copy a solution into NumPy arrays, keeping no more eigenvectors than there were rows."""
        covariance = map_arrays(lambda array: np.asarray(array, float), covariance)
        if n_rows < len(covariance.spectrum):
            # In the low-rank form, each eigenvector is scaled by the root of its eigenvalue.
            spectrum = covariance.spectrum[-n_rows:]
            basis = covariance.basis[-n_rows:] * np.sqrt(spectrum)[:, None]
            covariance = covariance._replace(spectrum=spectrum, basis=basis)
        return cls(np.hstack([mean, intercepts.mean]), covariance, np.array(intercepts.variance))

    @property
    def _n_shrunk(self) -> int:
        return self.covariance.basis.shape[1]

    def split(self, rows: Rows) -> tuple[Rows, Rows]:
        """Split rows into their *whitened* shrunk columns, which are xL, and the unshrunk ones."""
        shrunk = rows[:, : self._n_shrunk]
        unshrunk = rows[:, self._n_shrunk :]
        if isinstance(shrunk, np.ndarray):
            return np.asarray(times_blocks(shrunk, self.covariance.roots)), unshrunk
        return shrunk @ block_diagonal(self.covariance.roots), unshrunk

    def rotated_variance(self, whitened: Rows) -> np.ndarray:
        """Give the variance of the rotated tasks' fitted values at whitened rows, (rows, P).

        For a whitened row u and the rotated task k, it is α_k |u|² + Σ_j β_kj (Bu)_j².
        """
        alpha, beta = self.covariance.gains()
        along_basis = _project(whitened, self.covariance.basis) ** 2 @ beta.T
        squared_lengths = (whitened**2).sum(1)
        return np.maximum(along_basis + np.outer(squared_lengths, alpha), 0)

    def coordinate_std(self, correction: Correction) -> np.ndarray:
        """Give the standard deviations of the coordinates of each direction's task.

        The result has the shape of the directions, (R, A + covariates + 1).
        """
        rotated_variances = self.covariance.axis_variances()[:, correction.eigenvector_indices]
        along_eigenvectors = self.covariance.task_basis**2 @ rotated_variances
        return np.sqrt(np.hstack([along_eigenvectors, self.intercept_variance]))[correction.tasks]

    def variance(self, rows: Rows) -> np.ndarray:
        """Give Var(Wx), (rows, P)."""
        whitened, unshrunk = self.split(rows)
        variance = self.rotated_variance(whitened) @ (self.covariance.task_basis**2).T
        variance += unshrunk**2 @ self.intercept_variance.T
        correction = self.correction
        if correction is None:
            return variance

        along_eigenvectors = _project(
            whitened, self.covariance.unit_eigenvectors(correction.eigenvector_indices)
        )
        dense_unshrunk = unshrunk if isinstance(unshrunk, np.ndarray) else unshrunk.toarray()
        coordinates = np.hstack([along_eigenvectors, dense_unshrunk])
        scaled_directions = correction.directions * self.coordinate_std(correction)
        for task in np.unique(correction.tasks):
            in_task = correction.tasks == task
            factored_variances = (coordinates @ scaled_directions[in_task].T) ** 2
            variance[:, task] += factored_variances @ (correction.ratios[in_task] - 1)
        return np.maximum(variance, 0)

    def variances(self) -> np.ndarray:
        """Give the variance of each weight, which is that of Wx at a row of the identity."""
        n_columns = self.mean.shape[1]
        identity = sparse.eye_array(n_columns, format="csr")
        chunks = row_slices(n_columns, len(self.covariance.spectrum))
        return np.vstack([self.variance(identity[chunk]) for chunk in chunks]).T

    def components(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the fitted values as a single normal."""
        return (rows @ self.mean.T)[None], self.variance(rows)[None]

    def between_tasks(self, rows: np.ndarray) -> np.ndarray:
        """Give Cov(Wx) under the factored form, without the correction."""
        whitened, unshrunk = self.split(rows)
        task_basis = self.covariance.task_basis
        from_shrunk = (task_basis * self.rotated_variance(whitened)[:, None]) @ task_basis.T
        unshrunk_variance = unshrunk**2 @ self.intercept_variance.T
        return from_shrunk + unshrunk_variance[:, None] * np.eye(len(task_basis))

    def draw(self, rng: np.random.Generator, n_draws: int | None) -> np.ndarray:
        """Give independent draws, arranged as chains."""
        n_shrunk = self._n_shrunk
        root = block_diagonal(self.covariance.roots)
        deviations = rng.normal(size=shape_of_draws(self.mean, n_draws))
        deviations[..., n_shrunk:] *= np.sqrt(self.intercept_variance)
        for chain in deviations:
            chain[..., :n_shrunk] = self.covariance.color(chain[..., :n_shrunk])
            if self.correction is not None:
                self._correct_draws(chain, self.correction)
            whitened = chain[..., :n_shrunk]
            shrunk = whitened.reshape(-1, n_shrunk) @ root.T
            chain[..., :n_shrunk] = shrunk.reshape(whitened.shape)
        return self.mean + deviations

    def draw_columns(
        self, rng: np.random.Generator, columns: np.ndarray, n_draws: int | None
    ) -> np.ndarray:
        """Draw only these columns, which are increasing, from their marginal distribution.

        Any correction then changes their variances, but not their correlations.
        """
        n_columns = self.mean.shape[1]
        if len(columns) == n_columns:
            return self.draw(rng, n_draws)
        if len(columns) > _MAX_COLUMNS_DRAWN_ALONE:
            return self.draw(rng, n_draws)[..., columns]

        rows = sparse.eye_array(n_columns, format="csr")[columns]
        whitened, unshrunk = self.split(rows)
        along_basis = _project(whitened, self.covariance.basis)
        products = sparse.csr_array(whitened @ whitened.T).toarray()
        mean = self.mean[:, columns]
        rotated = rng.normal(size=shape_of_draws(mean, n_draws))
        for task, (alpha, beta) in enumerate(zip(*self.covariance.gains(), strict=True)):
            values, vectors = np.linalg.eigh(alpha * products + along_basis * beta @ along_basis.T)
            root = vectors * np.sqrt(values.clip(0)) @ vectors.T
            rotated[..., task, :] = rotated[..., task, :] @ root

        unshrunk_std = np.sqrt(unshrunk @ self.intercept_variance.T).T
        deviations = self.covariance.task_basis @ rotated
        deviations += unshrunk_std * rng.normal(size=rotated.shape)
        if self.correction is not None:
            factored = dataclasses.replace(self, correction=None).variance(rows)
            deviations *= np.sqrt(self.variance(rows) / np.where(factored > 0, factored, 1)).T
        return mean + deviations

    def _correct_draws(self, deviations: np.ndarray, correction: Correction) -> None:
        """Stretch draws in place along the correction's directions, to their true variances.

        ``deviations`` are from the mean, (draws, P, D + 1). Their shrunk columns are δW L⁻ᵀ.
        """
        eigenvectors = self.covariance.unit_eigenvectors(correction.eigenvector_indices)
        n_eigenvectors, n_shrunk = eigenvectors.shape
        coordinate_std = self.coordinate_std(correction)
        for task in np.unique(correction.tasks):
            in_task = correction.tasks == task
            directions = correction.directions[in_task]
            std = coordinate_std[in_task]
            stretches = correction.ratios[in_task] ** 0.5

            whitened, unshrunk = np.split(deviations[:, task], [n_shrunk], axis=1)
            coordinates = np.hstack([whitened @ eigenvectors.T, unshrunk])
            z_scores = coordinates @ (directions / std).T
            changes = (z_scores * (stretches - 1)) @ (directions * std)
            deviations[:, task, :n_shrunk] += changes[:, :n_eigenvectors] @ eigenvectors
            deviations[:, task, n_shrunk:] += changes[:, n_eigenvectors:]


def _covariance_of_draws(fitted_values: np.ndarray) -> np.ndarray:
    """Give the covariance between tasks, (rows, P, P), of draws of shape (draws, rows, P)."""
    deviations = (fitted_values - fitted_values.mean(0)).transpose(1, 0, 2)
    return deviations.mT @ deviations / len(fitted_values)


@dataclasses.dataclass(frozen=True, eq=False)
class SampledWeights:
    """These are a sampler's draws."""

    draws: np.ndarray  # (chain, draw, P, D + 1)

    @property
    def n_components(self) -> int:
        """Give the number of draws in all chains together."""
        return self.draws.shape[0] * self.draws.shape[1]

    @property
    def n_tasks(self) -> int:
        """Give P."""
        return self.draws.shape[2]

    @functools.cached_property
    def mean(self) -> np.ndarray:
        """Give the mean of the draws."""
        return self.draws.mean((0, 1))

    def variances(self) -> np.ndarray:
        """Give the variance of the draws."""
        return self.draws.var((0, 1))

    def draws_of(self, functionals: sparse.csr_array) -> np.ndarray:
        """Give the draws of some linear functions of W, (chain · draw, P, functionals)."""
        used_columns = np.unique(functionals.indices)
        flat_shape = (self.n_components * self.n_tasks, len(used_columns))
        values = self.draws[..., used_columns].reshape(flat_shape) @ functionals[:, used_columns].T
        return values.reshape(self.n_components, self.n_tasks, -1)

    def components(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the fitted values of each draw, as a component with no variance."""
        draws = self.draws.reshape(self.n_components, *self.draws.shape[2:])
        return rows @ draws.mT, np.zeros((1, 1, self.n_tasks))

    def between_tasks(self, rows: np.ndarray) -> np.ndarray:
        """Give Cov(Wx) over the draws."""
        fitted_values, _ = self.components(rows)
        return _covariance_of_draws(fitted_values)

    def draw(self, rng: np.random.Generator, n_draws: int | None) -> np.ndarray:
        """Give the first draws of each chain, or by default all of them."""
        if n_draws is None:
            return self.draws
        n_chains = len(self.draws)
        return self.draws[:, : math.ceil(n_draws / n_chains)]


@dataclasses.dataclass(frozen=True, eq=False)
class SparseWeights:
    """These are a sampler's draws, in which most weights are exactly zero."""

    matrix: sparse.csr_array  # (chain · draw · P, D + 1)
    n_chains: int
    n_draws: int  # in each chain

    @property
    def n_components(self) -> int:
        """Give the number of draws in all chains together."""
        return self.n_chains * self.n_draws

    @property
    def n_tasks(self) -> int:
        """Give P."""
        return self.matrix.shape[0] // self.n_components

    def _rows(self, chain: int, draws: slice) -> sparse.csr_array:
        """Give the rows of the matrix that hold some consecutive draws of one chain."""
        start, stop, _ = draws.indices(self.n_draws)
        n_earlier_draws = chain * self.n_draws
        first_row = (n_earlier_draws + start) * self.n_tasks
        end_row = (n_earlier_draws + stop) * self.n_tasks
        return self.matrix[first_row:end_row]

    def mean_of(self, chain: int, draws: slice) -> np.ndarray:
        """Give the mean of some consecutive draws of one chain, (P, D + 1)."""
        rows = self._rows(chain, draws)
        n_draws = rows.shape[0] // self.n_tasks
        task_of_row = np.tile(range(self.n_tasks), n_draws)
        sum_by_task = sparse.eye_array(self.n_tasks, format="csr")[:, task_of_row]
        return (sum_by_task @ rows).toarray() / n_draws

    @functools.cached_property
    def mean(self) -> np.ndarray:
        """Give the mean of all the draws."""
        chain_means = [self.mean_of(chain, slice(None)) for chain in range(self.n_chains)]
        return np.mean(chain_means, axis=0)

    def variances(self) -> np.ndarray:
        """Give the variance of the draws, as ⟨w²⟩ − ⟨w⟩², so that the matrix stays sparse."""
        squares = dataclasses.replace(self, matrix=self.matrix**2)
        return np.maximum(squares.mean - self.mean**2, 0)

    def draws_of(self, functionals: sparse.csr_array) -> np.ndarray:
        """Give the draws of some linear functions of W, (chain · draw, P, functionals)."""
        values = (self.matrix @ functionals.T).toarray()
        return values.reshape(self.n_components, self.n_tasks, -1)

    def components(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the fitted values of each draw, as a component with no variance."""
        fitted_values = (self.matrix @ rows.T).reshape(self.n_components, self.n_tasks, len(rows))
        return fitted_values.mT, np.zeros((1, 1, self.n_tasks))

    def between_tasks(self, rows: np.ndarray) -> np.ndarray:
        """Give Cov(Wx) over the draws."""
        fitted_values, _ = self.components(rows)
        return _covariance_of_draws(fitted_values)

    def draw(self, rng: np.random.Generator, n_draws: int | None) -> np.ndarray:
        """Give the first draws of each chain, as a dense array."""
        shape = shape_of_draws(self.mean, n_draws, (self.n_chains, self.n_draws))
        first_draws = slice(shape[1])
        chains = [self._rows(chain, first_draws).toarray() for chain in range(self.n_chains)]
        return np.reshape(chains, shape)


# The two forms that hold a sampler's draws.
DrawnWeights = SampledWeights | SparseWeights


@dataclasses.dataclass(frozen=True, eq=False)
class IndependentWeights:
    """This is a normal for each weight. Their covariances, which come from XᵀX, are left out.

    Predictions still allow for two kinds of covariance.

    - A task's weights can all be too large or too small by one *common factor*. With nearly
      separable labels, that is most of their uncertainty.
    - A weight covaries with the intercept. So the uncertainty that it adds to a row grows with the
      feature's distance from a *centre*, which is where the task was measured.
    """

    mean: np.ndarray
    variance: np.ndarray  # (P, D + 1)
    factor: np.ndarray  # by which the covariances left out change a typical fit's variance, (P,)
    chains: tuple[int, int] | None  # the number and length of a sampler's chains
    added_variance: np.ndarray | float = 0.0  # to every fit, for weights that have no variance here
    size_variance: np.ndarray | float = 0.0  # of the common factor, (P,)
    centers: np.ndarray | None = None  # (P, D), or None if they are all at 0

    @property
    def n_components(self) -> int:
        """Give the number of the sampler's draws of the noise, or 1 if there was no sampler."""
        return 1 if self.chains is None else math.prod(self.chains)

    def variances(self) -> np.ndarray:
        """Give the variance of each weight."""
        return self.variance

    def components(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the fitted values as a single normal.

        Let r_j be the variance of weight j that is not due to the common factor, and c_j its
        centre. The slopes then add Σ_j r_j (x_j − c_j)² to the variance. Their part at x = 0 is
        taken out of the intercept's variance, which includes it.
        """
        mean = rows @ self.mean.T
        features = rows[:, :-1]
        separate_variances = (self.variance.T - self.size_variance * self.mean.T**2).clip(0)
        slope_variances = separate_variances[:-1]  # r, D×P

        from_slopes = features**2 @ slope_variances
        from_intercept = separate_variances[-1]
        if self.centers is not None:
            from_slopes_at_zero = (self.centers.T**2 * slope_variances).sum(0)
            from_slopes += from_slopes_at_zero - 2 * features @ (self.centers.T * slope_variances)
            from_intercept = (from_intercept - from_slopes_at_zero).clip(0)

        from_common_factor = self.size_variance * mean**2
        variance = from_common_factor + self.factor * from_slopes.clip(0) + from_intercept
        return mean[None], (variance + self.added_variance)[None]

    def between_tasks(self, rows: np.ndarray) -> np.ndarray:
        """Give the identity, as the tasks are independent."""
        return np.eye(len(self.mean))[None]

    def draw(self, rng: np.random.Generator, n_draws: int | None) -> np.ndarray:
        """Draw each weight independently, in the shape of the sampler's chains if there are any."""
        shape = shape_of_draws(self.mean, n_draws, self.chains)
        return rng.normal(self.mean, np.sqrt(self.variance), shape)


@dataclasses.dataclass(frozen=True, eq=False)
class MeanWeights:
    """These are the means alone, with one variance for each task that stands for every row."""

    mean: np.ndarray
    typical_variance: np.ndarray  # of the fitted values, (P,)

    n_components = 1

    def variances(self) -> np.ndarray:
        """Give zeros, as the variances of single weights are not held."""
        return np.zeros_like(self.mean)

    def components(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the fitted values as a single normal, with the same variance in every row."""
        return (rows @ self.mean.T)[None], self.typical_variance[None, None]

    def between_tasks(self, rows: np.ndarray) -> np.ndarray:
        """Give a diagonal covariance, as the tasks are taken to be independent."""
        return np.diag(self.typical_variance)[None]

    def draw(self, rng: np.random.Generator, n_draws: int | None) -> np.ndarray:
        """Refuse to draw."""
        raise ValueError("There is nothing to draw: this posterior holds means only.")


def draw_columns(
    rng: np.random.Generator, weights: Weights, columns: np.ndarray, n_draws: int | None
) -> np.ndarray:
    """Draw only some columns of W, which are increasing, (chain, draw, P, columns)."""
    if len(columns) < weights.mean.shape[1]:
        match weights:
            case GaussianWeights():
                return weights.draw_columns(rng, columns, n_draws)
            case SampledWeights():
                weights = SampledWeights(weights.draws[..., columns])
            case SparseWeights():
                weights = dataclasses.replace(weights, matrix=weights.matrix[:, columns])
            case IndependentWeights():
                mean, variance = weights.mean[:, columns], weights.variance[:, columns]
                weights = IndependentWeights(mean, variance, weights.factor, weights.chains)
    return weights.draw(rng, n_draws)
