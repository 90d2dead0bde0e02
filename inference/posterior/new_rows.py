"""This module prepares new rows for prediction.

It adds the columns of any terms and fills in missing features. It also works out the variance that
the linear predictor gains from what is not known about each row.
"""

from typing import NamedTuple

import numpy as np

from ..checks import each_of
from ..data.tables import Matrix, dense_floats
from .fit import Fit
from .summaries import method_std
from .terms import variances_beyond_weights

# A saved model has no imputer. It gives a missing feature its mean only if the imputer would have
# moved each prediction by less than this many of the prediction's standard deviations.
_MAX_SHIFT_IN_STD = 0.2

# For a count, the limit is on the change in the logarithm of the prediction.
_MAX_LOG_COUNT_SHIFT = 0.1


class NewRows(NamedTuple):
    """These rows are ready for prediction. Offsets and variances are n×P, in the user's units."""

    features: np.ndarray  # with the terms' columns added, and missing values filled in
    offsets: np.ndarray | float
    log_exposure: np.ndarray  # the exposure's part of a count's offset, n×1
    noise_factors: np.ndarray | float  # the mean trials over the row's for a binomial, and else 1

    # The variances that are added to the linear predictor.
    from_missing: np.ndarray  # by the values that were filled in
    from_unseen: np.ndarray  # by a new level, and by a curve where it was not seen
    from_known_levels: np.ndarray  # by tabulated random effects

    @property
    def from_terms(self) -> np.ndarray:
        """Give the variance that all the terms add."""
        return self.from_unseen + self.from_known_levels


def _check_means_can_replace_imputer(
    fit: Fit, is_missing: np.ndarray, from_missing: np.ndarray
) -> None:
    """Refuse missing values that the imputer, had it been saved, would have filled much better."""
    preprocessing = fit.preprocessing
    feature_model = preprocessing.feature_model
    if feature_model.predictable is None:
        return

    shift_by_feature = np.abs(fit.coef) * feature_model.std * feature_model.predictable
    shifts = is_missing @ shift_by_feature.T

    typical_variance = np.diag(fit.estimates.noise) + fit.estimates.fit_variance
    typical_variance = preprocessing.all_tasks(typical_variance, fill=1.0)
    std = np.sqrt(typical_variance * preprocessing.y_scale**2 + from_missing)
    is_count = preprocessing.likelihoods.is_count
    max_shifts = np.where(is_count, _MAX_LOG_COUNT_SHIFT, _MAX_SHIFT_IN_STD * std)
    rows, tasks = np.nonzero(shifts > max_shifts)
    if not len(rows):
        return

    encoding = preprocessing.encoding
    worst_features = np.where(is_missing[rows], shift_by_feature[tasks], 0).argmax(1)
    names = (encoding.columns[column] for column in encoding.column_of_feature[worst_features])
    raise ValueError(
        f"{each_of('column', dict.fromkeys(names))} of X has missing values, which the fit would "
        "impute from the other features. This model was saved without its imputer, as that can "
        "give training rows away, and the column's mean would change the predictions too much. "
        "Fill the values in, or save the model with --row-level or row_level=True."
    )


def _fill_missing(fit: Fit, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fill in missing values, and give the variance that they add to the linear predictor, n×P.

    A missing value is NaN. The indicators of a category's new level are infinite, and are never
    imputed.
    """
    preprocessing = fit.preprocessing
    is_finite = np.isfinite(features)
    if is_finite.all():
        return features, np.zeros((len(features), len(preprocessing.y_mean)))

    feature_model = preprocessing.feature_model
    is_missing = np.isnan(features)
    gets_mean = ~is_finite
    if feature_model.imputer is not None:
        gets_mean &= ~is_missing

    # ``fill`` takes the weights as known. Where a feature gets its mean, add Var(x)·Var(w).
    filled, variance = feature_model.fill(features, preprocessing.encoding, fit.coef)
    feature_variances = np.where(gets_mean, feature_model.std**2, 0.0)
    variance = (variance + feature_variances @ method_std(fit).T ** 2).clip(0)
    _check_means_can_replace_imputer(fit, is_missing, variance)
    return filled, variance


def filled_rows(fit: Fit, inputs: Matrix) -> NewRows:
    """Prepare rows for prediction. ``inputs`` come from ``Preprocessing.encode_new_features``."""
    encoding = fit.preprocessing.encoding
    expanded, offsets = encoding.expanded(inputs)
    features, from_missing = _fill_missing(fit, dense_floats(expanded))
    from_unseen, from_known_levels = variances_beyond_weights(fit, inputs)
    exposure = encoding.exposure
    log_exposure = np.zeros(inputs.shape[0]) if exposure is None else exposure.offsets(inputs)
    has_row_trials = encoding.likelihoods.has_row_trials
    return NewRows(
        noise_factors=np.exp(-np.outer(log_exposure, has_row_trials))
        if has_row_trials.any()
        else 1.0,
        features=features,
        offsets=0.0 if offsets is None else offsets,
        log_exposure=log_exposure[:, None],
        from_missing=from_missing,
        from_unseen=from_unseen,
        from_known_levels=from_known_levels,
    )


def linear_predictor(fit: Fit, rows: NewRows, fitted_values: np.ndarray) -> np.ndarray:
    """Turn the fitted tasks' internal Wx, (..., n, fitted), into all tasks' linear predictors.

    The result is (..., n, P), in the user's units, and includes the offsets.
    """
    preprocessing = fit.preprocessing
    scaled = preprocessing.y_scale * preprocessing.all_tasks(fitted_values)
    return preprocessing.y_mean + scaled + rows.offsets


def mean_predictor(fit: Fit, rows: NewRows, weights: np.ndarray | None = None) -> np.ndarray:
    """Give the linear predictor, n×P, at these internal weights or else at their posterior mean."""
    if weights is None:
        weights = fit.weights.mean
    fitted_values = fit.preprocessing.internal_features(rows.features) @ weights.T
    return linear_predictor(fit, rows, fitted_values)
