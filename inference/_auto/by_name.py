"""Fitting by the name of a method, with the defaults that suit it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...models._model import Model
from ...models.priors import Prior
from .._data.source import Source, read_source, with_data_order
from .._data.tables import Table
from .._helpers.checks import check_choice
from .._posterior import Posterior
from . import entry
from .choice import fit_auto
from .methods import CHOICES, METHODS, options_of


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
    options = {
        argument: common[option]
        for option, argument in options_of(method).items()
        if common.get(option) is not None
    } | options
    names = ["ep", "gibbs"] if method == "auto" else [method]
    models = [with_data_order(request.model(name), X, Y) for name in names]
    may_use_gpu = options.get("backend") != "numpy"
    source = read_source(models[0], X, Y, sample_weight, impute, may_use_gpu)
    if method == "auto":
        return fit_auto(models[0], models[1], source, **options), source
    fit = getattr(entry, f"fit_{method}")
    return fit(models[0], source, **{**METHODS[method].default_options, **options}), source
