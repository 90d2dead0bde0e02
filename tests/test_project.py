"""The packaging, the layering, and the examples in the README and the manual."""

import re
import tomllib
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import sbmtl

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M))
}


def test_every_subpackage_is_listed_for_the_wheel():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    found = {
        ".".join([package, *module.parent.relative_to(ROOT / folder).parts])
        for package, folder in settings["package-dir"].items()
        for module in (ROOT / folder).rglob("*.py")
    }
    assert found == set(settings["packages"])


def test_imports_run_one_way():
    for folder, forbidden in [("models", r"sbmtl|\.\."), ("inference", "sbmtl")]:
        for module in (ROOT / folder).rglob("*.py"):
            assert not re.search(
                rf"^\s*(from|import) ({forbidden})", module.read_text("utf-8"), re.M
            )


def test_every_public_name_is_documented():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    for name in sbmtl.__all__:
        assert getattr(sbmtl, name).__doc__
        assert f"sbmtl.{name}\n" in reference


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(EXAMPLES[page]), page, "exec"), {"__name__": "__main__"})
    plt.close("all")
