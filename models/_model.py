"""A ``Model`` is the user's immutable declaration of what is assumed, before there are any data.

After the class come functions that answer questions about a model, then ``resolve``, which makes it
specific to a data set, and last the checks of its arguments.
"""

import dataclasses
import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._arrays import Array, namespace
from ._constants import NOISES
from ._declared_covariances import (
    DescribedDistribution,
    LearntCovariance,
    check_matrix_distribution,
    is_declared,
    is_distribution,
    is_learnt,
    is_of_correlations,
    learnt_covariance,
    matrix_of,
    refuse_described,
    with_jitter,
    with_site_names,
)
from ._hierarchy import Hierarchy, can_share_noise, has_correlated_noise
from ._hyperparameters import brief, is_traced, learnt_ranges, with_values
from ._layout import Label, Layout, make_layout, resolve_groups
from ._likelihoods.tasks import TaskLikelihoods
from ._random_effects import RandomEffect, as_random_effect
from ._structure import (
    annotations_by_group,
    checked_annotations,
    checked_covariances,
    checked_weights,
    has_labels,
    in_order,
    is_term,
    known_roots,
    learnt_group_covariances,
    names_of,
    parts_by_group,
    weights_by_group,
)
from .likelihoods import BY_NAME, Gaussian, Likelihood
from .priors import (
    TAKEN_NAMES,
    Covariance,
    GraphicalLasso,
    InverseWishart,
    Prior,
    check_density,
    parts_of,
)

# The rank K is by default the number of tasks, up to this limit, which keeps V and Z small.
_MAX_DEFAULT_RANK = 10

# The hyperprior of a slab depends on N. It assumes this many rows where N is not known.
USUAL_ROWS = 100.0

# These fields follow the order of the columns of X or Y. If one is a pandas object with labels, it
# is stored as it is, until ``match_labels`` can put it in the order of the data.
_FIELDS_MATCHED_TO_DATA = ("groups", "likelihood", "noise_variance", "task_covariance")

# A fixed covariance can differ from its transpose by this proportion of its largest entry.
_SYMMETRY_TOLERANCE = 1e-8

# A float32 covariance has larger rounding errors.
_FLOAT32_SYMMETRY_TOLERANCE = 1e-5

# This is how an error describes a variance that has 0, 1 or 2 dimensions.
_VARIANCE_DESCRIPTIONS = {
    0: "a positive number",
    1: "one positive number per task",
    2: "a positive definite P×P matrix",
}

