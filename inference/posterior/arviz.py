"""A posterior as the DataTree that ArviZ reads."""

import functools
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
from ..memory import require_memory
from .factors import Draws
from .fit import Fit
from .groups import GroupFactors
from .prediction import Mixture, cell_log_densities, filled_rows, shared_and_own
from .terms import refuse_tabulated, refuse_unsaved_coordinates
from .weights import GaussianWeights, shape_of_draws


class Predictors(NamedTuple):
    f: np.ndarray  # (chain, draw, N, P)
    noise_root: np.ndarray  # Ψ's Cholesky factor, (P, P) or (chain, draw, P, P)


def predictors(
    fit: Fit, rng: np.random.Generator, features: Matrix, weights: np.ndarray, root: np.ndarray
) -> Predictors:
    """``weights`` and ``root`` are internal. A missing feature adds its own noise."""
    record = fit.preprocessing
    new = filled_rows(fit, features)
    n_cells = weights.shape[0] * weights.shape[1] * len(new.features) * len(record.y_mean)
    require_memory(6 * n_cells, "Draws for every row", "Ask for fewer draws, or pass fewer rows.")
    rows = record.internal_features(new.features)
    f = record.y_mean + record.y_scale * record.all_tasks(rows @ weights.mT) + new.offsets
    if (variance := new.from_missing + new.from_terms).any():
        f += np.sqrt(variance) * rng.normal(size=f.shape)
    return Predictors(f, record.y_scale[:, None] * record.task_matrix(root))


def simulate(fit: Fit, rng: np.random.Generator, given: Predictors) -> np.ndarray:
    """A count, or the like, gets the shared part of its noise here, and the rest by itself."""
    root, likelihoods = given.noise_root, fit.preprocessing.likelihoods
    shared, own = shared_and_own(fit, (root**2).sum(-1))
    if shared.any():
        of_others = np.eye(len(likelihoods)) * (own * ~likelihoods.is_latent_normal)[..., None]
        values, vectors = np.linalg.eigh(root @ root.mT - of_others)
        root = vectors * np.sqrt(values.clip(0))[..., None, :]
    residuals = rng.normal(size=given.f.shape) @ root.mT
    f = given.f + residuals * ~likelihoods.is_latent_normal if shared.any() else given.f
    simulated = likelihoods.apply(
        lambda likelihood: functools.partial(likelihood._simulate, rng),
        f,
        residuals,
        own[..., None, :],
    )
    return np.asarray(simulated)


