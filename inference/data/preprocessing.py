"""The record of what was done to the data, which a posterior holds and applies."""

import dataclasses
from typing import cast

import numpy as np
from scipy import sparse

from ...models._layout import Label, in_model_order
from ...models._likelihoods.tasks import TaskLikelihoods
from ...models._model import USUAL_ROWS
from ..checks import warn
from ..numerics.linalg import times_sparse
from .blocks import Blocks, EncodedBlocks
from .encoding import Encoding
from .imputation import FeatureModel
from .tables import Matrix, Table, dense_floats


@dataclasses.dataclass(frozen=True, eq=False)
class Preprocessing:
    """The map between the user's units and the coordinates that the methods work in.

    A row x has the *internal* coordinates [((x − x_mean) · x_factor) @ feature_map, 1]: the
    features in solver order, and a constant. The map removes the covariates from the other
    features, and acts within groups.

    Only the tasks in ``fitted`` have weights. The others are predicted by ``y_mean`` alone, with
    the noise standard deviation ``y_scale``.
    """

    encoding: Encoding
    group_names: tuple[Label, ...]
    group_of_feature: np.ndarray  # (D,), −1 for a covariate
    x_mean: np.ndarray
    x_factor: np.ndarray  # 1/std, and zero for a constant column
    feature_map: sparse.csr_array  # D×D
    column_order: np.ndarray  # the feature that each internal column stands for
    fitted: np.ndarray
    y_average: np.ndarray  # of the observed targets; ``y_mean`` is what was subtracted
    y_mean: np.ndarray
    y_scale: np.ndarray
    feature_model: FeatureModel
    n_rows: float = USUAL_ROWS  # that the hyperpriors expected

    @property
    def likelihoods(self) -> TaskLikelihoods:
        """Of all tasks, in the user's units."""
        return self.encoding.likelihoods

    def with_parameters(self, parameters: np.ndarray) -> "Preprocessing":
        """With what the fitted tasks' likelihoods have learnt, (K, fitted), filled in."""
        if not self.likelihoods.parameters.centre.size:
            return self
        encoding, table = self.encoding, self.likelihoods.parameters.centre.copy()
        if len(parameters):
            table[: len(parameters), self.fitted] = parameters
        likelihoods = tuple(
            likelihood._filled(table[:, tasks.start]) if likelihood._ranges() else likelihood
            for likelihood, tasks in zip(encoding.kinds, encoding.tasks_of_target, strict=True)
        )
        return dataclasses.replace(
            self, encoding=dataclasses.replace(encoding, declared_likelihoods=likelihoods)
        )

    def _in_blocks(self, X: Blocks) -> EncodedBlocks | None:
        encoding = self.encoding
        if tuple(X.columns) != encoding.columns or encoding.terms or encoding.aside:
            return None
        return encoding.encode_blocks(X, self.x_mean[len(X.names) :])

    def encode_new_features(self, X: Table) -> Matrix:
        """The terms' inputs, with a warning of what the training rows never showed."""
        if isinstance(X, Blocks) and (blocks := self._in_blocks(X)) is not None:
            return cast(Matrix, blocks)  # prediction takes only some rows of it at a time
        features = self.encoding.encode_features(X, training_means=self.x_mean)
        for message in self.feature_model.unlike_training(features, self.encoding):
            warn(message)
        return features

    def internal_features(self, encoded: Matrix) -> np.ndarray:
        """(n, D) encoded features to (n, D + 1). A missing value becomes the mean."""
        scaled = dense_floats(encoded) - self.x_mean
        scaled[~np.isfinite(scaled)] = 0
        scaled *= self.x_factor
        return np.hstack([times_sparse(scaled, self.feature_map), np.ones((len(scaled), 1))])

    def model_features(self, encoded: Matrix) -> np.ndarray:
        """The internal features in the model's own column order, without the constant."""
        return np.asarray(in_model_order(self.internal_features(encoded), self.column_order))

    def internal_targets(self, working: np.ndarray) -> np.ndarray:
        return ((working - self.y_mean) / self.y_scale)[:, self.fitted]

    def internal_offsets(self, offsets: np.ndarray | None) -> np.ndarray | None:
        return None if offsets is None else (offsets / self.y_scale)[:, self.fitted]

    def weight_functionals(self) -> sparse.csr_array:
        """Sparse rows that give each standardised weight from the D + 1 internal ones."""
        return sparse.hstack(
            [self.feature_map, sparse.csr_array((len(self.x_mean), 1))], format="csr"
        )

    def all_tasks(self, values: np.ndarray, axis: int = -1, fill: float = 0.0) -> np.ndarray:
        """Widen an axis from the fitted tasks to all of them."""
        values = np.moveaxis(values, axis, -1)
        widened = np.full((*values.shape[:-1], len(self.y_mean)), fill, dtype=float)
        widened[..., self.fitted] = values
        return np.moveaxis(widened, -1, axis)

    def task_matrix(self, matrix: np.ndarray) -> np.ndarray:
        """Widen (..., P, P) to all tasks, with those not fitted independent and of unit size."""
        widened = self.all_tasks(self.all_tasks(matrix, -1), -2)
        return widened + np.diag(self.all_tasks(np.zeros(len(self.fitted)), fill=1.0))

    def user_scale(self, standardized: np.ndarray) -> np.ndarray:
        """Weights, or their standard deviations, from (..., fitted, D) to (..., P, D) in user
        units.
        """
        return self.all_tasks(standardized, -2) * self.y_scale[:, None] * self.x_factor

    def user_weights(self, internal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(..., fitted, D + 1) internal weights to the user's W and intercept."""
        flat = internal.reshape(-1, len(self.x_mean) + 1) @ self.weight_functionals().T
        coef = self.user_scale(flat.reshape(*internal.shape[:-1], len(self.x_mean)))
        at_mean = self.y_mean + self.y_scale * self.all_tasks(internal[..., -1])
        if (exposure := self.encoding.exposure) is not None:
            at_mean = at_mean - np.log(exposure.mean) * self.likelihoods.is_count
        return coef, at_mean - coef @ self.x_mean
