"""New tasks from a few rows, with a prior that the old tasks' weights give.

With Ŵ the old standardised weights and m_j the mean of Ŵ² over tasks, a new task's weights are
σ(√a Ŵᵀα + √b √m·β + √c γ), for standard normal α, β and γ: like the old tasks, on their features
alone, or anything. Each part is scaled to explain a variance of 1, so that a, b and c are ratios of
signal to noise. They are summed over a grid, and σ² is integrated out.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import log_ndtr, softmax

from ...models._constants import INTERCEPT_VARIANCE
from ...models._likelihoods.discrete import inverse_mills
from ...models._model import Model, likelihoods_of, match_labels
from ...models._structure import names_of
from ...models.likelihoods import Gaussian, Probit
from ...models.priors import VarianceGamma
from ..data.encoding import Encoding
from ..data.imputation import FeatureModel
from ..data.preprocessing import Preprocessing
from ..data.rows import Chunk, paired_targets
from ..data.summary import Summary
from ..data.tables import Table, column_at, distinct_values, target_table
from ..data.targets import TargetEncoding
from ..data.terms import RandomEffect
from ..memory import require_memory
from ..status import Status, WarningNotice
from . import summaries as selection
from .building import build_fit, marginals_of_draws
from .credible_sets import group_rates, in_signals, least_std, with_pip
from .fit import Chains, Estimates, Fit, SelectionSource
from .prediction import filled_rows
from .scales import SampledScales
from .summaries import standardized_weights
from .terms import with_levels
from .weights import SampledWeights

MOST_ROWS, FEWEST_ROWS = 1000, 3
_PROPORTIONS = np.array(
    [[1, 0.01, 0.001], [1, 0.1, 0.01], [1, 0.3, 0.3], [1, 1, 1], [0.3, 1, 0.03], [0, 0, 1]]
)
"""Of a, b and c. The last is an unrelated task, which has half of the prior's mass."""
_TOTALS = np.geomspace(0.03, 100, 8)
_GRID = np.kron(_TOTALS[:, None], _PROPORTIONS / _PROPORTIONS.sum(1, keepdims=True))
_LOG_PRIOR = np.log(np.where(_GRID[:, 0] > 0, 1, len(_PROPORTIONS) - 1))
_CHAINS, _DRAWS = 4, 250
_FLAT = 1e6
"""The prior variance of a continuous task's offset, over σ²."""
_EP_ITERATIONS, _EP_DAMPING = 12, 0.7


class _Prior(NamedTuple):
    """Of the D + 1 standardised weights, the intercept last."""

    like_old: np.ndarray  # (old tasks, D + 1)
    diagonals: np.ndarray  # the variances of the other two parts, and of the unshrunk: (3, D + 1)

    def variances(self, ratios: np.ndarray) -> np.ndarray:
        """All but the first part's."""
        return np.append(ratios[1:], 1) @ self.diagonals

    def kernels(self, rows: np.ndarray) -> np.ndarray:
        along = rows @ self.like_old.T
        return np.stack([along @ along.T, *(rows * own @ rows.T for own in self.diagonals)])


def _prior(old: Fit, unit: np.ndarray, intercept_variance: float) -> _Prior:
    record = old.preprocessing
    is_covariate, varies = record.group_of_feature < 0, unit > 0
    weights = (
        standardized_weights(old) * ~is_covariate * record.x_factor / np.where(varies, unit, 1)
    )
    squares = (weights**2).sum(0)
    same, anything = (part / (part.sum() or 1) for part in (squares, varies & ~is_covariate))
    is_new = varies & (record.x_factor == 0)  # the old rows say nothing against it
    same = np.where(is_new & ~is_covariate, (same @ same or 1) / max(is_new.sum(), 1), same)
    diagonals = np.pad(
        [same, anything, INTERCEPT_VARIANCE * (is_covariate & varies)], [(0, 0), (0, 1)]
    )
    diagonals[-1, -1] = intercept_variance
    return _Prior(np.pad(weights, [(0, 0), (0, 1)]) / np.sqrt(squares.sum() or 1), diagonals)


class _Sites(NamedTuple):
    """Gaussian observations that stand for a task's rows at one point of the grid."""

    values: np.ndarray
    variances: np.ndarray  # over σ²
    log_evidence: float
    squares: float = 0.0  # of a continuous task: σ² is this over a χ²(n − 1)


def _misfit(kernel: np.ndarray, values: np.ndarray, variances: np.ndarray) -> tuple[float, float]:
    total = kernel + np.diag(variances)
    return values @ np.linalg.solve(total, values), np.linalg.slogdet(total)[1]


