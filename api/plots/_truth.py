"""This module reads the true values of a simulation, which a picture marks."""

from typing import Any

import numpy as np

from ..inference.posterior.shrinkage import shrinkage_of
from ..inference.posterior.summaries import mean_by_group
from ..inference.public import fit_of
from ..models._structure import has_labels, in_order
from ._sources import PosteriorSource, Source


def true_weights(source: Source, truth: Any) -> np.ndarray:
    """Read the user's true W as a P×D array. A frame is matched by its labels."""
    task_names = [str(name) for name in source.names["task"]]
    feature_names = source.names["feature"]
    if has_labels(truth) and truth.ndim == 2:
        truth = in_order("truth", truth, task_names, "the tasks", n_axes=1)
        truth = in_order("truth", truth.T, list(map(str, feature_names)), "the features", 1).T
    weights = np.atleast_2d(np.asarray(truth, dtype=float))
    shape = (len(task_names), len(feature_names))
    if weights.shape != shape:
        raise ValueError(f"truth must be the {shape} weights; got {weights.shape}.")
    return weights


def true_group_values(source: Source, truth: Any, variable: str) -> np.ndarray:
    """Give the true ``variable`` of each group, as the user gave it or from the true W."""
    if np.ndim(truth) == 2 and variable != "gamma" and isinstance(source, PosteriorSource):
        fit = fit_of(source.posterior)
        if not fit.preprocessing.encoding.terms:
            scales = _scales_of_weights(source, true_weights(source, truth))
            return scales if variable == "scale" else shrinkage_of(fit, scales)

    group_names = [str(name) for name in source.names["group"]]
    if has_labels(truth):
        truth = in_order("truth", truth, group_names, "the groups")
    if np.shape(truth) != (len(group_names),):
        raise ValueError(
            f"truth must have one value for each of {len(group_names)} groups. It can be W only "
            "for the scale or the shrinkage of a Posterior that has no curves or other terms."
        )
    return np.asarray(truth, dtype=float)


def groups_with_effects(source: Source, truth: Any) -> np.ndarray:
    """Say which groups truly have an effect, from the true W or from a value for each group."""
    has_feature_per_group = len(source.names.get("feature", ())) == len(source.names["group"])
    if np.ndim(truth) == 2 and has_feature_per_group and not isinstance(source, PosteriorSource):
        return true_weights(source, truth).any(axis=0)
    return true_group_values(source, truth, "scale") != 0


def _scales_of_weights(source: PosteriorSource, weights: np.ndarray) -> np.ndarray:
    """Give each group's mean square standardised weight, over its features and the fitted tasks."""
    preprocessing = fit_of(source.posterior).preprocessing
    standardized = (weights / source.standardized_unit())[preprocessing.fitted]
    return mean_by_group(preprocessing.group_of_feature, (standardized**2).mean(axis=0))
