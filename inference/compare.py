"""Comparing two posteriors, on the quantities that the model identifies."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from ..models._arrays import inverse, times_blocks, transpose
from ..models._model import differences, layout_of
from ..models._structure import known_roots
from .checks import warn
from .diagnostics.r_hat import largest_r_hat
from .posterior.factors import Draws
from .posterior.summaries import method_std
from .public import Posterior, fit_of

# The quantities that are compared through their draws. W has exact moments instead.
_DRAWN_QUANTITIES = ("mu", "scale", "task_correlation")

# This is added before a logarithm is taken, as a sampler can draw an exact zero.
_TINY = 1e-300


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What :func:`compare` returns; print it."""

    table: pd.DataFrame
    """A row per quantity. ``mean_difference`` and ``max_difference`` are distances between the two
    means, in the reference's posterior standard deviations. ``std_ratio`` is the median ratio of
    the standard deviations; below 1, the first posterior is overconfident. ``worst_std_ratio`` is
    the ratio that is furthest from 1, as a factor.
    """
    health: pd.DataFrame
    """A row per sampled fit: the largest R-hat, the smallest bulk ESS and any proportion of
    divergences."""
    methods: tuple[str, str]
    """The method of the first posterior and of the reference."""

    def __repr__(self) -> str:
        parts = ["{} against {}".format(*self.methods), self.table.round(3).to_string()]
        if len(self.health):
            parts += ["", "Sampler health", self.health.round(3).to_string()]
        return "\n".join(parts)


class _Moments(NamedTuple):
    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def of_draws(cls, draws: np.ndarray) -> "_Moments":
        return cls(draws.mean((0, 1)), draws.std((0, 1)))


class _Side(NamedTuple):
    """One of the two posteriors, in the user's units."""

    method: str
    weights: _Moments
    draws: Draws
    sampler_statistics: Draws | None

    def moments(self) -> dict[str, _Moments]:
        """Give the moments of each quantity that this side has."""
        moments = {"W": self.weights}
        for name in _DRAWN_QUANTITIES:
            if name not in self.draws:
                continue
            if name == "scale":
                moments["log_scale"] = _Moments.of_draws(np.log(self.draws[name] + _TINY))
            else:
                moments[name] = _Moments.of_draws(self.draws[name])
        return moments

    def health(self) -> dict[str, float]:
        """Give a sampler's worst R-hat and effective sample size, and its divergences."""
        from arviz_stats.base import array_stats

        statistics = self.sampler_statistics
        assert statistics is not None
        if "n_active" in statistics:
            # The Gibbs sampler leaves most weights at zero, so its summaries say more than they do.
            monitored = list(statistics.values())
        else:
            monitored = [
                self.draws[name] for name in ("W", *_DRAWN_QUANTITIES) if name in self.draws
            ]
        columns = np.concatenate([draws.reshape(*draws.shape[:2], -1) for draws in monitored], -1)
        varying = columns[..., np.ptp(columns, axis=(0, 1)) > 0]
        diverging = statistics.get("diverging")
        return {
            "max_r_hat": largest_r_hat(varying),
            "min_ess": array_stats.ess(np.moveaxis(varying, -1, 0)).min(),
            "divergent_share": np.nan if diverging is None else diverging.mean(),
        }


def _draws_of_group(group: Any) -> Draws:
    """Give the variables of a group of an ArviZ tree as arrays, (chain, draw, ...)."""
    variables = group.to_dataset().items()
    return {name: values.transpose("chain", "draw", ...).values for name, values in variables}


def _side_of_posterior(posterior: Posterior) -> _Side:
    fit = fit_of(posterior)
    return _Side(
        method=posterior.method,
        weights=_Moments(fit.coef, method_std(fit)),
        draws=_draws_of_group(posterior.to_arviz()["posterior"]),
        sampler_statistics=None if fit.chains is None else fit.chains.statistics,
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


def _side_of_draws(posterior: Posterior, reference: Any) -> _Side:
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
    return _Side(method, _Moments.of_draws(draws["W"]), draws, statistics or None)


def _table_row(judged: _Moments, reference: _Moments) -> dict[str, float]:
    """Compare one quantity, in the entries where the reference has any uncertainty."""
    varies = reference.std > 0
    distances = np.abs(judged.mean - reference.mean)[varies] / reference.std[varies]
    ratios = judged.std[varies] / reference.std[varies]
    furthest_from_one = np.abs(np.log(ratios + _TINY)).argmax()
    return {
        "count": int(varies.sum()),
        "mean_difference": distances.mean(),
        "max_difference": distances.max(),
        "std_ratio": np.median(ratios),
        "worst_std_ratio": ratios[furthest_from_one],
    }


def check_same_names(posterior: Posterior, reference: Posterior) -> None:
    """Refuse two posteriors that do not have the same features and tasks."""
    for name in ("feature_names", "task_names"):
        if getattr(posterior, name) != getattr(reference, name):
            raise ValueError(f"The two posteriors have different {name.replace('_', ' ')}.")


def compare(posterior: Posterior, reference: Any) -> Comparison:
    """Tabulate how a posterior differs from a reference, such as a sampler's, on the same data.

    It covers W, μ, the log of ``scale`` and, where both have draws of it, the task correlation.
    It warns if the two models differ.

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
    if isinstance(reference, Posterior):
        check_same_names(posterior, reference)
        if fields := differences(posterior.model, reference.model):
            warn(
                f"The two models differ in {', '.join(fields)}, so not every difference comes "
                "from the method. To sample the same posterior, pass posterior.model to fit_gibbs "
                "or fit_nuts."
            )
        reference_side = _side_of_posterior(reference)
    else:
        reference_side = _side_of_draws(posterior, reference)
    judged_side = _side_of_posterior(posterior)

    judged = judged_side.moments()
    if getattr(reference, "group_names", posterior.group_names) != posterior.group_names:
        del judged["log_scale"]
    references = reference_side.moments()
    rows = {
        name: _table_row(moments, references[name])
        for name, moments in judged.items()
        if name in references and (references[name].std > 0).any()
    }
    sides = {"first": judged_side, "reference": reference_side}
    health = {role: side.health() for role, side in sides.items() if side.sampler_statistics}
    return Comparison(
        table=pd.DataFrame.from_dict(rows, orient="index"),
        health=pd.DataFrame.from_dict(health, orient="index"),
        methods=(posterior.method, reference_side.method),
    )
