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
from ..numerics.grid import bin_edges
from ..numerics.solver import Covariance, TaskRotation
from .below_grid import GammaPrior
from .chosen_groups import ChosenGroups
from .factors import Draws, GroupCovariances, QLoadings, take_covariances
from .scales import GammaDraws, GridScales, derived_sites, draw_bins, draw_gamma
from .task_specific_factors import TaskSpecificFactors
from .weights import GaussianWeights, material_shift

# The data cannot detect a prior variance v for which vc is under this.
_UNDETECTABLE_SIGNAL = 1e-3
# This keeps the information of a constant feature from being divided by.
_TINY = 1e-300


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


class DrawnEffects(NamedTuple):
    """These are draws of the task-specific effects, in solver order."""

    has_effect: np.ndarray  # (chain, draw, Q)
    weights: np.ndarray  # (chain, draw, P, D)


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

    def covariance(self, tasks: TaskRotation, layout: Layout | None = None) -> Covariance:
        """Give the covariance of B, which does not depend on the sparse part.

        Its roots have the blocks of ``layout``, or else a block for each feature.
        """
        variances = self.feature_variances
        roots: Blocks = (np.sqrt(variances)[:, None, None],)
        if layout is not None:
            roots = scaled_roots(layout, variances)
        spectrum = self.variance * self.eigenbasis.spectrum
        basis = self.eigenbasis.features.T * np.sqrt(variances)
        if len(spectrum) == len(variances):
            # At full rank, ``Covariance`` expects the rows of its basis to have length 1.
            basis = basis / np.sqrt(spectrum)[:, None]
        return Covariance(
            roots=roots,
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

    def reaction(self, tasks: TaskRotation, change: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Give the change in these columns of that mean, for a change in their sparse part."""
        eigenbasis = self.eigenbasis._replace(
            features=self.eigenbasis.features[columns], weights=self.eigenbasis.weights[columns]
        )
        without_response = QBackground(eigenbasis, self.variance, np.zeros_like(self.response))
        return without_response.mean(tasks, change)

    def draw_deviations(
        self,
        rng: np.random.Generator,
        tasks: TaskRotation,
        columns: np.ndarray,
        shape: tuple[int, ...],
    ) -> np.ndarray:
        """Draw these columns of B less that mean, with the shape (chain, draw, P, columns)."""
        zeros = np.zeros((len(tasks.variances), len(self.feature_variances)))
        centred = GaussianWeights(zeros, self.covariance(tasks), zeros[:, :0])
        return centred.draw_columns(rng, columns, shape[0] * shape[1]).reshape(shape)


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

    def draw_scale_factors(self, rng: np.random.Generator, n_draws: int) -> np.ndarray:
        """Draw the factor by which Σ and Ω_i make each group's scale exceed the grid's, (draws, Q).

        It is tr Ω_i/D_i, times tr Σ/P over the value that the grid assumes.
        """
        task_variance = np.full(n_draws, np.diag(self.residual).mean())
        if self.loadings.mean.size:
            task_variance += (self._draw_loadings(rng, (n_draws,)) ** 2).sum(-1).mean(-1)
        task_factors = task_variance / (self.size * float(self.tasks.mean_variance))
        by_batch = []
        for q, root in zip(self.group_covariances, self.roots, strict=True):
            if q is None:
                by_batch.append(np.ones((n_draws, len(root))))
            else:
                omega = _draw_inverse_wishart(rng, float(q.dof), np.asarray(q.root), (n_draws,))
                by_batch.append(np.einsum("...aa", omega) / q.size)
        return task_factors[:, None] * np.hstack(by_batch)

    def latent_given_weights(self) -> tuple[np.ndarray, np.ndarray]:
        """Give S_Z and H, for which q(Z_i | W_i, γ_i) = MN(H W_i, S_Z, ⟨Ω_i⁻¹⟩⁻¹/γ_i)."""
        mean, covariance = self.loadings
        n_tasks = len(mean)
        weighted_mean = np.linalg.solve(self.residual, mean)
        gram = mean.T @ weighted_mean + n_tasks * covariance / self.tau  # ⟨Vᵀ(τC)⁻¹V⟩
        latent_covariance, gain = latent_given_weights(weighted_mean, gram, 1.0)
        return np.asarray(latent_covariance), np.asarray(gain)

    def take(self, chosen: ChosenGroups) -> "GroupFactors":
        """Give the factors of the sparse part of only some groups."""
        batches = chosen.batches
        return dataclasses.replace(
            self,
            messages=tuple(self.messages[batch].take(rows) for batch, rows in batches.items()),
            probabilities=self.probabilities[:, chosen.positions],
            roots=tuple(self.roots[batch][rows] for batch, rows in batches.items()),
            group_covariances=take_covariances(self.group_covariances, batches),
            background=None,
            task_specific=None if self.task_specific is None else self.task_specific.take(batches),
        )

    def sparse_mean(self) -> np.ndarray:
        """Give the mean of the sparse part, P×D."""
        batch_ends = np.cumsum([len(messages.linear) for messages in self.messages])
        probabilities_by_batch = np.split(self.probabilities[1:], batch_ends[:-1], axis=1)
        rotated_means = []
        for messages, probabilities in zip(self.messages, probabilities_by_batch, strict=True):
            mean_s = sum(
                of_point[:, None, None] * messages.posterior_variances(v[None])
                for v, of_point in zip(self.variances, probabilities, strict=True)
            )
            rotated_means.append(messages.weights(messages.linear * mean_s))
        mean = np.asarray(self.tasks.backward) @ side_by_side(rotated_means)
        if self.task_specific is not None:
            mean += side_by_side(self.task_specific.means())
        return mean

    def draw_gamma(
        self, rng: np.random.Generator, layout: Layout, shape: tuple[int, ...], prior: GammaPrior
    ) -> tuple[GammaDraws, DrawnEffects | None]:
        """Draw each group's γ in model order, with any task-specific effects.

        Such an effect is shown by the γ that gives its mean variance over the tasks.
        """
        bins = draw_bins(rng, self.probabilities, shape)
        effects = None
        if self.task_specific is not None:
            weights, bins_with_effects = self.task_specific.draw(
                rng, bins, self.probabilities[0], self._mean_variances
            )
            effects = DrawnEffects(bins_with_effects != bins, side_by_side(weights))
            bins = bins_with_effects
        bins = np.asarray(in_model_order(bins, layout.group_order))
        return draw_gamma(rng, self.variances / self.size, bins, prior), effects

    def draw_given_gamma(
        self,
        rng: np.random.Generator,
        layout: Layout,
        gamma: GammaDraws,
        effects: DrawnEffects | None = None,
    ) -> tuple[np.ndarray, Draws]:
        """Draw the sparse part, (chain, draw, P, D), and give it with all the sites above it."""
        shape = gamma.log_gamma.shape[:-1]
        variances = self.size * gamma.variance[..., layout.group_order]
        if effects is not None:
            variances[effects.has_effect] = 0
        weights, latent = self._draw_given_variances(rng, layout, variances)
        if effects is not None:
            weights += effects.weights

        sites = {"gamma": gamma.gamma, "log_gamma": gamma.log_gamma}
        for q in self.group_covariances:
            if q is not None:
                omega = _draw_inverse_wishart(rng, float(q.dof), np.asarray(q.root), shape)
                sites[f"Omega_{q.size}"] = omega
        if self.loadings.mean.size:
            sites["V"] = self._draw_loadings(rng, shape)
            sites["Z"] = np.asarray(in_model_order(latent, layout.order))
        sites |= derived_sites(sites, layout, self.residual)
        return weights, sites | {"scale": np.where(gamma.is_on, sites["scale"], 0.0)}

    def complete_weights(
        self,
        rng: np.random.Generator,
        chosen: ChosenGroups,
        sparse_part: np.ndarray,
        sparse_mean: np.ndarray,
        reported_mean: np.ndarray,
    ) -> np.ndarray:
        """Add any background to draws of some groups' sparse part, and give them the reported mean.

        The background reacts to the sparse part of these groups. The other groups are held at their
        means. Selection can have moved the reported mean of collinear features from that of q.
        """
        if self.background is None:
            std = sparse_part.std((0, 1))
            return sparse_part + material_shift(reported_mean - sparse_mean, std)
        background = self.background
        deviations = sparse_part - sparse_mean
        deviations += background.reaction(self.tasks, deviations, chosen.columns)
        deviations += background.draw_deviations(rng, self.tasks, chosen.columns, deviations.shape)
        return reported_mean + deviations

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
            # The guide takes a variance below the grid for zero, even where a huge Ω_i would make
            # it detectable. So for W it is limited to what the data cannot detect.
            undetectable = _UNDETECTABLE_SIGNAL / (messages.precision.max((1, 2)) + _TINY)
            is_below_grid = v < np.exp(bin_edges(self.variances)[0])
            s = messages.posterior_variances(np.where(is_below_grid, v.clip(0, undetectable), v))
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
