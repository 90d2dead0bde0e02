"""scikit-learn estimators: thin wrappers over ``fit_ep``, ``fit_vi`` and ``fit_nuts``."""

from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from sbmtl._methods import fit_by_name
from sbmtl.inference._data.encoding import is_dask, is_frame
from sbmtl.inference._data.statistics import Statistics
from sbmtl.inference._posterior import Posterior

_RESUMABLE_WIDTH, _RESUMABLE_WORK = 300, 1e10
_SHARED_DOCUMENTATION = """
    Parameters
    ----------
    method
        ``"ep"`` (expectation propagation), ``"vi"`` (the joint guide) or ``"nuts"``.
    prior
        A variant from :mod:`sbmtl.priors`. ``None`` takes the best for the method.
    rank, groups, covariates
        As for :class:`Model`. A categorical column of a data frame is one group by itself.
    max_iter, tol
        The method's stopping rule; ``None`` takes its default. For NUTS, ``max_iter`` is the
        number of draws per chain.
    random_state
        Seeds NUTS. EP and VI are deterministic.
    verbose
        Show a progress bar on long fits.{}

    Attributes
    ----------
    coef_, coef_std_, lfsr_
        Mean, deviation and local false sign rate of each weight, (tasks, features), with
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
    The automatic choices, of prior and of noise, may improve between releases.
"""


class _SparseMultiTask(BaseEstimator):
    def __init__(
        self,
        *,
        method: str = "ep",
        prior: Any = None,
        rank: int | None = None,
        groups: Any = None,
        covariates: Any = None,
        max_iter: int | None = None,
        tol: float | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ):
        self.method = method
        self.prior = prior
        self.rank = rank
        self.groups = groups
        self.covariates = covariates
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = tags.input_tags.sparse = True
        return tags

    def _features(self, X: Any, reset: bool) -> Any:
        """Arrays get scikit-learn's checks. Frames keep their types and are matched by name."""
        if is_dask(X) or is_frame(X):
            if reset:
                validate_data(
                    self, X._meta if is_dask(X) and is_frame(X) else X, skip_check_array=True
                )
            return X
        return validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)

    def _training_data(self, X: Any, y: Any, reset: bool = True) -> tuple[Any, Any]:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        is_kept = is_dask(y) or is_frame(y) or sparse.issparse(y) or hasattr(y, "name")
        return self._features(X, reset), y if is_kept or np.ma.isMaskedArray(y) else np.asarray(y)

    def _fit(self, X: Any, y: Any, sample_weight: Any, **declaration: Any) -> Posterior:
        options: dict[str, Any] = {"max_iter": self.max_iter, "tol": self.tol}
        if self.method == "nuts":
            seed = check_random_state(self.random_state).randint(2**31 - 1)
            options = {"draws": self.max_iter, "seed": seed}
        options = {name: value for name, value in options.items() if value is not None}
        options |= {"sample_weight": sample_weight, "progress": bool(self.verbose)}
        declaration |= {"rank": self.rank, "groups": self.groups, "covariates": self.covariates}
        posterior = fit_by_name(self.method, self.prior, declaration, X, y, **options)
        self.posterior_ = posterior
        self.coef_, self.coef_std_, self.lfsr_ = posterior.coef, posterior.coef_std, posterior.lfsr
        self.intercept_, self.task_covariance_ = posterior.intercept, posterior.task_covariance
        self.relevance_, self.support_ = posterior.relevance, posterior.support()
        self.converged_, self.n_iter_ = posterior.converged, posterior.n_iter
        source = posterior._record.encoding.source
        self.feature_importances_ = np.sqrt(np.bincount(source, posterior._second_moments()))
        return posterior

    def _predict(self, X: Any, return_std: bool = False) -> Any:
        check_is_fitted(self, "posterior_")
        return self.posterior_.predict(self._features(X, reset=False), return_std)

    def _scored(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, np.ndarray, np.ndarray]:
        """Encoded targets, predictions and row weights."""
        predicted = self._predict(X).reshape(-1, len(self.posterior_.task_names))
        targets = self.posterior_._record.encoding.encode_targets(y)
        if len(targets) != len(predicted):
            raise ValueError(f"X has {len(predicted)} rows, but y has {len(targets)}.")
        if np.isnan(targets).all():
            raise ValueError("y has no observed value to score.")
        weights = np.ones(len(targets)) if sample_weight is None else np.asarray(sample_weight)
        return targets, predicted, weights

    def summary(self, by: str = "feature", level: float = 0.05) -> Any:
        """Return the table of :meth:`Posterior.summary`."""
        check_is_fitted(self, "posterior_")
        return self.posterior_.summary(by, level)


