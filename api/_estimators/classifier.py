"""The estimator of labels and classes."""

from typing import Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ..inference.data.tables import Table
from ..inference.public import fit_of
from .base import SparseMultiTask


class LabelPair(NDArrayOperatorsMixin):
    """An array of (negative, positive), or of classes, in all but its type."""

    def __init__(self, pair: tuple[object, ...]):
        self._array = np.array(pair)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array, dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._array, name)

    def __getitem__(self, index: Any) -> Any:
        return self._array[index]

    def __len__(self) -> int:
        return len(self._array)

    def __repr__(self) -> str:
        return repr(self._array)


class LabelPairs(list[LabelPair]):
    @property
    def shape(self) -> tuple[int, int]:
        return len(self), 2


class SparseMultiTaskClassifier(ClassifierMixin, SparseMultiTask):
    """Sparse Bayesian probit classification of many labels or classes, with nothing to tune.

    Parameters
    ----------
    method, prior, rank, groups, covariates, task_specific
        As for :class:`SparseMultiTaskRegressor`, whose fitted attributes it has too.
    max_iter, tol, random_state, verbose, backend, impute, smooth, random_effects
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
            How much each row counts. The weights are frequencies where chance could make rows
            equal, as in a table of counts. Otherwise they are scaled to a mean of 1.

        Returns
        -------
        self
        """
        self._fit(*self._training_data(X, y), sample_weight, "categorical", "auto")
        pairs = LabelPairs(map(LabelPair, self.posterior_.levels.values()))
        is_vector = fit_of(self.posterior_).preprocessing.encoding.vector_target
        self.classes_: Any = np.sort(pairs[0]) if is_vector else pairs
        return self

    def _probabilities(self, X: Table, given: Table) -> list[np.ndarray]:
        check_is_fitted(self, "posterior_")
        return list(
            self.posterior_.predict_levels(self._features(X, reset=False), given=given).values()
        )

    def predict_proba(self, X: Table, *, given: Table = None) -> Any:
        """Give the probabilities of the labels of new rows.

        Parameters
        ----------
        X
            Features, as in the fit. A frame is matched by name.
        given
            Labels that are known already, shaped like ``y``, with NaN for the rest.

        Returns
        -------
        numpy.ndarray
            That of each positive label, N×P; or for a vector ``y``, those of ``classes_``. If any
            of several columns has three or more classes, it is a list with such an array for each.
        """
        by_column = self._probabilities(X, given)
        if fit_of(self.posterior_).preprocessing.encoding.vector_target:
            (levels,) = self.posterior_.levels.values()
            return by_column[0][:, np.argsort(levels, kind="stable")]
        if any(own.shape[1] > 2 for own in by_column):
            return by_column
        return np.column_stack([own[:, 1] for own in by_column])

    def predict(self, X: Table, *, given: Table = None) -> np.ndarray:
        """Predict the labels of new rows.

        Parameters
        ----------
        X
            Features, as in the fit. A frame is matched by name.
        given
            Labels that are known already, shaped like ``y``, with NaN for the rest.

        Returns
        -------
        numpy.ndarray
            The likeliest label of each column, shaped like ``y``.
        """
        pairs = zip(self._probabilities(X, given), self.posterior_.levels.values(), strict=True)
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
            The proportion of labels that are predicted correctly, cell by cell.
        """
        targets, probabilities, sample_weights = self._scored(X, y, sample_weight)
        is_correct = targets == (probabilities > 0.5)
        for tasks in fit_of(self.posterior_).preprocessing.encoding.exclusive_tasks:
            chosen = tasks.start + probabilities[:, tasks].argmax(1)
            is_right = targets[np.arange(len(targets)), chosen] == 1
            is_correct[:, tasks], targets[:, tasks[1:]] = False, np.nan  # a column counts once
            is_correct[:, tasks.start] = is_right
        return float(
            (sample_weights @ is_correct).sum() / (sample_weights @ ~np.isnan(targets)).sum()
        )
