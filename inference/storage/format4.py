"""Format 4: format 3, with what a default file needs in place of the products of the features.

The stored names never change. If a record's names do, its reader maps the stored ones to them.
"""

from typing import Any

from . import format3
from .document import reader

_ADDED_NAMES = {
    "estimates": "count_variance count_ceiling interval covariate_weights",
    "encoding": "level_rows unsaved_levels",
    "feature_model": "predictable",
    "independent_weights": "added_variance size_variance centers",
}

RECORDS: dict[str, tuple[type, str]] = {
    tag: (kind, f"{names} {_ADDED_NAMES.get(tag, '')}")
    for tag, (kind, names) in format3.RECORDS.items()
}
DECLARATIONS = format3.DECLARATIONS
READERS: dict[str, Any] = format3.READERS | {tag: reader(*RECORDS[tag]) for tag in _ADDED_NAMES}
