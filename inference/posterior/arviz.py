"""This module exports a posterior as the DataTree that ArviZ reads.

The tree has a dataset under each of ArviZ's usual names, such as ``posterior`` and
``log_likelihood``. ArviZ calls these groups, but here a group is always a group of features.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from ...models._arrays import correlation_of
from ...models._layout import Label, Layout
from ...models._model import Model, layout_of, resolve
from ...models._structure import known_roots
from ...models.priors import family_of
from ..checks import check_choice, check_count
from ..data.preprocessing import Preprocessing
from ..data.rows import paired_targets
from ..data.tables import Matrix, Table
from .factors import Draws
from .fit import Fit
from .groups import GroupFactors
from .predictive_draws import draw_predictors, log_likelihoods, simulate_targets
from .terms import refuse_tabulated, refuse_unsaved_coordinates
from .weights import GaussianWeights, shape_of_draws

# The dimensions and values of each variable of a dataset.
type Variables = Mapping[str, tuple[tuple[str, ...], np.ndarray]]

# The datasets of a tree, by name.
type Datasets = dict[str, xr.Dataset]

# Every variable that is drawn begins with these dimensions.
_DRAW_DIMENSIONS = ("chain", "draw")

# The remaining dimensions of the model's usual sites.
_SITE_DIMENSIONS = {
    "W": ("task", "feature"),
    "mu": ("task",),
    "noise_variance": ("task",),
    "gamma": ("group",),
    "log_gamma": ("group",),
    "scale": ("group",),
    "annotation_effects": ("annotation",),
    "task_rate_proportions": ("task_rate",),
    "V": ("task", "rank"),
    "Z": ("rank", "shrunk_feature"),
    "task_correlation": ("task_pair",),
}


# Labelling arrays.


def _dimensions(site: str, values: np.ndarray) -> tuple[str, ...]:
    """Name the dimensions of a site's draws."""
    if site.startswith("Omega"):
        return *_DRAW_DIMENSIONS, f"{site}_group", f"{site}_row", f"{site}_column"
    if site.startswith("likelihood_"):
        return *_DRAW_DIMENSIONS, f"{site}_task"
    if site in _SITE_DIMENSIONS:
        return *_DRAW_DIMENSIONS, *_SITE_DIMENSIONS[site]
    # Any other site is a hyperparameter, or belongs to the user's prior.
    n_site_dimensions = values.ndim - len(_DRAW_DIMENSIONS)
    return *_DRAW_DIMENSIONS, *(f"{site}_dim_{k}" for k in range(n_site_dimensions))


def _printable(names: Sequence[Label]) -> np.ndarray:
    """Replace any NUL in these names, as netCDF cannot hold one in a coordinate."""
    null_symbol = "\N{SYMBOL FOR NULL}"
    return np.array(
        [name.replace("\0", null_symbol) if isinstance(name, str) else name for name in names]
    )


def _coordinate(preprocessing: Preprocessing, dimension: str, size: int) -> np.ndarray:
    """Label a dimension with the user's names, or else with numbers."""
    encoding = preprocessing.encoding
    match dimension:
        case "task":
            return _printable(encoding.tasks)
        case "feature":
            return _printable(encoding.features)
        case "shrunk_feature":
            return _printable(encoding.features)[preprocessing.group_of_feature >= 0]
        case "group":
            return _printable(preprocessing.group_names)
        case "task_pair":
            tasks = [encoding.tasks[task] for task in preprocessing.fitted]
            pairs = zip(*np.triu_indices(len(tasks), 1), strict=True)
            return _printable([f"{tasks[first]}, {tasks[second]}" for first, second in pairs])
    return np.arange(size)


def _dataset(preprocessing: Preprocessing, variables: Variables) -> xr.Dataset:
    """Make a dataset with a coordinate for each dimension."""
    dataset = xr.Dataset(variables, attrs={"inference_library": "sbmtl"})
    coordinates = {
        dimension: _coordinate(preprocessing, str(dimension), size)
        for dimension, size in dataset.sizes.items()
    }
    return dataset.assign_coords(coordinates)


