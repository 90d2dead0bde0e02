"""This module draws the weights of one new target, under a prior that the old tasks' weights give.

Let Ŵ be the old standardised weights, and m_j the mean of Ŵ² over the tasks. The new weights are

    σ(√a Ŵᵀα + √b √m·β + √c γ)

for standard normal α, β and γ. So the three *parts* are weights like those of the old tasks, any
weights on the old tasks' features, and any weights at all. Each part is scaled to explain a
variance of 1, which makes a, b and c *ratios* of signal to noise. They are summed over a grid, and
the noise variance σ² is integrated out.

There are few rows, so the work is done with the *kernel*: the prior covariance between the fitted
values of the rows. All variances are in units of σ², which is 1 for a label.

Each class of a categorical target is a task with this prior, and the classes share (a, b, c).
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ...models._arrays import diagonal
from ...models._constants import INTERCEPT_VARIANCE
from ...models.likelihoods import Likelihood
from .fit import Fit
from .summaries import standardized_weights

# The draws are independent, and are arranged as this many chains for ArviZ.
N_CHAINS = 4

# Each chain has this many draws.
N_DRAWS = 250

# The proportions of a, b and c on the grid. The last row is a task that is unrelated to the old.
_PROPORTIONS = np.array(
    [[1, 0.01, 0.001], [1, 0.1, 0.01], [1, 0.3, 0.3], [1, 1, 1], [0.3, 1, 0.03], [0, 0, 1]]
)

# The values of a + b + c on the grid, from almost no signal to almost no noise.
_TOTAL_RATIOS = np.geomspace(0.03, 100, 8)

# The grid has a row of (a, b, c) for each total in each of the proportions.
_GRID = np.kron(_TOTAL_RATIOS[:, None], _PROPORTIONS / _PROPORTIONS.sum(1, keepdims=True))

# An unrelated task, where a = 0, has as much prior mass as all the related ones together.
_LOG_GRID_PRIOR = np.log(np.where(_GRID[:, 0] > 0, 1, len(_PROPORTIONS) - 1))

# The prior variance of a continuous task's intercept, which is so large as to be flat.
_FLAT_VARIANCE = 1e6

# For a label, EP runs for this many iterations at each point of the grid.
_EP_ITERATIONS = 12

# All sites are updated at once, so each takes only this fraction of its step.
_EP_DAMPING = 0.7

# Each site starts with this precision.
_INITIAL_SITE_PRECISION = 0.3

# Its precision times its mean starts at this, with the sign of the label.
_INITIAL_SITE_SHIFT = 0.5

# A site's precision is divided by, so it is kept above this.
_MIN_SITE_PRECISION = 1e-6

# Rounding could make a cavity's variance negative, so it is kept above this.
_MIN_CAVITY_VARIANCE = 1e-9


class TransferPrior(NamedTuple):
    """This is the prior of the D + 1 standardised weights, with the intercept last."""

    old_weights: np.ndarray  # Ŵ, (old tasks, D + 1), scaled to a sum of squares of 1
    diagonals: np.ndarray  # the variances of parts b and c, and of unshrunk weights, (3, D + 1)

    def independent_variances(self, ratios: np.ndarray) -> np.ndarray:
        """Give the variance of each weight at these ratios, apart from the first part's."""
        return np.append(ratios[1:], 1) @ self.diagonals

    def kernels(self, rows: np.ndarray) -> np.ndarray:
        """Give the kernels of the three parts and of the unshrunk weights, (4, rows, rows)."""
        old_fits = rows @ self.old_weights.T
        independent_kernels = [(rows * variances) @ rows.T for variances in self.diagonals]
        return np.stack([old_fits @ old_fits.T, *independent_kernels])


def _with_sum_of_one(values: np.ndarray) -> np.ndarray:
    """Divide non-negative values by their sum, unless they are all zero."""
    return values / (values.sum() or 1)