def _conditionals(
    given: Predictors, targets: np.ndarray, on_all_others: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and noise variance of each cell, given other cells that its row has."""
    f, noise = given.f.copy(), given.noise_root @ given.noise_root.mT
    variance = np.ones_like(f) * np.einsum("...aa->...a", noise)[..., None, :]
    patterns, pattern_of_row = np.unique(~np.isnan(targets), axis=0, return_inverse=True)
    for k, tasks in enumerate(map(np.flatnonzero, patterns)):
        cells = (..., *np.ix_(pattern_of_row == k, tasks))
        block = noise[(..., *np.ix_(tasks, tasks))]
        whiten = np.linalg.inv(block if on_all_others else np.linalg.cholesky(block))
        diagonal = np.einsum("...aa->...a", whiten)[..., None, :]
        f[cells] = targets[cells] - (targets[cells] - f[cells]) @ whiten.mT / diagonal
        variance[cells] = 1 / diagonal if on_all_others else diagonal**-2
    return f, variance


def log_likelihoods(fit: Fit, given: Predictors, targets: np.ndarray, by: str) -> np.ndarray:
    """Of each cell, and zero for a missing one.

    By cell, each is given the rest of its row. By row, it is given those before it, so that the sum
    is the row's joint density. The two differ only where the noise is correlated. A cell that is
    not Gaussian is always taken alone.
    """
    f, noise = given.f, (given.noise_root**2).sum(-1)[..., None, :]
    if np.tril(given.noise_root, -1).any():
        working = fit.preprocessing.encoding.working_targets(targets)
        gaussian = np.where(fit.preprocessing.likelihoods.is_conjugate, working, np.nan)
        f, noise = _conditionals(given, gaussian, on_all_others=by == "cell")
    return cell_log_densities(fit, targets, Mixture(f, *shared_and_own(fit, noise)))


type Variables = Mapping[str, tuple[tuple[str, ...], np.ndarray]]
"""The dimensions and values of each variable of a group."""

_CELLS = ("chain", "draw", "row", "task")
_DIMENSIONS = {
    "W": ("task", "feature"),
    "mu": ("task",),
    "noise_variance": ("task",),
    "gamma": ("group",),
    "log_gamma": ("group",),
    "scale": ("group",),
    "annotation_effects": ("annotation",),
    "V": ("task", "rank"),
    "Z": ("rank", "shrunk_feature"),
    "task_correlation": ("task_pair",),
}


def _dimensions(name: str, values: np.ndarray) -> tuple[str, ...]:
    if name.startswith("Omega"):
        return "chain", "draw", f"{name}_group", f"{name}_row", f"{name}_column"
    if name.startswith("likelihood_"):
        return "chain", "draw", f"{name}_task"
    own = (f"{name}_dim_{k}" for k in range(values.ndim - 2))  # of a site of the user's prior
    return "chain", "draw", *_DIMENSIONS.get(name, own)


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


def _dataset(record: Preprocessing, variables: Variables) -> xr.Dataset:
    dataset = xr.Dataset(variables, attrs={"inference_library": "sbmtl"})
    return dataset.assign_coords(
        {d: _coordinate(record, str(d), size) for d, size in dataset.sizes.items()}
    )


def _pair_correlations(covariance: np.ndarray) -> np.ndarray:
    """Those above the diagonal; the constant diagonal would upset R-hat."""
    first, second = np.triu_indices(covariance.shape[-1], 1)
    return np.asarray(correlation_of(covariance))[..., first, second]


def _group_sizes(model: Model, layout: Layout) -> np.ndarray | float:
    """tr Ω_i/D_i where Ω_i is known, which the fit saw as I."""
    if (roots := known_roots(model.group_covariance, layout)) is None:
        return 1.0
    sizes = np.concatenate([(root**2).sum(2).mean(1) for root in roots])
    return sizes[np.argsort(layout.group_order)]


def _parameters(
    record: Preprocessing, model: Model, weights: np.ndarray, sites: Draws
) -> xr.Dataset:
    """Draws by the user's groups and for all tasks, with W, μ and σ² in the user's units."""
    if not sites:
        return _with_weights(record, weights, sites)
    shrunk, layout = record.group_of_feature >= 0, layout_of(model, len(record.x_mean))
    fitted_group = np.empty(len(record.group_names), int)  # groups that EP merged share draws
    fitted_group[record.group_of_feature[shrunk]] = layout.group_of_column[shrunk]
    sites = sites | {"scale": sites["scale"] * _group_sizes(model, layout)}
    sites |= {name: sites[name][..., fitted_group] for name in ("gamma", "scale")}
    sites["log_gamma"] = np.log(sites["gamma"])
    if (covariance := sites.pop("task_covariance", None)) is not None and len(record.fitted) > 1:
        sites["task_correlation"] = _pair_correlations(covariance)
    if "V" in sites:
        sites["V"] = record.all_tasks(sites["V"], -2)
    if "noise_variance" in sites:
        noise = record.all_tasks(sites["noise_variance"], fill=1.0)
        sites["noise_variance"] = noise * record.y_scale**2
    return _with_weights(record, weights, sites)


def _with_weights(record: Preprocessing, weights: np.ndarray, sites: Draws) -> xr.Dataset:
    coef, intercept = record.user_weights(weights)
    sites = sites | {"W": coef, "mu": intercept}
    return _dataset(
        record, {name: (_dimensions(name, values), values) for name, values in sites.items()}
    )


def means_datatree(fit: Fit) -> xr.DataTree:
    """The posterior means of W and μ as a single draw."""
    means = _with_weights(fit.preprocessing, fit.weights.mean[None, None], {})
    return xr.DataTree.from_dict({"posterior": means})


def _of_targets(record: Preprocessing, values: np.ndarray) -> xr.Dataset:
    return _dataset(record, {"Y": (_CELLS[-values.ndim :], values)})


def _arranged(groups: dict[str, xr.Dataset], by: str) -> dict[str, xr.Dataset]:
    """ArviZ cannot take a log-likelihood that never varies, so what is unobserved is left out."""
    is_observed = groups["observed_data"]["Y"].notnull()
    if by == "row":
        by_row = groups["log_likelihood"].sum("task", keep_attrs=True)
        return groups | {"log_likelihood": by_row.isel(row=is_observed.any("task").values)}
    row, task = (xr.Variable("cell", index) for index in np.nonzero(is_observed.values))
    return {
        name: group.isel(row=row, task=task).set_xindex("task") if "Y" in group else group
        for name, group in groups.items()
    }


def _draw(
    fit: Fit, layout: Layout, rng: np.random.Generator, n_draws: int | None
) -> tuple[np.ndarray, Draws]:
    """Internal weights, and the sites above them."""
    n_shrunk = len(layout.order)
    if isinstance(fit.scales, GroupFactors):
        shape = shape_of_draws(fit.weights.mean, n_draws)
        shrunk, sites = fit.scales.draw_jointly(rng, layout, shape[:2])
        assert isinstance(fit.weights, GaussianWeights)
        mean, variance = fit.weights.mean[:, n_shrunk:], fit.weights.intercept_variance
        intercepts = rng.normal(mean, np.sqrt(variance), (*shape[:2], *mean.shape))
        return np.concatenate([shrunk, intercepts], axis=-1), sites
    weights = fit.weights.draw(rng, n_draws)
    if fit.scales is None:
        return weights, {}
    return weights, fit.scales.draw(rng, layout, (weights - fit.weights.mean)[..., :n_shrunk])


def _of_usual_length(group: xr.Dataset, length: int) -> xr.Dataset:
    """Thin longer chains evenly, as ArviZ overlays trees only if they have equally many draws."""
    if group.sizes.get("draw", 0) <= length:
        return group
    chosen = group.isel(draw=np.arange(length) * group.sizes["draw"] // length)
    return chosen.assign_coords(draw=np.arange(length))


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
    check_choice("by", by, ("row", "cell"))
    if draws is not None:
        check_count("draws", draws)
    if X is None and Y is not None:
        raise ValueError("The log-likelihood needs X as well as Y.")
    if Y is not None:
        refuse_tabulated(fit, "a log-likelihood. Compare models with cross_validate")
    if prior and fit.scales is None:
        raise ValueError("This fit holds no draws of γ, which prior=True needs.")
    if prior:
        refuse_unsaved_coordinates(fit, model, "prior=True")
    record, rng = fit.preprocessing, np.random.default_rng(seed)
    weights, sites = _draw(fit, layout_of(model, len(record.x_mean)), rng, draws)
    n_draws = weights.shape[1]
    root, groups = np.linalg.cholesky(fit.estimates.noise), dict[str, xr.Dataset]()
    if fit.chains is not None:
        root = fit.chains.full_noise_roots()[:, :n_draws]
        if "noise_variance" in sites:
            sites["noise_variance"] = (root**2).sum(-1)
        statistics = {n: (_CELLS[:2], v[:, :n_draws]) for n, v in fit.chains.statistics.items()}
        groups |= {"sample_stats": _dataset(record, statistics)} if statistics else {}
    groups = {"posterior": _parameters(record, model, weights, sites)} | groups

    features = None if X is None else record.encode_new_features(X)
    if features is not None:
        given = predictors(fit, rng, features, weights, root)
        groups["posterior_predictive"] = _of_targets(record, simulate(fit, rng, given))
        if Y is not None:
            targets = paired_targets(record.encoding, X, Y, features.shape[0])
            cells = log_likelihoods(fit, given, targets, by)
            groups["log_likelihood"] = _of_targets(record, cells)
            groups["observed_data"] = _of_targets(record, targets)
    if prior:
        groups |= _prior_groups(fit, model, rng, features, weights, sites)
        for name in ("prior", "posterior"):  # plot_prior_posterior has a "group" of its own
            groups[name] = groups[name].rename(group="feature_group")
    if draws is None and fit.chains is not None and fit.chains.chose_length:
        length = shape_of_draws(fit.weights.mean, None)[1]
        groups = {name: _of_usual_length(group, length) for name, group in groups.items()}
    if names := list(fit.estimates.annotation_effects or ()):
        groups |= {
            n: g.assign_coords(annotation=names)
            for n, g in groups.items()
            if "annotation" in g.dims
        }
    return xr.DataTree.from_dict(groups if Y is None else _arranged(groups, by))


def _prior_groups(
    fit: Fit,
    model: Model,
    rng: np.random.Generator,
    features: Matrix | None,
    posterior_weights: np.ndarray,
    posterior_sites: Draws,
) -> dict[str, xr.Dataset]:
    """The prior has the variables of the posterior, and as many draws."""
    from ...models._program import shared_site
    from .prior_draws import draw_prior, internal, log_prior  # loads JAX

    record = fit.preprocessing
    layout = layout_of(model, len(record.x_mean))
    hierarchy = resolve(model, layout, record.likelihoods, record.n_rows)
    fitted = internal(hierarchy, record.fitted)
    weights, root, sites = draw_prior(fitted, rng, posterior_weights.shape[:2])
    sites["noise_variance"] = (root**2).sum(-1)
    sites = {name: sites[name] for name in posterior_sites if name in sites}
    groups = {"prior": _parameters(record, model, weights, sites)}
    if features is not None:
        given = predictors(fit, rng, features, weights, root)
        groups["prior_predictive"] = _of_targets(record, simulate(fit, rng, given))
    is_plain = shared_site(fitted) == "W" and fitted.annotations is None
    if is_plain and family_of(fitted.prior) != "coupled":
        terms = log_prior(fitted, posterior_weights, posterior_sites, fit.estimates.task_covariance)
        groups["log_prior"] = _dataset(record, {n: (_CELLS[:2], v) for n, v in terms.items()})
    return groups