# These options have a fit compute columns or offsets from the rows.
TERM_OPTIONS = "smooth, interactions, dependence, random_effects or exposure"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A model declares the hierarchy of the paper's eq. 6, and is also its NumPyro program.

    Pass it to a ``fit_*`` function, or call it as a program: ``model(X, Y)`` conditions on data,
    and ``model(X, n_tasks=P)`` simulates. As a program it takes the data as given, and never
    standardises them. A model is immutable, so use :func:`dataclasses.replace` to vary it.

    An argument that is a pandas Series or frame is matched by its labels to the columns of X or Y,
    if those have names.

    Parameters
    ----------
    prior
        The prior of γ_i, the precision of the weights of group i, from :mod:`sbmtl.priors`.
    rank
        K, the number of columns of V in the covariance between tasks, Σ = VVᵀ + τI. It can exceed
        the number of tasks P. The default is min(P, 10).
    groups
        A string or an integer for each column of X. Columns with the same label share one γ_i. By
        default each column is a group of its own.
    covariates
        The columns whose weights are not shrunk, as positions, names or a boolean mask.
    group_covariance
        The prior of Ω_i, the covariance between the features of a group: ``InverseWishart`` or
        ``GraphicalLasso``; or, for every group of several features, a ``Covariance`` or a NumPyro
        distribution of matrices. ``None`` fixes every Ω_i at I. A dict gives some groups a known
        matrix, a ``Covariance`` or a distribution each, and leaves I for the other groups.
    prior_weights
        Positive multipliers of how likely each group is to matter. Give one for each group, in the
        order of ``Posterior.group_names``; or give a dict or a Series by group, in which case a
        group that is left out has the weight 1.
    annotations
        A table of numbers with a row for each group. The log of a group's prior weight is linear in
        its row, with slopes that are learnt: see ``Posterior.annotation_effects``.
    background
        Whether every feature also has a tiny effect, so that many tiny effects are not mistaken for
        a few large ones.
    task_specific
        Whether a group can act on only some of the tasks, as an alternative to acting on all. The
        number of groups that do so is learnt, and so is how many tasks they tend to act on.
    likelihood
        ``"gaussian"``, ``"student_t"``, ``"lognormal"``, ``"poisson"``, ``"negative_binomial"``,
        ``"probit"``, ``"ordinal"``, ``"categorical"``, or an object from :mod:`sbmtl.likelihoods`.
        A sequence gives each target its own likelihood.
    noise
        The structure of the noise covariance Ψ. ``"shared"`` is the paper's σ²I, for targets in
        the same unit. ``"per_task"`` is diagonal. ``"correlated"`` gives each row latent factors,
        which all targets but classes share. ``"auto"`` is correlated if the method can fit that,
        and otherwise per task.
    noise_variance
        Fixes the noise, on the standardised scale: one σ², a σ² for each task, or the matrix Ψ.
    noise_prior
        A NumPyro distribution of each task's noise standard deviation, on the standardised scale.
    intercept_prior
        A NumPyro distribution of each task's intercept μ, which is its linear predictor at the mean
        of X, on the standardised scale. The default is N(0, 5²).
    tau
        Fixes τ, on the standardised scale.
    task_covariance
        The whole of Σ, on the standardised scale: a fixed matrix, a ``Covariance`` that depends on
        learnt values, or a NumPyro distribution of matrices. A correlation matrix, as from ``LKJ``,
        is multiplied by τ. ``GraphicalLasso`` gives Σ a prior under which its inverse is sparse.
    background_variance
        Fixes the background's variance v₀, on the standardised scale.
    hold_scale
        Whether to keep the mean diagonal of Σ at 1. Otherwise the size of Σ is learnt, and so
        cancels any scale that is fixed in the prior.
    standardize
        Whether ``fit_*`` scales the data. It always centres X.
    smooth
        The columns that may have a curved effect and interact, or ``True`` for all columns. The fit
        keeps only the curves and interactions that the data need.
    interactions
        Products of columns to add as features, such as ``[("arm", "month")]``. The columns can be
        numbers or categories. A product of covariates is a covariate too.
    dependence
        The column of X that holds the time, or the columns that hold coordinates. Rows that are
        near in them are alike. They are not used as features, unless they are ``covariates`` too.
    random_effects
        A column of X that identifies subjects, sites or batches, or several such columns. They are
        not used as features. ``"lot/wafer"`` nests one in another, and a :class:`RandomEffect` can
        have slopes or a known covariance.
    exposure
        The column of X that holds the time, area or depth to which counts are proportional, or the
        trials of a binomial target. It is not used as a feature.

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
    group_covariance: Any = InverseWishart()  # noqa: RUF009
    prior_weights: Any = None
    annotations: Any = None
    background: bool = False
    task_specific: bool = False
    likelihood: str | Likelihood | Sequence[str | Likelihood] = "gaussian"
    noise: str = "auto"
    noise_variance: Any = None
    noise_prior: Any = None
    intercept_prior: Any = None
    tau: float | None = None
    task_covariance: Any = None
    background_variance: float | None = None
    hold_scale: bool = False
    standardize: bool = True
    smooth: Any = False
    interactions: Any = None
    dependence: Any = None
    random_effects: Any = None
    exposure: Label | None = None

    def __post_init__(self) -> None:
        """Check the arguments, and replace each by a copy in its standard form."""
        _check_types(self)
        _check_compatibility(self)
        for name, value in _standard_forms(self).items():
            declared = getattr(self, name)
            keeps_labels = name in _FIELDS_MATCHED_TO_DATA and has_labels(declared)
            object.__setattr__(self, name, declared.copy() if keeps_labels else value)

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
            The features, N×D.
        Y
            The targets to condition on, N×P. NaN marks a missing value, and a label is positive if
            it is above 0. Neighbouring categorical columns are the indicators of one target.
        n_tasks
            The number of tasks P, to simulate without ``Y``.
        sample_weight
            How many times each row counts.
        subsample_size
            The number of random rows to use in each run, for NumPyro's SVI and HMCECS.

        Returns
        -------
        jax.Array
            Y, as observed or as simulated.
        """
        # These imports load JAX, so they wait until the program is run.
        from ._program import sample_targets
        from ._sampling.arguments import (
            checked_arrays,
            program_likelihoods,
            with_background_weights,
        )

        features, targets, n_tasks = checked_arrays(X, Y, n_tasks)
        # A fitted model has a group for each of its terms, and X must then hold their columns.
        is_fitted = self.groups is not None and any(map(is_term, self.groups))
        if self.exposure is not None or (has_terms(self) and not is_fitted):
            raise ValueError(
                f"The program takes X as it is, and makes no columns for {TERM_OPTIONS}. "
                "Use fit_nuts, or a fit's model on the rows from its standardize()."
            )
        model = match_labels(self, names_of(X), names_of(Y))
        likelihoods = program_likelihoods(likelihoods_of(model, n_tasks), targets)
        has_known_weights = sample_weight is not None and not is_traced(sample_weight)
        n_rows = float(np.asarray(sample_weight).sum()) if has_known_weights else len(features)
        may_correlate = can_share_noise(likelihoods, sample_weight)
        model = with_noise_settled(model, likelihoods, may_correlate=may_correlate)
        hierarchy = resolve(model, layout_of(model, features.shape[1]), likelihoods, n_rows)
        if hierarchy.has_background:
            hierarchy = with_background_weights(hierarchy, features, sample_weight)
        return sample_targets(hierarchy, features, targets, sample_weight, subsample_size)

    def sample_W(self, n_tasks: int, n_features: int, n_rows: float = USUAL_ROWS) -> Array:
        """Sample the weights from the prior alone, inside your own NumPyro program.

        The sites are those of the whole program, without ``mu``, the noise and ``Y``. γ and the
        weights are non-centred, as suits NUTS, so their sites are deterministic. Inside a
        ``numpyro.plate``, each member of the plate has all these sites to itself. The prior's
        hyperparameters, ``tau``, ``task_covariance``, ``prior_weights`` and known group
        covariances can be values that your program has sampled. Since there is no X, a background
        is divided equally between the features.

        Parameters
        ----------
        n_tasks
            The number of tasks P.
        n_features
            The number of features D.
        n_rows
            The number of rows N. It matters only if a slab's variance is learnt, for which it sets
            the lower bound.

        Returns
        -------
        jax.Array
            W, P×D, after the dimensions of any plates.
        """
        # This import loads JAX, so it waits until the program is run.
        from ._program import sample_weights_alone

        model = match_labels(self, columns=None, tasks=None)
        placeholder_likelihoods = TaskLikelihoods((Gaussian(),) * n_tasks)
        hierarchy = resolve(model, layout_of(model, n_features), placeholder_likelihoods, n_rows)
        return sample_weights_alone(hierarchy)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and not differences(self, other)

    def __hash__(self) -> int:
        # Most other fields can hold arrays or dicts, which have no hash.
        return hash((self.prior, self.rank, self.noise))

    def __repr__(self) -> str:
        non_default_fields = differences(self, Model(self.prior))
        keywords = [f"{name}={brief(getattr(self, name))}" for name in non_default_fields]
        return f"Model({', '.join([repr(self.prior), *keywords])})"


# --- Questions about a model ---


def has_terms(model: Model) -> bool:
    """Tell whether the model has any of ``TERM_OPTIONS``."""
    adds_columns = model.smooth or model.interactions or model.dependence or model.random_effects
    return bool(adds_columns) or model.exposure is not None


def fixed_task_covariance(model: Model) -> Any:
    """Return the model's ``task_covariance`` if that fixes Σ, and None if Σ is learnt."""
    declared = model.task_covariance
    return None if isinstance(declared, GraphicalLasso) or is_learnt(declared) else declared


