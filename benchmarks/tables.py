"""Save the benchmarks' tables, each in a file, and copy them into the manual.

    python benchmarks/tables.py

A page of the manual shows a table between the lines ``<!-- results: NAME -->`` and
``<!-- end -->``. The command rewrites whatever lies between them.
"""

import importlib.metadata
import json
import os
import platform
import re
from collections.abc import Iterable
from pathlib import Path

RESULTS_FOLDER = Path(__file__).parent / "results"
MANUAL_PAGES = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
# The versions of these packages are saved with each table.
RECORDED_PACKAGES = ("sbmtl", "numpy", "scipy", "jax", "numpyro", "scikit-learn")
TABLE_IN_PAGE = re.compile(
    r"(?P<opening><!-- results: (?P<name>\S+) -->\n).*?(?P<closing><!-- end -->)", re.DOTALL
)


def _markdown_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cells) + " |\n"


def _describe_environment() -> dict[str, str]:
    """Describe the machine, and the versions of Python and of the main packages."""
    versions = {name: importlib.metadata.version(name) for name in RECORDED_PACKAGES}
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    return {"machine": machine, "python": platform.python_version(), **versions}


class Table:
    """A table of results, which prints and saves each row as it is added.

    The first ``n_keys`` cells of a row are its key. A new row replaces the saved row that has the
    same key, so part of a table can be run again.
    """

    def __init__(self, name: str, *columns: str, n_keys: int = 1):
        self.path = RESULTS_FOLDER / f"{name}.json"
        self.columns = list(columns)
        self.n_keys = n_keys
        print(f"\n{name}\n{_markdown_row(columns)}", end="")

    def rows(self) -> dict[tuple[str, ...], list[str]]:
        """Give the saved rows by their keys, or no rows if the columns have changed."""
        if not self.path.exists():
            return {}
        saved = json.loads(self.path.read_text("utf-8"))
        if saved.get("columns") != self.columns:
            return {}
        return {self._key(row): row for row in saved["rows"]}

    def add(self, *cells: object) -> None:
        """Print and save a row, which must have a cell for each column."""
        row = [str(cell) for cell, _ in zip(cells, self.columns, strict=True)]
        print(_markdown_row(row), end="", flush=True)
        rows = self.rows()
        rows[self._key(row)] = row
        self._write(rows.values())

    def _key(self, row: list[str]) -> tuple[str, ...]:
        return tuple(row[: self.n_keys])

    def _write(self, rows: Iterable[list[str]]) -> None:
        """Write the table as JSON, with a line for each row so that changes are easy to see."""
        header = {"measured": _describe_environment(), "columns": self.columns}
        unclosed_header = json.dumps(header, ensure_ascii=False).removesuffix("}")
        lines = ",\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
        self.path.write_text(f'{unclosed_header}, "rows": [\n{lines}\n]}}\n', "utf-8")


def markdown(name: str) -> str:
    """Write a saved table in Markdown."""
    table = json.loads((RESULTS_FOLDER / f"{name}.json").read_text("utf-8"))
    rule = ["---"] * len(table["columns"])
    return "".join(_markdown_row(row) for row in [table["columns"], rule, *table["rows"]])


def with_saved_tables(page_text: str) -> str:
    """Return the text of a page, with each of its tables replaced by the saved one."""

    def replacement(match: re.Match[str]) -> str:
        return f"{match['opening']}\n{markdown(match['name'])}\n{match['closing']}"

    return TABLE_IN_PAGE.sub(replacement, page_text)


if __name__ == "__main__":
    for page in MANUAL_PAGES:
        page.write_text(with_saved_tables(page.read_text("utf-8")), "utf-8")
