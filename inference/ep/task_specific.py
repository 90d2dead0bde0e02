"""Groups that act on one task alone.

With probability η a group leaves the shared prior and acts on one task p, chosen uniformly, with
weights N(0, v). The variance v is a point of a *slab*. Only the tilted distribution changes: it
gains a component for each task and point.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, softmax

from ...models._arrays import Array, Scalar, namespace
from ..conditionals.bayes_factors import bayes_factor_in_parts
from ..conditionals.variance_prior import log_normal_log_masses
from ..data.problem import Problem
from ..numerics.backend import column_slices
from ..numerics.solver import TaskRotation
from . import tuning
from .linear import Cavity
from .state import Settings, SlabState


class TaskSpecific(NamedTuple):
    """Its arrays have rows for the A tasks alone that can have such effects."""

    tasks: Array  # (A,)
    cavity: Cavity  # of an unrotated weight while its feature's other weights are zero, A×D
    variances: Array  # v, (points, 1)
    log_evidence: Array  # ln of the prior mean of L over tasks, (points, Q)
    probabilities: Array  # that the group acts on one task with this point, (points, Q)


class Component(NamedTuple):
    """Of one point: the probability that a weight's group acts on that weight's task alone, and
    the variance s of the weight if so, which is then N(hs, s). Each is A×D.
    """

    probability: Array
    variance: Array


def _likelihoods(
    cavity: Cavity, variances: Array, settings: Settings
) -> Iterator[tuple[Array, Scalar, Array]]:
    """For each point, L_pi = Π_j exp(h²s/2)·√(s/v), which is relative to zero weights, A×Q; and
    s = 1/(1/v + c), A×D.

    The first comes as an exponent and a factor, which spares single features a logarithm.
    """
    xp, half_squares = namespace(variances), cavity.linear**2 / 2
    for v in variances[:, :, None]:
        exponent, factor, s = bayes_factor_in_parts(half_squares, cavity.precision, v)
        if all(size == 1 for _, size in settings.shapes):
            yield exponent, factor, s
        else:
            yield settings.group_sums(exponent + xp.log(factor)), 1.0, s


def task_specific_evidence(
    cavity: Cavity,
    tasks: TaskRotation,
    slab: Array,
    open_tasks: Array,
    settings: Settings,
    dtype: type,
) -> TaskSpecific:
    """With f = F[:, p], weight p alone has the cavity h = Σ_k f_k h_k and c = Σ_k f_k² c_k.

    The probabilities are left at zero. The sums are in units of the least variance, so that no
    units of the data are too large for float32.
    """
    xp, f = namespace(cavity.linear), tasks.forward[:, open_tasks]
    specific = Cavity(settings.class_sums(f**2).T @ cavity.precision, f.T @ cavity.linear)
    variances, log_means = slab[:, None], []
    unit = variances[0][:, None]
    pure = Cavity(
        (specific.precision * unit).astype(dtype), (specific.linear * unit**0.5).astype(dtype)
    )
    for logs, factor, _ in _likelihoods(pure, (slab / slab[0])[:, None].astype(dtype), settings):
        largest = logs.max(0)
        log_means.append(largest + xp.log((xp.exp(logs - largest) * factor).mean(0)))
    log_evidence = xp.stack(log_means, dtype=float)
    return TaskSpecific(open_tasks, specific, variances, log_evidence, xp.zeros_like(log_evidence))


def components(task_specific: TaskSpecific, settings: Settings) -> Iterator[Component]:
    """Those of each point of the slab."""
    xp = namespace(task_specific.variances)
    found = _likelihoods(task_specific.cavity, task_specific.variances, settings)
    for (logs, factor, s), probabilities in zip(found, task_specific.probabilities, strict=True):
        by_task = xp.exp(logs - logs.max(0)) * factor
        yield Component(settings.by_feature(by_task * (probabilities / by_task.sum(0))), s)


def rotated_moments(
    task_specific: TaskSpecific, tasks: TaskRotation, settings: Settings
) -> tuple[Array, Array]:
    """What these components add to ⟨w⟩ = h⟨s⟩ and ⟨w²⟩ = ⟨s⟩ + h²⟨s²⟩, once rotated: P×D."""
    h, f = task_specific.cavity.linear, tasks.forward[:, task_specific.tasks]
    mean_s, mean_square = namespace(h).zeros((2, *h.shape))
    for probability, s in components(task_specific, settings):
        weighted = probability * s
        mean_s += weighted
        mean_square += weighted * s
    return f @ (h * mean_s), f**2 @ (mean_s + h**2 * mean_square)


def rare_labels(problem: Problem) -> np.ndarray:
    """The labels whose rarer value has a low rate, (P,). They can have no effect of their own.

    A cavity gives all of a task's rows one curvature. A rare label's is far too small for the rows
    where it is likely, so its weights overshoot, and chance meetings with a rare feature look like
    proof.
    """
    rate = problem.preprocessing.y_average[problem.preprocessing.fitted]
    is_rare = np.minimum(rate, 1 - rate) < tuning.RARE_RATE
    return is_rare & problem.hierarchy.likelihoods.is_label


class Slab:
    """The prior of η and of v, on the host. Its two hyperparameters are summed over a table."""

    def __init__(self, problem: Problem):
        hierarchy = problem.hierarchy
        of_odds, of_variance = hierarchy.task_specific_hyperpriors
        log_odds = np.linspace(
            of_odds.centre - 2.5 * of_odds.std, of_odds.high, tuning.TABLE_POINTS
        )
        medians = np.linspace(of_variance.low, of_variance.high, tuning.SLAB_POINTS - 2)
        logs = np.linspace(medians[0] - 1.5, medians[-1] + 0.5, tuning.SLAB_POINTS)
        masses = np.exp(log_normal_log_masses(logs, medians[:, None]))
        self.points, self.tasks = np.exp(logs), np.flatnonzero(~rare_labels(problem))
        self.table = np.kron(np.exp(log_odds)[:, None], masses)  # of odds, (rows, points)
        logs = np.add.outer(of_odds.log_density(log_odds), of_variance.log_density(medians))
        self.log_prior = logs.ravel()

    def update(
        self,
        state: SlabState,
        evidence: np.ndarray,
        shared: np.ndarray,
        weights: np.ndarray,
        damping: float,
    ) -> SlabState:
        """The posterior mean odds of each point, given its evidence, (points, Q), and each group's
        evidence under the shared prior.

        The odds are lowered if the number of such groups would more than double. Until an effect is
        fitted, each of its neighbours looks like one too, and all would overshoot it. Each time
        that the number collapses, as it then does, it may grow only half as fast.
        """
        weighted = weights * evidence
        distinct, counts = np.unique(np.broadcast_to(weights, len(shared)), return_counts=True)
        log_table = self.log_prior - np.log1p(np.outer(self.table.sum(1), distinct)) @ counts
        pieces = column_slices(shared, len(self.table))
        logs = sum(np.log(shared[j] + self.table @ weighted[:, j]).sum(1) for j in pieces)
        odds = softmax(logs + log_table) @ self.table
        log_odds = np.log(odds @ weighted + 1e-300) - np.log(shared + 1e-300)

        def count(shift: float) -> float:
            return expit(log_odds + shift).sum()

        growth = state.growth / (2 if max(count(0.0), 1) < state.n_specific / 2 else 1)
        most, shift = (1 + damping * growth) * max(float(state.n_specific), 0.5), 0.0
        if count(0.0) > most:
            shift = max(brentq(lambda shift: count(shift) - most, -1500, 0), -500)
        return state._replace(
            odds=odds * np.exp(shift), n_specific=np.array(count(shift)), growth=growth
        )