def has_learnt_covariance(model: Model) -> bool:
    """Tell whether the user has declared a Σ or an Ω_i in code that has anything to learn."""
    by_group = model.group_covariance
    group_covariances = by_group.values() if isinstance(by_group, dict) else [by_group]
    return any(map(is_learnt, [model.task_covariance, *group_covariances]))


def has_declared_parts(model: Model) -> bool:
    """Tell whether Σ, Ω, the noise or μ has a declared prior or shape that is left to be learnt."""
    has_scalar_prior = model.noise_prior is not None or model.intercept_prior is not None
    return has_scalar_prior or has_learnt_covariance(model)


def differences(first: Model, second: Model) -> list[str]:
    """Return the names of the fields in which two models differ."""
    return [
        field.name
        for field in dataclasses.fields(Model)
        if not _are_equal(getattr(first, field.name), getattr(second, field.name))
    ]


def _are_equal(first: Any, second: Any) -> bool:
    """Compare two values of a field, which can hold arrays, pandas objects or distributions."""
    if isinstance(first, dict) and isinstance(second, dict):
        if first.keys() != second.keys():
            return False
        return all(_are_equal(first[key], second[key]) for key in first)
    if isinstance(first, Covariance) and type(first) is type(second):
        return _are_equal(vars(first), vars(second))
    if is_distribution(first) and is_distribution(second):
        from ._numpyro.precisions import describe

        return describe(first) == describe(second)
    if is_declared(first) or is_declared(second):
        return isinstance(first, DescribedDistribution) and first == second
    if isinstance(first, tuple) and any(isinstance(item, np.ndarray) for item in first):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    if has_labels(first) and has_labels(second):
        return first.equals(second)
    return np.array_equal(first, second)


