"""Today's records under the names of the newest format."""

import dataclasses
from typing import Any

from ...models import likelihoods, priors
from ..data.tables import is_frame
from .document import Record
from .format4 import DECLARATIONS, RECORDS

FORMAT_VERSION = 4
_RECORD_TAGS = {kind: tag for tag, (kind, _) in RECORDS.items()}
_DECLARATION_TAGS = {kind: tag for tag, kind in DECLARATIONS.items()}


def _fields(declaration: Any, kind: Any) -> dict[str, object]:
    return {f.name: getattr(declaration, f.name) for f in dataclasses.fields(kind)}


def to_record(value: Any) -> object:
    """Its tag and fields, or the value itself if the container can hold that."""
    if tag := _RECORD_TAGS.get(type(value)):
        return Record(tag, {name: getattr(value, name) for name in RECORDS[tag][1].split()})
    bases = [type(value)] if isinstance(value, priors.Prior) else type(value).__mro__
    for kind in filter(_DECLARATION_TAGS.get, bases):  # a user's prior is not its base class
        return Record(_DECLARATION_TAGS[kind], _fields(value, kind))
    match value:
        case priors.ByGroup():
            parts = tuple(zip(value.keys, value.parts[1:], strict=True))
            return Record("by_group", {"parts": parts, "default": value.parts[0]})
        case priors.Prior():
            return Record("described_prior", {"description": repr(value)})
        case likelihoods.Likelihood():
            name = type(value).__name__
            is_built_in = type(value) is getattr(likelihoods, name, None)
            stored: Any = {
                "name": name,
                "values": _fields(value, value),
                "description": repr(value),
            }
            return Record("likelihood" if is_built_in else "own_likelihood", stored)
        case dict() if not all(isinstance(key, str) for key in value):
            return Record("pairs", {"items": tuple(value.items())})
        case _ if is_frame(value):
            axes = {"index": tuple(value.index), "columns": tuple(value.columns)}
            return Record("table", {"values": value.to_numpy(float), **axes})
    return value
