"""This module has the estimator of continuous targets, counts and ordinal levels."""

import dataclasses
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.utils.metaestimators import available_if

from ..inference.data.hints import suggested_likelihood
from ..inference.data.source import Source
from ..inference.data.statistics import (
    Statistics,
    add_rows,
    statistics_of_rows,
    statistics_of_summary,
)
from ..inference.data.tables import (
    Table,
    as_floats,
    as_table,
    column_at,
    distinct_values,
    target_table,
)
from ..inference.methods import METHODS
from ..models.likelihoods import Gaussian
from .base import SparseMultiTask

# ``fit`` keeps the cross-products of [X Y] for ``partial_fit`` only up to this many columns. Beyond
# that, they would swell every fitted estimator.
_MAX_COLUMNS_FOR_STATISTICS = 300


def _statistics_to_keep(source: Source | None) -> Statistics | None:
    """Give sufficient statistics for ``partial_fit``, if they exist and are cheap to keep."""
    if source is None:
        return None
    encoding = source.encoding
    n_columns = len(source.summary.n_missing)
    if n_columns > _MAX_COLUMNS_FOR_STATISTICS:
        return None
    is_gaussian = set(encoding.target_likelihoods) == {Gaussian()}
    if not is_gaussian or source.has_missing.any() or encoding.terms:
        return None
    if source.summary.scatter is None and source.rows is not None:
        return statistics_of_rows(encoding, source.rows, source.weight_factor)
    return statistics_of_summary(encoding, source.summary, source.weight_factor)


def _suggested_likelihoods(y: Table) -> list[str]:
    """Choose each target's likelihood from its values."""
    Y, _ = target_table(as_table(y, "y"))
    likelihoods = []
    for target in range(Y.shape[1]):
        column = column_at(Y, target)
        if len(distinct_values(column)) <= 2:
            likelihoods.append("probit")
        elif column.dtype.kind != "O":
            likelihoods.append(suggested_likelihood(as_floats(column, "y")))
        else:
            is_ordered = getattr(column.dtype, "ordered", False)
            likelihoods.append("ordinal" if is_ordered else "categorical")
    return likelihoods


def _supports_partial_fit(estimator: "SparseMultiTaskRegressor") -> bool:
    """Say whether the estimator's model and method can be fitted from statistics alone."""
    declared = (estimator.interactions, estimator.dependence, estimator.random_effects)
    has_terms = estimator.smooth is not False or any(option is not None for option in declared)
    if estimator.impute or has_terms:
        return False
    likelihoods = np.ravel(np.asarray(estimator.likelihood, dtype=object))
    if any(likelihood not in ("gaussian", Gaussian()) for likelihood in likelihoods):
        return False
    if estimator.method not in METHODS:
        return True  # this is "auto", or a mistake that the fit will name
    return METHODS[estimator.method].takes_statistics


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class SparseMultiTaskRegressor(RegressorMixin, SparseMultiTask):
    """Sparse Bayesian regression of many targets, with nothing to tune.

    Parameters
    ----------
    method
        ``"ep"`` (expectation propagation), ``"gibbs"``, ``"vi"``, ``"nuts"``, or ``"auto"``: EP, or
        VI with screening where that is quicker. All but NUTS fit a background.
    prior
        A variant from :mod:`sbmtl.priors`. ``None`` takes the best for the method.
    rank, groups, covariates
        As for :class:`Model`. A categorical column of a data frame is one group by itself.
    task_specific
        Whether a group can also act on only some tasks. ``None`` is yes, except under NUTS.
    noise
        As for :class:`Model`.
    max_iter, tol
        The stopping rule of EP or VI; ``None`` takes the method's default. For a sampler,
        ``max_iter`` is the number of draws per chain, and ``tol`` is not used.
    random_state
        The seed of the samplers. EP and VI are deterministic.
    verbose
        Whether to show a progress bar on long fits.
    backend
        Where EP runs, as for :func:`fit_ep`. NUTS always runs on JAX, and the others on NumPy.
    impute
        Whether to predict a missing feature from the others, here and in new rows.
    smooth, interactions, dependence, random_effects, exposure
        As for :class:`Model`. They add curves and learnt interactions, named products, dependence
        in time or space, effects of subjects or sites, and the exposure of counts.
    likelihood
        As for :class:`Model`. Set it for counts, ordinal levels, outliers or limits of detection.

    Attributes
    ----------
    coef_, coef_std_, lfsr_
        The mean, standard deviation and local false sign rate of each weight, (tasks, features),
        with categories expanded. A regressor fitted to a vector drops the first axis.
    intercept_, task_covariance_, relevance_, converged_, n_iter_
        As on :class:`Posterior`.
    support_
        The mask of the selected features; see :meth:`Posterior.support`.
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

    likelihood: Any = "gaussian"
    exposure: str | int | None = None

    def _fit_regression(self, X: Table, y: Table, sample_weight: Table) -> Source | None:
        """Fit, and drop the axis of the tasks if the target is a vector, as scikit-learn does."""
        is_auto = isinstance(self.likelihood, str) and self.likelihood == "auto"
        source = self._fit(
            X,
            y,
            sample_weight,
            likelihood=_suggested_likelihoods(y) if is_auto else self.likelihood,
            exposure=self.exposure,
        )
        if self.posterior_._is_vector:
            self.coef_ = self.coef_[0]
            self.coef_std_ = self.coef_std_[0]
            self.lfsr_ = self.lfsr_[0]
            self.intercept_ = self.intercept_[0]
        return source

    def fit(self, X: Table, y: Table, sample_weight: Table = None) -> Self:
        """Fit the model, and forget any earlier fit.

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
        X, y = self._check_training_data(X, y, reset=True)
        source = self._fit_regression(X, y, sample_weight)
        self._statistics = _statistics_to_keep(source)
        return self

    @available_if(_supports_partial_fit)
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
            X, y = self._check_training_data(X, y, reset=True)
            statistics = Statistics.from_data(X, y, sample_weight=sample_weight)
        elif self._statistics is None:
            raise ValueError(
                "partial_fit can follow fit only on small data with complete targets. Pass every "
                "batch to partial_fit, starting from a fresh estimator."
            )
        else:
            X, y = self._check_training_data(X, y, reset=False)
            statistics = add_rows(self._statistics, X, y, sample_weight)
        self._fit_regression(statistics, y=None, sample_weight=None)
        self._statistics = statistics
        return self

    def predict(self, X: Table, return_std: bool = False, *, given: Table = None) -> Any:
        """Predict the targets of new rows.

        Parameters
        ----------
        X
            The features, as in the fit. A frame is matched by name.
        return_std
            Whether to return the standard deviations too.
        given
            Targets that are measured already, shaped like ``y``, with NaN where unknown.

        Returns
        -------
        mean : numpy.ndarray
            The predictions, shaped like ``y``.
        std : numpy.ndarray
            With ``return_std``, the standard deviation of a new observation, noise included.
        """
        X = self._check_new_features(X)
        return self.posterior_.predict(X, return_std, given=given)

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

        targets, predictions, sample_weights = self._rows_to_score(X, y, sample_weight)
        scores = []
        for observed, predicted in zip(targets.T, predictions.T, strict=True):
            rows = np.flatnonzero(~np.isnan(observed))
            if len(rows) > 1:
                scores.append(
                    r2_score(observed[rows], predicted[rows], sample_weight=sample_weights[rows])
                )
        if not scores:
            raise ValueError("R² needs a task with at least two observed values.")
        return float(np.mean(scores))