def _continuous_sites(kernel: np.ndarray, y: np.ndarray) -> _Sites:
    """Under Jeffreys's prior for σ²."""
    squares, log_determinant = _misfit(kernel, y, ones := np.ones(len(y)))
    return _Sites(y, ones, -(log_determinant + (len(y) - 1) * np.log(squares)) / 2, squares)


def _label_sites(kernel: np.ndarray, y: np.ndarray) -> _Sites:
    """By expectation propagation, with a site for each row."""
    sign, precision = 2 * y - 1, np.full(len(y), 0.3)
    shift = 0.5 * sign
    for _ in range(_EP_ITERATIONS):
        inverse = np.linalg.inv(kernel + np.diag(1 / precision))
        cavity_variance = (1 / np.diag(inverse) - 1 / precision).clip(1e-9)
        cavity_mean = shift / precision - inverse @ (shift / precision) / np.diag(inverse)
        std = np.sqrt(1 + cavity_variance)
        hazard = inverse_mills(margin := sign * cavity_mean / std)
        curvature = hazard * (hazard + margin) / std**2
        kept = 1 - curvature * cavity_variance
        precision = precision + _EP_DAMPING * ((curvature / kept).clip(1e-6) - precision)
        shift = shift + _EP_DAMPING * (
            (sign * hazard / std + curvature * cavity_mean) / kept - shift
        )
    values, variance = shift / precision, cavity_variance + 1 / precision
    of_cavities = 2 * log_ndtr(margin) + np.log(variance) + (values - cavity_mean) ** 2 / variance
    return _Sites(
        values, 1 / precision, (of_cavities.sum() - sum(_misfit(kernel, values, 1 / precision))) / 2
    )


def _draw_task(
    rng: np.random.Generator, prior: _Prior, rows: np.ndarray, y: np.ndarray, is_label: bool
) -> tuple[np.ndarray, ...]:
    """Draws of the weights, of σ, of each weight's prior variance, and of the variance of a fit in
    a row that is left out.

    A draw from the prior is corrected by what the sites say beyond it. Draws come in mirrored
    pairs, which leaves their mean almost free of chance.
    """
    parts, n_pairs = prior.kernels(rows), _CHAINS * _DRAWS // 2

    def kernel(ratios: np.ndarray) -> np.ndarray:
        return np.tensordot(np.append(ratios, 1), parts, 1)

    sites = [(_label_sites if is_label else _continuous_sites)(kernel(point), y) for point in _GRID]
    reached = softmax(_LOG_PRIOR + [own.log_evidence for own in sites]).cumsum()
    points, counts = np.unique(
        reached.searchsorted((np.arange(n_pairs) + 0.5) / n_pairs), return_counts=True
    )
    drawn = []
    for point, count in zip(points, counts, strict=True):
        ratios, own, variances = _GRID[point], sites[point], prior.variances(_GRID[point])
        like_old = np.sqrt(ratios[0]) * prior.like_old
        covariance = rows * variances + rows @ like_old.T @ like_old  # of the fits and the weights
        inverse = np.linalg.inv(kernel(ratios) + np.diag(own.variances))
        gain, left_out = inverse @ covariance, (1 / np.diag(inverse) - own.variances).mean()
        free = rng.normal(size=(count, len(like_old))) @ like_old + rng.normal(
            0, variances**0.5, (count, len(variances))
        )
        seen = free @ rows.T + rng.normal(0, own.variances**0.5, (count, len(y)))
        std = (
            np.ones((count, 1))
            if is_label
            else np.sqrt(own.squares / rng.chisquare(len(y) - 1, (count, 1)))
        )
        mean = own.values @ gain
        shifts = std * (free - seen @ gain)
        scale = std**2 * (variances + (like_old**2).sum(0))
        drawn += [(mean + sign * shifts, std, scale, std**2 * left_out) for sign in (1, -1)]
    order = rng.permutation(2 * n_pairs)
    weights, stds, scales, of_fits = (
        np.vstack(part)[order].reshape(_CHAINS, _DRAWS, -1) for part in zip(*drawn, strict=True)
    )
    return weights, stds[..., 0], scales[..., :-1], of_fits[..., 0]


