import pytest
from ep_helpers import third_iteration
from helpers import small_problem

from sbmtl.inference.numerics import backend


@pytest.fixture(params=[(30, 8), (8, 12)], ids=["tall", "wide"])
def step(request, monkeypatch):
    """Give an iteration on correlated features, to check against dense algebra.

    There are five tasks, of which three are pooled. The features are cut into several slices.
    """
    monkeypatch.setattr(backend, "_FEWEST_COLUMNS", 3)
    monkeypatch.setattr(backend, "_CACHED_VALUES", 1)
    X, Y, _ = small_problem(*request.param, n_tasks=5)
    return third_iteration(X + X[:, [0]], Y, rank=2)
