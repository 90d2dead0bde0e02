"""From published z-scores and correlations to the cross-products of standardised columns."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from ...models._model import Model
from ...models._structure import has_labels, in_order
from ...models.priors import StudentT
from ..checks import listed, warn
from ..memory import require_memory
from .encoding import Encoding
from .summary import Columns, Summary
from .tables import Table

_ROUNDING, _MOST_REPAIR = 1e-6, 0.02
"""How far below zero an eigenvalue can be unremarked, and how far it can be mended."""

_SLACK = 1e-3
"""Added to the diagonal in the checks, to allow for z-scores that were rounded."""

_SURPRISING_Z, _SURPRISING_RATIO, _MOST_FLIPS = 6.0, 1.5, 20

_CLEAR_GAIN, _LIKELY_GAIN = 15.0, 2.0
"""In log-likelihood: to show a mismatch that was not declared, and to size one."""

_MOST_SHRINKAGE, _ROWS_PER_FEATURE = 0.5, 2

_CAUSES = (
    "Both must have one order and one coding of each feature. If the z-scores are adjusted for "
    "covariates, adjust the correlations too, or give reference_size=n. If the correlations are "
    "from another sample, give its reference_size."
)


def _numbers(name: str, table: Table) -> np.ndarray:
    try:
        values = np.array(table, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers alone: {error}.") from None
    if len(bad := np.argwhere(~np.isfinite(values))):
        places = bad[0].tolist()
        if has_labels(table):
            places = [str(axis[i]) for axis, i in zip(table.axes, places, strict=True)]
        raise ValueError(
            f"{name} has {len(bad):,} missing or infinite value(s), the first at "
            f"{', '.join(map(repr, places))}. Leave out such a feature or target."
        )
    return values


def _correlations(name: str, given: Table, names: list[str] | None, size: int) -> np.ndarray:
    if names is not None and has_labels(given):
        given = in_order(name, given, names, "z")
    matrix = _numbers(name, given)
    if matrix.shape != (size, size):
        raise ValueError(f"{name} must be {size}×{size} to match z; got shape {matrix.shape}.")
    labels = list(map(str, given.index)) if has_labels(given) else names or range(size)
    faults = {
        "is not symmetric": np.abs(matrix - matrix.T),
        "must have ones on its diagonal": np.abs(np.diag(np.diag(matrix) - 1)),
        "must have nothing beyond ±1": np.abs(matrix) - 1,
    }
    for fault, excess in faults.items():
        if excess.max() > _SLACK:
            pair = dict.fromkeys(labels[i] for i in divmod(int(excess.argmax()), size))
            raise ValueError(f"{name} {fault}: see {listed(pair)}.")
    return (matrix + matrix.T) / 2


class _Spectrum(NamedTuple):
    """Of the correlations, R."""

    values: np.ndarray
    vectors: np.ndarray

    def shrunk(self, proportion: float) -> "_Spectrum":
        return self._replace(values=(1 - proportion) * self.values + proportion)

    def inverse(self) -> np.ndarray:
        return self.vectors / (self.values + _SLACK) @ self.vectors.T


def _repair(spectrum: _Spectrum, names: list[str]) -> tuple[float, list[str]]:
    """How far R must be shrunk, and a notice if it must."""
    if (lowest := spectrum.values[0]) > -_ROUNDING:
        return 0.0, []
    fault = f"correlation is not positive semidefinite: it has the eigenvalue {lowest:.2g}"
    if lowest < -_MOST_REPAIR:
        worst = listed(names[j] for j in np.argsort(-np.abs(spectrum.vectors[:, 0]))[:3])
        raise ValueError(
            f"{fault}, mostly along {worst}. Compute it from one set of complete rows, and keep "
            "its digits."
        )
    return -2 * lowest, [f"{fault}. Rounding can do that, so it was shrunk towards the identity."]


class _Mismatch(NamedTuple):
    """Given the effects, z has the covariance aR + bI. Exact summaries have a = 1 and b = 0."""

    a: float = 1.0
    b: float = 0.0

    @property
    def inflation(self) -> float:
        return self.a + self.b


def _mismatch(z: np.ndarray, spectrum: _Spectrum, reference_size: float | None) -> _Mismatch:
    """The least that is likely, in the worst task, with the effects taken as dense: then z has the
    variance a·s + b + t·s² along an eigenvector of R with the eigenvalue s.

    Correlations from B rows make a at least 1 + z²/B, for an effect with that z-score. An effect
    that tasks share has the same error in each, so its sum of z² counts.
    """
    s, strongest = spectrum.values.clip(0), (z**2).sum(1).max()
    a, b = np.meshgrid(np.geomspace(1, 1e3, 19), np.append(0, np.geomspace(1e-3, 1e3, 19)))
    logs = np.full((*a.shape, z.shape[1]), -np.inf)
    for t in np.geomspace(1e-3, 1e6, 19):
        variances = a[..., None] * s + b[..., None] + t * s**2 + _SLACK
        misfits = (
            np.log(variances).sum(-1, keepdims=True) + 1 / variances @ (spectrum.vectors.T @ z) ** 2
        )
        logs = np.maximum(logs, -misfits / 2)
    best = logs.max((0, 1))
    if reference_size is None and (best - logs[0, 0]).max() < _CLEAR_GAIN:
        return _Mismatch()
    is_likely = logs > best - _LIKELY_GAIN
    rows = is_likely.any(1).argmax(0)  # b comes first, as it weakens the correlations
    columns = is_likely[rows, :, np.arange(len(rows))].argmax(1)
    a, b = a[rows, columns].max(), b[rows, columns].max()
    sharing = strongest / max((z**2).max(), 1e-300)
    return _Mismatch(
        1 + max(sharing * (a - 1), strongest / (reference_size or np.inf)), sharing * b
    )


def _flipped(z: np.ndarray, correlation: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """The features that their neighbours contradict, but would not with the other sign.

    With Λ the inverse correlations, (Λz)_j/√Λ_jj is a feature's z-score given all the others.
    """
    z, own, found = z.copy(), np.diag(precision)[:, None], list[int]()
    while len(found) < _MOST_FLIPS:
        now = np.abs((given := precision @ z) / np.sqrt(own))
        gains = (now**2 - (given - 2 * own * z) ** 2 / own).sum(1)
        j = int(gains.argmax())
        usual = np.maximum(
            _SURPRISING_Z, _SURPRISING_RATIO * np.abs(correlation[j, :, None] * z).max(0)
        )
        if gains[j] < _SURPRISING_Z**2 or not (now[j] > usual).any():
            break
        z[j] *= -1
        found.append(j)
    return np.array(found, int)


def _reconciled(
    z: np.ndarray, correlation: np.ndarray, spectrum: _Spectrum, reference_size: float | None
) -> tuple[_Mismatch, np.ndarray]:
    """The mismatch, and the flipped features. Those count only if they are the whole of it, or
    stand out from it.
    """
    flips, signs = _flipped(z, correlation, spectrum.inverse()), np.ones((len(z), 1))
    signs[flips] = -1
    if len(flips) and _mismatch(signs * z, spectrum, None) == _Mismatch():
        return _mismatch(signs * z, spectrum, reference_size), flips
    if (found := _mismatch(z, spectrum, reference_size)) == _Mismatch():
        return found, flips
    precision = spectrum.shrunk(found.b / found.inflation).inverse()
    return found, _flipped(z / found.inflation**0.5, correlation, precision)


def _encoding(z: Table, correlation: Table, size: int) -> Encoding:
    """Features are named by the index of z, or else by that of the correlations."""
    named = next((table for table in (z, correlation) if has_labels(table)), None)
    features: Table = np.zeros((1, size))
    if named is not None and len(named) == size:
        import pandas as pd

        features = pd.DataFrame(features, columns=named.index)
    return Encoding.learn(Model(StudentT()), features, z)  # any prior


def summarize_z_scores(
    z: Table, correlation: Table, n: float, target_correlation: Table, reference_size: float | None
) -> tuple[Encoding, Summary]:
    """Standardised columns, in which a feature and a target correlate z/√(z² + n − 2).

    A mismatch shrinks R by b/(a + b), and divides n by a + b. If that would leave too few rows
    for so many features, the rest inflates the variance of the targets.
    """
    for name, count in {
        "n": n,
        "reference_size": 3 if reference_size is None else reference_size,
    }.items():
        if not (isinstance(count, int | float | np.number) and 3 <= count < np.inf):
            raise ValueError(f"{name} must be the number of rows, at least 3; got {count!r}.")
    scores = _numbers("z", z)
    if scores.ndim not in (1, 2) or not scores.size:
        raise ValueError(f"z must be features × tasks; got shape {scores.shape}.")
    scores = scores.reshape(size := len(scores), -1)
    width, encoding = size + scores.shape[1], _encoding(z, correlation, size)
    require_memory(6 * width**2, f"Correlations of {width:,} columns")
    names = list(encoding.columns) if has_labels(z) else None
    features, targets = _correlations("correlation", correlation, names, size), np.eye(width - size)
    if has_targets := target_correlation is not None:
        names = list(encoding.tasks) if encoding.tasks_named else None
        targets = _correlations("target_correlation", target_correlation, names, len(targets))
    spectrum, names = _Spectrum(*linalg.eigh(features)), list(encoding.features)
    repair, notices = _repair(spectrum, names)
    marginal, spectrum = scores / np.sqrt(scores**2 + n - 2), spectrum.shrunk(repair)
    mismatch, flips = _reconciled(marginal * n**0.5, features, spectrum, reference_size)
    shrinkage, is_exact = mismatch.b / mismatch.inflation, mismatch == _Mismatch()
    signs = f" Check the sign of {listed(names[j] for j in flips)}." if len(flips) else ""
    explained = marginal.T @ spectrum.shrunk(shrinkage).inverse() @ marginal
    rows = max(n / mismatch.inflation, min(n, _ROWS_PER_FEATURE * size), 3)
    variance, most = mismatch.inflation * rows / n, np.diag(explained).max()
    if reference_size is not None:
        variance = max(variance, most * (1 + _MOST_REPAIR))
    if most > variance + _SLACK or shrinkage > _MOST_SHRINKAGE:
        task = encoding.tasks[np.diag(explained).argmax()]
        excess = f": together they would explain {most:.0%} of the variance of {task!r}"
        raise ValueError(
            f"z does not match correlation and n{excess * bool(most > 1)}. {_CAUSES}{signs}"
        )
    if has_targets and linalg.eigvalsh(targets - explained / variance)[0] < -_MOST_REPAIR:
        raise ValueError(
            "target_correlation does not match z: it must be the correlation of the targets "
            "themselves, and not of their noise."
        )
    worth = n / mismatch.inflation
    allowed = [f"To allow for the correlations' error, the z-scores count as {worth:,.0f} rows."]
    if signs:
        notices.append(f"Some z-scores contradict those of correlated features.{signs}")
    if not is_exact and reference_size is None:
        notices.append(f"z and correlation are not from the same rows. {allowed[0]} {_CAUSES}")
    for notice in notices:
        warn(notice)
    kept = (1 - repair) * (1 - shrinkage)
    joint = np.block(
        [[kept * features + (1 - kept) * np.eye(size), marginal], [marginal.T, variance * targets]]
    )
    ones = np.ones(width)
    return encoding, Summary(
        n_rows=int(np.ceil(rows)),
        total=float(rows),
        n_missing=np.zeros(width, int),
        columns=Columns(rows * ones, 0 * ones, squares=rows * np.diag(joint), low=-ones, high=ones),
        scatter=rows * joint,
        has_target_products=has_targets or len(targets) == 1,
        notices=(*notices, *allowed * (reference_size is not None)),
        is_from_z_scores=True,
    )
