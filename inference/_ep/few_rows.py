"""Tasks with few observations: their noise and offset are pooled with the other tasks', and how
little is known of their noise widens the tails of their predictions.

Pooling is in the user's units, and is only as strong as the tasks turn out to be alike.
"""

from typing import NamedTuple

import numpy as np

from .._data.problem import Problem
from .._data.regression import Offsets
from . import tuning
from .iteration import Iterate
from .noise import held_out_variance


class Pooled(NamedTuple):
    offsets: Offsets
    noise: np.ndarray  # Ψ
    noise_dof: np.ndarray | None  # (P,), infinite for a task with enough rows


def pool(values: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Posterior means and variances of noisy values that are spread like a Student-t.

    The spread is that of the values less their own variance, but at least a quarter of it. The
    heavy tail leaves a value that is far from the rest nearly alone.
    """
    if len(values) < tuning.FEWEST_POOLED_TASKS:
        return values, variances
    spread = values.var(ddof=1)
    between = max(spread - variances.mean(), spread / 4)
    centre = np.average(values, weights=1 / (variances + between))
    dof = tuning.POOL_DOF
    prior = (dof * between + (values - centre) ** 2) / (dof + 1)
    kept = prior / (prior + variances)
    of_centre = (1 - kept) ** 2 / (1 / (variances + between)).sum()
    return centre + kept * (values - centre), kept * variances + of_centre


def pooled(problem: Problem, last: Iterate, kind: str) -> Pooled:
    record, offsets, noise = problem.preprocessing, last.linear.offsets, np.asarray(last.noise)
    observed = problem.source.summary.columns.total[len(record.x_mean) + record.fitted]
    tasks = np.flatnonzero(problem.data.has_noise)
    if not (is_few := observed[tasks] < tuning.FEW_ROWS).any():
        return Pooled(offsets, noise, None)
    few, variances = tasks[is_few], np.diag(noise)[tasks]
    centre, scale = (part[record.fitted[tasks]] for part in (record.y_mean, record.y_scale))

    means, spreads = np.array(offsets.mean), np.array(offsets.variance)
    level, spread = pool(centre + scale * means[tasks, -1], scale**2 * spreads[tasks, -1])
    means[few, -1], spreads[few, -1] = (
        ((level - centre) / scale)[is_few],
        (spread / scale**2)[is_few],
    )
    if not problem.hierarchy.learns_noise:
        return Pooled(Offsets(means, spreads), noise, None)

    cavity = held_out_variance(last.linear, problem.data)
    left = variances / (variances + last.linear.tasks.backward[tasks] ** 2 @ cavity)
    dof, factors = np.maximum(observed[tasks] * left, 2), np.ones(len(noise))
    if kind == "shared":
        dof = np.full_like(dof, dof.sum())
    else:  # ln s² has about the mean ln σ² − 1/ν and the variance 2/(ν − 1)
        logs, spread = pool(np.log(variances * scale**2) + 1 / dof, 2 / (dof - 1))
        dof = 1 + 2 / spread
        factors[few] = np.sqrt(np.exp(logs - 1 / dof) / scale**2 / variances)[is_few]
    noise_dof = np.full(len(noise), np.inf)
    noise_dof[few] = np.maximum(dof[is_few], tuning.LEAST_NOISE_DOF)
    return Pooled(Offsets(means, spreads), noise * np.outer(factors, factors), noise_dof)
