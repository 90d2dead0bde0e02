"""The public entry point of each method. Those that need JAX load it when they are called."""

import dataclasses

import numpy as np

from ...models._model import Model
from .._data.problem import Problem, make_problem
from .._data.source import read_source, with_data_order
from .._data.tables import Table
from .._ep.result import to_posterior
from .._ep.run import Runner, make_ep_problem
from .._ep.shortcuts import restored
from .._helpers.checks import check_choice, check_count, check_stopping, warn_unconverged
from .._mcmc.gibbs import tuning
from .._posterior import Posterior
from .._results.building import offsets_only
from . import sampling
from .backends import BACKENDS, choose_backend
from .methods import check_support
from .noise import fit_noise


def _checked_model(method: str, model: Model, X: Table, Y: Table) -> Model:
    if not isinstance(model, Model):
        raise TypeError(f"model must be a Model, such as Model(priors.StudentT()); got {model!r}.")
    check_support(method, model := with_data_order(model, X, Y))
    return model


def _with_noise_open(model: Model) -> Model:
    if model.noise_variance is not None:
        raise ValueError("choose_noise needs the noise to be learnt, but noise_variance is set.")
    return dataclasses.replace(model, noise="per_task")


def _nothing_to_fit(method: str, problem: Problem, elbo: np.ndarray | None = None) -> Posterior:
    return Posterior(
        method=method,
        model=problem.declared,
        converged=True,
        n_iter=0,
        notices=problem.notices,
        _fit=offsets_only(problem, elbo),
    )


def fit_ep(
    model: Model,
    X: Table,
    Y: Table = None,
    *,
    sample_weight: Table = None,
    choose_noise: bool = False,
    max_iter: int = 300,
    tol: float = 1e-3,
    impute: bool = False,
    progress: bool = True,
    backend: str = "auto",
) -> Posterior:
    """Fit by expectation propagation, the most accurate method when features outnumber rows.

    Parameters
    ----------
    model
        What to fit. The prior :class:`~sbmtl.priors.VarianceGamma` suits EP best.
    X, Y, sample_weight, impute, progress
        As for :func:`fit_vi`.
    choose_noise
        Choose between ``noise="per_task"`` and ``"correlated"`` from the data, in place of the
        model's own setting.
    max_iter, tol
        Stop when the root mean square change of the fits, relative to the noise, is under ``tol``,
        and that of the log noise variances under 20 × ``tol``. A fit that does not get there warns.
    backend
        ``"numpy"`` starts at once. ``"jax"`` compiles the same steps first, and uses a GPU if JAX
        has one. ``"auto"`` takes JAX for millions of labels, and for a large problem when there is
        a GPU.

    Returns
    -------
    Posterior
        Σ is a point estimate, and an Ω_i that is not known is held at I;
        ``posterior.model`` records both.

    Examples
    --------
    >>> import sbmtl
    >>> data = sbmtl.datasets.simulate(100, 200, 4, 3, r_squared=0.8, noise_correlation=0.6)
    >>> model = sbmtl.Model(sbmtl.priors.VarianceGamma())
    >>> sbmtl.fit_ep(model, data.X, data.Y, choose_noise=True).model.noise
    'correlated'
    """
    check_stopping(max_iter, tol)
    check_choice("backend", backend, BACKENDS)
    model = _checked_model("ep", model, X, Y)
    model = _with_noise_open(model) if choose_noise else model
    source = read_source(model, X, Y, sample_weight, impute, may_use_gpu=backend != "numpy")
    with source.backend.float64():
        problem = make_ep_problem(model, source)
    if not problem.n_tasks:
        return _nothing_to_fit("ep", problem)
    chosen = choose_backend(backend, problem)
    # On NumPy the P×P products go to BLAS too, where JAX does them on threads of its own.
    size = problem.n_axes if chosen.is_compiled else max(problem.n_axes, problem.n_tasks)
    with chosen.running(size):
        runner = Runner.of(problem, chosen, max_iter, tol, progress)
        result = fit_noise(runner, choose_noise and problem.source.summary.has_target_products)
        result = result._replace(last=restored(result.last, runner.data.design, chosen))
    with source.backend.float64():
        return to_posterior(problem, result, max_iter)


