"""The tilted distribution: the cavities of a group times its exact prior.

A group's variance v = 1/γ is zero or a point v_g of the grid. Given v_g, a rotated weight has the
prior variance u = v_g e_k, and so is N(hs, s) with s = u/(1 + uc).
"""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, namespace
from .._numerics.backend import column_slices
from .._numerics.solver import TaskRotation
from .linear import Cavity
from .one_task import OneTask
from .state import Settings

_FACTORS = 12
"""This many share one logarithm. Their product cannot overflow."""
_NO_MASS = 1e-16


class Tilted(NamedTuple):
    cavity: Cavity
    grid: Array  # v_g
    probabilities: Array  # of zero and of each v_g, for the group of each feature: (1 + points, D)
    one_task: OneTask | None = None  # has the rest of the probability


class Moments(NamedTuple):
    """Expectations over the group's variance, (classes, D), with f = s/√u."""

    s: Array
    s_squared: Array
    f_by_last: Array  # of f times the last class's f
    leading_scatter: Array  # of Σ_j (hf)(hf)ᵀ among the K leading tasks, K×K


def log_evidence(cavity: Cavity, grid: Array, tasks: TaskRotation, settings: Settings) -> Array:
    """ln L_gj = Σ_k (h²s − ln(1 + uc))/2, relative to v = 0: (points, D)."""
    xp, e = namespace(cavity.linear), tasks.variances[: settings.n_classes, None]
    ec, eh_squared = e * cavity.precision, e * settings.class_means(cavity.linear**2)
    halves, last = settings.class_sizes / 2, len(e) - 1

    def of_features(j: slice) -> Array:
        one_plus_uc = 1 + grid[:, None] * ec[:, None, j]  # (classes, points, features)
        explained = xp.einsum("kj,kgj->gj", halves[:, None] * eh_squared[:, j], 1 / one_plus_uc)
        logs = halves[last] * xp.log(one_plus_uc[last])
        for k in range(0, last, _FACTORS):
            logs = logs + xp.log(one_plus_uc[k : min(k + _FACTORS, last)].prod(0)) / 2
        return grid[:, None] * explained - logs

    return xp.hstack([of_features(j) for j in column_slices(ec, len(grid) * len(e))])


def relative_evidence(
    cavity: Cavity, grid: Array, tasks: TaskRotation, one_task: OneTask | None, settings: Settings
) -> tuple[Array, Array]:
    """L_gi over each group's largest: of zero and the grid, (1 + points, Q), and of the slab."""
    xp, logs = namespace(cavity.linear), log_evidence(cavity, grid, tasks, settings)
    logs = xp.pad(settings.group_sums(logs), [(1, 0), (0, 0)])
    logs_alone = logs[:0] if one_task is None else one_task.log_evidence
    largest = xp.maximum(logs.max(0), logs_alone.max(0, initial=-np.inf))
    return xp.exp(logs - largest), xp.exp(logs_alone - largest)


def tilted_moments(tilted: Tilted, tasks: TaskRotation, settings: Settings) -> Moments:
    (c, h), grid, probabilities = tilted.cavity, tilted.grid[:, None], tilted.probabilities[1:]
    xp, e = namespace(h), tasks.variances[: settings.n_classes]
    if xp is np:  # the top of the grid seldom holds any mass, but JAX's shapes are fixed
        n_points = 1 + np.flatnonzero(probabilities.max(1) > _NO_MASS).max(initial=0)
        grid, probabilities = grid[:n_points], probabilities[:n_points]
    n_leading = settings.n_classes - 1 if settings.learns_covariance else 0
    u, root_e = e[:, None, None] * grid, xp.sqrt(e)[:, None]

    def of_features(j: slice) -> Moments:
        s = 1 / (1 / u + c[:, None, j])  # (classes, points, features)
        weighted_s = probabilities[:, j] * s
        f_by_last = xp.einsum("kgj,gj->kj", weighted_s, s[-1] / grid) / (root_e * root_e[-1])
        weighted_f = s[:n_leading] * xp.sqrt(probabilities[:, j] / grid)  # times √e
        hf = weighted_f * (h[:n_leading, j] / root_e[:n_leading])[:, None]
        hf = hf.reshape(n_leading, s[0].size)
        return Moments(
            s=weighted_s.sum(1),
            s_squared=xp.einsum("kgj,kgj->kj", weighted_s, s),
            f_by_last=f_by_last,
            leading_scatter=hf @ hf.T,
        )

    parts = [of_features(j) for j in column_slices(c, u.size)]
    return Moments(
        s=xp.hstack([part.s for part in parts]),
        s_squared=xp.hstack([part.s_squared for part in parts]),
        f_by_last=xp.hstack([part.f_by_last for part in parts]),
        leading_scatter=xp.stack([part.leading_scatter for part in parts]).sum(0),
    )
