"""The packaging, the docstrings, and the examples in them, the README and the manual."""

import dataclasses
import doctest
import importlib
import inspect
import re
import tomllib
from pathlib import Path

import matplotlib.pyplot as plt
import nbclient
import nbformat
import pytest
import tables
from helpers import GammaTargets
from numpyro.distributions import Distribution

import sbmtl
from sbmtl.inference.methods import METHODS, PARTS
from sbmtl.models.likelihoods import BY_NAME, Censored

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: "\n".join(blocks)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M))
}
MODULES = [f"sbmtl{end}" for end in ("", ".datasets", ".plots", ".priors", ".models.distributions")]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in map(importlib.import_module, MODULES)
    for name in module.__all__
}
DOCSTRINGS = {name: v.__doc__ for name, v in PUBLIC.items() if ">>>" in (v.__doc__ or "")}


def slow_if_compiled(examples):
    compiles = re.compile("fit_nuts|fit_gibbs|import jax|NUTS")
    return [
        pytest.param(name, marks=[pytest.mark.slow] if compiles.search(text) else [])
        for name, text in examples.items()
    ]


def test_every_subpackage_is_listed_for_the_wheel():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    found = {
        ".".join([package, *module.parent.relative_to(ROOT / folder).parts])
        for package, folder in settings["package-dir"].items()
        for module in (ROOT / folder).rglob("*.py")
    }
    assert found == set(settings["packages"])


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in sbmtl.__all__ if f"sbmtl.{name}\n" not in reference] == []


def members(cls):
    """The public attributes that sbmtl's own classes give to ``cls``."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("sbmtl")]
    names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    return sorted(name for name in names if not name.startswith("_") or name == "__call__")


def public_callables():
    """Methods that keep NumPyro's or scikit-learn's contract are documented by them."""
    for name, value in PUBLIC.items():
        if callable(value):
            yield name, value
        if inspect.isclass(value) and not issubclass(value, Distribution):
            for member in members(value):
                method = getattr(value, member, None)
                if (inspect.isfunction(method) or inspect.ismethod(method)) and not member.endswith(
                    "_request"
                ):
                    yield f"{name}.{member}", method


def undocumented(function):
    """The arguments missing from its Parameters, and "Returns" if that is due."""
    text, signature = inspect.getdoc(function) or "", inspect.signature(function)
    section = re.search(r"^Parameters\n-+\n(.*?)(\n\n\w+\n---|\Z)", text, re.S | re.M)
    listed = re.findall(r"\w+", " ".join(re.findall(r"^\S.*", section[1], re.M))) if section else []
    if dataclasses.is_dataclass(function):  # results describe each field where it is declared
        listed += re.findall(r'^    (\w+): .*\n    """', inspect.getsource(function), re.M)
    missing = [n for n in signature.parameters if n not in (*listed, "self") and n[0] != "_"]
    returns = not inspect.isclass(function) and signature.return_annotation is not None
    return missing + ["Returns"] * (returns and "\nReturns\n---" not in text)


def test_every_public_callable_has_parameters_and_returns():
    def bare(first, second) -> int:
        """Add.

        Parameters
        ----------
        first
            Not the second.
        """

    assert undocumented(bare) == ["second", "Returns"]
    assert {n: gaps for n, f in public_callables() if (gaps := undocumented(f))} == {}


@pytest.mark.parametrize("name", slow_if_compiled(DOCSTRINGS))
def test_docstring_examples_give_what_they_show(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "__main__"}
    example = doctest.DocTestParser().get_doctest(DOCSTRINGS[name], scope, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0
    plt.close("all")


@pytest.mark.parametrize("page", slow_if_compiled(PAGES))
def test_examples_run_and_print_what_they_show(page, tmp_path, monkeypatch, capsys):
    """What a sampler prints is left out, as rounding elsewhere would change its draws."""
    monkeypatch.chdir(tmp_path)
    exec(compile(PAGES[page], page, "exec"), {"__name__": "__main__"})
    plt.close("all")
    text = (ROOT / ("" if page == "README.md" else "docs") / page).read_text("utf-8")
    shown = re.findall(r"^```\n\n```text\n(.*?)^```", text, re.S | re.M)
    printed = " ".join(capsys.readouterr().out.split())
    for block in [] if "fit_gibbs" in PAGES[page] else shown:
        assert " ".join(block.split()) in printed


@pytest.mark.full
@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("notebooks/*.ipynb")))
def test_a_notebook_runs(name):
    """A cell that fails raises an error."""
    notebook = nbformat.read(ROOT / "notebooks" / name, as_version=4)
    nbclient.execute(notebook, cwd=ROOT / "notebooks")


def test_the_manuals_table_is_the_table_of_methods():
    priors = {
        "GIG variants": "gig",
        "horseshoes, `Custom` and `precision()`": "density",
        "`ARD`": "improper",
        "`SpikeAndSlab`": "point_mass",
        "`R2D2` and `sample_precisions()`": "coupled",
    }
    rows = {
        **{
            f"Prior: {n}": [f not in m.refused_priors for m in METHODS.values()]
            for n, f in priors.items()
        },
        **{
            f'`likelihood="{n}"`': [m.fits_likelihood(k) for m in METHODS.values()]
            for n, k in BY_NAME.items()
        },
        "`likelihood=Censored(...)`": [
            m.fits_likelihood(Censored(lower=0)) for m in METHODS.values()
        ],
        "Your own likelihood": [m.fits_likelihood(GammaTargets()) for m in METHODS.values()],
        **{f"`{part}`": [part not in m.refused_parts for m in METHODS.values()] for part in PARTS},
        "Correlated noise among labels": [m.correlates_labels for m in METHODS.values()],
    }
    lines = [["", *(f"`fit_{name}`" for name in METHODS)], ["---"] * (1 + len(METHODS))]
    lines += [[name, *("yes" if able else "no" for able in row)] for name, row in rows.items()]
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    assert table in (ROOT / "docs" / "methods.md").read_text("utf-8"), table


def test_the_manuals_figures_are_the_benchmarks_results():
    texts = [page.read_text("utf-8") for page in tables.PAGES]
    shown = {found[2] for text in texts for found in tables.MARKED.finditer(text)}
    assert "accuracy-simulation" in shown
    for text in texts:
        assert text == tables.rendered(text), "Run python benchmarks/tables.py."


def test_a_benchmark_that_is_run_again_replaces_only_its_own_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "FOLDER", tmp_path)
    for rows in [("a", 1), ("b", 2)], [("a", 3)]:
        table = tables.Table("errors", "Data", "Error")
        for row in rows:
            table.add(*row)
    page = tables.rendered("Text\n<!-- results: errors -->\nstale\n<!-- end -->\n")
    assert "\n\n| Data | Error |\n| --- | --- |\n| a | 3 |\n| b | 2 |\n\n" in page
    assert "stale" not in page
