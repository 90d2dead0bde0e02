"""A full disk, a closed pipe, a signal and a memory limit, in real processes."""

import os
import signal
import subprocess
import sys
import threading

import h5py
import numpy as np
import pandas as pd
import pytest
from helpers import fit, small_problem
from threadpoolctl import threadpool_info, threadpool_limits

import sbmtl
from sbmtl._cli.main import main
from sbmtl.inference import memory
from sbmtl.inference.numerics.backend import NUMPY

FIT = ["fit", "study.csv", "--targets", "y", "--out", "m.nc"]
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX limits and signals")


@pytest.fixture(autouse=True)
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, Y, _ = small_problem()
    pd.DataFrame({"IL-1β": X[:, 0], "b": X[:, 1], "y": Y[:, 0]}).to_csv("study.csv", index=False)


def run(before="", words=FIT, **options):
    code = f"import os, sys; from sbmtl._cli.main import main; {before}\nsys.exit(main({words}))"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([sys.executable, "-c", code], encoding="latin-1", **options)


@posix
def test_a_closed_pipe_does_not_stop_the_model_being_saved():
    reading, writing = os.pipe()
    os.close(reading)
    assert run(stdout=writing, stderr=writing).returncode == 0
    os.close(writing)
    assert sbmtl.load("m.nc").converged


@pytest.mark.slow
@posix
@pytest.mark.parametrize(
    ("before", "status", "message"),
    [
        ("import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (9000, 9000))", 2, "Cannot write m.nc"),
        ("os.fsync = lambda _: os.kill(os.getpid(), 15)", 128 + signal.SIGTERM, "SIGTERM"),
    ],
    ids=["full disk", "signal"],
)
def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(before, status, message, tmp_path):
    (tmp_path / "m.nc").write_bytes(b"old")
    done = run(before)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (
        status,
        True,
        False,
    )
    assert (sorted(os.listdir()), (tmp_path / "m.nc").read_bytes()) == (
        ["m.nc", "study.csv"],
        b"old",
    )


def test_a_folder_that_cannot_be_written_is_refused_before_the_fit(monkeypatch, capsys):
    def refuse(path, **options):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("pathlib.Path.touch", refuse)  # modes do not bind the superuser
    assert main(FIT) == 2
    assert capsys.readouterr().err == "sbmtl: error: Cannot write m.nc: Permission denied.\n"


def test_a_name_that_the_console_cannot_show():
    done = run(env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert (done.returncode, r"IL-1\u03b2" in done.stdout) == (0, True)


def test_fits_that_overlap_in_threads_leave_blas_as_it_was():
    entered, may_leave = threading.Event(), threading.Event()

    def later():
        with NUMPY.running(1):
            entered.set()
            may_leave.wait()

    with threadpool_limits(2, user_api="blas"):
        before, thread = threadpool_info(), threading.Thread(target=later)
        with NUMPY.running(1):
            thread.start()
            entered.wait()
        may_leave.set()
        thread.join()
        assert threadpool_info() == before


def test_tens_of_thousands_of_categories_are_refused_before_they_are_expanded(monkeypatch):
    monkeypatch.setattr(memory, "_capacity", lambda: 16e9)
    X = pd.DataFrame({"c": pd.Categorical(np.arange(80_000) // 2)})
    with pytest.raises(MemoryError, match="40,000 features and 1 tasks would need about 102"):
        fit("ep", X, np.arange(80_000.0))


@pytest.mark.parametrize(
    ("own", "limited"),
    [
        ("0::/slurm/job/step", "slurm/job/memory.max"),
        ("4:memory:/a/b", "memory/a/memory.limit_in_bytes"),
    ],
)
def test_the_limit_of_an_enclosing_control_group_counts(own, limited, tmp_path, monkeypatch):
    (tmp_path / limited).parent.mkdir(parents=True)
    (tmp_path / limited).write_text("500000000\n")
    (tmp_path / "own").write_text(f"{own}\n")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    with pytest.raises(MemoryError, match=r"0\.8 GB of memory, and this process can have 0\.5 GB"):
        memory.require_memory(1e8, "A fit")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_a_limit_on_address_space_counts():
    limit = "import resource as r; r.setrlimit(r.RLIMIT_AS, (2 * 10**9,) * 2)"
    done = run(f"{limit}; import sbmtl.inference.checks as m; m.require_memory(3e8, 'It')")
    assert "It would need about 2.4 GB" in done.stderr


def test_a_library_that_is_not_installed_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert main([*FIT, "--dask", "--scheduler", "nowhere"]) == 2
    assert 'pip install ".[dask]"' in capsys.readouterr().err


def test_a_model_opens_while_it_is_locked_and_with_its_checksum_as_bytes():
    assert main(FIT) == 0
    expected = sbmtl.load("m.nc").coef
    with h5py.File("m.nc", "r+") as file:
        file["sbmtl"].attrs["sha256"] = np.bytes_(file["sbmtl"].attrs["sha256"])
        file.flush()
        assert (sbmtl.load("m.nc").coef == expected).all()
