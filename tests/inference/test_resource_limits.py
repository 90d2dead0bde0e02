"""A fit respects the limits on memory, and leaves the limit on threads as it found it."""

import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pytest
from helpers import fit
from threadpoolctl import threadpool_info, threadpool_limits

from sbmtl.inference import memory
from sbmtl.inference.numerics.backend import NUMPY


def test_fits_that_overlap_in_threads_leave_blas_as_it_was():
    second_has_started = threading.Event()
    second_may_finish = threading.Event()

    def second_fit():
        with NUMPY.running(1):
            second_has_started.set()
            second_may_finish.wait()

    with threadpool_limits(2, user_api="blas"):
        pools_before = threadpool_info()
        thread = threading.Thread(target=second_fit)
        with NUMPY.running(1):
            thread.start()
            second_has_started.wait()
        second_may_finish.set()
        thread.join()
        assert threadpool_info() == pools_before


def test_tens_of_thousands_of_categories_are_refused_before_they_are_expanded(monkeypatch):
    monkeypatch.setattr(memory, "_capacity", lambda: 16e9)
    X = pd.DataFrame({"c": pd.Categorical(np.arange(80_000) // 2)})
    with pytest.raises(MemoryError, match="40,000 features and 1 tasks would need about 102"):
        fit("ep", X, np.arange(80_000.0))


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [
        ("0::/slurm/job/step", "slurm/job/memory.max"),
        ("4:memory:/a/b", "memory/a/memory.limit_in_bytes"),
    ],
)
def test_the_limit_of_an_enclosing_control_group_counts(
    membership, limit_file, tmp_path, monkeypatch
):
    (tmp_path / limit_file).parent.mkdir(parents=True)
    (tmp_path / limit_file).write_text("500000000\n")
    (tmp_path / "membership").write_text(f"{membership}\n")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_PROCESS_GROUPS", tmp_path / "membership")
    with pytest.raises(MemoryError, match=r"0\.8 GB of memory, and this process can have 0\.5 GB"):
        memory.require_memory(1e8, "A fit")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_a_limit_on_address_space_counts():
    code = (
        "import resource; resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9)); "
        "from sbmtl.inference.memory import require_memory; require_memory(3e8, 'It')"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, encoding="latin-1")
    assert "It would need about 2.4 GB" in process.stderr
