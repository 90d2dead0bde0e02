"""This module makes the fit of some new tasks from a few rows, with the help of an old fit.

``transfer_draws.py`` has the model, and draws each new task's weights. The credible sets come from
the *search*, which is an ordinary fit to the new rows alone.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from scipy import sparse

from ...models._model import Model, likelihoods_of, match_labels
from ...models._structure import names_of
from ...models.likelihoods import Categorical, Gaussian, Probit
from ...models.priors import VarianceGamma
from ..data.encoding import Encoding
from ..data.imputation import FeatureModel
from ..data.preprocessing import Preprocessing
from ..data.random_effects import RandomEffectTerm
from ..data.rows import Chunk, paired_targets
from ..data.summary import Summary
from ..data.tables import Table, column_at, distinct_values, target_table
from ..data.targets import TargetEncoding
from ..memory import require_memory
from ..status import Status, WarningNotice
from . import summaries
from .building import build_fit, marginals_of_draws
from .credible_sets import adjusted_group_lfsr, in_signals, min_std_for_lfsr, with_pip
from .fit import Chains, Estimates, Fit, SelectionSource
from .new_rows import filled_rows
from .scales import SampledScales
from .terms import with_levels, with_term
from .transfer_draws import N_CHAINS, N_DRAWS, TaskDraws, draw_target, transfer_prior
from .weights import SampledWeights

# A new task needs this many observations, for an intercept, a noise variance and any signal.
_MIN_OBSERVATIONS = 3

# The time grows with the cube of the number of observations, so a task can have at most this many.
_MAX_OBSERVATIONS = 1000

# Making and summarising the draws of the weights takes about this many copies of them.
_COPIES_OF_DRAWS = 8

# A variance that would be zero is raised to this, so that it can be inverted.
_MIN_VARIANCE = 1e-12


# The encoding and the preprocessing of the new fit.


def _default_likelihood(values: Collection[Any]) -> str:
    """Choose a target's likelihood from its distinct values."""
    is_binary = len(values) == 2 or set(values) <= {0, 1}
    has_words = any(isinstance(value, str) for value in values)
    return "categorical" if is_binary or has_words else "gaussian"


def new_encoding(old: Encoding, model: Model, Y: Table, likelihood: Any) -> Encoding:
    """Give the encoding that has the old features and the new targets."""
    table = target_table(Y)[0]
    n_targets = table.shape[1]
    if likelihood is None:
        columns = (column_at(table, target) for target in range(n_targets))
        likelihood = [_default_likelihood(distinct_values(column)) for column in columns]

    model = match_labels(dataclasses.replace(model, likelihood=likelihood), None, names_of(Y))
    likelihoods = likelihoods_of(model, n_targets)
    for declared in likelihoods:
        if not isinstance(declared, Gaussian | Probit | Categorical):
            raise ValueError(
                f"transfer takes continuous targets, labels and classes; got {declared!r}."
            )
    return dataclasses.replace(old, **TargetEncoding.fields_of(Y, likelihoods))


def _encoding_without_random_effects(encoding: Encoding) -> Encoding:
    """Tabulate each random effect with no levels and no variance, so that it adds nothing."""
    for term, _ in encoding.terms_of(RandomEffectTerm):
        n_levels = len(term.counts)
        zeros = np.zeros((n_levels + 1, len(encoding.tasks)))
        zeroed_term = dataclasses.replace(
            term, basis=None, effects=zeros[:-1], variances=zeros, unexplained=None
        )
        encoding = with_term(encoding, zeroed_term)

    terms = encoding.terms_of(RandomEffectTerm)
    random_effects = {term.column: len(term.counts) for term, _ in terms}
    for name, n_levels in random_effects.items():
        encoding = with_levels(encoding, name, is_kept=np.zeros(n_levels, bool))
    unsaved_levels = tuple(name for name in encoding.unsaved_levels if name not in random_effects)
    return dataclasses.replace(encoding, unsaved_levels=unsaved_levels)


