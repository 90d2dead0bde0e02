"""NUTS on the same model: the baseline that VI and EP are checked against."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.diagnostics import split_gelman_rubin
from numpyro.infer import MCMC, NUTS, init_to_median, init_to_uniform
from numpyro.infer.reparam import Reparam, TransformReparam

from ...models._model import Model
from ...models._numpyro.gig import bounded_exp
from ...models._numpyro.program import sample_noise
from ...models.distributions import GIG
from .._data.problem import Problem, make_problem
from .._data.source import read_source
from .._helpers.memory import require_memory
from .._numerics.loop import check_choice, check_count, fitting, warn_unconverged
from .._posterior import Estimates, Posterior, offsets_only
from .._results.scales import SampledScales
from .._results.weights import SampledWeights
from .collapsed import collapsed_program, draw_weights, sample_given

_LARGEST_R_HAT = 1.05
_LARGEST_DIVERGENT_SHARE = 0.01
_HIDDEN_ENDINGS = ("_base", "_free", "_root", "offsets")
_STATISTICS = {
    "diverging": "diverging",
    "energy": "energy",
    "num_steps": "n_steps",
    "accept_prob": "acceptance_rate",
}


class _GammaLimitReparam(Reparam):
    """Draw Gamma(a) as Gamma(a + 1) · U^(1/a).

    With a small shape, ln γ has a tail 1/a long beside a wall of width 1, which no one step size
    suits. These two variables have unit scale whatever the shape.
    """

    def __call__(self, name: str, fn: Any, obs: Any) -> tuple[Any, Any]:
        law = self._unwrap(fn)[0]
        if not (isinstance(law, GIG) and (law._no_chi or law._no_phi)):
            return fn, obs
        shape = jnp.broadcast_to(jnp.abs(law.omega), fn.event_shape)
        body = numpyro.sample(f"{name}_body_base", dist.Gamma(shape + 1).to_event(1))
        depth = numpyro.sample(f"{name}_depth_base", dist.Logistic(0 * shape).to_event(1))
        log_draw = jnp.log(body) + jax.nn.log_sigmoid(depth) / shape
        return None, bounded_exp(
            jnp.sign(law.omega) * (log_draw - jnp.log((law.chi + law.phi) / 2))
        )


def _start(site: Any) -> Any:
    """Hyperparameters start mid-prior: from a tiny shape γ underflows, and no chain moves."""
    return (init_to_median if site["name"].endswith("_free") else init_to_uniform)(site)


def _program(problem: Problem, is_collapsed: bool) -> Any:
    config: dict[str, Any] = {"gamma": _GammaLimitReparam()}
    if is_collapsed:
        data = jax.device_put(problem.data)
        program = functools.partial(collapsed_program, problem.model, problem.layout, data)
        return handlers.reparam(program, config=config)
    if (whole := problem.source.whole) is None:
        raise ValueError("fit_nuts needs the rows in memory, unless W is integrated out.")
    record = problem.preprocessing
    X, Y = record.model_features(whole.features), record.internal_targets(whole.targets)
    config |= {"W": TransformReparam(), "Z": TransformReparam()}
    program = functools.partial(problem.model, X, Y, sample_weight=whole.weights)
    return handlers.reparam(program, config=config)


def _complete_draws(problem: Problem, sites: dict[str, Any], key: Any, is_collapsed: bool) -> Any:
    """Each draw's internal weights, Z and noise root."""
    model, layout, n_tasks = problem.model, problem.layout, problem.n_tasks
    data = jax.device_put(problem.data)

    def complete(arguments: tuple[dict[str, Any], Any]) -> tuple[Any, Any, Any]:
        draw, key = arguments
        with handlers.substitute(data=draw):
            root = sample_noise(model, n_tasks)
            root = root if model.noise == "correlated" else jnp.diag(root)
            if not is_collapsed:
                weights = jnp.column_stack([draw["W"][:, layout.column_order], draw["mu"]])
                return weights, draw.get("Z"), root
            weights, latent = draw_weights(key, data, sample_given(model, layout, n_tasks))
        return weights, latent[:, np.argsort(layout.order)] if len(latent) else None, root

    shape = sites["gamma"].shape[:2]
    flat = {name: v.reshape(-1, *v.shape[2:]) for name, v in sites.items()}
    completed = jax.lax.map(complete, (flat, jax.random.split(key, np.prod(shape))))
    return jax.tree.map(lambda v: np.array(v).reshape(*shape, *v.shape[1:]), completed)


