"""Checking what a prior implies for the user's features, before any fit."""

import dataclasses
import itertools

import numpy as np
import pandas as pd

from ..models._arrays import Array
from ..models._model import Model
from ..models._structure import known_roots
from .checks import check_count, counted
from .data.problem import Problem
from .data.tables import Table
from .posterior.summaries import mean_by_group
from .simulation import make_study, seeded_draws

_QUANTILES = {"5%": 0.05, "25%": 0.25, "50%": 0.5, "75%": 0.75, "95%": 0.95}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PriorCheck:
    """What :func:`check_prior` returns; print it."""

    table: pd.DataFrame
    """The 5%, 25%, 50%, 75% and 95% quantiles of each column of :attr:`draws`."""
    draws: pd.DataFrame
    """A row per draw from the prior. ``r_squared`` is the proportion of a task's variance that the
    features explain, averaged over the tasks. It leaves the covariates out, and for a label or a
    count it is on the scale of the link. ``active_groups`` is the effective number of active
    groups, Σ(1 − κ), where κ is a group's ``shrinkage``. A count is taken to have a mean of 1.
    """
    n_groups: int
    """The number of groups, which is the most that can be active."""

    def __repr__(self) -> str:
        heading = f"Quantiles of the prior, for {counted(self.n_groups, 'group')}"
        return f"{heading}\n{self.table.round(2).to_string()}"


def _information_at_unit_noise(problem: Problem) -> np.ndarray:
    """Give what turns the site ``scale`` of each group into c·scale if the noise is 1, (Q,).

    That is N times the mean variance of the group's features. The site leaves out a known Ω_i,
    which is part of the internal features, so its mean diagonal is a further factor.
    """
    layout = problem.layout
    feature_variances = problem.preprocessing.feature_model.std**2
    information = problem.data.total * mean_by_group(layout.group_of_column, feature_variances)
    if roots := known_roots(problem.declared.group_covariance, layout):
        mean_diagonals = np.concatenate([(root**2).sum(2).mean(1) for root in roots])
        information[layout.group_order] *= mean_diagonals
    return np.asarray(information)


def _draw_summaries(problem: Problem) -> dict[str, Array]:
    """Sample the prior once, and give what it implies.

    R²_p = Var(X w_p) / (Var(X w_p) + Ψ_pp),    1 − κ_i = 1 − 1/(1 + c_i·scale_i)
    """
    import jax.numpy as jnp
    from numpyro import handlers

    from ..models._program import sample_coefficients  # these two imports load JAX
    from ..models._sampling.noise import sample_noise

    hierarchy = problem.hierarchy
    with handlers.trace() as sites:
        noise_root = sample_noise(hierarchy)
        weights = sample_coefficients(hierarchy, noise_root)
    noise_variances = (noise_root**2).sum(1)

    shrunk_weights = hierarchy.likelihoods.centre_classes(weights[:, problem.layout.order])
    no_intercepts = jnp.zeros((problem.n_tasks, 1))
    signal_variances = problem.data.fits(shrunk_weights, no_intercepts).squares()
    signal_variances = jnp.nan_to_num(signal_variances / problem.data.total, nan=np.inf)
    r_squared = 1 - noise_variances / (signal_variances + noise_variances)

    precisions = jnp.where(hierarchy.likelihoods.is_count, 1.0, 1 / noise_variances)
    information = _information_at_unit_noise(problem) * precisions.mean()
    shrinkage = 1 / (1 + information * sites["scale"]["value"])
    return {"r_squared": r_squared.mean(), "active_groups": (1 - shrinkage).sum()}


def check_prior(
    model: Model, X: Table, n_tasks: int, *, draws: int = 1000, seed: int = 0
) -> PriorCheck:
    """Show the R² and the number of active groups that a prior implies. It needs no targets.

    Parameters
    ----------
    model
        What to check. The noise and any hyperparameters that it leaves out are drawn from their
        weak priors, as in :func:`fit_nuts`. It cannot have ``smooth``, ``random_effects`` or
        ``exposure``.
    X
        The features, as for :func:`fit_vi`, in memory and with none missing.
    n_tasks
        The number of tasks P. Each class of a categorical target counts as one.
    draws, seed
        The number of draws from the prior, and their seed.

    Returns
    -------
    PriorCheck

    Examples
    --------
    >>> import sbmtl
    >>> X = sbmtl.datasets.simulate(100, 50, 3, 2).X
    >>> model = sbmtl.Model(sbmtl.priors.Laplace(chi=2.0), rank=0, tau=1.0, noise_variance=0.5)
    >>> bool(sbmtl.check_prior(model, X, 3).table.loc["r_squared", "5%"] > 0.9)  # far too much
    True
    """
    check_count("draws", draws)
    check_count("seed", seed, minimum=0)
    problem = make_study(model, X, n_tasks).problem
    summaries = seeded_draws(lambda: _draw_summaries(problem), np.random.default_rng(seed))
    columns = ["r_squared", "active_groups"]
    frame = pd.DataFrame(itertools.islice(summaries, draws), columns=columns, dtype=float)
    if n_undefined := int(frame.isna().any(axis=1).sum()):
        raise ValueError(f"{n_undefined:,} of {draws:,} draws from {model.prior!r} are NaN.")
    table = frame.quantile(list(_QUANTILES.values())).set_axis(list(_QUANTILES)).T
    return PriorCheck(table, frame.rename_axis("draw"), n_groups=len(problem.layout.sizes))