def _scalars_dataset(preprocessing: Preprocessing, scalars: Draws) -> xr.Dataset:
    """Make a dataset of variables that have one number for each draw."""
    variables = {name: (_DRAW_DIMENSIONS, values) for name, values in scalars.items()}
    return _dataset(preprocessing, variables)


def _targets_dataset(preprocessing: Preprocessing, values: np.ndarray) -> xr.Dataset:
    """Make a dataset of one variable Y, which is (N, P) or (chain, draw, N, P)."""
    dimensions = (*_DRAW_DIMENSIONS, "row", "task")[-values.ndim :]
    return _dataset(preprocessing, {"Y": (dimensions, values)})


def _parameters_dataset(
    preprocessing: Preprocessing, weights: np.ndarray, sites: Draws
) -> xr.Dataset:
    """Make a dataset of these sites, and of W and μ in the user's units from internal weights."""
    coef, intercept = preprocessing.user_weights(weights)
    sites = sites | {"W": coef, "mu": intercept}
    variables = {name: (_dimensions(name, values), values) for name, values in sites.items()}
    return _dataset(preprocessing, variables)


# The sites as the user sees them.


def _pair_correlations(covariance: np.ndarray) -> np.ndarray:
    """Give the correlations above the diagonal. The constant diagonal would upset R-hat."""
    first, second = np.triu_indices(covariance.shape[-1], 1)
    return np.asarray(correlation_of(covariance))[..., first, second]


def _known_group_variances(model: Model, layout: Layout) -> np.ndarray | float:
    """Give tr Ω_i/D_i of each group if Ω_i is known, since the fit saw a known Ω_i as I."""
    roots = known_roots(model.group_covariance, layout)
    if roots is None:
        return 1.0
    variances = np.concatenate([(root**2).sum(2).mean(1) for root in roots])
    return variances[np.argsort(layout.group_order)]


def _user_sites(preprocessing: Preprocessing, model: Model, sites: Draws) -> Draws:
    """Give the sites for the user's groups and for all tasks, with σ² in the user's units."""
    if not sites:
        return {}
    sites = dict(sites)
    layout = layout_of(model, len(preprocessing.x_mean))

    # Groups that EP merged share their draws.
    is_shrunk = preprocessing.group_of_feature >= 0
    fitted_group = np.empty(len(preprocessing.group_names), int)
    fitted_group[preprocessing.group_of_feature[is_shrunk]] = layout.group_of_column[is_shrunk]
    sites["scale"] = (sites["scale"] * _known_group_variances(model, layout))[..., fitted_group]
    sites["gamma"] = sites["gamma"][..., fitted_group]
    sites["log_gamma"] = np.log(sites["gamma"])

    task_covariance = sites.pop("task_covariance", None)
    if task_covariance is not None and len(preprocessing.fitted) > 1:
        sites["task_correlation"] = _pair_correlations(task_covariance)
    if "V" in sites:
        sites["V"] = preprocessing.all_tasks(sites["V"], axis=-2)
    if "noise_variance" in sites:
        noise = preprocessing.all_tasks(sites["noise_variance"], fill=1.0)
        sites["noise_variance"] = noise * preprocessing.y_scale**2
    return sites


# Drawing.


class _PosteriorDraws(NamedTuple):
    """These are joint draws from the posterior, in internal coordinates."""

    weights: np.ndarray  # (chain, draw, P, D + 1)
    sites: Draws  # of the scales, and of anything else that a sampler drew
    noise_root: np.ndarray  # Ψ's Cholesky factor, (P, P) or from a sampler (chain, draw, P, P)


def _draw_weights_and_scales(
    fit: Fit, layout: Layout, rng: np.random.Generator, n_draws: int | None
) -> tuple[np.ndarray, Draws]:
    """Draw the internal weights, and the sites above them."""
    n_shrunk = len(layout.order)
    if isinstance(fit.scales, GroupFactors):
        assert isinstance(fit.weights, GaussianWeights)
        shape = shape_of_draws(fit.weights.mean, n_draws)[:2]
        shrunk, sites = fit.scales.draw_jointly(rng, layout, shape)
        unshrunk_mean = fit.weights.mean[:, n_shrunk:]
        unshrunk_std = np.sqrt(fit.weights.intercept_variance)
        unshrunk = rng.normal(unshrunk_mean, unshrunk_std, (*shape, *unshrunk_mean.shape))
        return np.concatenate([shrunk, unshrunk], axis=-1), sites

    weights = fit.weights.draw(rng, n_draws)
    if fit.scales is None:
        return weights, {}
    deviations = (weights - fit.weights.mean)[..., :n_shrunk]
    return weights, fit.scales.draw(rng, layout, deviations)


