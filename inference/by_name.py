"""Fitting by the name of a method, as the estimators and the command line do."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..models._model import Model
from ..models.priors import Prior
from .checks import check_choice
from .choose_method import is_for_screening, method_named
from .data.source import Source
from .data.tables import Table
from .methods import CHOICES, EP, VI_SCREENED, Method, check_supported
from .pipeline import Inputs, run_pipeline
from .public import Posterior


class Request(NamedTuple):
    """What the estimators and the command line ask for. ``None`` takes the method's default."""

    method: str
    prior: Prior | None
    noise: str
    task_specific: bool | None
    declaration: Mapping[str, Any]  # the other arguments of the model

    def model(self, method: Method) -> Model:
        """Declare the model, with this method's defaults for whatever was left open."""
        task_specific = method.task_specific if self.task_specific is None else self.task_specific
        return Model(
            method.default_prior if self.prior is None else self.prior,
            noise=self.noise,
            group_covariance=method.group_covariance,
            background=method.background,
            task_specific=task_specific,
            **self.declaration,
        )


def fit_by_name(
    request: Request,
    X: Table,
    Y: Table,
    estimator_parameters: Mapping[str, Any],
    *,
    sample_weight: Table = None,
    impute: bool = False,
    hints: bool = True,
    must_screen: bool = False,
    **options: Any,
) -> tuple[Posterior, Source | None]:
    """Give the fit, and the data as they were read, unless that was in blocks of columns.

    An estimator's parameter is ignored if it is ``None``, or if the method has no use for it.
    Without ``hints``, no notice says that a target looks like counts. With ``must_screen``,
    ``"auto"`` screens whatever the size, as the refit of a screened fit to fewer rows must.
    """
    check_choice("method", request.method, CHOICES)
    if request.method == "auto":
        options.pop("seed", None)  # neither EP nor screening draws anything
        is_screened = must_screen or is_for_screening(request.model(VI_SCREENED), X)
        method = VI_SCREENED if is_screened else EP
    else:
        method = method_named(request.method, options)
        check_supported(method, request.model)

    for parameter, option in method.estimator_options.items():
        if estimator_parameters.get(parameter) is not None:
            options.setdefault(option, estimator_parameters[parameter])
    inputs = Inputs(X, Y, sample_weight, impute, hints)
    fit, source = run_pipeline(method, request.model(method), inputs, options)
    return Posterior(fit), source
