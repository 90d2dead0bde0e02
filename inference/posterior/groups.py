"""This module holds the factors of VI's ``"groups"`` guide, and draws from them.

The guide keeps each group's weights together with their precision:

    q = q(V) q(μ) q(B | all else) Π_i q(Ω_i) q(γ_i, W_i, Z_i)

B is the dense background, and the W_i make up the *sparse part* of the weights. Groups are in
solver order, in batches of one size. The *rotated tasks* are those of ``TaskRotation``.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from ...models._arrays import Blocks, namespace
from ...models._layout import Layout, in_model_order, scaled_roots
from ..conditionals.background import Eigenbasis
from ..data.regression import latent_given_weights
from ..numerics.solver import Covariance, TaskRotation
from .factors import Draws, GroupCovariances, QLoadings
from .scales import GridScales, derived_sites, draw_bins, draw_within_bins
from .task_specific_factors import TaskSpecificFactors


class LikelihoodMessages(NamedTuple):
    """These are the likelihood messages of a batch of G groups of one size.

    In a group's *coordinates* z, its prior given the variance v is N(0, vI). All that the data and
    the remaining groups say of it is the message exp(h·z − c·z²/2). So given v, each coordinate has
    the conditional posterior N(hs, s), where s = v/(1 + vc).
    """

    basis: np.ndarray  # a rotated task's weights are this times z, (G, P, size, size)
    precision: np.ndarray  # c, (G, P, size)
    linear: np.ndarray  # h, (G, P, size)

    def take(self, groups: slice | np.ndarray) -> "LikelihoodMessages":
        """Give the messages of only these groups."""
        return LikelihoodMessages(self.basis[groups], self.precision[groups], self.linear[groups])

    def weights(self, z: np.ndarray) -> np.ndarray:
        """Turn coordinates, (..., G, P, size), into the rotated tasks' weights, of that shape."""
        if z.shape[-1] == 1:
            return self.basis[..., 0] * z
        return (self.basis @ z[..., None])[..., 0]

    def posterior_variances(self, variances: np.ndarray) -> np.ndarray:
        """Give the posterior variances s, (..., G, P, size), for prior variances, (..., G or 1)."""
        v = variances[..., None, None]
        return v / (1 + v * self.precision)


def side_by_side(batches: list[np.ndarray]) -> np.ndarray:
    """Join an array for each batch of groups, (..., G, P, size), into one of (..., P, D)."""
    xp = namespace(*batches)
    by_task = []
    for batch in batches:
        *leading_shape, _, n_tasks, _ = batch.shape
        by_task.append(batch.swapaxes(-3, -2).reshape(*leading_shape, n_tasks, -1))
    return xp.concatenate(by_task, axis=-1)


class QBackground(NamedTuple):
    """This is q(B | the sparse part).

    It is the exact posterior of B, given a response whose noise is that of the task rotation.
    """

    eigenbasis: Eigenbasis  # the r principal components of the features
    variance: float  # v₀, the prior variance of the background
    response: np.ndarray  # of the rotated tasks along the principal components, P×r

    @property
    def feature_variances(self) -> np.ndarray:
        """Give the prior variance of each feature's background, (D,)."""
        return self.variance * self.eigenbasis.weights

    def covariance(self, tasks: TaskRotation, layout: Layout) -> Covariance:
        """Give the covariance of B, which does not depend on the sparse part."""
        variances = self.feature_variances
        spectrum = self.variance * self.eigenbasis.spectrum
        basis = self.eigenbasis.features.T * np.sqrt(variances)
        if len(spectrum) == len(variances):
            # At full rank, ``Covariance`` expects the rows of its basis to have length 1.
            basis = basis / np.sqrt(spectrum)[:, None]
        return Covariance(
            roots=scaled_roots(layout, variances),
            basis=basis,
            spectrum=spectrum,
            task_basis=tasks.backward,
            task_precision=1 / tasks.variances,
        )

    def mean(self, tasks: TaskRotation, sparse_part: np.ndarray) -> np.ndarray:
        """Give the mean of B given the sparse part. Both are (..., P, D), and not rotated."""
        residuals: Any = self.response - tasks.forward @ sparse_part @ self.eigenbasis.features
        rotated_mean = self.eigenbasis.mean(self.variance * np.asarray(tasks.variances), residuals)
        return np.asarray(tasks.backward) @ rotated_mean


