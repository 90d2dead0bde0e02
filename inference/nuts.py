"""NUTS on the model's NumPyro program, or on its form with the weights integrated out."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS, DiscreteHMCGibbs, init_to_median, init_to_uniform

from ..models._arrays import Array
from .data.problem import Problem
from .memory import require_memory
from .numerics.backend import JAX
from .posterior.building import MethodResult
from .posterior.fit import largest_r_hat
from .posterior.programs import fit_of_draws, program_of
from .refusals import Options
from .status import Reason, Run, Status

_LARGEST_R_HAT = 1.05
_MOST_DIVERGENT = 0.01


_STATISTICS = {
    "diverging": "diverging",
    "energy": "energy",
    "num_steps": "n_steps",
    "accept_prob": "acceptance_rate",
}


def _start(site: dict[str, Any]) -> Array:
    """Hyperparameters start mid-prior: from a tiny shape γ underflows, and no chain moves."""
    return (init_to_median if site["name"].endswith("_free") else init_to_uniform)(site)


def _in_turn(chain: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(jax.lax.map, chain)


def _judge(weights: np.ndarray, diverging: np.ndarray) -> Status:
    """Judge the chains by the R-hat of the weights, and by how many transitions diverged."""
    r_hat = largest_r_hat(weights)
    if not r_hat <= _LARGEST_R_HAT:
        reason = Reason.CHAINS_DISAGREE
    elif diverging.mean() >= _MOST_DIVERGENT:
        reason = Reason.DIVERGED
    else:
        reason = Reason.CONVERGED
    message = (
        f"NUTS did not converge: the largest R-hat of W is {r_hat:.3f} and {diverging.mean():.1%} "
        "of transitions diverged. Raise warmup, draws or target_accept."
    )
    runs = (Run("NUTS", weights.shape[1], reason),)
    return Status.of_runs(reason, runs, None if reason == Reason.CONVERGED else message)


def _usual_acceptance(problem: Problem) -> float:
    """Given its row's factors, a cut-off normal is nearly a step, which needs short leaps."""
    likelihoods = problem.hierarchy.likelihoods
    is_cut_off = likelihoods.is_latent_normal & ~likelihoods.is_conjugate
    return 0.99 if problem.hierarchy.n_noise_factors and is_cut_off.any() else 0.9


def run(problem: Problem, start: None, options: Options) -> MethodResult:
    chains, draws, progress = options["chains"], options["draws"], options["progress"]
    is_collapsed = problem.is_complete if options["collapse"] is None else options["collapse"]
    n_weights = problem.n_tasks * len(problem.layout.group_of_column)
    require_memory(8 * chains * draws * n_weights, "The draws of NUTS", "Ask for fewer.")
    with JAX.running(problem.n_axes):
        sampling_key, weights_key = jax.random.split(jax.random.key(options["seed"]))
        strategy = functools.partial(_start)  # NumPyro calls anything else as a factory
        program, prefix = program_of(problem, is_collapsed), ""
        acceptance = options["target_accept"] or _usual_acceptance(problem)
        kernel: Any = NUTS(program, target_accept_prob=acceptance, init_strategy=strategy)
        if problem.hierarchy.has_task_specific_effects:  # each group's task takes a Gibbs step
            kernel, prefix = DiscreteHMCGibbs(kernel), "hmc_state."
        sampler = MCMC(
            kernel,
            num_warmup=options["warmup"],
            num_samples=draws,
            num_chains=chains,
            # lax.map runs the chains in turn from one compilation, but cannot show a bar.
            chain_method="sequential" if progress else _in_turn,
            progress_bar=progress,
        )

        def sample(key: Array) -> tuple[Any, Any]:
            sampler.run(key, extra_fields=tuple(prefix + name for name in _STATISTICS))
            return sampler.get_samples(True), sampler.get_extra_fields(True)

        found, fields = sample(sampling_key) if progress else JAX.run_once(sample, sampling_key)
        sites = {name: np.array(values) for name, values in found.items()}
        statistics = {new: np.array(fields[prefix + old]) for old, new in _STATISTICS.items()}
        fit = fit_of_draws(
            "nuts",
            problem,
            sites,
            weights_key,
            is_collapsed=is_collapsed,
            statistics=statistics,
            judge=functools.partial(_judge, diverging=statistics["diverging"]),
        )
    return MethodResult(problem, fit)
