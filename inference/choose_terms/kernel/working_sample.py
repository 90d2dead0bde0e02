"""This module gives the sampled rows from which the kernels are learnt, whatever the likelihood."""

from typing import NamedTuple

import numpy as np

from ...data.problem import Problem
from ...data.regression import shrink_correlation
from ...data.rows import Chunk, expanded_chunk
from ...posterior.fit import Fit
from ...posterior.summaries import second_moments
from ...selection.working_data import fitted_likelihoods, fitted_values, observation_scores

# Whitening takes no direction of the tasks' residuals to have less than this variance.
_MIN_RESIDUAL_EIGENVALUE = 0.1
# A label's or a count's noise is at least this proportion of what it is under the linear fit.
_MIN_NOISE_RATIO = 0.75
# A linear effect is clear beyond this z-score.
_CLEAR_Z_SCORE = 5.0
# This keeps a variance of zero from being divided by.
TINY = 1e-12


class WorkingSample(NamedTuple):
    """These rows have a Gaussian working response, whose residuals are about standard normal."""

    inputs: np.ndarray  # n×inputs
    sample_weights: np.ndarray  # (n,)
    response: np.ndarray  # n×P, without what random effects, dependence and offsets explain
    residuals: np.ndarray  # of the linear fit, n×P
    # The standardised features, each times the root mean square of its weights in the linear fit.
    linear_columns: np.ndarray
    is_clear: np.ndarray  # whether each of those features clearly has a linear effect
    min_noise: np.ndarray  # the least variance that each task's noise can have, (P,)
    # The unit vector along which the tasks' residuals varied most before they were whitened, (P,).
    shared_direction: np.ndarray

    def take(self, rows: np.ndarray) -> "WorkingSample":
        """Take some of the rows."""
        by_row = ("inputs", "sample_weights", "response", "residuals", "linear_columns")
        return self._replace(**{name: getattr(self, name)[rows] for name in by_row})

    def shared_part(self) -> "WorkingSample":
        """Replace the tasks by a single one, which is their ``shared_direction``."""
        direction = self.shared_direction[:, None]
        return self._replace(
            response=self.response @ direction,
            residuals=self.residuals @ direction,
            min_noise=self.min_noise @ direction**2,
            shared_direction=np.ones(1),
        )


def _whitening(residuals: np.ndarray, sample_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the map, P×P, that makes the tasks' residuals uncorrelated while it changes them least.

    Tasks that share their noise would otherwise count its accidents once for each task. Also give
    the leading eigenvector of the residuals' correlations.
    """
    products = residuals.T * sample_weights @ residuals / sample_weights.sum()
    products += TINY * np.eye(len(products))
    std = np.sqrt(products.diagonal())
    correlations = shrink_correlation(products / np.outer(std, std), len(residuals))
    values, vectors = np.linalg.eigh(correlations)
    whitening = vectors / np.sqrt(values.clip(_MIN_RESIDUAL_EIGENVALUE)) @ vectors.T / std[:, None]
    return whitening / np.sqrt((products @ whitening * whitening).sum(0)), vectors[:, -1]


def working_sample(problem: Problem, fit: Fit, sample: Chunk) -> WorkingSample:
    """Give the working response f + g/h of a linear fit, at some rows that have no terms yet.

    Here f is the features' fit, g is an observation's score, and h is its task's mean information.
    """
    preprocessing = fit.preprocessing
    encoding = preprocessing.encoding
    weights = sample.sample_weights
    likelihoods = fitted_likelihoods(problem, fit)
    rows = expanded_chunk(encoding, sample)
    features = np.where(np.isfinite(rows.features), rows.features, preprocessing.x_mean)
    with np.errstate(invalid="ignore"):  # the NaN of a missing target is masked
        score, information = observation_scores(
            preprocessing.internal_targets(rows.targets),
            fitted_values(fit, rows._replace(features=features)),
            fit.estimates,
            likelihoods,
        )
    mean_information = np.average(information.clip(0), 0, weights) + TINY
    residuals = score / mean_information
    residuals -= np.average(residuals, 0, weights)

    reported = slice(encoding.n_reported_features)
    standardized = ((features - preprocessing.x_mean) * preprocessing.x_factor)[:, reported]
    response = standardized @ fit.standardized[:, reported].T + residuals
    whitening, shared_direction = _whitening(residuals, weights)
    weight_sizes = np.sqrt(second_moments(fit)[reported] * (whitening**2).sum(0).mean())
    # A label or a count has about the noise 1/h, even if nearby rows happen to agree exactly.
    known_proportion = 1 / (mean_information * np.average(residuals**2, 0, weights) + TINY)
    min_noise = np.where(
        likelihoods.has_noise, 0.0, _MIN_NOISE_RATIO * known_proportion.clip(max=1)
    )
    return WorkingSample(
        inputs=np.asarray(sample.features),
        sample_weights=weights,
        response=response @ whitening,
        residuals=residuals @ whitening,
        linear_columns=standardized * weight_sizes,
        is_clear=(np.abs(fit.standardized) > _CLEAR_Z_SCORE * fit.estimates.std).any(0)[reported],
        min_noise=min_noise,
        shared_direction=shared_direction,
    )