def _draw_inverse_wishart(
    rng: np.random.Generator, dof: float, roots: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """Draw from InverseWishart(dof, RRᵀ) for each of the roots R, giving (*shape, G, size, size).

    Each matrix of the batch has its own scale. SciPy's ``invwishart`` takes a single scale, and so
    cannot draw the batch in one call.

    By Bartlett's decomposition, TTᵀ is Wishart(dof, I) if T is lower triangular, with standard
    normals below its diagonal and T_jj² ~ χ²(dof − j), counting j from 0. The draw is R(TTᵀ)⁻¹Rᵀ.
    """
    size = roots.shape[-1]
    bartlett = np.tril(rng.normal(size=(*shape, *roots.shape)), -1)
    chi_squares = rng.chisquare(dof - np.arange(size), bartlett.shape[:-1])
    bartlett += np.eye(size) * np.sqrt(chi_squares)[..., None]
    factor = np.linalg.solve(bartlett, np.broadcast_to(roots.mT, bartlett.shape))
    return factor.mT @ factor


@dataclasses.dataclass(frozen=True, eq=False)
class GroupFactors:
    """These are all the factors of the guide, apart from q(μ)."""

    messages: tuple[LikelihoodMessages, ...]  # the likelihood messages of each batch
    variances: np.ndarray  # v, the grid without its zero
    probabilities: np.ndarray  # of zero and of each v, (1 + points, Q)
    size: float  # γ = size/v, and Σ is this times the covariance that ``tasks`` diagonalises
    tasks: TaskRotation
    roots: Blocks  # of ⟨Ω_i⁻¹⟩⁻¹
    group_covariances: GroupCovariances
    loadings: QLoadings
    residual: np.ndarray  # Σ − VVᵀ = τC
    tau: float
    background: QBackground | None
    task_specific: TaskSpecificFactors | None = None

    @property
    def _mean_variances(self) -> np.ndarray:
        """Give a weight's variance at each point of the grid, averaged over the tasks."""
        return self.variances * float(self.tasks.mean_variance)

    def marginal_scales(self, group_order: np.ndarray) -> GridScales:
        """Give q(γ) alone, in model order. Unlike the messages, it holds nothing of XᵀX."""
        probabilities = self.probabilities
        if self.task_specific is not None:
            probabilities = self.task_specific.counted_on_grid(probabilities, self._mean_variances)
        return GridScales(
            variances=self._mean_variances,
            probabilities=np.asarray(in_model_order(probabilities, group_order)),
            task_variance=self.size * float(self.tasks.mean_variance),
        )

    def latent_given_weights(self) -> tuple[np.ndarray, np.ndarray]:
        """Give S_Z and H, for which q(Z_i | W_i, γ_i) = MN(H W_i, S_Z, ⟨Ω_i⁻¹⟩⁻¹/γ_i)."""
        mean, covariance = self.loadings
        n_tasks = len(mean)
        weighted_mean = np.linalg.solve(self.residual, mean)
        gram = mean.T @ weighted_mean + n_tasks * covariance / self.tau  # ⟨Vᵀ(τC)⁻¹V⟩
        latent_covariance, gain = latent_given_weights(weighted_mean, gram, 1.0)
        return np.asarray(latent_covariance), np.asarray(gain)

    def draw_jointly(
        self, rng: np.random.Generator, layout: Layout, shape: tuple[int, ...]
    ) -> tuple[np.ndarray, Draws]:
        """Draw the shrunk columns of W, (*shape, P, D), together with the sites above them."""
        bins = draw_bins(rng, self.probabilities, shape)
        variances = np.append(0, self.variances)[bins]
        weights, latent = self._draw_given_variances(rng, layout, variances)
        if self.task_specific is not None:
            effects, bins = self.task_specific.draw(
                rng, bins, self.probabilities[0], self._mean_variances
            )
            weights += side_by_side(effects)

        gamma = self.size / draw_within_bins(rng, self.variances, bins)
        sites = {"gamma": np.asarray(in_model_order(gamma, layout.group_order))}
        for q in self.group_covariances:
            if q is not None:
                omega = _draw_inverse_wishart(rng, float(q.dof), np.asarray(q.root), shape)
                sites[f"Omega_{q.size}"] = omega
        if self.loadings.mean.size:
            sites["V"] = self._draw_loadings(rng, shape)
            sites["Z"] = np.asarray(in_model_order(latent, layout.order))

        if self.background is not None:
            covariance = self.background.covariance(self.tasks, layout)
            deviations = np.asarray(covariance.color(rng.normal(size=weights.shape)))
            weights += self.background.mean(self.tasks, weights)
            weights += deviations * np.sqrt(self.background.feature_variances)
        return weights, sites | derived_sites(sites, layout, self.residual)

    def _draw_given_variances(
        self, rng: np.random.Generator, layout: Layout, variances: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw the sparse part, (..., P, D), and Z, (..., K, D), given each group's v, (..., Q)."""
        latent_covariance, gain = self.latent_given_weights()
        latent_root = np.linalg.cholesky(latent_covariance)
        batch_ends = np.cumsum([n_groups for n_groups, _ in layout.shapes])
        variances_by_batch = np.split(variances, batch_ends[:-1], axis=-1)

        rotated_weights = []
        latent_deviations = []
        for messages, root, v in zip(self.messages, self.roots, variances_by_batch, strict=True):
            s = messages.posterior_variances(v)
            z = messages.linear * s + rng.normal(0, np.sqrt(s))
            rotated_weights.append(messages.weights(z))

            noise = rng.normal(size=(*v.shape, len(latent_root), root.shape[1])) @ root.mT
            latent_deviations.append(latent_root @ noise * np.sqrt(v / self.size)[..., None, None])

        weights = np.asarray(self.tasks.backward) @ side_by_side(rotated_weights)
        if not len(gain):
            return weights, gain @ weights  # K is 0, so Z is empty
        return weights, gain @ weights + side_by_side(latent_deviations)

    def _draw_loadings(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """Draw from q(V) = MN(M_V, C, S_V), (*shape, P, K)."""
        mean, covariance = self.loadings
        noise = rng.normal(size=(*shape, *mean.shape)) @ np.linalg.cholesky(covariance).T
        return mean + np.linalg.cholesky(self.residual / self.tau) @ noise
