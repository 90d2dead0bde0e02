"""Sparse Bayesian multi-task learning.

Names are imported on first use, so that importing the package costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sbmtl import datasets, plots, priors
    from sbmtl._estimators import SparseMultiTaskClassifier, SparseMultiTaskRegressor
    from sbmtl._files.dataset import Dataset, read_dataset, read_features
    from sbmtl._report.page import write_report
    from sbmtl._workflow import fit_dataset
    from sbmtl.inference._compare import Comparison, compare
    from sbmtl.inference._data.statistics import Statistics
    from sbmtl.inference._ep.fit import fit_ep
    from sbmtl.inference._mcmc.nuts import fit_nuts
    from sbmtl.inference._posterior import Posterior
    from sbmtl.inference._store.file import load
    from sbmtl.inference._vi.fit import fit_vi
    from sbmtl.models._model import Model

__version__ = "0.1.0"
__all__ = [
    "Comparison",
    "Dataset",
    "Model",
    "Posterior",
    "SparseMultiTaskClassifier",
    "SparseMultiTaskRegressor",
    "Statistics",
    "compare",
    "datasets",
    "fit_dataset",
    "fit_ep",
    "fit_nuts",
    "fit_vi",
    "load",
    "plots",
    "priors",
    "read_dataset",
    "read_features",
    "write_report",
]

_HOMES = {
    "Comparison": "inference._compare",
    "Dataset": "_files.dataset",
    "Model": "models._model",
    "Posterior": "inference._posterior",
    "SparseMultiTaskClassifier": "_estimators",
    "SparseMultiTaskRegressor": "_estimators",
    "Statistics": "inference._data.statistics",
    "compare": "inference._compare",
    "fit_dataset": "_workflow",
    "fit_ep": "inference._ep.fit",
    "fit_nuts": "inference._mcmc.nuts",
    "fit_vi": "inference._vi.fit",
    "load": "inference._store.file",
    "read_dataset": "_files.dataset",
    "read_features": "_files.dataset",
    "write_report": "_report.page",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"sbmtl.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"sbmtl.{name}")
    raise AttributeError(f"module 'sbmtl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
