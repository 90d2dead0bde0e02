"""This module lets a group act on one task alone.

With probability η, a group leaves the shared prior and acts on one task p, which is chosen
uniformly. Its weights on that task are N(0, v). The few values that v can take are the points of
the *slab*. Only the tilted distribution changes: it gains a component for each task and each point.

Below, A is the number of tasks that are *eligible* for such effects: all but the rare labels.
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

# The log odds are summed from this many standard deviations below the centre of their hyperprior.
_ODDS_STDS_BELOW_CENTRE = 2.5
# The slab's median is summed over this many values, which leaves a point of the slab at each end.
_N_MEDIANS = tuning.N_SLAB_POINTS - 2
# In ln v, the slab reaches this far below its lowest median, and this far above its highest.
_SLAB_MARGIN_BELOW = 1.5
_SLAB_MARGIN_ABOVE = 0.5

# The number of task-specific groups grows from at least this, as it could never grow from zero.
_MIN_GROUPS_TO_GROW_FROM = 0.5
# The search for a shift of the log odds starts here, where even the largest Bayes factor is lost.
_SHIFT_BRACKET = -1500
# The shift is floored here, so that the odds do not underflow to zero.
_MIN_SHIFT = -500
# This is added to a Bayes factor that may have underflowed, before its logarithm is taken.
_TINY = 1e-300


class Slab(NamedTuple):
    """The prior of the task-specific effects. Its arrays stay on the host.

    It has two hyperparameters: the odds η/(1 − η), and the median of v. They are summed over a
    table, which has a row for each pair of their values.
    """

    variances: np.ndarray  # v, (points,)
    tasks: np.ndarray  # the eligible tasks, (A,)
    odds_table: np.ndarray  # the odds of an effect with each variance, (rows, points)
    log_hyperprior: np.ndarray  # (rows,)


class TaskSpecific(NamedTuple):
    """The task-specific components of the tilted distribution."""

    tasks: Array  # the eligible tasks, (A,)
    cavity: Cavity  # of an unrotated weight, if the feature's other weights are zero: A×D
    variances: Array  # v, (points, 1)
    log_bayes_factors: Array  # of each group, averaged over the eligible tasks: (points, Q)
    probabilities: Array  # that the group acts on one task, with each variance: (points, Q)


class Component(NamedTuple):
    """The components that belong to one point of the slab. Under each, a weight is N(hs, s)."""

    probability: Array  # that the weight's group acts on the weight's task alone, A×D
    variance: Array  # s, A×D


def rare_labels(problem: Problem) -> np.ndarray:
    """Mark the labels whose rarer value has a low rate, (P,). They are not eligible.

    A cavity gives all of a task's rows the same information. For a rare label, that is far too
    little in the rows where the label is likely. Its weights would overshoot, and a chance
    coincidence with a rare feature would look like proof.
    """
    preprocessing = problem.preprocessing
    rate = preprocessing.y_average[preprocessing.fitted]
    is_rare = np.minimum(rate, 1 - rate) < tuning.MIN_LABEL_RATE
    return is_rare & problem.hierarchy.likelihoods.is_label


def make_slab(problem: Problem) -> Slab:
    """Lay out the points of the slab, and the table of its hyperparameters."""
    odds_prior, median_prior = problem.hierarchy.task_specific_hyperpriors
    min_log_odds = odds_prior.centre - _ODDS_STDS_BELOW_CENTRE * odds_prior.std
    log_odds = np.linspace(min_log_odds, odds_prior.high, tuning.N_ODDS_POINTS)
    log_medians = np.linspace(median_prior.low, median_prior.high, _N_MEDIANS)
    log_variances = np.linspace(
        log_medians[0] - _SLAB_MARGIN_BELOW,
        log_medians[-1] + _SLAB_MARGIN_ABOVE,
        tuning.N_SLAB_POINTS,
    )
    masses = np.exp(log_normal_log_masses(log_variances, log_medians[:, None]))
    log_hyperprior = np.add.outer(
        odds_prior.log_density(log_odds), median_prior.log_density(log_medians)
    )
    return Slab(
        variances=np.exp(log_variances),
        tasks=np.flatnonzero(~rare_labels(problem)),
        odds_table=np.kron(np.exp(log_odds)[:, None], masses),
        log_hyperprior=log_hyperprior.ravel(),
    )


def _bayes_factors_by_task(
    cavity: Cavity, variances: Array, settings: Settings
) -> Iterator[tuple[Array, Scalar, Array]]:
    """Yield, for each point of the slab, every group's Bayes factor for acting on each task.

        BF = Π_j exp(h²s/2)·√(s/v), where s = 1/(1/v + c)

    Each item is (exponent, factor, s), where BF = factor·exp(exponent) is A×Q, and s is A×D. This
    form takes no logarithm if every group is a single feature.
    """
    xp = namespace(variances)
    half_squares = cavity.weighted_mean**2 / 2
    has_single_features_only = all(size == 1 for _, size in settings.batch_shapes)
    for v in variances[:, :, None]:
        exponent, factor, s = bayes_factor_in_parts(half_squares, cavity.precision, v)
        if has_single_features_only:
            yield exponent, factor, s
        else:
            yield settings.group_sums(exponent + xp.log(factor)), 1.0, s


def task_specific_bayes_factors(
    cavity: Cavity,
    tasks: TaskRotation,
    slab_variances: Array,
    eligible_tasks: Array,
    settings: Settings,
    dtype: type,
) -> TaskSpecific:
    """Give the task-specific components with their Bayes factors. Their probabilities are zero.

    Let f be column p of the rotation F. If a feature acts on task p alone, its weight there has the
    cavity

        h = Σ_k f_k h_k        c = Σ_k f_k² c_k
    """
    xp = namespace(cavity.weighted_mean)
    f = tasks.forward[:, eligible_tasks]
    c = settings.pool_sums(f**2).T @ cavity.precision
    h = f.T @ cavity.weighted_mean

    # In units of the smallest variance, the sums fit in float32 whatever the data's units are.
    variances = slab_variances[:, None]
    unit = variances[:1]
    scaled_cavity = Cavity((c * unit).astype(dtype), (h * unit**0.5).astype(dtype))
    scaled_variances: Array = (variances / unit).astype(dtype)

    log_means = []
    for exponent, factor, _ in _bayes_factors_by_task(scaled_cavity, scaled_variances, settings):
        largest = exponent.max(0)
        mean_over_tasks = (xp.exp(exponent - largest) * factor).mean(0)
        log_means.append(largest + xp.log(mean_over_tasks))
    log_bayes_factors = xp.stack(log_means, dtype=float)
    return TaskSpecific(
        tasks=eligible_tasks,
        cavity=Cavity(c, h),
        variances=variances,
        log_bayes_factors=log_bayes_factors,
        probabilities=xp.zeros_like(log_bayes_factors),
    )


def components(task_specific: TaskSpecific, settings: Settings) -> Iterator[Component]:
    """Yield each point's components, with its probability divided among the tasks."""
    xp = namespace(task_specific.variances)
    bayes_factors = _bayes_factors_by_task(task_specific.cavity, task_specific.variances, settings)
    points = zip(bayes_factors, task_specific.probabilities, strict=True)
    for (exponent, factor, s), probability_of_point in points:
        relative_factors = xp.exp(exponent - exponent.max(0)) * factor
        by_group = relative_factors * (probability_of_point / relative_factors.sum(0))
        yield Component(settings.by_feature(by_group), s)


