"""This module turns published z-scores and correlations into a summary of standardised columns."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from ...models._model import Model
from ...models._structure import has_labels, in_order
from ...models.priors import StudentT
from ..checks import counted, listed, warn
from ..memory import require_memory
from .encoding import Encoding
from .summary import Columns, Summary
from .tables import Table
from .z_score_mismatch import (
    NO_MISMATCH,
    ROUNDING_SLACK,
    Eigendecomposition,
    Mismatch,
    find_mismatch,
)

# A z-score has n − 2 degrees of freedom, so it needs this many rows.
_MIN_ROWS = 3
# An eigenvalue of the correlations may be this far below zero without a notice.
_EIGENVALUE_TOLERANCE = 1e-6
# Rounded correlations can put it this far below zero, which is repaired. Any further is refused.
_MAX_REPAIR = 0.02
# A mismatch is refused if it would shrink the correlations by more than this proportion.
_MAX_SHRINKAGE = 0.5
# A mismatch does not cut the number of rows below this many for each feature.
_MIN_ROWS_PER_FEATURE = 2
# An error about the correlations names this many of the features that are most involved.
_N_NAMED_FEATURES = 3

_MISMATCH_ADVICE = (
    "Both must have one order and one coding of each feature. If the z-scores are adjusted for "
    "covariates, adjust the correlations too, or give reference_size=n. If the correlations are "
    "from another sample, give its reference_size."
)


def _check_row_count(name: str, count: object) -> None:
    if not (isinstance(count, int | float | np.number) and _MIN_ROWS <= count < np.inf):
        raise ValueError(f"{name} must be the number of rows, at least {_MIN_ROWS}; got {count!r}.")


def _sizes_by_task(sizes: Table, encoding: Encoding) -> np.ndarray:
    """Check ``n``, which is one number of rows, or one for each task by position or by name."""
    if isinstance(sizes, Mapping) or (has_labels(sizes) and encoding.tasks_named):
        by_name = {str(name): size for name, size in sizes.items()}
        if lacking := [task for task in encoding.tasks if task not in by_name]:
            raise ValueError(f"n lacks the target {listed(lacking)}.")
        sizes = [by_name[task] for task in encoding.tasks]
    entries = list(sizes) if np.ndim(sizes) else [sizes] * len(encoding.tasks)
    if len(entries) != len(encoding.tasks):
        raise ValueError(f"n has {len(entries)} numbers, but z has {len(encoding.tasks)} targets.")
    for size in entries:
        _check_row_count("n", size)
    return np.array(entries, float)


def _finite_numbers(name: str, table: Table) -> np.ndarray:
    """Convert a table to floats, and refuse a missing or infinite value."""
    try:
        values = np.array(table, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers alone: {error}.") from None
    invalid = np.argwhere(~np.isfinite(values))
    if len(invalid):
        location = invalid[0].tolist()
        if has_labels(table):
            location = [str(axis[i]) for axis, i in zip(table.axes, location, strict=True)]
        raise ValueError(
            f"{name} has {counted(len(invalid), 'missing or infinite value')}, the first at "
            f"{', '.join(map(repr, location))}. Leave out such a feature or target."
        )
    return values


def _checked_correlations(
    name: str, table: Table, labels: list[str] | None, size: int
) -> np.ndarray:
    """Check a correlation matrix, and put it in the order of the ``labels`` that z has, if any."""
    if labels is not None and has_labels(table):
        table = in_order(name, table, labels, "z")
    matrix = _finite_numbers(name, table)
    if matrix.shape != (size, size):
        raise ValueError(f"{name} must be {size}×{size} to match z; got shape {matrix.shape}.")

    shown_labels: Sequence[object] = labels or range(size)
    if has_labels(table):
        shown_labels = [str(label) for label in table.index]
    errors_by_fault = {
        "is not symmetric": np.abs(matrix - matrix.T),
        "must have ones on its diagonal": np.diag(np.abs(np.diag(matrix) - 1)),
        "must have nothing beyond ±1": np.abs(matrix) - 1,
    }
    for fault, errors in errors_by_fault.items():
        if errors.max() > ROUNDING_SLACK:
            row, column = divmod(int(errors.argmax()), size)
            distinct_labels = dict.fromkeys([shown_labels[row], shown_labels[column]])
            raise ValueError(f"{name} {fault}: see {listed(distinct_labels)}.")
    return (matrix + matrix.T) / 2


def _learn_encoding(z: Table, correlation: Table, n_features: int) -> Encoding:
    """Name the features by the index of z, or else by that of the correlations."""
    labelled = z if has_labels(z) else correlation
    placeholder: Table = np.zeros((1, n_features))
    if has_labels(labelled) and len(labelled) == n_features:
        import pandas as pd

        placeholder = pd.DataFrame(placeholder, columns=labelled.index)
    gaussian_model = Model(StudentT())  # The prior does not affect the encoding.
    return Encoding.learn(gaussian_model, placeholder, z)


class _Published(NamedTuple):
    """These are the user's summaries, checked and put in one order."""

    encoding: Encoding
    z: np.ndarray  # D×P
    feature_correlation: np.ndarray  # R, D×D
    target_correlation: np.ndarray  # P×P; the identity if it was not given


