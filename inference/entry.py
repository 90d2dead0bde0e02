"""The public entry point of each method. Those that need JAX load it when they are called."""

import dataclasses
from typing import Any

import numpy as np

from ..models._hyperparameters import learnt_ranges
from ..models._model import Model
from ..models.priors import InverseWishart, family_of, parts_of
from .checks import check_choice, check_count, check_probability, check_stopping, warn_unconverged
from .choose_terms.reading import read_source
from .data.problem import Problem, make_problem
from .data.source import with_data_order
from .data.tables import Table
from .data.term_priors import without_term_priors
from .diagnostics.residuals import check_residuals
from .ep import fit as ep
from .ep.group_covariance import run_with_lasso
from .ep.result import to_posterior
from .gibbs import run as gibbs
from .gibbs import tuning
from .methods import check_support
from .posterior.counts import with_expected_counts
from .posterior.effects import term_notices
from .public import Posterior, fit_of, nothing_to_fit, with_notices
from .selection.select import with_signals
from .start import first_guess
from .variational import guides
from .variational.stopping import Stopping


def checked_model(method: str, model: Model, X: Table, Y: Table) -> Model:
    if not isinstance(model, Model):
        raise TypeError(f"model must be a Model, such as Model(priors.StudentT()); got {model!r}.")
    check_support(method, model := with_data_order(without_term_priors(model), X, Y))
    return model


def _noting_bounds(declared: Model, posterior: Posterior) -> Posterior:
    """With a notice of each learnt hyperparameter that has ended at a bound."""
    fitted, notices = posterior.model, []
    pairs: list[Any] = [
        *zip(parts_of(declared.prior).values(), parts_of(fitted.prior).values(), strict=False)
    ]
    if isinstance(fitted.group_covariance, InverseWishart):
        pairs.append((declared.group_covariance, fitted.group_covariance))
    for before, after in pairs:
        for name, span in learnt_ranges(before).items():
            if (value := getattr(after, name)) is not None and span.is_at_bound(value):
                notices.append(
                    f"{type(before).__name__}'s {name} ended at its bound, {value:.3g}: the data "
                    "would take it further."
                )
    return with_notices(posterior, *notices)


def finished(declared: Model, problem: Problem, posterior: Posterior) -> Posterior:
    """The methods return their status, and only this warns of it."""
    of_residuals = check_residuals(problem, fit_of(posterior)) if posterior.converged else []
    posterior = _noting_bounds(declared, with_signals(problem, posterior))
    fit = with_expected_counts(fit_of(posterior), problem.source.inputs)
    posterior = dataclasses.replace(posterior, _fit=fit)
    posterior = with_notices(posterior, *term_notices(fit_of(posterior)), *of_residuals)
    if not posterior.converged:
        warn_unconverged(posterior.notices[-1])
    return posterior