def named_likelihoods(model: Model) -> list[tuple[str, Likelihood]]:
    """Return each declared likelihood, paired with how the user wrote it, for use in messages.

    The list has one entry if one likelihood serves all targets, and otherwise one for each target.
    """
    declared = model.likelihood
    entries = [declared] if isinstance(declared, str | Likelihood) else declared
    return [
        (f'"{entry}"', BY_NAME[entry]) if isinstance(entry, str) else (repr(entry), entry)
        for entry in entries
    ]


def likelihoods_of(model: Model, n_targets: int) -> tuple[Likelihood, ...]:
    """Return the likelihood of each target."""
    likelihoods = tuple(likelihood for _, likelihood in named_likelihoods(model))
    if isinstance(model.likelihood, str | Likelihood):
        return likelihoods * n_targets
    if len(likelihoods) != n_targets:
        raise ValueError(f"likelihood names {len(likelihoods)} tasks, but Y has {n_targets}.")
    return likelihoods


def with_likelihoods(model: Model, likelihoods: Sequence[Likelihood]) -> Model:
    """Return the model with these likelihoods for its targets, written as briefly as possible.

    A likelihood that has a name is given by name, and one that all targets share is given once.
    """
    if tuple(likelihoods) == likelihoods_of(model, len(likelihoods)):
        return model
    name_of_likelihood = {likelihood: name for name, likelihood in BY_NAME.items()}
    entries = tuple(name_of_likelihood.get(likelihood, likelihood) for likelihood in likelihoods)
    are_all_alike = len(set(entries)) == 1
    return dataclasses.replace(model, likelihood=entries[0] if are_all_alike else entries)


# --- Making a model specific to a data set ---


def match_labels(model: Model, columns: Sequence[str] | None, tasks: Sequence[str] | None) -> Model:
    """Replace the model's labelled pandas objects by plain arrays in the order of the data.

    ``columns`` and ``tasks`` are the names of the columns of X and of Y. Where the data have no
    names, the values are matched by position.
    """
    changes = {}
    for field in _FIELDS_MATCHED_TO_DATA:
        value = getattr(model, field)
        if not has_labels(value):
            continue
        source_of_names = "X" if field == "groups" else "Y"
        names = columns if source_of_names == "X" else tasks
        if names is not None:
            value = in_order(field, value, names, source_of_names)
        changes[field] = value.to_numpy()

    covariances = model.group_covariance
    if isinstance(covariances, dict) and any(map(has_labels, covariances.values())):
        groups = changes.get("groups", model.groups)
        changes["group_covariance"] = {
            group: _covariance_in_column_order(group, matrix, groups, columns)
            for group, matrix in covariances.items()
        }
    return dataclasses.replace(model, **changes) if changes else model


def _covariance_in_column_order(
    group: Label, matrix: Any, groups: Any, columns: Sequence[str] | None
) -> Any:
    """Put a group's known Ω_i, if it has labels, in the order of that group's columns in X."""
    if not has_labels(matrix):
        return matrix
    if groups is None or columns is None:
        raise ValueError(
            f"group_covariance[{group!r}] has labels, which need groups and named columns to be "
            "matched to. To match it by position, pass its .to_numpy()."
        )
    members = [
        column for column, label in zip(columns, groups, strict=False) if str(label) == str(group)
    ]
    return in_order(f"group_covariance[{group!r}]", matrix, members, "X").to_numpy()


def layout_of(model: Model, n_columns: int) -> Layout:
    """Lay out the model's groups over a plain array with this many columns."""
    columns = range(n_columns)
    labels, covariates = resolve_groups(model.groups, model.covariates, columns, np.array(columns))
    return make_layout(labels, covariates)


