"""This module gives the NumPyro program in the forms that suit gradients, and a fit from its draws.

If the targets are Gaussian and none is missing, the program can be *collapsed*: W and Z are
integrated out, as in ``collapsed.py``. Otherwise W and Z are sampled, in non-centred form.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer.reparam import Reparam
from scipy.linalg import helmert

from ...models._arrays import Array
from ...models._hierarchy import Hierarchy
from ...models._layout import in_model_order
from ...models._likelihoods.tasks import TaskLikelihoods
from ...models._program import sample_parameters, sample_targets, shared_site
from ...models._sampling.noise import sample_noise
from ...models._sampling.non_centred import GammaReparam, non_centred_sites
from ...models._sampling.task_specific import DISCRETE_SITES
from ...models._sampling.weight_prior import sample_weight_prior
from ..data.problem import Problem
from ..data.regression import Data
from ..numerics.backend import JAX, map_arrays
from ..numerics.reuse import run_program
from ..status import Status
from .building import sampled_fit, shared_proportions
from .collapsed import (
    collapsed_program,
    draw_weights_and_latent,
    sample_given,
)
from .factors import Draws
from .fit import Chains, Fit

# A fit does not keep these sites among its scales. It either holds them in another form, or has no
# use for them.
_HIDDEN_SITES = (
    "W",
    "W_shared",
    "B",
    "Z_background",
    "mu",
    "intercepts",
    "task_correlation",
    "noise_factors",
    *DISCRETE_SITES,
)

# Nor does it keep the auxiliary sites of a reparameterisation, whose names have these endings.
_HIDDEN_ENDINGS = ("_base", "_free", "_root")


class _ContrastReparam(Reparam):
    """This samples a normal site, whose first axis is the tasks, in contrasts of the classes.

    The data fix the differences between classes, but not their common shift. That would make a long
    oblique ridge, which NUTS follows slowly. A rotation gives the shift an axis of its own, and
    leaves the distribution of independent normals as it is.
    """

    def __init__(self, likelihoods: TaskLikelihoods):
        self.rotation = np.eye(len(likelihoods))
        for tasks in likelihoods.class_blocks:
            self.rotation[np.ix_(tasks, tasks)] = helmert(len(tasks), full=True).T

    def __call__(self, name: str, fn: Any, obs: Any) -> tuple[Any, Any]:
        is_transformed = isinstance(fn, dist.TransformedDistribution)
        base = numpyro.sample(f"{name}_base", fn.base_dist if is_transformed else fn)
        value = self.rotation @ base
        for transform in fn.transforms if is_transformed else []:
            value = transform(value)
        return None, value


class _Rows(NamedTuple):
    """These are the data of a program that is not collapsed, in internal coordinates."""

    features: Array
    targets: Array
    offsets: Array | None


type ProgramData = Data | _Rows


def program_data(problem: Problem, is_collapsed: bool) -> ProgramData:
    """Give the arrays that can change from one fit to the next without changing the program."""
    if is_collapsed:
        return JAX.put(problem.data)
    rows = problem.source.whole
    assert rows is not None
    preprocessing = problem.preprocessing
    return _Rows(
        features=preprocessing.model_features(rows.features),
        targets=preprocessing.internal_targets(rows.targets),
        offsets=preprocessing.internal_offsets(rows.offsets),
    )


def program_identity(problem: Problem, is_collapsed: bool) -> tuple[object, ...]:
    """List all that the program depends on, apart from ``program_data``."""
    hierarchy = problem.hierarchy
    rows = problem.source.whole
    # Only the hyperpriors of these two parts depend on the number of rows.
    depends_on_rows = hierarchy.has_background or hierarchy.has_task_specific_effects
    return (
        problem.declared,
        hierarchy.likelihoods,
        hierarchy.layout.group_of_column.tolist(),
        problem.preprocessing.fitted.tolist(),
        np.asarray(hierarchy.background_weights).tolist(),
        hierarchy.independent_proportion,
        hierarchy.n_rows if depends_on_rows else None,
        None if is_collapsed or rows is None else rows.sample_weights.tolist(),
    )


def program_of(
    problem: Problem, is_collapsed: bool, data: ProgramData | None = None
) -> Callable[[], object]:
    """Give the problem's NumPyro program, with its data bound and its sites reparameterised.

    ``data`` takes the place of ``program_data``, and JAX can be tracing it.
    """
    if data is None:
        data = program_data(problem, is_collapsed)
    hierarchy = problem.hierarchy
    if isinstance(data, Data):
        collapsed = functools.partial(collapsed_program, hierarchy, data)
        return handlers.reparam(collapsed, config={"gamma": GammaReparam()})

    rows = problem.source.whole
    assert rows is not None
    program = functools.partial(
        sample_targets,
        hierarchy,
        X=data.features,
        Y=data.targets,
        sample_weight=rows.sample_weights,
        offsets=data.offsets,
    )
    reparams = non_centred_sites(shared_site(hierarchy))
    if hierarchy.likelihoods.is_class.any():
        sites_by_task = [shared_site(hierarchy), "B", "mu"]
        reparams |= dict.fromkeys(sites_by_task, _ContrastReparam(hierarchy.likelihoods))
    return handlers.reparam(program, config=reparams)


class _CompletedDraws(NamedTuple):
    """This is what is worked out for each draw after sampling."""

    weights: Array  # internal
    latent: Array | None  # Z, if it was integrated out
    noise_root: Array  # Ψ's Cholesky factor, or its diagonal unless the noise is correlated
    parameters: Array  # of the likelihoods


def _with_classes_centred(hierarchy: Hierarchy, weights: Array) -> Array:
    """Centre the classes in the current draw of the internal weights, one kind of effect at a time.

    This runs the program's prior again, to tell the task-specific effects from the rest.
    """
    centre = hierarchy.likelihoods.centre_classes
    task_specific = sample_weight_prior(hierarchy, sample_noise(hierarchy)).task_specific
    if task_specific is None:
        return centre(weights)
    n_unshrunk = weights.shape[1] - len(hierarchy.layout.order)
    specific_weights = jnp.pad(task_specific.weights, [(0, 0), (0, n_unshrunk)])
    return centre(weights - specific_weights) + centre(specific_weights)


def _complete_draws(
    problem: Problem, sites: Draws, key: Array, *, is_collapsed: bool
) -> _CompletedDraws:
    """Run parts of the program again at each draw, and draw whatever was integrated out."""
    hierarchy = problem.hierarchy
    layout = problem.layout

    def complete(data: Data, arguments: tuple[dict[str, Any], Array]) -> _CompletedDraws:
        draw, draw_key = arguments
        with handlers.substitute(data=draw):
            noise_root = sample_noise(hierarchy)
            if hierarchy.noise != "correlated":
                noise_root = jnp.diag(noise_root)
            parameters = sample_parameters(hierarchy.likelihoods)
            if not is_collapsed:
                coefficients = draw["W"][:, layout.column_order]
                weights: Array = jnp.column_stack([coefficients, draw["mu"]])
                if hierarchy.likelihoods.is_class.any():
                    weights = _with_classes_centred(hierarchy, weights)
                return _CompletedDraws(weights, None, noise_root, parameters)
            drawn_weights, latent = draw_weights_and_latent(draw_key, data, sample_given(hierarchy))
        ordered_latent = in_model_order(latent, layout.order) if len(latent) else None
        return _CompletedDraws(drawn_weights, ordered_latent, noise_root, parameters)

    def complete_all(data: Data, draws: Draws, keys: Array) -> _CompletedDraws:
        return jax.lax.map(functools.partial(complete, data), (draws, keys))

    n_chains, n_draws = sites["gamma"].shape[:2]

    def by_chain(values: Array) -> np.ndarray:
        return np.array(values).reshape(n_chains, n_draws, *values.shape[1:])

    flat_sites = {name: values.reshape(-1, *values.shape[2:]) for name, values in sites.items()}
    keys = jax.random.split(key, n_chains * n_draws)
    identity = ("complete draws", program_identity(problem, is_collapsed))
    data = JAX.put(problem.data)
    completed = run_program(identity, complete_all, data, flat_sites, keys, is_brief=True)
    return map_arrays(by_chain, completed)


def _mean_shared_proportions(relative_loadings: np.ndarray) -> np.ndarray:
    """Give the proportion of each sharing task's noise that is due to the noise factors.

    ``relative_loadings`` are in units of the unique noise, (chain, draw, factors, tasks).
    """
    unique_proportions = 1 / (1 + (relative_loadings**2).sum(2))
    return 1 - unique_proportions.mean((0, 1))


def fit_of_draws(
    method: str,
    problem: Problem,
    sites: Draws,
    key: Array,
    *,
    is_collapsed: bool,
    statistics: Draws,
    judge: Callable[[np.ndarray], Status],
) -> Fit:
    """Make a fit from draws of the program's sites, (chain, draw, ...).

    ``judge`` gives the fit's status, from the draws of the internal weights.
    """
    completed = _complete_draws(problem, sites, key, is_collapsed=is_collapsed)
    scale_sites = {
        name: values
        for name, values in sites.items()
        if name not in _HIDDEN_SITES and not name.endswith(_HIDDEN_ENDINGS)
    }
    if completed.latent is not None:
        scale_sites["Z"] = np.asarray(completed.latent)

    weights = np.asarray(completed.weights)
    chains = Chains(
        statistics=statistics,
        noise_roots=np.asarray(completed.noise_root),
        is_diagonal=problem.hierarchy.noise != "correlated",
    )
    fit = sampled_fit(
        method=method,
        problem=problem,
        status=judge(weights),
        weights=weights,
        sites=scale_sites,
        chains=chains,
        parameters=np.asarray(completed.parameters),
    )
    if "noise_loadings_base" in sites:
        can_share = problem.hierarchy.likelihoods.can_share_noise
        proportions = np.zeros(problem.n_tasks)
        proportions[can_share] = _mean_shared_proportions(sites["noise_loadings_base"])
        fit = fit.with_estimates(shared_noise=shared_proportions(problem, proportions))
    return fit