def _resumable(posterior: Posterior, X: Any, y: Any, sample_weight: Any) -> Statistics | None:
    """Statistics for ``partial_fit`` to go on from, where they are cheap to make and keep."""
    width = sum(posterior.coef.shape)
    if is_dask(X) or X.shape[0] * width**2 > _RESUMABLE_WORK or width > _RESUMABLE_WIDTH:
        return None
    is_complete = not np.isnan(posterior._record.encoding.encode_targets(y)).any()
    return Statistics.from_data(X, y, sample_weight=sample_weight) if is_complete else None


class SparseMultiTaskRegressor(RegressorMixin, _SparseMultiTask):
    __doc__ = "Sparse Bayesian regression of many targets, with nothing to tune.\n" + (
        _SHARED_DOCUMENTATION.format("""
    noise
        ``"shared"``, ``"per_task"``, ``"correlated"``, or ``"auto"``, with which EP chooses
        between the last two from the data and the other methods use ``"per_task"``.""")
    )

    def __init__(
        self,
        *,
        method: str = "ep",
        prior: Any = None,
        rank: int | None = None,
        groups: Any = None,
        covariates: Any = None,
        noise: str = "auto",
        max_iter: int | None = None,
        tol: float | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ):
        super().__init__(
            method=method,
            prior=prior,
            rank=rank,
            groups=groups,
            covariates=covariates,
            max_iter=max_iter,
            tol=tol,
            random_state=random_state,
            verbose=verbose,
        )
        self.noise = noise

    def _fit_regression(self, X: Any, y: Any, sample_weight: Any) -> Self:
        posterior = self._fit(X, y, sample_weight, noise=self.noise)
        if posterior._record.encoding.vector_target:
            self.coef_, self.coef_std_, self.lfsr_ = self.coef_[0], self.coef_std_[0], self.lfsr_[0]
            self.intercept_ = self.intercept_[0]
        return self

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit afresh. NaN in ``y`` is missing, and ``sample_weight`` counts frequencies."""
        X, y = self._training_data(X, y)
        self._fit_regression(X, y, sample_weight)
        self._statistics = _resumable(self.posterior_, X, y, sample_weight)
        return self

    @available_if(lambda self: self.method != "nuts")
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add rows with complete targets, and refit to all rows so far through their statistics."""
        is_first = not hasattr(self, "posterior_")
        if not is_first and self._statistics is None:
            raise ValueError(
                "partial_fit can follow fit only on small data with complete targets. Pass every "
                "batch to partial_fit, starting from a fresh estimator."
            )
        X, y = self._training_data(X, y, reset=is_first)
        if is_first:
            statistics = Statistics.from_data(X, y, sample_weight=sample_weight)
        else:
            statistics = self._statistics._with_rows(X, y, sample_weight)  # type: ignore[union-attr]
        self._fit_regression(statistics, None, None)
        self._statistics = statistics
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the means, shaped like ``y``, and on request the predictive deviations."""
        return self._predict(X, return_std)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², averaged over tasks, skipping missing targets."""
        from sklearn.metrics import r2_score

        targets, predicted, weights = self._scored(X, y, sample_weight)
        scores = [
            r2_score(targets[seen, p], predicted[seen, p], sample_weight=weights[seen])
            for p, seen in enumerate(~np.isnan(targets).T)
            if seen.sum() > 1
        ]
        if not scores:
            raise ValueError("R² needs a task with at least two observed values.")
        return float(np.mean(scores))


class SparseMultiTaskClassifier(ClassifierMixin, _SparseMultiTask):
    __doc__ = (
        "Sparse Bayesian probit classification of many binary labels, with nothing to tune.\n"
        + (_SHARED_DOCUMENTATION.format(""))
    )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label, tags.classifier_tags.multi_class = True, False
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to any two values per column, the greater being positive. NaN is missing."""
        posterior = self._fit(*self._training_data(X, y), sample_weight, likelihood="probit")
        pairs = [np.array(pair) for pair in posterior.classes.values()]
        self.classes_ = pairs[0] if posterior._record.encoding.vector_target else pairs
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return each positive label's probability, N×P; or both classes' for a vector ``y``."""
        chance = self._predict(X)
        return np.column_stack([1 - chance, chance]) if chance.ndim == 1 else chance

    def predict(self, X: Any) -> np.ndarray:
        """Return the likelier label of each task, shaped like ``y``."""
        is_positive = (self._predict(X) > 0.5).astype(int)
        if is_positive.ndim == 1:
            return np.asarray(self.classes_)[is_positive]
        is_mixed = len({pair.dtype.kind for pair in self.classes_}) > 1
        pairs = np.array(self.classes_, dtype=object if is_mixed else None)
        return pairs[np.arange(len(pairs)), is_positive]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of observed labels that are predicted correctly, cell by cell."""
        targets, chance, weights = self._scored(X, y, sample_weight)
        return float(
            (weights @ (targets == (chance > 0.5))).sum() / (weights @ ~np.isnan(targets)).sum()
        )
