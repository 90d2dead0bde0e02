"""The table of methods, with a row for each way to fit.

The pipeline, the refusals, the command line's choices and the manual all follow this table. The
command line reads it at start-up, so nothing here loads NumPy.
"""

import importlib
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
from . import refusals
from .refusals import Options

if TYPE_CHECKING:
    from ..models._model import Model
    from ..models.likelihoods import Likelihood
    from .data.problem import Problem
    from .data.source import Source
    from .posterior.building import MethodResult


def _has_learnt_covariance(model: "Model") -> bool:
    from ..models._model import has_learnt_covariance  # loads NumPy

    return has_learnt_covariance(model)


# The parts of a declaration that some method refuses, each with a test of whether a model has it.
PARTS: dict[str, Callable[["Model"], bool]] = {
    "task_covariance=GraphicalLasso()": lambda model: isinstance(
        model.task_covariance, GraphicalLasso
    ),
    "group_covariance=GraphicalLasso()": lambda model: isinstance(
        model.group_covariance, GraphicalLasso
    ),
    "a distribution or a learnt Covariance, for Σ or Ω": _has_learnt_covariance,
    "noise_prior": lambda model: model.noise_prior is not None,
    "intercept_prior": lambda model: model.intercept_prior is not None,
}


def _always(source: "Source") -> bool:
    return True


def _has_only_complete_gaussian_tasks(source: "Source") -> bool:
    return bool(source.encoding.likelihoods.is_conjugate.all() and not source.has_missing.any())


def _gibbs_draws_beyond_memory(problem: "Problem", options: Options) -> None:
    """Raise ``MemoryError`` at once, and not after the fit by EP that starts the chains."""
    from .gibbs.run import plan  # loads NumPy

    plan(problem, options["chains"], options["draws"])


class Method(NamedTuple):
    """One way to fit."""

    name: str  # the function ``fit_<name>`` leads to it; the three forms of VI share a name
    title: str
    module: str  # within this package; it defines ``run(problem, start, options)``

    # Defaults. All but the first are used by the estimators and the command line only.
    default_options: Options
    estimator_options: Mapping[str, str]  # from an estimator's parameter to the option that it sets
    default_prior: Prior
    group_covariance: InverseWishart | None = None
    task_specific: bool = False
    background: bool = False

    # Refusals.
    refused_priors: Mapping[Family, str] = {}  # each with the reason
    refused_parts: tuple[str, ...] = ()  # keys of ``PARTS``
    required_of_likelihood: str = "distribution"  # a method that each likelihood must define
    problem_refusals: tuple[Callable[["Problem", Options], str | None], ...] = ()

    # What the pipeline prepares for it.
    can_correlate_noise: Callable[["Source"], bool] = _always  # settles ``noise="auto"``
    takes_statistics: bool = True  # and so can go on from earlier rows, in ``partial_fit``
    takes_offsets: bool = False  # in the linear predictor of targets that are not Gaussian
    reads_column_blocks: bool = False  # it never holds all features, and makes its own problems
    ties_duplicates: bool = False  # duplicate columns are fitted as one
    orthogonal_groups: bool = False  # each group is rotated to its principal components
    samples_declared_parts: bool = False  # otherwise ``declared_parts`` learns them between fits
    needs_start: bool = False  # initial values from a brief fit by EP
    can_collapse: bool = False  # so its result is compared with a brief fit by EP

    def fits_likelihood(self, likelihood: "Likelihood") -> bool:
        return likelihood._defines(self.required_of_likelihood)

    @property
    def run(self) -> Callable[..., "MethodResult"]:
        """Import the algorithm only now, as some load JAX."""
        return importlib.import_module(self.module, __package__).run


_NEEDS_INDEPENDENT_GROUPS = (
    "it needs each group's γ to be independent given a few hyperparameters. If they are, define "
    "precision(), and declare those with priors.learnt(start, prior=...)"
)

EP = Method(
    name="ep",
    title="expectation propagation",
    module=".ep.result",
    default_options={"max_iter": 300, "tol": 1e-3, "backend": "auto", "progress": True},
    estimator_options={"max_iter": "max_iter", "tol": "tol", "backend": "backend"},
    default_prior=VarianceGamma(),
    task_specific=True,
    background=True,
    problem_refusals=(refusals.background_variance_without_scale,),
    takes_offsets=True,
    ties_duplicates=True,
    orthogonal_groups=True,
)

