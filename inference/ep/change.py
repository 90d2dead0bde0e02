"""This module measures how much an iteration has changed the fit. EP stops when that is small."""

from ...models._arrays import Array, Scalar, correlation_of, namespace
from ..data.regression import Data, Fits
from ..numerics.backend import subtract
from . import tuning
from .linear import LinearStage, rows_left
from .state import State, WorkingState

# A squared change in a correlation of the noise has this weight, against one in a log variance.
_CORRELATION_WEIGHT = 4
# Loadings creep where a direct estimate would jump, so correlations from loadings count for more.
_CORRELATION_WEIGHT_WITH_LOADINGS = 100


def fit_distance(shifts: Fits, noise: Array, sensitivity: Scalar, data: Data) -> Array:
    """Give the root mean square of some shifts in the fitted values, relative to the noise.

    A task's squared shifts are multiplied by its ``sensitivity``, and divided by twice its noise
    variance. That divisor is kept between a small part of the target's variance and all of it.
    """
    xp = namespace(noise)
    min_unit = tuning.MIN_CHANGE_UNIT * data.target_variance
    unit = xp.clip(2 * xp.diag(noise), min_unit, data.target_variance)
    squares = xp.mean(sensitivity * shifts.squares() / unit)
    # Rounding can make the sum negative, by a huge amount if the fit has diverged.
    return xp.sqrt(xp.abs(squares) / data.total)


def _noise_change(old: WorkingState, new: WorkingState) -> Array:
    """Give the root mean square change in the log variances and the correlations of the noise.

    A correlation counts for less if its tasks' rows carry little information, as those of rare
    labels do. Its square is weighted by the geometric mean of the information in its two tasks.
    """
    xp = namespace(old.noise, new.noise)
    variance_change = xp.log(xp.diag(new.noise) / xp.diag(old.noise))
    correlation_change = correlation_of(new.noise) - correlation_of(old.noise)
    information = (xp.diag(new.noise) / xp.diag(new.response_noise)).clip(max=1)
    correlation_change = correlation_change * xp.outer(information, information) ** 0.25
    weight = _CORRELATION_WEIGHT_WITH_LOADINGS if new.loadings.size else _CORRELATION_WEIGHT
    return xp.sqrt(xp.mean(variance_change**2) + weight * xp.mean(correlation_change**2))


def measure_change(
    state: State, linear: LinearStage, new: WorkingState, sensitivity: Scalar, data: Data
) -> Array:
    """Give the largest of the changes in the fitted values, the noise and the likelihoods.

    The last two are divided by ``LOOSE_TOLERANCE_FACTOR``, as they need less precision.
    """
    xp = namespace(linear.solution.mean)
    old = state.working
    fit_change = fit_distance(subtract(linear.fits, state.fits), new.noise, sensitivity, data)

    # In a fit that interpolates, the noise can shrink for ever without changing any prediction.
    proportion_of_rows_left = rows_left(linear, data).mean() / data.total
    noise_change = _noise_change(old, new) * proportion_of_rows_left
    parameter_change = xp.abs(new.parameters - old.parameters).max(initial=0)
    loose_change = xp.maximum(noise_change, parameter_change) / tuning.LOOSE_TOLERANCE_FACTOR
    return xp.maximum(fit_change, loose_change)


def prior_drift(old: State, new: State) -> float:
    """Measure the changes in the prior that the fitted values can barely show.

    They are the relative change in v₀, and the rise in the ELBO of a prior's statements. The larger
    is divided by ``LOOSE_TOLERANCE_FACTOR``.
    """
    background_change = 0.0
    if old.background_variance:
        background_change = abs(float(new.background_variance / old.background_variance) - 1)
    return max(background_change, new.search.last_rise) / tuning.LOOSE_TOLERANCE_FACTOR
