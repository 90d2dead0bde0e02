"""This module uses the guide that EP or VI has fitted over the sites of a prior's statements."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from ...models._arrays import Array
from ...models._hierarchy import Hierarchy
from ...models._structure import weights_by_group
from ..numerics.backend import JAX
from ..numerics.grid import StatementGuide
from ..numerics.statement_guide import Shapes, Statements, sites_at, transform
from .chosen_groups import group_sizes
from .factors import Draws
from .fit import Fit
from .guide import parameter

# The auxiliary sites of a reparameterisation have these endings, and are not exported.
_HIDDEN_ENDINGS = ("_base", "_free")


def draw_statement_sites(rng: np.random.Generator, fit: Fit, shape: tuple[int, ...]) -> Draws:
    """Draw the statements' sites, and ``gamma`` for all the groups, each (*shape, ...)."""
    guide = fit.estimates.statement_guide
    assert guide is not None
    preprocessing = fit.preprocessing
    statements = Statements(fit.model.prior, len(preprocessing.fitted), group_sizes(preprocessing))
    noise = rng.normal(size=(np.prod(shape), len(guide.mean)))
    with JAX.float64():
        drawn = JAX.compile(sites_at, "statements", is_brief=True)(guide, noise, statements)
    sites = {
        name: np.array(values).reshape(*shape, *values.shape[1:])
        for name, values in drawn.items()
        if not name.endswith(_HIDDEN_ENDINGS)
    }
    weights = weights_by_group(fit.model.prior_weights, preprocessing.group_names)
    if weights is not None:
        sites["gamma"] /= np.asarray(weights)
    return sites


def sample_statement_sites(guide: StatementGuide, hierarchy: Hierarchy) -> Array:
    """Sample the statements' sites within a NumPyro guide, and return γ, (Q,).

    The noise ε is an auxiliary site. Each of the statements' sites is then a point mass, whose
    density makes up for the change of variables.
    """
    guide = guide._replace(
        mean=parameter("statements_mean", guide.mean),
        log_slopes=parameter("statements_log_slopes", guide.log_slopes),
    )
    noise_prior = dist.Normal().expand(guide.mean.shape).to_event(1)
    noise = numpyro.sample("statements_noise", noise_prior, infer={"is_auxiliary": True})
    values, log_slopes = transform(guide, Shapes.of(jnp.asarray(noise)))

    evaluation = Statements(hierarchy.prior, hierarchy.n_tasks, hierarchy.layout.sizes).at(values)
    for name, log_jacobian in evaluation.log_jacobians.items():
        value = evaluation.sites[name]
        log_density = -log_jacobian - log_slopes.sum() / len(evaluation.log_jacobians)
        numpyro.sample(name, dist.Delta(value, log_density, event_dim=value.ndim))
    weights = hierarchy.prior_weights
    return evaluation.result if weights is None else evaluation.result / weights
