"""What a user knows of particular groups: how likely each is to matter, its prior, and its Ω_i."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ._arrays import Array, Blocks, namespace
from ._constants import SLOPE_DOF, SLOPE_SCALE
from ._hyperparameters import is_traced
from ._layout import Label, Layout
from .priors import ByGroup, Prior


def has_labels(value: Any) -> bool:
    """Whether it is a pandas object whose index says more than 0, 1, 2 and so on."""
    return hasattr(value, "iloc") and list(value.index) != list(range(len(value)))


CURVE, INTERACTIONS, RANDOM_EFFECT = " (curve)", " (interactions)", " (random effect)"
"""The endings of the names of terms' groups."""


def is_term(group: Label) -> bool:
    return str(group).endswith((CURVE, INTERACTIONS, RANDOM_EFFECT))


def names_of(table: Any) -> list[str] | None:
    """Of a frame's columns. An Arrow table's can include an index."""
    if hasattr(table, "column_names") and hasattr(type(table), "to_pandas"):
        table = table.slice(0, 0).to_pandas()
    return list(map(str, table.columns)) if hasattr(table, "columns") else None


def in_order(field: str, value: Any, names: Sequence[str], of: str, n_axes: int = 2) -> Any:
    for axis, labels in enumerate(value.axes[:n_axes]):
        position = {str(label): i for i, label in enumerate(labels)}
        if len(position) < len(labels):
            raise ValueError(f"{field} has the label {labels[labels.duplicated()][0]!r} twice.")
        if absent := [name for name in names if name not in position]:
            raise ValueError(
                f"{field} is matched by name, but lacks {absent[0]!r} of {of}. To match it by "
                "position, pass its .to_numpy()."
            )
        value = value.take([position[name] for name in names], axis=axis)
    return value


type PriorWeights = Array | dict[Label, float]
type KnownCovariances = dict[Label, Any]

_JITTER = 1e-8
"""Of a known Ω_i's trace, added to its diagonal. A smoothness kernel is singular to rounding."""


def _label(key: Any) -> Label:
    return int(key) if isinstance(key, int | np.integer) else str(key)


def checked_weights(given: Any) -> PriorWeights | None:
    if given is None or is_traced(given):
        return given
    by_name = dict(given) if has_labels(given) or isinstance(given, Mapping) else None
    need = "prior_weights must be positive, finite numbers, one per group"
    try:
        weights = np.array(given if by_name is None else list(by_name.values()), dtype=float)
    except (TypeError, ValueError):
        raise ValueError(f"{need}; got {given!r}.") from None
    if weights.ndim != 1:
        raise ValueError(f"{need}; got shape {weights.shape}.")
    if len(bad := weights[~(np.isfinite(weights) & (weights > 0))]):
        raise ValueError(f"{need}; got {bad[0]:g}.")
    weights.flags.writeable = False
    if by_name is None:
        return weights
    return dict(zip(map(_label, by_name), weights.tolist(), strict=True))


def _checked_covariance(group: Label, given: Any) -> Any:
    need = f"group_covariance[{group!r}] must be a symmetric, positive semidefinite matrix"
    if np.ndim(given) != 2 or len(set(np.shape(given))) != 1:
        raise ValueError(f"{need}; got shape {np.shape(given)}.")
    if is_traced(given):
        return given
    matrix = np.array(given, dtype=float)
    if not np.isfinite(matrix).all() or np.abs(matrix - matrix.T).max() > 1e-5 * matrix.max():
        raise ValueError(f"{need}; it is not finite and symmetric.")
    if not (lowest := np.linalg.eigvalsh(matrix)[0]) > -_jitter(given) * np.trace(matrix):
        raise ValueError(f"{need}; it has the eigenvalue {lowest:.3g}.")
    return given.copy() if has_labels(given) else np.array(given)


def _jitter(matrix: Any) -> float:
    return 100 * _JITTER if getattr(matrix, "dtype", None) == np.float32 else _JITTER


def checked_covariances(given: Mapping[Any, Any]) -> KnownCovariances:
    return {_label(group): _checked_covariance(group, matrix) for group, matrix in given.items()}


def positions(field: str, keys: Sequence[Label], names: Sequence[Label]) -> list[int]:
    """The group that each key names."""
    index = {str(name): i for i, name in enumerate(names)}
    if unknown := [key for key in keys if str(key) not in index]:
        raise ValueError(
            f"{field} names {unknown[0]!r}, which is not a group. The groups begin "
            f"{', '.join(map(repr, names[:5]))}."
        )
    return [index[str(key)] for key in keys]