def _draw_posterior(
    fit: Fit, model: Model, rng: np.random.Generator, n_draws: int | None
) -> _PosteriorDraws:
    """Draw the weights and the scales. The noise has draws only if a sampler made them."""
    layout = layout_of(model, len(fit.preprocessing.x_mean))
    weights, sites = _draw_weights_and_scales(fit, layout, rng, n_draws)
    if fit.chains is None:
        return _PosteriorDraws(weights, sites, np.linalg.cholesky(fit.estimates.noise))

    chain_length = weights.shape[1]
    noise_root = fit.chains.full_noise_roots()[:, :chain_length]
    if "noise_variance" in sites:
        sites["noise_variance"] = (noise_root**2).sum(-1)
    return _PosteriorDraws(weights, sites, noise_root)


def _posterior_datasets(fit: Fit, model: Model, posterior: _PosteriorDraws) -> Datasets:
    """Make ``posterior``, and ``sample_stats`` if a sampler left any."""
    preprocessing = fit.preprocessing
    sites = _user_sites(preprocessing, model, posterior.sites)
    datasets = {"posterior": _parameters_dataset(preprocessing, posterior.weights, sites)}
    if fit.chains is not None and fit.chains.statistics:
        length = posterior.weights.shape[1]
        statistics = {name: values[:, :length] for name, values in fit.chains.statistics.items()}
        datasets["sample_stats"] = _scalars_dataset(preprocessing, statistics)
    return datasets


def _prior_datasets(
    fit: Fit,
    model: Model,
    rng: np.random.Generator,
    inputs: Matrix | None,
    posterior: _PosteriorDraws,
) -> Datasets:
    """Make ``prior``, and where possible ``prior_predictive`` and ``log_prior``.

    The prior has the variables of the posterior, and as many draws.
    """
    from ...models._program import shared_site  # these two imports load JAX
    from .prior_draws import draw_prior, internal_hierarchy, log_prior

    preprocessing = fit.preprocessing
    layout = layout_of(model, len(preprocessing.x_mean))
    declared = resolve(model, layout, preprocessing.likelihoods, preprocessing.n_rows)
    hierarchy = internal_hierarchy(declared, preprocessing.fitted)

    weights, noise_root, sites = draw_prior(hierarchy, rng, posterior.weights.shape[:2])
    sites["noise_variance"] = (noise_root**2).sum(-1)
    sites = {name: sites[name] for name in posterior.sites if name in sites}
    sites = _user_sites(preprocessing, model, sites)
    datasets = {"prior": _parameters_dataset(preprocessing, weights, sites)}

    if inputs is not None:
        predictors = draw_predictors(fit, rng, inputs, weights, noise_root)
        simulated = simulate_targets(fit, rng, predictors)
        datasets["prior_predictive"] = _targets_dataset(preprocessing, simulated)

    # The site is W itself unless there is a point mass, a background or task-specific effects.
    has_density = (
        shared_site(hierarchy) == "W"
        and hierarchy.annotations is None
        and family_of(hierarchy.prior) != "coupled"
    )
    if has_density:
        log_densities = log_prior(
            hierarchy, posterior.weights, posterior.sites, fit.estimates.task_covariance
        )
        datasets["log_prior"] = _scalars_dataset(preprocessing, log_densities)
    return datasets


# Assembling the tree.


