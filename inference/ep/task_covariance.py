"""This module estimates the task covariance Σ from the tilted distribution.

The EM algorithm would count every weight, although most weights only repeat their prior. This
update counts just the weights that the data determine, and so moves far faster.

With fewer effects than tasks, their sample covariance is mostly chance. A Σ that followed it would
make each effect look like its own pattern, and would take the effects that act on only some tasks.
So the estimate is shrunk by as much as chance accounts for, as in Ledoit and Wolf's estimator. It
is shrunk towards a *target*, which keeps only those eigenvalues that chance could not have given.
"""

from typing import NamedTuple

from ...models._arrays import Array, Scalar, correlation_of, namespace
from ...models._constants import NOISE_FLOOR
from . import tuning
from .linear import Cavity, LinearStage, typical_determination
from .state import Settings, WorkingState
from .tilted import Moments

# The mean of the chance eigenvalues and their upper edge depend on each other. This many rounds of
# updating each in turn settle them.
_N_EDGE_ROUNDS = 3
# This is added to a count of weights, which is zero if no feature has an effect.
_MIN_COUNT = 1e-9
# This keeps a sum of zero from being divided by.
_TINY = 1e-300


def rotated_scatter(cavity: Cavity, moments: Moments, settings: Settings) -> Array:
    """Give the shared effects' part of T = Σ_j ⟨(hf)(hf)ᵀ⟩ between all the rotated tasks, P×P."""
    h = cavity.weighted_mean
    n_leading = settings.n_pools - 1
    leading_h = h[:n_leading]
    pooled_h = h[n_leading:]
    between = (leading_h * moments.f_times_pooled_f[:n_leading]) @ pooled_h.T
    among_pooled = (pooled_h * moments.f_times_pooled_f[n_leading]) @ pooled_h.T
    return namespace(h).block([[moments.leading_scatter, between], [between.T, among_pooled]])


def _default_root(
    working: WorkingState, linear: LinearStage, settings: Settings
) -> tuple[Array, Array]:
    """Give a root of the Σ to expect before any effect is seen, in rotated tasks, and its inverse.

    Unrotated, its diagonal is that of the noise. If the noise has the correlations C, it has those
    of (C⁻¹ + I)⁻¹. Like the model, that expects no effect along a contrast that has no noise.
    """
    # Among pooled tasks, Σ is proportional to the noise of the working response. A target with any
    # other diagonal would never let it settle.
    noise = working.response_noise if settings.has_pooled_tasks else working.noise
    xp = namespace(noise)
    tasks = linear.tasks
    std = xp.sqrt(xp.diag(noise))
    if settings.noise_structure != "correlated":
        return tasks.forward * std, tasks.backward / std[:, None]

    eigenvalues, eigenvectors = xp.linalg.eigh(correlation_of(noise))
    eigenvalues = eigenvalues.clip(NOISE_FLOOR)
    roots = xp.sqrt(eigenvalues / (1 + eigenvalues))
    factors = (std / xp.linalg.norm(eigenvectors * roots, axis=1))[:, None]
    root = factors * eigenvectors * roots
    inverse_root = (eigenvectors / factors / roots).T
    return tasks.forward @ root, inverse_root @ tasks.backward


class _Shrinkage(NamedTuple):
    """Where a sample covariance is shrunk to, and how far."""

    target_eigenvalues: Array
    prior_count: Array  # n₀, the number of weights that the target counts for


