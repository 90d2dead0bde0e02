"""These are the distributions of the program's matrix-valued sites: weights, covariances and Y.

A *root* of a covariance matrix is its lower Cholesky factor. ``models/_layout.py`` defines model
order, solver order and shrunk columns.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from numpyro.distributions import (
    Distribution,
    MultivariateNormal,
    Normal,
    TransformedDistribution,
    constraints,
)
from numpyro.distributions.transforms import Transform

from .._arrays import Array, Blocks, inverse, log_root_determinant, times_blocks, transpose
from .._constants import INTERCEPT_VARIANCE, LINK_SCALE
from .._hyperparameters import with_values
from .._layout import in_model_order

# The graphical lasso has no exact sampler. A draw from it takes this many Metropolis steps for each
# entry of the matrix.
_N_METROPOLIS_SWEEPS = 60

# The lengths of those steps are log-uniform between this and 1, so that some can explore the narrow
# peak at zero, and some can leave it.
_MIN_METROPOLIS_STEP = LINK_SCALE / 10


# --- The weights ---


def grouped_normal(
    location: Array, row_root: Array, roots: Blocks, order: np.ndarray
) -> Distribution:
    """Return the matrix normal MN(location, RRᵀ, blockdiag(L_i L_iᵀ)), for all groups as one site.

    It is a transform of standard normals, so NumPyro's ``TransformReparam`` makes it non-centred.

    Parameters
    ----------
    location
        The mean of the shrunk columns, in solver order.
    row_root
        R, the root of the covariance between rows.
    roots
        Each group's L_i, the root of the covariance between its columns.
    order
        The columns of the site, listed in solver order. If there are more than ``location`` has,
        the last are covariates, whose entries are independent and have the intercept's prior.
    """
    standard_normal = Normal(0.0, 1.0).expand((len(row_root), len(order))).to_event(2)
    return TransformedDistribution(standard_normal, _GroupScaling(location, row_root, roots, order))


class _GroupScaling(Transform):
    """This maps a matrix ε of standard normals to location + R ε Lᵀ, with L block-diagonal.

    That applies to the shrunk columns. The covariates' columns are only scaled to the intercept's
    prior. The input and the output are in model order, and ``grouped_normal`` lists the arguments.
    """

    domain = constraints.real_matrix
    codomain = constraints.real_matrix

    def __init__(self, location: Array, row_root: Array, roots: Blocks, order: np.ndarray):
        self.location = location
        self.row_root = row_root
        self.roots = roots
        self.order = order

    def _split(self, matrix: Array) -> Sequence[Array]:
        """Separate the shrunk columns, in solver order, from the covariates' columns."""
        n_shrunk = self.location.shape[-1]
        return jnp.split(jnp.asarray(matrix)[..., self.order], [n_shrunk], axis=-1)

    def _join(self, shrunk: Array, covariates: Array) -> Array:
        """Undo ``_split``."""
        return in_model_order(jnp.concatenate([shrunk, covariates], axis=-1), self.order)

    def __call__(self, x: Any) -> Array:
        shrunk, covariates = self._split(x)
        shrunk = self.location + self.row_root @ times_blocks(shrunk, transpose(self.roots))
        return self._join(shrunk, covariates * INTERCEPT_VARIANCE**0.5)

    def _inverse(self, y: Any) -> Array:
        """Recover ε = R⁻¹ (y − location) L⁻ᵀ."""
        shrunk, covariates = self._split(y)
        deviations = shrunk - self.location
        inverse_roots = tuple(inverse(root) for root in self.roots)
        column_whitened = times_blocks(deviations, transpose(inverse_roots))
        inverse_row_root = solve_triangular(self.row_root, jnp.eye(len(self.row_root)), lower=True)
        return self._join(inverse_row_root @ column_whitened, covariates / INTERCEPT_VARIANCE**0.5)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        """Count the columns' scaling once for each row, and R once for each shrunk column."""
        n_rows, n_shrunk = self.location.shape
        n_covariates = len(self.order) - n_shrunk
        log_det_columns = sum(log_root_determinant(root).sum() for root in self.roots)
        log_det_columns += n_covariates * np.log(INTERCEPT_VARIANCE) / 2
        log_det = n_rows * log_det_columns + n_shrunk * log_root_determinant(self.row_root)
        return jnp.broadcast_to(log_det, jnp.shape(x)[:-2])

    def tree_flatten(self) -> Any:
        """Tell JAX which attributes are arrays. ``order`` is static, so it must be hashable."""
        array_names = ("location", "row_root", "roots")
        arrays = tuple(getattr(self, name) for name in array_names)
        static_attributes = {"order": tuple(np.asarray(self.order).tolist())}
        return arrays, (array_names, static_attributes)


