"""This module finds what a row's known targets say about its unknown ones, under any likelihood.

Each task has a *latent normal* in each row, and these are correlated between tasks. A target
depends on its latent normal alone. Each known target is replaced by a *working response*, which is
a normal observation of the latent normal with about the same effect on the posterior. The working
responses are found by expectation propagation.
"""

import numpy as np

from ...models._arrays import diagonal
from ...models._likelihoods.tasks import TaskLikelihoods

# The iteration stops once no leave-one-out mean has moved by this many prior standard deviations.
_TOLERANCE = 1e-3

# It runs at least this long before that test, as the first damped steps can be small.
_MIN_ITERATIONS = 6

# It stops after this many iterations in any case.
_MAX_ITERATIONS = 30

# A working response that is not Gaussian takes this fraction of each step, so as not to oscillate.
_DAMPING = 0.7

# The next three are multiples of the prior variance, and keep every variance positive and finite.
# A working response that says nothing has this variance.
_MAX_RESPONSE_VARIANCE = 1e6
# A working response that is exact has this variance.
_MIN_RESPONSE_VARIANCE = 1e-12
# A latent normal that the row's other targets determine has this variance.
_MIN_LEFT_OUT_VARIANCE = 1e-9


def condition_on_known_targets(
    likelihoods: TaskLikelihoods,
    targets: np.ndarray,
    mean: np.ndarray,
    covariance: np.ndarray,
    unique_noise: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Give the means and variances of each row's latent normals, n×P, given its known targets.

    ``targets`` has NaN where a target is unknown. The latent normals have the prior ``mean``, n×P,
    and ``covariance``, (n, P, P). Each target has the variance ``unique_noise`` around its latent
    normal. If all the known targets are Gaussian, the first iteration is exact.
    """
    is_known = ~np.isnan(targets)
    are_both_known = is_known[:, None] & is_known[..., None]
    is_exact = not (is_known & ~likelihoods.is_conjugate).any()
    step = np.where(likelihoods.is_conjugate, 1, _DAMPING)
    identity = np.eye(targets.shape[1])
    prior_variance = diagonal(covariance)

    # The distribution of each latent normal, given the row's other targets but not its own target.
    left_out_mean = mean
    left_out_variance = prior_variance
    # The natural parameters of the working responses, which are measured from the prior mean.
    precisions = np.zeros(mean.shape)
    weighted_responses = np.zeros(mean.shape)

    for iteration in range(1, _MAX_ITERATIONS + 1):
        # Match each working response to the score and information of its target.
        score, information = likelihoods.score_and_information(
            targets, left_out_mean, left_out_variance, unique_noise
        )
        information = information.clip(1 / (_MAX_RESPONSE_VARIANCE * prior_variance))
        new_variances = 1 / information - left_out_variance
        new_precisions = 1 / new_variances.clip(_MIN_RESPONSE_VARIANCE * prior_variance)
        new_responses = left_out_mean + score / information - mean
        precisions += step * (new_precisions - precisions)
        weighted_responses += step * (new_precisions * new_responses - weighted_responses)

        # Invert the responses' covariance. Rows of the identity stand in for the unknown targets.
        responses = np.where(is_known, weighted_responses / precisions, 0.0)
        response_covariance = covariance + identity / precisions[..., None]
        inverse = np.linalg.inv(np.where(are_both_known, response_covariance, identity))
        coefficients = np.einsum("npq,nq->np", inverse, responses)

        # Leave each working response out in turn.
        previous_mean = left_out_mean
        inverse_diagonal = diagonal(inverse)
        left_out_mean = mean + responses - coefficients / inverse_diagonal
        left_out_variance = 1 / inverse_diagonal - 1 / precisions
        left_out_variance = left_out_variance.clip(_MIN_LEFT_OUT_VARIANCE * prior_variance)
        left_out_variance = np.where(is_known, left_out_variance, prior_variance)

        if is_exact:
            break
        change = np.abs((left_out_mean - previous_mean) / prior_variance**0.5).max()
        if iteration >= _MIN_ITERATIONS and change < _TOLERANCE:
            break

    covariance_with_known = np.where(is_known[..., None], covariance, 0.0)
    posterior_mean = mean + np.einsum("nk,nkp->np", coefficients, covariance_with_known)
    explained_variance = ((inverse @ covariance_with_known) * covariance_with_known).sum(1)
    return posterior_mean, prior_variance - explained_variance
