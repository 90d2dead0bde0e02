"""The one preprocessing step: from a model and the user's data to what every method works on."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import ndtri

from ...models._layout import Layout, make_layout, number_groups
from ...models._model import Model
from .._numerics.solver import Design
from .batches import make_block
from .encoding import listed
from .feature_map import Products, make_mixing, merge_duplicates
from .preprocessing import Preprocessing
from .rows import LocalRows, Rows
from .source import Source, feature_groups
from .statistics import Columns

NOISE_FLOOR = 1e-8
"""The smallest learnt noise variance, as a share of the target's variance."""
_FEWEST_OBSERVATIONS = 3


class Targets(NamedTuple):
    """Y, or ⟨Y⟩ where cells are latent, as the solver sees it."""

    response: Any  # see Design
    offset_response: Any  # Yᵀ[covariates, 1]
    squares: Any  # Σ_n ⟨y²⟩, (P,)
    entropy: Any  # of q(Y)


class Data(NamedTuple):
    """The arrays that jitted steps read. Their size does not grow with N, unless D > N."""

    design: Design
    offset_norms: Any  # squared norms of the covariates and of the constant
    targets: Targets  # zeros where cells are latent
    target_products: Any  # YᵀY
    target_variance: Any  # (P,); 1 for labels
    is_probit: Any

    @property
    def total_weight(self) -> Any:
        """N, counting the weights of the rows."""
        return self.offset_norms[-1]


@dataclasses.dataclass(frozen=True)
class Problem:
    """A model made specific to one data set."""

    declared: Model  # groups and covariates by feature; all tasks
    model: Model  # the same for the fitted tasks
    layout: Layout
    preprocessing: Preprocessing
    data: Data  # NumPy arrays
    blocks: Rows | None  # only if some cells are labels or missing
    weight_variance: float  # of a weight, if all features together explained half of Y
    source: Source
    notices: tuple[str, ...]

    @property
    def n_tasks(self) -> int:
        return len(self.preprocessing.fitted)


def _check_source(model: Model, source: Source, targets: Columns) -> None:
    summary, tasks = source.summary, source.encoding.tasks
    if summary.n_rows == 0:
        raise ValueError("There is nothing to fit: X has no rows, or every sample_weight is zero.")
    if summary.weight < _FEWEST_OBSERVATIONS:
        raise ValueError(
            f"A fit needs at least {_FEWEST_OBSERVATIONS} rows, counting sample_weight as "
            f"frequencies; got {summary.weight:g} sample(s)."
        )
    if empty := [task for task, count in zip(tasks, targets.weight, strict=True) if count == 0]:
        raise ValueError(f"Column {listed(empty)} of Y has no observed value: it is all NaN.")
    if not np.isfinite(summary.columns.squares).all():
        name = (*source.encoding.features, *tasks)[np.isfinite(summary.columns.squares).argmin()]
        raise ValueError(f"Column {name!r} has values too large to square; change its unit.")
    model._check_tasks(len(tasks))
    if model.noise == "correlated" and summary.n_missing[-len(tasks) :].any():
        raise ValueError('noise="correlated" needs complete targets, but Y has missing values.')