def _estimates(problem: Problem, weights: np.ndarray, sites: Any, roots: np.ndarray) -> Estimates:
    flat = weights.reshape(-1, weights.shape[-1]) @ problem.preprocessing.weight_functionals().T
    draws = flat.reshape(-1, problem.n_tasks, flat.shape[-1])
    lfsr = np.minimum((draws >= 0).mean(0), (draws <= 0).mean(0))
    noise = (roots @ roots.mT).mean((0, 1)) if roots.ndim == 4 else np.diag((roots**2).mean((0, 1)))
    # Σ's size is not identified, so each draw counts by its shape alone.
    covariances = sites["task_covariance"]
    sizes = np.einsum("...aa", covariances)[..., None, None]
    covariance = (covariances / sizes).mean((0, 1)) * np.median(sizes)

    design, n_shrunk = problem.data.design, len(problem.layout.order)
    shifts = (weights - weights.mean((0, 1))).reshape(-1, weights.shape[-1])
    spread = design.inner_diagonal(shifts[:, :n_shrunk], design.response(shifts[:, :n_shrunk]))
    spread += shifts[:, n_shrunk:] ** 2 @ problem.data.offset_norms
    fit_variance = (
        np.asarray(spread).reshape(-1, problem.n_tasks).mean(0) / problem.data.total_weight
    )
    return Estimates(draws.std(0), lfsr, covariance, noise, fit_variance)


def _health_notices(weights: np.ndarray, diverging: np.ndarray) -> tuple[str, ...]:
    r_hat = float(np.max(split_gelman_rubin(weights)))
    if r_hat <= _LARGEST_R_HAT and diverging.mean() < _LARGEST_DIVERGENT_SHARE:
        return ()
    message = (
        f"NUTS did not converge: the largest R-hat of W is {r_hat:.3f} and {diverging.mean():.1%} "
        "of transitions diverged. Raise warmup, draws or target_accept."
    )
    warn_unconverged(message)
    return (message,)


def fit_nuts(
    model: Model,
    X: Any,
    Y: Any = None,
    *,
    sample_weight: Any = None,
    draws: int = 500,
    warmup: int = 500,
    chains: int = 4,
    collapse: bool | None = None,
    target_accept: float = 0.9,
    seed: int = 0,
    impute: bool = False,
    progress: bool = False,
) -> Posterior:
    """Sample the posterior with NUTS. Hyperparameters that were left out get weak priors.

    The fit counts as converged when split R-hat is at most 1.05 for every weight and under 1% of
    transitions diverge; otherwise it warns.

    Parameters
    ----------
    X, Y, sample_weight, impute
        As for :func:`fit_vi`.
    draws, warmup, chains
        Kept and discarded transitions per chain, and the number of chains.
    collapse
        Integrate W and Z out and draw them exactly afterwards, which mixes well at any noise
        level. It needs complete Gaussian targets, and is then the default. Otherwise W and Z
        are sampled non-centred.
    progress
        Show NumPyro's progress bar, which slows sampling.
    """
    check_count("draws", draws, 4)
    check_count("warmup", warmup, 0)
    check_count("chains", chains)
    check_choice("collapse", collapse, (None, True, False))
    if not 0 < target_accept < 1:
        raise ValueError(f"target_accept must lie between 0 and 1; got {target_accept!r}.")
    source = read_source(model, X, Y, sample_weight, impute)
    if not model.prior._is_proper:
        raise ValueError(
            "NUTS cannot sample under ARD, whose posterior is improper in the limit. "
            "Use priors.StudentT(), of which ARD is the limit."
        )
    problem = make_problem(model, source)
    if not problem.n_tasks:
        return offsets_only("nuts", problem)
    if collapse and problem.blocks is not None:
        raise ValueError("collapse=True needs Gaussian targets with none missing.")
    is_collapsed = problem.blocks is None if collapse is None else collapse
    n_weights = problem.n_tasks * len(problem.layout.group_of_column)
    require_memory(8 * chains * draws * n_weights, "The draws of NUTS", "Use fit_ep.")

    with fitting(len(problem.data.design.matrix)):
        sampling_key, weights_key = jax.random.split(jax.random.key(seed))
        start = functools.partial(_start)  # NumPyro calls anything else as a factory
        program = _program(problem, is_collapsed)
        sampler = MCMC(
            NUTS(program, target_accept_prob=target_accept, init_strategy=start),
            num_warmup=warmup,
            num_samples=draws,
            num_chains=chains,
            # lax.map runs the chains in turn from one compilation, but cannot show a bar.
            chain_method="sequential" if progress else _in_turn,
            progress_bar=progress,
        )
        sampler.run(sampling_key, extra_fields=tuple(_STATISTICS))
        sites = jax.tree.map(np.array, sampler.get_samples(group_by_chain=True))
        fields = sampler.get_extra_fields(group_by_chain=True)
        weights, latent, noise_roots = _complete_draws(problem, sites, weights_key, is_collapsed)
    statistics = {new: np.array(fields[old]) for old, new in _STATISTICS.items()}
    estimates = _estimates(problem, weights, sites, noise_roots)
    hidden = ("W", "mu", "task_correlation", *(() if "V" in sites else ("task_covariance",)))
    kept = {n: v for n, v in sites.items() if n not in hidden and not n.endswith(_HIDDEN_ENDINGS)}
    health = _health_notices(weights, statistics["diverging"])
    return Posterior(
        "nuts",
        problem.declared,
        not health,
        draws,
        (*problem.notices, *health),
        problem.preprocessing,
        SampledWeights(weights),
        SampledScales(kept if latent is None else kept | {"Z": latent}, statistics, noise_roots),
        estimates,
    )


def _in_turn(chain: Any) -> Any:
    return functools.partial(jax.lax.map, chain)
