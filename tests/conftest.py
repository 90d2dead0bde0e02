"""The settings and fixtures of the whole suite.

JAX and OpenBLAS read their environment variables when they are imported, so those are set first.
"""

import gc
import os
from pathlib import Path

# The suite compiles many small programs and runs each briefly, on one core per worker.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1 --xla_backend_extra_options="
    "xla_cpu_small_while_loop_byte_threshold=0,xla_cpu_disable_loop_unrolling",
)
os.environ.setdefault("JAX_OPTIMIZATION_LEVEL", "O0")
os.environ.setdefault("JAX_CPU_ENABLE_ASYNC_DISPATCH", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("LOKY_MAX_CPU_COUNT", "1")

# Both workers, and the slow tests after the quick ones, reuse what any of them has compiled.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

import hypothesis
import jax
import matplotlib
import pytest

# JAX's tracing makes many objects and little garbage, so the collector need seldom run.
OBJECTS_BETWEEN_COLLECTIONS = 100_000

gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
matplotlib.use("Agg")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def float64():
    """Make JAX compute in float64."""
    with jax.enable_x64(True):
        yield


@pytest.fixture
def long_chains(monkeypatch):
    """Let the compiler optimise NUTS, since a long chain repays the time that this takes."""

    def run_once(function, *arguments, is_brief=False):
        options = {"xla_backend_optimization_level": 0 if is_brief else 1}
        compiled = jax.jit(function, compiler_options=options)
        return jax.block_until_ready(compiled(*arguments))

    monkeypatch.setattr("sbmtl.inference.numerics.backend.JAX.run_once", run_once)


@pytest.fixture(scope="session")
def data_folder():
    """Give the folder of the public data sets, or skip the test if there is none.

    ``SBMTL_DATA`` may name that folder, or its subfolder of ARFF files.
    """
    setting = os.environ.get("SBMTL_DATA")
    if not setting or not Path(setting).is_dir():
        pytest.skip("needs the public data sets: point SBMTL_DATA at their folder")
    folder = Path(setting)
    return folder.parent if folder.name == "arff" else folder
