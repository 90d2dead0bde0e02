"""This module adds the task-specific effects to EP's tilted distribution.

``conditionals.task_specific`` defines these effects and their components. Only the tilted
distribution changes: it gains a component for each rate and each variance. Most components are far
too unlikely to matter. The number that do matter keeps changing, so all this runs on the host.
"""

from typing import NamedTuple

import numpy as np

from ..conditionals.task_specific import (
    Components,
    TaskMessages,
    fit_likely_components,
    log_bayes_factors_without_links,
)
from ..conditionals.task_specific_prior import TaskSpecificEstimates, TaskSpecificPrior
from ..numerics.solver import TaskRotation
from .background import Background
from .linear import Cavity
from .state import Settings, WorkingState

# This is added to a number that may be zero, before it divides or its logarithm is taken.
_TINY = 1e-300
# The variances of a component are corrected if it has at least this probability...
_MIN_PROBABILITY_TO_CORRECT = 0.01
# ...for the links between at most this many of its likeliest tasks.
_MAX_LINKED_TASKS = 24


class TaskSpecific(NamedTuple):
    """The task-specific components of the tilted distribution."""

    components: Components
    probabilities: np.ndarray  # of each component

    def with_linear_response(
        self, cavity: Cavity, tasks: TaskRotation, settings: Settings
    ) -> "TaskSpecific":
        """Widen the weights of an effect whose tasks are linked, as they are by shared noise.

        The mean field gives each weight its variance s given the others. Linear response multiplies
        that by the diagonal of (I + D^½LD^½)⁻¹. Here L holds the links, which are the information
        off its diagonal, and D holds each s times the probability that its task takes part.
        """
        components = self.components
        is_likely = components.columns.repeated(self.probabilities > _MIN_PROBABILITY_TO_CORRECT)
        takes_part = components.columns.repeated(components.takes_part)
        variance = components.variance.copy()
        rotation = np.asarray(tasks.forward)
        for column in np.flatnonzero(is_likely):
            linked = np.argsort(-takes_part[:, column], kind="stable")[:_MAX_LINKED_TASKS]
            c = cavity.precision[settings.pool_of_task, components.columns.indices[column]]
            information = rotation[:, linked].T * c @ rotation[:, linked]
            s = np.minimum(variance[linked, column], 1 / (information.diagonal() + _TINY))
            roots = np.sqrt(takes_part[linked, column] * s)
            response = information * np.outer(roots, roots)
            np.fill_diagonal(response, 1)
            variance[linked, column] *= np.linalg.pinv(response, hermitian=True).diagonal().clip(1)
        return self._replace(components=components._replace(variance=variance))


class TaskSpecificMasses(NamedTuple):
    """The task-specific effects of every group. A *mass* is a Bayes factor times its prior odds."""

    estimates: TaskSpecificEstimates  # under which the masses were found
    log_totals: np.ndarray  # of each group, (Q,)
    components: Components  # those that could matter
    proportions: np.ndarray  # of its group's total mass, for each of those components

    def posterior(self, group_probabilities: np.ndarray) -> TaskSpecific:
        """Divide each group's probability of a task-specific effect among its components."""
        probabilities = self.proportions * group_probabilities[self.components.groups]
        return TaskSpecific(self.components, probabilities)


def _messages_of_pooled_tasks(
    cavity: Cavity, rotation: np.ndarray, working: WorkingState, settings: Settings
) -> TaskMessages:
    """Unrotate the cavities with no P×P products, if Π⁻¹ = LLᵀ + diag(d) and most tasks are pooled.

    The information is c_last·Π, plus a term for each leading task. By Woodbury's identity,
    Π = diag(1/d) − UᵀU, where U = C⁻¹Lᵀdiag(1/d) and CCᵀ = I + Lᵀdiag(1/d)L.
    """
    c, h = cavity
    loadings = np.asarray(working.loadings)
    precisions = 1 / (np.diag(working.response_noise) - (loadings**2).sum(1))
    scaled = loadings.T * precisions
    U = np.linalg.solve(np.linalg.cholesky(np.eye(len(scaled)) + scaled @ loadings), scaled)
    return TaskMessages.from_factors(
        score=rotation.T @ h,
        own_information=np.outer(precisions, c[-1]),
        factors=np.vstack([rotation[: len(c) - 1], U]),
        factor_information=np.vstack([c[:-1] - c[-1], np.tile(-c[-1], (len(U), 1))]),
        sizes=settings.group_sizes,
    )


def task_messages(
    cavity: Cavity,
    background: Background,
    tasks: TaskRotation,
    working: WorkingState,
    mean: np.ndarray,
    relative_information: np.ndarray | None,
    settings: Settings,
) -> TaskMessages:
    """Turn the cavities of the sparse part into messages to the unrotated tasks.

    If ``relative_information`` is given, they get each weight's own information, and keep their
    score at the posterior mean of the weights, which is ``mean``. See ``weight_information``.
    """
    c, h = map(np.asarray, cavity)
    pool = settings.pool_of_task
    rotation = np.asarray(tasks.forward)
    if settings.has_factored_precision and settings.n_pools < settings.n_tasks / 2:
        messages = _messages_of_pooled_tasks(Cavity(c, h), rotation, working, settings)
    else:
        messages = TaskMessages.from_rotated(h, c[pool], rotation, settings.group_sizes)
    if relative_information is None:
        return messages
    u, r = (np.asarray(by_pool)[pool] for by_pool in background)
    sparse_mean = np.asarray(tasks.backward) @ ((rotation @ mean - u * h) / r)
    mode = np.asarray(tasks.backward) @ (h / (c[pool] + _TINY))
    return messages.with_information_times(relative_information, sparse_mean, mode)


def weigh_task_specific_effects(
    prior: TaskSpecificPrior,
    estimates: TaskSpecificEstimates,
    messages: TaskMessages,
    log_shared_factors: np.ndarray,
    prior_weights: np.ndarray,
    damping: float,
) -> TaskSpecificMasses:
    """Fit the components that could matter, move the hyperparameters, and give the masses.

    ``log_shared_factors`` are the groups' log Bayes factors under the shared prior, (Q,). The Bayes
    factor of a component that is not fitted ignores the links between the tasks.
    """
    log_factors = log_bayes_factors_without_links(messages, prior.rates, prior.variances)
    log_factors = np.where(prior.is_allowed, log_factors, -np.inf)
    log_prior_odds = np.log(prior.odds(estimates))[..., None] + np.log(prior_weights)
    rough_log_odds = log_prior_odds + log_factors - log_shared_factors
    components = fit_likely_components(messages, prior.rates, prior.variances, rough_log_odds)
    log_factors[components.places] = components.log_bayes_factors

    # Each group's Bayes factors are divided by its largest, so that none overflows.
    log_unit = np.maximum(log_shared_factors, log_factors.max((0, 1)))
    factors = np.exp(log_factors - log_unit)
    shared_factors = np.exp(log_shared_factors - log_unit)
    estimates = prior.update(
        estimates, factors, shared_factors, prior_weights, step=damping, n_em_steps=1
    )

    masses = prior.odds(estimates)[..., None] * prior_weights * factors
    totals = masses.sum((0, 1)) + _TINY
    proportions = masses[components.places] / totals[components.groups]
    return TaskSpecificMasses(estimates, log_unit + np.log(totals), components, proportions)
