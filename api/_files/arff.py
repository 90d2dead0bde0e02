"""This module reads ARFF files, dense or sparse.

The targets are named by Mulan's XML list of labels, or by MEKA's option ``-C n``. No maintained
library reads both forms. ARFF calls a column an *attribute*, and a category *nominal*.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree import ElementTree

import numpy as np
import pandas as pd

from ..inference.memory import require_memory
from .layout import Layout
from .table import Table, tidy
from .text import read_text

# Reading holds about this many copies of the values at once.
_COPIES_OF_VALUES = 3

# Text stands in single or double quotes, within which a backslash escapes the next character.
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ESCAPED_CHARACTERS = {"n": "\n", "t": "\t", "r": "\r"}
# A token is quoted text, a brace or a bare word. Commas and white space both separate tokens.
_TOKEN = re.compile(rf"{_QUOTED}|[{{}}]|[^\s,{{}}]+")
# A comment starts at the first % outside quotes.
_BEFORE_COMMENT = re.compile(rf"(?:{_QUOTED}|[^%])*")
_ATTRIBUTE_LINE = re.compile(
    rf"@attribute\s+(?P<name>{_QUOTED}|[^\s{{]+)\s*(?P<type>\S.*)", re.IGNORECASE
)
# A row can end in its weight, in braces.
_WEIGHTED_ROW = re.compile(r"(?P<row>.*\S)[\s,]*\{\s*(?P<weight>[\d.eE+-]+)\s*\}")
# MEKA's options follow the first colon in the name of the relation.
_MEKA_LABEL_COUNT = re.compile(r":(?:.*\s)?-C\s+(-?\d+)")


class _Line(NamedTuple):
    number: int
    text: str


@dataclasses.dataclass
class _Attribute:
    """An attribute stores each of its values as a float: a number, or the code of a text."""

    name: str
    type: Literal["numeric", "nominal", "string", "date"]
    # A nominal attribute declares its levels. Strings and dates get their codes as they are read.
    codes: dict[str, int]

    def encode(self, token: str) -> float:
        """Give the number that a token is, or the code of its text."""
        if token == "?":
            return np.nan
        try:
            if self.type == "numeric":
                return float(token.strip("'\""))
            if self.type == "nominal":
                return self.codes[token] if token in self.codes else self.codes[_unquote(token)]
        except (KeyError, ValueError):
            expected = "a number" if self.type == "numeric" else "one of its declared levels"
            raise ValueError(f"{token!r} in column {self.name!r} is not {expected}") from None
        return self.codes.setdefault(_unquote(token), len(self.codes))

    def decode(self, values: np.ndarray) -> np.ndarray | pd.Categorical:
        """Turn the stored floats into a column of numbers, categories or text."""
        if self.type == "numeric":
            return values
        codes = np.nan_to_num(values, nan=-1).astype(int)
        column = pd.Categorical.from_codes(codes, list(self.codes))
        return column if self.type == "nominal" else np.asarray(column, dtype=object)


def _unescape(match: re.Match[str]) -> str:
    return _ESCAPED_CHARACTERS.get(match[1], match[1])


def _unquote(token: str) -> str:
    """Give the tidy text of a token, without its quotes and escapes."""
    if re.fullmatch(_QUOTED, token):
        token = re.sub(r"\\(.)", _unescape, token[1:-1])
    return tidy(token)


def _content_lines(text: str) -> list[_Line]:
    """List the lines that hold more than a comment, without their comments."""
    lines = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), start=1):
        if "%" in line and (before_comment := _BEFORE_COMMENT.match(line)):
            line = before_comment[0]
        line = line.strip()
        if line:
            lines.append(_Line(number, line))
    return lines


@contextlib.contextmanager
def _naming_the_line(path: Path, line: _Line) -> Iterator[None]:
    """Add the file and the line to the message of any ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}, line {line.number}: {error}.") from None


def _parse_attribute(line: str) -> _Attribute:
    """Parse a line of the form ``@attribute NAME TYPE``."""
    match = _ATTRIBUTE_LINE.fullmatch(line)
    if not match:
        raise ValueError("expected @attribute NAME TYPE")
    name = _unquote(match["name"])
    declared_type = match["type"]
    if declared_type.startswith("{") and declared_type.endswith("}"):
        levels = dict.fromkeys(map(_unquote, _TOKEN.findall(declared_type[1:-1])))
        return _Attribute(name, "nominal", {level: code for code, level in enumerate(levels)})
    if declared_type.lower().startswith(("numeric", "real", "integer")):
        return _Attribute(name, "numeric", {})
    # A text that a sparse row omits has the code 0, and is empty.
    if declared_type.lower().startswith("string"):
        return _Attribute(name, "string", {"": 0})
    if declared_type.lower().startswith("date"):
        return _Attribute(name, "date", {"": 0})
    raise ValueError(f"attribute {name!r} has the unsupported type {declared_type!r}")


