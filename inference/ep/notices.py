"""This module words what a fit by EP tells its user: why it stopped, and what it noticed."""

import numpy as np

from ...models._likelihoods.tasks import TaskLikelihoods
from ...models.likelihoods import Poisson
from ..checks import each_of, listed
from ..data.batches import Batch, open_batches
from ..data.problem import Problem
from ..numerics.backend import NUMPY
from ..posterior.building import model_fitted_on_grid
from ..status import Reason, WarningNotice
from . import tuning
from .fit import Result
from .iteration import Iterate
from .observation_sites import PosteriorForRows, observation_sites, posterior_for_rows
from .state import Settings


def stopping_message(result: Result) -> str | None:
    """Say what happened and what to try, unless EP simply converged."""
    if result.reason == Reason.CONVERGED:
        return None
    if result.reason == Reason.AVERAGED:
        return (
            "EP's iterates oscillate, as happens with nearly collinear features, so this fit is "
            'their mean, which is steady. To check it, use method="gibbs".'
        )
    if result.was_restart_cut_short:
        return (
            f"EP did not converge in {result.n_iter} iterations. Its first run settled on a fit "
            "that the residuals cast doubt on, and its restart was cut short. This is the first "
            "run's fit. Raise max_iter."
        )
    return (
        f"EP did not converge in {result.n_iter} iterations; this is the iterate that changed "
        "least. Raise max_iter, or group collinear features."
    )


def _task_names(problem: Problem, is_marked: np.ndarray) -> str:
    """List the names of the marked tasks, given a mask over the fitted tasks."""
    preprocessing = problem.preprocessing
    return listed([preprocessing.encoding.tasks[task] for task in preprocessing.fitted[is_marked]])


def duplicate_notices(problem: Problem) -> list[str]:
    """Name the features that were fitted as one because they are duplicates."""
    has_duplicate = problem.duplicates.counts > 1
    if not has_duplicate.any():
        return []
    names = np.array(problem.preprocessing.encoding.features)[has_duplicate].tolist()
    return [
        f"{each_of('feature', names)} has a duplicate, up to its unit. Duplicates divide one "
        "weight and its probability between them, and share a credible set."
    ]


def _squared_scores_and_information(
    batch: Batch, posterior: PosteriorForRows, is_wide: bool, likelihoods: TaskLikelihoods
) -> np.ndarray:
    """Sum each task's squared scores and its information, (2, P).

    The two sums agree if the task's likelihood is right.
    """
    sites = observation_sites(batch, posterior, is_wide, likelihoods)
    information = sites.precision / (1 + sites.precision * sites.factors.cavity_variance)
    return np.asarray(batch.sample_weights @ np.array([sites.score**2, information]))


def overdispersion_notices(problem: Problem, iterate: Iterate, settings: Settings) -> list[str]:
    """Warn of the Poisson tasks that vary far more than Poisson counts do."""
    likelihoods = problem.hierarchy.likelihoods
    is_poisson = np.array([likelihood == Poisson() for likelihood in likelihoods.by_task])
    if not is_poisson.any():
        return []
    batches = open_batches(problem, NUMPY)
    posterior = posterior_for_rows(iterate.linear, iterate.working, settings, batches.is_wide)
    squared_scores, information = batches.sum(
        _squared_scores_and_information, posterior, likelihoods=likelihoods
    )
    is_overdispersed = is_poisson & (squared_scores > tuning.MAX_OVERDISPERSION * information)
    if not is_overdispersed.any():
        return []
    largest_ratio = (squared_scores[is_overdispersed] / information[is_overdispersed]).max()
    notice = (
        f"Target {_task_names(problem, is_overdispersed)} varies up to {largest_ratio:.3g} times "
        "as much as Poisson counts do, so the fit is too sure of itself. Use negative_binomial."
    )
    return [WarningNotice(notice)]


def declaration_notices(problem: Problem, settings: Settings) -> list[str]:
    """Name each part of the declared model that EP does not fit as it stands."""
    hierarchy = problem.hierarchy
    _, notices = model_fitted_on_grid(problem, "EP")

    declares_rank_or_tau = problem.declared.rank is not None or settings.tau is not None
    if declares_rank_or_tau and settings.learns_task_covariance and settings.has_pooled_tasks:
        notices.append(
            "EP's estimate of Σ has the given rank plus a multiple of the noise covariance, so "
            "tau sets only its size."
        )
    if hierarchy.rank > settings.n_tasks:
        notices.append(f"EP learns Σ itself, so a rank above {settings.n_tasks} adds nothing.")
    return notices
