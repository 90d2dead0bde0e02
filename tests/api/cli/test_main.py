"""Messages and exit statuses after a mistake, a full disk, a closed pipe or a signal."""

import os
import signal
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
from cli_helpers import printed_error, run
from helpers import small_problem

import sbmtl

FIT = "fit study.csv --targets y --out m.nc"
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX limits and signals")


@pytest.fixture
def small_study(write_study):
    X, Y, _ = small_problem()
    return write_study(pd.DataFrame({"IL-1β": X[:, 0], "b": X[:, 1], "y": Y[:, 0]}))


def fit_in_new_process(setup="", **options):
    """Run ``FIT`` in a new Python process, after the statements of ``setup``."""
    code = "\n".join(
        [
            "import os, sys",
            "from sbmtl._cli.main import main",
            setup,
            f"sys.exit(main({FIT.split()}))",
        ]
    )
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([sys.executable, "-c", code], encoding="latin-1", **options)


def test_help_imports_nothing_heavy():
    code = (
        "import sys, sbmtl._cli.main; sbmtl._cli.main.build_parser(); "
        "print(*{'jax', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fit absent.csv --targets a --out m.nc", "no file absent.csv"),
        ("fit study.csv --out m.nc", "--targets"),
        ("fit study.csv --targets levle --out m.nc", "no column 'levle'"),
        ("fit study.csv --targets level --out study.csv", "would destroy"),
        ("fit study.csv --targets level --out no/m.nc", "does not exist"),
        ("fit study.csv --targets level --out m.nc --rank -1", "rank must be"),
        ("fit study.csv --targets level --out m.nc --holdout 1", "--holdout"),
        ("predict study.csv study.csv", "not a model saved by sbmtl"),
    ],
)
def test_a_mistake_gives_one_message_and_status_2(line, cause, messy_study, capsys):
    assert run(line) == 2
    printed = capsys.readouterr()
    assert printed.out == ""
    assert printed.err.count("sbmtl: error:") == 1
    assert cause in printed.err


@needs_posix
def test_a_closed_pipe_does_not_stop_the_model_being_saved(small_study):
    read_end, write_end = os.pipe()
    os.close(read_end)
    assert fit_in_new_process(stdout=write_end, stderr=write_end).returncode == 0
    os.close(write_end)
    assert sbmtl.load("m.nc").converged


@pytest.mark.slow
@needs_posix
@pytest.mark.parametrize(
    ("setup", "status", "message"),
    [
        ("import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (9000, 9000))", 2, "Cannot write m.nc"),
        ("os.fsync = lambda _: os.kill(os.getpid(), 15)", 128 + signal.SIGTERM, "SIGTERM"),
    ],
    ids=["full disk", "signal"],
)
def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(
    setup, status, message, small_study, tmp_path
):
    (tmp_path / "m.nc").write_bytes(b"old")
    process = fit_in_new_process(setup)
    assert process.returncode == status
    assert message in process.stderr
    assert "Traceback" not in process.stderr
    assert sorted(os.listdir()) == ["m.nc", "study.csv"]
    assert (tmp_path / "m.nc").read_bytes() == b"old"


def test_a_folder_that_cannot_be_written_is_refused_before_the_fit(
    small_study, monkeypatch, capsys
):
    def refuse(path, **options):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("pathlib.Path.touch", refuse)  # modes do not bind the superuser
    assert printed_error(FIT, capsys) == "sbmtl: error: Cannot write m.nc: Permission denied.\n"


def test_a_name_that_the_console_cannot_show_is_escaped(small_study):
    process = fit_in_new_process(env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert process.returncode == 0
    assert r"IL-1\u03b2" in process.stdout


def test_a_library_that_is_not_installed_is_named(small_study, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert 'pip install ".[dask]"' in printed_error(f"{FIT} --dask --scheduler nowhere", capsys)


def test_a_model_opens_while_it_is_locked_and_with_its_checksum_as_bytes(small_study):
    assert run(FIT) == 0
    expected = sbmtl.load("m.nc").coef
    with h5py.File("m.nc", "r+") as file:
        file["sbmtl"].attrs["sha256"] = np.bytes_(file["sbmtl"].attrs["sha256"])
        file.flush()
        assert (sbmtl.load("m.nc").coef == expected).all()
