"""Giving each value of a fit the tag and the field names that the newest format stores."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...models import likelihoods, priors
from ...models._declared_covariances import (
    DescribedCovariance,
    DescribedDistribution,
    is_declared,
    is_distribution,
    is_learnt,
    matrix_of,
)
from ..data.tables import is_frame
from ..posterior.chosen_groups import group_sizes
from ..posterior.fit import Fit
from .document import TaggedRecord
from .format4 import DECLARATIONS, RECORDS

FORMAT_VERSION = 4

_RECORD_TAGS = {record_format.record_type: tag for tag, record_format in RECORDS.items()}
_DECLARATION_TAGS = {declared_type: tag for tag, declared_type in DECLARATIONS.items()}


def _arguments(declaration: Any, declared_type: Any) -> dict[str, object]:
    """Give the arguments from which this dataclass would make the declaration again."""
    names = [field.name for field in dataclasses.fields(declared_type)]
    return {name: getattr(declaration, name) for name in names}


def _built_in_declaration(value: Any) -> TaggedRecord | None:
    """Store a model or a built-in prior by its arguments.

    A subclass of ``Model`` is stored as a ``Model``. A subclass of a prior is a user's prior, which
    its base class would misdescribe.
    """
    candidates = [type(value)] if isinstance(value, priors.Prior) else type(value).__mro__
    for candidate in candidates:
        if candidate in _DECLARATION_TAGS:
            return TaggedRecord(_DECLARATION_TAGS[candidate], _arguments(value, candidate))
    return None


def _likelihood_record(likelihood: likelihoods.Likelihood) -> TaggedRecord:
    name = type(likelihood).__name__
    is_built_in = type(likelihood) is getattr(likelihoods, name, None)
    fields = {
        "name": name,
        "values": _arguments(likelihood, type(likelihood)),
        "description": repr(likelihood),
    }
    return TaggedRecord("likelihood" if is_built_in else "own_likelihood", fields)


def without_code(fit: Fit) -> Fit:
    """Replace the model's distributions and covariances by stand-ins that a file can hold."""
    model = fit.model
    by_group = model.group_covariance
    of_groups = by_group.values() if isinstance(by_group, dict) else [by_group]
    parts = [model.task_covariance, model.noise_prior, model.intercept_prior, *of_groups]
    if not any(map(is_declared, parts)):
        return fit
    names = map(str, fit.preprocessing.group_names)
    size_of_group = dict(zip(names, group_sizes(fit.preprocessing).tolist(), strict=True))

    def described(value: Any, sizes: Iterable[int]) -> Any:
        if is_distribution(value):
            from ...models._numpyro.precisions import describe  # NumPyro is loaded already

            return DescribedDistribution(describe(value))
        if is_learnt(value):
            return DescribedDistribution(repr(value))
        if isinstance(value, priors.Covariance) and not isinstance(value, DescribedCovariance):
            matrices = tuple(np.asarray(matrix_of(value, size)) for size in sizes)
            return DescribedCovariance(description=repr(value), matrices=matrices)
        return value

    if isinstance(by_group, dict):
        by_group = {
            name: described(value, [size_of_group[str(name)]]) for name, value in by_group.items()
        }
    model = dataclasses.replace(
        model,
        task_covariance=described(model.task_covariance, [len(fit.preprocessing.y_mean)]),
        group_covariance=described(by_group, set(size_of_group.values()) - {1}),
        noise_prior=described(model.noise_prior, ()),
        intercept_prior=described(model.intercept_prior, ()),
    )
    return dataclasses.replace(fit, model=model)


def to_record(value: Any) -> object:
    """Give the value's tag and fields, or the value itself if the document can hold that."""
    if tag := _RECORD_TAGS.get(type(value)):
        return TaggedRecord(tag, RECORDS[tag].fields_of(value))
    if declaration := _built_in_declaration(value):
        return declaration
    match value:
        case priors.ByGroup():
            default, *listed_priors = value.parts
            parts = tuple(zip(value.keys, listed_priors, strict=True))
            return TaggedRecord("by_group", {"parts": parts, "default": default})
        case priors.Prior():
            return TaggedRecord("described_prior", {"description": repr(value)})
        case likelihoods.Likelihood():
            return _likelihood_record(value)
        case dict() if not all(isinstance(key, str) for key in value):
            return TaggedRecord("pairs", {"items": tuple(value.items())})
        case _ if is_frame(value):
            labels = {"index": tuple(value.index), "columns": tuple(value.columns)}
            return TaggedRecord("table", {"values": value.to_numpy(float), **labels})
    return value
