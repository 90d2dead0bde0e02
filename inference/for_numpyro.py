"""What users need to run NumPyro on a fitted model themselves: its data, and VI's guide."""

from collections.abc import Callable

import numpy as np

from ..models._arrays import inverse, times_blocks
from ..models._model import layout_of, resolve
from ..models._structure import known_roots
from ..models.likelihoods import Likelihood, LogNormal
from .data.preprocessing import Preprocessing
from .data.rows import paired_targets
from .data.tables import Table
from .posterior import terms
from .posterior.fit import Fit
from .posterior.groups import GroupFactors
from .posterior.new_rows import filled_rows
from .posterior.scales import VariationalScales
from .posterior.weights import GaussianWeights

# The exponential of anything larger would overflow.
_MAX_LOG_TARGET = 700


def _depends_on_units(likelihood: Likelihood) -> bool:
    return likelihood._standardized(0, 1) != likelihood._standardized(0, 2)


def _standardized_targets(preprocessing: Preprocessing, targets: np.ndarray) -> np.ndarray:
    if any(map(_depends_on_units, preprocessing.encoding.target_likelihoods)):
        raise ValueError(
            "A censored target has no standardised form: its limits are in your units."
        )
    working = preprocessing.encoding.working_targets(targets)
    scaled = (working - preprocessing.y_mean) / preprocessing.y_scale
    # It is the logarithm of a log-normal target that is standardised.
    is_lognormal = [likelihood == LogNormal() for likelihood in preprocessing.likelihoods.by_task]
    return np.where(is_lognormal, np.exp(scaled.clip(max=_MAX_LOG_TARGET)), scaled)


def standardized_features(fit: Fit, X: Table) -> np.ndarray:
    """Put features on the scale of the fitted model's NumPyro program."""
    terms.refuse_tabulated(fit, "standardised rows")
    terms.refuse_unsaved_coordinates(fit, fit.model, "standardize()")
    preprocessing = fit.preprocessing
    filled = filled_rows(fit, preprocessing.encode_new_features(X)).features
    features = preprocessing.model_features(filled)
    layout = layout_of(fit.model, len(preprocessing.x_mean))
    if roots := known_roots(fit.model.group_covariance, layout):
        # The fit put any known covariances into the features, but the program applies them itself.
        inverse_roots = tuple(map(inverse, roots))
        features[:, layout.order] = times_blocks(features[:, layout.order], inverse_roots)
    return features


def standardized_rows(fit: Fit, X: Table, Y: Table) -> tuple[np.ndarray, np.ndarray]:
    """Put features and targets on that scale."""
    features = standardized_features(fit, X)
    targets = paired_targets(fit.preprocessing.encoding, X, Y, features.shape[0])
    return features, _standardized_targets(fit.preprocessing, targets)


def numpyro_guide(fit: Fit) -> Callable[..., None]:
    """Give VI's approximate posterior as a NumPyro guide. Raise AttributeError if there is none."""
    scales, weights, preprocessing = fit.scales, fit.weights, fit.preprocessing
    if not (
        isinstance(scales, VariationalScales | GroupFactors)
        and isinstance(weights, GaussianWeights)
    ):
        raise AttributeError(
            "This posterior has no guide. Only fit_vi makes one, and a saved model keeps it only "
            "with row_level=True."
        )
    if len(preprocessing.fitted) < len(preprocessing.y_mean):
        raise AttributeError("There is no guide, as some tasks got an intercept only.")

    from .posterior.group_guide import make_group_guide  # loads JAX
    from .posterior.guide import make_guide

    layout = layout_of(fit.model, len(preprocessing.x_mean))
    if isinstance(scales, GroupFactors):
        hierarchy = resolve(fit.model, layout, preprocessing.likelihoods, preprocessing.n_rows)
        return make_group_guide(weights, scales, hierarchy, fit.estimates.statement_guide)
    roots = known_roots(fit.model.group_covariance, layout)
    return make_guide(weights, scales.factors, fit.estimates.noise, layout, roots)
