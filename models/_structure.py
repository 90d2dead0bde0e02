"""This module checks what a user knows about particular groups, and matches it to the groups.

A user can give four things by group: prior weights, a different prior (``ByGroup``), annotations,
and known covariances Ω_i. The ``checked_*`` functions run when a ``Model`` is declared, before
there are data. The ``*_by_group`` functions and ``known_roots`` run once the groups are known.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ._arrays import Array, Blocks, namespace
from ._constants import SLOPE_DOF, SLOPE_SCALE
from ._declared_covariances import (
    RELATIVE_JITTER,
    LearntCovariance,
    check_matrix_distribution,
    is_declared,
    is_distribution,
    is_learnt,
    learnt_covariance,
    matrix_of,
)
from ._hyperparameters import is_traced
from ._layout import Label, Layout
from .priors import ByGroup, Prior

type PriorWeights = Array | dict[Label, float]
type KnownCovariances = dict[Label, Any]

# A term is a group of columns that a fit adds to X. The name of its group ends in one of these.
PRODUCT = " (product)"
CURVE = " (curve)"
INTERACTIONS = " (interactions)"
DEPENDENCE = " (dependence)"
RANDOM_EFFECT = " (random effect)"

# A float32 matrix has larger rounding errors, and needs this many times more jitter.
_FLOAT32_JITTER_FACTOR = 100

# A known Ω_i can differ from its transpose by this proportion of its largest entry, for rounding.
_SYMMETRY_TOLERANCE = 1e-5

# An error about an unknown group shows this many real names, as examples.
_N_NAMES_SHOWN = 5


# --- Names and labels ---


def is_term(group: Label) -> bool:
    """Tell whether a group's name is that of a term."""
    return str(group).endswith((PRODUCT, CURVE, INTERACTIONS, DEPENDENCE, RANDOM_EFFECT))


def is_dense_term(group: Label) -> bool:
    """Tell whether a group's name is that of a term whose many weights are never sparse."""
    return str(group).endswith((INTERACTIONS, DEPENDENCE, RANDOM_EFFECT))


def has_labels(value: Any) -> bool:
    """Tell whether a value is a pandas object whose index is not simply 0, 1, 2 and so on."""
    return hasattr(value, "iloc") and list(value.index) != list(range(len(value)))


def names_of(table: Any) -> list[str] | None:
    """Return the names of a table's columns, or None for a plain array."""
    is_arrow_table = hasattr(table, "column_names") and hasattr(type(table), "to_pandas")
    if is_arrow_table:
        # Its columns can include a pandas index, which converting it leaves out.
        table = table.slice(0, 0).to_pandas()
    return list(map(str, table.columns)) if hasattr(table, "columns") else None


def in_order(
    field: str, value: Any, names: Sequence[str], source_of_names: str, n_axes: int = 2
) -> Any:
    """Select and reorder a Series or a frame, so that its first ``n_axes`` axes follow ``names``.

    Errors call the value ``field``, and say that the names are those of ``source_of_names``.
    """
    for axis, labels in enumerate(value.axes[:n_axes]):
        position_of_label = {str(label): position for position, label in enumerate(labels)}
        if len(position_of_label) < len(labels):
            raise ValueError(f"{field} has the label {labels[labels.duplicated()][0]!r} twice.")
        if absent_names := [name for name in names if name not in position_of_label]:
            raise ValueError(
                f"{field} is matched by name, but lacks {absent_names[0]!r} of {source_of_names}. "
                "To match it by position, pass its .to_numpy()."
            )
        value = value.take([position_of_label[name] for name in names], axis=axis)
    return value


def positions(field: str, keys: Sequence[Label], names: Sequence[Label]) -> list[int]:
    """Return the index of the group that each key names. Errors blame the argument ``field``."""
    group_of_name = {str(name): group for group, name in enumerate(names)}
    if unknown_keys := [key for key in keys if str(key) not in group_of_name]:
        raise ValueError(
            f"{field} names {unknown_keys[0]!r}, which is not a group. The groups begin "
            f"{', '.join(map(repr, names[:_N_NAMES_SHOWN]))}."
        )
    return [group_of_name[str(key)] for key in keys]


def _as_label(key: Any) -> Label:
    return int(key) if isinstance(key, int | np.integer) else str(key)


# --- Prior weights ---


def checked_weights(declared: Any) -> PriorWeights | None:
    """Check ``prior_weights``. Return a dict if they have names, or else a read-only array."""
    if declared is None or is_traced(declared):
        return declared
    by_name = dict(declared) if has_labels(declared) or isinstance(declared, Mapping) else None
    requirement = "prior_weights must be positive, finite numbers, one per group"
    try:
        weights = np.array(declared if by_name is None else list(by_name.values()), dtype=float)
    except (TypeError, ValueError):
        raise ValueError(f"{requirement}; got {declared!r}.") from None
    if weights.ndim != 1:
        raise ValueError(f"{requirement}; got shape {weights.shape}.")
    is_valid = np.isfinite(weights) & (weights > 0)
    if not is_valid.all():
        raise ValueError(f"{requirement}; got {weights[~is_valid][0]:g}.")
    weights.flags.writeable = False
    if by_name is None:
        return weights
    return dict(zip(map(_as_label, by_name), weights.tolist(), strict=True))


