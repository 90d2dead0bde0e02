"""A posterior as the DataTree that ArviZ reads."""

from typing import Any

import numpy as np
import xarray as xr

from .._data.rows import encode_chunk
from .._helpers.memory import require_memory
from .._numerics.loop import check_count
from .._posterior import Posterior, cell_log_density
from .scales import Draws, SampledScales, VariationalScales
from .weights import MeanWeights, SampledWeights

_CHAINS = 4
_DEFAULT_DRAWS = 1000
_DEFAULT_FLOATS = 25_000_000
_MOST_TASKS_FOR_PAIRS = 50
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


def _raw_draws(
    posterior: Posterior, rng: np.random.Generator, draws: int | None
) -> tuple[np.ndarray, Draws, Draws]:
    """Internal weights, the other sites, and the sampler's statistics."""
    weights, scales = posterior._weights, posterior._scales
    if isinstance(weights, MeanWeights) or scales is None:
        raise ValueError("There is nothing to draw: this posterior holds means only.")
    if isinstance(scales, SampledScales):
        assert isinstance(weights, SampledWeights)
        kept = np.s_[:, : draws and -(-draws // len(weights.draws))]
        sites = {name: values[kept] for name, values in scales.sites.items()}
        sites["noise_root"] = scales.noise_roots[kept]
        return weights.draws[kept], sites, {n: v[kept] for n, v in scales.statistics.items()}
    assert not isinstance(weights, SampledWeights)
    draws = draws or min(_DEFAULT_DRAWS, max(_CHAINS, _DEFAULT_FLOATS // weights.mean.size))
    require_memory(4 * draws * weights.mean.size, f"{draws:,} draws of W", "Ask for fewer.")
    n_chains = _CHAINS if draws % _CHAINS == 0 else 1
    internal = weights.draw(rng, (n_chains, draws // n_chains))
    layout = posterior.model._layout(posterior.coef.shape[1])
    sites = scales.draw(rng, layout, (internal - weights.mean)[..., : len(layout.order)])
    if isinstance(scales, VariationalScales) and "V" in sites:
        n_tasks = len(weights.mean)
        if n_tasks <= _MOST_TASKS_FOR_PAIRS:
            sites["task_covariance"] = sites["V"] @ sites["V"].mT
            sites["task_covariance"] += scales.residual_variance * np.eye(n_tasks)
    return internal, sites, {}


def _pairs(posterior: Posterior, covariance: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Correlations above the diagonal; the constant diagonal would upset R-hat."""
    names = [posterior.task_names[p] for p in posterior._record.fitted]
    first, second = np.triu_indices(len(names), 1)
    deviation = np.sqrt(np.einsum("...aa->...a", covariance))
    values = covariance[..., first, second] / deviation[..., first] / deviation[..., second]
    return values, [f"{names[a]}, {names[b]}" for a, b in zip(first, second, strict=True)]


def _dimensions(name: str) -> tuple[str, ...]:
    if name.startswith("Omega"):
        return "chain", "draw", f"{name}_group", f"{name}_row", f"{name}_column"
    return "chain", "draw", *_DIMENSIONS.get(name, ())


def _dataset(variables: dict[str, Any], coords: dict[str, Any]) -> xr.Dataset:
    dataset = xr.Dataset(variables, attrs={"inference_library": "sbmtl"})
    return dataset.assign_coords(
        {d: coords.get(str(d), np.arange(n)) for d, n in dataset.sizes.items()}
    )


def _noise_roots(posterior: Posterior, sampled: np.ndarray | None) -> np.ndarray:
    """A root of Ψ for the fitted tasks, (..., P, P), for each draw if it was sampled."""
    if sampled is None:
        return np.linalg.cholesky(posterior._estimates.noise)
    return sampled if sampled.ndim == 4 else sampled[..., None] * np.eye(sampled.shape[-1])


def _data_groups(
    posterior: Posterior, rng: np.random.Generator, internal: np.ndarray, roots: Any, X: Any, Y: Any
) -> dict[str, dict[str, Any]]:
    record = posterior._record
    is_probit, cells = record.encoding.is_probit, ("chain", "draw", "row", "task")
    rows = record.internal_features(record.encoding.encode_features(X))
    size = np.prod(internal.shape[:2]) * len(rows) * len(is_probit)
    require_memory(6 * size, "Draws for every row", "Ask for fewer draws, or pass fewer rows.")
    mean = record.y_mean + record.y_scale * record.all_tasks(rows @ internal.mT)
    root = record.y_scale[:, None] * record.task_matrix(roots)
    simulated = mean + rng.normal(size=mean.shape) @ root.mT
    groups = {"posterior_predictive": {"Y": (cells, np.where(is_probit, simulated > 0, simulated))}}
    if Y is None:
        return groups
    targets = encode_chunk(record.encoding, X, Y, None).targets
    deviation = np.einsum("...aa->...a", root)[..., None, :]
    if posterior.model.noise == "correlated":  # score each task given those before it
        if np.isnan(targets).any():
            raise ValueError("The log-likelihood under correlated noise needs complete targets.")
        mean = targets - (targets - mean) @ np.linalg.inv(root).mT * deviation
    by_row = cell_log_density(targets, mean, deviation**2, is_probit).sum(-1)
    observed: dict[str, Any] = {"Y": (cells[2:], targets)}
    return groups | {"log_likelihood": {"Y": (cells[:3], by_row)}, "observed_data": observed}


def _posterior_group(
    posterior: Posterior, internal: np.ndarray, sites: Draws, coords: dict[str, Any]
) -> xr.Dataset:
    record = posterior._record
    shrunk = record.group_of_feature >= 0
    sites["W"], sites["mu"] = record.user_weights(internal)
    if "gamma" in sites:  # groups that EP merged share their draws
        fitted_group = np.empty(len(record.group_names), int)
        layout = posterior.model._layout(len(shrunk))
        fitted_group[record.group_of_feature[shrunk]] = layout.group_of_column[shrunk]
        sites |= {name: sites[name][..., fitted_group] for name in ("gamma", "scale")}
    covariance = sites.pop("task_covariance", None)
    if "V" in sites:
        sites["V"] = record.all_tasks(sites["V"], -2)
        if covariance is not None and len(record.fitted) > 1:
            sites["task_correlation"], pairs = _pairs(posterior, covariance)
            coords = coords | {"task_pair": _printable(pairs)}
    variables = {name: (_dimensions(name), values) for name, values in sites.items()}
    return _dataset(variables, coords)


def _printable(names: list[Any]) -> list[Any]:
    """netCDF cannot hold a NUL in a coordinate."""
    return [
        name.replace("\0", "\N{SYMBOL FOR NULL}") if isinstance(name, str) else name
        for name in names
    ]


def _coords(posterior: Posterior) -> dict[str, Any]:
    features = np.array(_printable(posterior.feature_names))
    return {
        "task": _printable(posterior.task_names),
        "feature": features,
        "group": np.array(_printable(posterior.group_names)),
        "shrunk_feature": features[posterior._record.group_of_feature >= 0],
    }


def means_datatree(posterior: Posterior) -> xr.DataTree:
    """The posterior means of W and μ as a single draw."""
    group = _posterior_group(posterior, posterior._weights.mean[None, None], {}, _coords(posterior))
    return xr.DataTree.from_dict({"posterior": group})


def to_datatree(posterior: Posterior, X: Any, Y: Any, draws: int | None, seed: int) -> xr.DataTree:
    if draws is not None:
        check_count("draws", draws)
    if X is None and Y is not None:
        raise ValueError("The log-likelihood needs X as well as Y.")
    record, rng, coords = posterior._record, np.random.default_rng(seed), _coords(posterior)
    internal, sites, statistics = _raw_draws(posterior, rng, draws)
    sampled_roots, groups = sites.pop("noise_root", None), {}
    if X is not None:
        groups = _data_groups(
            posterior, rng, internal, _noise_roots(posterior, sampled_roots), X, Y
        )
    if sites.pop("noise_variance", None) is not None:
        variance = (_noise_roots(posterior, sampled_roots) ** 2).sum(-1)
        sites["noise_variance"] = record.all_tasks(variance, fill=1.0) * record.y_scale**2
    if statistics:
        groups["sample_stats"] = {n: (("chain", "draw"), v) for n, v in statistics.items()}
    datasets = {name: _dataset(variables, coords) for name, variables in groups.items()}
    return xr.DataTree.from_dict(
        {"posterior": _posterior_group(posterior, internal, sites, coords), **datasets}
    )
