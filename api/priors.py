"""Prior variants: the mixing density of each group's precision γ, and the prior of Ω."""

from sbmtl.models.priors import (
    ARD,
    GIG,
    Custom,
    GroupLasso,
    InverseWishart,
    Laplace,
    NormalInverseGaussian,
    Prior,
    StudentT,
    VarianceGamma,
    learnt,
)

__all__ = [
    "ARD",
    "GIG",
    "Custom",
    "GroupLasso",
    "InverseWishart",
    "Laplace",
    "NormalInverseGaussian",
    "Prior",
    "StudentT",
    "VarianceGamma",
    "learnt",
]
