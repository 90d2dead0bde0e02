"""Format 4: format 3, with a fit's status and its selection as records of their own, and with what
a default file needs in place of the products of the features.

The stored names never change. If a record's names do, its reader maps the stored ones to them.
"""

from typing import Any

from ..posterior.fit import Estimates, Fit, Selection, SelectionSource
from ..status import Reason, Run, Status
from . import format2, format3
from .document import reader

_SELECTION = "source lfsr std pip explained sets correlations signals interval"

_NEW_RECORDS: dict[str, tuple[type, str]] = {
    "fit": (
        Fit,
        "method model status notices preprocessing weights estimates selection scales chains elbo "
        "schema",
    ),
    "status": (Status, "reason n_iter runs message"),
    "run": (Run, "name n_iter reason"),
    "estimates": (Estimates, f"{format3.ESTIMATES} count_variance count_ceiling covariate_weights"),
    "selection": (Selection, _SELECTION),
    "selection_with_copies": (format2.SelectionWithCopies, f"{_SELECTION} n_copies near_copies"),
}

_ADDED_NAMES = {
    "encoding": "level_rows unsaved_levels",
    "feature_model": "predictable",
    "independent_weights": "added_variance size_variance centers",
}

# The fields that are stored as text, each with its enumeration.
_ENUMERATIONS = {"reason": Reason, "source": SelectionSource}

RECORDS: dict[str, tuple[type, str]] = _NEW_RECORDS | {
    tag: (record_type, f"{names} {_ADDED_NAMES.get(tag, '')}")
    for tag, (record_type, names) in format3.RECORDS.items()
}
DECLARATIONS = format3.DECLARATIONS


def _reader_of(tag: str) -> Any:
    def read(**stored: Any) -> object:
        for name in _ENUMERATIONS.keys() & stored.keys():
            stored[name] = _ENUMERATIONS[name](stored[name])
        return reader(*RECORDS[tag])(**stored)

    return read


READERS: dict[str, Any] = format3.READERS | {tag: _reader_of(tag) for tag in RECORDS}