def fit_gibbs(
    model: Model,
    X: Table,
    Y: Table = None,
    *,
    sample_weight: Table = None,
    choose_noise: bool = False,
    chains: int = tuning.CHAINS,
    warmup: int = tuning.WARMUP,
    draws: int | None = None,
    seed: int = 0,
    impute: bool = False,
    progress: bool = True,
) -> Posterior:
    """Sample the posterior by Gibbs sampling, which says which of correlated features matter.

    Parameters
    ----------
    model
        What to fit. With the prior :class:`~sbmtl.priors.SpikeAndSlab`, the posterior has ``pip``
        and ``signals()``. Hyperparameters that it leaves out get weak priors.
    X, Y, sample_weight, impute, progress
        As for :func:`fit_vi`.
    choose_noise
        In place of the model's own setting, let the noise be correlated if two or more tasks are
        continuous. How strongly is learnt.
    chains, warmup
        The number of chains, and the sweeps that each discards. Every other chain starts from a
        brief fit by EP, and the rest from no effects at all.
    draws
        The sweeps that each chain keeps. By default they go on from 150 until the chains agree, up
        to 1,500.
    seed
        The same seed gives the same draws.

    Returns
    -------
    Posterior
        If the chains do not agree, it has not ``converged``, and the fit warns.

    Examples
    --------
    >>> import sbmtl
    >>> data = sbmtl.datasets.simulate(200, 50, 3, 1, r_squared=0.5)
    >>> X = data.X[:, [*range(50), data.active.argmax()]]  # ends in a copy of the active feature
    >>> posterior = sbmtl.fit_gibbs(sbmtl.Model(sbmtl.priors.SpikeAndSlab()), X, data.Y)
    >>> [len(features) for features in posterior.signals()["features"]]
    [2]
    """
    check_count("chains", chains)
    check_count("warmup", warmup, 0)
    check_count("seed", seed, 0)
    if draws is not None:
        check_count("draws", draws, 4)
    model = _checked_model("gibbs", model, X, Y)
    model = _with_noise_open(model) if choose_noise else model
    source = read_source(model, X, Y, sample_weight, impute)
    problem = sampling.make_gibbs_problem(model, source, choose_noise)
    if not problem.n_tasks:
        return _nothing_to_fit("gibbs", problem)
    posterior = sampling.sample(
        problem, chains=chains, warmup=warmup, draws=draws, seed=seed, progress=progress
    )
    if not posterior.converged:
        warn_unconverged(posterior.notices[-1])
    return posterior


def fit_vi(
    model: Model,
    X: Table,
    Y: Table = None,
    *,
    sample_weight: Table = None,
    guide: str = "paper",
    start: str = "both",
    accelerate: bool = True,
    max_iter: int = 3000,
    tol: float = 1e-7,
    impute: bool = False,
    progress: bool = True,
) -> Posterior:
    """Fit by the paper's coordinate ascent, with type II maximum likelihood.

    Parameters
    ----------
    model
        What to fit. Hyperparameters that it leaves out are learnt.
    X, Y
        N×D features and N×P targets, in which NaN is missing: arrays, sparse matrices, data
        frames or Dask collections. Or one :class:`Statistics` in place of both.
    sample_weight
        How many times each row counts.
    guide
        ``"paper"`` is eq. 9. ``"joint"`` keeps W and Z together, and so finds the task
        correlations from fewer active features.
    start
        ``"uniform"``, ``"ard"`` (100 sweeps under ARD first), or ``"both"``, which keeps the
        higher bound.
    accelerate
        Extrapolate, keeping a step only when the bound rises. ``False`` gives the plain updates.
    max_iter, tol
        Stop when the bound rises by less than ``tol`` × P(N + D) per sweep, over ten sweeps. A
        fit that reaches ``max_iter`` first warns.
    impute
        Impute missing features from the other features, here and at prediction, where that
        widens the interval. Otherwise they are refused.
    progress
        Show a bar on standard error once the fit has taken a few seconds.

    Returns
    -------
    Posterior
        With the bound in ``elbo``, and q as a NumPyro guide in ``guide``.

    Examples
    --------
    >>> import sbmtl
    >>> data = sbmtl.datasets.paper_simulation()
    >>> posterior = sbmtl.fit_vi(sbmtl.Model(sbmtl.priors.StudentT(), rank=1), data.X, data.Y)
    >>> bool(posterior.relevance[data.active].min() > posterior.relevance[~data.active].max())
    True
    """
    from .._vi import fit

    check_choice("guide", guide, ("paper", "joint"))
    check_choice("start", start, ("both", "uniform", "ard"))
    check_stopping(max_iter, tol)
    model = _checked_model("vi", model, X, Y)
    if model.hold_scale and model.rank != 0:
        raise ValueError(
            "fit_vi cannot hold the size of a Σ whose shape it learns. Declare rank=0, or a "
            "task_covariance in place of hold_scale. fit_ep or fit_nuts can fit this model."
        )
    problem = make_problem(model, read_source(model, X, Y, sample_weight, impute))
    if not problem.n_tasks:
        return _nothing_to_fit("vi", problem, elbo=np.zeros(0))
    return fit.run(
        problem,
        is_joint=guide == "joint",
        starts=("uniform", "ard") if start == "both" else (start,),
        accelerate=accelerate,
        max_iter=max_iter,
        tol=tol,
        progress=progress,
    )


