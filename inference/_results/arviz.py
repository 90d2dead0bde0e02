"""A posterior as the DataTree that ArviZ reads."""

import functools
from collections.abc import Sequence

import numpy as np
import xarray as xr

from ...models._layout import Label, Layout
from ...models._model import Model, layout_of
from .._data.preprocessing import Preprocessing
from .._data.rows import paired_targets
from .._data.tables import Table
from .._helpers.checks import check_count
from .._helpers.memory import require_memory
from .fit import Fit
from .prediction import Mixture, cell_log_densities, filled_rows
from .scales import Draws

type Variables = dict[str, tuple[tuple[str, ...], np.ndarray]]
"""The dimensions and values of each variable of a group."""

_CELLS = ("chain", "draw", "row", "task")
_DIMENSIONS = {
    "W": ("task", "feature"),
    "mu": ("task",),
    "noise_variance": ("task",),
    "gamma": ("group",),
    "scale": ("group",),
    "V": ("task", "rank"),
    "Z": ("rank", "shrunk_feature"),
    "task_correlation": ("task_pair",),
}


def _dimensions(name: str) -> tuple[str, ...]:
    if name.startswith("Omega"):
        return "chain", "draw", f"{name}_group", f"{name}_row", f"{name}_column"
    return "chain", "draw", *_DIMENSIONS.get(name, ())


def _printable(names: Sequence[Label]) -> np.ndarray:
    """netCDF cannot hold a NUL in a coordinate."""
    return np.array(
        [n.replace("\0", "\N{SYMBOL FOR NULL}") if isinstance(n, str) else n for n in names]
    )


def _coordinate(record: Preprocessing, dimension: str, size: int) -> np.ndarray:
    tasks, features = record.encoding.tasks, record.encoding.features
    match dimension:
        case "task":
            return _printable(tasks)
        case "feature":
            return _printable(features)
        case "shrunk_feature":
            return _printable(features)[record.group_of_feature >= 0]
        case "group":
            return _printable(record.group_names)
        case "task_pair":
            pairs = record.fitted[np.transpose(np.triu_indices(len(record.fitted), 1))]
            return _printable([f"{tasks[a]}, {tasks[b]}" for a, b in pairs])
    return np.arange(size)


def _tree(record: Preprocessing, groups: dict[str, Variables]) -> xr.DataTree:
    datasets = {}
    for name, variables in groups.items():
        dataset = xr.Dataset(variables, attrs={"inference_library": "sbmtl"})
        coordinates = {d: _coordinate(record, str(d), size) for d, size in dataset.sizes.items()}
        datasets[name] = dataset.assign_coords(coordinates)
    return xr.DataTree.from_dict(datasets)


def _pair_correlations(covariance: np.ndarray) -> np.ndarray:
    """Those above the diagonal; the constant diagonal would upset R-hat."""
    first, second = np.triu_indices(covariance.shape[-1], 1)
    std = np.sqrt(np.einsum("...aa->...a", covariance))
    return covariance[..., first, second] / std[..., first] / std[..., second]


def _user_sites(record: Preprocessing, layout: Layout, sites: Draws) -> Draws:
    """The sites above W, by the user's groups and for all tasks."""
    shrunk = record.group_of_feature >= 0
    fitted_group = np.empty(len(record.group_names), int)  # groups that EP merged share draws
    fitted_group[record.group_of_feature[shrunk]] = layout.group_of_column[shrunk]
    sites = sites | {name: sites[name][..., fitted_group] for name in ("gamma", "scale")}
    covariance = sites.pop("task_covariance", None)
    if "V" in sites:
        sites["V"] = record.all_tasks(sites["V"], -2)
        if covariance is not None and len(record.fitted) > 1:
            sites["task_correlation"] = _pair_correlations(covariance)
    return sites


def _posterior_group(record: Preprocessing, weights: np.ndarray, sites: Draws) -> Variables:
    coef, intercept = record.user_weights(weights)
    sites = sites | {"W": coef, "mu": intercept}
    return {name: (_dimensions(name), values) for name, values in sites.items()}


def _data_groups(
    fit: Fit, model: Model, rng: np.random.Generator, weights: np.ndarray, X: Table, Y: Table
) -> dict[str, Variables]:
    record, (n_chains, n_draws) = fit.preprocessing, weights.shape[:2]
    filled, from_gaps = filled_rows(fit, record.encode_new_features(X))
    rows = record.internal_features(filled)
    n_cells = n_chains * n_draws * len(rows) * len(record.y_mean)
    require_memory(6 * n_cells, "Draws for every row", "Ask for fewer draws, or pass fewer rows.")
    f = record.y_mean + record.y_scale * record.all_tasks(rows @ weights.mT)
    if from_gaps.any():
        f += np.sqrt(from_gaps) * rng.normal(size=f.shape)
    if fit.chains is None:
        root = np.linalg.cholesky(fit.estimates.noise)
    else:
        root = fit.chains.full_noise_roots()[:, :n_draws]
    root = record.y_scale[:, None] * record.task_matrix(root)
    simulated = record.likelihoods.apply(
        lambda kind: functools.partial(kind.simulate, rng), f, rng.normal(size=f.shape) @ root.mT
    )
    groups: dict[str, Variables] = {"posterior_predictive": {"Y": (_CELLS, np.asarray(simulated))}}
    if Y is None:
        return groups

    targets = paired_targets(record.encoding, X, Y, len(rows))
    std = np.einsum("...aa->...a", root)[..., None, :]
    if model.noise == "correlated":  # score each task given those before it
        if np.isnan(targets).any():
            raise ValueError("The log-likelihood under correlated noise needs complete targets.")
        f = targets - (targets - f) @ np.linalg.inv(root).mT * std
    cells = cell_log_densities(fit, targets, Mixture(f, np.zeros_like(std), std**2))
    groups["log_likelihood"] = {"Y": (_CELLS[:3], cells.sum(-1))}
    groups["observed_data"] = {"Y": (_CELLS[2:], targets)}
    return groups


def means_datatree(fit: Fit) -> xr.DataTree:
    """The posterior means of W and μ as a single draw."""
    record = fit.preprocessing
    return _tree(record, {"posterior": _posterior_group(record, fit.weights.mean[None, None], {})})


def to_datatree(
    fit: Fit, model: Model, X: Table, Y: Table, draws: int | None, seed: int
) -> xr.DataTree:
    if draws is not None:
        check_count("draws", draws)
    if X is None and Y is not None:
        raise ValueError("The log-likelihood needs X as well as Y.")
    record, rng = fit.preprocessing, np.random.default_rng(seed)
    weights, layout = fit.weights.draw(rng, draws), layout_of(model, len(record.x_mean))
    assert fit.scales is not None  # means alone have refused to draw
    shifts, n_draws = (weights - fit.weights.mean)[..., : len(layout.order)], weights.shape[1]
    sites = _user_sites(record, layout, fit.scales.draw(rng, layout, shifts))
    groups = {} if X is None else _data_groups(fit, model, rng, weights, X, Y)
    if fit.chains is not None:
        if "noise_variance" in sites:
            noise = record.all_tasks(fit.chains.noise_variances()[:, :n_draws], fill=1.0)
            sites["noise_variance"] = noise * record.y_scale**2
        groups["sample_stats"] = {
            name: (_CELLS[:2], values[:, :n_draws])
            for name, values in fit.chains.statistics.items()
        }
    return _tree(record, {"posterior": _posterior_group(record, weights, sites), **groups})
