"""Running the screening for the pipeline, and extending its fit to all features."""

import dataclasses
import functools

import numpy as np
from scipy import sparse
from scipy.special import ndtr

from ....models._model import Model
from ...data.imputation import FeatureModel
from ...data.preprocessing import Preprocessing
from ...data.problem import Problem
from ...data.rows import local_rows
from ...data.summary import Summary
from ...numerics.backend import NUMPY
from ...posterior.building import MethodResult
from ...posterior.fit import Fit
from ...posterior.weights import IndependentWeights
from ...refusals import Options
from ...status import Run
from ..groups.result import to_fit
from .reading import Wide
from .rounds import Screened, screen, typical_precisions


def with_excluded_fits(found: Screened) -> Problem:
    """The background of the features outside is then an offset of the working set's rows."""
    setup, q, problem = found.setup, found.outcome.state, found.setup.problem
    record, whole = problem.preprocessing, problem.source.whole
    assert problem.excluded is not None
    assert whole is not None
    fits = setup.fits(q).response.of_features - problem.data.design.response(setup.mean(q))
    offsets = np.asarray(fits / np.sqrt(whole.sample_weights)).T
    whole = whole._replace(offsets=record.all_tasks(offsets) * record.y_scale)
    return dataclasses.replace(
        problem,
        excluded=problem.excluded._replace(fits=np.asarray(fits)),
        source=problem.source._replace(whole=whole, rows=local_rows(whole)),
    )


def whole_record(wide: Wide, part: Preprocessing) -> Preprocessing:
    """The internal covariates are those of the working set's record."""
    moments, covariates, n_features = wide.moments, wide.covariates, len(wide.encoding.features)
    shrunk, n_known = np.setdiff1d(np.arange(n_features), covariates), len(covariates)
    order, factor = np.append(shrunk, covariates), moments.factor
    picks = sparse.eye_array(n_features, format="csc")[:, order]
    slopes = (
        np.linalg.pinv(moments.loadings[:, covariates], rtol=1e-5) @ moments.loadings[:, shrunk]
    )
    of_shrunk = picks[:, : len(shrunk)] - picks[:, len(shrunk) :] @ sparse.csr_array(slopes)
    axes = part.feature_map[:n_known][:, len(part.x_mean) - n_known :]
    kept = of_shrunk @ sparse.diags_array(1.0 * wide.can_act[shrunk])
    group = np.full(n_features, -1)
    group[shrunk] = np.arange(len(shrunk))
    names, summary = wide.encoding.features, Summary(0, 0, moments.n_missing, moments.columns, None)
    return dataclasses.replace(
        part,
        encoding=dataclasses.replace(
            wide.encoding, declared_likelihoods=part.encoding.declared_likelihoods
        ),
        group_names=tuple(names[j] for j in shrunk.tolist()) if n_known else names,
        group_of_feature=group,
        x_mean=moments.columns.mean,
        x_factor=factor,
        feature_map=sparse.csr_array(sparse.hstack([kept, picks[:, len(shrunk) :] @ axes])),
        column_order=order,
        feature_model=FeatureModel.of(summary, n_features),
    )


def _weights(wide: Wide, found: Screened, part: Fit, record: Preprocessing) -> IndependentWeights:
    """Outside the set a weight is its background: for the prior variance u and the cavity (c, h),
    it has the mean u·h and the variance u(1 − uc).
    """
    setup, q, own = found.setup, found.outcome.state, part.weights
    assert isinstance(own, IndependentWeights)
    u = np.outer(setup.background_variances(q.point, q.tasks), wide.moments.weights * wide.can_act)
    left = (1 - u * np.outer(typical_precisions(setup, q), wide.moments.squares)).clip(0)
    mean = np.asarray(q.tasks.backward @ (u * found.scores))
    variance = np.asarray(q.tasks.backward**2 @ (u * left))
    n_set, shrunk = len(found.features), record.column_order[: len(record.group_names)]
    mean[:, found.features] = own.mean[:, :n_set]
    variance[:, found.features] = own.variance[:, :n_set]
    summed = variance @ wide.moments.squares / setup.data.total
    wanted = (part.estimates.fit_variance - own.variance[:, -1]).clip(0)
    return IndependentWeights(
        mean=np.hstack([mean[:, shrunk], own.mean[:, n_set:]]),
        variance=np.hstack([variance[:, shrunk], own.variance[:, n_set:]]),
        factor=wanted / np.where(summed > 0, summed, 1),
        chains=None,
    )


def whole_fit(wide: Wide, found: Screened, part: Fit) -> Fit:
    record = whole_record(wide, part.preprocessing)
    every = np.append(wide.covariates, found.features)
    weights, functionals = _weights(wide, found, part, record), record.weight_functionals()
    std = np.sqrt(weights.variance @ functionals.power(2).T)
    lfsr = ndtr(-np.abs(weights.mean @ functionals.T) / np.where(std > 0, std, 1))
    lfsr[:, record.group_of_feature >= 0] = 0.5  # it is held at zero, but for its background
    pip = 1.0 * (record.group_of_feature < 0) * (record.x_factor > 0)

    def placed(whole: np.ndarray, own: np.ndarray | None) -> np.ndarray:
        assert own is not None
        whole = whole.copy()
        whole[..., found.features] = own[..., len(wide.covariates) :]
        return whole

    estimates = part.estimates._replace(
        std=std,
        lfsr=placed(lfsr, part.estimates.lfsr),
        pip=None if part.estimates.pip is None else placed(pip, part.estimates.pip),
    )
    sets = part.selection.sets or ()
    selection = dataclasses.replace(
        part.selection,
        lfsr=placed(lfsr, part.selection.lfsr),
        std=placed(std, part.selection.std),
        pip=placed(pip, part.selection.pip),
        sets=tuple(own._replace(features=every[own.features]) for own in sets),
    )
    return dataclasses.replace(
        part,
        model=whole_model(wide, part.model),
        preprocessing=record,
        weights=weights,
        estimates=estimates,
        selection=selection,
        scales=None,
    )


def whole_model(wide: Wide, part: Model) -> Model:
    """Give the covariates by feature, and the groups too if a category has several features."""
    encoding, groups = wide.encoding, None
    if len(encoding.features) > len(encoding.columns):
        groups = [encoding.columns[j] for j in encoding.column_of_feature]
    return dataclasses.replace(part, covariates=wide.covariates.tolist() or None, groups=groups)


def run(wide: Wide, start: None, options: Options) -> MethodResult:
    n_rows, n_features = wide.X.shape
    with NUMPY.running(n_rows):
        screened = screen(
            wide.model, wide, wide.backend, options["max_iter"], options["tol"], options["progress"]
        )
        outcome = screened.outcome
        runs = (Run("VI with screening", len(outcome.history), outcome.reason),)
        fit = to_fit(screened.setup, outcome, runs)
    notice = (
        f"With {n_features:,} features, EP would be slow, so this is VI with screening. Every "
        f"feature has a small effect, and only the {len(screened.features):,} likeliest can have a "
        'larger one. To fit all features alike, use method="ep".'
    )
    return MethodResult(
        problem=with_excluded_fits(screened),
        fit=dataclasses.replace(fit, notices=(*wide.notices, notice)),
        extend_to_all_features=functools.partial(whole_fit, wide, screened),
    )
