"""This module samples the task-specific effects, each of which acts on some of the tasks.

A group with the prior weight w has such an effect, in place of its shared weights, with the odds
ηw. The effect has one of a few rates ρ, with the proportions π. Each task takes part with the
probability ρ, given that at least one does, and then has the weights N(0, v). Each group's ln v is
normal around a learnt median.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from .._arrays import Array, times_blocks, transpose
from .._constants import TASK_RATE_CONCENTRATION
from .._hierarchy import Groups, Hierarchy
from .statements import sample_on_free_scale, sample_site

# These sites are discrete, so NUTS must leave them to a Gibbs step.
DISCRETE_SITES = ("task_rate", "first_task", "later_tasks")


class TaskSpecific(NamedTuple):
    """These are the effects of the groups that act on only some of the tasks."""

    is_shared: Array  # True for a group that is not task-specific, (Q,)
    weights: Array  # P×D in solver order, and zero but for such a group on its tasks
    scale: Array  # the prior variance of a group's weights, averaged over the tasks, (Q,)


def sample_task_specific(hierarchy: Hierarchy, groups: Groups) -> TaskSpecific:
    """Sample which groups have a task-specific effect, on which tasks, and with what weights."""
    layout = hierarchy.layout
    n_groups = len(layout.sizes)
    rate_logits = _sample_rate_logits(hierarchy, groups)
    _, log_variance_prior = hierarchy.task_specific_hyperpriors
    log_median_variance = sample_on_free_scale("task_specific_variance", log_variance_prior)
    numpyro.deterministic("task_specific_scale", jnp.exp(log_median_variance / 2))

    with numpyro.plate("task_specific_group", n_groups):
        # The choice is 0 for a shared group, and r + 1 for an effect with the rate of index r.
        choices = sample_site("task_rate", dist.Categorical(logits=rate_logits))
        # The sites have fixed shapes, so a shared group draws tasks too, at the lowest rate.
        rates = jnp.asarray(hierarchy.task_rates)[jnp.maximum(choices - 1, 0)]
        takes_part = _sample_tasks(rates, hierarchy.n_tasks) & (choices > 0)
        log_variance_deviations = sample_site("task_specific_variance_base", dist.Normal())
    variances = jnp.exp(log_median_variance + log_variance_deviations)

    group_of_feature = layout.group_of_column[layout.order]
    standard_normal = dist.Normal().expand((hierarchy.n_tasks, len(group_of_feature))).to_event()
    stds = jnp.where(takes_part, jnp.sqrt(variances), 0.0)[:, group_of_feature]
    weights: Array = stds * sample_site("W_task_specific_base", standard_normal)
    if hierarchy.known_roots is not None:
        weights = times_blocks(weights, transpose(hierarchy.known_roots))
    scale = variances * takes_part.mean(0)
    return TaskSpecific(is_shared=choices == 0, weights=weights, scale=scale)


def _sample_rate_logits(hierarchy: Hierarchy, groups: Groups) -> Array:
    """Sample η and π, and return each group's logits of being shared and of each rate.

    These are 0 and ln(ηwπ), (Q, 1 + rates).
    """
    log_odds_prior, _ = hierarchy.task_specific_hyperpriors
    log_odds = sample_on_free_scale("task_specific_odds", log_odds_prior)
    log_odds = jnp.broadcast_to(log_odds, groups.sizes.shape)
    if groups.weights is not None:
        log_odds = log_odds + jnp.log(groups.weights)
    log_odds = jnp.where(hierarchy.can_be_task_specific, log_odds, -jnp.inf)
    concentrations = jnp.full(len(hierarchy.task_rates), TASK_RATE_CONCENTRATION)
    proportions = sample_site("task_rate_proportions", dist.Dirichlet(concentrations))
    return jnp.pad(log_odds[:, None] + jnp.log(proportions), [(0, 0), (1, 0)])


def _sample_tasks(rates: Array, n_tasks: int) -> Array:
    """Sample whether each task takes part in each group's effect, given that one does, (P, Q).

    The first task to take part is task p with a probability proportional to (1 − ρ)^p. The
    condition then holds, so each later task takes part independently, with the probability ρ.
    """
    tasks = np.arange(n_tasks)
    first_logits = tasks * jnp.log1p(-rates)[:, None]
    first_task = sample_site("first_task", dist.Categorical(logits=first_logits))
    with numpyro.plate("later_task", n_tasks - 1):
        # Task 0 comes after no task, so it has no entry.
        if_later = sample_site("later_tasks", dist.Bernoulli(rates)) > 0
    if_later = jnp.pad(if_later, [(1, 0), (0, 0)])
    return jnp.where(tasks[:, None] > first_task, if_later, tasks[:, None] == first_task)
