"""This module learns the loadings L of the noise's factors, where Ψ = LLᵀ + diag(d).

L is P×r, and L_p is its row for task p. It is moved towards its posterior mode. The prior is on the
standardised loadings L_p/√d_p: the entries of their principal component k are normal, with a
precision a_k that has a gamma prior.

A label has *unit noise*: its whole noise variance is 1, so its d_p = 1 − |L_p|² depends on L.
"""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, Scalar, correlation_of, diagonal, namespace, outer
from ...models._constants import FACTOR_RATE, FACTOR_SHAPE, MAX_NOISE_FACTORS
from ...models._likelihoods.tasks import TaskLikelihoods

# The noise has this many factors beyond those that are clear at the start, in case more are needed.
N_SPARE_FACTORS = 2
# The first loadings account for at most this proportion of a task's noise variance.
MAX_INITIAL_SHARED_NOISE = 0.7
# No factor shrinks below this size, relative to the unique noise, so that it can grow again.
MIN_FACTOR_SIZE = 0.01
# A label keeps at least this much of its unit noise to itself. Labels that always go together would
# otherwise keep none, and their sites would have no variance.
MIN_UNIQUE_NOISE = 0.1
# One step moves a task's loadings by at most this many standard deviations of its noise.
MAX_LOADING_STEP = 0.3
# Each step is averaged with the last step. The last step's weight is the proportion of the noise
# that is shared, but at most this.
MAX_LOADING_MOMENTUM = 0.5

# This is added to the diagonal of the residuals' products, in case a task has no residuals.
_PRODUCTS_JITTER = 1e-9
# The first loadings treat a working response as having at most this many times the task's noise.
_MAX_RESPONSE_NOISE_RATIO = 2
# This keeps a factor of size zero from being divided by.
_TINY = 1e-300


class NoiseDerivatives(NamedTuple):
    """These are the derivatives of ln Z from which L is learnt. Z is the marginal likelihood."""

    loadings_score: Array  # ∂ ln Z/∂L, P×r
    loadings_information: Array  # Σ Λ_pp z̄z̄ᵀ, (P, r, r)
    unique_noise_score: Array  # ∂ ln Z/∂d, (P,)


class _Components(NamedTuple):
    """The loadings, with the factors rotated to the principal components of L/√d."""

    loadings: Array  # P×r
    squared_sizes: Array  # Σ_p L_pk²/d_p, (r,)
    unique_noise: Array  # d, (P, 1)
    has_unit_noise: np.ndarray  # (P, 1)


def sharing_tasks(likelihoods: TaskLikelihoods) -> np.ndarray:
    """Mark the tasks that load on the factors, (P,)."""
    return likelihoods.can_share_noise


def first_loadings(
    products: np.ndarray, n_rows: Scalar, response_noise: Array, noise: Array
) -> Array:
    """Give initial values for L, from the products of some residuals between the tasks, P×P.

    There is a factor for each principal component of their correlations that chance would not give,
    and there are a few tiny factors more.
    """
    n_tasks = len(products)
    correlation = correlation_of(products + _PRODUCTS_JITTER * np.eye(n_tasks))
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    eigenvalues = eigenvalues[::-1]
    eigenvectors = eigenvectors[:, ::-1]

    # This is the Marchenko–Pastur edge, the largest eigenvalue that independent noise would give.
    is_clear = eigenvalues > (1 + np.sqrt(n_tasks / n_rows)) ** 2
    n_factors = min(is_clear.sum() + N_SPARE_FACTORS, n_tasks - 1, MAX_NOISE_FACTORS)
    squared_sizes = np.where(is_clear, eigenvalues - 1, MIN_FACTOR_SIZE**2)[:n_factors]

    # The residuals of a rare label correlate more than in proportion to its loadings, so the large
    # noise of its working response is not taken at face value.
    variances = np.minimum(response_noise, _MAX_RESPONSE_NOISE_RATIO * noise)
    loadings = eigenvectors[:, :n_factors] * np.sqrt(np.outer(variances, squared_sizes))
    excess = (loadings**2).sum(1) / noise / MAX_INITIAL_SHARED_NOISE
    return loadings / np.maximum(excess, 1)[:, None] ** 0.5


def _squared_norms(loadings: Array) -> Array:
    """Give |L_p|² for each task, (P, 1)."""
    return (loadings**2).sum(1, keepdims=True)


def _prior_precisions(
    components: _Components, information: Array, likelihoods: TaskLikelihoods
) -> Array:
    """Give the prior precision a_k of each component, (r,), which is about its posterior mean.

    It is lowered where the data determine the loading of even the least informative task. The mode
    of L would otherwise lie far below the bulk of its posterior. The data never determine the
    loading of a count, because the count's dispersion can stand in for it.
    """
    xp = namespace(components.loadings)
    n_tasks = likelihoods.can_share_noise.sum()
    posterior_mean = (FACTOR_SHAPE + n_tasks / 2) / (FACTOR_RATE + components.squared_sizes / 2)

    standardized_information = diagonal(information) * components.unique_noise
    is_count = likelihoods.has_unbounded_information[:, None]
    min_information = xp.where(is_count, 0.0, standardized_information).min(0)
    determined = min_information / (min_information + posterior_mean)
    return posterior_mean * (1 - determined**2 * n_tasks / (n_tasks + 2 * FACTOR_SHAPE))


