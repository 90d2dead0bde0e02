"""This module has the parameters, fitting and checks that the regressor and classifier share."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from ..inference.by_name import Request, fit_by_name
from ..inference.checks import check_choice, warn
from ..inference.data.blocks import Blocks
from ..inference.data.encoding import Encoding
from ..inference.data.named_products import Product
from ..inference.data.rows import paired_targets
from ..inference.data.source import Source
from ..inference.data.tables import Table, as_table, is_dask, is_frame
from ..inference.methods import CHOICES, options_of
from ..inference.posterior.summaries import user_second_moments
from ..inference.public import Posterior, fit_of
from ..models.priors import Prior

if TYPE_CHECKING:
    import pandas as pd

# A sampler's seed is drawn below this bound, so that it fits a signed 32-bit integer.
_MAX_SEED = 2**31 - 1


class RowsToScore(NamedTuple):
    """What a score compares."""

    targets: np.ndarray  # N×P, encoded as in the fit, with NaN where missing
    predictions: np.ndarray  # N×P
    sample_weights: np.ndarray  # (N,)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class SparseMultiTask(BaseEstimator):
    """The base of both estimators. ``SparseMultiTaskRegressor`` documents the parameters."""

    method: str = "auto"
    prior: Prior | None = None
    rank: int | None = None
    groups: ArrayLike | None = None
    covariates: ArrayLike | None = None
    task_specific: bool | None = None
    max_iter: int | None = None
    tol: float | None = None
    random_state: int | np.random.RandomState | None = None
    verbose: bool = False
    backend: str = "auto"
    impute: bool = False
    smooth: Any = False
    interactions: Any = None
    dependence: Any = None
    random_effects: Any = None
    noise: str = "auto"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.impute
        return tags

    @property
    def pip_(self) -> np.ndarray:
        """The probability that each feature's group has an effect; see :attr:`Posterior.pip`."""
        check_is_fitted(self, "posterior_")
        return self.posterior_.pip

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
            The ends of the intervals, each shaped like ``y``.
        """
        X = self._check_new_features(X)
        return self.posterior_.predict_interval(X, level, given=given)

    def summary(
        self, by: str = "feature", level: float = 0.05, *, reference: Any = None
    ) -> "pd.DataFrame":
        """Tabulate the weights.

        Parameters
        ----------
        by, level, reference
            As for :meth:`Posterior.summary`.

        Returns
        -------
        pandas.DataFrame
            A table with a row for each feature, or for each weight.
        """
        check_is_fitted(self, "posterior_")
        return self.posterior_.summary(by, level, reference=reference)

    # Checking the data.

    def _check_features(self, X: Table, *, reset: bool) -> Table:
        """Give an array scikit-learn's checks. A frame keeps its types, and is matched by name.

        With ``reset``, record the number and names of the features, as scikit-learn expects.
        """
        if isinstance(X, Blocks):
            if reset:
                self.n_features_in_ = X.shape[1]
                self.feature_names_in_ = np.array(X.columns, dtype=object)
            return X
        if np.ma.isMaskedArray(X) or hasattr(type(X), "to_pandas"):
            X = as_table(X, "X")
        if not (is_dask(X) or is_frame(X)):
            return validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)
        if reset:
            # A Dask frame's ``_meta`` is an empty frame with the same columns.
            with_same_columns = X._meta if is_dask(X) and is_frame(X) else X
            validate_data(self, with_same_columns, skip_check_array=True)
        return X

    def _check_new_features(self, X: Table) -> Table:
        """Check that the estimator is fitted, and that X suits it."""
        check_is_fitted(self, "posterior_")
        return self._check_features(X, reset=False)

    def _check_training_data(self, X: Table, y: Table, *, reset: bool) -> tuple[Table, Table]:
        """Check the features, and turn the targets into a table."""
        if y is None:
            # scikit-learn's checks look for these words.
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        X = self._check_features(X, reset=reset)
        if not is_dask(y):
            y = as_table(y, "y")
        return X, y

    # Fitting.

    def _fit(
        self,
        X: Table,
        y: Table,
        sample_weight: Table,
        *,
        likelihood: Any,
        exposure: str | int | None = None,
    ) -> Source | None:
        """Fit, set the fitted attributes, and return the data as they were read."""
        check_choice("method", self.method, CHOICES)
        model_arguments = {
            "rank": self.rank,
            "groups": self.groups,
            "covariates": self.covariates,
            "smooth": self.smooth,
            "interactions": self.interactions,
            "dependence": self.dependence,
            "random_effects": self.random_effects,
            "exposure": exposure,
            "likelihood": likelihood,
        }
        request = Request(self.method, self.prior, self.noise, self.task_specific, model_arguments)
        self._warn_of_unused_parameters()
        posterior, source = fit_by_name(
            request,
            X,
            y,
            self._method_parameters(),
            sample_weight=sample_weight,
            impute=self.impute,
            progress=bool(self.verbose),
        )
        self._set_fitted_attributes(posterior)
        return source

    def _warn_of_unused_parameters(self) -> None:
        """Warn if ``tol`` or ``backend`` is set, and the method has no use for it."""
        method_options = options_of(self.method)
        if self.tol is not None and "tol" not in method_options:
            warn(f"tol has no effect with method={self.method!r}.")
        fixed_backend = "jax" if self.method == "nuts" else "numpy"
        if self.backend not in ("auto", fixed_backend) and "backend" not in method_options:
            warn(
                f"backend has no effect with method={self.method!r}, which always runs on "
                f"{fixed_backend}."
            )

    def _method_parameters(self) -> dict[str, Any]:
        """Give the parameters that control the method. A seed is drawn only if it takes one."""
        parameters = {"max_iter": self.max_iter, "tol": self.tol, "backend": self.backend}
        if "seed" in options_of(self.method):
            parameters["seed"] = check_random_state(self.random_state).randint(_MAX_SEED)
        return parameters

    def _set_fitted_attributes(self, posterior: Posterior) -> None:
        self.posterior_ = posterior
        self.coef_ = posterior.coef
        self.coef_std_ = posterior.coef_std
        self.lfsr_ = posterior.lfsr
        self.intercept_ = posterior.intercept
        self.task_covariance_ = posterior.task_covariance
        self.relevance_ = posterior.relevance
        self.support_ = posterior.support()
        self.converged_ = posterior.converged
        self.n_iter_ = posterior.n_iter
        self.feature_importances_ = _column_importances(posterior)

    # Scoring.

    def _encoding(self) -> Encoding:
        """Give the fit's map from the user's columns to features and tasks."""
        return fit_of(self.posterior_).preprocessing.encoding

    def _rows_to_score(self, X: Table, y: Table, sample_weight: ArrayLike | None) -> RowsToScore:
        """Predict some rows, and line the predictions up with their targets and weights."""
        features = self._check_new_features(X)
        n_tasks = len(self.posterior_.task_names)
        predictions = self.posterior_.predict(features).reshape(-1, n_tasks)
        targets = paired_targets(self._encoding(), X, y, len(predictions))
        if np.isnan(targets).all():
            raise ValueError("y has no observed value to score.")
        if sample_weight is None:
            sample_weight = np.ones(len(targets))
        return RowsToScore(targets, predictions, np.asarray(sample_weight))


def _column_importances(posterior: Posterior) -> np.ndarray:
    """Give the root mean square standardised weight of each input column.

    The mean is over tasks. A categorical column has the sum of the squares of its indicators, and a
    named product counts for each of its factors.
    """
    fit = fit_of(posterior)
    encoding = fit.preprocessing.encoding
    moments = user_second_moments(fit)
    for product, features in encoding.terms_of(Product):
        np.add.at(moments, product.places, np.broadcast_to(moments[features], product.places.shape))
    users = slice(encoding.n_user_features)
    mean_squares = np.bincount(
        encoding.column_of_feature[users], weights=moments[users], minlength=len(encoding.columns)
    )
    return np.sqrt(mean_squares)
