"""The kinds of target, which users reach as ``sbmtl.likelihoods``."""

from ._likelihoods.base import Likelihood
from ._likelihoods.discrete import Categorical, NegativeBinomial, Ordinal, Poisson, Probit
from ._likelihoods.latent import Censored, Gaussian, LogNormal
from ._likelihoods.student_t import StudentT

__all__ = [
    "Categorical",
    "Censored",
    "Gaussian",
    "Likelihood",
    "LogNormal",
    "NegativeBinomial",
    "Ordinal",
    "Poisson",
    "Probit",
    "StudentT",
]

BY_NAME: dict[str, Likelihood] = {
    "gaussian": Gaussian(),
    "student_t": StudentT(),
    "lognormal": LogNormal(),
    "poisson": Poisson(),
    "negative_binomial": NegativeBinomial(),
    "probit": Probit(),
    "ordinal": Ordinal(),
    "categorical": Categorical(),
}
"""The names that ``Model(likelihood=...)`` and the command line take."""
