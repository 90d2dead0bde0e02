"""The estimator of continuous targets, counts and ordinal levels."""

import dataclasses
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.utils.metaestimators import available_if

from ..inference.data.source import Source
from ..inference.data.statistics import (
    Statistics,
    add_rows,
    statistics_of_rows,
    statistics_of_summary,
)
from ..inference.data.tables import Table
from ..inference.methods import METHODS
from ..models.likelihoods import Gaussian
from .base import SparseMultiTask

_RESUMABLE_WIDTH = 300
"""Of [X Y]. Beyond it, keeping the cross-products would swell every fitted estimator."""


def _resumable(source: Source) -> Statistics | None:
    """Statistics for ``partial_fit`` to go on from, where they are cheap to keep."""
    is_plain = set(source.encoding.kinds) == {Gaussian()} and not source.has_missing.any()
    if len(source.summary.n_missing) > _RESUMABLE_WIDTH or not is_plain or source.encoding.terms:
        return None
    if source.summary.scatter is None and source.rows is not None:
        return statistics_of_rows(source.encoding, source.rows, source.weight_factor)
    return statistics_of_summary(source.encoding, source.summary, source.weight_factor)


def _can_resume(estimator: SparseMultiTask) -> bool:
    declared = np.ravel(np.asarray(estimator.get_params()["likelihood"], object))
    needs_rows = (
        estimator.impute or estimator.smooth is not False or estimator.random_effects is not None
    )
    if needs_rows or any(likelihood not in ("gaussian", Gaussian()) for likelihood in declared):
        return False
    return estimator.method not in METHODS or METHODS[estimator.method].takes_statistics


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class SparseMultiTaskRegressor(RegressorMixin, SparseMultiTask):
    """Sparse Bayesian regression of many targets, with nothing to tune.

    Parameters
    ----------
    method
        ``"ep"`` (expectation propagation), ``"gibbs"`` or ``"vi"`` (both with a background),
        ``"nuts"``, or ``"auto"``: EP, or VI with screening if the features are too many for it.
    prior
        A variant from :mod:`sbmtl.priors`. ``None`` takes the best for the method.
    rank, groups, covariates
        As for :class:`Model`. A categorical column of a data frame is one group by itself.
    task_specific
        Whether a group can also act on one task alone. ``None`` is yes under EP and Gibbs.
    noise
        As for :class:`Model`.
    max_iter, tol
        The stopping rule of EP or VI; ``None`` takes the method's default. For a sampler,
        ``max_iter`` is the number of draws per chain, and ``tol`` is not used.
    random_state
        Seeds the samplers. EP and VI are deterministic.
    verbose
        Show a progress bar on long fits.
    backend
        Where EP runs, as for :func:`fit_ep`. NUTS always runs on JAX, and the others on NumPy.
    impute
        Whether to predict a missing feature from the others, here and in new rows.
    smooth, random_effects, exposure
        As for :class:`Model`: curves and interactions; subjects or sites; and counts' exposure.
    likelihood
        As for :class:`Model`: for counts, ordinal levels, outliers or limits of detection.

    Attributes
    ----------
    coef_, coef_std_, lfsr_
        Mean, standard deviation and local false sign rate of each weight, (tasks, features), with
        categories expanded. A regressor fitted to a vector drops the first axis.
    intercept_, task_covariance_, relevance_, converged_, n_iter_
        As on :class:`Posterior`.
    support_
        Mask of the selected features; see :meth:`Posterior.support`.
    feature_importances_
        The root mean square standardised weight of each input column.
    posterior_
        The :class:`Posterior`, for summaries, plots and saving.

    Notes
    -----
    The automatic choices, of prior, noise and backend, may improve between releases.

    Examples
    --------
    >>> import sbmtl
    >>> data = sbmtl.datasets.simulate(100, 200, 4, 3, r_squared=0.8)
    >>> regressor = sbmtl.SparseMultiTaskRegressor().fit(data.X, data.Y)
    >>> int(regressor.support_.sum())
    3
    >>> mean, std = regressor.predict(data.X_test, return_std=True)
    """

    noise: str = "auto"
    likelihood: Any = "gaussian"
    exposure: str | int | None = None

    def _fit_regression(self, X: Table, y: Table, sample_weight: Table) -> Source | None:
        source = self._fit(X, y, sample_weight, self.likelihood, self.noise)
        if self.posterior_._is_vector:
            self.coef_, self.coef_std_, self.lfsr_ = self.coef_[0], self.coef_std_[0], self.lfsr_[0]
            self.intercept_ = self.intercept_[0]
        return source

    def fit(self, X: Table, y: Table, sample_weight: Table = None) -> Self:
        """Fit afresh.

        Parameters
        ----------
        X
            N×D features: an array, a sparse matrix, a data frame or a Dask collection.
        y
            N×P targets, or a vector. NaN is missing.
        sample_weight
            How much each row counts. The weights are frequencies where chance could make rows
            equal, as in a table of counts. Otherwise they are scaled to a mean of 1.

        Returns
        -------
        self
        """
        source = self._fit_regression(*self._training_data(X, y), sample_weight)
        self._statistics = source and _resumable(source)
        return self

    @available_if(_can_resume)
    def partial_fit(self, X: Table, y: Table, sample_weight: Table = None) -> Self:
        """Add rows, and refit to all rows so far through their statistics.

        Parameters
        ----------
        X, y, sample_weight
            As for :meth:`fit`, but with no missing target.

        Returns
        -------
        self
        """
        if not hasattr(self, "posterior_"):
            statistics = Statistics.from_data(
                *self._training_data(X, y), sample_weight=sample_weight
            )
        elif self._statistics is None:
            raise ValueError(
                "partial_fit can follow fit only on small data with complete targets. Pass every "
                "batch to partial_fit, starting from a fresh estimator."
            )
        else:
            X, y = self._training_data(X, y, reset=False)
            statistics = add_rows(self._statistics, X, y, sample_weight)
        self._fit_regression(statistics, None, None)
        self._statistics = statistics
        return self

    def predict(self, X: Table, return_std: bool = False, *, given: Table = None) -> Any:
        """Predict the targets of new rows.

        Parameters
        ----------
        X
            Features, as in the fit. A frame is matched by name.
        return_std
            Whether to return the standard deviations too.
        given
            Targets that are measured already, shaped like ``y``, with NaN for the rest.

        Returns
        -------
        mean : numpy.ndarray
            Shaped like ``y``.
        std : numpy.ndarray
            On request: of a new observation, noise included.
        """
        return self._predict(X, return_std, given)

    def score(self, X: Table, y: Table, sample_weight: ArrayLike | None = None) -> float:
        """Score the predictions of some rows.

        Parameters
        ----------
        X, y, sample_weight
            As for :meth:`fit`. Missing targets are skipped.

        Returns
        -------
        float
            R², averaged over tasks.
        """
        from sklearn.metrics import r2_score

        targets, predicted, sample_weights = self._scored(X, y, sample_weight)
        scores = [
            r2_score(targets[seen, p], predicted[seen, p], sample_weight=sample_weights[seen])
            for p, seen in enumerate(~np.isnan(targets).T)
            if seen.sum() > 1
        ]
        if not scores:
            raise ValueError("R² needs a task with at least two observed values.")
        return float(np.mean(scores))