def _shrinkage(eigenvalues: Array, n_weights: Scalar, sample_size: Scalar) -> _Shrinkage:
    """Divide the eigenvalues of a sample covariance into a bulk, and the excess above its edge.

    Chance spreads equal eigenvalues μ up to the Marchenko–Pastur edge, μ(1 + √(P/m))², for a sample
    of size m. It gives them the variance μ²(P + 1)/m. The target has a flat bulk, plus the excess,
    which is discounted if it rests on very few weights. It has the trace of the sample covariance.
    """
    xp = namespace(eigenvalues)
    n_tasks = len(eigenvalues)
    bulk = eigenvalues
    for _ in range(_N_EDGE_ROUNDS):
        edge = bulk.mean() * (1 + (n_tasks / sample_size) ** 0.5) ** 2
        bulk = xp.minimum(eigenvalues, edge)

    excess = (eigenvalues - bulk) * n_weights / (n_weights + tuning.EXCESS_PRIOR_COUNT)
    target_eigenvalues = excess + eigenvalues.mean() - excess.mean()

    # The target's weight is the proportion of the bulk's variance that chance explains. Few tasks
    # estimate that poorly, so it is pulled towards the usual weight, that of P + 1 weights.
    usual_count = n_tasks + 1
    chance_variance = bulk.mean() ** 2 * (n_tasks + 1) / sample_size
    estimated = xp.minimum(chance_variance / (bulk.var() + _TINY), 1)
    n_entries = n_tasks * (n_tasks + 1) / 2
    trust = n_entries / (n_entries + tuning.USUAL_SHRINKAGE_ENTRIES)
    sample_weight = trust * (1 - estimated) + (1 - trust) * n_weights / (n_weights + usual_count)
    prior_count = n_weights * (1 - sample_weight) / sample_weight
    return _Shrinkage(target_eigenvalues, xp.maximum(prior_count, usual_count))


def _sample_size(
    n_weights: Array, linear: LinearStage, shared_determined: Array, settings: Settings
) -> Array:
    """Give m = n/t, the size of a sample whose covariance varies by chance as the weights' does.

    If the data determine the proportion t of each weight, n/t of them make up the count n. Clear
    effects show in the t of single features, and the errors that correlated features share show in
    the t of the eigenvectors, so the two are added.
    """
    squares = (shared_determined**2).sum(1) @ settings.pool_sizes / settings.n_tasks
    t = squares / n_weights + typical_determination(linear)
    return n_weights / t.clip(max=1)


def estimate_task_covariance(
    working: WorkingState,
    linear: LinearStage,
    scatter: Array,
    n_determined: Array,
    shared_determined: Array,
    settings: Settings,
) -> Array:
    """Estimate Σ, P×P, from the scatter T of the weights, shrunk towards a target S.

    In rotated tasks, the estimate has the entries

        (T_kl √(e_k e_l) + n₀ S_kl) / √((n_k + n₀)(n_l + n₀))

    The data determine n_k weights of task k, which ``n_determined`` gives by pool.
    ``shared_determined`` is each shared effect's part of that, c⟨s⟩. The target counts for n₀
    weights, which is at least P + 1. Only the shape of Σ is identified, so it is scaled to a mean
    diagonal of 1, unless τ is fixed.
    """
    xp = namespace(scatter)
    tasks = linear.tasks
    counts = n_determined[settings.pool_of_task] + _MIN_COUNT
    # The count that is added has the current Σ for its covariance.
    scatter = scatter + _MIN_COUNT * xp.eye(settings.n_tasks)
    scatter = scatter * xp.sqrt(xp.outer(tasks.variances, tasks.variances))

    root, inverse_root = _default_root(working, linear, settings)
    sample_covariance = scatter / xp.sqrt(xp.outer(counts, counts))
    eigenvalues, eigenvectors = xp.linalg.eigh(inverse_root @ sample_covariance @ inverse_root.T)
    n_weights = counts.mean()
    sample_size = _sample_size(n_weights, linear, shared_determined, settings)
    shrinkage = _shrinkage(eigenvalues, n_weights, sample_size)
    directions = root @ eigenvectors
    target = (directions * shrinkage.target_eigenvalues) @ directions.T

    prior_count = shrinkage.prior_count
    total_counts = counts + prior_count
    rotated = (scatter + prior_count * target) / xp.sqrt(xp.outer(total_counts, total_counts))
    covariance = tasks.backward @ rotated @ tasks.backward.T
    if settings.tau is not None:
        return covariance * settings.tau / xp.linalg.eigvalsh(covariance)[0]
    return covariance / xp.diag(covariance).mean()
