"""This module updates the factors q(γ_i, W_i) of one batch of groups.

Given all other factors, the best q(γ_i, W_i) is the group's *conditional posterior*: its prior
times its likelihood message. That is a mixture of normals, with one for each variance on the grid,
and of any task-specific components.
"""

from typing import NamedTuple

import numpy as np

from ...conditionals.bayes_factors import log_bayes_factors_on_grid
from ...numerics.backend import column_slices, map_arrays
from ...posterior.groups import LikelihoodMessages
from ...posterior.summaries import descending_order
from ...posterior.task_specific_factors import BatchComponents
from .task_specific import Candidates, SpecificPosterior

# In ranking the groups, each c is raised by this fraction of the largest, so that a direction
# without information does not look like a clear effect.
_RELATIVE_PRECISION_FLOOR = 1e-9
# This keeps that ranking from dividing by zero if there is no information at all.
_TINY = 1e-300

# Groups can be updated at once if their leverages sum to less than this.
_MAX_TOTAL_LEVERAGE = 1.0
# Single features can also be updated at once if none is coupled to the others by this much.
_MAX_COUPLING = 0.6
# The next attempt takes this many times as many groups as are expected to fit under those limits.
_ATTEMPT_MARGIN = 1.2
# It takes this many more, as a pass of the loop costs more than a few groups do.
_MIN_ATTEMPTED = 3
# In that estimate, at least this proportion of a limit counts as used, to bound growth.
_MIN_PROPORTION_USED = 0.1


class GroupBatch(NamedTuple):
    """This holds the rotated features of the G groups of one size."""

    features: np.ndarray  # X̃_iᵀ, (G, size, r)
    groups: slice  # their places among all groups, in solver order
    columns: slice  # those of their features among all features

    @property
    def n_groups(self) -> int:
        return len(self.features)

    @property
    def group_size(self) -> int:
        return self.features.shape[1]

    def by_group(self, weights: np.ndarray) -> np.ndarray:
        """Take this batch's columns of a P×D array, and arrange them as (G, P, size)."""
        by_task = weights[:, self.columns].reshape(len(weights), self.n_groups, self.group_size)
        return by_task.swapaxes(0, 1)

    def information(self, precisions: np.ndarray) -> np.ndarray:
        """Give each group's information for each task, X̃_iᵀ diag(λ_k) X̃_i, (G, P, size, size)."""
        x = self.features
        if self.group_size == 1:
            return (x[:, 0] ** 2 @ precisions.T)[..., None, None]
        return np.stack([x * task_precisions @ x.mT for task_precisions in precisions], axis=1)

    def fit_variances(self, covariances: np.ndarray) -> np.ndarray:
        """Give the variance of each fitted value of these groups, Σ_i x̃_inᵀ Cov(W_ik) x̃_in, P×r.

        ``covariances`` is (G, P, size, size).
        """
        x = self.features
        if self.group_size == 1:
            return covariances[..., 0, 0].T @ x[:, 0] ** 2
        by_task = covariances.swapaxes(0, 1)
        return np.array([(covariance @ x * x).sum((0, 1)) for covariance in by_task])


class ConditionalPosterior(NamedTuple):
    """This is q(γ_i, W_i) ∝ p(γ_i) p(W_i | γ_i) × the likelihood message, for each of G groups.

    A task-specific effect counts under the variance zero, and is part of the last three fields.
    """

    log_bayes_factors: np.ndarray  # ln L_gi, of zero and of each variance v_g, (1 + points, G)
    probabilities: np.ndarray  # of those variances, ∝ π_gi L_gi for the prior masses π
    mean: np.ndarray  # ⟨z⟩, (G, P, size)
    leverage: np.ndarray  # an upper bound on the largest eigenvalue of diag(c)·Cov(z), (G,)
    divergence: np.ndarray  # KL(q ‖ p), (G,)

    def take(self, groups: slice | np.ndarray) -> "ConditionalPosterior":
        """Give the posteriors of some of the groups."""
        return ConditionalPosterior(
            log_bayes_factors=self.log_bayes_factors[:, groups],
            probabilities=self.probabilities[:, groups],
            mean=self.mean[groups],
            leverage=self.leverage[groups],
            divergence=self.divergence[groups],
        )

    @classmethod
    def concatenate(cls, parts: list["ConditionalPosterior"]) -> "ConditionalPosterior":
        """Join the posteriors of several sets of groups."""
        return cls(
            log_bayes_factors=np.hstack([part.log_bayes_factors for part in parts]),
            probabilities=np.hstack([part.probabilities for part in parts]),
            mean=np.concatenate([part.mean for part in parts]),
            leverage=np.concatenate([part.leverage for part in parts]),
            divergence=np.concatenate([part.divergence for part in parts]),
        )


