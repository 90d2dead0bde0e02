"""The factors of VI's ``"groups"`` guide, as plain records, and draws from them.

q = q(V) q(μ) q(B | the rest) Π_i q(Ω_i) q(γ_i, W_i, Z_i). Groups are in solver order.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from ...models._arrays import Blocks, namespace
from ...models._layout import Layout, in_model_order, scaled_roots
from ..conditionals.background import Axes
from ..data.regression import latent_given_weights
from ..numerics.solver import Covariance, TaskRotation
from .factors import Draws, GroupCovariances, QLoadings
from .scales import GridScales, derived_sites, draw_cells, on_grid


class Cavities(NamedTuple):
    """Of the G groups of one size.

    In a group's *coordinates* z, its prior given the variance v is N(0, vI), and all else says
    exp(h·z − c·z²/2) of it. So given v each is N(hs, s), with s = v/(1 + vc).
    """

    basis: np.ndarray  # a rotated task's weights are this times z, (G, P, size, size)
    precision: np.ndarray  # c, (G, P, size)
    linear: np.ndarray  # h

    def take(self, groups: slice | np.ndarray) -> "Cavities":
        return Cavities(self.basis[groups], self.precision[groups], self.linear[groups])

    def weights(self, z: np.ndarray) -> np.ndarray:
        """(..., G, P, size) coordinates to rotated weights of that shape."""
        if z.shape[-1] == 1:
            return self.basis[..., 0] * z
        return (self.basis @ z[..., None])[..., 0]

    def given(self, variances: np.ndarray) -> np.ndarray:
        """s, (..., G, P, size), for variances (..., G or 1)."""
        v = variances[..., None, None]
        return v / (1 + v * self.precision)


def side_by_side(buckets: list[np.ndarray]) -> np.ndarray:
    """(..., G, P, size) arrays to one of (..., P, D)."""
    flat = (own.swapaxes(-3, -2).reshape(*own.shape[:-3], own.shape[-2], -1) for own in buckets)
    return namespace(*buckets).concatenate(list(flat), axis=-1)


class QBackground(NamedTuple):
    """q(B | the sparse part): the exact posterior, given a response with the rotation's noise."""

    axes: Axes
    variance: float  # v₀
    response: np.ndarray  # rotated, P×r

    def covariance(self, tasks: TaskRotation, layout: Layout) -> Covariance:
        variances, (features, spectrum, *_) = self.variance * self.axes.weights, self.axes
        basis = features.T * np.sqrt(variances)
        if len(spectrum) == len(variances):
            basis = basis / np.sqrt(self.variance * spectrum)[:, None]
        roots = scaled_roots(layout, variances)
        return Covariance(
            roots, basis, self.variance * spectrum, tasks.backward, 1 / tasks.variances
        )

    def mean(self, tasks: TaskRotation, sparse: np.ndarray) -> np.ndarray:
        """Given the sparse part, (..., P, D), neither being rotated."""
        residuals: Any = self.response - tasks.forward @ sparse @ self.axes.features
        dense = self.axes.mean(self.variance * np.asarray(tasks.variances), residuals)
        return np.asarray(tasks.backward) @ dense


def _draw_inverse_wishart(
    rng: np.random.Generator, dof: float, roots: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """By Bartlett's decomposition."""
    size = roots.shape[-1]
    lower = np.tril(rng.normal(size=(*shape, *roots.shape)), -1)
    lower += (
        np.eye(size) * np.sqrt(rng.chisquare(dof - np.arange(size), lower.shape[:-1]))[..., None]
    )
    half = np.linalg.solve(lower, np.broadcast_to(roots.mT, lower.shape))
    return half.mT @ half


@dataclasses.dataclass(frozen=True, eq=False)
class GroupFactors:
    cavities: tuple[Cavities, ...]
    variances: np.ndarray  # v, the grid without its zero
    probabilities: np.ndarray  # of zero and of each v, (1 + points, Q)
    size: float  # γ = size/v, and Σ is this times that of ``tasks``
    tasks: TaskRotation
    roots: Blocks  # of ⟨Ω_i⁻¹⟩⁻¹
    group_covariances: GroupCovariances
    loadings: QLoadings
    residual: np.ndarray  # Σ − VVᵀ
    tau: float
    background: QBackground | None

    def marginal(self, group_order: np.ndarray) -> GridScales:
        """q(γ) alone, which holds nothing of XᵀX."""
        task_variance = float(self.tasks.mean_variance)
        by_group = np.asarray(in_model_order(self.probabilities, group_order))
        return GridScales(self.variances * task_variance, by_group, self.size * task_variance)

    def latent(self) -> tuple[np.ndarray, np.ndarray]:
        """S_Z and H, which make q(Z_i | W_i, γ_i) = MN(H W_i, S_Z, ⟨Ω_i⁻¹⟩⁻¹/γ_i)."""
        mean, covariance = self.loadings
        weighted = np.linalg.solve(self.residual, mean)
        gram = mean.T @ weighted + len(mean) * covariance / self.tau
        s_z, gain = latent_given_weights(weighted, gram, 1.0)
        return np.asarray(s_z), np.asarray(gain)

    def draw_jointly(
        self, rng: np.random.Generator, layout: Layout, shape: tuple[int, ...]
    ) -> tuple[np.ndarray, Draws]:
        """The shrunk columns of W, (chain, draw, P, D), and the sites above them."""
        cells = draw_cells(rng, self.probabilities, shape)
        variances = np.append(0, self.variances)[cells]
        parts, latent = [], []
        by_bucket = np.split(variances, np.cumsum([n for n, _ in layout.shapes])[:-1], axis=-1)
        (s_z, gain), (mean, covariance) = self.latent(), self.loadings
        for cavities, root, v in zip(self.cavities, self.roots, by_bucket, strict=True):
            s = cavities.given(v)
            parts.append(cavities.weights(cavities.linear * s + rng.normal(0, np.sqrt(s))))
            noise = rng.normal(size=(*v.shape, len(s_z), root.shape[1])) @ root.mT
            latent.append(np.linalg.cholesky(s_z) @ noise * np.sqrt(v / self.size)[..., None, None])
        weights = np.asarray(self.tasks.backward) @ side_by_side(parts)

        gamma = self.size / on_grid(self.variances, cells + rng.random(cells.shape))
        sites = {"gamma": np.asarray(in_model_order(gamma, layout.group_order))}
        for q, root in zip(self.group_covariances, self.roots, strict=True):
            if q is not None:
                drawn = _draw_inverse_wishart(rng, float(q.dof), np.asarray(q.root), shape)
                sites[f"Omega_{root.shape[1]}"] = drawn
        if mean.size:
            noise = rng.normal(size=(*shape, *mean.shape)) @ np.linalg.cholesky(covariance).T
            sites["V"] = mean + np.linalg.cholesky(self.residual / self.tau) @ noise
            sites["Z"] = np.asarray(
                in_model_order(gain @ weights + side_by_side(latent), layout.order)
            )
        if (background := self.background) is not None:
            shifts = np.asarray(
                background.covariance(self.tasks, layout).color(rng.normal(size=weights.shape))
            )
            weights += background.mean(self.tasks, weights)
            weights += shifts * np.sqrt(background.variance * background.axes.weights)
        return weights, sites | derived_sites(sites, layout, self.residual)
