"""Sparse Bayesian multi-task learning.

The public names are listed in ``__init__.pyi``. Each is imported on first use, so that importing
the package costs nothing.
"""

import gc as _gc

import lazy_loader

__version__ = "0.1.0"
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    """Imports make many objects and little garbage, so the collector waits until they are done."""
    was_enabled = _gc.isenabled()
    _gc.disable()
    try:
        return _load(name)
    finally:
        if was_enabled:
            _gc.enable()