def with_noise_settled(
    model: Model, likelihoods: TaskLikelihoods, may_correlate: bool = True
) -> Model:
    """Replace ``noise="auto"`` by a definite structure.

    A fixed noise variance has the structure that its shape implies. Learnt noise is correlated if
    the caller allows that and several tasks can share it, and is otherwise per task.
    """
    if model.noise != "auto":
        return model
    if model.noise_variance is not None:
        return dataclasses.replace(model, noise=NOISES[np.ndim(model.noise_variance)])
    is_correlated = may_correlate and likelihoods.can_share_noise.any()
    return dataclasses.replace(model, noise="correlated" if is_correlated else "per_task")


def resolve(model: Model, layout: Layout, likelihoods: TaskLikelihoods, n_rows: float) -> Hierarchy:
    """Check the model against these groups and tasks, and settle its defaults."""
    n_tasks = len(likelihoods)
    group_sizes = [size for _, size in layout.shapes]
    for name in ("noise_variance", "task_covariance"):
        value = getattr(model, name)
        shape = () if is_declared(value) else np.shape(value)
        if shape and shape[0] != n_tasks:
            raise ValueError(f"{name} has shape {shape}, but Y has {n_tasks} tasks.")
    for prior, size in itertools.product(parts_of(model.prior).values(), group_sizes):
        check_density(prior, n_tasks, size)

    refuse_described("noise_prior", model.noise_prior)
    refuse_described("intercept_prior", model.intercept_prior)
    if model.noise_prior is not None and not likelihoods.has_noise.any():
        raise ValueError("noise_prior is given, but no target's likelihood has a noise to learn.")

    noise_covariance = _fixed_noise_covariance(model, likelihoods)
    task_covariance = fixed_task_covariance(model)
    if isinstance(task_covariance, Covariance):
        task_covariance = with_jitter(matrix_of(task_covariance, n_tasks))
    learnt_for_tasks, learnt_for_groups = _learnt_covariances(model, layout, n_tasks)
    return Hierarchy(
        prior=model.prior,
        wishart=_wishart_prior(model),
        sizes_with_covariance=_sizes_with_covariance(model, layout),
        known_roots=known_roots(model.group_covariance, layout),
        prior_weights=weights_by_group(model.prior_weights, layout.names),
        holds_scale=model.hold_scale,
        task_specific=model.task_specific,
        layout=layout,
        likelihoods=likelihoods,
        rank=_rank(model, n_tasks),
        noise=with_noise_settled(model, likelihoods).noise,
        noise_covariance=noise_covariance,
        tau=model.tau,
        task_covariance=task_covariance,
        learnt_task_covariance=learnt_for_tasks,
        learnt_group_covariances=learnt_for_groups,
        noise_prior=model.noise_prior,
        intercept_prior=model.intercept_prior,
        task_penalty=_lasso_penalty(model.task_covariance) if n_tasks > 1 else None,
        group_penalty=_lasso_penalty(model.group_covariance) if max(group_sizes) > 1 else None,
        parts=parts_by_group(model.prior, layout.names),
        annotations=annotations_by_group(model.annotations, layout.names),
        has_background=model.background,
        background_variance=model.background_variance,
        background_weights=np.ones(len(layout.order)),
        independent_proportion=1.0,
        n_rows=n_rows,
    )


def _learnt_covariances(
    model: Model, layout: Layout, n_tasks: int
) -> tuple[LearntCovariance | None, tuple[LearntCovariance, ...]]:
    """Give the user's declarations of Σ and of the Ω_i, as far as they have anything to learn."""
    covariances = learnt_group_covariances(model.group_covariance, layout)
    learns_task_covariance = is_learnt(model.task_covariance)
    if learns_task_covariance:
        tasks = np.arange(n_tasks)
        sizes = np.array([n_tasks])
        covariances.insert(
            0, learnt_covariance(model.task_covariance, "task_covariance", tasks, sizes)
        )
    covariances = with_site_names(covariances, TAKEN_NAMES | learnt_ranges(model.prior).keys())
    if learns_task_covariance:
        return covariances[0], tuple(covariances[1:])
    return None, tuple(covariances)


def _rank(model: Model, n_tasks: int) -> int:
    """Return K. A Σ that the user gave as ``task_covariance`` has no V."""
    if model.task_covariance is not None:
        return 0
    return min(n_tasks, _MAX_DEFAULT_RANK) if model.rank is None else model.rank


