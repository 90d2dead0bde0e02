"""This module exports a posterior as the DataTree that ArviZ reads.

The tree has a dataset under each of ArviZ's usual names, such as ``posterior`` and
``log_likelihood``. ArviZ calls these groups, but here a group is always a group of features.
Their dimension is ``feature_group``, because some of ArviZ's plots add a dimension ``group``.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from ...models._arrays import correlation_of
from ...models._layout import Label
from ...models._model import Model, has_declared_parts, layout_of, resolve
from ...models.priors import family_of
from ..checks import check_choice, check_count
from ..data.preprocessing import Preprocessing
from ..data.rows import paired_targets
from ..data.tables import Matrix, Table
from .chosen_groups import ChosenGroups
from .factors import Draws
from .fit import Fit
from .joint_draws import draw_jointly, drawn_columns
from .predictive_draws import draws_for_rows
from .shrinkage import known_group_variances, shrinkage_of
from .terms import refuse_tabulated, refuse_unsaved_coordinates
from .weights import shape_of_draws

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
    "gamma": ("feature_group",),
    "log_gamma": ("feature_group",),
    "scale": ("feature_group",),
    "shrinkage": ("feature_group",),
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
        case "feature_group":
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


def _by_feature(factors: np.ndarray, group_of_feature: np.ndarray) -> np.ndarray:
    """Give each feature its group's factor, (chain, draw, 1, features). A covariate has 1."""
    return np.where(group_of_feature >= 0, factors[..., None, group_of_feature], 1)


def _parameters_dataset(
    preprocessing: Preprocessing,
    weights: np.ndarray,
    sites: Draws,
    duplicate_factors: np.ndarray | None = None,
) -> xr.Dataset:
    """Make a dataset of these sites, and of W and μ in the user's units from internal weights."""
    coef, intercept = preprocessing.user_weights(weights)
    if duplicate_factors is not None:
        intercept += coef @ preprocessing.x_mean
        coef *= _by_feature(duplicate_factors, preprocessing.group_of_feature)
        intercept -= coef @ preprocessing.x_mean
    sites = sites | {"W": coef, "mu": intercept}
    variables = {name: (_dimensions(name, values), values) for name, values in sites.items()}
    return _dataset(preprocessing, variables)


# The sites as the user sees them.


def _pair_correlations(covariance: np.ndarray) -> np.ndarray:
    """Give the correlations above the diagonal. The constant diagonal would upset R-hat."""
    first, second = np.triu_indices(covariance.shape[-1], 1)
    return np.asarray(correlation_of(covariance))[..., first, second]


def _group_sites(fit: Fit, sites: Draws, groups: np.ndarray) -> Draws:
    """Give the sites that have a number for each group, from draws of these groups' scales."""
    scale = sites["scale"] * known_group_variances(fit)[groups]
    return {
        "gamma": sites["gamma"],
        "log_gamma": sites["log_gamma"] if "log_gamma" in sites else np.log(sites["gamma"]),
        "scale": scale,
        "shrinkage": shrinkage_of(fit, scale, groups),
    }


def _user_sites(fit: Fit, sites: Draws) -> Draws:
    """Give the sites for all tasks, with σ² in the user's units."""
    if not sites:
        return {}
    preprocessing = fit.preprocessing
    sites = sites | _group_sites(fit, sites, np.arange(len(preprocessing.group_names)))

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
    for_prediction: np.ndarray  # the weights, or under EP the Gaussian draws behind them
    duplicate_factors: np.ndarray | None  # as in ``JointDraws``


def _draw_posterior(fit: Fit, rng: np.random.Generator, n_draws: int | None) -> _PosteriorDraws:
    """Draw the weights and the scales. The noise has draws only if a sampler made them."""
    preprocessing = fit.preprocessing
    all_groups = ChosenGroups.of(preprocessing, np.arange(len(preprocessing.group_names)))
    weights, sites, duplicate_factors, gaussian = draw_jointly(rng, fit, all_groups, n_draws)
    for_prediction = weights if gaussian is None else gaussian
    if fit.chains is None:
        noise_root = np.linalg.cholesky(fit.estimates.noise)
        return _PosteriorDraws(weights, sites, noise_root, for_prediction, duplicate_factors)

    chain_length = weights.shape[1]
    noise_root = fit.chains.full_noise_roots()[:, :chain_length]
    if "noise_variance" in sites:
        sites["noise_variance"] = (noise_root**2).sum(-1)
    return _PosteriorDraws(weights, sites, noise_root, for_prediction, duplicate_factors)