def _with_zero_columns(old: Fit, is_zero: np.ndarray) -> Fit:
    """Treat these features as if they had been zero in all the old rows."""
    preprocessing = old.preprocessing
    return old.with_preprocessing(
        x_mean=np.where(is_zero, 0.0, preprocessing.x_mean),
        x_factor=np.where(is_zero, 0.0, preprocessing.x_factor),
    )


def _with_new_features(old: Preprocessing, features: np.ndarray) -> Preprocessing:
    """Standardise every one of the user's features, whether or not the old fit did so.

    A feature that was constant in the old rows takes its mean and its unit from the new rows.
    """
    n_rows, n_features = features.shape
    no_targets = features[:, :0]
    summary = Summary.of(Chunk(features, no_targets, np.ones(n_rows)), with_scatter=False)
    of_new_rows = FeatureModel.of(summary, n_features)
    is_new = (old.x_factor == 0) & (of_new_rows.std > 0)
    feature_model = dataclasses.replace(
        old.feature_model,
        mean=np.where(is_new, of_new_rows.mean, old.feature_model.mean),
        std=np.where(is_new, of_new_rows.std, old.feature_model.std),
        span=np.where(is_new, of_new_rows.span, old.feature_model.span),
    )
    if feature_model.low is not None:
        assert of_new_rows.low is not None
        low = np.where(is_new, of_new_rows.low, feature_model.low)
        feature_model = dataclasses.replace(feature_model, low=low)

    is_user_feature = np.arange(n_features) < old.encoding.n_reported_features
    is_standardized = is_new | (is_user_feature & (old.x_factor > 0))
    inverse_std = 1 / np.where(feature_model.std > 0, feature_model.std, 1)
    return dataclasses.replace(
        old,
        x_mean=np.where(is_new, of_new_rows.mean, old.x_mean),
        x_factor=np.where(is_standardized, inverse_std, old.x_factor),
        feature_model=feature_model,
    )


def _check_targets(encoding: Encoding, targets: np.ndarray) -> None:
    """Refuse a new task that has too few or too many observations, or that is constant."""
    has_noise = encoding.likelihoods.has_noise
    for task, column, is_continuous in zip(encoding.tasks, targets.T, has_noise, strict=True):
        observed = column[~np.isnan(column)]
        if not _MIN_OBSERVATIONS <= len(observed) <= _MAX_OBSERVATIONS:
            raise ValueError(
                f"transfer takes {_MIN_OBSERVATIONS} to {_MAX_OBSERVATIONS:,} values of a target, "
                f"but {task!r} has {len(observed):,}. With more, fit it afresh."
            )
        if is_continuous and not np.ptp(observed):
            raise ValueError(f"The target {task!r} is constant, so there is nothing to learn.")


def _with_new_tasks(old: Preprocessing, encoding: Encoding, targets: np.ndarray) -> Preprocessing:
    """Put the new tasks in place of the old, and use the standardised features as internal ones."""
    n_features = len(old.x_mean)
    is_continuous = encoding.likelihoods.has_noise
    averages = np.nanmean(targets, axis=0)
    return dataclasses.replace(
        old,
        encoding=encoding,
        feature_map=sparse.eye_array(n_features, format="csr"),
        column_order=np.arange(n_features),
        fitted=np.arange(len(is_continuous)),
        y_average=averages,
        y_mean=np.where(is_continuous, averages, 0.0),
        y_scale=np.where(is_continuous, np.nanstd(targets, axis=0), 1.0),
    )


# The draws, and their summaries.


