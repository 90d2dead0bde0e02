"""Formulas are written once, and run on whichever kind of array they are given."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import scipy.special

if TYPE_CHECKING:
    import jax

type Array = np.ndarray | jax.Array
type Scalar = float | Array


def namespace(*arrays: Scalar) -> ModuleType:
    """``jax.numpy`` if any of the arrays is JAX's, and otherwise ``numpy``."""
    if all(isinstance(array, np.ndarray | np.generic | float | int) for array in arrays):
        return np
    return importlib.import_module("jax.numpy")


def special(*arrays: Scalar) -> ModuleType:
    """The special functions that go with :func:`namespace`."""
    if namespace(*arrays) is np:
        return scipy.special
    return importlib.import_module("jax.scipy.special")


def correlation_of(covariance: Array) -> Array:
    """Of (..., P, P)."""
    xp = namespace(covariance)
    std = xp.sqrt(xp.einsum("...aa->...a", covariance).clip(1e-300))
    return covariance / std[..., :, None] / std[..., None, :]
