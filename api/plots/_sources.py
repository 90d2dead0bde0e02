"""This module reads whatever the user asks to plot, so that the pictures need not tell it apart.

A *source* is one fit: a ``Posterior``, or draws from a tree, a NumPyro run or an array. It has
three *axes*, along which lie its tasks, its features and its groups. A source ranks what lies along
an axis by a *size*, which is not negative, and is largest for what matters most.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from ..inference.posterior.arviz import draws_of_groups
from ..inference.posterior.shrinkage import mean_shrinkage
from ..inference.posterior.summaries import user_second_moments
from ..inference.public import Posterior, fit_of

type Axis = Literal["task", "feature", "group"]
type Source = PosteriorSource | DrawsSource

# These variables have one value for each group.
GROUP_VARIABLES = ("scale", "gamma", "shrinkage")

# ArviZ lays draws along the first two of these dimensions, or else along the last.
_DRAW_DIMENSIONS = ("chain", "draw", "sample")

# This stands in for a variance of zero, where one divides by it.
_TINY = 1e-100


def _flat_draws(variable: xr.DataArray) -> np.ndarray:
    """Give a variable's draws with all its chains together, (draws, ...)."""
    draw_dimensions = [name for name in _DRAW_DIMENSIONS if name in variable.dims]
    values = variable.transpose(*draw_dimensions, ...).to_numpy()
    if np.isnan(values).any():
        raise ValueError(f"{variable.name} has values that are NaN, which cannot be plotted.")
    return values.reshape(-1, *values.shape[len(draw_dimensions) :]).astype(float, copy=False)


def _group_draws(dataset: Mapping[Any, xr.DataArray]) -> dict[str, np.ndarray]:
    """Give the draws of the groups' variables, each (draws, groups)."""
    draws = {name: _flat_draws(dataset[name]) for name in GROUP_VARIABLES if name in dataset}
    if "gamma" in draws and "scale" in draws:
        # While a point mass has switched a group off, its site "gamma" is a draw of the slab.
        draws["gamma"] = np.where(draws["scale"] > 0, draws["gamma"], np.inf)
    return draws


@dataclasses.dataclass(frozen=True, eq=False)
class PosteriorSource:
    """This is a ``Posterior``. It draws only the weights and the groups that it is asked for."""

    posterior: Posterior
    is_in_user_units = True

    @functools.cached_property
    def names(self) -> dict[Axis, Sequence[object]]:
        """Give the names along each axis."""
        return {
            "task": self.posterior.task_names,
            "feature": self.posterior.feature_names,
            "group": self.posterior.group_names,
        }

    @property
    def variables(self) -> tuple[str, ...]:
        """Name the variables that can be plotted."""
        has_scales = fit_of(self.posterior).scales is not None
        return ("W", *GROUP_VARIABLES) if has_scales else ("W",)

    def group_sizes(self) -> np.ndarray:
        """Rank the groups by their relevance."""
        return self.posterior.relevance

    def feature_sizes(self) -> np.ndarray:
        """Rank the features by their mean square standardised weight, as ``summary`` does."""
        return user_second_moments(fit_of(self.posterior))

    def task_sizes(self, features: np.ndarray) -> np.ndarray:
        """Rank the tasks by how many of these features' signs they are expected to have right."""
        return (1 - self.posterior.lfsr[:, features]).sum(axis=1)

    def mean_weights(self, features: np.ndarray) -> np.ndarray:
        """Give the mean weights of these features, (P, features)."""
        return self.posterior.coef[:, features]

    def weight_draws(self, features: np.ndarray) -> np.ndarray:
        """Give draws of these features' weights, (draws, P, features)."""
        return _flat_draws(draws_of_groups(fit_of(self.posterior), (), features=features)["W"])

    def group_draws(self, groups: np.ndarray) -> dict[str, np.ndarray]:
        """Give joint draws of these groups' variables, each (draws, groups)."""
        return _group_draws(draws_of_groups(fit_of(self.posterior), groups))

    def mean_shrinkage(self) -> np.ndarray:
        """Give the mean shrinkage of every group, (Q,)."""
        return mean_shrinkage(fit_of(self.posterior))

    def standardized_unit(self) -> np.ndarray:
        """Give the size in the user's units of a standardised weight of 1, P×D.

        It is infinite for a constant feature, whose weights are zero on either scale.
        """
        preprocessing = fit_of(self.posterior).preprocessing
        unit = np.outer(preprocessing.y_scale, preprocessing.x_factor)
        return np.where(unit > 0, unit, np.inf)


