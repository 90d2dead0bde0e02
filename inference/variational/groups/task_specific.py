"""This module fits the task-specific components of the factors q(γ_i, W_i) of one batch.

``conditionals/task_specific.py`` defines these effects and their components. Most components are
far too unlikely to matter, and are left out of q. The ELBO is a lower bound all the same.

A likelihood message is given in the coordinates z of the rotated tasks. A task-specific effect has
*task coordinates* instead: its weights in each original task, along the eigenvectors of that task's
information.
"""

from typing import NamedTuple

import numpy as np

from ...conditionals.task_specific import (
    TaskMessages,
    fit_likely_components,
    log_bayes_factors_without_links,
)
from ...conditionals.task_specific_prior import TaskSpecificPrior
from ...posterior.groups import LikelihoodMessages
from ...posterior.task_specific_factors import BatchComponents

# This keeps the information of a constant feature from being divided by.
_TINY = 1e-300


def transform_tasks(matrix: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Multiply the tasks' axis of ``values``, (..., P, size), by a P×P matrix."""
    if values.shape[-1] == 1:
        return (values[..., 0] @ matrix.T)[..., None]
    return matrix @ values


def transform_task_blocks(matrix: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Multiply the tasks' axis of ``blocks``, (G, P, size, size), by a P×P matrix."""
    return transform_tasks(matrix, blocks.reshape(*blocks.shape[:2], -1)).reshape(blocks.shape)


def _times(matrices: np.ndarray, groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Multiply values, (n, P, size), by the matrices of their groups, (G, P, size, size)."""
    if values.shape[-1] == 1:
        return matrices[groups, ..., 0] * values
    # A large group is updated by itself, and its matrices need not be copied for each component.
    return np.matvec(matrices if len(matrices) == 1 else matrices[groups], values)


def _by_column(values: np.ndarray) -> np.ndarray:
    """Lay (n, P, size) out as (P, columns)."""
    n_components, n_tasks, size = values.shape
    return values.swapaxes(0, 1).reshape(n_tasks, n_components * size)


def _by_component(values: np.ndarray, size: int) -> np.ndarray:
    """Lay (P, columns) out as (n, P, size)."""
    return values.reshape(len(values), -1, size).swapaxes(0, 1)


class OwnInformation(NamedTuple):
    """This says how to give G groups their own information: see ``weight_information``."""

    factors: np.ndarray  # κ, averaged over each group's features, (G, P, 1)
    mean: np.ndarray  # of the original tasks, at which the score is kept, (G, P, size)
    unrotate: np.ndarray  # from the rotated tasks to the original ones, P×P

    def take(self, groups: slice | np.ndarray) -> "OwnInformation":
        """Keep only these groups."""
        return self._replace(factors=self.factors[groups], mean=self.mean[groups])


class TaskCoordinates(NamedTuple):
    """This holds the maps between the task coordinates of G groups and their coordinates z."""

    rotation: np.ndarray  # of the tasks, P×P
    inverse_basis: np.ndarray  # from a rotated task's weights to z, (G, P, size, size)
    eigenvectors: np.ndarray  # from a task's coordinates to its weights, (G, P, size, size)
    information: np.ndarray  # of each task coordinate, (G, P, size)
    own_information: OwnInformation | None = None  # only if some tasks are not Gaussian

    @classmethod
    def of(cls, messages: LikelihoodMessages, rotation: np.ndarray) -> "TaskCoordinates":
        """Decompose each original task's information, Σ_k F_kp² J_k, for the rotation F."""
        if messages.basis.shape[-1] == 1:
            inverse_basis = 1 / messages.basis
            rotated_information = messages.precision * inverse_basis[..., 0] ** 2
            information = transform_tasks(rotation.T**2, rotated_information)
            return cls(rotation, inverse_basis, np.ones_like(inverse_basis), information)

        inverse_basis = np.linalg.inv(messages.basis)
        rotated_information = inverse_basis.mT * messages.precision[..., None, :] @ inverse_basis
        information = transform_task_blocks(rotation.T**2, rotated_information)
        eigenvalues, eigenvectors = np.linalg.eigh(information)
        return cls(rotation, inverse_basis, eigenvectors, eigenvalues.clip(0))

    def take(self, groups: slice | np.ndarray) -> "TaskCoordinates":
        """Give the maps of only these groups."""
        own = self.own_information
        return self._replace(
            inverse_basis=self.inverse_basis[groups],
            eigenvectors=self.eigenvectors[groups],
            information=self.information[groups],
            own_information=None if own is None else own.take(groups),
        )

    def to_z(self, weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Turn weights of the original tasks, (n, P, size), into the z of their groups."""
        return _times(self.inverse_basis, groups, transform_tasks(self.rotation, weights))

    def _from_z_scores(self, scores: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Turn derivatives in z, (n, P, size), into derivatives in the task coordinates."""
        by_weight = transform_tasks(self.rotation.T, _times(self.inverse_basis.mT, groups, scores))
        return _times(self.eigenvectors.mT, groups, by_weight)

    def task_messages(self, messages: LikelihoodMessages) -> TaskMessages:
        """Give the messages by which the groups' task-specific effects are judged."""
        restated = self._restated(messages)
        own = self.own_information
        if own is None:
            return restated
        z_at_mode = messages.linear / (messages.precision + _TINY)
        mode = transform_tasks(own.unrotate, messages.weights(z_at_mode))
        all_groups = np.arange(len(mode))
        return restated.with_information_times(
            factors=_by_column(np.broadcast_to(own.factors, mode.shape)),
            mean=_by_column(_times(self.eigenvectors.mT, all_groups, own.mean)),
            mode=_by_column(_times(self.eigenvectors.mT, all_groups, mode)),
        )

    def _restated(self, messages: LikelihoodMessages) -> TaskMessages:
        """Restate the groups' likelihood messages in the task coordinates."""
        n_groups, _, size = messages.linear.shape
        sizes = np.full(n_groups, size)
        if size == 1:
            scales = self.inverse_basis[..., 0, 0].T
            score = messages.linear[..., 0].T * scales
            information = messages.precision[..., 0].T * scales**2
            return TaskMessages.from_rotated(score, information, self.rotation, sizes)

        def times_information(coordinates: np.ndarray, groups: np.ndarray) -> np.ndarray:
            weights = _times(self.eigenvectors, groups, _by_component(coordinates, size))
            scores = messages.precision[groups] * self.to_z(weights, groups)
            return _by_column(self._from_z_scores(scores, groups))

        score = _by_column(self._from_z_scores(messages.linear, np.arange(n_groups)))
        return TaskMessages(score, _by_column(self.information), sizes, times_information)


class FittedComponents(NamedTuple):
    """These are n components, with what the update of their groups needs to know of each."""

    components: BatchComponents  # whose probabilities are not yet known
    log_odds: np.ndarray  # the prior odds times the Bayes factor, (n,)
    mean: np.ndarray  # ⟨z⟩, (n, P, size)
    mean_log_message: np.ndarray  # (n,)
    leverage: np.ndarray  # the largest of any task coordinate, (n,)


class Candidates(NamedTuple):
    """This says which components of G groups are in q during one sweep, and what their prior is."""

    prior: TaskSpecificPrior
    coordinates: TaskCoordinates
    prior_odds: np.ndarray  # against the shared prior, (rates, points, G)
    rough_log_odds: np.ndarray  # at the start of the sweep, which decide what is in q; likewise

    @classmethod
    def choose(
        cls,
        prior: TaskSpecificPrior,
        prior_odds: np.ndarray,
        messages: LikelihoodMessages,
        coordinates: TaskCoordinates,
        log_shared_factors: np.ndarray,
    ) -> "Candidates":
        """Choose the components that could matter, beside these log Bayes factors, (G,)."""
        log_factors = log_bayes_factors_without_links(
            coordinates.task_messages(messages), prior.rates, prior.variances
        )
        with np.errstate(divide="ignore"):  # A random effect has the odds zero.
            log_odds = np.log(prior_odds) + log_factors - log_shared_factors
        prior_odds = np.broadcast_to(prior_odds, log_odds.shape)
        return cls(prior, coordinates, prior_odds, log_odds)

    def take(self, groups: slice | np.ndarray) -> "Candidates":
        """Give the candidates of only these groups."""
        return self._replace(
            coordinates=self.coordinates.take(groups),
            prior_odds=self.prior_odds[..., groups],
            rough_log_odds=self.rough_log_odds[..., groups],
        )

    def fit(self, messages: LikelihoodMessages) -> FittedComponents:
        """Give the posterior of each component, under these messages of the same groups.

        Let a component's product over the tasks have the mean m, and let each task coordinate have
        the information c and the variance V under it. For the message exp(hᵀw − wᵀAw/2), the
        expected logarithm is (hᵀm − mᵀAm/2 − Σ cV/2)/P(some task takes part).
        """
        coordinates = self.coordinates
        size = messages.linear.shape[-1]
        task_messages = coordinates.task_messages(messages)
        fitted = fit_likely_components(
            task_messages, self.prior.rates, self.prior.variances, self.rough_log_odds
        )
        groups = fitted.groups
        mean = _by_component(fitted.mean, size)
        components = BatchComponents(
            groups=groups,
            rate_indices=fitted.rate_indices,
            variance_indices=fitted.variance_indices,
            log_bayes_factors=fitted.log_bayes_factors,
            probabilities=np.zeros(len(groups)),
            takes_part=fitted.takes_part.T,
            nonempty=fitted.nonempty,
            mean=_times(coordinates.eigenvectors, groups, mean),
            variance=_by_component(fitted.variance, size),
        )

        takes_part = components.takes_part[..., None]
        variances = takes_part * (components.variance + (1 - takes_part) * mean**2)
        columns = fitted.columns.indices
        m = _by_column(takes_part * mean)
        scores = task_messages.score[:, columns] - task_messages.times_information(m, groups) / 2
        by_coordinate = (
            m * scores - task_messages.information[:, columns] * _by_column(variances) / 2
        )
        mean_log_message = fitted.columns.sums(by_coordinate.sum(0)) / fitted.nonempty
        log_constants = np.broadcast_to(task_messages.log_constants, len(messages.linear))

        leverages = coordinates.information[groups] * variances
        z = coordinates.to_z(takes_part * components.mean, groups)
        prior_odds = self.prior_odds[fitted.places]
        return FittedComponents(
            components=components,
            log_odds=np.log(prior_odds) + fitted.log_bayes_factors,
            mean=z / fitted.nonempty[:, None, None],
            mean_log_message=mean_log_message + log_constants[groups],
            leverage=leverages.max((1, 2)) / fitted.nonempty,
        )


class SpecificPosterior(NamedTuple):
    """These are the task-specific components of the G groups of a batch.

    In the methods, b is a group's task-specific effect, which is zero if it has none.
    """

    components: BatchComponents
    eigenvectors: np.ndarray  # (G, P, size, size)

    def _totals(self, values: np.ndarray) -> np.ndarray:
        return self.components.totals(values, len(self.eigenvectors))

    def _total_outer_products(self, factors: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Add up factor·vvᵀ within each group, for the vectors v of ``values``, (n, P, size)."""
        weighted = factors[..., None] * values
        if values.shape[-1] == 1:
            return self._totals(weighted * values)[..., None]
        totals = np.zeros(self.eigenvectors.shape)
        for group, rows in self.components.slices_by_group().items():
            totals[group] = weighted[rows].transpose(1, 2, 0) @ values[rows].swapaxes(0, 1)
        return totals

    def _total_covariances(self) -> np.ndarray:
        """Give what the variances within the components add to ⟨b_p b_pᵀ⟩, (G, P, size, size)."""
        components = self.components
        variances = self._totals(components.task_probabilities()[..., None] * components.variance)
        return self.eigenvectors * variances[..., None, :] @ self.eigenvectors.mT

    def group_probabilities(self) -> np.ndarray:
        """Give the probability that each group has a task-specific effect, (G,)."""
        return self._totals(self.components.probabilities)

    def task_probabilities(self) -> np.ndarray:
        """Give the probability that such an effect acts on each task, (G, P)."""
        return self._totals(self.components.task_probabilities())

    def mean(self) -> np.ndarray:
        """Give ⟨b_p⟩ for each original task, (G, P, size)."""
        return self._totals(self.components.task_probabilities()[..., None] * self.components.mean)

    def second_moments(self) -> np.ndarray:
        """Give ⟨b_p b_pᵀ⟩ for each original task, (G, P, size, size)."""
        components = self.components
        from_means = self._total_outer_products(components.task_probabilities(), components.mean)
        return from_means + self._total_covariances()

    def rotated_second_moments(self, rotation: np.ndarray) -> np.ndarray:
        """Give ⟨b_k b_kᵀ⟩ for each rotated task, (G, P, size, size).

        Under a component's product the original tasks are independent, so their covariances add.
        """
        components = self.components
        takes_part = components.takes_part
        from_taking_part = self._total_outer_products(
            components.task_probabilities() * (1 - takes_part), components.mean
        )
        covariances = from_taking_part + self._total_covariances()
        rotated_means = transform_tasks(rotation, takes_part[..., None] * components.mean)
        factors = (components.probabilities / components.nonempty)[:, None]
        from_means = self._total_outer_products(factors, rotated_means)
        return from_means + transform_task_blocks(rotation**2, covariances)

    def added_covariances(self, rotation: np.ndarray, rotated_mean: np.ndarray) -> np.ndarray:
        """Give what b adds to each rotated task's ⟨(w − ⟨w⟩)(w − ⟨w⟩)ᵀ⟩, (G, P, size, size).

        A group never has both b and a shared effect, so that is ⟨bbᵀ⟩ − ⟨b⟩⟨w⟩ᵀ − ⟨w⟩⟨b⟩ᵀ.
        """
        products = transform_tasks(rotation, self.mean())[..., None] * rotated_mean[..., None, :]
        return self.rotated_second_moments(rotation) - products - products.mT

    def log_bayes_factors(self, prior: TaskSpecificPrior) -> np.ndarray:
        """Give every component's ln B, which is −∞ if it is not in q, (rates, points, G)."""
        components = self.components
        shape = (len(prior.rates), len(prior.log_variances), len(self.eigenvectors))
        log_factors = np.full(shape, -np.inf)
        places = (components.rate_indices, components.variance_indices, components.groups)
        log_factors[places] = components.log_bayes_factors
        return log_factors
