"""Fitting by the name of a method, with the defaults that suit it."""

from collections.abc import Mapping
from typing import Any

from ...models._constants import NOISES
from ...models._model import Model
from ...models.priors import Prior
from .._data.tables import Table
from .._helpers.checks import check_choice
from .._posterior import Posterior
from . import entry
from .methods import METHODS


def default_model(
    method: str, prior: Prior | None, noise: str, task_specific: bool | None, **declaration: Any
) -> Model:
    """The noise may also be ``"auto"``, which is per task unless the method chooses it."""
    check_choice("method", method, METHODS)
    check_choice("noise", noise, ("auto", *NOISES))
    return Model(
        METHODS[method].default_prior if prior is None else prior,
        noise="per_task" if noise == "auto" else noise,
        group_covariance=METHODS[method].group_covariance,
        task_specific=METHODS[method].task_specific if task_specific is None else task_specific,
        **declaration,
    )


def fit_by_name(
    method: str, model: Model, X: Table, Y: Table, common: Mapping[str, object], **options: object
) -> Posterior:
    """Of the ``common`` options, those that the method has no use for, or that are None, lapse."""
    row = METHODS[method]
    translated = {
        argument: common[option]
        for option, argument in row.options.items()
        if common.get(option) is not None
    }
    fit = getattr(entry, f"fit_{method}")
    return fit(model, X, Y, **{**row.default_options, **translated, **options})
