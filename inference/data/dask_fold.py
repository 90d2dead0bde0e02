"""This module maps a function over the parts of a Dask collection, and combines the results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

# The results are combined in a tree, in which each task combines this many.
_RESULTS_PER_TASK = 4


def _result_in_list[T](function: Callable[..., T], *arguments: Any) -> list[T]:
    """Call the function, and wrap its result in a list, which is a partition of a Dask bag."""
    return [function(*arguments)]


def fold_on_dask[T](
    function: Callable[..., T], combine: Callable[[T, T], T], arguments: Sequence[tuple[Any, ...]]
) -> T:
    """Call the function on each tuple of arguments, and combine the results in pairs.

    The order is fixed, so that the result does not depend on the scheduler.
    """
    import dask.bag

    delayed_function = dask.delayed(
        functools.partial(_result_in_list, function), traverse=False, pure=False
    )
    results = dask.bag.from_delayed([delayed_function(*part) for part in arguments])
    combined = results.fold(combine, split_every=_RESULTS_PER_TASK)
    # A Delayed runs on threads, whereas a Bag would start processes.
    return combined.to_delayed().compute()