def _read_published(z: Table, correlation: Table, target_correlation: Table) -> _Published:
    """Check each of the user's tables by itself, and match their labels."""
    scores = _finite_numbers("z", z)
    if scores.ndim not in (1, 2) or not scores.size:
        raise ValueError(f"z must be features × tasks; got shape {scores.shape}.")
    scores = scores.reshape(len(scores), -1)
    n_features, n_tasks = scores.shape
    encoding = _learn_encoding(z, correlation, n_features)
    n_columns = n_features + n_tasks
    require_memory(6 * n_columns**2, f"Correlations of {n_columns:,} columns")

    feature_labels = list(encoding.columns) if has_labels(z) else None
    feature_matrix = _checked_correlations("correlation", correlation, feature_labels, n_features)
    target_matrix = np.eye(n_tasks)
    if target_correlation is not None:
        task_labels = list(encoding.tasks) if encoding.tasks_named else None
        target_matrix = _checked_correlations(
            "target_correlation", target_correlation, task_labels, n_tasks
        )
    return _Published(encoding, scores, feature_matrix, target_matrix)


def _repair(eigen: Eigendecomposition, names: Sequence[str]) -> tuple[float, list[str]]:
    """Find how far to shrink R to make it positive semidefinite, with a notice if it is not."""
    lowest = eigen.values[0]
    if lowest > -_EIGENVALUE_TOLERANCE:
        return 0.0, []
    fault = f"correlation is not positive semidefinite: it has the eigenvalue {lowest:.2g}"
    if lowest < -_MAX_REPAIR:
        most_involved = np.argsort(-np.abs(eigen.vectors[:, 0]))[:_N_NAMED_FEATURES]
        raise ValueError(
            f"{fault}, mostly along {listed(names[j] for j in most_involved)}. Compute it from one "
            "set of complete rows, and keep its digits."
        )
    return -2 * lowest, [f"{fault}. Rounding can do that, so it was shrunk towards the identity."]


def _sign_advice(flipped_names: list[str]) -> str:
    """Give the sentence that ends a message, with its leading space, if any feature is flipped."""
    return f" Check the sign of {listed(flipped_names)}." if flipped_names else ""


def _check_mismatch(
    encoding: Encoding,
    mismatch: Mismatch,
    explained_variances: np.ndarray,
    target_variance: float,
    flipped_names: list[str],
) -> None:
    """Refuse a mismatch that is too large, or features that explain more than all of a target."""
    largest = explained_variances.max()
    if largest <= target_variance + ROUNDING_SLACK and mismatch.shrinkage <= _MAX_SHRINKAGE:
        return
    fault = "z does not match correlation and n"
    if largest > 1:
        task = encoding.tasks[explained_variances.argmax()]
        fault += f": together they would explain {largest:.0%} of the variance of {task!r}"
    raise ValueError(f"{fault}. {_MISMATCH_ADVICE}{_sign_advice(flipped_names)}")


def _check_noise_covariance(noise_covariance: np.ndarray) -> None:
    """Refuse a ``target_correlation`` that would leave the noise an impossible covariance."""
    if linalg.eigvalsh(noise_covariance)[0] < -_MAX_REPAIR:
        raise ValueError(
            "target_correlation does not match z: it must be the correlation of the targets "
            "themselves, and not of their noise."
        )


