"""This module estimates the task covariance Σ from the tilted distribution.

The EM algorithm would count every weight, although most weights only repeat their prior. This
update counts just the weights that the data determine, and so moves far faster.
"""

from ...models._arrays import Array, correlation_of, namespace
from ...models._constants import NOISE_FLOOR
from ..data.regression import Data, residual_products
from .linear import Cavity, LinearStage
from .state import Settings, State
from .tilted import Moments


def rotated_scatter(cavity: Cavity, moments: Moments, settings: Settings) -> Array:
    """Give T = Σ_j ⟨(hf)(hf)ᵀ⟩ between all the rotated tasks, P×P."""
    h = cavity.weighted_mean
    n_leading = settings.n_pools - 1
    leading_h = h[:n_leading]
    pooled_h = h[n_leading:]
    between = (leading_h * moments.f_times_pooled_f[:n_leading]) @ pooled_h.T
    among_pooled = (pooled_h * moments.f_times_pooled_f[n_leading]) @ pooled_h.T
    return namespace(h).block([[moments.leading_scatter, between], [between.T, among_pooled]])


def _noise_correlation(noise: Array, linear: LinearStage, data: Data, settings: Settings) -> Array:
    """Give the correlations of the noise, without the shrinkage that enough rows make needless."""
    shrunk = correlation_of(noise)
    if not (settings.is_complete and settings.learns_noise):
        return shrunk
    floor = NOISE_FLOOR * data.total * noise
    unshrunk = correlation_of(residual_products(data, linear.fits) + floor)
    shrinkage = namespace(noise).minimum(settings.n_tasks / data.total, 1)
    return unshrunk + shrinkage * (shrunk - unshrunk)


def _expected_correlation(
    noise: Array, linear: LinearStage, data: Data, settings: Settings
) -> Array:
    """Give the correlations to expect between the tasks' weights, if the noise is correlated.

    Let the noise have the correlations C. The model expects no effect along a contrast of the tasks
    that has no noise, and neither does the matrix (C⁻¹ + I)⁻¹, which is the starting point.

    Such a contrast may have effects all the same. So the covariance of the fitted values is added,
    times the largest |1 − λ|/(1 + λ) among the eigenvalues λ of C. That factor is zero if the noise
    is independent, when the fitted values would only count the data twice.
    """
    xp = namespace(noise)
    eigenvalues, eigenvectors = xp.linalg.eigh(_noise_correlation(noise, linear, data, settings))
    eigenvalues = eigenvalues.clip(NOISE_FLOOR)
    from_noise = (eigenvectors * eigenvalues / (1 + eigenvalues)) @ eigenvectors.T

    dependence = (xp.abs(1 - eigenvalues) / (1 + eigenvalues)).max()
    fitted_covariance = linear.fits.dual @ linear.fits.response.of_features.T / data.total
    noise_variances = xp.diag(noise)
    from_fits = fitted_covariance / xp.sqrt(xp.outer(noise_variances, noise_variances))
    return correlation_of(from_noise + dependence * from_fits)


def _shrinkage_target(state: State, linear: LinearStage, data: Data, settings: Settings) -> Array:
    """Give the matrix towards which Σ is shrunk, in rotated tasks.

    Unrotated, its diagonal is proportional to that of the noise, and has the mean that Σ's has. It
    is a diagonal matrix unless the noise is correlated.
    """
    working = state.working
    # Among pooled tasks, Σ is proportional to the noise of the working response. A target with any
    # other diagonal would never let it settle.
    noise = working.response_noise if settings.has_pooled_tasks else working.noise
    xp = namespace(noise)
    noise_variances = xp.diag(noise)
    std = xp.sqrt(noise_variances * linear.tasks.mean_variance / noise_variances.mean())
    root = linear.tasks.forward * std
    if settings.noise_structure == "correlated":
        return root @ _expected_correlation(noise, linear, data, settings) @ root.T
    return root @ root.T


def estimate_task_covariance(
    state: State,
    linear: LinearStage,
    scatter: Array,
    n_determined: Array,
    data: Data,
    settings: Settings,
) -> Array:
    """Estimate Σ, P×P, from the scatter T of the weights, shrunk towards a target S.

    In rotated tasks, the estimate has the entries

        (T_kl √(e_k e_l) + n₀ S_kl) / √((n_k + n₀)(n_l + n₀))

    The data determine n_k weights of task k, and the target counts for n₀ = P + 1 weights. Only the
    shape of Σ is identified, so it is scaled to a mean diagonal of 1, unless τ is fixed.
    """
    xp = namespace(scatter)
    tasks = linear.tasks
    prior_count = settings.n_tasks + 1
    counts = n_determined[settings.pool_of_task] + prior_count
    scatter_weights = xp.sqrt(tasks.variances / counts)
    target_weights = xp.sqrt(prior_count / counts)

    target = _shrinkage_target(state, linear, data, settings)
    rotated = (
        xp.outer(scatter_weights, scatter_weights) * scatter
        + xp.outer(target_weights, target_weights) * target
    )
    covariance = tasks.backward @ rotated @ tasks.backward.T
    if settings.tau is not None:
        return covariance * settings.tau / xp.linalg.eigvalsh(covariance)[0]
    return covariance / xp.diag(covariance).mean()