def _parse_header(path: Path, lines: list[_Line]) -> tuple[str, list[_Attribute]]:
    """Give the line that names the relation, and the attributes."""
    relation = ""
    attributes = []
    for line in lines:
        if line.text.lower().startswith("@relation"):
            relation = line.text
        else:
            with _naming_the_line(path, line):
                attributes.append(_parse_attribute(line.text))
    return relation, attributes


def _row_entries(row: str, n_columns: int) -> list[tuple[int, str]]:
    """List the column and the token of each value in a dense or sparse row."""
    tokens = _TOKEN.findall(row)
    if tokens[0] != "{":
        if len(tokens) != n_columns:
            raise ValueError(f"{len(tokens)} values, but the header declares {n_columns}")
        return list(enumerate(tokens))
    indices = tokens[1:-1:2]
    values = tokens[2:-1:2]
    are_columns = all(index.isdigit() and int(index) < n_columns for index in indices)
    if not are_columns or tokens[-1] != "}" or len(indices) != len(values):
        raise ValueError(
            f"a sparse row is pairs of an index below {n_columns} and a value, in braces"
        )
    return list(zip(map(int, indices), values, strict=True))


def _parse_rows(
    path: Path, lines: list[_Line], attributes: list[_Attribute]
) -> tuple[pd.DataFrame, pd.Series | None]:
    """Give the cells, and the rows' weights if any row has one.

    An entry that a sparse row omits is zero, or the first level.
    """
    values = np.zeros((len(lines), len(attributes)))
    weight_by_line = {}
    for row_values, line in zip(values, lines, strict=True):
        with _naming_the_line(path, line):
            row = line.text
            if row.endswith("}") and (weighted := _WEIGHTED_ROW.fullmatch(row)):
                row = weighted["row"]
                weight_by_line[line.number] = float(weighted["weight"])
            for column, token in _row_entries(row, len(attributes)):
                row_values[column] = attributes[column].encode(token)

    # The columns are keyed by position at first, so that a repeated name is not lost.
    columns = {
        position: attribute.decode(values[:, position])
        for position, attribute in enumerate(attributes)
    }
    cells = pd.DataFrame(columns, index=[line.number for line in lines])
    cells = cells.set_axis([attribute.name for attribute in attributes], axis=1)
    if not weight_by_line:
        return cells, None
    return cells, pd.Series(weight_by_line).reindex(cells.index, fill_value=1.0)


def _mulan_labels(path: Path) -> list[str]:
    """List the labels in NAME.xml, if it lies beside NAME.arff or the like of NAME-train.arff."""
    stem = re.sub(r"\.arff(\.gz)?$", "", path.name, flags=re.IGNORECASE)
    dataset_name = re.sub(r"([-_](train|test))?([-_]sparse)?$", "", stem)
    for name in (stem, dataset_name):
        label_file = path.with_name(f"{name}.xml")
        if label_file.is_file():
            try:
                labels = ElementTree.parse(label_file).iterfind(".//{*}label")
            except ElementTree.ParseError as error:
                raise ValueError(f"{label_file} is not valid XML: {error}") from None
            return [tidy(label.get("name", "")) for label in labels]
    return []


def _declared_targets(path: Path, relation: str, names: list[str]) -> list[str]:
    """List the targets. MEKA's ``-C n`` means the first n columns, and ``-C -n`` the last n."""
    match = _MEKA_LABEL_COUNT.search(relation)
    label_count = int(match[1]) if match else 0
    if label_count > 0:
        return names[:label_count]
    if label_count < 0:
        return names[label_count:]
    positions = {name: position for position, name in enumerate(names)}
    return sorted(_mulan_labels(path), key=lambda name: positions.get(name, -1))


def read_arff(path: Path, layout: Layout) -> Table:
    """Read an ARFF file, plain or gzipped."""
    text, notices = read_text(path, layout)
    lines = _content_lines(text)
    data_marker = next((i for i, line in enumerate(lines) if line.text.lower() == "@data"), None)
    if data_marker is None:
        raise ValueError(f"{path} is not an ARFF file: it has no @data line.")
    header_lines = lines[:data_marker]
    data_lines = lines[data_marker + 1 :]
    require_memory(_COPIES_OF_VALUES * len(header_lines) * len(data_lines), f"Reading {path}")

    relation, attributes = _parse_header(path, header_lines)
    cells, sample_weights = _parse_rows(path, data_lines, attributes)
    dates = [attribute.name for attribute in attributes if attribute.type == "date"]
    return Table(
        str(path),
        cells,
        default_targets=tuple(_declared_targets(path, relation, list(cells))),
        notices=tuple(notices),
        unusable_columns=dict.fromkeys(dates, "dates or times"),
        sample_weights=sample_weights,
    )
