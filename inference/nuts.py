"""This module runs the No-U-Turn sampler (NUTS) on the model's NumPyro program.

If all targets are observed Gaussians, it can run on the *collapsed* program instead, which has the
weights integrated out. They are then drawn afterwards, given the other variables.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS, DiscreteHMCGibbs, init_to_median, init_to_uniform

from ..models._arrays import Array
from .data.problem import Problem
from .diagnostics.r_hat import largest_r_hat
from .diagnostics.sampler_health import MAX_DIVERGENT_PROPORTION, MAX_R_HAT
from .memory import require_memory
from .numerics.backend import JAX
from .numerics.reuse import run_program
from .posterior.building import MethodResult
from .posterior.factors import Draws
from .posterior.programs import (
    ProgramData,
    fit_of_draws,
    program_data,
    program_identity,
    program_of,
)
from .refusals import Options
from .status import Reason, Run, Status

# Unless the user gives ``target_accept``, the step size is tuned to this rate of acceptance.
_USUAL_ACCEPTANCE = 0.9
# A posterior that has nearly vertical walls needs the shorter steps that this rate gives.
_CAUTIOUS_ACCEPTANCE = 0.99

# A fit needs about this many float64 values for each draw of each weight.
_FLOATS_PER_DRAWN_WEIGHT = 8

# These statistics of each transition are kept. The keys are NumPyro's names, and the values are
# ArviZ's.
_STATISTIC_NAMES = {
    "diverging": "diverging",
    "energy": "energy",
    "num_steps": "n_steps",
    "accept_prob": "acceptance_rate",
}


def _initial_value(site: dict[str, Any]) -> Array:
    """Start a hyperparameter at its prior's median, and any other site at random.

    A random start could give the prior a tiny shape. Then γ would underflow, and no chain move.
    """
    is_hyperparameter = site["name"].endswith("_free")
    return init_to_median(site) if is_hyperparameter else init_to_uniform(site)


def _map_chains_in_turn(run_chain: Callable[..., Any]) -> Callable[..., Any]:
    """Run the chains one after another, from a single compilation."""
    return functools.partial(jax.lax.map, run_chain)


def _default_acceptance(problem: Problem) -> float:
    """Choose the rate of acceptance to aim for.

    A label, a level or a censored value is a normal variable that has been cut off. Given the
    factors of correlated noise, its likelihood is nearly a step function.
    """
    likelihoods = problem.hierarchy.likelihoods
    is_cut_off = likelihoods.is_latent_normal & ~likelihoods.is_conjugate
    if problem.hierarchy.n_noise_factors and (is_cut_off & likelihoods.can_share_noise).any():
        return _CAUTIOUS_ACCEPTANCE
    return _USUAL_ACCEPTANCE


def _run_chains(
    problem: Problem, options: Options, data: ProgramData, key: Array, *, is_collapsed: bool
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Give the draws of each site, and the statistics of each transition. JAX can trace this."""
    kernel: Any = NUTS(
        program_of(problem, is_collapsed, data),
        target_accept_prob=options["target_accept"] or _default_acceptance(problem),
        # NumPyro would call anything but a partial function as a factory of strategies.
        init_strategy=functools.partial(_initial_value),
    )
    field_prefix = ""
    if problem.hierarchy.has_task_specific_effects:
        # An effect's rate and its tasks are discrete, and so take Gibbs steps.
        kernel = DiscreteHMCGibbs(kernel)
        field_prefix = "hmc_state."
    statistic_of_field = {field_prefix + field: name for field, name in _STATISTIC_NAMES.items()}

    sampler = MCMC(
        kernel,
        num_warmup=options["warmup"],
        num_samples=options["draws"],
        num_chains=options["chains"],
        chain_method="sequential" if options["progress"] else _map_chains_in_turn,
        progress_bar=options["progress"],
    )
    sampler.run(key, extra_fields=tuple(statistic_of_field))
    fields = sampler.get_extra_fields(group_by_chain=True)
    statistics = {name: fields[field] for field, name in statistic_of_field.items()}
    return sampler.get_samples(group_by_chain=True), statistics


def _sample(
    problem: Problem, options: Options, key: Array, *, is_collapsed: bool
) -> tuple[Draws, Draws]:
    """Compile and run the chains, and give their draws and statistics as NumPy arrays."""
    run_chains = functools.partial(_run_chains, problem, options, is_collapsed=is_collapsed)
    data = program_data(problem, is_collapsed)
    if options["progress"]:
        # A progress bar needs NumPyro's own loop. Without a bar, the whole run is compiled as one.
        draws, statistics = run_chains(data, key)
    else:
        settings = {name: value for name, value in options.items() if name != "seed"}
        identity = ("NUTS", settings, program_identity(problem, is_collapsed))
        draws, statistics = run_program(identity, run_chains, data, key)
    sites = {name: np.array(values) for name, values in draws.items()}
    return sites, {name: np.array(statistics[name]) for name in _STATISTIC_NAMES.values()}


def _status(weights: np.ndarray, diverging: np.ndarray) -> Status:
    """Judge the chains by the R-hat of the weights, and by how many transitions diverged."""
    r_hat = largest_r_hat(weights)
    divergent_proportion = diverging.mean()
    if np.isnan(r_hat) or r_hat > MAX_R_HAT:
        reason = Reason.CHAINS_DISAGREE
    elif divergent_proportion >= MAX_DIVERGENT_PROPORTION:
        reason = Reason.DIVERGED
    else:
        reason = Reason.CONVERGED

    message = None
    if reason != Reason.CONVERGED:
        message = (
            f"NUTS did not converge: the largest R-hat of the weights is {r_hat:.3f} (the limit is "
            f"{MAX_R_HAT}), and {divergent_proportion:.1%} of transitions diverged (the limit is "
            f"{MAX_DIVERGENT_PROPORTION:.0%}). Raise warmup, draws or target_accept."
        )
    n_draws = weights.shape[1]
    return Status.of_runs(reason, (Run("NUTS", n_draws, reason),), message)


def run(problem: Problem, start: None, options: Options) -> MethodResult:
    """Sample the posterior, for the pipeline."""
    is_collapsed = problem.is_complete if options["collapse"] is None else options["collapse"]
    n_weights = problem.n_tasks * len(problem.layout.group_of_column)
    n_floats = _FLOATS_PER_DRAWN_WEIGHT * options["chains"] * options["draws"] * n_weights
    require_memory(n_floats, "The draws of NUTS", "Ask for fewer draws or chains.")

    with JAX.running(problem.n_components):
        sampling_key, weights_key = jax.random.split(jax.random.key(options["seed"]))
        sites, statistics = _sample(problem, options, sampling_key, is_collapsed=is_collapsed)
        fit = fit_of_draws(
            "nuts",
            problem,
            sites,
            weights_key,
            is_collapsed=is_collapsed,
            statistics=statistics,
            judge=functools.partial(_status, diverging=statistics["diverging"]),
        )
    return MethodResult(problem, fit)
