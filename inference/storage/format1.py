"""The reader of format 1.

The stored names are those in quotes here, and they never change. Each reader receives a record's
stored fields as keywords, and makes today's equivalent.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...models import priors
from ...models._model import Model, likelihoods_of
from ..data.encoding import Encoding
from ..data.imputation import FeatureModel
from ..data.preprocessing import Preprocessing
from ..numerics.solver import Covariance
from ..posterior.factors import Factors, QGamma, QGroupCovariance, QLatent, QLoadings
from ..posterior.fit import Chains, Estimates, Fit, Selection, SelectionSource
from ..posterior.scales import GridScales, SampledScales, VariationalScales
from ..posterior.schema import Schema
from ..posterior.weights import GaussianWeights, MeanWeights, SampledWeights
from ..status import Reason, Status
from .records import RecordFormat

_ENCODING = RecordFormat(
    Encoding,
    "columns columns_named levels tasks_named labels vector_target impute targets "
    "declared_likelihoods",
)
_PREPROCESSING = RecordFormat(
    Preprocessing,
    "group_names group_of_feature x_mean x_factor column_order fitted y_average y_mean y_scale "
    "encoding feature_map feature_model",
)


def _encoding(stored: dict[str, Any], model: Model) -> Encoding:
    """Each target is one task in this format. Format 2 adds the targets' likelihoods."""
    declared = stored.get("likelihoods") or likelihoods_of(model, len(stored["tasks"]))
    return _ENCODING.read(**stored, targets=stored["tasks"], declared_likelihoods=declared)


def means_of_features(x_mean: np.ndarray) -> FeatureModel:
    """This format knows only the features' means, which a missing value then gets."""
    return FeatureModel(x_mean, std=np.zeros_like(x_mean), span=np.zeros_like(x_mean))


def status_of(stored: dict[str, Any]) -> Status:
    """Formats 1 to 3 say whether a fit converged, but not why it stopped or what ran."""
    reason = Reason.CONVERGED if stored["converged"] else Reason.NOT_RECORDED
    return Status(reason, stored["n_iter"])


def _preprocessing(stored: dict[str, Any], model: Model) -> Preprocessing:
    completed = {
        "encoding": _encoding(stored["encoding"], model),
        "feature_map": stored["mixing"],
        "feature_model": means_of_features(stored["x_mean"]),
    }
    return _PREPROCESSING.read(**stored | completed)


def _gaussian_weights(**stored: Any) -> GaussianWeights:
    return GaussianWeights(
        mean=stored["mean"],
        covariance=stored["covariance"],
        intercept_variance=stored["offset_variance"],
        correction=stored.get("correction"),  # from format 2 on
    )


def _variational_scales(**stored: Any) -> tuple[VariationalScales, None]:
    """This reader and the next two also give the chains, which are stored among the scales."""
    factors = Factors(
        gamma=stored["gamma"],
        group_covariances=stored["omegas"],
        loadings=stored["loadings"],
        latent=stored["latent"],
    )
    return VariationalScales(factors, stored["residual_variance"]), None


def _grid_scales(**stored: Any) -> tuple[GridScales, None]:
    return GridScales(stored["variances"], stored["probabilities"], stored["task_variance"]), None


def _sampled_scales(**stored: Any) -> tuple[SampledScales, Chains]:
    roots = stored["noise_roots"]
    chains = Chains(stored["statistics"], roots, is_diagonal=roots.ndim == 3)
    return SampledScales(stored["sites"]), chains


def read_posterior(**stored: Any) -> Fit:
    """Make the fit. Its selection is the method's own, as this format has no credible sets."""
    scales, chains = stored["_scales"] or (None, None)
    reading = stored["_reading"]
    fields = stored["_estimates"] | {"lfsr_counts_zero": stored["method"] == "ep"}
    estimates = RecordFormat(Estimates, " ".join(fields)).read(**fields)
    return Fit(
        method=stored["method"],
        model=stored["model"],
        status=status_of(stored),
        notices=stored["notices"],
        preprocessing=_preprocessing(stored["_record"], stored["model"]),
        weights=stored["_weights"],
        estimates=estimates,
        selection=Selection(SelectionSource.METHOD, estimates.lfsr, estimates.std, estimates.pip),
        scales=scales,
        chains=chains,
        elbo=stored["_elbo"],
        schema=Schema(id=reading.get("id"), na_values=reading.get("na_values", ())),
    )


# These are stored by their arguments, whose names are public and so do not change either.
DECLARATIONS: dict[str, type] = {
    "model": Model,
    "inverse_wishart": priors.InverseWishart,
    **priors.BUILT_IN,
}

READERS: dict[str, Callable[..., object]] = {
    "posterior": read_posterior,
    # The next three stay as they are stored, until ``read_posterior`` completes them.
    "preprocessing": dict,
    "encoding": dict,
    "estimates": RecordFormat(dict, "std lfsr task_covariance noise fit_variance").read,
    "gaussian_weights": _gaussian_weights,
    "sampled_weights": RecordFormat(SampledWeights, "draws").read,
    "mean_weights": RecordFormat(MeanWeights, "mean typical_variance").read,
    "covariance": RecordFormat(Covariance, "roots basis spectrum task_basis task_precision").read,
    "variational_scales": _variational_scales,
    "grid_scales": _grid_scales,
    "sampled_scales": _sampled_scales,
    "q_gamma": RecordFormat(QGamma, "omega chi phi").read,
    "q_latent": RecordFormat(QLatent, "mean gain covariance roots").read,
    "q_loadings": RecordFormat(QLoadings, "mean covariance").read,
    "q_omega": RecordFormat(QGroupCovariance, "dof root").read,
    "described_prior": priors.DescribedPrior,
    **DECLARATIONS,
}
