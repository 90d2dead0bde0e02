"""The reader of format 2: format 1, with the schema of the training file, a model of its
features, what priors outside the GIG family need, and what EP says of gaps, few rows and copies.
The stored names are those in quotes.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from .._data.feature_model import FeatureModel
from .._data.imputation import Imputer
from .._results.factors import QGammaTable
from .._results.fit import Estimates
from .._results.schema import Schema
from .._results.weights import Correction, GaussianWeights
from . import format1
from .document import Saved, reader


def _posterior(**stored: Any) -> Saved:
    saved = format1.read_posterior(**stored, _reading={})
    record = dataclasses.replace(saved.fit.preprocessing, feature_model=stored["feature_model"])
    return saved._replace(
        fit=dataclasses.replace(saved.fit, preprocessing=record, schema=stored["schema"])
    )


READERS: dict[str, Callable[..., object]] = format1.READERS | {
    "posterior": _posterior,
    "schema": reader(Schema, "id na_values not_na decimal other_decimal encoding"),
    "feature_model": reader(FeatureModel, "mean std span imputer"),
    "imputer": reader(Imputer, "factor n_rows"),
    "known_covariances": lambda items: dict(items),
    "estimates": reader(
        Estimates, "std lfsr task_covariance noise fit_variance noise_dof n_copies near_copies"
    ),
    "gaussian_weights": reader(GaussianWeights, "mean covariance offset_variance correction"),
    "correction": reader(Correction, "axes tasks ratios directions"),
    "q_gamma_table": reader(QGammaTable, "edges masses"),
}
