"""This module gives the terms' groups their own priors, so they do not affect the features'."""

import dataclasses
from collections.abc import Sequence

from ...models._layout import Label, number_groups
from ...models._model import Model, has_terms
from ...models._structure import CURVE, is_dense_term, is_term, weights_by_group
from ...models.priors import ByGroup, GraphicalLasso, Prior, VarianceGamma, family_of

# This is a half-normal prior on a group's standard deviation, with a scale that is learnt.
_HALF_NORMAL = VarianceGamma(omega=-0.5)

# Each key is a set of groups that share one prior, and so share its learnt parameters.
type _PriorsByGroups = dict[tuple[Label, ...], Prior]


def _split_prior(prior: Prior) -> tuple[_PriorsByGroups, Prior]:
    """Give the priors that are declared for particular groups, and the prior of all the others."""
    if not isinstance(prior, ByGroup):
        return {}, prior
    default, *particular_priors = prior.parts
    return dict(zip(prior.keys, particular_priors, strict=True)), default


def _with_named_prior_weights(
    model: Model, labels: Sequence[Label], covariates: Sequence[int]
) -> Model:
    """Key the model's prior weights by group name, as the terms add groups that they omit."""
    if model.prior_weights is None:
        return model
    feature_labels = [label for label in labels if not is_term(label)]
    names, _ = number_groups(feature_labels, covariates)
    weights = weights_by_group(model.prior_weights, names)
    assert weights is not None
    return dataclasses.replace(model, prior_weights=dict(zip(names, weights, strict=True)))


def with_term_priors(model: Model, labels: Sequence[Label], covariates: Sequence[int]) -> Model:
    """Add the priors of the terms to a model. ``labels`` names the group of each feature.

    Products have the features' prior, and the curves share a copy of it. The other terms are never
    sparse. But if the features' prior is improper, or couples its groups, it applies to all.
    """
    if not has_terms(model):
        return model
    groups, _ = number_groups(labels, covariates)
    term_groups = [group for group in groups if is_term(group)]
    if not term_groups:
        return model
    if model.annotations is not None or isinstance(model.group_covariance, GraphicalLasso):
        raise ValueError(
            "smooth, interactions, dependence and random_effects cannot be used with annotations, "
            "or with group_covariance=GraphicalLasso()."
        )
    model = _with_named_prior_weights(model, labels, covariates)
    if family_of(model.prior) in ("improper", "coupled"):
        return model

    priors, default = _split_prior(model.prior)
    if curves := tuple(group for group in term_groups if str(group).endswith(CURVE)):
        priors[curves] = default
    for dense_term in filter(is_dense_term, term_groups):
        priors[(dense_term,)] = _HALF_NORMAL
    if all(is_dense_term(group) or group in curves for group in groups):
        _, default = priors.popitem()  # No feature is left to use the declared prior.
    return dataclasses.replace(model, prior=ByGroup(priors, default) if priors else default)


def without_term_priors(model: Model) -> Model:
    """Prepare a fit's model for other rows, whose terms get their priors afresh."""
    if not has_terms(model) or model.groups is None or not any(map(is_term, model.groups)):
        return model
    priors, default = _split_prior(model.prior)
    feature_priors = {groups: prior for groups, prior in priors.items() if not is_term(groups[0])}

    names, _ = number_groups(model.groups, model.covariates or ())
    weights = weights_by_group(model.prior_weights, names)
    feature_weights = None
    if weights is not None:
        feature_weights = {
            name: weight for name, weight in zip(names, weights, strict=True) if not is_term(name)
        }
    return dataclasses.replace(
        model,
        prior=ByGroup(feature_priors, default) if feature_priors else default,
        prior_weights=feature_weights,
    )
