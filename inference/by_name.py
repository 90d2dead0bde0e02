"""Fit by the name of a method, as the estimators and the command line do."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..models._model import Model
from ..models.priors import Prior
from . import entry
from .checks import check_choice
from .choose_terms.reading import read_source
from .data.source import Source
from .data.tables import Table
from .methods import CHOICES, METHODS
from .public import Posterior
from .screened import fit_screened, is_for_screening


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
    hints: bool = True,
    must_screen: bool = False,
    **options: Any,
) -> tuple[Posterior, Source | None]:
    """The fit, and the data as they were read, unless that was in blocks of columns.

    Of the ``common`` options, those that the method has no use for, or that are None, lapse.
    Without ``hints``, no notice says that a target looks like counts. With ``must_screen``,
    ``"auto"`` screens whatever the size, as the refit of a screened fit to fewer rows must.
    """
    check_choice("method", method := request.method, CHOICES)
    if method == "auto":
        method = "ep"
        options.pop("seed", None)
        wide = request.model("vi")
        if must_screen or is_for_screening(wide, X):
            given = {name: value for name, value in common.items() if value is not None} | options
            return fit_screened(wide, X, Y, sample_weight, impute, **given), None
    arguments = METHODS[method].options.items()
    options = {new: common[old] for old, new in arguments if common.get(old) is not None} | options
    model = entry.checked_model(method, request.model(method), X, Y)
    may_use_gpu, takes_offsets = options.get("backend") != "numpy", method in ("ep", "nuts")
    source = read_source(model, X, Y, sample_weight, impute, may_use_gpu, hints, takes_offsets)
    return getattr(entry, f"fit_{method}")(model, source, **options), source
