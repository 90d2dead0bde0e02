"""This module gathers the likelihoods, which users reach as ``sbmtl.likelihoods``."""

from ._likelihoods.base import Likelihood
from ._likelihoods.binomial import Binomial
from ._likelihoods.censored import Censored
from ._likelihoods.classes import Categorical
from ._likelihoods.counts import NegativeBinomial, Poisson, ZeroInflated
from ._likelihoods.discrete import Ordinal, Probit
from ._likelihoods.latent import Gaussian, LogNormal
from ._likelihoods.student_t import StudentT

__all__ = [
    "Binomial",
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
    "ZeroInflated",
]

# These are the names that ``Model(likelihood=...)`` and the command line accept.
BY_NAME: dict[str, Likelihood] = {
    "gaussian": Gaussian(),
    "student_t": StudentT(),
    "lognormal": LogNormal(),
    "poisson": Poisson(),
    "negative_binomial": NegativeBinomial(),
    "zero_inflated": ZeroInflated(),
    "binomial": Binomial(),
    "probit": Probit(),
    "ordinal": Ordinal(),
    "categorical": Categorical(),
}