def weights_by_group(given: PriorWeights | None, names: Sequence[Label]) -> Array | None:
    """(Q,). A group that is not named has the weight 1."""
    if isinstance(given, dict):
        weights = np.ones(len(names))
        weights[positions("prior_weights", list(given), names)] = list(given.values())
        return weights
    if given is not None and given.shape != (len(names),):
        raise ValueError(
            f"prior_weights has {given.size} values, but there are {len(names)} groups."
        )
    return given


def parts_by_group(prior: Prior, names: Sequence[Label]) -> np.ndarray | None:
    """Which part of a ``ByGroup`` each group has, (Q,)."""
    if not isinstance(prior, ByGroup):
        return None
    parts, labels = np.zeros(len(names), int), set(map(str, names))
    for part, keys in enumerate(prior.keys, 1):
        keys = tuple(
            k if str(k) in labels or k not in range(len(names)) else names[k] for k in keys
        )
        if parts[groups := positions("ByGroup", keys, names)].any():
            twice = names[groups[parts[groups].argmax()]]
            raise ValueError(f"ByGroup gives the group {twice!r} two priors.")
        parts[groups] = part
    return parts


class Annotations(NamedTuple):
    names: tuple[str, ...]
    values: np.ndarray  # standardised, (Q, A)
    std: np.ndarray  # that each was divided by; infinite for a constant

    def weights(self, given: Array | None, slopes: Array) -> Array:
        """The prior weights under these slopes of the standardised values."""
        return (1.0 if given is None else given) * namespace(slopes).exp(self.values @ slopes)

    def effects(self, slopes: np.ndarray) -> dict[str, float]:
        """By name, and per unit of the user's values."""
        return dict(zip(self.names, (slopes / self.std).tolist(), strict=True))


def slope_log_density(slopes: np.ndarray) -> float:
    """Up to a constant."""
    return float(-(SLOPE_DOF + 1) / 2 * np.log1p((slopes / SLOPE_SCALE) ** 2 / SLOPE_DOF).sum())


def checked_annotations(given: Any) -> Any:
    """A copy of a frame, or else an array with a column for each annotation."""
    if given is None:
        return None
    given = given.to_frame() if hasattr(given, "to_frame") else given
    need = "annotations must be a table of finite numbers, with a row for each group"
    try:
        values = np.array(given, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{need}; {error}. Give a category as columns of 0 and 1.") from None
    if values.ndim not in (1, 2) or not values.size:
        raise ValueError(f"{need}; got shape {values.shape}.")
    if not np.isfinite(values).all():
        raise ValueError(f"{need}; row {np.argwhere(~np.isfinite(values))[0, 0]} is not.")
    return given.copy() if hasattr(given, "columns") else values.reshape(len(values), -1)


def annotations_by_group(given: Any, names: Sequence[Label]) -> Annotations | None:
    """A frame is matched by its index, unless the groups have only their positions for names."""
    if given is None:
        return None
    columns = names_of(given) or [f"a{k}" for k in range(given.shape[1])]
    if has_labels(given) and (list(names) != list(range(len(names))) or given.index.dtype == int):
        given = in_order("annotations", given, list(map(str, names)), "the groups", n_axes=1)
    if len(values := np.asarray(given, float)) != len(names):
        raise ValueError(f"annotations has {len(values)} rows, but there are {len(names)} groups.")
    std = np.where(np.ptp(values, axis=0) > 0, values.std(0), np.inf)
    return Annotations(tuple(columns), (values - values.mean(0)) / std, std)


def known_roots(given: object, layout: Layout) -> Blocks | None:
    """The Cholesky factor of each known Ω_i, and I for the other groups."""
    if not isinstance(given, dict):
        return None
    roots, xp = {}, namespace(*given.values())
    for i, matrix in zip(
        positions("group_covariance", list(given), layout.names), given.values(), strict=True
    ):
        if len(matrix) != layout.sizes[i]:
            raise ValueError(
                f"group_covariance[{layout.names[i]!r}] has {len(matrix)} rows, but the group has "
                f"{layout.sizes[i]} features."
            )
        jitter = _jitter(matrix) * xp.trace(matrix) * xp.eye(len(matrix))
        roots[i] = xp.linalg.cholesky(matrix + jitter)
    return tuple(
        xp.stack([roots.get(i, np.eye(size)) for i in groups.tolist()])
        for groups, (_, size) in zip(layout.buckets, layout.shapes, strict=True)
    )