def _wishart_prior(model: Model) -> InverseWishart:
    """Return the inverse Wishart prior of Ω_i, or a default that goes unused if there is none.

    Learning υ and λ would cancel a scale that is held, so they then keep their starting values.
    """
    wishart = model.group_covariance
    if not isinstance(wishart, InverseWishart):
        return InverseWishart()
    if not model.hold_scale:
        return wishart
    starts = {name: value_range.start for name, value_range in learnt_ranges(wishart).items()}
    return with_values(wishart, starts)


def _sizes_with_covariance(model: Model, layout: Layout) -> tuple[int, ...]:
    """Return the sizes of the groups whose Ω_i has the inverse Wishart prior."""
    wishart = model.group_covariance
    if not isinstance(wishart, InverseWishart):
        return ()
    sizes = [size for _, size in layout.shapes]
    if has_terms(model):
        # A term's columns have independent weights, so a size that only terms have needs no Ω_i.
        is_feature_group = [not is_term(name) for name in layout.names]
        sizes = np.unique(layout.sizes[is_feature_group]).tolist()
    return tuple(size for size in sizes if size > 1 or wishart.singletons)


def _lasso_penalty(covariance: object) -> float | None:
    """Return the penalty if a covariance is declared as a ``GraphicalLasso``, or else None."""
    return covariance.penalty if isinstance(covariance, GraphicalLasso) else None


def _fixed_noise_covariance(model: Model, likelihoods: TaskLikelihoods) -> Any:
    """Return the fixed Ψ as a P×P matrix, or None if it is learnt.

    A task whose likelihood has no noise variance, such as a label, gets 1 on the diagonal, and
    keeps its correlations.
    """
    declared = model.noise_variance
    if declared is None:
        return None
    xp = namespace(declared)
    has_noise = likelihoods.has_noise
    if np.ndim(declared) < 2:
        covariance = xp.diag(xp.where(has_noise, declared, 1.0))
    elif has_noise.all():
        covariance = declared
    else:
        divisors = xp.where(has_noise, 1.0, xp.sqrt(xp.diag(declared)))
        covariance = declared / xp.outer(divisors, divisors)

    is_class = likelihoods.is_class
    if is_class.any() and (has_correlated_noise(covariance) & is_class).any():
        raise ValueError(
            "A fixed noise_variance cannot correlate a class with any task, as the latent scores "
            "of classes have independent noise. Set those covariances to zero."
        )
    lacks_normal_noise = ~likelihoods.is_latent_normal
    if lacks_normal_noise.any() and (has_correlated_noise(covariance) & lacks_normal_noise).any():
        raise ValueError(
            "A fixed noise_variance cannot correlate counts, or other targets whose own noise is "
            "not normal, as it does not say how much of theirs is shared. Leave it out."
        )
    return covariance


# --- Checking the arguments of a model ---


def _check_types(model: Model) -> None:
    """Refuse the simple arguments if they are of the wrong type, or not among the choices."""
    if not isinstance(model.prior, Prior):
        raise TypeError(
            f"prior must be an instance such as priors.StudentT(); got {model.prior!r}."
        )
    _check_covariance_types(model)
    _check_scalar_prior("noise_prior", model.noise_prior, must_be_positive=True)
    _check_scalar_prior("intercept_prior", model.intercept_prior, must_be_positive=False)
    if model.rank is not None and not (_is_integer(model.rank) and model.rank >= 0):
        raise ValueError(f"rank must be a whole number, 0 or more; got {model.rank!r}.")
    noise_choices = ("auto", *NOISES)
    if model.noise not in noise_choices:
        raise ValueError(f"noise must be one of {noise_choices}; got {model.noise!r}.")
    if model.background not in (True, False):
        raise ValueError("background is True or False. To fix v₀, give background_variance.")
    if not (isinstance(model.exposure, str | None) or _is_integer(model.exposure)):
        raise ValueError("exposure is the name or the position of a column of X, not its values.")