@dataclasses.dataclass(frozen=True, eq=False)
class DrawsSource:
    """These are draws that already exist."""

    arrays: dict[str, xr.DataArray]  # their dimensions are those of the draws, and the axes
    is_in_user_units: bool  # whether sbmtl made them, and so undid its own standardising

    @functools.cached_property
    def names(self) -> dict[Axis, Sequence[object]]:
        """Give the names along each axis that the draws have. An unlabelled axis is numbered."""
        axes: tuple[Axis, ...] = ("task", "feature", "group")
        return {
            axis: array[axis].to_numpy().tolist()
            for array in self.arrays.values()
            for axis in axes
            if axis in array.dims
        }

    @property
    def variables(self) -> tuple[str, ...]:
        """Name the variables that can be plotted."""
        return tuple(self.arrays)

    def group_sizes(self) -> np.ndarray:
        """Rank the groups by their mean shrinkage, or else by their median scale or γ."""
        if "shrinkage" in self.arrays:
            return 1 - self.mean_shrinkage()
        if "scale" in self.arrays:
            return np.median(_flat_draws(self.arrays["scale"]), axis=0)
        return 1 / np.median(_flat_draws(self.arrays["gamma"]), axis=0).clip(_TINY)

    def _squared_z_scores(self, features: np.ndarray | slice) -> np.ndarray:
        """Give each weight's (mean / standard deviation)², which does not depend on its units.

        Weights without any spread, such as those of an array, are thus ranked by their size.
        """
        draws = self.weight_draws(features)
        return draws.mean(axis=0) ** 2 / draws.var(axis=0).clip(_TINY)

    def feature_sizes(self) -> np.ndarray:
        """Rank the features by how far their weights are from zero."""
        return self._squared_z_scores(slice(None)).sum(axis=0)

    def task_sizes(self, features: np.ndarray) -> np.ndarray:
        """Rank the tasks by how far their weights of these features are from zero."""
        return self._squared_z_scores(features).sum(axis=1)

    def mean_weights(self, features: np.ndarray) -> np.ndarray:
        """Give the mean weights of these features, (P, features)."""
        return self.weight_draws(features).mean(axis=0)

    def weight_draws(self, features: np.ndarray | slice) -> np.ndarray:
        """Give the draws of these features' weights, (draws, P, features)."""
        draws = _flat_draws(self.arrays["W"].isel(feature=features))
        if np.isinf(draws).any():
            raise ValueError("W has values that are infinite, which cannot be plotted.")
        return draws

    def group_draws(self, groups: np.ndarray) -> dict[str, np.ndarray]:
        """Give the draws of these groups' variables, each (draws, groups)."""
        names = [name for name in GROUP_VARIABLES if name in self.arrays]
        return _group_draws({name: self.arrays[name].isel(group=groups) for name in names})

    def mean_shrinkage(self) -> np.ndarray:
        """Give the mean shrinkage of every group, (Q,)."""
        return _flat_draws(self.arrays["shrinkage"]).mean(axis=0)


def _site_dimensions(variable: xr.DataArray) -> list[Any]:
    """Name the dimensions that one draw of a variable has."""
    return [name for name in variable.dims if name not in _DRAW_DIMENSIONS]


def _with_axes(variable: xr.DataArray, axis_of_dimension: Mapping[Any, Axis]) -> xr.DataArray:
    """Rename a variable's dimensions to the axes, and keep their labels."""
    dimensions = [axis_of_dimension.get(name, name) for name in variable.dims]
    labels = {axis: variable[name].to_numpy() for name, axis in axis_of_dimension.items()}
    return xr.DataArray(variable.data, labels, dimensions, name=variable.name)


def _group_arrays(dataset: xr.Dataset) -> dict[str, xr.DataArray]:
    """Find the variables that have a value for each group.

    A vector may have been given extra dimensions of length 1, for broadcasting. A scalar is left
    out, since a user's program often calls its noise "scale".
    """
    arrays = {}
    for name in GROUP_VARIABLES:
        if name not in dataset:
            continue
        dimensions = sorted(_site_dimensions(dataset[name]), key=dataset.sizes.__getitem__)
        if dimensions and all(dataset.sizes[extra] == 1 for extra in dimensions[:-1]):
            arrays[name] = dataset[name].squeeze(dimensions[:-1], drop=True)
    if len({array.size for array in arrays.values()}) > 1:
        raise ValueError(
            f"{' and '.join(arrays)} must each have one value for each group, but their lengths "
            "differ. Drop or rename the one that means something else."
        )
    return arrays


