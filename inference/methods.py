"""The table of methods. Refusals, the command line's choices and the manual all follow it.

The command line reads it without loading NumPy.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from ..models.priors import (
    Family,
    GraphicalLasso,
    InverseWishart,
    Prior,
    SpikeAndSlab,
    StudentT,
    VarianceGamma,
    family_of,
)

if TYPE_CHECKING:
    from ..models._model import Model
    from ..models.likelihoods import Likelihood


class Method(NamedTuple):
    """``fit_<name>`` is its entry point."""

    name: str
    title: str
    default_prior: Prior  # of the estimators and the command line, like the next four
    options: Mapping[str, str]  # the argument that each of their common options becomes
    group_covariance: InverseWishart | None = None
    task_specific: bool = False
    background: bool = False
    refused_priors: Mapping[Family, str] = {}  # with the reason
    refused_parts: tuple[str, ...] = ()  # of ``PARTS``
    correlates_labels: bool = True
    likelihood_needs: str = "distribution"  # the method of ``Likelihood`` that it needs
    takes_statistics: bool = True  # and so can go on from earlier rows, in ``partial_fit``

    def fits_likelihood(self, likelihood: "Likelihood") -> bool:
        return likelihood._defines(self.likelihood_needs)


PARTS: dict[str, Callable[["Model"], bool]] = {
    "task_specific=True": lambda model: model.task_specific,
    "background=True": lambda model: model.background,
    "task_covariance=GraphicalLasso()": lambda model: isinstance(
        model.task_covariance, GraphicalLasso
    ),
    "group_covariance=GraphicalLasso()": lambda model: isinstance(
        model.group_covariance, GraphicalLasso
    ),
}
"""Whether a model declares each part that some method refuses."""
_COUPLED = (
    "it needs each group's γ to be independent given a few hyperparameters. If they are, define "
    "precision(), and declare those with priors.learnt(start, prior=...)"
)

_ROWS = (
    Method(
        name="ep",
        title="expectation propagation",
        refused_priors={"coupled": _COUPLED},
        refused_parts=("background=True",),
        default_prior=VarianceGamma(),
        task_specific=True,
        options={"max_iter": "max_iter", "tol": "tol", "backend": "backend"},
    ),
    Method(
        name="gibbs",
        title="Gibbs sampling",
        refused_priors={"coupled": _COUPLED},
        refused_parts=("task_covariance=GraphicalLasso()", "group_covariance=GraphicalLasso()"),
        likelihood_needs="_latent_interval",
        default_prior=SpikeAndSlab(),
        task_specific=True,
        background=True,
        options={"max_iter": "draws", "seed": "seed"},
    ),
    Method(
        name="vi",
        title="variational inference",
        refused_parts=("task_specific=True",),
        correlates_labels=False,
        likelihood_needs="_latent_interval",
        default_prior=VarianceGamma(),
        group_covariance=InverseWishart(),
        background=True,
        options={"max_iter": "max_iter", "tol": "tol"},
    ),
    Method(
        name="nuts",
        title="the No-U-Turn sampler",
        refused_priors={
            "improper": "its posterior is improper in the limit. Use priors.StudentT(), of which "
            "ARD is the limit",
            "point_mass": "it cannot sample the point mass at zero",
        },
        takes_statistics=False,
        default_prior=StudentT(),
        group_covariance=InverseWishart(),
        options={"max_iter": "draws", "seed": "seed"},
    ),
)
METHODS = {method.name: method for method in _ROWS}
CHOICES = ("auto", *METHODS)
"""Of the estimators and the command line."""


def options_of(choice: str) -> Mapping[str, str]:
    return METHODS["ep" if choice == "auto" else choice].options


def model_refusal(method: Method, model: "Model") -> str | None:
    """Why this method cannot fit the model, if it cannot."""
    from ..models._model import gives_labels_correlated_noise, named_likelihoods  # loads NumPy

    if reason := method.refused_priors.get(family_of(model.prior)):
        return f"cannot use priors.{type(model.prior).__name__}: {reason}"
    for part in method.refused_parts:
        if PARTS[part](model):
            return f"does not support {part}"
    for name, likelihood in named_likelihoods(model):
        if not method.fits_likelihood(likelihood):
            return f"does not support likelihood={name}"
    if gives_labels_correlated_noise(model) and not method.correlates_labels:
        return "has correlated noise only among Gaussian tasks, and not for a label or the like"
    return None


def check_support(name: str, model: "Model") -> None:
    """Refuse what this method cannot fit, and name the methods that can."""
    if refusal := model_refusal(METHODS[name], model):
        able = [m.name for m in METHODS.values() if not model_refusal(m, model)]
        advice = " or ".join(f"fit_{other}" for other in able) or "No method"
        raise ValueError(f"fit_{name} {refusal}. {advice} can fit this model.")