def transfer_prior(old: Fit, x_factor: np.ndarray, *, is_label: bool) -> TransferPrior:
    """Make the prior of a new task. ``x_factor`` standardises the features for the new fit."""
    old_factor = old.preprocessing.x_factor
    is_covariate = old.preprocessing.group_of_feature < 0
    varies = x_factor > 0

    old_weights = np.where(is_covariate, 0.0, standardized_weights(old))
    old_weights = old_weights * old_factor / np.where(varies, x_factor, 1)
    squares = (old_weights**2).sum(0)
    on_old_features = _with_sum_of_one(squares)
    on_any_feature = _with_sum_of_one(varies & ~is_covariate)

    # The old rows say nothing against a feature that was constant in them. Such features together
    # get the variance of a typical feature that mattered.
    is_new = varies & (old_factor == 0)
    typical_variance = (on_old_features @ on_old_features) or 1
    new_variance = typical_variance / max(is_new.sum(), 1)
    on_old_features = np.where(is_new & ~is_covariate, new_variance, on_old_features)

    covariate_variances = np.where(is_covariate & varies, INTERCEPT_VARIANCE, 0.0)
    intercept_variance = INTERCEPT_VARIANCE if is_label else _FLAT_VARIANCE
    diagonals = [
        np.append(on_old_features, 0),
        np.append(on_any_feature, 0),
        np.append(covariate_variances, intercept_variance),
    ]
    with_zero_intercepts = np.pad(old_weights, [(0, 0), (0, 1)])
    return TransferPrior(with_zero_intercepts / np.sqrt(squares.sum() or 1), np.array(diagonals))


class _Sites(NamedTuple):
    """These are Gaussian observations that stand for a target's rows, at one point of the grid."""

    values: np.ndarray  # (tasks, rows)
    variances: np.ndarray  # (tasks, rows)
    log_marginal_likelihood: float  # up to a constant
    sum_of_squares: float | None = None  # of a continuous task, whose σ² is this over a χ²(n − 1)


