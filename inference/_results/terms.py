"""What a fit says of its terms: their sizes, the effects of levels, and the curves."""

import dataclasses

import numpy as np

from .._data.encoding import Encoding
from .._data.tables import Matrix
from .._data.terms import AddedTerm, RandomEffect
from .fit import Fit


def term_variance(fit: Fit, features: slice) -> np.ndarray:
    """What a term adds to each task, (P,) in the user's units: the mean of its ⟨W²⟩, in which
    each column counts by its variance, but the levels of a random effect alike.
    """
    record = fit.preprocessing
    assert record.feature_model is not None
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


def open_variance(fit: Fit, inputs: Matrix) -> np.ndarray:
    """Of the linear predictor, n×P: from a new level, and from a curve where it was not seen."""
    encoding = fit.preprocessing.encoding
    variance = np.zeros((inputs.shape[0], len(encoding.tasks)))
    for term, features in encoding.terms_and_features:
        if isinstance(term, RandomEffect) and term.variances is not None:
            variance += term.variances[term.codes(inputs)]
        elif (unknown := term.unknown(inputs)).any():
            variance += np.outer(unknown, term_variance(fit, features))
    return variance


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
    explained = fit.estimates.explained
    noise = fit.estimates.noise.diagonal() if explained is None else explained[:, -1]
    ratio = variance / record.y_scale**2 / record.all_tasks(noise, fill=1.0)
    return dataclasses.replace(
        term,
        basis=None,
        effects=effects if term.expected is None else effects + term.expected,
        expected=None,
        variances=variance / (1 + np.outer(np.append(term.counts, 0), ratio)),
    )


def without_levels(encoding: Encoding, term: RandomEffect) -> Encoding:
    """Every row then has a new level of this tabulated term."""
    assert term.variances is not None
    new = term.variances[-1:]
    levels = tuple(
        () if name == term.column else own
        for name, own in zip(encoding.columns, encoding.levels, strict=True)
    )
    term = dataclasses.replace(term, counts=np.zeros(0), effects=new[:0], variances=new)
    return dataclasses.replace(with_term(encoding, term), levels=levels)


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
