"""The reader of format 3, which stores each record under a tag, field by field.

The tags and the stored names are those in quotes here, and they never change. Two stored fields,
``internal_variances`` and ``largest_leverage``, served only the writer, and are not read.
"""

from typing import Any

import numpy as np

from ...models import priors
from ..conditionals.background import Eigenbasis
from ..data.curves import Curve
from ..data.encoding import Encoding
from ..data.imputation import FeatureModel, Imputer
from ..data.kernels import FourierColumns, Interactions
from ..data.preprocessing import Preprocessing
from ..data.random_effects import RandomEffectTerm
from ..data.terms import Exposure
from ..numerics.solver import Covariance, TaskRotation
from ..posterior.factors import Factors, QGamma, QGammaTable, QGroupCovariance, QLatent, QLoadings
from ..posterior.fit import Chains, Estimates, Fit, NestedSets, Signal
from ..posterior.groups import GroupFactors, LikelihoodMessages, QBackground
from ..posterior.scales import GridScales, SampledScales, SparseScales, VariationalScales
from ..posterior.schema import Schema, Variants
from ..posterior.weights import (
    Correction,
    GaussianWeights,
    IndependentWeights,
    MeanWeights,
    SampledWeights,
    SparseWeights,
)
from . import format1, format2
from .records import RecordFormat

ESTIMATES = RecordFormat(
    Estimates,
    "std lfsr task_covariance noise fit_variance lfsr_counts_zero noise_dof pip shared_noise "
    "annotation_effects",
)

RECORDS: dict[str, RecordFormat] = {
    "chains": RecordFormat(Chains, "statistics noise_roots is_diagonal chose_length"),
    "signal": RecordFormat(Signal, "features probability purity tasks"),
    "nested_sets": RecordFormat(NestedSets, "features ends probabilities purities lfsr"),
    # How the data were read.
    "schema": RecordFormat(
        Schema,
        "id na_values not_na decimal other_decimal encoding with_minus_nine annotations variants",
    ),
    "variants": RecordFormat(Variants, "chromosomes positions alleles"),
    "preprocessing": RecordFormat(
        Preprocessing,
        "encoding group_names group_of_feature x_mean x_factor feature_map column_order fitted "
        "y_average y_mean y_scale feature_model n_rows",
    ),
    "encoding": RecordFormat(
        Encoding,
        "targets tasks_named labels vector_target declared_likelihoods columns columns_named "
        "levels impute aside terms exposure",
    ),
    "feature_model": RecordFormat(FeatureModel, "mean std span imputer"),
    "imputer": RecordFormat(Imputer, "factor n_rows"),
    "curve": RecordFormat(Curve, "group place knots values std"),
    "random_effect": RecordFormat(RandomEffectTerm, "column place width counts effects variances"),
    "exposure": RecordFormat(Exposure, "place mean"),
    # The weights.
    "gaussian_weights": RecordFormat(
        GaussianWeights, "mean covariance intercept_variance correction"
    ),
    "covariance": RecordFormat(Covariance, "roots basis spectrum task_basis task_precision"),
    "correction": RecordFormat(Correction, "axes tasks ratios directions"),
    "sampled_weights": RecordFormat(SampledWeights, "draws"),
    "sparse_weights": RecordFormat(SparseWeights, "matrix n_chains n_draws"),
    "independent_weights": RecordFormat(IndependentWeights, "mean variance factor chains"),
    "mean_weights": RecordFormat(MeanWeights, "mean typical_variance"),
    # The variances and covariances of the weights.
    "grid_scales": RecordFormat(GridScales, "variances probabilities task_variance"),
    "sampled_scales": RecordFormat(SampledScales, "sites"),
    "sparse_scales": RecordFormat(SparseScales, "variances cells task_variances sites"),
    "variational_scales": RecordFormat(VariationalScales, "factors residual_variance"),
    "factors": RecordFormat(Factors, "gamma group_covariances loadings latent noise_correlation"),
    "q_gamma": RecordFormat(QGamma, "omega chi phi"),
    "q_gamma_table": RecordFormat(QGammaTable, "edges masses"),
    "q_latent": RecordFormat(QLatent, "mean gain covariance roots"),
    "q_loadings": RecordFormat(QLoadings, "mean covariance"),
    "q_omega": RecordFormat(QGroupCovariance, "dof root"),
    "group_factors": RecordFormat(
        GroupFactors,
        "cavities variances probabilities size tasks roots group_covariances loadings residual "
        "tau background",
    ),
    "cavities": RecordFormat(LikelihoodMessages, "basis precision linear"),
    "task_rotation": RecordFormat(TaskRotation, "forward backward variances"),
    "q_background": RecordFormat(QBackground, "axes variance response"),
    "axes": RecordFormat(Eigenbasis, "features spectrum weights"),
}

DECLARATIONS: dict[str, type] = format1.DECLARATIONS | {"graphical_lasso": priors.GraphicalLasso}


def _table(values: Any, index: Any, columns: Any) -> object:
    import pandas as pd

    return pd.DataFrame(values, list(index), list(columns))


def _preprocessing(**stored: Any) -> object:
    """A model of format 1 that was saved again in this format has no model of its features."""
    if stored["feature_model"] is None:
        stored["feature_model"] = format1.means_of_features(stored["x_mean"])
    return RECORDS["preprocessing"].read(**stored)


def _interactions(
    group: str,
    places: np.ndarray,
    scaling: np.ndarray,
    waves: np.ndarray,
    curves: tuple[Curve, ...],
    slopes: np.ndarray,
    size: float,
) -> Interactions:
    """Read interactions whose columns are cos(zᵀω + φ), for clipped, standardised features z.

    ``waves`` holds the frequencies ω, and in a last row the phases φ.
    """
    mean, std, *limits = scaling
    phases = waves[-1]
    basis = np.vstack([np.diag(np.cos(phases)), -np.diag(np.sin(phases))]) / size
    return Interactions(
        group=group,
        places=places,
        scaling=scaling,
        knots=np.transpose(limits),
        knot_values=np.transpose((limits - mean) / std),
        fourier=FourierColumns(waves[:-1], basis),
        curves=curves,
        main_effects=slopes / size,
    )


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
        estimates=ESTIMATES.read(**estimates),
        selection=selection,
        scales=fit["scales"],
        chains=fit["chains"],
        elbo=fit["elbo"],
        schema=fit["schema"],
    )


READERS: dict[str, Any] = {
    **{tag: record_format.read for tag, record_format in RECORDS.items()},
    "posterior": _read_posterior,
    "interactions": _interactions,
    # The next two stay as they are stored, until ``_read_posterior`` completes them.
    "fit": dict,
    "estimates": dict,
    "preprocessing": _preprocessing,
    **DECLARATIONS,
    "described_prior": priors.DescribedPrior,
    "by_group": lambda parts, default: priors.ByGroup(dict(parts), default),
    "likelihood": format2.read_likelihood,
    "own_likelihood": format2.read_user_likelihood,
    "pairs": lambda items: dict(items),
    "table": _table,
}
