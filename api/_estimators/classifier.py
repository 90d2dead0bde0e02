"""This module has the estimator of binary labels and of classes."""

from typing import Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags

from ..inference.data.tables import Table
from .base import SparseMultiTask

# A probability counts as at least this, so that its logarithm is finite.
_TINY = 1e-300


class ColumnClasses(NDArrayOperatorsMixin):
    """One column's labels, (negative, positive), or its classes, as an array in all but type.

    Tools such as ``partial_dependence`` refuse a classifier whose ``classes_`` holds true arrays.
    """

    def __init__(self, classes: tuple[object, ...]):
        self._array = np.array(classes)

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


class ClassesByColumn(list[ColumnClasses]):
    """The ``classes_`` of several columns, with the ``shape`` that scikit-learn's tools read."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), 2

    def __getitem__(self, index: Any) -> Any:
        """Give one column's classes, or the labels at an N×columns array of positions."""
        if isinstance(index, np.ndarray) and index.ndim == 2:
            return np.column_stack([each[index[:, column]] for column, each in enumerate(self)])
        return super().__getitem__(index)


class SparseMultiTaskClassifier(ClassifierMixin, SparseMultiTask):
    """Sparse Bayesian probit classification of many labels or classes, with nothing to tune.

    A column with three or more classes is one multinomial target.

    Parameters
    ----------
    method, prior, rank, groups, covariates, task_specific, noise
        As for :class:`SparseMultiTaskRegressor`, whose fitted attributes it has too.
    max_iter, tol, random_state, verbose, backend, impute
        As for :class:`SparseMultiTaskRegressor`.
    smooth, interactions, dependence, random_effects
        As for :class:`SparseMultiTaskRegressor`.

    Attributes
    ----------
    classes_
        The (negative, positive) labels of each column, or its classes. For a vector ``y``, the
        labels are sorted, as scikit-learn needs them, whereas ``posterior_.classes`` has the
        positive label last. A column with three or more classes has a row of ``coef_`` for each.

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
        tags.classifier_tags.multi_label = True
        tags.classifier_tags.multi_class = True
        return tags

    def fit(self, X: Table, y: Table, sample_weight: Table = None) -> Self:
        """Fit the model, and forget any earlier fit.

        Parameters
        ----------
        X
            N×D features: an array, a sparse matrix, a data frame or a Dask collection.
        y
            N×P labels, or a vector. A column has any two values, of which the greater is positive,
            or up to 100 classes. NaN is missing.
        sample_weight
            How much each row counts. The weights are frequencies where chance could make rows
            equal, as in a table of counts. Otherwise they are scaled to a mean of 1.

        Returns
        -------
        self
        """
        X, y = self._check_training_data(X, y, reset=True)
        self._fit(X, y, sample_weight, likelihood="categorical")
        classes = ClassesByColumn(map(ColumnClasses, self.posterior_.levels.values()))
        self.classes_: Any = np.sort(classes[0]) if self._encoding().vector_target else classes
        return self

    def _class_probabilities(self, X: Table, given: Table) -> list[np.ndarray]:
        """Give an N×classes array for each column of y, in the order of ``posterior_.levels``."""
        X = self._check_new_features(X)
        return list(self.posterior_.predict_levels(X, given=given).values())

    def predict_proba(self, X: Table, *, given: Table = None) -> Any:
        """Give the probabilities of the labels of new rows.

        Parameters
        ----------
        X
            The features, as in the fit. A frame is matched by name.
        given
            Labels that are known already, shaped like ``y``, with NaN where unknown.

        Returns
        -------
        numpy.ndarray
            The probability of each positive label, N×P. For a vector ``y``, the probabilities of
            ``classes_``. If any of several columns has three or more classes, a list with an array
            of class probabilities for each column.
        """
        by_column = self._class_probabilities(X, given)
        if self._encoding().vector_target:
            (levels,) = self.posterior_.levels.values()
            return by_column[0][:, np.argsort(levels, kind="stable")]
        if any(probabilities.shape[1] > 2 for probabilities in by_column):
            return by_column
        return np.column_stack([probabilities[:, 1] for probabilities in by_column])

    def predict_log_proba(self, X: Table, *, given: Table = None) -> Any:
        """Give the logarithms of :meth:`predict_proba`.

        Parameters
        ----------
        X, given
            As for :meth:`predict_proba`.

        Returns
        -------
        numpy.ndarray
            Shaped as the probabilities are.
        """
        probabilities = self.predict_proba(X, given=given)
        if isinstance(probabilities, list):
            return [np.log(each.clip(_TINY)) for each in probabilities]
        return np.log(probabilities.clip(_TINY))

    def decision_function(self, X: Table) -> Any:
        """Give scores that rank rows as their probabilities do.

        Parameters
        ----------
        X
            The features, as in the fit. A frame is matched by name.

        Returns
        -------
        numpy.ndarray
            The log odds of each positive label, N×P, or of ``classes_[1]`` for a vector ``y``.
            Three or more classes have the scores of :meth:`predict_log_proba`.
        """
        by_column = [np.log(each.clip(_TINY)) for each in self._class_probabilities(X, None)]
        if any(each.shape[1] > 2 for each in by_column):
            return self.predict_log_proba(X)
        log_odds = np.column_stack([each[:, 1] - each[:, 0] for each in by_column])
        if not self._encoding().vector_target:
            return log_odds
        ((_, positive),) = self.posterior_.levels.values()
        return log_odds[:, 0] if positive == self.classes_[1] else -log_odds[:, 0]

    def predict(self, X: Table, *, given: Table = None) -> np.ndarray:
        """Predict the labels of new rows.

        Parameters
        ----------
        X
            The features, as in the fit. A frame is matched by name.
        given
            Labels that are known already, shaped like ``y``, with NaN where unknown.

        Returns
        -------
        numpy.ndarray
            The likeliest label of each column, shaped like ``y``.
        """
        by_column = self._class_probabilities(X, given)
        columns = [
            np.array(levels)[probabilities.argmax(axis=1)]
            for levels, probabilities in zip(
                self.posterior_.levels.values(), by_column, strict=True
            )
        ]
        if self._encoding().vector_target:
            return columns[0]
        has_mixed_types = len({column.dtype.kind for column in columns}) > 1
        return np.array(columns, dtype=object if has_mixed_types else None).T

    def score(self, X: Table, y: Table, sample_weight: ArrayLike | None = None) -> float:
        """Score the predictions of some rows.

        Parameters
        ----------
        X, y, sample_weight
            As for :meth:`fit`. Missing labels are skipped.

        Returns
        -------
        float
            The proportion of the observed entries of ``y`` that are predicted correctly.
        """
        targets, probabilities, sample_weights = self._rows_to_score(X, y, sample_weight)
        is_counted = ~np.isnan(targets)
        is_correct = targets == (probabilities > 0.5)

        # A column of classes has a task for each class. It counts once, in its first task's place.
        rows = np.arange(len(targets))
        for tasks in self._encoding().exclusive_tasks:
            likeliest_task = tasks.start + probabilities[:, tasks].argmax(axis=1)
            is_correct[:, tasks.start] = targets[rows, likeliest_task] == 1
            is_correct[:, tasks[1:]] = False
            is_counted[:, tasks[1:]] = False
        return float((sample_weights @ is_correct).sum() / (sample_weights @ is_counted).sum())