def _weights_array(weights: xr.DataArray, group_dimensions: Mapping[Any, int]) -> xr.DataArray:
    """Find which dimension of W has the tasks, and which the features.

    W is tasks × features, unless the names of its dimensions say otherwise, or its first dimension
    is the longer and has the length of γ. A vector is the weights of a single task.
    """
    dimensions = _site_dimensions(weights)
    if len(dimensions) == 1:
        weights = weights.expand_dims("single task")
        dimensions = ["single task", *dimensions]
    if len(dimensions) != 2:
        shape = tuple(weights.sizes[name] for name in dimensions)
        raise ValueError(
            f"W must be a matrix of tasks × features, but has the shape {shape}. If it holds "
            "several matrices, choose one with the tree's sel or isel."
        )

    first, second = dimensions
    n_rows, n_columns = weights.sizes[first], weights.sizes[second]
    is_named_transposed = first in ("feature", "features") or second in ("task", "tasks")
    is_named_upright = first in ("task", "tasks") or second in ("feature", "features")
    has_row_per_group = n_rows > n_columns and n_rows in group_dimensions.values()
    looks_transposed = first in group_dimensions or has_row_per_group
    if is_named_transposed or (looks_transposed and not is_named_upright):
        first, second = second, first
    weights = _with_axes(weights, {first: "task", second: "feature"})
    return weights.transpose(..., "task", "feature")


def _source_of_dataset(dataset: xr.Dataset) -> DrawsSource:
    """Read the draws of W and of the groups' variables, whatever their dimensions are called."""
    if not any(name in dataset.dims for name in _DRAW_DIMENSIONS):
        raise ValueError('The draws must lie along the dimensions "chain" and "draw", or "sample".')
    arrays = {}
    group_dimensions = {}
    for name, array in _group_arrays(dataset).items():
        (dimension,) = _site_dimensions(array)
        group_dimensions[dimension] = array.sizes[dimension]
        arrays[name] = _with_axes(array, {dimension: "group"})
    if "W" in dataset:
        arrays["W"] = _weights_array(dataset["W"], group_dimensions)
    return DrawsSource(arrays, dataset.attrs.get("inference_library") == "sbmtl")


def _dataset_of_run(mcmc: Any) -> xr.Dataset:
    """Give the sites of a NumPyro run that can be plotted."""
    if mcmc.last_state is None:
        raise ValueError("This MCMC has no draws yet. Call its run method first.")
    sites = mcmc.get_samples()
    variables = {}
    for name in ("W", *GROUP_VARIABLES):
        if name in sites:
            dimensions = [f"{name}_dim_{k}" for k in range(sites[name].ndim - 1)]
            variables[name] = (["sample", *dimensions], np.asarray(sites[name]))
    return xr.Dataset(variables, coords={} if variables else {"sample": []})


def _source_of_matrix(matrix: Any) -> DrawsSource:
    """Read a P×D array or frame as a single draw of W."""
    values = np.atleast_2d(np.asarray(matrix, dtype=float))
    if values.ndim != 2 or not values.size:
        raise ValueError(f"W must be a matrix of tasks × features; got the shape {values.shape}.")
    weights = xr.DataArray(values[None], dims=("sample", "task", "feature"), name="W")
    if isinstance(matrix, pd.DataFrame):
        weights = weights.assign_coords(
            task=matrix.index.to_numpy(), feature=matrix.columns.to_numpy()
        )
    return DrawsSource({"W": weights}, is_in_user_units=True)


def require_features(posterior: Posterior) -> None:
    """Refuse a fit that has only random effects, since the pictures show features."""
    if not len(posterior.feature_names):
        raise ValueError(
            "This model has no feature to plot. To draw the levels of a random effect, name it in "
            "plot_effects(posterior, features=[...])."
        )


def read_source(fit: Any, *, allows_matrix: bool = False) -> Source:
    """Read one fit. A picture that shows no uncertainty can allow a plain matrix too."""
    if isinstance(fit, Posterior):
        require_features(fit)
        return PosteriorSource(fit)
    if isinstance(fit, xr.DataTree):
        node = fit.children.get("posterior", fit)
        if not node.data_vars:
            raise ValueError(
                'This tree has no "posterior". To plot another of its groups, pass that group, as '
                'in tree["prior"].'
            )
        return _source_of_dataset(node.to_dataset())
    if isinstance(fit, xr.Dataset):
        return _source_of_dataset(fit)
    if hasattr(fit, "get_samples"):
        return _source_of_dataset(_dataset_of_run(fit))
    if allows_matrix and np.ndim(fit) > 0:
        return _source_of_matrix(fit)
    advice = " Pass its posterior_." if hasattr(fit, "posterior_") else ""
    raise TypeError(
        "Only a Posterior, an ArviZ tree or a NumPyro MCMC can be plotted, or a dict of them by "
        f"label; got {type(fit).__name__}.{advice}"
    )
