"""The public function of each method. Each hands its arguments to the pipeline."""

from typing import Any

from ..models._model import Model
from .choose_method import method_named
from .data.tables import Table
from .methods import EP, GIBBS, NUTS, VI_BY_GROUPS
from .pipeline import Inputs, run_pipeline
from .public import Posterior

_EP = EP.default_options
_GIBBS = GIBBS.default_options
_NUTS = NUTS.default_options
_VI = VI_BY_GROUPS.default_options


def _fit(name: str, model: Model, inputs: Inputs, **options: Any) -> Posterior:
    if not isinstance(model, Model):
        raise TypeError(f"model must be a Model, such as Model(priors.StudentT()); got {model!r}.")
    fit, _ = run_pipeline(method_named(name, options), model, inputs, options)
    return Posterior(fit)


def fit_ep(
    model: Model,
    X: Table,
    Y: Table = None,
    *,
    sample_weight: Table = None,
    max_iter: int = _EP["max_iter"],
    tol: float = _EP["tol"],
    impute: bool = False,
    progress: bool = _EP["progress"],
    backend: str = _EP["backend"],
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
    inputs = Inputs(X, Y, sample_weight, impute)
    return _fit("ep", model, inputs, max_iter=max_iter, tol=tol, progress=progress, backend=backend)


def fit_gibbs(
    model: Model,
    X: Table,
    Y: Table = None,
    *,
    sample_weight: Table = None,
    chains: int = _GIBBS["chains"],
    warmup: int = _GIBBS["warmup"],
    draws: int | None = _GIBBS["draws"],
    seed: int = _GIBBS["seed"],
    impute: bool = False,
    progress: bool = _GIBBS["progress"],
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
    inputs = Inputs(X, Y, sample_weight, impute)
    return _fit(
        "gibbs",
        model,
        inputs,
        chains=chains,
        warmup=warmup,
        draws=draws,
        seed=seed,
        progress=progress,
    )


def fit_vi(
    model: Model,
    X: Table,
    Y: Table = None,
    *,
    sample_weight: Table = None,
    guide: str = _VI["guide"],
    start: str = _VI["start"],
    accelerate: bool = _VI["accelerate"],
    max_iter: int = _VI["max_iter"],
    tol: float = _VI["tol"],
    impute: bool = False,
    progress: bool = _VI["progress"],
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
        sparse weights need. ``"auto"`` takes the better of the last two, and ``status.runs`` lists
        both. The first two warn if they collapse.
    start
        ``"uniform"`` starts with all groups alike. ``"ard"`` is a sparse start, from 100 sweeps
        under ARD or, for ``"groups"``, from a brief fit by EP. ``"both"`` keeps the higher ELBO.
        ``"groups"`` compares its starts at 100 × ``tol``, and goes on from the better.
    accelerate
        Let the first two guides extrapolate, keeping a step only when the ELBO rises. ``False``
        gives their plain updates, which under ARD can stop at a slightly different optimum.
    max_iter, tol
        Stop when the ELBO rises by less than ``tol`` × P(N + D) per sweep, over ten sweeps. That is
        ten times as much if the updates of ``"groups"`` are approximate, as they are for labels. A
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
    inputs = Inputs(X, Y, sample_weight, impute)
    return _fit(
        "vi",
        model,
        inputs,
        guide=guide,
        start=start,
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
    draws: int = _NUTS["draws"],
    warmup: int = _NUTS["warmup"],
    chains: int = _NUTS["chains"],
    collapse: bool | None = _NUTS["collapse"],
    target_accept: float | None = _NUTS["target_accept"],
    seed: int = _NUTS["seed"],
    impute: bool = False,
    progress: bool = _NUTS["progress"],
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
    inputs = Inputs(X, Y, sample_weight, impute)
    return _fit(
        "nuts",
        model,
        inputs,
        draws=draws,
        warmup=warmup,
        chains=chains,
        collapse=collapse,
        target_accept=target_accept,
        seed=seed,
        progress=progress,
    )
