"""The immutable declaration of a model."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._hyperparameters import brief
from ._layout import Layout, make_layout, number_groups
from .priors import InverseWishart, Prior

OFFSET_VARIANCE = 25.0
_DEFAULT_RANK = 10
_NOISES = ("shared", "per_task", "correlated")
_LIKELIHOODS = ("gaussian", "probit")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """The hierarchy of eq. 6, as a declaration and as a NumPyro program.

    ``model(X, Y)`` conditions on data and ``model(X, n_tasks=P)`` simulates. Called this way it
    takes the data as given and never standardises. Use :func:`dataclasses.replace` to vary it.

    Parameters
    ----------
    prior
        The mixing density of γ, from :mod:`sbmtl.priors`.
    rank
        K, from 0 to P, in Σ = VVᵀ + τI. The default is min(P, 10).
    groups
        A string or integer per column. Columns with the same label share one γ.
    covariates
        Columns that are not shrunk, by position, name or boolean mask.
    group_covariance
        The prior of Ω_i, or ``None`` for Ω_i = I.
    likelihood
        ``"gaussian"`` or ``"probit"``, or one of them per task.
    noise
        ``"shared"`` (σ²I, for targets in one unit), ``"per_task"``, or ``"correlated"`` (a full Ψ;
        EP and NUTS with complete Gaussian targets).
    noise_variance, tau, task_covariance
        Fix σ² (a number, one per task, or Ψ), τ or the whole of Σ, on the standardised scale.
    standardize
        Whether ``fit_*`` scales the data. It always centres X.
    """

    prior: Prior
    _: dataclasses.KW_ONLY
    rank: int | None = None
    groups: Any = None
    covariates: Any = None
    group_covariance: InverseWishart | None = InverseWishart()  # noqa: RUF009
    likelihood: str | Sequence[str] = "gaussian"
    noise: str = "shared"
    noise_variance: Any = None
    tau: float | None = None
    task_covariance: Any = None
    standardize: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.prior, Prior):
            raise TypeError(
                f"prior must be an instance such as priors.StudentT(); got {self.prior!r}."
            )
        if not isinstance(self.group_covariance, InverseWishart | None):
            raise TypeError("group_covariance must be priors.InverseWishart(...) or None.")
        if self.rank is not None and not (_is_integer(self.rank) and self.rank >= 0):
            raise ValueError(f"rank must be a whole number from 0 to P; got {self.rank!r}.")
        if self.noise not in _NOISES:
            raise ValueError(f"noise must be one of {_NOISES}; got {self.noise!r}.")
        likelihoods = _labels("likelihood", self.likelihood) or ()
        if not likelihoods or not set(likelihoods) <= set(_LIKELIHOODS):
            raise ValueError(
                f"likelihood must be one of {_LIKELIHOODS}, or one per task; "
                f"got {self.likelihood!r}."
            )
        if self.noise == "correlated" and "probit" in likelihoods:
            raise ValueError('noise="correlated" needs a Gaussian likelihood for every task.')
        if self.tau is not None and self.task_covariance is not None:
            raise ValueError("Give tau or task_covariance, not both: task_covariance fixes all Σ.")
        noise_dimensions = range(_NOISES.index(self.noise) + 1)
        settled = {
            "rank": None if self.rank is None else int(self.rank),
            "groups": _labels("groups", self.groups),
            "covariates": _positions(self.covariates),
            "likelihood": self.likelihood if isinstance(self.likelihood, str) else likelihoods,
            "noise_variance": _variance("noise_variance", self.noise_variance, noise_dimensions),
            "tau": _variance("tau", self.tau, [0]),
            "task_covariance": _variance("task_covariance", self.task_covariance, [2]),
            "standardize": bool(self.standardize),
        }
        for name, value in settled.items():
            object.__setattr__(self, name, value)

    def __call__(
        self, X: Any, Y: Any = None, *, n_tasks: int | None = None, sample_weight: Any = None
    ) -> Any:
        """Run the NumPyro program. NaN in ``Y`` is missing; a label is positive when above 0."""
        from ._numpyro.program import program

        return program(self, X, Y, n_tasks, sample_weight)

    def _differences(self, other: "Model") -> list[str]:
        return [
            field.name
            for field in dataclasses.fields(self)
            if not np.array_equal(getattr(self, field.name), getattr(other, field.name))
        ]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and not self._differences(other)

    def __hash__(self) -> int:
        return hash((self.prior, self.rank, self.groups, self.likelihood, self.noise))

    def __repr__(self) -> str:
        given = self._differences(Model(self.prior))
        shown = [repr(self.prior), *(f"{name}={brief(getattr(self, name))}" for name in given)]
        return f"Model({', '.join(shown)})"

    def _rank(self, n_tasks: int) -> int:
        """The number of columns of V; a fixed Σ has none."""
        if self.task_covariance is not None:
            return 0
        return min(n_tasks, _DEFAULT_RANK if self.rank is None else self.rank)

    def _is_probit(self, n_tasks: int) -> np.ndarray:
        if not isinstance(self.likelihood, str) and len(self.likelihood) != n_tasks:
            raise ValueError(f"likelihood names {len(self.likelihood)} tasks, but Y has {n_tasks}.")
        return np.broadcast_to(np.asarray(self.likelihood) == "probit", n_tasks).copy()

    def _has_omega(self, group_size: int) -> bool:
        law = self.group_covariance
        return law is not None and (group_size > 1 or law.singletons)

    def _fixed_noise(self, n_tasks: int) -> np.ndarray:
        """Ψ (P×P) from ``noise_variance``, with σ = 1 for labels."""
        given = np.asarray(self.noise_variance)
        if given.ndim == 2:
            return given
        return np.diag(np.where(self._is_probit(n_tasks), 1.0, given))

    def _check_tasks(self, n_tasks: int) -> None:
        self._is_probit(n_tasks)
        if self.rank is not None and self.rank > n_tasks:
            raise ValueError(f"rank is {self.rank}, but it cannot exceed the {n_tasks} tasks.")
        for name in ("noise_variance", "task_covariance"):
            shape = np.shape(getattr(self, name))
            if shape and shape[0] != n_tasks:
                raise ValueError(f"{name} has shape {shape}, but Y has {n_tasks} tasks.")

    def _layout(self, n_columns: int) -> Layout:
        """The groups of a plain array with this many columns."""
        labels = range(n_columns) if self.groups is None else self.groups
        if len(labels) != n_columns:
            raise ValueError(f"groups has {len(labels)} labels, but X has {n_columns} columns.")
        for column in self.covariates or ():
            if column not in range(n_columns):
                raise ValueError(
                    f"Covariate {column!r} is not a position from 0 to {n_columns - 1}."
                )
        return make_layout(number_groups(labels, self.covariates or ())[1])


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _labels(name: str, values: Any) -> tuple[Any, ...] | None:
    if values is None:
        return None
    labels = np.atleast_1d(np.asarray(values, dtype=object))
    whole = [isinstance(v, numbers.Real) and float(v).is_integer() for v in labels]
    if isinstance(values, dict) or not all(
        ok or isinstance(v, str) for ok, v in zip(whole, labels, strict=True)
    ):
        raise ValueError(f"{name} must be a flat sequence of strings or integers.")
    return tuple(int(v) if ok else str(v) for ok, v in zip(whole, labels, strict=True))


def _positions(covariates: Any) -> tuple[Any, ...] | None:
    if covariates is not None and np.asarray(covariates).dtype == bool:
        covariates = np.flatnonzero(covariates)
    return _labels("covariates", covariates) or None


def _variance(name: str, value: Any, dimensions: Sequence[int]) -> Any:
    """A positive float, or a read-only positive vector or positive definite matrix."""
    if value is None:
        return None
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
        if np.abs(array - array.T).max() > 1e-8 * np.abs(array).max():
            raise ValueError(f"{need}; it is not symmetric.")
        try:
            np.linalg.cholesky(array)
        except np.linalg.LinAlgError:
            raise ValueError(f"{need}; it has an eigenvalue that is not positive.") from None
    elif (array <= 0).any():
        raise ValueError(f"{need}; got {value!r}.")
    array.flags.writeable = False
    return array if array.ndim else float(array)
