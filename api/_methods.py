"""Fitting by the name of a method, with the defaults that suit it."""

from typing import Any

import sbmtl
from sbmtl.inference._numerics.loop import check_choice
from sbmtl.inference._posterior import Posterior
from sbmtl.models import priors


def fit_by_name(
    method: str, prior: Any, declaration: dict[str, Any], X: Any, Y: Any, **options: Any
) -> Posterior:
    """``declaration`` holds the keywords of ``Model``, where the noise may also be "auto"."""
    check_choice("method", method, ("ep", "vi", "nuts"))
    noise = declaration.get("noise", "auto")
    check_choice("noise", noise, ("auto", "shared", "per_task", "correlated"))
    if prior is None:
        prior = priors.VarianceGamma() if method == "ep" else priors.StudentT()
    declaration = declaration | {"noise": "per_task" if noise == "auto" else noise}
    model = sbmtl.Model(prior, **declaration)
    if method == "ep":
        return sbmtl.fit_ep(model, X, Y, choose_noise=noise == "auto", **options)
    if method == "vi":
        return sbmtl.fit_vi(model, X, Y, guide="joint", **options)
    return sbmtl.fit_nuts(model, X, Y, **options)
