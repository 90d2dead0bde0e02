"""Simulation-based calibration of any method, on the user's own prior and features."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from ..models._model import Model
from . import entry
from .checks import check_choice, check_count, counted, listed
from .data.tables import Table
from .diagnostics.ranks import N_RANKED_DRAWS, judge_ranks, ranks_among
from .methods import METHODS
from .numerics.reuse import reusing_programs
from .progress import progress_bar
from .public import Posterior, fit_of
from .simulation import MAX_TARGET, Simulation, Study, make_study, simulations

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type FitFunction = Callable[..., Posterior]
type Methods = Sequence[str | FitFunction] | Mapping[str, str | FitFunction]

# Ranks need only a hundred independent draws, so the samplers run for less than they usually do.
_BRIEF_OPTIONS = {"nuts": {"chains": 2, "warmup": 300, "draws": 300}, "gibbs": {"chains": 2}}

# If a method draws exact zeros, a weight within this many standard errors of zero counts as zero.
_NEGLIGIBLE_STANDARD_ERRORS = 0.2

# The plot has square panels of this size, with at most this many side by side.
_PANEL_INCHES = 2.6
_MAX_PANELS_IN_ROW = 3
# Its vertical axis reaches this many times as far as any curve.
_MARGIN = 1.1


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """What :func:`calibrate` returns; print it."""

    table: pd.DataFrame
    """A row per method. ``coverage`` is the proportion of the true weights that lie in their
    central 90% intervals, and ``standard_error`` is its error over the simulations. ``p_value``
    tests whether the ranks are uniform. ``unconverged`` counts the fits that did not converge,
    which are ranked like the others. The ``verdict`` is ``"calibrated"`` unless the p-value is
    under 0.01, and is then ``"overconfident"``, ``"underconfident"``, ``"biased high"`` or
    ``"biased low"``.
    """
    ranks: xr.DataArray
    """How many of 99 posterior draws lie below each true weight, by ``method``, ``simulation``,
    ``task`` and ``feature``. A constant feature is left out. Ties are broken at random. If a method
    draws exact zeros, a weight within a fifth of a standard error of zero counts as zero."""
    n_redrawn: int
    """The number of data sets that were passed over, as a target was constant or huge."""

    def __repr__(self) -> str:
        _, n_simulations, n_tasks, n_features = self.ranks.shape
        lines = [
            f"Coverage of 90% intervals, in {n_simulations} simulations of "
            f"{counted(n_tasks * n_features, 'weight')}",
            self.table.round(3).to_string(),
        ]
        if self.n_redrawn:
            lines.append(
                f"Passed over {counted(self.n_redrawn, 'data set')} in which a target was "
                f"constant, or larger than {MAX_TARGET:g}."
            )
        return "\n".join(lines)

    def plot(self) -> "Figure":
        """Draw how far each method's distribution of ranks is from uniform, with ArviZ.

        The curve of a calibrated method stays near zero. That of an overconfident one lies above
        zero on the left and below it on the right. The plot pools the weights, so for a test use
        :attr:`table`, which allows for their dependence.

        Returns
        -------
        matplotlib.figure.Figure
            It has a panel of ``arviz.plot_ecdf_pit`` for each method.
        """
        import arviz

        # Spreading each rank over its interval makes uniform ranks uniform between 0 and 1.
        within_rank = np.random.default_rng(0).random(self.ranks.shape)
        quantiles = (self.ranks.values + within_rank) / (N_RANKED_DRAWS + 1)
        by_method = {
            f"method_{k}": ("weight", values.ravel()) for k, values in enumerate(quantiles)
        }
        n_columns = min(len(by_method), _MAX_PANELS_IN_ROW)
        size = (_PANEL_INCHES * n_columns, _PANEL_INCHES * math.ceil(len(by_method) / n_columns))
        collection = arviz.plot_ecdf_pit(
            xr.DataTree.from_dict({"prior_sbc": xr.Dataset(by_method)}),
            sample_dims=["weight"],
            backend="matplotlib",
            visuals={"p_value_text": False, "suspicious_points": False, "xlabel": False},
            col_wrap=n_columns,
            figure_kwargs={"figsize": size, "layout": "constrained"},
        )

        figure = collection.viz["figure"].item()
        panels = figure.axes[: len(by_method)]
        # ArviZ's own limits would cut off the curve of a method that is far from calibrated.
        reach = _MARGIN * max(np.abs(ax.dataLim.intervaly).max() for ax in panels)
        for ax, (name, verdict) in zip(panels, self.table["verdict"].items(), strict=True):
            ax.set_title(f"{name}: {verdict}", parse_math=False)
            ax.set_ylim(-reach, reach)
        figure.supxlabel("Proportion of the draws below the true weight")
        figure.supylabel("ECDF minus uniform")
        return figure


def _name_of(method: str | FitFunction) -> str:
    if isinstance(method, str):
        return method
    function = getattr(method, "func", method)  # A partial function has no name of its own.
    return getattr(function, "__name__", type(function).__name__)


def _by_name(methods: Methods | str | FitFunction) -> dict[str, str | FitFunction]:
    """Check the methods, and give each under the name of its row."""
    if isinstance(methods, str) or callable(methods):
        methods = [methods]
    if isinstance(methods, Mapping):
        named = {str(name): method for name, method in methods.items()}
    else:
        named = {_name_of(method): method for method in methods}
    if not named:
        raise ValueError('methods is empty. Give at least one, such as ("vi", "nuts").')
    if len(named) < len(methods):
        raise ValueError('Two methods have the same name. Pass a dict such as {"name": method}.')
    for method in named.values():
        if not callable(method):
            check_choice("A method that is not a function", method, METHODS)
    return named


def _fit(
    method: str | FitFunction, study: Study, Y: np.ndarray, options: Mapping[str, Any], seed: int
) -> Posterior:
    """Fit one simulation quietly. The table counts the fits that do not converge."""
    if isinstance(method, str):
        defaults: dict[str, Any] = {"progress": False, **_BRIEF_OPTIONS.get(method, {})}
        if "seed" in METHODS[method].default_options:
            defaults["seed"] = seed
        options = defaults | dict(options)
    function = getattr(entry, f"fit_{method}") if isinstance(method, str) else method
    with warnings.catch_warnings(action="ignore"):
        # A user's function gets copies, so that it cannot change the data of the next fit.
        posterior = function(study.model, study.X.copy(), Y.copy(), **options)
    if not isinstance(posterior, Posterior):
        raise TypeError(f"A method must return a Posterior; got {type(posterior).__name__}.")
    return posterior


def _negligible_sizes(study: Study, posterior: Posterior) -> np.ndarray:
    """Give the size below which a weight cannot be told from zero, P×D.

    The Gibbs sampler draws such a weight as exactly zero. If the truth is rounded likewise, the
    ranks of an exact method are uniform again, because the rounding depends only on the data.
    """
    squares = (np.asarray(study.X) ** 2).sum(0)
    variances = np.outer(posterior.noise_variance, 1 / np.where(squares > 0, squares, np.inf))
    return _NEGLIGIBLE_STANDARD_ERRORS * np.sqrt(variances)


def _ranks(
    study: Study, simulation: Simulation, posterior: Posterior, rng: np.random.Generator
) -> np.ndarray:
    """Rank the true weights among the posterior's draws, P×D."""
    is_sampled = fit_of(posterior).chains is not None
    tree = posterior.to_arviz(
        draws=None if is_sampled else N_RANKED_DRAWS, seed=int(rng.integers(2**31))
    )
    by_chain = np.asarray(tree["posterior"]["W"])
    draws = by_chain.reshape(-1, *by_chain.shape[2:])
    truth = simulation.weights
    if draws.shape[1:] != truth.shape:
        raise ValueError(f"The fit's W has the shape {draws.shape[1:]}, and not {truth.shape}.")
    if len(draws) < N_RANKED_DRAWS:
        raise ValueError(f"Ranks need {N_RANKED_DRAWS} draws or more; the fit has {len(draws)}.")
    if not np.isfinite(draws).all():
        raise ValueError("The fit's draws of W are not finite.")

    # The data say nothing of a common shift of the classes, so only their differences are ranked.
    values = np.concatenate([truth[None], draws])
    for tasks in study.problem.hierarchy.likelihoods.class_blocks:
        values[:, tasks] -= values[:, tasks].mean(1, keepdims=True)
    if (draws[..., study.problem.preprocessing.x_factor > 0] == 0).any():
        values[np.abs(values) < _negligible_sizes(study, posterior)] = 0
    return ranks_among(values[0], values[1:], rng)


