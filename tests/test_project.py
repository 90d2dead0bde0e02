"""The packaging, the docstrings, the README and the manual all agree with the code."""

import dataclasses
import doctest
import importlib
import inspect
import re
import shlex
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
from sbmtl._cli.main import main
from sbmtl.inference.methods import METHODS, PARTS
from sbmtl.models.likelihoods import BY_NAME, Censored

ROOT = Path(__file__).parents[1]
PUBLIC_MODULES = [
    "sbmtl",
    "sbmtl.datasets",
    "sbmtl.plots",
    "sbmtl.priors",
    "sbmtl.models.distributions",
]

PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
# A block of text that directly follows another block shows what that one prints.
OUTPUT_BLOCK = re.compile(r"^```\n\n```text\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMAND_AND_OUTPUT = re.compile(r"^\$ sbmtl (.*)\n((?:[^$`].*\n)*)", re.MULTILINE)
SLOW_EXAMPLE = re.compile("fit_nuts|fit_gibbs|import jax|NUTS")

# The section runs to the next heading, or to the end of the docstring.
PARAMETERS_SECTION = re.compile(r"^Parameters\n-+\n(.*?)(\n\n\w+\n---|\Z)", re.DOTALL | re.M)
UNINDENTED_LINE = re.compile(r"^\S.*", re.MULTILINE)
FIELD_WITH_DOCSTRING = re.compile(r'^    (\w+): .*\n    """', re.MULTILINE)

PAGES = {
    path.name: path.read_text("utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
# The examples of a page are run together, as one script.
PAGE_SCRIPTS = {
    name: "\n".join(PYTHON_BLOCK.findall(text))
    for name, text in PAGES.items()
    if PYTHON_BLOCK.search(text)
}
PUBLIC_OBJECTS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in map(importlib.import_module, PUBLIC_MODULES)
    for name in module.__all__
}
DOCSTRINGS_WITH_EXAMPLES = {
    name: value.__doc__ for name, value in PUBLIC_OBJECTS.items() if ">>>" in (value.__doc__ or "")
}


def test_every_subpackage_is_listed_for_the_wheel():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    subpackages = {
        ".".join([package, *module.parent.relative_to(ROOT / folder).parts])
        for package, folder in settings["package-dir"].items()
        for module in (ROOT / folder).rglob("*.py")
    }
    assert subpackages == set(settings["packages"])


def test_every_public_name_is_in_the_reference():
    assert [name for name in sbmtl.__all__ if f"sbmtl.{name}\n" not in PAGES["api.md"]] == []


def public_members(cls):
    """List the public attributes that sbmtl's own classes give to ``cls``."""
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith("sbmtl"):
            names.update(vars(base), inspect.get_annotations(base))
    return sorted(name for name in names if not name.startswith("_") or name == "__call__")


def public_callables():
    """Yield each public function, class and method, with its name.

    Methods that keep NumPyro's or scikit-learn's contract are left out, as those document them.
    """
    for name, value in PUBLIC_OBJECTS.items():
        if callable(value):
            yield name, value
        if not inspect.isclass(value) or issubclass(value, Distribution):
            continue
        for member_name in public_members(value):
            member = getattr(value, member_name, None)
            is_method = inspect.isfunction(member) or inspect.ismethod(member)
            is_from_scikit_learn = member_name.endswith("_request")
            if is_method and not is_from_scikit_learn:
                yield f"{name}.{member_name}", member


def documented_parameters(function):
    """List the names in the section Parameters, and a dataclass's fields that have docstrings."""
    names = []
    if section := PARAMETERS_SECTION.search(inspect.getdoc(function) or ""):
        for line in UNINDENTED_LINE.findall(section[1]):
            names += re.findall(r"\w+", line)
    if dataclasses.is_dataclass(function):
        names += FIELD_WITH_DOCSTRING.findall(inspect.getsource(function))
    return names


def gaps_in_docstring(function):
    """List the public parameters that are not documented, and "Returns" if that is missing too."""
    signature = inspect.signature(function)
    documented = documented_parameters(function)
    public = [name for name in signature.parameters if name != "self" and not name.startswith("_")]
    gaps = [name for name in public if name not in documented]
    returns_a_value = not inspect.isclass(function) and signature.return_annotation is not None
    if returns_a_value and "\nReturns\n---" not in (inspect.getdoc(function) or ""):
        gaps.append("Returns")
    return gaps


def test_the_gaps_in_a_docstring_are_noticed():
    def add(first, second) -> int:
        """Add.

        Parameters
        ----------
        first
            Not the second.
        """

    assert gaps_in_docstring(add) == ["second", "Returns"]


def test_every_public_callable_has_parameters_and_returns():
    gaps_by_name = {name: gaps_in_docstring(function) for name, function in public_callables()}
    assert {name: gaps for name, gaps in gaps_by_name.items() if gaps} == {}


def names_with_marks(examples):
    """Make a parameter of each example's name, marked as slow if it samples or compiles."""
    return [
        pytest.param(name, marks=[pytest.mark.slow] if SLOW_EXAMPLE.search(code) else [])
        for name, code in examples.items()
    ]


@pytest.mark.parametrize("name", names_with_marks(DOCSTRINGS_WITH_EXAMPLES))
def test_docstring_examples_give_what_they_show(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = doctest.DocTestParser().get_doctest(
        DOCSTRINGS_WITH_EXAMPLES[name], {"__name__": "__main__"}, name, filename=None, lineno=0
    )
    assert doctest.DocTestRunner().run(examples).failed == 0
    plt.close("all")


def with_single_spaces(text):
    return " ".join(text.split())


@pytest.mark.parametrize("page", names_with_marks(PAGE_SCRIPTS))
def test_examples_run_and_print_what_they_show(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    script = PAGE_SCRIPTS[page]
    exec(compile(script, page, "exec"), {"__name__": "__main__"})
    plt.close("all")
    printed = with_single_spaces(capsys.readouterr().out)
    if "fit_gibbs" in script:
        return  # Another machine's rounding would change the sampler's draws.
    for shown in OUTPUT_BLOCK.findall(PAGES[page]):
        assert with_single_spaces(shown) in printed


def with_two_decimals(text, shift):
    return re.sub(r"\d+\.\d+(e-\d+)?", lambda match: f"{float(match[0]) + shift:.2f}", text)


@pytest.mark.filterwarnings("ignore:The levels of 'patient' that have few rows are not saved")
def test_the_three_studies_run_and_print_what_they_show(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(PAGE_SCRIPTS["studies.md"], {})
    commands = COMMAND_AND_OUTPUT.findall(PAGES["studies.md"].replace("\\\n", ""))
    assert len(commands) == PAGES["studies.md"].count("$ sbmtl")
    for command, shown in commands:
        assert main(shlex.split(command)) == 0
        printed = capsys.readouterr().out
        # The page shortens the numbers of a CSV table. One that lies on a tie may round either way.
        shortened = [with_two_decimals(printed, shift) for shift in (0, -2e-4, 2e-4)]
        assert any(shown.removeprefix("...\n") in text for text in (printed, *shortened)), printed


@pytest.mark.full
@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("notebooks/*.ipynb")))
def test_a_notebook_runs(name):
    """``execute`` raises an error if any cell fails."""
    notebook = nbformat.read(ROOT / "notebooks" / name, as_version=4)
    nbclient.execute(notebook, cwd=ROOT / "notebooks")


def abilities(method):
    """Say whether a method can fit each row of the manual's table of methods."""
    prior_families = {
        "GIG variants": "gig",
        "horseshoes, `Custom`, `precision()` and `standard_deviation()`": "density",
        "`ARD`": "improper",
        "`SpikeAndSlab`": "point_mass",
        "`R2D2` and `sample_precisions()`": "coupled",
    }
    can_fit = {}
    for title, family in prior_families.items():
        can_fit[f"Prior: {title}"] = family not in method.refused_priors
    for name, likelihood in BY_NAME.items():
        can_fit[f'`likelihood="{name}"`'] = method.fits_likelihood(likelihood)
    can_fit["`likelihood=Censored(...)`"] = method.fits_likelihood(Censored(lower=0))
    can_fit["Your own likelihood"] = method.fits_likelihood(GammaTargets())
    for part in PARTS:
        can_fit[part[0].upper() + part[1:] if " " in part else f"`{part}`"] = (
            part not in method.refused_parts
        )
    return can_fit


def test_the_manuals_table_is_the_table_of_methods():
    columns = [abilities(method) for method in METHODS.values()]
    header = ["", *(f"`fit_{name}`" for name in METHODS)]
    rows = [header, ["---"] * len(header)]
    for title in columns[0]:
        rows.append([title, *("yes" if can_fit[title] else "no" for can_fit in columns)])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    assert table in PAGES["methods.md"], table


def test_the_manuals_figures_are_the_benchmarks_results():
    texts = [page.read_text("utf-8") for page in tables.MANUAL_PAGES]
    shown = {match["name"] for text in texts for match in tables.TABLE_IN_PAGE.finditer(text)}
    assert "accuracy-simulation" in shown
    for text in texts:
        assert text == tables.with_saved_tables(text), "Run python benchmarks/tables.py."


def test_a_benchmark_that_is_run_again_replaces_only_its_own_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "RESULTS_FOLDER", tmp_path)
    first_run = tables.Table("errors", "Data", "Error")
    first_run.add("a", 1)
    first_run.add("b", 2)
    second_run = tables.Table("errors", "Data", "Error")
    second_run.add("a", 3)
    page = tables.with_saved_tables("Text\n<!-- results: errors -->\nstale\n<!-- end -->\n")
    assert "\n\n| Data | Error |\n| --- | --- |\n| a | 3 |\n| b | 2 |\n\n" in page
    assert "stale" not in page
