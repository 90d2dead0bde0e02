"""Comparing two posteriors, on the quantities that the model identifies."""

import dataclasses
import textwrap
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from ..models._arrays import inverse, times_blocks, transpose
from ..models._model import differences, layout_of
from ..models._structure import known_roots
from .checks import warn
from .diagnostics.monte_carlo import Difference, Moments, find_differences
from .diagnostics.sampler_health import Health
from .diagnostics.verdict import Side, likely_causes, untrusted_quantities, write_verdict
from .posterior.factors import Draws
from .posterior.fit import Fit
from .posterior.shrinkage import shrinkage_of
from .posterior.summaries import method_std
from .public import Posterior, fit_of

# A comparison names this many weights.
_N_WORST_WEIGHTS = 5
# The verdict is printed in lines of this many characters.
_LINE_LENGTH = 100

# This is added before a logarithm is taken, as a sampler can draw an exact zero.
_TINY = 1e-300


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What :func:`compare` returns; print it."""

    table: pd.DataFrame
    """A row per quantity. ``mean_difference`` and ``max_difference`` are distances between the two
    means, in the reference's posterior standard deviations. ``std_ratio`` is the median ratio of
    the standard deviations; below 1, the first posterior is overconfident. ``worst_std_ratio`` is
    the ratio that is furthest from 1, as a factor. The columns that begin with ``mcse`` are Monte
    Carlo standard errors: of a typical difference between two means, and of the two ratios.
    """
    worst_weights: pd.DataFrame
    """The five weights that differ most, by feature and task: the ``mean`` and the
    ``reference_mean``, their ``difference`` in the reference's standard deviations, the
    ``std_ratio``, and the Monte Carlo standard errors of the last two."""
    health: pd.DataFrame
    """A row per sampled fit: the largest R-hat, the smallest bulk ESS and any proportion of
    divergences."""
    methods: tuple[str, str]
    """The method of the first posterior and of the reference."""
    verdict: str
    """Whether the two agree within Monte Carlo error, and if not, in what and probably why. A
    difference is slight if no mean is off by 0.3 standard deviations, and every ratio is between
    0.8 and 1.25. A quantity is not judged if a sampler has an R-hat over 1.05 or an ESS under 100
    for it, or if 1% of its transitions diverged.
    """
    agrees: bool
    """Whether every quantity could be judged, and agrees within Monte Carlo error."""

    def __repr__(self) -> str:
        parts = ["{} against {}".format(*self.methods), self.table.round(3).to_string()]
        if len(self.worst_weights):
            parts += ["", "Worst weights", self.worst_weights.round(3).to_string()]
        if len(self.health):
            parts += ["", "Sampler health", self.health.round(3).to_string()]
        return "\n".join([*parts, "", textwrap.fill(self.verdict, _LINE_LENGTH)])


class _Input(NamedTuple):
    """One of the two posteriors, in the user's units."""

    method: str
    draws: Draws
    sampler_statistics: Draws | None
    fit: Fit | None = None  # None for a NumPyro run or an ArviZ tree


# Reading the two posteriors.


def _draws_of_group(group: Any) -> Draws:
    """Give the variables of a group of an ArviZ tree as arrays, (chain, draw, ...)."""
    variables = group.to_dataset().items()
    return {name: values.transpose("chain", "draw", ...).values for name, values in variables}


def _read_posterior(posterior: Posterior) -> _Input:
    fit = fit_of(posterior)
    return _Input(
        method=posterior.method,
        draws=_draws_of_group(posterior.to_arviz()["posterior"]),
        sampler_statistics=None if fit.chains is None else fit.chains.statistics,
        fit=fit,
    )


def _in_user_units(posterior: Posterior, sites: Draws) -> Draws:
    """Convert draws of ``posterior.model`` on standardised data to those that ``to_arviz`` has."""
    preprocessing = fit_of(posterior).preprocessing
    fitted = preprocessing.fitted
    layout = layout_of(posterior.model, len(preprocessing.x_mean))
    weights = sites["W"][..., layout.column_order]
    if roots := known_roots(posterior.model.group_covariance, layout):
        # The program has applied the known covariances, and ``user_weights`` is about to.
        grouped = weights[..., : len(layout.order)]
        grouped[:] = times_blocks(grouped, transpose(tuple(map(inverse, roots))))
    internal = np.concatenate([weights, sites["mu"][..., None]], axis=-1)[..., fitted, :]
    coef, intercept = preprocessing.user_weights(internal)

    draws = {"W": coef, "mu": intercept}
    if "scale" in sites:
        draws["scale"] = sites["scale"]
    if "V" in sites and "task_correlation" in sites:
        first, second = np.triu_indices(len(fitted), 1)
        draws["task_correlation"] = sites["task_correlation"][..., fitted[first], fitted[second]]
    return draws


