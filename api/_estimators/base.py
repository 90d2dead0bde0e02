"""What the regressor and the classifier have in common."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from ..inference.by_name import Request, fit_by_name
from ..inference.checks import check_choice, warn
from ..inference.data.blocks import Blocks
from ..inference.data.rows import paired_targets
from ..inference.data.source import Source
from ..inference.data.tables import Table, as_table, is_dask, is_frame
from ..inference.methods import CHOICES, options_of
from ..inference.posterior.summaries import own_second_moments
from ..inference.public import fit_of
from ..models.priors import Prior

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class SparseMultiTask(BaseEstimator):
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
    random_effects: Any = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.impute
        return tags

    def _features(self, X: Table, reset: bool) -> Table:
        """Arrays get scikit-learn's checks. Frames keep their types and are matched by name."""
        if isinstance(X, Blocks):
            if reset:
                self.n_features_in_ = X.shape[1]
            return X
        if np.ma.isMaskedArray(X) or hasattr(type(X), "to_pandas"):
            X = as_table(X, "X")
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
        return self._features(X, reset), y if is_dask(y) else as_table(y, "y")

    def _fit(
        self, X: Table, y: Table, sample_weight: Table, likelihood: Any, noise: str
    ) -> Source | None:
        """Set the fitted attributes, and return the data as they were read."""
        check_choice("method", self.method, CHOICES)
        names = "rank", "groups", "covariates", "smooth", "random_effects", "exposure"
        declaration = {name: getattr(self, name, None) for name in names}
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
        own = "jax" if self.method == "nuts" else "numpy"
        if self.backend not in ("auto", own) and "backend" not in used:
            warn(f"backend has no effect with method={self.method!r}, which always runs on {own}.")
        if "seed" in used:
            common["seed"] = check_random_state(self.random_state).randint(2**31 - 1)
        posterior, source = fit_by_name(
            request,
            X,
            y,
            common,
            sample_weight=sample_weight,
            impute=self.impute,
            progress=bool(self.verbose),
        )
        self.posterior_ = posterior
        self.coef_, self.coef_std_, self.lfsr_ = posterior.coef, posterior.coef_std, posterior.lfsr
        self.intercept_, self.task_covariance_ = posterior.intercept, posterior.task_covariance
        self.relevance_, self.support_ = posterior.relevance, posterior.support()
        self.converged_, self.n_iter_ = posterior.converged, posterior.n_iter
        encoding = fit_of(posterior).preprocessing.encoding
        squares = own_second_moments(fit_of(posterior))
        columns = encoding.column_of_feature[: encoding.n_own]
        by_column = np.bincount(columns, squares, len(encoding.columns))
        self.feature_importances_ = np.sqrt(by_column)
        return source

    @property
    def pip_(self) -> np.ndarray:
        """The probability that each feature's group has an effect; see :attr:`Posterior.pip`."""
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
        """Encoded targets, predictions and sample weights."""
        predicted = self._predict(X).reshape(-1, len(self.posterior_.task_names))
        targets = paired_targets(
            fit_of(self.posterior_).preprocessing.encoding, X, y, len(predicted)
        )
        if np.isnan(targets).all():
            raise ValueError("y has no observed value to score.")
        sample_weights = (
            np.ones(len(targets)) if sample_weight is None else np.asarray(sample_weight)
        )
        return targets, predicted, sample_weights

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
