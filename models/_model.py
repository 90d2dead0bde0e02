"""The immutable declaration of a model."""

import dataclasses
import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._arrays import Array, namespace
from ._constants import NOISES
from ._hierarchy import Hierarchy, can_share_noise, linked_tasks
from ._hyperparameters import brief, is_traced, learnt_ranges, with_values
from ._layout import Label, Layout, make_layout, resolve_groups
from ._likelihoods.tasks import TaskLikelihoods
from ._structure import (
    annotations_by_group,
    checked_annotations,
    checked_covariances,
    checked_weights,
    has_labels,
    in_order,
    is_term,
    known_roots,
    names_of,
    parts_by_group,
    weights_by_group,
)
from .likelihoods import BY_NAME, Gaussian, Likelihood
from .priors import GraphicalLasso, InverseWishart, Prior, check_density, parts_of

type GroupCovariance = InverseWishart | GraphicalLasso | Mapping[Label, Any] | None

_DEFAULT_RANK = 10
_SETTLED_AT_ONCE = "covariates", "prior_weights", "random_effects", "smooth"
USUAL_ROWS = 100.0
"""N for the hyperpriors, where it is not known."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """The hierarchy of eq. 6, as a declaration and as a NumPyro program.

    ``model(X, Y)`` conditions on data and ``model(X, n_tasks=P)`` simulates. Called this way it
    takes the data as given and never standardises. Use :func:`dataclasses.replace` to vary it.

    A pandas Series or frame is matched by its labels to the columns of X and Y, if they have names.

    Parameters
    ----------
    prior
        The mixing density of γ, from :mod:`sbmtl.priors`.
    rank
        K, the columns of V in Σ = VVᵀ + τI; it can exceed P. The default is min(P, 10).
    groups
        A string or integer per column. Columns with the same label share one γ.
    covariates
        Columns that are not shrunk, by position, name or boolean mask.
    group_covariance
        The prior of Ω_i, ``InverseWishart`` or ``GraphicalLasso``; or ``None`` for Ω_i = I; or a
        dict of known matrices by group, with I for the other groups.
    prior_weights
        A positive multiplier of how likely each group is to matter: one per group, in the order of
        ``Posterior.group_names``, or a dict or Series by group, with 1 for those left out.
    annotations
        A table with a row for each group. The log of its prior weight is linear in them, with
        slopes that are learnt: see ``Posterior.annotation_effects``.
    background
        Give every feature a tiny effect as well, so that many of those are not taken for a few.
    task_specific
        Let a group act on one task alone, as well as on all; not for VI. How many do is learnt.
    likelihood
        ``"gaussian"``, ``"student_t"``, ``"lognormal"``, ``"poisson"``, ``"negative_binomial"``,
        ``"probit"``, ``"ordinal"``, ``"categorical"``, an object from :mod:`sbmtl.likelihoods`, or
        one of those per target.
    noise
        ``"shared"`` (the paper's σ²I, for targets in one unit), ``"per_task"``, or ``"correlated"``
        (latent factors for each row, under any likelihood). ``"auto"`` is correlated if the method
        can fit that, and otherwise per task.
    noise_variance, tau, task_covariance, background_variance
        Fix σ² (a number, one per task, or Ψ), τ, the whole of Σ, or the background's v₀, on the
        standardised scale. ``task_covariance`` can also be the prior ``GraphicalLasso``.
    hold_scale
        Keep the mean diagonal of Σ at 1. Otherwise its size is learnt, which cancels a scale that
        is fixed in the prior.
    standardize
        Whether ``fit_*`` scales the data. It always centres X.
    smooth
        ``True``, or some columns: give each a curve, and let them interact. The fit keeps only
        what the data need.
    random_effects
        A column of subjects, sites or batches, or several such columns. They are no features.
    exposure
        The column of the time, area or depth to which counts are proportional. It is no feature.

    Examples
    --------
    >>> import dataclasses, sbmtl
    >>> model = sbmtl.Model(sbmtl.priors.StudentT(omega=1.5), rank=2)
    >>> dataclasses.replace(model, likelihood="probit")
    Model(StudentT(omega=1.5), rank=2, likelihood='probit')
    """

    prior: Prior
    _: dataclasses.KW_ONLY
    rank: int | None = None
    groups: Any = None
    covariates: Any = None
    group_covariance: GroupCovariance = InverseWishart()  # noqa: RUF009
    prior_weights: Any = None
    annotations: Any = None
    background: bool = False
    task_specific: bool = False
    likelihood: str | Likelihood | Sequence[str | Likelihood] = "gaussian"
    noise: str = "auto"
    noise_variance: Any = None
    tau: float | None = None
    task_covariance: Any = None
    background_variance: float | None = None
    hold_scale: bool = False
    standardize: bool = True
    smooth: Any = False
    random_effects: Any = None
    exposure: Label | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.prior, Prior):
            raise TypeError(
                f"prior must be an instance such as priors.StudentT(); got {self.prior!r}."
            )
        if not isinstance(self.group_covariance, InverseWishart | GraphicalLasso | Mapping | None):
            raise TypeError(
                "group_covariance must be priors.InverseWishart(...), priors.GraphicalLasso(...), "
                "a dict of matrices by group, or None."
            )
        if self.rank is not None and not (_is_integer(self.rank) and self.rank >= 0):
            raise ValueError(f"rank must be a whole number, 0 or more; got {self.rank!r}.")
        if self.noise not in (choices := ("auto", *NOISES)):
            raise ValueError(f"noise must be one of {choices}; got {self.noise!r}.")
        likelihoods = _checked_likelihoods(self.likelihood)
        fixed = fixed_task_covariance(self)
        if self.tau is not None and fixed is not None:
            raise ValueError("Give tau or task_covariance, not both: task_covariance fixes all Σ.")
        if self.hold_scale and not (self.tau is None and fixed is None):
            raise ValueError("hold_scale sets the size of Σ, so give no tau or task_covariance.")
        if self.background not in (True, False):
            raise ValueError("background is True or False. To fix v₀, give background_variance.")
        if self.background_variance is not None and not self.background:
            raise ValueError("background_variance needs background=True.")
        if not (
            self.exposure is None or isinstance(self.exposure, str) or _is_integer(self.exposure)
        ):
            raise ValueError(
                "exposure is the name or the position of a column of X, not its values."
            )
        noise_dimensions = range(3 if self.noise == "auto" else NOISES.index(self.noise) + 1)
        settled = {
            "rank": None if self.rank is None else int(self.rank),
            "groups": _labels("groups", self.groups),
            "covariates": _positions("covariates", self.covariates),
            "random_effects": _positions("random_effects", self.random_effects),
            "smooth": bool(self.smooth)
            if self.smooth is None or isinstance(self.smooth, bool | np.bool_)
            else _positions("smooth", self.smooth) or False,
            "likelihood": likelihoods,
            "noise_variance": _variance("noise_variance", self.noise_variance, noise_dimensions),
            "tau": _variance("tau", self.tau, [0]),
            "background_variance": _variance("background_variance", self.background_variance, [0]),
            "background": bool(self.background),
            "prior_weights": checked_weights(self.prior_weights),
            "task_specific": bool(self.task_specific),
            "hold_scale": bool(self.hold_scale),
            "standardize": bool(self.standardize),
        }
        object.__setattr__(self, "annotations", checked_annotations(self.annotations))
        if fixed is not None:
            settled["task_covariance"] = _variance("task_covariance", fixed, [2])
        if isinstance(self.group_covariance, Mapping):
            settled["group_covariance"] = checked_covariances(self.group_covariance)
        for name, value in settled.items():
            given = getattr(self, name)
            is_matched_later = has_labels(given) and name not in _SETTLED_AT_ONCE
            object.__setattr__(self, name, given.copy() if is_matched_later else value)

    def __call__(
        self,
        X: ArrayLike,
        Y: ArrayLike | None = None,
        *,
        n_tasks: int | None = None,
        sample_weight: ArrayLike | None = None,
        subsample_size: int | None = None,
    ) -> Array:
        """Run the NumPyro program.

        Parameters
        ----------
        X
            N×D features.
        Y
            N×P targets to condition on. NaN is missing, and a label is positive when above 0.
        n_tasks
            P, to simulate without ``Y``.
        sample_weight
            How many times each row counts.
        subsample_size
            Use this many random rows in each run, as NumPyro's SVI and HMCECS can.

        Returns
        -------
        jax.Array
            Y, as observed or as simulated.
        """
        from ._program import (
            as_arrays,
            program_likelihoods,
            sample_targets,
            with_background_weights,
        )

        features, targets, n_tasks = as_arrays(X, Y, n_tasks)
        is_fitted = self.groups is not None and any(map(is_term, self.groups))
        if self.exposure is not None or (has_terms(self) and not is_fitted):
            raise ValueError(
                "The program takes X as it is, and makes no columns for smooth, random_effects or "
                "exposure. Use fit_nuts, or a fit's model on the rows from its standardize()."
            )
        model = match_labels(self, names_of(X), names_of(Y))
        likelihoods = program_likelihoods(likelihoods_of(model, n_tasks), targets)
        is_counted = sample_weight is not None and not is_traced(sample_weight)
        n_rows = float(np.asarray(sample_weight).sum()) if is_counted else len(features)
        model = with_noise_settled(model, likelihoods, can_share_noise(likelihoods, sample_weight))
        hierarchy = resolve(model, layout_of(model, features.shape[1]), likelihoods, n_rows)
        if hierarchy.has_background:
            hierarchy = with_background_weights(hierarchy, features, sample_weight)
        return sample_targets(hierarchy, features, targets, sample_weight, subsample_size)

    def sample_W(self, n_tasks: int, n_features: int, n_rows: float = USUAL_ROWS) -> Array:
        """Sample the prior alone, inside your own NumPyro program.

        Its sites are those of the whole program, without ``mu``, the noise and ``Y``. The prior's
        hyperparameters, ``tau``, ``task_covariance``, ``prior_weights`` and known group
        covariances can be values that your program has sampled. With no X to go by, a background
        is divided equally between the features.

        Parameters
        ----------
        n_tasks, n_features
            P and D.
        n_rows
            N, which sets the least variance of a slab that is learnt.

        Returns
        -------
        jax.Array
            W, P×D.
        """
        from ._program import sample_coefficients  # loads JAX

        model = match_labels(self, None, None)
        unused = TaskLikelihoods((Gaussian(),) * n_tasks)
        hierarchy = resolve(model, layout_of(model, n_features), unused, n_rows)
        return sample_coefficients(hierarchy, noise_root=np.eye(n_tasks))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and not differences(self, other)

    def __hash__(self) -> int:
        return hash((self.prior, self.rank, self.noise))

    def __repr__(self) -> str:
        given = differences(self, Model(self.prior))
        shown = [repr(self.prior), *(f"{name}={brief(getattr(self, name))}" for name in given)]
        return f"Model({', '.join(shown)})"


def has_terms(model: Model) -> bool:
    return bool(model.smooth or model.random_effects) or model.exposure is not None


def fixed_task_covariance(model: Model) -> Any:
    return None if isinstance(model.task_covariance, GraphicalLasso) else model.task_covariance


def match_labels(model: Model, columns: Sequence[str] | None, tasks: Sequence[str] | None) -> Model:
    """The model with plain arrays in the order of the data. Unnamed data go by position."""
    changes = {}
    for field in ("groups", "likelihood", "noise_variance", "task_covariance"):
        names, of = (columns, "X") if field == "groups" else (tasks, "Y")
        if has_labels(value := getattr(model, field)):
            changes[field] = (
                value if names is None else in_order(field, value, names, of)
            ).to_numpy()
    if isinstance(known := model.group_covariance, dict) and any(map(has_labels, known.values())):
        groups = changes.get("groups", model.groups)
        changes["group_covariance"] = {
            group: _in_column_order(group, matrix, groups, columns)
            for group, matrix in known.items()
        }
    return dataclasses.replace(model, **changes) if changes else model


def _in_column_order(group: Label, matrix: Any, groups: Any, columns: Sequence[str] | None) -> Any:
    if not has_labels(matrix):
        return matrix
    if groups is None or columns is None:
        raise ValueError(
            f"group_covariance[{group!r}] has labels, which need groups and named columns to be "
            "matched to. To match it by position, pass its .to_numpy()."
        )
    members = [name for name, own in zip(columns, groups, strict=False) if str(own) == str(group)]
    return in_order(f"group_covariance[{group!r}]", matrix, members, "X").to_numpy()


def differences(first: Model, second: Model) -> list[str]:
    """The names of the fields in which two models differ."""

    def is_same(a: Any, b: Any) -> bool:
        if isinstance(a, dict) and isinstance(b, dict):
            return a.keys() == b.keys() and all(is_same(a[key], b[key]) for key in a)
        are_labelled = has_labels(a) and has_labels(b)
        return a.equals(b) if are_labelled else np.array_equal(a, b)

    names = (field.name for field in dataclasses.fields(Model))
    return [name for name in names if not is_same(getattr(first, name), getattr(second, name))]


def _checked_likelihoods(given: Any) -> Any:
    is_one = isinstance(given, str | Likelihood)
    is_sequence = np.iterable(given) and not isinstance(given, dict)
    each = [given] if is_one else list(given) if is_sequence else []
    if not each or not all(
        isinstance(k, Likelihood) or (isinstance(k, str) and k in BY_NAME) for k in each
    ):
        raise ValueError(
            f"likelihood must be one of {tuple(BY_NAME)}, an instance such as "
            f"likelihoods.Censored(lower=0.1), or one of those per task; got {given!r}."
        )
    return given if is_one else tuple(str(k) if isinstance(k, str) else k for k in each)


def named_likelihoods(model: Model) -> list[tuple[str, Likelihood]]:
    """One for all targets, or one for each, as it was written."""
    each = (
        [model.likelihood] if isinstance(model.likelihood, str | Likelihood) else model.likelihood
    )
    return [(f'"{k}"', BY_NAME[k]) if isinstance(k, str) else (repr(k), k) for k in each]


def with_likelihoods(model: Model, kinds: Sequence[Likelihood]) -> Model:
    """With these for its targets, by name where they have one."""
    if tuple(kinds) == likelihoods_of(model, len(kinds)):
        return model
    names = {likelihood: name for name, likelihood in BY_NAME.items()}
    each = tuple(names.get(likelihood, likelihood) for likelihood in kinds)
    return dataclasses.replace(model, likelihood=each[0] if len(set(each)) == 1 else each)


def gives_labels_correlated_noise(model: Model) -> bool:
    """Whether it declares that a task that is not Gaussian shares its noise."""
    is_other = np.array([not own._is_conjugate for _, own in named_likelihoods(model)])
    if np.ndim(fixed := model.noise_variance) < 2:
        return model.noise == "correlated" and fixed is None and bool(is_other.any())
    return bool((linked_tasks(fixed) & np.resize(is_other, len(fixed))).any())


def likelihoods_of(model: Model, n_targets: int) -> tuple[Likelihood, ...]:
    kinds = tuple(likelihood for _, likelihood in named_likelihoods(model))
    if isinstance(model.likelihood, str | Likelihood):
        return kinds * n_targets
    if len(kinds) != n_targets:
        raise ValueError(f"likelihood names {len(kinds)} tasks, but Y has {n_targets}.")
    return kinds


def layout_of(model: Model, n_columns: int) -> Layout:
    """The groups of a plain array with this many columns."""
    columns = range(n_columns)
    return make_layout(*resolve_groups(model.groups, model.covariates, columns, np.array(columns)))


def _wishart(model: Model) -> InverseWishart | None:
    """A learnt one would cancel a held scale, so that keeps the starting values."""
    if not isinstance(wishart := model.group_covariance, InverseWishart):
        return None
    starts = {name: span.start for name, span in learnt_ranges(wishart).items()}
    return with_values(wishart, starts) if model.hold_scale else wishart


def _penalty(given: object) -> float | None:
    return given.penalty if isinstance(given, GraphicalLasso) else None


def with_noise_settled(
    model: Model, likelihoods: TaskLikelihoods, may_correlate: bool = True
) -> Model:
    """With a noise structure in place of ``"auto"``. A fixed Ψ has that of its shape."""
    if model.noise != "auto":
        return model
    if model.noise_variance is not None:
        return dataclasses.replace(model, noise=NOISES[np.ndim(model.noise_variance)])
    is_correlated = may_correlate and len(likelihoods) > 1
    return dataclasses.replace(model, noise="correlated" if is_correlated else "per_task")


def resolve(model: Model, layout: Layout, likelihoods: TaskLikelihoods, n_rows: float) -> Hierarchy:
    """Check the model against these groups and tasks, and settle its defaults."""
    n_tasks, sizes = len(likelihoods), [size for _, size in layout.shapes]
    for name in ("noise_variance", "task_covariance"):
        shape = np.shape(getattr(model, name))
        if shape and shape[0] != n_tasks:
            raise ValueError(f"{name} has shape {shape}, but Y has {n_tasks} tasks.")
    for part, size in itertools.product(parts_of(model.prior).values(), sizes):
        check_density(part, n_tasks, size)

    own_sizes = sizes
    if has_terms(model):  # a term's columns are independent
        own_sizes = np.unique(layout.sizes[[not is_term(name) for name in layout.names]]).tolist()
    rank = min(n_tasks, _DEFAULT_RANK) if model.rank is None else model.rank
    noise, wishart = model.noise_variance, _wishart(model)
    if noise is not None and np.ndim(noise) < 2:
        xp = namespace(noise)
        noise = xp.diag(xp.where(likelihoods.has_noise, noise, 1.0))
    elif noise is not None and not (has_noise := likelihoods.has_noise).all():
        xp = namespace(noise)
        std = xp.where(has_noise, 1.0, xp.sqrt(xp.diag(noise)))
        noise = noise / xp.outer(std, std)
    is_other = ~likelihoods.is_latent_normal
    if noise is not None and is_other.any() and (linked_tasks(noise) & is_other).any():
        raise ValueError(
            "A fixed noise_variance cannot correlate counts, or other targets whose own noise is "
            "not normal, as it does not say how much of theirs is shared. Leave it out."
        )
    return Hierarchy(
        prior=model.prior,
        wishart=wishart or InverseWishart(),
        sizes_with_covariance=tuple(
            size for size in own_sizes if wishart is not None and (size > 1 or wishart.singletons)
        ),
        known_roots=known_roots(model.group_covariance, layout),
        prior_weights=weights_by_group(model.prior_weights, layout.names),
        holds_scale=model.hold_scale,
        task_specific=model.task_specific,
        layout=layout,
        likelihoods=likelihoods,
        rank=rank if model.task_covariance is None else 0,
        noise=with_noise_settled(model, likelihoods).noise,
        noise_covariance=noise,
        tau=model.tau,
        task_covariance=fixed_task_covariance(model),
        task_penalty=_penalty(model.task_covariance) if n_tasks > 1 else None,
        group_penalty=_penalty(model.group_covariance) if max(sizes) > 1 else None,
        parts=parts_by_group(model.prior, layout.names),
        annotations=annotations_by_group(model.annotations, layout.names),
        has_background=model.background,
        background_variance=model.background_variance,
        background_weights=np.ones(len(layout.order)),
        n_rows=n_rows,
    )


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _labels(name: str, values: object) -> tuple[Label, ...] | None:
    if values is None:
        return None
    labels = np.atleast_1d(np.asarray(values, dtype=object))
    whole = [isinstance(v, numbers.Real) and float(v).is_integer() for v in labels]
    if isinstance(values, dict) or not all(
        ok or isinstance(v, str) for ok, v in zip(whole, labels, strict=True)
    ):
        raise ValueError(f"{name} must be a flat sequence of strings or integers.")
    return tuple(int(v) if ok else str(v) for ok, v in zip(whole, labels, strict=True))


def _positions(name: str, columns: Any) -> tuple[Label, ...] | None:
    if columns is not None and np.asarray(columns).dtype == bool:
        columns = (
            columns.index[columns].map(str) if has_labels(columns) else np.flatnonzero(columns)
        )
    return _labels(name, columns) or None


def _variance(name: str, value: Any, dimensions: Sequence[int]) -> Any:
    """A positive float, or a read-only positive vector or positive definite matrix."""
    if value is None or (is_traced(value) and np.ndim(value) in dimensions):
        return value
    kinds = ("a positive number", "one positive number per task", "a positive definite P×P matrix")
    need = f"{name} must be {' or '.join(kinds[ndim] for ndim in dimensions)}"
    try:
        array = np.array(value, dtype=float)
    except (TypeError, ValueError):
        raise ValueError(f"{need}; got {value!r}.") from None
    if array.ndim not in dimensions or (array.ndim == 2 and len(array) != array.shape[1]):
        raise ValueError(f"{need}; got shape {array.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{need}; it is not finite.")
    if array.ndim == 2:
        rounding = 1e-5 if getattr(value, "dtype", None) == np.float32 else 1e-8
        if np.abs(array - array.T).max() > rounding * np.abs(array).max():
            raise ValueError(f"{need}; it is not symmetric.")
        try:
            np.linalg.cholesky(array)
        except np.linalg.LinAlgError:
            raise ValueError(f"{need}; it has an eigenvalue that is not positive.") from None
    elif (array <= 0).any():
        raise ValueError(f"{need}; got {value!r}.")
    array.flags.writeable = False
    return array if array.ndim else float(array)
