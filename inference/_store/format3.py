"""The reader of format 3: format 2, with a form of the weights and of the signals that gives no
training row away, and a tag for users' own likelihoods.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from .._results.fit import Signal
from .._results.weights import IndependentWeights
from . import format2
from .document import Saved, reader


def _posterior(**stored: Any) -> Saved:
    saved, signals = format2.read_posterior(**stored), stored["signals"]
    names = "internal_variances", "largest_leverage", "n_rows"
    added = {name: stored["_record"][name] for name in names}
    fit = dataclasses.replace(
        saved.fit,
        preprocessing=dataclasses.replace(saved.fit.preprocessing, **added),
        signals=signals and {coverage: list(found) for coverage, found in signals},
    )
    return saved._replace(fit=fit)


READERS: dict[str, Callable[..., object]] = format2.READERS | {
    "posterior": _posterior,
    "independent_weights": reader(IndependentWeights, "mean variance factor chains"),
    "signal": reader(Signal, "features probability purity tasks"),
    "own_likelihood": format2.own_likelihood,
}
