"""Checking whether the data have pushed a learnt hyperparameter to the end of its range."""

from typing import Any

from ...models._hyperparameters import learnt_ranges
from ...models._model import Model
from ...models.priors import InverseWishart, parts_of


def hyperparameter_notices(declared: Model, fitted: Model) -> list[str]:
    """Give a notice for each prior that had to take the most extreme shape that it allows."""
    declared_priors: list[Any] = list(parts_of(declared.prior).values())
    fitted_priors: list[Any] = list(parts_of(fitted.prior).values())
    pairs = list(zip(declared_priors, fitted_priors, strict=False))
    if isinstance(fitted.group_covariance, InverseWishart):
        pairs.append((declared.group_covariance, fitted.group_covariance))

    notices = []
    for declared_prior, fitted_prior in pairs:
        if type(declared_prior) is not type(fitted_prior):
            continue  # The model has no feature, and so has not used its prior.
        for name, allowed in learnt_ranges(declared_prior).items():
            value = getattr(fitted_prior, name)
            if value is None or not allowed.is_at_bound(value):
                continue
            notices.append(
                f"The data push the prior {type(declared_prior).__name__} to the most extreme "
                f"{name} that it allows, so do not read that value as an estimate. To see whether "
                "another prior predicts better, use cross_validate."
            )
    return notices