def fit_ep(
    model: Model,
    X: Table,
    Y: Table = None,
    *,
    sample_weight: Table = None,
    max_iter: int = ep.MAX_ITER,
    tol: float = ep.TOL,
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
    max_iter, tol
        Stop when the root mean square change of the fits, relative to the noise, is under ``tol``,
        and that of the log noise variances under 20 × ``tol``. ``max_iter`` counts every
        iteration, and a fit that does not get there warns.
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
    >>> sbmtl.fit_ep(model, data.X, data.Y).model.noise
    'correlated'
    """
    check_stopping(max_iter, tol)
    check_choice("backend", backend, ep.BACKENDS)
    model = checked_model("ep", model, X, Y)
    source = read_source(model, X, Y, sample_weight, impute, may_use_gpu=backend != "numpy")
    problem = ep.make_ep_problem(model, source)
    if not problem.n_tasks:
        return nothing_to_fit("ep", problem)
    found = ep.run(problem, ep.choose_backend(backend, problem), max_iter, tol, progress)
    if problem.hierarchy.group_penalty:
        found = run_with_lasso(*found, max_iter, tol, backend)
    return finished(model, found[0].problem, to_posterior(*found))


def fit_gibbs(
    model: Model,
    X: Table,
    Y: Table = None,
    *,
    sample_weight: Table = None,
    chains: int = tuning.CHAINS,
    warmup: int = tuning.WARMUP,
    draws: int | None = None,
    seed: int = 0,
    impute: bool = False,
    progress: bool = True,
) -> Posterior:
    """Sample the posterior by Gibbs sampling, the exact reference for which features matter.

    Parameters
    ----------
    model
        What to fit. With the prior :class:`~sbmtl.priors.SpikeAndSlab`, ``pip`` and ``signals()``
        come from the draws. Hyperparameters that it leaves out get weak priors.
    X, Y, sample_weight, impute, progress
        As for :func:`fit_vi`.
    chains, warmup
        The number of chains, and the sweeps that each discards. Every other chain starts from a
        brief fit by EP, and the rest from no effects at all.
    draws
        The sweeps that each chain keeps. By default they go on from 150 until the chains agree, up
        to 1,500, and large draws with a background are thinned.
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
    model = checked_model("gibbs", model, X, Y)
    source = read_source(model, X, Y, sample_weight, impute, takes_offsets=False)
    problem = make_problem(model, source, orthogonal_groups=True)
    if not problem.n_tasks:
        return nothing_to_fit("gibbs", problem)
    lengths = gibbs.plan(problem, chains, draws)
    guess = first_guess(problem, orthogonal_groups=True)
    posterior = gibbs.run(
        problem, guess, chains=chains, warmup=warmup, lengths=lengths, seed=seed, progress=progress
    )
    return finished(model, problem, posterior)


def fit_vi(
    model: Model,
    X: Table,
    Y: Table = None,
    *,
    sample_weight: Table = None,
    guide: str = "auto",
    start: str = "both",
    accelerate: bool = True,
    max_iter: int = 3000,
    tol: float = 1e-7,
    impute: bool = False,
    progress: bool = True,
) -> Posterior:
    """Fit by coordinate ascent on the ELBO, with type II maximum likelihood.

    Parameters
    ----------
    model
        What to fit. Hyperparameters that it leaves out are learnt.
    X, Y
        N×D features and N×P targets, in which NaN is missing: arrays, sparse matrices, data
        frames or Dask collections. Or one :class:`Statistics` in place of both.
    sample_weight
        How much each row counts. The weights are frequencies where chance could make rows equal,
        as in a table of counts. Otherwise they are scaled to a mean of 1.
    guide
        ``"paper"`` is eq. 9. ``"joint"`` keeps W and Z together, and so finds the task
        correlations from fewer active features. ``"groups"`` keeps each W_i with its γ_i, which
        sparse weights need. ``"auto"`` takes the better of the last two, and a notice says which.
        The first two warn if they collapse.
    start
        ``"uniform"``; ``"ard"``, a sparse start from 100 sweeps under ARD or, for ``"groups"``,
        from a brief fit by EP; or ``"both"``, which keeps the higher ELBO.
    accelerate
        Let the first two guides extrapolate, keeping a step only when the ELBO rises. ``False``
        gives their plain updates.
    max_iter, tol
        Stop when the ELBO rises by less than ``tol`` × P(N + D) per sweep, over ten sweeps. A
        fit that reaches ``max_iter`` first warns.
    impute
        Impute missing features from the other features, here and at prediction, where that
        widens the interval. Otherwise they are refused.
    progress
        Show a bar on standard error once the fit has taken a few seconds.

    Returns
    -------
    Posterior
        With the ELBO in ``elbo``, and q as a NumPyro guide in ``guide``.

    Examples
    --------
    >>> import sbmtl
    >>> data = sbmtl.datasets.paper_simulation()
    >>> posterior = sbmtl.fit_vi(sbmtl.Model(sbmtl.priors.StudentT(), rank=1), data.X, data.Y)
    >>> bool(posterior.relevance[data.active].min() > posterior.relevance[~data.active].max())
    True
    """
    check_choice("guide", guide, guides.GUIDES)
    check_choice("start", start, ("both", "uniform", "ard"))
    check_stopping(max_iter, tol)
    model = checked_model("vi", model, X, Y)
    guides.check_guide(guide, model)
    source = read_source(model, X, Y, sample_weight, impute, takes_offsets=False)
    is_gaussian = source.encoding.likelihoods.is_conjugate
    is_complete = is_gaussian.all() and not source.has_missing.any()
    may_correlate = is_gaussian.sum() > 1 and (is_complete or guide in ("auto", "groups"))
    problem = make_problem(model, source, may_correlate=bool(may_correlate))
    if not problem.n_tasks:
        return nothing_to_fit("vi", problem, elbo=np.zeros(0))
    if family_of(model.prior) == "coupled":
        from .variational import coupled  # loads JAX

        return finished(model, problem, coupled.run(problem, max_iter))
    guess = first_guess(problem, orthogonal_groups=False)
    stopping = Stopping.of(problem, max_iter, tol, progress)
    posterior = guides.fit_guide(problem, guide, guess, start, accelerate, stopping)
    return finished(model, problem, posterior)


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
    target_accept: float | None = None,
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
        level. It needs complete Gaussian targets, and is then the default.
        Otherwise W and Z are sampled non-centred.
    target_accept
        The acceptance rate that the step size is tuned to. Nearer to 1, fewer transitions diverge.
        The default is 0.9, and 0.99 where labels, levels or censored targets share their noise.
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
    from . import nuts as _nuts

    check_count("draws", draws, 4)
    check_count("warmup", warmup, 0)
    check_count("chains", chains)
    check_choice("collapse", collapse, (None, True, False))
    if target_accept is not None:
        check_probability("target_accept", target_accept, 0.9)
    model = checked_model("nuts", model, X, Y)
    source = read_source(model, X, Y, sample_weight, impute)
    problem = make_problem(model, source)
    if not problem.n_tasks:
        return nothing_to_fit("nuts", problem)
    if collapse and not problem.is_complete:
        raise ValueError("collapse=True needs Gaussian targets with none missing.")
    posterior = _nuts.run(
        problem,
        is_collapsed=problem.is_complete if collapse is None else collapse,
        draws=draws,
        warmup=warmup,
        chains=chains,
        target_accept=target_accept,
        seed=seed,
        progress=progress,
    )
    return finished(model, problem, posterior)