def _as_numpy(draws: Any) -> Draws:
    return {name: np.array(values) for name, values in draws.items()}


def _read_draws(posterior: Posterior, reference: Any) -> _Input:
    """Read a NumPyro run or an ArviZ tree. Only this package's trees are in the user's units."""
    if hasattr(reference, "get_samples"):
        method = "mcmc"
        is_in_user_units = False
        draws = _as_numpy(reference.get_samples(group_by_chain=True))
        statistics = _as_numpy(reference.get_extra_fields(group_by_chain=True))
    elif isinstance(reference, xr.DataTree) and "posterior" in reference:
        method = "ArviZ tree"
        is_in_user_units = reference["posterior"].attrs.get("inference_library") == "sbmtl"
        draws = _draws_of_group(reference["posterior"])
        has_statistics = "sample_stats" in reference
        statistics = _draws_of_group(reference["sample_stats"]) if has_statistics else {}
    else:
        raise TypeError(
            "The reference must be a Posterior, a NumPyro MCMC that has been run, or an ArviZ tree "
            f"with a posterior group; got {type(reference).__name__}."
        )
    shape = method_std(fit_of(posterior)).shape
    if not {"W", "mu"} <= set(draws) or draws["W"].shape[2:] != shape:
        raise ValueError(
            f"The reference needs draws of mu, and of W with the shape {shape}. Run "
            "posterior.model on posterior.standardize(X, Y)."
        )
    if not is_in_user_units:
        draws = _in_user_units(posterior, draws)
    return _Input(method, draws, statistics or None)


# Measuring them.


def _quantities(draws: Draws, fit: Fit, *, with_scales: bool) -> Draws:
    """Give the draws of each quantity that is compared, (chain, draw, entries)."""
    quantities = {"W": draws["W"], "mu": draws["mu"]}
    if with_scales:
        quantities["log_scale"] = np.log(draws["scale"] + _TINY)
        # One fit's information serves for both posteriors, so that only their scales can differ.
        quantities["shrinkage"] = shrinkage_of(fit, draws["scale"])
    if "task_correlation" in draws:
        quantities["task_correlation"] = draws["task_correlation"]
    return {name: values.reshape(*values.shape[:2], -1) for name, values in quantities.items()}


def _moments(posterior: _Input, name: str, draws: np.ndarray) -> Moments:
    """Give the moments of one quantity. A fit has its own for W, which are exact unless sampled."""
    fit = posterior.fit
    is_approximation = fit is not None and fit.chains is None
    moments = Moments.of_draws(draws, are_independent=is_approximation)
    if fit is None or name != "W":
        return moments
    mean = fit.coef.ravel()
    std = method_std(fit).ravel()
    if is_approximation:
        return moments.made_exact(mean, std)
    return moments._replace(mean=mean, std=std)


def _side(posterior: _Input, name: str, quantities: Draws) -> Side:
    statistics = posterior.sampler_statistics
    return Side(
        name=name,
        method=posterior.method,
        draws=posterior.draws,
        health=Health.of(quantities, statistics) if statistics else None,
        converged=None if posterior.fit is None else posterior.fit.status.converged,
    )


def _worst_weights(
    fit: Fit, weights: Difference | None, judged: Moments, reference: Moments
) -> pd.DataFrame:
    """Tabulate the weights whose normal approximations are about the furthest apart, in KL."""
    if weights is None:
        return pd.DataFrame()
    divergences = weights.shifts**2 / 2 + weights.log_ratios**2
    worst = np.argsort(-divergences, kind="stable")[:_N_WORST_WEIGHTS]
    entries = weights.entries[worst]
    encoding = fit.preprocessing.encoding
    tasks, features = np.divmod(entries, len(encoding.features))
    names = [np.take(encoding.features, features), np.take(encoding.tasks, tasks)]
    columns = {
        "mean": judged.mean[entries],
        "reference_mean": reference.mean[entries],
        "difference": weights.shifts[worst],
        "std_ratio": weights.ratios[worst],
        "mcse_difference": weights.shift_errors[worst],
        "mcse_std_ratio": (weights.ratios * weights.ratio_errors)[worst],
    }
    return pd.DataFrame(columns, pd.MultiIndex.from_arrays(names, names=["feature", "task"]))


