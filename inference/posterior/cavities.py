"""This module draws W under EP, given each group's variance.

Given that variance, a group's weights have the normal conditional of its *tilted distribution*,
which is the group's cavity times its exact prior. So a null weight is heavy-tailed, and large only
when its scale is. The tilted distributions say nothing of how groups covary. That comes from the
Gaussian of EP's linear stage, which serves as a copula in two ways.

- The standardised deviations z of a Gaussian draw are the noise of the conditionals.
- Along the direction in which a group's mean grows with its variance, the group's draws are put in
  the order of the Gaussian's. If two collinear features compete for one effect, then one tends to
  be on when the other is off.

Reordering leaves the distribution of each group as it was. Arrays here are in solver order, with
all the chains along a single axis of n draws.
"""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array
from ..conditionals.task_specific import Columns
from ..numerics.solver import TaskRotation
from .task_specific_factors import draw_subsets
from .weights import GaussianWeights, material_shift

# This keeps a variance or a length of zero from being divided by.
_TINY = 1e-300


class SpecificEffects(NamedTuple):
    """These are the m task-specific components of the tilted distributions, sorted by group."""

    groups: np.ndarray  # (m,)
    sizes: np.ndarray  # of each component's group, (m,)
    bins: np.ndarray  # the bin of the grid in which each is counted, (m,)
    probabilities: np.ndarray  # (m,)
    takes_part: np.ndarray  # the probability of each task, before requiring that some do, (P, m)
    mean: np.ndarray  # of a weight whose task takes part, (P, the components' columns)
    variance: np.ndarray  # likewise

    def take(self, groups: np.ndarray) -> "SpecificEffects":
        """Give the components of these groups, which are increasing, and renumber the groups."""
        kept = np.flatnonzero(np.isin(self.groups, groups))
        columns = Columns.of(kept, self.sizes).indices
        return SpecificEffects(
            groups=groups.searchsorted(self.groups[kept]),
            sizes=self.sizes[kept],
            bins=self.bins[kept],
            probabilities=self.probabilities[kept],
            takes_part=self.takes_part[:, kept],
            mean=self.mean[:, columns],
            variance=self.variance[:, columns],
        )

    def by_bin(self, shape: tuple[int, ...]) -> np.ndarray:
        """Add up the probabilities by bin and group, (bins, G)."""
        totals = np.zeros(shape)
        np.add.at(totals, (self.bins, self.groups), self.probabilities)
        return totals

    def posterior_mean(self, sizes: np.ndarray) -> np.ndarray:
        """Give what the components add to the mean of the weights, (P, C)."""
        nonempty = 1 - np.prod(1 - self.takes_part, axis=0)
        by_task = self.takes_part * self.probabilities / (nonempty + _TINY)
        columns = Columns.of(self.groups, sizes)
        total = np.zeros((sizes.sum(), len(by_task)))
        np.add.at(total, columns.indices, (columns.repeated(by_task) * self.mean).T)
        return total.T

    def draw(
        self,
        rng: np.random.Generator,
        bins: np.ndarray,
        probabilities: np.ndarray,
        sizes: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Draw a component and its tasks, or no component, given each group's bin, (n, G).

        Return whether there is one, (n, G), and the weights' means and standard deviations given
        it, (n, P, C). ``probabilities`` are those of the bins, (bins, G).
        """
        in_bins = self.by_bin(probabilities.shape)
        all_groups = np.arange(len(sizes))
        uniforms = rng.random(bins.shape) * probabilities[bins, all_groups]
        has_effect = uniforms < in_bins[bins, all_groups]
        draws, groups = np.nonzero(has_effect)

        order = np.lexsort((self.groups, self.bins))
        before_bin = in_bins.cumsum().reshape(in_bins.shape) - in_bins
        positions = before_bin[bins[draws, groups], groups] + uniforms[draws, groups]
        components = order[self.probabilities[order].cumsum()[:-1].searchsorted(positions)]

        source = Columns.of(components, self.sizes)
        takes_part = source.repeated(draw_subsets(rng, self.takes_part[:, components].T).T)
        places = (source.repeated(draws), slice(None), Columns.of(groups, sizes).indices)
        mean, std = np.zeros((2, len(bins), len(self.mean), sizes.sum()))
        mean[places] = np.where(takes_part, self.mean[:, source.indices], 0).T
        std[places] = np.where(takes_part, np.sqrt(self.variance[:, source.indices]), 0).T
        return has_effect, mean, std


class Cavities(NamedTuple):
    """These are the cavities exp(hw − cw²/2) of the sparse part of each rotated weight."""

    precision: np.ndarray  # c, (pools, D); the last pool stands for all the remaining tasks
    weighted_mean: np.ndarray  # h, P×D
    background_variances: np.ndarray  # v₀a_j, (D,)
    tasks: TaskRotation
    specific: SpecificEffects | None
    # For each group in model order, the first of the duplicates that EP fitted as one with it.
    first_duplicates: np.ndarray | None

    def take(self, groups: np.ndarray, columns: np.ndarray) -> "Cavities":
        """Give the cavities of these groups, which have these columns, with a row for each task."""
        pool_of_task = np.minimum(np.arange(len(self.weighted_mean)), len(self.precision) - 1)
        return self._replace(
            precision=self.precision[:, columns][pool_of_task],
            weighted_mean=self.weighted_mean[:, columns],
            background_variances=self.background_variances[columns],
            specific=None if self.specific is None else self.specific.take(groups),
        )

    @property
    def _background(self) -> tuple[np.ndarray, np.ndarray]:
        """Give each rotated weight's background variance u₀, and r = 1 − u₀c, (P, C) each."""
        u = np.outer(self.tasks.variances, self.background_variances)
        return u, (1 - u * self.precision).clip(0)

    def conditionals(self, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the rotated weights' means and variances, (n, P, C), for these scales, (n, C).

        With the prior variance u and s = u/(1 + uc), they are h(rs + u₀) and r²s + ru₀.
        """
        relative_variances = self.tasks.variances / self.tasks.mean_variance
        u = scale[:, None] * np.asarray(relative_variances)[:, None]
        s = u / (1 + u * self.precision)
        background_variance, r = self._background
        total = r * s + background_variance
        return self.weighted_mean * total, r * total

    def from_sparse_part(self, weights: np.ndarray) -> np.ndarray:
        """Give what a sparse part adds to the rotated weights, once the background has reacted."""
        return self._background[1] * (self.tasks.forward @ weights)

    def posterior_mean(
        self, grid: np.ndarray, probabilities: np.ndarray, sizes: np.ndarray
    ) -> np.ndarray:
        """Give the mean of the rotated weights, (P, C), from the grid of scales and its bins."""
        from_specific: np.ndarray | float = 0.0
        if self.specific is not None:
            in_bins = self.specific.by_bin(probabilities.shape)
            probabilities = probabilities - in_bins
            probabilities[0] += in_bins.sum(0)
            from_specific = self.from_sparse_part(self.specific.posterior_mean(sizes))
        means, _ = self.conditionals(np.append(0, grid)[:, None])
        return np.einsum("gpc,gc->pc", means, probabilities.repeat(sizes, axis=1)) + from_specific


def linear_stage_std(weights: GaussianWeights, columns: np.ndarray) -> np.ndarray:
    """Give the standard deviations of these columns' rotated weights, uncorrected, (P, C)."""
    covariance = weights.covariance
    alpha, beta = covariance.gains()
    (site_stds,) = covariance.roots
    variance = alpha[:, None] + beta @ covariance.basis[:, columns] ** 2
    floor = np.finfo(float).eps * alpha[:, None] + _TINY
    return np.sqrt(np.maximum(variance, floor)) * site_stds[columns, 0, 0]


def _matching_order(values: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Give the order of each column of ``values`` in which it has the ranks of ``targets``."""
    order = np.empty(values.shape, int)
    np.put_along_axis(order, targets.argsort(0), values.argsort(0), axis=0)
    return order


class TiltedDraws(NamedTuple):
    """These are draws of some groups' weights."""

    weights: np.ndarray  # (n, P, C)
    order: np.ndarray  # the draw of the scales that goes with each of them, (n, G)


def draw_given_scales(
    rng: np.random.Generator,
    cavities: Cavities,
    sizes: np.ndarray,
    scale: np.ndarray,
    effects: tuple[np.ndarray, np.ndarray, np.ndarray] | None,
    deviations: np.ndarray,
    gaussian_std: np.ndarray,
    *,
    may_reorder: bool,
) -> TiltedDraws:
    """Draw the weights of G groups of these sizes, given draws of their scales, (n, G).

    ``effects`` is from ``SpecificEffects.draw``. ``deviations`` are the Gaussian's draws less its
    mean, (n, P, C), and ``gaussian_std`` is from ``linear_stage_std``. Draws of the scales may be
    reordered only if the groups' scales are independent of each other.
    """
    columns = Columns.of(np.arange(len(sizes)), sizes)
    backward = np.asarray(cavities.tasks.backward)
    if effects is not None:
        has_effect, effect_mean, effect_std = effects
        scale = np.where(has_effect, 0, scale)
    mean, variance = cavities.conditionals(columns.repeated(scale))
    std = np.sqrt(variance)
    if effects is not None:
        mean += cavities.from_sparse_part(effect_mean)
        variance += cavities.tasks.forward**2 @ effect_std**2
    z = cavities.tasks.forward @ deviations / gaussian_std

    def inner(direction: np.ndarray, values: Array) -> np.ndarray:
        return columns.sums(np.einsum("pc,...pc->...c", direction, values))

    order = np.broadcast_to(np.arange(len(scale))[:, None], scale.shape)
    if may_reorder:
        direction = cavities.weighted_mean * gaussian_std
        direction /= columns.repeated(np.sqrt(inner(direction, direction)) + _TINY)
        along = inner(direction, z)
        # This noise takes the place of z along the direction, and is independent of the scales.
        noise = rng.normal(size=along.shape) * np.sqrt((along**2).mean(0))
        drawn_along = inner(direction / gaussian_std, mean)
        drawn_along += noise * inner(direction**2 / gaussian_std, np.sqrt(variance))
        order = _matching_order(drawn_along, along)
        z += direction * columns.repeated(np.take_along_axis(noise, order, 0) - along)[:, None]

    def reordered(values: np.ndarray) -> np.ndarray:
        return np.take_along_axis(values, columns.repeated(order)[:, None], axis=0)

    rotated = reordered(mean)
    if effects is not None:
        z_by_task = backward @ z / np.linalg.norm(backward, axis=1, keepdims=True)
        rotated += cavities.from_sparse_part(reordered(effect_std) * z_by_task)
        # A task-specific effect has used z, so its background needs other noise.
        has_used_z = reordered(columns.repeated(has_effect)[:, None])
        z = np.where(has_used_z, rng.normal(size=z.shape), z)
    return TiltedDraws(backward @ (rotated + reordered(std) * z), order)


def shift_to_reported_mean(
    cavities: Cavities, reported_mean: np.ndarray, tilted_mean: np.ndarray, gaussian_std: np.ndarray
) -> np.ndarray:
    """Give what must be added to the draws, (P, C). ``tilted_mean`` is of the rotated weights."""
    backward = np.asarray(cavities.tasks.backward)
    std = np.sqrt(backward**2 @ gaussian_std**2)
    return material_shift(reported_mean - backward @ tilted_mean, std)