def fit_nuts(
    model: Model,
    X: Table,
    Y: Table = None,
    *,
    sample_weight: Table = None,
    draws: int = 500,
    warmup: int = 500,
    chains: int = 4,
    collapse: bool | None = None,
    target_accept: float = 0.9,
    seed: int = 0,
    impute: bool = False,
    progress: bool = False,
) -> Posterior:
    """Sample the posterior with NUTS.

    Parameters
    ----------
    model
        What to fit. Hyperparameters that it leaves out get weak priors.
    X, Y, sample_weight, impute
        As for :func:`fit_vi`.
    draws, warmup, chains
        Kept and discarded transitions per chain, and the number of chains.
    collapse
        Integrate W and Z out and draw them exactly afterwards, which mixes well at any noise
        level. It needs complete Gaussian targets and no one-task effects, and is then the default.
        Otherwise W and Z are sampled non-centred.
    target_accept
        The acceptance rate that the step size is tuned to. Nearer to 1, fewer transitions diverge.
    seed
        The same seed gives the same draws.
    progress
        Show NumPyro's progress bar, which slows sampling.

    Returns
    -------
    Posterior
        It counts as converged when split R-hat is at most 1.05 for every weight and under 1% of
        transitions diverge; otherwise the fit warns.

    Examples
    --------
    >>> import sbmtl
    >>> X, Y = sbmtl.datasets.simulate(40, 6, 2, 2)[:2]
    >>> model = sbmtl.Model(sbmtl.priors.Laplace(), rank=0)
    >>> sbmtl.fit_nuts(model, X, Y, chains=2, draws=300).to_arviz()["posterior"]["W"].shape
    (2, 300, 2, 6)
    """
    from .._mcmc import nuts

    check_count("draws", draws, 4)
    check_count("warmup", warmup, 0)
    check_count("chains", chains)
    check_choice("collapse", collapse, (None, True, False))
    if not 0 < target_accept < 1:
        raise ValueError(f"target_accept must lie between 0 and 1; got {target_accept!r}.")
    model = _checked_model("nuts", model, X, Y)
    problem = make_problem(model, read_source(model, X, Y, sample_weight, impute))
    if not problem.n_tasks:
        return _nothing_to_fit("nuts", problem)
    can_collapse = problem.is_complete and not problem.hierarchy.has_one_task_effects
    if collapse and not can_collapse:
        raise ValueError(
            "collapse=True needs Gaussian targets with none missing, and task_specific=False."
        )
    return nuts.run(
        problem,
        is_collapsed=can_collapse if collapse is None else collapse,
        draws=draws,
        warmup=warmup,
        chains=chains,
        target_accept=target_accept,
        seed=seed,
        progress=progress,
    )
