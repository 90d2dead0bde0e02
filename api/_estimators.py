"""scikit-learn estimators: thin wrappers over ``fit_ep`` and the other methods."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from sbmtl._label_pairs import LabelPair, LabelPairs
from sbmtl.inference._auto.by_name import Request, fit_by_name
from sbmtl.inference._auto.methods import CHOICES, METHODS, options_of
from sbmtl.inference._data.rows import paired_targets
from sbmtl.inference._data.source import Source
from sbmtl.inference._data.statistics import Statistics, add_rows, statistics_of_rows
from sbmtl.inference._data.tables import Table, is_dask, is_frame
from sbmtl.inference._helpers.checks import check_choice, warn
from sbmtl.inference._posterior import fit_of
from sbmtl.inference._results.selection import second_moments
from sbmtl.models.likelihoods import Gaussian
from sbmtl.models.priors import Prior

if TYPE_CHECKING:
    import pandas as pd

_RESUMABLE_WIDTH = 300
"""Of [X Y]. Beyond it, keeping the cross-products would swell every fitted estimator."""


class _SparseMultiTask(BaseEstimator):
    def __init__(
        self,
        *,
        method: str = "ep",
        prior: Prior | None = None,
        rank: int | None = None,
        groups: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
        task_specific: bool | None = None,
        max_iter: int | None = None,
        tol: float | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
        backend: str = "auto",
    ):
        self.method = method
        self.prior = prior
        self.rank = rank
        self.groups = groups
        self.covariates = covariates
        self.task_specific = task_specific
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.verbose = verbose
        self.backend = backend

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = tags.input_tags.sparse = True
        return tags

    def _features(self, X: Table, reset: bool) -> Table:
        """Arrays get scikit-learn's checks. Frames keep their types and are matched by name."""
        if not (is_dask(X) or is_frame(X)):
            return validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)
        if reset:
            columns = X._meta if is_dask(X) and is_frame(X) else X
            validate_data(self, columns, skip_check_array=True)
        return X

    def _training_data(self, X: Table, y: Table, reset: bool = True) -> tuple[Table, Table]:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        is_kept = is_dask(y) or is_frame(y) or sparse.issparse(y) or hasattr(y, "name")
        return self._features(X, reset), y if is_kept or np.ma.isMaskedArray(y) else np.asarray(y)

    def _fit(self, X: Table, y: Table, sample_weight: Table, likelihood: Any, noise: str) -> Source:
        """Set the fitted attributes, and return the data as they were read."""
        check_choice("method", self.method, CHOICES)
        declaration = {"rank": self.rank, "groups": self.groups, "covariates": self.covariates}
        request = Request(
            self.method,
            self.prior,
            noise,
            self.task_specific,
            declaration | {"likelihood": likelihood},
        )
        common = {"max_iter": self.max_iter, "tol": self.tol, "backend": self.backend}
        used = options_of(self.method)
        if self.tol is not None and "tol" not in used:
            warn(f"tol has no effect with method={self.method!r}.")
        if self.backend not in ("auto", "jax") and "backend" not in used:
            warn(f"backend has no effect with method={self.method!r}, which always runs on JAX.")
        if "seed" in used:
            common["seed"] = check_random_state(self.random_state).randint(2**31 - 1)
        posterior, source = fit_by_name(
            request, X, y, common, sample_weight=sample_weight, progress=bool(self.verbose)
        )
        self.posterior_ = posterior
        self.coef_, self.coef_std_, self.lfsr_ = posterior.coef, posterior.coef_std, posterior.lfsr
        self.intercept_, self.task_covariance_ = posterior.intercept, posterior.task_covariance
        self.relevance_, self.support_ = posterior.relevance, posterior.support()
        self.converged_, self.n_iter_ = posterior.converged, posterior.n_iter
        by_column = np.bincount(
            source.encoding.column_of_feature, second_moments(fit_of(posterior))
        )
        self.feature_importances_ = np.sqrt(by_column)
        return source

    @property
    def pip_(self) -> np.ndarray:
        """The probability that each feature's group is not zero; see :attr:`Posterior.pip`."""
        check_is_fitted(self, "posterior_")
        return self.posterior_.pip

    def _predict(self, X: Table, return_std: bool = False, given: Table = None) -> Any:
        check_is_fitted(self, "posterior_")
        return self.posterior_.predict(self._features(X, reset=False), return_std, given=given)

    def predict_interval(
        self, X: Table, level: float = 0.95, *, given: Table = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Give central intervals for new targets, or for the probabilities of positive labels.

        Parameters
        ----------
        X, level, given
            As for :meth:`Posterior.predict_interval`.

        Returns
        -------
        lower, upper : numpy.ndarray
            Shaped like ``y``.
        """
        check_is_fitted(self, "posterior_")
        return self.posterior_.predict_interval(self._features(X, reset=False), level, given=given)

    def _scored(
        self, X: Table, y: Table, sample_weight: ArrayLike | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Encoded targets, predictions and frequencies."""
        predicted = self._predict(X).reshape(-1, len(self.posterior_.task_names))
        targets = paired_targets(
            fit_of(self.posterior_).preprocessing.encoding, X, y, len(predicted)
        )
        if np.isnan(targets).all():
            raise ValueError("y has no observed value to score.")
        frequencies = np.ones(len(targets)) if sample_weight is None else np.asarray(sample_weight)
        return targets, predicted, frequencies

    def summary(self, by: str = "feature", level: float = 0.05) -> "pd.DataFrame":
        """Tabulate the weights.

        Parameters
        ----------
        by, level
            As for :meth:`Posterior.summary`.

        Returns
        -------
        pandas.DataFrame
            A row per feature, or per weight.
        """
        check_is_fitted(self, "posterior_")
        return self.posterior_.summary(by, level)


def _resumable(source: Source) -> Statistics | None:
    """Statistics for ``partial_fit`` to go on from, where they are cheap to keep."""
    is_plain = set(source.encoding.kinds) == {Gaussian()} and not source.has_gaps.any()
    if len(source.summary.n_missing) > _RESUMABLE_WIDTH or not is_plain:
        return None
    if source.summary.scatter is None and source.rows is not None:
        return statistics_of_rows(source.encoding, source.rows)
    return Statistics(source.encoding, source.summary)


def _can_resume(estimator: _SparseMultiTask) -> bool:
    if np.any(np.asarray(estimator.get_params()["likelihood"], object) != "gaussian"):
        return False
    return estimator.method not in METHODS or METHODS[estimator.method].takes_statistics


class SparseMultiTaskRegressor(RegressorMixin, _SparseMultiTask):
    """Sparse Bayesian regression of many targets, with nothing to tune.

    Parameters
    ----------
    method
        ``"ep"`` (expectation propagation), ``"gibbs"``, ``"vi"`` (the joint guide), ``"nuts"``, or
        ``"auto"``, which takes Gibbs where features are strongly correlated and otherwise EP.
    prior
        A variant from :mod:`sbmtl.priors`. ``None`` takes the best for the method.
    rank, groups, covariates
        As for :class:`Model`. A categorical column of a data frame is one group by itself.
    task_specific
        Whether a group can also act on one task alone. ``None`` is yes under EP and Gibbs.
    noise
        ``"shared"``, ``"per_task"``, ``"correlated"``, or ``"auto"``, with which EP and Gibbs
        learn from the data whether it is correlated, and the others use ``"per_task"``.
    max_iter, tol
        The stopping rule of EP or VI; ``None`` takes the method's default. For a sampler,
        ``max_iter`` is the number of draws per chain, and ``tol`` is not used.
    random_state
        Seeds the samplers. EP and VI are deterministic.
    verbose
        Show a progress bar on long fits.
    backend
        Where EP runs, as for :func:`fit_ep`. The other methods always run on JAX.
    likelihood
        As for :class:`Model`: for counts, grades, wild values or limits of detection.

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

    def __init__(
        self,
        *,
        method: str = "ep",
        prior: Prior | None = None,
        rank: int | None = None,
        groups: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
        task_specific: bool | None = None,
        noise: str = "auto",
        max_iter: int | None = None,
        tol: float | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
        backend: str = "auto",
        likelihood: Any = "gaussian",
    ):
        super().__init__(
            method=method,
            prior=prior,
            rank=rank,
            groups=groups,
            covariates=covariates,
            task_specific=task_specific,
            max_iter=max_iter,
            tol=tol,
            random_state=random_state,
            verbose=verbose,
            backend=backend,
        )
        self.noise = noise
        self.likelihood = likelihood

    def _fit_regression(self, X: Table, y: Table, sample_weight: Table) -> Source:
        source = self._fit(X, y, sample_weight, self.likelihood, self.noise)
        if source.encoding.vector_target and len(self.coef_) == 1:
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
            How many times each row counts.

        Returns
        -------
        self
        """
        source = self._fit_regression(*self._training_data(X, y), sample_weight)
        self._statistics = _resumable(source)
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

        targets, predicted, frequencies = self._scored(X, y, sample_weight)
        scores = [
            r2_score(targets[seen, p], predicted[seen, p], sample_weight=frequencies[seen])
            for p, seen in enumerate(~np.isnan(targets).T)
            if seen.sum() > 1
        ]
        if not scores:
            raise ValueError("R² needs a task with at least two observed values.")
        return float(np.mean(scores))


class SparseMultiTaskClassifier(ClassifierMixin, _SparseMultiTask):
    """Sparse Bayesian probit classification of many labels or classes, with nothing to tune.

    Parameters
    ----------
    method, prior, rank, groups, covariates, task_specific
        As for :class:`SparseMultiTaskRegressor`, whose fitted attributes it has too.
    max_iter, tol, random_state, verbose, backend
        Likewise.

    Attributes
    ----------
    classes_
        The (negative, positive) labels of each column, or its classes; for a vector ``y``, its
        labels sorted, as scikit-learn needs them. ``posterior_.classes`` has the positive one last.
        A column with three or more classes has a row of ``coef_`` for each.

    Examples
    --------
    >>> import sbmtl
    >>> data = sbmtl.datasets.simulate(200, 30, 4, 3, r_squared=0.8, labels=True)
    >>> classifier = sbmtl.SparseMultiTaskClassifier().fit(data.X, data.Y)
    >>> classifier.predict_proba(data.X_test).shape
    (1000, 4)
    >>> classifier.score(data.X_test, data.Y_test) > 0.8
    True
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label, tags.classifier_tags.multi_class = True, True
        return tags

    def fit(self, X: Table, y: Table, sample_weight: Table = None) -> Self:
        """Fit afresh.

        Parameters
        ----------
        X
            N×D features: an array, a sparse matrix, a data frame or a Dask collection.
        y
            N×P labels, or a vector: any two values per column, the greater being positive, or up
            to 100 classes. NaN is missing.
        sample_weight
            How many times each row counts.

        Returns
        -------
        self
        """
        source = self._fit(*self._training_data(X, y), sample_weight, "categorical", "auto")
        pairs = LabelPairs(map(LabelPair, self.posterior_.levels.values()))
        self.classes_: Any = np.sort(pairs[0]) if source.encoding.vector_target else pairs
        return self

    def _probabilities(self, X: Table) -> list[np.ndarray]:
        check_is_fitted(self, "posterior_")
        return list(self.posterior_.predict_levels(self._features(X, reset=False)).values())

    def predict_proba(self, X: Table) -> Any:
        """Give the probabilities of the labels of new rows.

        Parameters
        ----------
        X
            Features, as in the fit. A frame is matched by name.

        Returns
        -------
        numpy.ndarray
            That of each positive label, N×P; or for a vector ``y``, those of ``classes_``. If any
            of several columns has three or more classes, it is a list with such an array for each.
        """
        by_column = self._probabilities(X)
        if fit_of(self.posterior_).preprocessing.encoding.vector_target:
            (levels,) = self.posterior_.levels.values()
            return by_column[0][:, np.argsort(levels, kind="stable")]
        if any(own.shape[1] > 2 for own in by_column):
            return by_column
        return np.column_stack([own[:, 1] for own in by_column])

    def predict(self, X: Table) -> np.ndarray:
        """Predict the labels of new rows.

        Parameters
        ----------
        X
            Features, as in the fit. A frame is matched by name.

        Returns
        -------
        numpy.ndarray
            The likeliest label of each column, shaped like ``y``.
        """
        pairs = zip(self._probabilities(X), self.posterior_.levels.values(), strict=True)
        columns = [np.array(levels)[own.argmax(1)] for own, levels in pairs]
        if fit_of(self.posterior_).preprocessing.encoding.vector_target:
            return columns[0]
        is_mixed = len({column.dtype.kind for column in columns}) > 1
        return np.array(columns, object if is_mixed else None).T

    def score(self, X: Table, y: Table, sample_weight: ArrayLike | None = None) -> float:
        """Score the predictions of some rows.

        Parameters
        ----------
        X, y, sample_weight
            As for :meth:`fit`. Missing labels are skipped.

        Returns
        -------
        float
            The share of labels that are predicted correctly, cell by cell.
        """
        targets, probabilities, frequencies = self._scored(X, y, sample_weight)
        is_correct = targets == (probabilities > 0.5)
        for tasks in fit_of(self.posterior_).preprocessing.encoding.exclusive_tasks:
            chosen = tasks.start + probabilities[:, tasks].argmax(1)
            is_right = targets[np.arange(len(targets)), chosen] == 1
            is_correct[:, tasks], targets[:, tasks[1:]] = False, np.nan  # a column counts once
            is_correct[:, tasks.start] = is_right
        return float((frequencies @ is_correct).sum() / (frequencies @ ~np.isnan(targets)).sum())