def _check_covariance_types(model: Model) -> None:
    """Refuse anything that is clearly no declaration of Σ or of the Ω_i."""
    for field in ("task_covariance", "group_covariance"):
        if is_distribution(getattr(model, field)):
            check_matrix_distribution(field, getattr(model, field))
    by_group = model.group_covariance
    is_built_in = isinstance(by_group, InverseWishart | GraphicalLasso | Mapping | None)
    if not (is_built_in or is_declared(by_group)):
        raise TypeError(
            "group_covariance must be priors.InverseWishart(...), priors.GraphicalLasso(...), a "
            "priors.Covariance, a NumPyro distribution, a dict of matrices by group, or None."
        )
    between_tasks = model.task_covariance
    is_code = callable(between_tasks) or isinstance(between_tasks, InverseWishart | Prior)
    if is_code and not is_declared(between_tasks):
        raise TypeError(
            "task_covariance must be a P×P matrix, priors.GraphicalLasso(...), an instance of a "
            "subclass of priors.Covariance, or a NumPyro distribution such as LKJ or "
            f"InverseWishart; got {between_tasks!r}."
        )


def _check_scalar_prior(field: str, prior: Any, *, must_be_positive: bool) -> None:
    """Refuse anything but None, or a continuous NumPyro distribution of one number."""
    if prior is None or isinstance(prior, DescribedDistribution):
        return
    if not is_distribution(prior) or prior.shape() or prior.is_discrete:
        raise TypeError(
            f"{field} must be a scalar, continuous NumPyro distribution, such as HalfNormal(1.0); "
            f"got {prior!r}."
        )
    lower_bound = getattr(prior.support, "lower_bound", -np.inf)
    if must_be_positive and not is_traced(lower_bound) and lower_bound < 0:
        raise ValueError(
            f"{field} is the prior of a standard deviation, but {type(prior).__name__} allows "
            "negative values."
        )


def _check_compatibility(model: Model) -> None:
    """Refuse arguments that contradict each other."""
    fixes_tau = model.tau is not None
    declared = model.task_covariance
    has_no_size = isinstance(
        declared, GraphicalLasso | DescribedDistribution | None
    ) or is_of_correlations(declared)
    fixes_task_covariance = not has_no_size
    if fixes_tau and fixes_task_covariance:
        raise ValueError("Give tau or task_covariance, not both: task_covariance fixes all Σ.")
    if model.hold_scale and (fixes_tau or fixes_task_covariance):
        raise ValueError("hold_scale sets the size of Σ, so give no tau or task_covariance.")
    if model.noise_prior is not None and model.noise_variance is not None:
        raise ValueError(
            "Give noise_prior or noise_variance, not both: a fixed noise has no prior."
        )
    if model.background_variance is not None and not model.background:
        raise ValueError("background_variance needs background=True.")


def _standard_forms(model: Model) -> dict[str, Any]:
    """Check the arguments that can be written in several ways, and return one form of each."""
    max_noise_ndim = 2 if model.noise == "auto" else NOISES.index(model.noise)
    fields = {
        "likelihood": _checked_likelihoods(model.likelihood),
        "rank": None if model.rank is None else int(model.rank),
        "groups": _checked_labels("groups", model.groups),
        "covariates": _checked_columns("covariates", model.covariates),
        "random_effects": _checked_random_effects(model.random_effects),
        "smooth": _checked_smooth(model.smooth),
        "interactions": _checked_interactions(model.interactions),
        "dependence": _checked_columns("dependence", model.dependence),
        "noise_variance": _checked_variance(
            "noise_variance", model.noise_variance, ndims=range(max_noise_ndim + 1)
        ),
        "tau": _checked_variance("tau", model.tau, ndims=[0]),
        "background_variance": _checked_variance(
            "background_variance", model.background_variance, ndims=[0]
        ),
        "background": bool(model.background),
        "prior_weights": checked_weights(model.prior_weights),
        "task_specific": bool(model.task_specific),
        "hold_scale": bool(model.hold_scale),
        "standardize": bool(model.standardize),
        "annotations": checked_annotations(model.annotations),
    }
    task_covariance = fixed_task_covariance(model)
    if task_covariance is not None and not is_declared(task_covariance):
        fields["task_covariance"] = _checked_variance("task_covariance", task_covariance, ndims=[2])
    if isinstance(model.group_covariance, Mapping):
        fields["group_covariance"] = checked_covariances(model.group_covariance)
    return fields


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_likelihood(value: object) -> bool:
    return isinstance(value, Likelihood) or (isinstance(value, str) and value in BY_NAME)


