"""The result of every method."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.special import log_ndtr, logsumexp, ndtr, ndtri

from ..models._model import Model
from ._data.preprocessing import Preprocessing
from ._data.problem import Problem
from ._data.rows import encode_chunk, row_slices
from ._results.scales import SampledScales, Scales, VariationalScales
from ._results.weights import GaussianWeights, MeanWeights, Weights

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

_SMALLEST_PROBABILITY = 1e-15


class Estimates(NamedTuple):
    """Summaries for the fitted tasks, on the standardised scale."""

    std: np.ndarray  # of each weight, (P, D)
    lfsr: np.ndarray
    task_covariance: np.ndarray
    noise: np.ndarray  # Ψ, P×P
    fit_variance: np.ndarray  # Var(Wx + μ) averaged over the training rows, (P,)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """What :func:`fit_vi`, :func:`fit_ep` and :func:`fit_nuts` return.

    Arrays are NumPy arrays in the user's units, with P tasks, D features and Q groups.
    """

    method: str
    """``"vi"``, ``"ep"`` or ``"nuts"``."""
    model: Model
    """The model that was really fitted, with the learnt hyperparameters filled in."""
    converged: bool
    """Whether the method met its stopping rule; for NUTS, R-hat and divergences."""
    n_iter: int
    """Sweeps, iterations, or draws per chain."""
    notices: tuple[str, ...]
    """What the fit had to say about the data and about itself, warnings included."""
    _record: Preprocessing
    _weights: Weights
    _scales: Scales | None
    _estimates: Estimates
    _elbo: np.ndarray | None = None
    _reading: dict[str, Any] = dataclasses.field(default_factory=dict)  # options for later files

    def __repr__(self) -> str:
        n_tasks, n_features = self.coef.shape
        return (
            f"Posterior(method={self.method!r}, tasks={n_tasks}, features={n_features}, "
            f"converged={self.converged}, n_iter={self.n_iter})"
        )

    @property
    def feature_names(self) -> list[str]:
        """The D features, with a category's levels written ``column=level``."""
        return list(self._record.encoding.features)

    @property
    def task_names(self) -> list[str]:
        """The P tasks."""
        return list(self._record.encoding.tasks)

    @property
    def group_names(self) -> list[Any]:
        """The Q groups. Covariates belong to none."""
        return list(self._record.group_names)

    @property
    def classes(self) -> dict[str, tuple[Any, Any]]:
        """The (negative, positive) labels of each probit task."""
        encoding = self._record.encoding
        return {encoding.tasks[p]: encoding.classes(p) for p in np.flatnonzero(encoding.is_probit)}

    @functools.cached_property
    def coef(self) -> np.ndarray:
        """The posterior mean of W, P×D."""
        return self._record.user_weights(self._weights.mean)[0]

    @functools.cached_property
    def intercept(self) -> np.ndarray:
        """The posterior mean of the prediction at x = 0, (P,)."""
        return self._record.user_weights(self._weights.mean)[1]

    @functools.cached_property
    def coef_std(self) -> np.ndarray:
        """The posterior standard deviation of W, P×D."""
        return self._record.user_scale(self._estimates.std)

    @functools.cached_property
    def lfsr(self) -> np.ndarray:
        """The local false sign rate, P×D: the chance that a weight lacks its likelier sign."""
        lfsr = self._record.all_tasks(self._estimates.lfsr, axis=0, fill=1.0)
        return np.where(self.coef_std > 0, lfsr, 1.0)

    def _user_matrix(self, matrix: np.ndarray) -> np.ndarray:
        scale = self._record.y_scale
        return self._record.task_matrix(matrix) * np.outer(scale, scale)

    @property
    def task_covariance(self) -> np.ndarray:
        """Σ, P×P. Its overall size trades off against γ, so read :attr:`task_correlation`."""
        return self._user_matrix(self._estimates.task_covariance)

    @property
    def task_correlation(self) -> np.ndarray:
        """How the weights of two tasks correlate across features, P×P."""
        covariance = self._record.task_matrix(self._estimates.task_covariance)
        deviation = np.sqrt(np.diag(covariance))
        return covariance / np.outer(deviation, deviation)

    @property
    def noise_covariance(self) -> np.ndarray:
        """Ψ, P×P; diagonal unless the noise is correlated."""
        return self._user_matrix(self._estimates.noise)

    @property
    def noise_variance(self) -> np.ndarray:
        """σ² of each task, (P,); 1 for labels."""
        return np.diag(self.noise_covariance).copy()

    def _second_moments(self) -> np.ndarray:
        """⟨W²⟩ on the standardised scale, averaged over tasks, (D,)."""
        mean = self._weights.mean @ self._record.weight_functionals().T
        total = (mean**2 + self._estimates.std**2).sum(0) * (self._record.x_factor > 0)
        return total / max(len(mean), 1)

    @property
    def relevance(self) -> np.ndarray:
        """The mean of ⟨W²⟩ in each group, on the standardised scale, (Q,)."""
        slots = self._record.group_of_feature + 1
        return np.bincount(slots, self._second_moments())[1:] / np.bincount(slots)[1:]

    def support(self, level: float = 0.05) -> np.ndarray:
        """Return a mask of the D features whose group has an lfsr below ``level``.

        The rates are first multiplied by the number of tasks, and for VI and NUTS, whose rates do
        not count the chance that a whole group is zero, by the group's size. The rule does not
        control the false discovery rate.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1; got {level!r}.")
        group = self._record.group_of_feature
        group = np.where(group < 0, group.max() + 1 + np.arange(len(group)), group)
        rates = self.lfsr.min(0) * len(self.coef)
        if self.method != "ep":
            rates = rates * np.bincount(group)[group]
        return np.isin(group, group[rates < level])

    def summary(self, by: str = "feature", level: float = 0.05) -> "pd.DataFrame":
        """Return a table of the weights.

        ``by="feature"`` has a row per feature, most relevant first, with its clearest task.
        ``by="weight"`` has a row per feature and task. ``lower`` and ``upper`` are the mean ± a
        normal quantile of deviations, covering 1 − ``level``.
        """
        from ._results.tables import summary_table

        return summary_table(self, by, level)

    def _predictive(self, encoded: Any) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """The mixture for the latent y in user units, noise included, some rows at a time."""
        record = self._record
        noise = np.diag(self._estimates.noise)[None]
        if isinstance(self._scales, SampledScales):
            squares = self._scales.noise_roots**2
            noise = (squares.sum(-1) if squares.ndim == 4 else squares).reshape(-1, noise.size)
        width = encoded.shape[1] + self._weights.n_components * len(record.y_mean)
        for rows in row_slices(encoded.shape[0], width):
            mean, variance = self._weights.components(record.internal_features(encoded[rows]))
            variance = record.all_tasks(variance + noise[:, None], fill=1.0) * record.y_scale**2
            yield rows, record.y_mean + record.y_scale * record.all_tasks(mean), variance

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return predictive means, or the probability of the positive label for probit tasks.

        The result is N×P, or (N,) if Y was a vector. With ``return_std`` it comes with the
        standard deviation of a new observation, noise included. Frames are matched by name.
        """
        encoding = self._record.encoding
        encoded, is_probit = encoding.encode_features(X), encoding.is_probit
        mean, std = np.empty((2, encoded.shape[0], len(is_probit)))
        for rows, means, variances in self._predictive(encoded):
            mean[rows], std[rows] = means.mean(0), np.sqrt(means.var(0) + variances.mean(0))
            chance = ndtr(means[..., is_probit] / np.sqrt(variances[..., is_probit])).mean(0)
            chance = chance.clip(_SMALLEST_PROBABILITY, 1 - _SMALLEST_PROBABILITY)
            mean[rows, is_probit], std[rows, is_probit] = chance, np.sqrt(chance * (1 - chance))
        if encoding.vector_target:
            mean, std = mean[:, 0], std[:, 0]
        return (mean, std) if return_std else mean

    def log_predictive(self, X: Any, Y: Any) -> float:
        """Return the mean log predictive density of an observed cell of Y; higher is better.

        Each cell is scored by its own marginal, so the score compares any priors, noise models
        and methods on the same held-out rows.
        """
        encoding = self._record.encoding
        features, targets, _ = encode_chunk(encoding, X, Y, None)
        if np.isnan(targets).all():
            raise ValueError("Y has no observed value to score.")
        total = 0.0
        for rows, means, variances in self._predictive(features):
            cells = cell_log_density(targets[rows], means, variances, encoding.is_probit)
            total += (logsumexp(cells, axis=0) - np.log(len(cells))).sum()
        return float(total / np.count_nonzero(~np.isnan(targets)))

    def standardize(self, X: Any, Y: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return X and Y as the fit saw them, ready for :attr:`model` and :attr:`guide`."""
        record = self._record
        features, targets, _ = encode_chunk(record.encoding, X, Y, None)
        return record.model_features(features), (targets - record.y_mean) / record.y_scale

    @property
    def elbo(self) -> np.ndarray:
        """VI only: the lower bound after each sweep, for the standardised data."""
        if self._elbo is None:
            raise AttributeError(f"Only fit_vi has a bound; this fit used {self.method!r}.")
        return self._elbo

    @property
    def guide(self) -> Callable[..., None]:
        """VI only: q as a NumPyro guide for :attr:`model`, on data from :meth:`standardize`."""
        from ._results.guide import make_guide

        scales, weights = self._scales, self._weights
        if not (isinstance(scales, VariationalScales) and isinstance(weights, GaussianWeights)):
            raise AttributeError("Only fit_vi has a guide, and a means-only file drops it.")
        if len(self._record.fitted) < len(self.coef):
            raise AttributeError("There is no guide, as some tasks got an offset only.")
        return make_guide(weights, scales, self.model._layout(self.coef.shape[1]))

    def to_arviz(
        self, X: Any = None, Y: Any = None, *, draws: int | None = None, seed: int = 0
    ) -> "xr.DataTree":
        """Return draws for ArviZ, labelled with the user's names.

        ``W``, ``mu`` and ``noise_variance`` are in the user's units; ``gamma``, ``scale`` and the
        raw variables are on the standardised scale.

        Parameters
        ----------
        X, Y
            With ``X``, add ``posterior_predictive``. With ``Y`` too, add ``observed_data`` and
            ``log_likelihood``, by row.
        draws
            How many in all. By default NUTS gives all of its own, and VI and EP make 1,000
            independent ones in four chains, or fewer to stay under 200 MB.
        """
        from ._results.arviz import to_datatree

        return to_datatree(self, X, Y, draws, seed)

    def save(self, path: str | os.PathLike[str], *, means_only: bool = False) -> None:
        """Write one netCDF file, which :func:`sbmtl.load` and ArviZ open.

        When there were more features than rows, the covariance factor in the file is derived
        from individual rows. ``means_only`` leaves it out, for sharing: predicted means stay the
        same, and deviations and probabilities use each task's average uncertainty.
        """
        from ._store.file import save

        save(self._means_only() if means_only else self, path)

    def _means_only(self) -> "Posterior":
        notice = "Means only: deviations and probabilities use each task's average uncertainty."
        return dataclasses.replace(
            self,
            notices=tuple(dict.fromkeys([*self.notices, notice])),
            _weights=MeanWeights(self._weights.mean, self._estimates.fit_variance),
            _scales=None,
        )

    def _interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        reach = ndtri(1 - level / 2) * self.coef_std
        return self.coef - reach, self.coef + reach


def cell_log_density(
    targets: np.ndarray, mean: np.ndarray, variance: np.ndarray, is_probit: np.ndarray
) -> np.ndarray:
    """ln p(cell) when the latent y is normal; zero for a missing cell."""
    gaussian = -(np.log(2 * np.pi * variance) + (targets - mean) ** 2 / variance) / 2
    label = log_ndtr((2 * targets - 1) * mean / np.sqrt(variance))
    return np.where(np.isnan(targets), 0.0, np.where(is_probit, label, gaussian))


def gaussian_estimates(
    problem: Problem, weights: GaussianWeights, task_covariance: Any, noise: Any
) -> Estimates:
    """The summaries of a Gaussian posterior of W."""
    functionals, covariance = problem.preprocessing.weight_functionals(), weights.covariance
    pieces = row_slices(functionals.shape[0], len(covariance.spectrum))
    std = np.sqrt(np.vstack([weights.variance(functionals[rows]) for rows in pieces])).T
    lfsr = ndtr(-np.abs(weights.mean @ functionals.T) / np.where(std > 0, std, 1))
    fit_variance = covariance.task_basis**2 @ covariance.degrees_of_freedom()
    fit_variance += weights.offset_variance @ problem.data.offset_norms
    return Estimates(
        std,
        lfsr,
        np.array(task_covariance),
        np.array(noise),
        fit_variance / problem.data.total_weight,
    )


def offsets_only(method: str, problem: Problem) -> Posterior:
    """The result when no task has anything to learn from."""
    n_features, empty = len(problem.preprocessing.x_mean), np.zeros((0, 0))
    weights = MeanWeights(np.zeros((0, n_features + 1)), np.zeros(0))
    none = np.zeros((0, n_features))
    estimates = Estimates(none, none, empty, empty, np.zeros(0))
    record, elbo = problem.preprocessing, np.zeros(0) if method == "vi" else None
    return Posterior(
        method, problem.declared, True, 0, problem.notices, record, weights, None, estimates, elbo
    )


def filled_noise(problem: Problem, noise: np.ndarray, kind: str) -> Any:
    """Ψ of the fitted tasks as the ``noise_variance`` of a model of all tasks."""
    record, is_probit = problem.preprocessing, problem.data.is_probit
    if problem.declared.noise_variance is not None or is_probit.all():
        return problem.declared.noise_variance
    if kind == "shared":
        return float(np.diag(noise)[~is_probit][0])
    return record.task_matrix(noise) if kind == "correlated" else np.diag(record.task_matrix(noise))