def _with_noise(kernel: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Add each task's noise variances to the kernel's diagonal, (tasks, rows, rows)."""
    return kernel + variances[..., None] * np.eye(len(kernel))


def _gaussian_terms(
    kernel: np.ndarray, values: np.ndarray, variances: np.ndarray
) -> tuple[float, float]:
    """Give yᵀC⁻¹y and ln|C|, summed over the tasks, where C is the kernel plus the noise of y."""
    covariance = _with_noise(kernel, variances)
    solved = np.linalg.solve(covariance, values[..., None])[..., 0]
    return (values * solved).sum(), np.linalg.slogdet(covariance).logabsdet.sum()


def _continuous_sites(kernel: np.ndarray, targets: np.ndarray) -> _Sites:
    """Give a continuous task's rows themselves, with σ² integrated out under Jeffreys's prior."""
    values = targets.T
    variances = np.ones(values.shape)
    sum_of_squares, log_determinant = _gaussian_terms(kernel, values, variances)
    log_marginal_likelihood = -(log_determinant + (len(targets) - 1) * np.log(sum_of_squares)) / 2
    return _Sites(values, variances, log_marginal_likelihood, sum_of_squares)


def _label_sites(kernel: np.ndarray, targets: np.ndarray, likelihood: Likelihood) -> _Sites:
    """Find a site for each row of a label, or of each class, by expectation propagation."""
    precision = np.full(targets.T.shape, _INITIAL_SITE_PRECISION)
    shift = _INITIAL_SITE_SHIFT * (2 * targets.T - 1)  # the precision times the mean
    noise = np.ones(())

    for _ in range(_EP_ITERATIONS):
        # A row's cavity is the distribution of its fitted value, given all sites but its own.
        values = shift / precision
        inverse = np.linalg.inv(_with_noise(kernel, 1 / precision))
        cavity_mean = values - np.matvec(inverse, values) / diagonal(inverse)
        cavity_variance = (1 / diagonal(inverse) - 1 / precision).clip(_MIN_CAVITY_VARIANCE)
        arguments = (targets, cavity_mean.T, cavity_variance.T, noise)
        score, information = (array.T for array in likelihood._predictive_derivatives(*arguments))

        # Move each site towards the one that matches the moments of the tilted distribution.
        variance_ratio = 1 - information * cavity_variance  # of the tilted to the cavity
        new_precision = (information / variance_ratio).clip(_MIN_SITE_PRECISION)
        new_shift = (score + information * cavity_mean) / variance_ratio
        precision = precision + _EP_DAMPING * (new_precision - precision)
        shift = shift + _EP_DAMPING * (new_shift - shift)

    # Scale the sites so that, under its cavities, a row has the same probability as its target.
    values = shift / precision
    variances = 1 / precision
    total_variances = cavity_variance + variances
    site_deviances = np.log(total_variances) + (values - cavity_mean) ** 2 / total_variances
    log_scale = likelihood._log_predictive_density(*arguments).sum() + site_deviances.sum() / 2
    sum_of_squares, log_determinant = _gaussian_terms(kernel, values, variances)
    return _Sites(values, variances, log_scale - (sum_of_squares + log_determinant) / 2)


class TaskDraws(NamedTuple):
    """These are draws for a new task, on the standardised scale. Leading axes index the draws."""

    weights: np.ndarray  # (..., D + 1)
    noise_std: np.ndarray  # σ, (...)
    prior_variances: np.ndarray  # of each weight but the intercept, (..., D)
    fit_variance: np.ndarray  # of the fitted value in a row that is left out, (...)


def _draw_pairs(
    rng: np.random.Generator,
    prior: TransferPrior,
    rows: np.ndarray,
    *,
    ratios: np.ndarray,
    kernel: np.ndarray,
    sites: _Sites,
    task: int,
    n_pairs: int,
) -> list[TaskDraws]:
    """Draw a task's posterior at one point of the grid, as two batches that mirror each other.

    This is Matheron's rule. Draw weights from the prior, and sites from those weights. Then correct
    the weights by how far the real sites differ from the drawn ones.
    """
    n_rows = len(rows)
    site_variances = sites.variances[task]
    old_weights = np.sqrt(ratios[0]) * prior.old_weights
    variances = prior.independent_variances(ratios)
    fit_weight_covariance = rows * variances + rows @ old_weights.T @ old_weights
    inverse = np.linalg.inv(kernel + np.diag(site_variances))
    gain = inverse @ fit_weight_covariance

    prior_draws = rng.normal(size=(n_pairs, len(old_weights))) @ old_weights
    prior_draws += rng.normal(0, variances**0.5, (n_pairs, len(variances)))
    drawn_sites = prior_draws @ rows.T + rng.normal(0, site_variances**0.5, (n_pairs, n_rows))
    if sites.sum_of_squares is None:
        noise_std = np.ones(n_pairs)
    else:
        noise_std = np.sqrt(sites.sum_of_squares / rng.chisquare(n_rows - 1, n_pairs))

    mean = sites.values[task] @ gain
    deviations = noise_std[:, None] * (prior_draws - drawn_sites @ gain)
    prior_variances = np.outer(noise_std**2, (variances + (old_weights**2).sum(0))[:-1])
    fit_variance = noise_std**2 * (1 / np.diag(inverse) - site_variances).mean()
    return [
        TaskDraws(weights, noise_std, prior_variances, fit_variance)
        for weights in (mean + deviations, mean - deviations)
    ]


def draw_target(
    rng: np.random.Generator,
    prior: TransferPrior,
    rows: np.ndarray,
    targets: np.ndarray,
    likelihood: Likelihood,
) -> list[TaskDraws]:
    """Draw each task of a new target, (chain, draw, ...), given internal rows and targets, n×tasks.

    The draws come in mirrored pairs, and the grid's points are taken at evenly spaced quantiles of
    their posterior. That leaves the mean of the draws almost free of chance.
    """
    part_kernels = prior.kernels(rows)

    def kernel_at(ratios: np.ndarray) -> np.ndarray:
        return np.tensordot(np.append(ratios, 1), part_kernels, 1)

    def sites_at(ratios: np.ndarray) -> _Sites:
        if likelihood.has_noise:
            return _continuous_sites(kernel_at(ratios), targets)
        return _label_sites(kernel_at(ratios), targets, likelihood)

    sites_on_grid = [sites_at(ratios) for ratios in _GRID]
    log_likelihoods = [sites.log_marginal_likelihood for sites in sites_on_grid]
    cumulative = softmax(_LOG_GRID_PRIOR + log_likelihoods).cumsum()

    n_pairs = N_CHAINS * N_DRAWS // 2
    index_of_pair = cumulative.searchsorted((np.arange(n_pairs) + 0.5) / n_pairs)
    batches_by_task: list[list[TaskDraws]] = [[] for _ in targets.T]
    for index, count in zip(*np.unique(index_of_pair, return_counts=True), strict=True):
        for task, batches in enumerate(batches_by_task):
            batches += _draw_pairs(
                rng,
                prior,
                rows,
                ratios=_GRID[index],
                kernel=kernel_at(_GRID[index]),
                sites=sites_on_grid[index],
                task=task,
                n_pairs=count,
            )

    shuffled = rng.permutation(N_CHAINS * N_DRAWS).reshape(N_CHAINS, N_DRAWS)
    return [
        TaskDraws(*(np.concatenate(field)[shuffled] for field in zip(*batches, strict=True)))
        for batches in batches_by_task
    ]
