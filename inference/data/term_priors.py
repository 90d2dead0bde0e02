"""The priors of the terms' groups, which teach nothing to that of the features."""

import dataclasses
from collections.abc import Sequence

from ...models._layout import Label, number_groups
from ...models._model import Model, has_terms
from ...models._structure import CURVE, INTERACTIONS, RANDOM_EFFECT, is_term, weights_by_group
from ...models.priors import ByGroup, GraphicalLasso, Prior, VarianceGamma, family_of

_HALF_NORMAL = VarianceGamma(omega=-0.5)
"""Of a group's standard deviation, with a scale that is learnt."""


def _parts(prior: Prior) -> tuple[dict[tuple[Label, ...], Prior], Prior]:
    if not isinstance(prior, ByGroup):
        return {}, prior
    return dict(zip(prior.keys, prior.parts[1:], strict=True)), prior.parts[0]


def with_term_priors(model: Model, labels: Sequence[Label], covariates: Sequence[int]) -> Model:
    """The curves have a copy of the features' prior. The other terms are never sparse.

    A prior that is improper, or couples its groups, is that of all groups.
    """
    groups = list(filter(is_term, dict.fromkeys(labels))) if has_terms(model) else []
    if not groups:
        return model
    if model.annotations is not None or isinstance(model.group_covariance, GraphicalLasso):
        raise ValueError(
            "smooth and random_effects cannot be used with annotations, or with "
            "group_covariance=GraphicalLasso()."
        )
    names = number_groups([label for label in labels if not is_term(label)], covariates)[0]
    if (weights := weights_by_group(model.prior_weights, names)) is not None:
        model = dataclasses.replace(model, prior_weights=dict(zip(names, weights, strict=True)))
    if family_of(model.prior) in ("improper", "coupled"):
        return model
    parts, default = _parts(model.prior)
    for ending, prior in [(CURVE, default), (INTERACTIONS, _HALF_NORMAL)]:
        if own := tuple(group for group in groups if str(group).endswith(ending)):
            parts[own] = prior
    parts |= {(group,): _HALF_NORMAL for group in groups if str(group).endswith(RANDOM_EFFECT)}
    return dataclasses.replace(model, prior=ByGroup(parts, default))


def without_term_priors(model: Model) -> Model:
    """Prepare a fit's model for other rows, whose terms get their priors afresh."""
    if not has_terms(model) or model.groups is None or not any(map(is_term, model.groups)):
        return model
    names = number_groups(model.groups, model.covariates or ())[0]
    parts, default = _parts(model.prior)
    parts = {keys: part for keys, part in parts.items() if not is_term(keys[0])}
    weights = None
    if (every := weights_by_group(model.prior_weights, names)) is not None:
        weights = {name: own for name, own in zip(names, every, strict=True) if not is_term(name)}
    return dataclasses.replace(
        model,
        prior=ByGroup(parts, default) if parts else default,
        prior_weights=weights,
    )
