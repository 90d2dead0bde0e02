"""The benchmarks' results, a file for each table, and the manual's tables made from them.

python benchmarks/tables.py    # rewrites the tables in docs/
"""

import importlib.metadata
import json
import os
import platform
import re
from pathlib import Path

FOLDER = Path(__file__).parent / "results"
PAGES = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
PACKAGES = "sbmtl", "numpy", "scipy", "jax", "numpyro", "scikit-learn"
MARKED = re.compile(r"(<!-- results: (\S+) -->\n).*?(<!-- end -->)", re.S)


def _line(cells):
    return "| " + " | ".join(cells) + " |\n"


def _setting():
    versions = {name: importlib.metadata.version(name) for name in PACKAGES}
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    return {"machine": machine, "python": platform.python_version(), **versions}


class Table:
    """A row replaces the saved one that starts with the same ``n_keys`` cells, so part of a table
    can be run again.
    """

    def __init__(self, name, *columns, n_keys=1):
        self.path, self.columns, self.n_keys = FOLDER / f"{name}.json", list(columns), n_keys
        print(f"\n{name}\n{_line(columns)}", end="")

    def rows(self):
        saved = json.loads(self.path.read_text("utf-8")) if self.path.exists() else {}
        rows = saved["rows"] if saved.get("columns") == self.columns else []
        return {tuple(row[: self.n_keys]): row for row in rows}

    def add(self, *cells):
        """Print and save the row."""
        row = [str(cell) for cell, _ in zip(cells, self.columns, strict=True)]
        rows = self.rows() | {tuple(row[: self.n_keys]): row}
        print(_line(row), end="", flush=True)
        head = json.dumps({"measured": _setting(), "columns": self.columns}, ensure_ascii=False)
        body = ",\n".join(json.dumps(row, ensure_ascii=False) for row in rows.values())
        self.path.write_text(f'{head[:-1]}, "rows": [\n{body}\n]}}\n', "utf-8")


def markdown(name):
    table = json.loads((FOLDER / f"{name}.json").read_text("utf-8"))
    return "".join(map(_line, [table["columns"], ["---"] * len(table["columns"]), *table["rows"]]))


def rendered(text):
    return MARKED.sub(lambda found: f"{found[1]}\n{markdown(found[2])}\n{found[3]}", text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(rendered(page.read_text("utf-8")), "utf-8")