def _with_new_features(old: Preprocessing, rows: np.ndarray) -> Preprocessing:
    """A feature that was constant in the old rows takes its mean and unit from the new ones."""
    own = Summary.of(Chunk(rows, rows[:, :0], np.ones(len(rows))), with_scatter=False)
    new, model = FeatureModel.of(own, rows.shape[1]), old.feature_model
    is_new, factor = (old.x_factor == 0) & (new.std > 0), old.x_factor
    if model is not None:
        names = "mean", "std", "span"
        model = dataclasses.replace(
            model, **{n: np.where(is_new, getattr(new, n), getattr(model, n)) for n in names}
        )
        own_factor = (old.x_factor > 0) / np.where(model.std > 0, model.std, 1)
        factor = np.where(np.arange(len(factor)) < old.encoding.n_own, own_factor, factor)
    return dataclasses.replace(
        old,
        x_mean=np.where(is_new, new.mean, old.x_mean),
        x_factor=np.where(is_new, 1 / np.where(is_new, new.std, 1), factor),
        feature_model=model,
    )


def _record(old: Preprocessing, encoding: Encoding, working: np.ndarray) -> Preprocessing:
    """These features, standardised and not otherwise changed, with the new tasks."""
    has_noise, n_features = encoding.likelihoods.has_noise, len(old.x_mean)
    for task, column, is_continuous in zip(encoding.tasks, working.T, has_noise, strict=True):
        if not FEWEST_ROWS <= len(seen := column[~np.isnan(column)]) <= MOST_ROWS:
            raise ValueError(
                f"transfer takes {FEWEST_ROWS} to {MOST_ROWS:,} values of a target, but "
                f"{task!r} has {len(seen):,}. With more, fit it afresh."
            )
        if is_continuous and not np.ptp(seen):
            raise ValueError(f"The target {task!r} is constant, so there is nothing to learn.")
    return dataclasses.replace(
        old,
        encoding=encoding,
        feature_map=sparse.eye_array(n_features, format="csr"),
        column_order=np.arange(n_features),
        fitted=np.arange(len(has_noise)),
        y_average=np.nanmean(working, axis=0),
        y_mean=np.where(has_noise, np.nanmean(working, axis=0), 0.0),
        y_scale=np.where(has_noise, np.nanstd(working, axis=0), 1.0),
    )


def new_encoding(old: Encoding, model: Model, Y: Table, likelihood: Any) -> Encoding:
    """The old features, with the new targets."""
    table = target_table(Y)[0]
    if likelihood is None:
        values = (distinct_values(column_at(table, p)) for p in range(table.shape[1]))
        likelihood = [
            "categorical"
            if len(own) == 2 or set(own) <= {0, 1} or any(isinstance(v, str) for v in own)
            else "gaussian"
            for own in values
        ]
    model = match_labels(dataclasses.replace(model, likelihood=likelihood), None, names_of(Y))
    for kind in (likelihoods := likelihoods_of(model, table.shape[1])):
        if not isinstance(kind, Gaussian | Probit):
            raise ValueError(
                f"transfer takes continuous targets, labels and classes; got {kind!r}."
            )
    return dataclasses.replace(old, **TargetEncoding.fields_of(Y, likelihoods))


def _search_model(old: Fit, record: Preprocessing) -> Model:
    """For the new rows alone. Half of the prior weight is even, and half follows the old pip."""
    group, pip = record.group_of_feature, old.selection.pip
    pip = 1 - group_rates(old).clip(max=1) if pip is None else pip
    shares = np.bincount(group + 1, pip)[1:] / np.bincount(group + 1)[1:]
    return Model(
        VarianceGamma(),
        groups=np.maximum(group, 0),
        covariates=group < 0,
        group_covariance=None,
        prior_weights=dict(enumerate(shares / max(shares.sum(), 1) + 1 / len(shares))),
        task_specific=True,
        likelihood=["probit" if own else "gaussian" for own in record.likelihoods.is_label],
    )


def _with_signals(fit: Fit, search: Fit) -> Fit:
    """The prior above repeats the old fit's choice among correlated features, and cannot move an
    effect to a neighbour. So the sets are the search's, and no sign is surer than it is there.
    """
    lfsr, fitted = np.maximum(fit.estimates.lfsr, selection.lfsr(search)), search.preprocessing
    sets = (
        own._replace(lfsr=fitted.all_tasks(own.lfsr, axis=0, fill=1.0))
        for own in search.selection.sets or ()
    )
    wide = np.maximum(fit.estimates.std, (lfsr > fit.estimates.lfsr) * least_std(fit, lfsr))
    fit = fit.with_selection(
        source=SelectionSource.SINGLE_EFFECTS, sets=tuple(sets), lfsr=lfsr, std=wide
    )
    return with_pip(fit, selection.pip(search))


