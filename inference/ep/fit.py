"""This module runs EP to a fixed point, and makes a second run if that point looks poor.

The two runs share one budget of iterations.
"""

from typing import NamedTuple

from ...models._model import Model
from ..data.problem import Problem, make_problem
from ..data.source import Source
from ..numerics import backend as backends
from ..numerics.backend import JAX, NUMPY, Backend
from ..posterior.building import Marginals
from ..progress import progress_bar
from ..status import Reason, Run
from .iteration import Iterate, Iteration
from .loop import Outcome, Plan, iterate_until_settled
from .restart import predicts_better, variances_for_restart


class Result(NamedTuple):
    """The iterate that a fit reports, on the host, and how the fit came to it."""

    iterate: Iterate  # the one that converged, or else the one that changed least
    reason: Reason
    runs: tuple[Run, ...]
    mean_marginals: Marginals | None = None  # of oscillating iterates, whose means ``iterate`` has
    was_restart_cut_short: bool = False

    @property
    def n_iter(self) -> int:
        """Count the iterations of all the runs."""
        return sum(run.n_iter for run in self.runs)


def make_ep_problem(model: Model, source: Source) -> Problem:
    """Make a problem in the coordinates that EP needs.

    Each weight has its own site, so duplicate columns are tied, and each group is made orthogonal.
    """
    return make_problem(model, source, tie_duplicates=True, orthogonal_groups=True)


def choose_backend(name: str, problem: Problem) -> Backend:
    """Give the backend of this name, or for "auto" the one that should be quicker.

    In each iteration, NumPy makes dozens of passes over the observations that are not Gaussian. JAX
    fuses those passes, and can use a GPU, but has to compile first.
    """
    if name != "auto":
        return JAX if name == "jax" else NUMPY
    n_rows = problem.source.summary.n_rows
    n_features = len(problem.layout.order)
    n_non_gaussian = n_rows * (~problem.hierarchy.likelihoods.is_conjugate).sum()
    if backends.repays_compiling(n_non_gaussian) or backends.repays_gpu(n_rows, n_features):
        return JAX
    return NUMPY


def _first_result(outcome: Outcome) -> Result:
    """Make the result of a fit that has had one run."""
    if outcome.iterate is None:
        raise FloatingPointError(
            "EP produced no finite iterate. Check that fixed hyperparameters suit the scale of "
            "the data, or leave standardize=True."
        )
    runs = (Run("EP", outcome.n_iter, outcome.reason),)
    return Result(outcome.iterate, outcome.reason, runs, outcome.mean_marginals)


def _better_result(plan: Plan, first: Result, second: Outcome) -> Result:
    """Report whichever of the two runs predicts better, and list both."""
    if second.iterate is not None and predicts_better(
        plan.iteration, second.iterate, first.iterate
    ):
        second_reason = second.reason
        result = Result(second.iterate, second.reason, first.runs, second.mean_marginals)
    elif first.n_iter + second.n_iter == plan.max_iter:
        # With more iterations, the second run might have been the better one.
        second_reason = Reason.OUT_OF_ITERATIONS
        result = first._replace(reason=Reason.OUT_OF_ITERATIONS, was_restart_cut_short=True)
    else:
        second_reason = Reason.ABANDONED
        result = first
    second_run = Run("EP, from a wider start", second.n_iter, second_reason)
    return result._replace(runs=(*first.runs, second_run))


def run(
    problem: Problem, backend: Backend, max_iter: int, tol: float, progress: bool
) -> tuple[Iteration, Result]:
    """Run EP until it converges, or has used up ``max_iter`` iterations.

    If the residuals of the first run show an effect that it has missed, a second run starts from
    sites that are wide enough for that effect.
    """
    factorized_size = problem.n_components
    if not backend.is_compiled:
        # NumPy gives the P×P products to BLAS too, whereas JAX has its own threads for them.
        factorized_size = max(factorized_size, problem.n_tasks)

    with backend.running(factorized_size), progress_bar("EP" if progress else None) as bar:
        iteration = Iteration.of(problem, backend)
        plan = Plan(iteration, tol, max_iter)
        first = _first_result(iterate_until_settled(plan, bar))
        if first.reason == Reason.OUT_OF_ITERATIONS:
            return iteration, first

        extra_variance = variances_for_restart(iteration, first.iterate)
        if extra_variance is None:
            return iteration, first
        plan = plan._replace(
            extra_variance=extra_variance, n_earlier_iterations=first.n_iter, baseline=first.iterate
        )
        return iteration, _better_result(plan, first, iterate_until_settled(plan, bar))