def _draw_tasks(
    old: Fit, preprocessing: Preprocessing, rows: np.ndarray, targets: np.ndarray, seed: int
) -> TaskDraws:
    """Draw each new target by itself, from internal rows and targets: (chain, draw, P, ...)."""
    n_floats = N_CHAINS * N_DRAWS * targets.shape[1] * len(preprocessing.x_mean)
    require_memory(_COPIES_OF_DRAWS * n_floats, "The new tasks' draws", "Transfer fewer at a time.")

    rng = np.random.default_rng(seed)
    by_task = []
    encoding = preprocessing.encoding
    for likelihood, tasks in zip(
        encoding.target_likelihoods, encoding.tasks_of_target, strict=True
    ):
        prior = transfer_prior(old, preprocessing.x_factor, is_label=not likelihood.has_noise)
        is_observed = ~np.isnan(targets[:, tasks.start])
        observed = targets[is_observed][:, tasks]
        by_task += draw_target(rng, prior, rows[is_observed], observed, likelihood)
    return TaskDraws(*(np.stack(field, axis=2) for field in zip(*by_task, strict=True)))


def _slopes(draws: TaskDraws) -> np.ndarray:
    """Give the draws of the weights without the intercept, (chain · draw, P, D)."""
    return draws.weights.reshape(-1, *draws.weights.shape[2:])[..., :-1]


def _estimates(draws: TaskDraws) -> Estimates:
    """Summarise the draws. Σ is ⟨WWᵀ⟩, in which the tasks are independent."""
    slopes = _slopes(draws)
    std, lfsr = marginals_of_draws(slopes)
    mean = slopes.mean(0)
    return Estimates(
        std=std,
        lfsr=lfsr,
        task_covariance=mean @ mean.T + np.diag((std**2).sum(1) + _MIN_VARIANCE),
        noise=np.diag((draws.noise_std**2).mean((0, 1))),
        fit_variance=draws.fit_variance.mean((0, 1)),
    )


def _scales(draws: TaskDraws, group_of_feature: np.ndarray) -> SampledScales:
    """Give each group the mean prior variance of its weights, over its features and the tasks."""
    # Covariates have the group −1, so they fall in a last column, which is dropped.
    n_groups = group_of_feature.max() + 1
    membership = sparse.eye_array(n_groups + 1, format="csr")[group_of_feature][:, :-1]
    by_feature = draws.prior_variances.mean(2).reshape(-1, len(group_of_feature))
    by_group = by_feature @ membership / membership.sum(0)
    scale = by_group.reshape(N_CHAINS, N_DRAWS, -1).clip(_MIN_VARIANCE)
    return SampledScales({"gamma": 1 / scale, "scale": scale, "noise_variance": draws.noise_std**2})


# The selection.


def _search_model(old: Fit, preprocessing: Preprocessing) -> Model:
    """Declare the search. Half of its prior weight is even, and half follows the old fit's pip."""
    old_pip = old.selection.pip
    if old_pip is None:
        old_pip = 1 - adjusted_group_lfsr(old).clip(max=1)
    group_of_feature = preprocessing.group_of_feature
    group_pip = summaries.mean_by_group(group_of_feature, old_pip)
    prior_weights = group_pip / max(group_pip.sum(), 1) + 1 / len(group_pip)

    likelihoods = preprocessing.encoding.target_likelihoods
    return Model(
        VarianceGamma(),
        groups=np.maximum(group_of_feature, 0),
        covariates=group_of_feature < 0,
        group_covariance=None,
        prior_weights=dict(enumerate(prior_weights)),
        task_specific=True,
        likelihood=["gaussian" if declared.has_noise else declared for declared in likelihoods],
    )


def _by_target(encoding: Encoding, targets: np.ndarray) -> np.ndarray:
    """Give the search one column for each target, in which a class is its position."""
    columns = []
    for tasks in encoding.tasks_of_target:
        codes = np.arange(len(tasks)) if len(tasks) > 1 else np.ones(1)
        columns.append(targets[:, tasks] @ codes)
    return np.column_stack(columns)


