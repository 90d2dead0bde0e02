"""The container that every format shares: a JSON tree of tagged records, and its arrays.

A node of the tree is a plain JSON value, a list, or an object whose ``type`` is ``"array"``,
``"sparse"``, ``"mapping"`` or the tag of a record. An array's node holds its name and its shape,
and its values are stored beside the tree.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..posterior.fit import Fit

type Arrays = dict[str, np.ndarray]
type Json = Any
type Readers = Mapping[str, Callable[..., object]]  # by tag


class TaggedRecord(NamedTuple):
    """A value as it is stored: a tag, and fields under their stored names."""

    tag: str
    fields: Mapping[str, object]


def checksum(arrays: Arrays) -> str:
    """Hash the arrays in a way that does not depend on the machine's byte order."""
    digest = hashlib.sha256()
    for name in sorted(arrays):
        array = arrays[name]
        digest.update(array.astype(array.dtype.newbyteorder("<")).tobytes())
    return digest.hexdigest()


def _add_array(array: np.ndarray, arrays: Arrays) -> Json:
    """Add a flat copy of the array to ``arrays``, and give the node that refers to it."""
    name = f"array_{len(arrays)}"
    # The order in memory is kept, because BLAS rounds differently in each.
    order: Any = "F" if array.flags.fnc else "C"
    stored_type = np.int8 if array.dtype == bool else None  # netCDF has no Boolean type
    arrays[name] = np.asarray(array.ravel(order), stored_type)
    return {
        "type": "array",
        "name": name,
        "shape": array.shape,
        "dtype": array.dtype.name,
        "order": order,
    }


def pack(fit: Fit, to_record: Callable[[object], object]) -> Arrays:
    """Turn a fit into flat arrays. The one named ``document`` is the JSON text of the tree."""
    arrays: Arrays = {}

    def to_node(value: object) -> Json:
        value = to_record(value)
        match value:
            case TaggedRecord(tag, fields):
                nodes = {name: to_node(field) for name, field in fields.items()}
                return {"type": tag, "fields": nodes}
            case sparse.csr_array():
                parts = (value.data, value.indices, value.indptr), value.shape
                return {"type": "sparse", "parts": to_node(parts)}
            case np.ndarray():
                return _add_array(value, arrays)
            case dict():
                nodes = {key: to_node(item) for key, item in value.items()}
                return {"type": "mapping", "items": nodes}
            case tuple() if set(map(type, value)) <= {str, type(None)}:
                return value  # A genome has too many names to visit one by one.
            case tuple() | list():
                return [to_node(item) for item in value]
            case np.generic():
                value = value.item()
        return value if isinstance(value, str | int | float | None) else str(value)

    document = json.dumps(to_node(fit))
    return arrays | {"document": np.frombuffer(document.encode("ascii"), np.uint8)}


def unpack(arrays: Arrays, readers: Readers) -> Fit:
    """Rebuild a fit, calling each tag's reader with the stored fields as keywords."""

    def from_node(node: Json) -> Any:
        if isinstance(node, list):
            return tuple(map(from_node, node))
        if not isinstance(node, dict):
            return node
        match node["type"]:
            case "array":
                flat = arrays[node["name"]].astype(node["dtype"])
                return flat.reshape(node["shape"], order=node["order"])
            case "sparse":
                return sparse.csr_array(*from_node(node["parts"]))
            case "mapping":
                return {key: from_node(item) for key, item in node["items"].items()}
        fields = {name: from_node(field) for name, field in node["fields"].items()}
        return readers[node["type"]](**fields)

    return from_node(json.loads(arrays["document"].tobytes()))