def _thinned(dataset: xr.Dataset, length: int) -> xr.Dataset:
    """Thin longer chains evenly, as ArviZ overlays trees only if they have equally many draws."""
    if dataset.sizes.get("draw", 0) <= length:
        return dataset
    thinned = dataset.isel(draw=np.arange(length) * dataset.sizes["draw"] // length)
    return thinned.assign_coords(draw=np.arange(length))


def _with_annotation_names(dataset: xr.Dataset, names: list[str]) -> xr.Dataset:
    """Label the annotations, if the dataset has any."""
    if "annotation" not in dataset.dims:
        return dataset
    return dataset.assign_coords(annotation=names)


def _without_unobserved(datasets: Datasets, by: str) -> Datasets:
    """Leave out what is not observed, as ArviZ cannot take a log-likelihood that never varies.

    By row, the log-likelihood is summed over the tasks. By cell, every dataset of targets becomes a
    list of the observations.
    """
    is_observed = datasets["observed_data"]["Y"].notnull()
    if by == "row":
        by_row = datasets["log_likelihood"].sum("task", keep_attrs=True)
        return datasets | {"log_likelihood": by_row.isel(row=is_observed.any("task").values)}

    row, task = (xr.Variable("cell", index) for index in np.nonzero(is_observed.values))
    return {
        name: dataset.isel(row=row, task=task).set_xindex("task") if "Y" in dataset else dataset
        for name, dataset in datasets.items()
    }


def _check_arguments(
    fit: Fit, model: Model, X: Table, Y: Table, *, draws: int | None, prior: bool, by: str
) -> None:
    """Refuse arguments that are invalid, or that ask for more than this fit holds."""
    check_choice("by", by, ("row", "cell"))
    if draws is not None:
        check_count("draws", draws)
    if Y is not None:
        if X is None:
            raise ValueError("The log-likelihood needs X as well as Y.")
        refuse_tabulated(fit, "a log-likelihood. Compare models with cross_validate")
    if prior:
        if fit.scales is None:
            raise ValueError("This fit holds no draws of γ, which prior=True needs.")
        refuse_unsaved_coordinates(fit, model, "prior=True")


def to_datatree(
    fit: Fit,
    model: Model,
    X: Table,
    Y: Table,
    draws: int | None,
    seed: int,
    prior: bool = False,
    by: str = "row",
) -> xr.DataTree:
    """Make the tree that ``Posterior.to_arviz`` describes."""
    _check_arguments(fit, model, X, Y, draws=draws, prior=prior, by=by)
    preprocessing = fit.preprocessing
    rng = np.random.default_rng(seed)
    posterior = _draw_posterior(fit, model, rng, draws)
    datasets = _posterior_datasets(fit, model, posterior)

    inputs = None if X is None else preprocessing.encode_new_features(X)
    if inputs is not None:
        predictors = draw_predictors(fit, rng, inputs, posterior.weights, posterior.noise_root)
        simulated = simulate_targets(fit, rng, predictors)
        datasets["posterior_predictive"] = _targets_dataset(preprocessing, simulated)
        if Y is not None:
            targets = paired_targets(preprocessing.encoding, X, Y, inputs.shape[0])
            log_likelihood = log_likelihoods(fit, predictors, targets, by)
            datasets["log_likelihood"] = _targets_dataset(preprocessing, log_likelihood)
            datasets["observed_data"] = _targets_dataset(preprocessing, targets)

    if prior:
        datasets |= _prior_datasets(fit, model, rng, inputs, posterior)
        # ArviZ's ``plot_prior_posterior`` needs the dimension name "group" for itself.
        for name in ("prior", "posterior"):
            datasets[name] = datasets[name].rename(group="feature_group")

    if draws is None and fit.chains is not None and fit.chains.chose_length:
        default_length = shape_of_draws(fit.weights.mean, None)[1]
        datasets = {name: _thinned(dataset, default_length) for name, dataset in datasets.items()}
    if fit.estimates.annotation_effects:
        annotations = list(fit.estimates.annotation_effects)
        datasets = {
            name: _with_annotation_names(dataset, annotations) for name, dataset in datasets.items()
        }
    if Y is not None:
        datasets = _without_unobserved(datasets, by)
    return xr.DataTree.from_dict(datasets)


def means_datatree(fit: Fit) -> xr.DataTree:
    """Make a tree that has the posterior means of W and μ as its single draw."""
    means = _parameters_dataset(fit.preprocessing, fit.weights.mean[None, None], sites={})
    return xr.DataTree.from_dict({"posterior": means})