def conditional_posterior(
    messages: LikelihoodMessages, log_masses: np.ndarray, grid: np.ndarray
) -> ConditionalPosterior:
    """Multiply each group's prior, which has the log masses ln π, by its likelihood message.

    With sums over the group's coordinates, and with ⟨z⟩ = h⟨s⟩ and ⟨z²⟩ = ⟨s⟩ + h²⟨s²⟩,

        ln L_g = Σ (h²s − ln(1 + v_g c))/2
        KL(q ‖ p) = Σ (h⟨z⟩ − c⟨z²⟩/2) − ln Σ_g π_g L_g
    """
    n_groups = len(messages.linear)
    h = messages.linear.reshape(n_groups, -1)
    c = messages.precision.reshape(n_groups, -1)
    v = np.append(0, grid)
    log_bayes_factors, shrinkage = log_bayes_factors_on_grid(h, c, v)

    log_joint = log_masses + log_bayes_factors
    largest = log_joint.max(0)
    relative_joint = np.exp(log_joint - largest)
    relative_total = relative_joint.sum(0)
    probabilities = relative_joint / relative_total

    # At each point of the grid, s is v times the shrinkage.
    weighted_v = (probabilities.T * v)[:, None]
    mean_s = (weighted_v @ shrinkage)[:, 0]
    mean_s_squared = (weighted_v * v @ shrinkage**2)[:, 0]

    # Cov(z) is diag⟨s⟩, plus the covariance of the conditional means hs over the grid.
    leverage_within = (c * mean_s).max(1)
    leverage_between = (c * h**2 * (mean_s_squared - mean_s**2)).sum(1)
    mean_log_message = (h**2 * mean_s - c * (mean_s + h**2 * mean_s_squared) / 2).sum(1)
    return ConditionalPosterior(
        log_bayes_factors=log_bayes_factors,
        probabilities=probabilities,
        mean=(h * mean_s).reshape(messages.linear.shape),
        leverage=leverage_within + leverage_between,
        divergence=mean_log_message - largest - np.log(relative_total),
    )


def _log_marginals(log_bayes_factors: np.ndarray, log_masses: np.ndarray) -> np.ndarray:
    """Give ln Σ_g π_g L_g, each group's log Bayes factor under the shared prior, (G,)."""
    log_joint = log_masses + log_bayes_factors
    largest = log_joint.max(0)
    return largest + np.log(np.exp(log_joint - largest).sum(0))


def shared_log_marginals(
    messages: LikelihoodMessages, log_masses: np.ndarray, grid: np.ndarray
) -> np.ndarray:
    """Give each group's log Bayes factor under the shared prior, (G,), from its message alone."""
    n_groups = len(messages.linear)
    h = messages.linear.reshape(n_groups, -1)
    c = messages.precision.reshape(n_groups, -1)
    parts = [
        log_bayes_factors_on_grid(h[groups], c[groups], np.append(0, grid))[0]
        for groups in cache_sized_slices(messages, grid)
    ]
    return _log_marginals(np.hstack(parts), log_masses)