def _scale_targets(
    model: Model, targets: Columns, is_probit: np.ndarray, is_fitted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the unit of each target."""
    variance, scaled = targets.variance, is_fitted & ~is_probit
    mean, scale = np.zeros(len(variance)), np.ones(len(variance))
    if model.standardize and scaled.any():
        mean[scaled] = targets.mean[scaled]
        pooled = model.noise == "shared"
        scale[scaled] = np.sqrt(variance[scaled].mean() if pooled else variance[scaled])
    labels, values = ~is_fitted & is_probit, ~is_fitted & ~is_probit
    mean[labels] = ndtri(((targets.mean * targets.weight + 0.5) / (targets.weight + 1))[labels])
    mean[values] = targets.mean[values]
    floor = NOISE_FLOOR * np.where(targets.mean == 0, 1, targets.mean**2)
    scale[values] = np.sqrt(np.maximum(variance, floor))[values]
    return mean, scale


def _restrict(model: Model, fitted: np.ndarray) -> Model:
    """The model of some of its tasks."""
    changes: dict[str, Any] = {}
    for name in ("likelihood", "noise_variance", "task_covariance"):
        if (values := np.asarray(getattr(model, name))).ndim:
            changes[name] = values[np.ix_(*[fitted] * values.ndim)]
    return dataclasses.replace(model, **changes) if len(fitted) else model


def _standardized_products(source: Source, x_mean: np.ndarray, x_factor: np.ndarray) -> Products:
    if source.summary.scatter is not None:
        gram = source.summary.scatter[: len(x_mean), : len(x_mean)]
        return Products(gram * x_factor * x_factor[:, None], True)
    assert source.whole is not None
    rows = source.whole.dense().features - x_mean
    rows *= x_factor
    rows *= np.sqrt(source.whole.weights)[:, None]
    return Products(rows, False)


def _make_data(
    source: Source, record: Preprocessing, products: Products, norms: np.ndarray, is_latent: bool
) -> Data:
    n_features, count = len(record.x_mean), source.summary.weight
    n_shrunk, is_probit = n_features - len(norms), source.encoding.is_probit[record.fitted]
    scale, columns = record.y_scale[record.fitted], n_features + record.fitted
    targets = source.summary.columns.take(columns)
    mean = (targets.mean - record.y_mean[record.fitted]) / scale
    mixed = products.matrix @ record.mixing
    if source.summary.scatter is None:
        assert source.whole is not None
        internal = record.internal_targets(source.whole.targets)
        response = np.nan_to_num(internal.T) * np.sqrt(source.whole.weights)
        design, by_covariate = mixed[:, :n_shrunk], response @ mixed[:, n_shrunk:]
        squares = response @ response.T
    else:
        scatter = source.summary.scatter[columns] / scale[:, None]
        cross = (scatter[:, :n_features] * record.x_factor) @ record.mixing
        design = (record.mixing.T @ mixed)[:n_shrunk, :n_shrunk]
        response, by_covariate = cross[:, :n_shrunk], cross[:, n_shrunk:]
        squares = scatter[:, columns] / scale + count * np.outer(mean, mean)
    known = Targets(
        response, np.column_stack([by_covariate, count * mean]), np.diag(squares), np.zeros(())
    )
    return Data(
        Design(np.ascontiguousarray(design)),  # type: ignore[arg-type]
        np.append(norms, count),
        jax.tree.map(np.zeros_like, known) if is_latent else known,
        squares,
        np.where(is_probit, 1.0, targets.variance / scale**2),
        is_probit,
    )


def _make_blocks(source: Source, record: Preprocessing) -> Rows:
    assert source.rows is not None
    if source.summary.scatter is None:  # a wide response has a column per row, so is not split
        whole = source.whole
        return LocalRows(lambda: iter([whole]), True).map(functools.partial(make_block, record, 1))
    return source.rows.map(functools.partial(make_block, record, 64))


def make_problem(model: Model, source: Source, *, for_ep: bool = False) -> Problem:
    """Standardise. EP also needs duplicate columns in one group, and groups orthogonal."""
    encoding, summary, notices = source.encoding, source.summary, list(source.notices)
    n_features, is_probit = len(encoding.features), encoding.is_probit
    features = summary.columns.take(slice(n_features))
    targets = summary.columns.take(slice(n_features, None))
    _check_source(model, source, targets)

    is_fitted = ~targets.is_constant & (targets.weight >= _FEWEST_OBSERVATIONS)
    if idle := [encoding.tasks[p] for p in np.flatnonzero(~is_fitted)]:
        notices.append(
            f"Target {listed(idle)} is constant or has under {_FEWEST_OBSERVATIONS} "
            "observations, so it gets an offset only."
        )
    varies = ~features.is_constant & (features.squares > 0)
    x_factor = varies / np.sqrt(np.where(varies & model.standardize, features.variance, 1))
    products = _standardized_products(source, features.mean, x_factor)

    labels, covariates = feature_groups(model, encoding)
    names, group_of_feature = number_groups(labels, covariates)
    first = merge_duplicates(group_of_feature, products) if for_ep else np.arange(len(names))
    labels = [names[first[g]] if g >= 0 else labels[j] for j, g in enumerate(group_of_feature)]
    layout = make_layout(number_groups(labels, covariates)[1])
    is_plain = model.groups is None and len(set(labels)) == n_features
    declared = dataclasses.replace(
        model, groups=None if is_plain else labels, covariates=covariates or None
    )

    mixing, norms = make_mixing(layout, products, summary.weight, orthogonal_groups=for_ep)
    fitted = np.flatnonzero(is_fitted)
    record = Preprocessing(
        encoding,
        tuple(names),
        group_of_feature,
        features.mean,
        x_factor,
        mixing,
        layout.column_order,
        fitted,
        targets.mean,
        *_scale_targets(model, targets, is_probit, is_fitted),
    )
    is_latent = bool((is_probit | (summary.n_missing[n_features:] > 0))[fitted].any())
    data = _make_data(source, record, products, norms, is_latent)
    total_variance = products.diagonal()[layout.order].sum() / summary.weight
    return Problem(
        declared,
        _restrict(declared, fitted),
        layout,
        record,
        data,
        _make_blocks(source, record) if is_latent else None,
        0.5 * data.target_variance.sum() / max(len(fitted), 1) / (total_variance or 1.0),
        source,
        tuple(notices),
    )