def _comparison(
    fit: Fit, judged: _Input, reference: _Input, differing_fields: list[str], with_scales: bool
) -> Comparison:
    """Measure the differences, and judge them. ``fit`` is that of the first posterior."""
    judged_draws = _quantities(judged.draws, fit, with_scales=with_scales)
    reference_draws = _quantities(reference.draws, fit, with_scales=with_scales)
    shared = [name for name in judged_draws if name in reference_draws]
    judged_moments = {name: _moments(judged, name, judged_draws[name]) for name in shared}
    reference_moments = {name: _moments(reference, name, reference_draws[name]) for name in shared}
    by_quantity = {
        name: Difference.between(judged_moments[name], reference_moments[name])
        for name in shared
        if (reference_moments[name].std > 0).any()
    }

    has_own_name = judged.method != reference.method and reference.fit is not None
    first = _side(judged, judged.method if has_own_name else "the first fit", judged_draws)
    second = _side(
        reference, reference.method if has_own_name else "the reference", reference_draws
    )
    untrusted = {*untrusted_quantities(first), *untrusted_quantities(second)}
    findings = {
        name: find_differences(difference, n_quantities=len(by_quantity))
        for name, difference in by_quantity.items()
        if name not in untrusted
    }
    weights = by_quantity.get("W")
    features = fit.preprocessing.encoding.features
    causes = likely_causes(first, second, findings, weights, features, differing_fields)

    rows = {name: difference.table_row() for name, difference in by_quantity.items()}
    sides = {"first": first, "reference": second}
    health = {role: side.health.table_row() for role, side in sides.items() if side.health}
    return Comparison(
        table=pd.DataFrame.from_dict(rows, orient="index"),
        worst_weights=_worst_weights(fit, weights, judged_moments["W"], reference_moments["W"]),
        health=pd.DataFrame.from_dict(health, orient="index"),
        methods=(judged.method, reference.method),
        verdict=write_verdict(first, second, findings, causes),
        agrees=not untrusted and all(finding.is_empty for finding in findings.values()),
    )


def check_same_names(posterior: Posterior, reference: Posterior) -> None:
    """Refuse two posteriors that do not have the same features and tasks."""
    for name in ("feature_names", "task_names"):
        if getattr(posterior, name) != getattr(reference, name):
            raise ValueError(f"The two posteriors have different {name.replace('_', ' ')}.")


def compare(posterior: Posterior, reference: Any) -> Comparison:
    """Say whether a posterior agrees with a reference, such as a sampler's, on the same data.

    It covers W, μ, the log of ``scale``, the ``shrinkage`` and, where both have draws of it, the
    task correlation. It gives the Monte Carlo errors, the worst weights and a verdict in words. It
    warns if the two models differ.

    Parameters
    ----------
    posterior
        The fit to judge.
    reference
        The fit whose standard deviations are the unit. It can also be your own NumPyro ``MCMC``
        run of ``posterior.model`` on ``posterior.standardize(X, Y)``, ArviZ's tree of such a run,
        or a tree from ``to_arviz``.

    Returns
    -------
    Comparison

    Examples
    --------
    >>> import sbmtl
    >>> X, Y = sbmtl.datasets.simulate(40, 6, 2, 2)[:2]
    >>> ep = sbmtl.fit_ep(sbmtl.Model(sbmtl.priors.Laplace()), X, Y)
    >>> nuts = sbmtl.fit_nuts(ep.model, X, Y, chains=2, warmup=200)
    >>> bool(sbmtl.compare(ep, nuts).table.loc["W", "mean_difference"] < 0.1)
    True
    """
    if not isinstance(posterior, Posterior):
        raise TypeError(f"The first argument must be a Posterior; got {type(posterior).__name__}.")
    differing_fields = []
    if isinstance(reference, Posterior):
        check_same_names(posterior, reference)
        differing_fields = differences(posterior.model, reference.model)
        if posterior.model.groups is None:  # Ω is then not used
            differing_fields = [name for name in differing_fields if name != "group_covariance"]
        if differing_fields:
            warn(
                f"The two models differ in {', '.join(differing_fields)}, so not every difference "
                "comes from the method. To sample the same posterior, pass posterior.model to "
                "fit_gibbs or fit_nuts."
            )
        second = _read_posterior(reference)
    else:
        second = _read_draws(posterior, reference)
    first = _read_posterior(posterior)

    has_same_groups = (
        getattr(reference, "group_names", posterior.group_names) == posterior.group_names
    )
    with_scales = has_same_groups and "scale" in first.draws and "scale" in second.draws
    return _comparison(fit_of(posterior), first, second, differing_fields, with_scales)
