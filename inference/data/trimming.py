"""This module trims unequal sample weights, where a background would mistake them for signal.

The model expects less noise in a row of greater weight. Survey weights and the copies in a
bootstrap sample say nothing of the noise, so such rows have more of it than expected. With N rows,
D features and weights of mean 1, a background takes up about the proportion

    Var(w) / (Var(w) + N/D)

of the noise. So the largest weights are trimmed, as in survey sampling, until that is small. With
many more rows than features, nothing needs to be trimmed. Missing targets and labels make N count
for less, since a larger background is then needed to explain the same excess.

Two kinds of weights are kept. Those that follow the targets, as class weights do, are meant to
shift the fit. Those under which heavier rows really are less noisy agree with the model.
"""

import numpy as np

from .standard_scores import standard_scores

# The background may take up this proportion of the noise.
_MAX_PROPORTION_OF_NOISE = 0.06
# A label holds at most this proportion of the information that its latent value does.
_INFORMATION_OF_A_LABEL = 2 / np.pi
# No weight is trimmed to less than this proportion of the mean, so negligible rows stay negligible.
_LOWEST_CAP = 0.3
_N_CAPS = 40
# Weights count as precisions in part from the first of these z-scores, and wholly from the second.
_PRECISION_Z_SCORES = (2.0, 4.0)
# The weights are regressed on the targets only if there are this many rows for each task.
_MIN_ROWS_PER_TASK = 5
# Differences below this are rounding errors.
_ROUNDING = 1e-9


def _part_that_follows_targets(log_weights: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Regress the log weights on the standardised targets, and shrink away what chance explains."""
    n_rows, n_tasks = targets.shape
    if n_rows < _MIN_ROWS_PER_TASK * n_tasks:
        return np.zeros(n_rows)
    centred = log_weights - log_weights.mean()
    fitted = targets @ np.linalg.lstsq(targets, centred)[0]
    by_chance = n_tasks * np.mean((centred - fitted) ** 2)
    return fitted * max(1 - by_chance / (fitted @ fitted + _ROUNDING), 0)


def _belief_in_precisions(log_weights: np.ndarray, targets: np.ndarray) -> float:
    """Say how clearly the targets of heavier rows lie nearer to their means, from 0 to 1."""
    sizes = standard_scores(np.abs(targets).mean(1)).values
    z_score = -standard_scores(log_weights).values @ sizes / np.sqrt(len(sizes))
    return float(np.interp(z_score, _PRECISION_Z_SCORES, [0, 1]))


def _relative_variance(weights: np.ndarray) -> float:
    return float(weights.var() / weights.mean() ** 2)


def trim_weights(
    weights: np.ndarray, targets: np.ndarray, n_features: int, is_label: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """Give the trimmed weights, and a notice if any has changed.

    Frequencies, whose mean is above 1, count real observations and are never trimmed.
    """
    odds = _MAX_PROPORTION_OF_NOISE / (1 - _MAX_PROPORTION_OF_NOISE)
    information = np.where(is_label, _INFORMATION_OF_A_LABEL, 1.0) * (~np.isnan(targets)).sum(0)
    max_variance = odds * information.mean() / max(n_features, 1)
    if weights.mean() > 1 + _ROUNDING or _relative_variance(weights) <= max_variance:
        return weights, []

    standardized = standard_scores(targets).values
    following = np.exp(_part_that_follows_targets(np.log(weights), standardized))
    ratios = weights / following
    if _relative_variance(ratios) <= max_variance:
        return weights, []
    caps = np.geomspace(_LOWEST_CAP * ratios.mean(), ratios.max(), _N_CAPS)
    variances = [_relative_variance(np.minimum(ratios, cap)) for cap in caps]
    cap = np.interp(max_variance, variances, caps)

    belief = _belief_in_precisions(np.log(ratios), standardized)
    if belief == 1:
        return weights, []
    trimmed = weights * np.minimum(cap / ratios, 1) ** (1 - belief)
    trimmed /= trimmed.mean()
    notice = (
        f"With so many features for {len(weights):,} rows, unequal sample weights would make noise "
        f"look like signal. So the largest were trimmed, from up to {weights.max():.1f} times the "
        f"mean to {trimmed.max():.1f} times. A Model without a background keeps them."
    )
    return trimmed, [notice]
