"""This module holds what the ``"groups"`` guide says of task-specific effects, and draws from it.

``conditionals/task_specific.py`` defines these effects and their *components*. A group that has
such an effect has no shared effect, so the guide counts that case under the variance v = 0.
"""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Blocks


class BatchComponents(NamedTuple):
    """These are the n components of a batch of groups of one size, sorted by group.

    Each is a product over the original tasks, less the case in which no task takes part.
    """

    groups: np.ndarray  # within the batch, (n,)
    rate_indices: np.ndarray  # (n,)
    variance_indices: np.ndarray  # (n,)
    log_bayes_factors: np.ndarray  # (n,)
    probabilities: np.ndarray  # under q, (n,)
    takes_part: np.ndarray  # the probability of each task under the product, (n, P)
    nonempty: np.ndarray  # the probability under the product that some task takes part, (n,)
    mean: np.ndarray  # of the weights of a task that takes part, (n, P, size)
    variance: np.ndarray  # of those weights along the task's eigenvectors, (n, P, size)

    def take(self, components: slice | np.ndarray) -> "BatchComponents":
        """Give only these components."""
        return BatchComponents(*(values[components] for values in self))

    def task_probabilities(self) -> np.ndarray:
        """Give the probability of each component and each task together, (n, P)."""
        return self.takes_part * (self.probabilities / self.nonempty)[:, None]

    def slices_by_group(self) -> dict[int, slice]:
        """Give the components of each group that has any."""
        groups, starts, counts = np.unique(self.groups, return_index=True, return_counts=True)
        return dict(zip(groups.tolist(), map(slice, starts, starts + counts), strict=True))

    def totals(self, values: np.ndarray, n_groups: int) -> np.ndarray:
        """Add up values, (n, ...), within each group, to give (G, ...)."""
        totals = np.zeros((n_groups, *values.shape[1:]))
        starts = np.flatnonzero(np.diff(self.groups, prepend=-1))
        totals[self.groups[starts]] = np.add.reduceat(values, starts)
        return totals


def draw_subsets(rng: np.random.Generator, takes_part: np.ndarray) -> np.ndarray:
    """Draw which tasks take part, with these probabilities, given that some do, (draws, P).

    The first task to take part is drawn first. The later tasks are then independent.
    """
    n_draws, n_tasks = takes_part.shape
    has_begun = 1 - np.cumprod(1 - takes_part, axis=1)
    uniforms = rng.random((n_draws, 1)) * has_begun[:, -1:]
    first_task = (has_begun < uniforms).sum(1, keepdims=True)
    tasks = np.arange(n_tasks)
    is_later_part = (tasks > first_task) & (rng.random(takes_part.shape) < takes_part)
    return (tasks == first_task) | is_later_part


class TaskSpecificFactors(NamedTuple):
    """These are the task-specific components of all the groups."""

    components: tuple[BatchComponents, ...]  # for each batch
    eigenvectors: Blocks  # of each group's information in each task, (G, P, size, size)
    slab_variances: np.ndarray  # the prior variance for each of the ``variance_indices``

    def _by_batch(self) -> list[tuple[int, BatchComponents, np.ndarray]]:
        """List the first group of each batch, with its components and its eigenvectors."""
        first_groups = np.cumsum([0, *map(len, self.eigenvectors)])[:-1]
        eigenvectors = map(np.asarray, self.eigenvectors)
        return list(zip(first_groups.tolist(), self.components, eigenvectors, strict=True))

    def take(self, batches: dict[int, np.ndarray]) -> "TaskSpecificFactors":
        """Keep only some groups, which are listed by their positions within each batch."""
        components = []
        for batch, groups in batches.items():
            kept = self.components[batch].take(np.isin(self.components[batch].groups, groups))
            components.append(kept._replace(groups=groups.searchsorted(kept.groups)))
        eigenvectors = tuple(self.eigenvectors[batch][groups] for batch, groups in batches.items())
        return TaskSpecificFactors(tuple(components), eigenvectors, self.slab_variances)

    def means(self) -> list[np.ndarray]:
        """Give what the effects add to the mean of each batch's weights, (G, P, size)."""
        return [
            batch.totals(batch.task_probabilities()[..., None] * batch.mean, len(eigenvectors))
            for _, batch, eigenvectors in self._by_batch()
        ]

    def _nearest_bins(self, components: BatchComponents, grid: np.ndarray) -> np.ndarray:
        """Give the bin of the grid that has each component's mean variance over the tasks."""
        proportions = components.takes_part.mean(1) / components.nonempty
        mean_variances = self.slab_variances[components.variance_indices] * proportions
        return 1 + np.abs(np.log(mean_variances[:, None] / grid)).argmin(1)

    def counted_on_grid(self, probabilities: np.ndarray, grid: np.ndarray) -> np.ndarray:
        """Move each component's probability from the bin of zero to its nearest bin of the grid."""
        probabilities = probabilities.copy()
        for first_group, components, _ in self._by_batch():
            groups = first_group + components.groups
            bins = self._nearest_bins(components, grid)
            np.add.at(probabilities, (bins, groups), components.probabilities)
            np.subtract.at(probabilities[0], groups, components.probabilities)
        return probabilities.clip(0)

    def draw(
        self,
        rng: np.random.Generator,
        bins: np.ndarray,
        zero_probabilities: np.ndarray,
        grid: np.ndarray,
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Draw the effects of the groups whose ``bins``, (..., Q), are that of zero.

        ``zero_probabilities`` are those of that bin, (Q,). Return each batch's weights,
        (..., G, P, size), and the bins with each effect counted in its nearest bin of the grid.
        """
        bins = bins.copy()
        weights_by_batch = []
        for first_group, components, eigenvectors in self._by_batch():
            weights = np.zeros((*bins.shape[:-1], *eigenvectors.shape[:-1]))
            for group, of_group in components.slices_by_group().items():
                group_bins = bins[..., first_group + group]
                candidates = components.take(of_group)
                uniforms = rng.random(group_bins.shape) * zero_probabilities[first_group + group]
                choices = candidates.probabilities.cumsum().searchsorted(uniforms)
                has_effect = (group_bins == 0) & (choices < len(candidates.groups))

                drawn = candidates.take(choices[has_effect])
                coordinates = rng.normal(0, np.sqrt(drawn.variance))
                values = drawn.mean + np.matvec(eigenvectors[group], coordinates)
                takes_part = draw_subsets(rng, drawn.takes_part)[..., None]
                weights[..., group, :, :][has_effect] = np.where(takes_part, values, 0)
                group_bins[has_effect] = self._nearest_bins(drawn, grid)
            weights_by_batch.append(weights)
        return weights_by_batch, bins