def _add_prior(
    components: _Components, sums: NoiseDerivatives, a: Array, task_rotation: Array, n_rows: Scalar
) -> tuple[Array, Array]:
    """Give the score, P×r, and the information, (P, r, r), of the log posterior of each L_p.

    ``sums`` must be rotated as the components are.
    """
    loadings, _, d, has_unit_noise = components
    xp = namespace(loadings)
    score = sums.loadings_score - a * loadings / d

    # With unit noise, L_p also acts through d_p, whose derivative in L_p is −2L_p.
    twice_prior_score_in_d = (a * loadings**2).sum(1, keepdims=True) / d**2
    twice_score_in_d = 2 * sums.unique_noise_score[:, None] + twice_prior_score_in_d
    score = xp.where(has_unit_noise, score - loadings * twice_score_in_d, score)

    precision_times_loadings = task_rotation.T @ (task_rotation @ loadings)  # ΠL
    information = sums.loadings_information + n_rows * outer(precision_times_loadings)
    prior_information = a / d + xp.where(has_unit_noise, twice_prior_score_in_d, 0.0)
    return score, information + prior_information[..., None] * np.eye(loadings.shape[1])


def _underdispersion_information(sums: NoiseDerivatives, likelihoods: TaskLikelihoods) -> Array:
    """Give the information about each loading that Fisher's information lacks, (P, 1, 1).

    If counts vary less than their likelihood expects, any added variance makes them less likely.
    Small loadings lower their log-likelihood by |L_p|² times −∂ ln Z/∂d. Fisher's information is
    near zero there, so a step that relied on it alone would overshoot.
    """
    information = (-2 * sums.unique_noise_score).clip(0) * likelihoods.has_unbounded_information
    return information[:, None, None]


def _allow_for_unit_noise(components: _Components, change: Array) -> Array:
    """Multiply the change in each L_p by I − L_p L_pᵀ if its task has unit noise.

    The d of such a task falls as its loadings grow, which holds their growth back in this way.
    """
    loadings = components.loadings
    along_loadings = loadings * (loadings * change).sum(1, keepdims=True)
    return namespace(loadings).where(components.has_unit_noise, change - along_loadings, change)


def _scoring_move(
    components: _Components, score: Array, information: Array, a: Array, n_rows: Scalar
) -> Array:
    """Add a step of Fisher's scoring for each task's L_p to a step for the sizes of the factors.

    The second step moves all the tasks together, by LS for a symmetric r×r matrix S.
    """
    loadings = components.loadings
    xp = namespace(loadings)
    task_moves = xp.linalg.solve(information, score[..., None])[..., 0]

    size_score = loadings.T @ _allow_for_unit_noise(components, score)
    size_information = 2 * n_rows + xp.outer(components.squared_sizes, a)
    size_move = (size_score + size_score.T) / (size_information + size_information.T)
    return _allow_for_unit_noise(components, task_moves + loadings @ size_move)


def _take_step(
    components: _Components, move: Array, last_move: Array, step_lengths: Array
) -> Array:
    """Shorten each task's move, average it with its last move, and give the new loadings."""
    loadings = components.loadings
    xp = namespace(loadings)
    noise = components.unique_noise + _squared_norms(loadings)
    excess = _squared_norms(move) / (MAX_LOADING_STEP**2 * noise)
    move = step_lengths[:, None] * move / xp.maximum(excess, 1) ** 0.5

    shared_proportion = 1 - (components.unique_noise / noise).mean()
    momentum = xp.minimum(shared_proportion, MAX_LOADING_MOMENTUM)
    return loadings + (1 - momentum) * move + momentum * last_move


def _within_limits(components: _Components, loadings: Array, likelihoods: TaskLikelihoods) -> Array:
    """Leave each label some unique noise, and keep every factor from vanishing.

    A label's unique noise can at most halve in one step. A factor that would vanish is held at a
    tiny size, from which it can grow again.
    """
    xp = namespace(loadings)
    d = components.unique_noise
    max_shared_noise = 1 - xp.maximum(d / 2, MIN_UNIQUE_NOISE)
    excess = xp.where(components.has_unit_noise, _squared_norms(loadings) / max_shared_noise, 0.0)
    loadings = loadings / xp.maximum(excess, 1) ** 0.5
    loadings = xp.where(sharing_tasks(likelihoods)[:, None], loadings, 0.0)

    sizes = ((loadings**2 / d).sum(0) + _TINY) ** 0.5
    return loadings * xp.maximum(MIN_FACTOR_SIZE / sizes, 1)


def update_loadings(
    loadings: Array,
    last_move: Array,
    unique_noise: Array,
    sums: NoiseDerivatives,
    *,
    task_rotation: Array,
    n_rows: Scalar,
    step_lengths: Array,
    likelihoods: TaskLikelihoods,
    prior_strength: Scalar = 1.0,
) -> Array:
    """Take one damped step of Fisher's scoring for L.

    ``task_rotation`` is F. ``step_lengths`` is the proportion of its full step that each task
    takes. ``prior_strength`` multiplies the precisions of the prior.
    """
    xp = namespace(loadings)
    d = unique_noise[:, None]
    squared_sizes, eigenvectors = xp.linalg.eigh(loadings.T @ (loadings / d))
    components = _Components(
        loadings=loadings @ eigenvectors,
        squared_sizes=squared_sizes,
        unique_noise=d,
        has_unit_noise=likelihoods.has_unit_noise[:, None],
    )
    sums = sums._replace(
        loadings_score=sums.loadings_score @ eigenvectors,
        loadings_information=eigenvectors.T @ sums.loadings_information @ eigenvectors,
    )

    a = prior_strength * _prior_precisions(components, sums.loadings_information, likelihoods)
    score, information = _add_prior(components, sums, a, task_rotation, n_rows)
    information += _underdispersion_information(sums, likelihoods) * np.eye(len(a))
    move = _scoring_move(components, score, information, a, n_rows)
    moved = _take_step(components, move, last_move @ eigenvectors, step_lengths)
    return _within_limits(components, moved, likelihoods) @ eigenvectors.T
