"""Running a command in the test's own process, and reading what it prints."""

import io

import pandas as pd

from sbmtl._cli.main import main

# A spreadsheet would read this name as a formula, a browser as a script, and Matplotlib as TeX.
HOSTILE_NAME = "=1+1 <script>$x^$"

# These options read the file of the fixture ``mixed_study``.
MIXED_TARGETS = (
    "--targets visits,lead,grade,colour --likelihood visits=poisson --likelihood lead=lognormal "
    "--likelihood grade=ordinal:low,mid,top"
)


def run(line, *more_words):
    """Run a command, and give its status. Paths that may hold spaces go in ``more_words``."""
    return main([*line.split(), *map(str, more_words)])


def printed_table(line, capsys, **read_options):
    """Run a command that must succeed, and read the CSV that it prints."""
    capsys.readouterr()
    assert run(line) == 0
    return pd.read_csv(io.StringIO(capsys.readouterr().out), **read_options)


def printed_error(line, capsys):
    """Run a command that must fail as a user's mistake, and give its standard error."""
    capsys.readouterr()
    assert run(line) == 2
    return capsys.readouterr().err
