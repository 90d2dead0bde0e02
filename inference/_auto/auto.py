"""Fit by the name of a method, as the estimators and the command line do."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...models._model import Model
from ...models.priors import Prior
from .._data.source import Source, read_source, with_data_order
from .._data.tables import Table
from .._helpers import check_choice
from .._posterior import Posterior, with_notices
from . import entry
from .methods import CHOICES, METHODS, model_refusal


class Request(NamedTuple):
    """What the estimators and the command line ask for. ``None`` takes the method's default."""

    method: str
    prior: Prior | None
    noise: str
    task_specific: bool | None
    declaration: Mapping[str, Any]  # the rest of the model

    def model(self, method: str) -> Model:
        row = METHODS[method]
        return Model(
            row.default_prior if self.prior is None else self.prior,
            noise=self.noise,
            group_covariance=row.group_covariance,
            background=row.background,
            task_specific=row.task_specific if self.task_specific is None else self.task_specific,
            **self.declaration,
        )


def fit_by_name(
    request: Request,
    X: Table,
    Y: Table,
    common: Mapping[str, Any],
    *,
    sample_weight: Table = None,
    impute: bool = False,
    **options: Any,
) -> tuple[Posterior, Source]:
    """The fit, and the data as they were read.

    Of the ``common`` options, those that the method has no use for, or that are None, lapse.
    """
    check_choice("method", method := request.method, CHOICES)
    notices = []
    if method == "auto":
        method, common = "ep", {**common, "seed": options.pop("seed", common.get("seed"))}
        refusal = model_refusal(METHODS["ep"], with_data_order(request.model("ep"), X, Y))
        if refusal and not model_refusal(METHODS["gibbs"], request.model("gibbs")):
            method, notices = "gibbs", [f"The Gibbs sampler was chosen: EP {refusal}."]
    arguments = METHODS[method].options.items()
    options = {new: common[old] for old, new in arguments if common.get(old) is not None} | options
    model = with_data_order(request.model(method), X, Y)
    source = read_source(model, X, Y, sample_weight, impute, options.get("backend") != "numpy")
    return with_notices(getattr(entry, f"fit_{method}")(model, source, **options), *notices), source