def _posterior_datasets(fit: Fit, posterior: _PosteriorDraws) -> Datasets:
    """Make ``posterior``, and ``sample_stats`` if a sampler left any."""
    preprocessing = fit.preprocessing
    sites = _user_sites(fit, posterior.sites)
    factors = posterior.duplicate_factors
    datasets = {"posterior": _parameters_dataset(preprocessing, posterior.weights, sites, factors)}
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
    sites = _user_sites(fit, sites)
    datasets = {"prior": _parameters_dataset(preprocessing, weights, sites)}

    if inputs is not None:
        simulated, _ = draws_for_rows(fit, rng, inputs, weights, noise_root)
        datasets["prior_predictive"] = _targets_dataset(preprocessing, simulated)

    # The site is W itself unless there is a point mass, a background or task-specific effects.
    has_density = (
        shared_site(hierarchy) == "W"
        and hierarchy.annotations is None
        and not has_declared_parts(model)
        and family_of(hierarchy.prior) != "coupled"
    )
    if has_density:
        log_densities = log_prior(
            hierarchy, posterior.for_prediction, posterior.sites, fit.estimates.task_covariance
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
        by_row = datasets["log_likelihood"].sum("task", skipna=False, keep_attrs=True)
        return datasets | {"log_likelihood": by_row.isel(row=is_observed.any("task").values)}

    row, task = (xr.Variable("cell", index) for index in np.nonzero(is_observed.values))
    cells = is_observed.isel(row=row, task=task).set_xindex("task").coords
    # A slice makes no copy of the draws, which can take gigabytes.
    kept = slice(None) if is_observed.all() else np.flatnonzero(is_observed)

    def by_cell(dataset: xr.Dataset) -> xr.Dataset:
        targets = dataset["Y"]
        values = targets.values.reshape(*targets.shape[:-2], -1)[..., kept]
        listed = dataset.drop_dims(["row", "task"]).assign(Y=((*targets.dims[:-2], "cell"), values))
        return listed.assign_coords(cells)

    return datasets | {name: by_cell(each) for name, each in datasets.items() if "Y" in each}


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
    posterior = _draw_posterior(fit, rng, draws)
    datasets = _posterior_datasets(fit, posterior)

    inputs = None if X is None else preprocessing.encode_new_features(X)
    if inputs is not None:
        n_rows = inputs.shape[0]
        targets = None if Y is None else paired_targets(preprocessing.encoding, X, Y, n_rows)
        simulated, log_likelihood = draws_for_rows(
            fit, rng, inputs, posterior.for_prediction, posterior.noise_root, targets, by
        )
        datasets["posterior_predictive"] = _targets_dataset(preprocessing, simulated)
        if targets is not None and log_likelihood is not None:
            datasets["log_likelihood"] = _targets_dataset(preprocessing, log_likelihood)
            datasets["observed_data"] = _targets_dataset(preprocessing, targets)

    if prior:
        datasets |= _prior_datasets(fit, model, rng, inputs, posterior)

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


def draws_of_groups(
    fit: Fit,
    groups: Sequence[int] | np.ndarray,
    *,
    features: Sequence[int] | np.ndarray | None = None,
    draws: int | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """Draw W and the scales of only some groups, at a cost that barely grows with the others.

    ``groups`` and ``features`` are positions, whose order is kept. W is that of the ``features`` if
    any are given, and their groups are then added. A covariate's weight depends on every group that
    it correlates with, so it can cost a draw of them all.
    """
    preprocessing = fit.preprocessing
    group_of_feature = preprocessing.group_of_feature
    groups = np.asarray(groups, int)
    if features is None:
        members = np.flatnonzero(np.isin(group_of_feature, groups))
        _, places = np.unique(groups, return_index=True)
        place_of_member = places[np.unique(groups).searchsorted(group_of_feature[members])]
        features = members[np.argsort(place_of_member, kind="stable")]
    features = np.asarray(features, int)
    wanted = dict.fromkeys([*groups.tolist(), *group_of_feature[features].tolist()])
    groups = np.array([group for group in wanted if group >= 0], int)

    # A duplicate's weight is held in the column of another group. At least one group is drawn.
    functionals = preprocessing.weight_functionals()
    of_groups = np.flatnonzero(np.isin(group_of_feature, groups))
    used_columns = functionals[np.union1d(features, of_groups)].indices
    needed = np.union1d(groups, group_of_feature[preprocessing.column_order[used_columns]])
    chosen = ChosenGroups.of(
        preprocessing, needed[needed >= 0] if needed.max() >= 0 else np.arange(1)
    )
    weights, sites, duplicate_factors, _ = draw_jointly(
        np.random.default_rng(seed), fit, chosen, draws
    )

    to_standardized = functionals[features][:, drawn_columns(fit, chosen)]
    standardized = weights.reshape(-1, weights.shape[-1]) @ to_standardized.T
    coef = preprocessing.all_tasks(standardized.reshape(*weights.shape[:-1], -1), axis=-2)
    coef *= preprocessing.y_scale[:, None] * preprocessing.x_factor[features]
    if duplicate_factors is not None:
        of_features = group_of_feature[features]
        places = np.where(of_features >= 0, chosen.groups.searchsorted(of_features), -1)
        coef *= _by_feature(duplicate_factors, places)

    values = {"W": coef}
    if sites:
        by_name = _group_sites(fit, sites, chosen.groups)
        places = chosen.groups.searchsorted(groups)
        values |= {name: site[..., places] for name, site in by_name.items()}
    coordinates = {
        "chain": np.arange(coef.shape[0]),
        "draw": np.arange(coef.shape[1]),
        "task": _printable(preprocessing.encoding.tasks),
        "feature": _printable([preprocessing.encoding.features[j] for j in features]),
        "feature_group": _printable([preprocessing.group_names[i] for i in groups]),
    }
    variables = {name: (_dimensions(name, site), site) for name, site in values.items()}
    dataset = xr.Dataset(variables, coordinates)
    if draws is None and fit.chains is not None and fit.chains.chose_length:
        return _thinned(dataset, shape_of_draws(weights[0, 0], None)[1])
    return dataset


def means_datatree(fit: Fit) -> xr.DataTree:
    """Make a tree that has the posterior means of W and μ as its single draw."""
    means = _parameters_dataset(fit.preprocessing, fit.weights.mean[None, None], sites={})
    return xr.DataTree.from_dict({"posterior": means})
