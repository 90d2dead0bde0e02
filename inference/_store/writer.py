"""Today's records under their stored names."""

import dataclasses
from typing import Any

from ...models import likelihoods, priors
from ...models._model import Model
from ...models.likelihoods import Likelihood
from .._data.imputation import FeatureModel
from .._data.preprocessing import Preprocessing
from .._data.terms import Curve, Interactions, Term
from .._results.factors import GroupCovariances, QGammaTable
from .._results.fit import Fit
from .._results.groups import GroupFactors
from .._results.scales import GridScales, SampledScales, SparseScales, VariationalScales
from .._results.weights import (
    GaussianWeights,
    IndependentWeights,
    MeanWeights,
    SampledWeights,
    SparseWeights,
    Weights,
)
from .document import Record, Saved

FORMAT_VERSION = 3


def _record(tag: str, value: object, names: str, **more: object) -> Record:
    """``names`` lists the attributes that are stored as they are, under their own names."""
    return Record(tag, {name: getattr(value, name) for name in names.split()} | more)


def _declaration(tag: str, value: Model | priors.Declaration, **nested: object) -> Record:
    return Record(tag, {f.name: getattr(value, f.name) for f in dataclasses.fields(value)} | nested)


def _prior(prior: priors.Prior) -> Record:
    if isinstance(prior, priors.ByGroup):
        return Record("by_group", {"keys": prior.keys, "parts": tuple(map(_prior, prior.parts))})
    for tag, variant in priors.BUILT_IN.items():
        if type(prior) is variant:
            return _declaration(tag, prior)
    return Record("described_prior", {"description": repr(prior)})


def _likelihood(given: object) -> object:
    """A name, a kind, or a tuple of those."""
    if isinstance(given, tuple):
        return tuple(map(_likelihood, given))
    if not isinstance(given, Likelihood):
        return given
    values = {field.name: getattr(given, field.name) for field in dataclasses.fields(given)}
    name = type(given).__name__
    tag = "likelihood" if type(given) is getattr(likelihoods, name, None) else "own_likelihood"
    return Record(tag, {"name": name, "values": values, "description": repr(given)})


def _covariance(given: object) -> object:
    if isinstance(given, dict):
        return Record("known_covariances", {"items": tuple(given.items())})
    if isinstance(given, priors.InverseWishart):
        return _declaration("inverse_wishart", given)
    if isinstance(given, priors.GraphicalLasso):
        return _declaration("graphical_lasso", given)
    return given


def _annotations(given: Any) -> object:
    if not hasattr(given, "columns"):
        return given
    axes = {"index": tuple(given.index), "columns": tuple(given.columns)}
    return Record("table", {"values": given.to_numpy(float), **axes})


def _model(model: Model) -> Record:
    return _declaration(
        "model",
        model,
        prior=_prior(model.prior),
        group_covariance=_covariance(model.group_covariance),
        task_covariance=_covariance(model.task_covariance),
        annotations=_annotations(model.annotations),
        likelihood=_likelihood(model.likelihood),
    )


def _term(term: Term) -> Record:
    if isinstance(term, Curve):
        return _record("curve", term, "group place knots values std")
    if isinstance(term, Interactions):
        curves = tuple(map(_term, term.curves))
        return _record(
            "interactions", term, "group places scaling waves slopes size", curves=curves
        )
    return _record("random_effect", term, "column place width counts effects variances")


def _preprocessing(record: Preprocessing) -> Record:
    encoding = "columns columns_named levels tasks_named labels vector_target impute"
    exposure = record.encoding.exposure
    return _record(
        "preprocessing",
        record,
        "group_names group_of_feature x_mean x_factor column_order fitted y_average y_mean y_scale",
        encoding=_record(
            "encoding",
            record.encoding,
            encoding,
            tasks=record.encoding.targets,
            likelihoods=_likelihood(record.encoding.kinds),
            aside=record.encoding.aside,
            terms=tuple(map(_term, record.encoding.terms)),
            exposure=exposure and _record("exposure", exposure, "place mean"),
        ),
        mixing=record.feature_map,
        internal_variances=record.internal_variances,
        largest_leverage=record.largest_leverage,
        n_rows=record.n_rows,
    )


def _feature_model(model: FeatureModel | None) -> Record | None:
    if model is None:
        return None
    imputer = None if model.imputer is None else _record("imputer", model.imputer, "factor n_rows")
    return _record("feature_model", model, "mean std span", imputer=imputer)