def _report_mismatch(
    repair_notices: list[str],
    mismatch: Mismatch,
    flipped_names: list[str],
    n: float,
    is_declared: bool,
) -> tuple[str, ...]:
    """Warn of all that the user did not declare, and give the notices that a fit will carry."""
    allowance = (
        "To allow for the correlations' error, the z-scores count as "
        f"{n / mismatch.inflation:,.0f} rows."
    )
    notices = list(repair_notices)
    if flipped_names:
        notices.append(
            f"Some z-scores contradict those of correlated features.{_sign_advice(flipped_names)}"
        )
    if mismatch != NO_MISMATCH and not is_declared:
        notices.append(
            f"z and correlation are not from the same rows. {allowance} {_MISMATCH_ADVICE}"
        )
    for notice in notices:
        warn(notice)
    if is_declared:
        notices.append(allowance)
    return tuple(notices)


def _summary_of_covariance(covariance: np.ndarray, n_rows: float) -> Summary:
    """Give the summary of this many centred rows, from the covariance of [X Y]."""
    n_columns = len(covariance)
    columns = Columns(
        total=np.full(n_columns, float(n_rows)),
        mean=np.zeros(n_columns),
        squares=n_rows * np.diag(covariance),
        # The ranges are not known. These say only that no column is constant.
        low=np.full(n_columns, -1.0),
        high=np.full(n_columns, 1.0),
    )
    return Summary(
        n_rows=int(np.ceil(n_rows)),
        total=float(n_rows),
        n_missing=np.zeros(n_columns, int),
        columns=columns,
        scatter=n_rows * covariance,
        is_from_z_scores=True,
    )


def summarize_z_scores(
    z: Table,
    correlation: Table,
    sizes: Table,
    target_correlation: Table,
    reference_size: float | None,
) -> tuple[Encoding, Summary]:
    """Summarise standardised columns, in which a feature and a target correlate z/√(z² + n − 2).

    A mismatch (see ``z_score_mismatch``) shrinks R by b/(a + b), and divides n by a + b. If that
    would leave too few rows for so many features, n is cut by less, and the variance of the targets
    is inflated to make up the difference. So is that of a target with fewer rows than the largest.
    """
    if reference_size is not None:
        _check_row_count("reference_size", reference_size)
    published = _read_published(z, correlation, target_correlation)
    encoding = published.encoding
    n_features, n_tasks = published.z.shape
    by_task = _sizes_by_task(sizes, encoding)
    n = by_task.max()
    cross_correlation = published.z / np.sqrt(published.z**2 + by_task - 2)

    # Repair R, and measure its mismatch with the z-scores.
    eigen = Eigendecomposition(*linalg.eigh(published.feature_correlation))
    repair, repair_notices = _repair(eigen, encoding.features)
    eigen = eigen.shrunk(repair)
    mismatch, flipped = find_mismatch(
        cross_correlation * by_task**0.5, published.feature_correlation, eigen, reference_size
    )
    flipped_names = [encoding.features[j] for j in flipped]

    # Allow for the mismatch, and check that the result is a possible covariance.
    min_rows = max(min(n, _MIN_ROWS_PER_FEATURE * n_features), _MIN_ROWS)
    n_rows = max(n / mismatch.inflation, min_rows)
    target_variance = mismatch.inflation * n_rows / n
    # The errors of two targets are correlated through the rows that the smaller one has.
    size_ratios = n / np.maximum.outer(by_task, by_task)
    target_covariance = published.target_correlation * size_ratios
    explained = cross_correlation.T @ eigen.shrunk(mismatch.shrinkage).inverse() @ cross_correlation
    explained_variances = np.diag(explained) / size_ratios.diagonal()
    if reference_size is not None:
        target_variance = max(target_variance, explained_variances.max() * (1 + _MAX_REPAIR))
    _check_mismatch(encoding, mismatch, explained_variances, target_variance, flipped_names)
    if target_correlation is not None:
        _check_noise_covariance(target_covariance - explained / target_variance)
    notices = _report_mismatch(
        repair_notices, mismatch, flipped_names, n, is_declared=reference_size is not None
    )

    retained = (1 - repair) * (1 - mismatch.shrinkage)
    shrunk = retained * published.feature_correlation + (1 - retained) * np.eye(n_features)
    covariance = np.block(
        [
            [shrunk, cross_correlation],
            [cross_correlation.T, target_variance * target_covariance],
        ]
    )
    has_target_products = target_correlation is not None or n_tasks == 1
    summary = _summary_of_covariance(covariance, n_rows)
    return encoding, summary._replace(
        has_target_products=has_target_products,
        notices=notices,
        added_noise=target_variance * size_ratios.diagonal() - 1,
    )
