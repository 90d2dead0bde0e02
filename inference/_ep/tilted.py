"""The tilted distribution: the cavities of a group times its exact prior.

A group's variance v = 1/γ is zero or a point v_g of the grid. Given v_g, a rotated weight has the
prior variance u = v_g e_k, and so is N(hs, s) with s = u/(1 + uc).

The sums over the grid are of pure numbers, so that no units of the data are too large for float32.
"""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, namespace
from .._numerics.backend import column_slices
from .._numerics.solver import TaskRotation
from .linear import Cavity
from .one_task import OneTask
from .state import Settings

_FACTORS = {"float32": 2, "float64": 12}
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
    s_variance: Array
    f_by_last: Array  # of f times the last class's f
    leading_scatter: Array  # of Σ_j (hf)(hf)ᵀ among the K leading tasks, K×K


def log_evidence(
    cavity: Cavity, grid: Array, tasks: TaskRotation, settings: Settings, dtype: type = float
) -> Array:
    """ln L_gj = Σ_k (h²s − ln(1 + uc))/2, relative to v = 0: (points, D)."""
    xp, least_u = namespace(cavity.linear), grid[0] * tasks.variances[: settings.n_classes, None]
    multiples: Array = (grid[:, None] / grid[0]).astype(dtype)
    least_uc = (least_u * cavity.precision).astype(dtype)
    half_squares = (least_u / 2 * settings.class_sums(cavity.linear**2)).astype(dtype)
    last, n_factors = settings.n_classes - 1, _FACTORS[np.dtype(dtype).name]

    def of_features(j: slice) -> Array:
        one_plus_uc = 1 + multiples * least_uc[:, None, j]  # (classes, points, features)
        explained = xp.einsum("kj,kgj->gj", half_squares[:, j], 1 / one_plus_uc)
        logs = (settings.n_tasks - last) * xp.log(one_plus_uc[last])
        for k in range(0, last, n_factors):
            logs = logs + xp.log(one_plus_uc[k : min(k + n_factors, last)].prod(0))
        return multiples * explained - logs / 2

    pieces = column_slices(least_uc, len(grid) * settings.n_classes)
    return xp.hstack([of_features(j) for j in pieces], dtype=float)


def relative_evidence(
    cavity: Cavity,
    grid: Array,
    tasks: TaskRotation,
    one_task: OneTask | None,
    settings: Settings,
    dtype: type,
) -> tuple[Array, Array]:
    """L_gi over each group's largest: of zero and the grid, (1 + points, Q), and of the slab."""
    xp, logs = namespace(cavity.linear), log_evidence(cavity, grid, tasks, settings, dtype)
    logs = xp.pad(settings.group_sums(logs), [(1, 0), (0, 0)])
    logs_alone = logs[:0] if one_task is None else one_task.log_evidence
    largest = xp.maximum(logs.max(0), logs_alone.max(0, initial=-np.inf))
    return xp.exp(logs - largest), xp.exp(logs_alone - largest)


def tilted_moments(
    tilted: Tilted, tasks: TaskRotation, settings: Settings, dtype: type = float
) -> Moments:
    (c, h), grid, probabilities = tilted.cavity, tilted.grid[:, None], tilted.probabilities[1:]
    xp, e = namespace(h), tasks.variances[: settings.n_classes]
    if xp is np:  # the top of the grid seldom holds any mass, but JAX's shapes are fixed
        n_points = 1 + np.flatnonzero(probabilities.max(1) > _NO_MASS).max(initial=0)
        grid, probabilities = grid[:n_points], probabilities[:n_points]
    n_leading = settings.n_classes - 1 if settings.learns_covariance else 0
    unit = grid[0] * e[:, None]  # of each class's variances
    c, h = (c * unit).astype(dtype), (h[:n_leading] * unit[:n_leading] ** 0.5).astype(dtype)
    at_zero = (1 - probabilities.sum(0)).clip(0)  # or on one task
    inverse_u, probabilities = (grid[0] / grid).astype(dtype), probabilities.astype(dtype)

    def of_features(j: slice) -> Moments:
        p = probabilities[:, j]
        s = 1 / (inverse_u + c[:, None, j])  # (classes, points, features)
        hf = s[:n_leading] * xp.sqrt(p * inverse_u) * h[:, None, j]
        hf = hf.reshape(n_leading, s[0].size)
        mean = xp.einsum("kgj,gj->kj", s, p)
        squares = (s - mean[:, None]) ** 2  # ⟨s²⟩ − ⟨s⟩² would cancel for a clear effect
        return Moments(
            s=mean,
            s_variance=xp.einsum("kgj,gj->kj", squares, p) + at_zero[j] * mean**2,
            f_by_last=xp.einsum("kgj,gj->kj", s, p * inverse_u * s[-1]),
            leading_scatter=hf @ hf.T,
        )

    parts = [of_features(j) for j in column_slices(c, len(grid) * len(e))]
    return Moments(
        s=xp.hstack([part.s for part in parts]) * unit,
        s_variance=xp.hstack([part.s_variance for part in parts]) * unit**2,
        f_by_last=xp.hstack([part.f_by_last for part in parts]) * (unit * unit[-1]) ** 0.5,
        leading_scatter=xp.stack([part.leading_scatter for part in parts]).sum(0, dtype=float),
    )