def rotated_moments(
    task_specific: TaskSpecific, tasks: TaskRotation, settings: Settings
) -> tuple[Array, Array]:
    """Give what these components add to ⟨w⟩ and to ⟨w²⟩ of the rotated weights, each P×D.

    Before the rotation, they add h⟨s⟩ and ⟨s⟩ + h²⟨s²⟩.
    """
    h = task_specific.cavity.weighted_mean
    mean_s, mean_s_squared = namespace(h).zeros((2, *h.shape))
    for probability, s in components(task_specific, settings):
        weighted_s = probability * s
        mean_s += weighted_s
        mean_s_squared += weighted_s * s
    f = tasks.forward[:, task_specific.tasks]
    return f @ (h * mean_s), f**2 @ (mean_s + h**2 * mean_s_squared)


def _posterior_mean_odds(
    slab: Slab, weighted_factors: np.ndarray, shared_factors: np.ndarray, prior_weights: np.ndarray
) -> np.ndarray:
    """Average the rows of the table of odds under their posterior, (points,).

    A group with the prior weight w has the marginal likelihood

        (shared Bayes factor + Σ_v odds_v·w·BF_v) / (1 + w Σ_v odds_v)
    """
    table = slab.odds_table
    log_numerators = sum(
        np.log(shared_factors[groups] + table @ weighted_factors[:, groups]).sum(1)
        for groups in column_slices(shared_factors, len(table))
    )
    weight_of_group = np.broadcast_to(prior_weights, len(shared_factors))
    distinct_weights, counts = np.unique(weight_of_group, return_counts=True)
    log_denominators = np.log1p(np.outer(table.sum(1), distinct_weights)) @ counts
    return softmax(log_numerators + (slab.log_hyperprior - log_denominators)) @ table


def update_slab(
    slab: Slab,
    state: SlabState,
    specific_factors: np.ndarray,
    shared_factors: np.ndarray,
    prior_weights: np.ndarray,
    damping: float,
) -> SlabState:
    """Move the odds of each point of the slab to their posterior mean, unless that is too fast.

    ``specific_factors`` are the groups' Bayes factors at those points, (points, Q), and
    ``shared_factors`` are their Bayes factors under the shared prior, (Q,).

    Until an effect is fitted, each of its neighbours looks like an effect too, and together they
    would overshoot it. So the odds are lowered if the expected number of task-specific groups would
    more than about double. An overshoot makes that number collapse, and after each collapse it may
    grow only half as fast.
    """
    weighted_factors = prior_weights * specific_factors
    odds = _posterior_mean_odds(slab, weighted_factors, shared_factors, prior_weights)
    posterior_log_odds = np.log(odds @ weighted_factors + _TINY) - np.log(shared_factors + _TINY)

    def n_groups_after(shift: float) -> float:
        return expit(posterior_log_odds + shift).sum()

    n_groups = n_groups_after(0.0)
    has_collapsed = max(n_groups, 1) < state.n_groups / 2
    max_growth = state.max_growth / 2 if has_collapsed else state.max_growth
    max_groups = (1 + damping * max_growth) * max(float(state.n_groups), _MIN_GROUPS_TO_GROW_FROM)
    if n_groups > max_groups:
        shift = brentq(lambda trial: n_groups_after(trial) - max_groups, _SHIFT_BRACKET, 0)
        shift = max(shift, _MIN_SHIFT)
        odds = odds * np.exp(shift)
        n_groups = n_groups_after(shift)
    return SlabState(odds=odds, n_groups=np.array(n_groups), max_growth=max_growth)
