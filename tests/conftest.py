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

# Both workers, and the slow tests after the quick ones, reuse what any of them has compiled.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

import hypothesis
import jax
import matplotlib
import pytest

gc.set_threshold(100_000)  # tracing makes many objects, and little garbage
matplotlib.use("Agg")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def long_chains(monkeypatch):
    """NUTS is optimised, which its run then repays."""

    def run_once(function, *arguments, is_brief=False):
        options = {"xla_backend_optimization_level": 0 if is_brief else 1}
        return jax.block_until_ready(jax.jit(function, compiler_options=options)(*arguments))

    monkeypatch.setattr("sbmtl.inference.numerics.backend.JAX.run_once", run_once)


@pytest.fixture(scope="session")
def data_folder():
    folder = os.environ.get("SBMTL_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs the public data sets: point SBMTL_DATA at their folder")
    folder = Path(folder)
    return folder.parent if folder.name == "arff" else folder