def with_task_specific(
    shared: ConditionalPosterior,
    messages: LikelihoodMessages,
    log_masses: np.ndarray,
    candidates: Candidates,
) -> tuple[ConditionalPosterior, BatchComponents]:
    """Mix the posteriors under the shared prior with the task-specific components.

    Let the shared prior have the Bayes factor S, and the components the prior odds o and the Bayes
    factors B. Their probabilities are proportional to S and to oB, and

        KL(q ‖ p) = ⟨ln message⟩ − ln(S + Σ oB) + ln(1 + Σ o)

    The last sum includes the components that are not in q.
    """
    n_groups = len(messages.linear)
    fitted = candidates.fit(messages)
    components = fitted.components
    log_shared = _log_marginals(shared.log_bayes_factors, log_masses)
    log_totals = log_shared.copy()
    np.logaddexp.at(log_totals, components.groups, fitted.log_odds)
    is_shared = np.exp(log_shared - log_totals)
    probabilities = np.exp(fitted.log_odds - log_totals[components.groups])

    def expected(of_shared: np.ndarray, of_components: np.ndarray) -> np.ndarray:
        from_components = components.totals((probabilities * of_components.T).T, n_groups)
        return (is_shared * of_shared.T).T + from_components

    def squared_norms(z: np.ndarray, groups: slice | np.ndarray) -> np.ndarray:
        return (messages.precision[groups] * z**2).sum((1, 2))

    # The leverage is that within the components, plus that between their means.
    mean = expected(shared.mean, fitted.mean)
    leverage = expected(
        shared.leverage + squared_norms(shared.mean - mean, slice(None)),
        fitted.leverage + squared_norms(fitted.mean - mean[components.groups], components.groups),
    )
    mean_log_message = expected(shared.divergence + log_shared, fitted.mean_log_message)
    variance_probabilities = is_shared * shared.probabilities
    variance_probabilities[0] += 1 - is_shared
    posterior = shared._replace(
        probabilities=variance_probabilities,
        mean=mean,
        leverage=leverage,
        divergence=mean_log_message - log_totals + np.log1p(candidates.prior_odds.sum((0, 1))),
    )
    return posterior, components._replace(probabilities=probabilities)