def _checked_likelihoods(declared: Any) -> Any:
    """Check ``likelihood``. Return a single one as it is, and several as a tuple."""
    if _is_likelihood(declared):
        return declared
    is_sequence = np.iterable(declared) and not isinstance(declared, str | dict)
    entries = list(declared) if is_sequence else []
    if not entries or not all(map(_is_likelihood, entries)):
        raise ValueError(
            f"likelihood must be one of {tuple(BY_NAME)}, an instance such as "
            f"likelihoods.Censored(lower=0.1), or one of those per task; got {declared!r}."
        )
    # ``str`` turns NumPy's strings into plain ones.
    return tuple(str(entry) if isinstance(entry, str) else entry for entry in entries)


def _checked_labels(field: str, values: object) -> tuple[Label, ...] | None:
    """Convert one label or several to a tuple of plain strings and integers."""
    if values is None:
        return None
    message = f"{field} must be a flat sequence of strings or integers."
    if isinstance(values, dict):
        raise ValueError(message)
    labels: list[Label] = []
    entry: Any
    for entry in np.atleast_1d(np.asarray(values, dtype=object)):
        is_whole_number = isinstance(entry, numbers.Real) and float(entry).is_integer()
        if is_whole_number:
            labels.append(int(entry))
        elif isinstance(entry, str):
            labels.append(str(entry))
        else:
            raise ValueError(message)
    return tuple(labels)


def _checked_columns(field: str, columns: Any) -> tuple[Label, ...] | None:
    """Convert a choice of columns to a tuple of names or positions, or None if it is empty."""
    is_mask = columns is not None and np.asarray(columns).dtype == bool
    if is_mask and has_labels(columns):
        columns = columns.index[columns].map(str)
    elif is_mask:
        columns = np.flatnonzero(columns)
    return _checked_labels(field, columns) or None


def _checked_random_effects(entries: Any) -> tuple[Label | RandomEffect, ...] | None:
    """Convert ``random_effects`` to a tuple of columns and declarations, or None if it is empty."""
    if isinstance(entries, RandomEffect):
        return (entries,)
    if isinstance(entries, list | tuple) and any(isinstance(e, RandomEffect) for e in entries):
        return tuple(map(as_random_effect, entries))
    return _checked_columns("random_effects", entries)


def _checked_interactions(entries: Any) -> tuple[tuple[Label, ...], ...] | None:
    """Convert ``interactions`` to a tuple of tuples of columns, or None if it is empty."""
    if entries is None:
        return None
    is_list = np.iterable(entries) and not isinstance(entries, str | dict)
    products = (
        [_checked_labels("interactions", entry) or () for entry in entries] if is_list else []
    )
    if not is_list or any(len(factors) < 2 for factors in products):
        raise ValueError(
            "interactions must list pairs of columns, or longer tuples, as in "
            f'[("arm", "month")]; got {entries!r}.'
        )
    return tuple(products) or None


def _checked_smooth(smooth: Any) -> bool | tuple[Label, ...]:
    """Convert ``smooth`` to True, False, or a tuple of the names or positions of columns."""
    if smooth is None or isinstance(smooth, bool | np.bool_):
        return bool(smooth)
    return _checked_columns("smooth", smooth) or False


def _checked_variance(field: str, value: Any, ndims: Sequence[int]) -> Any:
    """Check a fixed variance, whose number of dimensions must be among ``ndims``.

    Return a positive float, or a read-only array: a positive vector or a positive definite matrix.
    """
    if value is None or (is_traced(value) and np.ndim(value) in ndims):
        return value
    requirement = f"{field} must be {' or '.join(_VARIANCE_DESCRIPTIONS[ndim] for ndim in ndims)}"
    try:
        array = np.array(value, dtype=float)
    except (TypeError, ValueError):
        raise ValueError(f"{requirement}; got {value!r}.") from None
    is_matrix = array.ndim == 2
    if array.ndim not in ndims or (is_matrix and array.shape[0] != array.shape[1]):
        raise ValueError(f"{requirement}; got shape {array.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{requirement}; it is not finite.")
    if is_matrix:
        is_float32 = getattr(value, "dtype", None) == np.float32
        tolerance = _FLOAT32_SYMMETRY_TOLERANCE if is_float32 else _SYMMETRY_TOLERANCE
        if np.abs(array - array.T).max() > tolerance * np.abs(array).max():
            raise ValueError(f"{requirement}; it is not symmetric.")
        try:
            np.linalg.cholesky(array)
        except np.linalg.LinAlgError:
            raise ValueError(f"{requirement}; it has an eigenvalue that is not positive.") from None
    elif (array <= 0).any():
        raise ValueError(f"{requirement}; got {value!r}.")
    array.flags.writeable = False
    return array if array.ndim else float(array)
