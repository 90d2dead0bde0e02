"""The Gibbs sampler on a problem, with half of its chains started from EP."""

import dataclasses

import numpy as np

from ...models._model import Model
from ...models.priors import VarianceGamma
from .._data.problem import Problem, make_problem
from .._data.source import Source
from .._ep.run import Runner, make_ep_problem
from .._mcmc.gibbs import tuning
from .._numerics.backend import JAX, NUMPY
from .._posterior import Posterior, fit_of
from .noise import fit_noise

_GUESS_ITERATIONS, _GUESS_TOLERANCE = 6, 1e-2


def make_gibbs_problem(model: Model, source: Source, choose_noise: bool) -> Problem:
    """The features within each group are made orthogonal, so that its evidence is a sum."""
    if choose_noise:
        n_gaussian = source.encoding.likelihoods.is_conjugate.sum()
        may_correlate = n_gaussian > 1 and source.summary.has_target_products
        model = dataclasses.replace(model, noise="correlated" if may_correlate else "per_task")
    return make_problem(model, source, orthogonal_groups=True)


def _brief_ep(problem: Problem) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The fields of a ``Guess``. It is only a start, so it takes the quickest model."""
    model = dataclasses.replace(
        problem.declared,
        prior=VarianceGamma(),
        task_specific=False,
        noise="shared" if problem.declared.noise == "shared" else "per_task",
        noise_variance=None,
    )
    own = make_ep_problem(model, problem.source._replace(backend=NUMPY))
    with JAX.running(own.n_axes):  # as the sampler will, for its threads
        runner = Runner.of(own, NUMPY, _GUESS_ITERATIONS, _GUESS_TOLERANCE, progress=False)
        last = fit_noise(runner, choose_noise=False).last
    weights = np.hstack([last.linear.solution.mean, last.linear.offsets.mean])
    learnt = np.asarray(last.state.pseudo_data.parameters)
    return weights, np.diag(last.noise), learnt.reshape(-1, own.n_tasks)


def sample(
    problem: Problem,
    ep: Posterior | None = None,
    *,
    chains: int = tuning.CHAINS,
    warmup: int = tuning.WARMUP,
    draws: int | None = None,
    seed: int,
    progress: bool,
) -> Posterior:
    from .._mcmc.gibbs import run  # loads JAX

    lengths = run.plan(problem, chains, draws)
    if ep is None or problem.hierarchy.likelihoods.parameters.start.size:
        guess = run.Guess(*_brief_ep(problem))
    else:
        guess = run.Guess(
            fit_of(ep).weights.mean,
            np.diag(fit_of(ep).estimates.noise),
            np.zeros((0, problem.n_tasks)),
        )
    return run.run(
        problem, guess, chains=chains, warmup=warmup, lengths=lengths, seed=seed, progress=progress
    )
