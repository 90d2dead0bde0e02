"""This module makes the terms of the products that ``interactions`` names."""

import itertools

import numpy as np

from ...models._model import Model
from ...models._random_effects import position_of
from ...models._structure import PRODUCT
from ..data.encoding import Encoding
from ..data.named_products import TIMES, Product, product_names
from ..data.opening import Opened
from ..data.summary import summarize


def _factor_columns(factors: tuple, encoding: Encoding) -> tuple[int, ...]:
    """Find the columns of X that one entry of ``interactions`` multiplies."""
    columns = tuple(position_of(factor, encoding.columns, "interactions") for factor in factors)
    for column in columns:
        name = encoding.columns[column]
        if column in encoding.aside:
            raise ValueError(
                f"interactions has {name!r}, which is not a feature. To give the levels of a "
                "random effect slopes of their own, use RandomEffect(..., slopes=...)."
            )
        if encoding.levels[column] and columns.count(column) > 1:
            raise ValueError(f"The category {name!r} cannot interact with itself.")
    return columns


def product_terms(model: Model, opened: Opened) -> tuple[Product, ...]:
    """Make a term for each distinct entry of ``interactions``."""
    if not model.interactions:
        return ()
    encoding = opened.encoding
    means = summarize(opened.rows, with_scatter=False).columns.mean
    terms: dict[tuple[int, ...], Product] = {}
    for factors in model.interactions:
        columns = _factor_columns(factors, encoding)
        features = (np.flatnonzero(encoding.column_of_feature == column) for column in columns)
        places = np.array(list(itertools.product(*features))).T
        group = TIMES.join(encoding.columns[column] for column in columns) + PRODUCT
        term = Product(group, product_names(encoding.features, places), places, means[places])
        terms.setdefault(tuple(sorted(columns)), term)
    return tuple(terms.values())
