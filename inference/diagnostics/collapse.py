"""Checking whether a guide has collapsed.

The paper's guide and the joint one can shrink every weight to nearly zero, or take noise for
signal. The guide "groups" can do the first, if the prior gives small effects to many more features
than there are rows. It can also take for noise the effects that only differences of collinear
features show, as in spectra. A brief fit by EP does none of this, and serves as the baseline.
"""

import numpy as np

from ..data.problem import Problem
from ..posterior.fit import Fit, InitialValues
from ..status import WarningNotice

# VI has collapsed if either of these ratios, of its value to EP's, is below its limit.
MIN_NOISE_VARIANCE_RATIO = 0.25
MIN_FITTED_NORM_RATIO = 0.6
# It has also collapsed if the ratio of the noise variances is above this.
MAX_NOISE_VARIANCE_RATIO = 2.5

# Fitted values are compared only if EP's sum of squares exceeds this many noise variances.
MIN_SIGNAL_TO_COMPARE = 5.0


def _fitted_squares(problem: Problem, weights: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Give each task's sum of squared fitted values, without its intercepts, over its noise."""
    shrunk_weights, intercepts = problem.split(weights)
    fits = problem.data.fits(shrunk_weights, np.zeros_like(intercepts))
    return np.asarray(fits.squares()) / np.diag(noise)


def sign_of_collapse(problem: Problem, fit: Fit, baseline: InitialValues) -> str | None:
    """Say how a fit by VI differs from the baseline, if it differs enough to have collapsed."""
    noise_ratio = np.median(np.diag(fit.estimates.noise) / np.diag(baseline.noise))
    if problem.hierarchy.learns_noise and noise_ratio < MIN_NOISE_VARIANCE_RATIO:
        return f"its noise variance is {noise_ratio:.2g} of what EP finds"

    baseline_squares = _fitted_squares(problem, baseline.weights, baseline.noise)
    if baseline_squares.mean() <= MIN_SIGNAL_TO_COMPARE:
        return None
    squares = _fitted_squares(problem, fit.weights.mean, baseline.noise)
    norm_ratio = np.sqrt(squares.sum() / baseline_squares.sum())
    if norm_ratio < MIN_FITTED_NORM_RATIO:
        return f"its fitted values are {norm_ratio:.2g} of EP's in size"
    if problem.hierarchy.learns_noise and noise_ratio > MAX_NOISE_VARIANCE_RATIO:
        return f"its noise variance is {noise_ratio:.1f} times what EP finds"
    return None


def collapse_notices(problem: Problem, fit: Fit, baseline: InitialValues, guide: str) -> list[str]:
    sign = sign_of_collapse(problem, fit, baseline)
    if sign is None:
        return []
    advice = "Use fit_ep, or a sparser prior" if guide == "groups" else 'Use guide="groups"'
    return [WarningNotice(f"The guide {guide!r} has collapsed: {sign}. {advice}.")]
