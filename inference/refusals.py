"""What some ways to fit cannot do. The table of methods lists the refusals of each.

A refusal is a function that returns a message, with the cause and a way out, or ``None`` if all is
well. It is asked once the data have been read.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..models.priors import GraphicalLasso, family_of

if TYPE_CHECKING:
    from .data.problem import Problem

type Options = Mapping[str, Any]


def background_variance_without_scale(problem: "Problem", options: Options) -> str | None:
    if problem.hierarchy.background_variance is not None and problem.hierarchy.learns_tau:
        return "With background_variance, EP and VI need tau or task_covariance too."
    return None


def _has_offsets(problem: "Problem") -> bool:
    """Say whether a random effect of many levels is an offset to targets that cannot absorb it."""
    from .data.random_effects import RandomEffectTerm  # loads NumPy

    encoding = problem.source.encoding
    is_offset = (term.effects is not None for term, _ in encoding.terms_of(RandomEffectTerm))
    return any(is_offset) and not encoding.likelihoods.is_conjugate.all()


def part_beyond_the_paper(problem: "Problem") -> str | None:
    """Name a part of the model that only the guide ``"groups"`` can fit, if there is one."""
    from ..models._model import has_learnt_covariance  # loads NumPy

    model = problem.declared
    covariances = (model.task_covariance, model.group_covariance)
    if family_of(model.prior) == "point_mass":
        return "a prior with a point mass"
    if family_of(model.prior) == "coupled":
        return "a prior that is written as statements"
    if problem.hierarchy.holds_scale and problem.hierarchy.rank:
        return "hold_scale=True with a Σ whose shape is learnt"
    if model.noise_prior is not None or model.intercept_prior is not None:
        return "noise_prior or intercept_prior"
    if has_learnt_covariance(model):
        return "a distribution or a learnt Covariance, for Σ or Ω"
    if model.background:
        return "a background"
    if problem.hierarchy.has_task_specific_effects:
        return "task-specific effects"
    if not problem.hierarchy.likelihoods.is_latent_normal.all():
        return "a likelihood without a latent normal variable, such as that of a count"
    if model.noise == "correlated" and not problem.is_complete:
        return "correlated noise with labels or missing targets"
    if _has_offsets(problem):
        return "offsets in the linear predictor"
    if model.annotations is not None:
        return "annotations"
    if any(isinstance(covariance, GraphicalLasso) for covariance in covariances):
        return "a graphical lasso"
    return None


def model_beyond_the_paper(problem: "Problem", options: Options) -> str | None:
    if part := part_beyond_the_paper(problem):
        return f'The guide {options["guide"]!r} cannot fit {part}. Use guide="groups".'
    return None


def latent_targets_not_in_memory(problem: "Problem", options: Options) -> str | None:
    if problem.source.whole is not None or problem.is_complete:
        return None
    return (
        "fit_gibbs needs the rows in memory, unless the targets are continuous and complete. "
        "fit_ep can fit these data."
    )


def collapse_with_incomplete_targets(problem: "Problem", options: Options) -> str | None:
    if options["collapse"] and not problem.is_complete:
        return "collapse=True needs Gaussian targets with none missing."
    return None


def uncollapsed_rows_not_in_memory(problem: "Problem", options: Options) -> str | None:
    is_collapsed = problem.is_complete and options["collapse"] is not False
    if problem.source.whole is None and not is_collapsed:
        return "fit_nuts needs the rows in memory, unless W is integrated out."
    return None
