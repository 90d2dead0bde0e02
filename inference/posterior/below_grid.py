"""This module draws γ for the groups whose variance is below the grid.

The data cannot tell such a variance from zero, so the likelihood is flat there. The posterior is
then the prior's own tail. That tail is tabulated at nodes of ln γ, and its log density is taken to
be linear between them, which is exact for a power law.

The GIG family and the usual spike and slab need only NumPy. Any other density loads JAX.
"""

from typing import Any, NamedTuple

import numpy as np

from ...models._hierarchy import Groups, gig_parameters, inclusion, precision
from ...models._hyperparameters import learnt_ranges, with_values
from ...models._structure import Annotations
from ...models.priors import (
    DescribedPrior,
    Prior,
    SpikeAndSlab,
    family_of,
    has_closed_forms,
    parts_of,
)
from ..numerics.backend import JAX

# The density is evaluated at these distances in ln γ from the end of the grid, which reach 250.
_TAIL_DISTANCES = 2 * np.sinh(0.05 * np.arange(111))
# Further out γ would overflow, so the tail goes on as the power law that it has reached.
_FAR_DISTANCES = 10.0 ** np.arange(3, 9)
# A whole slab is tabulated at these distances, which span the grid and some way to each side.
_SLAB_DISTANCES = np.linspace(-40, 20, 241)

# A log density is floored this far below its peak, so that it is finite outside the support.
_MAX_LOG_DROP = 1e4
# Between two nodes, a log density is taken to change by at least this, which is divided by.
_MIN_LOG_CHANGE = 1e-12

# This many groups are handled at a time, and as many draws as give about this many distributions.
_CHUNK_SIZE = 5000


class GammaPrior(NamedTuple):
    """This is the declared prior of some groups' γ, with a sampler's draws of what it learns."""

    prior: Prior
    groups: Groups
    hyperparameters: dict[str, np.ndarray]  # each is (draws,)
    annotations: Annotations | None = None
    slopes: np.ndarray | None = None  # of the standardised annotations, (draws, annotations)

    @property
    def has_density(self) -> bool:
        """Say whether each group has a density of its own, which can be evaluated."""
        if isinstance(self.prior, DescribedPrior) or family_of(self.prior) == "coupled":
            return False
        return learnt_ranges(self.prior).keys() <= self.hyperparameters.keys()

    @property
    def varies_by_draw(self) -> bool:
        """Say whether a sampler has drawn anything on which the prior depends."""
        return bool(self.hyperparameters) or self.slopes is not None

    def take(self, groups: np.ndarray) -> "GammaPrior":
        """Give the prior of only these groups."""
        annotations = self.annotations
        if annotations is not None:
            annotations = annotations._replace(values=annotations.values[groups])
        return self._replace(groups=self.groups.take(groups), annotations=annotations)

    def parts(self) -> list[tuple[np.ndarray, "GammaPrior"]]:
        """List the groups of each part of a ``ByGroup``, with their prior."""
        part_of_group = self.groups.parts
        if part_of_group is None:
            return [(np.arange(len(self.groups.sizes)), self)]
        parts = []
        for index, (prefix, part) in enumerate(parts_of(self.prior).items()):
            groups = np.flatnonzero(part_of_group == index)
            hyperparameters = {
                name.removeprefix(prefix): values
                for name, values in self.hyperparameters.items()
                if name.startswith(prefix)
            }
            of_part = self.take(groups)._replace(prior=part, hyperparameters=hyperparameters)
            parts.append((groups, of_part._replace(groups=of_part.groups._replace(parts=None))))
        return parts

    def classes(self) -> tuple["GammaPrior", np.ndarray]:
        """Give the prior of one group of each class that shares a prior, and each group's class."""
        annotation_values = None if self.annotations is None else self.annotations.values
        attributes = [self.groups.sizes, self.groups.weights, annotation_values]
        table = np.column_stack([values for values in attributes if values is not None])
        _, first, class_of_group = np.unique(table, axis=0, return_index=True, return_inverse=True)
        return self.take(first), class_of_group

    def at(self, draw: int) -> tuple[Prior, Groups]:
        """Give the prior at one draw's hyperparameters, and the groups with its prior weights."""
        values = {name: float(draws[draw]) for name, draws in self.hyperparameters.items()}
        groups = self.groups
        if self.annotations is not None and self.slopes is not None:
            weights = self.annotations.weights(groups.weights, self.slopes[draw])
            groups = groups._replace(weights=weights)
        return with_values(self.prior, values), groups


