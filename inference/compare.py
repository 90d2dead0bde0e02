"""Two posteriors side by side, on the quantities that the model identifies."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from ..models._arrays import inverse, times_blocks, transpose
from ..models._model import differences, layout_of
from ..models._structure import known_roots
from .checks import warn
from .posterior.factors import Draws
from .posterior.fit import largest_r_hat
from .posterior.summaries import method_std
from .public import Posterior, fit_of

_DRAWN = ("mu", "scale", "task_correlation")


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


class _Side(NamedTuple):
    """One of the two posteriors, in the user's units."""

    method: str
    weights: tuple[np.ndarray, np.ndarray]  # their means and standard deviations
    draws: Draws
    statistics: Draws | None  # of a sampler

    def moments(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        drawn = {name: self.draws[name] for name in _DRAWN if name in self.draws}
        drawn = {
            ("log_scale" if n == "scale" else n): np.log(v + 1e-300) if n == "scale" else v
            for n, v in drawn.items()
        }
        return {"W": self.weights} | {n: (v.mean((0, 1)), v.std((0, 1))) for n, v in drawn.items()}

    def health(self) -> dict[str, float]:
        from arviz_stats.base import array_stats

        assert self.statistics is not None
        identified = [self.draws[name] for name in ("W", *_DRAWN) if name in self.draws]
        if "n_active" in self.statistics:  # a weight that is nearly always zero says little
            identified = list(self.statistics.values())
        flat = np.concatenate([v.reshape(*v.shape[:2], -1) for v in identified], axis=-1)
        flat = flat[..., np.ptp(flat, axis=(0, 1)) > 0]
        diverging = self.statistics.get("diverging")
        return {
            "max_r_hat": largest_r_hat(flat),
            "min_ess": array_stats.ess(np.moveaxis(flat, -1, 0)).min(),
            "divergent_share": np.nan if diverging is None else diverging.mean(),
        }


def _arrays(group: Any) -> Draws:
    return {name: values.transpose("chain", "draw", ...).values for name, values in group.items()}


def _of_posterior(posterior: Posterior) -> _Side:
    draws = _arrays(posterior.to_arviz()["posterior"].to_dataset())
    fit = fit_of(posterior)
    statistics = fit.chains and fit.chains.statistics
    return _Side(posterior.method, (fit.coef, method_std(fit)), draws, statistics)


def _in_user_units(posterior: Posterior, sites: Draws) -> Draws:
    """Draws of the program ``posterior.model`` on standardised data, as ``to_arviz`` has them."""
    record = fit_of(posterior).preprocessing
    layout = layout_of(posterior.model, len(record.x_mean))
    weights = sites["W"][..., layout.column_order]
    if roots := known_roots(posterior.model.group_covariance, layout):  # the record applies them
        shrunk = weights[..., : len(layout.order)]
        shrunk[:] = times_blocks(shrunk, transpose(tuple(map(inverse, roots))))
    internal = np.concatenate([weights, sites["mu"][..., None]], axis=-1)[..., record.fitted, :]
    found = dict(zip(("W", "mu"), record.user_weights(internal), strict=True))
    if "scale" in sites:
        found["scale"] = sites["scale"]
    if "V" in sites and "task_correlation" in sites:
        found["task_correlation"] = sites["task_correlation"][
            ..., *record.fitted[np.array(np.triu_indices(len(record.fitted), 1))]
        ]
    return found


def _of_draws(posterior: Posterior, reference: Any) -> _Side:
    """An export of this package is in the user's units, and any other is the program's own."""
    if hasattr(reference, "get_samples"):
        method, is_export = "mcmc", False
        draws, statistics = (
            {name: np.array(values) for name, values in own(group_by_chain=True).items()}
            for own in (reference.get_samples, reference.get_extra_fields)
        )
    elif isinstance(reference, xr.DataTree) and "posterior" in reference:
        method, group = "ArviZ tree", reference["posterior"]
        is_export = group.attrs.get("inference_library") == "sbmtl"
        draws = _arrays(group.to_dataset())
        statistics = (
            _arrays(reference["sample_stats"].to_dataset()) if "sample_stats" in reference else {}
        )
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
    draws = draws if is_export else _in_user_units(posterior, draws)
    return _Side(
        method, (draws["W"].mean((0, 1)), draws["W"].std((0, 1))), draws, statistics or None
    )


def check_same_names(posterior: Posterior, reference: Posterior) -> None:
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
        second = _of_posterior(reference)
    else:
        second = _of_draws(posterior, reference)
    sides = {"first": _of_posterior(posterior), "reference": second}
    ours, theirs = (side.moments() for side in sides.values())
    if getattr(reference, "group_names", posterior.group_names) != posterior.group_names:
        del ours["log_scale"]
    rows = {}
    for name in (name for name in ours if name in theirs):
        (mean, std), (their_mean, their_std) = ours[name], theirs[name]
        if not (varies := their_std > 0).any():
            continue
        distance = np.abs(mean - their_mean)[varies] / their_std[varies]
        ratios = std[varies] / their_std[varies]
        rows[name] = {
            "count": int(varies.sum()),
            "mean_difference": distance.mean(),
            "max_difference": distance.max(),
            "std_ratio": np.median(ratios),
            "worst_std_ratio": ratios[np.abs(np.log(ratios + 1e-300)).argmax()],
        }
    health = {role: side.health() for role, side in sides.items() if side.statistics}
    return Comparison(
        table=pd.DataFrame.from_dict(rows, orient="index"),
        health=pd.DataFrame.from_dict(health, orient="index"),
        methods=(posterior.method, second.method),
    )
