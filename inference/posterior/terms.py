"""This module reads what a fit says of its terms: curves, interactions and random effects.

A random effect starts as a group of columns, with weights. It is *tabulated* once those weights are
replaced by a table of each level's mean effect and variance. The table of variances has one more
row, for a new level.
"""

import dataclasses
import itertools

import numpy as np

from ...models._model import Model, layout_of
from ...models._structure import known_roots
from ..data.encoding import Encoding
from ..data.kernels import Dependence
from ..data.random_effects import RandomEffectTerm
from ..data.tables import Matrix
from ..data.terms import AddedTerm
from .fit import Fit


def term_variance(fit: Fit, features: slice) -> np.ndarray:
    """Give the variance that the term with these features adds to each task, (P,) in user units.

    It is a weighted mean of the term's ⟨W²⟩. Each column counts in proportion to its variance,
    except that the levels of a random effect count equally.
    """
    preprocessing = fit.preprocessing
    mean = fit.weights.mean @ preprocessing.weight_functionals()[features].T
    second_moments = mean**2 + fit.estimates.std[:, features] ** 2

    column_variances = preprocessing.feature_model.std[features] ** 2
    is_level = preprocessing.encoding.made_by(RandomEffectTerm)[features]
    column_weights = np.where(is_level, column_variances > 0, column_variances)
    variance = second_moments @ column_weights / (column_weights.sum() or 1)
    return preprocessing.all_tasks(variance) * preprocessing.y_scale**2


def random_variance(fit: Fit) -> np.ndarray:
    """Give the variance of the random effects and any dependence, (P,) in the user's units."""
    encoding = fit.preprocessing.encoding
    total = np.zeros(len(encoding.tasks))
    for term, features in encoding.terms_of(RandomEffectTerm):
        total += term_variance(fit, features) if term.variances is None else term.variances[-1]
    for _, features in encoding.terms_of(Dependence):
        total += term_variance(fit, features)
    return total


def variances_beyond_weights(fit: Fit, inputs: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """Give two variances of the linear predictor that the weights do not hold, n×P each.

    The first is due to a new level, or to a curve where it was not seen. The second is that of a
    known level's effect, if the effects are tabulated.
    """
    encoding = fit.preprocessing.encoding
    shape = (inputs.shape[0], len(encoding.tasks))
    from_unseen = np.zeros(shape)
    from_known_levels = np.zeros(shape)
    for term, features in encoding.terms_and_features:
        if isinstance(term, RandomEffectTerm) and term.variances is not None:
            from_unseen += np.outer(term.omitted_variance(inputs), term.variances[-1])
            from_known_levels += term.by_row(term.variances[:-1], inputs, power=2)
        else:
            multiples = term.omitted_variance(inputs)
            if multiples.any():
                from_unseen += np.outer(multiples, term_variance(fit, features))
    return from_unseen, from_known_levels


def with_term(encoding: Encoding, new_term: AddedTerm) -> Encoding:
    """Put a term in place of the term that has the same group."""
    terms = tuple(new_term if term.group == new_term.group else term for term in encoding.terms)
    return dataclasses.replace(encoding, terms=terms)


def _tabulated(fit: Fit, term: RandomEffectTerm, features: slice) -> RandomEffectTerm:
    """Tabulate a random effect, unless that is done already.

    With U for the variance between levels and σ² for that of the noise, the effect of a level with
    n rows gets the variance U/(1 + nU/σ²). That would be exact if the other weights were known.
    Under a known covariance, the weights of the columns are taken as independent instead.
    """
    if term.variances is not None:
        return term

    weights = fit.coef[:, features].T
    effects = weights if term.basis is None else term.basis @ weights
    if term.expected is not None:
        effects = effects + term.expected

    preprocessing = fit.preprocessing
    explained = fit.selection.explained
    noise = fit.estimates.noise.diagonal() if explained is None else explained[:, -1]
    between_levels = term_variance(fit, features)
    standardized_between_levels = between_levels / preprocessing.y_scale**2
    ratio_to_noise = standardized_between_levels / preprocessing.all_tasks(noise, fill=1.0)
    n_rows = np.append(term.counts, 0)  # a new level has none
    variances = between_levels / (1 + np.outer(n_rows, ratio_to_noise))
    if term.unexplained is not None:
        assert term.basis is not None
        weight_variances = preprocessing.user_scale(fit.estimates.std)[:, features].T ** 2
        variances[:-1] = term.basis**2 @ weight_variances
        variances[:-1] += np.outer(term.unexplained, between_levels)
    return dataclasses.replace(
        term, basis=None, effects=effects, expected=None, variances=variances, unexplained=None
    )


def with_random_effects_tabulated(fit: Fit) -> Fit:
    """Tabulate every random effect. The caller must still set its columns' weights to zero."""
    encoding = fit.preprocessing.encoding
    for term, features in encoding.terms_of(RandomEffectTerm):
        encoding = with_term(encoding, _tabulated(fit, term, features))
    return fit.with_preprocessing(encoding=encoding)


def with_bases_tabulated(fit: Fit) -> Fit:
    """Tabulate the random effects whose columns are combinations of very many levels.

    The basis of those combinations is not kept, because it is as large as the data and holds each
    level's features.
    """
    for term, features in fit.preprocessing.encoding.terms_of(RandomEffectTerm):
        if term.expected is not None:
            encoding = with_term(fit.preprocessing.encoding, _tabulated(fit, term, features))
            fit = fit.with_preprocessing(encoding=encoding)
    return fit


def with_levels(encoding: Encoding, name: str, is_kept: np.ndarray) -> Encoding:
    """Keep only some levels of a column's tabulated terms. The dropped levels then count as new."""
    for term, _ in encoding.terms_of(RandomEffectTerm):
        if term.column != name:
            continue
        assert term.variances is not None
        assert term.effects is not None
        kept_term = dataclasses.replace(
            term,
            counts=term.counts[is_kept],
            effects=term.effects[is_kept],
            variances=term.variances[np.append(is_kept, True)],
        )
        encoding = with_term(encoding, kept_term)
    column = encoding.columns.index(name)
    levels = list(encoding.levels)
    levels[column] = tuple(itertools.compress(levels[column] or (), is_kept))
    return dataclasses.replace(encoding, levels=tuple(levels))


def refuse_tabulated(fit: Fit, purpose: str) -> None:
    """Raise an error if a random effect is tabulated. ``purpose`` is what needs its weights."""
    for term, _ in fit.preprocessing.encoding.terms_of(RandomEffectTerm):
        if term.variances is not None:
            raise ValueError(
                f"This model holds only the mean effect of each {term.column!r}, which is too "
                f"little for {purpose}."
            )


def refuse_unsaved_coordinates(fit: Fit, model: Model, purpose: str) -> None:
    """Raise an error if ``purpose`` needs internal coordinates that were not saved.

    A known Ω_i is part of the map to internal coordinates, and a default file lacks that map.
    """
    layout = layout_of(model, len(fit.preprocessing.x_mean))
    if fit.leaves_out_rows and known_roots(model.group_covariance, layout):
        raise ValueError(
            f"With a known group_covariance, {purpose} needs a model saved with row_level=True."
        )