GIBBS = Method(
    name="gibbs",
    title="Gibbs sampling",
    module=".gibbs.run",
    default_options={"chains": 4, "warmup": 48, "draws": None, "seed": 0, "progress": True},
    estimator_options={"max_iter": "draws", "seed": "seed"},
    default_prior=SpikeAndSlab(),
    task_specific=True,
    background=True,
    refused_priors={"coupled": _NEEDS_INDEPENDENT_GROUPS},
    refused_parts=tuple(PARTS),
    required_of_likelihood="_latent_interval",
    problem_refusals=(refusals.latent_targets_not_in_memory, _gibbs_draws_beyond_memory),
    orthogonal_groups=True,
    needs_start=True,
)

NUTS = Method(
    name="nuts",
    title="the No-U-Turn sampler",
    module=".nuts",
    default_options={
        "draws": 500,
        "warmup": 500,
        "chains": 4,
        "collapse": None,
        "target_accept": None,
        "seed": 0,
        "progress": False,
    },
    estimator_options={"max_iter": "draws", "seed": "seed"},
    default_prior=StudentT(),
    group_covariance=InverseWishart(),
    refused_priors={
        "improper": "its posterior is improper in the limit. Use priors.StudentT(), of which "
        "ARD is the limit",
        "point_mass": "it cannot sample the point mass at zero",
    },
    problem_refusals=(
        refusals.collapse_with_incomplete_targets,
        refusals.uncollapsed_rows_not_in_memory,
    ),
    takes_statistics=False,
    takes_offsets=True,
    samples_declared_parts=True,
)

# The guide "groups". With guide="auto", the guide "joint" then gets a chance to beat its ELBO.
VI_BY_GROUPS = Method(
    name="vi",
    title="variational inference",
    module=".variational.guides",
    default_options={
        "guide": "auto",
        "start": "both",
        "accelerate": True,
        "max_iter": 3000,
        "tol": 1e-7,
        "progress": True,
    },
    estimator_options={"max_iter": "max_iter", "tol": "tol"},
    default_prior=VarianceGamma(),
    group_covariance=InverseWishart(),
    task_specific=True,
    background=True,
    problem_refusals=(refusals.background_variance_without_scale,),
    takes_offsets=True,
    needs_start=True,
    can_collapse=True,
)

# The guides "paper" and "joint".
VI_OF_THE_PAPER = VI_BY_GROUPS._replace(
    module=".variational.paper.fit",
    task_specific=False,
    problem_refusals=(refusals.background_variance_without_scale, refusals.model_beyond_the_paper),
    can_correlate_noise=_has_only_complete_gaussian_tasks,
    takes_offsets=False,
    needs_start=False,
)

# The guide "groups" on a working set of features, for which all others are screened. Only
# method="auto" leads here: see ``choose_method.is_for_screening``.
VI_SCREENED = VI_BY_GROUPS._replace(
    module=".variational.screening.result",
    default_options={"max_iter": 300, "tol": 1e-5, "backend": "auto", "progress": True},
    estimator_options=EP.estimator_options,
    problem_refusals=(),
    takes_statistics=False,
    reads_column_blocks=True,
    can_collapse=False,
    needs_start=False,
)

# The usual row for each name that users can give.
METHODS = {method.name: method for method in (EP, GIBBS, VI_BY_GROUPS, NUTS)}

# The values of ``method`` in the estimators and the command line.
CHOICES = ("auto", *METHODS)


def options_of(choice: str) -> Mapping[str, str]:
    """Give the estimators' parameters that have an effect with this choice of method."""
    return METHODS["ep" if choice == "auto" else choice].estimator_options


def unsupported_part(method: Method, model: "Model") -> str | None:
    """Say which prior, part or likelihood of the model this method cannot fit, if there is one."""
    from ..models._model import named_likelihoods  # loads NumPy

    if reason := method.refused_priors.get(family_of(model.prior)):
        return f"cannot use priors.{type(model.prior).__name__}: {reason}"
    for part in method.refused_parts:
        if PARTS[part](model):
            return f"does not support {part}"
    for name, likelihood in named_likelihoods(model):
        if not method.fits_likelihood(likelihood):
            return f"does not support likelihood={name}"
    return None


def check_supported(method: Method, model_under: Callable[[Method], "Model"]) -> None:
    """Refuse a model with a part that this method lacks, and name the methods that can fit it.

    ``model_under`` gives the model that each method would fit, as the estimators' defaults differ
    between the methods.
    """
    if cause := unsupported_part(method, model_under(method)):
        able = [
            name for name, row in METHODS.items() if not unsupported_part(row, model_under(row))
        ]
        advice = " or ".join(f"fit_{name}" for name in able) or "No method"
        raise ValueError(f"fit_{method.name} {cause}. {advice} can fit this model.")


def check_problem(method: Method, problem: "Problem", options: Options) -> None:
    """Refuse a model and data that this method cannot fit together."""
    for refusal in method.problem_refusals:
        if message := refusal(problem, options):
            raise ValueError(message)
