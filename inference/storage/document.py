"""The container that every format shares: a JSON tree of tagged records, and its arrays."""

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..posterior.fit import Fit

type Arrays = dict[str, np.ndarray]
type Json = Any


class Record(NamedTuple):
    """A value under its stored tag and field names."""

    tag: str
    fields: dict[str, object]


def reader(make: Callable[..., object], names: str) -> Callable[..., object]:
    """For a record whose stored fields are today's keywords too."""
    return lambda **stored: make(**{name: stored[name] for name in names.split()})


def checksum(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(arrays[name].astype(arrays[name].dtype.newbyteorder("<")).tobytes())
    return digest.hexdigest()


def pack(root: object, to_record: Callable[[object], object]) -> Arrays:
    """Flat arrays, of which ``document`` is the JSON text that refers to the others."""
    arrays: Arrays = {}

    def write(value: object) -> Json:
        match value := to_record(value):
            case Record(tag, fields):
                return {"type": tag, "fields": {name: write(v) for name, v in fields.items()}}
            case sparse.csr_array():
                parts = (value.data, value.indices, value.indptr), value.shape
                return {"type": "sparse", "parts": write(parts)}
            case np.ndarray():
                name, stored = f"array_{len(arrays)}", np.int8 if value.dtype == bool else None
                order: Any = "F" if value.flags.fnc else "C"  # BLAS rounds differently in each
                arrays[name] = np.asarray(value.ravel(order), stored)
                layout = {"shape": value.shape, "dtype": value.dtype.name, "order": order}
                return {"type": "array", "name": name, **layout}
            case dict():
                return {"type": "mapping", "items": {key: write(v) for key, v in value.items()}}
            case tuple() if set(map(type, value)) <= {str, type(None)}:  # a genome has many names
                return value
            case tuple() | list():
                return list(map(write, value))
        value = value.item() if isinstance(value, np.generic) else value
        return value if isinstance(value, str | int | float | None) else str(value)

    document = json.dumps(write(root))
    return arrays | {"document": np.frombuffer(document.encode("ascii"), np.uint8)}


def unpack(arrays: Arrays, readers: Mapping[str, Callable[..., object]]) -> Fit:
    """Rebuild the tree, calling each tag's reader with the stored fields as keywords."""

    def read(node: Json) -> Any:
        if isinstance(node, list):
            return tuple(map(read, node))
        if not isinstance(node, dict):
            return node
        match node["type"]:
            case "array":
                flat = arrays[node["name"]].astype(node["dtype"])
                return flat.reshape(node["shape"], order=node["order"])
            case "sparse":
                return sparse.csr_array(*read(node["parts"]))
            case "mapping":
                return {key: read(item) for key, item in node["items"].items()}
        return readers[node["type"]](**{name: read(v) for name, v in node["fields"].items()})

    return read(json.loads(arrays["document"].tobytes()))