def weights_by_group(declared: PriorWeights | None, names: Sequence[Label]) -> Array | None:
    """Return each group's prior weight, (Q,). A group that a dict leaves out has the weight 1."""
    if isinstance(declared, dict):
        weights = np.ones(len(names))
        weights[positions("prior_weights", list(declared), names)] = list(declared.values())
        return weights
    if declared is not None and declared.shape != (len(names),):
        raise ValueError(
            f"prior_weights has {declared.size} values, but there are {len(names)} groups."
        )
    return declared


# --- A different prior for different groups ---


def parts_by_group(prior: Prior, names: Sequence[Label]) -> np.ndarray | None:
    """Return the index of each group's prior in ``ByGroup.parts``, (Q,), where 0 is the default.

    Return None for any prior that is not a ``ByGroup``.
    """
    if not isinstance(prior, ByGroup):
        return None
    known_names = set(map(str, names))

    def name_of(key: Any) -> Label:
        """Read a key as a group's name or, failing that, as its position."""
        is_position = str(key) not in known_names and key in range(len(names))
        return names[key] if is_position else key

    prior_of_group = np.zeros(len(names), int)
    for prior_index, keys in enumerate(prior.keys, start=1):
        groups = positions("ByGroup", [name_of(key) for key in keys], names)
        earlier_priors = prior_of_group[groups]
        if earlier_priors.any():
            repeated_name = names[groups[earlier_priors.argmax()]]
            raise ValueError(f"ByGroup gives the group {repeated_name!r} two priors.")
        prior_of_group[groups] = prior_index
    return prior_of_group


# --- Annotations ---


class Annotations(NamedTuple):
    """Annotations are A numbers about each group. The log of its prior weight is linear in them."""

    names: tuple[str, ...]
    values: np.ndarray  # standardised, (Q, A)
    std: np.ndarray  # what each annotation was divided by; infinite for a constant one, (A,)

    def weights(self, declared_weights: Array | None, slopes: Array) -> Array:
        """Multiply the declared prior weights, by default 1, by exp(values · slopes), (Q,)."""
        multipliers = namespace(slopes).exp(self.values @ slopes)
        return (1.0 if declared_weights is None else declared_weights) * multipliers

    def effects(self, slopes: np.ndarray) -> dict[str, float]:
        """Convert the slopes of the standardised annotations to the user's units, by name."""
        return dict(zip(self.names, (slopes / self.std).tolist(), strict=True))


def slope_log_density(slopes: np.ndarray) -> float:
    """Return the log density of the annotations' slopes under their prior, up to a constant."""
    log_terms = np.log1p((slopes / SLOPE_SCALE) ** 2 / SLOPE_DOF)
    return float(-(SLOPE_DOF + 1) / 2 * log_terms.sum())


def checked_annotations(declared: Any) -> Any:
    """Check ``annotations``. Return a copy of a frame, or else an array with a column for each."""
    if declared is None:
        return None
    table = declared.to_frame() if hasattr(declared, "to_frame") else declared
    requirement = "annotations must be a table of finite numbers, with a row for each group"
    try:
        values = np.array(table, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{requirement}; {error}. Give a category as columns of 0 and 1."
        ) from None
    if values.ndim not in (1, 2) or not values.size:
        raise ValueError(f"{requirement}; got shape {values.shape}.")
    if not np.isfinite(values).all():
        first_invalid_row = np.argwhere(~np.isfinite(values))[0, 0]
        raise ValueError(f"{requirement}; row {first_invalid_row} is not.")
    return table.copy() if hasattr(table, "columns") else values.reshape(len(values), -1)


def annotations_by_group(table: Any, names: Sequence[Label]) -> Annotations | None:
    """Match the rows of a table of annotations to the groups, and standardise its columns.

    A frame is matched by its index. But if the groups are named only by their positions, an index
    that does not hold integers cannot refer to them, and the rows are taken in order.
    """
    if table is None:
        return None
    annotation_names = names_of(table) or [f"a{column}" for column in range(table.shape[1])]
    if has_labels(table):
        groups_have_names = list(names) != list(range(len(names)))
        if groups_have_names or table.index.dtype == int:
            table = in_order("annotations", table, list(map(str, names)), "the groups", n_axes=1)
    values = np.asarray(table, float)
    if len(values) != len(names):
        raise ValueError(f"annotations has {len(values)} rows, but there are {len(names)} groups.")
    varies = np.ptp(values, axis=0) > 0
    std = np.where(varies, values.std(0), np.inf)
    return Annotations(tuple(annotation_names), (values - values.mean(0)) / std, std)


