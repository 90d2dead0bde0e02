"""This module records what was done to the data, so that a posterior can repeat it and undo it."""

import dataclasses
from typing import cast

import numpy as np
from scipy import sparse

from ...models._layout import Label, in_model_order
from ...models._likelihoods.tasks import TaskLikelihoods
from ...models._model import USUAL_ROWS
from ..checks import warn
from ..numerics.linalg import times_sparse
from .blocks import Blocks
from .encoding import Encoding
from .imputation import FeatureModel
from .random_effects import RandomEffectTerm
from .tables import Matrix, Table, dense_floats


@dataclasses.dataclass(frozen=True, eq=False)
class Preprocessing:
    """This is the map between the user's units and the coordinates that the methods work in.

    A row x has the *standardised* features (x − x_mean) · x_factor. Its *internal* coordinates are
    those times ``feature_map``, in solver order, followed by a constant 1. The map regresses the
    covariates out of the other features, and otherwise acts within groups.

    Only the tasks in ``fitted`` have weights. The others are predicted by ``y_mean`` alone, with
    the noise standard deviation ``y_scale``.
    """

    encoding: Encoding
    group_names: tuple[Label, ...]
    group_of_feature: np.ndarray  # (D,), −1 for a covariate
    x_mean: np.ndarray  # (D,)
    x_factor: np.ndarray  # 1/std for a feature that is scaled, and zero for a constant, (D,)
    feature_map: sparse.csr_array  # D×D
    column_order: np.ndarray  # the feature that each internal column stands for, (D,)
    fitted: np.ndarray  # the positions of the tasks that have weights
    y_average: np.ndarray  # of each task's observed targets, (P,)
    y_mean: np.ndarray  # what was subtracted from them, (P,)
    y_scale: np.ndarray  # what they were then divided by, (P,)
    feature_model: FeatureModel
    n_rows: float = USUAL_ROWS  # the number of rows that the hyperpriors were chosen for

    @property
    def likelihoods(self) -> TaskLikelihoods:
        """Give the likelihoods of all tasks, in the user's units."""
        return self.encoding.likelihoods

    @property
    def level_columns(self) -> np.ndarray:
        """List the internal columns that each stand for one level of a random effect."""
        is_level = np.zeros(len(self.x_mean), bool)
        for term, features in self.encoding.terms_of(RandomEffectTerm):
            is_level[features] = term.basis is None
        return np.flatnonzero(is_level[self.column_order])

    def with_parameters(self, parameters: np.ndarray) -> "Preprocessing":
        """Fill in the learnt parameters of the likelihoods, (parameters, fitted tasks)."""
        if not self.likelihoods.hyperprior.centre.size:
            return self
        all_parameters = self.likelihoods.hyperprior.centre.copy()
        if len(parameters):
            all_parameters[: len(parameters), self.fitted] = parameters

        encoding = self.encoding
        likelihoods = []
        for likelihood, tasks in zip(
            encoding.target_likelihoods, encoding.tasks_of_target, strict=True
        ):
            if likelihood._ranges():
                likelihood = likelihood._as_fitted(all_parameters[:, tasks.start])
            likelihoods.append(likelihood)
        encoding = dataclasses.replace(encoding, declared_likelihoods=tuple(likelihoods))
        return dataclasses.replace(self, encoding=encoding)

    # From the user's tables to internal coordinates.

    def _can_stay_in_blocks(self, X: Blocks) -> bool:
        """Say whether new rows can be encoded without reading all their columns."""
        encoding = self.encoding
        return tuple(X.columns) == encoding.columns and not encoding.terms and not encoding.aside

    def encode_new_features(self, X: Table) -> Matrix:
        """Give the inputs of new rows, with a warning of anything unlike the training rows."""
        if isinstance(X, Blocks) and self._can_stay_in_blocks(X):
            blocks = self.encoding.encode_blocks(X, training_means=self.x_mean[len(X.names) :])
            # Blocks can stand for a matrix, since prediction takes only some rows at a time.
            return cast(Matrix, blocks)
        features = self.encoding.encode_features(X, training_means=self.x_mean)
        for message in self.feature_model.unlike_training(features, self.encoding):
            warn(message)
        return features

    def internal_features(self, encoded: Matrix) -> np.ndarray:
        """Map encoded features, n×D, to internal ones, (n, D + 1). A missing value is the mean."""
        standardized = dense_floats(encoded) - self.x_mean
        standardized[~np.isfinite(standardized)] = 0
        standardized *= self.x_factor
        constant = np.ones((len(standardized), 1))
        return np.hstack([times_sparse(standardized, self.feature_map), constant])

    def model_features(self, encoded: Matrix) -> np.ndarray:
        """Give the internal features in the model's order of columns, without the constant."""
        return np.asarray(in_model_order(self.internal_features(encoded), self.column_order))

    def internal_targets(self, working: np.ndarray) -> np.ndarray:
        """Standardise the n×P result of ``working_targets``, and keep the fitted tasks."""
        return ((working - self.y_mean) / self.y_scale)[:, self.fitted]

    def internal_offsets(self, offsets: np.ndarray | None) -> np.ndarray | None:
        """Scale n×P offsets as the targets are scaled, and keep the fitted tasks."""
        if offsets is None:
            return None
        return (offsets / self.y_scale)[:, self.fitted]

    # From internal results to the user's units.

    def weight_functionals(self) -> sparse.csr_array:
        """Give the (D, D + 1) matrix that maps the internal weights to the standardised ones."""
        intercept_column = sparse.csr_array((len(self.x_mean), 1))
        return sparse.hstack([self.feature_map, intercept_column], format="csr")

    def all_tasks(self, values: np.ndarray, axis: int = -1, fill: float = 0.0) -> np.ndarray:
        """Widen an axis from the fitted tasks to all tasks, and give the others ``fill``."""
        values = np.moveaxis(values, axis, -1)
        widened = np.full((*values.shape[:-1], len(self.y_mean)), fill, dtype=float)
        widened[..., self.fitted] = values
        return np.moveaxis(widened, -1, axis)

    def task_matrix(self, matrix: np.ndarray) -> np.ndarray:
        """Widen covariances, (..., fitted, fitted), with independent tasks of variance 1."""
        widened = self.all_tasks(self.all_tasks(matrix, axis=-1), axis=-2)
        added_variances = self.all_tasks(np.zeros(len(self.fitted)), fill=1.0)
        return widened + np.diag(added_variances)

    def user_scale(self, standardized: np.ndarray) -> np.ndarray:
        """Put standardised weights, or their standard deviations, in the user's units.

        The shape changes from (..., fitted, D) to (..., P, D).
        """
        return self.all_tasks(standardized, axis=-2) * self.y_scale[:, None] * self.x_factor

    def user_weights(self, internal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert internal weights, (..., fitted, D + 1), to the user's W and intercepts."""
        n_features = len(self.x_mean)
        standardized = internal.reshape(-1, n_features + 1) @ self.weight_functionals().T
        coef = self.user_scale(standardized.reshape(*internal.shape[:-1], n_features))

        predictor_at_mean = self.y_mean + self.y_scale * self.all_tasks(internal[..., -1])
        exposure = self.encoding.exposure
        if exposure is not None:
            # The fit measured exposure relative to its mean, but the user's intercept is per unit.
            predictor_at_mean -= np.where(self.likelihoods.is_count, np.log(exposure.mean), 0.0)
        return coef, predictor_at_mean - coef @ self.x_mean
