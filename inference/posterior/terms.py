"""What a fit says of its terms: their sizes, the effects of levels, and the curves."""

import dataclasses
import itertools

import numpy as np

from ...models._model import Model, layout_of
from ...models._structure import known_roots
from ..data.encoding import Encoding
from ..data.tables import Matrix
from ..data.terms import AddedTerm, RandomEffect
from .fit import Fit


def term_variance(fit: Fit, features: slice) -> np.ndarray:
    """What a term adds to each task, (P,) in the user's units: the mean of its ⟨W²⟩, in which
    each column counts by its variance, but the levels of a random effect alike.
    """
    record = fit.preprocessing
    mean = fit.weights.mean @ record.weight_functionals()[features].T
    shares = record.feature_model.std[features] ** 2
    shares = np.where(record.encoding.made_by(RandomEffect)[features], shares > 0, shares)
    squares = (mean**2 + fit.estimates.std[:, features] ** 2) @ shares / (shares.sum() or 1)
    return record.all_tasks(squares) * record.y_scale**2


def random_variance(fit: Fit) -> np.ndarray:
    """Of all random effects together, (P,) in the user's units."""
    encoding = fit.preprocessing.encoding
    each = (
        term_variance(fit, features) if term.variances is None else term.variances[-1]
        for term, features in encoding.terms_of(RandomEffect)
    )
    return sum(each, np.zeros(len(encoding.tasks)))


def open_variances(fit: Fit, inputs: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """Give two variances of the linear predictor that the weights do not hold, n×P each.

    The first is due to a new level, or to a curve where it was not seen. The second is that of a
    known level's effect, if the effects are tabulated.
    """
    encoding = fit.preprocessing.encoding
    of_unseen, of_known_levels = np.zeros((2, inputs.shape[0], len(encoding.tasks)))
    for term, features in encoding.terms_and_features:
        if isinstance(term, RandomEffect) and term.variances is not None:
            of_unseen[term.codes(inputs) < 0] += term.variances[-1]
            of_known_levels += term.by_row(term.variances[:-1], inputs)
        elif (unknown := term.unknown(inputs)).any():
            of_unseen += np.outer(unknown, term_variance(fit, features))
    return of_unseen, of_known_levels


def with_term(encoding: Encoding, new: AddedTerm) -> Encoding:
    """In place of that of its group."""
    terms = tuple(new if term.group == new.group else term for term in encoding.terms)
    return dataclasses.replace(encoding, terms=terms)


def tabulated(fit: Fit, term: RandomEffect, features: slice) -> RandomEffect:
    """With each level's effect, and its variance U/(1 + nU/σ²) were the other weights known."""
    if term.variances is not None:
        return term
    record, variance = fit.preprocessing, term_variance(fit, features)
    weights = fit.coef[:, features].T
    effects = weights if term.basis is None else term.basis @ weights
    explained = fit.selection.explained
    noise = fit.estimates.noise.diagonal() if explained is None else explained[:, -1]
    ratio = variance / record.y_scale**2 / record.all_tasks(noise, fill=1.0)
    return dataclasses.replace(
        term,
        basis=None,
        effects=effects if term.expected is None else effects + term.expected,
        expected=None,
        variances=variance / (1 + np.outer(np.append(term.counts, 0), ratio)),
    )


def with_levels(encoding: Encoding, term: RandomEffect, is_kept: np.ndarray) -> Encoding:
    """Keep only some levels of a tabulated random effect. The others then count as new."""
    assert term.variances is not None
    assert term.effects is not None
    levels = list(encoding.levels)
    column = encoding.columns.index(term.column)
    levels[column] = tuple(itertools.compress(levels[column] or (), is_kept))
    term = dataclasses.replace(
        term,
        counts=term.counts[is_kept],
        effects=term.effects[is_kept],
        variances=term.variances[np.append(is_kept, True)],
    )
    return dataclasses.replace(with_term(encoding, term), levels=tuple(levels))


def tabulated_levels(fit: Fit) -> Fit:
    """Tabulate every random effect. The weights of its columns are still to be zeroed."""
    encoding = fit.preprocessing.encoding
    for term, features in encoding.terms_of(RandomEffect):
        encoding = with_term(encoding, tabulated(fit, term, features))
    return fit.with_record(encoding=encoding)


def with_bases_tabulated(fit: Fit) -> Fit:
    """A basis is as large as the data, and holds each level's features."""
    for term, features in fit.preprocessing.encoding.terms_of(RandomEffect):
        if term.basis is not None:
            term = tabulated(fit, term, features)
            fit = fit.with_record(encoding=with_term(fit.preprocessing.encoding, term))
    return fit


def refuse_tabulated(fit: Fit, wanted: str) -> None:
    for term, _ in fit.preprocessing.encoding.terms_of(RandomEffect):
        if term.variances is not None:
            raise ValueError(
                f"This model holds only the mean effect of each {term.column!r}, which is too "
                f"little for {wanted}."
            )


def refuse_unsaved_coordinates(fit: Fit, model: Model, wanted: str) -> None:
    """A known Ω_i is part of the map to internal coordinates, which a default file lacks."""
    layout = layout_of(model, len(fit.preprocessing.x_mean))
    if fit.leaves_out_rows and known_roots(model.group_covariance, layout):
        raise ValueError(
            f"With a known group_covariance, {wanted} needs a model saved with row_level=True."
        )