def _with_signals_of_search(fit: Fit, search: Fit) -> Fit:
    """Take the credible sets from the search, and make no sign surer than it is there.

    The transfer's prior repeats the old fit's choice among correlated features, and cannot move an
    effect to a neighbour. The search can.
    """
    lfsr = np.maximum(fit.estimates.lfsr, summaries.lfsr(search))
    min_std = np.where(lfsr > fit.estimates.lfsr, min_std_for_lfsr(fit, lfsr), 0.0)
    sets = tuple(
        nested._replace(lfsr=search.preprocessing.all_tasks(nested.lfsr, axis=0, fill=1.0))
        for nested in search.selection.sets or ()
    )
    fit = fit.with_selection(
        source=SelectionSource.SINGLE_EFFECTS,
        sets=sets,
        lfsr=lfsr,
        std=np.maximum(fit.estimates.std, min_std),
    )
    return with_pip(fit, summaries.pip(search))


def _explained_variances(fit: Fit, features: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """Give the variance over the new rows of the covariates, signals, background and noise, (P, 4).

    ``features`` are standardised, and ``slopes`` are draws of their weights, (draws, P, D).
    """
    centred = features - features.mean(0)
    root = np.linalg.qr(centred, "r") / np.sqrt(len(features))  # of the features' covariance

    def variance_due_to(is_counted: np.ndarray) -> np.ndarray:
        by_task = []
        for task_slopes in slopes.swapaxes(0, 1):
            projections = np.where(is_counted, task_slopes, 0.0) @ root.T
            by_task.append((projections**2).sum(1).mean())
        return np.array(by_task)

    is_covariate = fit.preprocessing.group_of_feature < 0
    covariates = variance_due_to(is_covariate)
    all_shrunk = variance_due_to(~is_covariate)
    selected = np.minimum(variance_due_to(in_signals(fit)), all_shrunk)
    noise = np.diag(fit.estimates.noise)
    return np.column_stack([covariates, selected, all_shrunk - selected, noise])


def fit_new_tasks(
    old: Fit,
    model: Model,
    encoding: Encoding,
    X: Table,
    Y: Table,
    seed: int,
    search: Callable[[Model, np.ndarray, np.ndarray], Fit],
) -> Fit:
    """Fit each new target by itself. ``encoding`` has the old features and the new targets.

    ``search`` makes an ordinary fit of a model to features and targets.
    """
    features = filled_rows(old, old.preprocessing.encode_new_features(X)).features

    # The columns of random effects become zero, and the new tasks' noise takes in their variance.
    encoding = _encoding_without_random_effects(encoding)
    is_random_effect = encoding.made_by(RandomEffectTerm)
    old = _with_zero_columns(old, is_random_effect)
    features = np.where(is_random_effect, 0.0, features)

    targets = encoding.working_targets(paired_targets(encoding, X, Y, features.shape[0]))
    _check_targets(encoding, targets)
    preprocessing = _with_new_features(old.preprocessing, features)
    preprocessing = _with_new_tasks(preprocessing, encoding, targets)

    rows = preprocessing.internal_features(features)
    draws = _draw_tasks(old, preprocessing, rows, preprocessing.internal_targets(targets), seed)
    search_fit = search(_search_model(old, preprocessing), features, _by_target(encoding, targets))

    fit = build_fit(
        method="transfer",
        model=model,
        status=Status(old.status.reason, n_iter=0),  # it is only as sound as the old fit
        preprocessing=preprocessing,
        weights=SampledWeights(draws.weights),
        estimates=_estimates(draws),
        scales=_scales(draws, preprocessing.group_of_feature),
        chains=Chains(statistics={}, noise_roots=draws.noise_std, is_diagonal=True),
        notices=[notice for notice in search_fit.notices if isinstance(notice, WarningNotice)],
    )
    fit = _with_signals_of_search(dataclasses.replace(fit, schema=old.schema), search_fit)
    return fit.with_selection(explained=_explained_variances(fit, rows[:, :-1], _slopes(draws)))