# --- Covariances within groups that are known or declared ---


def _relative_jitter(matrix: Any) -> float:
    """Return the proportion of its trace to add to the diagonal of a known Ω_i."""
    if getattr(matrix, "dtype", None) == np.float32:
        return _FLOAT32_JITTER_FACTOR * RELATIVE_JITTER
    return RELATIVE_JITTER


def _checked_covariance(group: Label, declared: Any) -> Any:
    """Check one group's known Ω_i, and return a copy that keeps its labels and its dtype."""
    if is_distribution(declared):
        check_matrix_distribution(f"group_covariance[{group!r}]", declared)
    if is_declared(declared):
        return declared
    requirement = f"group_covariance[{group!r}] must be a symmetric, positive semidefinite matrix"
    shape = np.shape(declared)
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(f"{requirement}; got shape {shape}.")
    if is_traced(declared):
        return declared
    matrix = np.array(declared, dtype=float)
    if (
        not np.isfinite(matrix).all()
        or np.abs(matrix - matrix.T).max() > _SYMMETRY_TOLERANCE * matrix.max()
    ):
        raise ValueError(f"{requirement}; it is not finite and symmetric.")
    smallest_eigenvalue = np.linalg.eigvalsh(matrix)[0]
    jitter = _relative_jitter(declared) * np.trace(matrix)
    if not smallest_eigenvalue > -jitter:
        raise ValueError(f"{requirement}; it has the eigenvalue {smallest_eigenvalue:.3g}.")
    return declared.copy() if has_labels(declared) else np.array(declared)


def checked_covariances(declared: Mapping[Any, Any]) -> KnownCovariances:
    """Check a ``group_covariance`` that is a dict of matrices by group, and return a copy."""
    return {
        _as_label(group): _checked_covariance(group, matrix) for group, matrix in declared.items()
    }


def _declarations_by_groups(
    group_covariance: object, layout: Layout
) -> list[tuple[str, Any, np.ndarray]]:
    """List each matrix or declaration of Ω_i, after a name for it and before the groups it is for.

    One that is not in a dict is for every group of several features, apart from the terms.
    """
    if isinstance(group_covariance, dict):
        groups = positions("group_covariance", list(group_covariance), layout.names)
        return [
            (f"group_covariance_{label}", value, np.array([group]))
            for (label, value), group in zip(group_covariance.items(), groups, strict=True)
        ]
    if not is_declared(group_covariance):
        return []
    has_several_features = (layout.sizes > 1) & ~np.array(list(map(is_term, layout.names)))
    if not has_several_features.any():
        raise ValueError(
            "group_covariance is between the features of a group, but no group has more than one. "
            "Give groups too."
        )
    return [("group_covariance", group_covariance, np.flatnonzero(has_several_features))]


def learnt_group_covariances(group_covariance: object, layout: Layout) -> list[LearntCovariance]:
    """List the declarations of Ω_i that have anything to learn."""
    return [
        learnt_covariance(declaration, field, groups, layout.sizes[groups])
        for field, declaration, groups in _declarations_by_groups(group_covariance, layout)
        if is_learnt(declaration)
    ]


def _known_matrices(group_covariance: object, layout: Layout) -> dict[int, Any]:
    """Give each known Ω_i by the index of its group."""
    matrices: dict[int, Any] = {}
    for _, known, groups in _declarations_by_groups(group_covariance, layout):
        if is_learnt(known):
            continue
        sizes = layout.sizes[groups].tolist()
        by_size = {
            size: matrix_of(known, size) if is_declared(known) else known for size in set(sizes)
        }
        matrices |= dict(zip(groups.tolist(), map(by_size.get, sizes), strict=True))
    return matrices


def known_roots(group_covariance: object, layout: Layout) -> Blocks | None:
    """Return the Cholesky factor of each known Ω_i, with I for the other groups.

    Return None if no Ω_i is known.
    """
    matrices = _known_matrices(group_covariance, layout)
    if not matrices:
        return None
    xp = namespace(*matrices.values())
    root_of_group = {}
    for group, matrix in matrices.items():
        if len(matrix) != layout.sizes[group]:
            raise ValueError(
                f"group_covariance[{layout.names[group]!r}] has {len(matrix)} rows, but the group "
                f"has {layout.sizes[group]} features."
            )
        jitter = _relative_jitter(matrix) * xp.trace(matrix) * xp.eye(len(matrix))
        root_of_group[group] = xp.linalg.cholesky(matrix + jitter)
    return tuple(
        xp.stack([root_of_group.get(group, np.eye(size)) for group in groups.tolist()])
        for groups, (_, size) in zip(layout.groups_by_size, layout.shapes, strict=True)
    )
