"""Format 3: each record under a tag, with the attributes that are listed here.

Those names never change. If a record's do, its reader maps the stored names to the new ones. The
stored ``internal_variances`` and ``largest_leverage`` only served the writer, and are not read.
"""

from typing import Any

from ...models import priors
from ..conditionals.background import Axes
from ..data.encoding import Encoding
from ..data.imputation import FeatureModel, Imputer
from ..data.preprocessing import Preprocessing
from ..data.terms import Curve, Exposure, Interactions, RandomEffect
from ..numerics.solver import Covariance, TaskRotation
from ..posterior.factors import Factors, QGamma, QGammaTable, QGroupCovariance, QLatent, QLoadings
from ..posterior.fit import Chains, Estimates, Fit, NestedSets, Schema, Signal, Variants
from ..posterior.groups import Cavities, GroupFactors, QBackground
from ..posterior.scales import GridScales, SampledScales, SparseScales, VariationalScales
from ..posterior.weights import (
    Correction,
    GaussianWeights,
    IndependentWeights,
    MeanWeights,
    SampledWeights,
    SparseWeights,
)
from . import format1, format2
from .document import reader

ESTIMATES = (
    "std lfsr task_covariance noise fit_variance lfsr_counts_zero noise_dof pip shared_noise "
    "annotation_effects"
)

RECORDS: dict[str, tuple[type, str]] = {
    "chains": (Chains, "statistics noise_roots is_diagonal chose_length"),
    "signal": (Signal, "features probability purity tasks"),
    "nested_sets": (NestedSets, "features ends probabilities purities lfsr"),
    # How the data were read.
    "schema": (
        Schema,
        "id na_values not_na decimal other_decimal encoding with_minus_nine annotations variants",
    ),
    "variants": (Variants, "chromosomes positions alleles"),
    "preprocessing": (
        Preprocessing,
        "encoding group_names group_of_feature x_mean x_factor feature_map column_order fitted "
        "y_average y_mean y_scale feature_model n_rows",
    ),
    "encoding": (
        Encoding,
        "targets tasks_named labels vector_target declared_likelihoods columns columns_named "
        "levels impute aside terms exposure",
    ),
    "feature_model": (FeatureModel, "mean std span imputer"),
    "imputer": (Imputer, "factor n_rows"),
    "curve": (Curve, "group place knots values std"),
    "interactions": (Interactions, "group places scaling waves curves slopes size"),
    "random_effect": (RandomEffect, "column place width counts effects variances"),
    "exposure": (Exposure, "place mean"),
    # The weights.
    "gaussian_weights": (GaussianWeights, "mean covariance intercept_variance correction"),
    "covariance": (Covariance, "roots basis spectrum task_basis task_precision"),
    "correction": (Correction, "axes tasks ratios directions"),
    "sampled_weights": (SampledWeights, "draws"),
    "sparse_weights": (SparseWeights, "matrix n_chains n_draws"),
    "independent_weights": (IndependentWeights, "mean variance factor chains"),
    "mean_weights": (MeanWeights, "mean typical_variance"),
    # What lies above them.
    "grid_scales": (GridScales, "variances probabilities task_variance"),
    "sampled_scales": (SampledScales, "sites"),
    "sparse_scales": (SparseScales, "variances cells task_variances sites"),
    "variational_scales": (VariationalScales, "factors residual_variance"),
    "factors": (Factors, "gamma group_covariances loadings latent noise_correlation"),
    "q_gamma": (QGamma, "omega chi phi"),
    "q_gamma_table": (QGammaTable, "edges masses"),
    "q_latent": (QLatent, "mean gain covariance roots"),
    "q_loadings": (QLoadings, "mean covariance"),
    "q_omega": (QGroupCovariance, "dof root"),
    "group_factors": (
        GroupFactors,
        "cavities variances probabilities size tasks roots group_covariances loadings residual "
        "tau background",
    ),
    "cavities": (Cavities, "basis precision linear"),
    "task_rotation": (TaskRotation, "forward backward variances"),
    "q_background": (QBackground, "axes variance response"),
    "axes": (Axes, "features spectrum weights"),
}

DECLARATIONS: dict[str, type] = format1.DECLARATIONS | {"graphical_lasso": priors.GraphicalLasso}


def _table(values: Any, index: Any, columns: Any) -> object:
    import pandas as pd

    return pd.DataFrame(values, list(index), list(columns))


def _preprocessing(**stored: Any) -> object:
    """A model of format 1 that was saved again in this format has no model of its features."""
    if stored["feature_model"] is None:
        stored["feature_model"] = format1.means_of_features(stored["x_mean"])
    return reader(*RECORDS["preprocessing"])(**stored)


def _read_posterior(**stored: Any) -> Fit:
    """This format mixes the selection with the method's estimates, and has only one lfsr."""
    fit = stored["fit"]
    estimates = fit["estimates"]
    widened_std = estimates["widened_std"]
    selection = format2.selection_of(
        estimates["n_copies"],
        estimates["near_copies"],
        lfsr=estimates["lfsr"],
        std=estimates["std"] if widened_std is None else widened_std,
        pip=estimates["pip"],
        explained=estimates["explained"],
        sets=fit["sets"],
        correlations=fit["correlations"],
        signals=fit["signals"],
    )
    return Fit(
        method=stored["method"],
        model=stored["model"],
        status=format1.status_of(stored),
        notices=stored["notices"],
        preprocessing=fit["preprocessing"],
        weights=fit["weights"],
        estimates=Estimates(**{name: estimates[name] for name in ESTIMATES.split()}),
        selection=selection,
        scales=fit["scales"],
        chains=fit["chains"],
        elbo=fit["elbo"],
        schema=fit["schema"],
    )


READERS: dict[str, Any] = {
    **{tag: reader(*record) for tag, record in RECORDS.items()},
    "posterior": _read_posterior,
    "fit": dict,  # this and the next are completed by ``_read_posterior``
    "estimates": dict,
    "preprocessing": _preprocessing,
    **DECLARATIONS,
    "described_prior": priors.DescribedPrior,
    "by_group": lambda parts, default: priors.ByGroup(dict(parts), default),
    "likelihood": format2.read_likelihood,
    "own_likelihood": format2.own_likelihood,
    "pairs": lambda items: dict(items),
    "table": _table,
}