def _weights(weights: Weights) -> Record:
    match weights:
        case GaussianWeights():
            names = "roots basis spectrum task_basis task_precision"
            covariance = _record("covariance", weights.covariance, names)
            correction = weights.correction and _record(
                "correction", weights.correction, "axes tasks ratios directions"
            )
            return _record(
                "gaussian_weights",
                weights,
                "mean",
                offset_variance=weights.intercept_variance,
                covariance=covariance,
                correction=correction,
            )
        case SampledWeights():
            return _record("sampled_weights", weights, "draws")
        case SparseWeights():
            return _record("sparse_weights", weights, "matrix n_chains n_draws")
        case IndependentWeights():
            return _record("independent_weights", weights, "mean variance factor chains")
        case MeanWeights():
            return _record("mean_weights", weights, "mean typical_variance")
    raise TypeError(f"The file format has no place for {type(weights).__name__}.")


def _omegas(factors: GroupCovariances) -> tuple[Record | None, ...]:
    return tuple(None if q is None else _record("q_omega", q, "dof root") for q in factors)


def _group_factors(q: GroupFactors) -> Record:
    background = q.background and _record(
        "q_background",
        q.background,
        "variance response",
        axes=_record("axes", q.background.axes, "features spectrum weights"),
    )
    return _record(
        "group_factors",
        q,
        "variances probabilities size roots residual tau",
        cavities=tuple(_record("cavities", own, "basis precision linear") for own in q.cavities),
        tasks=_record("task_rotation", q.tasks, "forward backward variances"),
        group_covariances=_omegas(q.group_covariances),
        loadings=_record("q_loadings", q.loadings, "mean covariance"),
        background=background,
    )


def _scales(fit: Fit) -> Record | None:
    match fit.scales:
        case None:
            return None
        case GridScales():
            return _record("grid_scales", fit.scales, "variances probabilities task_variance")
        case GroupFactors():
            return _group_factors(fit.scales)
        case SampledScales(sites):
            return _record("sampled_scales", fit.chains, "statistics noise_roots", sites=sites)
        case SparseScales():
            chains = _record(
                "chains", fit.chains, "statistics noise_roots is_diagonal chose_length"
            )
            names = "variances cells task_variances sites"
            return _record("sparse_scales", fit.scales, names, chains=chains)
        case VariationalScales(factors):
            return _record(
                "variational_scales",
                fit.scales,
                "residual_variance",
                noise_correlation=factors.noise_correlation,
                gamma=_record("q_gamma_table", factors.gamma, "edges masses")
                if isinstance(factors.gamma, QGammaTable)
                else _record("q_gamma", factors.gamma, "omega chi phi"),
                omegas=_omegas(factors.group_covariances),
                loadings=_record("q_loadings", factors.loadings, "mean covariance"),
                latent=_record("q_latent", factors.latent, "mean gain covariance roots"),
            )
    raise TypeError(f"The file format has no place for {type(fit.scales).__name__}.")


def _signals(fit: Fit) -> tuple[object, ...] | None:
    if fit.signals is None:
        return None
    names = "features probability purity tasks"
    return tuple(
        (coverage, tuple(_record("signal", signal, names) for signal in signals))
        for coverage, signals in fit.signals.items()
    )


def to_record(saved: Saved) -> Record:
    fit = saved.fit
    return _record(
        "posterior",
        saved,
        "method converged n_iter notices",
        model=_model(saved.model),
        _record=_preprocessing(fit.preprocessing),
        _weights=_weights(fit.weights),
        _scales=_scales(fit),
        _estimates=_record(
            "estimates",
            fit.estimates,
            "std lfsr task_covariance noise fit_variance noise_dof n_copies near_copies pip",
            annotation_effects=fit.estimates.annotation_effects,
            shared_noise=fit.estimates.shared_noise,
            widened_std=fit.estimates.widened_std,
            explained=fit.estimates.explained,
        ),
        _elbo=fit.elbo,
        correlations=fit.correlations,
        signals=_signals(fit),
        sets=None
        if fit.sets is None
        else tuple(
            _record("nested_sets", own, "features ends probabilities purities lfsr")
            for own in fit.sets
        ),
        schema=_record(
            "schema",
            fit.schema,
            "id na_values not_na decimal other_decimal encoding with_minus_nine annotations",
            variants=fit.schema.variants
            and _record("variants", fit.schema.variants, "chromosomes positions alleles"),
        ),
        feature_model=_feature_model(fit.preprocessing.feature_model),
    )