# --- Correlation matrices ---


class SparseInverse(Distribution):
    """This is the distribution of a correlation matrix R under ``priors.GraphicalLasso``.

        p(R) ∝ Π_{i<j} (1 + |(R⁻¹)_ij|/LINK_SCALE)^(−penalty)

    ``log_prob`` leaves out the normalising constant.
    """

    support = constraints.corr_matrix
    pytree_data_fields = ("penalty",)

    def __init__(self, size: int, penalty: float):
        self.penalty = penalty
        super().__init__(event_shape=(size, size))

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        off_diagonal = jnp.triu(jnp.linalg.inv(value), 1)
        return -self.penalty * jnp.log1p(jnp.abs(off_diagonal) / LINK_SCALE).sum((-2, -1))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw approximately, by Metropolis steps that start from I and move one entry each."""
        size = self.event_shape[0]
        upper_entries = np.transpose(np.triu_indices(size, 1))
        entry_of_step = np.tile(upper_entries, (_N_METROPOLIS_SWEEPS, 1))

        def metropolis_step(matrix: Any, entry_and_key: Any) -> tuple[Any, None]:
            (row, column), step_key = entry_and_key
            uniforms = jax.random.uniform(step_key, (3, *sample_shape))
            sign_uniform, length_uniform, acceptance_uniform = uniforms
            step = jnp.sign(sign_uniform - 0.5) * _MIN_METROPOLIS_STEP**length_uniform
            proposal = matrix.at[..., row, column].add(step).at[..., column, row].add(step)
            log_threshold = jnp.log(acceptance_uniform)
            log_ratio = self.log_prob(proposal) - self.log_prob(matrix)
            # JAX gives a Cholesky factor of NaN for a matrix that is not positive definite.
            is_positive_definite = jnp.isfinite(jnp.linalg.cholesky(proposal)[..., -1, -1])
            is_accepted = (log_threshold < log_ratio) & is_positive_definite
            return jnp.where(is_accepted[..., None, None], proposal, matrix), None

        identity = jnp.broadcast_to(jnp.eye(size), self.shape(sample_shape))
        step_keys = jax.random.split(key, len(entry_of_step))
        draws, _ = jax.lax.scan(metropolis_step, identity, (entry_of_step, step_keys))
        return draws


# --- The targets ---


class ObservedLatent(Distribution):
    """This is the distribution of a target that shows only part of a latent N(location, std²).

    The likelihood says what is seen: a label, an ordinal level, or a value censored at a limit.
    """

    support = constraints.real
    pytree_data_fields = ("location", "std", "thresholds")
    pytree_aux_fields = ("static_likelihood",)

    def __init__(self, likelihood: Any, location: Array, std: Array):
        # JAX needs the likelihood to be static, but learnt thresholds can be traced. So they are
        # stored apart, and ``_likelihood`` puts them back.
        self.thresholds = vars(likelihood).get("thresholds")
        self.static_likelihood = with_values(likelihood, {"thresholds": None})
        self.location = location
        self.std = std
        super().__init__(batch_shape=jnp.broadcast_shapes(location.shape, jnp.shape(std)))

    def _likelihood(self) -> Any:
        return with_values(self.static_likelihood, {"thresholds": self.thresholds})

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        noise = self.std * jax.random.normal(key, self.shape(sample_shape))
        return self._likelihood()._observe(self.location + noise)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        likelihood = self._likelihood()
        return likelihood._log_prob(jnp.asarray(value), jnp.asarray(self.location), self.std**2)


class CorrelatedRows(Distribution):
    """This is the distribution of rows of Y in which only the Gaussian tasks share noise.

    The Gaussian tasks are jointly normal, and the other tasks are independent. The density is that
    of the observed values alone.

    Parameters
    ----------
    independent
        The distribution of each single observation, N×P. Only its non-Gaussian tasks are used.
    location
        The linear predictor, N×P.
    noise_root
        The root of the noise covariance Ψ, P×P.
    is_observed
        False for a missing value, N×P.
    is_gaussian
        Whether each task is normal, either as it is or on the log scale, (P,).
    is_lognormal
        Whether each task is normal on the log scale, (P,).
    """

    support = constraints.real_vector
    pytree_data_fields = (
        "independent",
        "location",
        "noise_root",
        "is_observed",
        "is_gaussian",
        "is_lognormal",
    )

    def __init__(
        self,
        independent: Distribution,
        location: Array,
        noise_root: Array,
        is_observed: Array,
        is_gaussian: Array,
        is_lognormal: Array,
    ):
        self.independent = independent
        self.location = location
        self.noise_root = noise_root
        self.is_observed = is_observed
        self.is_gaussian = is_gaussian
        self.is_lognormal = is_lognormal
        super().__init__(batch_shape=location.shape[:-1], event_shape=location.shape[-1:])

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        joint_key, independent_key = jax.random.split(key)
        noise = jax.random.normal(joint_key, self.shape(sample_shape)) @ self.noise_root.T
        normal_draws = self.location + noise
        # The mask stops exp from overflowing in the tasks that do not use it.
        lognormal_draws = jnp.exp(normal_draws * self.is_lognormal)
        joint_draws = jnp.where(self.is_lognormal, lognormal_draws, normal_draws)
        independent_draws = self.independent.sample(independent_key, sample_shape)
        return jnp.where(self.is_gaussian, joint_draws, independent_draws)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        """Return the log density of each row's observed values, (N,).

        Rows differ in which tasks are both Gaussian and observed, but JAX needs one shape. So each
        row is padded: every other entry becomes an independent standard normal at 0. The padding's
        known density is then taken off.
        """
        is_joint = self.is_observed & self.is_gaussian
        identity = jnp.eye(len(self.noise_root))
        are_both_joint = is_joint[..., :, None] & is_joint[..., None, :]
        covariances = jnp.where(are_both_joint, self.noise_root @ self.noise_root.T, identity)
        padded_normal = MultivariateNormal(0.0, covariances)

        # This is ln y for an observed log-normal value, and 0 elsewhere.
        log_values = jnp.log(jnp.where(is_joint & self.is_lognormal, value, 1.0))
        residuals = jnp.where(self.is_lognormal, log_values, value) - self.location
        padded_log_density = padded_normal.log_prob(jnp.where(is_joint, residuals, 0.0))
        joint_log_density = padded_log_density - log_values.sum(-1)  # the Jacobian of y ↦ ln y

        is_independent = self.is_observed & ~self.is_gaussian
        independent_log_densities = jnp.where(is_independent, self.independent.log_prob(value), 0.0)
        padding_correction = (~is_joint).sum(-1) * np.log(2 * np.pi) / 2
        return joint_log_density + padding_correction + independent_log_densities.sum(-1)


class SideBySide(Distribution):
    """This is the distribution of each observation in Y, N×P, when the tasks' likelihoods differ.

    Each of the ``distributions`` covers the columns of Y in the matching entry of ``task_sets``.
    """

    support = constraints.real
    pytree_data_fields = ("distributions",)
    pytree_aux_fields = ("task_sets",)

    def __init__(self, distributions: Sequence[Distribution], task_sets: Sequence[np.ndarray]):
        self.distributions = tuple(distributions)
        self.task_sets = tuple(tuple(tasks.tolist()) for tasks in task_sets)
        n_tasks = sum(len(tasks) for tasks in task_sets)
        super().__init__(batch_shape=(*distributions[0].batch_shape[:-1], n_tasks))

    def _join(self, columns: list[Any]) -> Array:
        """Join the columns from each distribution, and put them in the order of the tasks."""
        return in_model_order(jnp.concatenate(columns, axis=-1), np.concatenate(self.task_sets))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        keys = jax.random.split(key, len(self.distributions))
        draws = [
            distribution.sample(subkey, sample_shape).astype(float)
            for distribution, subkey in zip(self.distributions, keys, strict=True)
        ]
        return self._join(draws)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        """Return the log density of each observation, N×P."""
        log_densities = []
        for distribution, tasks in zip(self.distributions, self.task_sets, strict=True):
            targets = value[..., np.array(tasks)]
            # The zero that stands for a missing value can lie outside the support. Its density is
            # masked later, but must be finite, so a value within the support replaces it.
            support: Any = distribution.support
            safe_targets = jnp.where(support(targets), targets, support.feasible_like(targets))
            log_densities.append(distribution.log_prob(safe_targets))
        return self._join(log_densities)
