"""ARFF files, dense or sparse, with Mulan's XML label list or MEKA's ``-C n``.

No maintained library reads both forms.
"""

import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd

from sbmtl.inference._helpers.memory import require_memory

from .table import Table, tidy

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_FIELD = re.compile(rf"\s*((?:\d+\s+)?(?:{_QUOTED})|[^,]*?)\s*(,|$)")
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(\S.*)", re.IGNORECASE)
_UNTIL_COMMENT = re.compile(rf"(?:{_QUOTED}|[^%])*")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}


def _unquote(token: str) -> str:
    if not re.fullmatch(_QUOTED, token):
        return tidy(token)
    return tidy(re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), token[1:-1]))


def _split(text: str) -> list[str]:
    if "'" not in text and '"' not in text:
        return [token.strip() for token in text.split(",")]
    tokens = []
    for match in _FIELD.finditer(text):
        tokens.append(match[1])
        if not match[2]:
            break
    return tokens


def _attribute(line: str) -> tuple[str, dict[str, int] | str]:
    """The name, and the codes of the levels or else "numeric" or "string"."""
    if not (match := _ATTRIBUTE.fullmatch(line)):
        raise ValueError("expected @attribute NAME TYPE")
    name, kind = _unquote(match[1]), match[2]
    if kind.startswith("{") and kind.endswith("}"):
        return name, {
            level: i for i, level in enumerate(dict.fromkeys(map(_unquote, _split(kind[1:-1]))))
        }
    if re.match("numeric|real|integer", kind, re.IGNORECASE):
        return name, "numeric"
    if re.match("string|date", kind, re.IGNORECASE):
        return name, "string"
    raise ValueError(f"attribute {name!r} has the unsupported type {kind!r}")


def _entries(line: str, n_columns: int) -> list[tuple[int, str]]:
    if not line.startswith("{"):
        if len(tokens := _split(line)) != n_columns:
            raise ValueError(f"{len(tokens)} values, but the header declares {n_columns}")
        return list(enumerate(tokens))
    if not line.endswith("}"):
        raise ValueError("a sparse row must end with }")
    entries = []
    for token in _split(line[1:-1]) if line[1:-1].strip() else []:
        if not (match := re.fullmatch(r"(\d+)\s+(.+)", token)) or int(match[1]) >= n_columns:
            raise ValueError(f"{token!r} is not an index below {n_columns} and a value")
        entries.append((int(match[1]), match[2]))
    return entries


def _number(token: str, name: str, kind: dict[str, int] | str, strings: dict[str, int]) -> float:
    """A value, or the code of a level."""
    if token == "?":
        return np.nan
    if kind == "string":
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
    for name in (stem, re.sub(r"[-_](train|test)$", "", stem)):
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
    try:
        for number, line in lines[:start]:  # noqa: B007
            if line.lower().startswith("@relation"):
                relation = line
            else:
                attributes.append(_attribute(line))
        values = np.zeros((len(lines) - start - 1, len(attributes)))
        for row, (number, line) in zip(values, lines[start + 1 :], strict=True):  # noqa: B007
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
        columns[j] = np.asarray(column, dtype=object) if kind == "string" else column
    names = [name for name, _ in attributes]
    cells = pd.DataFrame(columns, index=[number for number, _ in lines[start + 1 :]])
    count = int(match[1]) if (match := re.search(r"\s-C\s+(-?\d+)", relation)) else 0
    targets = names[:count] if count > 0 else names[count:]
    if not count:
        position = {name: j for j, name in enumerate(names)}
        targets = sorted(_mulan_labels(path), key=lambda name: position.get(name, -1))
    return Table(str(path), cells.set_axis(names, axis=1), default_targets=tuple(targets))