def _closed_form_log_density(prior: Prior, groups: Groups, log_gamma: np.ndarray) -> np.ndarray:
    """Give the log density of ln γ, (groups, nodes). That of a GIG lacks its constant."""
    if isinstance(prior, SpikeAndSlab):
        assert prior.scale is not None
        log_density = -((log_gamma + 2 * np.log(prior.scale)) ** 2 + np.log(2 * np.pi)) / 2
    else:
        omega, chi, phi = (np.reshape(value, (-1, 1)) for value in gig_parameters(prior, groups))
        log_density = omega * log_gamma - (chi * np.exp(-log_gamma) + phi * np.exp(log_gamma)) / 2
    return np.broadcast_to(log_density, (len(groups.sizes), len(log_gamma)))


def _log_densities_by_jax(
    priors: list[tuple[Prior, Groups]], names: list[str], log_gamma: np.ndarray
) -> np.ndarray:
    """Evaluate priors that differ in the hyperparameters of these names, and in prior weights."""
    import jax
    import jax.numpy as jnp

    prior, groups = priors[0]

    def log_density(draw: Any) -> Any:
        _, values, weights = draw
        traced_groups = Groups(groups.n_tasks, jnp.asarray(groups.sizes), weights)
        distribution: Any = precision(with_values(prior, values), traced_groups)
        gamma = jnp.exp(log_gamma[:, None] + jnp.zeros(len(groups.sizes)))
        of_log_gamma = distribution.log_prob(gamma) + log_gamma[:, None]
        is_valid = distribution.support(gamma) & jnp.isfinite(of_log_gamma)
        return jnp.where(is_valid, of_log_gamma, -jnp.inf).T

    values = {name: np.array([getattr(each, name) for each, _ in priors]) for name in names}
    weights = None if groups.weights is None else np.array([each.weights for _, each in priors])
    with JAX.running(0):
        draws = (np.arange(len(priors)), values, weights)
        return np.array(JAX.run_once(jax.vmap(log_density), draws))


def _log_densities(priors: list[tuple[Prior, Groups]], names: list[str], nodes: Any) -> np.ndarray:
    """Give the log density of ln γ at the nodes, with a row for each prior and each group."""
    prior, _ = priors[0]
    if has_closed_forms(prior) or type(prior).precision is SpikeAndSlab.precision:
        return np.vstack([_closed_form_log_density(*each, nodes) for each in priors])
    return np.vstack(list(_log_densities_by_jax(priors, names, nodes)))


class _Table(NamedTuple):
    """These are densities, one in each row, whose logarithms are linear between the nodes."""

    nodes: np.ndarray
    log_changes: np.ndarray  # across each segment, (rows, nodes − 1)
    cumulative: np.ndarray  # the probability up to the end of each segment, (rows, nodes − 1)
    log_totals: np.ndarray  # the logarithm of each density's integral, (rows,)

    @classmethod
    def of(cls, nodes: np.ndarray, log_densities: np.ndarray) -> "_Table":
        peaks = log_densities.max(1, keepdims=True)
        relative = np.maximum(log_densities - np.nan_to_num(peaks, neginf=0), -_MAX_LOG_DROP)
        relative[:, 0] = np.where(np.isfinite(peaks[:, 0]), relative[:, 0], 0)
        log_changes = np.diff(relative)
        falls = np.maximum(np.abs(log_changes), _MIN_LOG_CHANGE)
        heights = np.exp(np.maximum(relative[:, :-1], relative[:, 1:]))
        cumulative = np.cumsum(heights * np.diff(nodes) * -np.expm1(-falls) / falls, axis=1)
        totals = cumulative[:, -1:]
        return cls(nodes, log_changes, cumulative / totals, (peaks + np.log(totals))[:, 0])

    def draw(self, rng: np.random.Generator, rows: np.ndarray) -> np.ndarray:
        """Draw once from each of these rows."""
        n_rows, n_segments = self.cumulative.shape
        # With its index added to each row, a single sorted search serves all the rows.
        stacked = (self.cumulative + np.arange(n_rows)[:, None]).ravel()
        segments = stacked.searchsorted(rows + rng.random(rows.shape)) - rows * n_segments
        segments = segments.clip(0, n_segments - 1)

        log_changes = self.log_changes[rows, segments]
        falls = np.maximum(np.abs(log_changes), _MIN_LOG_CHANGE)
        from_higher_end = -np.log1p(rng.random(rows.shape) * np.expm1(-falls)) / falls
        fractions = np.where(log_changes > 0, 1 - from_higher_end, from_higher_end)
        return self.nodes[segments] + fractions * np.diff(self.nodes)[segments]


