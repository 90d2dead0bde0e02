"""How one of the package's records, such as a ``Fit``, is stored field by field.

Stored names never change, but the names in the code can. Where they have, ``RENAMED_FIELDS`` maps
one to the other for every format.
"""

from typing import Any, NamedTuple

from ..posterior.groups import GroupFactors, QBackground
from ..posterior.scales import SparseScales
from ..posterior.weights import Correction

# For each class, a map from stored names to the names of today's attributes.
RENAMED_FIELDS: dict[type, dict[str, str]] = {
    GroupFactors: {"cavities": "messages"},
    SparseScales: {"cells": "grid_indices"},
    QBackground: {"axes": "eigenbasis"},
    Correction: {"axes": "eigenvector_indices"},
}


class RecordFormat(NamedTuple):
    """A class, and the stored names of the fields from which it is rebuilt."""

    record_type: type
    stored_names: str  # separated by spaces

    def _attribute_names(self) -> dict[str, str]:
        renamed = RENAMED_FIELDS.get(self.record_type, {})
        return {name: renamed.get(name, name) for name in self.stored_names.split()}

    def read(self, **stored: Any) -> Any:
        """Make the record. Any stored field that is not listed is ignored."""
        names = self._attribute_names()
        return self.record_type(**{attribute: stored[name] for name, attribute in names.items()})

    def fields_of(self, record: object) -> dict[str, object]:
        """Give the values to store, under their stored names."""
        names = self._attribute_names()
        return {name: getattr(record, attribute) for name, attribute in names.items()}

    def with_fields(self, stored_names: str) -> "RecordFormat":
        """Give the format of a later version, which stores these fields too."""
        return self._replace(stored_names=f"{self.stored_names} {stored_names}")