def _coordinate_scores(features: np.ndarray, basis: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Turn the scores of the rows, P×r, into those of the coordinates, basisᵀX̃_iᵀ·scores.

    The result is (G, P, size).
    """
    n_groups, size, n_directions = features.shape
    by_feature = features.reshape(n_groups * size, n_directions) @ scores.T
    by_group = by_feature.reshape(n_groups, size, -1).mT
    return (by_group[..., None, :] @ basis)[..., 0, :]


def likelihood_messages(
    batch: GroupBatch,
    *,
    roots: np.ndarray,
    task_variances: np.ndarray,
    precisions: np.ndarray,
    weights: np.ndarray,
    residuals: np.ndarray,
) -> LikelihoodMessages:
    """Give each group's likelihood message, while all other groups keep their present means.

    Let L be the root of Ω_i, J_ik the group's information, and m_ik its present mean. Then c and Q
    are the eigenvalues and the eigenvectors of e_k LᵀJ_ikL, and

        basis = √e_k·LQ        h = basisᵀ(X̃_iᵀ(λ_k∘R_k) + J_ik m_ik)

    ``roots`` holds L, ``task_variances`` is e, and ``weights`` holds the rotated means, P×D.
    """
    information = batch.information(precisions)
    basis = roots[:, None] * task_variances[:, None, None] ** 0.5
    whitened_information = basis.mT @ information @ basis
    if batch.group_size == 1:
        c = whitened_information[..., 0]
    else:
        c, eigenvectors = np.linalg.eigh(whitened_information)
        basis = basis @ eigenvectors
    from_present_mean = (batch.by_group(weights)[..., None, :] @ information @ basis)[..., 0, :]
    from_residuals = _coordinate_scores(batch.features, basis, precisions * residuals)
    return LikelihoodMessages(basis, c.clip(0), from_present_mean + from_residuals)


def cache_sized_slices(messages: LikelihoodMessages, grid: np.ndarray) -> list[slice]:
    """Cut the groups into slices so short that an array by point and coordinate stays in cache."""
    values_per_group = len(grid) * messages.linear[0].size
    return column_slices(messages.linear.T, values_per_group, fewest=1)


def _clearest_first(messages: LikelihoodMessages) -> np.ndarray:
    """Order the groups by their sums of squared z-scores, Σ h²/c, from the largest down."""
    h = messages.linear
    c = messages.precision
    squared_z_scores = h**2 / (c + _RELATIVE_PRECISION_FLOOR * c.max() + _TINY)
    return descending_order(squared_z_scores.sum((1, 2)))  # Rounding must not order duplicates.


class BatchUpdate(NamedTuple):
    """This is the result of updating every group of a batch once."""

    messages: LikelihoodMessages  # each as it was when its group was updated
    posterior: ConditionalPosterior
    specific: SpecificPosterior | None  # None if the model has no task-specific effects
    fit_change: np.ndarray  # of the rotated fitted values, P×r


def _joined_components(parts: list[BatchComponents]) -> BatchComponents:
    """Join the components of several sets of groups, and sort them by group."""
    joined = map_arrays(lambda *arrays: np.concatenate(arrays), *parts)
    return joined.take(np.argsort(joined.groups, kind="stable"))


def _proportions_of_limit(
    features: np.ndarray, row_precisions: np.ndarray, leverages: np.ndarray
) -> np.ndarray:
    """Say how near the first n groups come to undoing each other's gain, for each n, (G,).

    They cannot while their leverages l sum to under 1, whatever their correlations r are. By
    Gershgorin's theorem, nor can single features while each coupling Σ_j √(l_i l_j)|r_ij| is small.
    """
    totals = np.cumsum(leverages) / _MAX_TOTAL_LEVERAGE
    if features.shape[1] > 1 or totals[-1] < 1:
        return totals
    weighted = features[:, 0] * row_precisions**0.5
    products = weighted @ weighted.T
    scales = np.sqrt(leverages.clip(0) / (products.diagonal() + _TINY))
    couplings = np.abs(products) * np.outer(scales, scales)
    np.fill_diagonal(couplings, 0)
    largest_couplings = np.triu(couplings.cumsum(1)).max(0)
    return np.minimum(totals, largest_couplings / _MAX_COUPLING)


def update_groups(
    batch: GroupBatch,
    first_messages: LikelihoodMessages,
    *,
    precisions: np.ndarray,
    weights: np.ndarray,
    old_leverages: np.ndarray,
    log_masses: np.ndarray,
    grid: np.ndarray,
    candidates: Candidates | None,
) -> BatchUpdate:
    """Give each group in turn its conditional posterior, which maximises the ELBO.

    The clearest group goes first, so that it takes the effect from its neighbours. Groups that
    cannot undo each other's gain, by their leverages both before and after the update, are updated
    at once. Each pass of the loop attempts several groups, and accepts as many as that rule allows.

    ``first_messages`` are the likelihood messages before any group has moved, and ``weights`` holds
    the rotated means at that time, P×D. ``candidates`` are the task-specific components, if any.
    """
    order = _clearest_first(first_messages)
    old_weights = batch.by_group(weights)
    log_masses = np.broadcast_to(log_masses, (1 + len(grid), batch.n_groups))
    max_attempted = cache_sized_slices(first_messages, grid)[0].stop

    row_precisions = precisions.mean(0)
    final_h = first_messages.linear.copy()
    fit_change = np.zeros_like(precisions)
    posteriors = []
    all_components = []
    n_done = 0
    n_attempted = min(_MIN_ATTEMPTED, max_attempted)
    while n_done < batch.n_groups:
        # The groups that have moved already have changed the residuals, and so the messages.
        groups = order[n_done : n_done + n_attempted]
        features = batch.features[groups]
        messages = first_messages.take(groups)
        explained = _coordinate_scores(features, messages.basis, precisions * fit_change)
        messages = messages._replace(linear=messages.linear - explained)
        posterior = conditional_posterior(messages, log_masses[:, groups], grid)
        if candidates is not None:
            posterior, components = with_task_specific(
                posterior, messages, log_masses[:, groups], candidates.take(groups)
            )

        leverages = np.maximum(posterior.leverage, old_leverages[groups])
        proportions = _proportions_of_limit(features, row_precisions, leverages)
        n_accepted = max(int(np.searchsorted(proportions, 1)), 1)
        accepted = slice(n_accepted)
        groups = groups[accepted]
        messages = messages.take(accepted)
        posterior = posterior.take(accepted)
        if candidates is not None:
            components = components.take(components.groups < n_accepted)
            all_components.append(components._replace(groups=groups[components.groups]))

        weight_change = messages.weights(posterior.mean) - old_weights[groups]
        fit_change += np.tensordot(weight_change, features[accepted], ([0, 2], [0, 1]))
        final_h[groups] = messages.linear
        posteriors.append(posterior)

        n_done += n_accepted
        used = np.fmax(proportions[n_accepted - 1], _MIN_PROPORTION_USED)  # which ignores NaN
        n_attempted = int(min(_MIN_ATTEMPTED + _ATTEMPT_MARGIN * n_accepted / used, max_attempted))

    specific = None
    if candidates is not None:
        components = _joined_components(all_components)
        specific = SpecificPosterior(components, candidates.coordinates.eigenvectors)
    return BatchUpdate(
        messages=first_messages._replace(linear=final_h),
        posterior=ConditionalPosterior.concatenate(posteriors).take(np.argsort(order)),
        specific=specific,
        fit_change=fit_change,
    )
