"""ARFF files, dense or sparse, with Mulan's XML label list or MEKA's ``-C n``.

No maintained library reads both forms.
"""

import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd

from ..inference.memory import require_memory
from .table import Table, tidy

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_TOKEN = re.compile(rf"{_QUOTED}|[{{}}]|[^\s,{{}}]+")  # commas and white space both separate
_WEIGHT = re.compile(r"(.*\S)[\s,]*\{\s*([\d.eE+-]+)\s*\}")
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(\S.*)", re.IGNORECASE)
_UNTIL_COMMENT = re.compile(rf"(?:{_QUOTED}|[^%])*")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}


def _unquote(token: str) -> str:
    if not re.fullmatch(_QUOTED, token):
        return tidy(token)
    return tidy(re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), token[1:-1]))


def _attribute(line: str) -> tuple[str, dict[str, int] | str]:
    """The name, and the codes of the levels or else "numeric", "string" or "date"."""
    if not (match := _ATTRIBUTE.fullmatch(line)):
        raise ValueError("expected @attribute NAME TYPE")
    name, kind = _unquote(match[1]), match[2]
    if kind.startswith("{") and kind.endswith("}"):
        levels = dict.fromkeys(map(_unquote, _TOKEN.findall(kind[1:-1])))
        return name, {level: i for i, level in enumerate(levels)}
    if not (known := re.match("numeric|real|integer|(string|date)", kind.lower())):
        raise ValueError(f"attribute {name!r} has the unsupported type {kind!r}")
    return name, known[1] or "numeric"


def _entries(line: str, n_columns: int) -> list[tuple[int, str]]:
    tokens = _TOKEN.findall(line)
    if tokens[0] != "{":
        if len(tokens) != n_columns:
            raise ValueError(f"{len(tokens)} values, but the header declares {n_columns}")
        return list(enumerate(tokens))
    indices, values = tokens[1:-1:2], tokens[2:-1:2]
    is_valid = all(index.isdigit() and int(index) < n_columns for index in indices)
    if not is_valid or tokens[-1] != "}" or len(indices) != len(values):
        raise ValueError(
            f"a sparse row is pairs of an index below {n_columns} and a value, in braces"
        )
    return list(zip(map(int, indices), values, strict=True))


def _number(token: str, name: str, kind: dict[str, int] | str, strings: dict[str, int]) -> float:
    """A value, or the code of a level."""
    if token == "?":
        return np.nan
    if kind in ("string", "date"):
        return strings.setdefault(_unquote(token), len(strings))
    try:
        if isinstance(kind, str):
            return float(token.strip("'\""))
        return kind[token] if token in kind else kind[_unquote(token)]
    except (KeyError, ValueError):
        need = "a number" if kind == "numeric" else "one of its declared levels"
        raise ValueError(f"{token!r} in column {name!r} is not {need}") from None


def _mulan_labels(path: Path) -> list[str]:
    stem = re.sub(r"\.arff(\.gz)?$", "", path.name, flags=re.IGNORECASE)
    for name in (stem, re.sub(r"([-_](train|test))?([-_]sparse)?$", "", stem)):
        if (listing := path.with_name(f"{name}.xml")).is_file():
            try:
                nodes = ElementTree.parse(listing).iterfind(".//{*}label")
            except ElementTree.ParseError as error:
                raise ValueError(f"{listing} is not valid XML: {error}") from None
            return [tidy(node.get("name", "")) for node in nodes]
    return []


def read_arff(path: Path, text: str) -> Table:
    """In a sparse row an omitted entry is zero, or the first level."""
    lines = [
        (number, (_UNTIL_COMMENT.match(line)[0] if "%" in line else line).strip())  # type: ignore[index]
        for number, line in enumerate(re.split(r"\r\n?|\n", text), 1)
    ]
    lines = [(number, line) for number, line in lines if line]
    start = next((i for i, (_, line) in enumerate(lines) if line.lower() == "@data"), None)
    if start is None:
        raise ValueError(f"{path} is not an ARFF file: it has no @data line.")
    require_memory(3 * start * (len(lines) - start), f"Reading {path}")
    relation, attributes, strings, number = "", [], {"": 0}, 0
    sample_weights = {}
    try:
        for number, line in lines[:start]:  # noqa: B007
            if line.lower().startswith("@relation"):
                relation = line
            else:
                attributes.append(_attribute(line))
        values = np.zeros((len(lines) - start - 1, len(attributes)))
        for row, (number, line) in zip(values, lines[start + 1 :], strict=True):
            if line.endswith("}") and (weighted := _WEIGHT.fullmatch(line)):
                line, sample_weights[number] = weighted[1], float(weighted[2])
            for j, token in _entries(line, len(attributes)):
                row[j] = _number(token, *attributes[j], strings)
    except ValueError as error:
        raise ValueError(f"{path}, line {number}: {error}.") from None

    columns = {}
    for j, (_, kind) in enumerate(attributes):
        column = values[:, j]
        if kind != "numeric":
            levels = list(kind if isinstance(kind, dict) else strings)
            column = pd.Categorical.from_codes(np.nan_to_num(column, nan=-1).astype(int), levels)
        columns[j] = np.asarray(column, dtype=object) if kind in ("string", "date") else column
    names = [name for name, _ in attributes]
    cells = pd.DataFrame(columns, index=[number for number, _ in lines[start + 1 :]])
    count = int(match[1]) if (match := re.search(r":(?:.*\s)?-C\s+(-?\d+)", relation)) else 0
    targets = names[:count] if count > 0 else names[count:]
    if not count:
        position = {name: j for j, name in enumerate(names)}
        targets = sorted(_mulan_labels(path), key=lambda name: position.get(name, -1))
    return Table(
        str(path),
        cells.set_axis(names, axis=1),
        default_targets=tuple(targets),
        unusable={name: "dates or times" for name, kind in attributes if kind == "date"},
        sample_weights=pd.Series(sample_weights).reindex(cells.index, fill_value=1.0)
        if sample_weights
        else None,
    )