def _tail_table(priors: list[tuple[Prior, Groups]], names: list[str], start: float) -> _Table:
    """Tabulate the priors of ln γ from ``start`` to infinity."""
    near = _log_densities(priors, names, start + _TAIL_DISTANCES)
    with np.errstate(invalid="ignore"):
        slopes = np.diff(near[:, -2:]) / np.diff(_TAIL_DISTANCES[-2:])
        extrapolated = near[:, -1:] + slopes * (_FAR_DISTANCES - _TAIL_DISTANCES[-1])
    far = np.where(slopes < 0, extrapolated, -np.inf)
    return _Table.of(start + np.append(_TAIL_DISTANCES, _FAR_DISTANCES), np.hstack([near, far]))


def _draw_from_priors(
    rng: np.random.Generator,
    priors: list[tuple[Prior, Groups]],
    names: list[str],
    start: float,
    rows: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Draw ln γ and whether the group is on, from these rows of the priors' tables.

    With the probability of inclusion π, and the mass S of the slab below the grid, a group that is
    below the grid is on with the probability πS/(πS + 1 − π).
    """
    tail = _tail_table(priors, names, start)
    log_gamma = tail.draw(rng, rows)
    if not isinstance(priors[0][0], SpikeAndSlab):
        return log_gamma, np.ones(rows.shape, bool)

    included = np.concatenate(
        [np.broadcast_to(inclusion(prior, groups), groups.sizes.shape) for prior, groups in priors]
    )
    on_and_below = included * np.exp(tail.log_totals)
    is_on = rng.random(rows.shape) * (on_and_below + 1 - included)[rows] <= on_and_below[rows]
    nodes = start + _SLAB_DISTANCES
    slab = _Table.of(nodes, _log_densities(priors, names, nodes))
    return np.where(is_on, log_gamma, slab.draw(rng, rows)), is_on


def _draw_chunk(
    rng: np.random.Generator, prior: GammaPrior, start: float, n_draws: int
) -> tuple[np.ndarray, np.ndarray]:
    """Draw for some groups that have the same declared prior, (draws, groups) each."""
    classes, class_of_group = prior.classes()
    names = list(prior.hyperparameters)
    if not prior.varies_by_draw:
        rows = np.tile(class_of_group, (n_draws, 1))
        return _draw_from_priors(rng, [classes.at(0)], names, start, rows)

    n_classes = len(classes.groups.sizes)
    n_at_once = max(1, _CHUNK_SIZE // n_classes)
    pieces = []
    for first in range(0, n_draws, n_at_once):
        priors = [classes.at(draw) for draw in range(first, min(first + n_at_once, n_draws))]
        rows = n_classes * np.arange(len(priors))[:, None] + class_of_group
        pieces.append(_draw_from_priors(rng, priors, names, start, rows))
    log_gamma, is_on = zip(*pieces, strict=True)
    return np.vstack(log_gamma), np.vstack(is_on)


def draw_below_grid(
    rng: np.random.Generator,
    prior: GammaPrior,
    start: float,
    log_gamma: np.ndarray,
    is_below: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Draw ln γ again wherever it is above ``start``, which is the end of the grid.

    Return ln γ and whether each group is on. All arrays are (draws, groups). A group that is off
    has a γ from its slab, as in the NumPyro program. Without a density, ln γ is left as it is.
    """
    log_gamma = log_gamma.copy()
    is_on = np.ones(log_gamma.shape, bool)
    for groups, part in prior.parts():
        if not part.has_density:
            continue
        needed = np.flatnonzero(is_below.any(0)[groups])
        for first in range(0, len(needed), _CHUNK_SIZE):
            chunk = needed[first : first + _CHUNK_SIZE]
            drawn, is_drawn_on = _draw_chunk(rng, part.take(chunk), start, len(log_gamma))
            columns = groups[chunk]
            log_gamma[:, columns] = np.where(is_below[:, columns], drawn, log_gamma[:, columns])
            is_on[:, columns] = is_drawn_on | ~is_below[:, columns]
    return log_gamma, is_on