def _explained(fit: Fit, rows: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """The variance over the new rows that is due to each of ``SOURCES``, (P, 4)."""
    is_covariate, in_signal = fit.preprocessing.group_of_feature < 0, in_signals(fit)
    root = np.linalg.qr(rows - rows.mean(0), "r") / np.sqrt(len(rows))
    covariates, selected, total = (
        np.array([((own * is_used @ root.T) ** 2).sum(1).mean() for own in slopes.swapaxes(0, 1)])
        for is_used in (is_covariate, in_signal, ~is_covariate)
    )
    selected = np.minimum(selected, total)
    return np.column_stack([covariates, selected, total - selected, np.diag(fit.estimates.noise)])


def _without_random_effects(old: Fit, encoding: Encoding) -> tuple[Fit, Encoding]:
    """Their columns become constants, and the new tasks' noise takes their variance in."""
    for term, _ in encoding.terms_of(RandomEffect):
        zeros = np.zeros((len(term.counts) + 1, len(encoding.tasks)))
        blank = dataclasses.replace(term, effects=zeros[:-1], variances=zeros)
        encoding = with_levels(encoding, blank, np.zeros(len(term.counts), bool))
    random_effects = {term.column for term, _ in encoding.terms_of(RandomEffect)}
    unsaved = tuple(name for name in encoding.unsaved_levels if name not in random_effects)
    encoding = dataclasses.replace(encoding, unsaved_levels=unsaved)
    record, is_kept = old.preprocessing, ~encoding.made_by(RandomEffect)
    old = old.with_record(x_mean=record.x_mean * is_kept, x_factor=record.x_factor * is_kept)
    return old, encoding


def fit_new_tasks(
    old: Fit,
    model: Model,
    encoding: Encoding,
    X: Table,
    Y: Table,
    seed: int,
    search: Callable[[Model, np.ndarray, np.ndarray], Fit],
) -> Fit:
    """``encoding`` has the old features and the new targets. Each new task is fitted alone.

    ``search`` makes an ordinary fit of the new rows, from which the signals are taken.
    """
    features = filled_rows(old, old.preprocessing.encode_new_features(X)).features
    old, encoding = _without_random_effects(old, encoding)
    features = features * ~encoding.made_by(RandomEffect)
    working = encoding.working_targets(paired_targets(encoding, X, Y, features.shape[0]))
    record = _record(_with_new_features(old.preprocessing, np.asarray(features)), encoding, working)
    rng = np.random.default_rng(seed)
    require_memory(
        8 * _CHAINS * _DRAWS * working.shape[1] * len(record.x_mean),
        "The new tasks' draws",
        "Transfer fewer at a time.",
    )
    rows, found = record.internal_features(features), []
    for y, is_label in zip(
        record.internal_targets(working).T, record.likelihoods.is_label, strict=True
    ):
        prior = _prior(old, record.x_factor, INTERCEPT_VARIANCE if is_label else _FLAT)
        found.append(_draw_task(rng, prior, rows[~np.isnan(y)], y[~np.isnan(y)], is_label))
    weights, stds, scales, of_fits = (np.stack(part, axis=2) for part in zip(*found, strict=True))

    group, slopes = record.group_of_feature, weights[..., :-1]
    members = sparse.eye_array(group.max() + 2, format="csr")[group][:, :-1]
    scale = scales.mean(2).reshape(-1, len(group)) @ members / members.sum(0)
    scale = scale.reshape(_CHAINS, _DRAWS, -1).clip(1e-12)
    slopes = slopes.reshape(-1, *slopes.shape[2:])
    means = slopes.mean(0)
    estimates = Estimates(
        *marginals_of_draws(slopes),
        task_covariance=means @ means.T + np.diag(slopes.var(0).sum(1) + 1e-12),
        noise=np.diag((stds**2).mean((0, 1))),
        fit_variance=of_fits.mean((0, 1)),
    )
    sites = {"gamma": 1 / scale, "scale": scale, "noise_variance": stds**2}
    chains = Chains({}, stds, is_diagonal=True)
    searched = search(_search_model(old, record), np.asarray(features), working)
    fit = build_fit(
        "transfer",
        model,
        Status(old.status.reason, n_iter=0),  # it is only as sound as the old fit
        record,
        SampledWeights(weights),
        estimates,
        scales=SampledScales(sites),
        chains=chains,
        notices=[notice for notice in searched.notices if isinstance(notice, WarningNotice)],
    )
    fit = _with_signals(dataclasses.replace(fit, schema=old.schema), searched)
    return fit.with_selection(explained=_explained(fit, rows[:, :-1], slopes))