def _summarize(
    study: Study, ranks: dict[str, list[np.ndarray]], unconverged: dict[str, int], n_redrawn: int
) -> Calibration:
    preprocessing = study.problem.preprocessing
    labelled = xr.DataArray(
        np.array(list(ranks.values())),
        dims=("method", "simulation", "task", "feature"),
        coords={
            "method": list(ranks),
            "task": list(preprocessing.encoding.tasks),
            "feature": list(preprocessing.encoding.features),
        },
        name="rank",
    ).isel(feature=preprocessing.x_factor > 0)
    tests = [judge_ranks(values.reshape(len(values), -1)) for values in labelled.values]
    table = pd.DataFrame(tests, index=list(ranks))
    table.insert(table.columns.get_loc("verdict"), "unconverged", list(unconverged.values()))
    return Calibration(table, labelled, n_redrawn)


def calibrate(
    model: Model,
    X: Table,
    n_tasks: int,
    methods: Methods = ("vi", "nuts"),
    n_simulations: int = 50,
    *,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Calibration:
    """Check methods by simulation-based calibration, on your own prior and features.

    Each simulation draws the weights and all that the model leaves open from the prior, simulates
    targets, and fits them by every method. If a method is exact, a true weight is equally likely to
    have any rank among its draws, and 90% intervals cover 90% of the weights.

    Parameters
    ----------
    model
        What to simulate and fit. To check a method near the hyperparameters that your data gave,
        pass ``posterior.model``. It cannot have ``smooth``, ``random_effects`` or ``exposure``.
    X
        The features, as for :func:`fit_vi`, in memory and with none missing.
    n_tasks
        The number of tasks P. Each class of a categorical target counts as one.
    methods
        Each is ``"ep"``, ``"vi"``, ``"gibbs"``, ``"nuts"``, or a function ``(model, X, Y)`` that
        returns a :class:`Posterior`. A dict gives them names. The function gets standardised
        features, targets on the standardised scale, and a model that scales neither again.
    n_simulations
        The number of data sets. The standard errors fall with its square root.
    options
        The keyword arguments of each method, by its name, such as ``{"vi": {"guide": "joint"}}``.
        By default the samplers run two chains, and NUTS keeps 300 draws of each after 300 of
        warmup. NUTS compiles once for all the simulations.
    seed
        The same seed gives the same simulations, whatever the methods.
    progress
        Show a bar on standard error once the run has taken a few seconds.

    Returns
    -------
    Calibration

    Examples
    --------
    >>> import sbmtl
    >>> X = sbmtl.datasets.simulate(40, 6, 2, 2).X
    >>> model = sbmtl.Model(sbmtl.priors.Laplace(chi=2.0), rank=0, tau=0.1, noise_variance=0.5)
    >>> sbmtl.calibrate(model, X, 2, methods=["ep"], n_simulations=10).table["verdict"].item()
    'calibrated'
    """
    named = _by_name(methods)
    options = options or {}
    if unknown := [name for name in options if name not in named]:
        raise ValueError(
            f"options has {listed(unknown)}, but the methods are {listed(named)}. Give each "
            'method its own, such as {"nuts": {"draws": 500}}.'
        )
    check_count("n_simulations", n_simulations, minimum=2)
    check_count("seed", seed, minimum=0)
    study = make_study(model, X, n_tasks)

    simulation_rng, ranking_rng = np.random.default_rng(seed).spawn(2)
    data_sets = itertools.islice(simulations(study, simulation_rng), n_simulations)
    ranks: dict[str, list[np.ndarray]] = {name: [] for name in named}
    unconverged = dict.fromkeys(named, 0)
    n_redrawn = 0
    with (
        reusing_programs(),
        progress_bar("Calibrating" if progress else None, n_simulations) as bar,
    ):
        for number, simulation in enumerate(data_sets):
            n_redrawn += simulation.n_attempts - 1
            for name, method in named.items():
                try:
                    posterior = _fit(method, study, simulation.Y, options.get(name, {}), number)
                    ranks[name].append(_ranks(study, simulation, posterior, ranking_rng))
                except Exception as error:
                    error.add_note(f"This was the method {name!r}, in simulation {number}.")
                    raise
                unconverged[name] += not posterior.converged
            bar.update()
    return _summarize(study, ranks, unconverged, n_redrawn)
