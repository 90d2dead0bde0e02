"""Two posteriors side by side, on the quantities that the model identifies."""

import dataclasses

import numpy as np
import pandas as pd
import xarray as xr

from ..models._model import differences
from ._helpers import warn
from ._posterior import Posterior, fit_of
from ._results.fit import Chains, largest_r_hat

_DRAWN = ("mu", "scale", "task_correlation")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What :func:`compare` returns; print it."""

    table: pd.DataFrame
    """A row per quantity. ``mean_difference`` and ``max_difference`` are distances between the two
    means, in the reference's posterior standard deviations. ``std_ratio`` is the median ratio of
    the standard deviations; below 1, the first posterior is overconfident.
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


def _moments(posterior: Posterior, draws: xr.Dataset) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    moments = {"W": (posterior.coef, posterior.coef_std)}
    for name in (name for name in _DRAWN if name in draws):
        values = np.log(draws[name].values) if name == "scale" else draws[name].values
        moments["log_scale" if name == "scale" else name] = values.mean((0, 1)), values.std((0, 1))
    return moments


def _health(chains: Chains, draws: xr.Dataset) -> dict[str, float]:
    from arviz_stats.base import array_stats

    identified = [draws[n].values for n in ("W", *_DRAWN) if n in draws]
    if "n_active" in chains.statistics:  # a weight that is nearly always zero says little
        identified = list(chains.statistics.values())
    flat = np.concatenate([v.reshape(*v.shape[:2], -1) for v in identified], axis=-1)
    flat = flat[..., np.ptp(flat, axis=(0, 1)) > 0]
    diverging = chains.statistics.get("diverging")
    return {
        "max_r_hat": largest_r_hat(flat),
        "min_ess": array_stats.ess(np.moveaxis(flat, -1, 0)).min(),
        "divergent_share": np.nan if diverging is None else diverging.mean(),
    }


def check_same_names(posterior: Posterior, reference: Posterior) -> None:
    for name in ("feature_names", "task_names"):
        if getattr(posterior, name) != getattr(reference, name):
            raise ValueError(f"The two posteriors have different {name.replace('_', ' ')}.")


def compare(posterior: Posterior, reference: Posterior) -> Comparison:
    """Tabulate how a posterior differs from a reference, such as a sampler's, on the same data.

    It covers W, μ, the log of ``scale`` and, where both have draws of it, the task correlation.
    It warns if the two models differ.

    Parameters
    ----------
    posterior
        The fit to judge.
    reference
        The fit whose standard deviations are the unit.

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
    check_same_names(posterior, reference)
    if fields := differences(posterior.model, reference.model):
        warn(
            f"The two models differ in {', '.join(fields)}, so not every difference comes "
            "from the method. To sample the same posterior, pass posterior.model to fit_gibbs or "
            "fit_nuts."
        )
    fits = posterior, reference
    draws = [fit.to_arviz()["posterior"].to_dataset() for fit in fits]
    ours, theirs = map(_moments, fits, draws)
    if posterior.group_names != reference.group_names:
        del ours["log_scale"]
    rows = {}
    for name in (name for name in ours if name in theirs):
        (mean, std), (their_mean, their_std) = ours[name], theirs[name]
        varies = their_std > 0
        distance = np.abs(mean - their_mean)[varies] / their_std[varies]
        rows[name] = {
            "count": int(varies.sum()),
            "mean_difference": distance.mean(),
            "max_difference": distance.max(),
            "std_ratio": np.median(std[varies] / their_std[varies]),
        }
    health = {
        role: _health(chains, drawn)
        for role, fit, drawn in zip(("first", "reference"), fits, draws, strict=True)
        if (chains := fit_of(fit).chains) is not None
    }
    return Comparison(
        table=pd.DataFrame.from_dict(rows, orient="index"),
        health=pd.DataFrame.from_dict(health, orient="index"),
        methods=(posterior.method, reference.method),
    )
