"""``classes_`` for many labels, in the one form that all of scikit-learn's tools accept.

They need it to have a ``shape``, its items not to be ndarrays, and the whole to look like an
indicator matrix. Users need each item to act as the array of that task's two labels.
"""

from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


class LabelPair(NDArrayOperatorsMixin):
    """An array of (negative, positive), or of classes, in all but its type."""

    def __init__(self, pair: tuple[object, ...]):
        self._array = np.array(pair)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array, dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._array, name)

    def __getitem__(self, index: Any) -> Any:
        return self._array[index]

    def __len__(self) -> int:
        return len(self._array)

    def __repr__(self) -> str:
        return repr(self._array)


class LabelPairs(list[LabelPair]):
    @property
    def shape(self) -> tuple[int, int]:
        return len(self), 2
